"""A protocol adapted to one case's own targets and to a goals file. The result is an ordinary protocol."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from kbp_core.diagnostics import Diagnostic
from kbp_core.domain.case import Case, Structure
from kbp_core.domain.prescription import Prescription
from kbp_core.errors import InputError
from kbp_core.evaluation.goals import ClinicalGoal
from kbp_core.protocols.format_v1 import ProtocolRecordV1, replace_keys
from kbp_core.protocols.fractionation import is_goal_applicable
from kbp_core.protocols.goal_table import GoalTable
from kbp_core.protocols.loader import rescale_protocol
from kbp_core.protocols.matching import format_names, match_roles
from kbp_core.protocols.named_structures import RoleAssigner
from kbp_core.protocols.schema import Protocol
from kbp_core.protocols.target_recognition import is_ptv_name, is_target_candidate, parse_name_doses
from kbp_core.protocols.targets import are_separate
from kbp_core.protocols.unions import format_structure_numbers
from kbp_core.protocols.validation import validate_protocol

GENERIC_SITE = "generic"
_MAX_SMALL_TARGET_CC, _MIN_STEREOTACTIC_FRACTION_GY = 50, 5
_STEEP_FALLOFF_BEAMS, _DEFAULT_BEAMS = 18, 9  # the former for a stereotactic course or a small target
_MIN_CHECKED_DOSE_RATIO = 0.9  # of a target's dose, for a coverage goal to count as checking it
_GENERIC_METRICS = ("mean_gy", "min_gy", "max_gy", "d99_gy", "d95_gy", "v50pct_pct", "v95pct_pct")


class AdaptedProtocol(NamedTuple):
    """The protocol for one case, and the findings about the user's goals and targets."""

    protocol: Protocol
    diagnostics: list[Diagnostic]


def create_generic_protocol(prescription: Prescription) -> Protocol:
    """Return the protocol for a case of any site. It has no model, and `adapt_protocol` gives it its goals."""
    content = {
        "format": 1,
        "site": GENERIC_SITE,
        "title": "Plan to goals",
        "model": "",
        **prescription.as_json(),
        "gantry_deg": _list_equal_angles_deg(_DEFAULT_BEAMS),
        "required": ["ptv"],
        "targets": ["ptv"],
        "metrics": _GENERIC_METRICS,
    }
    return ProtocolRecordV1.validate_content(content, "`prescription`").to_protocol(GENERIC_SITE)


