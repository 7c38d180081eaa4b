"""Reading of an RTPLAN's fractions, prescription and beam geometry."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

from pydicom import Dataset, uid

from kbp_core.case.dicom.elements import (
    DicomParseError,
    get_bytes,
    get_sequence_items,
    get_string,
    parse_number,
    parse_numbers,
    parse_optional_number,
    translate_parse_errors,
)
from kbp_core.case.dicom.scan import DicomFile
from kbp_core.diagnostics import Diagnostic
from kbp_core.domain import sector
from kbp_core.domain.case import HFS_ASSUMED, Arc, PastPlan

_BEAMLESS_PLAN_KEYWORDS = ("FractionGroupSequence", "ReferencedStructureSetSequence")
_COUCH_ANGLE_KEYWORDS = ("PatientSupportAngle", "TableTopEccentricAngle")
_TILT_KEYWORDS = ("TableTopPitchAngle", "GantryPitchAngle")  # binary numbers; a roll keeps the beams' plane
_MAX_FRACTION_SIZE_RATIO = 1.15  # admits 1.8 Gy beside 2 Gy
_COUCH_TOLERANCE_DEG = 1.0
_ISOCENTRE_TOLERANCE_MM = 1.0


@dataclass(frozen=True)
class DicomPlan:
    past_plan: PastPlan
    phases: dict[str, "DicomPhase"]  # by the plan's UID
    position: str
    has_explicit_position: bool  # False for an export whose position was assumed
    radiation_type: str  # see `Case.radiation_type`


@dataclass(frozen=True)
class _BeamGeometry:
    gantry_deg: float  # at the first control point
    arcs: list[Arc]  # swept with the beam on; empty for a static beam
    rotation_deg: float  # the net rotation
    is_coplanar: bool
    isocenters_mm: list[tuple[float, float, float]]


@dataclass(frozen=True)
class DicomPhase:
    """One RTPLAN of a course."""

    beams: dict[int, _BeamGeometry]  # the treatment beams, by number
    fractions: int | None
    prescription_gy: float | None
    position: str  # "" if it is not stated
    is_position_assumed: bool  # as in an export of a structure set alone
    radiation_type: str
    is_tomotherapy: bool
    fraction_group_count: int


def _read_phase(file: DicomFile, diagnostics: list[Diagnostic]) -> DicomPhase:
    with translate_parse_errors(file.path):
        dataset = file.dataset
        beams = get_treatment_beams(dataset)
        setups = get_sequence_items(dataset, "PatientSetupSequence")
        return DicomPhase(
            {number: _read_beam_geometry(beam) for number, beam in beams.items()},
            _read_fractions(dataset, diagnostics),
            _read_prescription_gy(dataset, diagnostics),
            read_planned_position(dataset, list(beams.values())),
            any(get_string(setup, "SetupTechniqueDescription") == HFS_ASSUMED for setup in setups),
            _read_radiation_type(dataset, list(beams.values())),
            # TomoTherapy may export its one helical beam with no control points to show the rotation.
            len(beams) == 1 and "tomotherapy" in get_string(dataset, "Manufacturer").lower(),
            len(get_sequence_items(dataset, "FractionGroupSequence")),
        )


def _sum_prescriptions(
    phases: Sequence[DicomPhase], phase_count: int, diagnostics: list[Diagnostic]
) -> tuple[int | None, float | None]:
    """Return the course's fractions and dose in Gy, each None unless all `phase_count` phases state it."""
    counts = [phase.fractions for phase in phases if phase.fractions]
    doses_gy = [phase.prescription_gy for phase in phases if phase.prescription_gy]
    if phase_count > 1:
        parts = " + ".join(
            f"{format(p.prescription_gy, 'g') if p.prescription_gy else '?'} Gy in {p.fractions or '?'}"
            for p in phases
        )
        message = f"The {phase_count} plans are read as one course: {parts} fractions."
        if len(phases) < phase_count:
            message += f" Only {len(phases)} of them are here, so the course's prescription is unknown."
        diagnostics.append(Diagnostic("phases_summed", "note", message))
    if len(counts) == len(doses_gy) == phase_count:
        fraction_doses_gy = [dose_gy / count for dose_gy, count in zip(doses_gy, counts, strict=True)]
        if max(fraction_doses_gy) > _MAX_FRACTION_SIZE_RATIO * min(fraction_doses_gy):
            message = (
                f"The phases give {min(fraction_doses_gy):.3g} to {max(fraction_doses_gy):.3g} Gy per fraction. "
                "Their physical doses are added, which is not equivalent to a course of equal fractions."
            )
            diagnostics.append(Diagnostic("phase_fraction_sizes_differ", "review", message))
    return (
        sum(counts) if len(counts) == phase_count else None,
        sum(doses_gy) if len(doses_gy) == phase_count else None,
    )


