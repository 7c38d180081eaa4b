"""Warm starts, matrix-free products and the block preconditioner do not change the optimum."""

from types import SimpleNamespace

import numpy as np
import pytest

from kbp_core.optimize.lp import LinearProblem
from kbp_core.optimize.lp.preconditioner import Preconditioner, Workspace
from tests.kbp_core.optimize.lp.test_against_highs import (
    approximate,
    check_limits,
    make_random_problem,
    make_tall_problem,
    normalize_matrix,
)
from tests.support import highs_oracle as oracle


class SinglePrecisionInfluence(oracle.MatrixInfluence):
    """An influence with the built-in engine's kind of operator."""

    operator_count = 0

    def operator(self, voxels):
        self.operator_count += 1
        rows = self.matrix[voxels]
        return SimpleNamespace(
            forward=lambda fluence: rows @ fluence.astype(np.float32),
            adjoint=lambda gradient: (gradient.astype(np.float32) @ rows).astype(float),
        )


@pytest.mark.parametrize("make_problem", [make_random_problem, make_tall_problem])
@pytest.mark.parametrize("seed", range(3))
def test_successive_forward_problems_match_highs(make_problem, seed, monkeypatch):
    monkeypatch.setattr("kbp_core.optimize.lp.row_generation._INITIAL_ROW_COUNT", 300)
    rng = np.random.default_rng(seed)
    matrix, terms, limits, cap = make_problem(rng)
    influence = SinglePrecisionInfluence(matrix)
    problem = LinearProblem(influence, terms, limits, fluence_cap=cap)
    base_weights = {term.name: rng.choice([0, 1, rng.random()]) for term in terms} | {"t0": 1}
    for increment in (0, 0.01, 0):
        weights = {name: weight + increment for name, weight in base_weights.items()}
        result = problem.forward(weights)
        arguments = oracle.forward(normalize_matrix(matrix), terms, limits, cap, weights, result.relaxation)
        assert result.objective == approximate(oracle.solve_with_highs(arguments))
    check_limits(result, matrix, limits, cap)
    assert influence.operator_count or make_problem is make_random_problem


def test_preconditioner_is_exact_when_the_free_columns_span_all_rows():
    rng = np.random.default_rng(0)
    rows, is_free, right_side = rng.random((4, 7)), np.arange(7) % 2 == 0, rng.random(7)
    diagonal = np.where(is_free, 1e-12, 2.0)
    blocks = [np.ascontiguousarray(rows[:, mask]) for mask in (is_free, ~is_free)]
    preconditioner = Preconditioner(*blocks, is_free, diagonal, np.zeros(7), Workspace())
    expected = np.linalg.solve(np.diag(diagonal) + rows.T @ rows, right_side)
    assert preconditioner.solve(right_side) == pytest.approx(expected, rel=1e-6)
