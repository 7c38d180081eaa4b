"""The lung estimators: the per-side average, the paper's support vector regression, and a Gaussian process.

Each is fitted to tables (cases, features) and (cases, targets), with NaN for missing values. Angles are
signed.
"""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from itertools import product
from typing import Any, Self

import numpy as np
from scipy.linalg import cho_factor, cho_solve
from scipy.stats import spearmanr
from sklearn import config_context
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ConstantKernel, DotProduct, WhiteKernel
from sklearn.model_selection import KFold
from sklearn.svm import SVR

from kbp_core.errors import InputError
from kbp_core.geometry.grid import FloatArray
from kbp_core.learn.estimator import PredictorEstimator
from kbp_core.learn.lung_predictors import (
    ANGLE_TARGETS,
    MIN_TARGET_VALUE,
    REQUIRED_TARGETS,
    AnyLungPredictor,
    KernelRegression,
    MirroredPredictor,
    SideAveragePredictor,
    SvrKernel,
    SvrPredictor,
    apply_log_transform,
    compute_gram_matrix,
)

SVR_KERNELS: tuple[SvrKernel, ...] = ("linear", "poly", "rbf", "sigmoid")
SVR_EPSILONS = (0.03, 0.1, 0.3)  # in the target's standard deviations
MIN_LABELS = 5
_SIGNIFICANCE = 0.05
_MAX_LEAVE_ONE_OUT_CASES = 150  # larger cohorts are searched in ten folds
_MAX_GRID_SEARCH_CASES, _MAX_TUNING_CASES = 400, 300

NamedColumns = dict[str, FloatArray]


@dataclass(eq=False, repr=False)
class _LungEstimator(PredictorEstimator, ABC):
    """The base class of the lung estimators.

    Parameters
    ----------
    feature_names, target_names
        The names of the tables' columns.
    side
        The feature that is positive for a tumour in the left lung.
    inputs
        The candidate features of each target.
    log_features
        The features that enter as logarithms.
    hyperparameters
        The `hyperparameters_` of an earlier fit, to use instead of selecting them.
    """

    feature_names: Sequence[str]
    target_names: Sequence[str]
    _: KW_ONLY
    side: str
    inputs: Mapping[str, Sequence[str]] | None = None
    log_features: Sequence[str] = ()
    hyperparameters: Mapping[str, Any] | None = None

    def fit(self, features: FloatArray, labels: FloatArray, /) -> Self:
        """Fit `predictor_`. An optional target with fewer than MIN_LABELS labels is omitted.

        Parameters
        ----------
        features, labels
            The tables (cases, features) and (cases, targets), with NaN for missing values.

        Returns
        -------
        Self
            This estimator.

        Raises
        ------
        InputError
            If one of REQUIRED_TARGETS has fewer than MIN_LABELS labels.
        """
        label_columns = dict(zip(self.target_names, np.asarray(labels, float).T, strict=True))
        targets = {
            name: column for name, column in label_columns.items() if np.isfinite(column).sum() >= MIN_LABELS
        }
        for name in REQUIRED_TARGETS:
            if name not in targets:
                raise InputError(
                    f"Only {np.isfinite(label_columns.get(name, [])).sum()} cases of a training fold give {name}, "
                    f"and {MIN_LABELS} are needed. "
                    "Add plans with a dose and with one arc or evenly spaced fan."
                )
        self.hyperparameters_ = dict(self.hyperparameters or {})
        self.predictor_ = self._fit_predictor(
            dict(zip(self.feature_names, np.asarray(features, float).T, strict=True)), targets
        )
        return self

    def _get_hyperparameters(self) -> Mapping[str, Any]:
        return {"hyperparameters": self.hyperparameters_}

    @abstractmethod
    def _fit_predictor(self, features: NamedColumns, targets: NamedColumns) -> AnyLungPredictor:
        """Fit the predictor to columns (cases,) by name."""

    def _get_common_fields(self, regressions: Mapping[str, KernelRegression]) -> dict[str, Any]:
        """Return the fields shared by all predictors that consist of `regressions`."""
        feature_names = dict.fromkeys(
            [self.side, *(name for regression in regressions.values() for name in regression.features)]
        )
        return {
            "features": tuple(feature_names),
            "targets": tuple(regressions),
            "side": self.side,
            "regressions": regressions,
        }


