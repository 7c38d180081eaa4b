"""Neural network, radial basis, linear and tree regressors, stored as JSON and evaluated without scikit-learn."""

import base64
import math
from collections.abc import Callable
from itertools import pairwise
from typing import Literal, Self

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field, NonNegativeInt, model_validator

from kbp_core.geometry.grid import FloatArray, IntArray
from kbp_core.records import Record

_HIDDEN_SIZES, _BATCH_SIZE, _LEARNING_RATE, _WEIGHT_DECAY = (64, 64), 384, 4e-3, 0.3
_MAX_DEPTH, _MIN_LEAF_SIZE = 4, 10
_MAX_CENTRES, _RBF_GAMMA = 300, 0.6
_RIDGE_PENALTIES = (1e5, 250, 60, 15, 4, 1, 0.25, 0.06)  # the first one leaves a constant
# Labels are clipped at this multiple of their median magnitude, so that an outlier has a bounded effect.
_RBF_LABEL_LIMIT, _LINEAR_LABEL_LIMIT = 2, 3

BatchSampler = Callable[[np.random.Generator, int], tuple[FloatArray, FloatArray]]
"""Samples the given number of float32 rows, and returns them with their labels."""


class PackedArray(Record):
    """An array as base64 of its little-endian bytes, which is several times smaller and faster than a list."""

    dtype: Literal["<f2", "<f4", "<i2"]
    shape: tuple[NonNegativeInt, ...]
    base64: str = Field(repr=False)

    @classmethod
    def from_array(cls, values: ArrayLike, dtype: Literal["<f2", "<f4", "<i2"] = "<f4") -> Self:
        """Encode `values` with the given `dtype`."""
        array = np.asarray(values, dtype)
        return cls(dtype=dtype, shape=array.shape, base64=base64.b64encode(array.tobytes()).decode())

    @model_validator(mode="after")
    def _check_finite(self) -> Self:
        if not np.isfinite(self.array).all():
            raise ValueError("the array contains NaN or an infinite value")
        return self

    @property
    def array(self) -> FloatArray:
        return np.frombuffer(base64.b64decode(self.base64, validate=True), self.dtype).reshape(self.shape)


class FeatureScaler(Record):
    """Standardises columns, after clipping them to the training range so that nothing is extrapolated."""

    rows: PackedArray  # (4, columns): minimum, maximum, mean and standard deviation

    @classmethod
    def fit(cls, table: FloatArray) -> Self:
        """Fit the scaler to `table` (rows, columns)."""
        table = table.astype(np.float32)
        std = table.std(axis=0, dtype=float)
        return cls(
            rows=PackedArray.from_array(
                [table.min(axis=0), table.max(axis=0), table.mean(axis=0, dtype=float), std + 1e-3]
            )
        )

    def __call__(self, table: FloatArray) -> FloatArray:
        """Standardise `table` (rows, columns), limited to 6 standard deviations."""
        minimum, maximum, mean, std = self.rows.array
        return ((table.astype(np.float32).clip(minimum, maximum) - mean) / std).clip(-6, 6)


class MlpRegressor(Record):
    """A multilayer perceptron with ReLU activations and one output. Each layer's last row is its bias."""

    layers: tuple[PackedArray, ...] = Field(min_length=1)

    def __call__(self, table: FloatArray) -> FloatArray:
        """Predict values (rows,) for `table` (rows, columns)."""
        layers = [layer.array.astype(np.float32) for layer in self.layers]
        return _compute_activations(layers, table)[-1][:, 0]

    @classmethod
    def fit(cls, sample_batch: BatchSampler, column_count: int, *, steps: int, seed: int) -> Self:
        """Fit by AdamW on the Huber loss, which scikit-learn's network lacks: that one is slower and less accurate.

        Parameters
        ----------
        sample_batch
            The source of training batches.
        column_count
            The number of input columns.
        steps
            The number of batches to train on.
        seed
            The seed for the initial weights and the batches.

        Returns
        -------
        Self
            The fitted network, with float16 weights.
        """
        rng = np.random.default_rng(seed)
        layers = [
            np.r_[rng.normal(0, inputs**-0.5, (inputs, outputs)), np.zeros((1, outputs))].astype(np.float32)
            for inputs, outputs in pairwise((column_count, *_HIDDEN_SIZES, 1))
        ]
        layers[-1] *= 0.1
        first_moments, second_moments = ([np.zeros_like(layer) for layer in layers] for _ in range(2))
        for step in range(1, steps + 1):
            table, labels = sample_batch(rng, _BATCH_SIZE)
            *inputs, predictions = _compute_activations(layers, table)
            output_gradient = ((predictions - labels[:, None]) / 0.05).clip(-1, 1) / _BATCH_SIZE
            rate = _LEARNING_RATE * min(1, step / 50) * (1 - step / steps)
            corrected_rate = rate * math.sqrt(1 - 0.99**step) / (1 - 0.9**step)
            for i in reversed(range(len(layers))):
                gradient = np.vstack([inputs[i].T @ output_gradient, output_gradient.sum(axis=0)])
                if i:
                    output_gradient = np.dot(output_gradient, layers[i][:-1].T) * (inputs[i] > 0)
                # The epsilons keep an inactive unit's moments from becoming subnormal, which is slow.
                first_moments[i] += 0.1 * (gradient + 1e-20 - first_moments[i])
                second_moments[i] += 0.01 * (gradient**2 + 1e-12 - second_moments[i])
                layers[i] -= (
                    corrected_rate * first_moments[i] / np.sqrt(second_moments[i])
                    + rate * _WEIGHT_DECAY * layers[i]
                )
        return cls(layers=tuple(PackedArray.from_array(layer, "<f2") for layer in layers))


