"""The errors of a cohort's predicted values."""

from collections.abc import Mapping, Sequence

import numpy as np

from kbp_core.geometry.grid import FloatArray
from kbp_core.learn import validation
from kbp_core.learn.dataset import JsonObject
from kbp_core.learn.model_file import Model
from kbp_core.training.dvh_validation import DvhValidationResult
from kbp_core.training.spec import BASELINE, REVERSED, CrossValidationResult, TrainingSpec


def compute_losses(
    spec: TrainingSpec, predicted: Mapping[str, FloatArray], labels: FloatArray
) -> dict[str, FloatArray]:
    """Return each method's loss for each case, with NaN where the method has no prediction."""
    return {
        key: np.where(
            np.isfinite(predictions).any(axis=1),
            spec.compute_losses(predictions - labels, predicted[BASELINE] - labels),
            np.nan,
        )
        for key, predictions in predicted.items()
    }


def compute_figures(cross_validation: CrossValidationResult, losses: Mapping[str, FloatArray]) -> JsonObject:
    """Return each method's errors and skill, which contain no case names."""
    targets, labels, methods = list(cross_validation.scales), cross_validation.labels, dict[str, JsonObject]()
    for key, predicted in cross_validation.predicted.items():
        method_losses, baseline_losses = (losses[name][np.isfinite(losses[key])] for name in (key, BASELINE))
        methods[key] = {
            "features": [] if key == REVERSED else list(cross_validation.predictors[key].features),
            "loss": float(method_losses.mean() / (baseline_losses.mean() or 1)),
            "p_value": validation.compute_skill_p_value(method_losses, baseline_losses),
            "errors": validation.summarize_errors(predicted - labels, targets),
        }
        if key in cross_validation.left_one_out:
            methods[key]["leave_one_out"] = validation.summarize_errors(
                cross_validation.left_one_out[key] - labels, targets
            )
    compared = np.isfinite(losses[cross_validation.chosen])
    return {
        "cases": len(labels),
        "chosen": cross_validation.chosen,
        "has_skill": methods[cross_validation.chosen]["p_value"] < validation.SIGNIFICANCE,
        "errors": methods[cross_validation.chosen]["errors"],
        "baseline_errors": validation.summarize_errors(
            (cross_validation.predicted[BASELINE] - labels)[compared], targets
        ),
        "methods": methods,
    }


def compute_coverage(model: Model, cross_validation: CrossValidationResult) -> dict[str, float]:
    """Return the fraction of the labels that lie in their prediction intervals, by target."""
    is_covered: dict[str, list[bool]] = {}
    for example, row in zip(
        cross_validation.examples,
        convert_to_dicts(cross_validation.predicted["model"], list(cross_validation.scales)),
        strict=True,
    ):
        values = {name: value for name, value in row.items() if np.isfinite(value)}
        for name, (low, high) in model.predict_intervals(example.features, values).items():
            if name in example.labels:
                is_covered.setdefault(name, []).append(low <= example.labels[name] <= high)
    return {name: float(np.mean(inside)) for name, inside in is_covered.items()}


def convert_to_dicts(rows: FloatArray, names: Sequence[str]) -> list[dict[str, float]]:
    """Convert `rows` (cases, names) to one mapping for each case."""
    return [dict(zip(names, row, strict=True)) for row in rows.tolist()]


def collect_organ_errors_gy(dvhs: DvhValidationResult) -> dict[str, list[float | None]]:
    """Return each organ's actual minus held-out mean dose, case by case. None marks a case without that organ."""
    layout = dvhs.model.layout
    return {
        role: [
            round(case[role].metrics["mean_gy"] - case[role].interval.metrics["mean_gy"], 2)
            if role in case
            else None
            for case in dvhs.comparisons.values()
        ]
        for role in layout.roles
        if role not in layout.targets
    }
