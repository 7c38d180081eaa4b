"""Reading of a plan's dose, from its total dose or as the sum of its beam doses."""

import re
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from functools import partial

import numpy as np

from kbp_core import limits
from kbp_core.case.dicom.elements import (
    DicomParseError,
    get_sequence_items,
    get_string,
    parse_number,
    parse_numbers,
    parse_optional_number,
    translate_parse_errors,
)
from kbp_core.case.dicom.pixels import PixelLayout, load_pixels
from kbp_core.case.dicom.plan import DicomPhase
from kbp_core.case.dicom.scan import DicomFile
from kbp_core.case.dicom.selection import create_ambiguity_error, filter_preferred
from kbp_core.case.redact import FileNote
from kbp_core.diagnostics import Diagnostic
from kbp_core.domain.fraction_dose import describe_dose_extent, infer_dose_extent, multiply_dose
from kbp_core.domain.skipped_files import SkipDiagnostic
from kbp_core.errors import InputError
from kbp_core.geometry.grid import FloatArray, Grid, Image

_BEAM_SUMMATION_TYPES = ("BEAM", "BEAM_SESSION")
_PARTIAL_SUMMATION_TYPES = (*_BEAM_SUMMATION_TYPES, "CONTROL_POINT")
_SESSION_SUMMATION_TYPES = ("FRACTION", "FRACTION_SESSION", "BEAM_SESSION")  # may be one fraction's dose
# matRad exports each cube of `resultGUI` as an RTDOSE in Gy, with the cube's name as the comment.
_MATRAD_DOSE = re.compile(r"physicalDose(_\d+)?(_beam(?P<beam>\d+))?")
_MATRAD_OTHER_CUBE = re.compile(r"(LET[dt]?|BED|RBE|alpha|beta|effect)(_\w+)?|alphaDoseCube\w*")


@dataclass(frozen=True)
class DicomDose:
    image: Image
    caveat: str  # why the values may not be the total physical dose in Gy, or ""
    files: list[DicomFile]
    in_water: bool
    needs_fractions: bool  # see `Case.dose_needs_fractions`


def read_dose(
    groups: Sequence[list[DicomFile]], phases: Mapping[str, DicomPhase], diagnostics: list[Diagnostic]
) -> DicomDose | None:
    """Read the sum of `groups`, each of which has the RTDOSE files of one plan or of one plan sum.

    `phases` holds the plans by UID. Pixels load on first use, unless they decide what the dose covers.
    """
    doses = []
    for files in groups:
        references = files[0].references
        if len(references) > 1:
            phase = None
        else:  # a single plan may have been paired without a reference
            phase = next((p for uid, p in phases.items() if uid in references or len(groups) == 1), None)
        if (dose := _read_plan_dose(files, phase, diagnostics)) is None:
            return None
        doses.append(dose)
    if in_water := bool(doses) and all(dose.in_water for dose in doses):
        message = "The case's dose was calculated as if the whole body were water."
        diagnostics.append(Diagnostic("dose_in_water", "note", message))
    if len(doses) < 2:
        return doses[0] if doses else None
    files = [file for dose in doses for file in dose.files]
    message = f"The dose is the sum of the doses of {len(doses)} phases."
    diagnostics.append(Diagnostic("phase_doses_summed", "note", message))
    caveat = " ".join(dict.fromkeys(dose.caveat for dose in doses if dose.caveat))
    images = sorted((dose.image for dose in doses), key=lambda image: image.grid.spacing_mm.prod().round(3))
    image = _sum_doses(images, files[0])
    return DicomDose(image, caveat, files, in_water, needs_fractions=False)


