"""Row generation: solving a program on some voxels' rows, and adding the voxels that approach a bound."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from kbp_core.geometry.grid import FloatArray, Image, IntArray
from kbp_core.optimize.lp.interior import InteriorPointSolver, Iterate, SolverOptions
from kbp_core.optimize.lp.program import LinearProgram, VoxelConstraints
from kbp_core.optimize.lp.rows import WorkingRows
from kbp_core.optimize.lp.screening import create_warm_start, iterate_with_screening

_ENGINE_ROUNDING = 1e-6  # relative; engines sum their dose in single precision
_CHECK_ERRORS = (
    1.0,
    0.3,
    0.1,
    0.04,
    0.015,
    5e-3,
    1e-3,
)  # intermediate errors at which voxels without a row are checked
_RECOVERY_ERROR = 2e-2  # below it, repeating iterations is faster than recovering from a violation
_MARGIN_FRACTION = 0.2  # of a bound; a voxel that is nearer gets a row
_INITIAL_ROW_COUNT = 3000  # per structure with a maximum; also the most that one check adds


@dataclass(frozen=True, eq=False)
class DoseBound:
    """sign * dose <= level_gy at each voxel: one side of a limit, a "max" term, or a term's hinges."""

    name: str
    voxels: IntArray
    sign: float
    level_gy: float
    group: int = 0  # as in VoxelConstraints


@dataclass(frozen=True, eq=False)
class ProgramSolution:
    point: Iterate
    program: LinearProgram
    dose_gy: FloatArray  # by voxel index; valid wherever a hinge or a bound applies
    dose: Image | None  # the engine's, if it was needed to check voxels without a row


