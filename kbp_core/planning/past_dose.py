"""Validation of the dose that a case was treated with, before anything is learnt from it."""

from kbp_core.case.openkbp import is_openkbp
from kbp_core.domain.case import Case, require_photon_plan
from kbp_core.domain.skipped_files import explain_missing_input
from kbp_core.errors import InputError
from kbp_core.evaluation.dvh import Dvh, compute_dvh
from kbp_core.geometry.grid import Image
from kbp_core.planning.score import MAX_OUTSIDE_PCT
from kbp_core.protocols.patient import Patient

_MIN_MEDIAN_RATIO, _MAX_MEDIAN_RATIO = 0.9, 1.5  # target median over prescription; SBRT reaches the maximum
_MIN_D5_RATIO = 0.97
_MAX_LIMIT_RATIO = 1.1  # a median this far above the protocol's maximum suggests a dose in per cent


def get_validated_past_dose(patient: Patient, roles: list[str]) -> Image:
    """Return the case's own dose.

    Raises `InputError` if there is none, if it does not fit the prescription, or if its grid does not cover the
    target and `roles`.
    """
    case = patient.case
    require_photon_plan(case)
    dose = require_past_dose(case)
    if patient.blocking_diagnostic:
        raise InputError(f"{case.label}: {patient.blocking_diagnostic.message}")
    present_roles = (role for role in roles if role in patient.structures and patient.get_shape(role))
    for role in dict.fromkeys([patient.target, *present_roles]):
        dvh = compute_dvh(patient.get_shape(role), dose)
        if dvh is None or dvh.outside_pct > MAX_OUTSIDE_PCT:
            raise InputError(
                f"{case.label}: {dvh.outside_pct if dvh else 100:.0f} % of '{patient.structures[role].name}' is "
                "outside the dose grid. Export the dose on a grid that covers it."
            )
        if role == patient.target and (mismatch := describe_dose_mismatch(patient, dvh)):
            raise InputError(f"{case.label}: {mismatch}")
    return dose


def require_past_dose(case: Case) -> Image:
    """Return the case's own dose. Raises `InputError` if there is none."""
    if case.dose is None:
        remedy = explain_missing_input(case.diagnostics, "dose", _describe_dose_remedy(case))
        raise InputError(f"{case.label}: there is no dose. {remedy}")
    return case.dose


def describe_dose_mismatch(patient: Patient, target_dvh: Dvh) -> str:
    """Describe how the case's dose in its target contradicts the prescription, or return ""."""
    if _matches_prescription(patient, target_dvh):
        return ""
    sentences = (
        f"the target's median dose is {target_dvh.get_dose_gy(50):.1f} Gy, which does not fit {patient.prescription}.",
        patient.case.dose_doubt,
        "Export the whole course's dose in Gy, or give its `prescription`.",
    )
    return " ".join(filter(None, sentences))


def _describe_dose_remedy(case: Case) -> str:
    if case.matrad_file:
        return "Save it from matRad with one resultGUI.physicalDose."
    if any(is_openkbp(path.parent) for path in case.files[:1]):
        return "Add its dose.csv."
    return "Add the RTDOSE file, or use a matRad file with resultGUI."


def _matches_prescription(patient: Patient, target_dvh: Dvh) -> bool:
    protocol, target = patient.protocol, patient.target
    maxima_gy = [_MAX_LIMIT_RATIO * limit.max_gy for limit in protocol.solver.limits if limit.max_gy]
    max_ratio = max(maxima_gy, default=0) / protocol.prescription.dose_gy or _MAX_MEDIAN_RATIO
    target_ratio = (
        protocol.prescription.target_doses_gy.get(target, protocol.prescription.dose_gy)
        / protocol.prescription.dose_gy
    )
    median_ratio, d5_ratio = (target_dvh.get_dose_gy(pct) / patient.prescription.dose_gy for pct in (50, 5))
    # Where coverage is traded, most of a target may be underdosed, but part of it still gets its dose.
    is_covered = median_ratio >= _MIN_MEDIAN_RATIO * target_ratio or (
        target in protocol.traded_targets and d5_ratio >= _MIN_D5_RATIO * target_ratio
    )
    return is_covered and median_ratio <= max_ratio
