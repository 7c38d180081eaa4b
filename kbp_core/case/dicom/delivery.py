"""Conversion between a `Delivery` and an RTPLAN's beams."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import cast

import numpy as np
from pydicom import Dataset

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
from kbp_core.case.dicom.exported import read_leaf_physics
from kbp_core.case.dicom.plan import get_treatment_beams, read_planned_position
from kbp_core.case.dicom.scan import scan_files
from kbp_core.case.dicom.study import create_dataset, format_decimals, set_millimetres
from kbp_core.case.dicom.write_plan import JAWS, photon_beam
from kbp_core.domain.case import Case
from kbp_core.domain.collimators import COLLIMATORS, TYPICAL_COLLIMATOR, identify_collimator
from kbp_core.domain.delivery import CALIBRATION, Delivery, DeliveryBeam, Direction
from kbp_core.domain.skipped_files import explain_missing_input
from kbp_core.errors import InputError
from kbp_core.geometry.grid import FloatArray

_MLC = "MLCX"
_ANGLE_KEYWORDS = ("BeamLimitingDeviceAngle", "PatientSupportAngle")
_OPEN_JAWS_MM = np.array([-200.0, 200.0])  # stands for a pair of jaws that the machine lacks
_DEFAULT_DOSE_RATE_MU_MIN = 600.0  # some systems leave the rate to the machine
_TILT_KEYWORDS = ("TableTopPitchAngle", "TableTopRollAngle", "GantryPitchAngle")
_MODIFIER_KEYWORDS = ("NumberOfWedges", "NumberOfCompensators", "NumberOfBlocks")


def build_beam_sequence(delivery: Delivery) -> list[Dataset]:
    """Build the items of the Beam Sequence."""
    mlc = create_dataset(
        RTBeamLimitingDeviceType=_MLC,
        NumberOfLeafJawPairs=len(delivery.leaf_edges_mm) - 1,
        LeafPositionBoundaries=format_decimals(delivery.leaf_edges_mm),
    )
    datasets = []
    for n, beam in enumerate(delivery.beams, 1):
        # The standard calls step-and-shoot static, since nothing moves while the beam is on.
        is_dynamic = beam.direction != "NONE" or bool(
            beam.max_leaf_travel_mm[np.diff(beam.cumulative_mu) > 0].any()
        )
        points = _build_control_points(beam)
        datasets.append(
            photon_beam(
                n,
                points,
                isocenter_mm=beam.isocenter_mm or delivery.isocenter_mm,
                dynamic=is_dynamic,
                devices=[mlc],
                energy_mv=delivery.energy_mv,
            )
        )
        datasets[-1].TreatmentMachineName = delivery.machine_name
        datasets[-1].SourceAxisDistance = format_decimals(delivery.sad_mm)
        datasets[-1].BeamDescription = CALIBRATION.replace("×", "x")
        datasets[-1].PrimaryFluenceModeSequence = [create_dataset(FluenceMode="STANDARD")]
    return datasets


def _build_control_points(beam: DeliveryBeam) -> list[Dataset]:
    """Build the control points. DICOM requires an attribute at every point if it changes within the beam."""
    points, has_moving_jaws = [], np.ptp(beam.jaws_mm, axis=0).any()
    for k, mu in enumerate(beam.cumulative_mu):
        positions_mm = dict(zip(JAWS, beam.jaws_mm[k], strict=True)) if k == 0 or has_moving_jaws else {}
        devices = []
        for device, values_mm in (positions_mm | {_MLC: beam.leaves_mm[k]}).items():
            devices.append(create_dataset(RTBeamLimitingDeviceType=device))
            set_millimetres(devices[-1], "LeafJawPositions", values_mm)
        point = create_dataset(
            CumulativeMetersetWeight=format_decimals(mu / beam.mu),
            DoseRateSet=format_decimals(beam.dose_rate_mu_min[k]),
            BeamLimitingDevicePositionSequence=devices,
        )
        if k == 0 or beam.direction != "NONE":
            point.GantryAngle = format_decimals(round(beam.gantry_deg[k], 6) % 360)
            point.GantryRotationDirection = beam.direction if k < len(beam.gantry_deg) - 1 else "NONE"
        points.append(point)
    points[0].BeamLimitingDeviceAngle = format_decimals(round(beam.collimator_deg, 6) % 360)
    points[0].PatientSupportAngle = format_decimals(round(beam.couch_deg, 6) % 360)
    return points


def read_case_delivery(case: Case) -> Delivery:
    """Read the delivery from the RTPLAN of `case`. Raise `InputError` if it has none."""
    if not (case.dicom_files and case.plan):
        raise InputError(
            f"{case.label}: there is no DICOM plan (RTPLAN) to calculate dose from. "
            + explain_missing_input(case.diagnostics, "plan", "Add its file.")
        )
    if case.phase_count > 1:
        raise InputError(
            f"{case.label}: the course has {case.phase_count} phases, and dose is calculated from one plan. "
            "Name that plan's file in addition to the directory."
        )
    return read_delivery(case.files[1])  # the plan follows the structure set


def _read_bolus_numbers(beam: Dataset) -> frozenset[float]:
    return frozenset(
        parse_number(bolus, "ReferencedROINumber")
        for bolus in get_sequence_items(beam, "ReferencedBolusSequence")
    )


def read_delivery(path: Path) -> Delivery:
    """Read the control points and monitor units of an RTPLAN.

    Parameters
    ----------
    path
        The RTPLAN file.

    Returns
    -------
    Delivery
        The treatment beams, without setup beams. DICOM does not state the leaves' transmission and dosimetric
        gap, so another program's plan gets those of the collimator with its leaf boundaries, or typical ones.

    Raises
    ------
    InputError
        If the file is not a valid RTPLAN, or has a feature that `Delivery` cannot represent.
    """
    files = scan_files([path], [])
    if [file.kind for file in files] != ["RTPLAN"]:
        raise InputError(f"{path} is not one DICOM plan. Give the RTPLAN's file.")
    with translate_parse_errors(path):
        plan = files[0].dataset
        beams, groups = get_treatment_beams(plan), get_sequence_items(plan, "FractionGroupSequence")
        if cause := _find_unsupported_feature(list(beams.values()), groups):
            raise InputError(
                f"{path}: no dose can be calculated for this plan, as {cause}. Use its own dose."
            )
        metersets_mu = {
            int(parse_number(entry, "ReferencedBeamNumber")): parse_optional_number(entry, "BeamMeterset")
            or 0
            for entry in get_sequence_items(groups[0], "ReferencedBeamSequence")
        }
        first = next(iter(beams.values()))
        isocenter_mm = _read_isocenter_mm(first)
        # A setup field may be tagged as a treatment beam, but it is never modulated.
        modulated = [
            int(parse_number(beam, "BeamNumber"))
            for beam in get_sequence_items(plan, "BeamSequence")
            if parse_number(beam, "NumberOfControlPoints") > 2
        ]
        if missing := [n for n in (*beams, *modulated) if not metersets_mu.get(n)]:
            raise InputError(
                f"{path}: beam {missing[0]} has no monitor units. Export the plan with its metersets."
            )
        (edges,) = _read_leaf_edges_mm(beams.values()) or [_OPEN_JAWS_MM]
        edges_mm = np.array(edges)
        mlc = COLLIMATORS.get(identify_collimator(edges_mm) or "", TYPICAL_COLLIMATOR)
        transmission, gap_mm = read_leaf_physics(path) or (mlc.leaf_transmission, mlc.dosimetric_leaf_gap_mm)
        try:
            return Delivery(
                tuple(
                    _read_beam(beam, metersets_mu[n], len(edges_mm) - 1, isocenter_mm)
                    for n, beam in beams.items()
                ),
                edges_mm,
                isocenter_mm,
                int(parse_number(groups[0], "NumberOfFractionsPlanned")),
                read_planned_position(plan, list(beams.values())),
                _read_sad_mm(first),
                next(iter(_read_energies_mv(list(beams.values()))), None),
                leaf_transmission=transmission,
                dosimetric_leaf_gap_mm=gap_mm,
                machine_name=get_string(first, "TreatmentMachineName"),
            )
        except InputError as error:
            raise InputError(f"{path}: {error}") from None


def _get_device_type(dataset: Dataset) -> str:
    kind = get_string(dataset, "RTBeamLimitingDeviceType")
    return f"ASYM{kind}" if kind in ("X", "Y") else kind


def _read_leaf_edges_mm(beams: Iterable[Dataset]) -> set[tuple[float, ...]]:
    """Return the distinct lists of leaf boundaries in `beams`."""
    return {
        tuple(parse_numbers(device, "LeafPositionBoundaries").tolist())
        for beam in beams
        for device in get_sequence_items(beam, "BeamLimitingDeviceSequence")
        if _get_device_type(device) == _MLC
    }


def _find_unsupported_feature(beams: Sequence[Dataset], groups: Sequence[Dataset]) -> str:
    """Describe the plan's first feature that a `Delivery` cannot represent, or return ""."""
    points = [point for beam in beams for point in get_sequence_items(beam, "ControlPointSequence")]
    if not beams or any(get_string(beam, "RadiationType") != "PHOTON" for beam in beams):
        return "it is not a plan of photon beams"
    for beam in beams:
        devices = list(map(_get_device_type, get_sequence_items(beam, "BeamLimitingDeviceSequence")))
        if sum(device.startswith("MLC") for device in devices) > 1:
            return "its collimator has two layers of leaves"
        if not devices or len({*devices} & {*JAWS, _MLC}) < len(devices):
            return "a beam is not shaped by jaws and by leaves that move along X"
    tilts_deg = [parse_optional_number(point, "TableTopEccentricAngle") for point in points]
    tilts_deg += [point.get(key) for point in points for key in _TILT_KEYWORDS]
    modes = {
        get_string(mode, "FluenceMode")
        for beam in beams
        for mode in get_sequence_items(beam, "PrimaryFluenceModeSequence")
    }
    causes = {
        "it has not just one fraction group": len(groups) != 1,
        "its metersets are not monitor units": any(
            get_string(b, "PrimaryDosimeterUnit") not in ("MU", "") for b in beams
        ),
        "a beam has no flattening filter": modes - {"STANDARD"},
        "it has several energies": len(_read_energies_mv(beams)) > 1,
        "its table top or gantry is tilted, or turned off the isocentre": any(
            abs((a + 180) % 360 - 180) > 0.01 for a in tilts_deg if a
        ),
        "its collimator or couch turns within a beam": any(
            len(_read_angles_deg(beam, key)) > 1 for beam in beams for key in _ANGLE_KEYWORDS
        ),
        "its beams differ in their bolus": len({_read_bolus_numbers(beam) for beam in beams}) > 1,
        "a bolus has no contour": any(
            (parse_optional_number(beam, "NumberOfBoli") or 0) > len(_read_bolus_numbers(beam))
            for beam in beams
        ),
        "it has a wedge, compensator or block": any(
            parse_optional_number(beam, key) for beam in beams for key in _MODIFIER_KEYWORDS
        ),
        "it has a cone or another applicator": any(
            get_sequence_items(b, "ApplicatorSequence") for b in beams
        ),
        "its isocentre moves within a beam": any(_count_isocenters(beam) > 1 for beam in beams),
        "its beams are for different machines": len(_read_leaf_edges_mm(beams)) > 1
        or len(set(map(_read_sad_mm, beams))) > 1,
        "an arc turns back within one beam": any(len(_read_rotation_directions(beam)) > 1 for beam in beams),
    }
    return next((cause for cause, applies in causes.items() if applies), "")


