"""A plan's dose and contours on three planes of the CT, as SVG."""

import base64
import io
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import PIL.Image
from contourpy import contour_generator
from markupsafe import Markup

from kbp_core.domain.case import Structure
from kbp_core.geometry.grid import FloatArray, Grid, Mask
from kbp_core.geometry.shape import Shape
from kbp_core.planning.plan import Plan
from kbp_plugin.reports.figure_style import create_dose_levels, get_dvh_colours, get_other_colours
from kbp_plugin.reports.page import format_svg_path, render_svg

# Title, the axes (x = 0) that run across and up the picture, and the letters at its left, right, bottom and top.
_PLANES = (("Axial", 0, 1, "RLPA"), ("Coronal", 0, 2, "RLIS"), ("Sagittal", 1, 2, "APIS"))
_PIXEL_MM = 1.0
_WINDOW_HU = 600  # either side of water
_MIN_SMOOTHED_AREA_RATIO = 0.85  # below it, a structure is too thin to smooth
_MIN_PLANE_DISTANCE_MM = 20
_MAX_TOTAL_WIDTH_PX, _MAX_HEIGHT_PX = 976, 370


@dataclass(frozen=True)
class _PlaneView:
    """Paths are (colour, path data) in pixel indices of `ct_url`, whose first row is the plane's lowest coordinate."""

    title: str
    letters: str
    shape: tuple[int, ...]
    is_flipped: bool  # whether that row is drawn at the bottom
    ct_url: str
    isodoses: list[tuple[str, str]]
    contours: list[tuple[str, str]]
    other_contours: list[tuple[str, str]]  # of organs without a role, drawn thinner and underneath


def list_plane_targets(plan: Plan) -> list[Structure]:
    """Return the primary target, and any others of its dose whose centres lie far from those before them."""
    patient = plan.patient
    targets = [patient.structures[patient.target]]
    for role, dose_gy in patient.target_doses_gy.items():
        target = patient.structures[role]
        distance_mm = min(np.linalg.norm(target.shape.centre_mm - t.shape.centre_mm) for t in targets)
        if dose_gy >= patient.prescription.dose_gy and distance_mm > _MIN_PLANE_DISTANCE_MM:
            targets.append(target)
    return targets


def smooth_mask(mask: Mask, voxel_size: FloatArray) -> FloatArray:
    """Return a field whose 0.5 level is the outline of `mask`, without steps of `voxel_size` pixels on each axis."""
    from scipy.ndimage import gaussian_filter

    values = mask.astype(np.float32)
    for sigma in (voxel_size, 0.6 * voxel_size):
        blurred = gaussian_filter(values, sigma)
        field = 2 * blurred - gaussian_filter(blurred, sigma)  # cancels the shrinkage of convex outlines
        if np.count_nonzero(mask & (field > 0.5)) >= _MIN_SMOOTHED_AREA_RATIO * np.count_nonzero(mask):
            return field
    return gaussian_filter(values, 0.6)


def plot_dose_planes(plan: Plan, centre_mm: FloatArray) -> Markup:
    """Plot the CT, the dose and the contours in three planes through `centre_mm`."""
    setup, structures, colours = plan.setup, plan.patient.contoured_structures, get_dvh_colours(plan)
    shapes = [(colours[role], structure.shape) for role, structure in structures.items() if role in colours]
    other_shapes: list[tuple[str, Shape]] = []
    for structure, colour in get_other_colours(plan).items():
        is_target = structure in plan.patient.other_targets
        (shapes if is_target else other_shapes).append((colour, structure.shape))
    body, reach_mm = setup.structures["body"].shape, np.array([np.inf, np.inf, 120])
    box = Grid.from_bounds(
        np.max([body.low_mm - 5, setup.ct.grid.low_mm, centre_mm - reach_mm], axis=0),
        np.min([body.high_mm + 5, setup.ct.grid.high_mm, centre_mm + reach_mm], axis=0),
        _PIXEL_MM,
    )
    levels = create_dose_levels(setup.prescription.dose_gy, float(plan.solution.dose.values.max()))
    voxel_size = np.maximum(setup.ct.grid.spacing_mm / _PIXEL_MM, 2)
    views = []
    for title, horizontal, vertical, letters in _PLANES:
        plane = Grid(
            *(box.axes_mm[i] if i in (horizontal, vertical) else centre_mm[i : i + 1] for i in range(3))
        )
        ct_hu, dose_gy = (image.resample(plane).values.squeeze() for image in (setup.ct, plan.solution.dose))
        contours = [
            [
                (colour, path)
                for colour, shape in group
                if (path := _trace_outline(shape, plane, voxel_size[[vertical, horizontal]]))
            ]
            for group in (shapes, other_shapes)
        ]
        isodoses = _trace_isodoses(dose_gy, zip(*levels, strict=True))
        views.append(
            _PlaneView(title, letters, ct_hu.shape, vertical == 2, _encode_ct(ct_hu), isodoses, *contours)
        )
    total_aspect = sum(view.shape[1] / view.shape[0] for view in views)
    return render_svg(
        "dose_planes.svg",
        views=views,
        height=round(min(_MAX_TOTAL_WIDTH_PX / total_aspect, _MAX_HEIGHT_PX)),
        total_aspect=total_aspect,
        levels=list(zip(*levels, strict=True)),
        # A halo keeps a contour visible on dose of its colour, but would hide the dose between many nested targets.
        has_halo=len(setup.targets) < 3,
    )


def _encode_ct(ct_hu: FloatArray) -> str:
    grey_levels = (np.clip(ct_hu / _WINDOW_HU, -1, 1) * 127.5 + 127.5).astype(np.uint8)
    PIL.Image.fromarray(grey_levels).save(png := io.BytesIO(), "png", compress_level=3)
    return "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()


def _trace_isodoses(dose_gy: FloatArray, levels: Iterable[tuple[float, str]]) -> list[tuple[str, str]]:
    """Return the colour and the region of the doses above each of `levels`, which are (Gy, colour)."""
    generator = contour_generator(z=dose_gy, fill_type="ChunkCombinedOffset")
    regions = []
    for level_gy, colour in levels:
        filled: Any = generator.filled(level_gy, np.inf)
        (points,), (offsets,) = filled
        if points is not None:
            regions.append((colour, format_svg_path(np.split(points, offsets[1:-1]))))
    return regions


def _trace_outline(shape: Shape, plane: Grid, voxel_size: FloatArray) -> str:
    if not shape or not (mask := shape.rasterize(plane).squeeze()).any():
        return ""
    margin = int(4 * voxel_size.max())  # the reach of the smoothing
    rows, columns = (slice(max(u.min() - margin, 0), u.max() + margin + 1) for u in mask.nonzero())
    lines: Any = contour_generator(z=smooth_mask(mask[rows, columns], voxel_size)).lines(0.5)
    return format_svg_path(line + np.array([columns.start, rows.start]) for line in lines)
