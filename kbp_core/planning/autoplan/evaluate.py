"""Evaluation of a dose between two solves. The sub-voxel DVH is computed only where it can decide a goal."""

import math
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from kbp_core.errors import RunError
from kbp_core.evaluation.dvh import Dvh, compute_dvh
from kbp_core.evaluation.indices import compute_indices
from kbp_core.geometry.grid import FloatArray, Grid, Image, IntArray
from kbp_core.planning.autoplan.goals import BODY, LARGE_VOLUME_CC, PEAK_OUTSIDE, PlanningGoal
from kbp_core.planning.autoplan.template import GoalObjectives

# A limit on a large structure that its voxels meet by this ratio of the dose needs no sub-voxel DVH.
_HOT_SPOT_CLEARANCE, _VOLUME_CLEARANCE = 0.001, 0.03
_HOT_REGION_RATIO = 0.93  # of a hot spot's limit: the dose around which a large structure is sampled
_REUSE_CLEARANCE = 0.04  # of the highest prescribed dose, for an earlier DVH to stand in for the current one


@dataclass(frozen=True, eq=False)
class Measurement:
    """A goal's metric. Unless `is_exact`, it is a pessimistic estimate by which the goal is met."""

    goal: PlanningGoal
    value: float
    histogram: Dvh
    is_exact: bool = True

    def meets(self, limit: float) -> bool:
        return bool(self.goal.sign * (self.value - limit) <= 1e-4)

    def get_excess_gy(self, limit: float) -> float:
        """Return the approximate change of dose that would bring the metric to `limit`; < 0 if that is met."""
        goal = self.goal
        if math.isinf(limit):
            return -math.inf
        if point := goal.get_dvh_point(self.histogram.volume_cc, limit):
            return (1 if point.is_upper else -1) * (
                self.histogram.get_dose_gy(point.volume_pct) - point.dose_gy
            )
        excess = goal.sign * (self.value - limit)
        if goal.metric == "d2cm_pct":
            return excess / 100 * goal.reference_gy
        if goal.metric == "spill105_pct":
            return excess / 100 * goal.reference_gy / 3
        if goal.metric == "hi":  # both ends of the DVH move
            return excess * goal.reference_gy / 2
        if goal.is_index:  # an isodose's volume changes about 3 times as fast as its dose
            return excess / max(limit, 0.1) * goal.reference_gy / 3
        return excess


@dataclass(frozen=True, eq=False)
class Evaluation:
    """A dose times `normalization`, measured: each goal of the template, and the organs' weighted mean dose."""

    measurements: tuple[Measurement, ...]
    organ_dose_gy: float
    normalization: float
    target_factors: dict[str, float]  # the normalisation that each target alone would need

    @property
    def missed_goals(self) -> tuple[PlanningGoal, ...]:
        return tuple(m.goal for m in self.measurements if not m.meets(m.goal.limit))


