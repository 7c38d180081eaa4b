"""The fluence through a multileaf collimator, and its gradient.

A *sweep* is an interval in which every leaf moves linearly between two positions. Each leaf end is retracted by
half the dosimetric leaf gap, the leaves transmit a fixed fraction, and the jaws transmit nothing. A cell of a
fluence map holds the exact mean of that fluence over its area. Maps are (maps, rows along Y, columns along X).
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kbp_core.geometry.grid import FloatArray, IntArray
from kbp_core.jit import helper, kernel

_MIN_TRAVEL = 1e-6  # in column widths; a lower bound on the travel, which is a divisor
_KernelArguments = tuple[
    FloatArray, FloatArray, FloatArray, IntArray, FloatArray, IntArray, IntArray, FloatArray, float
]


class Sweeps(NamedTuple):
    """Leaf motion along the collimator's X. Positions may lie outside the map or behind the jaws."""

    starts_mm: FloatArray  # (sweeps, 2 banks, pairs)
    stops_mm: FloatArray  # (sweeps, 2 banks, pairs)
    weights: FloatArray  # (sweeps,)
    map_indices: IntArray  # (sweeps,)
    jaws_mm: FloatArray  # (sweeps, 2, 2): ((X1, X2), (Y1, Y2))


@dataclass(frozen=True, eq=False)
class LeafFluenceModel:
    """The map from `Sweeps` to fluence maps, which both the optimiser and the reported dose use.

    Parameters
    ----------
    u_edges_mm, v_edges_mm
        The ascending boundaries of the maps' columns, which must be evenly spaced, and of their rows.
    leaf_edges_mm
        The boundaries of the sweeps' leaf pairs: any contiguous part of the collimator that covers the Y jaws.
    transmission
        The fraction of the fluence that passes through a leaf.
    dosimetric_leaf_gap_mm
        The width that rounded leaf ends add to each pair's opening.
    """

    u_edges_mm: FloatArray
    v_edges_mm: FloatArray
    leaf_edges_mm: FloatArray
    transmission: float
    dosimetric_leaf_gap_mm: float

    @property
    def _column_mm(self) -> float:
        return float(self.u_edges_mm[1] - self.u_edges_mm[0])

    def compute_maps(self, sweeps: Sweeps, map_count: int) -> FloatArray:
        """Return the fluence (`map_count`, rows, columns), in the unit of the sweeps' weights."""
        maps = np.zeros((map_count, len(self.v_edges_mm) - 1, len(self.u_edges_mm) - 1))
        _add_sweeps(*self._build_kernel_arguments(sweeps), maps)
        return maps

    def compute_gradients(
        self, sweeps: Sweeps, map_gradient: FloatArray
    ) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Return the gradients with respect to `starts_mm`, `stops_mm` and `weights`, given that of the maps."""
        starts, stops = np.zeros((2, *sweeps.starts_mm.shape))
        weights = np.zeros(len(sweeps.weights))
        _add_sweep_gradients(*self._build_kernel_arguments(sweeps), map_gradient, starts, stops, weights)
        return starts / self._column_mm, stops / self._column_mm, weights

    def _build_kernel_arguments(self, sweeps: Sweeps) -> _KernelArguments:
        """Convert X to column widths, and divide Y into strips that each lie in one row and one leaf pair."""
        origin_mm, rows_mm, pairs_mm = self.u_edges_mm[0], self.v_edges_mm, self.leaf_edges_mm
        offsets_mm = np.array([[-0.5], [0.5]]) * self.dosimetric_leaf_gap_mm - origin_mm
        edges_mm = np.union1d(rows_mm, pairs_mm)
        edges_mm = edges_mm[
            (edges_mm >= max(rows_mm[0], pairs_mm[0])) & (edges_mm <= min(rows_mm[-1], pairs_mm[-1]))
        ]
        rows, pairs = (np.searchsorted(mm, edges_mm[:-1], side="right") - 1 for mm in (rows_mm, pairs_mm))
        heights_mm = np.diff(np.clip(edges_mm, sweeps.jaws_mm[:, 1, :1], sweeps.jaws_mm[:, 1, 1:]))
        return (
            np.ascontiguousarray((sweeps.starts_mm + offsets_mm) / self._column_mm),
            np.ascontiguousarray((sweeps.stops_mm + offsets_mm) / self._column_mm),
            np.ascontiguousarray(sweeps.weights, float),
            np.ascontiguousarray(sweeps.map_indices, np.int64),
            np.ascontiguousarray(
                np.clip((sweeps.jaws_mm[:, 0] - origin_mm) / self._column_mm, 0, len(self.u_edges_mm) - 1)
            ),
            rows,
            pairs,
            np.ascontiguousarray(heights_mm / np.diff(rows_mm)[rows]),
            float(self.transmission),
        )


@helper
def _sort_endpoints(start: float, stop: float) -> tuple[float, float]:
    low = min(start, stop)
    return low, max(start, stop, low + _MIN_TRAVEL)


@helper
def _compute_exposure(left: float, right: float, low: float, high: float) -> tuple[float, float, float]:
    """Return the mean length of [left, right] to the left of a leaf end that moves from `low` to `high`.

    The other two values are its derivatives with respect to a shift of both ends, and to `high`.
    """
    if right <= low:
        return right - left, 0.0, 0.0
    entry, exit_ = min(max(left, low), high), min(right, high)
    fraction, middle = (exit_ - entry) / (high - low), (entry + exit_) / 2
    exposure = fraction * (middle - left) + (right - left) * (high - exit_) / (high - low)
    return exposure, fraction, fraction * (middle - low) / (high - low)


@kernel()
def _add_sweeps(
    starts: FloatArray,
    stops: FloatArray,
    weights: FloatArray,
    map_indices: IntArray,
    jaws: FloatArray,
    rows: IntArray,
    pairs: IntArray,
    row_fractions: FloatArray,
    transmission: float,
    maps: FloatArray,
) -> None:
    for s in range(len(weights)):
        x1, x2 = jaws[s, 0], jaws[s, 1]
        for strip in range(len(rows)):
            weight = weights[s] * row_fractions[s, strip]
            if weight == 0:
                continue
            line, pair = maps[map_indices[s], rows[strip]], pairs[strip]
            for j in range(int(x1), int(np.ceil(x2))):
                line[j] += weight * transmission * (min(j + 1, x2) - max(j, x1))
            first = int(max(min(starts[s, 0, pair], stops[s, 0, pair]), x1))
            for bank in range(2):
                # The exposure left of the second leaf, minus that left of the first.
                signed_weight = weight * (1 - transmission) * (2 * bank - 1)
                low, high = _sort_endpoints(starts[s, bank, pair], stops[s, bank, pair])
                for j in range(first, int(np.ceil(min(high, x2)))):
                    line[j] += signed_weight * _compute_exposure(max(j, x1), min(j + 1, x2), low, high)[0]


@kernel()
def _add_sweep_gradients(
    starts: FloatArray,
    stops: FloatArray,
    weights: FloatArray,
    map_indices: IntArray,
    jaws: FloatArray,
    rows: IntArray,
    pairs: IntArray,
    row_fractions: FloatArray,
    transmission: float,
    map_gradient: FloatArray,
    start_gradient: FloatArray,
    stop_gradient: FloatArray,
    weight_gradient: FloatArray,
) -> None:
    for s in range(len(weights)):
        x1, x2 = jaws[s, 0], jaws[s, 1]
        for strip in range(len(rows)):
            if row_fractions[s, strip] == 0:
                continue
            line, pair, total = map_gradient[map_indices[s], rows[strip]], pairs[strip], 0.0
            for j in range(int(x1), int(np.ceil(x2))):
                total += line[j] * transmission * (min(j + 1, x2) - max(j, x1))
            first = int(max(min(starts[s, 0, pair], stops[s, 0, pair]), x1))
            for bank in range(2):
                factor = (1 - transmission) * (2 * bank - 1)
                low, high = _sort_endpoints(starts[s, bank, pair], stops[s, bank, pair])
                shift_gradient = high_gradient = 0.0
                for j in range(first, int(np.ceil(min(high, x2)))):
                    exposure, by_shift, by_high = _compute_exposure(max(j, x1), min(j + 1, x2), low, high)
                    total += factor * line[j] * exposure
                    shift_gradient += line[j] * by_shift
                    high_gradient += line[j] * by_high
                is_ascending = stops[s, bank, pair] >= starts[s, bank, pair]
                stop_part = high_gradient if is_ascending else shift_gradient - high_gradient
                factor *= weights[s] * row_fractions[s, strip]
                stop_gradient[s, bank, pair] += factor * stop_part
                start_gradient[s, bank, pair] += factor * (shift_gradient - stop_part)
            weight_gradient[s] += row_fractions[s, strip] * total
