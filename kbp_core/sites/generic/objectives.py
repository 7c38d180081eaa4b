"""matRad objectives for a protocol without templates, built from its terms, goals and limits.

Until `build_term_objectives` converts them, penalties are per Gy² (per Gy for a mean dose) of a 70 Gy course.
They were tuned on OpenKBP's training patients.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from kbp_core.domain.objectives import Objective
from kbp_core.evaluation.goals import ClinicalGoal
from kbp_core.protocols.patient import Patient

_DVH_LINE_PCT = (80, 50, 20)
PREDICTED_METRICS = ("mean_gy", "d0.1cc_gy", *(f"d{pct}_gy" for pct in _DVH_LINE_PCT))
"""The predicted metrics that are used where the values hold them, under names such as "cord.mean_gy"."""

_PENALTY_UNIT, _REFERENCE_DOSE_GY, _REFERENCE_TISSUE_CC = 1000, 70.0, 300.0
# Multiplied by a weight. Each gives its squared objective the linear term's gradient at a typical deviation.
_MEAN_PENALTY, _THRESHOLD_PENALTY, _PEAK_PENALTY, _HIGH_DOSE_PENALTY = 10.0, 3.3, 100.0, 2.0
_MIN_COVERAGE_WEIGHT = 0.1
# Independent of the weights.
_BOUND_PENALTY, _VOLUME_PENALTY, _DVH_LINE_PENALTY = 30.0, 3.0, 2.0
_MEAN_GOAL_PENALTY, _HOT_SPOT_PENALTY, _SPILL_PENALTY = 0.5, 3.0, 0.1
_ORGAN_MAX_PENALTY = 3 * _BOUND_PENALTY  # an organ's maximum has priority over coverage
_MARGIN_RATIO = 0.03  # a squared objective tolerates small violations, so it starts this far inside its goal
_SKIRT_DOSE_RATIO = 0.92  # to a target's bound
_ACTIVE_GOAL_RATIOS = (0.85, 1.5)  # of the predicted mean dose to its goal, between which the goal is pursued


def build_term_objectives(patient: Patient, values: Mapping[str, float]) -> tuple[Objective, ...]:
    """Build the objectives. `values` are the terms' weights and, optionally, each organ's `PREDICTED_METRICS`."""
    prescription, objectives = patient.prescription, []
    for o in (
        *_build_weighted_objectives(patient, values),
        *_build_coverage_objectives(patient),
        *_build_sparing_objectives(patient),
        *_build_tissue_objectives(patient),
    ):
        # matRad evaluates objectives per fraction, where squared terms shrink faster than linear ones.
        scale = (
            prescription.dose_gy / _REFERENCE_DOSE_GY / prescription.fractions if o.kind == "MeanDose" else 1
        )
        if (penalty := float(f"{_PENALTY_UNIT * scale * o.penalty:.4g}")) > 0:
            objectives.append(replace(o, penalty=penalty, dose_gy=round(o.dose_gy, 2)))
    return tuple(objectives)


def _build_weighted_objectives(patient: Patient, values: Mapping[str, float]) -> Iterator[Objective]:
    prescription_gy = patient.prescription.dose_gy
    for name, term in patient.protocol.solver.terms.items():
        role, weight, threshold_gy = term.role, values[name], term.threshold_gy * patient.dose_scale
        if role not in patient.structures:
            continue
        if term.kind == "underdose":
            yield Objective(
                role,
                "SquaredUnderdosing",
                _THRESHOLD_PENALTY * max(weight, _MIN_COVERAGE_WEIGHT),
                threshold_gy,
            )
        elif term.kind == "overdose" and threshold_gy:
            yield Objective(role, "SquaredOverdosing", _THRESHOLD_PENALTY * weight, threshold_gy)
        elif term.kind == "overdose":
            yield from _build_mean_objectives(patient, role, weight, values)
        elif peak_gy := values.get(f"{role}.d0.1cc_gy"):
            start_gy = max(
                peak_gy - _MARGIN_RATIO * prescription_gy, threshold_gy, _MARGIN_RATIO * prescription_gy
            )
            yield Objective(role, "SquaredOverdosing", _PEAK_PENALTY * weight, start_gy)
        else:  # without a predicted maximum, penalise all high dose
            yield Objective(
                role, "SquaredOverdosing", _HIGH_DOSE_PENALTY * weight, threshold_gy or prescription_gy / 2
            )


def _build_mean_objectives(
    patient: Patient, role: str, weight: float, values: Mapping[str, float]
) -> Iterator[Objective]:
    """Penalise the mean dose and the excess over a predicted DVH. Tighten both if the prediction is near the goal."""
    penalty, dose_factor, name = _MEAN_PENALTY * weight, 1.0, f"{role}.mean_gy"
    goals_gy = [
        g.get_limit(patient.dose_scale)
        for g in patient.planning_goals
        if g.name == name and g.at_least is None
    ]
    if name in values and goals_gy and min(goals_gy) > 0:
        ratio = values[name] / min(goals_gy)
        if _ACTIVE_GOAL_RATIOS[0] < ratio < _ACTIVE_GOAL_RATIOS[1]:
            penalty, dose_factor = penalty + _MEAN_GOAL_PENALTY, min(1, 0.9 / ratio)
    yield Objective(role, "MeanDose", penalty, 0.0)
    for pct in _DVH_LINE_PCT if name in values else ():
        dose_gy = dose_factor * values[f"{role}.d{pct}_gy"]
        if dose_gy > _MARGIN_RATIO * patient.prescription.dose_gy:  # less is scatter, which no plan can trade
            yield Objective(role, "MaxDVH", _DVH_LINE_PENALTY, dose_gy, float(pct))


def _build_coverage_objectives(patient: Patient) -> Iterator[Objective]:
    """Yield objectives for lower bounds. A level without one is bounded at 95 % of its dose."""
    scale = patient.dose_scale
    target_doses_gy = patient.prescription.target_doses_gy
    bounds = [(limit.role, limit.min_gy * scale) for limit in patient.protocol.solver.limits if limit.min_gy]
    for goal, dose_gy, volume_pct in _iter_goal_points(patient):
        if goal.at_least is not None and volume_pct >= 90:
            bounds.append((goal.role, dose_gy))
        elif goal.at_least is not None:
            yield Objective(
                goal.role,
                "MinDVH",
                _VOLUME_PENALTY,
                dose_gy * (1 + _MARGIN_RATIO / 2),
                round(1.05 * volume_pct, 1),
            )
    min_doses_gy = {role: 0.95 * dose_gy for role, dose_gy in target_doses_gy.items()}
    min_doses_gy |= dict(sorted(bounds, key=lambda bound: bound[1]))
    for role, dose_gy in min_doses_gy.items():
        if role in patient.structures:
            objective_gy = min(
                dose_gy * (1 + _MARGIN_RATIO),
                max(target_doses_gy.get(role, 0), dose_gy * (1 + _MARGIN_RATIO / 3)),
            )
            yield Objective(
                _get_padded_role(patient, role), "SquaredUnderdosing", _BOUND_PENALTY, objective_gy
            )
            if f"{role}_skirt" in patient.structures:
                yield Objective(
                    f"{role}_skirt", "SquaredUnderdosing", _BOUND_PENALTY / 3, _SKIRT_DOSE_RATIO * dose_gy
                )


def _build_sparing_objectives(patient: Patient) -> Iterator[Objective]:
    """Yield objectives for upper bounds, omitting volume goals that conflict with target coverage."""
    protocol, margin_gy = patient.protocol, _MARGIN_RATIO * patient.prescription.dose_gy
    peaks = [
        (x.role, patient.get_max_dose_gy(x)) for x in protocol.solver.limits if x.max_gy and x.role != "body"
    ]
    for goal, dose_gy, volume_pct in _iter_goal_points(patient):
        if goal.is_hot_spot:
            peaks.append((goal.role, dose_gy))
        elif goal.at_least is None and volume_pct < 100 and not patient.describe_goal_conflict(goal):
            objective_gy = max(dose_gy - margin_gy / 2, 0)
            yield Objective(goal.role, "MaxDVH", _VOLUME_PENALTY, objective_gy, round(0.95 * volume_pct, 1))
    for role, dose_gy in peaks:
        if role in patient.structures and role in patient.prescription.target_doses_gy:
            yield Objective(role, "SquaredOverdosing", _BOUND_PENALTY, dose_gy - margin_gy / 2)
        elif role in patient.structures:
            yield Objective(
                _get_padded_role(patient, role),
                "SquaredOverdosing",
                _ORGAN_MAX_PENALTY,
                max(dose_gy - margin_gy, 0),
            )


def _build_tissue_objectives(patient: Patient) -> Iterator[Objective]:
    """Limit tissue dose. `near_targets` may extend beyond the skin, so that a superficial target gets dose."""
    protocol, prescription_gy = patient.protocol, patient.prescription.dose_gy
    max_dose_ratios = [
        limit.max_gy / protocol.prescription.dose_gy
        for limit in protocol.solver.limits
        if limit.max_gy and limit.role == "body"
    ]
    hot_ratio = (1 + min(max_dose_ratios, default=1.14)) / 2
    for role, penalty, dose_ratio in (
        ("body", _HOT_SPOT_PENALTY, hot_ratio),
        ("near_targets", _HOT_SPOT_PENALTY, hot_ratio),
        ("beyond_targets", _SPILL_PENALTY, 0.7),
    ):
        if role in patient.structures and patient.is_structure_available(role):
            volume_ratio = patient.get_shape(role).volume_cc / _REFERENCE_TISSUE_CC
            yield Objective(role, "SquaredOverdosing", penalty * volume_ratio, dose_ratio * prescription_gy)


def _iter_goal_points(patient: Patient) -> Iterator[tuple[ClinicalGoal, float, float]]:
    """Yield each goal that is a point on a DVH of this patient, with that point's dose in Gy and volume in %."""
    for goal in patient.planning_goals:
        is_available = goal.role in patient.structures and patient.is_structure_available(goal.role)
        volume_cc = patient.get_shape(goal.role).volume_cc if is_available else 0
        if volume_cc and (
            point := goal.parsed_metric.get_dvh_point(goal.get_limit(patient.dose_scale), volume_cc)
        ):
            yield goal, *point


def _get_padded_role(patient: Patient, role: str) -> str:
    return f"{role}_padded" if f"{role}_padded" in patient.structures else role
