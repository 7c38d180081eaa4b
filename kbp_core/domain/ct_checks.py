"""Checks of a CT's values against its contours. They read a few slices, so the CT stays unloaded."""

from collections.abc import Mapping, Sequence
from functools import lru_cache

import numpy as np

from kbp_core.domain.case import Case, Structure
from kbp_core.domain.density import TISSUE_HU, read_slice
from kbp_core.errors import InputError
from kbp_core.geometry.grid import FloatArray, Grid, Image, Mask
from kbp_core.geometry.shape import Shape

_SOFT_TISSUE_HU = 200  # on either side of water
_MIN_SOFT_TISSUE_FRACTION = 0.1
_MIN_OFFSET_TISSUE_HU = -800
_MAX_MISMATCH_FRACTION = 0.015  # of the body's area
_MAX_TISSUE_RIM_FRACTION = 0.25  # of the pixels just outside the body contour
_PADDING_HU = -1500
_MIN_EDGE_LENGTH_MM = 50.0  # a shorter chord of a trunk cuts off under 3 mm
_PROBE_DEPTHS_MM = (0.0, 5.0, 10.0)  # a couch's shell is thinner
_COVER_MM = 5.0
_MIN_CUT_AREA_MM2 = 500.0
_FIELD_MARGIN_MM = 5.0
_SLICE_STEP_MM = 20.0


def check_ct(case: Case, structures: Mapping[str, Structure]) -> None:
    """Refuse a CT whose values are offset, or that disagrees with `structures` (by role)."""
    if case.ct is None:
        return
    grid, body = case.ct.grid, structures.get("body")
    if body and body.kind == "DOSE_REGION":
        return  # OpenKBP: the CT is water in that region, and organs may leave it
    spans = [structure.shape.z_mm for structure in structures.values() if structure.shape] or [grid.z_mm]
    heights_mm = np.quantile(np.concatenate(spans), [0.1, 0.3, 0.5, 0.7, 0.9])
    indices = np.unique(np.abs(grid.z_mm[:, None] - heights_mm).argmin(axis=0))
    stride = max(1, int(2.5 / grid.spacing_mm[:2].max()))
    sample = Grid(grid.x_mm[::stride], grid.y_mm[::stride], grid.z_mm[indices])
    hu = np.array([read_slice(case.ct, k)[::stride, ::stride] for k in indices])
    inside = body.shape.rasterize(sample) if body else np.zeros(hu.shape, bool)
    if (tissue_hu := _find_offset_tissue_hu(hu, inside)) is not None:
        raise InputError(
            f"{case.label}: the CT's values are offset: soft tissue is at {tissue_hu:.0f}, expected about 0 HU. "
            'Export it with the right Rescale Intercept, or use `density="water"` with a body contour.'
        )
    assigned = np.zeros(hu.shape, bool)
    for shape in case.get_assigned_shapes():
        assigned |= shape.rasterize(sample)
    if cause := _describe_mismatch(hu, sample, structures, inside, assigned):
        raise InputError(
            f"{case.label}: the CT disagrees with its contours: {cause}. It is mirrored or shifted, as after "
            "matRad's import of a feet-first or prone patient, or it is another scan. Give the original DICOM files."
        )


def _find_offset_tissue_hu(hu: FloatArray, inside: Mask) -> float | None:
    """Return the value of soft tissue if it is far from water's, else None."""
    scanned = hu[hu > _PADDING_HU]
    if scanned.size and np.percentile(scanned, 1) > TISSUE_HU and np.percentile(scanned, 95) > 800:
        return float(np.median(scanned[scanned > 800]))  # air is at about 0
    if inside.any() and np.mean(np.abs(hu[inside]) < _SOFT_TISSUE_HU) < _MIN_SOFT_TISSUE_FRACTION:
        level_hu = float(np.percentile(hu[inside], 75))
        is_tissue = (
            level_hu > _MIN_OFFSET_TISSUE_HU
        )  # lower values may be air that a shifted contour encloses
        return level_hu if is_tissue else _find_lowered_tissue_hu(hu)
    return None if inside.any() else _find_lowered_tissue_hu(hu)


def _find_lowered_tissue_hu(hu: FloatArray) -> float | None:
    level_hu = float(np.percentile(hu, 90))
    return level_hu if np.percentile(hu, 40) < _PADDING_HU < level_hu < TISSUE_HU else None


