"""matRad objectives from a protocol's objective templates."""

from kbp_core.domain.objectives import Objective
from kbp_core.evaluation.metrics import IndexMetric
from kbp_core.protocols.entries import ObjectiveTemplate
from kbp_core.protocols.patient import Patient
from kbp_core.sites.site import PredictedValues

# A penalty only approaches its aim, so the objective for the median dose aims beyond the goal.
_MEDIAN_DOSE_RATIO, _MEDIAN_VOLUME_PCT = 1.01, 60.0


def build_template_objectives(patient: Patient, values: PredictedValues) -> tuple[Objective, ...]:
    """Instantiate the protocol's templates for the patient's structures and prescription, and `values`."""
    candidates = (
        _build_objective(template, patient, values)
        for template in patient.protocol.scale_objectives(patient.prescription)
        if template.role in patient.structures
        and (patient.is_structure_available(template.role) or not template.by_volume)
    )
    objectives = [objective for objective in candidates if objective.penalty > 0]
    return (*objectives, *_create_prescription_objectives(patient, objectives))


def _create_prescription_objectives(patient: Patient, objectives: list[Objective]) -> list[Objective]:
    """Return the objective that meets `patient.prescription_goal`, if there is that goal and no normalisation."""
    if (goal := patient.prescription_goal) is None or patient.protocol.scoring.normalize_pct is not None:
        return []
    penalty = max((o.penalty for o in objectives if o.role in patient.protocol.structures.targets), default=0)
    dose_gy = round(_MEDIAN_DOSE_RATIO * patient.prescription.dose_gy, 2)
    return [Objective(goal.role, "MinDVH", penalty, dose_gy, _MEDIAN_VOLUME_PCT)] if penalty else []


def _build_objective(template: ObjectiveTemplate, patient: Patient, values: PredictedValues) -> Objective:
    scale = patient.dose_scale
    penalty = template.penalty * (values[template.weight] ** template.power if template.weight else 1)
    dose_gy, volume_pct = template.dose_gy, template.volume_pct
    if template.goal:
        goal = next(goal for goal in patient.planning_goals if goal.name == template.goal)
        metric, limit = goal.parsed_metric, goal.get_limit(scale)
        dose_gy = metric.get_objective_dose_gy(limit, patient.prescription.dose_gy) or 0.0
        if isinstance(metric, IndexMetric) and metric.isodose_fraction:
            volume_pct = float(f"{min(100 * limit / _get_volume_ratio(patient, template.role), 99):.3g}")
        dose_gy = max(dose_gy - template.margin_gy, 0)
        if template.yields and patient.describe_goal_conflict(goal):
            penalty = 0
    elif template.kind in ("SquaredOverdosing", "MaxDVH") and not (template.predicted and volume_pct):
        source = patient.protocol.get_stated_prescription("objectives")
        dose_gy = patient.limit_organ_dose_gy(template.role, dose_gy, source)
    if template.predicted and template.predicted in values:
        predicted = values[template.predicted]
        if template.kind == "MeanDose":
            penalty /= predicted
        elif volume_pct is not None:
            volume_pct = round(min(predicted, volume_pct), 2)
        else:
            dose_gy = min(predicted, dose_gy) if template.goal or template.dose_gy else predicted
    elif template.predicted and not (template.goal or template.dose_gy or template.kind == "MeanDose"):
        penalty = 0  # it has no dose to fall back on
    if template.by_volume and penalty:
        penalty *= _get_volume_ratio(patient, template.role)
    return Objective(template.role, template.kind, float(f"{penalty:.4g}"), round(dose_gy, 2), volume_pct)


def _get_volume_ratio(patient: Patient, role: str) -> float:
    """Return the ratio of a structure's volume to the target's."""
    return patient.get_shape(role).volume_cc / patient.get_shape(patient.target).volume_cc
