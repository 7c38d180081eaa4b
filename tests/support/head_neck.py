"""The head-and-neck protocol, and a small model for it."""

from kbp_core.learn.model_file import Model
from kbp_core.protocols.loader import load_bundled_protocol
from kbp_core.training.specs.generic import GenericTrainingSpec

PROTOCOL = load_bundled_protocol("head-neck")


def create_average_model():
    """Return a model that predicts weights of about the size that real plans have."""
    sizes = [
        {"under": 0.25, "over": 0.05}.get(name.rpartition("_")[2], 0.007) for name in PROTOCOL.solver.terms
    ]
    average = (
        GenericTrainingSpec(PROTOCOL)
        .create_estimators([], list(PROTOCOL.solver.terms))["average"]
        .fit([[]], [sizes])
    )
    return Model(format=1, name="usual", site="head-neck", description="", predictor=average.predictor_)
