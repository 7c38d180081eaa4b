"""Real matRad on a small phantom."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from scipy.optimize import minimize

from kbp_core.case.matfile import read_matfile, write_setup
from kbp_core.case.matfile.build import build_setup_cst, build_setup_pln
from kbp_core.domain.objectives import Objective
from kbp_core.errors import RunError
from kbp_core.matio.values import create_cell, get_fields, get_items, get_number, get_numbers, get_text
from matrad_bridge import memory
from tests.conftest import MATRAD
from tests.support.matfile_phantom import CENTRE_MM, OFFSETS_MM, make_case, make_setup

pytestmark = pytest.mark.matrad
CASE = make_case()
SETUP = make_setup(CASE)


@pytest.fixture(scope="module")
def influence(engine):
    return engine.influence(SETUP)


@pytest.fixture(scope="module")
def solution(engine, influence):
    return engine.optimize(SETUP)


@pytest.fixture(scope="module")
def rows(influence):
    return {role: influence.rows(SETUP.voxels(role)).astype(float) for role in SETUP.structures}


def evaluate_objective(w, rows):
    """matRad's objective for one fraction, and its gradient, written out from its documentation."""
    value, gradient = 0, 0
    for term in SETUP.objectives:
        matrix = rows[term.role]
        deviation = matrix @ w - term.dose_gy / 39
        deviation = np.maximum(deviation, 0) if term.kind == "SquaredOverdosing" else deviation
        values, slopes = (
            (deviation, np.ones_like(deviation)) if term.kind == "MeanDose" else (deviation**2, 2 * deviation)
        )
        value += term.penalty * values.mean()
        gradient += term.penalty * slopes @ matrix / len(deviation)
    return value, gradient


def solve_with_scipy(rows, constrained_rows=None, limit_gy=None):
    """Return the optimal value, with `constrained_rows @ w` at max_value `limit_gy` for the course."""
    count = rows["ptv"].shape[1]
    constraint = {
        "type": "ineq",
        "fun": lambda w: limit_gy / 39 - constrained_rows @ w,
        "jac": lambda w: -constrained_rows,
    }
    result = minimize(
        lambda w: tuple(part / 100 for part in evaluate_objective(w, rows)),
        np.ones(count),
        jac=True,
        method="SLSQP",
        bounds=[(0, None)] * count,
        constraints=[] if constrained_rows is None else [constraint],
        options={"maxiter": 2000, "ftol": 1e-9},
    )
    assert result.success
    return 100 * result.fun


def optimize_with_constraint(engine, role, kind, *parameters):
    cst, row = build_setup_cst(SETUP), list(SETUP.structures).index(role)
    constraint = {"className": f"DoseConstraints.matRad_{kind}", "parameters": create_cell(parameters)}
    cst[row, 5] = create_cell([*get_items(cst[row, 5]), constraint])
    return get_fields(engine.session().call("kbp_optimize", cst, build_setup_pln(SETUP)))


def test_reaches_scipys_optimum(solution, influence, rows):
    assert not solution.warnings
    assert solution.objective_value == pytest.approx(
        evaluate_objective(solution.fluence / 39, rows)[0], rel=1e-4
    )
    assert solution.objective_value == pytest.approx(solve_with_scipy(rows), rel=0.01)
    assert influence.dose(solution.fluence).values == pytest.approx(solution.dose.values, abs=1e-3)


def test_reaches_scipys_optimum_under_a_mean_dose_constraint(engine, solution, rows):
    mean = rows["rectum"].mean(axis=0, keepdims=True)
    limit_gy = 0.8 * (mean @ solution.fluence).item()
    result = optimize_with_constraint(engine, "rectum", "MinMaxMeanDose", 0, limit_gy)
    assert not get_text(result["failure_message"])
    assert 39 * mean @ get_numbers(result["w"]) == pytest.approx(limit_gy, abs=0.02)
    assert get_number(result["value"]) == pytest.approx(solve_with_scipy(rows, mean, limit_gy), rel=0.01)
    assert get_number(result["value"]) > 1.05 * solution.objective_value
    voxels = [get_numbers(get_items(entry)[0]) for entry in get_items(result["voxels"])]
    for role, indices in zip(SETUP.structures, voxels, strict=True):
        nz, ny, nx = SETUP.dose_grid.shape
        j, i, k = np.unravel_index(indices.astype(int) - 1, (ny, nx, nz), order="F")
        assert np.array_equal(np.sort(np.ravel_multi_index((k, j, i), (nz, ny, nx))), SETUP.voxels(role))


