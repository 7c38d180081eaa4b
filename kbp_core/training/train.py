"""Fits a model to a labelled cohort, or validates a model against one."""

import datetime
import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from kbp_core import __version__
from kbp_core.diagnostics import Diagnostic, get_notes
from kbp_core.domain.prescription import Prescription
from kbp_core.errors import InputError
from kbp_core.geometry.grid import FloatArray
from kbp_core.hashing import hash_json
from kbp_core.learn import validation
from kbp_core.learn.dataset import JsonObject, build_table
from kbp_core.learn.model_file import Model, Provenance
from kbp_core.learn.reference import ReferenceCohort, get_regime
from kbp_core.learn.targets import calibrate_target
from kbp_core.planning.model_checks import check_feature_ranges, check_training_settings
from kbp_core.planning.model_protocol import dump_model_protocol
from kbp_core.progress import Progress, ignore_progress
from kbp_core.protocols.schema import Protocol
from kbp_core.training import dvh_validation
from kbp_core.training.cohort import Cohort
from kbp_core.training.commissioning import is_training_case
from kbp_core.training.figures import (
    collect_organ_errors_gy,
    compute_coverage,
    compute_figures,
    compute_losses,
    convert_to_dicts,
)
from kbp_core.training.outliers import find_outliers
from kbp_core.training.registry import get_training_spec
from kbp_core.training.result import TrainingResult
from kbp_core.training.spec import BASELINE, REVERSED, CrossValidationResult, TrainingSpec

_SMALL_COHORT_SIZE = 30
_DEFAULT_REPLANNED_COUNT = 100


def resolve_replanned_count(protocol: Protocol, count: int | None) -> int:
    """Return `count`, or the site's default, which is lower for the reversed order because it is much slower."""
    if count is not None:
        return count
    is_reversed = get_training_spec(protocol).default_method == REVERSED
    return dvh_validation.MIN_INVERTED_CASES if is_reversed else _DEFAULT_REPLANNED_COUNT


def check_training_method(protocol: Protocol, method: str | None) -> None:
    """Raise `InputError` unless `method` is None or one of the methods for `protocol`."""
    spec = get_training_spec(protocol)
    methods = [
        *spec.create_estimators([], list(spec.get_scales(protocol))),
        *[REVERSED] * bool(protocol.solver.terms),
    ]
    if method not in (None, *methods):
        raise InputError(f"There is no method '{method}'. Choose from: {', '.join(methods)}.")


