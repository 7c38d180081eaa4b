"""Checks that the CT and the body contour cover the planned anatomy. Engines treat all outside as air."""

import re
from collections.abc import Mapping
from functools import lru_cache

import numpy as np

from kbp_core.diagnostics import Diagnostic
from kbp_core.domain.case import Case, Structure
from kbp_core.domain.ct_checks import find_field_of_view_edge
from kbp_core.domain.density import pad_grid
from kbp_core.errors import InputError
from kbp_core.geometry.grid import Grid, compute_cell_edges
from kbp_core.geometry.shape import Shape

_MAX_OUTSIDE_FRACTION = 0.2  # a margin may pass the skin
_MAX_UNCOVERED_FRACTION = 0.01
_FIELD_MARGIN_MM = 10.0  # how far the beams pass a target's ends
_TOLERANCE_MM = 5.0
_MAX_END_AREA_RATIO = 0.15  # a rounded organ that is cut at this part of its widest slice loses under 1 %
_MAX_GAP_FRACTION = 0.03
# Roles that may consist of separate pieces. `check_body` checks the body's gaps at the target.
_MULTI_PIECE_ROLE = re.compile(r"[cgip]tv|target|node|rib|bowel|colon|plexus|bone|vessel|skin|body")
# Roles of anatomy that continues beyond any planning CT
_CONTINUING_ROLE = re.compile(
    r"cord|spinal|cauda|esophagus|femur|humerus|rib|chest_?wall|trachea|bronch|vessel|aorta|cava|carotid|skin"
    r"|bowel|colon|plexus|bone|body"
)


def check_body(body: Structure, target: Structure) -> None:
    """Refuse a body contour that is hollow, or that stops or has a gap at the target's level."""
    if not target.shape:
        return
    if _compute_uncovered_fraction(target.shape, body.shape) > _MAX_UNCOVERED_FRACTION:
        cause = f"is not contoured on every slice of '{target.name}'"
    elif (fraction := compute_outside_fraction(target.shape, body.shape)) > _MAX_OUTSIDE_FRACTION:
        cause = (
            f"leaves out {100 * fraction:.0f} % of '{target.name}', as a skin or a contour with holes does"
        )
    else:
        return
    raise InputError(
        f"The body contour '{body.name}' {cause}, so tissue would count as air. "
        'Choose another with `mapping={"body": "NAME"}`, or take the outline from the CT with `mapping={"body": ""}`.'
    )


def check_within_ct(role: str, shape: Shape, grid: Grid) -> None:
    """Refuse a target that extends beyond the CT's `grid`."""
    margin_mm = grid.spacing_mm / 2 + 0.1
    if (shape.low_mm < grid.low_mm - margin_mm).any() or (shape.high_mm > grid.high_mm + margin_mm).any():
        raise InputError(f"the {role} reaches beyond the CT. Add the missing slices.")


def find_truncated_roles(case: Case, structures: Mapping[str, Structure]) -> dict[str, str]:
    """Map the role of each structure that lacks slices, or that an end of the scan cuts through, to the reason.

    Without a CT, the body contour shows where the scan ends.
    """
    body, reasons = structures.get("body"), _find_gapped_roles(structures)
    if case.ct is None and not (body and body.shape):
        return reasons
    first_mm, last_mm = (case.ct.grid.z_mm if case.ct else structures["body"].shape.z_mm)[[0, -1]]
    for role, structure in structures.items():
        shape = structure.shape
        at_end = (shape.bottom_mm <= first_mm) | (shape.top_mm >= last_mm)
        if (
            structure is not body
            and (shape.area_mm2[at_end] > _MAX_END_AREA_RATIO * shape.area_mm2.max(initial=0)).any()
        ):
            reasons[role] = (
                f"'{structure.name}' is truncated by the end of the {'CT' if case.ct else 'scan'}, so its "
                "volume, mean dose and relative volumes are unknown. Export a scan that holds all of it."
            )
    return reasons


def _find_gapped_roles(structures: Mapping[str, Structure]) -> dict[str, str]:
    """Map the role of each single-piece organ whose contours skip slices to the reason."""
    reasons = {}
    for role, structure in structures.items():
        shape = structure.shape
        gaps_mm = (shape.bottom_mm[1:] - shape.top_mm[:-1]).clip(min=0)
        # A stray contour beyond the organ's end is small, and so adds little.
        missing_cc = gaps_mm @ np.minimum(shape.area_mm2[1:], shape.area_mm2[:-1]) / 1000
        if missing_cc > _MAX_GAP_FRACTION * shape.volume_cc and not _MULTI_PIECE_ROLE.search(role):
            reasons[role] = (
                f"'{structure.name}' has no contours over {gaps_mm.sum():.0f} mm of its length, so its volume, "
                "mean dose and relative volumes are unknown. Contour or interpolate the missing slices."
            )
    return reasons