def adapt_protocol(
    case: Case,
    protocol: Protocol,
    prescription: Prescription,
    *,
    mapping: Mapping[str, str],
    targets: Mapping[str, float],
    goal_table: GoalTable | None,
) -> AdaptedProtocol:
    """Restate a protocol for `prescription`, with the user's targets and goals.

    Parameters
    ----------
    case
        The case, whose structures are named.
    protocol
        The site's or the user's protocol, or that of `create_generic_protocol`.
    prescription
        The course. One target must have its dose.
    mapping
        The user's structure names by role.
    targets
        Total doses in Gy, by a structure's name or a role. They add to the protocol's targets.
    goal_table
        Goals that replace the protocol's, and that belong to `prescription`.

    Returns
    -------
    AdaptedProtocol
        In its protocol, each target has a coverage goal near its dose.

    Raises
    ------
    InputError
        If a target is missing or its dose contradicts `prescription`, or a goal contradicts a target's dose.
    """
    is_generic = protocol.id == GENERIC_SITE and not (protocol.model or protocol.goals)
    protocol = rescale_protocol(protocol, prescription)
    assigner = RoleAssigner(case, protocol, mapping)
    doses_gy = _assign_targets(assigner, targets, is_generic=is_generic)
    new_targets = [role for role in doses_gy if role not in protocol.prescription.target_doses_gy]
    for role, dose_gy in doses_gy.items():
        protocol = _set_target_dose(protocol, role, dose_gy)
    diagnostics = []
    if new_targets and protocol.model:
        names = format_names(assigner.structures[role] for role in new_targets)
        message = f"The model's prediction is for the first target alone, without {names}."
        diagnostics.append(Diagnostic("model_ignores_targets", "note", message))
    if goal_table:
        own_goal_roles = {goal.role for goal in protocol.goals}
        protocol = _replace_goals(protocol, assigner, goal_table)
        diagnostics += _diagnose_goal_table(protocol, assigner, goal_table, own_goal_roles)
    else:
        protocol = _copy_hot_spot_goals(protocol, assigner, new_targets)
    present_roles = {
        *assigner.structures,
        *(protocol.structures.derived.keys() - {*protocol.contoured_roles}),
    }
    checked_roles = (
        [r for r in protocol.prescription.target_doses_gy if r in present_roles] if goal_table else doses_gy
    )
    default_goals = [
        ClinicalGoal(role=role, metric="d95_pct", at_least=100)
        for role in checked_roles
        if not _has_coverage_goal(protocol, role)
    ]
    if default_goals:
        names = ", ".join(f"'{assigner.named.get(goal.role, goal.role)}'" for goal in default_goals)
        message = f"No goal checks the dose of {names}, so D95% ≥ 100 % was added."
        diagnostics.append(Diagnostic("default_coverage_goal", "note", message))
    values: dict[str, Any] = {
        "goals": (*protocol.goals, *default_goals),
        "if_drawn": (*protocol.structures.if_drawn, *assigner.added_roles),
        "named": assigner.named,
    }
    volume_cc = sum(assigner.structures[role].shape.volume_cc for role in doses_gy)
    is_stereotactic = prescription.dose_gy / prescription.fractions >= _MIN_STEREOTACTIC_FRACTION_GY
    if is_generic and (is_stereotactic or volume_cc <= _MAX_SMALL_TARGET_CC):
        values["gantry_deg"] = _list_equal_angles_deg(_STEEP_FALLOFF_BEAMS)
    if protocol.solver.goal_driven is False and new_targets:
        raise InputError(
            "This protocol's objectives are fixed, so it cannot plan further `targets`. Choose another."
        )
    if protocol.solver.goal_driven is None and (goal_table or new_targets):
        values["goal_driven"] = True
    return AdaptedProtocol(_validate(replace_keys(protocol, **values), goal_table), diagnostics)


def _list_equal_angles_deg(count: int) -> tuple[float, ...]:
    return tuple(360 / count * index for index in range(count))


def _assign_targets(
    assigner: RoleAssigner, targets: Mapping[str, float], *, is_generic: bool
) -> dict[str, float]:
    """Return the doses of `targets` by role, having bound the primary role if they decide its structure."""
    case, protocol = assigner.case, assigner.protocol
    primary, prescription = protocol.target, protocol.prescription
    _bind_primary_target(assigner, targets, is_generic=is_generic)
    doses_gy: dict[str, float] = {}
    for name, dose_gy in targets.items():
        role = assigner.assign_role(name, as_drawn=False)
        if role not in assigner.structures:
            raise InputError(
                f"{case.label}: `targets` names '{name}', but no one structure with a volume has that name or role. "
                f"Structures: {format_names(case.structures)}."
            )
        if doses_gy.setdefault(role, dose_gy) != dose_gy:
            raise InputError(f"`targets` gives '{assigner.structures[role].name}' two doses. Give it one.")
    lacks_primary = primary not in (doses_gy if is_generic else assigner.structures)
    if doses_gy.get(primary, prescription.dose_gy) != prescription.dose_gy or (
        doses_gy and lacks_primary and primary in protocol.structures.required
    ):
        dose_gy = doses_gy.get(primary) or max(doses_gy.values())
        raise InputError(
            f"{case.label}: the prescription is {prescription}, but `targets` does not give the first target that "
            f'dose. Give its dose and fractions, as in `prescription="{dose_gy:g}/FRACTIONS"`.'
        )
    return doses_gy


def _bind_primary_target(assigner: RoleAssigner, targets: Mapping[str, float], *, is_generic: bool) -> None:
    """Choose the first target with the prescribed dose, unless the user or the matching has chosen another."""
    case, protocol, primary = assigner.case, assigner.protocol, assigner.protocol.target
    if (
        not targets
        or primary in (*assigner.mapping, *assigner.named)
        or primary not in protocol.contoured_roles
    ):
        return
    doses_gy = {s: dose_gy for name, dose_gy in targets.items() if (s := assigner.find_structure(name))}
    dose_gy, matched = protocol.prescription.dose_gy, assigner.structures.get(primary)
    if matched and doses_gy.get(matched, 0 if is_generic else dose_gy) == dose_gy:
        chosen = matched if matched in doses_gy else None
    else:
        chosen = next(
            (s for s in doses_gy if doses_gy[s] == dose_gy and {*assigner.list_roles(s)} <= {primary}), None
        )
        if not (chosen or matched or is_generic):
            others = [s for s in case.structures if s not in doses_gy]
            chosen = match_roles(others, roles=[primary], aliases=protocol.structures.aliases).structures.get(
                primary
            )
    if chosen:
        is_unique = sum(s.name == chosen.name for s in case.structures) == 1
        assigner.bind(
            primary, chosen.name if is_unique else format_structure_numbers(case.structures, chosen)
        )