def _read_angles_deg(beam: Dataset, keyword: str) -> set[float]:
    """Return the distinct values of the angle `keyword` in the control points of `beam`."""
    angles_deg = (parse_optional_number(p, keyword) for p in get_sequence_items(beam, "ControlPointSequence"))
    return {round(angle_deg, 6) % 360 for angle_deg in angles_deg if angle_deg is not None}


def _read_energies_mv(beams: Sequence[Dataset]) -> set[float | None]:
    points = (point for beam in beams for point in get_sequence_items(beam, "ControlPointSequence"))
    return {parse_optional_number(point, "NominalBeamEnergy") for point in points} - {None}


def _read_isocenter_mm(beam: Dataset) -> tuple[float, float, float]:
    first_point = get_sequence_items(beam, "ControlPointSequence")[0]
    x_mm, y_mm, z_mm = parse_numbers(first_point, "IsocenterPosition", 3).tolist()
    return x_mm, y_mm, z_mm


def _count_isocenters(beam: Dataset) -> int:
    points = [
        p for p in get_sequence_items(beam, "ControlPointSequence") if get_bytes(p, "IsocenterPosition")
    ]
    return len({tuple(parse_numbers(point, "IsocenterPosition", 3).round(2)) for point in points})


def _read_sad_mm(beam: Dataset) -> float:
    return parse_optional_number(beam, "SourceAxisDistance") or 1000.0


