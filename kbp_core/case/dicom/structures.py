"""Reading of an RTSTRUCT's ROIs. Only each contour's z is parsed until the ROI's shape is used."""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kbp_core import limits
from kbp_core.case.dicom import rings, slabs
from kbp_core.case.dicom.contour_data import parse_points_mm
from kbp_core.case.dicom.densities import is_override_roi, read_assigned_density
from kbp_core.case.dicom.elements import (
    DicomParseError,
    Elements,
    get_bytes,
    get_sequence_items,
    get_string,
    parse_number,
    parse_numbers,
    parse_optional_number,
    split_sequence,
    translate_parse_errors,
)
from kbp_core.case.dicom.scan import DicomFile
from kbp_core.diagnostics import Diagnostic
from kbp_core.domain.case import Structure
from kbp_core.domain.roles import TARGET_ROLES
from kbp_core.domain.target_names import is_target_name
from kbp_core.errors import InputError
from kbp_core.geometry.grid import FloatArray
from kbp_core.geometry.shape import Shape

_OPEN_CONTOUR_TYPES = (b"POINT", b"OPEN_PLANAR", b"OPEN_NONPLANAR")
_PLANARITY_TOLERANCE_MM = 0.5
_DEFAULT_DENSITY_TOLERANCE = 0.05
_EMPTY_SHAPE = Shape(np.empty(0), np.empty(0), np.empty(0), ())


class _Contour(NamedTuple):
    text: bytes  # x\y\z\x\y\z...
    point_count: int
    z_mm: float  # NaN where it is not axial
    xor: bool


@dataclass(eq=False)
class _Roi:
    name: str
    frame_uid: str
    kind: str = ""
    density: float | None = None
    contours: list[_Contour] = field(default_factory=list)
    is_unreadable: bool = False

    @property
    def contour_z_mm(self) -> FloatArray:
        return np.array([contour.z_mm for contour in self.contours])


def read_structures(
    file: DicomFile, ct_z_mm: FloatArray | None, diagnostics: list[Diagnostic]
) -> tuple[Structure, ...]:
    """Read the structures in the file's ROI order. An ROI without volume has an empty shape."""
    with translate_parse_errors(file.path):
        regions = _read_rois(file)
    _clear_unusable_rois(file, regions, diagnostics)
    _drop_default_densities(regions, diagnostics)
    high_resolution_slices_mm = {} if ct_z_mm is None else _find_high_resolution_rois(regions, ct_z_mm)
    contoured = [region for region in regions if region.contours and region not in high_resolution_slices_mm]
    slices_mm = _select_slices_mm(file.path, contoured, ct_z_mm, diagnostics) if contoured else np.empty(0)
    structures, names_with_gaps, filled_names = [], [], []
    for region in regions:
        if not region.contours:
            structures.append(
                Structure(region.name, _EMPTY_SHAPE, kind=region.kind, is_unreadable=region.is_unreadable)
            )
            continue
        roi_slices_mm = high_resolution_slices_mm.get(region, slices_mm)
        roi_slabs = slabs.compute_slabs(
            np.unique(roi_slices_mm[slabs.find_nearest_slices(roi_slices_mm, region.contour_z_mm)]),
            roi_slices_mm,
        )
        load_shape = partial(_load_shape, file.path, region, roi_slabs)
        structures.append(Structure(region.name, load_shape, kind=region.kind, density=region.density))
        names_with_gaps += [repr(region.name)] * (roi_slabs.gap_count > 0)
        filled_names += [repr(region.name)] * roi_slabs.has_filled_slices
    if assigned := [
        f"{structure.name!r} {structure.assigned_density:.3g}"
        for structure, region in zip(structures, regions, strict=True)
        if structure.assigned_density is not None and region.contours
    ]:
        diagnostics.append(
            Diagnostic(
                "densities_assigned",
                "note",
                f"Dose is calculated with these relative electron densities: {', '.join(assigned)}.",
            )
        )
    if names_with_gaps:
        diagnostics.append(
            Diagnostic(
                "structure_has_gaps",
                "note",
                f"Slices with no contour are left as gaps inside {', '.join(names_with_gaps)}.",
            )
        )
    if filled_names:
        diagnostics.append(
            Diagnostic(
                "skipped_slices_filled",
                "note",
                f"Slices that were skipped at a regular pace are filled in {', '.join(filled_names)}.",
            )
        )
    return tuple(structures)


