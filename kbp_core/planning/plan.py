"""A finished plan: its dose, scorecard, diagnostics and JSON."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from kbp_core.delivery.complexity import summarize_delivery
from kbp_core.diagnostics import Diagnostic, get_notes, get_review_reasons
from kbp_core.domain.case import Arc
from kbp_core.domain.delivery import DOSE_MODEL_LIMITATIONS, Delivery
from kbp_core.domain.dose import PENCIL_BEAM, Solution
from kbp_core.domain.setup import Setup
from kbp_core.evaluation.goals import GoalResult
from kbp_core.evaluation.metrics import format_metric
from kbp_core.evaluation.scorecard import Scorecard
from kbp_core.planning.autoplan.loop import GoalPlan
from kbp_core.planning.conflicts import diagnose_goal_plan
from kbp_core.planning.predict import Prediction
from kbp_core.planning.score import check_dose_limits, diagnose_scorecard
from kbp_core.planning.serialization import (
    serialize_beams,
    serialize_diagnostics,
    serialize_helper_rules,
    serialize_objectives,
    serialize_patient,
)
from kbp_core.protocols.patient import Patient

Solver = Literal["stock", "lp"]

_NORMALIZATION_RANGE = (0.9, 1.1)  # a factor outside it needs review


@dataclass(frozen=True, eq=False)
class Plan:
    """An optimised dose and its scorecard.

    Attributes
    ----------
    solution
        Its fluence and dose are the optimiser's times `normalization`. Its objective value is not scaled.
    prediction
        The source of the objectives, or None if no model was used.
    arc
        The arc, in machine angles, that the static beams approximate; None for fixed beams.
    refinement
        What refinement tried and changed.
    dose_algorithm
        The name of the algorithm of `solution.dose`.
    goal_plan
        The state in which `optimize_to_goals` ended, or None if it was not used.
    delivery, ideal
        For a deliverable plan, its control points and the fluence-optimised plan that it was made from.
        `setup`, `solution` and `scorecard` are then those of `delivery`.
    """

    patient: Patient
    setup: Setup
    solution: Solution
    scorecard: Scorecard
    engine: str
    solver: Solver
    seconds: float
    prediction: Prediction | None = None
    arc: Arc | None = None
    refinement: tuple[str, ...] = ()
    normalization: float = 1.0
    delivery: Delivery | None = None
    ideal: "Plan | None" = None
    delivery_diagnostics: tuple[Diagnostic, ...] = ()
    goal_plan: GoalPlan | None = None
    dose_algorithm: str = PENCIL_BEAM
    algorithm_diagnostics: tuple[Diagnostic, ...] = ()

    @property
    def lost_goals(self) -> tuple[GoalResult, ...]:
        """The goal results whose status is worse than in the ideal plan."""
        return self.scorecard.find_regressions(self.ideal.scorecard) if self.ideal else ()

    @property
    def is_stopped(self) -> bool:
        """Whether a `PlanMonitor` stopped the optimisation early."""
        return bool(self.goal_plan and self.goal_plan.is_stopped)

    @property
    def diagnostics(self) -> tuple[Diagnostic, ...]:
        """The review reasons, then the notes: each from the prediction or patient, the solution and the dose."""
        diagnostics = (
            *(self.prediction or self.patient).diagnostics,
            *self.solution.diagnostics,
            *self.delivery_diagnostics,
            *self.algorithm_diagnostics,
            *diagnose_scorecard(self.scorecard),
            *(diagnose_goal_plan(self.goal_plan, self.scorecard) if self.goal_plan else ()),
            *self._diagnose_dose(),
        )
        return tuple(sorted(diagnostics, key=lambda diagnostic: not diagnostic.needs_review))

    @property
    def notes(self) -> tuple[str, ...]:
        return get_notes(self.diagnostics)

    @property
    def review_reasons(self) -> tuple[str, ...]:
        return get_review_reasons(self.diagnostics)

    def _diagnose_dose(self) -> Iterator[Diagnostic]:
        patient = self.patient
        if names := ", ".join(f"{goal.role} {format_metric(goal.metric)}" for goal in self.lost_goals):
            message = f"The deliverable plan falls short of the ideal one in: {names}."
            yield Diagnostic("goals_lost_in_delivery", "review", message)
        if not _NORMALIZATION_RANGE[0] <= self.normalization <= _NORMALIZATION_RANGE[1]:
            message = "Normalising changed the dose by over 10 %: the objectives conflict with coverage."
            yield Diagnostic("large_normalization", "review", message)
        # The linear program enforces the limits on the pencil beam, or reports their relaxation.
        if self.solver == "stock" or self.dose_algorithm != PENCIL_BEAM:
            yield from check_dose_limits(patient, self.scorecard.dvhs)
        if self.prediction:
            for message in self.prediction.compare_with_dvh_intervals(self.scorecard.dvhs).values():
                if self.dose_algorithm != PENCIL_BEAM and self.prediction.model.understates_lung_plans:
                    caveat = " The model learnt from plans on the pencil beam, which need less dose around the target."
                    yield Diagnostic("dvh_above_pencil_beam_model", "note", message + caveat)
                else:
                    yield Diagnostic("dvh_worse_than_predicted", "review", message)
        if self.delivery:
            yield Diagnostic("dose_model_limitations", "note", DOSE_MODEL_LIMITATIONS)
        if patient.protocol.scoring.normalize_pct is not None:
            yield Diagnostic(
                "dose_normalized",
                "note",
                f"Fluence and dose were multiplied by {self.normalization:.3f}, so that "
                f"{patient.protocol.scoring.normalize_pct:g} % of the target gets {patient.prescription.dose_gy:g} Gy.",
            )

    def as_json(self) -> dict[str, Any]:
        """Serialise as `result.json` stores it. Without a prediction, `model` is None and its keys are absent."""
        return {
            "format": 1,
            **self._serialize_inputs(),
            "objectives": serialize_objectives(self.setup.structures, self.setup.objectives),
            **serialize_diagnostics(self.diagnostics),
            "engine": self.engine,
            "solver": self.solver,
            "dose_algorithm": self.dose_algorithm,
            "beams": serialize_beams(self.setup.beams),
            "grid_mm": self.setup.grid_mm,
            "normalization": self.normalization,
            **self.scorecard.as_json(),
            "refinement": list(self.refinement),
            "seconds": self.seconds,
            **self._serialize_delivery(),
        }

    def _serialize_inputs(self) -> dict[str, Any]:
        if self.prediction:
            return self.prediction.as_json()
        goal_plan = (self.ideal or self).goal_plan
        return {
            "site": self.patient.protocol.site,
            "model": None,
            **serialize_patient(self.patient),
            "goal_driven": bool(goal_plan),
            "helper_structures": serialize_helper_rules(goal_plan.template.helper_rules if goal_plan else {}),
        }

    def _serialize_delivery(self) -> dict[str, Any]:
        if not (self.delivery and self.ideal):
            return {}
        scorecard = self.ideal.scorecard.as_json()
        return {
            "delivery": summarize_delivery(
                self.delivery, self.patient.protocol.delivery, self.patient.prescription
            ),
            "ideal": {
                "metrics": scorecard["metrics"],
                "goals": scorecard["goals"],
                "beams": serialize_beams(self.ideal.setup.beams),
                "normalization": self.ideal.normalization,
                "seconds": self.ideal.seconds,
            },
        }
