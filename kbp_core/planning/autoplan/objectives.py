"""Stock matRad objectives, derived from goals without calculating any dose.

A *stiffness* is a penalty per unit volume, relative to that of target coverage. matRad averages an objective over
its structure, so equal penalties would make a small structure rigid and a large one negligible.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from kbp_core.domain.objectives import Objective, ObjectiveKind
from kbp_core.evaluation.dvh_metrics import GeudMetric
from kbp_core.planning.autoplan.default_goals import create_default_goals, get_max_dose_gy
from kbp_core.planning.autoplan.goals import (
    BODY,
    LARGE_VOLUME_CC,
    PEAK_OUTSIDE,
    DvhPoint,
    PlanningGoal,
    PlanningTask,
)
from kbp_core.planning.autoplan.helpers import HelperStructures
from kbp_core.planning.autoplan.overlap import estimate_overlap_cc, find_overruled_goals
from kbp_core.planning.autoplan.template import GoalObjectives

COVERAGE_PENALTY = 1000.0  # of an objective of stiffness 1 on the targets' total volume
COVERAGE_KINDS = ("SquaredUnderdosing", "MinDVH")

# The margins of helper structures, in voxels.
_TARGET_PADDING, _TARGET_SKIRT, _ORGAN_PADDING = 0.45, 0.7, 0.9
_TARGET_HALO = 1.1  # holds the voxels from which the dose at the target's surface is interpolated
_HALO_DOSE_RATIO = 0.87  # of the bound on the coldest point

# Volumes at which a goal changes its kind of objective.
_SURFACE_VOLUME_PCT = 97.5  # above this, coverage depends on the dose at the structure's surface
_MIN_DVH_VOLUME_PCT = 90.0  # below this, coverage leaves part of the structure free
_SERIAL_VOLUME_PCT = 5.0  # an organ with no goal on a larger volume is serial: its mean dose matters little

# A squared objective exerts no force at its own dose, so it starts inside its goal by these ratios.
_COVERAGE_OFFSET, _SURFACE_OFFSET, _TARGET_CAP_OFFSET = 0.015, 0.012, 0.015
_ORGAN_CAP_OFFSET, _STREAK_OFFSET, _CONFORMITY_OFFSET = 0.03, 0.04, 0.03
_VOLUME_OFFSET, _VOLUME_RATIO = 0.02, 0.95
_PADDING_DOSE_RATIO, _SKIRT_DOSE_RATIO = 0.92, 0.86  # of the dose of the coverage objective inside them

# The stiffness of objectives that serve goals. That of coverage and of hot spots is 1.
_SKIRT_STIFFNESS, _STREAK_STIFFNESS, _CONFORMITY_STIFFNESS, _VOLUME_STIFFNESS = 3.0, 1.5, 0.3, 0.1
_OVERRULED_MULTIPLIER = 0.03
_PEAK_STIFFNESS, _TUMOUR_DOSE_RATIO = 0.15, 1.25  # between a tumour's dose and that of the rim around it

# The stiffness of sparing objectives, and their thresholds as ratios of the highest prescribed dose.
_MEAN_STIFFNESS, _BODY_MEAN_STIFFNESS = 0.004, 5e-7
_HIGH_DOSE_STIFFNESS, _HIGH_DOSE_RATIO = 0.006, 0.5
_PEAK_DOSE_STIFFNESS, _PEAK_DOSE_RATIO = 0.02, 0.8
_STEREOTACTIC_RING_STIFFNESS, _RING_DOSE_RATIO = 0.003, 0.4
_GRADIENT_STIFFNESS, _GRADIENT_DOSE_RATIO, _GRADIENT_VOLUME_RATIO = 0.02, 0.42, 1.5
_PREDICTED_MAX_STIFFNESS, _PREDICTED_VOLUME_STIFFNESS = 0.005, 0.001
_SOFT_CAP_STIFFNESS, _TARGET_TERM_STIFFNESS = 0.03, 0.1
_PARALLEL_WEIGHT = (
    2.0  # added to a parallel organ's weight for its mean dose, since weights describe high doses
)
_MIN_MEAN_FACTOR = 0.3
_DOMINANT_WEIGHT, _DOMINANT_EMPHASIS = 0.88, 1.5
_ORGAN_CC = 60.0  # organs count as this volume, so that each has the same say; less if they are very small
_MAX_ORGAN_CC = 10_000.0  # a larger structure is the body, less some part


def derive_objectives(task: PlanningTask, own_objectives: Sequence[Objective] = ()) -> GoalObjectives:
    """Derive stock objectives and their helper structures from the goals, weights and volumes of `task`.

    Parameters
    ----------
    task
        The targets and goals.
    own_objectives
        A protocol's own objectives. If given, they replace the sparing objectives and the default goals.

    Returns
    -------
    GoalObjectives
        Its `build_objectives()` are the dose-free objectives, and the start of `optimize_to_goals`.
    """
    builder = _Builder(task)
    stated = [goal for goal in task.goals if task.has_volume(goal.role)]
    stated = [goal for goal in stated if not goal.is_index or BODY in task.structures]
    goals = (*stated, *(() if own_objectives else create_default_goals(task, builder.helpers, stated)))
    overruled = find_overruled_goals(task, goals)
    coverage_priority = min((goal.priority for goal in goals if not goal.limits_dose), default=0)
    own_penalties = [o.penalty for o in own_objectives if o.kind in (*COVERAGE_KINDS, "SquaredDeviation")]
    scale = max(own_penalties, default=COVERAGE_PENALTY) / COVERAGE_PENALTY
    groups = []
    for index, goal in enumerate(goals):
        factor = scale * 2.0 ** min(max(coverage_priority - goal.priority, 0), 2)
        factor *= _OVERRULED_MULTIPLIER if index in overruled else 1
        objectives = builder.create_goal_objectives(goal, stated)
        groups.append(tuple(replace(o, penalty=o.penalty * factor) for o in objectives))
    sparing = tuple(own_objectives or builder.create_sparing_objectives(stated))
    helpers = builder.helpers
    return GoalObjectives(
        task,
        helpers.structures,
        helpers.rules,
        goals,
        tuple(groups),
        sparing,
        overruled,
        bool(own_objectives),
    )


class _Builder:
    """Creates objectives with penalties in matRad's units, and the helper structures that they need."""

    def __init__(self, task: PlanningTask) -> None:
        self._task, self.helpers = task, HelperStructures(task)
        self._targets = list(task.target_doses_gy)
        self._penalty_per_cc = COVERAGE_PENALTY / sum(map(task.get_volume_cc, self._targets))

    def create_goal_objectives(
        self, goal: PlanningGoal, stated: Sequence[PlanningGoal]
    ) -> Iterator[Objective]:
        if goal.metric == PEAK_OUTSIDE:
            dose_gy = min(
                _TUMOUR_DOSE_RATIO * self._task.reference_gy, 0.88 * get_max_dose_gy(self._task, stated)
            )
            yield self._create_squared(goal.role, "SquaredUnderdosing", _PEAK_STIFFNESS, dose_gy)
            yield self._create_squared(
                self.helpers.add_rim(goal.role), "SquaredOverdosing", _PEAK_STIFFNESS, dose_gy
            )
        elif goal.is_default and goal.metric == "min_gy":
            skirt = self.helpers.add_margin(goal.role, _TARGET_SKIRT, "skirt")
            yield self._create_squared(
                skirt, "SquaredUnderdosing", _SKIRT_STIFFNESS, goal.limit * (1 + _COVERAGE_OFFSET)
            )
            halo = self.helpers.add_margin(goal.role, _TARGET_HALO, "halo")
            yield self._create_squared(halo, "SquaredUnderdosing", 1, _HALO_DOSE_RATIO * goal.limit)
        elif goal.is_index:
            yield from self._create_index_objectives(goal)
        elif point := goal.get_dvh_point(self.helpers.get_volume_cc(goal.role)):
            yield from self._create_cap(goal, point) if point.is_upper else self._create_coverage(goal, point)
        elif not goal.limits_dose:
            yield self._create_squared(goal.role, "SquaredUnderdosing", _VOLUME_STIFFNESS, goal.limit)
        elif not isinstance(metric := goal.parsed_metric, GeudMetric) or metric.parameter <= 1:
            yield self._create_mean(goal.role, _MEAN_STIFFNESS * self._get_effective_cc(goal.role) / 4)
        else:  # gEUD weighs a voxel by dose ** (exponent - 1), which is small below this dose
            threshold_gy = goal.limit * max(1 - 2 / metric.parameter, 0)
            yield self._create_squared(goal.role, "SquaredOverdosing", _HIGH_DOSE_STIFFNESS, threshold_gy)

    def create_sparing_objectives(self, stated: Sequence[PlanningGoal]) -> Iterator[Objective]:
        """Yield the objectives that lower dose below the goals: in organs, in lower dose levels and in tissue."""
        task, high_gy = self._task, _HIGH_DOSE_RATIO * self._task.reference_gy
        weights = self._get_organ_weights(stated)
        parallel_weights = self._get_parallel_weights([goal for goal in stated if goal.role in weights])
        # Where coverage goals leave part of the targets' surface free, that part should face the organs.
        points = [
            goal.get_dvh_point(task.get_volume_cc(goal.role)) for goal in stated if not goal.limits_dose
        ]
        is_surface_free = any(point and point.volume_pct < _SURFACE_VOLUME_PCT for point in points)
        for role, weight in weights.items():
            effective_cc = self._get_effective_cc(role)
            mean_weight = (weight + parallel_weights.get(role, 0)) / (_PARALLEL_WEIGHT + 0.5)
            mean_weight *= self._get_mean_factor(role)
            yield self._create_mean(role, _MEAN_STIFFNESS * effective_cc * mean_weight)
            # Without the emphasis, the other organs' mean doses would outweigh even a weight near 1.
            emphasis = 1 + _DOMINANT_EMPHASIS * max(weight - _DOMINANT_WEIGHT, 0) / (1 - _DOMINANT_WEIGHT)
            penalty = _HIGH_DOSE_STIFFNESS * effective_cc * weight * emphasis * self._penalty_per_cc
            yield Objective(role, "SquaredOverdosing", penalty, high_gy)
            if role in parallel_weights and is_surface_free:
                penalty = _PEAK_DOSE_STIFFNESS * effective_cc * self._penalty_per_cc
                yield Objective(role, "SquaredOverdosing", penalty, _PEAK_DOSE_RATIO * task.reference_gy)
        for role, dose_gy in task.target_doses_gy.items():
            if higher_roles := [other for other in self._targets if task.target_doses_gy[other] > dose_gy]:
                part = self.helpers.add_exclusive_part(role, higher_roles)
                max_gy = dose_gy * (1.3 if task.is_stereotactic else 1.04)
                yield self._create_squared(part, "SquaredOverdosing", _SOFT_CAP_STIFFNESS, max_gy)
        for term in task.target_weights:
            yield self._create_squared(
                term.role, term.kind, _TARGET_TERM_STIFFNESS * term.penalty, term.dose_gy
            )
        for goal in task.predicted_goals:
            if task.has_volume(goal.role) and (point := goal.get_dvh_point(task.get_volume_cc(goal.role))):
                yield self._create_predicted(goal, point)
        if BODY in task.structures:
            ring = self.helpers.add_ring(self._targets)
            stiffness = _HIGH_DOSE_STIFFNESS * _ORGAN_CC * task.ring_weight / self.helpers.get_volume_cc(ring)
            stiffness += _STEREOTACTIC_RING_STIFFNESS * task.is_stereotactic
            yield self._create_squared(
                ring, "SquaredOverdosing", stiffness, _RING_DOSE_RATIO * task.reference_gy
            )
            if task.is_stereotactic:  # acts on the voxels around the 50 % isodose only, which set R50
                target_cc = sum(map(task.get_volume_cc, self._targets))
                volume_pct = 100 * _GRADIENT_VOLUME_RATIO * target_cc / self.helpers.get_volume_cc(ring)
                dose_gy = _GRADIENT_DOSE_RATIO * task.reference_gy
                yield self._create_squared(ring, "MaxDVH", _GRADIENT_STIFFNESS, dose_gy, min(volume_pct, 100))
            if flash := self.helpers.add_skin_flash():
                yield self._create_squared(
                    flash, "SquaredOverdosing", _SOFT_CAP_STIFFNESS, get_max_dose_gy(self._task, stated)
                )
            yield self._create_mean(BODY, _BODY_MEAN_STIFFNESS * task.get_volume_cc(BODY))

    def _get_mean_factor(self, role: str) -> float:
        """Return how much more than the others an organ's mean dose weighs, if there are weights on mean doses."""
        weights = {r: weight for r, weight in self._task.mean_weights.items() if self._task.has_volume(r)}
        if role not in weights or not (total := sum(weights.values())):
            return 1.0
        return max(weights[role] * len(weights) / total, _MIN_MEAN_FACTOR)

    def _create_predicted(self, goal: PlanningGoal, point: DvhPoint) -> Objective:
        if goal.is_hot_spot(self._task.get_volume_cc(goal.role)) and goal.parsed_metric.is_dose:
            return self._create_squared(
                goal.role, "SquaredOverdosing", _PREDICTED_MAX_STIFFNESS, point.dose_gy
            )
        return self._create_squared(
            goal.role, "MaxDVH", _PREDICTED_VOLUME_STIFFNESS, point.dose_gy, point.volume_pct
        )

    def _get_organ_weights(self, stated: Sequence[PlanningGoal]) -> dict[str, float]:
        """Return weights that sum to 1. An organ that has a goal and no weight gets the smallest weight."""
        task = self._task
        excluded = {
            BODY,
            *self._targets,
            *task.tissue_roles,
            *(g.role for g in stated if not g.limits_dose or g.is_index),
        }
        weights = {role: weight for role, weight in task.organ_weights.items() if task.has_volume(role)}
        roles = dict.fromkeys(goal.role for goal in stated if goal.role not in excluded)
        organs = [
            role
            for role in roles
            if task.get_volume_cc(role) < _MAX_ORGAN_CC and not self._is_in_targets(role)
        ]
        weights = dict.fromkeys(organs, min(weights.values(), default=1.0)) | weights
        total = sum(weights.values()) or 1.0
        return {role: weight / total for role, weight in weights.items()}

    def _is_in_targets(self, role: str) -> bool:
        """Return whether `role` is almost wholly target, as a GTV or a union of targets is."""
        shape, structures = self._task.structures[role].shape, self._task.structures
        overlap_cc = sum(estimate_overlap_cc(shape, structures[target].shape) for target in self._targets)
        return overlap_cc > 0.9 * shape.volume_cc

    def _get_parallel_weights(self, goals: Sequence[PlanningGoal]) -> dict[str, float]:
        """Return a weight for each organ with a goal on its bulk, divided by 4 for each priority below the highest."""
        priorities: dict[str, int] = {}
        for goal in sorted(goals, key=lambda goal: goal.priority):
            point = goal.get_dvh_point(self._task.get_volume_cc(goal.role))
            if point is None or point.volume_pct > _SERIAL_VOLUME_PCT:
                priorities.setdefault(goal.role, goal.priority)
        levels = sorted(set(priorities.values()))
        return {role: _PARALLEL_WEIGHT / 4 ** levels.index(priority) for role, priority in priorities.items()}

    def _create_coverage(self, goal: PlanningGoal, point: DvhPoint) -> Iterator[Objective]:
        dose_gy = point.dose_gy * (1 + _COVERAGE_OFFSET)
        if point.volume_pct < _MIN_DVH_VOLUME_PCT:
            yield self._create_squared(goal.role, "MinDVH", 1, dose_gy, max(point.volume_pct, 0) + 2)
        elif goal.role not in self._targets:  # such as a CTV, whose surface lies in a target's flat dose
            dose_gy += _SURFACE_OFFSET * point.dose_gy * (point.volume_pct >= _SURFACE_VOLUME_PCT)
            yield self._create_squared(goal.role, "SquaredUnderdosing", 1, dose_gy)
        else:
            padded = self.helpers.add_margin(goal.role, _TARGET_PADDING, "padded")
            if point.volume_pct < _SURFACE_VOLUME_PCT:  # the isodose may touch the surface
                yield self._create_squared(goal.role, "SquaredUnderdosing", 1, dose_gy)
                dose_gy *= _PADDING_DOSE_RATIO
            else:
                dose_gy += _SURFACE_OFFSET * point.dose_gy
                # The goal leaves a little of the surface free, where sparing would make the dose plunge.
                skirt = self.helpers.add_margin(goal.role, _TARGET_SKIRT, "skirt")
                yield self._create_squared(
                    skirt, "SquaredUnderdosing", _SKIRT_STIFFNESS, _SKIRT_DOSE_RATIO * dose_gy
                )
            yield self._create_squared(padded, "SquaredUnderdosing", 1, dose_gy)

    def _create_cap(self, goal: PlanningGoal, point: DvhPoint) -> Iterator[Objective]:
        role, volume_cc = goal.role, self.helpers.get_volume_cc(goal.role)
        if not 0 <= point.volume_pct < 100:  # no dose can change whether it is met
            return
        if not goal.is_hot_spot(volume_cc):
            dose_gy = point.dose_gy * (1 - _VOLUME_OFFSET)
            yield self._create_squared(
                role, "MaxDVH", _VOLUME_STIFFNESS, dose_gy, _VOLUME_RATIO * point.volume_pct
            )
        elif role in (BODY, *self._targets):
            yield self._create_squared(role, "SquaredOverdosing", 1, point.dose_gy * (1 - _TARGET_CAP_OFFSET))
        else:
            is_streak = role in self.helpers.rules
            is_near_max = point.volume_pct / 100 * volume_cc <= 0.15 or volume_cc < 5
            if is_near_max and volume_cc < LARGE_VOLUME_CC and not is_streak:
                role = self.helpers.add_margin(role, _ORGAN_PADDING, "PRV")
            stiffness, offset = (_STREAK_STIFFNESS, _STREAK_OFFSET) if is_streak else (1.0, _ORGAN_CAP_OFFSET)
            if (
                point.dose_gy > self._task.reference_gy
            ):  # the organ may lie in the target, and must not cool it
                offset = _TARGET_CAP_OFFSET
            yield self._create_squared(role, "SquaredOverdosing", stiffness, point.dose_gy * (1 - offset))

    def _create_index_objectives(self, goal: PlanningGoal) -> Iterator[Objective]:
        role, reference_gy = goal.role, goal.reference_gy
        if not goal.limits_dose:  # a lower bound on spill needs no objective
            return
        if goal.metric == "d2cm_pct":
            distant = self.helpers.add_distant_tissue([role], 20 - self._task.grid_mm)
            dose_gy = goal.limit / 100 * reference_gy * (1 - _ORGAN_CAP_OFFSET)
            yield self._create_squared(distant, "SquaredOverdosing", _STREAK_STIFFNESS, dose_gy)
        elif goal.metric == "hi":
            half_range_gy = 0.4 * goal.limit * reference_gy
            yield self._create_squared(role, "SquaredOverdosing", 1, reference_gy + half_range_gy)
            yield self._create_squared(role, "SquaredUnderdosing", 1, reference_gy - half_range_gy)
        elif goal.metric == "spill105_pct":
            ring = self.helpers.add_ring([role])
            yield self._create_squared(ring, "SquaredOverdosing", _VOLUME_STIFFNESS, 1.05 * reference_gy)
        elif goal.metric == "r50":
            volume_pct = 100 * goal.limit * self._task.get_volume_cc(role) / self._task.get_volume_cc(BODY)
            dose_gy = reference_gy / 2 * (1 - 2 * _VOLUME_OFFSET)
            yield self._create_squared(
                BODY, "MaxDVH", _VOLUME_STIFFNESS, dose_gy, min(_VOLUME_RATIO * volume_pct, 100)
            )
        else:  # the voxel centres on both sides of the surface hold the reference isodose between them
            ring, offset_gy = self.helpers.add_ring([role]), _CONFORMITY_OFFSET * reference_gy
            yield self._create_squared(
                ring, "SquaredOverdosing", _CONFORMITY_STIFFNESS, reference_gy - offset_gy
            )
            if goal.metric == "ci":
                yield self._create_squared(
                    role, "SquaredUnderdosing", _CONFORMITY_STIFFNESS, reference_gy + offset_gy
                )

    def _create_squared(
        self,
        role: str,
        kind: ObjectiveKind,
        stiffness: float,
        dose_gy: float,
        volume_pct: float | None = None,
    ) -> Objective:
        penalty = stiffness * self.helpers.get_volume_cc(role) * self._penalty_per_cc
        return Objective(role, kind, penalty, dose_gy, volume_pct)

    def _create_mean(self, role: str, stiffness_cc: float) -> Objective:
        """matRad evaluates dose per fraction, so a linear term needs the fraction dose to match squared ones."""
        fraction_gy = self._task.reference_gy / self._task.fraction_count
        return Objective(role, "MeanDose", stiffness_cc * self._penalty_per_cc * fraction_gy, 0.0)

    def _get_effective_cc(self, role: str) -> float:
        volume_cc = self._task.get_volume_cc(role)
        return min(2 * volume_cc, _ORGAN_CC)