def train(
    cohort: Cohort,
    *,
    name: str,
    description: str = "",
    method: str | None = None,
    max_replanned_count: int = 0,
    progress: Progress = ignore_progress,
) -> TrainingResult:
    """Cross-validate the site's candidate estimators, and build a model from the selected one.

    Parameters
    ----------
    cohort
        The labelled cases.
    name
        The model's name.
    description
        One line about the model. By default it states the method and the case count.
    method
        The method to keep. By default the site's, or else the best in nested cross-validation.
    max_replanned_count
        The maximum number of cases that the evaluation and the commissioning may plan.
    progress
        Receives the stage and the completed fraction.

    Returns
    -------
    TrainingResult
        The model with its cross-validation results.

    Raises
    ------
    InputError
        If `method` is unknown, or cannot be fitted to this cohort.
    """
    check_training_method(cohort.protocol, method)
    spec, examples = get_training_spec(cohort.protocol), cohort.examples
    scales = {
        n: s for n, s in spec.get_scales(cohort.protocol).items() if any(n in e.labels for e in examples)
    }
    targets, features = list(scales), list(dict.fromkeys(n for example in examples for n in example.features))
    labels = build_table([example.labels for example in examples], targets)
    regimes = [get_regime(example.features, spec.regime) for example in examples]
    folds = validation.assign_folds(regimes)
    # Estimators receive all targets, so that they can reject a cohort that lacks a required one.
    candidates = spec.create_estimators(features, list(spec.get_scales(cohort.protocol)))

    predicted, fold_fits, left_one_out, predictors = {}, {}, {}, {}
    for index, (key, estimator) in enumerate(candidates.items()):
        progress("Fitting models", index / len(candidates))
        predicted[key], fold_fits[key] = validation.cross_validate(estimator, examples, targets, folds)
        fitted_estimator = validation.fit_estimator(estimator, examples)
        predictors[key], leave_one_out_folds = (
            fitted_estimator.predictor_,
            validation.assign_folds(regimes, len(examples)),
        )
        left_one_out[key] = validation.cross_validate(
            validation.clone_with_fixed_hyperparameters(fitted_estimator),
            examples,
            targets,
            leave_one_out_folds,
        )[0]
    chosen = method or spec.default_method
    direct_method = (
        chosen
        if chosen in candidates
        else validation.select_method(compute_losses(spec, predicted, labels), BASELINE)
    )
    dvhs = dvh_validation.train_dvh_model(
        cohort, convert_to_dicts(predicted[direct_method], targets), progress
    )
    if chosen == REVERSED and (dvhs or method):
        predicted[REVERSED] = _predict_reversed_weights(cohort, dvhs, targets, max_replanned_count)
        predictors[REVERSED] = predictors[direct_method]
    else:
        chosen = direct_method
    losses = compute_losses(spec, predicted, labels)
    cross_validation = CrossValidationResult(
        cohort, scales, predicted, left_one_out, predictors, chosen, max_replanned_count
    )

    site_figures = dict(spec.evaluate(cross_validation))
    model_fields = site_figures.pop("model", {})
    figures = compute_figures(cross_validation, losses) | {
        "direct": direct_method,
        "site_figures": site_figures,
    }
    figures |= dvhs.compute_figures() if dvhs else {}
    figures |= {"organ_errors_gy": collect_organ_errors_gy(dvhs)} if dvhs else {}
    curve = validation.compute_learning_curve(fold_fits[direct_method], examples, targets, folds)
    figures["learning_curve"] = [
        {"cases": size, "errors": validation.summarize_errors(curve_predictions - labels, targets)}
        for size, curve_predictions in curve.items()
    ]
    kind = {0: "past", len(examples): "simulated"}.get(cohort.simulated_count, "simulated and other")
    quality_diagnostics = check_model_quality(cohort, figures)
    model = Model(
        format=1,
        name=name,
        site=cohort.protocol.site,
        description=description or f"The {chosen} model, fitted to {len(examples)} {kind} plans.",
        notes=get_notes(quality_diagnostics),
        note_codes={diagnostic.message: diagnostic.code for diagnostic in quality_diagnostics},
        predictor=predictors[chosen],
        provenance=_create_provenance(cohort),
        settings=cohort.settings,
        protocol=dump_model_protocol(cohort.protocol),
        targets={
            target: calibrate_target(scales[target], labels[:, i], predicted[chosen][:, i], regimes)
            for i, target in enumerate(targets)
        },
        baseline=predictors[BASELINE],
        validation=_round_floats(figures),
        reference=_create_reference_cohort(spec, cross_validation),
        reversed=chosen == REVERSED,
        dvh=dvhs.model if dvhs else None,
        **model_fields,
    )
    no_dvh_message = "Too few cases have a usable dose, so the model predicts no DVHs."
    dvh_diagnostics = dvhs.diagnostics if dvhs else [Diagnostic("no_dvh_model", "note", no_dvh_message)]
    diagnostics = (*quality_diagnostics, *cohort.diagnostics, *dvh_diagnostics)
    outliers = find_outliers(model, cross_validation, losses[chosen], dvhs)
    return TrainingResult(model, cohort, cross_validation, figures, outliers, diagnostics, dvhs)


def _predict_reversed_weights(
    cohort: Cohort, dvhs: dvh_validation.DvhValidationResult | None, names: Sequence[str], max_count: int
) -> FloatArray:
    weights = dvh_validation.compute_reversed_weights(cohort, dvhs, names, max_count) if dvhs else np.empty(0)
    if not np.isfinite(weights).any():
        failures = " ".join(diagnostic.message for diagnostic in cohort.diagnostics[:3])
        raise InputError(
            f"No case's predicted DVHs could be inverted. {failures} Fix those cases, or choose another `method`."
        )
    return weights


