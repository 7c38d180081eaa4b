"""Fitting of DVH envelope areas to anatomy, and evaluation of how well it detects insensitive patients."""

from collections.abc import Mapping, Sequence

import numpy as np
from sklearn.linear_model import RidgeCV
from sklearn.metrics import roc_auc_score

from kbp_core.geometry.grid import FloatArray
from kbp_core.learn.dataset import JsonObject, build_table
from kbp_core.learn.sensitivity import EnvelopeAreaRegression, SensitivityModel, SensitivityPrediction
from kbp_core.learn.validation import assign_folds
from kbp_core.learn.weight_predictors import compute_log_features
from kbp_core.learn.weight_selection import standardise_features

INSENSITIVE_PERCENTILE = 10

NamedRows = Sequence[Mapping[str, float]]


def fit_sensitivity_model(
    names: Sequence[str], features: NamedRows, areas_gy_pct: NamedRows
) -> tuple[SensitivityModel, JsonObject]:
    """Fit a regression of the envelope area for each organ, and cross-validate it.

    Parameters
    ----------
    names
        The features to use.
    features, areas_gy_pct
        For each case, its features by name and its envelope areas by role.

    Returns
    -------
    tuple[SensitivityModel, Json]
        The model fitted to all cases, and its cross-validated statistics.
    """
    organs = list(areas_gy_pct[0])
    log_features, areas = (
        compute_log_features(build_table(features, names)),
        build_table(areas_gy_pct, organs),
    )
    thresholds = np.percentile(areas, INSENSITIVE_PERCENTILE, axis=0)

    def fit_rows(rows: np.ndarray) -> SensitivityModel:
        regressions = {
            role: _fit_area_regression(log_features[rows], areas[rows, i], thresholds[i])
            for i, role in enumerate(organs)
        }
        return SensitivityModel(features=tuple(names), organs=regressions)

    folds = assign_folds([0] * len(areas))
    fold_models = [fit_rows(folds != fold) for fold in range(folds.max() + 1)]
    model = fit_rows(folds >= 0)
    return model, _compute_statistics(
        model, [fold_models[f].predict(row) for f, row in zip(folds, features, strict=True)], areas_gy_pct
    )


def evaluate_sensitivity_model(
    model: SensitivityModel, features: NamedRows, areas_gy_pct: NamedRows
) -> JsonObject:
    """Compute the statistics of `fit_sensitivity_model` for an existing `model` on new cases."""
    return _compute_statistics(model, [model.predict(row) for row in features], areas_gy_pct)


def _fit_area_regression(
    log_features: FloatArray, areas_gy_pct: FloatArray, threshold_gy_pct: float
) -> EnvelopeAreaRegression:
    """Fit one organ's log areas (n,) to `log_features` (n, p) by ridge regression."""
    points, means, scales = standardise_features(log_features)
    ridge = RidgeCV(np.logspace(-2, 3, 11)).fit(points, compute_log_features(areas_gy_pct))
    slopes = ridge.coef_ / scales
    return EnvelopeAreaRegression(
        intercept=ridge.intercept_ - slopes @ means,
        coefficients=slopes.tolist(),
        log_sd=max(np.sqrt(-ridge.best_score_), 1e-3),  # of the leave-one-out errors
        insensitive_below_gy_pct=max(threshold_gy_pct, 1e-3),
    )


def _compute_statistics(
    model: SensitivityModel,
    predictions: Sequence[Mapping[str, SensitivityPrediction]],
    areas_gy_pct: NamedRows,
) -> JsonObject:
    """Compute the insensitive fraction for each organ and for "either", and the AUC if both classes occur."""
    organs = list(model.organs)
    areas = build_table(areas_gy_pct, organs)
    is_insensitive = areas < [regression.insensitive_below_gy_pct for regression in model.organs.values()]
    probabilities = np.array(
        [[prediction[role].insensitive_probability for role in organs] for prediction in predictions]
    )
    columns = {role: (is_insensitive[:, i], probabilities[:, i]) for i, role in enumerate(organs)}
    columns["either"] = np.logical_or.reduce(is_insensitive, axis=1), 1 - np.prod(1 - probabilities, axis=1)
    classes = {
        name: {
            "share": float(truth.mean()),
            "auc": float(roc_auc_score(truth, probability)) if 0 < truth.mean() < 1 else None,
        }
        for name, (truth, probability) in columns.items()
    }
    medians = dict(zip(organs, np.median(areas, axis=0).tolist(), strict=True))
    return {"cases": len(areas), "median_area_gy_pct": medians, "insensitive": classes}
