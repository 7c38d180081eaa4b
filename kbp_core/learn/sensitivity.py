"""Prediction from anatomy of how sensitive a patient's DVHs are to the weights. It needs only NumPy."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import NormalDist
from typing import Self

from pydantic import PositiveFloat, model_validator

from kbp_core.learn.weight_predictors import compute_log_features
from kbp_core.records import Record


@dataclass(frozen=True)
class SensitivityPrediction:
    """The predicted area of an organ's DVH envelope, and the probability that it is in the cohort's lowest decile."""

    area_gy_pct: float
    insensitive_probability: float

    def as_json(self) -> dict[str, float]:
        """Serialise with the released JSON keys."""
        return {"area_gy_pct": self.area_gy_pct, "insensitive_chance": self.insensitive_probability}


class EnvelopeAreaRegression(Record):
    """A linear regression of an envelope's log area on the log features, with residual deviation `log_sd`."""

    intercept: float
    coefficients: tuple[float, ...]
    log_sd: PositiveFloat
    insensitive_below_gy_pct: PositiveFloat


class SensitivityModel(Record):
    """One regression on `features` for each organ."""

    features: tuple[str, ...]
    organs: dict[str, EnvelopeAreaRegression]

    @model_validator(mode="after")
    def _check_coefficients(self) -> Self:
        if any(len(law.coefficients) != len(self.features) for law in self.organs.values()):
            raise ValueError(f"each organ must have {len(self.features)} coefficients, one per feature")
        return self

    def predict(self, features: Mapping[str, float]) -> dict[str, SensitivityPrediction]:
        """Predict each organ's sensitivity.

        Parameters
        ----------
        features
            The patient's features by name.

        Returns
        -------
        dict[str, SensitivityPrediction]
            The predictions by role. Empty if one of the model's features is missing.
        """
        if not all(name in features for name in self.features):
            return {}
        log_features, predictions = compute_log_features([features[name] for name in self.features]), {}
        for role, regression in self.organs.items():
            log_area = regression.intercept + float(log_features @ regression.coefficients)
            probability = NormalDist(log_area, regression.log_sd).cdf(
                math.log(regression.insensitive_below_gy_pct)
            )
            predictions[role] = SensitivityPrediction(math.exp(log_area), probability)
        return predictions