def _describe_mismatch(
    hu: FloatArray, grid: Grid, structures: Mapping[str, Structure], inside: Mask, assigned: Mask
) -> str:
    tissue = hu > TISSUE_HU
    room_air = ~find_enclosed(tissue) & ~assigned  # lungs and gas are enclosed
    for role, structure in structures.items():
        mask = structure.shape.rasterize(grid)
        if mask.any() and (fraction := room_air[mask].mean()) > (0.9 if role == "body" else 0.6):
            return f"{100 * fraction:.0f} % of '{structure.name}' lies in the air around the patient"
    if inside.any():
        # Either alone is common: a body contour with a margin, or one without the arms.
        air, omitted = (
            _erode(mask).sum() / inside.sum() for mask in (inside & room_air, tissue & ~inside & ~assigned)
        )
        rim = ~_erode(~inside) & ~inside[:, 1:-1, 1:-1]
        cuts_tissue = tissue[:, 1:-1, 1:-1][rim].sum() > _MAX_TISSUE_RIM_FRACTION * rim.sum()
        if cuts_tissue and min(air, omitted) > _MAX_MISMATCH_FRACTION:
            return f"'{structures['body'].name}' encloses air on one side and omits tissue on another"
    lungs = [
        s.shape.rasterize(grid) for role, s in structures.items() if role in ("lungs", "lung_l", "lung_r")
    ]
    lung = np.any(lungs, axis=0) if lungs else np.zeros(hu.shape, bool)
    # A CT of water has no lung anywhere.
    if lung.any() and tissue[lung].mean() > 0.7 and (~tissue & ~room_air & ~lung).sum() > 0.3 * lung.sum():
        return "the lung contours lie in solid tissue, and the CT shows lung elsewhere"
    return ""


def find_enclosed(mask: Mask) -> Mask:
    """Return the pixels that have a set pixel on all four sides, along the last two axes."""
    enclosed = np.ones(mask.shape, bool)
    for axis in (-1, -2):
        enclosed &= np.logical_or.accumulate(mask, axis)
        enclosed &= np.flip(np.logical_or.accumulate(np.flip(mask, axis), axis), axis)
    return enclosed


def _erode(mask: Mask) -> Mask:
    """Remove what is under three pixels thick, such as a couch's shell or a contour's rounding."""
    mask = mask[:, :-2] & mask[:, 1:-1] & mask[:, 2:]
    return mask[:, :, :-2] & mask[:, :, 1:-1] & mask[:, :, 2:]


def find_field_of_view_edge(
    case: Case, structures: Mapping[str, Structure], target: str, *, in_water: bool
) -> FloatArray:
    """Return the points (n, 2), as (x, y) in mm, where the field of view cuts the patient at the target's level.

    The field of view is the image's rectangle or a circle about its centre. A cut does not count where an assigned
    density, or with `in_water` the body contour, continues beyond it.
    """
    if case.ct is None:
        return np.empty((0, 2))
    ct, body, shape = case.ct, structures.get("body"), structures[target].shape
    low_mm, high_mm = shape.low_mm[2] - _FIELD_MARGIN_MM, shape.high_mm[2] + _FIELD_MARGIN_MM
    heights_mm = np.linspace(low_mm, high_mm, int((high_mm - low_mm) / _SLICE_STEP_MM) + 2)
    covers = [*case.get_assigned_shapes(), *([body.shape] if body and in_water else [])]
    edges_mm: list[FloatArray] = [np.empty((0, 2))]
    for k in np.unique(np.abs(ct.grid.z_mm[:, None] - heights_mm).argmin(axis=0)):
        hu, z_mm = read_slice(ct, k), float(ct.grid.z_mm[k])
        tissue = hu > TISSUE_HU
        radius_mm = _find_scan_radius_mm(ct.grid, hu, body.shape if body else None, z_mm)
        for points_mm, outward in _trace_borders(ct, radius_mm):
            probes_mm = [points_mm - depth_mm * outward for depth_mm in _PROBE_DEPTHS_MM]
            is_cut = np.all([_sample_nearest(tissue, ct.grid, probe_mm) for probe_mm in probes_mm], axis=0)
            if body and is_cut.any():
                is_cut &= _contains(body.shape, probes_mm[1], z_mm)
            for cover in covers if is_cut.any() else ():
                is_cut &= ~_contains(cover, points_mm + _COVER_MM * outward, z_mm)
            if is_cut.sum() >= _MIN_EDGE_LENGTH_MM:
                edges_mm.append(points_mm[is_cut])
    return np.concatenate(edges_mm)


@lru_cache(maxsize=1)
def _compute_centre_distances_mm(grid: Grid) -> FloatArray:
    """Return each pixel's distance (y, x) from the centre of the slices."""
    x_mm, y_mm = (grid.low_mm + grid.high_mm)[:2] / 2
    return np.asarray(np.hypot(grid.x_mm - x_mm, grid.y_mm[:, None] - y_mm))


