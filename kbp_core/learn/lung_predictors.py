"""Fitted lung models, as frozen records that predict with NumPy alone. Angles are signed, -180° to 180°."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Literal, Self

import numpy as np
from pydantic import Field, PositiveFloat, model_validator

from kbp_core.domain.arc_angles import create_centred_arc, get_signed_ends_deg
from kbp_core.errors import InputError
from kbp_core.geometry.grid import FloatArray
from kbp_core.learn.predictor import Predictor
from kbp_core.records import Record

SvrKernel = Literal["linear", "poly", "rbf", "sigmoid"]
ANGLE_TARGETS = ("start_deg", "stop_deg")
LUNG_DOSE_TARGETS = ("mean_gy", "v10_pct", "v20_pct")
REQUIRED_TARGETS = (*ANGLE_TARGETS, *LUNG_DOSE_TARGETS)  # the organs' maximum doses are optional
MIN_TARGET_VALUE = 0.01  # the minimum dose or volume, so that its logarithm is finite
_MAX_VALUE_BY_UNIT = {"gy": 75.0, "pct": 100.0}


def compute_gram_matrix(kernel: SvrKernel, a: FloatArray, b: FloatArray) -> FloatArray:
    """Compute the kernel matrix (n, m) of standardised rows, with scikit-learn's gamma = 1 / column count."""
    dots, gamma = a @ b.T, 1 / max(a.shape[1], 1)
    if kernel == "rbf":
        return np.exp(-gamma * ((a**2).sum(axis=1)[:, None] + (b**2).sum(axis=1) - 2 * dots))
    return dots if kernel == "linear" else (gamma * dots) ** 3 if kernel == "poly" else np.tanh(gamma * dots)


def apply_log_transform(values: FloatArray, is_logged: tuple[bool, ...]) -> FloatArray:
    """Replace the columns of `values` that are marked in `is_logged` by their logarithms."""
    return np.where(is_logged, np.log(np.maximum(values, 1e-6)), values)


class KernelRegression(Record):
    """intercept + slopes · z + Σ duals · kernel(points, z), where z = (features - `centres`) / `scales`.

    The features marked in `logged` enter as logarithms. With `log_target`, the result is exponentiated.
    """

    features: tuple[str, ...]
    logged: tuple[bool, ...]
    centres: tuple[float, ...]
    scales: tuple[PositiveFloat, ...]
    log_target: bool = False
    intercept: float
    slopes: tuple[float, ...]
    kernel: SvrKernel = "linear"
    epsilon: float | None = None  # of a support vector regression; not used for prediction
    points: tuple[tuple[float, ...], ...] = Field((), repr=False)
    duals: tuple[float, ...] = Field((), repr=False)

    @model_validator(mode="after")
    def _check_shapes(self) -> Self:
        rows = (self.logged, self.centres, self.scales, self.slopes, *self.points)
        if any(len(row) != len(self.features) for row in rows) or len(self.points) != len(self.duals):
            raise ValueError(
                "logged, centres, scales, slopes and each point must have one value per feature, "
                "and duals must have one value per point"
            )
        return self

    def predict(self, features: Mapping[str, float]) -> float:
        """Predict the target from one patient's `features` by name."""
        z = (
            apply_log_transform(np.array([features[name] for name in self.features]), self.logged)
            - self.centres
        ) / self.scales
        value = self.intercept + z @ np.array(self.slopes)
        if self.points:
            value += self._kernel_term(z)
        return float(np.exp(min(value, 50)) if self.log_target else value)

    @cached_property
    def _kernel_term(self) -> Callable[[FloatArray], float]:
        """The kernel term as a function. Cached arrays would break the comparison of records with ==."""
        return partial(_compute_kernel_sum, self.kernel, np.array(self.points), np.array(self.duals))


def _compute_kernel_sum(kernel: SvrKernel, points: FloatArray, duals: FloatArray, z: FloatArray) -> float:
    """Compute Σ duals · kernel(points, z) for one standardised row `z`."""
    return float(compute_gram_matrix(kernel, z[None], points)[0] @ duals)


