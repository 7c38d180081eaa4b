"""Fitted weight models (Boutilier et al., 2015) as frozen records that predict with NumPy alone."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from statistics import NormalDist
from typing import Annotated, Literal, get_args

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from kbp_core.errors import InputError
from kbp_core.geometry.grid import FloatArray
from kbp_core.learn.dataset import build_table
from kbp_core.learn.predictor import Predictor

NeighbourKernel = Literal["rectangular", "triangular", "epanechnikov", "gaussian", "rank"]
NEIGHBOUR_KERNELS: tuple[NeighbourKernel, ...] = get_args(NeighbourKernel)
Weight = Annotated[float, Field(ge=0, le=1)]

# The bandwidth is slightly above the distance of neighbour K + 1, so that the votes never sum to zero.
BANDWIDTH_FACTOR, MIN_BANDWIDTH = 1 + 1e-6, 1e-9


class _WeightPredictor(Predictor):
    """The base class of the predictors of weights, which sum to 1 over `targets`.

    `needs` maps a target to the feature that holds its structure's volume. Where that is 0, `predict` gives
    the target no weight.
    """

    targets: tuple[str, ...] = Field(min_length=2)
    features: tuple[str, ...] = ()
    needs: dict[str, str] = Field(default_factory=dict, exclude_if=lambda needs: not needs)

    def predict(self, features: Mapping[str, float]) -> dict[str, float]:
        """Predict one patient's weights.

        Parameters
        ----------
        features
            The patient's features by name. Those that the model does not use are ignored.

        Returns
        -------
        dict[str, float]
            The weights by name.

        Raises
        ------
        InputError
            If a feature that the model uses is missing or not finite.
        """
        return self.predict_cases([features])[0]

    def predict_cases(self, cases: Sequence[Mapping[str, float]]) -> list[dict[str, float]]:
        """Return `predict` of each item of `cases`, computed as one table."""
        if missing := [name for name in self.features if any(name not in features for features in cases)]:
            raise InputError(f"Missing features: {', '.join(missing)}. Use a model made for this site.")
        rows = self.predict_table(build_table(cases, self.features))
        for row, features in zip(rows, cases, strict=True):
            present = np.array([features.get(self.needs.get(name, ""), 1) > 0 for name in self.targets])
            if present.any() and not present.all():
                row[:] = present * (row + 1e-12)
                row /= row.sum()
        return [dict(zip(self.targets, row, strict=True)) for row in rows.tolist()]

    def predict_table(self, values: ArrayLike) -> FloatArray:
        """Predict the weights of several patients. `needs` is not applied.

        Parameters
        ----------
        values
            The features (n, features), in the order of `features`.

        Returns
        -------
        FloatArray
            The weights (n, targets), in the order of `targets`.

        Raises
        ------
        InputError
            If `values` has the wrong shape or is not finite.
        """
        table = np.asarray(values, float)
        if table.ndim != 2 or table.shape[1] != len(self.features):
            raise InputError(
                f"Invalid values of shape {table.shape}: expected one column for each of {self.features}."
            )
        if not (finite := np.isfinite(table).all(axis=0)).all():
            raise InputError(f"Feature {self.features[finite.argmin()]} is not finite. Check the contours.")
        return self._compute_weights(table)

    @abstractmethod
    def _compute_weights(self, table: FloatArray) -> FloatArray:
        """Compute weights (n, targets) from the validated `table` (n, features)."""

    @abstractmethod
    def _is_consistent(self) -> bool:
        """Return whether the parameters match `features` and `targets`."""

    def _check_parameters(self) -> None:
        if not self._is_consistent():
            raise ValueError(
                f"the parameters must match the {len(self.targets)} targets and {len(self.features)} features, "
                "and weights must sum to 1"
            )

    def _is_weight_row(self, row: tuple[float, ...]) -> bool:
        return len(row) == len(self.targets) and abs(sum(row) - 1) < 1e-6


class AveragePredictor(_WeightPredictor):
    """Predicts the same `weights` for every patient."""

    kind: Literal["average"] = "average"
    weights: tuple[Weight, ...]

    def _compute_weights(self, table: FloatArray) -> FloatArray:
        return np.tile(self.weights, (len(table), 1))

    def _is_consistent(self) -> bool:
        return self._is_weight_row(self.weights)


class LogisticPredictor(_WeightPredictor):
    """The `minor` weights are fixed, and the two other targets split the remainder by a logistic function.

    The function gives the fraction of the first of the two.

    >>> published = LogisticPredictor(
    ...     targets=("bladder", "rectum", "femur_l", "femur_r", "ring"),
    ...     features=("ov_0.4", "ovsr_0.0"),
    ...     intercept=6.44,
    ...     coefficients=(-7.41, 7.26),
    ...     minor={"femur_l": 0.003, "femur_r": 0.003, "ring": 0.05},
    ... )
    >>> round(published.predict({"ov_0.4": 0.627, "ovsr_0.0": 0.144})["bladder"], 2)
    0.89
    """

    kind: Literal["logistic"] = "logistic"
    intercept: float
    coefficients: tuple[float, ...]
    minor: dict[str, Weight]

    def _compute_weights(self, table: FloatArray) -> FloatArray:
        score = self.intercept + table @ np.array(self.coefficients)
        weights = np.tile([self.minor.get(name, 0.0) for name in self.targets], (len(table), 1))
        lead = [name not in self.minor for name in self.targets]
        weights[:, lead] = (1 - sum(self.minor.values())) * _compute_softmax(
            np.column_stack([score, 0 * score])
        )
        return weights

    def _is_consistent(self) -> bool:
        return (
            len(self.coefficients) == len(self.features)
            and len(set(self.targets) - set(self.minor)) == len(self.targets) - len(self.minor) == 2
            and sum(self.minor.values()) < 1
        )


class MultinomialPredictor(_WeightPredictor):
    """Each target's weight is proportional to exp(its intercept + its row of coefficients · features)."""

    kind: Literal["multinomial"] = "multinomial"
    intercepts: tuple[float, ...]
    coefficients: tuple[tuple[float, ...], ...]

    def _compute_weights(self, table: FloatArray) -> FloatArray:
        return _compute_softmax(np.array(self.intercepts) + table @ np.array(self.coefficients).T)

    def _is_consistent(self) -> bool:
        sizes = [len(row) for row in self.coefficients]
        return len(self.intercepts) == len(self.targets) and sizes == [len(self.features)] * len(self.targets)


