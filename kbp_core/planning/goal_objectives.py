"""From a patient's goals, and any predicted values, to stock objectives and a `Setup`. No dose is calculated."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache

from kbp_core.domain.case import Structure
from kbp_core.domain.objectives import Objective
from kbp_core.domain.setup import Setup
from kbp_core.errors import InputError
from kbp_core.evaluation.goals import ClinicalGoal
from kbp_core.evaluation.metrics import IndexMetric, parse_metric
from kbp_core.planning.autoplan.goals import BODY, PlanningGoal, PlanningTask
from kbp_core.planning.autoplan.objectives import COVERAGE_KINDS, derive_objectives
from kbp_core.planning.autoplan.template import GoalObjectives
from kbp_core.protocols.entries import ObjectiveTemplate
from kbp_core.protocols.loader import list_bundled_sites, load_bundled_protocol
from kbp_core.protocols.patient import Patient
from kbp_core.protocols.schema import Protocol
from kbp_core.sites.registry import get_site

# The priorities of goals that state none.
_CRITICAL_ROLES = ("cord", "brainstem")
_CRITICAL_PRIORITY, _COVERAGE_PRIORITY, _OTHER_PRIORITY = 1, 2, 3
_RING_ROLE = "ring"


def is_goal_driven(protocol: Protocol) -> bool:
    """Return the protocol's `goal_driven`. If that is unset, return False only if it has objectives of its own.

    Objectives that it inherits from a site's default protocol, or that a model stored from one, are not its own.
    """
    if protocol.solver.goal_driven is not None:
        return protocol.solver.goal_driven
    objectives, goal_names = protocol.solver.objectives, {None, *(goal.name for goal in protocol.goals)}
    return not objectives or any(
        _are_objectives_equal(
            objectives, [o for o in base.scale_objectives(protocol.prescription) if o.goal in goal_names]
        )
        for base in _load_site_protocols()
    )


@cache
def _load_site_protocols() -> tuple[Protocol, ...]:
    return tuple(map(load_bundled_protocol, list_bundled_sites()))


def _are_objectives_equal(first: Sequence[ObjectiveTemplate], second: Sequence[ObjectiveTemplate]) -> bool:
    """Compare two lists up to the rounding error of scaling them to another prescription."""
    return len(first) == len(second) and all(
        math.isclose(a, b) if isinstance(a, float) and isinstance(b, float) else a == b
        for one, other in zip(first, second, strict=True)
        for a, b in zip(one.model_dump().values(), other.model_dump().values(), strict=True)
    )


def derive_goal_objectives(
    patient: Patient,
    values: Mapping[str, float] | None = None,
    edited_names: Collection[str] = (),
    own_objectives: Sequence[Objective] = (),
) -> GoalObjectives:
    """Derive the objectives for a patient's goals.

    Parameters
    ----------
    patient
        The case, matched to a protocol.
    values
        A model's weights or predicted doses by name. They decide how organs share the sparing.
    edited_names
        The doses and volumes that the planner has set, and the weights that were raised. Such a dose or volume
        becomes a goal, with the priority of coverage.
    own_objectives
        Objectives that the goals' only supplement, where a goal is missed.

    Returns
    -------
    GoalObjectives
        Its `build_objectives()` are the dose-free objectives.

    Raises
    ------
    InputError
        If no target has a volume.
    """
    protocol, values = patient.protocol, values or {}
    structures = {role: s for role, s in patient.structures.items() if patient.is_structure_available(role)}
    doses_gy = {role: gy for role, gy in patient.target_doses_gy.items() if patient.get_shape(role)}
    if not doses_gy:
        raise InputError(f"{patient.case.label}: no target has a volume. Choose one with `mapping`.")
    goals = [
        _convert_goal(patient, goal, index)
        for index, goal in enumerate(patient.planning_goals)
        if goal.role in structures
    ]
    predicted_goals: list[PlanningGoal] = []
    if not own_objectives:
        priority = min((goal.priority for goal in goals if not goal.limits_dose), default=_COVERAGE_PRIORITY)
        goals += [goal for goal in _convert_limits(patient, goals) if goal.role in structures]
        for name, value in values.items():
            if (key := get_site(protocol).get_value_metric(name)) and key[0] in structures:
                label = f"The set value {_format_goal(patient, key[0], key[1], '≤', value)}"
                goal = PlanningGoal(*key, "<=", value, priority=priority, label=label)
                (goals if name in edited_names else predicted_goals).append(goal)
    weights = sum_organ_weights(protocol, values)
    mean_weights = {
        term.role: values[name]
        for name, term in protocol.solver.terms.items()
        if name in values and term.role in weights and term.kind == "overdose" and not term.threshold_gy
    }
    ring_weight = weights.pop(_RING_ROLE, PlanningTask.ring_weight)
    task = PlanningTask(
        structures,
        doses_gy,
        patient.prescription.fractions,
        tuple(goals),
        protocol.solver.grid_mm,
        organ_weights=weights,
        mean_weights=mean_weights,
        ring_weight=ring_weight,
        target_weights=tuple(_list_target_weights(patient, values, edited_names)),
        predicted_goals=tuple(predicted_goals),
        tissue_roles=frozenset(
            role
            for role, rule in protocol.derivation_rules.items()
            if rule.of == (BODY,)
            and rule.minus
            and role in structures.keys() - patient.contoured_structures.keys()
        ),
        hot_spot_role=next(
            (role for role in ("itv", "gtv") if role in structures.keys() - doses_gy.keys()), None
        ),
        normalize_pct=protocol.scoring.normalize_pct,
        separate_targets={
            role: patient.get_separate_targets(role) for role in {g.role for g in goals if g.is_index}
        },
    )
    return derive_objectives(task, own_objectives)


def sum_organ_weights(protocol: Protocol, values: Mapping[str, float]) -> dict[str, float]:
    """Sum the terms' `values` by role, for each role that is not a target."""
    weights: dict[str, float] = defaultdict(float)
    for name, term in protocol.solver.terms.items():
        if name in values and term.role not in protocol.prescription.target_doses_gy:
            weights[term.role] += values[name]
    return dict(weights)


