"""The interface by which a site defines its training. `kbp_core.training.registry` lists the implementations."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from kbp_core.diagnostics import Diagnostic
from kbp_core.domain.dose import Engine
from kbp_core.geometry.grid import FloatArray
from kbp_core.learn.dataset import Estimator, JsonObject, TrainingCase, build_table
from kbp_core.learn.model_file import Model
from kbp_core.learn.targets import TargetScale
from kbp_core.protocols.patient import Patient
from kbp_core.protocols.schema import Protocol
from kbp_core.training.cohort import Cohort

BASELINE, REVERSED = "average", "reversed"


class Labels(NamedTuple):
    """The labels of one past plan. The fields are as in `TrainingCase`."""

    values: dict[str, float]
    metadata: JsonObject
    diagnostics: tuple[Diagnostic, ...] = ()
    outlier_diagnostics: tuple[Diagnostic, ...] = ()


@dataclass(frozen=True, eq=False)
class CrossValidationResult:
    """Each method's held-out predictions for a cohort, as arrays (cases, targets).

    Attributes
    ----------
    cohort
        The cases.
    scales
        The targets, in column order.
    predicted
        By method, from nested cross-validation. The reversed order leaves some rows NaN.
    left_one_out
        By method, with hyperparameters selected on all cases, as in the papers. May be empty.
    predictors
        By method, fitted to all cases.
    chosen
        The selected method.
    max_replanned_count
        The maximum number of cases that the evaluation may plan.
    model
        In a validation, the model under test.
    """

    cohort: Cohort
    scales: Mapping[str, TargetScale]
    predicted: Mapping[str, FloatArray]
    left_one_out: Mapping[str, FloatArray]
    predictors: Mapping[str, Any]
    chosen: str
    max_replanned_count: int = 0
    model: Model | None = None

    @property
    def examples(self) -> Sequence[TrainingCase]:
        return self.cohort.examples

    @property
    def labels(self) -> FloatArray:
        return build_table([example.labels for example in self.examples], list(self.scales))

    def get_feature(self, name: str) -> FloatArray:
        return build_table([example.features for example in self.examples], [name])[:, 0]


class TrainingSpec(ABC):
    """A site's labels and candidate estimators.

    Attributes
    ----------
    min_case_count
        The number of usable cases that training requires.
    default_method
        A method that is kept regardless of cross-validation.
    beamlet_mm, grid_mm
        The default resolution for labels.
    regime
        A feature whose sign splits the cases, such as left from right.
    monitored_features
        Features whose range is checked, in addition to the model's inputs.
    choices
        Decisions that the site's paper leaves open, for the model file.
    """

    min_case_count = 10
    default_method: str | None = None
    beamlet_mm, grid_mm = 10.0, 5.0
    regime: str | None = None
    monitored_features: tuple[str, ...] = ()
    choices: tuple[str, ...] = ()

    @abstractmethod
    def get_scales(self, protocol: Protocol) -> dict[str, TargetScale]:
        """Return the scale of each predicted target, by name."""

    @abstractmethod
    def label_case(self, patient: Patient, engine: Engine) -> Labels:
        """Compute one case's labels. An `InputError` excludes the case, with its message as the reason."""

    @abstractmethod
    def create_estimators(self, features: Sequence[str], targets: Sequence[str]) -> dict[str, Estimator]:
        """Return unfitted estimators by method name, including `BASELINE`. A tie selects the earlier one."""

    def compute_losses(self, errors: FloatArray, baseline_errors: FloatArray) -> FloatArray:
        """Return each case's loss from `errors` (cases, targets), which may be NaN. The lowest mean is selected."""
        baseline_rmse = np.sqrt((np.ma.masked_invalid(baseline_errors) ** 2).mean(axis=0))
        return ((np.ma.masked_invalid(errors) / baseline_rmse) ** 2).mean(axis=1).filled(0)

    def evaluate(self, cross_validation: CrossValidationResult) -> JsonObject:
        """Return site-specific figures for the model file. The key "model" holds fields of the `Model`."""
        return {}
