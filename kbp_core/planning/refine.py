"""Refinement: try the site's alternative beams, and supplement a protocol's own objectives for missed goals."""

from dataclasses import replace

from kbp_core.errors import InputError
from kbp_core.planning.autoplan.solvers import FluenceSolution
from kbp_core.planning.plan import Plan
from kbp_core.planning.planner import Planner
from kbp_core.progress import Progress, ignore_progress

_MIN_IMPROVEMENT = 0.005  # the fraction by which other beams must lower the cost


def refine(planner: Planner, first: Plan, progress: Progress = ignore_progress) -> Plan:
    """Return the best of several further plans. It meets every goal that `first` meets, which needs a prediction."""
    if (prediction := first.prediction) is None:
        raise InputError("`refine=True` needs a plan from a prediction, since it edits the predicted values.")
    if first.is_stopped:
        return first
    plans = [
        planner.plan(prediction.edited(edits), lambda stage, fraction: progress("Trying other beams", None))
        for edits in prediction.site.list_beam_alternatives(prediction.values)
        if not planner.monitor.is_stop_requested()
    ]
    better_plans = [
        plan
        for plan in plans
        if not plan.is_stopped
        and not plan.scorecard.find_regressions(first.scorecard)
        and _rank_plan(plan) < _rank_plan(first, 1 - _MIN_IMPROVEMENT)
    ]
    best, notes = min(better_plans, key=_rank_plan, default=first), []
    if plans:
        notes.append(f"Tried {len(plans)} other sets of beams: {_describe_gain(first, best)}.")
    if planner.monitor.is_stop_requested():
        notes.append("The refinement was stopped before its end.")
    elif best.scorecard.failed and planner.solver == "lp":
        notes.append("The linear program is solved for its weights, whatever the goals.")
    elif best.scorecard.failed and best.goal_plan is None:
        plans.append(supplemented := _supplement_objectives(planner, best, progress))
        if supplemented.scorecard.find_regressions(best.scorecard):
            notes.append("Objectives for the missed goals lost other goals, so they were not added.")
        else:
            notes.append("Objectives for the missed goals were added to the protocol's own.")
            best = supplemented
    notes = notes or ["The plan already meets the goals as far as they allow, so nothing was changed."]
    return replace(best, refinement=tuple(notes), seconds=sum(plan.seconds for plan in (first, *plans)))


def _supplement_objectives(planner: Planner, plan: Plan, progress: Progress) -> Plan:
    assert plan.prediction is not None
    start = FluenceSolution(plan.solution.fluence, plan.solution.dose) if plan.engine == "builtin" else None
    template = plan.prediction.goal_objectives
    result = planner.plan_template(plan.patient, plan.setup, template, start=start, progress=progress)
    assert result.goal_plan is not None
    return replace(result, prediction=replace(plan.prediction, tuning=result.goal_plan.tuning), arc=plan.arc)


def _rank_plan(plan: Plan, cost_factor: float = 1.0) -> tuple[int, int, float]:
    """Order by failed goals, missed goals and cost. The loop changes penalties, so its cost is the organs' dose."""
    missed = plan.scorecard.failed
    cost = plan.goal_plan.organ_dose_gy if plan.goal_plan else plan.solution.objective_value
    return sum(goal.status == "failed" for goal in missed), len(missed), cost_factor * cost


def _describe_gain(first: Plan, best: Plan) -> str:
    if best is first or best.arc is None:
        return "none was clearly better"
    arc = f"the arc from {best.arc.start_deg:.1f}° to {best.arc.stop_deg:.1f}°"
    if _rank_plan(best)[:2] < _rank_plan(first)[:2]:
        return f"{arc} misses fewer goals"
    gain_pct = 100 * (1 - _rank_plan(best)[2] / _rank_plan(first)[2])
    cost_name = "the organs' mean dose" if best.goal_plan else "the objective"
    return f"{arc} lowered {cost_name} by {gain_pct:.1f} %"
