"""The prediction of a protocol that has no model: it has no values, and its objectives follow from the goals."""

from types import SimpleNamespace
from typing import Any

from kbp_core.learn.model_file import Model
from kbp_core.planning.predict import Prediction
from kbp_core.protocols.patient import Patient

_DESCRIPTION: dict[str, Any] = {"name": "none", "site": "", "predictor": SimpleNamespace(features=())}
NO_MODEL = Model.model_construct(**_DESCRIPTION)
"""The `model` of such a prediction. It is null in JSON."""


class EmptyPrediction(Prediction):
    """A `Prediction` whose `model` is `NO_MODEL`."""

    def as_json(self) -> dict[str, Any]:
        return super().as_json() | {"model": None}


def create_empty_prediction(patient: Patient) -> Prediction:
    """Return what `push`, `plan` and a review take for a patient without a model."""
    return EmptyPrediction(
        patient, NO_MODEL, {}, suggested={}, values={}, fixed_diagnostics=patient.diagnostics
    )
