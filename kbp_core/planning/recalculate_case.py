"""Evaluation of a DICOM plan's recalculated dose, beside the dose that is stored with it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kbp_core.case.read import Paths
from kbp_core.delivery.check import diagnose_scan_extent
from kbp_core.diagnostics import Diagnostic
from kbp_core.domain.case import Case
from kbp_core.domain.delivery import CALIBRATION, Delivery
from kbp_core.domain.dose import PENCIL_BEAM
from kbp_core.dose.selection import diagnose_algorithm
from kbp_core.errors import InputError
from kbp_core.evaluation.dvh import compute_dvh
from kbp_core.geometry.grid import Image
from kbp_core.planning.options import PlanOptions
from kbp_core.planning.recalculate import build_dose_setup, read_exported_plan, recalculate
from kbp_core.planning.resolve import load_patient, resolve_case
from kbp_core.planning.score import MAX_OUTSIDE_PCT, diagnose_scorecard, score_dose
from kbp_core.planning.score_case import ScoredCase, check_lung_goals
from kbp_core.progress import Progress, ignore_progress
from kbp_core.protocols.patient import Patient

COMPARED_METRICS = ("mean_gy", "d95_gy", "d2_gy")
_MAX_TARGET_DIFFERENCE_PCT = 5.0  # of the mean; the usual action level of an independent dose check

DoseComparison = Mapping[str, Mapping[str, Mapping[str, float]]]
"""By role and metric: the values "recalculated" and "stored", in Gy."""


@dataclass(frozen=True, eq=False, kw_only=True)
class RecalculatedCase(ScoredCase):
    """The scorecard of `dose`, which was calculated from `delivery`."""

    dose: Image
    delivery: Delivery
    dose_algorithm: str
    comparison: DoseComparison

    def as_json(self) -> dict[str, Any]:
        """Serialise as `kbp recalculate` prints it."""
        return super().as_json() | {
            "dose_algorithm": self.dose_algorithm,
            "density": "water" if self.patient.in_water else "ct",
            "monitor_units": round(self.delivery.mu, 3),
            "leaf_transmission": self.delivery.leaf_transmission,
            "dosimetric_leaf_gap_mm": self.delivery.dosimetric_leaf_gap_mm,
            "comparison": self.comparison,
        }


def recalculate_case(
    case: Paths | Case, options: PlanOptions, progress: Progress = ignore_progress
) -> RecalculatedCase:
    """Calculate the dose of the RTPLAN of `case`, and evaluate it without normalising.

    Raises
    ------
    InputError
        If the prescription is in doubt or has another fraction count than the plan, or as for
        `read_exported_plan`, `load_patient` and `recalculate`.
    """
    export = read_exported_plan(resolve_case(case, options))
    patient = load_patient(
        export.case, replace(options, **export.resolve_options(options.get_values("case")))
    )
    _check_prescription(patient, export.delivery)
    algorithm, delivery = (
        export.resolve_algorithm(options.algorithm),
        export.resolve_delivery(patient.protocol.delivery),
    )
    machine = Path(options.machine) if options.machine else None
    dose = recalculate(
        patient, export, machine=machine, grid_mm=options.grid_mm, algorithm=algorithm, progress=progress
    )
    progress("Scoring", None)
    scorecard, comparison = score_dose(patient, dose), _compare_with_stored_dose(patient, dose)
    diagnostics = [
        *patient.diagnostics,
        *check_lung_goals(patient),
        *diagnose_scorecard(scorecard),
        *diagnose_scan_extent(delivery, patient.get_shape("body")),
        *_diagnose_difference(patient, comparison),
    ]
    if not export.physics:
        message = (
            f"The dose is that of {'the machine file' if machine else 'a generic 6 MV beam'}, with a leaf transmission "
            f"of {delivery.leaf_transmission:.1%} and a dosimetric leaf gap of {delivery.dosimetric_leaf_gap_mm:g} mm. "
            f"The plan's own machine may differ, also in its calibration: {CALIBRATION}"
        )
        diagnostics.append(Diagnostic("beam_model_assumed", "note", message))
    if algorithm == PENCIL_BEAM:
        diagnostics += diagnose_algorithm(build_dose_setup(patient, export), algorithm)
    return RecalculatedCase(
        patient,
        scorecard,
        tuple(diagnostics),
        dose=dose,
        delivery=delivery,
        dose_algorithm=algorithm,
        comparison=comparison,
    )


def _check_prescription(patient: Patient, delivery: Delivery) -> None:
    """Refuse to evaluate the dose against the limits of another course."""
    if patient.prescription.fractions != delivery.fractions:
        raise InputError(
            f"{patient.case.label}: the plan has {delivery.fractions} fractions, and the goals are for "
            f'{patient.prescription}. Give its course, as in `prescription="GY/{delivery.fractions}"`.'
        )
    if patient.blocking_diagnostic:
        raise InputError(f"{patient.case.label}: {patient.blocking_diagnostic.message}")


def _compare_with_stored_dose(patient: Patient, dose: Image) -> DoseComparison:
    """Compare the contoured structures that both grids cover. A stored dose of doubtful scale is ignored."""
    stored_dose, comparison = patient.case.dose, {}
    if stored_dose is None or patient.case.dose_doubt:
        return {}
    for role in patient.contoured_structures:
        if role == "body" or not (shape := patient.get_shape(role)):
            continue
        recalculated, stored = compute_dvh(shape, dose), compute_dvh(shape, stored_dose)
        if recalculated and stored and max(recalculated.outside_pct, stored.outside_pct) <= MAX_OUTSIDE_PCT:
            comparison[role] = {
                name: {"recalculated": recalculated.metric(name), "stored": stored.metric(name)}
                for name in COMPARED_METRICS
            }
    return comparison


def _diagnose_difference(patient: Patient, comparison: DoseComparison) -> Iterator[Diagnostic]:
    for role in dict.fromkeys([patient.target, *patient.target_doses_gy]):
        if role not in comparison:
            continue
        recalculated_gy, stored_gy = comparison[role]["mean_gy"].values()
        if abs(recalculated_gy - stored_gy) > _MAX_TARGET_DIFFERENCE_PCT / 100 * stored_gy:
            message = (
                f"The mean dose of {patient.structures[role].name} is {recalculated_gy:.1f} Gy, and {stored_gy:.1f} Gy "
                f"in the stored dose. They differ by over {_MAX_TARGET_DIFFERENCE_PCT:g} %."
            )
            yield Diagnostic("recalculated_dose_differs", "review", message)
