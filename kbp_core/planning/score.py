"""Normalisation of a dose, and its evaluation against the protocol's goals and limits."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

from kbp_core.diagnostics import Diagnostic
from kbp_core.domain.case import Structure
from kbp_core.domain.coverage import find_truncated_roles
from kbp_core.domain.prescription import Prescription
from kbp_core.dose.threads import map_in_threads
from kbp_core.errors import RunError
from kbp_core.evaluation.dvh import Dvh, compute_dvh
from kbp_core.evaluation.dvh_metrics import DvhMetric, VolumeAtDoseMetric
from kbp_core.evaluation.goals import Cause, ClinicalGoal, GoalResult, GoalStatus
from kbp_core.evaluation.indices import compute_indices
from kbp_core.evaluation.metrics import IndexMetric, format_metric, get_metric_unit, parse_metric
from kbp_core.evaluation.scorecard import Scorecard, StructureDose
from kbp_core.geometry.grid import Image
from kbp_core.geometry.shape import Shape
from kbp_core.protocols.entries import DoseLimit
from kbp_core.protocols.fractionation import estimate_max_dose_gy
from kbp_core.protocols.patient import Patient

_MAX_EDGE_DOSE_RATIO = 0.5  # of a goal's dose; below it, the part beyond the grid cannot reach that dose
MAX_OUTSIDE_PCT = 1.0  # of a structure, beyond the dose grid, for its DVH to count as whole
OTHER_TARGET_METRICS = ("mean_gy", "min_gy", "max_gy", "d95_gy")
_RELATIVE_METRICS = ("v50pct_pct", "v95pct_pct")
# The patient already has a diagnostic for goals of another prescription, and a missing structure needs none.
_UNEVALUATED_CAUSES = {
    "truncated": "as the structure is truncated",
    "cannot_fail": "as no plan could fail them",
}


def normalize_dose(patient: Patient, dose: Image) -> tuple[Image, float]:
    """Scale `dose` so that `normalize_pct` of every target gets at least its dose. Return it and the factor."""
    protocol = patient.protocol
    if protocol.scoring.normalize_pct is None:
        return dose, 1.0
    factor = 0.0
    for role in dict.fromkeys([patient.target, *patient.target_doses_gy]):
        dvh = compute_dvh(patient.get_shape(role), dose)
        if dvh is None or (dose_gy := dvh.get_dose_gy(protocol.scoring.normalize_pct)) <= 0:
            raise RunError(
                f"{patient.case.label}: the dose does not cover the target, so it cannot be normalised. "
                "Check that the target lies within the body, or use a finer `grid_mm`."
            )
        factor = max(factor, patient.prescription.for_role(role).dose_gy / dose_gy)
    return Image(dose.grid, dose.values * factor), factor


def score_dose(patient: Patient, dose: Image) -> Scorecard:
    """Evaluate a dose against the patient's goals.

    Parameters
    ----------
    patient
        The case, matched to a protocol.
    dose
        The whole-course dose in Gy, on any grid.

    Returns
    -------
    Scorecard
        DVHs, metrics and goal results. A goal that cannot be measured is "not evaluated".
    """
    protocol, metric_names = patient.protocol, select_metric_names(patient)
    roles = [
        *patient.contoured_structures,
        *(t.role for t in protocol.solver.terms.values()),
        *(g.role for g in protocol.goals),
    ]
    roles += [limit.role for limit in _get_soft_limits(patient)]
    shapes = {role: patient.get_shape(role) for role in roles if role in patient.structures}
    optional_dvhs = _compute_dvhs(shapes, dose)
    dvhs = {role: dvh for role, dvh in optional_dvhs.items() if dvh}
    truncations = _find_truncations(patient, optional_dvhs)
    metrics = {
        role: _compute_metrics(
            dvh,
            [
                *protocol.scoring.metrics,
                *metric_names,
                *(goal.metric for goal in patient.goals if goal.role == role),
            ],
            patient.prescription.for_role(role),
            is_truncated=role in truncations,
        )
        for role, dvh in dvhs.items()
    }
    index_metrics = {
        role: _compute_index_metrics(patient, role, dvh, dose)
        for role, dvh in dvhs.items()
        if role not in truncations
    }
    for role, values in index_metrics.items():
        metrics[role] |= values
    indices = index_metrics.get(patient.target, {})
    max_dose_gy = max(estimate_max_dose_gy(protocol, patient.prescription), float(dose.values.max()))
    edge_dose_gy = max(float(dose.values.take([0, -1], axis).max()) for axis in range(3))
    goal_results = tuple(
        _evaluate_goal(
            patient, index, metrics.get(goal.role), truncations.get(goal.role, ""), max_dose_gy, edge_dose_gy
        )
        for index, goal in enumerate(patient.goals)
    )
    other_targets = tuple(
        _score_other_target(structure, dose, patient.prescription) for structure in patient.other_targets
    )
    return Scorecard(
        dvhs,
        metrics,
        goal_results,
        indices,
        other_targets,
        metric_names,
        partial(_score_other_structures, patient, dose, tuple(dvhs)),
    )


def _compute_dvhs(shapes: dict[str, Shape], dose: Image) -> dict[str, Dvh | None]:
    loaded_dose = Image(dose.grid, dose.values)  # a lazy dose must not be read by several threads
    dvhs = map_in_threads(partial(compute_dvh, dose=loaded_dose), list(shapes.values()))
    return dict(zip(shapes, dvhs, strict=True))


def select_metric_names(patient: Patient) -> tuple[str, ...]:
    """Return the protocol's dose columns, with relative ones in place of any above the prescription, such as V70."""
    names = patient.protocol.scoring.metrics
    suitable = [
        metric.name
        for metric in map(parse_metric, names)
        if not (isinstance(metric, VolumeAtDoseMetric) and metric.parameter > patient.prescription.dose_gy)
    ]
    return names if len(suitable) == len(names) else tuple(dict.fromkeys([*suitable, *_RELATIVE_METRICS]))


