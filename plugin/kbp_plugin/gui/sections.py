"""Planar sections of contours and dose. Axes are numbered x = 0, y = 1, z = 2."""

from functools import lru_cache
from itertools import pairwise

import numpy as np

from kbp_core.geometry.grid import FloatArray, Grid, Image, IntArray
from kbp_plugin.gui.view_models import ContourSet


@lru_cache(maxsize=3)  # one for each plane, which a change of window, dose or size leaves valid
def slice_contours(contours: ContourSet, axis: int, position_mm: float) -> dict[int, FloatArray]:
    """Return, by structure index, the line segments (n, 2, 2) in the plane at `position_mm`, in the other two axes."""
    segments_mm, slabs = (_slice_axial if axis == 2 else _slice_longitudinal)(contours, axis, position_mm)
    owners = contours.structure_indices[slabs]
    order = np.argsort(owners, kind="stable")
    indices, starts = np.unique(owners[order], return_index=True)
    segments_mm, ranges = segments_mm[order], pairwise([*starts.tolist(), len(order)])
    return {
        index: segments_mm[start:stop] for index, (start, stop) in zip(indices.tolist(), ranges, strict=True)
    }


def _slice_axial(contours: ContourSet, axis: int, position_mm: float) -> tuple[FloatArray, IntArray]:
    slabs = np.flatnonzero((contours.bottom_mm <= position_mm) & (position_mm < contours.top_mm))
    counts = contours.start[slabs + 1] - contours.start[slabs]
    edge_indices = np.arange(counts.sum()) + np.repeat(
        contours.start[slabs] - (counts.cumsum() - counts), counts
    )
    return contours.edges_mm[:, edge_indices].T.reshape(-1, 2, 2), np.repeat(slabs, counts)


def _slice_longitudinal(contours: ContourSet, axis: int, position_mm: float) -> tuple[FloatArray, IntArray]:
    """Join the points at which each slab's contours cross the plane to those of the next slab.

    On the face between two slabs, the outline runs where exactly one of them is filled. Those intervals are the
    consecutive pairs among the sorted crossings of both.
    """
    edges_mm, bottom_mm, top_mm = contours.edges_mm, contours.bottom_mm, contours.top_mm
    indices = np.flatnonzero((edges_mm[axis] <= position_mm) != (edges_mm[axis + 2] <= position_mm))
    start, stop = edges_mm[:2, indices], edges_mm[2:, indices]
    fraction = (position_mm - start[axis]) / (stop[axis] - start[axis])
    crossings_mm = np.tile(start[1 - axis] + fraction * (stop[1 - axis] - start[1 - axis]), 2)
    slabs = np.searchsorted(contours.start, indices, side="right") - 1
    touches_next = np.r_[
        (np.diff(contours.structure_indices) == 0) & (bottom_mm[1:] <= top_mm[:-1] + 1e-3), False
    ]
    face_ids = np.r_[2 * slabs, 2 * slabs + 1 + touches_next[slabs]]
    face_z_mm, slabs = np.r_[bottom_mm[slabs], top_mm[slabs]], np.tile(slabs, 2)
    first, second = np.lexsort((crossings_mm, face_ids)).reshape(-1, 2).T
    points_mm = np.column_stack([crossings_mm, (bottom_mm[slabs] + top_mm[slabs]) / 2])
    is_cap = slabs[first] == slabs[second]
    joins = np.stack([points_mm[first[~is_cap]], points_mm[second[~is_cap]]], axis=1)
    # Where a slab has no neighbour, the outline follows its face, with bevelled corners.
    left, right, z_mm = points_mm[first[is_cap]], points_mm[second[is_cap]], face_z_mm[first[is_cap]]
    bevel_mm = np.minimum(np.abs(z_mm - left[:, 1]), (right[:, 0] - left[:, 0]) / 4)
    corners = [left, np.c_[left[:, 0] + bevel_mm, z_mm], np.c_[right[:, 0] - bevel_mm, z_mm], right]
    caps = [np.stack(corners[i : i + 2], axis=1) for i in range(3)]
    return np.concatenate([joins, *caps]), np.r_[slabs[first[~is_cap]], np.tile(slabs[first[is_cap]], 3)]


def slice_dose(dose: Image, axis: int, position_mm: float, pixel_mm: float | None = None) -> Image | None:
    """Resample `dose` to the plane at `position_mm`, with pixels of `pixel_mm` if given. Return None outside it."""
    axes_mm = list(dose.grid.axes_mm)
    if not axes_mm[axis][0] <= position_mm <= axes_mm[axis][-1]:
        return None
    axes_mm[axis] = np.array([position_mm])
    plane = dose.resample(Grid(*axes_mm))
    if pixel_mm is None:
        return plane
    return plane.resample(
        Grid(*(np.linspace(a[0], a[-1], round((a[-1] - a[0]) / pixel_mm) + 1) for a in axes_mm))
    )


def sample_image(image: Image, point_mm: FloatArray) -> float | None:
    """Interpolate `image` at `point_mm` (x, y, z). Return None outside its grid, or where it is NaN."""
    if (point_mm < image.grid.low_mm - 1e-6).any() or (point_mm > image.grid.high_mm + 1e-6).any():
        return None
    value = image.resample(Grid(*point_mm[:, None])).values.item()
    return None if np.isnan(value) else value
