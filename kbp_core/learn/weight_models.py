"""The weight models of Boutilier et al. (2015), and the balance model, as scikit-learn estimators.

Each fits weights (n, k) to features (n, p), and stores the result in `predictor_`. It uses the features in
`columns` if given, and otherwise selects them in `fit`. So cross-validating a new estimator is nested
cross-validation, and cross-validating `clone_with_fixed_hyperparameters()` is the paper's leave-one-out.

>>> model = LogisticWeights(feature_names=["ov"], target_names=["bladder", "rectum"], columns=["ov"])
>>> model.fit([[0.0], [2.0]], [[0.9, 0.1], [0.1, 0.9]]).predict([[1.0]]).round(3).tolist()
[[0.5, 0.5]]
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import RegressorMixin
from sklearn.cluster import KMeans
from sklearn.utils.validation import check_is_fitted

from kbp_core.errors import InputError
from kbp_core.geometry.grid import FloatArray, IntArray, Mask
from kbp_core.learn import weight_balance, weight_logit, weight_neighbours
from kbp_core.learn.estimator import PredictorEstimator
from kbp_core.learn.weight_neighbours import MAX_NEIGHBOURS, MAX_TRAINING_CASES, NeighbourSearchSpace
from kbp_core.learn.weight_predictors import (
    NEIGHBOUR_KERNELS,
    AnyWeightPredictor,
    AveragePredictor,
    BalancePredictor,
    LogisticPredictor,
    MultinomialPredictor,
    NeighbourKernel,
    NeighbourPredictor,
    compute_log_features,
)
from kbp_core.learn.weight_selection import standardise_features

__all__ = ["AverageWeights", "BalanceWeights", "LogisticWeights", "MultinomialWeights", "NeighbourWeights"]

MAX_FEATURES, MAX_TARGETS = 400, 32
_WEIGHT_TOLERANCE = 1e-9  # smaller weights are a solver's rounding error
_IMPUTATION_ITERATIONS = 100
_ZERO_WEIGHT_SCORE = -100.0  # the score of a target whose weight is 0 in every case

OptionalNames = Sequence[str] | None
VolumeFeatures = Mapping[str, str] | None


@dataclass(kw_only=True, eq=False, repr=False)
class _WeightEstimator(RegressorMixin, PredictorEstimator):
    """The base class of the weight estimators.

    Parameters
    ----------
    feature_names, target_names
        The names of the tables' columns. The defaults are x0, x1, ... and w0, w1, ...
    columns
        The features to use. By default they are selected in `fit`.
    needs
        For each target whose structure may be absent, the feature that holds the structure's volume.
    """

    feature_names: OptionalNames = None
    target_names: OptionalNames = None
    columns: OptionalNames = None
    needs: VolumeFeatures = None
    predictor_: AnyWeightPredictor = field(init=False)

    def fit(self, features: ArrayLike, weights: ArrayLike) -> Self:
        """Fit `predictor_`.

        Parameters
        ----------
        features
            The features (n, p).
        weights
            The weights (n, k). Each row is normalised to sum to 1. With `needs`, NaN marks an absent
            structure.

        Returns
        -------
        Self
            This estimator.

        Raises
        ------
        InputError
            If the shapes or names are inconsistent, a value is not finite, or a row of `weights` is negative
            or zero.
        """
        table, self.feature_names_ = _validate_table(features, self.feature_names, "x", MAX_FEATURES)
        weights = np.asarray(weights, float)
        is_missing = np.isnan(weights) & bool(self.needs)
        fractions, self.target_names_ = _validate_table(
            np.where(is_missing, 0, weights), self.target_names, "w", MAX_TARGETS
        )
        if (
            len(table) != len(fractions)
            or not 1 <= len(table) <= MAX_TRAINING_CASES
            or fractions.shape[1] < 2
        ):
            raise InputError(
                f"Invalid shapes: features {table.shape} and weights {fractions.shape}. "
                f"Expected the same number of rows, 1 to {MAX_TRAINING_CASES}, and at least 2 weights per row."
            )
        if (is_invalid := (fractions.min(axis=1) < -_WEIGHT_TOLERANCE) | (fractions.max(axis=1) <= 0)).any():
            raise InputError(
                f"Invalid weights[{is_invalid.argmax()}] = {weights[is_invalid.argmax()].tolist()}: "
                "each weight must be >= 0, with a positive sum. Remove that case."
            )
        fractions = _impute_weights(fractions.clip(0), is_missing)
        self.n_features_in_ = table.shape[1]
        columns = None if self.columns is None else _find_indices(self.columns, self.feature_names_, "column")
        self.predictor_ = self._fit_predictor(
            table, fractions / fractions.sum(axis=1, keepdims=True), columns
        )
        if self.needs:
            self.predictor_ = self.predictor_.model_copy(update={"needs": dict(self.needs)})
        return self

    def predict(self, features: ArrayLike) -> FloatArray:
        """Predict weights.

        Parameters
        ----------
        features
            The features (n, p), with the same columns as in `fit`.

        Returns
        -------
        FloatArray
            The weights (n, k). Each row sums to 1.

        Raises
        ------
        InputError
            If the column count differs from that in `fit`, or a value is not finite.
        """
        check_is_fitted(self)
        table, _ = _validate_table(features, self.feature_names_, "x", MAX_FEATURES)
        return self.predictor_.predict_table(
            table[:, _find_indices(self.predictor_.features, self.feature_names_, "feature")]
        )

    def _get_hyperparameters(self) -> Mapping[str, Any]:
        selected = self.predictor_.model_dump(include={"kernel", "neighbours"})
        return {"columns": self.predictor_.features, **selected}

    def _fit_predictor(
        self, features: FloatArray, weights: FloatArray, columns: list[int] | None
    ) -> AnyWeightPredictor:
        """Fit to `features` (n, p) and normalised `weights` (n, k). `columns` are indices, or None to select them."""
        return AveragePredictor(targets=self.target_names_, weights=weights.mean(axis=0).tolist())

    def _get_name_fields(self, columns: Sequence[int]) -> dict[str, Any]:
        """Return the `targets` and `features` fields of a predictor that uses `columns`."""
        return {"targets": self.target_names_, "features": [self.feature_names_[c] for c in columns]}


class AverageWeights(_WeightEstimator):
    """Predicts the population average, without any feature."""


@dataclass(kw_only=True, eq=False, repr=False)
class LogisticWeights(_WeightEstimator):
    """Logistic regression of the split between the two `lead` targets (by default the first two).

    The other weights are fixed at their averages, and the lead weights share the remainder. Features are
    selected by Wald's test and AIC. `aic_` and `p_values_` (one per selected feature) describe the fit.
    """

    lead: OptionalNames = None

    def _fit_predictor(
        self, features: FloatArray, weights: FloatArray, columns: list[int] | None
    ) -> AnyWeightPredictor:
        lead = [0, 1] if self.lead is None else sorted(_find_indices(self.lead, self.target_names_, "lead"))
        sums = weights[:, lead].sum(axis=1)
        has_lead_weight = sums > _WEIGHT_TOLERANCE
        if len(lead) != 2 or not has_lead_weight.any():
            raise InputError(
                f"Invalid lead {[self.target_names_[i] for i in lead]}: "
                "expected 2 targets with a positive total weight."
            )
        fractions = weights[has_lead_weight][:, lead[::-1]] / sums[has_lead_weight, None]
        columns, coefficients, self.aic_, self.p_values_ = _fit_logit(
            features[has_lead_weight], fractions, columns
        )
        intercept, *slopes = (coefficients[1] - coefficients[0]).tolist()
        minor = {name: weights[:, i].mean() for i, name in enumerate(self.target_names_) if i not in lead}
        return LogisticPredictor(
            **self._get_name_fields(columns), intercept=intercept, coefficients=tuple(slopes), minor=minor
        )


@dataclass(kw_only=True, eq=False, repr=False)
class MultinomialWeights(_WeightEstimator):
    """Multinomial logistic regression of all weights, relative to the first.

    Features are selected by AIC and by Wald's test of each feature over all equations. `aic_` and `p_values_`
    (one per selected feature) describe the fit. With `dispersed`, both use the dispersion estimated from the
    weights; without it, no feature is significant when there are many small weights.
    """

    dispersed: bool = False

    def _fit_predictor(
        self, features: FloatArray, weights: FloatArray, columns: list[int] | None
    ) -> AnyWeightPredictor:
        columns, coefficients, self.aic_, self.p_values_ = _fit_logit(
            features, weights, columns, self.dispersed
        )
        return MultinomialPredictor(
            **self._get_name_fields(columns),
            intercepts=coefficients[:, 0].tolist(),
            coefficients=coefficients[:, 1:].tolist(),
        )


@dataclass(kw_only=True, eq=False, repr=False)
class NeighbourWeights(_WeightEstimator):
    """3-means clustering of the weights, then weighted nearest neighbours on the standardised features.

    Any of `columns`, `kernel` and `neighbours` (1 to 50) that is None is selected by leave-one-out accuracy,
    `accuracy_`. Ties go to the earlier kernel, then to fewer neighbours. With n cases, at most n - 2
    neighbours vote. Clusters are numbered in descending order of the first weight.
    """

    kernel: NeighbourKernel | None = None
    neighbours: int | None = None

    def _fit_predictor(
        self, features: FloatArray, weights: FloatArray, columns: list[int] | None
    ) -> AnyWeightPredictor:
        search_space = self._build_search_space(len(features))
        clusters = cluster_weights(weights)
        points, _, scales = standardise_features(features)
        if columns is None:
            columns = list(weight_neighbours.select_columns(points, clusters, search_space))
        error_counts = weight_neighbours.count_misclassifications(points[:, columns], clusters, search_space)
        self.accuracy_ = 1 - int(error_counts.min()) / len(points)
        if not points[:, columns].any():  # all cases are equidistant
            return super()._fit_predictor(features, weights, columns)
        kernel_index, count_index = np.unravel_index(error_counts.argmin(), error_counts.shape)
        return NeighbourPredictor(
            **self._get_name_fields(columns),
            kernel=NEIGHBOUR_KERNELS[search_space.kernels[kernel_index]],
            neighbours=int(search_space.neighbours[count_index]),
            scales=scales[columns].tolist(),
            points=features[:, columns].tolist(),
            clusters=clusters.tolist(),
            centroids=tuple(weights[clusters == c].mean(axis=0).tolist() for c in range(clusters.max() + 1)),
        )

    def _build_search_space(self, case_count: int) -> NeighbourSearchSpace:
        """Validate `kernel` and `neighbours`, and return the values to search for `case_count` training cases."""
        if case_count < 3:
            raise InputError(f"Nearest neighbours needs at least 3 cases, got {case_count}.")
        if self.neighbours not in (None, *range(1, MAX_NEIGHBOURS + 1)):
            raise InputError(f"Invalid neighbours = {self.neighbours}: expected 1 to {MAX_NEIGHBOURS}.")
        kernels = _find_indices(
            NEIGHBOUR_KERNELS if self.kernel is None else [self.kernel], NEIGHBOUR_KERNELS, "kernel"
        )
        max_neighbours = min(int(self.neighbours or MAX_NEIGHBOURS), case_count - 2)
        return NeighbourSearchSpace(
            np.array(kernels), np.arange(max_neighbours if self.neighbours else 1, max_neighbours + 1)
        )


@dataclass(kw_only=True, eq=False, repr=False)
class BalanceWeights(_WeightEstimator):
    """A mixture of two typical plans' weights, with a mixing fraction that is logistic in the log features.

    It selects no features, but shrinks their coefficients by a ridge `penalty`. If that is None, it is
    selected by cross-validation and stored in `penalty_`. Features must be positive.
    """

    penalty: float | None = None

    def _get_hyperparameters(self) -> Mapping[str, Any]:
        return {**super()._get_hyperparameters(), "penalty": self.penalty_}

    def _fit_predictor(
        self, features: FloatArray, weights: FloatArray, columns: list[int] | None
    ) -> AnyWeightPredictor:
        columns = list(range(features.shape[1])) if columns is None else columns
        points, means, scales = standardise_features(compute_log_features(features[:, columns]))
        self.penalty_ = self.penalty or weight_balance.select_penalty(points, weights)
        coefficients, endpoints = weight_balance.fit_balance(points, weights, self.penalty_)
        slopes = coefficients[1:] / scales
        return BalancePredictor(
            **self._get_name_fields(columns),
            intercept=coefficients[0] - slopes @ means,
            coefficients=slopes.tolist(),
            ends=(endpoints[0].tolist(), endpoints[1].tolist()),
        )


def cluster_weights(weights: FloatArray) -> IntArray:
    """Assign each row of `weights` (n, k) to one of up to 3 clusters, numbered by descending first weight."""
    weights = weights.round(6)
    kmeans = KMeans(min(3, len(np.unique(weights, axis=0))), n_init=10, tol=0, random_state=0).fit(weights)
    return np.argsort(np.argsort(-kmeans.cluster_centers_[:, 0], kind="stable"))[kmeans.labels_]


def _impute_weights(weights: FloatArray, is_missing: Mask) -> FloatArray:
    """Replace each missing weight by the cohort's mean, and scale the case's other weights to keep a sum of 1."""
    if not is_missing.any():
        return weights
    fractions = weights / weights.sum(axis=1, keepdims=True)
    imputed = fractions
    for _ in range(_IMPUTATION_ITERATIONS):
        missing_weights = is_missing * imputed.mean(axis=0)
        imputed = missing_weights + fractions * (1 - missing_weights.sum(axis=1, keepdims=True))
    return imputed


def _fit_logit(
    features: FloatArray, fractions: FloatArray, columns: list[int] | None, dispersed: bool = False
) -> tuple[list[int], FloatArray, float, FloatArray]:
    """Return the selected columns, coefficients (k, 1 + s) in the features' units, the AIC and the p-values."""
    table, means, scales = standardise_features(features)
    has_weight = fractions.mean(axis=0) > _WEIGHT_TOLERANCE
    if has_weight.sum() == 1:
        return [], np.where(has_weight, 0.0, _ZERO_WEIGHT_SCORE)[:, None], 0.0, np.empty(0)
    dispersion = weight_logit.estimate_dispersion(fractions[:, has_weight]) if dispersed else 1.0
    if columns is None:
        columns = list(weight_logit.select_columns(table, fractions[:, has_weight], dispersion))
    fits = weight_logit.fit_feature_sets(
        table, fractions[:, has_weight], np.array([columns], int), dispersion
    )
    slopes = fits.coefficients[0, :, 1:] / scales[columns]
    unscaled = np.column_stack([fits.coefficients[0, :, 0] - slopes @ means[columns], slopes])
    coefficients = np.zeros((len(has_weight), 1 + len(columns)))  # relative to the first used target
    coefficients[has_weight], coefficients[~has_weight, 0] = unscaled, _ZERO_WEIGHT_SCORE
    return columns, coefficients, float(fits.aic[0]), fits.p_values[0]