def _read_plan_dose(
    files: list[DicomFile], phase: DicomPhase | None, diagnostics: list[Diagnostic]
) -> DicomDose | None:
    if other_cubes := [file for file in files if _MATRAD_OTHER_CUBE.fullmatch(_get_comment(file))]:
        names = ", ".join(sorted({_get_comment(file).partition("_")[0] for file in other_cubes}))
        note = FileNote(f"Left out, as not dose: RTDOSE grids of {names}.", (f.path for f in other_cubes))
        diagnostics.append(SkipDiagnostic("files_excluded", "note", note, "dose"))
    files = filter_preferred(
        [file for file in files if file not in other_cubes],
        lambda file: get_string(file.dataset, "DoseType") == "PHYSICAL",
    )
    selected = [file for file in files if _get_summation_type(file) not in _PARTIAL_SUMMATION_TYPES]
    selected = filter_preferred(
        selected,
        lambda file: _get_summation_type(file) == "PLAN",
        lambda file: _MATRAD_DOSE.fullmatch(_get_comment(file)),
    )
    if len(selected) > 1:
        raise create_ambiguity_error("doses", selected)
    if files and not selected:
        selected = _select_beam_doses(files, frozenset(phase.beams if phase else ()), diagnostics)
    if not selected:
        return None
    image = _sum_doses([_read_dose_image(file) for file in selected], selected[0])
    in_water = all(get_string(file.dataset, "TissueHeterogeneityCorrection") == "WATER" for file in selected)
    caveats = [caveat for file in selected for caveat in _list_unit_caveats(file)]
    is_session = not caveats and all(_get_summation_type(f) in _SESSION_SUMMATION_TYPES for f in selected)
    if phase and phase.fraction_group_count > 1:
        is_session = False  # one group's session cannot stand for the other groups' fractions
    if is_session and phase and phase.fractions:
        max_gy = float(image.values.max())
        extent = infer_dose_extent(max_gy, phase.fractions, phase.prescription_gy)
        # Another system's whole course keeps its caveat: FRACTION may mean one of several fraction groups.
        if extent == "fraction" or (extent and _MATRAD_DOSE.fullmatch(_get_comment(selected[0]))):
            diagnostics.append(describe_dose_extent(extent, max_gy, phase.fractions))
            image = multiply_dose(image, phase.fractions) if extent == "fraction" else image
            return DicomDose(image, "", selected, in_water, needs_fractions=False)
    caveats[:0] = [
        f"The dose is tagged {_get_summation_type(file)!r}, so it may not be this plan's whole course."
        for file in selected
        if _get_summation_type(file) not in ("PLAN", "BEAM")
        and not (_get_summation_type(file) == "MULTI_PLAN" and len(file.references) > 1)
    ]
    return DicomDose(image, " ".join(dict.fromkeys(caveats)), selected, in_water, needs_fractions=is_session)


def _get_comment(file: DicomFile) -> str:
    return get_string(file.dataset, "DoseComment")


def _get_summation_type(file: DicomFile) -> str:
    return get_string(file.dataset, "DoseSummationType")


def _list_unit_caveats(file: DicomFile) -> list[str]:
    caveats = []
    if (units := get_string(file.dataset, "DoseUnits")) != "GY":
        caveats.append(f"The dose's units are {units!r}, not Gy.")
    if (kind := get_string(file.dataset, "DoseType")) not in ("PHYSICAL", ""):
        caveats.append(f"The dose's type is {kind!r}, not physical.")
    return caveats


