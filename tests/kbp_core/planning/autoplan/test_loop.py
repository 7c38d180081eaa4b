from dataclasses import replace

import numpy as np
import pytest

from kbp_core.dose.registry import create_algorithm
from kbp_core.evaluation.dvh import compute_dvh
from kbp_core.evaluation.indices import compute_indices
from kbp_core.geometry.distance import compute_signed_distance_mm
from kbp_core.geometry.grid import Image
from kbp_core.optimize.stock import StockProblem
from kbp_core.planning.autoplan.goals import PlanningGoal
from kbp_core.planning.autoplan.loop import optimize_to_goals
from kbp_core.planning.autoplan.monitor import PlanMonitor
from kbp_core.planning.autoplan.solvers import FluenceSolver
from tests.support.goal_phantom import (
    SHAPES,
    create_coverage_goal,
    create_problem,
    create_solver,
    create_task,
    measure_metric,
    plan_task,
)

GOALS = (
    create_coverage_goal(),
    PlanningGoal("ptv", "d2_gy", "<=", 64, priority=2),
    PlanningGoal("posterior", "v30_pct", "<=", 20, priority=2),
)


def get_stated_conflicts(result):
    return [conflict for conflict in result.conflicts if not conflict.goal.is_default]


def assert_goals_met(result):
    assert not get_stated_conflicts(result)
    assert measure_metric(result, "ptv", "d98_gy") >= 56.999
    assert measure_metric(result, "ptv", "d2_gy") <= 64.001
    assert measure_metric(result, "posterior", "v30_pct") <= 20.001


@pytest.fixture(scope="module")
def planned():
    template, problem = create_problem(create_task(*GOALS))
    return template, problem, optimize_to_goals(template, create_solver(problem))


def test_goals_are_met_without_streaks(planned):
    result = planned[2]
    assert_goals_met(result)
    dose = result.solution.dose
    assert dose.values[compute_signed_distance_mm(SHAPES["ptv"], dose.grid, 32) >= 30].max() <= 42.001


@pytest.mark.parametrize("round_count", [1, 3])
def test_a_stop_returns_the_best_reported_round(planned, round_count):
    template, problem, complete = planned
    reports = []
    monitor = PlanMonitor(reports.append, lambda: len(reports) >= round_count)
    result = optimize_to_goals(template, create_solver(problem), monitor=monitor)
    assert result.is_stopped and not complete.is_stopped
    assert [report.round_number for report in reports] == list(range(1, round_count + 1))
    best = [report for report in reports if report.is_best][-1]
    np.testing.assert_array_equal(best.dose.values, result.solution.dose.values)
    assert best.missed_goals == tuple(conflict.goal for conflict in result.conflicts)


def test_organ_dose_is_lowered_below_its_goal(planned):
    template, problem, result = planned
    unspared = optimize_to_goals(replace(template, sparing_objectives=()), create_solver(problem))
    assert_goals_met(unspared)
    assert measure_metric(result, "posterior", "mean_gy") < 0.8 * measure_metric(
        unspared, "posterior", "mean_gy"
    )


def test_cold_solve_of_the_final_objectives_gives_the_same_plan(planned):
    _, problem, result = planned
    dose = problem.influence.dose(problem.solve(result.objectives).fluence)
    for role, metric, tolerance in (
        ("ptv", "mean_gy", 1),
        ("posterior", "mean_gy", 1),
        ("posterior", "v30_pct", 2),
    ):
        expected = measure_metric(result, role, metric)
        assert compute_dvh(SHAPES[role], dose).metric(metric) == pytest.approx(expected, abs=tolerance)


def test_goals_are_met_on_the_collapsed_cone_around_an_air_gap(planned):
    template, problem, _ = planned
    setup = problem.influence.setup
    distance_mm = compute_signed_distance_mm(SHAPES["ptv"], setup.ct.grid, 20)
    ct = Image(setup.ct.grid, np.where(abs(distance_mm - 5) < 10, -700, setup.ct.values))
    algorithm = create_algorithm("collapsed-cone")
    problem = StockProblem(algorithm.create_influence(replace(setup, ct=ct)))
    uncorrected = optimize_to_goals(
        template, create_solver(problem), monitor=PlanMonitor(is_stop_requested=lambda: True)
    )
    dose = algorithm.compute_dose(problem.influence, uncorrected.solution.fluence)
    assert compute_dvh(SHAPES["ptv"], dose).metric("d98_gy") < 53
    corrected = optimize_to_goals(template, FluenceSolver(problem, algorithm))
    assert measure_metric(corrected, "ptv", "d98_gy") >= 56.999
    np.testing.assert_array_equal(
        corrected.solution.dose.values,
        algorithm.compute_dose(problem.influence, corrected.solution.fluence).values,
    )


def test_the_coldest_point_is_bounded_by_default(planned):
    assert measure_metric(planned[2], "ptv", "min_gy") >= 0.86 * 57 - 0.001


