"""Optimisation and scoring of a plan, from a prediction or from a patient's own beams and objectives."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, get_args

from kbp_core.domain.case import Arc
from kbp_core.domain.dose import Engine, InfluenceMatrix, Solution
from kbp_core.domain.setup import Beams, Setup
from kbp_core.dose.selection import diagnose_algorithm
from kbp_core.errors import InputError
from kbp_core.optimize.stock import StockProblem
from kbp_core.planning.autoplan.loop import optimize_to_goals
from kbp_core.planning.autoplan.monitor import NO_MONITOR, PlanMonitor
from kbp_core.planning.autoplan.solvers import FluenceSolution, FluenceSolver
from kbp_core.planning.autoplan.template import GoalObjectives, Tuning
from kbp_core.planning.goal_objectives import (
    add_helper_structures,
    build_goal_setup,
    derive_goal_objectives,
    replace_objectives,
)
from kbp_core.planning.plan import Plan, Solver
from kbp_core.planning.predict import Prediction
from kbp_core.planning.score import normalize_dose, score_dose
from kbp_core.progress import Progress, ignore_progress
from kbp_core.protocols.patient import Patient

if TYPE_CHECKING:
    from kbp_core.optimize.lp import LinearProblem


class Planner:
    """Makes plans with one engine and solver. It caches the linear problem of the last patient and beams.

    Parameters
    ----------
    engine
        The dose engine.
    solver
        "stock" for matRad's objectives, or "lp" for the protocol's linear problem.
    monitor
        Gets each round of planning to goals, and can stop it. Other optimisations have no rounds.

    Raises
    ------
    InputError
        If `solver` is unknown.
    """

    def __init__(
        self, engine: Engine, *, solver: Solver = "stock", monitor: PlanMonitor = NO_MONITOR
    ) -> None:
        if solver not in get_args(Solver):
            raise InputError(f"Invalid `solver=\"{solver}\"`: expected 'stock' or 'lp'.")
        self.engine, self.solver, self.monitor = engine, solver, monitor
        self._linear_cache: tuple[tuple[Patient, Beams], InfluenceMatrix, LinearProblem] | None = None

    def plan(self, prediction: Prediction, progress: Progress = ignore_progress) -> Plan:
        """Plan with the beams and values of `prediction`: to its goals, unless it has the protocol's own objectives.

        The plan's `prediction` has the final objectives. See `plan_setup` for the errors.
        """
        start_time = time.perf_counter()
        if self.solver == "lp":
            prediction = replace(prediction, uses_protocol_objectives=True)
        if prediction.is_goal_driven and prediction.get_overrides().objectives is None:
            prediction = replace(prediction, tuning=Tuning()) if prediction.tuning.adjustments else prediction
            setup = prediction.build_setup()
            plan = self.plan_template(
                prediction.patient, setup, prediction.goal_objectives, progress=progress
            )
            assert plan.goal_plan is not None
            prediction = replace(prediction, tuning=plan.goal_plan.tuning)
        else:
            setup = prediction.build_setup()
            plan = self.plan_setup(prediction.patient, setup, weights=prediction.values, progress=progress)
        return replace(
            plan, prediction=prediction, arc=prediction.arc, seconds=time.perf_counter() - start_time
        )

    def plan_goals(
        self,
        patient: Patient,
        gantry_deg: Sequence[float] | None = None,
        *,
        arc: Arc | None = None,
        progress: Progress = ignore_progress,
    ) -> Plan:
        """Plan to a patient's goals, without a model.

        Parameters
        ----------
        patient
            The case, matched to a protocol.
        gantry_deg
            The beams' angles; by default the protocol's.
        arc
            The arc that the beams approximate, if the plan is to be delivered as arcs.
        progress
            Called at each stage. It may raise to cancel.

        Returns
        -------
        Plan
            The plan, whose `prediction` is None.

        Raises
        ------
        InputError
            If the solver is "lp", there are no beams, or the case is unfit for dose.
        RunError
            If the engine fails, or the dose cannot be normalised.
        """
        start_time = time.perf_counter()
        if self.solver == "lp":
            raise InputError('The linear program needs a model\'s weights. Use `solver="stock"`.')
        if not (gantry_deg := gantry_deg or patient.protocol.beams.gantry_deg):
            raise InputError(f"The {patient.protocol.site} protocol has no fixed beams. Give `gantry_deg`.")
        template = derive_goal_objectives(patient)
        setup = build_goal_setup(patient, gantry_deg, template.build_objectives(), template.structures)
        plan = self.plan_template(patient, setup, template, progress=progress)
        return replace(plan, arc=arc, seconds=time.perf_counter() - start_time)

    def plan_template(
        self,
        patient: Patient,
        setup: Setup,
        template: GoalObjectives,
        *,
        start: FluenceSolution | None = None,
        progress: Progress = ignore_progress,
    ) -> Plan:
        """Run `optimize_to_goals` on the beams of `setup`. Another engine than the built-in one solves its result."""
        start_time = time.perf_counter()
        algorithm = self.engine.select_algorithm(setup)
        extended_setup = add_helper_structures(setup, template)
        problem = StockProblem(algorithm.create_influence(extended_setup, progress))
        goal_plan = optimize_to_goals(
            template, FluenceSolver(problem, algorithm), start=start, progress=progress, monitor=self.monitor
        )
        setup = replace_objectives(setup, goal_plan.objectives, template.structures)
        fluence, dose = goal_plan.solution.fluence, goal_plan.solution.dose
        engine_name = "builtin" if goal_plan.is_stopped else self.engine.name
        if engine_name == "builtin":
            solution = Solution(
                fluence, dose, problem.evaluate_objectives(setup.objectives, fluence, dose.values)
            )
        else:
            del problem  # frees its memory for the engine
            solution = self.engine.optimize(setup, progress)
        plan = self._score(patient, setup, solution, start_time, progress)
        return replace(plan, goal_plan=goal_plan, engine=engine_name)

    def plan_setup(
        self,
        patient: Patient,
        setup: Setup,
        *,
        weights: Mapping[str, float] | None = None,
        arc: Arc | None = None,
        progress: Progress = ignore_progress,
    ) -> Plan:
        """Optimise, normalise and score a plan, without a model.

        Parameters
        ----------
        patient
            The case, matched to a protocol.
        setup
            The result of `patient.build_setup(gantry_deg, objectives)`.
        weights
            The weight of each of the protocol's terms. Only the "lp" solver needs them.
        arc
            The arc that the beams approximate, if the plan is to be delivered as arcs.
        progress
            Called at each stage. It may raise to cancel.

        Returns
        -------
        Plan
            The plan, whose `prediction` is None.

        Raises
        ------
        InputError
            If an objective's structure has no dose voxel, or the "lp" solver lacks terms or weights.
        RunError
            If the engine fails, or the dose cannot be normalised.
        """
        start_time = time.perf_counter()
        for role in {objective.role for objective in setup.objectives}:
            setup.require_voxels(role)  # saving would fail on this, after the optimisation
        if self.solver == "stock":
            solution = self.engine.optimize(setup, progress)
        else:
            solution = self._solve_linear(patient, setup, weights or {}, progress)
        return replace(self._score(patient, setup, solution, start_time, progress), arc=arc)

    def _score(
        self, patient: Patient, setup: Setup, solution: Solution, start_time: float, progress: Progress
    ) -> Plan:
        progress("Scoring", None)
        dose, normalization = normalize_dose(patient, solution.dose)
        algorithm_name = self.engine.select_algorithm(setup).name
        return Plan(
            patient,
            setup,
            replace(solution, fluence=solution.fluence * normalization, dose=dose),
            score_dose(patient, dose),
            self.engine.name,
            self.solver,
            time.perf_counter() - start_time,
            normalization=normalization,
            dose_algorithm=algorithm_name,
            algorithm_diagnostics=tuple(diagnose_algorithm(setup, algorithm_name)),
        )

    def _solve_linear(
        self, patient: Patient, setup: Setup, weights: Mapping[str, float], progress: Progress
    ) -> Solution:
        from kbp_core.planning.linear_problem import build_linear_problem, diagnose_relaxation

        terms = patient.protocol.solver.terms
        if not terms:
            raise InputError(
                f'The {patient.protocol.site} protocol has no linear problem. Use `solver="stock"`.'
            )
        if missing_terms := [name for name in terms if name not in weights]:
            raise InputError(f"Invalid `weights`: the linear problem also needs {', '.join(missing_terms)}.")
        if self._linear_cache is None or self._linear_cache[0] != (patient, setup.beams):
            influence = self.engine.influence(setup, progress)
            self._linear_cache = (
                (patient, setup.beams),
                influence,
                build_linear_problem(patient, setup, influence),
            )
        _, influence, problem = self._linear_cache
        result = problem.forward({name: weights[name] for name in terms}, progress)
        return Solution(
            result.fluence,
            self.engine.compute_dose(setup, influence, result.fluence),
            result.objective,
            diagnose_relaxation(result),
        )
