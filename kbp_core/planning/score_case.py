"""Evaluation of the dose that a case already has."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from kbp_core.case.read import Paths
from kbp_core.diagnostics import Diagnostic, get_notes, get_review_reasons
from kbp_core.domain.case import Case, require_photon_plan
from kbp_core.domain.prescription import Prescription
from kbp_core.errors import InputError, KbpError
from kbp_core.evaluation.scorecard import Scorecard
from kbp_core.learn.dvh_intervals import DvhPredictionInterval
from kbp_core.learn.model_file import Model
from kbp_core.planning.compare import list_organ_roles, list_whole_roles
from kbp_core.planning.options import PlanOptions
from kbp_core.planning.past_dose import describe_dose_mismatch, require_past_dose
from kbp_core.planning.predict import predict
from kbp_core.planning.resolve import load_patient, resolve_case, resolve_model
from kbp_core.planning.score import diagnose_scorecard, normalize_dose, score_dose
from kbp_core.planning.serialization import serialize_diagnostics, serialize_patient
from kbp_core.planning.sparing import OrganSparing, assess_sparing
from kbp_core.protocols.goal_table import read_goal_table
from kbp_core.protocols.named_structures import find_named_structure
from kbp_core.protocols.patient import Patient
from kbp_core.sites.lung.features import check_both_lungs

_MODEL_SCOPE_CODES = ("edge_of_training_range", "patient_in_training_set")  # the notes that bear on DVHs


@dataclass(frozen=True, eq=False)
class ScoredCase:
    """A case's own dose, evaluated against the goals of `patient` and against a model's predicted DVHs.

    Attributes
    ----------
    model
        The model that `predicted_dvhs` and `sparing` come from, or None if they are empty.
    predicted_dvhs
        By role, at the scale of the case's dose.
    sparing
        Each organ's mean dose beside the predicted one.
    """

    patient: Patient
    scorecard: Scorecard
    diagnostics: tuple[Diagnostic, ...]
    model: Model | None = None
    predicted_dvhs: Mapping[str, DvhPredictionInterval] = field(default_factory=dict)
    sparing: tuple[OrganSparing, ...] = ()

    @property
    def flagged_organs(self) -> list[OrganSparing]:
        """The organs that could have been spared more, by descending excess."""
        return sorted(
            (organ for organ in self.sparing if organ.is_flagged), key=lambda organ: -organ.excess_gy
        )

    @property
    def notes(self) -> tuple[str, ...]:
        return get_notes(self.diagnostics)

    @property
    def review_reasons(self) -> tuple[str, ...]:
        return get_review_reasons(self.diagnostics)

    def as_json(self) -> dict[str, Any]:
        """Serialise as `kbp score` prints it."""
        return {
            "site": self.patient.protocol.site,
            **serialize_patient(self.patient),
            **self.scorecard.as_json(),
            "model": self.model.name if self.model else None,
            "sign_off": self.model.get_sign_off().as_json() if self.model else None,
            "sparing": {organ.role: organ.as_json() for organ in self.sparing},
            "predicted_dvhs": {role: interval.as_json() for role, interval in self.predicted_dvhs.items()},
            **serialize_diagnostics(self.diagnostics),
        }


def score_case(case: Paths | Case, options: PlanOptions) -> ScoredCase:
    """Evaluate the dose of `case` against its goals, and against the DVHs of the model of `options` or the protocol.

    A model that cannot predict the case's DVHs gives a diagnostic. `score_goals` has the errors.
    """
    model = resolve_model(options.model) if options.model else None
    scored = score_goals(case, replace(options, model=model))
    try:
        return _add_predicted_dvhs(scored, model)
    except KbpError as error:
        cause = str(error).removeprefix(f"{scored.patient.case.label}: ")
        message = f"Organ sparing is not assessed. {cause[0].upper()}{cause[1:]}"
        diagnostic = Diagnostic("sparing_not_assessed", "review" if model else "note", message)
        return replace(scored, diagnostics=(*scored.diagnostics, diagnostic))


def score_goals(case: Paths | Case, options: PlanOptions) -> ScoredCase:
    """Evaluate the dose of `case` against its goals as it is stored, without normalising it.

    Raises
    ------
    InputError
        The case has no dose, the dose's scale or the prescription is in doubt, or as for `load_patient`.
    """
    case = resolve_case(case, options)
    dose = require_past_dose(case)
    try:
        patient = load_patient(case, options)
    except InputError:
        if (generic_options := _infer_generic_options(case, options)) is None:
            raise
        patient = load_patient(case, generic_options)
    if patient.blocking_diagnostic:
        raise InputError(f"{case.label}: {patient.blocking_diagnostic.message}")
    if not (options.prescription or (case.plan and case.plan.fractions)):
        raise InputError(
            f"{case.label} does not state its fraction count, which decides the limits. "
            f'Give it, as in `prescription="{patient.prescription.dose_gy:g}/{patient.prescription.fractions}"`.'
        )
    dose_doubt = patient.case.dose_doubt
    if dose_doubt and not patient.case.dose_needs_fractions:  # no prescription can confirm its scale
        raise InputError(f"{case.label}: {dose_doubt} Export the whole course's physical dose in Gy.")
    scorecard = score_dose(patient, dose)
    diagnostics = [*patient.diagnostics, *check_lung_goals(patient), *diagnose_scorecard(scorecard)]
    if case.plan and case.plan.fractions not in (None, patient.prescription.fractions):
        message = f"The plan has {case.plan.fractions} fractions, but is judged as {patient.prescription}."
        diagnostics.append(Diagnostic("scored_fractions_differ", "review", message))
    if dose_doubt:
        diagnostics.append(Diagnostic("dose_scale_uncertain", "review", dose_doubt))
    if (dvh := scorecard.dvhs.get(patient.target)) and (mismatch := describe_dose_mismatch(patient, dvh)):
        if dose_doubt:  # one fraction's dose would pass every organ's goal
            raise InputError(f"{case.label}: {mismatch}")
        diagnostics.append(
            Diagnostic("dose_contradicts_prescription", "review", mismatch[0].upper() + mismatch[1:])
        )
    return ScoredCase(patient, scorecard, tuple(diagnostics))


def _add_predicted_dvhs(scored: ScoredCase, requested_model: Model | None) -> ScoredCase:
    """Compare the dose with the predicted DVHs. Raises `KbpError` with the reason if that is not possible."""
    patient, scorecard = scored.patient, scored.scorecard
    model = requested_model or (resolve_model(patient.protocol.model) if patient.protocol.model else None)
    if not (model and model.dvh):
        raise InputError("It needs a `model` that predicts DVHs, such as one trained on your own plans.")
    require_photon_plan(patient.case)
    if any(diagnostic.code == "dose_contradicts_prescription" for diagnostic in scored.diagnostics):
        raise InputError("The dose does not fit the prescription.")
    # The weights are not needed, so the reversed order's inversion is skipped.
    prediction = predict(patient, model.model_copy(update={"reversed": False}))
    model_diagnostics = [
        d for d in prediction.fixed_diagnostics if d.code in _MODEL_SCOPE_CODES or d.needs_review
    ]
    model_diagnostics = [
        d for d in model_diagnostics if d not in scored.diagnostics and d.code != "model_sign_off_void"
    ]
    reasons = " ".join(get_review_reasons(model_diagnostics))
    if reasons and not requested_model:
        raise InputError(f"The protocol's model '{model.name}' does not apply. {reasons}")
    organ_roles, bands = list_organ_roles(patient), prediction.bands
    roles = [
        role
        for role in list_whole_roles(patient, scorecard)
        if role in bands and (bands[role].is_target or role in organ_roles)
    ]
    if not roles:
        raise InputError(f"The model '{model.name}' predicts no DVH for these targets and whole structures.")
    # The model learnt from normalised doses, where the protocol normalises.
    factor = normalize_dose(patient, require_past_dose(patient.case))[1]
    intervals = {role: _scale_interval(bands[role], 1 / factor) for role in roles}
    prescription_gy = patient.prescription.dose_gy / factor
    means_gy = {role: scorecard.dvhs[role].mean_gy for role in roles if not intervals[role].is_target}
    sparing = assess_sparing(model, means_gy, intervals, prescription_gy)
    result = replace(scored, model=model, predicted_dvhs=intervals, sparing=sparing)
    flagged_roles = {organ.role for organ in result.flagged_organs}
    shortfalls = model.dvh.describe_shortfalls(intervals, scorecard.dvhs, prescription_gy)
    diagnostics = (
        *scored.diagnostics,
        *(Diagnostic("organ_could_be_spared", "review", o.format_message()) for o in result.flagged_organs),
        *(
            Diagnostic("dvh_worse_than_predicted", "review", message)
            for role, message in shortfalls.items()
            if role not in flagged_roles
        ),
        *model_diagnostics,
        *model.diagnostics,
    )
    return replace(result, diagnostics=diagnostics)


def _scale_interval(interval: DvhPredictionInterval, factor: float) -> DvhPredictionInterval:
    return replace(
        interval,
        dose_gy=factor * interval.dose_gy,
        low_gy=factor * interval.low_gy,
        high_gy=factor * interval.high_gy,
        metrics={name: factor * dose_gy for name, dose_gy in interval.metrics.items()},
    )


def check_lung_goals(patient: Patient) -> list[Diagnostic]:
    """Check that goals on the lungs are evaluated on both lungs.

    Parameters
    ----------
    patient
        The patient, of any site.

    Returns
    -------
    list[Diagnostic]
        A review reason if a lung protocol has such goals and the case has contours of one lung only.

    Raises
    ------
    InputError
        If no structure, or only one side's, is matched as the lungs.
    """
    has_lung_goal = "lungs" in patient.structures and any(goal.role == "lungs" for goal in patient.goals)
    return check_both_lungs(patient) if patient.protocol.site == "lung" and has_lung_goal else []


def _infer_generic_options(case: Case, options: PlanOptions) -> PlanOptions | None:
    """Return options with the structure of the highest coverage goal as the target, if only `goals` is given."""
    if not options.goals or options.targets or options.site or options.protocol or options.model:
        return None
    prescription, plan = options.parse_prescription(), case.plan
    if prescription is None and plan and plan.prescription_gy and plan.fractions:
        prescription = Prescription(round(plan.prescription_gy, 2), plan.fractions)
    if prescription is None:
        raise InputError(f'{case.label} states no course. Give it, as in `prescription="50/5"`.')
    rows = [
        row
        for row in read_goal_table(Path(options.goals)).rows
        if row.goal.is_coverage and find_named_structure(case.structures, row.structure)
    ]
    if not rows:
        return None
    row = max(rows, key=lambda row: row.goal.to_physical(prescription).get_dose_gy(1))
    return replace(options, prescription=prescription, targets={row.structure: prescription.dose_gy})
