"""Deterministic subsampling of voxel indices."""

import numpy as np

from kbp_core.geometry.grid import IntArray

LOW_DISCREPANCY_STEPS = (0.8191725134, 0.6710436067, 0.5497004779)  # Roberts' sequence in three dimensions


def subsample_voxels(voxels: IntArray, max_count: int | None) -> IntArray:
    """Return up to `max_count` of `voxels` by stratified sampling with a fixed seed."""
    if max_count is None or len(voxels) <= max_count:
        return voxels
    edges = np.arange(max_count + 1) * len(voxels) // max_count
    return voxels[np.random.default_rng(0).integers(edges[:-1], edges[1:])]
