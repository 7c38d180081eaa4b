"""Random small problems, including infeasible and degenerate ones, have the same optimum as in HiGHS."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kbp_core.optimize.lp import Limit, LinearProblem, Term
from tests.support import highs_oracle as oracle

HEADROOM_GY = 0.25
SEEDS = st.integers(0, 2**32 - 1)


def make_random_problem(rng):
    voxels, beamlets = rng.integers(4, 80), rng.integers(1, 16)
    matrix = rng.random((voxels, beamlets)) * (rng.random((voxels, beamlets)) < rng.choice([0.3, 0.7, 1]))
    if rng.random() < 0.3:  # ties everywhere
        matrix = np.round(2 * matrix)
    if rng.random() < 0.3:  # duplicate voxels and beamlets
        matrix = matrix[rng.integers(voxels, size=voxels)][:, rng.integers(beamlets, size=beamlets)]
    if rng.random() < 0.2:  # a zero column and a zero row
        matrix[:, 0] = matrix[0] = 0
    matrix = (matrix * 10.0 ** rng.integers(-4, 3)).astype(np.float32)

    def sample_region(max_count):
        return rng.choice(voxels, rng.integers(1, max_count + 1), replace=False)

    kinds = rng.choice(["overdose", "underdose", "max"], rng.integers(1, 7))
    terms = [
        Term(f"t{i}", sample_region(voxels), kind, rng.choice([0, 20, 50, 70]))
        for i, kind in enumerate(kinds)
    ]
    limits = [Limit("target", sample_region(min(voxels, 8)), 60, rng.choice([None, None, 60, 66, 200]))]
    if rng.random() < 0.7:
        limits.append(Limit("body", np.arange(voxels), None, rng.choice([50, 80, 150, 400])))
    return matrix, terms, limits, rng.choice([None, 1.5, 3])


def make_tall_problem(rng):
    """Build a slice with so many voxels per beamlet that most rows are sampled, screened or never fetched."""
    x, y = np.mgrid[-1:1:30j, -1:1:30j].reshape(2, -1)
    columns = [
        np.exp(-(((x * np.cos(angle) + y * np.sin(angle) - offset) / 0.2) ** 2) + 0.3 * x * np.sin(angle))
        for angle in rng.uniform(0, 2 * np.pi, 3)
        for offset in np.linspace(-0.4, 0.4, 5)
    ]

    def sample_disc():
        centre = rng.uniform(-0.6, 0.6, 2)
        return np.flatnonzero(np.hypot(x - centre[0], y - centre[1]) < rng.uniform(0.2, 0.7))

    target = np.flatnonzero(np.hypot(x, y) < 0.35)
    terms = [Term(f"t{i}", sample_disc(), "overdose", rng.choice([0, 20, 50])) for i in range(3)]
    terms += [Term("peak", sample_disc(), "max"), Term("cold", target, "underdose", 66)]
    limits = [Limit("target", target, 60), Limit("body", np.arange(len(x)), max_gy=rng.choice([61, 70, 90]))]
    return np.column_stack(columns).astype(np.float32), terms, limits, rng.choice([None, 2])


def make_linear_problem(matrix, terms, limits, cap):
    return LinearProblem(
        oracle.MatrixInfluence(matrix), terms, limits, fluence_cap=cap, headroom_gy=HEADROOM_GY
    )


def normalize_matrix(matrix):
    """Scale `matrix` to about 1, since HiGHS's tolerances are absolute. A power of two scales exactly."""
    return matrix / 2 ** np.round(np.log2(matrix.max() or 1))


def approximate(value):
    return pytest.approx(value, rel=1e-5, abs=1e-6)


def check_limits(result, matrix, limits, cap):
    relaxations_gy = [
        gy for relaxed in result.relaxation.values() for gy in (relaxed.min_gy, relaxed.max_gy) if gy
    ]
    min_relaxation_gy = oracle.solve_with_highs(
        oracle.formulate_relaxation(normalize_matrix(matrix), limits, cap)
    )
    assert sum(relaxations_gy) - HEADROOM_GY * len(relaxations_gy) == pytest.approx(
        min_relaxation_gy, rel=1e-5, abs=1e-4
    )
    dose_gy = matrix @ result.fluence
    for limit in limits:
        relaxed = result.relaxation.get(limit.name)
        assert dose_gy[limit.voxels].min() >= (limit.min_gy or 0) - (relaxed.min_gy if relaxed else 0) - 1e-4
        assert (
            dose_gy[limit.voxels].max()
            <= (limit.max_gy or np.inf) + (relaxed.max_gy if relaxed else 0) + 1e-4
        )
    assert result.fluence.min() >= 0
    # The absolute term is for an optimum of zero fluence, which the interior point leaves at about 1e-11.
    assert cap is None or result.fluence.max() <= cap * result.fluence.mean() * (1 + 1e-6) + 1e-9


def check_forward(problem, rng):
    matrix, terms, limits, cap = problem
    weights = {term.name: rng.choice([0, 0.01, 1, rng.random()]) for term in terms} | {"t0": 1}
    result = make_linear_problem(*problem).forward(weights)
    check_limits(result, matrix, limits, cap)
    arguments = oracle.forward(normalize_matrix(matrix), terms, limits, cap, weights, result.relaxation)
    assert result.objective == approximate(oracle.solve_with_highs(arguments))


def check_inverse(problem, rng):
    matrix, terms, limits, cap = problem
    values = {term.name: rng.choice([0, 5, 5, 60 * rng.random(), 60]) for term in terms}
    result = make_linear_problem(*problem).inverse(values)
    check_limits(result, matrix, limits, cap)
    values = {name: max(value, 0.001) for name, value in values.items()}
    shared = normalize_matrix(matrix), terms, limits, cap
    assert result.gap_ratio == approximate(
        oracle.solve_with_highs(oracle.inverse(*shared, values, result.relaxation))
    )
    # Weights are not unique, but under any right ones the best plan costs gap_ratio times the past plan.
    assert sum(result.weights.values()) == pytest.approx(1)
    past = sum(result.weights[name] * values[name] for name in values)
    assert oracle.solve_with_highs(oracle.forward(*shared, result.weights, result.relaxation)) == approximate(
        result.gap_ratio * past
    )


@pytest.mark.parametrize("check", [check_forward, check_inverse])
@settings(max_examples=100)
@given(SEEDS)
def test_small_problems_match_highs(check, seed):
    rng = np.random.default_rng(seed)
    check(make_random_problem(rng), rng)


@pytest.mark.parametrize("check", [check_forward, check_inverse])
@settings(max_examples=12)
@given(SEEDS)
def test_screening_does_not_change_the_optimum(check, seed):
    rng = np.random.default_rng(seed)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("kbp_core.optimize.lp.row_generation._INITIAL_ROW_COUNT", 20)
        check(make_tall_problem(rng), rng)