def read_plan(
    files: Sequence[DicomFile], phase_count: int, scanned_position: str, diagnostics: list[Diagnostic]
) -> DicomPlan:
    """Read the RTPLANs of a course of `phase_count` phases as one plan.

    The CT's `scanned_position` applies if they have no Patient Position.
    """
    phases_by_uid = {file.uid: _read_phase(file, diagnostics) for file in files}
    phases = sorted(phases_by_uid.values(), key=lambda phase: -(phase.fractions or 0))
    fractions, prescription_gy = _sum_prescriptions(phases, phase_count, diagnostics)
    plan_position = _select_position([phase.position for phase in phases if phase.position])
    position = plan_position or scanned_position
    radiation_type = ", ".join(sorted({phase.radiation_type for phase in phases} - {""}))
    beams = [beam for phase in phases for beam in phase.beams.values()]
    gantry_deg = tuple(beam.gantry_deg for beam in beams if not beam.arcs)
    gantry_deg = tuple(dict.fromkeys(gantry_deg)) if len(phases) > 1 else gantry_deg
    arcs = [arc for beam in beams for arc in beam.arcs]
    isocenters_mm: list[tuple[float, float, float]] = []
    for point_mm in dict.fromkeys(point_mm for beam in beams for point_mm in beam.isocenters_mm):
        if all(math.dist(point_mm, other_mm) > _ISOCENTRE_TOLERANCE_MM for other_mm in isocenters_mm):
            isocenters_mm.append(point_mm)

    if any(phase.is_tomotherapy for phase in phases) or any(abs(beam.rotation_deg) > 400 for beam in beams):
        beam_sector, gantry_deg = sector.Sector("helical", None, (sector.HELICAL,)), ()
    else:
        beam_sector = sector.find_arc_sector(arcs) if arcs else sector.find_static_sector(gantry_deg)
    flags = {
        sector.MIXED: arcs and gantry_deg,
        sector.NON_COPLANAR: not all(beam.is_coplanar for beam in beams),
        sector.SEVERAL_ISOCENTRES: len(isocenters_mm) > 1 and beam_sector.technique != "helical",
        sector.NOT_SUPINE: position != "HFS",
        sector.NOT_PHOTONS: radiation_type,
    }
    past_plan = PastPlan(
        fractions=fractions,
        prescription_gy=prescription_gy,
        gantry_deg=gantry_deg,
        arc=beam_sector.arc,
        technique=beam_sector.technique,
        isocenters_mm=tuple(isocenters_mm),
        irregularities=(*beam_sector.irregularities, *(name for name, is_set in flags.items() if is_set)),
    )
    return DicomPlan(
        past_plan,
        phases_by_uid,
        position,
        bool(plan_position) and not any(phase.is_position_assumed for phase in phases),
        radiation_type,
    )


