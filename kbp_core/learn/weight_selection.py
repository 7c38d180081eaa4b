"""The feature search of Boutilier et al. (2015): every single feature, every pair, then forward selection."""

from collections.abc import Callable, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from kbp_core.geometry.grid import FloatArray, IntArray

_MAX_EXHAUSTIVE_CASES = 500  # in a larger cohort, pairs are first ranked on a subsample
_SUBSAMPLE_SIZE, _SHORTLIST_SIZE = 300, 48


class FeatureSet(NamedTuple):
    """A set of column indices and its cost. Lower is better."""

    columns: tuple[int, ...]
    cost: float


def search_feature_sets(
    candidates: IntArray,
    case_count: int,
    compute_costs: Callable[[IntArray, float], FloatArray],
    estimate_costs: Callable[[IntArray, IntArray], FloatArray],
) -> FeatureSet:
    """Search for the set of columns with the lowest cost. Ties go to the set that is evaluated first.

    Parameters
    ----------
    candidates
        The column indices to choose from.
    case_count
        The number of cases. Above 500, only the 48 pairs that are best on 300 of them are evaluated on all.
    compute_costs
        Called with sets (m, size) and the best cost so far. It returns infinity for an inadmissible set, and
        may do so for a set that is no better than the best so far or than an earlier set.
    estimate_costs
        Called with sets (m, 2) and the indices of a subsample of the cases. Its costs only rank the sets.

    Returns
    -------
    FeatureSet
        The best set. If no set is admissible, it is empty and has infinite cost.
    """
    best = FeatureSet((), np.inf)

    def update_best(sets: Sequence[tuple[int, ...]]) -> bool:
        nonlocal best
        if not sets:
            return False
        costs = compute_costs(np.array(sets), best.cost)
        if is_better := bool(costs.min() < best.cost):
            best = FeatureSet(sets[int(costs.argmin())], float(costs.min()))
        return is_better

    columns = candidates.tolist()
    update_best(list(combinations(columns, 1)))
    pairs = list(combinations(columns, 2))
    if case_count > _MAX_EXHAUSTIVE_CASES and len(pairs) > _SHORTLIST_SIZE:
        subsample = np.random.default_rng(0).choice(case_count, _SUBSAMPLE_SIZE, replace=False)
        ranking = np.argsort(estimate_costs(np.array(pairs), subsample), kind="stable")
        pairs = [pairs[i] for i in ranking[:_SHORTLIST_SIZE]]
    has_improved = update_best(pairs)
    while has_improved:
        has_improved = update_best([(*best.columns, c) for c in columns if c not in best.columns])
    return best


def standardise_features(features: FloatArray) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return `features` (n, p) with mean 0 and SD 1, their means and their scales. A constant has scale 1."""
    means, scales = features.mean(axis=0), features.std(axis=0)
    varies = scales > 1e-12 * np.abs(means)
    scales = np.where(varies, scales, 1.0)
    return varies * (features - means) / scales, means, scales
