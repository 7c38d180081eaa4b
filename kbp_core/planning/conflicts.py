"""Diagnostics for the goals that `optimize_to_goals` could not meet."""

from collections.abc import Iterator
from dataclasses import replace

from kbp_core.diagnostics import Diagnostic
from kbp_core.evaluation.scorecard import Scorecard
from kbp_core.planning.autoplan.goals import PEAK_OUTSIDE
from kbp_core.planning.autoplan.loop import GoalPlan


def diagnose_goal_plan(goal_plan: GoalPlan, scorecard: Scorecard) -> Iterator[Diagnostic]:
    """Yield each conflict with its shortfall. For a clinical goal, the scorecard's verdict and value hold."""
    if goal_plan.is_stopped:
        yield Diagnostic(
            "optimization_stopped",
            "review",
            f"The optimisation was stopped after round {goal_plan.round_count}. This is the best plan up to then: "
            "a full run may meet more goals and lower organ dose further.",
        )
    for conflict in goal_plan.conflicts:
        goal = conflict.goal
        result = None if goal.scorecard_index is None else scorecard.goals[goal.scorecard_index]
        is_coverage = not goal.limits_dose and goal.metric != "min_gy"
        if result is None and (not goal.is_default or is_coverage or goal.metric == PEAK_OUTSIDE):
            yield Diagnostic("planning_aim_missed", "review", conflict.format_message())
        elif result is None or result.value is None:
            yield Diagnostic("default_goal_missed", "note", conflict.format_message())
        elif result.status != "passed" and (conflict.is_geometric or not goal_plan.is_stopped):
            if result.metric == goal.metric:  # a strict bound was tightened for planning
                conflict = replace(conflict, goal=replace(goal, limit=result.limit), value=result.value)
            yield Diagnostic("goal_conflict", "review", conflict.format_message())
