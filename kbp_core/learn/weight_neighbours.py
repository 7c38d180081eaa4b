"""Leave-one-out accuracy of weighted nearest neighbours, for every kernel and K at once."""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from kbp_core.geometry.grid import FloatArray, IntArray
from kbp_core.jit import kernel
from kbp_core.learn.weight_predictors import (
    BANDWIDTH_FACTOR,
    MIN_BANDWIDTH,
    NEIGHBOUR_KERNELS,
    compute_gaussian_rate,
)
from kbp_core.learn.weight_selection import search_feature_sets

MAX_NEIGHBOURS = 50
TIE_TOLERANCE = 1e-9  # a smaller difference in votes is a tie, which the lower cluster wins
_BLOCK_SIZE = 64  # cases evaluated at a time
_INDEX_MASK = 2**13 - 1  # the low bits of a squared distance hold the case index during sorting
MAX_TRAINING_CASES = 5000


class NeighbourSearchSpace(NamedTuple):
    """The kernels (indices into NEIGHBOUR_KERNELS) and the neighbour counts to evaluate."""

    kernels: IntArray
    neighbours: IntArray


def count_misclassifications(
    points: FloatArray,
    clusters: IntArray,
    search_space: NeighbourSearchSpace,
    max_errors: float = np.inf,
    order: IntArray | None = None,
) -> IntArray:
    """Count the leave-one-out classification errors for each kernel and neighbour count.

    Parameters
    ----------
    points, clusters
        The coordinates (n, s), and each point's cluster: 0, 1 or 2.
    search_space
        The kernels and neighbour counts. No count may exceed n - 2.
    max_errors
        Counting stops once every error count reaches this value.
    order
        The order in which points are evaluated.

    Returns
    -------
    IntArray
        The error counts (kernels, neighbour counts).
    """
    clusters, max_neighbours = np.ascontiguousarray(clusters, np.int64), int(search_space.neighbours.max())
    counts = np.zeros((len(NEIGHBOUR_KERNELS), max_neighbours), np.int64)
    selection = search_space.kernels[:, None], search_space.neighbours - 1
    for cases, keys in _iterate_neighbour_blocks(points, max_neighbours, order):
        _accumulate_errors(keys, clusters, cases, _fit_gaussian_quartics(), counts)
        if counts[selection].min() >= max_errors:
            break
    return counts[selection]


def select_columns(
    features: FloatArray, clusters: IntArray, search_space: NeighbourSearchSpace
) -> tuple[int, ...]:
    """Select the columns of the standardised `features` (n, p) with the fewest errors over `search_space`."""

    order = None

    def compute_costs(sets: IntArray, best_cost: float) -> FloatArray:
        nonlocal order
        costs = np.full(len(sets), np.inf)
        for i, columns in enumerate(sets):
            if (
                min_errors := count_misclassifications(
                    features[:, columns], clusters, search_space, best_cost, order
                ).min()
            ) < best_cost:
                costs[i] = best_cost = min_errors
                order = _sort_by_difficulty(
                    features[:, columns], clusters, int(search_space.neighbours.max())
                )
        return costs

    def estimate_costs(sets: IntArray, cases: IntArray) -> FloatArray:
        # Fewer neighbours span the same distance in a subsample. The mean error count is less noisy than the least.
        max_neighbours = max(round(search_space.neighbours.max() * len(cases) / len(features)), 1)
        space = search_space._replace(neighbours=np.arange(1, max_neighbours + 1))
        points, labels = features[cases], clusters[cases]
        return np.array(
            [count_misclassifications(points[:, columns], labels, space).mean() for columns in sets]
        )

    candidates = np.flatnonzero(features.any(axis=0))
    return search_feature_sets(candidates, len(features), compute_costs, estimate_costs).columns


def _iterate_neighbour_blocks(
    points: FloatArray, max_neighbours: int, order: IntArray | None = None
) -> Iterator[tuple[IntArray, IntArray]]:
    """Yield blocks of case indices, with the sorted distance keys of each case's `max_neighbours` + 1 nearest."""
    axes, order = np.ascontiguousarray(points.T, float), np.arange(len(points)) if order is None else order
    keys = np.empty((_BLOCK_SIZE, len(points)), np.int64)
    for start in range(0, len(order), _BLOCK_SIZE):
        cases = order[start : start + _BLOCK_SIZE]
        _fill_distance_keys(axes, cases, block := keys[: len(cases)])
        block.partition(max_neighbours)  # NumPy's vectorised selection is faster than a compiled loop
        yield cases, np.sort(block[:, : max_neighbours + 1])


def _sort_by_difficulty(points: FloatArray, clusters: IntArray, max_neighbours: int) -> IntArray:
    """Order cases by ascending count of same-cluster neighbours, so that a poor feature set is rejected early."""
    blocks = _iterate_neighbour_blocks(points, max_neighbours)
    same_cluster_counts = [
        (clusters[keys & _INDEX_MASK] == clusters[cases, None]).sum(axis=1) for cases, keys in blocks
    ]
    return np.argsort(np.concatenate(same_cluster_counts), kind="stable")