def _read_radiation_type(dataset: Dataset, beams: Sequence[Dataset]) -> str:
    if other_types := {get_string(beam, "RadiationType") for beam in beams} - {"PHOTON", ""}:
        return ", ".join(sorted(other_types)).lower()
    if get_string(dataset, "SOPClassUID") == uid.RTIonPlanStorage or "IonBeamSequence" in dataset:
        return "ion"
    groups = get_sequence_items(dataset, "FractionGroupSequence")
    return "brachytherapy" * any(
        parse_optional_number(group, "NumberOfBrachyApplicationSetups") for group in groups
    )


def get_treatment_beams(dataset: Dataset) -> dict[int, Dataset]:
    """Map beam numbers to beams, without setup beams: those tagged so, or with no MU while others have MU."""
    beam_items = [
        *get_sequence_items(dataset, "BeamSequence"),
        *get_sequence_items(dataset, "IonBeamSequence"),
    ]
    beams = {int(parse_number(beam, "BeamNumber")): beam for beam in beam_items}
    if len(beams) < len(beam_items):
        raise DicomParseError("two of its beams have one number")
    if not beams and not any(key in dataset for key in _BEAMLESS_PLAN_KEYWORDS):
        raise DicomParseError("it holds no beams, fractions or reference to a structure set")
    metersets: dict[int, float] = {}
    for item in get_sequence_items(dataset, "FractionGroupSequence", "ReferencedBeamSequence"):
        n = int(parse_number(item, "ReferencedBeamNumber"))
        metersets[n] = metersets.get(n, 0) + (parse_optional_number(item, "BeamMeterset") or 0)
    delivered_numbers = (
        {n for n, meterset in metersets.items() if meterset > 0} or set(metersets) or set(beams)
    )
    if delivered_numbers - set(beams):
        raise DicomParseError("its fractions use beams that it does not hold")
    return {
        n: beam
        for n, beam in beams.items()
        if n in delivered_numbers
        and get_string(beam, "TreatmentDeliveryType") in ("TREATMENT", "CONTINUATION", "")
    }


def _read_beam_geometry(beam: Dataset) -> _BeamGeometry:
    points = get_sequence_items(beam, "ControlPointSequence") or get_sequence_items(
        beam, "IonControlPointSequence"
    )
    if not points or len(points) < (parse_optional_number(beam, "NumberOfControlPoints") or 0):
        raise DicomParseError("a beam lacks control points")
    gantry_deg = angle_deg = parse_number(points[0], "GantryAngle") % 360
    direction, rotation_deg = "", 0.0
    swept_arcs, beam_on_arcs = [], []
    weights = [parse_optional_number(point, "CumulativeMetersetWeight") for point in points]
    # An omitted attribute keeps its value, and a direction applies to the following segment.
    for (point, next_point), (weight, next_weight) in zip(pairwise(points), pairwise(weights), strict=True):
        direction = get_string(point, "GantryRotationDirection") or direction
        stated_deg = parse_optional_number(next_point, "GantryAngle")
        next_deg = angle_deg if stated_deg is None else stated_deg % 360
        move_deg = (next_deg - angle_deg + 180) % 360 - 180
        # Between the dense control points of a modulated arc, use the shorter rotation, even if the file
        # has a stale direction at a reversal.
        if direction in ("CW", "CC") and (len(points) == 2 or abs(move_deg) > 30):
            sign = 1 if direction == "CW" else -1
            is_full_rotation = stated_deg is not None and get_string(beam, "BeamType") == "DYNAMIC"
            move_deg = sign * (sign * move_deg % 360 or 360 * is_full_rotation)
        if abs(move_deg) > 1e-3:
            swept_arcs.append(Arc(angle_deg, next_deg) if move_deg > 0 else Arc(next_deg, angle_deg))
            if weight is None or next_weight is None or next_weight > weight:
                beam_on_arcs.append(swept_arcs[-1])
        angle_deg, rotation_deg = next_deg, rotation_deg + move_deg
    couch_deg = [
        parse_optional_number(point, keyword) or 0 for point in points for keyword in _COUCH_ANGLE_KEYWORDS
    ]
    couch_deg += [point.get(keyword) or 0 for point in points for keyword in _TILT_KEYWORDS]
    positions_mm = [
        parse_numbers(p, "IsocenterPosition", 3).tolist() for p in points if get_bytes(p, "IsocenterPosition")
    ]
    positions_mm.sort(
        key=partial(math.dist, positions_mm[0]) if positions_mm else None
    )  # it may move during the beam
    return _BeamGeometry(
        gantry_deg,
        beam_on_arcs or swept_arcs,
        rotation_deg,
        all(abs((angle + 180) % 360 - 180) <= _COUCH_TOLERANCE_DEG for angle in couch_deg),
        [(x, y, z) for x, y, z in positions_mm[:1] + positions_mm[-1:]],
    )


