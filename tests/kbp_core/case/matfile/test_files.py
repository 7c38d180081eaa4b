"""Reading and writing, against files made and read by SciPy, h5py and MATLAB."""

import contextlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import scipy.io
from hypothesis import given
from hypothesis import strategies as st
from scipy.io import loadmat, savemat

from kbp_core.case.matfile import read_matfile, write_case, write_setup
from kbp_core.domain.case import Arc, PastPlan
from kbp_core.domain.dose import Solution
from kbp_core.errors import InputError
from kbp_core.geometry.grid import Grid, Image
from kbp_core.matio.values import create_cell
from tests.conftest import MATRAD, SHARED
from tests.support.mat_writers import SAVERS
from tests.support.matfile_phantom import (
    CENTRE_MM,
    GRID,
    OFFSETS_MM,
    build_matrad_variables,
    make_case,
    make_setup,
)

CASE = make_case()


def save_and_read(tmp_path, variables, version="v7"):
    SAVERS[version](tmp_path / "in.mat", variables)
    return read_matfile(tmp_path / "in.mat")


def assert_is_phantom(case):
    by_name = {s.name: s for s in case.structures}
    for name, offset_mm in OFFSETS_MM.items():
        assert by_name[name].shape.centre_mm - CENTRE_MM == pytest.approx(offset_mm, abs=0.1)
    assert not by_name["Empty PTV"].shape
    assert np.array_equal(case.ct.values, CASE.ct.values)


@pytest.mark.parametrize("version", SAVERS)
def test_reads_each_version(tmp_path, version):
    case = save_and_read(tmp_path, build_matrad_variables(), version)
    (tmp_path / "in.mat").unlink()
    assert_is_phantom(case)
    assert [s.kind for s in case.structures[:2]] == ["OAR", "TARGET"]
    assert (case.plan.fractions, case.plan.gantry_deg, case.dose_doubt) == (5, (0, 240, 120), "")
    assert case.dose.values[3, 4] == pytest.approx(5 * np.arange(37) / 8)


def test_dose_without_fraction_count_has_caveat(tmp_path):
    case = save_and_read(
        tmp_path, {name: value for name, value in build_matrad_variables().items() if name != "pln"}
    )
    assert "fraction" in case.dose_doubt
    assert case.dose.values.max() == 4.5


def test_missing_axes_are_centred_as_in_matrad(tmp_path):
    variables = build_matrad_variables()
    del variables["ct"]["x"]
    assert save_and_read(tmp_path, variables).ct.grid.low_mm.tolist() == [-74, -62.5, -45]
    variables["ct"]["dicomInfo"] = {"ImagePositionPatient": GRID.low_mm}
    assert_is_phantom(save_and_read(tmp_path, variables))


def test_descending_axis_mirrors_and_is_pushed_ascending(tmp_path):
    variables = build_matrad_variables()
    variables["ct"]["x"] = GRID.x_mm[::-1]
    case = save_and_read(tmp_path, variables)
    write_setup(tmp_path / "out.mat", case, make_setup(case))
    for loaded in case, read_matfile(tmp_path / "out.mat"):
        left = loaded.structures[3].shape
        assert left.centre_mm - CENTRE_MM == pytest.approx((-44, 0, 0), abs=0.1)
        assert set(loaded.ct.values[left.rasterize(loaded.ct.grid)]) == {700}


def test_densities_become_hu(tmp_path):
    variables = build_matrad_variables()
    ct = variables["ct"]
    ct |= {
        "cube": create_cell([1 + ct.pop("cubeHU")[0, 0] / 1000]),
        "hlut": np.array([[-1000.0, 0], [1000, 2]]),
    }
    assert_is_phantom(save_and_read(tmp_path, variables))


@pytest.mark.parametrize("name", ["disp(1);x", "a.b ", "a\nb", "", "a..b", 3.0])
def test_refuses_a_class_name_that_is_code(tmp_path, name):
    with pytest.raises(InputError, match="className"):
        save_and_read(tmp_path, build_matrad_variables(name))


@pytest.mark.parametrize(
    ("modify", "message"),
    [
        (lambda v: v.pop("cst"), "no cst"),
        (lambda v: v["ct"].update(cubeDim=np.array([9e4, 9e4, 9e4])), "limit"),
        (lambda v: v["ct"].update(cubeDim=np.array([37.0, 25, 15])), "cubeDim"),
        (lambda v: v["ct"].update(x=GRID.x_mm * 2), "resolution"),
        (lambda v: v["cst"][0, 3][0, 0].fill(0), "indices"),
        (lambda v: v["pln"].update(numOfFractions=0.5), "fractions"),
    ],
)
def test_refuses_inconsistent_files(tmp_path, modify, message):
    variables = build_matrad_variables()
    modify(variables)
    with pytest.raises(InputError, match=f"in.mat.*{message}"):
        save_and_read(tmp_path, variables)