def _read_rois(file: DicomFile) -> list[_Roi]:
    dataset = file.dataset
    roi_items = get_sequence_items(dataset, "StructureSetROISequence")
    limits.check_limit(file.path, len(roi_items), limits.STRUCTURES)
    if not roi_items or "ROIContourSequence" not in dataset:
        raise DicomParseError("it holds no structures, or none of their contours")
    regions: dict[float | None, _Roi] = {}
    for roi in roi_items:
        n = int(parse_number(roi, "ROINumber"))
        if n in regions:
            raise DicomParseError(f"two of its structures have the number {n}")
        name = roi.get("ROIName") or ""
        # pydicom takes a backslash in a name for a separator.
        name = (name if isinstance(name, str) else "\\".join(name)).strip() or f"ROI {n}"
        regions[n] = _Roi(name, get_string(roi, "ReferencedFrameOfReferenceUID"))
    for observation in get_sequence_items(dataset, "RTROIObservationsSequence"):
        if region := regions.get(parse_optional_number(observation, "ReferencedROINumber")):
            region.kind = region.kind or get_string(observation, "RTROIInterpretedType")
            if region.density is None:
                region.density = read_assigned_density(observation)
    contour_count = point_count = 0
    for item in get_sequence_items(dataset, "ROIContourSequence"):
        contour_items = split_sequence(item, "ContourSequence")
        limits.check_limit(file.path, contour_count := contour_count + len(contour_items), limits.CONTOURS)
        # Skip contours whose ROI number is not in the Structure Set ROI Sequence.
        if region := regions.get(int(parse_number(item, "ReferencedROINumber"))):
            closed = [
                contour
                for contour_item in contour_items
                if (contour := _read_contour(file.path, contour_item))
            ]
            limits.check_limit(
                file.path,
                point_count := point_count + sum(c.point_count for c in closed),
                limits.CONTOUR_POINTS,
            )
            region.contours += dict.fromkeys(closed)  # exact copies need no parsing
    return list(regions.values())


def _read_contour(path: Path, item: Elements) -> _Contour | None:
    """Parse a contour's z, or return None if it is open or has fewer than three points."""
    kind = get_bytes(item, "ContourGeometricType")
    if kind in _OPEN_CONTOUR_TYPES:
        return None
    text = get_bytes(item, "ContourData").rstrip(b"\\")
    point_count, remainder = divmod(text.count(b"\\") + 1 if text else 0, 3)
    declared_count = int(get_bytes(item, "NumberOfContourPoints") or 0)
    limits.check_limit(path, max(point_count, declared_count), limits.CONTOUR_POINTS)
    if remainder or point_count < declared_count - 1:  # writers differ on whether the closing point counts
        raise DicomParseError("a contour lacks some of its points")
    if point_count < 3:
        return None
    z_text = text[text.rindex(b"\\") :]
    z_mm = float(z_text[1:])
    # Usually all points have the same z text, which proves planarity without parsing.
    if text.count(z_text + b"\\") < point_count - 1 or text.split(b"\\", 3)[2] != z_text[1:]:
        contour_z_mm = np.array(text.split(b"\\")[2::3], float)
        limits.check_limit(path, np.abs(contour_z_mm).max(), limits.DISTANCE_MM)
        if np.ptp(contour_z_mm) > _PLANARITY_TOLERANCE_MM:
            return _Contour(text, point_count, np.nan, False)
        z_mm = float(np.median(contour_z_mm))
    if get_bytes(item, "ContourOffsetVector") and parse_optional_number(item, "ContourSlabThickness"):
        z_mm += float(parse_numbers(item, "ContourOffsetVector", 3)[2])  # to the middle of its slab
    limits.check_limit(path, abs(z_mm), limits.DISTANCE_MM)
    return _Contour(text, point_count, z_mm, kind == b"CLOSEDPLANAR_XOR")


def _clear_unusable_rois(file: DicomFile, regions: list[_Roi], diagnostics: list[Diagnostic]) -> None:
    """Clear the ROIs that are oblique or in another frame of reference, so that they fail only if required."""
    contoured = [region for region in regions if region.contours]
    oblique = [region for region in contoured if np.isnan(region.contour_z_mm).any()]
    if oblique and len(oblique) == len(contoured):
        raise InputError(
            f"{file.path}: the contours are oblique, tilted or not axial. Export them on plain axial slices."
        )
    in_other_frame = [region for region in contoured if region.frame_uid not in ("", file.frame_uid)]
    for unusable, cause in (
        (oblique, "on axial planes"),
        (in_other_frame, "in the others' frame of reference"),
    ):
        if unusable:
            names = ", ".join(repr(region.name) for region in unusable)
            diagnostics.append(
                Diagnostic(
                    "structure_read_as_empty",
                    "review" if any(map(_is_target, unusable)) else "note",
                    f"Read as empty, since the contours are not {cause}: {names}.",
                )
            )
        for region in unusable:
            region.contours, region.is_unreadable = [], True


