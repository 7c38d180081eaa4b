"""Smooth contours from a voxel mask.

A voxel staircase shortens small distances to a surface, which biases the slope of an overlap histogram by 5 %.
"""

import numpy as np

from kbp_core.geometry.grid import Grid, Mask, compute_cell_edges
from kbp_core.geometry.shape import Shape

_SIGMA_VOXELS = 1.5
_PADDING_VOXELS = 6
_MIN_ABS_FIELD = 0.01  # keeps each voxel's centre on its own side of the contour
_MAX_VOLUME_ERROR = 0.01
_MAX_BOX_VOXELS = 10_000_000  # beyond it, the voxels are small for the structure, and smoothing takes seconds


def create_smooth_shape(grid: Grid, mask: Mask) -> Shape:
    """Create a shape from a segmentation, without the steps of its voxels within each slice.

    Parameters
    ----------
    grid, mask
        The voxels, and which of them (z, y, x) are inside.

    Returns
    -------
    Shape
        A shape for which `rasterize(grid)` returns `mask`. If smoothing would change the volume by over 1 %,
        as for a structure that is a few voxels thick, it is that of `Shape.from_mask`.
    """
    from scipy.ndimage import gaussian_filter

    if not mask.any():
        return Shape.from_mask(grid, mask)
    occupied = [np.flatnonzero(mask.any(axis=axes)) for axes in ((1, 2), (0, 2), (0, 1))]
    z, y, x = (
        slice(max(indices[0] - padding, 0), indices[-1] + padding + 1)
        for indices, padding in zip(occupied, (1, _PADDING_VOXELS, _PADDING_VOXELS), strict=True)
    )
    grid, mask = Grid(grid.x_mm[x], grid.y_mm[y], grid.z_mm[z]), np.ascontiguousarray(mask[z, y, x])
    if mask.size > _MAX_BOX_VOXELS:
        return Shape.from_mask(grid, mask)
    blurred = gaussian_filter(mask.astype(np.float32), _SIGMA_VOXELS, axes=(1, 2))
    # Adding back what a second blur removes cancels the shrinkage of convex contours.
    field = 0.5 - (2 * blurred - gaussian_filter(blurred, _SIGMA_VOXELS, axes=(1, 2)))
    field = np.where(mask, np.minimum(field, -_MIN_ABS_FIELD), np.maximum(field, _MIN_ABS_FIELD))
    shape = Shape.from_field(grid, field)
    widths_mm = (np.diff(compute_cell_edges(axis)) for axis in grid.axes_mm[::-1])
    voxel_volume_cc = np.einsum("kji,k,j,i->", mask, *widths_mm) / 1000
    is_faithful = abs(shape.slab_volume_cc / voxel_volume_cc - 1) <= _MAX_VOLUME_ERROR
    return shape if is_faithful else Shape.from_mask(grid, mask)
