"""The prostate's training spec: inverse weights as labels, and the candidate estimators."""

from collections.abc import Sequence

from kbp_core.learn.dataset import Estimator, JsonObject
from kbp_core.planning.linear_problem import MAX_SAMPLED_VOXELS
from kbp_core.training.spec import BASELINE, CrossValidationResult
from kbp_core.training.specs.generic import InverseTrainingSpec

# Adjacent features are highly correlated, so a few represent each curve.
BALANCE_FEATURES = ("ov_0.0", "ov_0.4", "ov_1.0", "ovsr_0.0", "ovsb_0.0", "ovsr_1.0", "ovsb_1.0")
# The weights mainly affect the dose at larger distances from the target.
_SENSITIVITY_FEATURES = ("ov_0.4", "ovsr_0.4", "ovsr_1.6", "ovsb_0.4", "ovsb_1.6")


class ProstateTrainingSpec(InverseTrainingSpec):
    monitored_features = ("ov_0.4", "ovsr_0.0")
    choices = (
        "Overlaps are fractions of the whole organ, and slopes are in fraction per cm.",
        "Labels are the duals of the relative-gap inverse problem, with the protocol's beams, terms and limits.",
        f"Each term that is a mean is taken on at most {MAX_SAMPLED_VOXELS:,} evenly spread voxels.",
        "The paper's regressions are fractional-response fits without a penalty. Wald's test and AIC assume a "
        "dispersion of 1.",
        "Nearest neighbours are found on standardised features, and a kernel reaches to the first case left out.",
    )

    def create_estimators(self, features: Sequence[str], targets: Sequence[str]) -> dict[str, Estimator]:
        from kbp_core.learn import weight_models as models

        return {
            BASELINE: models.AverageWeights(feature_names=[], target_names=targets),
            "logistic": models.LogisticWeights(feature_names=features, target_names=targets),
            "multinomial": models.MultinomialWeights(feature_names=features, target_names=targets),
            "neighbours": models.NeighbourWeights(feature_names=features, target_names=targets),
            "balance": models.BalanceWeights(feature_names=BALANCE_FEATURES, target_names=targets),
        }

    def evaluate(self, cross_validation: CrossValidationResult) -> JsonObject:
        from kbp_core.training.weight_evaluation import evaluate_organ_pair

        return evaluate_organ_pair(cross_validation, _SENSITIVITY_FEATURES)
