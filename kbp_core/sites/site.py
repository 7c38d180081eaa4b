"""The interface between planning and what is specific to a treatment site."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

from kbp_core.diagnostics import Diagnostic
from kbp_core.domain.objectives import Objective
from kbp_core.protocols.patient import Patient
from kbp_core.protocols.schema import Protocol

PredictedValues = Mapping[str, float]
"""What a model predicts, by name: term weights, or arc angles and doses."""


class Quantity(NamedTuple):
    """The display format of one predicted value."""

    label: str
    unit: str
    decimals: int


class Site(ABC):
    """Converts anatomy to features, and predicted values to beams and objectives.

    Implementations subclass `GenericSite`, and are listed in `registry`.
    """

    @abstractmethod
    def compute_features(self, patient: Patient) -> dict[str, float]:
        """Return the model's inputs by name."""

    @abstractmethod
    def apply_edits(self, values: PredictedValues, edits: PredictedValues) -> dict[str, float]:
        """Return `values` with a planner's `edits`. Raise `InputError` for an unknown name or an invalid value."""

    @abstractmethod
    def get_quantity(self, name: str) -> Quantity:
        """Return the display format of the value `name`."""

    @abstractmethod
    def serialize_values(self, values: PredictedValues) -> dict[str, Any]:
        """Return `values` grouped under their JSON keys."""

    @abstractmethod
    def get_gantry_angles_deg(self, patient: Patient, values: PredictedValues) -> tuple[float, ...]:
        """Return the beams' gantry angles, for the patient lying head first and supine."""

    @abstractmethod
    def build_objectives(self, patient: Patient, values: PredictedValues) -> tuple[Objective, ...]:
        """Return the matRad objectives for the patient's structures and prescription, and `values`."""

    def get_value_metric(self, name: str) -> tuple[str, str] | None:
        """Return the role and the metric that the value `name` predicts, or None if it is a weight or an angle."""
        role, _, metric = name.partition(".")
        return (role, metric) if metric else None

    def check_model_scope(
        self, patient: Patient, training_protocol: Protocol | None = None
    ) -> list[Diagnostic]:
        """Report why a model under `training_protocol` is not for `patient`. The default is the patient's protocol."""
        return []

    def check_values(self, patient: Patient, values: PredictedValues) -> list[Diagnostic]:
        """Return the notes and review reasons for a plan with `values`."""
        return []

    def adapt_to_patient(self, patient: Patient, values: PredictedValues) -> dict[str, float]:
        """Adapt a model's `values` to the patient's structures, position and prescription."""
        return dict(values)

    def list_beam_alternatives(self, values: PredictedValues) -> list[dict[str, float]]:
        """Return edits for refinement to try, which change the beams but not the objectives."""
        return []