def check_coverage(
    case: Case, structures: Mapping[str, Structure], target: str, *, in_water: bool
) -> list[Diagnostic]:
    """Return the review reasons for anatomy that the CT or the body contour omits.

    Anatomy that always continues beyond the scan gives none: it matters only to a goal on its whole volume.
    """
    water_shapes = [structures["body"].shape] if in_water and "body" in structures else []
    grid = pad_grid(case.ct.grid, [*case.get_assigned_shapes(), *water_shapes]) if case.ct else None
    diagnostics, gapped_roles = check_scan_extent(grid, structures, target), _find_gapped_roles(structures)
    diagnostics += [
        Diagnostic("organ_truncated", "review", reason)
        for role, reason in find_truncated_roles(case, structures).items()
        if not _CONTINUING_ROLE.search(role) or role in gapped_roles
    ]
    if len(find_field_of_view_edge(case, structures, target, in_water=in_water)):
        message = (
            "The patient is wider than the CT's field of view at the target's level. "
            "Beams that enter through the missing tissue are refused."
        )
        diagnostics.append(Diagnostic("field_of_view_truncated", "review", message))
    return list(dict.fromkeys(diagnostics))


def check_scan_extent(
    grid: Grid | None, structures: Mapping[str, Structure], target: str
) -> list[Diagnostic]:
    """Compare the extents of the CT's `grid` and of the body contour with `structures` (by role)."""
    diagnostics = []
    low_mm, high_mm = structures[target].shape.low_mm[2], structures[target].shape.high_mm[2]
    body = structures.get("body")
    too_short = f"ends within {_FIELD_MARGIN_MM:g} mm of the target, and no dose is counted beyond it."
    if body and body.kind != "DOSE_REGION":  # a dose region ends where its dose does
        margin_mm = min(low_mm - body.shape.low_mm[2], body.shape.high_mm[2] - high_mm)
        if margin_mm < _FIELD_MARGIN_MM:
            diagnostics.append(Diagnostic("scan_too_short", "review", f"'{body.name}' {too_short}"))
    if grid is None:
        return diagnostics
    first_mm, last_mm = np.array([compute_cell_edges(axis)[[0, -1]] for axis in grid.axes_mm]).T
    if body is None and min(low_mm - first_mm[2], last_mm[2] - high_mm) < _FIELD_MARGIN_MM:
        diagnostics.append(Diagnostic("scan_too_short", "review", f"The CT {too_short}"))
    for structure in dict.fromkeys(structures.values()):
        shape = structure.shape
        if structure is body:
            slice_indices = np.flatnonzero((shape.top_mm > low_mm) & (shape.bottom_mm < high_mm)).tolist()
            rings = [ring for k in slice_indices for ring in shape.contours[k]]
            excess_mm = max((np.maximum(first_mm[:2] - r, r - last_mm[:2]).max() for r in rings), default=0)
            if excess_mm > _TOLERANCE_MM:
                message = (
                    f"Beside the target, '{body.name}' reaches {excess_mm:.0f} mm beyond the CT's field of view, "
                    "where tissue counts as air. Export the whole CT."
                )
                diagnostics.append(Diagnostic("body_outside_ct", "review", message))
            continue
        covered_mm = np.diff(np.clip([shape.bottom_mm, shape.top_mm], first_mm[2], last_mm[2]), axis=0)[0]
        outside_fraction = 1 - shape.area_mm2 @ covered_mm / (1000 * shape.volume_cc)
        if outside_fraction > _MAX_UNCOVERED_FRACTION:
            message = (
                f"{100 * outside_fraction:.0f} % of '{structure.name}' lies beyond the CT's slices. Its objectives "
                "and dose figures, and a matRad file, hold only the rest. Add the missing slices."
            )
            diagnostics.append(Diagnostic("structure_outside_ct", "review", message))
    return diagnostics


@lru_cache(maxsize=4)
def compute_outside_fraction(shape: Shape, container: Shape) -> float:
    """Return the fraction of the volume of `shape` that lies outside `container`, to about 0.01."""
    x_mm, y_mm = (np.linspace(shape.low_mm[i], shape.high_mm[i], 97)[1::2] for i in (0, 1))
    grid = Grid(x_mm, y_mm, shape.z_mm)
    inside, thickness_mm = shape.rasterize(grid), shape.top_mm - shape.bottom_mm
    outside = inside & ~container.rasterize(grid)
    return float(outside.sum(axis=(1, 2)) @ thickness_mm / max(inside.sum(axis=(1, 2)) @ thickness_mm, 1e-9))


def _compute_uncovered_fraction(shape: Shape, container: Shape) -> float:
    """Return the fraction of the volume of `shape` at z positions where `container` has no slice."""
    volumes_mm3 = shape.area_mm2 * (shape.top_mm - shape.bottom_mm)
    return float(volumes_mm3[container.find_slices(shape.z_mm) < 0].sum() / max(volumes_mm3.sum(), 1e-9))