class SideAverageEstimator(_LungEstimator):
    """Predicts the mean of each side's cases. A side without cases uses the mirrored mean of the other side."""

    def _fit_predictor(self, features: NamedColumns, targets: NamedColumns) -> SideAveragePredictor:
        on_left, side_means = features[self.side] > 0, []
        for side_mask in (on_left, ~on_left):
            mirrored_targets = _mirror_arcs(targets, ~side_mask)
            side_means.append(
                {
                    name: float(
                        np.nanmean(
                            column[side_mask]
                            if np.isfinite(column[side_mask]).any()
                            else mirrored_targets[name]
                        )
                    )
                    for name, column in targets.items()
                }
            )
        return SideAveragePredictor(
            features=(self.side,),
            targets=tuple(targets),
            side=self.side,
            left=side_means[0],
            right=side_means[1],
        )


class SvrEstimator(_LungEstimator):
    """Spearman feature selection, standardisation, and a leave-one-out grid search over kernel and epsilon.

    As in the paper, the angles share one selection of features from `inputs`, and the doses share another.
    """

    def _fit_predictor(self, features: NamedColumns, targets: NamedColumns) -> SvrPredictor:
        regressions = {}
        for group in (ANGLE_TARGETS, [name for name in targets if name not in ANGLE_TARGETS]):
            candidates = {name: features[name] for name in (self.inputs or {})[group[0]]}
            for target in group:
                fixed = self.hyperparameters_.get(target)
                names = (
                    fixed[0] if fixed else select_by_spearman(candidates, [targets[name] for name in group])
                )
                scaling_fields, z, y = _standardise_complete_cases(features, names, (), targets[target])
                mean, std = y.mean(), y.std() or 1.0
                kernel, epsilon = fixed[1:] if fixed else _search_svr_grid(z, (y - mean) / std)
                self.hyperparameters_[target] = names, kernel, epsilon
                svr = SVR(kernel="precomputed", epsilon=epsilon).fit(
                    compute_gram_matrix(kernel, z, z), (y - mean) / std
                )
                regressions[target] = KernelRegression(
                    **scaling_fields,
                    intercept=mean + std * svr.intercept_[0],
                    slopes=(0.0,) * len(names),
                    kernel=kernel,
                    epsilon=epsilon,
                    points=z[svr.support_].tolist(),
                    duals=(std * svr.dual_coef_[0]).tolist(),
                )
        centres_deg, on_left = sum(targets[name] for name in ANGLE_TARGETS) / 2, features[self.side] > 0
        side_centres_deg = [np.where(mask, centres_deg, np.nan) for mask in (on_left, ~on_left)]
        left, right = (
            side_values if np.isfinite(side_values).any() else -opposite_values
            for side_values, opposite_values in (side_centres_deg, side_centres_deg[::-1])
        )
        return SvrPredictor(
            **self._get_common_fields(regressions),
            left_centres_deg=(np.nanmin(left), np.nanmax(left)),
            right_centres_deg=(np.nanmin(right), np.nanmax(right)),
        )


def select_by_spearman(features: NamedColumns, targets: Sequence[FloatArray]) -> tuple[str, ...]:
    """Return the names of the `features` whose rank correlation with any of `targets` has p <= 0.05."""
    return tuple(
        name
        for name in features
        if any(compute_spearman(features[name], y)[1] <= _SIGNIFICANCE for y in targets)
    )


def compute_spearman(x: FloatArray, y: FloatArray) -> tuple[float, float]:
    """Return the rank correlation and its p-value over the cases with both values, or (0, 1) if undefined."""
    x, y = (values[np.isfinite(x + y)] for values in (x, y))
    if len(x) < 3 or not (np.ptp(x) and np.ptp(y)):
        return 0.0, 1.0
    rho, p = spearmanr(x, y)
    return float(rho), float(p)


def _search_svr_grid(z: FloatArray, y: FloatArray) -> tuple[SvrKernel, float]:
    """Return the kernel and epsilon with the lowest cross-validated squared error for `z` (n, p) and `y` (n,)."""
    z, y = _subsample_cases(z, y, _MAX_GRID_SEARCH_CASES)
    folds = list(KFold(len(y) if len(y) <= _MAX_LEAVE_ONE_OUT_CASES else 10).split(y))

    def compute_squared_error(candidate: tuple[SvrKernel, float]) -> float:
        gram_matrix = compute_gram_matrix(candidate[0], z, z)
        svr = SVR(kernel="precomputed", epsilon=candidate[1])
        total = 0.0
        for training, test in folds:
            svr.fit(gram_matrix[training][:, training], y[training])
            held_out = gram_matrix[test][:, training[svr.support_]] @ svr.dual_coef_[0] + svr.intercept_[0]
            total += np.sum((held_out - y[test]) ** 2)
        return total

    with config_context(assume_finite=True, skip_parameter_validation=True):
        return min(product(SVR_KERNELS, SVR_EPSILONS), key=compute_squared_error)


