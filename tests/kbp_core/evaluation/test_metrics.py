import numpy as np
import pytest

from kbp_core.domain.prescription import Prescription
from kbp_core.evaluation.dvh import Dvh, compute_dvh
from kbp_core.evaluation.goals import ClinicalGoal
from kbp_core.evaluation.indices import compute_indices
from kbp_core.evaluation.metrics import parse_dvh_metric, parse_metric
from kbp_core.geometry.grid import Grid, Image
from tests.support.lung_cases import create_ball, create_box


@pytest.mark.parametrize(
    ("name", "label", "unit", "point", "needs_whole_volume"),
    [
        ("mean_gy", "mean", "Gy", None, True),
        ("min_gy", "min", "Gy", (10, 100), True),
        ("max_gy", "max", "Gy", (10, 0), False),
        ("d95_gy", "D95", "Gy", (10, 95), True),
        ("d0.5cc_gy", "D0.5cc", "Gy", (10, 1), False),
        ("v54.3_pct", "V54.3", "%", (54.3, 10), True),
        ("v20_cc", "V20", "cc", (20, 20), False),
        ("d2cm_pct", "D2cm", "%", None, True),
        ("ci", "CI (Paddick)", "", None, True),
    ],
)
def test_a_bound_of_10_on_a_structure_of_50_cc(name, label, unit, point, needs_whole_volume):
    metric = parse_metric(name)
    assert (metric.label, metric.unit, metric.needs_whole_volume) == (label, unit, needs_whole_volume)
    assert metric.get_dvh_point(10, 50) == point


@pytest.mark.parametrize("name", ["d95", "v20_gy", "d_gy", "mean_cc", "r50"])
def test_other_names_are_no_dvh_metrics(name):
    with pytest.raises(ValueError, match=name):
        parse_dvh_metric(name)


# 200 cc with doses uniform from 20 to 60 Gy, under 50 Gy in 5 fractions.
RAMP = Dvh(np.linspace(20, 60, 4001), np.linspace(100, 0, 4001), 200, 0, 40)
COURSE = Prescription(50, 5)


@pytest.mark.parametrize(
    ("notation", "expected"),
    [
        ("V100%[%]", 25),
        ("V50%[cc]", 175),
        ("D25%[%]", 100),
        ("Max[%]", 120),
        ("Mean[%]", 80),
        ("CV30Gy[cc]", 50),
        ("CV60%[%]", 25),
        ("DC50cc[Gy]", 30),
        ("gEUD(a=1)[Gy]", 40),
        ("gEUD(a=8)[Gy]", ((60**9 - 20**9) / 9 / 40) ** (1 / 8)),
        ("gEUD(a=-10)[Gy]", ((20**-9 - 60**-9) / 9 / 40) ** -0.1),
        ("Max(3)[EQD2Gy]", 60 * (12 + 3) / 5),
        ("D50cc(10)[EQD2Gy]", 50 * (10 + 10) / 12),
        ("V130EQD2Gy(3)[%]", 25),
        ("Mean(3)[EQD2Gy]", ((40**2 + 40**2 / 12) / 5 + 3 * 40) / 5),
    ],
)
def test_values_on_a_linear_dvh(notation, expected):
    assert parse_dvh_metric(notation).evaluate(RAMP, COURSE) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    "notation", ["V90%[cc]", "D25%[%]", "CV60%[%]", "D50cc(10)[EQD2Gy]", "V99EQD2Gy(3)[%]"]
)
def test_a_goal_in_gy_has_the_same_bound(notation):
    value = parse_dvh_metric(notation).evaluate(RAMP, COURSE)
    goal = ClinicalGoal(role="cord", metric=notation, at_most=value).to_physical(COURSE)
    assert RAMP.metric(goal.metric) == pytest.approx(goal.at_most, rel=1e-4)


@pytest.mark.parametrize(
    ("metric", "bound", "value", "expected"),
    [
        ("ci", {"at_least": 0.85}, 0.783, False),
        ("CI50Gy", {"at_least": 0.97}, 0.966, False),
        ("v12_cc", {"at_most": 0.05}, 0.054, False),
        ("v12_cc", {"below": 0.03}, 0, True),
        ("r100", {"below": 1.2}, 1.16, True),
        ("max_gy", {"at_most": 45}, 45.04, True),
        ("d99_gy", {"at_least": 59.85}, 59.84, False),
        ("d99_gy", {"at_least": 50, "strict": True}, 50, False),
    ],
)
def test_a_limit_is_never_rounded(metric, bound, value, expected):
    assert ClinicalGoal(role="ptv", metric=metric, **bound).is_met_by(value, 1) is expected


def test_points_are_linear_from_the_variation_to_the_goal():
    goal = ClinicalGoal(role="ptv", metric="V50Gy[%]", at_least=95, variation=91, points=10)
    assert [goal.compute_points(value, 1) for value in (80, 91, 92, 95, 99)] == [0, 0, 2.5, 10, 10]


@pytest.mark.parametrize("centres_mm", [(0,), (0, 100)])
def test_indices_of_a_spherical_dose_ignore_a_second_target(centres_mm):
    """The dose falls by 1 Gy/mm from 75 Gy, so 52.5, 50 and 25 Gy lie at 22.5, 25 and 50 mm."""
    grid = Grid.from_bounds(np.array([-60.0, -60, -60]), np.array([160.0, 60, 60]), 2.5)
    z, y, x = np.meshgrid(grid.z_mm, grid.y_mm, grid.x_mm, indexing="ij")
    dose = Image(grid, np.max([75 - np.sqrt((x - c) ** 2 + y**2 + z**2) for c in centres_mm], axis=0).clip(0))
    target, *others = (create_ball(np.array([c, 0, 0]), 20) for c in centres_mm)
    body = create_box((-160, -90, -141), (160, 90, 141))
    indices = compute_indices(target, compute_dvh(target, dose), body, dose, 50, others)
    expected = {"ci": 0.8**3, "r100": 1.25**3, "r50": 2.5**3, "spill105_pct": 100 * (1.125**3 - 1)}
    assert {name: indices[name] for name in expected} == pytest.approx(expected, rel=0.04)
