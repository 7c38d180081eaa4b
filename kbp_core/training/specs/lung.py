"""The lung's training spec: arc angles and doses as labels, and the candidate estimators."""

from collections.abc import Sequence

import numpy as np

from kbp_core.diagnostics import Diagnostic
from kbp_core.domain import arc_angles
from kbp_core.domain.dose import Engine
from kbp_core.errors import InputError
from kbp_core.evaluation.dvh import compute_dvh
from kbp_core.geometry.grid import FloatArray, Image
from kbp_core.learn.dataset import Estimator, JsonObject
from kbp_core.learn.lung_predictors import ANGLE_TARGETS, LUNG_DOSE_TARGETS, MIN_TARGET_VALUE
from kbp_core.learn.targets import TargetScale
from kbp_core.planning.past_dose import get_validated_past_dose
from kbp_core.planning.score import MAX_OUTSIDE_PCT, normalize_dose
from kbp_core.protocols.patient import Patient
from kbp_core.protocols.schema import Protocol
from kbp_core.sites.lung.features import PAPER_FEATURES, SERIAL_ORGANS, SIDE_FEATURE
from kbp_core.sites.lung.site import MODEL_DOSE_GY, ROLE_BY_MAXIMUM
from kbp_core.training.spec import BASELINE, CrossValidationResult, Labels, TrainingSpec

_EXPOSURE_FEATURES = ("lung_shadow", "lung_shadow_low", "lung_shadow_high")
_INPUTS_BY_TARGET = {
    **dict.fromkeys(ANGLE_TARGETS, ("lateral", "posterior", "v_ptv")),
    **dict.fromkeys(LUNG_DOSE_TARGETS, (*_EXPOSURE_FEATURES, "v_ptv", "v_lung", "lateral", "posterior")),
    **{name: (f"{role}_shadow", f"{role}_gap", "v_ptv") for name, role in ROLE_BY_MAXIMUM.items()},
}
_LOG_FEATURES = (*_EXPOSURE_FEATURES, "v_ptv", "v_lung", *(f"{role}_shadow" for role in SERIAL_ORGANS))


def extract_arc_labels(patient: Patient) -> tuple[dict[str, float], list[Diagnostic]]:
    """Return the signed end angles of the treated sector, or no labels and a diagnostic with the reason."""
    plan = patient.case.plan
    if plan and plan.arc and not plan.irregularities:
        return dict(zip(ANGLE_TARGETS, arc_angles.get_signed_ends_deg(plan.arc), strict=True)), []
    reason = ", ".join(plan.irregularities if plan else ()) or "no beams"
    return {}, [Diagnostic("arc_label_missing", "note", f"Left out of arc training: {reason}.")]


def extract_dose_labels(patient: Patient) -> tuple[dict[str, float], list[Diagnostic]]:
    """Return the normalised lung doses and serial organ maxima, with a diagnostic for each omitted value."""
    dose = normalize_dose(patient, get_validated_past_dose(patient, ["lungs"]))[0]
    dose = Image(dose.grid, dose.values * (MODEL_DOSE_GY / patient.prescription.dose_gy))
    lungs = compute_dvh(patient.get_shape("lungs"), dose)
    if lungs is None:
        raise InputError(
            f"{patient.case.label}: nothing is left of the lungs without the target. Check both."
        )
    values, diagnostics = {name: lungs.metric(name) for name in LUNG_DOSE_TARGETS}, []
    for name, role in ROLE_BY_MAXIMUM.items():
        if role in patient.contoured_structures:
            curve = compute_dvh(patient.get_shape(role), dose)
            if curve and curve.outside_pct <= MAX_OUTSIDE_PCT:
                values[name] = curve.metric("max_gy")
            else:
                structure_name = patient.contoured_structures[role].name
                message = f"The dose grid cuts off '{structure_name}', so its maximum is left out."
                diagnostics.append(Diagnostic("maximum_label_missing", "note", message))
    return {name: max(float(value), MIN_TARGET_VALUE) for name, value in values.items()}, diagnostics