class RowGenerationSolver:
    """Solves programs that share the voxels of `hinges` and `bounds`, and keeps their rows in `rows`.

    `hinge_weights` and `cap` are as in `LinearProgram`.
    """

    def __init__(
        self,
        rows: WorkingRows,
        hinges: Sequence[DoseBound],
        bounds: Sequence[DoseBound],
        *,
        hinge_weights: FloatArray,
        cap: float | None,
        tolerance: float,
    ) -> None:
        self._rows, self._hinge_weights, self._cap, self._tolerance = rows, hinge_weights, cap, tolerance
        self._beamlet_count = rows.influence.beamlet_count
        initial_voxels = [bound.voxels for bound in hinges] + [
            bound.voxels if bound.sign < 0 else _subsample_voxels(bound.voxels, _INITIAL_ROW_COUNT)
            for bound in bounds
        ]
        rows.add(np.concatenate([np.empty(0, np.intp), *initial_voxels]))
        self._dose_scale_gy = max([1.0, *(abs(bound.level_gy) for bound in (*bounds, *hinges))])
        targets = [bound for bound in (*bounds, *hinges) if bound.sign < 0 and bound.level_gy]
        relative_doses = [rows.compute_mean_row(bound.voxels).sum() / -bound.level_gy for bound in targets]
        dose_per_weight = (
            max(relative_doses, default=0)
            or rows.compute_row_doses_gy(np.ones(self._beamlet_count)).max(initial=0) / self._dose_scale_gy
        )
        self._initial_fluence = np.full(self._beamlet_count, 1 / float(dose_per_weight or 1))

    def solve(
        self,
        hinges: Sequence[DoseBound],
        bounds: Sequence[DoseBound],
        cost: FloatArray,
        term_cost: FloatArray,
        budget: FloatArray,
        options: SolverOptions,
        report_progress: Callable[[float], None],
        previous_optimum: Iterate | None = None,
    ) -> ProgramSolution:
        """Solve the program, or raise `ConvergenceError`.

        `previous_optimum` is a warm start, from a program without budgets that differs only in its costs.
        """
        rows, method = self._rows, InteriorPointSolver(options, self._dose_scale_gy)
        hinge_constraints = self._build_constraints(hinges)

        def build_program() -> LinearProgram:
            constraints = self._build_constraints(bounds)
            return LinearProgram(
                matrix=rows.get_matrix(),
                cap=self._cap,
                hinge=hinge_constraints,
                bound=constraints[np.argsort(constraints.row, kind="stable")],  # new rows' bounds are last
                hinge_weights=self._hinge_weights,
                term_cost=term_cost,
                cost=cost,
                budget=budget,
            )

        program = build_program()
        initial_x = np.pad(self._initial_fluence, (0, len(cost) - self._beamlet_count))
        restart: Iterate | FloatArray = initial_x
        intermediate_checks = _CHECK_ERRORS if options.use_approximations else _CHECK_ERRORS[1::3]
        checks = [*(error for error in intermediate_checks if error > self._tolerance), self._tolerance]
        if previous_optimum:
            restart = create_warm_start(program, previous_optimum, initial_x, self._dose_scale_gy)
            checks = checks[-2:]
        while True:
            omitted = [
                replace(bound, voxels=voxels)
                for bound in bounds
                if len(voxels := bound.voxels[rows.row_by_voxel[bound.voxels] < 0])
            ]
            for point in iterate_with_screening(method, program, restart):
                report_progress(float(np.clip(np.log(point.error) / np.log(self._tolerance), 0, 1)))
                if point.error > _RECOVERY_ERROR and options.use_approximations:
                    restart = point
                if point.error > checks[0]:
                    continue
                checks = [error for error in checks[:-1] if error < point.error] + checks[-1:]
                dose = rows.influence.dose(point.x[: self._beamlet_count]) if omitted else None
                dose_gy = dose.values.ravel() if dose else np.zeros(len(rows.row_by_voxel))
                new_voxels, is_violated = self._find_voxels_to_add(omitted, point.x, dose_gy)
                if not is_violated and point.error <= self._tolerance:
                    dose_gy = dose_gy.astype(float)
                    dose_gy[rows.voxels] = rows.compute_row_doses_gy(point.x[: self._beamlet_count])
                    return ProgramSolution(point, program, dose_gy, dose)
                if not is_violated and options.use_approximations:
                    restart = point
                if is_violated or (len(new_voxels) and options.use_approximations):
                    break
            rows.add(new_voxels)
            program = build_program()
            if restart is not point:
                method.iterations = 0
                method.prepare_restart()

    def _find_voxels_to_add(
        self, omitted: Sequence[DoseBound], x: FloatArray, dose_gy: FloatArray
    ) -> tuple[IntArray, bool]:
        """Return the omitted voxels that violate or approach their bounds, and whether any violates one."""
        auxiliary_gy = np.append(0, x[self._beamlet_count :])
        new_voxels, is_violated = [np.empty(0, np.intp)], False
        for bound in omitted:
            level_gy = bound.level_gy + auxiliary_gy[bound.group]
            violation_gy = bound.sign * dose_gy[bound.voxels] - level_gy
            is_violated |= bool(violation_gy.max() > _ENGINE_ROUNDING * self._dose_scale_gy)
            is_near = violation_gy > -_MARGIN_FRACTION * level_gy
            new_voxels.append(bound.voxels[is_near][np.argsort(-violation_gy[is_near])[:_INITIAL_ROW_COUNT]])
        return np.concatenate(new_voxels), is_violated

    def _build_constraints(self, bounds: Sequence[DoseBound]) -> VoxelConstraints:
        """Build the inequalities of `bounds` on the working rows, in the order of `bounds`."""
        rows = [self._rows.row_by_voxel[bound.voxels] for bound in bounds]
        rows = [row[row >= 0] for row in rows]
        source = np.repeat(np.arange(len(bounds)), np.array([len(row) for row in rows], np.intp))
        return VoxelConstraints(
            np.concatenate([np.empty(0, np.intp), *rows]),
            np.array([bound.sign for bound in bounds])[source],
            np.array([bound.level_gy for bound in bounds], float)[source],
            np.array([bound.group for bound in bounds], np.intp)[source],
        )


def _subsample_voxels(voxels: IntArray, count: int) -> IntArray:
    """Select at most `count` voxels with a fixed random seed. A stride could alias with the grid's columns."""
    return voxels if len(voxels) <= count else np.random.default_rng(0).choice(voxels, count, replace=False)