def _read_rotation_directions(beam: Dataset) -> set[str]:
    return {
        get_string(p, "GantryRotationDirection")
        for p in get_sequence_items(beam, "ControlPointSequence")[:-1]
    } & {
        "CW",
        "CC",
    }


def _read_beam(
    beam: Dataset, meterset_mu: float, pair_count: int, first_isocenter_mm: Sequence[float]
) -> DeliveryBeam:
    points = get_sequence_items(beam, "ControlPointSequence")
    if len(points) != parse_number(beam, "NumberOfControlPoints"):
        raise DicomParseError("a beam lacks control points")
    # An attribute that a control point omits keeps its value. A device that the beam lacks is wide open.
    state: dict[str, FloatArray] = dict.fromkeys(JAWS, _OPEN_JAWS_MM) | {
        _MLC: 2 * _OPEN_JAWS_MM.repeat(pair_count)
    }
    declared = {*map(_get_device_type, get_sequence_items(beam, "BeamLimitingDeviceSequence"))}
    state = {device: positions_mm for device, positions_mm in state.items() if device not in declared}
    state["DoseRateSet"] = np.array([_DEFAULT_DOSE_RATE_MU_MIN])
    states = []
    for k, point in enumerate(points):
        if k == 0 or get_bytes(point, "GantryAngle"):
            state["GantryAngle"] = parse_numbers(point, "GantryAngle", 1)
        if parse_optional_number(point, "DoseRateSet"):
            state["DoseRateSet"] = parse_numbers(point, "DoseRateSet", 1)
        for device in get_sequence_items(point, "BeamLimitingDevicePositionSequence"):
            if _get_device_type(device) not in declared:
                raise DicomParseError("a control point positions jaws or leaves that its beam does not have")
            state[_get_device_type(device)] = parse_numbers(device, "LeafJawPositions")
        states.append(dict(state))
    series = {key: np.array([entry[key] for entry in states]) for key in state}
    weights = np.array([parse_number(point, "CumulativeMetersetWeight") for point in points])
    collimator_deg, couch_deg = (max(_read_angles_deg(beam, key), default=0.0) for key in _ANGLE_KEYWORDS)
    isocenter_mm = _read_isocenter_mm(beam)
    return DeliveryBeam(
        cast(Direction, next(iter(_read_rotation_directions(beam)), "NONE")),
        series["GantryAngle"][:, 0] % 360,
        series[_MLC].reshape(len(points), 2, -1),
        np.stack([series[jaw] for jaw in JAWS], axis=1),
        meterset_mu * weights / parse_number(beam, "FinalCumulativeMetersetWeight"),
        series["DoseRateSet"][:, 0],
        collimator_deg,
        couch_deg,
        None if np.allclose(isocenter_mm, first_isocenter_mm, rtol=0, atol=0.01) else isocenter_mm,
    )