def _compute_activations(layers: list[FloatArray], table: FloatArray) -> list[FloatArray]:
    """Return the input of each layer, followed by the network's output (rows, 1)."""
    activations = [table]
    for layer in layers:
        values = activations[-1] @ layer[:-1]
        values += layer[-1]
        activations.append(values if layer is layers[-1] else np.maximum(values, 0, out=values))
    return activations


class RbfRegressor(Record):
    """A sum of Gaussian radial basis functions with several outputs.

    Inputs are standardised by `standard` and multiplied by `stretch`. `centres` are in that space, and
    `heights` (centres, outputs) are the coefficients.
    """

    standard: FeatureScaler
    stretch: PackedArray
    centres: PackedArray
    heights: PackedArray

    def __call__(self, table: FloatArray) -> FloatArray:
        """Predict values (rows, outputs) for `table` (rows, columns)."""
        return (
            _compute_rbf_matrix(self.standard(table).clip(-3, 3) * self.stretch.array, self.centres.array)
            @ self.heights.array
        )

    @classmethod
    def fit(
        cls,
        table: FloatArray,
        labels: FloatArray,
        output_weights: FloatArray,
        *,
        column_weights: FloatArray,
        folds: IntArray,
    ) -> tuple[Self, FloatArray]:
        """Fit scikit-learn's kernel ridge regression, with the penalty of least cross-validated absolute error.

        Parameters
        ----------
        table, labels
            The inputs (rows, columns) and the labels (rows, outputs).
        output_weights
            The weight of each output in the cross-validated error.
        column_weights
            The relative weight of each column in the squared distance.
        folds
            The fold index of each row.

        Returns
        -------
        tuple[Self, FloatArray]
            The regressor fitted to all rows, and each row's prediction by a fit to the other folds.
        """
        from sklearn.kernel_approximation import Nystroem

        scaler = FeatureScaler.fit(table)
        column_scales = np.sqrt(_RBF_GAMMA * column_weights / column_weights.sum())
        points = scaler(table).clip(-3, 3) * column_scales
        centres = points[:_MAX_CENTRES].astype(np.float16).astype(float)
        nystroem = Nystroem(gamma=1, n_components=len(centres), random_state=0).fit(centres)
        coefficients, held_out = _fit_ridge(
            nystroem.transform(points), labels, output_weights, folds, _RBF_LABEL_LIMIT
        )
        return cls(
            standard=scaler,
            stretch=PackedArray.from_array(column_scales),
            centres=PackedArray.from_array(nystroem.components_, "<f2"),
            heights=PackedArray.from_array(nystroem.normalization_.T @ coefficients),
        ), held_out


class LinearRegressor(Record):
    """A linear map with `coefficients` (columns, outputs) of standardised inputs. NaN is the column's mean."""

    scaler: FeatureScaler
    coefficients: PackedArray

    def __call__(self, table: FloatArray) -> FloatArray:
        """Predict values (rows, outputs) for `table` (rows, columns)."""
        return np.nan_to_num(self.scaler(table)).clip(-3, 3) @ self.coefficients.array.astype(float)

    @classmethod
    def fit(
        cls,
        table: FloatArray,
        labels: FloatArray,
        output_weights: FloatArray,
        *,
        column_weights: FloatArray,
        folds: IntArray,
    ) -> tuple[Self, FloatArray]:
        """Fit scikit-learn's ridge regression. The parameters and the results are those of `RbfRegressor.fit`."""
        from sklearn.impute import SimpleImputer

        table = SimpleImputer(keep_empty_features=True).fit_transform(table)
        scaler, column_scales = FeatureScaler.fit(table), np.sqrt(column_weights / column_weights.sum())
        coefficients, held_out = _fit_ridge(
            scaler(table).clip(-3, 3) * column_scales, labels, output_weights, folds, _LINEAR_LABEL_LIMIT
        )
        return cls(
            scaler=scaler, coefficients=PackedArray.from_array(column_scales[:, None] * coefficients, "<f2")
        ), held_out


