"""Which goals apply under a prescription, and what the optimizer aims at in place of those that do not."""

import math
from collections.abc import Collection

from kbp_core.domain.prescription import Prescription
from kbp_core.domain.roles import TARGET_ROLES
from kbp_core.evaluation.goals import ClinicalGoal
from kbp_core.evaluation.metrics import IndexMetric
from kbp_core.protocols.schema import Protocol

_ALPHA_BETA_GY = (2.0, 3.0)  # of late-responding tissue
_DEFAULT_MAX_DOSE_RATIO = 1.2  # to the prescription, where the protocol limits no hot spot
_MAX_DOSE_MARGIN = 1.1


def convert_organ_limit_gy(limit_gy: float, source: Prescription, destination: Prescription) -> float:
    """Convert an organ's dose limit from the prescription `source` to `destination`, never raising it.

    Returns the lowest of the limit itself and the doses of equal biologically effective dose at each of
    `_ALPHA_BETA_GY`. The linear-quadratic model is too uncertain to justify a higher limit.
    """
    doses_gy = [limit_gy]
    for alpha_beta_gy in _ALPHA_BETA_GY:
        bed_gy = limit_gy * (1 + limit_gy / source.fractions / alpha_beta_gy)
        factor_gy = destination.fractions * alpha_beta_gy
        doses_gy.append(factor_gy / 2 * (math.sqrt(1 + 4 * bed_gy / factor_gy) - 1))
    return round(min(doses_gy), 4)


def is_organ_role(protocol: Protocol, role: str) -> bool:
    """Return False for targets, the body, and structures derived from only those, such as rings."""
    if role in (*protocol.structures.targets, *TARGET_ROLES, "body"):
        return False
    rule = protocol.derivation_rules.get(role)
    return rule is None or role in rule.of or any(is_organ_role(protocol, source) for source in rule.of)


def is_goal_applicable(protocol: Protocol, goal: ClinicalGoal, prescription: Prescription) -> bool:
    """Return whether `goal` was stated for `prescription`, or is a target's goal relative to any prescription."""
    if prescription == protocol.get_stated_prescription("goals"):
        return True
    metric = goal.parsed_metric
    if isinstance(metric, IndexMetric):
        return not goal.scale and not metric.name.endswith("gy")
    if not metric.is_physical:  # EQD2 is independent of the fractionation
        return not (metric.is_relative and is_organ_role(protocol, goal.role))
    return goal.scale and goal.parsed_metric.is_dose and not is_organ_role(protocol, goal.role)


def restore_stated_goal(protocol: Protocol, goal: ClinicalGoal) -> ClinicalGoal:
    """Return `goal` with the fixed bounds that it has under the prescription for which it was stated."""
    ratio = protocol.get_stated_prescription("goals").dose_gy / protocol.prescription.dose_gy
    return goal.map_bounds(lambda bound: round(bound * (ratio if goal.scale else 1), 4))


def convert_goal(protocol: Protocol, goal: ClinicalGoal, prescription: Prescription) -> ClinicalGoal:
    """Convert a goal that does not apply under `prescription` into a planning aim."""
    source = protocol.get_stated_prescription("goals")
    is_organ_limit = not goal.is_coverage and is_organ_role(protocol, goal.role)
    is_fixed = is_organ_limit and not (goal.scale or goal.parsed_metric.is_relative)
    ratio = 1 if is_fixed else prescription.dose_gy / source.dose_gy
    goal = restore_stated_goal(protocol, goal).to_physical(source)

    def convert_dose_gy(dose_gy: float) -> float:
        max_gy = convert_organ_limit_gy(dose_gy, source, prescription) if is_organ_limit else math.inf
        return min(round(dose_gy * ratio, 4), max_gy)

    if goal.parsed_metric.is_dose:
        return goal.map_bounds(convert_dose_gy)
    return goal.model_copy(update={"metric": goal.parsed_metric.convert_name(convert_dose_gy)})


def create_prescription_goal(
    protocol: Protocol, prescription: Prescription, roles: Collection[str]
) -> ClinicalGoal | None:
    """Return a goal on the target's median dose (ICRU 83), if no other goal checks that the prescription is given.

    That occurs where the prescription is for an inner target that is not among the case's `roles`, such as
    a CTV, or where no coverage goal applies under `prescription`.
    """
    coverage_goals = [
        goal.interpolate_bounds(0)
        for goal in protocol.goals
        if goal.is_coverage and not is_organ_role(protocol, goal.role)
    ]
    applicable_goals = [goal for goal in coverage_goals if is_goal_applicable(protocol, goal, prescription)]
    doses_gy = [
        goal.to_physical(protocol.prescription).get_dose_gy(1)
        for goal in applicable_goals
        if goal.role in roles
    ]
    inner_roles = {
        *protocol.structures.targets,
        *(goal.role for goal in coverage_goals),
    } - protocol.prescription.target_doses_gy.keys()
    is_unchecked = not inner_roles <= {*roles} or (coverage_goals and not applicable_goals)
    if (
        protocol.target not in roles
        or not is_unchecked
        or max(doses_gy, default=0) >= protocol.prescription.dose_gy
    ):
        return None
    return ClinicalGoal(
        role=protocol.target, metric="d50_gy", at_least=protocol.prescription.dose_gy, scale=True
    )


def estimate_max_dose_gy(protocol: Protocol, prescription: Prescription) -> float:
    """Return the highest plausible dose of a plan: 10 % above the protocol's hot spot limit on targets and body."""
    limits_gy = [
        goal.get_limit(1)
        for goal in protocol.physical_goals
        if goal.is_hot_spot and not is_organ_role(protocol, goal.role)
    ]
    limits_gy += [
        x.max_gy for x in protocol.solver.limits if x.max_gy and not is_organ_role(protocol, x.role)
    ]
    ratios = [
        limit_gy / protocol.prescription.dose_gy
        for limit_gy in limits_gy
        if limit_gy >= protocol.prescription.dose_gy
    ]
    return _MAX_DOSE_MARGIN * max(ratios, default=_DEFAULT_MAX_DOSE_RATIO) * prescription.dose_gy
