"""A summary of what was read from a case, for any site."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from kbp_core.diagnostics import Diagnostic
from kbp_core.domain.case import Case, PastPlan
from kbp_core.domain.coverage import find_truncated_roles
from kbp_core.domain.prescription import Prescription
from kbp_core.errors import InputError
from kbp_core.evaluation.dvh import compute_dvh
from kbp_core.protocols.detection import detect_protocol
from kbp_core.protocols.matching import list_known_roles, match_roles
from kbp_core.protocols.schema import Protocol

DOSE_METRICS = ("mean_gy", "min_gy", "max_gy", "d99_gy", "d95_gy", "d5_gy", "d1_gy")


def inspect(
    case: Case,
    protocol: Protocol | None = None,
    mapping: Mapping[str, str] | None = None,
    prescription: Prescription | None = None,
) -> dict[str, Any]:
    """Summarise a case's structures, CT, plan and dose.

    Parameters
    ----------
    case
        The case.
    protocol
        Supplies the roles and their aliases; by default the detected protocol, if there is one.
    mapping
        Structure names by role, which override the matching.
    prescription
        The prescription to compare the case's plan with.

    Returns
    -------
    dict
        The JSON of `kbp inspect`.

    Raises
    ------
    InputError
        If `mapping` has an unknown role or structure name.
    """
    if protocol is None:
        with suppress(InputError):  # a site without a protocol can be inspected too
            protocol = detect_protocol(case, mapping)
    # If a protocol's targets are dose levels, none of them has the role "ptv".
    has_dose_levels = protocol and "ptv" not in (*protocol.contoured_roles, *(mapping or ()))
    known_roles = list_known_roles(protocol.contoured_roles if protocol else ())
    matching = match_roles(
        case.structures,
        roles=[role for role in known_roles if not (has_dose_levels and role == "ptv")],
        aliases=protocol.structures.aliases if protocol else None,
        mapping=mapping,
    )
    roles = {structure: role for role, structure in matching.structures.items()}
    diagnostics = list(case.diagnostics)
    if case.dose_doubt:
        diagnostics.append(Diagnostic("dose_scale_uncertain", "note", case.dose_doubt))
    diagnostics += matching.diagnostics.values()
    truncations = find_truncated_roles(case, matching.structures)
    diagnostics += (Diagnostic("organ_truncated", "review", reason) for reason in truncations.values())
    structures = []
    for structure in filter(
        lambda structure: structure.shape, [*case.structures, *(s for s in roles if s.parts)]
    ):
        dvh = case.dose and compute_dvh(structure.shape, case.dose)
        outside_pct = round(dvh.outside_pct if dvh else 100, 1) if case.dose else None
        if outside_pct:
            message = f"{outside_pct:.1f} % of '{structure.name}' is outside the dose grid."
            message += " Its dose figures are for the rest." if dvh else ""
            diagnostics.append(Diagnostic("structure_outside_dose_grid", "note", message))
        structures.append(
            {
                "name": structure.name,
                "role": roles.get(structure),
                "volume_cc": structure.shape.volume_cc,
                "dose": {name: dvh.metric(name) for name in DOSE_METRICS} if dvh else None,
                "outside_dose_grid_pct": outside_pct,
            }
        )
    if empty_names := [f"'{structure.name}'" for structure in case.structures if not structure.shape]:
        message = f"Skipped for having no volume: {', '.join(empty_names)}."
        diagnostics.append(Diagnostic("empty_structures_skipped", "note", message))
    if prescription and case.plan and not case.plan.matches_prescription(prescription):
        message = (
            f"The prescription {prescription} is not that of the case's plan. Doses are shown as stored."
        )
        diagnostics.append(Diagnostic("prescription_differs_from_plan", "note", message))
    diagnostics = list({diagnostic.message: diagnostic for diagnostic in diagnostics}.values())
    return {
        "structures": structures,
        "ct": case.ct
        and {"voxels": case.ct.grid.shape[::-1], "spacing_mm": case.ct.grid.spacing_mm.tolist()},
        "position": case.position,
        "plan": case.plan and _serialize_past_plan(case.plan),
        "warnings": [diagnostic.message for diagnostic in diagnostics],
        "diagnostics": [diagnostic.as_json() for diagnostic in diagnostics],
        "prescription": prescription and prescription.as_json(),
    }


def _serialize_past_plan(plan: PastPlan) -> dict[str, Any]:
    return {
        "fractions": plan.fractions,
        "prescription_gy": plan.prescription_gy,
        "gantry_deg": plan.gantry_deg,
        "arc": plan.arc and {"start_deg": plan.arc.start_deg, "stop_deg": plan.arc.stop_deg},
        "technique": plan.technique,
        "isocenters_mm": plan.isocenters_mm,
        "irregularities": plan.irregularities,
    }