def _is_target(region: _Roi) -> bool:
    return any(region.kind == role.upper() or is_target_name(region.name, role) for role in TARGET_ROLES)


def _drop_default_densities(regions: list[_Roi], diagnostics: list[Diagnostic]) -> None:
    """Ignore the nominal densities that some planning systems write for every ROI, forced or not."""
    anatomy = [
        region for region in regions if region.contours and not is_override_roi(region.name, region.kind)
    ]
    if len(anatomy) > 2 and all(region.density is not None for region in anatomy):
        # A default is water. Any other density of the body may be a bulk override.
        may_be_override = any(
            abs((region.density or 0) - 1) > _DEFAULT_DENSITY_TOLERANCE
            for region in anatomy
            if region.kind == "EXTERNAL"
        )
        diagnostics.append(
            Diagnostic(
                "default_densities_ignored",
                "review" if may_be_override else "note",
                "Every organ and target has a density in the structure set, so these are taken as the planning "
                "system's defaults, and do not replace the CT's."
                + " The body's is not that of water: check that it is no override."
                * may_be_override,
            )
        )
        for region in anatomy:
            region.density = None


def _find_high_resolution_rois(regions: list[_Roi], ct_z_mm: FloatArray) -> dict[_Roi, FloatArray]:
    """Map each ROI that is contoured more finely than the CT to its slice positions."""
    high_resolution_slices_mm = {}
    for region in regions:
        if not slabs.is_on_slice(ct_z_mm, region.contour_z_mm).all():
            roi_slices_mm = slabs.infer_slices([region.contour_z_mm], np.empty(0))
            if len(roi_slices_mm) > 2 and np.median(np.diff(roi_slices_mm)) < 0.75 * np.diff(ct_z_mm).min():
                high_resolution_slices_mm[region] = roi_slices_mm
    return high_resolution_slices_mm


def _select_slices_mm(
    path: Path, contoured: list[_Roi], ct_z_mm: FloatArray | None, diagnostics: list[Diagnostic]
) -> FloatArray:
    """Return the CT's slice positions if every contour is on one, else positions inferred from the contours."""
    contour_z_mm = [region.contour_z_mm for region in contoured]
    if ct_z_mm is not None:
        off_slice_names = [r.name for r in contoured if not slabs.is_on_slice(ct_z_mm, r.contour_z_mm).all()]
        if not off_slice_names:
            return ct_z_mm
        diagnostics.append(
            Diagnostic(
                "contours_off_slices",
                "note",
                f"Some contours of {', '.join(map(repr, off_slice_names))} lie between or beyond the CT's slices, and "
                "are kept where they were drawn. Check that no CT slices are missing.",
            )
        )
    body_mm = np.concatenate(
        [[], *(region.contour_z_mm for region in contoured if region.kind == "EXTERNAL")]
    )
    slices_mm = slabs.infer_slices(contour_z_mm, body_mm)
    limits.check_limit(path, len(slices_mm), limits.SLICES)
    if len(slices_mm) < 2:
        raise InputError(
            f"{path}: all contours lie in one plane, so their thickness is unknown. Give the CT that they "
            "were drawn on."
        )
    return slices_mm


def _load_shape(path: Path, region: _Roi, roi_slabs: slabs.Slabs) -> Shape:
    with translate_parse_errors(path):
        planes: list[list[FloatArray]] = [[] for _ in roi_slabs.z_mm]
        xor = any(contour.xor for contour in region.contours)
        ends = np.cumsum([contour.point_count for contour in region.contours])
        points_mm = parse_points_mm([contour.text for contour in region.contours], ends[-1])
        limits.check_limit(path, np.abs(points_mm).max(), limits.DISTANCE_MM)
        slice_indices = slabs.find_nearest_slices(roi_slabs.z_mm, region.contour_z_mm)
        for ring_mm, k in zip(np.split(points_mm, ends[:-1]), slice_indices, strict=True):
            if rings.has_area(ring_mm):
                planes[k].append(ring_mm[:-1] if ring_mm[0].tolist() == ring_mm[-1].tolist() else ring_mm)
        limits.check_limit(path, max(map(len, planes)), limits.SLICE_CONTOURS)
        planes = [rings.normalize_rings(plane, xor=xor) for plane in planes]
    non_empty_indices = [k for k, plane in enumerate(planes) if plane]
    return Shape(
        roi_slabs.z_mm[non_empty_indices],
        roi_slabs.bottom_mm[non_empty_indices],
        roi_slabs.top_mm[non_empty_indices],
        [planes[k] for k in non_empty_indices],
    )