def diagnose_scorecard(scorecard: Scorecard) -> Iterator[Diagnostic]:
    """Yield the review diagnostics for missed goals, unevaluated goals and unplanned targets."""
    goals = scorecard.goals
    if count := sum(goal.status in ("failed", "impossible") for goal in goals):
        yield Diagnostic("goals_missed", "review", f"The plan misses {count} of its goals.")
    if count := sum(goal.status == "minor deviation" for goal in goals):
        message = f"The plan has a minor deviation from {count} of its goals."
        yield Diagnostic("goals_minor_deviation", "review", message)
    for cause, explanation in _UNEVALUATED_CAUSES.items():
        if names := [f"{goal.role} {format_metric(goal.metric)}" for goal in goals if goal.cause == cause]:
            yield Diagnostic(
                "goals_not_evaluated", "review", f"Not evaluated, {explanation}: {', '.join(names)}."
            )
    for target in scorecard.other_targets:
        if "mean_gy" in target:
            yield Diagnostic(
                "unplanned_target_dose",
                "review",
                f"The target '{target['name']}' is not planned, and gets a mean of {target['mean_gy']:.1f} Gy "
                f"(D95 {target['d95_gy']:.1f} Gy).",
            )


def check_dose_limits(patient: Patient, dvhs: Mapping[str, Dvh]) -> list[Diagnostic]:
    """Return a review reason for each limit that is exceeded at D0.1cc or D99, whether or not a goal covers it."""
    diagnostics = []
    for limit in filter(lambda limit: limit.role in dvhs, _get_soft_limits(patient)):
        for goal in (
            limit.max_gy
            and ClinicalGoal(role=limit.role, metric="d0.1cc_gy", at_most=patient.get_max_dose_gy(limit)),
            limit.min_gy
            and ClinicalGoal(role=limit.role, metric="d99_gy", at_least=limit.min_gy, scale=True),
        ):
            if goal and not goal.is_met_by(
                dose_gy := dvhs[goal.role].metric(goal.metric), patient.dose_scale
            ):
                diagnostics.append(
                    Diagnostic(
                        "dose_limit_exceeded",
                        "review",
                        f"The {goal.role}'s {format_metric(goal.metric)} is {dose_gy:.1f} Gy, beyond the protocol's "
                        f"limit of {goal.get_limit(patient.dose_scale):.1f} Gy.",
                    )
                )
    return diagnostics


def _get_soft_limits(patient: Patient) -> tuple[DoseLimit, ...]:
    """Return the limits that become penalties: none if the protocol has its own stock objectives."""
    return () if patient.protocol.solver.objectives else patient.protocol.solver.limits