class GoalEvaluator:
    """Measures the goals of one template on doses that share one grid."""

    def __init__(self, template: GoalObjectives, grid: Grid) -> None:
        self._template, self._grid = template, grid
        self._voxel_cc = float(grid.spacing_mm.prod()) / 1000
        self._get_voxels = cache(self._find_voxels)
        self._last_dvhs: dict[str, tuple[Dvh, FloatArray]] = {}  # by role, with the dose in its dilated mask

    def evaluate(self, dose: Image) -> Evaluation:
        template, task = self._template, self._template.task
        target_dvhs = {role: compute_dvh(task.structures[role].shape, dose) for role in task.target_doses_gy}
        target_factors = self._compute_target_factors(target_dvhs)
        normalization = max(target_factors.values(), default=1.0)
        dose = Image(dose.grid, dose.values * np.float32(normalization))
        dose_gy, structures = dose.values.ravel(), template.structures

        @cache
        def get_dvh(role: str) -> Dvh | None:
            if histogram := target_dvhs.get(role):
                return _transform_dvh(histogram, normalization, 0)
            if histogram := compute_dvh(structures[role].shape, dose):
                self._last_dvhs[role] = histogram, dose_gy[self._get_voxels(role, True)]
            return histogram

        @cache
        def get_bounding_dvh(role: str) -> Dvh | None:
            return self._bound_dvh(role, dose_gy)

        @cache
        def get_indices(role: str, reference_gy: float) -> dict[str, float]:
            histogram = get_dvh(role)
            assert histogram is not None
            return compute_indices(
                structures[role].shape,
                histogram,
                structures[BODY].shape,
                dose,
                reference_gy,
                template.task.separate_targets.get(role, ()),
            )

        measurements = []
        for goal in template.goals:
            if estimate := self._estimate(goal, dose_gy) or self._measure_bound(
                goal, get_bounding_dvh(goal.role)
            ):
                measurements.append(estimate)
            elif hot_spot := self._measure_hot_spot(goal, dose):
                measurements.append(hot_spot)
            elif (histogram := get_dvh(goal.role)) is None:  # outside the dose grid, so nothing can change it
                measurements.append(
                    Measurement(goal, goal.limit, _create_dvh(np.zeros(1), 1.0), is_exact=False)
                )
            elif template.task.is_normalization_goal(goal):  # rounding must not turn an equality into a miss
                measurements.append(Measurement(goal, goal.limit, histogram))
            elif goal.is_index:
                value = float(get_indices(goal.role, goal.reference_gy)[goal.metric])
                measurements.append(Measurement(goal, value, histogram))
            else:
                measurements.append(Measurement(goal, histogram.metric(goal.metric), histogram))
        return Evaluation(
            tuple(measurements), self._compute_organ_dose_gy(dose_gy), normalization, target_factors
        )

    def _compute_target_factors(self, target_dvhs: dict[str, Dvh | None]) -> dict[str, float]:
        task, factors = self._template.task, {}
        for role, prescribed_gy in task.target_doses_gy.items() if task.normalize_pct else ():
            histogram = target_dvhs[role]
            if histogram is None or (dose_gy := histogram.get_dose_gy(task.normalize_pct or 0)) <= 0:
                raise RunError(
                    f"The dose does not cover '{task.structures[role].name}', so it cannot be normalised. "
                    "Check that the target lies within the body, or use a finer `grid_mm`."
                )
            factors[role] = prescribed_gy / dose_gy
        return factors

    def _bound_dvh(self, role: str, dose_gy: FloatArray) -> Dvh | None:
        """Return the structure's last DVH, shifted by the largest rise in dose since then and a clearance."""
        if role not in self._last_dvhs or not len(voxels := self._get_voxels(role, True)):
            return None
        histogram, last_gy = self._last_dvhs[role]
        rise_gy = float((dose_gy[voxels] - last_gy).max(initial=0))
        return _transform_dvh(histogram, 1, rise_gy + _REUSE_CLEARANCE * self._template.task.reference_gy)

    @staticmethod
    def _measure_bound(goal: PlanningGoal, bounding_dvh: Dvh | None) -> Measurement | None:
        if bounding_dvh is None or goal.is_index or not goal.limits_dose:
            return None
        estimate = Measurement(goal, bounding_dvh.metric(goal.metric), bounding_dvh, is_exact=False)
        return estimate if estimate.meets(goal.limit) else None

    def _estimate(self, goal: PlanningGoal, dose_gy: FloatArray) -> Measurement | None:
        """Measure a dose limit on voxel centres, or return None if it needs the sub-voxel DVH."""
        if goal.metric == PEAK_OUTSIDE:
            inside = self._get_voxels(goal.role, False)
            excess_gy = dose_gy.max(keepdims=True) - (dose_gy[inside].max() if len(inside) else math.inf)
            return Measurement(goal, max(float(excess_gy[0]), 0), _create_dvh(excess_gy, self._voxel_cc))
        if goal.is_default and goal.metric == "max_gy":  # interpolated dose peaks at a voxel centre
            max_gy = dose_gy[self._get_voxels(goal.role, False)].max(initial=0, keepdims=True)
            return Measurement(goal, float(max_gy[0]), _create_dvh(max_gy, self._voxel_cc))
        volume_cc = self._template.structures[goal.role].shape.volume_cc
        if not volume_cc:
            return None
        point = goal.get_dvh_point(volume_cc)
        if not (point and point.is_upper) or volume_cc < LARGE_VOLUME_CC:
            return None
        covered_cc = len(self._get_voxels(goal.role, False)) * self._voxel_cc
        allowed_cc = point.volume_pct / 100 * min(volume_cc, covered_cc)
        # A small hot spot may lie on the surface. The dilated mask includes it, and overstates its dose.
        is_dilated = allowed_cc < 20 * self._voxel_cc
        clearance = _HOT_SPOT_CLEARANCE if is_dilated else _VOLUME_CLEARANCE
        voxel_gy = dose_gy[self._get_voxels(goal.role, is_dilated)]
        hot_gy = voxel_gy[voxel_gy > 0.8 * point.dose_gy]
        if covered_cc < 0.9 * volume_cc or (
            np.count_nonzero(hot_gy > point.dose_gy * (1 - clearance)) * self._voxel_cc > 0.9 * allowed_cc
        ):
            return None
        histogram = _create_dvh(np.r_[0.8 * point.dose_gy, hot_gy], self._voxel_cc, volume_cc)
        estimate = Measurement(goal, histogram.metric(goal.metric), histogram, is_exact=False)
        return estimate if estimate.meets(goal.limit) else None

    def _measure_hot_spot(self, goal: PlanningGoal, dose: Image) -> Measurement | None:
        """Measure a large structure's hot spot on the sub-voxel DVH of the box that holds its high doses."""
        shape = self._template.structures[goal.role].shape
        if shape.volume_cc < LARGE_VOLUME_CC or not goal.is_hot_spot(shape.volume_cc):
            return None
        point = goal.get_dvh_point(shape.volume_cc)
        if point is None or not (goal.metric == "max_gy" or "cc" in goal.metric):
            return None
        min_gy = _HOT_REGION_RATIO * point.dose_gy
        hot_indices = np.nonzero(dose.values >= min_gy)
        if not len(hot_indices[0]):
            return None
        z, y, x = (slice(max(indices.min() - 1, 0), indices.max() + 2) for indices in hot_indices)
        grid = Grid(dose.grid.x_mm[x], dose.grid.y_mm[y], dose.grid.z_mm[z])
        histogram = compute_dvh(shape, Image(grid, dose.values[z, y, x]))
        if histogram is None or histogram.volume_cc <= point.volume_pct / 100 * shape.volume_cc:
            return None
        measurement = Measurement(goal, histogram.metric(goal.metric), histogram)
        return measurement if measurement.get_excess_gy(goal.limit) >= min_gy - point.dose_gy else None

    def _compute_organ_dose_gy(self, dose_gy: FloatArray) -> float:
        """Return the mean of the organs' mean doses, weighted by their penalties."""
        objectives = [o for o in self._template.sparing_objectives if o.kind == "MeanDose" and o.penalty]
        objectives = [o for o in objectives if len(self._get_voxels(o.role, False))]
        objectives = [o for o in objectives if o.role != BODY] or objectives
        means_gy = [dose_gy[self._get_voxels(o.role, False)].mean() for o in objectives]
        return float(np.average(means_gy, weights=[o.penalty for o in objectives])) if objectives else 0.0

    def _find_voxels(self, role: str, is_dilated: bool) -> IntArray:
        if not is_dilated:
            return np.flatnonzero(self._template.structures[role].shape.rasterize(self._grid))
        mask = np.zeros(self._grid.shape, bool)
        mask.ravel()[self._get_voxels(role, False)] = True
        dilated = mask.copy()
        for axis in range(3):
            source, result = mask.swapaxes(0, axis), dilated.swapaxes(0, axis)
            result[1:] |= source[:-1]
            result[:-1] |= source[1:]
        return np.flatnonzero(dilated)


def _transform_dvh(histogram: Dvh, factor: float, offset_gy: float) -> Dvh:
    """Return the DVH of the dose times `factor` plus `offset_gy`."""
    return replace(
        histogram,
        dose_gy=factor * histogram.dose_gy + offset_gy,
        mean_gy=factor * histogram.mean_gy + offset_gy,
    )


def _create_dvh(voxel_gy: FloatArray, voxel_cc: float, volume_cc: float | None = None) -> Dvh:
    """Return the DVH of a structure of `volume_cc` whose hottest voxels have the doses `voxel_gy`."""
    volume_cc = volume_cc or len(voxel_gy) * voxel_cc
    volume_pct = np.minimum(np.arange(len(voxel_gy))[::-1] * 100 * voxel_cc / volume_cc, 100)
    return Dvh(np.sort(voxel_gy), volume_pct, volume_cc, 0.0, float(voxel_gy.mean()))
