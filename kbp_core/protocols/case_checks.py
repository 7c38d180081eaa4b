"""Findings about a matched case's position, CT and contours."""

from collections.abc import Mapping

from kbp_core.diagnostics import Diagnostic
from kbp_core.domain.case import Case, Structure
from kbp_core.domain.coverage import check_coverage
from kbp_core.domain.ct_checks import check_ct
from kbp_core.domain.prescription import Prescription
from kbp_core.protocols import role_checks
from kbp_core.protocols.schema import Protocol
from kbp_core.protocols.unions import create_union


def create_setup_notes(case: Case, *, in_water: bool) -> list[Diagnostic]:
    """Return the notes on a position other than HFS, and on dose in water."""
    notes = []
    if case.position != "HFS":
        message = (
            f"The patient lies {case.position}. The beams follow the patient: gantry angles and matRad files "
            "are those of the same patient lying head first and supine."
        )
        notes.append(Diagnostic("position_not_hfs", "note", message))
    if in_water:
        notes.append(
            Diagnostic("water_density", "note", "Dose is calculated as if the whole body were water.")
        )
    return notes


def check_geometry(
    case: Case,
    protocol: Protocol,
    contoured: Mapping[str, Structure],
    prescription: Prescription,
    *,
    in_water: bool,
) -> list[Diagnostic]:
    """Check that the CT covers the structures, and the targets their inner ones. An unusable CT raises `InputError`."""
    if not in_water:
        check_ct(case, contoured)
    target = role_checks.find_primary_target(protocol, contoured) or protocol.target
    diagnostics = check_coverage(case, contoured, target, in_water=in_water)
    outer_roles = {
        target,
        *(prescription.target_doses_gy.keys() & contoured.keys()) - {"ctv", "gtv", "itv"},
    }
    outer_target = create_union([contoured[role] for role in contoured if role in outer_roles])
    return [*diagnostics, *role_checks.check_inner_targets(contoured, outer_target)]


def find_feature_roles(protocol: Protocol) -> set[str]:
    """Return the roles whose whole volume a prediction depends on."""
    roles = {*protocol.structures.required, *protocol.structures.targets}
    if not protocol.model:
        return set()
    solver = protocol.solver
    modelled_roles = {*(t.role for t in solver.terms.values()), *(o.role for o in solver.objectives)}
    roles |= modelled_roles & {goal.role for goal in protocol.goals if goal.parsed_metric.needs_whole_volume}
    roles.update(o.role for o in solver.objectives if o.predicted and o.kind in ("MeanDose", "MaxDVH"))
    roles.update(
        *(protocol.structures.derived[role].of for role in roles & protocol.structures.derived.keys())
    )
    return roles
