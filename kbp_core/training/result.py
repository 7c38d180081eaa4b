"""The result of training or validating a model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from kbp_core.diagnostics import Diagnostic, get_review_reasons
from kbp_core.learn.dataset import JsonObject, TrainingCase
from kbp_core.learn.model_file import Model
from kbp_core.training import dvh_validation
from kbp_core.training.cohort import Cohort
from kbp_core.training.commissioning import CommissioningResult
from kbp_core.training.outliers import Outlier
from kbp_core.training.spec import CrossValidationResult


@dataclass(frozen=True, eq=False)
class TrainingResult:
    """A model, and its performance on a cohort.

    Attributes
    ----------
    model
        The trained or validated model.
    cohort
        The labelled cases.
    cross_validation
        Each method's predictions.
    figures
        Summary statistics, which contain no case names.
    outlier_findings
        Why each outlier is one, by pseudonym.
    diagnostics
        Findings about the model and the run.
    dvhs
        The results of the DVH model, if there is one.
    commissioning
        The plans of held-out cases beside their past plans, and the verdict. The API adds it.
    """

    model: Model
    cohort: Cohort
    cross_validation: CrossValidationResult
    figures: JsonObject
    outlier_findings: Mapping[str, Sequence[Outlier]]
    diagnostics: tuple[Diagnostic, ...]
    dvhs: dvh_validation.DvhValidationResult | None = None
    commissioning: CommissioningResult | None = None

    @property
    def outliers(self) -> dict[str, str]:
        """The reasons of each outlier as one text, by pseudonym."""
        return {key: " ".join(o.reason for o in findings) for key, findings in self.outlier_findings.items()}

    @property
    def warnings(self) -> tuple[str, ...]:
        """The messages of all `diagnostics`."""
        return tuple(diagnostic.message for diagnostic in self.diagnostics)

    def as_json(self) -> JsonObject:
        """Serialise as the output of the `train` and `validate` commands."""
        targets = list(self.cross_validation.scales)
        rows = zip(
            self.cross_validation.examples,
            self.cross_validation.predicted[self.cross_validation.chosen].tolist(),
            strict=True,
        )
        return {
            "site": self.model.site,
            "model": self.model.name,
            "simulated": self.cohort.simulated_count > 0,
            "model_sha256": self.model.compute_digest(),
            "sign_off": self.model.get_sign_off().as_json(),
            **({"commissioning": self.commissioning.as_json()} if self.commissioning else {}),
            **self.figures,
            "included": [
                self._serialize_example(example, dict(zip(targets, row, strict=True)))
                for example, row in sorted(rows, key=lambda pair: pair[0].entry)
            ],
            "excluded": [{"case": case, "reason": reason} for case, reason in self.cohort.excluded.items()],
            **(
                {"dvh_cases": self.dvhs.serialize_cases(), "dvh_left_out": self.dvhs.omissions}
                if self.dvhs
                else {}
            ),
            "warnings": list(self.warnings),
            "diagnostics": [diagnostic.as_json() for diagnostic in self.diagnostics],
        }

    def _serialize_example(self, example: TrainingCase, predicted: Mapping[str, float]) -> JsonObject:
        review_reasons = get_review_reasons(example.outlier_diagnostics)
        findings = self.outlier_findings.get(example.pseudonym, ())
        return {
            "case": example.entry,
            "pseudonym": example.pseudonym,
            "labels": dict(example.labels),
            "predicted": {name: value for name, value in predicted.items() if np.isfinite(value)},
            **({"gap_ratio": example.metadata["gap_ratio"]} if "gap_ratio" in example.metadata else {}),
            **({"doubt": " ".join(review_reasons)} if review_reasons else {}),
            "outlier": " ".join(outlier.reason for outlier in findings) or None,
            "outlier_kinds": list(dict.fromkeys(outlier.kind for outlier in findings)),
            "warnings": list(example.warnings),
            "diagnostics": [
                diagnostic.as_json()
                for diagnostic in dict.fromkeys((*example.outlier_diagnostics, *example.diagnostics))
            ],
        }
