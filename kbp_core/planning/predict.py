"""Prediction of starting objectives from a patient's anatomy. Only the reversed order calculates dose."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from typing import Any, NamedTuple, Self

from kbp_core.diagnostics import Diagnostic, get_notes, get_review_reasons
from kbp_core.domain.case import Arc, Structure
from kbp_core.domain.objectives import Objective
from kbp_core.domain.setup import Setup
from kbp_core.errors import InputError
from kbp_core.evaluation.dvh import Dvh
from kbp_core.learn.dvh_intervals import DvhPredictionInterval
from kbp_core.learn.model_file import Model
from kbp_core.learn.reference import FeatureRangeCheck, SimilarCase
from kbp_core.learn.sensitivity import SensitivityPrediction
from kbp_core.learn.targets import COVERAGE, PredictionInterval
from kbp_core.planning.autoplan.template import GoalObjectives, Tuning
from kbp_core.planning.dvh_prediction import describe_target_mismatch, predict_dvh_intervals
from kbp_core.planning.goal_objectives import (
    build_goal_setup,
    build_protocol_setup,
    derive_goal_objectives,
    is_goal_driven,
    sum_organ_weights,
)
from kbp_core.planning.model_checks import (
    check_feature_ranges,
    check_resolution,
    diagnose_feature_ranges,
    diagnose_model_scope,
    diagnose_sensitivity,
    diagnose_training_overlap,
    remove_repeated_messages,
)
from kbp_core.planning.model_values import adapt_intervals, find_similar_cases, invert_predicted_dvhs
from kbp_core.planning.predicted_sparing import add_predicted_sparing
from kbp_core.planning.serialization import (
    serialize_diagnostics,
    serialize_helper_rules,
    serialize_objectives,
    serialize_patient,
)
from kbp_core.protocols.patient import Patient
from kbp_core.sites.registry import get_site
from kbp_core.sites.site import PredictedValues, Site


class ProblemOverrides(NamedTuple):
    """Replacements for what the site builds from a prediction's values. None keeps the site's."""

    objectives: tuple[Objective, ...] | None = None
    gantry_deg: tuple[float, ...] | None = None
    isocenter_mm: tuple[float, float, float] | None = None
    accepts_truncation: bool = False  # whether `objectives` are valid even if the anatomy is truncated


@dataclass(frozen=True, eq=False)
class Prediction:
    """A model's output for one patient, with any edits.

    Attributes
    ----------
    suggested, values
        The model's values, and the current values after any edits.
    fixed_diagnostics
        The diagnostics that depend on neither `values` nor the resolution. `diagnostics` has all of them.
    intervals
        By value name, the interval that holds 90 % of the clinic's own values.
    sensitivity
        By organ, how much its dose is expected to depend on the weights.
    aim_low
        The names of the values whose objectives use the lower bound of their interval, unless they are edited.
    tuning
        What planning to the goals has changed in the objectives. A plan's own prediction has it.
    uses_protocol_objectives
        Whether the objectives are the protocol's even if it is goal-driven, as with the linear program.
    follows_predicted_dvhs
        Whether `bands` direct the sparing, if the objectives follow from the goals.
    predict_dvh_intervals
        The cached function behind `bands`.
    """

    patient: Patient
    model: Model
    features: Mapping[str, float]
    suggested: PredictedValues
    values: PredictedValues
    fixed_diagnostics: tuple[Diagnostic, ...] = ()
    intervals: Mapping[str, PredictionInterval] = field(default_factory=dict)
    feature_ranges: Mapping[str, FeatureRangeCheck] = field(default_factory=dict)
    similar_cases: tuple[SimilarCase, ...] = ()
    sensitivity: Mapping[str, SensitivityPrediction] = field(default_factory=dict)
    aim_low: frozenset[str] = frozenset()
    tuning: Tuning = field(default_factory=Tuning)
    uses_protocol_objectives: bool = False
    follows_predicted_dvhs: bool = False
    predict_dvh_intervals: Callable[[], Mapping[str, DvhPredictionInterval]] = field(default=dict, repr=False)

    def get_overrides(self) -> ProblemOverrides:
        """Return no overrides. A subclass redefines this to supply its own objectives or beams."""
        return ProblemOverrides()

    @property
    def site(self) -> Site:
        return get_site(self.patient.protocol)

    @property
    def arc(self) -> Arc | None:
        """The arc of the current values, if the site predicts one."""
        return Arc(self.values["start_deg"], self.values["stop_deg"]) if "start_deg" in self.values else None

    @property
    def bands(self) -> Mapping[str, DvhPredictionInterval]:
        """The predicted DVHs by role, if the model has any. The first access takes about a second."""
        return self.predict_dvh_intervals()

    def compare_with_dvh_intervals(self, dvhs: Mapping[str, Dvh]) -> dict[str, str]:
        """Return a message for each role whose DVH in `dvhs` is worse than predicted."""
        if not (dvh_model := self.model.dvh):
            return {}
        return dvh_model.describe_shortfalls(self.bands, dvhs, self.patient.prescription.dose_gy)

    def serialize_dvh_intervals(self) -> dict[str, Any]:
        return {"predicted_dvhs": {role: interval.as_json() for role, interval in self.bands.items()}}

    @property
    def truncation_message(self) -> str:
        """Why truncated anatomy invalidates the unedited values, or "". If set, there are no objectives."""
        roles = self.patient.truncated_feature_roles
        if not roles or self._has_edits() or self.get_overrides().accepts_truncation:
            return ""
        names = ", ".join(f"'{self.patient.contoured_structures[role].name}'" for role in roles)
        return (
            f"The model needs the whole of {names}, which the scan truncates, so its values are not valid. "
            "No objectives are written until you add the missing slices, or set the values with "
            '`values={"NAME": VALUE}`.'
        )

    def _has_edits(self) -> bool:
        """Return whether a value differs from the suggested one by more than rounding."""
        return any(map(self._is_edited, self.values))

    def _is_edited(self, name: str) -> bool:
        return (
            abs(self.values[name] - self.suggested[name])
            > 0.99 * 10 ** -self.site.get_quantity(name).decimals
        )

    @property
    def diagnostics(self) -> tuple[Diagnostic, ...]:
        """The review reasons, then the notes. Each message occurs once."""
        patient, truncation = self.patient, self.truncation_message
        site_diagnostics = self.site.check_values(patient, self.values)
        diagnostics = (
            *(d for d in self.fixed_diagnostics if d.needs_review),
            *([Diagnostic("prediction_on_truncated_anatomy", "blocking", truncation)] if truncation else []),
            *(d for d in site_diagnostics if d.needs_review),
            *(d for d in self.fixed_diagnostics if d in patient.diagnostics),
            *site_diagnostics,
            *self.fixed_diagnostics,
            *check_resolution(patient, self.model),
        )
        return remove_repeated_messages(diagnostics)

    @property
    def fixed_review_reasons(self) -> tuple[str, ...]:
        """The review reasons that no edit changes."""
        return get_review_reasons(self.fixed_diagnostics)

    @property
    def review_reasons(self) -> tuple[str, ...]:
        return get_review_reasons(self.diagnostics)

    @property
    def needs_review(self) -> bool:
        return bool(self.review_reasons)

    @property
    def notes(self) -> tuple[str, ...]:
        return get_notes(self.diagnostics)

    @property
    def objective_values(self) -> dict[str, float]:
        """The values that objectives are built from: `values` after `aim_low`, and any predicted metrics."""
        values = dict(self.values)
        for name in self.aim_low & self.intervals.keys():
            if values[name] == self.suggested[name]:
                values[name] = self.intervals[name].low
        if self.model.reversed:
            from kbp_core.planning.reverse import extract_predicted_metrics

            values |= extract_predicted_metrics(self.patient, self.bands)
        return values

    @property
    def objectives(self) -> tuple[Objective, ...]:
        """matRad's stock objectives. There are none while a diagnostic is blocking."""
        if self.patient.blocking_diagnostic or self.truncation_message:
            return ()
        return self._create_objectives(self.get_overrides())

    @cached_property
    def is_goal_driven(self) -> bool:
        """Whether the objectives follow from the goals, and are not the protocol's own."""
        return not self.uses_protocol_objectives and is_goal_driven(self.patient.protocol)

    @cached_property
    def goal_objectives(self) -> GoalObjectives:
        """The objectives by goal. If the protocol's own are used, those of the goals only supplement them."""
        values = self.objective_values
        edited_names = {  # raising one weight lowers the others, which does not set them
            name
            for name in filter(self._is_edited, self.values)
            if name not in self.patient.protocol.solver.terms or self.values[name] > self.suggested[name]
        }
        own_objectives = () if self.is_goal_driven else self._build_protocol_objectives()
        template = derive_goal_objectives(self.patient, values, edited_names, own_objectives)
        if not self._uses_predicted_dvhs():
            return template
        changes = {name: value - self.suggested[name] for name, value in self.values.items()}
        return add_predicted_sparing(template, self.bands, sum_organ_weights(self.patient.protocol, changes))

    def _uses_predicted_dvhs(self) -> bool:
        return self.follows_predicted_dvhs and self.is_goal_driven and not self.patient.blocking_diagnostic

    @property
    def structures(self) -> Mapping[str, Structure]:
        """The patient's structures by role, with the helper structures of `objectives`."""
        if not self._has_helper_structures():
            return self.patient.structures
        return {**self.goal_objectives.structures, **self.patient.structures}

    def _has_helper_structures(self) -> bool:
        if self.patient.blocking_diagnostic or self.get_overrides().objectives is not None:
            return False
        return self.is_goal_driven or bool(self.tuning.adjustments)

    def _create_objectives(self, overrides: ProblemOverrides) -> tuple[Objective, ...]:
        if overrides.objectives is not None:
            return overrides.objectives
        if not self._has_helper_structures():
            return self._build_protocol_objectives()
        template = self.goal_objectives
        return template.build_objectives(template.get_adjustments(self.tuning), self.tuning.sparing_scale)

    def _build_protocol_objectives(self) -> tuple[Objective, ...]:
        objectives = self.site.build_objectives(self.patient, self.objective_values)
        return scale_penalties(objectives, {o.role: 1 for o in objectives})  # rounds them

    def edited(self, edits: PredictedValues) -> Self:
        """Return a copy with the values in `edits` replaced. Other weights are rescaled, so that the sum stays 1.

        Its `suggested` is unchanged. Raises `InputError` if a name is unknown, or a value is out of range.
        """
        return replace(self, values=self.site.apply_edits(self.values, edits))

    def replace_resolution(
        self,
        *,
        beamlet_mm: float | None = None,
        grid_mm: float | None = None,
        arc_step_deg: float | None = None,
    ) -> Self:
        """Return a copy to be planned at another resolution. None keeps the current value."""
        patient = self.patient.replace_resolution(
            beamlet_mm=beamlet_mm, grid_mm=grid_mm, arc_step_deg=arc_step_deg
        )
        return replace(self, patient=patient)

    def build_setup(self) -> Setup:
        """Build an engine's input. Raises `InputError` if a diagnostic is blocking or the case is unfit for dose."""
        patient = self.patient
        overrides = ProblemOverrides(objectives=()) if patient.blocking_diagnostic else self.get_overrides()
        objectives = self._create_objectives(overrides)
        gantry_deg = overrides.gantry_deg or self.site.get_gantry_angles_deg(patient, self.values)
        # Errors that no edit can fix, such as a target beyond the CT, take precedence over the truncation.
        if self.is_goal_driven:
            setup = build_goal_setup(patient, gantry_deg, objectives, self.structures)
        else:
            setup = build_protocol_setup(patient, gantry_deg, objectives, self.structures)
        if self.truncation_message:
            raise InputError(f"{patient.case.label}: {self.truncation_message}")
        if overrides.isocenter_mm:
            return replace(setup, beams=replace(setup.beams, isocenter_mm=overrides.isocenter_mm))
        return setup

    def as_json(self) -> dict[str, Any]:
        """Serialise as `kbp predict` prints it."""
        patient = self.patient
        return {
            "site": patient.protocol.site,
            "model": self.model.name,
            "reversed": self.model.reversed,
            "sign_off": self.model.get_sign_off().as_json(),
            **serialize_patient(patient),
            "features": dict.fromkeys(self.features)
            if patient.truncated_feature_roles
            else dict(self.features),
            **self.site.serialize_values(self.values),
            "suggested": self.site.serialize_values(self.suggested),
            "intervals": {name: interval.as_json() for name, interval in self.intervals.items()},
            "interval_coverage": COVERAGE,
            "feature_ranges": {name: check.as_json() for name, check in self.feature_ranges.items()},
            "similar_cases": [case.as_json() for case in self.similar_cases],
            "sensitivity": {role: prediction.as_json() for role, prediction in self.sensitivity.items()},
            **(self.serialize_dvh_intervals() if self.model.reversed or self._uses_predicted_dvhs() else {}),
            "follows_predicted_dvhs": self._uses_predicted_dvhs(),
            "objectives": serialize_objectives(self.structures, self.objectives),
            "goal_driven": self.is_goal_driven,
            "helper_structures": serialize_helper_rules(
                self.goal_objectives.helper_rules if self.objectives and self._has_helper_structures() else {}
            ),
            "tuning": self.tuning.as_json(),
            **serialize_diagnostics(self.diagnostics),
        }


