"""The sensitivity of one patient's plan to the weights, and weights that spare an organ at negligible cost."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kbp_core.diagnostics import Diagnostic
from kbp_core.domain.dose import Engine
from kbp_core.learn.model_file import Model, list_bundled_models, read_model
from kbp_core.planning.dvh_envelope import DvhEnvelope, compute_dvh_envelope
from kbp_core.planning.linear_problem import check_terms
from kbp_core.planning.model_checks import check_training_settings
from kbp_core.planning.predict import Prediction
from kbp_core.planning.replan import (
    Doses,
    Replanner,
    compute_volume_metrics,
    get_leading_organs,
    scale_metric_doses_gy,
)
from kbp_core.progress import Progress, ignore_progress

MIN_GAIN_PCT, MAX_COST_PCT = 1.0, 0.25  # in points of an organ's volume

Metrics = Mapping[str, float]


@dataclass(frozen=True)
class Suggestion:
    """Weights that lower the first metric of `spared` by `gain_pct`, and raise none by more than `cost_pct`."""

    weights: dict[str, float]
    spared: str
    other: str
    gain_pct: float
    cost_pct: float

    def as_json(self) -> dict[str, Any]:
        return {
            "weights": self.weights,
            "spared": self.spared,
            "other": self.other,
            "gain_pct": self.gain_pct,
            "cost_pct": self.cost_pct,
        }


@dataclass(frozen=True, eq=False)
class TradeoffResult:
    """The DVH envelope, and `own`: the doses for the prediction's weights.

    An organ is insensitive if its envelope's area is smaller than its entry in `limits_gy_pct`, which is the tenth
    percentile in the cohort of `sensitivity_model`. Without such a cohort, there are no limits.
    """

    prediction: Prediction
    envelope: DvhEnvelope
    predicted_doses: Doses
    quick: bool
    sensitivity_model: str | None
    limits_gy_pct: Mapping[str, float]
    sweep_diagnostics: tuple[Diagnostic, ...]

    @property
    def diagnostics(self) -> tuple[Diagnostic, ...]:
        return (*self.prediction.diagnostics, *self.sweep_diagnostics)

    @property
    def notes(self) -> tuple[str, ...]:
        """All messages but the prediction's review reasons."""
        return (*self.prediction.notes, *(diagnostic.message for diagnostic in self.sweep_diagnostics))

    @property
    def metric_doses_gy(self) -> tuple[float, ...]:
        """The doses at which `compute_metrics` measures volumes."""
        return scale_metric_doses_gy(self.prediction.patient.dose_scale)

    @property
    def organs(self) -> list[str]:
        return get_leading_organs(self.prediction.patient)

    def compute_metrics(self, doses: Doses) -> dict[str, float]:
        return compute_volume_metrics(doses, self.organs, self.prediction.patient.dose_scale)

    def is_insensitive(self, role: str) -> bool | None:
        return (
            self.envelope.compute_area_gy_pct(role) < self.limits_gy_pct[role]
            if role in self.limits_gy_pct
            else None
        )

    @property
    def suggestion(self) -> Suggestion | None:
        interior = slice(1, -1)  # a weight of 0 would leave an organ without any objective
        members = [self.compute_metrics(doses) for doses in self.envelope.doses[interior]]
        return suggest_weights(
            self.organs, self.compute_metrics(self.predicted_doses), members, self.envelope.weights[interior]
        )

    def as_json(self) -> dict[str, Any]:
        prediction, suggestion = self.prediction, self.suggestion
        prediction_json, protocol = prediction.as_json(), prediction.patient.protocol
        return {
            **{
                key: prediction_json[key]
                for key in ("site", "model", "weights", "needs_review", "sensitivity")
            },
            "metrics": self.compute_metrics(self.predicted_doses),
            "beamlet_mm": protocol.beams.beamlet_mm,
            "grid_mm": protocol.solver.grid_mm,
            "blended": self.quick,
            "compared_with": self.sensitivity_model,
            "organs": {
                role: {
                    "area_gy_pct": self.envelope.compute_area_gy_pct(role),
                    "insensitive_below_gy_pct": self.limits_gy_pct.get(role),
                    "insensitive": self.is_insensitive(role),
                }
                for role in self.organs
            },
            "suggestion": suggestion and suggestion.as_json(),
            "cloud": [
                {"weights": weights, "metrics": self.compute_metrics(doses)}
                for weights, doses in zip(self.envelope.weights, self.envelope.doses, strict=True)
            ],
            "warnings": [*prediction.review_reasons, *self.notes],
            "diagnostics": [diagnostic.as_json() for diagnostic in self.diagnostics],
        }