def _fit_ridge(
    basis: FloatArray, labels: FloatArray, output_weights: FloatArray, folds: IntArray, label_limit: float
) -> tuple[FloatArray, FloatArray]:
    """Return the coefficients (columns, outputs) and held-out predictions for the penalty of least absolute error."""
    from sklearn.linear_model import Ridge
    from sklearn.model_selection import PredefinedSplit, cross_val_predict

    limits, shape = (
        label_limit * np.median(np.abs(labels), axis=0),
        (-1, len(_RIDGE_PENALTIES), labels.shape[1]),
    )
    # One copy of the labels for each penalty, so that all penalties share one decomposition of `basis`.
    tiled_labels = np.tile(labels.clip(-limits, limits), len(_RIDGE_PENALTIES))
    ridge = Ridge(np.repeat(_RIDGE_PENALTIES, labels.shape[1]), fit_intercept=False, solver="svd")
    held_out = cross_val_predict(ridge, basis, tiled_labels, cv=PredefinedSplit(folds)).reshape(shape)
    best_index = int((np.abs(held_out - labels[:, None]).mean(axis=0) @ output_weights).argmin())
    return ridge.fit(basis, tiled_labels).coef_.T.reshape(shape)[:, best_index], held_out[:, best_index]


def _compute_rbf_matrix(points: FloatArray, centres: FloatArray) -> FloatArray:
    """Return exp(-squared distance) as (points, centres)."""
    points, centres = points.astype(float), centres.astype(float)
    return np.exp(2 * points @ centres.T - (points**2).sum(axis=1)[:, None] - (centres**2).sum(axis=1))


class TreeEnsembleRegressor(Record):
    """A sum of trees with several outputs. Each array is (trees, nodes, ...), and a leaf is its own child."""

    columns: PackedArray
    thresholds: PackedArray
    children: PackedArray  # the child for values <= the threshold, then the child for larger values
    values: PackedArray

    def __call__(self, table: FloatArray) -> FloatArray:
        """Predict values (rows, outputs) for `table` (rows, columns)."""
        columns, thresholds, children = self.columns.array, self.thresholds.array, self.children.array
        trees, table = np.arange(len(columns)), table.astype(np.float32)
        nodes = np.zeros((len(table), len(trees)), int)
        for _ in range(_MAX_DEPTH):
            above = (
                np.take_along_axis(table, columns[trees, nodes].astype(int), axis=1)
                > thresholds[trees, nodes]
            )
            nodes = children[trees, nodes, above.astype(int)].astype(int)
        return self.values.array[trees, nodes].sum(axis=1, dtype=float)

    @classmethod
    def fit(cls, table: FloatArray, labels: FloatArray, *, tree_count: int) -> Self:
        """Fit scikit-learn's random forest, and copy its trees.

        Parameters
        ----------
        table, labels
            The inputs (rows, columns) and the labels (rows, outputs).
        tree_count
            The number of trees.

        Returns
        -------
        Self
            The fitted regressor.
        """
        from sklearn.ensemble import RandomForestRegressor

        forest = RandomForestRegressor(
            tree_count,
            max_depth=_MAX_DEPTH,
            min_samples_leaf=_MIN_LEAF_SIZE,
            max_features=0.1,
            random_state=0,
        ).fit(table, labels if labels.shape[1] > 1 else labels[:, 0])
        node_count = 2 ** (_MAX_DEPTH + 1) - 1
        columns, thresholds = np.zeros((2, tree_count, node_count))
        children = np.zeros((tree_count, node_count, 2))
        values = np.zeros((tree_count, node_count, labels.shape[1]))
        for i, tree in enumerate(estimator.tree_ for estimator in forest.estimators_):
            nodes = np.arange(tree.node_count)
            columns[i, nodes], thresholds[i, nodes] = tree.feature.clip(0), tree.threshold
            child_pairs = np.column_stack([tree.children_left, tree.children_right])
            children[i, nodes] = np.where(child_pairs < 0, nodes[:, None], child_pairs)
            values[i, nodes] = tree.value[..., 0] / tree_count
        return cls(
            columns=PackedArray.from_array(columns, "<i2"),
            thresholds=PackedArray.from_array(thresholds),
            children=PackedArray.from_array(children, "<i2"),
            values=PackedArray.from_array(values, "<f2"),
        )
