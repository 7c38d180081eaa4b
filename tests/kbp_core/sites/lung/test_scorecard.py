import numpy as np
import pytest

import kbp_plugin as kbp
from kbp_core.evaluation.goals import ClinicalGoal
from kbp_core.geometry.grid import Grid, Image
from kbp_core.planning.score import normalize_dose, score_dose
from kbp_core.sites.lung.site import LungSite
from tests.support.lung_cases import create_ball, create_block_thorax, create_box

CENTRE_MM = np.array([100.0, 0, 0])


def create_cone_dose(at_surface_gy):
    """Return a dose that falls by 1.5 Gy for each mm from the centre of a target with a radius of 20 mm."""
    grid = Grid.from_bounds(np.array([40.0, -60, -60]), np.array([160.0, 60, 60]), 2.0)
    radii_mm = np.linalg.norm(grid.get_points_mm(np.arange(np.prod(grid.shape))) - CENTRE_MM, axis=1)
    return Image(
        grid, np.maximum(at_surface_gy + 1.5 * (20 - radii_mm), 0).reshape(grid.shape).astype(np.float32)
    )


def get_goal_results(patient, dose):
    return {(goal.role, goal.metric): goal for goal in score_dose(patient, dose).goals}


@pytest.fixture(scope="module")
def patient():
    return kbp.load(create_block_thorax(PTV=create_ball(CENTRE_MM, 20)))


def test_indices_of_a_ball_in_a_cone_of_dose(patient):
    def get_dose_gy(volume_fraction):
        return 53 + 1.5 * 20 * (1 - volume_fraction ** (1 / 3))

    expected = {
        "r100": (22 / 20) ** 3,
        "r50": ((20 + 28 / 1.5) / 20) ** 3,
        "d2cm_pct": 2 * (53 - 30),
        "hi": (get_dose_gy(0.02) - get_dose_gy(0.98)) / get_dose_gy(0.5),
        "ci": (20 / 22) ** 3,
    }
    indices = dict(score_dose(patient, create_cone_dose(53)).indices)
    assert indices.pop("spill105_pct") == pytest.approx(100 * ((20 + 0.5 / 1.5) / 20) ** 3 - 100, abs=1.5)
    assert indices == pytest.approx(expected, rel=0.015)


def test_deviations_are_minor_up_to_the_looser_bound(patient):
    statuses = [
        get_goal_results(patient, create_cone_dose(gy))["ptv", "r100"].status for gy in (50.5, 53, 56)
    ]
    assert statuses == ["passed", "minor deviation", "failed"]


def test_normalising_gives_95_percent_of_the_target_the_prescription(patient):
    dose, factor = normalize_dose(patient, create_cone_dose(40))
    assert factor == pytest.approx(50 / (40 + 30 * (1 - 0.95 ** (1 / 3))), rel=0.005)
    assert score_dose(patient, dose).metrics["ptv"]["d95_gy"] == pytest.approx(50, abs=0.01)
    with pytest.raises(kbp.RunError, match="cannot be normalised"):
        normalize_dose(patient, create_cone_dose(-100))


def test_tabled_limits_are_interpolated_and_their_ends_are_named():
    result = get_goal_results(
        kbp.load(create_block_thorax()), create_cone_dose(50)
    )  # 27 cc, between the rows for 22 and 34
    assert (result["ptv", "r50"].limit, result["ptv", "r50"].minor_limit) == pytest.approx(
        (4.5 - 1 / 12, 5.5 - 1 / 12)
    )
    assert result["ptv", "d2cm_pct"].limit == pytest.approx(54 + 4 * 5 / 12)
    assert result["ribs", "max_gy"].status == "not evaluated"
    large = get_goal_results(
        kbp.load(create_block_thorax(PTV=create_ball(CENTRE_MM, 38))), create_cone_dose(77)
    )["ptv", "r50"]
    assert large.limit == 2.9
    assert "outside the table" in large.note


def test_an_organ_that_the_dose_grid_cuts_off_is_named(patient):
    result = get_goal_results(patient, create_cone_dose(50))
    assert result["lungs", "v20_pct"].status == "not evaluated"
    assert "% of it lies outside the dose grid" in result["lungs", "v20_pct"].note
    assert (result["cord", "max_gy"].status, result["cord", "max_gy"].note) == (
        "not evaluated",
        "It lies outside the dose grid.",
    )


@pytest.mark.parametrize(("depth_mm", "status"), [(1, "failed"), (5, "impossible")])
def test_a_goal_is_impossible_only_if_the_target_cannot_leave_the_organ_cold(depth_mm, status):
    # Caps of 0.2 % and 4.3 % of the target, of which 1 % may be below 45 Gy.
    patient = kbp.load(
        create_block_thorax(
            PTV=create_ball(CENTRE_MM, 20), Ribs=create_box((120 - depth_mm, -30, -31), (130, 30, 31))
        )
    )
    assert get_goal_results(patient, create_cone_dose(50))["ribs", "max_gy"].status == status
    has_objective = any(
        objective.role == "ribs_padded" for objective in LungSite().build_objectives(patient, {})
    )
    assert has_objective == (status == "failed")


@pytest.mark.parametrize(
    ("bounds", "message"),
    [
        ({"below": (1, 2)}, "one for each"),
        ({"below": (1, 2), "minor": 3, "target_cc": (1, 2)}, "one for each"),
        ({"below": (1, 2), "target_cc": (2, 1)}, "must ascend"),
        ({"below": 2, "minor": 1}, "looser"),
    ],
)
def test_senseless_goals_are_refused(bounds, message):
    with pytest.raises(ValueError, match=message):
        ClinicalGoal(role="ptv", metric="r50", **bounds)
