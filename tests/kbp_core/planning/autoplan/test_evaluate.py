import numpy as np
import pytest

from kbp_core.domain.case import Structure
from kbp_core.evaluation.dvh import compute_dvh
from kbp_core.geometry.grid import Grid, Image
from kbp_core.planning.autoplan.evaluate import GoalEvaluator
from kbp_core.planning.autoplan.goals import PlanningGoal, PlanningTask
from kbp_core.planning.autoplan.objectives import derive_objectives
from tests.support.shapes import make_prism, make_rectangle

# Dose rises from 10 to 50 Gy across each box, so its DVH is a straight line. The small box holds 160 cc.
GRID = Grid(*[np.arange(-118.0, 119, 4)] * 3)
DOSE = Image(GRID, np.broadcast_to(30 + GRID.x_mm / 5, GRID.shape).astype(np.float32))
STRUCTURES = {
    role: Structure(
        role, make_prism([make_rectangle(-100, 100, -y_mm, y_mm)], -z_mm, z_mm, np.arange(-99.0, 100, 2))
    )
    for role, y_mm, z_mm in (("small", 10, 20), ("large", 80, 80))
}


def measure_goal(goal):
    template = derive_objectives(PlanningTask(STRUCTURES, {"small": 50}, 25, (goal,), 4.0))
    return GoalEvaluator(template, GRID).evaluate(DOSE).measurements[0]


@pytest.mark.parametrize(
    ("goal", "expected_value", "expected_excess_gy"),
    [
        (PlanningGoal("small", "d95_gy", ">=", 15), 12, 3),
        (PlanningGoal("small", "d40cc_gy", "<=", 41), 40, -1),
        (PlanningGoal("small", "v20_pct", "<=", 50), 75, 10),
        (PlanningGoal("small", "cv20_cc", ">=", 80), 40, 10),
        (PlanningGoal("small", "mean_gy", "<=", 26), 30, 4),
        (PlanningGoal("small", "geud2_gy", "<=", 30), 32.146, 2.146),  # sqrt((50³ - 10³) / 120)
        (PlanningGoal("small", "geud-2_gy", ">=", 30), 22.361, 7.639),  # sqrt(10 * 50)
    ],
    ids=str,
)
def test_metrics_match_the_analytic_dvh(goal, expected_value, expected_excess_gy):
    measurement = measure_goal(goal)
    assert measurement.value == pytest.approx(expected_value, rel=0.01)
    assert measurement.get_excess_gy(goal.limit) == pytest.approx(expected_excess_gy, abs=0.2)
    assert measurement.meets(goal.limit) == (expected_excess_gy < 0)


@pytest.mark.parametrize(
    ("limit_gy", "is_met", "is_exact"), [(49.8, False, True), (50.2, True, True), (52, True, False)]
)
def test_voxel_estimate_never_passes_a_maximum_on_the_surface(limit_gy, is_met, is_exact):
    measurement = measure_goal(PlanningGoal("large", "max_gy", "<=", limit_gy))  # voxel centres reach 49.6 Gy
    assert (measurement.meets(limit_gy), measurement.is_exact) == (is_met, is_exact)


def test_a_hot_spot_on_the_cropped_dose_equals_that_on_the_whole_dose():
    radius_mm = np.sqrt((GRID.x_mm - 90) ** 2 + GRID.y_mm[:, None] ** 2 + GRID.z_mm[:, None, None] ** 2)
    dose = Image(GRID, np.maximum(60 - radius_mm / 2, 0).astype(np.float32))
    goal = PlanningGoal("large", "d1cc_gy", "<=", 55)
    template = derive_objectives(PlanningTask(STRUCTURES, {"small": 50}, 25, (goal,), 4.0))
    measurement = GoalEvaluator(template, GRID).evaluate(dose).measurements[0]
    assert measurement.histogram.volume_cc < 100
    expected = compute_dvh(STRUCTURES["large"].shape, dose).metric("d1cc_gy")
    assert measurement.value == pytest.approx(expected, abs=0.005)


def test_an_earlier_dvh_is_reused_only_while_the_goal_is_clearly_met():
    goals = (PlanningGoal("small", "mean_gy", "<=", 36),)
    evaluator = GoalEvaluator(
        derive_objectives(PlanningTask(STRUCTURES, {"large": 50}, 25, goals, 4.0)), GRID
    )
    measurements = [evaluator.evaluate(Image(GRID, DOSE.values + gy)).measurements[0] for gy in (0, 1, 7)]
    assert [(m.is_exact, m.meets(36)) for m in measurements] == [(True, True), (False, True), (True, False)]