class NeighbourPredictor(_WeightPredictor):
    """The mean of the cluster `centroids`, weighted by the votes of the nearest training cases.

    Training case i lies at `points[i]` and votes for `clusters[i]`. Distances are Euclidean, with each
    feature divided by its value in `scales`. Ties go to the earlier case.
    """

    kind: Literal["neighbours"] = "neighbours"
    kernel: NeighbourKernel
    neighbours: PositiveInt
    scales: tuple[PositiveFloat, ...]
    points: tuple[tuple[float, ...], ...] = Field(repr=False)
    clusters: tuple[NonNegativeInt, ...] = Field(repr=False)
    centroids: tuple[tuple[Weight, ...], ...]

    def _compute_weights(self, table: FloatArray) -> FloatArray:
        points, case_centroids = np.array(self.points), np.array(self.centroids)[list(self.clusters)]
        weights = np.empty((len(table), len(self.targets)))
        for row, values in zip(weights, table, strict=True):
            distances = np.linalg.norm((points - values) / self.scales, axis=1)
            close = np.flatnonzero(distances <= np.partition(distances, self.neighbours)[self.neighbours])
            nearest = close[np.argsort(distances[close], kind="stable")[: self.neighbours + 1]]
            votes = compute_kernel_votes(self.kernel, distances[nearest])
            row[:] = votes @ case_centroids[nearest[:-1]] / votes.sum()
        return weights

    def _is_consistent(self) -> bool:
        return (
            self.neighbours < len(self.points) == len(self.clusters)
            and all(len(row) == len(self.features) for row in (self.scales, *self.points))
            and max(self.clusters) < len(self.centroids)
            and all(map(self._is_weight_row, self.centroids))
        )


class BalancePredictor(_WeightPredictor):
    """A mixture of two weight vectors, `ends`. The first one's fraction is logistic in the log features."""

    kind: Literal["balance"] = "balance"
    intercept: float
    coefficients: tuple[float, ...]
    ends: tuple[tuple[Weight, ...], tuple[Weight, ...]]

    def _compute_weights(self, table: FloatArray) -> FloatArray:
        score = self.intercept + compute_log_features(table) @ np.array(self.coefficients)
        return _compute_softmax(np.column_stack([score, 0 * score])) @ np.array(self.ends)

    def _is_consistent(self) -> bool:
        return len(self.coefficients) == len(self.features) and all(map(self._is_weight_row, self.ends))


AnyWeightPredictor = Annotated[
    AveragePredictor | BalancePredictor | LogisticPredictor | MultinomialPredictor | NeighbourPredictor,
    Field(discriminator="kind"),
]


def compute_log_features(values: ArrayLike) -> FloatArray:
    """Return the logarithms of fractions, volumes or ratios, with a floor of 0.001 for empty overlaps."""
    return np.log(np.maximum(values, 1e-3))


def compute_gaussian_rate(neighbours: int) -> float:
    """Return r in exp(-r u²), such that |u| > 1 has normal probability 1 / (`neighbours` + 1)."""
    return NormalDist().inv_cdf(0.5 / (neighbours + 1)) ** 2 / 2


def compute_kernel_votes(kernel: NeighbourKernel, distances: FloatArray) -> FloatArray:
    """Compute the votes (..., K) of K neighbours from the K + 1 smallest `distances`, in ascending order."""
    u = distances[..., :-1] / (distances[..., -1:] * BANDWIDTH_FACTOR + MIN_BANDWIDTH)
    match kernel:
        case "rectangular":
            return np.ones_like(u)
        case "triangular":
            return 1 - u
        case "epanechnikov":
            return 1 - u**2
        case "gaussian":
            return np.exp(-compute_gaussian_rate(u.shape[-1]) * u**2)
        case "rank":
            return np.ones_like(u) * np.arange(u.shape[-1], 0, -1)


def _compute_softmax(scores: FloatArray) -> FloatArray:
    odds = np.exp(scores - scores.max(axis=1, keepdims=True))
    return odds / odds.sum(axis=1, keepdims=True)
