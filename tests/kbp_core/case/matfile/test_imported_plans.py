import numpy as np
import pytest

from kbp_core.case.matfile import read_matfile, write_setup
from kbp_core.domain.dose import Solution
from kbp_core.domain.fraction_dose import apply_fraction_count
from kbp_core.domain.prescription import Prescription
from kbp_core.domain.skipped_files import explain_missing_input
from kbp_core.geometry.grid import Image
from kbp_core.matio.storage import save_variables
from tests.support.dicom_phantom import get_codes
from tests.support.matfile_phantom import CENTRE_MM, GRID, build_matrad_variables, make_setup

VARIABLES = {name: build_matrad_variables()[name] for name in ("ct", "cst")}
PLN = {"numOfFractions": 39.0, "propStf": {"gantryAngles": np.array([90.0, 270])}}


@pytest.fixture
def read_variables(tmp_path):
    def read(doses_gy=None, tag=None, pln=PLN):
        result = {name: np.full((25, 37, 15), float(dose_gy)) for name, dose_gy in (doses_gy or {}).items()}
        if tag:
            result["doseMetaInfo"] = {name: {"DoseSummationType": tag} for name in doses_gy}
        optional = {name: value for name, value in (("pln", pln), ("resultGUI", result)) if value}
        save_variables(tmp_path / "case.mat", VARIABLES | optional)
        return read_matfile(tmp_path / "case.mat")

    return read


@pytest.mark.parametrize(
    ("doses_gy", "tag", "expected_codes"),
    [
        ({"physicalDose_beam1": 0.5, "physicalDose_beam2": 1.5, "LET_beam1": 9}, None, ["beam_doses_summed"]),
        ({"physicalDose_4_beam1": 0.5, "physicalDose_5_beam2": 1.5}, "BEAM", ["beam_doses_summed"]),
        (
            {"physicalDose_beam1": 39, "physicalDose_beam2": 39},
            "BEAM_SESSION",
            ["beam_doses_summed", "dose_is_whole_course"],
        ),
        ({"physicalDose": 2, "physicalDose_beam1": 1, "LET": 5, "RBExDose": 3}, None, []),
        ({"physicalDose": 78}, "FRACTION", ["dose_is_whole_course"]),
        ({"physicalDose": 78}, "MULTI_PLAN", ["dose_is_whole_course"]),
        ({"physicalDose": 78}, "PLAN", ["dose_is_whole_course"]),  # imported without its plan
        ({"physicalDose": 2}, "FRACTION", []),
        ({"physicalDose_1": 2}, "PLAN", []),
    ],
)
def test_stored_cubes_give_the_courses_dose(read_variables, doses_gy, tag, expected_codes):
    case = read_variables(doses_gy, tag)
    np.testing.assert_allclose(case.dose.values, 78, rtol=1e-6)
    assert (get_codes(case), case.dose_doubt) == (expected_codes, "")


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["physicalDose_beam1"], "beams [1]"),
        (["physicalDose_1", "physicalDose_2"], "several doses"),
        (["RBExDose"], "RBExDose"),
    ],
)
def test_unused_cubes_explain_the_missing_dose(read_variables, names, cause):
    case = read_variables(dict.fromkeys(names, 1))
    assert case.dose is None and cause in explain_missing_input(case.diagnostics, "dose", "")


@pytest.mark.parametrize(
    ("stored_gy", "tag", "pln", "prescription", "expected_gy"),
    [
        (2, None, None, (78, 39), 78),
        (79, "PLAN", None, (78, 39), 79),
        (24, "FRACTION", PLN | {"numOfFractions": 3.0}, (54, 3), 72),
        (24, "FRACTION", PLN | {"numOfFractions": 3.0}, (21, 3), 24),
    ],
)
def test_prescription_settles_an_ambiguous_dose(
    read_variables, stored_gy, tag, pln, prescription, expected_gy
):
    case = read_variables({"physicalDose": stored_gy}, tag, pln)
    assert case.dose_doubt and case.dose.values.max() == stored_gy
    case = apply_fraction_count(case, Prescription(*prescription))
    assert (case.dose.values.max(), case.dose_doubt) == (pytest.approx(expected_gy), "")


@pytest.mark.parametrize(
    ("stored_gy", "expected_gy", "code"),
    [
        (74.0, 74, "prescribed_dose_used"),
        (60.0, None, "prescribed_dose_ignored"),
        (2.0, None, "prescribed_dose_ignored"),
    ],
)
def test_pyradplans_prescribed_dose_is_stated(read_variables, stored_gy, expected_gy, code):
    case = read_variables(pln=PLN | {"prescribedDose": stored_gy})
    assert (case.plan.prescription_gy, get_codes(case)) == (expected_gy, [code])


def test_pyradplans_total_dose_is_not_multiplied_even_after_a_push(read_variables, tmp_path):
    case = read_variables({"physicalDose": 74}, pln=PLN | {"doseConvention": "total", "prescribedDose": 74.0})
    assert case.dose.values.max() == 74
    solution = Solution(np.ones(3), Image(GRID, np.full(GRID.shape, 78, np.float32)), 0.0)
    write_setup(tmp_path / "pushed.mat", case, make_setup(case), solution)
    pushed = read_matfile(tmp_path / "pushed.mat")
    assert (pushed.dose.values.max(), pushed.plan.prescription_gy) == pytest.approx((78, 78))


@pytest.mark.parametrize("fields", [{}, {"propOpt": {"bioOptimization": "none"}}])
def test_isocentre_in_cube_coordinates_is_converted(read_variables, fields):
    centre_voxel_mm = np.array([[19 * 4.0, 13 * 5, 8 * 6]])
    for stored_mm, expected_codes in ((centre_voxel_mm, ["isocenter_in_cube_coordinates"]), (CENTRE_MM, [])):
        case = read_variables(pln=PLN | fields | {"propStf": PLN["propStf"] | {"isoCenter": stored_mm}})
        assert (case.plan.isocenters_mm[0], get_codes(case)) == (pytest.approx(CENTRE_MM), expected_codes)


def test_plan_without_fractions_is_reported(read_variables):
    assert get_codes(read_variables(pln={"propStf": PLN["propStf"]})) == ["plan_fractions_missing"]
