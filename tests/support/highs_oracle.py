"""Explicit formulations of the linear programs for HiGHS. They share no code with the solver."""

import numpy as np
from scipy import sparse
from scipy.optimize import linprog

from kbp_core.geometry.grid import Grid, Image


class MatrixInfluence:
    """A dense matrix as an influence, on a grid that is one line of voxels."""

    def __init__(self, matrix):
        self.matrix = np.asarray(matrix, np.float32)
        self.beamlet_count = self.matrix.shape[1]
        self.fetched = []

    def rows(self, voxels):
        self.fetched.extend(voxels)
        return self.matrix[voxels]

    def dose(self, fluence):
        grid = Grid(np.arange(len(self.matrix), dtype=float), np.zeros(1), np.zeros(1))
        return Image(grid, (self.matrix @ fluence).reshape(grid.shape))


class Formulation:
    """Inequalities over named blocks of non-negative variables.

    Dose is a block of its own, so that each dense row appears once. HiGHS is quickest that way.
    """

    def __init__(self, matrix, cap):
        self.matrix = sparse.csr_array(matrix).astype(float)
        self.identity = sparse.eye_array(len(matrix), format="csr")
        count = matrix.shape[1]
        self.widths, self.blocks, self.levels = {"fluence": count, "dose": len(matrix)}, [], []
        if cap is not None:
            self.add_upper_bound(0, fluence=np.eye(count) - cap / count)

    def add_upper_bound(self, level, **blocks):
        blocks = {name: sparse.csr_array(block) for name, block in blocks.items()}
        self.widths |= {name: block.shape[1] for name, block in blocks.items()}
        self.blocks.append(blocks)
        self.levels.append(np.full(next(iter(blocks.values())).shape[0], float(level)))

    def add_limits(self, limits, relaxation):
        for limit in limits:
            relaxed, rows = relaxation.get(limit.name), self.identity[limit.voxels]
            if limit.min_gy is not None:
                self.add_upper_bound((relaxed.min_gy if relaxed else 0) - limit.min_gy, dose=-rows)
            if limit.max_gy is not None:
                self.add_upper_bound((relaxed.max_gy if relaxed else 0) + limit.max_gy, dose=rows)

    def add_term(self, term):
        """Add the term's own variables, and return the factors that sum them to its value."""
        rows, count = self.identity[term.voxels], len(term.voxels)
        auxiliary = -np.ones((count, 1)) if term.kind == "max" else -sparse.eye_array(count)
        if term.kind == "underdose":
            self.add_upper_bound(-term.threshold_gy, dose=-rows, **{term.name: auxiliary})
        else:
            self.add_upper_bound(term.threshold_gy, dose=rows, **{term.name: auxiliary})
        return np.full(auxiliary.shape[1], 1 / auxiliary.shape[1])

    def build_arguments(self, costs):
        table = [
            [blocks.get(name, sparse.csr_array((len(level), width))) for name, width in self.widths.items()]
            for blocks, level in zip(self.blocks, self.levels, strict=True)
        ]
        cost = np.concatenate([costs.get(name, np.zeros(width)) for name, width in self.widths.items()])
        voxels, beamlets = self.matrix.shape
        return {
            "c": cost,
            "A_ub": sparse.block_array(table),
            "b_ub": np.concatenate(self.levels),
            "A_eq": sparse.hstack([self.matrix, -sparse.eye_array(voxels, len(cost) - beamlets)]),
            "b_eq": np.zeros(voxels),
        }


def forward(matrix, terms, limits, cap, weights, relaxation):
    lp = Formulation(matrix, cap)
    lp.add_limits(limits, relaxation)
    return lp.build_arguments({term.name: weights[term.name] * lp.add_term(term) for term in terms})


def inverse(matrix, terms, limits, cap, values, relaxation):
    lp = Formulation(matrix, cap)
    lp.add_limits(limits, relaxation)
    for term in terms:
        lp.add_upper_bound(0, ratio=np.array([[-values[term.name]]]), **{term.name: lp.add_term(term)[None]})
    return lp.build_arguments({"ratio": np.ones(1)})


def formulate_relaxation(matrix, limits, cap):
    lp = Formulation(matrix, cap)
    for limit in limits:
        rows, slack = lp.identity[limit.voxels], -np.ones((len(limit.voxels), 1))
        if limit.min_gy is not None:
            lp.add_upper_bound(-limit.min_gy, dose=-rows, **{f"{limit.name} lower": slack})
        if limit.max_gy is not None:
            lp.add_upper_bound(limit.max_gy, dose=rows, **{f"{limit.name} higher": slack})
    return lp.build_arguments({name: np.ones(1) for name in lp.widths if name not in ("fluence", "dose")})


def solve_with_highs(arguments):
    result = linprog(
        **arguments, options={"primal_feasibility_tolerance": 1e-9, "dual_feasibility_tolerance": 1e-9}
    )
    assert result.success, result.message
    return result.fun
