"""Cross-validation of estimators, and selection among them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kbp_core.errors import InputError
from kbp_core.geometry.grid import FloatArray, IntArray
from kbp_core.learn.dataset import Estimator, JsonObject, TrainingCase, build_table

FOLD_COUNT = 5
SIGNIFICANCE = 0.05
MAX_LEAVE_ONE_OUT_CASES = 400  # a larger cohort uses ten folds
_CURVE_FRACTIONS = (0.05, 0.1, 0.2, 0.4, 0.7, 1)
_MIN_CURVE_CASES = 6


def fit_estimator(estimator: Estimator, examples: Sequence[TrainingCase]) -> Any:
    """Return a clone of `estimator` fitted to the features and labels that it names in `examples`."""
    from sklearn.base import clone

    features = build_table([example.features for example in examples], estimator.feature_names)
    return clone(estimator).fit(
        features, build_table([example.labels for example in examples], estimator.target_names)
    )


def clone_with_fixed_hyperparameters(estimator: Any) -> Estimator:
    """Return an unfitted clone of a fitted `estimator` that keeps any hyperparameters that it selected."""
    from sklearn.base import clone

    from kbp_core.learn.estimator import PredictorEstimator

    return (
        estimator.clone_with_fixed_hyperparameters()
        if isinstance(estimator, PredictorEstimator)
        else clone(estimator)
    )


def predict_examples(predictor: Any, examples: Sequence[TrainingCase], targets: Sequence[str]) -> FloatArray:
    """Predict (cases, targets) with a stored `predictor`, so that validation tests what the model file holds."""
    return build_table(predictor.predict_cases([example.features for example in examples]), targets)


def assign_folds(regimes: Sequence[int], fold_count: int = FOLD_COUNT) -> IntArray:
    """Assign a fold index to each case, round-robin and stratified by regime.

    A `fold_count` above MAX_LEAVE_ONE_OUT_CASES is replaced by 10.
    """
    return np.argsort(np.argsort(regimes, kind="stable")) % (
        fold_count if fold_count <= MAX_LEAVE_ONE_OUT_CASES else 10
    )


def cross_validate(
    estimator: Estimator, examples: Sequence[TrainingCase], targets: Sequence[str], folds: IntArray
) -> tuple[FloatArray, list[Any]]:
    """Predict each case with a fit to the other folds. Hyperparameters are selected anew in each fold.

    Parameters
    ----------
    estimator
        An unfitted estimator.
    examples, folds
        The cases, and the fold index of each.
    targets
        The names of the values to predict.

    Returns
    -------
    tuple[FloatArray, list[Any]]
        The predictions (cases, targets), and the fitted estimator of each fold.
    """
    predicted, fold_estimators = np.empty((len(examples), len(targets))), []
    for fold in range(folds.max() + 1):
        fold_estimators.append(fit_estimator(estimator, _select_examples(examples, folds != fold)))
        predicted[folds == fold] = predict_examples(
            fold_estimators[-1].predictor_, _select_examples(examples, folds == fold), targets
        )
    return predicted, fold_estimators


def compute_learning_curve(
    fold_estimators: Sequence[Any], examples: Sequence[TrainingCase], targets: Sequence[str], folds: IntArray
) -> dict[int, FloatArray]:
    """Cross-validate on increasing numbers of training cases.

    Parameters
    ----------
    fold_estimators
        The estimators from `cross_validate`, whose hyperparameters are reused.
    examples, targets, folds
        As for `cross_validate`.

    Returns
    -------
    dict[int, FloatArray]
        The predictions (cases, targets) by training set size. Sizes too small for the estimator are omitted.
    """
    max_size = len(examples) - int(np.bincount(folds).max())
    curve: dict[int, FloatArray] = {}
    for size in sorted(
        {max(round(fraction * max_size), min(_MIN_CURVE_CASES, max_size)) for fraction in _CURVE_FRACTIONS}
    ):
        curve[size] = predicted = np.empty((len(examples), len(targets)))
        try:
            for fold, estimator in enumerate(fold_estimators):
                subset_estimator = fit_estimator(
                    clone_with_fixed_hyperparameters(estimator),
                    _select_examples(examples, folds != fold)[:size],
                )
                predicted[folds == fold] = predict_examples(
                    subset_estimator.predictor_, _select_examples(examples, folds == fold), targets
                )
        except InputError:  # too few cases for this estimator
            del curve[size]
    return curve


def summarize_errors(errors: FloatArray, targets: Sequence[str]) -> JsonObject:
    """Compute the median absolute error and the RMSE of each target with finite `errors` (cases, targets)."""
    absolute_errors = {
        name: np.abs(column[np.isfinite(column)]) for name, column in zip(targets, errors.T, strict=True)
    }
    return {
        name: {
            "median": float(np.median(values)),
            "rmse": float(np.sqrt(np.mean(values**2))),
            "cases": len(values),
        }
        for name, values in absolute_errors.items()
        if len(values)
    }


def compute_skill_p_value(losses: FloatArray, baseline_losses: FloatArray) -> float:
    """Return the p-value of a one-sided paired t-test that `losses` are lower than `baseline_losses`."""
    gains = baseline_losses - losses
    if len(gains) < 2 or np.ptp(gains) < 1e-12:
        return 1.0
    from scipy.stats import ttest_rel

    return float(ttest_rel(losses, baseline_losses, alternative="less").pvalue)


def select_method(losses: Mapping[str, FloatArray], baseline: str) -> str:
    """Select the method with the lowest mean loss, if it clearly improves on the baseline.

    Its loss must be significantly lower, or under half of the baseline's. The second criterion accepts a
    large improvement in a cohort too small for the test.

    Parameters
    ----------
    losses
        Each method's loss per case.
    baseline
        The key of the baseline in `losses`.

    Returns
    -------
    str
        The selected key, or `baseline`.
    """
    best_method = min(losses, key=lambda name: losses[name].mean())
    halves_loss = losses[best_method].mean() < losses[baseline].mean() / 2
    return (
        best_method
        if halves_loss or compute_skill_p_value(losses[best_method], losses[baseline]) < SIGNIFICANCE
        else baseline
    )


def _select_examples(examples: Sequence[TrainingCase], mask: np.ndarray) -> list[TrainingCase]:
    return [examples[i] for i in np.flatnonzero(mask).tolist()]
