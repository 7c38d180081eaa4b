"""The training spec for any protocol with terms: inverse weights as labels, and the candidate estimators."""

from collections.abc import Sequence

import numpy as np

from kbp_core.diagnostics import Diagnostic
from kbp_core.domain.dose import Engine
from kbp_core.errors import InputError
from kbp_core.geometry.grid import FloatArray
from kbp_core.learn.dataset import Estimator, JsonObject
from kbp_core.learn.targets import TargetScale
from kbp_core.planning.invert import invert
from kbp_core.planning.linear_problem import MAX_SAMPLED_VOXELS, check_terms
from kbp_core.protocols.patient import Patient
from kbp_core.protocols.schema import Protocol
from kbp_core.training.spec import BASELINE, CrossValidationResult, Labels, TrainingSpec

_GAP_RATIO_RANGE = (0.7, 1.3)


class InverseTrainingSpec(TrainingSpec):
    """A spec whose labels are the weights that inverse optimisation finds for each past plan."""

    def get_scales(self, protocol: Protocol) -> dict[str, TargetScale]:
        check_terms(protocol)
        return dict.fromkeys(protocol.solver.terms, TargetScale(most=1, link="arcsine"))

    def label_case(self, patient: Patient, engine: Engine) -> Labels:
        inversion = invert(patient, engine, sample=MAX_SAMPLED_VOXELS)
        metadata: JsonObject = {"gap_ratio": inversion.gap_ratio, "fluence": inversion.fluence.tolist()}
        outlier_diagnostics = []
        if not _GAP_RATIO_RANGE[0] <= inversion.gap_ratio <= _GAP_RATIO_RANGE[1]:
            finding = (
                "could have been much better"
                if inversion.gap_ratio < 1
                else "is far beyond the protocol's beams"
            )
            message = (
                f"Its gap ratio is {inversion.gap_ratio:.2f}: the plan {finding}, so its weights say little."
            )
            outlier_diagnostics.append(Diagnostic("unusual_gap_ratio", "review", message))
        return Labels(inversion.weights, metadata, inversion.diagnostics, tuple(outlier_diagnostics))

    def compute_losses(self, errors: FloatArray, baseline_errors: FloatArray) -> FloatArray:
        """Sum the squared errors without standardising, since all weights share one scale."""
        return np.nansum(errors**2, axis=1)


class GenericTrainingSpec(InverseTrainingSpec):
    """The spec for a site that is defined only by its protocol. Any structure, and so any term, may be missing."""

    default_method = "reversed"
    beamlet_mm = 15.0
    choices = (
        "Labels are the weights of the relative-gap inverse problem, with the protocol's beams, terms and limits.",
        f"Each limit, and each term that is a mean, is taken on at most {MAX_SAMPLED_VOXELS:,} evenly spread voxels.",
        "A term whose structure a case lacks has no label there, and gets no weight in a prediction.",
        "The multinomial model is a fractional-response fit without a penalty. Wald's test and AIC use "
        "Pearson's dispersion.",
    )

    def __init__(self, protocol: Protocol) -> None:
        self.monitored_features = tuple(f"v_{role}" for role in protocol.prescription.target_doses_gy)
        self._required_features = {
            name: f"v_{term.role}"
            for name, term in protocol.solver.terms.items()
            if term.role in (*protocol.structures.optional, *protocol.structures.if_drawn)
        }

    def label_case(self, patient: Patient, engine: Engine) -> Labels:
        labels, terms = super().label_case(patient, engine), patient.protocol.solver.terms
        return labels._replace(
            values={name: w for name, w in labels.values.items() if terms[name].role in patient.structures}
        )

    def create_estimators(self, features: Sequence[str], targets: Sequence[str]) -> dict[str, Estimator]:
        from kbp_core.learn import weight_models as models

        if len(targets) > models.MAX_TARGETS:
            raise InputError(
                f"The protocol has {len(targets)} terms, and a model takes at most {models.MAX_TARGETS}. Remove some."
            )
        common_parameters: JsonObject = {"target_names": targets, "needs": self._required_features}
        return {
            BASELINE: models.AverageWeights(feature_names=[], **common_parameters),
            "multinomial": models.MultinomialWeights(
                feature_names=features, dispersed=True, **common_parameters
            ),
            "neighbours": models.NeighbourWeights(feature_names=features, **common_parameters),
        }

    def evaluate(self, cross_validation: CrossValidationResult) -> JsonObject:
        from kbp_core.training.weight_evaluation import evaluate_any_terms

        return evaluate_any_terms(cross_validation)