def _list_target_weights(
    patient: Patient, values: Mapping[str, float], edited_names: Collection[str]
) -> Iterator[Objective]:
    """Yield the terms on targets, with their weights as penalties, if the planner has raised them."""
    for name, term in patient.protocol.solver.terms.items():
        if name in edited_names and term.role in patient.target_doses_gy and term.threshold_gy:
            threshold_gy = term.threshold_gy * patient.dose_scale
            if term.kind == "underdose":
                yield Objective(term.role, "SquaredUnderdosing", values[name], threshold_gy)
            else:
                yield Objective(term.role, "SquaredOverdosing", values[name], threshold_gy)


def _convert_goal(patient: Patient, goal: ClinicalGoal, index: int) -> PlanningGoal:
    """Return `patient.planning_goals[index]` with limits that, met exactly, pass on the scorecard."""
    scale, metric = patient.dose_scale, goal.parsed_metric
    limit, variation = (goal.get_limit(scale, minor=minor) for minor in (False, True))
    decimals = patient.goals[index].decimals
    label = _format_goal(patient, goal.role, goal.metric, goal.relation, round(limit, decimals))
    if goal.relation in "<>":  # the scorecard rounds before it compares
        step = 0.51 * 10**-decimals * (1 if goal.relation == ">" else -1)
        limit, variation = (max(round(bound, decimals) + step, 0) for bound in (limit, variation))
    target_gy = patient.target_doses_gy.get(goal.role, patient.prescription.dose_gy)
    is_critical = goal.role in _CRITICAL_ROLES
    default_priority = (
        _COVERAGE_PRIORITY if goal.is_coverage else _CRITICAL_PRIORITY if is_critical else _OTHER_PRIORITY
    )
    return PlanningGoal(
        goal.role,
        metric.key if isinstance(metric, IndexMetric) else metric.name,
        "<=" if goal.at_least is None else ">=",
        limit,
        None if goal.minor is None else variation,
        goal.priority or default_priority,
        metric.get_reference_gy(target_gy) if isinstance(metric, IndexMetric) else 0.0,
        label,
        scorecard_index=index,
    )


