"""A primal-dual interior-point method: Mehrotra's predictor-corrector, plus Gondzio correctors."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from kbp_core.geometry.grid import FloatArray
from kbp_core.optimize.lp.newton import NewtonStep, NewtonSystem
from kbp_core.optimize.lp.preconditioner import Workspace
from kbp_core.optimize.lp.program import LinearProgram
from kbp_core.optimize.lp.submatrix import Submatrix

TOLERANCE = 1e-7  # of Iterate.error at an optimum
MAX_ROWS_PER_BEAMLET = 12  # in the normal matrix's sample
_SMALL_OBJECTIVE = 1e-2  # below this objective value, errors are absolute
_SINGLE_PRECISION_GAP = 1e-3  # below this relative gap, the normal matrix needs double precision
_MIN_ROWS_PER_BEAMLET = 0.7
_MAX_CORRECTORS = 2  # Gondzio's, per iteration
_BOUND_FLUENCE = 0.03  # of the mean; a beamlet above it is never treated as converging to 0
_VARIABLES_PER_CG_ITERATION = 800  # sets the conjugate gradient count that the sample size aims for


@dataclass(frozen=True)
class SolverOptions:
    """Solver settings. They affect speed and robustness, but not the tolerance reached."""

    use_approximations: bool  # screening, single precision and the block preconditioner
    max_iterations: int
    max_growth: float  # of the duality gap, which diverges if the program is infeasible


TRIAL_OPTIONS = SolverOptions(True, 70, 1e2)  # for a program that may be infeasible
FAST_OPTIONS = SolverOptions(True, 120, 1e10)
ROBUST_OPTIONS = SolverOptions(False, 200, 1e10)


class ConvergenceError(Exception):
    """The program appears infeasible, or the method has stalled."""


@dataclass(frozen=True, eq=False)
class Iterate:
    """An iterate. `error` is the largest of its relative gap and its primal and dual infeasibility."""

    x: FloatArray
    excess: FloatArray
    slacks: FloatArray
    duals: FloatArray
    error: float = np.inf


def create_initial_point(program: LinearProgram, x: FloatArray, dose_scale_gy: float) -> Iterate:
    """Create a centred iterate at the fluence in `x`, raising the auxiliary variables until they are
    feasible.
    """
    margin_gy = 0.1 * dose_scale_gy
    x = x.copy()
    violations = program.compute_left_sides(x) - program.level
    np.maximum.at(x, program.soft_bound_columns, violations[program.bounds][program.soft_bounds])
    x[program.beamlet_count :] += margin_gy
    excess = np.maximum(violations[program.hinges], 0) + margin_gy
    if len(program.budget):
        x[-1] = 0
        left_sides = program.compute_left_sides(x)
        program.add_excess(left_sides, excess)
        x[-1] = 1.5 * (left_sides[program.budgets] / -program.budget[:, -1]).max() + _SMALL_OBJECTIVE
    slacks = -program.compute_residuals(x, excess)
    slacks[program.caps] = np.maximum(slacks[program.caps], 0.1 * x[: program.beamlet_count].mean())
    slacks[program.bounds] = np.maximum(slacks[program.bounds], margin_gy)
    gap = 10 * (program.compute_objective(x, excess) + _SMALL_OBJECTIVE)
    return Iterate(
        x, excess, slacks, gap * program.centering_weights / program.centering_weights.sum() / slacks
    )


class InteriorPointSolver:
    """The state of one solve, which may span several screened versions of a program."""

    def __init__(self, options: SolverOptions, dose_scale_gy: float) -> None:
        self.options, self.dose_scale_gy = options, dose_scale_gy
        self.iterations = 0
        self._rows_per_beamlet = 2.0 if options.use_approximations else 3.0
        self._workspace = Workspace()
        self._initial_gap = 0.0
        self._system: NewtonSystem | None = None

    def estimate_dose_variance(self, matrix: Submatrix) -> FloatArray:
        """Return `NewtonSystem.estimate_dose_variance` at the last iterate, or ones before the first."""
        return self._system.estimate_dose_variance(matrix) if self._system else np.ones(len(matrix))

    def prepare_restart(self) -> None:
        """Prepare to continue from an earlier iterate, for which the last Newton system is a poor guide."""
        self._rows_per_beamlet = max(self._rows_per_beamlet, 3.0)

    def iterate(self, program: LinearProgram, point: Iterate) -> Iterator[Iterate]:
        """Yield successive iterates from `point` without end.

        Raise `ConvergenceError` on divergence or a stall.
        """
        x, excess, slacks, duals = point.x, point.excess, point.slacks, point.duals
        primal_residual = program.compute_residuals(x, excess) + slacks
        dual_residual = program.cost + program.apply_transpose(duals)
        scales = np.full(len(slacks), self.dose_scale_gy)
        scales[program.caps] = x[: program.beamlet_count].mean()
        scales[program.nonnegativity] = np.inf  # always satisfied
        scales[program.budgets] = -program.budget[:, -1]
        gap = float(slacks @ duals)
        objective_scale = max(program.compute_objective(x, excess), _SMALL_OBJECTIVE)
        self._initial_gap = self._initial_gap or gap
        while True:
            direction = self._compute_direction(
                program,
                _DirectionSearch(x, slacks, duals, primal_residual, TOLERANCE * objective_scale),
                gap / objective_scale,
            )
            primal, dual = (
                min(1.0, 0.99 * length) for length in (direction.primal_length, direction.dual_length)
            )
            x, excess = x + primal * direction.step.x, excess + primal * direction.step.excess
            slacks, primal_residual = slacks + primal * direction.slacks, (1 - primal) * primal_residual
            duals = duals + dual * direction.duals
            dual_residual = dual_residual + dual * (direction.step.dual_residual - dual_residual)

            gap = float(slacks @ duals)
            objective_scale = max(program.compute_objective(x, excess), _SMALL_OBJECTIVE)
            hinge_duals = duals[program.hinges] + duals[program.excesses]
            excess_residual = program.compute_excess_costs(duals[program.budgets]) - hinge_duals
            # Bounds the residuals' effect on the objective. Its terms mostly cancel, so it may exceed the gap.
            residual_error = (
                np.abs(dual_residual) @ x + np.abs(excess_residual) @ excess + np.abs(primal_residual) @ duals
            )
            self.iterations += 1
            bounded = gap + residual_error < self.options.max_growth * self._initial_gap  # and not NaN
            if not bounded or self.iterations > self.options.max_iterations:
                raise ConvergenceError
            error = max(
                gap / objective_scale,
                float(residual_error) / objective_scale / 10,
                float(np.abs(primal_residual / scales).max()),
            )
            yield Iterate(x, excess, slacks, duals, error)

    def _compute_direction(
        self, program: LinearProgram, search: "_DirectionSearch", relative_gap: float
    ) -> "_Direction":
        system = self._build_system(program, search, relative_gap, self.options.use_approximations)
        direction = search.find_direction(system)
        if self.options.use_approximations and not search.is_residual_small(
            direction.step.dual_residual, 100
        ):
            # The dual residual of this step would block all later ones.
            self._rows_per_beamlet = min(max(2 * self._rows_per_beamlet, 3.0), MAX_ROWS_PER_BEAMLET)
            system = self._build_system(program, search, relative_gap, use_approximations=False)
            direction = search.find_direction(system)
        # The normal matrix's cost grows faster with the size than a product's, so it is traded for more products.
        target_iterations = 1 + len(search.x) / _VARIABLES_PER_CG_ITERATION
        if system.cg_iterations > target_iterations + 2:
            self._rows_per_beamlet = min(1.25 * self._rows_per_beamlet, MAX_ROWS_PER_BEAMLET)
        elif system.cg_iterations <= target_iterations and self.options.use_approximations:
            self._rows_per_beamlet = max(0.8 * self._rows_per_beamlet, _MIN_ROWS_PER_BEAMLET)
        return direction

    def _build_system(
        self,
        program: LinearProgram,
        search: "_DirectionSearch",
        relative_gap: float,
        use_approximations: bool,
    ) -> NewtonSystem:
        is_free = np.ones(len(search.x), bool)
        if use_approximations:
            fluence = search.x[: program.beamlet_count]
            is_free[: len(fluence)] = fluence >= min(_BOUND_FLUENCE, relative_gap**0.75) * fluence.mean()
        try:
            self._system = NewtonSystem(
                program,
                search.duals / search.slacks,
                dose_variance=self.estimate_dose_variance(program.matrix),
                sample_size=int(self._rows_per_beamlet * len(search.x)) + 200,
                is_free=is_free,
                single_precision=use_approximations and relative_gap > _SINGLE_PRECISION_GAP,
                workspace=self._workspace,
            )
        except np.linalg.LinAlgError:
            raise ConvergenceError from None
        return self._system


@dataclass(frozen=True, eq=False)
class _Direction:
    """A Newton step, its changes of slacks and duals, and the step lengths that reach the boundary."""

    step: NewtonStep
    slacks: FloatArray
    duals: FloatArray
    primal_length: float
    dual_length: float

    @property
    def total_length(self) -> float:
        return min(self.primal_length, 1) + min(self.dual_length, 1)


@dataclass(frozen=True, eq=False)
class _DirectionSearch:
    """The predictor-corrector search for a direction from one iterate."""

    x: FloatArray
    slacks: FloatArray
    duals: FloatArray
    primal_residual: FloatArray
    final_gap: float

    def find_direction(self, system: NewtonSystem) -> _Direction:
        gap, centering_weights = self.slacks @ self.duals, system.program.centering_weights
        direction = self._solve_direction(system, 0.0, None)
        # A target far below the final gap would only worsen the conditioning.
        centering = max(
            (self._compute_complementarity(direction, 0).sum() / gap) ** 3, 1e-3, 0.3 * self.final_gap / gap
        )
        centre = centering_weights * (min(centering, 1) * gap / centering_weights.sum())
        target = centre - direction.slacks * direction.duals
        direction = self._solve_direction(system, target, direction.step)
        for _ in range(_MAX_CORRECTORS):
            if direction.total_length > 1.8:
                break
            products = self._compute_complementarity(direction, 0.3)
            target += np.maximum(np.clip(products, 0.1 * centre, 10 * centre) - products, -10 * centre)
            corrected = self._solve_direction(system, target, direction.step)
            gain = corrected.total_length - direction.total_length
            direction = corrected if gain > 0 else direction
            if gain < 0.05:
                break
        return direction

    def is_residual_small(self, dual_residual: FloatArray, max_gap_ratio: float) -> bool:
        """Return whether `dual_residual` changes the objective by at most `max_gap_ratio` times the gap."""
        max_error = max(5 * self.final_gap, max_gap_ratio * float(self.slacks @ self.duals))
        return bool(np.abs(dual_residual) @ self.x <= max_error)

    def _compute_complementarity(self, direction: _Direction, extra_length: float) -> FloatArray:
        """Return slack * dual after a step that is `extra_length` longer than the step to the boundary."""
        primal = min(1, direction.primal_length + extra_length)
        dual = min(1, direction.dual_length + extra_length)
        return (self.slacks + primal * direction.slacks) * (self.duals + dual * direction.duals)

    def _solve_direction(
        self, system: NewtonSystem, products: FloatArray | float, start: NewtonStep | None
    ) -> _Direction:
        """Solve for the Newton step to a feasible point with slack * dual = `products`.

        The predictor, for which `start` is None, is solved only approximately.
        """
        gap = float(self.slacks @ self.duals)

        def is_accurate(error: float, dual_residual: FloatArray) -> bool:
            return bool(error <= 3 * gap / len(self.slacks)) and self.is_residual_small(dual_residual, 30)

        step = system.solve(
            (products + self.duals * self.primal_residual) / self.slacks,
            is_accurate if start else None,
            start,
        )
        sides = step.sides + self.primal_residual
        system.program.add_excess(sides, step.excess)
        duals = step.duals - self.duals
        primal_rate, dual_rate = (sides / self.slacks).max(), -(duals / self.duals).min()
        return _Direction(step, -sides, duals, 1 / max(primal_rate, 0.5), 1 / max(dual_rate, 0.5))
