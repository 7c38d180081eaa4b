"""The form of linear program that the forward, inverse and relaxation problems share.

The variables are x >= 0 (the fluence w, then a few *auxiliary variables*: maxima, relaxations, the gap ratio)
and an excess s >= 0 for each hinge. With d = matrix @ w, minimise cost @ x + hinge_cost @ s subject to

    caps      w - cap * mean(w) <= 0
    budgets   budget[k] @ x + hinge_weights[k] * sum(s of term k) <= budget_level[k]
    hinges    sign * d[row] - s <= level
    bounds    sign * d[row] - x[auxiliary] <= level

Vectors over all inequalities are stacked as (x >= 0, caps, budgets, s >= 0, hinges, bounds). Bounds come
last, so that more can be appended during a solve.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from kbp_core.geometry.grid import FloatArray, IntArray, Mask
from kbp_core.optimize.lp.submatrix import Submatrix


@dataclass(frozen=True, eq=False)
class VoxelConstraints:
    """Inequalities on single voxels."""

    row: IntArray
    sign: FloatArray
    level_gy: FloatArray
    group: IntArray  # a hinge's term; a bound's auxiliary variable, counted from 1, or 0 for none

    def __getitem__(self, selection: IntArray | Mask) -> "VoxelConstraints":
        return VoxelConstraints(
            self.row[selection], self.sign[selection], self.level_gy[selection], self.group[selection]
        )


@dataclass(eq=False, kw_only=True)
class LinearProgram:
    """The coefficients of one program, and products with its constraint matrix."""

    matrix: Submatrix
    cap: float | None
    hinge: VoxelConstraints  # sorted by term
    bound: VoxelConstraints
    hinge_weights: FloatArray  # by term: the coefficient of each of its hinges
    term_cost: FloatArray  # by term: the cost of its weighted sum of hinges
    cost: FloatArray
    budget: FloatArray  # (terms, len(x)), or no rows
    budget_level: FloatArray | float = 0.0
    fixed_cost: float = 0.0

    def __post_init__(self) -> None:
        hinge, bound, budgets = self.hinge, self.bound, len(self.budget)
        self.beamlet_count = self.matrix.beamlet_count
        self.cap_coefficient = self.cap / self.beamlet_count if self.cap else 0.0
        sizes = [
            len(self.cost),
            self.beamlet_count if self.cap else 0,
            budgets,
            *[len(hinge.row)] * 2,
            len(bound.row),
        ]
        self.nonnegativity, self.caps, self.budgets, self.excesses, self.hinges, self.bounds = (
            slice(*ends) for ends in pairwise(np.cumsum([0, *sizes]).tolist())
        )
        self.voxel_constraints = slice(self.hinges.start, None)
        self.row = np.concatenate([hinge.row, bound.row])
        self.sign = np.concatenate([hinge.sign, bound.sign])
        self.level = np.concatenate([np.zeros(self.hinges.start), hinge.level_gy, bound.level_gy])
        self.level[self.budgets] = self.budget_level
        self.hinge_cost = (self.term_cost * self.hinge_weights)[hinge.group]
        ends = np.searchsorted(hinge.group, np.arange(budgets + 1)).tolist()
        self.budget_hinges = [(k, slice(a, b)) for k, (a, b) in enumerate(pairwise(ends)) if b > a]
        self.soft_bounds = np.flatnonzero(bound.group)  # the bounds with an auxiliary variable
        self.soft_bound_columns = self.beamlet_count - 1 + bound.group[self.soft_bounds]
        # With equal weights, thousands of voxel constraints would force a budget's slack to nearly 0.
        self.centering_weights = np.ones(len(self.level))
        self.centering_weights[self.budgets] = max(1, 0.1 * len(self.row) / max(budgets, 1))

    def compute_objective(self, x: FloatArray, excess: FloatArray) -> float:
        return float(self.cost @ x + self.hinge_cost @ excess + self.fixed_cost)

    def compute_left_sides(self, x: FloatArray) -> FloatArray:
        """Return the left side of every inequality at `x`, with s = 0."""
        fluence = x[: self.beamlet_count]
        sides = np.zeros(len(self.level))
        sides[self.nonnegativity] = -x
        if self.cap_coefficient:
            sides[self.caps] = fluence - self.cap_coefficient * fluence.sum()
        sides[self.budgets] = self.budget @ x
        np.multiply(self.matrix.multiply(fluence)[self.row], self.sign, out=sides[self.voxel_constraints])
        sides[self.bounds][self.soft_bounds] -= x[self.soft_bound_columns]
        return sides

    def add_excess(self, sides: FloatArray, excess: FloatArray) -> None:
        """Add the contribution of `excess` (s) to the left `sides`, in place."""
        sides[self.excesses] -= excess
        sides[self.hinges] -= excess
        for term, span in self.budget_hinges:
            sides[self.budgets][term] += self.hinge_weights[term] * excess[span].sum()

    def compute_residuals(self, x: FloatArray, excess: FloatArray) -> FloatArray:
        """Return the left side minus the level, for every inequality."""
        sides = self.compute_left_sides(x)
        self.add_excess(sides, excess)
        return sides - self.level

    def apply_transpose(self, duals: FloatArray) -> FloatArray:
        """Apply the transpose of `compute_left_sides` to `duals` (inequalities,)."""
        total = duals[self.budgets] @ self.budget - duals[self.nonnegativity]
        if self.cap_coefficient:
            total[: self.beamlet_count] += duals[self.caps] - self.cap_coefficient * duals[self.caps].sum()
        row_duals = np.bincount(self.row, self.sign * duals[self.voxel_constraints], len(self.matrix))
        self.matrix.add_transposed(total, row_duals.astype(float, copy=False))
        return total - np.bincount(self.soft_bound_columns, duals[self.bounds][self.soft_bounds], len(total))

    def compute_excess_costs(self, budget_duals: FloatArray) -> FloatArray:
        """Return the marginal cost of each s: its objective coefficient plus its term's budget dual."""
        excess_cost = self.hinge_cost.copy()
        for term, span in self.budget_hinges:
            excess_cost[span] += budget_duals[term] * self.hinge_weights[term]
        return excess_cost