def _find_truncations(patient: Patient, optional_dvhs: Mapping[str, Dvh | None]) -> dict[str, str]:
    """Map each role that the CT or the dose grid cuts off to the reason."""
    truncations = {}
    for role, dvh in optional_dvhs.items():
        if dvh is None:
            if patient.get_shape(role):
                truncations[role] = "It lies outside the dose grid."
        elif role in patient.truncated_roles:
            truncations[role] = patient.truncated_roles[role]
        elif dvh.outside_pct > MAX_OUTSIDE_PCT:
            truncations[role] = f"{dvh.outside_pct:.0f} % of it lies outside the dose grid."
    return truncations


def _compute_metrics(
    dvh: Dvh, names: Sequence[str], prescription: Prescription, *, is_truncated: bool
) -> dict[str, float]:
    """Return the DVH metrics among `names` that are defined for the structure."""
    return {
        metric.name: metric.evaluate(dvh, prescription)
        for metric in map(parse_metric, names)
        if isinstance(metric, DvhMetric)
        and not (is_truncated and metric.needs_whole_volume)
        and not metric.exceeds_volume(dvh.volume_cc)
    }


def _compute_index_metrics(patient: Patient, role: str, dvh: Dvh, dose: Image) -> dict[str, float]:
    """Return the indices that the goals of `role` name and, for the primary target, those that are reported."""

    @cache
    def compute_all(reference_gy: float) -> dict[str, float]:
        others = patient.get_separate_targets(role)
        return compute_indices(
            patient.get_shape(role), dvh, patient.get_shape("body"), dose, reference_gy, others
        )

    names = [*patient.protocol.scoring.indices] if role == patient.target else []
    names += [goal.metric for goal in patient.goals if goal.role == role]
    dose_gy = patient.prescription.for_role(role).dose_gy
    return {
        metric.name: compute_all(metric.get_reference_gy(dose_gy))[metric.key]
        for metric in map(parse_metric, names)
        if isinstance(metric, IndexMetric)
    }


def _score_other_target(structure: Structure, dose: Image, prescription: Prescription) -> dict[str, Any]:
    entry = {"name": structure.name, "volume_cc": structure.shape.volume_cc}
    if (dvh := compute_dvh(structure.shape, dose)) is None:
        return entry
    is_truncated = dvh.outside_pct > MAX_OUTSIDE_PCT
    return entry | _compute_metrics(dvh, OTHER_TARGET_METRICS, prescription, is_truncated=is_truncated)


def _score_other_structures(
    patient: Patient, dose: Image, scored_roles: Sequence[str]
) -> tuple[StructureDose, ...]:
    """Score each non-empty structure of the case that is not that of one of `scored_roles`."""
    scored = {patient.structures[role] for role in scored_roles}
    structures = {f"#{n}": s for n, s in enumerate(patient.case.structures) if s not in scored and s.shape}
    body = {role: s for role, s in patient.contoured_structures.items() if role == "body"}
    truncated, names = find_truncated_roles(patient.case, structures | body), select_metric_names(patient)
    sources = [s for role, s in patient.contoured_structures.items() if patient.structures.get(role) is not s]
    entries = []
    dvhs = _compute_dvhs({key: structure.shape for key, structure in structures.items()}, dose)
    for key, structure in structures.items():
        metrics = {}
        if dvh := dvhs[key]:
            is_truncated = key in truncated or dvh.outside_pct > MAX_OUTSIDE_PCT
            metrics = _compute_metrics(dvh, names, patient.prescription, is_truncated=is_truncated)
        is_source = structure in sources
        entries.append(StructureDose(structure, dvh, metrics, is_source))
    return tuple(entries)


def _describe_table_extrapolation(patient: Patient, index: int) -> str:
    """Return a note if the target volume is outside the table of `patient.goals[index]`, or ""."""
    goals, volume_cc = patient.protocol.goals, patient.get_shape(patient.target).volume_cc
    table_cc = goals[index].target_cc if index < len(goals) else ()
    if not table_cc or table_cc[0] <= volume_cc <= table_cc[-1]:
        return ""
    return (
        f"The target's {volume_cc:.1f} cc is outside the table ({table_cc[0]:g} to {table_cc[-1]:g} cc), "
        "so the nearest row is used."
    )