def read_planned_position(dataset: Dataset, beams: Sequence[Dataset]) -> str:
    setup_numbers = {parse_optional_number(beam, "ReferencedPatientSetupNumber") for beam in beams}
    setups = get_sequence_items(dataset, "PatientSetupSequence")
    setups = [
        setup for setup in setups if parse_optional_number(setup, "PatientSetupNumber") in setup_numbers
    ] or setups
    positions = [
        get_string(setup, "PatientPosition") for setup in setups if get_bytes(setup, "PatientPosition")
    ]
    return _select_position(positions)


def _select_position(positions: Sequence[str]) -> str:
    """Prefer a position other than HFS, so that the beams are never misread as supine."""
    return min(positions, key=lambda position: position == "HFS", default="")


def _read_fractions(dataset: Dataset, diagnostics: list[Diagnostic]) -> int | None:
    groups = get_sequence_items(dataset, "FractionGroupSequence")
    counts = [int(parse_optional_number(group, "NumberOfFractionsPlanned") or 0) for group in groups]
    if not counts or min(counts) < 1:
        message = (
            "The plan does not state its number of fractions, so that of `prescription` or of the protocol is "
            "assumed."
        )
        message += " All its beams that are not tagged as set-up beams count as treatment." * (not groups)
        diagnostics.append(Diagnostic("plan_fractions_missing", "note", message))
        return None
    if len(counts) > 1:
        diagnostics.append(
            Diagnostic(
                "fraction_groups_summed",
                "note",
                f"The plan's fraction groups are added up: {' + '.join(map(str, counts))} fractions.",
            )
        )
    return sum(counts)


def _read_prescription_gy(dataset: Dataset, diagnostics: list[Diagnostic]) -> float | None:
    """Return the highest target prescription dose. Beam doses and dose limits are ignored."""
    volume_doses_gy: set[float] = set()
    points: set[float] = set()
    for reference in get_sequence_items(dataset, "DoseReferenceSequence"):
        # The dose is stated for the whole plan, or for each fraction group.
        dose_gy = parse_optional_number(reference, "TargetPrescriptionDose") or sum(
            parse_optional_number(part, "TargetPrescriptionDose") or 0
            for part in get_sequence_items(
                dataset, "FractionGroupSequence", "ReferencedDoseReferenceSequence"
            )
            if parse_optional_number(part, "ReferencedDoseReferenceNumber")
            == parse_optional_number(reference, "DoseReferenceNumber")
        )
        if dose_gy > 0 and get_string(reference, "DoseReferenceType") in ("TARGET", ""):
            is_point = get_string(reference, "DoseReferenceStructureType") in ("POINT", "COORDINATES")
            (points if is_point else volume_doses_gy).add(dose_gy)
    doses_gy = sorted(volume_doses_gy or points)
    if len(doses_gy) > 1:
        levels = ", ".join(f"{dose_gy:g}" for dose_gy in doses_gy)
        diagnostics.append(
            Diagnostic(
                "prescription_highest_used",
                "note",
                f"The plan prescribes {levels} Gy. The highest is taken as its prescription.",
            )
        )
    return max(doses_gy, default=None)
