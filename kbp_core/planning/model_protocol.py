"""The protocol and the prescription that a trained model stores."""

from typing import Any

from kbp_core.domain.prescription import Prescription
from kbp_core.learn.model_file import Model
from kbp_core.protocols.format_v1 import serialize_protocol
from kbp_core.protocols.loader import deserialize_protocol, load_bundled_protocol
from kbp_core.protocols.schema import Protocol


def dump_model_protocol(protocol: Protocol) -> dict[str, Any]:
    """Return a protocol as a model file stores it, with the prescriptions of its inherited keys."""
    inherited = {key: list(prescription) for key, prescription in protocol.inherited.items()}
    return serialize_protocol(protocol) | {"inherited": inherited}


def get_model_protocol(model: Model) -> Protocol:
    """Return the protocol that `model` was trained under. For a published model, that is the bundled one."""
    if not model.protocol:
        return load_bundled_protocol(model.site)
    return deserialize_protocol(model.protocol, f"The model '{model.name}'")


def get_model_prescription(model: Model, protocol: Protocol) -> Prescription | None:
    """Return the prescription that `model` was trained on, or None if `protocol` replaces its prescription."""
    if not (model.settings and model.protocol) or model.site != protocol.site:
        return None
    if (
        Prescription(model.protocol.get("dose_gy", 0), model.protocol.get("fractions", 0))
        != protocol.prescription
    ):
        return None
    return Prescription(model.settings.dose_gy, model.settings.fractions)
