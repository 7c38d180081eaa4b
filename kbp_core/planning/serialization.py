"""The JSON keys that predictions, plans and other results share."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypedDict

from kbp_core.diagnostics import Diagnostic, DiagnosticJson, get_notes, get_review_reasons
from kbp_core.domain.case import Structure
from kbp_core.domain.objectives import Objective
from kbp_core.domain.prescription import PrescriptionJson
from kbp_core.domain.setup import Beams
from kbp_core.protocols.entries import DerivedStructureRule
from kbp_core.protocols.patient import Patient


class PatientJson(TypedDict):
    prescription: PrescriptionJson
    roles: dict[str, str]
    truncated_roles: list[str]


class ObjectiveJson(TypedDict):
    structure: str
    role: str
    kind: str
    penalty: float
    dose_gy: float
    volume_pct: float | None


class BeamsJson(TypedDict):
    gantry_deg: tuple[float, ...]
    isocenter_mm: tuple[float, float, float]
    beamlet_mm: float


class ReviewStatusJson(TypedDict):
    warnings: list[str]
    needs_review: bool
    review_reasons: list[str]
    diagnostics: list[DiagnosticJson]


def serialize_patient(patient: Patient) -> PatientJson:
    return {
        "prescription": patient.prescription.as_json(),
        "roles": {role: structure.name for role, structure in patient.contoured_structures.items()},
        "truncated_roles": [role for role in patient.contoured_structures if role in patient.truncated_roles],
    }


def serialize_objectives(
    structures: Mapping[str, Structure], objectives: Iterable[Objective]
) -> list[ObjectiveJson]:
    return [
        {
            "structure": structures[objective.role].name,
            "role": objective.role,
            "kind": objective.kind,
            "penalty": objective.penalty,
            "dose_gy": objective.dose_gy,
            "volume_pct": objective.volume_pct,
        }
        for objective in objectives
    ]


def serialize_helper_rules(rules: Mapping[str, DerivedStructureRule]) -> dict[str, Any]:
    return {role: rule.model_dump(mode="json", exclude_defaults=True) for role, rule in rules.items()}


def serialize_beams(beams: Beams) -> BeamsJson:
    return {
        "gantry_deg": beams.gantry_deg,
        "isocenter_mm": beams.isocenter_mm,
        "beamlet_mm": beams.beamlet_mm,
    }


def serialize_diagnostics(diagnostics: Sequence[Diagnostic]) -> ReviewStatusJson:
    """Return `diagnostics` with its string views. `warnings` lists the review reasons, then the notes."""
    review_reasons = get_review_reasons(diagnostics)
    return {
        "warnings": [*review_reasons, *get_notes(diagnostics)],
        "needs_review": bool(review_reasons),
        "review_reasons": list(review_reasons),
        "diagnostics": [diagnostic.as_json() for diagnostic in diagnostics],
    }