def _set_target_dose(protocol: Protocol, role: str, dose_gy: float) -> Protocol:
    """Add the target `role`, or scale all that the protocol states for it, to `dose_gy`."""
    doses_gy = protocol.prescription.target_doses_gy
    values: dict[str, Any] = {"target_dose_gy": {**doses_gy, role: dose_gy}}
    if role not in doses_gy:
        values["targets"] = tuple(dict.fromkeys([*protocol.structures.targets, role]))
        return replace_keys(protocol, **values, derived=_extend_rules(protocol, role))
    if dose_gy == doses_gy[role]:
        return protocol
    ratio, roles = dose_gy / doses_gy[role], {role, *protocol.get_serving_roles(role)}
    solver = protocol.solver
    values["goals"] = tuple(
        _scale_goal(goal, ratio) if goal.role in roles else goal for goal in protocol.goals
    )
    values["objectives"] = tuple(
        o.scale_doses(ratio, ratio) if o.role in roles else o for o in solver.objectives
    )
    values["terms"] = {
        name: term.model_copy(update={"threshold_gy": round(term.threshold_gy * ratio, 6)})
        if term.role in roles
        else term
        for name, term in solver.terms.items()
    }
    values["limits"] = tuple(
        limit.model_copy(update={key: gy * ratio for key, gy in limit if key != "role" and gy})
        if limit.role in roles
        else limit
        for limit in solver.limits
    )
    return replace_keys(protocol, **values)


def _extend_rules(protocol: Protocol, role: str) -> dict[str, Any]:
    """Return the derived structures with `role` beside the first target in each ring and each subtraction."""
    rules = dict(protocol.structures.derived)
    for name, rule in rules.items():
        if name not in protocol.structures.targets and name != role and role not in rule.of:
            keys = ("minus", "else_minus", *(["of"] if rule.margin_mm > 0 else []))
            updates = {
                key: (*roles, role) for key in keys if protocol.target in (roles := getattr(rule, key))
            }
            rules[name] = rule.model_copy(update=updates)
    return rules


def _scale_goal(goal: ClinicalGoal, ratio: float) -> ClinicalGoal:
    metric = goal.parsed_metric
    if not metric.is_dose:
        return goal.model_copy(update={"metric": metric.convert_name(lambda dose_gy: dose_gy * ratio)})
    bounds = {key: np.multiply(bound, ratio).round(4).tolist() for key, bound in goal.bounds.items()}
    return ClinicalGoal.model_validate(goal.model_dump() | bounds)


def _copy_hot_spot_goals(protocol: Protocol, assigner: RoleAssigner, roles: list[str]) -> Protocol:
    """Give each of `roles` the first target's hot spot goals, in proportion, unless it adjoins a higher dose."""
    doses_gy, structures, copies = protocol.prescription.target_doses_gy, assigner.structures, []
    for role in roles:
        higher = [structures[r] for r in doses_gy if r in structures and doses_gy[r] > doses_gy[role]]
        if all(are_separate(structures[role].shape, other.shape) for other in higher):
            copies += [
                _scale_goal(goal, doses_gy[role] / protocol.prescription.dose_gy).model_copy(
                    update={"role": role, "served_by": ()}
                )
                for goal in protocol.goals
                if goal.role == protocol.target and goal.is_hot_spot
            ]
    return replace_keys(protocol, goals=(*protocol.goals, *copies))