@pytest.mark.parametrize("version", SAVERS)
def test_corruption_raises_input_error(tmp_path, version):
    path = tmp_path / "in.mat"
    SAVERS[version](path, build_matrad_variables())
    content = path.read_bytes()
    for size in (0, 100, 131, len(content) // 2, len(content) - 9):
        path.write_bytes(content[:size])
        with pytest.raises(InputError, match=r"in\.mat"):
            read_matfile(path)

    @given(st.integers(0, 400), st.binary(min_size=1, max_size=8))
    def read_corrupted(offset, noise):
        path.write_bytes(content[:offset] + noise + content[offset + len(noise) :])
        with contextlib.suppress(InputError):
            assert len(read_matfile(path).structures) == 7

    read_corrupted()


@pytest.mark.parametrize(
    "plan",
    [
        None,
        PastPlan(39, 78.0, (0.0, 90.0), None, "static", ((1.0, 2.0, 3.0),)),
        PastPlan(None, None, (), Arc(300.0, 120.0), "arc", (), ("non-coplanar",)),
    ],
)
def test_case_round_trip(tmp_path, plan):
    part = Grid(GRID.x_mm[3:-5], GRID.y_mm[2:], GRID.z_mm[:-1])
    dose = Image(part, np.fromfunction(lambda k, j, i: i + j / 3 + k / 7, part.shape))
    write_case(tmp_path / "a.mat", replace(CASE, plan=plan, dose=dose, position="FFS"))
    case = read_matfile(tmp_path / "a.mat")
    assert_is_phantom(case)
    assert (case.plan, case.position, case.dose_doubt) == (plan, "FFS", "")
    assert case.dose.values == pytest.approx(dose.values, abs=1e-4)
    assert case.dose.grid.low_mm == pytest.approx(part.low_mm)


def test_setup_is_written_as_matrad_variables(tmp_path):
    setup = make_setup(CASE)
    solution = Solution(np.array([39, 78]), Image(setup.dose_grid, np.full(setup.dose_grid.shape, 78.0)), 0)
    assert write_setup(tmp_path / "a.mat", CASE, setup, solution) == ()
    file = loadmat(tmp_path / "a.mat", simplify_cells=True)
    cst = file["cst"]
    assert [row[2] for row in cst] == ["OAR", "TARGET", *["OAR"] * 4, "TARGET", "OAR"]
    assert {row[4].Priority for row in cst} == {1}
    assert [row[1] for row in cst][4:] == ["Rückenmark 脊髄", "é", "Empty PTV", "Ring"]
    assert np.array_equal(cst[3][3], build_matrad_variables()["cst"][3, 3][0, 0].ravel())
    assert (cst[1][5].penalty, cst[1][5].parameters) == (3000, 78)
    assert file["pln"]["propStf"]["gantryAngles"].dtype == float
    assert np.unique(file["ct"]["cube"]) == pytest.approx([0, 1, 1.35])
    assert np.all(file["resultGUI"]["physicalDose"] == 2)
    assert file["resultGUI"]["w"].tolist() == [1, 2]


@pytest.mark.parametrize("version", SAVERS)
def test_write_setup_preserves_other_variables_and_reports_changes(tmp_path, version):
    case = save_and_read(tmp_path, build_matrad_variables(), version)
    notes = "\n".join(write_setup(tmp_path / "a.mat", case, make_setup(case)))
    assert "Left: replaced MaxDVH(50, 20), penalty 300; priority 2" in notes
    assert all(f"{name}: " in notes for name in ("dij", "stf", "resultGUI", "pln"))
    for source, target in ("ab", "bc"):
        again = read_matfile(tmp_path / f"{source}.mat")
        write_setup(tmp_path / f"{target}.mat", again, make_setup(again))
    assert_is_phantom(read_matfile(tmp_path / "c.mat"))
    file = loadmat(tmp_path / "c.mat", simplify_cells=True)
    assert not {"dij", "stf", "resultGUI"} & set(file)
    assert [row[1] for row in file["cst"]] == [*(s.name for s in CASE.structures), "Ring"]
    assert (file["ct"]["scanner"], file["pln"]["note"], file["cst"][2][4].alphaX) == ("mine", "mine", 0.3)
    assert file["extra"]["count"].dtype == np.int32
    assert file["extra"]["matrix"].toarray().tolist() == [[0, 2.5], [1, 0]]
    assert file["pln_beforeKbp"]["numOfFractions"] == 5
    assert file["resultGUI_beforeKbp"]["physicalDose"].max() == 4.5
    assert not len(file["cst"][3][5])


def test_old_objective_structs_are_listed(tmp_path):
    variables = build_matrad_variables()
    old = [("square overdosing", 5.0, 40.0), ("max dose constraint", np.nan, 70.0)]
    variables["cst"][2, 5] = np.array(old, [("type", "O"), ("penalty", "O"), ("dose", "O")])
    case = save_and_read(tmp_path, variables)
    notes = "\n".join(write_setup(tmp_path / "a.mat", case, make_setup(case)))
    assert "Rectum: replaced square overdosing(40), penalty 5; max dose constraint(70)" in notes


def test_never_overwrites_its_input(tmp_path):
    case = save_and_read(tmp_path, build_matrad_variables())
    (tmp_path / "link.mat").symlink_to("in.mat")
    with pytest.raises(InputError, match="never changed"):
        write_setup(tmp_path / "link.mat", case, make_setup(case))


def test_objective_without_voxels_is_refused(tmp_path):
    setup = make_setup(CASE)
    setup = replace(setup, structures={**setup.structures, "rectum": CASE.structures[-1]})
    with pytest.raises(InputError, match="Empty PTV has an objective"):
        write_setup(tmp_path / "a.mat", CASE, setup)


@pytest.mark.shared
def test_real_patient():
    rectum = read_matfile(SHARED / "prostate-cort" / "case.mat").structures[0]
    assert (rectum.name, rectum.shape.volume_cc) == ("Rectum", pytest.approx(1773 * 0.027, rel=0.005))


@pytest.mark.matrad
def test_file_saved_by_matlab():
    body = read_matfile(MATRAD / "matRad" / "phantoms" / "BOXPHANTOM.mat").structures[0]
    assert body.shape.volume_cc == pytest.approx((81 * 0.3) ** 3, rel=0.005)


def test_push_onto_another_grid_resamples_the_structures(tmp_path):
    case = save_and_read(tmp_path, build_matrad_variables())
    finer = case.ct.resample(Grid.from_bounds(GRID.low_mm, GRID.high_mm, np.array([2, 2.5, 3])))
    notes = write_setup(tmp_path / "a.mat", case, replace(make_setup(case), ct=finer))
    assert any("resampled" in note for note in notes)
    pushed = read_matfile(tmp_path / "a.mat")
    assert pushed.ct.grid.shape == finer.grid.shape
    assert pushed.structures[3].shape.centre_mm - CENTRE_MM == pytest.approx((44, 0, 0), abs=2)


def test_push_keeps_the_phases_of_a_4d_ct(tmp_path):
    variables = build_matrad_variables()
    first = variables["ct"]["cubeHU"][0, 0]
    variables["ct"] |= {"cubeHU": create_cell([first, first / 7]), "numOfCtScen": 2.0}
    for row in variables["cst"]:
        row[3] = create_cell([row[3][0, 0], row[3][0, 0][:5]])
    case = save_and_read(tmp_path, variables)
    assert [diagnostic.code for diagnostic in case.diagnostics] == ["ct_first_phase_used"]
    assert "2 phases" in case.warnings[0]
    write_setup(tmp_path / "a.mat", case, make_setup(case))
    file = loadmat(tmp_path / "a.mat", simplify_cells=True)
    assert [cube.max() for cube in file["ct"]["cube"]] == pytest.approx([1.35, 1.05])
    assert [len(row[3]) for row in file["cst"]] == [2] * 8
    assert len(file["cst"][0][3][1]) == 5


def test_push_keeps_matlab_objects_and_their_subsystem(tmp_path):
    """SciPy's sample holds a function handle, whose contents are in the file's nameless last variable."""
    sample = Path(scipy.io.__file__).parent / "matlab" / "tests" / "data" / "sqr.mat"
    if not sample.is_file():
        pytest.skip("this SciPy comes without its test files")
    savemat(tmp_path / "in.mat", build_matrad_variables())
    objects = sample.read_bytes()
    (tmp_path / "in.mat").write_bytes((tmp_path / "in.mat").read_bytes() + objects[128:])
    case = read_matfile(tmp_path / "in.mat")
    write_setup(tmp_path / "a.mat", case, make_setup(case))
    pushed = (tmp_path / "a.mat").read_bytes()
    start, new_start = (int.from_bytes(data[116:124], "little") for data in (objects, pushed))
    assert objects[128:start] in pushed
    assert pushed[new_start:] == objects[start:] != b""


@pytest.mark.parametrize("value", [1e300, -1e300, np.inf])
def test_values_that_would_overflow_are_refused(tmp_path, value):
    variables = build_matrad_variables()
    variables["ct"]["cubeHU"][0, 0][0, 0, :2] = np.nan, value
    variables["resultGUI"]["physicalDose"][1, 1, 1] = value
    case = save_and_read(tmp_path, variables)
    for image, name in ((case.ct, "cubeHU"), (case.dose, "physicalDose")):
        with pytest.raises(InputError, match=name):
            _ = image.values