def scale_penalties(
    objectives: Iterable[Objective], multipliers: Mapping[str, float]
) -> tuple[Objective, ...]:
    """Multiply the penalties of the roles in `multipliers`, and round those to four significant digits."""
    return tuple(
        replace(objective, penalty=float(f"{objective.penalty * multipliers[objective.role]:.4g}"))
        if objective.role in multipliers
        else objective
        for objective in objectives
    )


def predict(patient: Patient, model: Model) -> Prediction:
    """Predict the values that a patient's objectives and beams are built from.

    Parameters
    ----------
    patient
        The case, matched to a protocol.
    model
        A model of the protocol's site.

    Returns
    -------
    Prediction
        The values, with their intervals and diagnostics.

    Raises
    ------
    InputError
        If `model` is for another site, or predicts no weight for one of the protocol's terms.
    """
    protocol, is_truncated = patient.protocol, bool(patient.truncated_feature_roles)
    if model.site != protocol.site:
        raise InputError(
            f"The model '{model.name}' is for the site {model.site}, not {protocol.site}. Choose another `model`."
        )
    dvh_model = model.dvh
    if dvh_model and (is_truncated or describe_target_mismatch(patient, dvh_model.layout)):
        dvh_model = None
    if patient.blocking_diagnostic or not dvh_model:  # there is no linear problem, or nothing to invert
        model = model.select_order(reverse=False)
    site = get_site(protocol)
    features = site.compute_features(patient)
    model_values = model.predictor.predict(features)
    values = site.adapt_to_patient(patient, model_values)
    predict_dvhs = cache(partial(predict_dvh_intervals, patient, dvh_model, values)) if dvh_model else dict
    inversion_notes: list[Diagnostic] = []
    if model.reversed:
        model_values, inversion_notes = invert_predicted_dvhs(patient, model, predict_dvhs())
        values = site.adapt_to_patient(patient, model_values)
    if missing_terms := [name for name in protocol.solver.terms if name not in values]:
        raise InputError(
            f"The model '{model.name}' predicts no weight for the protocol's term '{missing_terms[0]}'."
        )
    feature_ranges = {} if is_truncated else check_feature_ranges(model, features)
    similar_cases = () if is_truncated else find_similar_cases(patient, model, features, model_values)
    sensitivity_model = None if is_truncated else model.reference_model.sensitivity
    sensitivity = sensitivity_model.predict(features) if sensitivity_model else {}
    diagnostics = (
        *patient.diagnostics,
        *diagnose_model_scope(patient, model),
        *model.diagnostics,
        *inversion_notes,
        *diagnose_training_overlap(patient, similar_cases),
        *diagnose_feature_ranges(feature_ranges),
        *diagnose_sensitivity(sensitivity),
    )
    return Prediction(
        patient,
        model,
        features,
        suggested=values,
        values=values,
        fixed_diagnostics=diagnostics,
        intervals=adapt_intervals(patient, model_values, model.predict_intervals(features, model_values)),
        feature_ranges=feature_ranges,
        similar_cases=similar_cases,
        sensitivity=sensitivity,
        aim_low=frozenset(name for name, target in model.targets.items() if target.aim_low),
        follows_predicted_dvhs=bool(dvh_model) and patient.is_structure_available("body"),
        predict_dvh_intervals=predict_dvhs,
    )