def validate(model: Model, cohort: Cohort, *, max_replanned_count: int = 0) -> TrainingResult:
    """Score a model, and the average of its training cohort, on a cohort.

    Parameters
    ----------
    model
        The model under test.
    cohort
        The labelled cases.
    max_replanned_count
        The maximum number of cases that the evaluation and the commissioning may plan.

    Returns
    -------
    TrainingResult
        The model with its results on `cohort`.

    Raises
    ------
    InputError
        If `model` has no baseline.
    """
    spec, examples = get_training_spec(cohort.protocol), cohort.examples
    if model.baseline is None:
        raise InputError(f"The model '{model.name}' holds no baseline. Give a file made by kbp train.")
    scales, predictors = (
        spec.get_scales(cohort.protocol),
        {BASELINE: model.baseline, "model": model.predictor},
    )
    predicted = {
        key: validation.predict_examples(predictor, examples, list(scales))
        for key, predictor in predictors.items()
    }
    dvhs = (
        dvh_validation.validate_dvh_model(
            model.dvh, cohort, convert_to_dicts(predicted["model"], list(scales))
        )
        if model.dvh
        else None
    )
    if model.reversed:
        try:
            predicted["model"] = _predict_reversed_weights(cohort, dvhs, list(scales), max_replanned_count)
        except InputError:  # the DVH figures remain valid
            model = model.select_order(reverse=False)
            message = "No predicted DVHs could be inverted, so the weights are the direct method's."
            cohort.diagnostics.append(Diagnostic("reversed_order_failed", "note", message))
    cross_validation = CrossValidationResult(
        cohort, scales, predicted, {}, predictors, "model", max_replanned_count, model
    )
    losses, site_figures = (
        compute_losses(spec, predicted, cross_validation.labels),
        dict(spec.evaluate(cross_validation)),
    )
    figures = compute_figures(cross_validation, losses) | {
        "site_figures": site_figures,
        "coverage": compute_coverage(model, cross_validation),
    }
    figures |= dvhs.compute_figures() if dvhs else {}
    range_checks = (check_feature_ranges(model, example.features).values() for example in examples)
    figures["outside_range"] = sum(
        any(check.status == "outside" for check in checks) for checks in range_checks
    )
    figures["seen_in_training"] = seen_count = sum(is_training_case(model, example) for example in examples)
    prescription = Prescription(cohort.settings.dose_gy, cohort.settings.fractions)
    diagnostics = [
        Diagnostic("training_settings_differ", "review", message)
        for message in check_training_settings(model, cohort.protocol, prescription)
    ]
    keys = ("engine", "beamlet_mm", "grid_mm", "density")
    if model.settings and (
        changed_keys := [k for k in keys if getattr(model.settings, k) != getattr(cohort.settings, k)]
    ):
        message = f"The labels were made with another {', '.join(changed_keys)} than the model's."
        diagnostics.append(Diagnostic("label_settings_differ", "note", message))
    if seen_count:
        message = f"The model was trained on {seen_count} of these {len(examples)} cases, so its errors are optimistic."
        diagnostics.append(Diagnostic("validation_overlaps_training", "note", message))
    outliers = find_outliers(model, cross_validation, losses["model"], dvhs)
    diagnostics += [*model.diagnostics, *cohort.diagnostics, *(dvhs.diagnostics if dvhs else ())]
    return TrainingResult(model, cohort, cross_validation, figures, outliers, tuple(diagnostics), dvhs)


def check_model_quality(cohort: Cohort, figures: JsonObject) -> list[Diagnostic]:
    """Return the notes that a model trained on `cohort`, with these `figures`, stores in its file."""
    case_count, diagnostics = len(cohort.examples), []
    if cohort.simulated_count:
        message = (
            f"The model learnt from {cohort.simulated_count} simulated patients and a simulated planner, "
            "not from a clinic."
        )
        diagnostics.append(Diagnostic("simulated_cohort", "note", message))
    if case_count < _SMALL_COHORT_SIZE:
        message = f"The model learnt from only {case_count} cases, so its intervals and its range are rough."
        diagnostics.append(Diagnostic("small_cohort", "note", message))
    if not figures["has_skill"]:
        message = {
            BASELINE: "No model beat the cohort's average in cross-validation, so every patient gets that average.",
            REVERSED: "In cross-validation, the model's weights did not clearly beat the past plans' average weights.",
        }.get(figures["chosen"], "In cross-validation, this model did not clearly beat the cohort's average.")
        diagnostics.append(Diagnostic("model_no_skill", "note", message))
    if figures.get("dvh_score_gy", 0) >= figures.get("baseline_dvh_score_gy", np.inf):
        message = "In cross-validation, the model's DVHs were no nearer the past plans' than each structure's median."
        diagnostics.append(Diagnostic("dvh_model_no_skill", "note", message))
    return diagnostics


def _create_provenance(cohort: Cohort) -> Provenance:
    data = _round_floats([[example.pseudonym, dict(example.labels)] for example in cohort.examples])
    return Provenance(
        software=f"matrad-kbp {__version__}",
        date=datetime.date.today().isoformat(),
        cases=len(cohort.examples),
        excluded=len(cohort.excluded),
        cohort_sha256=hash_json(data),
    )


def _create_reference_cohort(spec: TrainingSpec, cross_validation: CrossValidationResult) -> ReferenceCohort:
    feature_names = [
        *([spec.regime] if spec.regime else []),
        *spec.monitored_features,
        *cross_validation.predictors[cross_validation.chosen].features,
    ]
    names = tuple(
        n
        for n in dict.fromkeys(feature_names)
        if any(n in example.features for example in cross_validation.examples)
    )
    cases = {
        example.pseudonym: _round_floats(
            [*map(example.features.get, names), *map(example.labels.get, cross_validation.scales)]
        )
        for example in cross_validation.examples
    }
    return ReferenceCohort(
        features=names, targets=tuple(cross_validation.scales), regime=spec.regime, cases=cases
    )


def _round_floats(content: Any) -> Any:
    """Round every float in `content` to five significant digits, to keep the model file small."""
    return json.loads(json.dumps(content), parse_float=lambda text: float(f"{float(text):.5g}"))
