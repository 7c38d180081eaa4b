"""The choice of the voxels that a solve evaluates. Most of its time is proportional to their count."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, reduce
from typing import Any

import numpy as np

from kbp_core.geometry.grid import FloatArray, IntArray
from kbp_core.geometry.sampling import LOW_DISCREPANCY_STEPS
from kbp_core.optimize.stock_terms import OVERDOSE_KINDS, SquaredTerm

SCREENING_MARGIN = 0.08  # of the prescription: voxels this far below an overdose limit are omitted
_SENTINEL_MARGIN, _SENTINEL_FRACTION = 0.3, 1 / 13  # the same for a sparse sample, and its density
_FULL_WEIGHT_RATIO = 0.3  # of the coverage terms' voxel weight; a term below it is subsampled in proportion
_MIN_SAMPLE_COUNTS = (400, 1500)  # of a term below and above `_LIGHT_FRACTION` of that weight
_LIGHT_FRACTION, _MIN_FRACTION = 0.15, 1 / 40
_DVH_MARGIN, _DVH_SAMPLE_COUNT = 0.25, 1500  # for MaxDVH; the count is of the voxels in the allowed volume


def restrict_terms(
    voxels: IntArray, terms: Sequence[SquaredTerm], active: Sequence[Any]
) -> tuple[IntArray, list[SquaredTerm]]:
    """Return the voxels that are `active` in any term, and the terms reindexed to them."""
    indices = [term.indices[selection] for term, selection in zip(terms, active, strict=True)]
    used = np.zeros(len(voxels), bool)
    for subset in indices:
        used[subset] = True
    used_indices, renumbered = np.flatnonzero(used), np.empty(len(voxels), np.int32)
    renumbered[used_indices] = np.arange(len(used_indices))
    return voxels[used_indices], [
        replace(term, indices=renumbered[subset]) for term, subset in zip(terms, indices, strict=True)
    ]


def sample_terms(
    terms: Sequence[SquaredTerm],
    dose_gy: FloatArray,
    prescription_gy: float,
    *,
    margin: float = SCREENING_MARGIN,
    max_fraction: float = 1.0,
) -> list[SquaredTerm]:
    """Approximate `terms`, whose indices are into the cube `dose_gy`, on few voxels, for doses close to it.

    Voxels that meet a one-sided term by `margin` times the prescription are omitted, but for a sparse sample that
    penalises a new streak as it forms. A light overdose term is subsampled, and a large term keeps at most
    `max_fraction` of its voxels. Samples are reweighted, and nested so that terms share their voxels.
    """
    coverage_weights = [term.weight for term in terms if term.objective.kind not in OVERDOSE_KINDS]
    full_weight = _FULL_WEIGHT_RATIO * np.median(coverage_weights or [0])
    sampled_terms = []
    for term in terms:
        objective, is_overdose = term.objective, term.objective.kind in OVERDOSE_KINDS
        sign = is_overdose - (objective.kind == "SquaredUnderdosing")
        excesses = sign * (dose_gy.ravel()[term.indices] - objective.dose_gy) / prescription_gy
        near = term.indices[excesses > -margin]
        fraction = max(max_fraction, _MIN_SAMPLE_COUNTS[1] / max(len(near), 1))
        if is_overdose and term.weight < full_weight:
            ratio = float(term.weight / full_weight)
            min_count = _MIN_SAMPLE_COUNTS[ratio > _LIGHT_FRACTION]
            fraction = min(fraction, max(ratio, _MIN_FRACTION, min_count / max(len(near), 1)))
        if objective.kind == "MaxDVH":
            # One sample at one density: the volume above a dose must not shrink when dose moves to other voxels.
            allowed_count = (objective.volume_pct or 0) / 100 * term.voxel_count
            if len(near) >= allowed_count:
                fraction = min(fraction, max(_DVH_SAMPLE_COUNT / max(allowed_count, 1), _SENTINEL_FRACTION))
                warm = term.indices[excesses > -min(_DVH_MARGIN, 0.5 * objective.dose_gy / prescription_gy)]
                sampled_terms += _sample_term(term, warm, fraction, dose_gy.shape)
        else:
            sentinels = term.indices[(excesses <= -margin) & (excesses > -_SENTINEL_MARGIN)]
            sampled_terms += _sample_term(term, near, fraction, dose_gy.shape)
            sampled_terms += _sample_term(term, sentinels, _SENTINEL_FRACTION, dose_gy.shape)
    return sampled_terms


def _sample_term(
    term: SquaredTerm, voxels: IntArray, fraction: float, shape: tuple[int, ...]
) -> list[SquaredTerm]:
    """Return `term` on about `fraction` of `voxels`, or nothing if that sample is empty."""
    sample = voxels if fraction >= 1 else voxels[_compute_ranks(shape)[voxels] < fraction]
    if not len(sample):
        return []
    # The sample's actual density keeps the term's weight, and the rank of a DVH point, unbiased.
    voxel_count = math.ceil(len(sample) / len(voxels) * term.voxel_count)
    return [replace(term, indices=sample, voxel_count=voxel_count)]


@lru_cache(maxsize=1)
def _compute_ranks(shape: tuple[int, ...]) -> FloatArray:
    """Return a number in [0, 1) per flat voxel index. Those below any threshold are evenly spread in space."""
    steps = zip(LOW_DISCREPANCY_STEPS, np.indices(shape, sparse=True), strict=True)
    return reduce(np.add, ((step * indices % 1).astype(np.float32) for step, indices in steps)).ravel() % 1