@pytest.mark.parametrize("method", [1, 2], ids=["approx", "voxelwise"])
def test_reaches_scipys_optimum_under_a_maximum_dose_constraint(engine, solution, rows, method):
    result = optimize_with_constraint(engine, "rectum", "MinMaxDose", 0, 72, method)
    assert not get_text(result["failure_message"])
    assert (rows["rectum"] @ solution.fluence).max() > 75
    assert 39 * (rows["rectum"] @ get_numbers(result["w"])).max() < 72.02
    # matRad's smooth maximum lies above the true one, by up to 0.001 Gy a fraction times log(voxels).
    margin_gy = 0.039 * np.log(len(rows["rectum"])) * (method == 1)
    min_value, max_value = (solve_with_scipy(rows, rows["rectum"], limit) for limit in (72, 72 - margin_gy))
    assert 0.99 * min_value < get_number(result["value"]) < 1.01 * max_value


def test_a_warm_start_reaches_the_cold_optimum(engine, solution, monkeypatch):
    monkeypatch.setattr(engine, "warm_start", True)
    warm = engine.optimize(SETUP)
    assert not warm.warnings
    assert warm.objective_value == pytest.approx(solution.objective_value, rel=0.002)


def test_screened_voxels_return_when_they_are_overdosed(engine, solution, influence):
    """One beam's start leaves most voxels without dose, so the first round omits them."""
    objectives = (SETUP.objectives[0], Objective("body", "SquaredOverdosing", 30, 40))
    setup = replace(SETUP, objectives=objectives)
    start = 0.1 * (np.arange(influence.beamlet_count) < len(engine.steering(SETUP)[0]))
    arguments = "kbp_optimize", build_setup_cst(setup), build_setup_pln(setup)
    cold, screened = (get_fields(engine.session().call(*arguments, *extra)) for extra in ([], [start]))
    assert get_number(screened["value"]) == pytest.approx(get_number(cold["value"]), rel=0.002)
    assert get_numbers(screened["dose"]).sum() == pytest.approx(
        influence.dose(get_numbers(screened["w"])).values.sum(), rel=1e-4
    )


def test_fmincon_reports_its_exit_flag(engine):
    def get_exit_flag(arguments):
        code = f"nthargout(3, @fmincon, @(x) deal(sum(x.^4), 4 * x.^3), [1; 2], {arguments})"
        return get_number(engine.session().call("eval", code))

    assert get_exit_flag("[], [], [1 1], 1, [0; 0], [], [], struct()") == 1
    assert get_exit_flag("[1 1], -1, [], [], [0; 0], [], [], struct()") == -2
    assert get_exit_flag("[], [], [], [], [], [], [], struct('MaxIterations', 2)") == 0


def test_more_rectum_weight_gives_less_rectum_dose_with_the_same_dij(engine, solution):
    stages = set()
    spared = engine.optimize(make_setup(CASE, rectum_penalty=300), lambda stage, fraction: stages.add(stage))
    before, after = (each.dose.values.ravel()[SETUP.voxels("rectum")].mean() for each in (solution, spared))
    assert after < 0.95 * before
    assert stages == {"Optimising"}


def test_beams_enter_at_the_front_and_the_left(engine, influence):
    beams = engine.steering(SETUP)
    assert sum(map(len, beams)) == influence.beamlet_count
    beam_indices, (x_mm, z_mm) = np.repeat(range(3), list(map(len, beams))), np.vstack(beams).T
    points_mm = SETUP.dose_grid.get_points_mm(np.arange(np.prod(SETUP.dose_grid.shape))) - CENTRE_MM

    def find_maximum_mm(fluence):
        return points_mm[influence.dose(fluence).values.argmax()]

    assert find_maximum_mm(beam_indices == 0)[1] < -20
    assert find_maximum_mm(beam_indices == 1)[0] > 30
    assert find_maximum_mm((beam_indices == 0) & (x_mm == 12) & (z_mm == 12))[[0, 2]] == pytest.approx(
        [12, 12], abs=5
    )


