"""The Newton system at one interior point, reduced to one unknown per beamlet.

With G the constraint matrix and `barrier_weights` = dual / slack, a step v solves

    cost + G' (base + barrier_weights * G v) = 0

where the bracket is the duals after the step. Each hinge's excess is eliminated analytically. The remaining
system is solved by conjugate gradients on all rows. The preconditioner is the Cholesky factor of a normal
matrix built from an importance sample of the rows, so the sample affects only the speed.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from kbp_core.geometry.grid import FloatArray, Mask
from kbp_core.optimize.lp.preconditioner import Preconditioner, Workspace, sample_rows
from kbp_core.optimize.lp.products import gather_scaled_rows
from kbp_core.optimize.lp.program import LinearProgram
from kbp_core.optimize.lp.submatrix import Submatrix

_MAX_CG_ITERATIONS = 12
_PREDICTOR_ITERATIONS = 2


@dataclass(frozen=True, eq=False)
class NewtonStep:
    x: FloatArray
    sides: FloatArray  # LinearProgram.compute_left_sides(x)
    excess: FloatArray
    duals: FloatArray  # after the step
    dual_residual: FloatArray  # cost + LinearProgram.apply_transpose(duals); 0 for an exact solution


class NewtonSystem:
    """The factorised Newton system. Raises `numpy.linalg.LinAlgError` if it is singular.

    `dose_variance` (rows,) comes from the previous system, and guides the sampling of `sample_size` rows.
    `is_free` (variables,) is False for the beamlets that are converging to 0.
    """

    def __init__(
        self,
        program: LinearProgram,
        barrier_weights: FloatArray,
        *,
        dose_variance: FloatArray,
        sample_size: int,
        is_free: Mask,
        single_precision: bool,
        workspace: Workspace,
    ) -> None:
        self.program, self.barrier_weights = program, barrier_weights
        self.cg_iterations = 0  # the most that any solve needed to become accurate
        self._inverse_hinge_weights = 1 / (
            barrier_weights[program.hinges] + barrier_weights[program.excesses]
        )
        # The fraction of a dose change that the excess s absorbs, and the remainder.
        self._absorbed_fraction = barrier_weights[program.hinges] * self._inverse_hinge_weights
        self._remaining_fraction = barrier_weights[program.excesses] * self._inverse_hinge_weights
        self._inverse_budget_weights = 1 / barrier_weights[program.budgets]
        for term, span in program.budget_hinges:
            self._inverse_budget_weights[term] += (
                self._inverse_hinge_weights[span].sum() * program.hinge_weights[term] ** 2
            )
        self._preconditioner = self._build_preconditioner(
            dose_variance, sample_size, is_free, np.float32 if single_precision else np.float64, workspace
        )

    def solve(
        self,
        base: FloatArray,
        is_accurate: Callable[[float, FloatArray], bool] | None,
        start: NewtonStep | None,
    ) -> NewtonStep:
        """Run conjugate gradients from `start` until `is_accurate(squared error, dual_residual)`.

        The error is measured in the norm of the normal matrix. Without `is_accurate`, two steps are taken.
        """
        program = self.program
        x, sides = (start.x, start.sides) if start else (np.zeros(len(program.cost)), np.zeros(len(base)))
        excess, duals = self._eliminate_excess(base + self.barrier_weights * sides, include_cost=True)
        dual_residual = program.cost + program.apply_transpose(duals)
        direction, last_error = np.zeros(len(x)), np.inf
        for count in range(_MAX_CG_ITERATIONS if is_accurate else _PREDICTOR_ITERATIONS):
            descent = -self._preconditioner.solve(dual_residual)
            error = float(-descent @ dual_residual)
            if error <= 0 or (count and is_accurate and is_accurate(error, dual_residual)):
                break
            direction, last_error = descent + error / last_error * direction, error
            delta_sides = program.compute_left_sides(direction)
            delta_excess, delta_duals = self._eliminate_excess(
                self.barrier_weights * delta_sides, include_cost=False
            )
            delta_residual = program.apply_transpose(delta_duals)
            length = error / (direction @ delta_residual)
            x, sides = x + length * direction, sides + length * delta_sides
            excess += length * delta_excess
            duals += length * delta_duals
            dual_residual += length * delta_residual
            if is_accurate:
                self.cg_iterations = max(self.cg_iterations, count + 1)
        return NewtonStep(x, sides, excess, duals, dual_residual)

    def estimate_dose_variance(self, matrix: Submatrix) -> FloatArray:
        """Estimate row @ inverse(normal) @ row for each row of `matrix`, up to a common factor.

        The estimate uses eight random directions. Multiplied by a row's barrier weight it is the row's
        leverage score, which is the optimal sampling probability.
        """
        fluences = self._preconditioner.draw_samples(8)[:, : self.program.beamlet_count]
        return matrix.sum_squared_doses((fluences / np.abs(fluences).max()).astype(np.float32))

    def _eliminate_excess(self, duals: FloatArray, *, include_cost: bool) -> tuple[FloatArray, FloatArray]:
        """Return the change of s that zeroes each excess's dual residual, and `duals` updated in place."""
        program = self.program
        hinge, excess_duals, budget = duals[program.hinges], duals[program.excesses], duals[program.budgets]
        excess_cost = program.hinge_cost.copy() if include_cost else np.zeros(len(hinge))
        excess = (hinge + excess_duals - excess_cost) * self._inverse_hinge_weights
        budget /= self.barrier_weights[program.budgets] * self._inverse_budget_weights
        for term, span in program.budget_hinges:
            budget[term] += (
                program.hinge_weights[term] * excess[span].sum() / self._inverse_budget_weights[term]
            )
            budget_cost = budget[term] * program.hinge_weights[term]
            excess_cost[span] += budget_cost
            excess[span] -= budget_cost * self._inverse_hinge_weights[span]
        hinge[:] = self._remaining_fraction * hinge + self._absorbed_fraction * (excess_cost - excess_duals)
        excess_duals[:] = excess_cost - hinge
        return excess, duals

    def _build_preconditioner(
        self, dose_variance: FloatArray, sample_size: int, is_free: Mask, dtype: type, workspace: Workspace
    ) -> Preconditioner:
        program, beamlet_count = self.program, self.program.beamlet_count
        voxel_weights = self.barrier_weights[program.voxel_constraints].copy()
        voxel_weights[: len(self._remaining_fraction)] *= self._remaining_fraction
        # The constraints of one voxel share a row of the normal matrix's root, unless they have an auxiliary.
        soft_bounds, row_count = len(program.hinge.row) + program.soft_bounds, len(program.matrix)
        soft_weights, voxel_weights[soft_bounds] = voxel_weights[soft_bounds], 0
        weights = np.append(np.bincount(program.row, voxel_weights, row_count), soft_weights).astype(float)
        rows = np.append(np.arange(row_count), program.row[soft_bounds])
        sample, probabilities = sample_rows(weights * dose_variance[rows], sample_size)
        scales = np.sqrt(weights[sample] / probabilities)

        dense_rows, diagonal, downdate = self._build_dense_terms()
        blocks = []
        for name, mask in (("free", is_free), ("bound", ~is_free)):
            block = workspace.get_array(name, (len(sample) + len(dense_rows), int(mask.sum())), dtype)
            columns = np.flatnonzero(mask[:beamlet_count])
            indices = program.matrix.indices[rows[sample]]
            gather_scaled_rows(program.matrix.storage, indices, scales, columns, block)
            block[:, len(columns) :] = 0
            block[len(sample) :] = dense_rows[:, mask]
            blocks.append(block)
        soft_sample = np.flatnonzero(sample >= row_count)
        sampled_bounds = sample[soft_sample] - row_count
        # Auxiliary variables are free and last, so their columns are indexed from the end.
        blocks[0][soft_sample, program.soft_bound_columns[sampled_bounds] - len(is_free)] = (
            -program.sign[soft_bounds[sampled_bounds]] * scales[soft_sample]
        )
        return Preconditioner(blocks[0], blocks[1], is_free, diagonal, downdate, workspace)

    def _build_dense_terms(self) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Return E, d and v such that E' E + diag(d) - v v' is the normal matrix of all but voxel constraints."""
        program, beamlet_count = self.program, self.program.beamlet_count
        slopes = program.budget.copy()
        for term, span in program.budget_hinges:
            factors = program.hinge.sign[span] * self._absorbed_fraction[span] * program.hinge_weights[term]
            program.matrix.add_rows(slopes[term], program.hinge.row[span], factors)
        slopes /= np.sqrt(self._inverse_budget_weights)[:, None]
        diagonal = self.barrier_weights[program.nonnegativity].copy()
        update, downdate = np.zeros((2, len(diagonal)))
        if program.cap_coefficient:
            caps = self.barrier_weights[program.caps]
            diagonal[:beamlet_count] += caps
            downdate[:beamlet_count] = caps / np.sqrt(caps.sum())
            update[:beamlet_count] = program.cap_coefficient * np.sqrt(caps.sum()) - downdate[:beamlet_count]
        return np.vstack([slopes, update]), diagonal, downdate