def _convert_limits(patient: Patient, goals: Sequence[PlanningGoal]) -> Iterator[PlanningGoal]:
    """Yield goals for the protocol's `limits`. One with objectives has only its body's limit carried over."""
    solver = patient.protocol.solver
    # An inherited limit on the body gives way to the target doses that the goals allow or demand.
    allowed_gy = max(
        (
            point.dose_gy
            for goal in goals
            if (goal.role in patient.target_doses_gy or not goal.limits_dose)
            and (point := goal.get_dvh_point(1))
        ),
        default=0,
    )
    for limit in solver.limits:
        if limit.role not in patient.structures or (solver.objectives and limit.role != BODY):
            continue
        if limit.max_gy and (limit.role != BODY or patient.get_max_dose_gy(limit) > allowed_gy - 1e-3):
            max_gy = patient.get_max_dose_gy(limit)
            label = _format_goal(patient, limit.role, "d0.1cc_gy", "≤", max_gy)
            yield PlanningGoal(
                limit.role, "d0.1cc_gy", "<=", max_gy, None, _OTHER_PRIORITY, label=label, is_default=True
            )
        if limit.min_gy:
            min_gy = limit.min_gy * patient.dose_scale
            label = _format_goal(patient, limit.role, "d99_gy", "≥", min_gy)
            yield PlanningGoal(limit.role, "d99_gy", ">=", min_gy, None, _COVERAGE_PRIORITY, label=label)


def _format_goal(patient: Patient, role: str, metric_name: str, relation: str, limit: float) -> str:
    metric, name = parse_metric(metric_name), patient.structures[role].name.removeprefix("KBP ")
    return f"{name} {metric.label} {relation} {limit:.4g} {metric.unit}".rstrip()


def build_goal_setup(
    patient: Patient,
    gantry_deg: Sequence[float],
    objectives: Sequence[Objective],
    structures: Mapping[str, Structure],
) -> Setup:
    """Build an engine's input for objectives that follow from goals, on `structures` by role.

    Beamlets are laid out for every structure whose dose an objective raises. `Patient.build_setup` has the errors.
    """
    setup = patient.build_setup(gantry_deg, [Objective(patient.target, "SquaredDeviation", 1, 0)])
    setup = replace_objectives(setup, objectives, structures)
    roles = {objective.role for objective in setup.objectives}
    raised_roles = [objective.role for objective in setup.objectives if objective.kind in COVERAGE_KINDS]
    if not raised_roles:
        setup.require_voxels(patient.target)
    targets = dict.fromkeys([*(role for role in patient.target_doses_gy if role in roles), *raised_roles])
    try:
        return replace(setup, targets=tuple(targets))
    except InputError as error:
        raise InputError(f"{patient.case.label}: {error}") from None


def build_protocol_setup(
    patient: Patient,
    gantry_deg: Sequence[float],
    objectives: Sequence[Objective],
    structures: Mapping[str, Structure],
) -> Setup:
    """Build an engine's input for a protocol's own objectives, and any that supplement them on `structures`."""
    own_objectives = [objective for objective in objectives if objective.role in patient.structures]
    setup = patient.build_setup(gantry_deg, own_objectives)
    return (
        setup if len(own_objectives) == len(objectives) else replace_objectives(setup, objectives, structures)
    )


def add_helper_structures(setup: Setup, template: GoalObjectives) -> Setup:
    """Return `setup` with every structure that the loop may give an objective."""
    helpers = {
        role: template.structures[role] for role in template.list_roles() if role not in setup.structures
    }
    return replace(setup, structures={**setup.structures, **helpers}) if helpers else setup


def replace_objectives(
    setup: Setup, objectives: Sequence[Objective], structures: Mapping[str, Structure]
) -> Setup:
    """Return `setup` with `objectives` and their structures. One with no voxel is omitted: matRad would divide by 0."""
    known_roles = {objective.role for objective in setup.objectives} - {*setup.targets[:1]}
    roles = dict.fromkeys(objective.role for objective in objectives)
    extended = replace(setup, structures={**{role: structures[role] for role in roles}, **setup.structures})
    kept_roles = [role for role in roles if role in known_roles or len(extended.voxels(role))]
    return replace(
        setup,
        structures={role: extended.structures[role] for role in (*setup.structures, *kept_roles)},
        objectives=tuple(objective for objective in objectives if objective.role in kept_roles),
    )
