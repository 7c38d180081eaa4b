"""The state that arcs and segments share during optimisation: leaf positions in mm, and weights in MU."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from kbp_core.delivery.fields import JAW_MARGIN_MM, PARKING_OFFSET_MM, FieldLayout
from kbp_core.delivery.fluence import LeafFluenceModel, Sweeps
from kbp_core.domain.delivery import DeliveryBeam, Technique
from kbp_core.geometry.grid import FloatArray, Mask

LEAF_RESOLUTION_MM = 0.01  # the resolution of leaf positions, and the safety margin to each limit
_CLOSED_GAP_FACTOR = 1.5  # a pair within this multiple of the minimum gap counts as closed

FluenceCost = Callable[[FloatArray], tuple[float, FloatArray]]


class OptimizationStage(NamedTuple):
    """One run of the optimiser. It omits voxels more than `margin` times the prescription below their limits."""

    iterations: int
    margin: float
    blur_mm: float = 0.0  # half-width of a virtual sweep of static leaves, which smooths the cost function
    prune_first: bool = False  # whether closed leaf pairs are parked before this stage
    is_draft: bool = False  # whether it uses a sample of the voxels
    sparing_factor: float = 1.0  # on the sparing objectives; used by the initial stages only
    tolerance: float = 1e-4  # a relative decrease of the cost, over a few iterations, that ends the stage


class ApertureSet(ABC):
    """Leaf positions and weights under optimisation.

    Attributes
    ----------
    positions_mm
        (apertures, 2 banks, rows). The pairs that are `is_active` (apertures, rows) stay within `windows_mm`
        (apertures, 2), and the others are parked.
    weights, weight_bounds
        One fraction's MU, and their bounds (2, weights).
    """

    technique: Technique
    initial_stages: tuple[OptimizationStage, ...]  # on the fast dose model alone
    corrected_stages: tuple[OptimizationStage, ...]  # in the first round of the goal loop
    round_stage: OptimizationStage  # in each further round of the goal loop
    mu_penalty: float  # of 1 MU/cGy, relative to the cost
    edge_penalty: float  # of a step of 10 mm between all adjacent leaves, relative to the cost
    weight_margin_factor = 1.03  # kept between the weights and their bounds, for later normalisation
    positions_mm: FloatArray
    is_active: Mask
    windows_mm: FloatArray
    weights: FloatArray
    weight_bounds: FloatArray

    def __init__(self, layout: FieldLayout) -> None:
        self.layout, self.limits = layout, layout.limits
        self.min_gap_mm = self.limits.leaf_gap_mm + 2 * LEAF_RESOLUTION_MM
        self._fluence_model = LeafFluenceModel(
            layout.u_edges_mm,
            layout.leaf_edges_mm,
            layout.leaf_edges_mm,
            self.limits.leaf_transmission,
            self.limits.dosimetric_leaf_gap_mm,
        )

    @abstractmethod
    def initialize_weights(self, compute_scale_factor: Callable[[FloatArray], float]) -> None:
        """Scale the weights by the factor that `compute_scale_factor` returns for their fluence."""

    def compute_fluence(self) -> FloatArray:
        """Compute the flattened fluence maps, in MU."""
        return self._fluence_model.compute_maps(self._build_sweeps(0.0), self.layout.shape[0]).ravel()

    def evaluate(self, cost: FluenceCost, blur_mm: float) -> tuple[float, FloatArray, FloatArray]:
        """Return `cost` of the fluence, and its gradients with respect to `positions_mm` and `weights`."""
        sweeps, shape = self._build_sweeps(blur_mm), self.layout.shape
        value, gradient = cost(self._fluence_model.compute_maps(sweeps, shape[0]).ravel())
        return value, *self._backpropagate(
            *self._fluence_model.compute_gradients(sweeps, gradient.reshape(shape))
        )

    def compute_regularization(self) -> tuple[float, FloatArray, FloatArray]:
        """Return the penalty on modulation, relative to the cost, and its position and weight gradients."""
        is_adjacent = (self.is_active[:, 1:] & self.is_active[:, :-1])[:, None]
        steps_mm = np.diff(self.positions_mm) * is_adjacent
        # Nearly linear in the step, so that a shape may still follow an organ's edge.
        lengths_mm, factor = np.sqrt(steps_mm**2 + 9), self.edge_penalty / (20 * max(is_adjacent.sum(), 1))
        gradient, step_gradient = np.zeros_like(self.positions_mm), factor * steps_mm / lengths_mm
        gradient[..., 1:] = step_gradient
        gradient[..., :-1] -= step_gradient
        return factor * float((lengths_mm - 3).sum()), gradient, np.zeros_like(self.weights)

    @abstractmethod
    def _build_sweeps(self, blur_mm: float) -> Sweeps: ...

    @abstractmethod
    def _backpropagate(
        self, start_gradient: FloatArray, stop_gradient: FloatArray, weight_gradient: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        """Apply the transpose of `_build_sweeps`, returning the position and weight gradients."""

    @abstractmethod
    def compute_aperture_weights(self) -> FloatArray:
        """Return the MU delivered through each aperture, (apertures,)."""

    @abstractmethod
    def prune(self) -> None:
        """Park the leaf pairs that are closed, as far as the technique allows."""

    def enforce_limits(self) -> None:  # noqa: B027
        """Project `positions_mm` onto the limits that `compute_regularization` only penalises."""

    @abstractmethod
    def _build_beams(self, mu: FloatArray) -> list[DeliveryBeam]: ...

    def build_beams(self, factor: float = 1.0) -> list[DeliveryBeam]:
        """Build the control points, with the weights times `factor`, within their bounds and rounded to 0.001 MU."""
        return self._build_beams(np.clip(self.weights * factor, *self.weight_bounds).round(3))

    def find_weight_factor(self, total_factor: float) -> float | None:
        """Return the factor for `build_beams` that multiplies the total MU by `total_factor`, or None if there is none.

        It equals `total_factor` unless that takes some weights beyond their bounds.
        """
        weights, (lower, upper) = self.weights, self.weight_bounds
        if ((total_factor * weights >= lower) & (total_factor * weights <= upper)).all():
            return total_factor
        factors = np.sort(np.r_[self.weight_bounds.ravel() / np.tile(weights, 2), total_factor])
        factors = factors[np.isfinite(factors)]
        totals = np.clip(factors[:, None] * weights, lower, upper).sum(axis=1) / weights.sum()
        return (
            float(np.interp(total_factor, totals, factors))
            if totals[0] <= total_factor <= totals[-1]
            else None
        )

    def _find_open_pairs(self) -> Mask:
        """Return the mask (apertures, rows) of the pairs that are clearly open. The widest always is."""
        gaps_mm = np.diff(self.positions_mm, axis=1)[:, 0]
        return gaps_mm >= min(_CLOSED_GAP_FACTOR * self.min_gap_mm, gaps_mm.max())

    def _set_active_pairs(self, is_active: Mask) -> None:
        """Park the other pairs, and set the jaws that the optimiser assumes. Each aperture needs an active pair."""
        self.is_active, edges_mm = is_active, self.layout.leaf_edges_mm
        parked_mm = self.windows_mm[:, :1, None] - JAW_MARGIN_MM - PARKING_OFFSET_MM
        self.positions_mm = np.where(is_active[:, None], self.positions_mm, parked_mm)
        y_mm = np.column_stack(
            [edges_mm[is_active.argmax(axis=1)], edges_mm[-1 - is_active[:, ::-1].argmax(axis=1)]]
        )
        self._jaws_mm = np.stack([self.windows_mm + np.array([-1, 1]) * JAW_MARGIN_MM, y_mm], axis=1)

    def _compute_collimator_mm(
        self, indices: list[int], range_mm: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        """Return leaves (n, 2, pairs) and jaws (n, 2, 2) of apertures with equal active pairs, within `range_mm`."""
        rows = np.flatnonzero(self.is_active[indices[0]])
        x_mm = np.round([range_mm.min() - JAW_MARGIN_MM, range_mm.max() + JAW_MARGIN_MM], 2)
        jaws_mm = np.array([x_mm, self._jaws_mm[indices[0], 1]])
        jaws_mm[:, 0] = np.minimum(jaws_mm[:, 0], self.limits.jaw_overtravel_mm)
        jaws_mm[:, 1] = -np.minimum(-jaws_mm[:, 1], self.limits.jaw_overtravel_mm)
        parked_mm = round(jaws_mm[0, 0] - PARKING_OFFSET_MM, 2)
        leaves_mm = np.full((len(indices), 2, self.limits.leaf_pairs), parked_mm)
        leaves_mm[:, :, rows + self.layout.first_pair] = self.positions_mm[indices][:, :, rows].round(2)
        return leaves_mm, np.tile(jaws_mm, (len(indices), 1, 1))
