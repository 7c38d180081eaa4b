"""Interpolation of a shape's surface between its slices, from its cross-sectional area along z.

Stacked slabs displace a sloping surface by up to half a slice. The area varies smoothly (quadratically for
any ellipsoid), so it determines the curvature between slices and the position at which an end closes.
"""

from typing import NamedTuple

import numpy as np

from kbp_core.geometry.grid import FloatArray, IntArray
from kbp_core.geometry.shape import Shape

_CLOSED_INSET_MM = 1e3  # an inset that removes any contour entirely


class Profile(NamedTuple):
    """Levels in ascending z.

    Each level's contour is the mean of slices `lower` and `upper`, inset by `inset_mm`.
    """

    z_mm: FloatArray
    lower: IntArray
    upper: IntArray
    inset_mm: FloatArray
    area_mm2: FloatArray


def compute_profile(shape: Shape) -> Profile:
    """Compute the levels of a non-empty shape: its slices, the midpoints between them, and its end caps."""
    levels = [level for run in shape.runs for level in _compute_levels(shape, run)]
    z_mm, lower, upper, area_mm2 = (np.array(column) for column in zip(*levels, strict=True))

    edges_mm = shape.edges.xy_mm
    perimeter_mm = np.add.reduceat(np.hypot(*(edges_mm[:, 2:] - edges_mm[:, :2]).T), shape.edges.start[:-1])
    radius_mm = np.sqrt(shape.area_mm2 / np.pi)
    # An elongated contour loses the same area with a smaller inset than a circle does.
    roundness = np.minimum(1, 2 * np.pi * radius_mm / np.maximum(perimeter_mm, 1e-9))
    shrink_mm = (radius_mm[lower] + radius_mm[upper]) / 2 - np.sqrt(np.maximum(area_mm2, 0) / np.pi)
    inset_mm = np.where(area_mm2 < 0, _CLOSED_INSET_MM, shrink_mm * (roundness[lower] + roundness[upper]) / 2)
    return Profile(z_mm, lower, upper, inset_mm, np.maximum(area_mm2, 0))


def _compute_levels(shape: Shape, slice_indices: IntArray) -> list[tuple[float, int, int, float]]:
    """Return (z in mm, lower slice, upper slice, area in mm²) for each level of some contiguous slices.

    A negative area marks a closed end.
    """
    z_mm, area_mm2 = shape.z_mm[slice_indices], shape.area_mm2[slice_indices]
    step_mm = np.diff(z_mm)
    slope = np.diff(area_mm2) / step_mm
    curvature = np.diff(slope) / (z_mm[2:] - z_mm[:-2])  # the parabola's leading coefficient at inner slices
    curvature = np.pad(curvature, 1, mode="edge") if len(curvature) > 1 else np.zeros(len(slice_indices))
    # Minmod limiter: the smaller adjacent curvature, or 0 if the signs differ, as at a step in area.
    curvature = np.median([curvature[:-1], curvature[1:], np.zeros(len(step_mm))], axis=0)
    middle_mm2 = np.maximum((area_mm2[:-1] + area_mm2[1:]) / 2 - curvature * step_mm**2 / 4, 0)
    for end, direction in ((0, -1), (-1, 1)):
        if rounded_end := shape.rounded_ends.get((slice_indices[end], direction)):
            middle_mm2[end] = rounded_end.compute_area_mm2(-step_mm[[end]] / 2)[0]

    def compute_cap(end: int, direction: int, face_mm: float) -> list[tuple[float, int, int, float]]:
        k = slice_indices[end]
        if rounded_end := shape.rounded_ends.get((k, direction)):
            offsets_mm = rounded_end.tip_mm * np.array([0.45, 0.75, 0.93, 1, 1])
            areas_mm2 = np.r_[rounded_end.compute_area_mm2(offsets_mm[:-1]), -1]
            return [(z_mm[end] + direction * r, k, k, a) for r, a in zip(offsets_mm, areas_mm2, strict=True)]
        half_mm = abs(face_mm - z_mm[end])
        end_curvature = min(curvature[end], 0) if len(step_mm) else 0.0
        decay_mm = max(-direction * slope[end] - end_curvature * step_mm[end], 0) if len(step_mm) else 0.0
        denominator = decay_mm + np.sqrt(decay_mm**2 - 4 * end_curvature * area_mm2[end])
        tip_mm = 2 * area_mm2[end] / denominator if denominator > 0 else np.inf
        # A taper that closes before the next slice ends at its tip; a blunt end extends half a slice.
        height_mm = min(tip_mm, max(half_mm, 4 * half_mm - tip_mm))
        offsets_mm = height_mm * np.array([0.45, 0.8, 1, 1])
        areas_mm2 = np.maximum(area_mm2[end] - decay_mm * offsets_mm + end_curvature * offsets_mm**2, 0)
        areas_mm2[-1] = -1
        return [(z_mm[end] + direction * r, k, k, a) for r, a in zip(offsets_mm, areas_mm2, strict=True)]

    levels = compute_cap(0, -1, shape.bottom_mm[slice_indices[0]])[::-1]
    for i, k in enumerate(slice_indices):
        levels.append((z_mm[i], k, k, area_mm2[i]))
        if i < len(step_mm):
            levels.append((z_mm[i] + step_mm[i] / 2, k, k + 1, middle_mm2[i]))
    return levels + compute_cap(-1, 1, shape.top_mm[slice_indices[-1]])
