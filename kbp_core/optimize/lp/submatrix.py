"""Products with a selection of influence matrix rows, which are not copied."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from kbp_core.domain.dose import DoseOperator
from kbp_core.geometry.grid import FloatArray, IntArray, Mask
from kbp_core.optimize.lp.products import add_rows, compute_row_doses, sum_squared_doses


@dataclass(frozen=True, eq=False)
class Submatrix:
    """The rows `indices` of the float32 array `storage`.

    `create_operator` maps such indices to the engine's matrix-free operator. If it is given, products use
    it: they are several times faster, but accurate only to single precision.
    """

    storage: FloatArray
    indices: IntArray
    create_operator: Callable[[IntArray], DoseOperator] | None

    def __len__(self) -> int:
        return len(self.indices)

    @property
    def beamlet_count(self) -> int:
        return self.storage.shape[1]

    @cached_property
    def _operator(self) -> DoseOperator | None:
        return self.create_operator(self.indices) if self.create_operator else None

    def select_rows(self, mask: Mask) -> "Submatrix":
        return replace(self, indices=self.indices[mask])

    def drop_operator(self) -> "Submatrix":
        """Return the same rows with products in double precision."""
        return replace(self, create_operator=None)

    def multiply(self, fluence: FloatArray) -> FloatArray:
        """Return the dose of each row."""
        if self._operator:
            return self._operator.forward(fluence)
        return compute_row_doses(self.storage, self.indices, fluence)

    def add_transposed(self, total: FloatArray, factors: FloatArray) -> None:
        """Add `factors` (rows,) @ matrix to the start of `total`."""
        if self._operator:
            total[: self.beamlet_count] += self._operator.adjoint(factors)
        else:
            add_rows(total, self.storage, self.indices, factors)

    def add_rows(self, total: FloatArray, rows: IntArray, factors: FloatArray) -> None:
        """Add `factors` @ matrix[`rows`] to the start of `total`."""
        if self._operator:
            self.add_transposed(total, np.bincount(rows, factors, len(self)).astype(float))
        else:
            add_rows(total, self.storage, self.indices[rows], factors)

    def sum_squared_doses(self, fluences: FloatArray) -> FloatArray:
        """Return each row's sum of squared doses over the float32 `fluences` (8, beamlets)."""
        if self._operator:
            return np.square([self._operator.forward(fluence) for fluence in fluences], dtype=float).sum(
                axis=0
            )
        return sum_squared_doses(self.storage, self.indices, fluences)
