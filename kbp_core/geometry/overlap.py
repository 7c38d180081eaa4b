"""Overlap volume histograms: the fraction of an organ within each distance of a target."""

import numpy as np
from numpy.typing import ArrayLike

from kbp_core.geometry.distance import compute_signed_distance_mm
from kbp_core.geometry.grid import FloatArray, Grid
from kbp_core.geometry.shape import Shape
from kbp_core.jit import helper, kernel

_CELL_COUNT = 100_000  # in the organ; fixed, so that the run time does not grow with its volume


def compute_overlap_curve(organ: Shape, target: Shape, distances_mm: ArrayLike) -> FloatArray:
    """Compute the overlap volume histogram of an organ and a target.

    Parameters
    ----------
    organ, target
        Shapes that are not empty.
    distances_mm
        Ascending distances (n,) from the target's surface. 0 gives the overlap itself.

    Returns
    -------
    FloatArray
        The fraction (n,) of the organ's volume within each distance.
    """
    distances_mm = np.asarray(distances_mm, float)
    size_mm = organ.high_mm - organ.low_mm
    # The second bound limits the cell count in the bounding box of a thin, extended organ.
    step_mm = max(
        np.cbrt(organ.volume_cc * 1000 / _CELL_COUNT), np.cbrt(size_mm.prod() / (40 * _CELL_COUNT)), 0.5
    )
    # Centre the grid on the organ, so that the result is invariant to translation and mirroring.
    padding_mm = 2 * step_mm + np.array([0, 0, np.max(organ.top_mm - organ.bottom_mm) / 2])
    counts = np.ceil((size_mm / 2 + padding_mm) / step_mm)
    centre_mm = (organ.low_mm + organ.high_mm) / 2
    grid = Grid(*(c + step_mm * np.arange(-n, n + 1) for c, n in zip(centre_mm, counts, strict=True)))
    organ_mm = compute_signed_distance_mm(organ, grid, 2 * step_mm)
    target_mm = compute_signed_distance_mm(target, grid, np.abs(distances_mm).max() + 2 * step_mm)
    partial_volumes, full_volumes = np.zeros(len(distances_mm)), np.zeros(len(distances_mm) + 1)
    _accumulate_cells(organ_mm, target_mm, distances_mm, float(step_mm), partial_volumes, full_volumes)
    cumulative_volumes = full_volumes.cumsum()
    return (partial_volumes + cumulative_volumes[:-1]) / max(cumulative_volumes[-1], 1e-12)


@kernel()
def _accumulate_cells(
    organ_mm: FloatArray,
    target_mm: FloatArray,
    distances_mm: FloatArray,
    step_mm: float,
    partial_volumes: FloatArray,
    full_volumes: FloatArray,
) -> None:
    """Accumulate each cell's volume fraction that is inside the organ and within each of `distances_mm` (n,).

    `organ_mm` and `target_mm` are signed distances (z, y, x). A partly covered cell is added to
    `partial_volumes` (n,). At the first distance that covers it fully, it is added once to `full_volumes` (n
    + 1,) instead.
    """
    for k in range(1, organ_mm.shape[0] - 1):
        for j in range(1, organ_mm.shape[1] - 1):
            for i in range(1, organ_mm.shape[2] - 1):
                in_organ = min(0.5 - organ_mm[k, j, i] / step_mm, 1.0)
                if in_organ <= 0:
                    continue
                cosine = _compute_gradient_cosine(organ_mm, target_mm, k, j, i) if in_organ < 1 else 0.0
                m = 0
                while m < len(distances_mm):
                    in_margin = 0.5 + (distances_mm[m] - target_mm[k, j, i]) / step_mm
                    if in_margin >= 1:
                        break
                    if in_margin > 0:
                        # Surfaces: parallel gives the minimum, opposed the excess over 1, orthogonal the product.
                        aligned = (
                            min(in_organ, in_margin) if cosine > 0 else max(in_organ + in_margin - 1, 0.0)
                        )
                        partial_volumes[m] += in_organ * in_margin + cosine**2 * (
                            aligned - in_organ * in_margin
                        )
                    m += 1
                full_volumes[m] += in_organ


@helper
def _compute_gradient_cosine(f: FloatArray, g: FloatArray, k: int, j: int, i: int) -> float:
    """Return the cosine of the angle between the gradients of the fields `f` and `g` at voxel (k, j, i)."""
    fg = ff = gg = 0.0
    for dk, dj, di in ((1, 0, 0), (0, 1, 0), (0, 0, 1)):
        df = f[k + dk, j + dj, i + di] - f[k - dk, j - dj, i - di]
        dg = g[k + dk, j + dj, i + di] - g[k - dk, j - dj, i - di]
        fg, ff, gg = fg + df * dg, ff + df * df, gg + dg * dg
    return fg / np.sqrt(ff * gg + 1e-12)