def _find_scan_radius_mm(grid: Grid, hu: FloatArray, body: Shape | None, z_mm: float) -> float | None:
    """Return the radius of the circular field of view in the slice `hu`, or None if nothing shows one.

    A circle inside the inscribed one must be shown by padding or by the body contour, as a patient may be round.
    """
    size_mm, pixel_mm = (grid.high_mm - grid.low_mm)[:2], grid.spacing_mm[:2].max()
    distances_mm, tissue = _compute_centre_distances_mm(grid), hu > TISSUE_HU
    scanned = hu != hu[0, 0]
    radius_mm = float(distances_mm[scanned].max(initial=0))
    if radius_mm < size_mm.max() / 2:
        rim = np.abs(distances_mm - (radius_mm - 2 * pixel_mm)) < pixel_mm
        if (
            rim.any() and scanned[rim].mean() > 0.9 and tissue[rim].mean() < 0.9
        ):  # scanned air meets the padding
            return radius_mm
    radius_mm = float(distances_mm[tissue].max(initial=0))
    if body and 0 < radius_mm < size_mm.max() / 2:
        # A contour with a margin encloses air on all sides, and a cut one only beyond the circle.
        air = body.rasterize(Grid(grid.x_mm, grid.y_mm, np.array([z_mm])))[0] & ~find_enclosed(tissue)
        beyond_count = (air & (distances_mm > radius_mm + _COVER_MM)).sum()
        if beyond_count > max(2 * (air & (distances_mm < radius_mm)).sum(), _MIN_CUT_AREA_MM2 / pixel_mm**2):
            return radius_mm
    is_inscribed = np.ptp(size_mm) < pixel_mm and radius_mm <= size_mm.max() / 2 + 2 * pixel_mm
    return float(size_mm.max() / 2) if is_inscribed else None


def _trace_borders(ct: Image, radius_mm: float | None) -> list[tuple[FloatArray, FloatArray]]:
    """Return each border's points (n, 2), 1 mm apart, with their outward unit normals."""
    low_mm, high_mm, pixel_mm = ct.grid.low_mm[:2], ct.grid.high_mm[:2], ct.grid.spacing_mm[:2].max()
    borders = []
    for axis in (0, 1):
        along_mm = np.arange(low_mm[1 - axis], high_mm[1 - axis])
        for sign, position_mm in ((-1, low_mm[axis]), (1, high_mm[axis])):
            points_mm = np.insert(along_mm[:, None], axis, position_mm, axis=1)
            borders.append((points_mm, sign * np.eye(2)[axis]))
    if radius_mm:
        centre_mm = (low_mm + high_mm) / 2
        for start in (-np.pi / 2, np.pi / 2):
            angles = start + np.arange(0, np.pi, 1 / radius_mm)
            outward = np.column_stack([np.cos(angles), np.sin(angles)])
            borders.append((centre_mm + (radius_mm - pixel_mm) * outward, outward))
    return borders


def _sample_nearest(mask: Mask, grid: Grid, points_mm: FloatArray) -> Mask:
    i, j = (
        np.rint(np.interp(points_mm[:, n], axis_mm, np.arange(len(axis_mm)))).astype(int)
        for n, axis_mm in enumerate(grid.axes_mm[:2])
    )
    return mask[j, i]


def _contains(shape: Shape, points_mm: FloatArray, z_mm: float) -> Mask:
    (x_mm, i), (y_mm, j) = (np.unique(column, return_inverse=True) for column in points_mm.T)
    return shape.rasterize(Grid(x_mm, y_mm, np.array([z_mm])))[0, j, i]


def check_beam_entry(gantry_deg: Sequence[float], targets: Sequence[Shape], edge_mm: FloatArray) -> None:
    """Refuse beams that reach `targets` through `edge_mm`, the result of `find_field_of_view_edge`."""
    if not len(edge_mm) or not any(targets):
        return
    target_mm = np.concatenate([shape.edges.xy_mm[:, :2] for shape in targets if shape])
    blocked_deg = []
    for angle_deg in gantry_deg:
        cos, sin = np.cos(np.radians(angle_deg)), np.sin(np.radians(angle_deg))
        across_mm, target_across_mm = edge_mm @ (cos, sin), target_mm @ (cos, sin)
        in_field = (across_mm > target_across_mm.min() - _FIELD_MARGIN_MM) & (
            across_mm < target_across_mm.max() + _FIELD_MARGIN_MM
        )
        if (in_field & ((edge_mm - target_mm.mean(axis=0)) @ (sin, -cos) > 0)).any():
            blocked_deg.append(f"{angle_deg:g}°")
    if blocked_deg:
        raise InputError(
            f"The patient is wider than the CT's field of view, and the beams at {', '.join(blocked_deg)} enter "
            "through the missing tissue. Export a CT with an extended field of view, contour the missing tissue "
            "and assign it a density, or use a protocol whose beams avoid that side."
        )
