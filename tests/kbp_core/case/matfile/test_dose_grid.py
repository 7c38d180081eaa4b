import json
from dataclasses import replace

import numpy as np
import pytest
from scipy.io import loadmat, savemat

from kbp_core.case.matfile import read_matfile, write_case, write_setup
from kbp_core.domain.case import PastPlan
from kbp_core.domain.dose import Solution
from kbp_core.geometry.grid import Image
from kbp_plugin import sample_case
from tests.support.matfile_phantom import GRID, make_case, make_setup

CASE = make_case()
SETUP = make_setup(CASE, grid_mm=7)
DOSE = Image(SETUP.dose_grid, np.random.default_rng(0).uniform(0, 80, SETUP.dose_grid.shape))
WRITERS = {
    "setup": lambda path: write_setup(path, CASE, SETUP, Solution(np.ones(2), DOSE, 0)),
    "case": lambda path: write_case(path, replace(CASE, plan=PastPlan(39), dose=DOSE)),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_dose_round_trip_keeps_calculation_grid(tmp_path, writer):
    WRITERS[writer](tmp_path / "a.mat")
    dose = read_matfile(tmp_path / "a.mat").dose
    (tmp_path / "a.mat").unlink()
    np.testing.assert_array_equal(dose.grid.z_mm, DOSE.grid.z_mm)
    np.testing.assert_allclose(dose.values, DOSE.values, atol=1e-4)


def test_dose_replaced_in_matrad_takes_precedence(tmp_path):
    WRITERS["setup"](tmp_path / "a.mat")
    variables = {name: value for name, value in loadmat(tmp_path / "a.mat").items() if name[0] != "_"}
    variables["resultGUI"]["physicalDose"][0, 0] *= 1.001
    savemat(tmp_path / "b.mat", variables)
    dose = read_matfile(tmp_path / "b.mat").dose
    np.testing.assert_allclose(dose.values, 1.001 * DOSE.resample(GRID).values, atol=1e-3)


def test_a_written_plan_inverts_and_inspects_as_it_was_scored(kbp):
    coarse = ("--beamlet", 15, "--grid", 8, "--json")
    planned = json.loads(kbp("plan", sample_case(), "--out", "o", "--solver", "lp", *coarse).out)
    assert json.loads(kbp("invert", "o/plan.mat", *coarse).out)["gap_ratio"] == pytest.approx(1, abs=2e-3)
    dose_by_role = {
        s["role"]: s["dose"] for s in json.loads(kbp("inspect", "o/plan.mat", "--json").out)["structures"]
    }
    assert dose_by_role["ptv"]["d99_gy"] == pytest.approx(planned["metrics"]["ptv"]["d99_gy"], abs=0.01)