def find_sensitivity_model(model: Model) -> Model | None:
    """Return the model whose cohort defines insensitivity: that of `model`, or else a bundled one of its site."""
    if model.reference_model.sensitivity:
        return model.reference_model
    return next(
        (m for m in map(read_model, list_bundled_models()) if m.site == model.site and m.sensitivity), None
    )


def compute_tradeoff(
    prediction: Prediction,
    engine: Engine,
    sensitivity_model: Model | None,
    *,
    quick: bool = False,
    progress: Progress = ignore_progress,
) -> TradeoffResult:
    """Sweep the weight between the protocol's two leading organs.

    Parameters
    ----------
    prediction
        The patient, and the weights to compare with.
    engine
        The dose engine.
    sensitivity_model
        The result of `find_sensitivity_model`. If None, no organ is classified.
    quick
        Whether to solve 6 of the 20 members, and interpolate the rest.
    progress
        Called before each member. It may raise to cancel.

    Returns
    -------
    TradeoffResult
        The envelope, each organ's classification, and any suggestion.

    Raises
    ------
    InputError
        If the protocol's first two terms are not two organs of the case.
    """
    patient, protocol = prediction.patient, prediction.patient.protocol
    check_terms(protocol)
    planner = Replanner(patient, engine, get_leading_organs(patient), progress)
    predicted_doses = planner.solve({name: prediction.values[name] for name in protocol.solver.terms})
    limits, diagnostics = {}, list(planner.diagnostics)
    if sensitivity_model and sensitivity_model.sensitivity and sensitivity_model.settings:
        resolution = sensitivity_model.settings.beamlet_mm, sensitivity_model.settings.grid_mm
        if check_training_settings(sensitivity_model, protocol, patient.prescription) or resolution != (
            protocol.beams.beamlet_mm,
            protocol.solver.grid_mm,
        ):
            message = (
                f"No organ is classed, since the clouds of '{sensitivity_model.name}' were made "
                "under other settings."
            )
            diagnostics.append(Diagnostic("sensitivity_not_classified", "note", message))
        else:
            limits = {
                role: regression.insensitive_below_gy_pct
                for role, regression in sensitivity_model.sensitivity.organs.items()
            }
            message = (
                "Insensitive means a smaller cloud than nine in ten cases behind the model "
                f"'{sensitivity_model.name}'."
            )
            diagnostics.append(Diagnostic("sensitivity_reference", "note", message))
    envelope = compute_dvh_envelope(planner, quick=quick, progress=progress)
    return TradeoffResult(
        prediction,
        envelope,
        predicted_doses,
        quick,
        sensitivity_model.name if sensitivity_model and limits else None,
        limits,
        tuple(diagnostics),
    )


def suggest_weights(
    organs: Sequence[str], baseline: Metrics, members: Sequence[Metrics], weights: Sequence[dict[str, float]]
) -> Suggestion | None:
    """Return the member that lowers an organ's first metric most, and raises none by over `MAX_COST_PCT`."""
    candidates = []
    for metrics, member_weights in zip(members, weights, strict=True):
        cost_pct = max(0, *(metrics[name] - baseline[name] for name in baseline))
        for spared, other in (organs, organs[::-1]):
            first_metric = next(name for name in baseline if name.startswith(f"{spared}."))
            if (
                cost_pct <= MAX_COST_PCT
                and (gain_pct := baseline[first_metric] - metrics[first_metric]) >= MIN_GAIN_PCT
            ):
                candidates.append(Suggestion(member_weights, spared, other, gain_pct, cost_pct))
    return max(candidates, key=lambda candidate: candidate.gain_pct, default=None)
