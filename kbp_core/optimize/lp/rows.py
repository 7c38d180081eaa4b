"""The working set of influence matrix rows: one per voxel, even if several structures contain it."""

from typing import Any

import numpy as np

from kbp_core.domain.dose import DoseOperator, InfluenceMatrix
from kbp_core.errors import InputError, RunError
from kbp_core.geometry.grid import FloatArray, Image, IntArray
from kbp_core.optimize.lp.interior import MAX_ROWS_PER_BEAMLET
from kbp_core.optimize.lp.products import add_rows, compute_row_doses
from kbp_core.optimize.lp.submatrix import Submatrix

_CHUNK_SIZE = 1024  # rows requested from the engine per call
_SPARE_ROW_COUNT = 10_000  # allocated ahead, so that adding rows seldom copies the matrix
_MIN_PEAK_FRACTION = 0.15  # of the maximum dose that any beamlet gives a target voxel


class TargetBeamletInfluence:
    """An `InfluenceMatrix` of only the beamlets that hit the target `voxels`.

    Solve time is cubic in their count.
    """

    def __init__(self, influence: InfluenceMatrix, voxels: IntArray) -> None:
        peaks = influence.rows(voxels).max(axis=0, initial=0)
        self._influence = influence
        self._beamlet_indices = np.flatnonzero(peaks >= _MIN_PEAK_FRACTION * peaks.max())
        self.beamlet_count = len(self._beamlet_indices)

    def rows(self, voxels: IntArray) -> FloatArray:
        return self._influence.rows(voxels).take(self._beamlet_indices, axis=1)

    def dose(self, fluence: FloatArray) -> Image:
        full_fluence = np.zeros(self._influence.beamlet_count)
        full_fluence[self._beamlet_indices] = fluence
        return self._influence.dose(full_fluence)


class WorkingRows:
    """An append-only set of rows, so that a voxel's row index never changes."""

    def __init__(self, influence: InfluenceMatrix, voxel_count: int, memory_gb: float) -> None:
        self.influence, self.memory_gb = influence, memory_gb
        self.row_by_voxel = np.full(voxel_count, -1, np.intp)  # -1 for a voxel without a row
        self.voxels: IntArray = np.empty(0, np.intp)
        self._storage: FloatArray = np.empty((0, influence.beamlet_count), np.float32)

    def add(self, voxels: IntArray) -> None:
        new_voxels = np.unique(voxels[self.row_by_voxel[voxels] < 0])
        old_count, beamlet_count = len(self.voxels), self.influence.beamlet_count
        row_count = old_count + len(new_voxels)
        self._check_memory(row_count, beamlet_count)
        if row_count > len(self._storage):
            storage = np.empty((row_count + _SPARE_ROW_COUNT, beamlet_count), np.float32)
            storage[:old_count] = self._storage[:old_count]
            self._storage = storage
        new_rows = self._storage[old_count:row_count]
        for first in range(0, len(new_voxels), _CHUNK_SIZE):
            new_rows[first : first + _CHUNK_SIZE] = self._fetch_rows(new_voxels[first : first + _CHUNK_SIZE])
        self.voxels = np.append(self.voxels, new_voxels)
        self.row_by_voxel[new_voxels] = np.arange(old_count, row_count)

    def get_matrix(self) -> Submatrix:
        """Return all rows, with the engine's matrix-free operator if it has one."""
        influence: Any = self.influence

        def create_operator(indices: IntArray) -> DoseOperator:
            return influence.operator(self.voxels[indices])

        has_operator = hasattr(influence, "operator")
        return Submatrix(
            self._storage, np.arange(len(self.voxels)), create_operator if has_operator else None
        )

    def compute_mean_row(self, voxels: IntArray) -> FloatArray:
        """Return the mean dose in `voxels` per unit weight, (beamlets,), without adding rows to the set."""
        total, rows = np.zeros(self.influence.beamlet_count), self.row_by_voxel[voxels]
        add_rows(total, self._storage, rows[rows >= 0], np.ones(np.count_nonzero(rows >= 0)))
        omitted = voxels[rows < 0]
        for first in range(0, len(omitted), _CHUNK_SIZE):
            total += self._fetch_rows(omitted[first : first + _CHUNK_SIZE]).sum(axis=0, dtype=float)
        return total / len(voxels)

    def compute_row_doses_gy(self, fluence: FloatArray) -> FloatArray:
        """Return the dose of each row, in double precision."""
        return compute_row_doses(self._storage, np.arange(len(self.voxels)), fluence)

    def _fetch_rows(self, voxels: IntArray) -> FloatArray:
        rows = self.influence.rows(voxels)
        if not np.isfinite(rows).all():
            raise RunError("The dose engine gave doses that are not numbers. Check the CT and the machine.")
        return rows

    def _check_memory(self, row_count: int, beamlet_count: int) -> None:
        # The rows and a working copy; a sample of them in both precisions; four normal matrices.
        required_gb = (
            beamlet_count
            * (8 * row_count + 12 * min(row_count, MAX_ROWS_PER_BEAMLET * beamlet_count) + 32 * beamlet_count)
            / 1e9
        )
        if required_gb > self.memory_gb:
            coarsening_factor = np.ceil(10 * (required_gb / self.memory_gb) ** 0.25) / 10
            raise InputError(
                f"The linear program for {row_count:,} voxels and {beamlet_count:,} beamlets needs about "
                f"{required_gb:.2g} GB, and may use {self.memory_gb:.2g} GB. "
                f"Make both `beamlet_mm` and `grid_mm` at least {coarsening_factor:g} times as large."
            )