def test_stock_matrad_gets_the_same_dose_from_the_written_file(engine, solution, tmp_path):
    path, saved = tmp_path / 'it\'s "plan" é.mat', tmp_path / "saved.mat"
    write_setup(path, CASE, SETUP, solution)
    shutil.copy(path, engine.session().directory / "plan.mat")
    file = get_fields(engine.session().call("load", str(path)))
    script = """
        load plan.mat; pln.propDoseCalc.enableDijSampling = false;
        dij = matRad_calcDoseInfluence(ct, cst, matRad_generateStf(ct, cst, pln), pln);
        resultGUI = matRad_calcCubes(resultGUI.w, dij);
        save('-v7', 'saved.mat', 'ct', 'cst', 'pln', 'resultGUI');"""
    engine.session().call("evalc", script)
    shutil.move(engine.session().directory / "saved.mat", saved)
    written, recalculated = read_matfile(path), read_matfile(saved)
    assert [s.name for s in recalculated.structures] == [*(s.name for s in CASE.structures), "Ring"]
    inner = np.s_[:-1]  # matRad leaves the CT's last slice, beyond its dose grid, at zero
    expected_gy = written.dose.resample(recalculated.dose.grid).values  # matRad saves its dose on the CT grid
    assert recalculated.dose.values[inner] == pytest.approx(expected_gy[inner], abs=1e-3)
    for row, offset_mm in enumerate(OFFSETS_MM.values(), 3):
        voxels = get_items(file["cst"].load()[row, 3])[0]
        positions_mm = engine.session().call("matRad_cubeIndex2worldCoords", voxels, file["ct"]).load()
        assert positions_mm.mean(axis=0) - CENTRE_MM == pytest.approx(offset_mm, abs=0.1)


def test_memory_estimate_is_within_50_pct(engine, influence):
    estimate = memory.estimate_dij_entries(SETUP, list(map(len, engine.steering(SETUP))), sampling=False)
    assert 1 <= estimate / influence.matrix.nnz < 1.5


def test_memory_error_names_a_grid_that_fits(monkeypatch):
    monkeypatch.setattr(memory, "get_available_bytes", lambda: 2e8)
    with pytest.raises(RunError, match=r"Use `grid_mm=\d+`") as caught:
        memory.check_dij_memory(replace(SETUP, grid_mm=2), [90] * 3, sampling=False)
    grid_mm = float(str(caught.value).split("`grid_mm=")[1].split("`")[0])
    assert 2 < grid_mm <= 6
    memory.check_dij_memory(replace(SETUP, grid_mm=grid_mm), [90] * 3, sampling=False)


def test_pushing_a_file_saved_by_matlab(engine, tmp_path):
    case = read_matfile(MATRAD / "test" / "testData" / "photons_testData.mat")
    target, body = sorted(case.structures, key=lambda s: s.shape.volume_cc)
    setup = replace(
        SETUP, ct=case.ct, structures={"ptv": target, "body": body}, objectives=SETUP.objectives[:1]
    )
    write_setup(tmp_path / "a.mat", case, setup)
    file = get_fields(engine.session().call("load", str(tmp_path / "a.mat")))
    assert get_number(get_fields(file["pln"])["numOfFractions"]) == 39
    assert get_number(get_fields(file["pln_beforeKbp"])["numOfFractions"]) == case.plan.fractions


def test_an_isocentre_beside_the_target_is_kept(engine):
    """matRad puts an isocentre that it does not accept at the target's centre, with a mere warning."""
    beams = replace(SETUP.beams, gantry_deg=(0, 90), isocenter_mm=tuple(np.add(CENTRE_MM, (24, -24, 12))))
    front, left = engine.steering(replace(SETUP, beams=beams))
    assert front.mean(axis=0) == pytest.approx((-24, -12), abs=3)
    assert left.mean(axis=0) == pytest.approx((24, -12), abs=3)