@pytest.mark.parametrize("organ_priority", [1, 3])
def test_the_higher_priority_wins_a_conflict(organ_priority):
    coverage = create_coverage_goal(priority=2)
    limit = PlanningGoal("adjacent", "max_gy", "<=", 20, priority=organ_priority)
    result = plan_task(create_task(coverage, limit))
    values = {
        coverage: measure_metric(result, "ptv", "d98_gy"),
        limit: measure_metric(result, "adjacent", "max_gy"),
    }
    winner, loser = (limit, coverage) if organ_priority == 1 else (coverage, limit)
    assert winner.sign * (values[winner] - winner.limit) <= 0.001
    (conflict,) = get_stated_conflicts(result)
    assert (conflict.goal, conflict.limiting_goals, conflict.is_geometric) == (loser, (winner,), False)
    assert conflict.shortfall == pytest.approx(abs(values[loser] - loser.limit), abs=0.01)
    assert conflict.shortfall > 1


def test_a_goal_that_overlap_rules_out_costs_no_coverage():
    limit = PlanningGoal("overlapping", "max_gy", "<=", 40, priority=2, label="Organ Max <= 40 Gy")
    result = plan_task(create_task(replace(create_coverage_goal(), label="PTV D98% >= 57 Gy"), limit))
    assert measure_metric(result, "ptv", "d98_gy") >= 56.999
    (conflict,) = get_stated_conflicts(result)
    assert conflict.format_message().startswith("Organ Max <= 40 Gy is missed by ")
    assert conflict.format_message().endswith("overlap, so it cannot be met together with PTV D98% >= 57 Gy.")


def test_an_unreachable_goal_does_not_cost_lower_priorities():
    unreachable = PlanningGoal("ptv", "ci", ">=", 1.0, reference_gy=57)
    lower = PlanningGoal("posterior", "mean_gy", "<=", 14, priority=2)
    result = plan_task(create_task(create_coverage_goal(), unreachable, lower))
    assert [conflict.goal for conflict in get_stated_conflicts(result)] == [unreachable]
    assert measure_metric(result, "posterior", "mean_gy") <= 14.001


def test_weights_steer_the_sparing():
    goals = [PlanningGoal(role, "max_gy", "<=", 66, priority=2) for role in ("anterior", "posterior")]
    means_gy = []
    for weight in (0.98, 0.02):
        weights = {"anterior": weight, "posterior": 1 - weight}
        result = plan_task(create_task(create_coverage_goal(), *goals, organ_weights=weights))
        means_gy.append([measure_metric(result, role, "mean_gy") for role in weights])
    assert means_gy[0][0] < 0.9 * means_gy[1][0]
    assert means_gy[1][1] < 0.9 * means_gy[0][1]


@pytest.mark.parametrize("doses_gy", [{"boost": 70, "ptv": 50}, {"ptv": 60, "node": 45}, {"superficial": 60}])
def test_each_target_gets_its_own_dose_with_no_goals(doses_gy):
    result = plan_task(create_task(target_doses_gy=doses_gy))
    for role, dose_gy in doses_gy.items():
        assert 0.95 * dose_gy - 0.001 <= measure_metric(result, role, "d98_gy") <= 1.02 * dose_gy
    assert result.solution.dose.values[
        SHAPES["body"].rasterize(result.solution.dose.grid)
    ].max() <= 1.101 * max(doses_gy.values())


def test_indices_are_met_on_the_normalised_dose():
    goals = [
        PlanningGoal("ptv", metric, "<=", limit, priority=2, reference_gy=50)
        for metric, limit in (("r100", 1.1), ("r50", 4.3), ("d2cm_pct", 58))
    ]
    coverage = PlanningGoal("ptv", "v50_pct", ">=", 95)
    task = create_task(coverage, *goals, target_doses_gy={"ptv": 50}, fraction_count=5, normalize_pct=95)
    result = plan_task(task)
    dose = Image(result.solution.dose.grid, result.solution.dose.values * result.normalization)
    histogram = compute_dvh(SHAPES["ptv"], dose)
    values = compute_indices(SHAPES["ptv"], histogram, SHAPES["body"], dose, 50)
    assert histogram.metric("d95_gy") == pytest.approx(50, abs=0.01)
    assert result.normalization == pytest.approx(1, abs=0.05)
    assert values["r100"] <= 1.101 and values["r50"] <= 4.301 and values["d2cm_pct"] <= 58.01
    assert not get_stated_conflicts(result)


@pytest.mark.parametrize(
    "goal",
    [
        PlanningGoal("posterior", "geud6_gy", "<=", 24, priority=2),
        PlanningGoal("posterior", "cv12_cc", ">=", 15, priority=2),
        PlanningGoal("ptv", "mean_gy", ">=", 63, priority=2),
        PlanningGoal("ptv", "min_gy", ">=", 56, priority=2),
        PlanningGoal("ptv", "d50_gy", ">=", 63, priority=2),
    ],
    ids=str,
)
def test_other_metrics_drive_the_plan(goal):
    template, problem = create_problem(create_task(create_coverage_goal(), goal))
    template = replace(template, sparing_objectives=())  # the goal's own objectives must do the work
    assert not get_stated_conflicts(optimize_to_goals(template, create_solver(problem)))


def test_a_minor_deviation_of_an_index_yields_to_an_organ_of_lower_priority():
    gradient = PlanningGoal("ptv", "r50", "<=", 1.5, variation=30, priority=2, reference_gy=57)
    limit = PlanningGoal("posterior", "mean_gy", "<=", 14, priority=3)
    result = plan_task(create_task(create_coverage_goal(), gradient, limit))
    assert result.template.get_minor_priority(gradient) > limit.priority
    assert [conflict.goal for conflict in get_stated_conflicts(result)] == [gradient]
