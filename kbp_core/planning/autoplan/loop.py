"""The loop that meets goals in order of priority, then lowers organ dose for as long as no goal is lost."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Generic, Protocol, TypeVar, runtime_checkable

from kbp_core.domain.objectives import Objective
from kbp_core.geometry.grid import Image
from kbp_core.planning.autoplan.control import GoalController
from kbp_core.planning.autoplan.evaluate import Evaluation, GoalEvaluator
from kbp_core.planning.autoplan.misses import Conflict, find_conflicts, rank_evaluation
from kbp_core.planning.autoplan.monitor import NO_MONITOR, PlanMonitor, RoundReport
from kbp_core.planning.autoplan.template import Adjustment, GoalObjectives, Tuning
from kbp_core.progress import Progress, ignore_progress

MAX_GOAL_ROUNDS = 30
_BISECTION_ROUNDS, _CONFIRMATION_ROUNDS = 2, 3
_SPARING_STEPS = (6.0, 3.0, 3.0, 3.0)  # the factors on the sparing objectives
_PROMISING_GAIN = 0.06  # the relative fall, before any repair, that earns a step all of its repair rounds
_MIN_GAIN = 0.08  # the relative fall of organ dose that is worth another sparing step
_MIN_REPAIR_GAINS = (0.03, 0.01, 0.01, 0.0)  # the relative fall that is worth each round of repairing goals
_MIN_APPROACH = 0.006  # of the highest prescribed dose: what conceded goals must stand to regain
_STALL_RATIO = 0.75  # two rounds that leave this much of the shortfall end the restoring of goals


class HasDose(Protocol):
    @property
    def dose(self) -> Image: ...


SolutionT = TypeVar("SolutionT", bound=HasDose)


@runtime_checkable
class DoseEstimate(Protocol):
    """A solution whose dose is an estimate. It steers the next round, and never ends a stage or is the result."""

    def verify(self) -> Any:
        """Return the solution with the algorithm's own dose."""
        ...


class Solver(Protocol[SolutionT]):
    """Minimises stock objectives over any variables, such as fluences or apertures."""

    def solve(
        self, objectives: Sequence[Objective], start: SolutionT | None, effort: float, progress: Progress
    ) -> SolutionT:
        """Return a new solution. `start` is None or an earlier one, and must not be modified.

        An `effort` of 1 should absorb a small change of the objectives. Convergence is not required.
        If the dose algorithm is slow, the solution may be a `DoseEstimate`.
        """
        ...


@dataclass(frozen=True, eq=False)
class GoalPlan(Generic[SolutionT]):
    """A solution and the stock `objectives` that produced it. Its dose was judged times `normalization`."""

    template: GoalObjectives
    solution: SolutionT
    objectives: tuple[Objective, ...]
    normalization: float
    conflicts: tuple[Conflict, ...]
    tuning: Tuning
    organ_dose_gy: float  # the weighted mean that sparing lowers
    round_count: int
    is_stopped: bool = False  # by the monitor, before the loop ended


def assess_solution(template: GoalObjectives, solution: SolutionT) -> GoalPlan[SolutionT]:
    """Return a solution of the template's initial objectives as a result that the loop can continue from."""
    evaluation = GoalEvaluator(template, solution.dose.grid).evaluate(solution.dose)
    conflicts = find_conflicts(template, GoalController(template).states, evaluation)
    objectives, organ_dose_gy = template.build_objectives(), evaluation.organ_dose_gy
    return GoalPlan(
        template, solution, objectives, evaluation.normalization, conflicts, Tuning(), organ_dose_gy, 0
    )


def optimize_to_goals(
    template: GoalObjectives,
    solver: Solver[SolutionT],
    *,
    previous: GoalPlan | None = None,
    start: SolutionT | None = None,
    max_goal_rounds: int = MAX_GOAL_ROUNDS,
    progress: Progress = ignore_progress,
    monitor: PlanMonitor = NO_MONITOR,
) -> GoalPlan[SolutionT]:
    """Adjust the objectives of `template` until the solver's plan meets the goals, then lower organ dose.

    Parameters
    ----------
    template
        From `derive_objectives`.
    solver
        Called once in each round.
    previous
        A result for the same template, possibly from another solver. The loop continues from its objectives and
        only restores the goals that it met: use it for apertures, or after a change of the dose correction.
    start
        The solver's warm start for the first round.
    max_goal_rounds
        The most rounds to spend on meeting goals, at least 1.
    monitor
        Gets each round's result, and can stop the loop.

    Returns
    -------
    GoalPlan
        The best plan found. Its `conflicts` name each goal that it misses.
    """
    search = _Search(template, solver, previous, start, progress, monitor)
    is_stopped = True
    with suppress(_StopRequested):
        search.meet_goals(max_goal_rounds, stops_on_stall=previous is not None)
        if previous is None:
            search.approach_conceded_goals()
            if not template.is_supplement:
                search.lower_organ_dose()
        is_stopped = False
    best = search.verify_round(search.best)
    earlier = {conflict.goal: conflict.limiting_goals for conflict in previous.conflicts} if previous else {}
    conflicts = tuple(
        replace(
            conflict,
            limiting_goals=earlier.get(conflict.goal, conflict.limiting_goals),
            is_stopped=is_stopped,
        )
        for conflict in find_conflicts(template, search.controller.states, best.evaluation)
    )
    return GoalPlan(
        template,
        best.solution,
        best.objectives,
        best.evaluation.normalization,
        conflicts,
        Tuning(dict(zip(map(str, template.goals), best.adjustments, strict=True)), best.sparing_scale),
        best.evaluation.organ_dose_gy,
        search.round_count,
        is_stopped,
    )