def _select_beam_doses(
    files: list[DicomFile], beam_numbers: frozenset[int], diagnostics: list[Diagnostic]
) -> list[DicomFile]:
    """Select the files that contain each beam exactly once, or none if a beam is missing."""
    beams_by_file: dict[DicomFile, frozenset[int]] = {}
    keywords = "ReferencedRTPlanSequence", "ReferencedFractionGroupSequence", "ReferencedBeamSequence"
    for file in files:
        with translate_parse_errors(file.path):
            file_beams = beam_numbers & {
                int(parse_number(beam, "ReferencedBeamNumber"))
                for beam in get_sequence_items(file.dataset, *keywords)
            }
        if (match := _MATRAD_DOSE.fullmatch(_get_comment(file))) and match["beam"] and not file_beams:
            # matRad references no beam, and numbers its cubes in the plan's order.
            file_beams = frozenset(sorted(beam_numbers)[int(match["beam"]) - 1 :][:1])
        # Oncentra adds an empty grid that references every beam.
        if (
            file_beams
            and _get_summation_type(file) in _BEAM_SUMMATION_TYPES
            and (len(file_beams) == 1 or _read_dose_image(file).values.any())
        ):
            beams_by_file[file] = file_beams
    missing = sorted(beam_numbers.difference(*beams_by_file.values()))
    if missing or not beam_numbers:
        cause = (
            f"there is none for beam {', '.join(map(str, missing))}"
            if beam_numbers
            else "their plan is not here"
        )
        diagnostics.append(
            SkipDiagnostic(
                "beam_doses_incomplete",
                "note",
                f"No dose was read: the RTDOSE files hold single beams' doses, and {cause}. "
                "Export the plan's total dose, or the plan with every beam's.",
                "dose",
            )
        )
        return []
    selected = filter_preferred(list(beams_by_file), lambda file: beams_by_file[file] == beam_numbers)
    if sum(len(beams_by_file[file]) for file in selected) > len(beam_numbers):
        raise create_ambiguity_error("beam doses, with a beam in more than one", selected)
    if len(selected) > 1:
        diagnostics.append(
            Diagnostic("beam_doses_summed", "note", f"The dose is the sum of {len(selected)} beam doses.")
        )
    return selected


def _read_dose_image(file: DicomFile) -> Image:
    with translate_parse_errors(file.path):
        layout = PixelLayout.from_file(file)
        frame_count = parse_optional_number(file.dataset, "NumberOfFrames") or 1
        limits.check_limit(file.path, frame_count, limits.SLICES)
        limits.check_limit(file.path, frame_count * layout.shape[0] * layout.shape[1], limits.VOXELS)
        offsets_mm = parse_numbers(file.dataset, "GridFrameOffsetVector", int(frame_count))
        if abs(offsets_mm[0]) < 1e-3:  # relative, and so along the image's normal
            z_mm = layout.corner_mm[2] + layout.normal_z * offsets_mm
        elif abs(offsets_mm[0] - layout.corner_mm[2]) < 0.06:
            z_mm = offsets_mm
        else:
            raise DicomParseError("its frame offsets start neither at 0 nor at the first frame's position")
        limits.check_limit(file.path, np.abs(z_mm).max(), limits.DISTANCE_MM)
        step = 1 if z_mm[-1] > z_mm[0] else -1
        if np.diff(z_mm[::step]).min() <= 0:
            raise DicomParseError("its frames are out of order")
        scale_gy = parse_number(file.dataset, "DoseGridScaling")
        if not 0 < scale_gy < 1e6:
            raise DicomParseError("its DoseGridScaling is out of range")

    def load_values() -> FloatArray:
        stored = layout.to_patient_order(load_pixels(file, (len(z_mm), *layout.shape)))[::step]
        return np.multiply(stored, scale_gy, dtype=np.float32, order="C")

    return Image(layout.build_grid(z_mm[::step].copy()), load_values)


def _sum_doses(doses: list[Image], first_file: DicomFile) -> Image:
    """Sum the doses on the first one's grid, cropped to the intersection of all grids."""
    if len(doses) == 1:
        return doses[0]
    grids = [dose.grid for dose in doses]
    low_mm = np.max([grid.low_mm for grid in grids], axis=0) - 1e-3
    high_mm = np.min([grid.high_mm for grid in grids], axis=0) + 1e-3
    grid = Grid(*(a[(a >= low_mm[i]) & (a <= high_mm[i])] for i, a in enumerate(grids[0].axes_mm)))
    if min(grid.shape) < 2:
        raise InputError(f"{first_file.path} and the other doses share no volume. Export their total.")
    return Image(grid, partial(_load_dose_sum, doses, grid))


def _load_dose_sum(doses: list[Image], grid: Grid) -> FloatArray:
    total_gy = np.zeros(grid.shape, np.float32)
    for dose in doses:
        total_gy += copy(dose).resample(grid).values  # the copy caches the values, so each is released
    return total_gy
