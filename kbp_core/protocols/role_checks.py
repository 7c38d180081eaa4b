"""Checks of a role matching: missing roles, unmatched structures that may matter, and misplaced targets."""

from collections.abc import Collection, Mapping
from functools import reduce

from kbp_core.diagnostics import Diagnostic
from kbp_core.domain.case import Case, Structure
from kbp_core.domain.coverage import compute_outside_fraction
from kbp_core.domain.roles import format_role
from kbp_core.domain.skipped_files import explain_missing_input
from kbp_core.domain.target_names import is_target_name
from kbp_core.errors import InputError
from kbp_core.protocols.matching import RoleMatching, format_mapping, format_names, list_parts, resembles_role
from kbp_core.protocols.schema import Protocol
from kbp_core.protocols.targets import MAX_OUTSIDE_FRACTION


def find_primary_target(protocol: Protocol, contoured: Mapping[str, Structure]) -> str | None:
    """Return the first contoured target role or, if all targets are derived, the first required role."""
    roles = (*protocol.structures.targets, *protocol.structures.required)
    return next((role for role in roles if role in contoured), None)


def check_missing_roles(case: Case, protocol: Protocol, matching: RoleMatching) -> list[Diagnostic]:
    """Report unmatched optional roles. Raise `InputError` if a required role, or every target, is unmatched."""
    names = format_names(case.structures)
    skipped = explain_missing_input(case.diagnostics, "structures", "")
    for role in protocol.structures.required:
        if role in matching.diagnostics:
            raise InputError(f"{case.label}: {matching.diagnostics[role].message}")
        if role not in matching.structures:
            raise InputError(
                f"{case.label}: No structure with a volume is named as the {role}. "
                f"{skipped}Choose one with {format_mapping(role)}, from: {names}."
            )
    if find_primary_target(protocol, matching.structures) is None:
        causes = "".join(f"{cause.message} " for cause in dict.fromkeys(matching.diagnostics.values()))
        raise InputError(
            f"{case.label}: no structure with a volume is named as any of {', '.join(protocol.structures.targets)}. "
            f"{causes}{skipped}Choose with {format_mapping(protocol.target)}, from: {names}."
        )
    reported_roles = {*matching.structures, *matching.diagnostics}
    if missing_roles := [role for role in protocol.structures.optional if role not in reported_roles]:
        message = (
            f"No structure was matched to: {', '.join(missing_roles)}. "
            f"If there is one, use {format_mapping('ROLE')}."
        )
        return [Diagnostic("optional_role_missing", "note", message)]
    return []


def check_dose_levels(
    case: Case, protocol: Protocol, contoured: Mapping[str, Structure], mapped_roles: Collection[str]
) -> list[Diagnostic]:
    """Report dose levels that the plan may omit. Raise `InputError` for a PTV that seems to be a missing level.

    `mapped_roles` are those that the user has mapped or excluded.
    """
    levels = [role for role in protocol.prescription.target_doses_gy if role in protocol.contoured_roles]
    levels = [role for role in levels if role in contoured or role not in protocol.structures.if_drawn]
    shapes = [contoured[role].shape for role in levels if role in contoured]
    if len(levels) < 2 or not shapes:
        return []
    missing_levels = [role for role in levels if role not in contoured]
    other_ptvs = [s for s in _list_unmatched(case, contoured) if is_target_name(s.name, "ptv") and s.shape]
    diagnostics = []
    if levels[0] in missing_levels:
        message = (
            f"There is no {levels[0]}, so no target is planned to the prescribed dose. "
            f"If one is contoured, use {format_mapping(levels[0])}."
        )
        diagnostics.append(Diagnostic("primary_target_missing", "review", message))
    if not other_ptvs:
        return diagnostics
    from kbp_core.geometry.derive import combine_shapes

    planned = reduce(lambda a, b: combine_shapes(a, "union", b), shapes)
    outside_ptvs = [
        s for s in other_ptvs if compute_outside_fraction(s.shape, planned) > MAX_OUTSIDE_FRACTION
    ]
    unmapped = [role for role in missing_levels if role not in mapped_roles]
    # A boost lies within the lower levels, as does their union or a copy: only the user can distinguish them.
    if unmapped and (candidates := other_ptvs if levels[0] in unmapped else outside_ptvs):
        raise InputError(
            f"{case.label}: no one structure is matched to the {' or the '.join(unmapped)}, and a plan would "
            f"leave out {format_names(candidates)}. Give each level its structure, as in "
            f"{format_mapping(unmapped[0])}, or none, as in {format_mapping(unmapped[0], '')}. "
            "Other doses need a `protocol` with those levels."
        )
    # `find_other_targets` reports `outside_ptvs`.
    if missing_levels and (inside_ptvs := [s for s in other_ptvs if s not in outside_ptvs]):
        message = (
            f"No dose level ({', '.join(levels)}) is matched to {format_names(inside_ptvs)}, which the plan leaves "
            f"out. Use {format_mapping('ROLE')}, or a `protocol` with that level."
        )
        diagnostics.append(Diagnostic("dose_level_unmatched", "review", message))
    return diagnostics


def check_unmatched_organs(
    case: Case, protocol: Protocol, contoured: Mapping[str, Structure], ignored_roles: Collection[str]
) -> list[Diagnostic]:
    """Report each unmatched organ with a goal, if an unmatched structure's name resembles it."""
    derived_roles = (role for role, rule in protocol.structures.derived.items() if contoured.keys() & rule.of)
    missing_roles = {*protocol.contoured_roles} - {*contoured, *derived_roles, "body", *ignored_roles}
    return [
        Diagnostic(
            "organ_unmatched",
            "review",
            f"The {format_role(role).lower()} is neither spared nor judged, though {format_names(similar)} may stand "
            f"for it. Choose with {format_mapping(role)}, or leave it out with {format_mapping(role, '')}.",
        )
        for role in dict.fromkeys(goal.role for goal in protocol.goals if goal.at_least is None)
        if role in missing_roles
        and (
            similar := [
                s for s in _list_unmatched(case, contoured) if resembles_role(s.name, role) and s.shape
            ]
        )
    ]


def check_inner_targets(contoured: Mapping[str, Structure], target: Structure) -> list[Diagnostic]:
    """Report each CTV, GTV or ITV that extends beyond `target`."""
    return [
        Diagnostic(
            "inner_target_outside",
            "review",
            f"{100 * fraction:.0f} % of '{contoured[role].name}' lies outside '{target.name}'. "
            f"Choose another {role} with {format_mapping(role)}, or none with {format_mapping(role, '')}.",
        )
        for role in ("ctv", "gtv", "itv")
        if role in contoured
        and (fraction := compute_outside_fraction(contoured[role].shape, target.shape)) > MAX_OUTSIDE_FRACTION
    ]


def _list_unmatched(case: Case, contoured: Mapping[str, Structure]) -> list[Structure]:
    return [structure for structure in case.structures if structure not in list_parts(contoured.values())]
