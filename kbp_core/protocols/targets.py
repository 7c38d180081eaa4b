"""Targets that a plan would leave out, and doses in targets' names."""

import re
from collections.abc import Collection, Mapping, Sequence
from functools import reduce

from kbp_core.diagnostics import Diagnostic
from kbp_core.domain.case import Case, Structure
from kbp_core.domain.coverage import compute_outside_fraction
from kbp_core.domain.prescription import Prescription
from kbp_core.errors import InputError
from kbp_core.geometry.shape import Shape
from kbp_core.protocols.matching import format_mapping, format_names, list_parts
from kbp_core.protocols.schema import Protocol
from kbp_core.protocols.target_recognition import (
    is_margin_structure,
    is_ptv_name,
    is_target_candidate,
    parse_name_doses,
)

MAX_OUTSIDE_FRACTION = 0.1  # of a target, for another to count as covering it
_MIN_SEPARATION_MM = 5.0


class AmbiguousTargetError(InputError):
    """The case has several targets, and the user has not chosen the structure of `role`."""

    role = ""


def find_other_targets(
    case: Case, protocol: Protocol, contoured: Mapping[str, Structure]
) -> tuple[Structure, ...]:
    """Return the unmatched targets that the plan does not treat to a dose of their own.

    These extend beyond the planned targets or, where the protocol has one dose level, are a smaller PTV
    inside it, which may be a boost.
    """
    matched = list_parts(s for role, s in contoured.items() if _is_accounted_for(protocol, role, s))
    candidates = [s for s in case.structures if s not in matched and is_target_candidate(s) and s.shape]
    shapes = [contoured[role].shape for role in _get_target_roles(protocol) if role in contoured]
    if not (candidates and shapes):
        return ()
    from kbp_core.geometry.derive import combine_shapes

    absent_roles = {*protocol.structures.if_drawn} - contoured.keys()
    doses_gy = protocol.prescription.target_doses_gy
    planned = reduce(lambda a, b: combine_shapes(a, "union", b), shapes)
    return tuple(
        structure
        for structure in candidates
        if (
            compute_outside_fraction(structure.shape, planned) > MAX_OUTSIDE_FRACTION
            and not is_margin_structure(structure, planned)
        )
        or (
            len({dose_gy for role, dose_gy in doses_gy.items() if role not in absent_roles}) == 1
            and is_ptv_name(structure.name)
            and compute_outside_fraction(planned, structure.shape) > MAX_OUTSIDE_FRACTION
            and not any(
                compute_outside_fraction(shape, structure.shape) < MAX_OUTSIDE_FRACTION for shape in shapes
            )
        )
    )


def check_other_targets(
    case: Case,
    protocol: Protocol,
    contoured: Mapping[str, Structure],
    other_targets: Sequence[Structure],
    mapped_roles: Collection[str],
) -> list[Diagnostic]:
    """Report `other_targets`. Raise `AmbiguousTargetError` unless a target is mapped."""
    if not other_targets:
        return []
    roles = _get_target_roles(protocol)
    role = next(role for role in roles if role in contoured)
    names = format_names(other_targets)
    if {*roles}.isdisjoint(mapped_roles):
        error = AmbiguousTargetError(
            f"{case.label}: there are several targets, and a plan for '{contoured[role].name}' "
            f"would leave out {names}. "
            f'Give each its dose with `targets={{"NAME": GY}}`, or choose the target to plan with '
            f"{format_mapping(role)}. The others' dose is then reported."
        )
        error.role = role
        raise error
    message = f"Besides '{contoured[role].name}', the case has {names}, which the plan leaves out. Check their dose."
    return [Diagnostic("other_targets", "review", message)]


def find_name_conflict(
    protocol: Protocol, contoured: Mapping[str, Structure], prescription: Prescription
) -> str:
    """Describe the first target whose name states another dose than it would be planned to, or return ""."""
    for role in protocol.structures.targets:
        if role not in contoured or not (stated := parse_name_doses(contoured[role].name)):
            continue
        dose_gy = prescription.target_doses_gy.get(role, prescription.dose_gy)
        if not any(
            -0.5 <= dose_gy - name_gy < 1 and fractions in (None, prescription.fractions)  # names are rounded
            for name_gy, fractions in stated
        ):
            name_gy, fractions = stated[0]
            return (
                f"The name '{contoured[role].name}' suggests {name_gy:g} Gy{f' / {fractions}' if fractions else ''}, "
                f"but it would be planned to {Prescription(round(dose_gy, 2), prescription.fractions)}."
            )
    return ""


def are_separate(first: Shape, second: Shape) -> bool:
    """Return whether two targets neither overlap nor adjoin."""
    from kbp_core.geometry.overlap import compute_overlap_curve

    return bool(compute_overlap_curve(first, second, [_MIN_SEPARATION_MM])[0] == 0)


def _is_accounted_for(protocol: Protocol, role: str, structure: Structure) -> bool:
    """Return whether `role` rules out that its structure is an untreated target. Not every goal on it does."""
    if role not in protocol.structures.named or role in protocol.structures.targets:
        return True
    goals = [goal for goal in protocol.physical_goals if goal.role == role]
    # An avoidance structure is often typed as a target.
    is_avoided = not re.search("[cgip]tv", structure.name.casefold()) and all(
        goal.get_dose_gy(1) < protocol.prescription.dose_gy for goal in goals
    )
    return is_avoided or any(goal.is_coverage for goal in goals)


def _get_target_roles(protocol: Protocol) -> list[str]:
    """Return the roles of the contours that get a dose level, which may be the sources of a derived target."""
    roles = [*protocol.prescription.target_doses_gy]
    for role in roles:  # grows by each derived role's sources
        if role not in protocol.contoured_roles:
            roles += protocol.structures.derived[role].of
    return roles
