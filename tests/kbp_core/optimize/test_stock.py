from dataclasses import replace

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy.optimize import nnls

from kbp_core.domain.case import Structure
from kbp_core.domain.objectives import Objective
from kbp_core.dose.builtin import BuiltinEngine
from kbp_core.errors import InputError
from kbp_core.geometry.shape import Shape
from kbp_core.optimize import stock
from kbp_core.optimize.stock import StockProblem
from kbp_core.optimize.stock_terms import SquaredTerm
from tests.support.water_phantom import OBJECTIVES, make_irregular_fluence, make_phantom

SETUP = make_phantom(grid_mm=7)
PROBLEM = StockProblem(BuiltinEngine().influence(SETUP))
ILL_CONDITIONED = (
    Objective("ptv", "SquaredUnderdosing", 8000, 59),
    Objective("ptv", "SquaredOverdosing", 5000, 61),
    Objective("organ", "SquaredOverdosing", 5, 10),
    Objective("body", "SquaredOverdosing", 100, 25),
)


@pytest.mark.parametrize(
    ("kind", "volume_pct", "deviations"),
    [
        ("SquaredDeviation", None, [-15, -5, 5, 15, 25]),
        ("SquaredOverdosing", None, [0, 0, 5, 15, 25]),
        ("SquaredUnderdosing", None, [-15, -5, 0, 0, 0]),
        ("MaxDVH", 30, [0, 0, 5, 15, 0]),
        ("MaxDVH", 80, [0, 0, 0, 0, 0]),
        ("MinDVH", 80, [0, -5, 0, 0, 0]),
    ],
)
def test_terms_match_analytic_values(kind, volume_pct, deviations):
    term = SquaredTerm(
        Objective("ptv", kind, 20, 25, volume_pct), np.arange(5, dtype=np.int32), 5, fractions=2
    )
    dose_gradient = np.zeros(5, np.float32)
    assert term.accumulate(np.float32([10, 20, 30, 40, 50]), dose_gradient) == pytest.approx(
        np.square(deviations).sum()
    )
    np.testing.assert_allclose(dose_gradient, 2 * np.array(deviations))


@settings(max_examples=8)
@example(penalty=1, organ_gy=30)  # a residual so small that single precision would stall
@given(penalty=st.floats(1, 100), organ_gy=st.floats(0, 30))
def test_least_squares_reach_the_exact_optimum(penalty, organ_gy):
    objectives = [
        Objective("ptv", "SquaredDeviation", 3000, 60),
        Objective("organ", "SquaredDeviation", penalty, organ_gy),
    ]
    rows, targets = [], []
    for objective in objectives:
        voxels = SETUP.voxels(objective.role)
        root = np.sqrt(objective.penalty / len(voxels)) / 30
        rows.append(root * PROBLEM.influence.rows(voxels).astype(float))
        targets.append(np.full(len(voxels), root * objective.dose_gy))
    exact = nnls(np.vstack(rows), np.concatenate(targets), maxiter=10_000)[1] ** 2
    assert exact * (1 - 1e-4) <= PROBLEM.solve(objectives).value <= exact * 1.01


def test_ill_conditioned_problem_converges_on_all_voxels():
    optimum = PROBLEM.solve(ILL_CONDITIONED)
    cost = PROBLEM.cost(ILL_CONDITIONED)
    value, gradient = cost(optimum.fluence)
    assert value == pytest.approx(optimum.value, rel=1e-5) and not optimum.warnings
    assert optimum.fluence.min() >= 0
    assert gradient.min() > -1e-4 * np.abs(cost(make_irregular_fluence(len(gradient)))[1]).max()
    assert optimum.value <= 1.002 * PROBLEM.solve(ILL_CONDITIONED, tolerance=1e-6).value
    assert PROBLEM.cost(ILL_CONDITIONED, near=optimum.fluence)(optimum.fluence)[0] == pytest.approx(
        value, rel=1e-5
    )


def test_initially_screened_voxels_are_reactivated():
    zero_fluence = np.zeros(PROBLEM.influence.beamlet_count)
    assert PROBLEM.solve(OBJECTIVES, start=zero_fluence).value == pytest.approx(
        PROBLEM.solve(OBJECTIVES).value, rel=0.01
    )


