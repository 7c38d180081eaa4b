"""Diagnostics for a prescription that the case contradicts, or that the protocol was not written for."""

from collections.abc import Mapping

from kbp_core.diagnostics import Diagnostic
from kbp_core.domain.case import Case, Structure
from kbp_core.domain.prescription import Prescription
from kbp_core.protocols.fractionation import is_goal_applicable
from kbp_core.protocols.schema import Protocol
from kbp_core.protocols.targets import find_name_conflict


def check_case_prescription(
    case: Case,
    protocol: Protocol,
    contoured: Mapping[str, Structure],
    prescription: Prescription,
    default_source: str | None,
) -> list[Diagnostic]:
    """Compare `prescription` with the case's plan and its targets' names.

    `default_source` is "protocol" or "model" if `prescription` is their default, and None if the user gave it.
    Only a default can be blocked.
    """
    conflict = find_name_conflict(protocol, contoured, prescription)
    if default_source is None:
        return [Diagnostic("target_name_dose_mismatch", "review", conflict)] if conflict else []
    if case.plan and not case.plan.matches_prescription(prescription):
        dose_gy, fractions = case.plan.prescription_gy, case.plan.fractions
        stated = " in ".join(
            ([f"{dose_gy:.4g} Gy"] if dose_gy else []) + [f"{fractions} fractions"] * bool(fractions)
        )
        conflict = f"The case's plan has {stated}, but the {default_source} has {prescription}."
    if conflict:
        message = (
            f"{conflict} No objectives are written until `prescription` says which is meant, as in "
            f'`prescription="{prescription.dose_gy:g}/{prescription.fractions}"`.'
        )
        return [Diagnostic("prescription_conflict", "blocking", message)]
    if case.plan and case.plan.prescription_gy:
        return []
    message = f"The case states no prescribed dose, so the {default_source}'s {prescription} is used."
    return [Diagnostic("prescription_assumed", "note", message)]


def check_protocol_prescription(protocol: Protocol, prescription: Prescription) -> list[Diagnostic]:
    """Report a `prescription` that the protocol or its goals were not written for."""
    if count := sum(not is_goal_applicable(protocol, goal, prescription) for goal in protocol.goals):
        message = (
            f"The prescription is {prescription}, but {count} of the protocol's goals are for "
            f"{protocol.get_stated_prescription('goals')}, and are not evaluated. The optimiser aims at equivalent "
            f"or lower organ doses, which are no clinical limits. Give a `protocol` with goals for {prescription}."
        )
    elif prescription != protocol.prescription:
        message = (
            f"The prescription {prescription} is not the protocol's {protocol.prescription}. "
            "Its doses are scaled."
        )
    else:
        return []
    return [Diagnostic("other_prescription", "review", message)]