class MirroredGaussianProcess(_LungEstimator):
    """Mirrors right-sided tumours to the left, and fits a Gaussian process to each target on its `inputs`.

    The kernel is linear plus RBF, and doses and `log_features` enter as logarithms, so the model extrapolates
    as a power law.
    """

    def _fit_predictor(self, features: NamedColumns, targets: NamedColumns) -> MirroredPredictor:
        regressions = {}
        for target, column in _mirror_arcs(targets, features[self.side] <= 0).items():
            labels = column if target in ANGLE_TARGETS else np.log(np.maximum(column, MIN_TARGET_VALUE))
            scaling_fields, z, y = _standardise_complete_cases(
                features, (self.inputs or {})[target], self.log_features, labels
            )
            mean, std = y.mean(), y.std() or 1.0
            y = (y - mean) / std
            kernel = self.hyperparameters_[target] = self.hyperparameters_.get(target) or _tune_kernel(z, y)
            # The regressor's own fit would factorise twice.
            covariance = kernel(z)
            covariance[np.diag_indices(len(y))] += GaussianProcessRegressor().alpha
            duals = std * cho_solve(cho_factor(covariance.T, lower=True, overwrite_a=True), y)
            parameters = kernel.get_params()
            linear = parameters["k1__k1__k1__constant_value"]
            radial = parameters["k1__k2__k1__constant_value"]
            # Rescale the features so that the RBF term equals that of `compute_gram_matrix`.
            length_scale = parameters["k1__k2__k2__length_scale"] * np.sqrt(2 / z.shape[1])
            regressions[target] = KernelRegression(
                **scaling_fields | {"scales": (np.array(scaling_fields["scales"]) * length_scale).tolist()},
                log_target=target not in ANGLE_TARGETS,
                intercept=mean + linear * duals.sum(),
                slopes=(linear * length_scale * duals @ z).tolist(),
                kernel="rbf",
                points=(z / length_scale).round(5).tolist(),
                duals=(radial * duals).tolist(),
            )
        return MirroredPredictor(**self._get_common_fields(regressions))


def _tune_kernel(z: FloatArray, y: FloatArray) -> Any:
    """Return the kernel that maximises the marginal likelihood of `y` (n,) given `z` (n, p)."""
    kernel = (
        ConstantKernel(0.1, (1e-4, 10)) * DotProduct(1, "fixed")
        + ConstantKernel(0.1, (1e-4, 10)) * RBF(3, (1, 30))
        + WhiteKernel(0.1, (1e-3, 2))
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # an unused term converges to its bound
        return GaussianProcessRegressor(kernel).fit(*_subsample_cases(z, y, _MAX_TUNING_CASES)).kernel_


def _subsample_cases(z: FloatArray, y: FloatArray, max_count: int) -> tuple[FloatArray, FloatArray]:
    """Return at most `max_count` evenly spaced rows of `z` and `y`."""
    step = -(-len(y) // max_count)
    return z[::step], y[::step]


def _mirror_arcs(targets: NamedColumns, mask: np.ndarray) -> NamedColumns:
    """Return `targets` with the arcs of the cases in `mask` mirrored about 0°."""
    start_deg, stop_deg = (targets[name] for name in ANGLE_TARGETS)
    return targets | {
        "start_deg": np.where(mask, -stop_deg, start_deg),
        "stop_deg": np.where(mask, -start_deg, stop_deg),
    }


def _standardise_complete_cases(
    features: NamedColumns, names: Sequence[str], log_features: Sequence[str], labels: FloatArray
) -> tuple[dict[str, Any], FloatArray, FloatArray]:
    """Return the scaling fields of a `KernelRegression`, and the standardised rows and labels of complete cases."""
    is_logged = tuple(name in log_features for name in names)
    rows = apply_log_transform(
        np.array([features[name] for name in names]).reshape(len(names), len(labels)).T, is_logged
    )
    is_complete = np.isfinite(rows.sum(axis=1) + labels)
    centres, stds = rows[is_complete].mean(axis=0), rows[is_complete].std(axis=0)
    scales = np.where(stds > 1e-9, stds, 1)
    scaling_fields = {
        "features": tuple(names),
        "logged": is_logged,
        "centres": centres.tolist(),
        "scales": scales.tolist(),
    }
    return scaling_fields, (rows[is_complete] - centres) / scales, labels[is_complete]
