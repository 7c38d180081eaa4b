"""Direct aperture optimisation: L-BFGS-B over leaf positions and weights, on the stock objectives."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from kbp_core.delivery.apertures import ApertureSet, FluenceCost, OptimizationStage
from kbp_core.delivery.complexity import compute_mu_per_cgy, get_max_mu_per_cgy, is_stereotactic
from kbp_core.delivery.fields import FieldLayout
from kbp_core.delivery.problem import ApertureProblem, ReferenceDose
from kbp_core.domain.objectives import Objective
from kbp_core.geometry.grid import FloatArray
from kbp_core.optimize.lbfgsb import minimize_in_bounds
from kbp_core.optimize.stock_convergence import ConvergenceMonitor
from kbp_core.optimize.stock_terms import NEGLIGIBLE_COST
from kbp_core.progress import Progress, ignore_progress

_WINDOW = 8  # the iterations over which a stage's decrease is measured
_LEAF_STEP_MM = 5.0  # the step scale of a leaf of this width
_WEIGHT_STEP_SCALE = 0.35  # the step scale of weights, relative to that of leaves
_WEIGHT_OFFSET_FRACTION = 1.0  # of the mean weight; bounds the leaf step scale of low-weight apertures
# The fraction of the maximum MU/cGy above which the excess is penalised. It is lower for stereotactic fractions,
# whose MU take minutes to deliver.
_MU_ONSET, _STEREOTACTIC_MU_ONSET = 0.92, 0.8
_EXCESS_MU_PENALTY = 20.0  # for twice that many MU, relative to the cost
_FLUENCE_STAGES = ((20, 0.15), (60, 0.08))  # iterations and screening margin
_FLUENCE_ROUGHNESS_PENALTY = (
    0.3  # for all adjacent cells differing by the initial fluence, relative to the cost
)


def optimize_fluence(
    problem: ApertureProblem,
    layout: FieldLayout,
    objectives: Sequence[Objective],
    cost_scale: float,
    compute_scale_factor: Callable[[FloatArray], float],
) -> FloatArray:
    """Return smooth, flattened fluence maps that nearly minimise `objectives`, to be sequenced into segments."""
    is_usable = layout.find_usable_cells().ravel()
    unit_mu = compute_scale_factor(is_usable.astype(float))
    relative = is_usable.astype(float)
    roughness_factor = _FLUENCE_ROUGHNESS_PENALTY * cost_scale / is_usable.sum()

    def evaluate(x: FloatArray, cost: FluenceCost) -> tuple[float, FloatArray]:
        relative[is_usable] = x
        value, gradient = cost(unit_mu * relative)
        gradient = unit_mu * gradient
        for axis in (1, 2):
            steps = np.diff(relative.reshape(layout.shape), axis=axis)
            value += roughness_factor * (steps**2).sum()
            gradient -= 2 * roughness_factor * np.diff(steps, axis=axis, prepend=0, append=0).ravel()
        return value, gradient[is_usable]

    bounds = np.tile([0, np.inf], (is_usable.sum(), 1))
    for iteration_count, margin in _FLUENCE_STAGES:
        cost = problem.build_cost(objectives, unit_mu * relative, None, margin=margin)
        relative[is_usable] = minimize_in_bounds(
            partial(evaluate, cost=cost), relative[is_usable], bounds, iteration_count
        )
    return unit_mu * relative


class ApertureOptimizer:
    """Optimises `apertures` in place. `cost_scale`, the cost of a good plan, scales the non-dose penalties."""

    def __init__(self, apertures: ApertureSet, problem: ApertureProblem, cost_scale: float) -> None:
        self._apertures, self.problem = apertures, problem
        self._cost_scale = max(cost_scale, NEGLIGIBLE_COST)
        prescription = problem.setup.prescription
        onset = _STEREOTACTIC_MU_ONSET if is_stereotactic(prescription) else _MU_ONSET
        self._per_cgy = compute_mu_per_cgy(1.0, prescription)
        self._onset_mu = onset * get_max_mu_per_cgy(apertures.limits, apertures.technique) / self._per_cgy

    def run(
        self,
        objectives: Sequence[Objective],
        stages: Sequence[OptimizationStage],
        reference: ReferenceDose | None = None,
        progress: Progress = ignore_progress,
    ) -> None:
        """Run `stages` in order, on the fast dose model, corrected to agree with `reference`."""
        apertures = self._apertures
        for stage in stages:
            if stage.prune_first:
                apertures.prune()
            cost = self.problem.build_cost(
                objectives,
                apertures.compute_fluence(),
                reference,
                margin=stage.margin,
                is_draft=stage.is_draft,
            )
            variables = _ScaledVariables(apertures)
            evaluate = partial(self._evaluate, variables=variables, cost=cost, blur_mm=stage.blur_mm)
            monitor = ConvergenceMonitor(
                stage.tolerance, _WINDOW, lambda *_: progress("Shaping apertures", None)
            )
            variables.update_apertures(
                minimize_in_bounds(
                    evaluate, variables.start, variables.bounds, stage.iterations, monitor.record_value
                )
            )
        apertures.enforce_limits()

    def _evaluate(
        self, x: FloatArray, variables: "_ScaledVariables", cost: FluenceCost, blur_mm: float
    ) -> tuple[float, FloatArray]:
        apertures, cost_scale = self._apertures, self._cost_scale
        variables.update_apertures(x)
        value, position_gradient, weight_gradient = apertures.evaluate(cost, blur_mm)
        penalty, penalty_position_gradient, penalty_weight_gradient = apertures.compute_regularization()
        mu, price = apertures.weights.sum(), apertures.mu_penalty * self._per_cgy
        excess = max(mu / self._onset_mu - 1, 0)
        penalty += price * mu + _EXCESS_MU_PENALTY * excess**2
        penalty_weight_gradient += price + 2 * _EXCESS_MU_PENALTY * excess / self._onset_mu
        return value + cost_scale * penalty, variables.compute_gradient(
            position_gradient + cost_scale * penalty_position_gradient,
            weight_gradient + cost_scale * penalty_weight_gradient,
        )


class _ScaledVariables:
    """The apertures as one scaled vector with box bounds.

    Each leaf pair has two variables, which may cross. The leaves are symmetric about their mean and at least
    the minimum gap apart, so no constraint between the two is needed.
    """

    def __init__(self, apertures: ApertureSet) -> None:
        self._apertures, min_gap_mm = apertures, apertures.min_gap_mm
        aperture_indices, rows = apertures.is_active.nonzero()
        self._leaf_indices = np.ravel_multi_index(
            (aperture_indices, [[0], [1]], rows), apertures.positions_mm.shape
        )
        first, second = apertures.positions_mm.take(self._leaf_indices)
        low, high = apertures.windows_mm[aperture_indices].T
        # A closed pair has a zero gradient, so it starts slightly open.
        middle = (first + second) / 2
        half_distance = np.sqrt(np.maximum((second - first) ** 2 - min_gap_mm**2, min_gap_mm**2 / 16)) / 2
        min_weights, max_weights = apertures.weight_bounds
        # The exponent keeps each lower bound below its upper bound.
        margin_factor = np.minimum(apertures.weight_margin_factor, (max_weights / min_weights) ** 0.45)
        lower = np.r_[np.tile(low + min_gap_mm / 2, 2), min_weights * margin_factor]
        upper = np.r_[np.tile(high - min_gap_mm / 2, 2), max_weights / margin_factor]

        # Scale the variables so that a unit step in any of them changes the dose about equally.
        weights = apertures.compute_aperture_weights()
        heights = np.diff(apertures.layout.leaf_edges_mm)[rows] / _LEAF_STEP_MM
        leaf_weights = (weights + _WEIGHT_OFFSET_FRACTION * weights.mean())[aperture_indices]
        leaf_scale = _LEAF_STEP_MM / (leaf_weights * np.sqrt(heights))
        weight_scale = _WEIGHT_STEP_SCALE / np.sqrt(
            (second - first) @ heights / _LEAF_STEP_MM / len(weights) + 1
        )
        self._scale = weights.mean() * np.r_[leaf_scale, leaf_scale, np.full(len(min_weights), weight_scale)]
        self.start = (
            np.clip(np.r_[middle - half_distance, middle + half_distance, apertures.weights], lower, upper)
            / self._scale
        )
        self.bounds = np.column_stack([lower, upper]) / self._scale[:, None]
        self._pair_count = len(middle)

    def update_apertures(self, x: FloatArray) -> None:
        """Set the apertures' positions and weights from the scaled vector `x`."""
        apertures = self._apertures
        first, second, apertures.weights = np.split(x * self._scale, [self._pair_count, 2 * self._pair_count])
        middle, half_distance = (first + second) / 2, (second - first) / 2
        half_gap = np.sqrt(half_distance**2 + apertures.min_gap_mm**2 / 4)
        apertures.positions_mm.put(self._leaf_indices, np.array([middle - half_gap, middle + half_gap]))
        self._slope = half_distance / half_gap

    def compute_gradient(self, position_gradient: FloatArray, weight_gradient: FloatArray) -> FloatArray:
        """Return the gradient with respect to the vector last passed to `update_apertures`."""
        first, second = position_gradient.take(self._leaf_indices)
        middle_gradient, distance_gradient = (first + second) / 2, (second - first) * self._slope / 2
        return (
            np.r_[middle_gradient - distance_gradient, middle_gradient + distance_gradient, weight_gradient]
            * self._scale
        )