class LungTrainingSpec(TrainingSpec):
    beamlet_mm, grid_mm = 5.0, 3.0  # labels need no dose calculation; the plans that are compared do
    regime = SIDE_FEATURE
    monitored_features = ("v_ptv", "v_lung", "v_heart", "d_pl", "d_ph", "lateral", "posterior")
    choices = (
        "Angles are unwrapped at 180°, which the gantry cannot pass.",
        "A fan's sector is all but its largest gap. Irregular beams, sectors through 180°, several isocentres, "
        "couch angles and other positions than head first and supine give no arc.",
        "Lung volume and centre are those of both lungs together. Signed features are the PTV less the organ.",
        "Lung dose is for both lungs minus the GTV or ITV where one is drawn, else minus the PTV.",
        "Doses are normalised so that the protocol's share of the PTV gets 50 Gy, whatever was prescribed.",
        "The support vector regression has C = 1 and gamma = 1 / features, on standardised features and targets.",
    )

    def get_scales(self, protocol: Protocol) -> dict[str, TargetScale]:
        return {
            **dict.fromkeys(
                ANGLE_TARGETS,
                TargetScale(least=-arc_angles.GANTRY_LIMIT_DEG, most=arc_angles.GANTRY_LIMIT_DEG),
            ),
            **{
                n: TargetScale(link="log", most=100 if n.endswith("pct") else None, aim_low=True)
                for n in LUNG_DOSE_TARGETS
            },
            **dict.fromkeys(ROLE_BY_MAXIMUM, TargetScale(link="root", aim_low=True)),
        }

    def label_case(self, patient: Patient, engine: Engine) -> Labels:
        arc, arc_diagnostics = extract_arc_labels(patient)
        if arc and patient.case.dose is None:
            note = Diagnostic("dose_labels_missing", "note", "There is no dose, so only the arc is learnt.")
            return Labels(arc, {}, (note,))
        doses, dose_diagnostics = extract_dose_labels(patient)
        return Labels(arc | doses, {}, (*arc_diagnostics, *dose_diagnostics))

    def create_estimators(self, features: Sequence[str], targets: Sequence[str]) -> dict[str, Estimator]:
        from kbp_core.learn.lung_estimators import MirroredGaussianProcess, SideAverageEstimator, SvrEstimator

        paper_targets = [*ANGLE_TARGETS, *LUNG_DOSE_TARGETS]
        return {
            BASELINE: SideAverageEstimator([SIDE_FEATURE], targets, side=SIDE_FEATURE),
            "mirrored": MirroredGaussianProcess(
                features, targets, side=SIDE_FEATURE, inputs=_INPUTS_BY_TARGET, log_features=_LOG_FEATURES
            ),
            "svr": SvrEstimator(
                [SIDE_FEATURE, *PAPER_FEATURES],
                paper_targets,
                side=SIDE_FEATURE,
                inputs=dict.fromkeys(paper_targets, PAPER_FEATURES),
            ),
        }

    def compute_losses(self, errors: FloatArray, baseline_errors: FloatArray) -> FloatArray:
        """Use the baseline's error for each target that a method does not predict."""
        return super().compute_losses(np.where(np.isnan(errors), baseline_errors, errors), baseline_errors)

    def evaluate(self, cross_validation: CrossValidationResult) -> JsonObject:
        """Correlate the paper's features with its targets (Spearman)."""
        from kbp_core.learn.lung_estimators import compute_spearman

        labels = dict(zip(cross_validation.scales, cross_validation.labels.T, strict=True))
        return {
            "spearman": {
                name: {
                    target: compute_spearman(cross_validation.get_feature(name), labels[target])
                    for target in (*ANGLE_TARGETS, *LUNG_DOSE_TARGETS)
                }
                for name in PAPER_FEATURES
            },
        }
