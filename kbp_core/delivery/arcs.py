"""Arcs of alternating direction: an aperture for each control point, and a weight for each interval."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise, product

import numpy as np

from kbp_core.delivery.apertures import LEAF_RESOLUTION_MM, ApertureSet, OptimizationStage
from kbp_core.delivery.fields import FieldLayout
from kbp_core.delivery.fluence import Sweeps
from kbp_core.domain.case import Arc
from kbp_core.domain.delivery import DeliveryBeam
from kbp_core.domain.machine_limits import MachineLimits
from kbp_core.geometry.grid import FloatArray

_BLOCKED_FRACTIONS = (0.45, 0.3, 0.15, 0.0)  # of the target's width, tried in turn
_WINDOW_SHIFTS = np.linspace(0, 1, 7)  # fractions of the width by which the targets exceed the leaf span
_WINDOW_ANGLE_COUNT = 25
_REPEAT_EXPOSURE = 0.1  # the worth of a further arc that exposes a point from the same angle
_MAX_INITIAL_MU_FRACTION = 0.65  # of the machine's maximum MU
# Penalties, relative to the cost:
_LEAF_SPEED_PENALTY = 5e-5  # for one leaf that exceeds its maximum travel by 1 mm
_LEAF_MOTION_PENALTY = 4e-4  # for all leaves moving 1 mm in every interval
_WEIGHT_VARIATION_PENALTY = 0.02  # for all weights differing from their neighbours by the mean weight


def compute_control_points_deg(arc: Arc, limits: MachineLimits) -> FloatArray:
    """Return the gantry angles of an arc's control points: clockwise, and evenly spaced to the nearest 0.1°."""
    start, span = round(10 * arc.start_deg), round(10 * arc.span_deg)
    count = math.ceil(span / int(10 * limits.control_point_deg))
    return (start + np.arange(count + 1) * span // count) % 3600 / 10


class ArcApertures(ApertureSet):
    """The apertures of arcs with `control_point_counts`, each stored clockwise like the fields of `layout`.

    Leaf travel per interval is limited to what is possible at maximum gantry speed, whatever the MU.
    """

    technique = "arcs"
    # Coverage is stiff: once leaves provide it, they hardly move to spare an organ. So sparing comes first.
    initial_stages = (
        OptimizationStage(15, 0.15, is_draft=True, sparing_factor=15),
        OptimizationStage(45, 0.06, is_draft=True, sparing_factor=15, tolerance=0.004),
        OptimizationStage(40, 0.06, is_draft=True, sparing_factor=4, tolerance=0.004),
        OptimizationStage(40, 0.05, prune_first=True, tolerance=0.006),
    )
    corrected_stages = (OptimizationStage(70, 0.04, tolerance=0.0015),)
    round_stage = OptimizationStage(50, 0.03, tolerance=0.0015)
    mu_penalty = 0.03
    edge_penalty = 0.05

    def __init__(self, layout: FieldLayout, control_point_counts: Sequence[int]) -> None:
        super().__init__(layout)
        limits = self.limits
        self._arcs = [slice(*ends) for ends in pairwise(np.cumsum([0, *control_point_counts]).tolist())]
        # Each interval's first control point; its second is the next.
        self._firsts = np.concatenate([np.arange(arc.start, arc.stop - 1) for arc in self._arcs])
        self._is_consecutive = np.diff(self._firsts) == 1
        self._steps_deg = np.diff(layout.orientations_deg[:, 0])[self._firsts] % 360
        self._min_durations_s = self._steps_deg / limits.max_gantry_speed_deg_s
        self._max_move_mm = limits.leaf_speed_mm_s * self._min_durations_s.min() - 2 * LEAF_RESOLUTION_MM
        max_durations_s = self._steps_deg / limits.min_gantry_speed_deg_s
        self.weight_bounds = np.array(
            [
                limits.min_dose_rate_mu_min / 60 * self._min_durations_s + 0.002,
                (limits.max_dose_rate_mu_min - 0.01) / 60 * max_durations_s - 0.002,
            ]
        )
        self._has_offset_windows = any(
            np.ptp(layout.compute_window_mm(arc)) > layout.max_span_mm for arc in self._arcs
        )
        self.windows_mm = np.repeat(self._choose_windows_mm(), control_point_counts, axis=0)
        self._initialize_positions(_BLOCKED_FRACTIONS[0])

    def _get_side(self, arc_index: int) -> float:
        """Return the side of the target on which an arc starts: 0 for X1, 1 for X2, or 0.5 if it has no partner.

        Identical arcs would have identical gradients, and so stay identical.
        """
        if (partner_index := arc_index ^ 1) == len(self._arcs):
            return 0.5
        own_mm, partner_mm = (self.windows_mm[self._arcs[i].start].sum() for i in (arc_index, partner_index))
        # Between two targets, an arc that started opposite its offset would expose only the gap.
        is_offset = self._has_offset_windows and own_mm != partner_mm
        return float(own_mm > partner_mm) if is_offset else arc_index % 2

    def _choose_windows_mm(self) -> list[FloatArray]:
        """Return each arc's range of X.

        If the targets are wider than the leaf span, the ranges are shifted so that each part of them is exposed
        from as many gantry angles as possible.
        """
        windows_mm, exposures = [], []  # for each arc: (shifts, 2), and the mask (shifts, angles, points)
        for arc in self._arcs:
            low_mm, high_mm = self.layout.compute_window_mm(arc)
            excess_mm = max(high_mm - low_mm - self.layout.max_span_mm, 0)
            shifts = _WINDOW_SHIFTS[:, None] if excess_mm else np.full((1, 1), 0.5)
            excess_mm += 2 * LEAF_RESOLUTION_MM
            options_mm = np.array([low_mm, high_mm - excess_mm]) + shifts * excess_mm
            indices = np.linspace(arc.start, arc.stop - 1, _WINDOW_ANGLE_COUNT).round().astype(int)
            x_mm = self.layout.surface_x_mm[indices]
            windows_mm.append(options_mm)
            exposures.append(np.array([(x_mm >= low) & (x_mm <= high) for low, high in options_mm]))

        def compute_cost(shifts: tuple[int, ...]) -> float:
            arc_counts = np.sum([arc[shift] for arc, shift in zip(exposures, shifts, strict=True)], axis=0)
            exposure = (arc_counts > 0).mean(axis=0) + _REPEAT_EXPOSURE * arc_counts.mean(axis=0)
            return float(((exposure + 0.05) ** -2).sum())

        best = min(product(*(range(len(options_mm)) for options_mm in windows_mm)), key=compute_cost)
        return [options_mm[shift] for options_mm, shift in zip(windows_mm, best, strict=True)]

    def initialize_weights(self, compute_scale_factor: Callable[[FloatArray], float]) -> None:
        """Scale the weights, with each arc open to as near half the target as the MU limit allows."""
        for blocked_fraction in _BLOCKED_FRACTIONS:
            self._initialize_positions(blocked_fraction)
            self.weights = self.weights * compute_scale_factor(self.compute_fluence())
            if (self.weights <= _MAX_INITIAL_MU_FRACTION * self.weight_bounds[1]).all():
                break

    def _initialize_positions(self, blocked_fraction: float) -> None:
        """Open each arc on its side of the target. A pair that misses the target closes beside the nearest open one."""
        outlines_mm = self.layout.outlines_mm
        is_covering, rows = ~np.isnan(outlines_mm[:, 0]), np.arange(outlines_mm.shape[2])
        nearest = np.where(is_covering[:, None], np.abs(rows[:, None] - rows), len(rows)).argmin(axis=2)
        low_mm, high_mm = np.nan_to_num(np.take_along_axis(outlines_mm, nearest[:, None], 2)).swapaxes(0, 1)
        sides = np.concatenate(
            [np.full((a.stop - a.start, 1), self._get_side(i)) for i, a in enumerate(self._arcs)]
        )
        # An arc without a partner sweeps from side to side, about every 50°.
        sides = np.where(
            sides == 0.5, 0.5 + np.sin(np.radians(7 * self.layout.orientations_deg[:, :1])) / 2, sides
        )
        window_low_mm, window_high_mm = self.windows_mm.T[:, :, None]
        low_mm, high_mm = np.clip([low_mm, high_mm], window_low_mm, window_high_mm)
        blocked_mm = np.where(is_covering, blocked_fraction, 1.0) * (high_mm - low_mm)
        low_mm = np.clip(low_mm + sides * blocked_mm, window_low_mm, window_high_mm - self.min_gap_mm)
        high_mm = np.clip(high_mm - (1 - sides) * blocked_mm, low_mm + self.min_gap_mm, window_high_mm)
        self.positions_mm, self.weights = np.stack([low_mm, high_mm], axis=1), self._steps_deg.copy()
        self._set_active_pairs(np.ones(is_covering.shape, bool))
        self.enforce_limits()

    def _build_sweeps(self, blur_mm: float) -> Sweeps:
        """Return two sweeps for each interval: from each of its control points to its midpoint."""
        indices = np.r_[self._firsts, self._firsts + 1]
        starts_mm = self.positions_mm[indices]
        midpoints_mm = (starts_mm[: len(self._firsts)] + starts_mm[len(self._firsts) :]) / 2
        stops_mm = np.concatenate([midpoints_mm, midpoints_mm])
        return Sweeps(starts_mm, stops_mm, np.tile(self.weights / 2, 2), indices, self._jaws_mm[indices])

    def _backpropagate(
        self, start_gradient: FloatArray, stop_gradient: FloatArray, weight_gradient: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        halves = (2, -1, *start_gradient.shape[1:])
        first, second = start_gradient.reshape(halves) + stop_gradient.reshape(halves).mean(axis=0)
        return self._sum_at_control_points(first, second), weight_gradient.reshape(2, -1).mean(axis=0)

    def _sum_at_control_points(self, first: FloatArray, second: FloatArray) -> FloatArray:
        """Sum the intervals' values (intervals, ...) at their `first` and `second` ends: (control points, ...)."""
        total = np.zeros((len(self.positions_mm), *first.shape[1:]))
        total[self._firsts] = first
        total[self._firsts + 1] += second
        return total

    def compute_regularization(self) -> tuple[float, FloatArray, FloatArray]:
        penalty, position_gradient, weight_gradient = super().compute_regularization()
        moves_mm = np.diff(self.positions_mm, axis=0)[self._firsts]
        excess_mm = moves_mm - np.clip(moves_mm, -0.95 * self._max_move_mm, 0.95 * self._max_move_mm)
        move_gradient = 2 * (
            _LEAF_SPEED_PENALTY * excess_mm + _LEAF_MOTION_PENALTY / moves_mm.size * moves_mm
        )
        penalty += _LEAF_SPEED_PENALTY * (excess_mm**2).sum() + _LEAF_MOTION_PENALTY * (moves_mm**2).mean()
        mean = self.weights.mean()
        differences = np.diff(self.weights) * self._is_consecutive / mean
        factor = _WEIGHT_VARIATION_PENALTY / len(self.weights)
        variation_penalty = factor * (differences**2).sum()
        weight_gradient -= np.diff(2 * factor * differences / mean, prepend=0, append=0)
        return (
            penalty + variation_penalty,
            position_gradient + self._sum_at_control_points(-move_gradient, move_gradient),
            weight_gradient - 2 * variation_penalty / self.weights.sum(),
        )

    def compute_aperture_weights(self) -> FloatArray:
        return self._sum_at_control_points(self.weights / 2, self.weights / 2)

    def prune(self) -> None:
        """Park the pairs that stay closed throughout an arc, unless that is all of them."""
        is_open, is_active = self._find_open_pairs(), self.is_active.copy()
        for arc in self._arcs:
            if is_open[arc].any():
                is_active[arc] = is_open[arc].any(axis=0)
        self._set_active_pairs(is_active)

    def enforce_limits(self) -> None:
        # Clipping both banks in this way preserves the window and the minimum gap.
        positions_mm, max_mm = self.positions_mm, self._max_move_mm
        for k in self._firsts:
            positions_mm[k + 1] = np.clip(
                positions_mm[k + 1], positions_mm[k] - max_mm, positions_mm[k] + max_mm
            )

    def _build_beams(self, mu: FloatArray) -> list[DeliveryBeam]:
        # The dose rate at maximum gantry speed, rounded down so that this speed is not exceeded.
        rates = np.floor(6000 * mu / self._min_durations_s) / 100
        rates = np.clip(rates, self.limits.min_dose_rate_mu_min, self.limits.max_dose_rate_mu_min)
        beams = []
        for index, arc in enumerate(self._arcs):
            step = -1 if index % 2 else 1
            control_points = list(range(arc.start, arc.stop))[::step]
            intervals = np.arange(arc.start - index, arc.stop - index - 1)[::step]
            _, collimator_deg, couch_deg = self.layout.orientations_deg[arc.start].tolist()
            beams.append(
                DeliveryBeam(
                    "CW" if step > 0 else "CC",
                    self.layout.orientations_deg[control_points, 0],
                    *self._compute_collimator_mm(control_points, self.windows_mm[arc.start]),
                    np.r_[0, mu[intervals].cumsum()].round(3),
                    rates[np.r_[intervals, intervals[-1]]],
                    collimator_deg=collimator_deg,
                    couch_deg=couch_deg,
                )
            )
        return beams
