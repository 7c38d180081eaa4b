"""The forward and inverse linear programs for one patient's terms and limits."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from kbp_core.domain.dose import InfluenceMatrix
from kbp_core.errors import InputError, RunError
from kbp_core.geometry.grid import FloatArray, Image, IntArray
from kbp_core.optimize.lp.interior import (
    FAST_OPTIONS,
    ROBUST_OPTIONS,
    TOLERANCE,
    TRIAL_OPTIONS,
    ConvergenceError,
    Iterate,
    SolverOptions,
)
from kbp_core.optimize.lp.model import (
    ForwardResult,
    InverseResult,
    Limit,
    Relaxation,
    Term,
    check_nonnegative,
)
from kbp_core.optimize.lp.row_generation import DoseBound, ProgramSolution, RowGenerationSolver
from kbp_core.optimize.lp.rows import WorkingRows
from kbp_core.progress import Progress, ignore_progress

_MIN_WEIGHT = 1e-6  # of the weights' sum
_MIN_VALUE_GY = 1e-3
_MAX_WARM_START_DISTANCE = 0.15  # the sum of the changes in the normalised weights
_FEASIBILITY_TOLERANCE_GY = 1e-4  # a smaller violation counts as none


class LinearProblem:
    """Linear terms to minimise under hard dose limits, over fluence >= 0.

    Infeasible limits are relaxed by the smallest sum in Gy. Matrix rows and the relaxation are cached between
    solves, and a forward problem starts from the previous optimum if its weights are similar.

    Parameters
    ----------
    influence
        The map from fluence to dose.
    terms, limits
        The objectives and the hard limits, each with a unique name.
    fluence_cap
        The maximum beamlet weight as a multiple (above 1) of the mean, or None for no cap.
    headroom_gy
        Added to each relaxed bound. The smallest relaxation alone would leave one feasible plan, whatever the
        weights.
    memory_gb
        The memory limit.
    tolerance
        The relative duality gap at which to stop. A larger value is faster.

    Raises
    ------
    InputError
        If an argument is invalid, or the problem needs more than `memory_gb`.
    """

    def __init__(
        self,
        influence: InfluenceMatrix,
        terms: Sequence[Term],
        limits: Sequence[Limit],
        *,
        fluence_cap: float | None,
        headroom_gy: float = 0.25,
        memory_gb: float = 4.0,
        tolerance: float = TOLERANCE,
    ) -> None:
        self.terms, self.limits = tuple(terms), tuple(limits)
        _check_problem(self.terms, self.limits, influence.beamlet_count, fluence_cap)
        check_nonnegative("headroom_gy", headroom_gy)
        self._headroom_gy = headroom_gy
        self._last_forward: tuple[FloatArray, Iterate] | None = None  # normalised weights, and their optimum
        self._limit_bounds = [
            DoseBound(limit.name, limit.voxels, sign, sign * level_gy)
            for limit in self.limits
            for sign, level_gy in ((-1.0, limit.min_gy or None), (1.0, limit.max_gy))
            if level_gy is not None and len(limit.voxels)
        ]
        self._relaxation_gy: FloatArray = np.zeros(len(self._limit_bounds))
        self._feasible = not self._limit_bounds  # whether the relaxed limits are known to be feasible
        self._hinges: list[DoseBound] = []
        self._maxima: list[DoseBound] = []
        self._means: dict[int, IntArray] = {}
        for index, term in enumerate(self.terms):
            if not len(term.voxels):
                continue
            bound = DoseBound(term.name, term.voxels, term.sign, term.sign * term.threshold_gy, index)
            if term.kind == "max":
                self._maxima.append(bound)
            elif term.kind == "overdose" and term.threshold_gy == 0:
                self._means[index] = term.voxels
            else:
                self._hinges.append(bound)

        regions = [term.voxels for term in self.terms] + [limit.voxels for limit in self.limits]
        rows = WorkingRows(influence, max(int(voxels.max(initial=0)) for voxels in regions) + 1, memory_gb)
        self._solver = RowGenerationSolver(
            rows,
            self._hinges,
            self._limit_bounds + self._maxima,
            hinge_weights=1 / np.maximum([len(term.voxels) for term in self.terms], 1),
            cap=fluence_cap if fluence_cap and fluence_cap < influence.beamlet_count else None,
            tolerance=max(tolerance, TOLERANCE),
        )

        # Each term is slopes @ (fluence, maxima), plus the mean excess of its hinges.
        self._beamlet_count = influence.beamlet_count
        self._slopes = np.zeros((len(self.terms), self._beamlet_count + len(self._maxima)))
        for index, voxels in self._means.items():
            self._slopes[index, : self._beamlet_count] = rows.compute_mean_row(voxels)
        for column, bound in enumerate(self._maxima, self._beamlet_count):
            self._slopes[bound.group, column] = 1

    def values(self, dose: Image) -> dict[str, float]:
        """Evaluate the terms on a dose.

        Parameters
        ----------
        dose
            Whole-course Gy on the influence's grid.

        Returns
        -------
        dict
            Each term's value in Gy, by name.
        """
        dose_gy = dose.values.ravel()
        return {term.name: term.evaluate(dose_gy[term.voxels]) for term in self.terms}

    def forward(self, weights: Mapping[str, float], progress: Progress = ignore_progress) -> ForwardResult:
        """Minimise the weighted sum of the terms.

        Parameters
        ----------
        weights
            A weight >= 0 for every term, by name. A zero counts as 1e-6 of the sum, so that the term still
            breaks ties.
        progress
            Called at each iteration. It may raise to cancel.

        Returns
        -------
        ForwardResult
            The optimal fluence, its term values and any relaxation.

        Raises
        ------
        InputError
            If a weight is missing or invalid, or all are 0.
        RunError
            If the solver does not converge.
        """
        raw_weights = self._order_by_term(weights, "weight")
        if not raw_weights.any():
            raise InputError("All weights are 0. Give at least one term a positive weight.")
        normalized_weights = np.maximum(raw_weights / raw_weights.sum(), _MIN_WEIGHT)
        no_budget = np.empty((0, self._slopes.shape[1]))
        solution = self._solve(
            normalized_weights @ self._slopes,
            normalized_weights,
            no_budget,
            lambda fraction: progress("Optimising", fraction),
            self._find_warm_start(normalized_weights),
        )
        self._last_forward = normalized_weights, solution.point
        fluence, values = self._extract_plan(solution)
        return ForwardResult(
            fluence, values, float(raw_weights @ list(values.values())), self._get_relaxation(), solution.dose
        )

    def inverse(
        self, values: Mapping[str, float], progress: Progress = ignore_progress, *, floor: float = 0.0
    ) -> InverseResult:
        """Find the weights under which a past plan is nearest to optimal.

        This minimises the ratio r for which every term is at most r times its past value. The weights are the
        duals of those constraints. If they are not unique, they come from the interior of the optimal set. A
        term with no voxels gets weight 0.

        Parameters
        ----------
        values
            The past plan's value in Gy for every term, by name. Values below 0.001 Gy count as 0.001 Gy.
        progress
            Called at each iteration. It may raise to cancel.
        floor
            The fraction of the objective, in [0, 1), given to the terms' mean ratio instead of r. Above 0,
            terms that do not determine r get a weight too.

        Returns
        -------
        InverseResult
            The weights, r as `gap_ratio`, and the optimal plan.

        Raises
        ------
        InputError
            If a value is missing or invalid, or `floor` is out of range.
        RunError
            If the solver does not converge.
        """
        if not 0 <= floor < 1:
            raise InputError(f"Invalid floor of the inverse weights {floor}: expected 0 <= floor < 1.")
        past_gy = np.maximum(self._order_by_term(values, "value"), _MIN_VALUE_GY)
        budget = np.column_stack([self._slopes, -past_gy])
        present = np.array([len(term.voxels) > 0 for term in self.terms])
        min_weights = floor * present / present.sum() / past_gy
        cost = np.append(min_weights @ self._slopes, 1 - floor)
        solution = self._solve(cost, min_weights, budget, lambda fraction: progress("Inverting", fraction))
        duals = solution.point.duals[solution.program.budgets] * present + min_weights
        weights = {term.name: float(dual / duals.sum()) for term, dual in zip(self.terms, duals, strict=True)}
        return InverseResult(
            weights, float(solution.point.x[-1]), *self._extract_plan(solution), self._get_relaxation()
        )

    def _find_warm_start(self, normalized_weights: FloatArray) -> Iterate | None:
        """Return the last forward optimum if its weights were similar. From a distant one, steps are short."""
        if self._last_forward is None:
            return None
        last_weights, optimum = self._last_forward
        return (
            optimum if np.abs(normalized_weights - last_weights).sum() <= _MAX_WARM_START_DISTANCE else None
        )

    def _order_by_term(self, values_by_name: Mapping[str, float], label: str) -> FloatArray:
        names = [term.name for term in self.terms]
        if set(values_by_name) != set(names):
            raise InputError(
                f"Give a {label} for each of {', '.join(names)}; got {', '.join(values_by_name) or 'none'}."
            )
        for name in names:
            check_nonnegative(f"The {label} of {name!r}", values_by_name[name])
        return np.array([values_by_name[name] for name in names], float)

    def _extract_plan(self, solution: ProgramSolution) -> tuple[FloatArray, dict[str, float]]:
        fluence = solution.point.x[: self._beamlet_count]
        return fluence, {
            term.name: float(self._slopes[index, : self._beamlet_count] @ fluence)
            if index in self._means
            else term.evaluate(solution.dose_gy[term.voxels])
            for index, term in enumerate(self.terms)
        }

    def _get_relaxation(self) -> dict[str, Relaxation]:
        relaxation: dict[str, Relaxation] = {}
        for limit_bound, relaxation_gy in zip(self._limit_bounds, self._relaxation_gy, strict=True):
            if relaxation_gy > _FEASIBILITY_TOLERANCE_GY:
                change = {"min_gy" if limit_bound.sign < 0 else "max_gy": float(relaxation_gy)}
                relaxation[limit_bound.name] = replace(
                    relaxation.get(limit_bound.name, Relaxation()), **change
                )
        return relaxation

    def _solve(
        self,
        cost: FloatArray,
        term_cost: FloatArray,
        budget: FloatArray,
        report_progress: Callable[[float], None],
        previous_optimum: Iterate | None = None,
    ) -> ProgramSolution:
        def solve_with(options: SolverOptions, start: Iterate | None = None) -> ProgramSolution:
            relaxations = zip(self._limit_bounds, self._relaxation_gy, strict=True)
            bounds = [
                replace(limit_bound, level_gy=limit_bound.level_gy + relaxation_gy)
                for limit_bound, relaxation_gy in relaxations
            ]
            bounds += [replace(bound, group=auxiliary) for auxiliary, bound in enumerate(self._maxima, 1)]
            return self._solver.solve(
                self._hinges, bounds, cost, term_cost, budget, options, report_progress, start
            )

        if previous_optimum:
            with suppress(ConvergenceError):
                return solve_with(TRIAL_OPTIONS, previous_optimum)
        if not self._feasible:  # limits are usually feasible, and an optimum proves it at no extra cost
            with suppress(ConvergenceError):
                solution = solve_with(TRIAL_OPTIONS)
                self._feasible = True
                return solution
            self._relaxation_gy, self._feasible = self._find_min_relaxation(report_progress), True
        return _solve_with_retry(solve_with)

    def _find_min_relaxation(self, report_progress: Callable[[float], None]) -> FloatArray:
        bounds = [
            replace(limit_bound, group=auxiliary)
            for auxiliary, limit_bound in enumerate(self._limit_bounds, 1)
        ]
        cost = np.append(np.zeros(self._beamlet_count), np.ones(len(bounds)))
        no_budget = np.empty((0, len(cost)))
        solution = _solve_with_retry(
            lambda options: self._solver.solve(
                [], bounds, cost, np.zeros(len(self.terms)), no_budget, options, report_progress
            )
        )
        required_gy = np.array(
            [max(0, (w.sign * solution.dose_gy[w.voxels]).max() - w.level_gy) for w in bounds]
        )
        return required_gy + self._headroom_gy * (required_gy > _FEASIBILITY_TOLERANCE_GY)


def _solve_with_retry(solve_with: Callable[[SolverOptions], ProgramSolution]) -> ProgramSolution:
    """Solve with the fast options, and retry with the robust ones. Both reach the same tolerance."""
    for options in (FAST_OPTIONS, ROBUST_OPTIONS):
        with suppress(ConvergenceError):
            return solve_with(options)
    raise RunError(
        "The linear program did not converge. Its limits may be nearly infeasible: "
        "loosen them, or try another `beamlet_mm` or `grid_mm`."
    )


def _check_problem(
    terms: Sequence[Term], limits: Sequence[Limit], beamlet_count: int, cap: float | None
) -> None:
    for label, names in (("terms", [t.name for t in terms]), ("limits", [limit.name for limit in limits])):
        if len(set(names)) < len(names):
            raise InputError(f"Two {label} have the same name, among {', '.join(names)}. Rename one.")
    regions: list[Term | Limit] = [*terms, *limits]
    for region in regions:
        if (
            region.voxels.dtype.kind not in "iu"
            or region.voxels.ndim != 1
            or region.voxels.min(initial=0) < 0
        ):
            raise InputError(
                f"The voxels of {region.name!r} are not flat voxel indices. Use numpy.flatnonzero(mask)."
            )
    if not any(len(term.voxels) for term in terms):
        raise InputError(
            "No term has a voxel on the dose grid. Check the structures, or use a smaller `grid_mm`."
        )
    if not beamlet_count:
        raise InputError("The beams have no beamlets. Check that the target lies within the CT.")
    if cap is not None and not cap > 1:
        raise InputError(f"Invalid fluence_cap {cap}: expected a multiple of the mean fluence above 1.")
