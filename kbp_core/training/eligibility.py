"""Checks whether a past plan is eligible for training, and finds duplicate anatomies."""

from collections.abc import Sequence

import numpy as np

from kbp_core.diagnostics import Diagnostic
from kbp_core.domain.case import require_photon_plan
from kbp_core.domain.coverage import check_coverage
from kbp_core.domain.prescription import Prescription
from kbp_core.errors import InputError
from kbp_core.planning.fingerprint import AnatomyFingerprint
from kbp_core.protocols.patient import Patient
from kbp_core.sites.registry import get_site

_DOSE_TOLERANCE = 0.06  # a plan may state the dose at the 95 % isodose, or at a point
_VOLUME_TOLERANCE, _POSITION_TOLERANCE_MM = 0.03, 1.5  # covers a change of file format or grid


def check_eligibility(patient: Patient, prescription: Prescription) -> list[Diagnostic]:
    """Check that a past plan belongs in a training cohort.

    Parameters
    ----------
    patient
        The case, matched to the cohort's protocol.
    prescription
        The cohort's prescription.

    Returns
    -------
    list[Diagnostic]
        The patient's review diagnostics, which flag the case as an outlier but do not exclude it.

    Raises
    ------
    InputError
        If the case has another prescription or modality, is out of scope, or is truncated.
    """
    require_photon_plan(patient.case)
    plan = patient.case.plan
    dose_gy = (plan and plan.prescription_gy) or patient.prescription.dose_gy
    fractions = (plan and plan.fractions) or patient.prescription.fractions
    if fractions != prescription.fractions or abs(dose_gy / prescription.dose_gy - 1) > _DOSE_TOLERANCE:
        raise InputError(
            f"Another prescription: the plan has {Prescription(round(dose_gy, 2), fractions)}, and the model "
            f"{prescription}. Train a model for each, with `prescription`."
        )
    if patient.blocking_diagnostic or patient.prescription != prescription:
        raise InputError(
            f"Another prescription: the case has {dose_gy:.4g} Gy, and the model {prescription.dose_gy:g} Gy. "
            f'If they are equivalent, set `prescription="{prescription.dose_gy:g}/{prescription.fractions}"`.'
        )
    if diagnostics := get_site(patient.protocol).check_model_scope(patient):
        raise InputError(f"Out of scope: {' '.join(d.message for d in diagnostics)}")
    if patient.other_targets:
        names = ", ".join(f"'{structure.name}'" for structure in patient.other_targets)
        raise InputError(f"Out of scope: the plan also treats {names}, which the protocol has no role for.")
    if truncations := check_coverage(
        patient.case, patient.contoured_structures, patient.target, in_water=patient.in_water
    ):
        raise InputError(f"Cut off: {' '.join(d.message for d in truncations)}")
    # The whole cohort has this prescription, so its difference from the protocol's does not mark an outlier.
    return [d for d in patient.diagnostics if d.needs_review and d.code != "other_prescription"]


def find_duplicate_cases(fingerprints: Sequence[AnatomyFingerprint]) -> dict[int, int]:
    """Map the index of each duplicate in `fingerprints` to the index of its first occurrence."""
    roles = sorted({role for fingerprint in fingerprints for role in fingerprint})
    tolerances = np.array([_VOLUME_TOLERANCE, *[_POSITION_TOLERANCE_MM] * 3])
    rows = np.array([[fingerprint.get(role, [np.nan] * 4) for role in roles] for fingerprint in fingerprints])
    duplicates: dict[int, int] = {}
    for index in range(1, len(rows)):
        differences = np.abs(rows[:index] - rows[index])
        # A missing role counts as equal, but a match requires at least two shared roles.
        shared_role_counts = np.isfinite(differences[..., 0]).sum(axis=1)
        differs = (differences > tolerances).any(axis=(1, 2)) | (shared_role_counts < 2)
        if matches := [
            first_index for first_index in np.flatnonzero(~differs).tolist() if first_index not in duplicates
        ]:
            duplicates[index] = matches[0]
    return duplicates