def _replace_goals(protocol: Protocol, assigner: RoleAssigner, table: GoalTable) -> Protocol:
    goals = []
    for row in table.rows:
        try:
            role = assigner.assign_role(row.structure, as_drawn=True)
        except InputError as error:
            raise InputError(f"{table.path}, line {row.line}: {error}") from None
        if _lacks_reference_dose(protocol, assigner.structures.get(role), role, row.goal):
            raise InputError(
                f"{table.path}, line {row.line}: the goal is relative to the dose of '{row.structure}', which has "
                f'none. Give it, as in `targets={{"{row.structure}": {protocol.prescription.dose_gy:g}}}`, or state '
                "the goal in Gy."
            )
        goals.append(row.goal.model_copy(update={"role": role}))
    objectives = tuple(
        o for o in protocol.solver.objectives if o.goal in (None, *(goal.name for goal in goals))
    )
    inherited = {key: stated for key, stated in protocol.inherited.items() if key != "goals"}
    return replace_keys(protocol, goals=tuple(goals), objectives=objectives, inherited=inherited)


def _lacks_reference_dose(
    protocol: Protocol, structure: Structure | None, role: str, goal: ClinicalGoal
) -> bool:
    """Return whether `goal` is relative to the prescription, on a target that may have another dose."""
    prescription = protocol.prescription
    if structure is None or role in prescription.target_doses_gy or not is_target_candidate(structure):
        return False
    halved = Prescription(prescription.dose_gy / 2, prescription.fractions)
    named_doses_gy = [dose_gy for dose_gy, _ in parse_name_doses(structure.name)]
    if named_doses_gy:
        is_other_target = all(abs(dose_gy - prescription.dose_gy) >= 1 for dose_gy in named_doses_gy)
    else:
        is_other_target = is_ptv_name(structure.name)
    return is_other_target and goal.to_physical(halved) != goal.to_physical(prescription)


def _diagnose_goal_table(
    protocol: Protocol, assigner: RoleAssigner, table: GoalTable, own_goal_roles: set[str]
) -> list[Diagnostic]:
    """A row that gives one of `own_goal_roles` by its id may lack its structure, like the protocol's own goals."""
    roles = {*assigner.structures, "body"}
    for role, rule in protocol.structures.derived.items():
        roles |= {role} if roles & {*rule.of} else set()
    diagnostics = []
    if missing := [
        f"'{row.structure}' (line {row.line})"
        for row, goal in zip(table.rows, protocol.goals, strict=True)
        if goal.role not in roles and row.structure not in own_goal_roles
    ]:
        message = (
            f"Goals are not evaluated, as no one structure with a volume has the name or role: {', '.join(missing)}. "
            f"Structures: {format_names(assigner.case.structures)}."
        )
        diagnostics.append(Diagnostic("goal_structure_missing", "review", message))
    if protocol.solver.goal_driven is False:
        message = "This protocol's objectives are fixed, so the goals only judge the plan."
        diagnostics.append(Diagnostic("goals_not_optimized", "note", message))
    if table.ignored_headings:
        message = f"These columns of the goals file are not read: {', '.join(table.ignored_headings)}."
        diagnostics.append(Diagnostic("goal_columns_ignored", "note", message))
    return diagnostics


def _has_coverage_goal(protocol: Protocol, role: str) -> bool:
    """Return whether a goal that applies, and that can fail, needs about the target's dose."""
    min_gy = _MIN_CHECKED_DOSE_RATIO * protocol.prescription.for_role(role).dose_gy
    return any(
        goal.role == role
        and goal.is_coverage
        and not goal.is_hot_spot
        and goal.at_least
        and goal.get_dose_gy(1) >= min_gy - 1e-6
        and is_goal_applicable(protocol, stated, protocol.prescription)
        for goal, stated in zip(protocol.physical_goals, protocol.goals, strict=True)
    )


def _validate(protocol: Protocol, table: GoalTable | None) -> Protocol:
    """Apply the checks that reading it back from a result will. Errors in a goal name its line."""
    try:
        validate_protocol(protocol)
    except ValueError as error:
        message = str(error)
        if table and (entry := re.match(r"goals entry (\d+)", message)):
            row = table.rows[int(entry[1]) - 1]
            raise InputError(
                f"{table.path}, line {row.line}: {row.structure}{message[entry.end() :]}."
            ) from None
        source = f"{table.path} and the prescription" if table else "`targets` and the protocol"
        raise InputError(f"{source} {protocol.prescription} do not agree: {message}.") from None
    return protocol
