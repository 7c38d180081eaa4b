"""The preconditioner of the Newton system: a Cholesky factor of a sampled normal matrix."""

import numpy as np
from numpy.typing import DTypeLike
from scipy.linalg import get_blas_funcs, get_lapack_funcs

from kbp_core.geometry.grid import FloatArray, IntArray, Mask

# Relative increases of the diagonal, by item size. Rounding can make a nearly singular matrix indefinite.
_DIAGONAL_SHIFTS = {4: (2e-7, 3e-6, 1e-4), 8: (1e-14, 1e-11, 1e-8, 1e-5)}


class Workspace:
    """Buffers that successive iterations reuse, since a new large array costs a page fault per 4 kB."""

    def __init__(self) -> None:
        self._buffers: dict[str, FloatArray] = {}

    def get_array(self, name: str, shape: tuple[int, int], dtype: DTypeLike) -> FloatArray:
        """Return an uninitialised C-ordered array, which invalidates the previous array of that `name`."""
        count = shape[0] * shape[1]
        if name not in self._buffers or len(self._buffers[name]) < count:
            self._buffers[name] = np.empty(2 * count)
        return self._buffers[name].view(dtype)[:count].reshape(shape)


class Preconditioner:
    """An approximate inverse of M = diag(`diagonal`) + B' B - `downdate` `downdate`'.

    The columns of B are split into `free_block` and `bound_block`, by `is_free`. The bound variables are near
    0, so their Schur complement is nearly their part of `diagonal`. Only the free part of M is therefore
    formed and factorised, in the precision of the blocks. Raises `numpy.linalg.LinAlgError` if it is singular.
    """

    def __init__(
        self,
        free_block: FloatArray,
        bound_block: FloatArray,
        is_free: Mask,
        diagonal: FloatArray,
        downdate: FloatArray,
        workspace: Workspace,
    ) -> None:
        self._free_block, self._bound_block, self._dtype = free_block, bound_block, free_block.dtype
        self._free, self._bound = np.flatnonzero(is_free), np.flatnonzero(~is_free)
        self._bound_diagonal = diagonal[self._bound]
        syrk, syr, self._trsv, self._trsm = get_blas_funcs(("syrk", "syr", "trsv", "trsm"), [free_block])
        [potrf] = get_lapack_funcs(["potrf"], [free_block])
        normal = workspace.get_array("normal", (len(self._free),) * 2, self._dtype).T
        for shift in _DIAGONAL_SHIFTS[self._dtype.itemsize]:
            normal = syrk(1.0, free_block.T, c=normal, lower=1, overwrite_c=1)
            np.fill_diagonal(normal, (normal.diagonal() + diagonal[self._free]) * (1 + shift))
            normal = syr(-1.0, downdate[self._free], a=normal, lower=1, overwrite_a=1)
            self._factor, failed = potrf(normal, lower=1, clean=0, overwrite_a=1)
            if not failed:
                return
        raise np.linalg.LinAlgError("The normal matrix is not positive definite")

    def solve(self, right_side: FloatArray) -> FloatArray:
        """Return approximately inverse(M) @ `right_side`."""
        solution = np.empty(len(right_side))
        free = self._solve_free(right_side[self._free])
        if len(self._bound):
            bound = right_side[self._bound] - (self._free_block @ free) @ self._bound_block
            solution[self._bound] = bound = bound / self._bound_diagonal
            free -= self._solve_free((self._bound_block @ bound.astype(self._dtype)) @ self._free_block)
        solution[self._free] = free
        return solution

    def draw_samples(self, count: int) -> FloatArray:
        """Draw normal vectors (`count`, variables) whose free part has the covariance inverse(M)."""
        noise = np.random.default_rng(0).standard_normal((count, len(self._free)))
        samples = np.zeros((count, len(self._free) + len(self._bound)))
        samples[:, self._free] = self._trsm(1.0, self._factor, noise.T, lower=1, trans_a=1).T
        return samples

    def _solve_free(self, right_side: FloatArray) -> FloatArray:
        return self._trsv(self._factor, self._trsv(self._factor, right_side, lower=1), lower=1, trans=1)


def sample_rows(importance: FloatArray, size: int) -> tuple[IntArray, FloatArray]:
    """Sample about `size` rows systematically by `importance`. Return their indices and probabilities."""
    if np.count_nonzero(importance) <= size:
        return np.arange(len(importance)), np.ones(len(importance))
    ranked = np.sort(importance)
    thresholds = np.cumsum(ranked)[-size:] / np.arange(1, size + 1)  # if all larger rows have probability 1
    threshold = thresholds[np.flatnonzero(ranked[-size:] <= thresholds)[-1]]
    probability = np.minimum(importance / threshold, 1)
    indices = np.flatnonzero(np.diff(np.floor(np.cumsum(probability) + 0.5), prepend=0))
    return indices, probability[indices]
