"""The `TrainingSpec` for each site name."""

from kbp_core.protocols.schema import Protocol
from kbp_core.training.spec import TrainingSpec
from kbp_core.training.specs.generic import GenericTrainingSpec
from kbp_core.training.specs.lung import LungTrainingSpec
from kbp_core.training.specs.prostate import ProstateTrainingSpec

_SPECS: dict[str, TrainingSpec] = {"prostate": ProstateTrainingSpec(), "lung": LungTrainingSpec()}


def get_training_spec(protocol: Protocol) -> TrainingSpec:
    """Return the spec registered for `protocol.site`, or the generic one for any protocol with terms."""
    return _SPECS.get(protocol.site) or GenericTrainingSpec(protocol)
