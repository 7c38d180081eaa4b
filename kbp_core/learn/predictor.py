"""The base class of the fitted models that a model file stores."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Self

from pydantic import model_validator

from kbp_core.records import Record


class Predictor(Record):
    """A fitted model that predicts the named `targets` from the named `features` with NumPy alone."""

    if (
        TYPE_CHECKING
    ):  # Subclasses declare the fields, because their order enters the digests of stored models.
        features: tuple[str, ...]
        targets: tuple[str, ...]

    @abstractmethod
    def predict(self, features: Mapping[str, float]) -> dict[str, float]:
        """Predict one patient's values by name. Features that the model does not use are ignored."""

    def predict_cases(self, cases: Sequence[Mapping[str, float]]) -> list[dict[str, float]]:
        """Return `predict` of each item of `cases`."""
        return [self.predict(features) for features in cases]

    @abstractmethod
    def _check_parameters(self) -> None:
        """Raise ValueError if the parameters are inconsistent with `features` and `targets`."""

    @model_validator(mode="after")
    def _check_record(self) -> Self:
        for field, names in (("features", self.features), ("targets", self.targets)):
            if len(set(names)) < len(names):
                raise ValueError(f"{field} contains a duplicate name: {list(names)}")
        self._check_parameters()
        return self