class _StopRequested(Exception):
    """Unwinds the search when the monitor requests a stop."""


@dataclass(frozen=True, eq=False)
class _Round(Generic[SolutionT]):
    solution: SolutionT
    objectives: tuple[Objective, ...]
    adjustments: tuple[Adjustment, ...]
    sparing_scale: float
    evaluation: Evaluation
    stage: str

    @property
    def is_estimate(self) -> bool:
        return isinstance(self.solution, DoseEstimate)


class _Search(Generic[SolutionT]):
    best: _Round[SolutionT]  # set by the first round

    def __init__(
        self,
        template: GoalObjectives,
        solver: Solver[SolutionT],
        previous: GoalPlan | None,
        start: SolutionT | None,
        progress: Progress,
        monitor: PlanMonitor,
    ) -> None:
        self._template, self._solver, self._progress, self._monitor = template, solver, progress, monitor
        self._sparing_scale = previous.tuning.sparing_scale if previous else 1.0
        self._evaluator: GoalEvaluator | None = None
        missed_values = (
            {conflict.goal: conflict.value for conflict in previous.conflicts} if previous else None
        )
        adjustments = template.get_adjustments(previous.tuning if previous else None)
        self.controller = GoalController(template, adjustments, missed_values)
        self._solution = start
        self.round_count = 0

    def meet_goals(self, max_round_count: int, *, stops_on_stall: bool) -> None:
        """Run rounds until every working limit is met."""
        shortfalls_gy: list[float] = []
        best_estimate = None
        for index in range(max(max_round_count, 1)):
            current = self._run_round("Meeting goals", effort=1.0 if index < 4 else 1.5)
            if current.is_estimate:
                best_estimate = min(current, best_estimate or current, key=self._rank)
            is_first = not index or self.best.is_estimate  # an estimate stands in until a dose is verified
            is_better = is_first or (not current.is_estimate and self._rank(current) <= self._rank(self.best))
            self._record_round(current, is_best=is_better)
            if not (missed := self.controller.find_missed(current.evaluation)):
                break
            self.controller.update(current.evaluation)
            shortfalls_gy.append(sum(state.last_excess_gy for state in missed))
            is_stalled = index >= 2 and min(shortfalls_gy[-2:]) > _STALL_RATIO * shortfalls_gy[-3]
            # A major deviation is worth all of the rounds, and so is a goal that alternates with another.
            if (
                stops_on_stall
                and is_stalled
                and all(self.controller.is_minor_and_persistent(s) for s in missed)
            ):
                break
            self.controller.resolve_stalls(current.evaluation)
        if not current.is_estimate and self._rank(current)[0] <= self._rank(self.best)[0]:
            self.best = current
        if best_estimate and (
            self.best.is_estimate or self._rank(best_estimate)[0] < self._rank(self.best)[0]
        ):
            self._confirm_estimate(best_estimate)

    def _confirm_estimate(self, estimate: _Round[SolutionT]) -> None:
        """Verify `estimate`, and repair the goals that only the estimate met. Keep the result if it is the best."""
        current = self.verify_round(estimate)
        self.best = current if self.best.is_estimate else min(self.best, current, key=self._rank)
        self.controller.interpolate_conceded(estimate.adjustments, 0.0)
        self.controller.hold_estimate(estimate.evaluation)
        for _ in range(_CONFIRMATION_ROUNDS):
            if not self.controller.find_missed(current.evaluation):
                return
            self.controller.update(current.evaluation)
            current = self._run_round("Meeting goals", effort=1.0)
            if self._rank(current)[0] < self._rank(self.best)[0]:
                current = self.verify_round(current)
            self._record_round(current, is_best=self._rank(current)[0] < self._rank(self.best)[0])

    def approach_conceded_goals(self) -> None:
        """Bisect how far the conceded goals' objectives must retreat."""
        best = self.best
        min_gain_gy = _MIN_APPROACH * self._template.task.reference_gy
        if not any(
            state.adjustment_at_concession
            and not (state.is_within_variation and measurement.meets(state.limit))
            and measurement.get_excess_gy(state.goal.limit) > state.excess_at_concession_gy + min_gain_gy
            for state, measurement in zip(self.controller.states, best.evaluation.measurements, strict=True)
        ):
            return
        start, low, high = best.adjustments, 0.0, 1.0
        for _ in range(_BISECTION_ROUNDS):
            fraction = (low + high) / 2
            self.controller.interpolate_conceded(start, fraction)
            current = self._run_round("Approaching missed goals", effort=1.0)
            if self._rank(current) < self._rank(self.best):
                current = self.verify_round(current)
            is_best = self._rank(current) < self._rank(self.best)
            self._record_round(current, is_best=is_best)
            low, high = (fraction, high) if is_best else (low, fraction)

    def lower_organ_dose(self) -> None:
        """Raise the sparing objectives in steps, for as long as a round keeps all that `best` meets."""
        self.controller.interpolate_conceded(self.best.adjustments, 0.0)
        self.controller.hold_conceded(self.best.evaluation)
        for step in _SPARING_STEPS:
            current, reference_gy = self.best, self.best.evaluation.organ_dose_gy
            self._sparing_scale *= step
            lowest_gy = reference_gy
            for min_gain in _MIN_REPAIR_GAINS:
                self.controller.update(current.evaluation)
                current = self._run_round("Lowering organ dose", effort=1.0)
                if self._regains_goal(current) and self._regains_goal(current := self.verify_round(current)):
                    self._record_round(current, is_best=True)
                    self.controller.hold_conceded(current.evaluation)
                    break
                is_missed = bool(self.controller.find_missed(current.evaluation))
                is_lower = current.evaluation.organ_dose_gy < (1 - min_gain * is_missed) * reference_gy
                self._record_round(current, is_best=is_lower and not is_missed)
                lowest_gy = min(lowest_gy, current.evaluation.organ_dose_gy)
                if is_lower and not is_missed:
                    break
                # A repair often overshoots, and the next round takes the surplus coverage back.
                if not is_lower and (
                    step != _SPARING_STEPS[0] or lowest_gy > (1 - _PROMISING_GAIN) * reference_gy
                ):
                    return
            else:
                return
            if current.evaluation.organ_dose_gy > (1 - _MIN_GAIN) * reference_gy:
                return

    def _regains_goal(self, result: _Round[SolutionT]) -> bool:
        """Return whether `result` meets a goal that `best` misses, loses none, and ranks higher."""
        is_subset = set(result.evaluation.missed_goals) < set(self.best.evaluation.missed_goals)
        return is_subset and self._rank(result) < self._rank(self.best)

    def _record_round(self, result: _Round[SolutionT], *, is_best: bool) -> None:
        if is_best:
            self.best = result
        evaluation, dose = result.evaluation, result.solution.dose
        dose = Image(dose.grid, dose.values * evaluation.normalization)
        self._monitor.on_round(
            RoundReport(result.stage, self.round_count, dose, evaluation.missed_goals, is_best)
        )

    def _rank(self, result: _Round[SolutionT]) -> tuple[list[tuple[int, ...]], float]:
        return rank_evaluation(self._template, result.evaluation)

    def _run_round(self, stage: str, effort: float) -> _Round[SolutionT]:
        if self.round_count and self._monitor.is_stop_requested():
            raise _StopRequested
        self.round_count += 1
        stage = f"{stage}, round {self.round_count}"
        self._progress(stage, None)
        adjustments = self.controller.adjustments
        objectives = self._template.build_objectives(adjustments, self._sparing_scale)
        solution = self._solver.solve(
            objectives, self._solution, effort, lambda *_: self._progress(stage, None)
        )
        self._solution = solution
        result = _Round(
            solution, objectives, adjustments, self._sparing_scale, self._evaluate(solution), stage
        )
        return result if self.controller.find_missed(result.evaluation) else self.verify_round(result)

    def verify_round(self, result: _Round[SolutionT]) -> _Round[SolutionT]:
        if not isinstance(result.solution, DoseEstimate):
            return result
        self._solution = solution = result.solution.verify()
        return replace(result, solution=solution, evaluation=self._evaluate(solution))

    def _evaluate(self, solution: SolutionT) -> Evaluation:
        self._evaluator = self._evaluator or GoalEvaluator(self._template, solution.dose.grid)
        return self._evaluator.evaluate(solution.dose)