class _LungPredictor(Predictor):
    """The base class of the lung predictors. `side` names the feature that is positive in the left lung."""

    features: tuple[str, ...]
    targets: tuple[str, ...]
    side: str

    def predict(self, features: Mapping[str, float]) -> dict[str, float]:
        """Predict one patient's arc and doses. The arc never crosses 180°.

        Parameters
        ----------
        features
            The patient's features by name.

        Returns
        -------
        dict[str, float]
            The values by name. An optional target is omitted if one of its features is missing.

        Raises
        ------
        InputError
            If a missing feature prevents the prediction of one of REQUIRED_TARGETS.
        """
        finite_features = {name: value for name, value in features.items() if np.isfinite(value)}
        values = (
            self._predict_unclipped(finite_features, finite_features[self.side] > 0)
            if self.side in finite_features
            else {}
        )
        if missing := [name for name in REQUIRED_TARGETS if name not in values]:
            raise InputError(
                f"The model cannot predict {missing[0]} from these features. Check the contours."
            )
        start_deg, stop_deg = (values[name] for name in ANGLE_TARGETS)
        arc = create_centred_arc((start_deg + stop_deg) / 2, stop_deg - start_deg)
        values = {
            name: min(max(value, MIN_TARGET_VALUE), _MAX_VALUE_BY_UNIT[name.rpartition("_")[2]])
            for name, value in values.items()
            if name not in ANGLE_TARGETS
        }
        values["v20_pct"] = min(values["v20_pct"], values["v10_pct"])
        return dict(zip(ANGLE_TARGETS, get_signed_ends_deg(arc), strict=True)) | values

    @abstractmethod
    def _predict_unclipped(self, features: Mapping[str, float], is_left: bool) -> dict[str, float]:
        """Predict the targets whose features are available, before physical limits are applied."""

    @abstractmethod
    def _get_output_names(self) -> list[set[str]]:
        """Return the target names of each set of parameters."""

    def _check_parameters(self) -> None:
        if not {*REQUIRED_TARGETS} <= {*self.targets}:
            raise ValueError(f"targets must include {', '.join(REQUIRED_TARGETS)}")
        if any(names != {*self.targets} for names in self._get_output_names()):
            raise ValueError(f"the parameters must predict exactly the targets {list(self.targets)}")
        if any(
            name.rpartition("_")[2] not in _MAX_VALUE_BY_UNIT
            for name in self.targets
            if name not in ANGLE_TARGETS
        ):
            raise ValueError(f"targets other than the angles must end in _gy or _pct: {list(self.targets)}")


class SideAveragePredictor(_LungPredictor):
    """Predicts the same values for every tumour on one side."""

    kind: Literal["side-average"] = "side-average"
    left: dict[str, float]
    right: dict[str, float]

    def _predict_unclipped(self, features: Mapping[str, float], is_left: bool) -> dict[str, float]:
        return dict(self.left if is_left else self.right)

    def _get_output_names(self) -> list[set[str]]:
        return [{*self.left}, {*self.right}]


class _PerTargetPredictor(_LungPredictor):
    """A predictor with one regression for each target."""

    regressions: dict[str, KernelRegression]

    def _predict_unclipped(self, features: Mapping[str, float], is_left: bool) -> dict[str, float]:
        return {
            name: regression.predict(features)
            for name, regression in self.regressions.items()
            if features.keys() >= {*regression.features}
        }

    def _get_output_names(self) -> list[set[str]]:
        return [{*self.regressions}]


class SvrPredictor(_PerTargetPredictor):
    """The paper's model: one regression for both sides. The arc's centre is clipped to its side's training range."""

    kind: Literal["svr"] = "svr"
    left_centres_deg: tuple[float, float]
    right_centres_deg: tuple[float, float]

    def _predict_unclipped(self, features: Mapping[str, float], is_left: bool) -> dict[str, float]:
        values = super()._predict_unclipped(features, is_left)
        if values.keys() >= {*ANGLE_TARGETS}:
            centre_deg = sum(values[name] for name in ANGLE_TARGETS) / 2
            clipped_deg = float(
                np.clip(centre_deg, *(self.left_centres_deg if is_left else self.right_centres_deg))
            )
            values |= {name: values[name] + clipped_deg - centre_deg for name in ANGLE_TARGETS}
        return values


class MirroredPredictor(_PerTargetPredictor):
    """Regressions for a left-sided tumour, on mirror-invariant features. A right-sided tumour's arc is mirrored."""

    kind: Literal["mirrored"] = "mirrored"

    def _predict_unclipped(self, features: Mapping[str, float], is_left: bool) -> dict[str, float]:
        values = super()._predict_unclipped(features, is_left)
        if not is_left and values.keys() >= {*ANGLE_TARGETS}:
            values |= {"start_deg": -values["stop_deg"], "stop_deg": -values["start_deg"]}
        return values


AnyLungPredictor = SideAveragePredictor | SvrPredictor | MirroredPredictor