def _explain_cannot_fail(patient: Patient, goal: ClinicalGoal, max_dose_gy: float) -> str:
    """Describe why no plan with doses up to `max_dose_gy` could miss a goal, or return ""."""
    scale, volume_cc = patient.dose_scale, patient.get_shape(goal.role).volume_cc
    goal = goal.to_physical(patient.prescription)
    if goal.parsed_metric.is_index:
        return "Any plan meets it." if goal.at_least is not None and goal.is_met_by(0, scale) else ""
    if goal.at_least is not None and goal.is_met_by(0, scale):
        return "Any plan meets it."
    if goal.is_coverage and not goal.get_dose_gy(scale):
        return "Any plan meets it."
    if goal.is_coverage and goal.at_least is not None:
        return ""
    if goal.get_dose_gy(scale) > max_dose_gy and not goal.is_coverage:
        return f"It cannot fail: a plan of {patient.prescription} stays below {max_dose_gy:.0f} Gy."
    whole_volume = parse_metric(goal.metric).get_whole_volume(volume_cc)
    if whole_volume and goal.at_least is None and goal.is_met_by(whole_volume, scale):
        return f"It cannot fail: the limit allows the whole structure, {volume_cc:.1f} cc."
    return ""


def _evaluate_goal(
    patient: Patient,
    index: int,
    metrics: Mapping[str, float] | None,
    truncation: str,
    max_dose_gy: float,
    edge_dose_gy: float,
) -> GoalResult:
    """Evaluate `patient.goals[index]` on its role's `metrics`. `truncation` is why the role is not whole, or "".

    `edge_dose_gy` is the highest dose on the faces of the dose grid.
    """
    goal, scale = patient.goals[index], patient.dose_scale
    structure = patient.structures.get(goal.role)
    result = GoalResult(
        role=goal.role,
        metric=goal.metric,
        relation=goal.relation,
        limit=goal.get_limit(scale),
        value=None,
        status="not evaluated",
        minor_limit=None if goal.minor is None else goal.get_limit(scale, minor=True),
        structure=structure.name if structure else patient.protocol.structures.named.get(goal.role),
        priority=goal.priority,
        max_points=goal.points,
        decimals=goal.decimals,
        physical_goal=None if goal.parsed_metric.is_physical else goal.to_physical(patient.prescription),
    )

    def skip_goal(cause: Cause, note: str) -> GoalResult:
        return replace(result, note=note, cause=cause)

    if metrics is None and not truncation:
        return skip_goal("missing_structure", "The case has no such structure.")
    value = (metrics or {}).get(goal.metric)
    if index in patient.inapplicable_goal_indices:
        note = f"The goal is for {patient.protocol.get_stated_prescription('goals')}."
        measured = "" if value is None else f" The plan has {value:.1f} {get_metric_unit(goal.metric)}."
        return skip_goal("other_prescription", note + measured)
    if value is None and truncation:
        return skip_goal("truncated", truncation)
    if value is None:
        volume_cc = patient.get_shape(goal.role).volume_cc
        return skip_goal("cannot_fail", f"The structure has only {volume_cc:.2f} cc.")
    if reason := _explain_cannot_fail(patient, goal, max_dose_gy):
        return replace(skip_goal("cannot_fail", reason), points=goal.compute_points(value, scale))
    notes = [_describe_table_extrapolation(patient, index)]
    if truncation and goal.role not in patient.truncated_roles:  # beyond the scan there is no beam
        goal_gy = goal.to_physical(patient.prescription).get_dose_gy(scale)
        if goal.is_met_by(value, scale) and edge_dose_gy > _MAX_EDGE_DOSE_RATIO * goal_gy:
            return skip_goal("truncated", f"{truncation} The grid ends at up to {edge_dose_gy:.0f} Gy.")
        notes.append(f"{truncation} The value is that of the rest.")
    status: GoalStatus = "passed"
    if not goal.is_met_by(value, scale):
        conflict = patient.describe_goal_conflict(goal)
        notes.insert(0, conflict or patient.describe_goal_overlap(goal))
        is_minor = goal.optimal or goal.is_met_by(value, scale, minor=True)
        status = "impossible" if conflict else "minor deviation" if is_minor else "failed"
    note = " ".join(filter(None, notes))
    return replace(result, value=value, status=status, note=note, points=goal.compute_points(value, scale))
