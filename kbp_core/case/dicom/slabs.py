"""Contour thickness, which a structure set does not store, derived from the slice positions."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kbp_core.geometry.grid import FloatArray, IntArray, Mask

_SLICE_TOLERANCE = 0.3  # of the slice spacing: a contour this close to a slice is on it
_SAME_PLANE_MM = 0.45  # just under the thinnest clinical slices
_MAX_STRIDE_MM = 15.5  # skipped slices are never filled across more than this


@dataclass(frozen=True, eq=False)
class Slabs:
    """One structure's contour planes in ascending order, and the z interval that each represents."""

    z_mm: FloatArray
    bottom_mm: FloatArray
    top_mm: FloatArray
    gap_count: int
    has_filled_slices: bool  # whether slices skipped at a regular interval were filled


def find_nearest_slices(slices_mm: FloatArray, z_mm: FloatArray) -> IntArray:
    return np.searchsorted((slices_mm[1:] + slices_mm[:-1]) / 2, z_mm)


def is_on_slice(slices_mm: FloatArray, z_mm: FloatArray) -> Mask:
    """Return which of `z_mm` are within tolerance of one of two or more `slices_mm`."""
    steps_mm = np.diff(slices_mm)
    spacing_mm = np.minimum(np.r_[steps_mm[0], steps_mm], np.r_[steps_mm, steps_mm[-1]])
    k = find_nearest_slices(slices_mm, z_mm)
    return np.abs(z_mm - slices_mm[k]) <= _SLICE_TOLERANCE * spacing_mm[k]


def infer_slices(contour_z_mm: Sequence[FloatArray], body_mm: FloatArray) -> FloatArray:
    """Infer the slice positions from the contour positions of each structure.

    The body has no gaps, so every slice within the range of its contour positions `body_mm` has a contour.
    """
    planes_mm = _cluster_planes(contour_z_mm)
    steps_mm = np.diff(planes_mm)
    if len(steps_mm) < 2:
        return planes_mm

    # An isolated long step spans slices without contours: restore the first and the last of them.
    median_step_mm = np.sort(steps_mm)[(len(steps_mm) - 1) // 2]
    is_regular = (_compute_run_lengths(steps_mm) >= 2) | (
        np.mean(_is_similar_step(steps_mm, median_step_mm)) >= 0.6
    )
    restored = []
    for k, step_mm in enumerate(steps_mm):
        neighbours = [j for j in (k - 1, k + 1) if 0 <= j < len(steps_mm)]
        is_isolated = step_mm > 1.75 * steps_mm[neighbours].max() and is_regular[neighbours].all()
        in_body = len(body_mm) > 0 and body_mm.min() < planes_mm[k] + step_mm / 2 < body_mm.max()
        if (is_isolated or step_mm > max(_MAX_STRIDE_MM, 1.75 * median_step_mm)) and not in_body:
            below_mm, above_mm = (
                steps_mm[[neighbours[0], neighbours[-1]]] if is_isolated else (median_step_mm, median_step_mm)
            )
            restored += [planes_mm[k] + below_mm, planes_mm[k + 1] - above_mm]
    return np.unique(np.r_[planes_mm, restored].round(6))


def _cluster_planes(contour_z_mm: Sequence[FloatArray]) -> FloatArray:
    """Return the distinct planes in ascending order. The contours of one slice may differ slightly in z."""
    steps_mm = np.sort(np.concatenate([np.diff(np.unique(z_mm)) for z_mm in contour_z_mm]))
    # Weighted by length, so that the tiny steps between contours of one slice do not count.
    typical_mm = steps_mm[np.searchsorted(np.cumsum(steps_mm), steps_mm.sum() / 2)] if len(steps_mm) else 1.5
    same_structure_tolerance_mm, plane_tolerance_mm = (
        min(_SAME_PLANE_MM, _SLICE_TOLERANCE * typical_mm),
        min(1.0, 0.45 * typical_mm),
    )
    planes: list[list[float]] = []
    latest_mm: dict[int, float] = {}  # each structure's z on the last plane
    for z_mm, structure_index in sorted(
        {(z, n) for n, structure_z_mm in enumerate(contour_z_mm) for z in structure_z_mm.tolist()}
    ):
        # Two structures may be further apart on one slice than two contours of one structure.
        if (
            not planes
            or z_mm - planes[-1][0] > plane_tolerance_mm
            or z_mm - latest_mm.get(structure_index, z_mm) > same_structure_tolerance_mm
        ):
            planes.append([])
            latest_mm.clear()
        planes[-1].append(z_mm)
        latest_mm[structure_index] = z_mm
    return np.array([plane[len(plane) // 2] for plane in planes])


def compute_slabs(z_mm: FloatArray, slices_mm: FloatArray) -> Slabs:
    """Compute the slabs of the ascending contour planes `z_mm`, a subset of two or more `slices_mm`."""
    steps_mm = np.diff(z_mm)
    # Inferred slices may hold other structures' planes that are only a little off this one's.
    margin_mm = min(_SLICE_TOLERANCE * steps_mm.min(), 0.9) if len(steps_mm) else 0.0
    others_mm = slices_mm[np.abs(slices_mm - z_mm[find_nearest_slices(z_mm, slices_mm)]) > margin_mm]
    slices_mm = np.union1d(z_mm, others_mm)
    k = np.searchsorted(slices_mm, z_mm)
    spacing_mm = np.diff(slices_mm)
    spacing_mm = np.r_[spacing_mm[0], spacing_mm, spacing_mm[-1]]
    bottom_mm, top_mm = z_mm - spacing_mm[k] / 2, z_mm + spacing_mm[k + 1] / 2

    strides = np.diff(k)
    is_contiguous = (strides == 1) | (_find_regular_steps(steps_mm, strides) & (steps_mm <= _MAX_STRIDE_MM))
    top_mm[:-1][is_contiguous] = bottom_mm[1:][is_contiguous] = ((z_mm[1:] + z_mm[:-1]) / 2)[is_contiguous]
    return Slabs(
        z_mm, bottom_mm, top_mm, int((~is_contiguous).sum()), bool((is_contiguous & (strides > 1)).any())
    )


def _find_regular_steps(steps_mm: FloatArray, strides: IntArray) -> Mask:
    """Return which steps match the structure's regular contouring interval, in millimetres or in slices."""
    if len(steps_mm) < 2:
        return np.zeros(len(steps_mm), bool)
    middle = (len(steps_mm) - 1) // 2
    median_step_mm, median_stride = np.sort(steps_mm)[middle], np.sort(strides)[middle]
    runs = _compute_run_lengths(steps_mm)
    in_stride = (strides <= median_stride) & (np.count_nonzero(strides == median_stride) >= 2)
    return in_stride | (runs >= 3) | ((runs >= 2) & _is_similar_step(steps_mm, median_step_mm))


def _is_similar_step(steps_mm: FloatArray, others_mm: FloatArray | float) -> Mask:
    return np.abs(steps_mm - others_mm) <= 0.2 * np.maximum(steps_mm, others_mm)


def _compute_run_lengths(steps_mm: FloatArray) -> IntArray:
    """Return, for each step, the length of the run of similar steps that contains it."""
    run = np.r_[0, np.cumsum(~_is_similar_step(steps_mm[1:], steps_mm[:-1]))]
    return np.bincount(run)[run]
