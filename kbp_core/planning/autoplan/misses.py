"""The goals that a plan misses: how plans rank by them, and which other goals limit each."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kbp_core.planning.autoplan.control import GoalState
from kbp_core.planning.autoplan.evaluate import Evaluation
from kbp_core.planning.autoplan.goals import PlanningGoal
from kbp_core.planning.autoplan.template import GoalObjectives

_BINDING_SLACK = 0.02  # of the highest prescribed dose
_BINDING_MULTIPLIER = 8.0


@dataclass(frozen=True)
class Conflict:
    """A goal that the plan misses, its `value`, and the goals of at least its priority that limit it."""

    goal: PlanningGoal
    value: float
    limiting_goals: tuple[PlanningGoal, ...]
    is_geometric: bool  # the overlap with a target makes it impossible
    is_stopped: bool = False  # the search ended early, so the cause is unknown

    @property
    def shortfall(self) -> float:
        """The distance from the limit, in the metric's unit."""
        return abs(self.value - self.goal.limit)

    def format_message(self) -> str:
        goal, others = self.goal, "; ".join(map(str, self.limiting_goals))
        unit = f" {goal.parsed_metric.unit}".rstrip()
        miss = (
            f"{goal} is missed by {float(f'{self.shortfall:.2g}'):g}{unit} (reached: {self.value:.4g}{unit})."
        )
        if self.is_geometric:
            return f"{miss} The structures overlap, so it cannot be met together with {others}."
        if self.is_stopped:
            return miss
        return f"{miss} It conflicts with {others}." if others else f"{miss} These beams did not reach it."


def rank_evaluation(template: GoalObjectives, evaluation: Evaluation) -> tuple[list[tuple[int, ...]], float]:
    """Return a sort key: four values for each priority from the highest, then the total excess dose.

    They are the major deviations, the steps of dose by which those exceed dose limits, all misses, and the steps
    of their excess dose.
    """
    step_gy = _BINDING_SLACK * template.task.reference_gy
    totals = {
        p: np.zeros(4) for goal in template.goals for p in (goal.priority, template.get_minor_priority(goal))
    }
    for measurement in evaluation.measurements:
        if not measurement.meets((goal := measurement.goal).limit):
            is_major = goal.variation is None or not measurement.meets(goal.variation)
            steps = measurement.get_excess_gy(goal.limit) / step_gy
            is_dose = not goal.is_default and goal.parsed_metric.is_dose
            priority = goal.priority if is_major else template.get_minor_priority(goal)
            totals[priority] += is_major, steps * (is_major and is_dose), 1, steps
    key = [tuple(map(int, totals[priority])) for priority in sorted(totals)]
    return key, float(sum(total[3] for total in totals.values()))


def find_conflicts(
    template: GoalObjectives, states: Sequence[GoalState], evaluation: Evaluation
) -> tuple[Conflict, ...]:
    """Return the missed goals, each with the goals that limit it.

    Such a goal has no slack or a raised penalty, and was missed right after the other was tightened.
    """
    slack_gy = _BINDING_SLACK * template.task.reference_gy
    pairs = list(zip(states, evaluation.measurements, strict=True))
    binding = [
        state
        for state, measurement in pairs
        if state.multiplier >= _BINDING_MULTIPLIER
        or (measurement.is_exact and measurement.get_excess_gy(state.goal.limit) > -slack_gy)
    ]
    conflicts = []
    for index, (state, measurement) in enumerate(pairs):
        goal = state.goal
        if measurement.meets(goal.limit):
            continue
        if index in template.overruled:
            limiting = [template.goals[template.overruled[index]]]
        else:
            limiting = [
                other.goal
                for other in binding
                if other is not state
                and other.goal.priority <= goal.priority
                and (
                    template.task.is_normalization_goal(other.goal)
                    or {index + 1 for index in state.missed_rounds} & set(other.missed_rounds)
                )
            ]
            opposed = [other for other in limiting if other.limits_dose != goal.limits_dose]
            limiting = opposed or [other for other in limiting if other.limits_dose]
        conflicts.append(Conflict(goal, measurement.value, tuple(limiting), index in template.overruled))
    return tuple(conflicts)
