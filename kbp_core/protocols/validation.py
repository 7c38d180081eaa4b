"""Consistency checks between the parts of a protocol. Messages name the keys of its file."""

from collections.abc import Iterable
from itertools import pairwise

from kbp_core.evaluation.metrics import INDICES
from kbp_core.protocols.ranges import check_prescription_range, check_protocol_ranges
from kbp_core.protocols.schema import Protocol

_MAX_TARGET_DOSE_DEVIATION = (
    0.2  # relative, between `dose_gy` and the highest dose that targets are raised to
)
_RAISING_KINDS = ("SquaredUnderdosing", "SquaredDeviation", "MinDVH")


def validate_protocol(protocol: Protocol) -> None:
    """Raise `ValueError` for the first inconsistent or implausible value in `protocol`."""
    check_prescription_range(protocol.prescription)
    _check_roles(protocol)
    _check_objective_references(protocol)
    if any(a[0] >= b[0] for a, b in pairwise(protocol.machine.density_table)):
        raise ValueError("the Hounsfield units of density_table must ascend")
    if error := protocol.find_resolution_error():
        raise ValueError(" ".join(error))
    raised_roles = {
        t.role for t in protocol.solver.terms.values() if t.kind == "underdose" and t.threshold_gy
    }
    if not raised_roles <= {*protocol.structures.targets} and not protocol.solver.objectives:
        raise ValueError("each role with a term of the kind underdose must be among the targets")
    if protocol.solver.goal_driven is False and not (
        protocol.solver.objectives or protocol.target in raised_roles
    ):
        raise ValueError(
            f"it has no objectives, so '{protocol.target}' needs a term of the kind underdose with a threshold_gy"
        )
    if not protocol.beams.gantry_deg and protocol.beams.arc_step_deg is None:
        raise ValueError("it has no beams. Give gantry_deg, or arc_step_deg where the site predicts an arc")
    _check_target_doses(protocol)
    check_protocol_ranges(protocol)


def _check_roles(protocol: Protocol) -> None:
    structures, solver, goals = protocol.structures, protocol.solver, protocol.goals
    defined_roles = set(protocol.contoured_roles)

    def check_defined(key: str, roles: Iterable[str]) -> None:
        if unknown := [role for role in roles if role not in defined_roles]:
            raise ValueError(f"{key} names '{unknown[0]}', which is not required, optional or derived above")

    check_defined("aliases", structures.aliases)
    check_defined("named", structures.named)
    for role, rule in structures.derived.items():
        check_defined(
            f"derived.{role}", [*rule.of, *rule.minus, *rule.else_minus, *filter(None, [rule.within])]
        )
        defined_roles.add(role)
    check_defined("targets", structures.targets)
    check_defined("terms", (term.role for term in solver.terms.values()))
    check_defined("limits", (limit.role for limit in solver.limits))
    check_defined("objectives", (objective.role for objective in solver.objectives))
    check_defined("goals", (goal.role for goal in goals))
    check_defined("goals", (role for goal in goals for role in goal.served_by))
    doses_gy = protocol.prescription.target_doses_gy
    if unknown := [role for role in doses_gy if role not in structures.targets and solver.objectives]:
        raise ValueError(f"'{unknown[0]}' has a target dose, but is not among the targets")
    check_defined("target_dose_gy", doses_gy)
    if doses_gy[protocol.target] != protocol.prescription.dose_gy:
        raise ValueError(f"target_dose_gy of the first target, '{protocol.target}', must equal dose_gy")
    for goal in goals:
        if goal.metric in INDICES and goal.role not in {*doses_gy, *structures.named}:
            raise ValueError(
                f"goals for {', '.join(INDICES)} belong to the role '{protocol.target}', or to another "
                "target with a dose"
            )


def _check_objective_references(protocol: Protocol) -> None:
    objectives = protocol.solver.objectives
    dose_goals = {g.name for g in protocol.goals if g.parsed_metric.get_objective_dose_gy(1, 1) is not None}
    if unknown := {objective.goal for objective in objectives} - {None, *dose_goals}:
        raise ValueError(f"an objective names the goal '{unknown.pop()}', which is no dose among the goals")
    if unknown := {objective.weight for objective in objectives} - {None, *protocol.solver.terms}:
        raise ValueError(f"an objective names the weight '{unknown.pop()}', which is not among the terms")


def _check_target_doses(protocol: Protocol) -> None:
    solver, targets, dose_gy = protocol.solver, protocol.structures.targets, protocol.prescription.dose_gy
    doses_by_key = {
        "objectives": [
            o.dose_gy
            for o in solver.objectives
            if o.kind in _RAISING_KINDS and o.role in targets and not o.goal
        ],
        "terms": [
            t.threshold_gy for t in solver.terms.values() if t.kind == "underdose" and not solver.objectives
        ],
        "limits": [limit.min_gy for limit in solver.limits if limit.min_gy],
        "goals": [  # each as a dose of the first target
            goal.interpolate_bounds(0).get_limit(1)
            * dose_gy
            / protocol.prescription.for_role(goal.role).dose_gy
            for goal in protocol.goals
            if goal.at_least and goal.is_minimum_dose and goal.role in targets
        ],
    }
    if any(goal.is_coverage and goal.parsed_metric.is_relative for goal in protocol.goals):
        doses_by_key["goals"].append(dose_gy)
    for key, doses_gy in doses_by_key.items():
        if doses_gy and abs(max(doses_gy) / dose_gy - 1) > _MAX_TARGET_DOSE_DEVIATION:
            raise ValueError(
                f"its {key} raise the target to {max(doses_gy):g} Gy, but dose_gy is {dose_gy:g}. "
                "Give both for the same whole course"
            )
