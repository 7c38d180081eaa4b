"""Training cases as feature and label tables, and the interface of their estimators."""

import typing
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from kbp_core.diagnostics import Diagnostic
from kbp_core.geometry.grid import FloatArray

JsonObject = dict[str, Any]


@dataclass(frozen=True)
class TrainingCase:
    """A usable case of a cohort.

    Attributes
    ----------
    pseudonym
        The case's identifier in the model file.
    entry
        Its name in the cohort's directory or manifest, which is never written to the model file.
    features
        Feature values by name.
    labels
        Label values by name. A value that the case lacks is omitted.
    metadata
        JSON for the evaluation, which is never written to the model file.
    diagnostics
        Findings from computing the labels.
    outlier_diagnostics
        Findings that flag the case as an outlier.
    """

    pseudonym: str
    entry: str
    features: Mapping[str, float]
    labels: Mapping[str, float]
    metadata: JsonObject = field(default_factory=dict)
    diagnostics: tuple[Diagnostic, ...] = ()
    outlier_diagnostics: tuple[Diagnostic, ...] = ()

    @property
    def warnings(self) -> tuple[str, ...]:
        """The messages of `diagnostics`."""
        return tuple(diagnostic.message for diagnostic in self.diagnostics)


class Estimator(typing.Protocol):
    """A scikit-learn estimator whose `fit` stores a record for the model file in `predictor_`.

    `fit` receives the columns in `feature_names` and `target_names`, with NaN for missing values. An estimator
    that selects hyperparameters may also define `clone_with_fixed_hyperparameters()`, which plain leave-one-out
    and the learning curve use.
    """

    feature_names: Any
    target_names: Any

    def fit(self, features: FloatArray, labels: FloatArray, /) -> Self: ...


def build_table(rows: Sequence[Mapping[str, float]], names: Sequence[str]) -> FloatArray:
    """Return the array (len(rows), len(names)) of the named values, with NaN for missing ones."""
    return np.array([[row.get(name, np.nan) for name in names] for row in rows], float).reshape(
        len(rows), len(names)
    )
