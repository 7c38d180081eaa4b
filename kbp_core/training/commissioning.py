"""Commissioning by plans: held-out cases are planned as users plan them, and compared with their past plans."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from kbp_core.diagnostics import Diagnostic
from kbp_core.evaluation.comparison import PlanComparison, PlanSummary, summarize_comparisons
from kbp_core.learn.dataset import JsonObject, TrainingCase
from kbp_core.learn.dvh_intervals import DvhPredictionInterval
from kbp_core.learn.model_file import Model, read_model, write_model
from kbp_core.learn.sign_off import Verdict
from kbp_core.planning.options import PlanOptions
from kbp_core.planning.predict import Prediction, predict
from kbp_core.protocols.patient import Patient
from kbp_core.training.acceptance import (
    AcceptanceCriteria,
    CriterionResult,
    PlannedCase,
    decide_verdict,
    evaluate_criteria,
    format_goal_name,
)
from kbp_core.training.dvh_validation import DvhValidationResult
from kbp_core.training.executor import CaseFunction
from kbp_core.training.spec import CrossValidationResult

_STAGE = "Planning held-out cases"
_MAX_SAME_CASE_DISTANCE = 1e-3  # in standard deviations; it covers the rounding of stored features


@dataclass(frozen=True, eq=False)
class CommissioningResult:
    """Held-out cases' automatic plans beside their past plans, and the verdict.

    Attributes
    ----------
    model_sha256
        The digest of the commissioned model.
    criteria
        What the verdict is decided by.
    cases
        By entry name, the worst first: by lost goals, then by the largest rise of an organ's mean dose.
    failures
        By entry name, why a case could not be planned.
    methods
        The distinct descriptions of how the cases were planned.
    """

    model_sha256: str
    criteria: AcceptanceCriteria
    cases: Mapping[str, PlannedCase]
    failures: Mapping[str, str]
    methods: tuple[str, ...] = ()

    @cached_property
    def summary(self) -> JsonObject:
        """The paired statistics, with the past plans first and the automatic plans second."""
        return summarize_comparisons([case.comparison for case in self.cases.values()])

    @cached_property
    def criterion_results(self) -> list[CriterionResult]:
        return evaluate_criteria(self.criteria, list(self.cases.values()), self.summary, len(self.failures))

    @property
    def verdict(self) -> Verdict:
        return decide_verdict(self.criterion_results)

    @property
    def diagnostics(self) -> tuple[Diagnostic, ...]:
        labels = "; ".join(result.label for result in self.criterion_results if result.status == self.verdict)
        if self.verdict == "failed":
            return (Diagnostic("commissioning_failed", "review", f"Commissioning failed: {labels}."),)
        if self.verdict == "incomplete":
            cause = labels if self.cases else "no held-out case was planned"
            return (
                Diagnostic("commissioning_incomplete", "review", f"Commissioning is incomplete: {cause}."),
            )
        return ()

    def serialize_evidence(self) -> JsonObject:
        """Return what a sign-off records. It names no case."""
        return {
            "model_sha256": self.model_sha256,
            "verdict": self.verdict,
            "cases": len(self.cases),
            "criteria": self.criteria.model_dump(mode="json", exclude_none=True),
        }

    def as_json(self) -> JsonObject:
        """Serialise as the JSON key `commissioning`."""
        return {
            **self.summary,
            **self.serialize_evidence(),
            "checks": [result.as_json() for result in self.criterion_results],
            "methods": list(self.methods),
            "plans": [
                {
                    "case": name,
                    "worse": case.is_worse(self.criteria),
                    "lost_goals": [format_goal_name(pair.first) for pair in case.comparison.lost_goals],
                    **case.comparison.as_json(),
                }
                for name, case in self.cases.items()
            ],
            "unplanned": [{"case": name, "reason": reason} for name, reason in self.failures.items()],
        }


def commission_model(
    model: Model,
    cross_validation: CrossValidationResult,
    dvhs: DvhValidationResult | None,
    *,
    plan_case: CaseFunction,
    options: PlanOptions,
    criteria: AcceptanceCriteria,
) -> CommissioningResult:
    """Plan up to `cross_validation.max_replanned_count` cases, each from a prediction that has not seen it.

    Parameters
    ----------
    model
        The trained or validated model.
    cross_validation, dvhs
        Its results. After training they supply each case's held-out values and DVHs. A validation skips the
        cases that the model was trained on.
    plan_case
        Plans the prediction of `predict_held_out_case`. It returns nothing for a case without a dose, else
        `past` and `automatic` (each a `PlanSummary`), `organ_roles`, `target_roles` and `method`.
    options
        The goals, the resolution and the method of the plans.
    criteria
        The acceptance criteria.

    Returns
    -------
    CommissioningResult
        The comparisons and the verdict.
    """
    executor, digest = cross_validation.cohort.executor, model.compute_digest()
    held_out = _collect_held_out_predictions(model, cross_validation, dvhs)
    if not (executor and held_out):
        return CommissioningResult(digest, criteria, {}, {})
    if cross_validation.model is None:  # without its date, a later run finds the cached plans
        model = model.model_copy(update={"provenance": None})
    model_path = executor.directory / "models" / f"{model.compute_digest()}.json"
    write_model(model_path, model)
    shared_arguments = {"model": str(model_path), "options": options.as_json("method", "delivery")}
    arguments = {name: shared_arguments | {"held_out": value} for name, value in held_out.items()}
    try:
        results = executor.run_cases(plan_case, arguments, stage=_STAGE, plan_options=options)
    finally:
        model_path.unlink(missing_ok=True)
    values = {result.name: result.value for result in results if result.ok and result.value}
    cases = {
        name: PlannedCase(
            PlanComparison(PlanSummary.from_json(value["past"]), PlanSummary.from_json(value["automatic"])),
            value["organ_roles"],
            value["target_roles"],
        )
        for name, value in values.items()
    }
    return CommissioningResult(
        digest,
        criteria,
        dict(sorted(cases.items(), key=lambda item: _rank_case(item[1]), reverse=True)),
        {r.name: executor.redact_reason(r.name, r.reason) for r in results if not r.ok},
        tuple(dict.fromkeys(value["method"] for value in values.values())),
    )


def is_training_case(model: Model, example: TrainingCase) -> bool:
    """Return whether `model` learnt from `example`. Its features identify it even if other roles are matched."""
    if model.reference is None:
        return False
    return example.pseudonym in model.reference.cases or any(
        case.distance < _MAX_SAME_CASE_DISTANCE
        for case in model.reference.find_similar_cases(example.features, 1)
    )


def predict_held_out_case(patient: Patient, arguments: JsonObject) -> Prediction:
    """Predict as users do, but with the held-out values and DVHs in `arguments`, if it has any."""
    model, held_out = _read_cached_model(Path(arguments["model"])), arguments["held_out"]
    if not held_out:
        return predict(patient, model)
    predictor = SimpleNamespace(
        features=model.predictor.features,
        predict=lambda features: model.predictor.predict(features) | held_out["values"],
    )
    prediction = predict(patient, model.model_copy(update={"predictor": predictor, "reversed": False}))
    prediction = replace(prediction, model=model)
    if not held_out["dvhs"]:  # the DVH part did not learn from this case
        return prediction
    intervals = {role: DvhPredictionInterval.from_json(content) for role, content in held_out["dvhs"].items()}
    return replace(prediction, predict_dvh_intervals=lambda: intervals)


_read_cached_model = lru_cache(maxsize=1)(read_model)  # the file is named by its digest


def _collect_held_out_predictions(
    model: Model, cross_validation: CrossValidationResult, dvhs: DvhValidationResult | None
) -> dict[str, JsonObject | None]:
    """Select the cases to plan. By entry name, return what replaces the model's own prediction, or None."""
    examples, count = cross_validation.examples, cross_validation.max_replanned_count
    if cross_validation.model:
        return dict.fromkeys([e.entry for e in examples if not is_training_case(model, e)][:count])
    predictions: dict[str, JsonObject | None] = {}
    for example, row in zip(examples, cross_validation.predicted[cross_validation.chosen], strict=True):
        if len(predictions) < count and np.isfinite(row).any():
            # Rounded, so that a refit's last digits do not invalidate the cache.
            values = zip(cross_validation.scales, row.round(5).tolist(), strict=True)
            intervals = dvhs.intervals.get(example.entry, {}) if dvhs else {}
            predictions[example.entry] = {
                "values": {name: value for name, value in values if np.isfinite(value)},
                "dvhs": {role: interval.as_json() for role, interval in intervals.items()},
            }
    return predictions


def _rank_case(case: PlannedCase) -> tuple[int, float]:
    return len(case.comparison.lost_goals), case.find_largest_organ_increase()[0]
