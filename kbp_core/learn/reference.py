"""The training cases as stored in a model: a pseudonym, a few features and the labels of each."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from kbp_core.geometry.grid import FloatArray
from kbp_core.records import Record

# By chance, each feature of a new patient is outside the range of n cases with probability 2 / (n + 1).
# So each end of the range is extended by this fraction of its distance from the median.
RANGE_TOLERANCE = 0.25
_MIN_CASES_IN_REGIME = 5

CaseRow = tuple[float | None, ...]


@dataclass(frozen=True)
class FeatureRangeCheck:
    """A patient's feature value relative to the training range. "edge" is outside it but within the tolerance."""

    value: float
    minimum: float
    maximum: float
    percentile: float
    status: Literal["inside", "edge", "outside"]

    def as_json(self) -> dict[str, Any]:
        """Serialise with the released JSON keys."""
        return {
            "value": self.value,
            "least": self.minimum,
            "most": self.maximum,
            "percentile": self.percentile,
            "status": self.status,
        }


@dataclass(frozen=True)
class SimilarCase:
    """A training case. `distance` is the RMS difference of the features, in training standard deviations."""

    pseudonym: str
    distance: float
    values: dict[str, float]

    def as_json(self) -> dict[str, Any]:
        """Serialise with the released JSON keys."""
        return {"pseudonym": self.pseudonym, "distance": self.distance, "values": self.values}


class ReferenceCohort(Record):
    """The training cases by pseudonym. Each row holds the `features`, then the `targets`; None is a missing value.

    The sign of the feature named by `regime` separates cases that are never compared, such as left and right
    tumours.
    """

    features: tuple[str, ...]
    targets: tuple[str, ...]
    regime: str | None = None
    cases: dict[str, CaseRow] = Field(min_length=1, repr=False)

    @model_validator(mode="after")
    def _check_rows(self) -> Self:
        if {len(row) for row in self.cases.values()} != {len(self.features) + len(self.targets)}:
            raise ValueError(
                f"each row of cases must have {len(self.features)} features and {len(self.targets)} targets"
            )
        if self.regime not in (None, *self.features):
            raise ValueError(f"regime {self.regime!r} is not in features")
        return self

    def get_column(self, name: str) -> FloatArray:
        """Return the feature or target `name` for every case, with NaN where it is missing."""
        index = (*self.features, *self.targets).index(name)
        return np.array([row[index] for row in self.cases.values()], float)

    def check_feature_ranges(
        self, features: Mapping[str, float], names: Iterable[str]
    ) -> dict[str, FeatureRangeCheck]:
        """Compare a patient's features with the training cases of the same regime.

        Parameters
        ----------
        features
            The patient's features by name.
        names
            The features to check.

        Returns
        -------
        dict[str, FeatureRangeCheck]
            A result for each of `names` that both the patient and the training cases have.
        """
        peers, checks = self._find_peers(features), {}
        for name in names:
            if name in features and name in self.features:
                training_values = self.get_column(name)[peers]
                if len(training_values := training_values[np.isfinite(training_values)]):
                    checks[name] = _check_feature_range(features[name], training_values)
                    if (
                        name.startswith("v_") and features[name] == 0 < training_values.min()
                    ):  # every training case had it
                        checks[name] = replace(checks[name], status="outside")
        return checks

    def find_similar_cases(self, features: Mapping[str, float], count: int = 3) -> tuple[SimilarCase, ...]:
        """Find the nearest training cases of the patient's regime.

        Parameters
        ----------
        features
            The patient's features by name.
        count
            The maximum number of cases.

        Returns
        -------
        tuple[SimilarCase, ...]
            The cases, nearest first.
        """
        peers = self._find_peers(features)
        table = np.ma.masked_invalid(np.array(list(self.cases.values()), float)[peers, : len(self.features)])
        patient_row = np.ma.masked_invalid([features.get(name, np.nan) for name in self.features])
        distances = np.ma.sqrt((((table - patient_row) / table.std(axis=0)) ** 2).mean(axis=1)).filled(np.inf)
        pseudonyms, similar_cases = list(self.cases), []
        for i in np.argsort(distances, kind="stable")[: min(count, np.isfinite(distances).sum())]:
            pseudonym = pseudonyms[peers[i]]
            labels = zip(self.targets, self.cases[pseudonym][len(self.features) :], strict=True)
            similar_cases.append(
                SimilarCase(pseudonym, float(distances[i]), {k: v for k, v in labels if v is not None})
            )
        return tuple(similar_cases)

    def _find_peers(self, features: Mapping[str, float]) -> np.ndarray:
        """Return the indices of the cases in the patient's regime, or of all cases if that regime has too few."""
        if self.regime:
            indices = np.flatnonzero((self.get_column(self.regime) > 0) == get_regime(features, self.regime))
            if len(indices) >= _MIN_CASES_IN_REGIME:
                return indices
        return np.arange(len(self.cases))


def get_regime(features: Mapping[str, float], regime: str | None) -> int:
    """Return 1 if the feature named by `regime` is positive, and 0 otherwise."""
    return int(regime is not None and features.get(regime, 0) > 0)


def _check_feature_range(value: float, training_values: FloatArray) -> FeatureRangeCheck:
    """Classify `value` against the finite `training_values` (n,)."""
    minimum, median, maximum = np.quantile(training_values, [0, 0.5, 1]).tolist()
    rounding = 1e-4 * max(abs(minimum), abs(maximum))  # stored values are rounded
    excess = max(
        minimum - value - RANGE_TOLERANCE * (median - minimum),
        value - maximum - RANGE_TOLERANCE * (maximum - median),
    )
    is_inside = minimum - rounding <= value <= maximum + rounding
    percentile = 50 * float((training_values < value).mean() + (training_values <= value).mean())
    return FeatureRangeCheck(
        value, minimum, maximum, percentile, "inside" if is_inside else "outside" if excess > 0 else "edge"
    )