@cache
def _fit_gaussian_quartics() -> FloatArray:
    """Return for each K a quartic in u² that approximates the Gaussian kernel, its error bound, and the rate."""
    squares = np.linspace(0, 1, 201)
    rows = []
    for k in range(1, MAX_NEIGHBOURS + 1):
        exact = np.exp(-compute_gaussian_rate(k) * squares)
        quartic = Chebyshev.fit(squares, exact, 4).convert(kind=Polynomial)
        rows.append(
            [*quartic.coef, 1.1 * k * np.abs(quartic(squares) - exact).max(), compute_gaussian_rate(k)]
        )
    return np.array(rows)


@kernel()
def _fill_distance_keys(axes: FloatArray, cases: IntArray, keys: IntArray) -> None:
    """Fill `keys` (cases, n) with integers that sort like the squared distances, with each case itself last."""
    n = axes.shape[1]
    squares = np.empty(n)
    bits = squares.view(np.int64)
    for i in range(len(cases)):
        for j in range(n):
            squares[j] = 0
        for a in range(len(axes)):
            axis, coordinate = axes[a], axes[a, cases[i]]
            for j in range(n):
                squares[j] += (axis[j] - coordinate) ** 2
        squares[cases[i]] = np.inf
        for j in range(n):
            keys[i, j] = bits[j] & ~_INDEX_MASK | j


@kernel()
def _accumulate_errors(
    keys: IntArray, clusters: IntArray, cases: IntArray, quartics: FloatArray, counts: IntArray
) -> None:
    """Add a block's classification errors to `counts` (kernel, K - 1).

    A case is classified correctly if its cluster has more votes than both others. Each margin is a sum of
    kernel values signed by the voter's cluster, so running sums of powers of the distance give it in constant
    time per K.
    """
    max_neighbours, size = counts.shape[1], len(keys)
    # Cases lie along the last axis, so that the loops over them vectorise.
    bits = np.zeros((max_neighbours + 1, _BLOCK_SIZE), np.int64)
    signs = np.zeros((2, max_neighbours + 1, _BLOCK_SIZE))
    thresholds = np.zeros((2, _BLOCK_SIZE))
    for i in range(size):
        cluster = clusters[cases[i]]
        first_rival, second_rival = (cluster + 1) % 3, (cluster + 2) % 3
        thresholds[0, i] = TIE_TOLERANCE if first_rival < cluster else -TIE_TOLERANCE
        thresholds[1, i] = TIE_TOLERANCE if second_rival < cluster else -TIE_TOLERANCE
        for k in range(max_neighbours + 1):
            bits[k, i] = keys[i, k] & ~_INDEX_MASK
            voter = clusters[keys[i, k] & _INDEX_MASK]
            signs[0, k, i] = (voter == cluster) - (voter == first_rival)
            signs[1, k, i] = (voter == cluster) - (voter == second_rival)
    squares = bits.view(np.float64)
    distances = np.sqrt(squares)
    inverse = 1 / (distances * BANDWIDTH_FACTOR + MIN_BANDWIDTH)
    sums = np.zeros((2, 7, _BLOCK_SIZE))
    margins = np.empty(
        (2, 5, _BLOCK_SIZE)
    )  # the vote margin minus its threshold, in the order of the kernels
    for k in range(max_neighbours):
        c0, c1, c2, c3, c4, error_bound, rate = quartics[k]
        for r in range(2):
            s, margin = sums[r], margins[r]
            for i in range(size):
                s[0, i] += signs[r, k, i]
                s[1, i] += signs[r, k, i] * distances[k, i]
                s[6, i] += s[0, i]
            for i in range(size):
                sign, square = signs[r, k, i], squares[k, i]
                s[2, i] += sign * square
                s[3, i] += sign * square**2
                s[4, i] += sign * square**3
                s[5, i] += sign * square**4
            for i in range(size):
                margin[0, i] = s[0, i] - thresholds[r, i]
                margin[4, i] = s[6, i] - thresholds[r, i]
            for i in range(size):
                margin[1, i] = margin[0, i] - s[1, i] * inverse[k + 1, i]
                margin[2, i] = margin[0, i] - s[2, i] * inverse[k + 1, i] ** 2
            for i in range(size):
                v = inverse[k + 1, i] ** 2
                margin[3, i] = c0 * s[0, i] + v * (
                    c1 * s[2, i] + v * (c2 * s[3, i] + v * (c3 * s[4, i] + v * c4 * s[5, i]))
                )
            for i in range(size):
                if (
                    abs(margin[3, i]) <= error_bound + TIE_TOLERANCE
                ):  # within the quartic's error: compute exactly
                    margin[3, i] = -thresholds[r, i]
                    for j in range(k + 1):
                        margin[3, i] += signs[r, j, i] * np.exp(
                            -rate * squares[j, i] * inverse[k + 1, i] ** 2
                        )
        for kernel_index in range(5):
            error_count = 0
            for i in range(size):
                error_count += (margins[0, kernel_index, i] <= 0) | (margins[1, kernel_index, i] <= 0)
            counts[kernel_index, k] += error_count