def test_gradient_matches_finite_differences():
    cost = PROBLEM.cost([objective for objective in OBJECTIVES if not objective.volume_pct])
    fluence = make_irregular_fluence(PROBLEM.influence.beamlet_count)
    step = 0.1 * np.random.default_rng(0).random(len(fluence))
    assert cost(fluence + step)[0] - cost(fluence - step)[0] == pytest.approx(
        2 * cost(fluence)[1] @ step, rel=2e-3
    )


def test_beam_subset_matches_a_setup_with_only_those_beams():
    subset = PROBLEM.solve(ILL_CONDITIONED, beams=[2, 0])
    expected = BuiltinEngine().optimize(
        make_phantom(gantry_deg=(0, 235), grid_mm=7, objectives=ILL_CONDITIONED)
    )
    assert not subset.fluence[PROBLEM.influence.beamlet_beams == 1].any()
    assert subset.value == pytest.approx(expected.objective_value, rel=2e-3)


def test_warm_start_converges_faster_and_is_not_mutated():
    cold = PROBLEM.solve(ILL_CONDITIONED)
    start = cold.fluence.copy()
    warm = PROBLEM.solve(ILL_CONDITIONED, start=start)
    assert warm.value <= cold.value * (1 + 1e-5) and warm.iterations < cold.iterations / 2
    np.testing.assert_array_equal(start, cold.fluence)


def test_subsample_approximates_the_mean_dose():
    sampled = StockProblem(PROBLEM.influence, sample={"body": 3000})
    fluence = make_irregular_fluence(PROBLEM.influence.beamlet_count)
    assert len(np.unique(sampled.get_voxels("body"))) == 3000 and len(sampled.get_voxels("ptv")) == len(
        SETUP.voxels("ptv")
    )
    assert sampled.get_mean_dose_row("body") @ fluence == pytest.approx(
        PROBLEM.dose_gy("body", fluence).mean(), rel=0.05
    )


def test_engine_is_deterministic_and_reports_progress():
    reports = []
    first = BuiltinEngine().optimize(SETUP, lambda stage, fraction: reports.append((stage, fraction)))
    np.testing.assert_array_equal(first.fluence, BuiltinEngine().optimize(SETUP).fluence)
    fractions = [fraction for stage, fraction in reports if stage == "Optimising"]
    assert len(fractions) > 3 and fractions == sorted(fractions) and fractions[-1] == 1
    assert np.median(first.dose.values.ravel()[SETUP.voxels("ptv")]) == pytest.approx(61, abs=2)


@pytest.mark.parametrize("objective", [Objective("ptv", "SquaredUnderdosing", 1000, 62), OBJECTIVES[3]])
def test_satisfiable_objectives_converge_early(objective):
    optimum = PROBLEM.solve([objective])
    assert optimum.value < 1e-8 and optimum.iterations < 200 and not optimum.warnings


def test_iteration_limit_gives_a_warning(monkeypatch):
    monkeypatch.setattr(stock, "MAX_ITERATIONS", 20)
    assert "still improving" in PROBLEM.solve(ILL_CONDITIONED).warnings[0]


def test_a_structure_without_voxels_is_reported():
    structures = SETUP.structures | {"organ": Structure("", Shape.from_slices(np.arange(2), []))}
    assert (
        "organ holds no voxel" in BuiltinEngine().optimize(replace(SETUP, structures=structures)).warnings[0]
    )


@pytest.mark.parametrize(
    ("objective", "message"),
    [
        (Objective("heart", "MeanDose", 1, 0), "heart"),
        (Objective("organ", "MeanDose", 1, 5), "Set it to 0"),
        (Objective("organ", "MaxDVH", 1, 5), "needs a volume"),
        (Objective("organ", "SquaredOverdosing", -1, 5), "0 or more"),
        (Objective("organ", "EUD", 1, 5), "unknown kind"),
    ],
)
def test_invalid_objective_raises_input_error(objective, message):
    with pytest.raises(InputError, match=message):
        PROBLEM.solve([objective])
