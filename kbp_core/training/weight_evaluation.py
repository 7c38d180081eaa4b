"""The evaluation of Boutilier et al.: weight errors, and patients' sensitivity."""

from collections.abc import Mapping, Sequence

import numpy as np

from kbp_core.domain.dose import Engine
from kbp_core.geometry.grid import FloatArray
from kbp_core.learn.dataset import JsonObject
from kbp_core.planning.dvh_envelope import compute_dvh_envelope
from kbp_core.planning.replan import Replanner, get_leading_organs
from kbp_core.protocols.patient import Patient
from kbp_core.training.spec import BASELINE, CrossValidationResult

MIN_ENVELOPE_COUNT = 30  # the 10th percentile is unreliable with fewer
_REFERENCE_METHOD = "logistic"


def evaluate_organ_pair(cross_validation: CrossValidationResult, feature_names: Sequence[str]) -> JsonObject:
    """Evaluate a protocol with two leading organs. Sensitivity is predicted from `feature_names`."""
    return evaluate_any_terms(cross_validation) | _evaluate_sensitivity(cross_validation, feature_names)


def evaluate_any_terms(cross_validation: CrossValidationResult) -> JsonObject:
    """Evaluate the weight errors and the gap ratios, for any protocol with terms."""
    labels, gap_ratios = (
        cross_validation.labels,
        [example.metadata["gap_ratio"] for example in cross_validation.examples],
    )
    errors = {
        key: np.abs(predicted - labels)
        for key, predicted in (cross_validation.left_one_out or cross_validation.predicted).items()
    }
    percentiles = np.percentile(gap_ratios, [0, 5, 50, 95, 100]).tolist()
    return {
        "gap_ratio": dict(zip(("least", "p5", "median", "p95", "most"), percentiles, strict=True)),
        "weights": _compare_errors(errors, list(cross_validation.scales)),
    }


def measure_sensitivity(patient: Patient, engine: Engine, arguments: JsonObject) -> JsonObject:
    """Return the area of each leading organ's DVH envelope."""
    organs = get_leading_organs(patient)
    envelope = compute_dvh_envelope(Replanner(patient, engine, organs), quick=True)
    return {role: envelope.compute_area_gy_pct(role) for role in organs}


def _evaluate_sensitivity(
    cross_validation: CrossValidationResult, feature_names: Sequence[str]
) -> JsonObject:
    existing_model = cross_validation.model.reference_model.sensitivity if cross_validation.model else None
    if min(len(cross_validation.examples), cross_validation.max_replanned_count) < MIN_ENVELOPE_COUNT or (
        cross_validation.model and not existing_model
    ):
        return {}
    arguments: list[JsonObject | None] = [
        {} if i < cross_validation.max_replanned_count else None
        for i in range(len(cross_validation.examples))
    ]
    results = cross_validation.cohort.map_cases(measure_sensitivity, arguments, stage="Measuring sensitivity")
    areas_by_index = {i: result for i, result in enumerate(results) if result is not None}
    if len(areas_by_index) < MIN_ENVELOPE_COUNT:
        return {}
    from kbp_core.learn import sensitivity_fit as sensitivity_model

    features, areas = (
        [cross_validation.examples[i].features for i in areas_by_index],
        list(areas_by_index.values()),
    )
    if existing_model:
        return {"sensitivity": sensitivity_model.evaluate_sensitivity_model(existing_model, features, areas)}
    new_model, figures = sensitivity_model.fit_sensitivity_model(feature_names, features, areas)
    return {"sensitivity": figures, "model": {"sensitivity": new_model}}


def _compare_errors(errors: Mapping[str, FloatArray], names: Sequence[str]) -> JsonObject:
    """Summarise `errors` (cases, names) by name and method, with Mann-Whitney tests against two reference methods."""
    summary: JsonObject = {}
    for i, name in enumerate(names):
        sizes = {
            key: values[is_finite, i]
            for key, values in errors.items()
            if (is_finite := np.isfinite(values[:, i])).any()
        }
        summary[name] = {
            key: {
                "median": float(np.median(values)),
                "mean": float(values.mean()),
                "p95": float(np.percentile(values, 95)),
                **{
                    f"p_against_{reference}": _compute_rank_test_p_value(values, sizes[reference])
                    for reference in (BASELINE, _REFERENCE_METHOD)
                    if reference in sizes and key not in (reference, BASELINE)
                },
            }
            for key, values in sizes.items()
        }
    return summary


def _compute_rank_test_p_value(first: FloatArray, second: FloatArray) -> float:
    """Return the two-sided Mann-Whitney p-value, which is 1 for two single values."""
    if len(first) == len(second) == 1:
        return 1.0
    from scipy.stats import mannwhitneyu

    return float(np.nan_to_num(mannwhitneyu(first, second).pvalue, nan=1))