def _validate_table(
    values: ArrayLike, names: OptionalNames, prefix: str, max_columns: int
) -> tuple[FloatArray, tuple[str, ...]]:
    """Return `values` as a finite 2-D array, and its column names: `names`, or `prefix` with an index."""
    table = np.asarray(values, float)
    if table.ndim != 2 or table.shape[1] > max_columns:
        raise InputError(
            f"Invalid table shape {table.shape}: expected one row per case, and at most {max_columns} columns."
        )
    names = tuple(f"{prefix}{i}" for i in range(table.shape[1])) if names is None else tuple(names)
    if not len(names) == len(set(names)) == table.shape[1]:
        raise InputError(
            f"Got {len(set(names))} distinct names for {table.shape[1]} columns: expected one name per column."
        )
    if len(non_finite := np.argwhere(~np.isfinite(table))):
        raise InputError(
            f"{names[non_finite[0, 1]]} in row {non_finite[0, 0]} is not finite. Remove that case."
        )
    return table, names


def _find_indices(requested: Sequence[str], names: Sequence[str], parameter: str) -> list[int]:
    """Return the index in `names` of each distinct `requested` name. `parameter` labels the error message."""
    if unknown := [name for name in requested if name not in names]:
        raise InputError(f"Invalid {parameter} {unknown[0]!r}: expected one of {', '.join(names)}.")
    return [names.index(name) for name in dict.fromkeys(requested)]
