import csv

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

import kbp_plugin as kbp
from kbp_core.case.read import read_case
from kbp_core.evaluation.dvh import compute_dvh
from kbp_core.evaluation.goals import ClinicalGoal
from kbp_core.geometry.grid import Grid, Image
from tests.conftest import SHARED
from tests.support.analytic_dvh import compute_errors, iter_setups
from tests.support.shapes import make_prism, make_rectangle, make_slices, make_sphere

GRID = Grid.from_bounds(np.full(3, -45.0), np.full(3, 45.0), 3)


def create_gradient(direction):
    points = GRID.get_points_mm(np.arange(np.prod(GRID.shape)))
    return Image(GRID, (100 + points @ direction).reshape(GRID.shape))


@given(st.floats(0, np.pi), st.floats(0, 2 * np.pi), st.floats(0, 3))
def test_a_sphere_in_any_linear_gradient_has_the_analytic_dvh(tilt, turn, offset):
    direction = [np.sin(tilt) * np.cos(turn), np.sin(tilt) * np.sin(turn), np.cos(tilt)]
    dvh = compute_dvh(make_sphere((0, 0, 0), 25, make_slices(3, offset)), create_gradient(direction))
    t = np.linspace(-1, 1, 21)
    assert dvh.get_volume_pct(100 + 25 * t) == pytest.approx(100 * (1 - t) ** 2 * (2 + t) / 4, abs=0.3)
    assert dvh.mean_gy == pytest.approx(100, abs=0.1)


def test_metrics_of_a_box():
    dvh = compute_dvh(
        make_prism([make_rectangle(0, 20, 0, 50)], 0, 10, make_slices(2, 1)), create_gradient([1, 0, 0])
    )
    assert dvh.outside_pct == pytest.approx(7, abs=0.1)  # the grid ends at y = 46.5
    expected = {
        "mean_gy": 110,
        "min_gy": 100,
        "max_gy": 120,
        "d95_gy": 101,
        "d0.93cc_gy": 118,
        "v115_pct": 25,
        "v110_cc": 4.65,
    }
    assert {name: dvh.metric(name) for name in expected} == pytest.approx(expected, abs=0.05)


def test_an_even_dose_counts_as_reached():
    dvh = compute_dvh(make_sphere((0, 0, 0), 9, make_slices(3)), Image(GRID, np.full(GRID.shape, 54.3)))
    assert [dvh.metric(m) for m in ("v54.3_pct", "v54.4_pct", "d99_gy")] == pytest.approx([100, 0, 54.3])


def test_a_structure_beyond_the_grid_has_no_dvh():
    assert compute_dvh(make_sphere((0, 0, 80), 9, make_slices(3)), create_gradient([1, 0, 0])) is None


def test_goals_are_evaluated_at_the_displayed_precision():
    assert ClinicalGoal(role="ptv", metric="d99_gy", at_least=74.1).is_met_by(74.06, 1)
    assert not ClinicalGoal(role="rectum", metric="v70_pct", below=20).is_met_by(19.96, 1)


@pytest.mark.shared
def test_the_analytic_set_of_nelms_et_al():
    directory, errors = SHARED / "analytic-dvh", []
    for row in csv.DictReader((directory / "expected.csv").read_text().splitlines()):
        (result,) = kbp.inspect([directory / row["structure_file"], directory / row["dose_file"]])[
            "structures"
        ]
        values = result["dose"] | {"volume_cc": result["volume_cc"]}
        errors += [
            abs(values[k] / float(row[k]) - 1)
            for k in ("volume_cc", "mean_gy", "d99_gy", "d95_gy", "d5_gy", "d1_gy")
        ]
    assert len(errors) == 144
    assert np.mean(np.array(errors) > 0.03) <= 0.03


@pytest.mark.shared
def test_volumes_of_real_structure_sets():
    known = {
        "prostate-eclipse": {"Bladder": 116.8, "Rectum": 30.3, "PTV": 48.6},
        "lung-sbrt/RS.dcm": {"PTV_PRIMARY": 227.4, "PTV_LN": 18.9, "LUNGS-ITV's": 1868.9, "HEART4": 531.1},
    }
    for source, volumes in known.items():
        result = {
            s.name: s.shape.volume_cc for s in read_case(SHARED / source).structures if s.name in volumes
        }
        assert result == pytest.approx(volumes, rel=0.03)


@pytest.mark.parametrize("orientation", ["upright", "lying", "random"])
def test_cones_and_cylinders_have_the_analytic_dvh(orientation):
    errors = np.array([compute_errors(*setup) for setup in iter_setups(orientation)])
    assert np.mean(np.abs(errors) > 0.03) <= 0.03


@pytest.mark.parametrize("offset", [0, 0.2, 0.5, 0.8])
def test_cylinder_on_its_side_keeps_its_volume_and_its_coldest_dose(offset):
    errors = compute_errors("cylinder", Rotation.from_euler("x", 90, degrees=True), 3.0, offset)
    assert np.abs(errors).max() < 0.025
