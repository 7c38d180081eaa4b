"""The solver for matRad's stock objectives: L-BFGS-B over the matrix-free products of a `DoseInfluence`."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kbp_core.diagnostics import Diagnostic
from kbp_core.domain.dose import DoseInfluence
from kbp_core.domain.objectives import Objective
from kbp_core.errors import InputError
from kbp_core.geometry.grid import FloatArray, IntArray
from kbp_core.geometry.sampling import subsample_voxels
from kbp_core.optimize.lbfgsb import minimize_in_bounds
from kbp_core.optimize.stock_convergence import ConvergenceMonitor
from kbp_core.optimize.stock_screening import SCREENING_MARGIN, restrict_terms, sample_terms
from kbp_core.optimize.stock_terms import NEGLIGIBLE_COST, OVERDOSE_KINDS, Cost, SquaredTerm, check_objective
from kbp_core.progress import Progress, ignore_progress

MAX_ITERATIONS = 20_000
# The minimum iteration count over which the decrease is measured. A cold start must cross plateaus.
COLD_WINDOW, WARM_WINDOW = 100, 50
STAGE_ITERATIONS = (30, 120, 400)  # iterations before each of the first updates of the active voxels


@dataclass(frozen=True, eq=False)
class Optimum:
    """A whole-course weight for every beamlet of the setup, and matRad's objective value for it."""

    fluence: FloatArray
    value: float
    iterations: int
    diagnostics: tuple[Diagnostic, ...] = ()

    @property
    def warnings(self) -> tuple[str, ...]:
        """The messages of `diagnostics`."""
        return tuple(diagnostic.message for diagnostic in self.diagnostics)


class StockProblem:
    """One patient and set of beams, which can be solved for many sets of objectives.

    Parameters
    ----------
    influence
        The map from fluence to dose, as `BuiltinEngine.influence` returns it.
    sample
        The maximum voxel count of every structure, or a count by role. The subsample is deterministic and
        evenly distributed, and values and doses are those of the subsample.
    """

    def __init__(self, influence: DoseInfluence, *, sample: int | Mapping[str, int] | None = None) -> None:
        self.influence = influence
        self._setup = influence.setup
        self._sample = sample
        self._voxels: dict[str, IntArray] = {}
        self._means: dict[str, FloatArray] = {}

    def get_voxels(self, role: str) -> IntArray:
        """Return the flat voxel indices, after subsampling, of the structure with this `role`."""
        if role not in self._voxels:
            if role not in self._setup.structures:
                raise InputError(
                    f"An objective needs the structure {role}, which the case lacks. Map or drop it."
                )
            count = self._sample.get(role) if isinstance(self._sample, Mapping) else self._sample
            self._voxels[role] = subsample_voxels(self._setup.voxels(role), count)
        return self._voxels[role]

    def dose_gy(self, role: str, fluence: FloatArray) -> FloatArray:
        """Compute the dose in one structure.

        Parameters
        ----------
        role
            The structure's role.
        fluence
            Whole-course weights, (beamlets,).

        Returns
        -------
        FloatArray
            The dose in Gy at each of `get_voxels(role)`.

        Raises
        ------
        InputError
            If the setup has no such structure.
        """
        return self.influence.operator(self.get_voxels(role), cache_rays=False).forward(fluence)

    def get_mean_dose_row(self, role: str) -> FloatArray:
        """Return the vector (beamlets,) whose product with a fluence is the structure's mean dose in Gy."""
        if role not in self._means:
            voxels = self.get_voxels(role)
            total = self.influence.operator(voxels, cache_rays=False).adjoint(np.ones(len(voxels)))
            self._means[role] = total / max(len(voxels), 1)
        return self._means[role]

    def cost(
        self,
        objectives: Sequence[Objective],
        *,
        near: FloatArray | None = None,
        margin: float = SCREENING_MARGIN,
        correction_gy: FloatArray | None = None,
    ) -> Cost:
        """Build the sum of objectives as a function of fluence, for other optimisers.

        Parameters
        ----------
        objectives
            The objectives to sum.
        near, margin
            If the fluence `near` is given, voxels that are below their overdose limits there by `margin`
            times the prescription are omitted. The function is then much faster, and exact while they stay
            below.
        correction_gy
            A float32 cube on the dose grid that is added to the dose: another algorithm's difference from it.

        Returns
        -------
        Cost
            A function from fluence to value and gradient.

        Raises
        ------
        InputError
            If an objective is invalid, or its structure is missing.
        """
        voxels, terms, linear = self._build_terms(objectives)
        if near is not None:
            dose_gy = self.influence.operator(voxels, cache_rays=False).forward(near)
            if correction_gy is not None:
                dose_gy = dose_gy + correction_gy.ravel()[voxels]
            voxels, terms = restrict_terms(voxels, terms, self._select_active_voxels(terms, dose_gy, margin))
        voxel_correction_gy = None if correction_gy is None else correction_gy.ravel()[voxels]
        return Cost(self.influence.operator(voxels), terms, linear, voxel_correction_gy)

    def evaluate_objectives(
        self, objectives: Sequence[Objective], fluence: FloatArray, dose_gy: FloatArray
    ) -> float:
        """Return the value of `objectives` for a `fluence` whose `dose_gy` on the whole grid is already
        known.
        """
        terms, linear = self._build_grid_terms(objectives)
        grid_gy = dose_gy.ravel()
        unused_gradient = np.zeros_like(grid_gy)
        return sum(term.accumulate(grid_gy, unused_gradient) for term in terms) + float(linear @ fluence)

    def solve(
        self,
        objectives: Sequence[Objective],
        *,
        start: FloatArray | None = None,
        beams: Sequence[int] | None = None,
        tolerance: float = 1e-3,
        progress: Progress = ignore_progress,
    ) -> Optimum:
        """Minimise the sum of objectives.

        Parameters
        ----------
        objectives
            The objectives to sum.
        start
            The initial fluence; by default a uniform one.
        beams
            The indices of the beams to use; by default all. The others get weight 0.
        tolerance
            The solver stops when the last quarter of its iterations, and at least 100 (50 with `start`), has
            reduced the value by less than this fraction.
        progress
            Called every ten iterations. It may raise to cancel.

        Returns
        -------
        Optimum
            The fluence, its value on all voxels, and any diagnostics.

        Raises
        ------
        InputError
            If an objective is invalid, its structure is missing, or no beam reaches a target.
        """
        progress("Optimising", 0.0)
        voxels, terms, linear = self._build_terms(objectives)
        full_cost = Cost(self.influence.operator(voxels, beams=beams, cache_rays=False), terms, linear)
        beamlet_beams = self.influence.beamlet_beams
        free = (
            np.arange(len(beamlet_beams)) if beams is None else np.flatnonzero(np.isin(beamlet_beams, beams))
        )
        fluence = self._create_initial_fluence(start, free)
        dose_gy = full_cost.operator.forward(fluence)
        monitor = ConvergenceMonitor(tolerance, COLD_WINDOW if start is None else WARM_WINDOW, progress)
        active = self._select_active_voxels(terms, dose_gy)
        stage_iterations = STAGE_ITERATIONS if start is None else STAGE_ITERATIONS[1:]
        for stage in itertools.count():
            subset, active_terms = restrict_terms(voxels, terms, active)
            cost = Cost(self.influence.operator(subset, beams=beams), active_terms, linear)
            max_iterations = (
                stage_iterations[stage]
                if stage < len(stage_iterations)
                else MAX_ITERATIONS - monitor.iterations
            )
            fluence, active_value, stopped = _run_lbfgsb(cost, fluence, free, max_iterations, monitor)
            dose_gy = full_cost.operator.forward(fluence)
            value = full_cost.evaluate_dose(fluence, dose_gy)[0]
            complete = value - active_value <= max(0.1 * tolerance, 1e-5) * value + NEGLIGIBLE_COST
            converged = stopped and complete
            if converged or monitor.iterations >= MAX_ITERATIONS:
                break
            if not complete:
                monitor.restart()
            # In later stages the active set only grows, which prevents cycling.
            current = self._select_active_voxels(terms, dose_gy)
            active = (
                current
                if stage < len(stage_iterations)
                else [a | b for a, b in zip(active, current, strict=True)]
            )
        progress("Optimising", 1.0)
        diagnostics = [
            Diagnostic(
                "structure_without_voxels",
                "review",
                f"{role} holds no voxel of the {self._setup.grid_mm:g} mm dose grid, "
                "so its objectives had no effect.",
            )
            for role in dict.fromkeys(objective.role for objective in objectives)
            if not len(self.get_voxels(role))
        ]
        if not converged:
            message = f"The optimiser was still improving the plan after {MAX_ITERATIONS} iterations."
            diagnostics.append(Diagnostic("optimizer_not_converged", "review", message))
        return Optimum(fluence, value, monitor.iterations, tuple(diagnostics))

    def improve(
        self,
        objectives: Sequence[Objective],
        fluence: FloatArray,
        dose_gy: FloatArray,
        iteration_count: int,
        progress: Progress = ignore_progress,
    ) -> FloatArray:
        """Return the fluence after `iteration_count` iterations from `fluence`, whose dose cube is `dose_gy`.

        Only the change of dose is calculated. If `dose_gy` is from another algorithm, its difference from the
        influence therefore acts as a per-voxel correction. `sample_terms` chooses the voxels.
        """
        terms, linear = self._build_grid_terms(objectives)
        voxels, terms = self._reindex_terms(sample_terms(terms, dose_gy, self._setup.prescription.dose_gy))
        cost = Cost(self.influence.operator(voxels), terms, linear)
        monitor = ConvergenceMonitor(1e-4, WARM_WINDOW, progress)
        free = np.arange(len(fluence))
        return _run_lbfgsb(cost, fluence, free, iteration_count, monitor, dose_gy.ravel()[voxels])[0]

    def create_uniform_fluence(self) -> FloatArray:
        """Return the uniform fluence that gives the hottest target the prescription as its mean dose."""
        return self._create_initial_fluence(None, np.arange(self.influence.beamlet_count))

    def _build_terms(self, objectives: Sequence[Objective]) -> tuple[IntArray, list[SquaredTerm], FloatArray]:
        terms, linear = self._build_grid_terms(objectives)
        return *self._reindex_terms(terms), linear

    def _reindex_terms(self, terms: Sequence[SquaredTerm]) -> tuple[IntArray, list[SquaredTerm]]:
        """Return the voxels of `terms`, whose indices are into the dose grid, and the terms reindexed to them."""
        all_voxels = np.arange(math.prod(self._setup.dose_grid.shape))
        return restrict_terms(all_voxels, terms, [slice(None)] * len(terms))

    def _build_grid_terms(self, objectives: Sequence[Objective]) -> tuple[list[SquaredTerm], FloatArray]:
        """Return the squared terms, whose indices are into the dose grid, and the sum of the linear ones."""
        fractions = self._setup.prescription.fractions
        linear = np.zeros(self.influence.beamlet_count)
        terms = []
        for objective in objectives:
            check_objective(objective)
            voxels = self.get_voxels(objective.role)
            if objective.kind == "MeanDose":
                linear += objective.penalty / fractions * self.get_mean_dose_row(objective.role)
            elif objective.penalty and len(voxels):
                terms.append(SquaredTerm(objective, voxels, len(voxels), fractions))
        return terms, linear

    def _select_active_voxels(
        self, terms: Sequence[SquaredTerm], dose_gy: FloatArray, margin: float = SCREENING_MARGIN
    ) -> list[Any]:
        """Return a mask per term of the voxels that are not more than `margin` below an overdose limit."""
        margin_gy = margin * self._setup.prescription.dose_gy
        return [
            dose_gy[term.indices]
            > (term.objective.dose_gy - margin_gy if term.objective.kind in OVERDOSE_KINDS else -math.inf)
            for term in terms
        ]

    def _create_initial_fluence(self, start: FloatArray | None, free: IntArray) -> FloatArray:
        """Return `start` on the `free` beamlets, or else a uniform fluence that gives the targets the
        prescription.
        """
        dose_per_weight_gy = max(self.get_mean_dose_row(role)[free].sum() for role in self._setup.targets)
        if dose_per_weight_gy <= 0:
            raise InputError(
                f"No beam reaches a target voxel of the {self._setup.grid_mm:g} mm dose grid. "
                "Use a finer `grid_mm`."
            )
        fluence = np.zeros(self.influence.beamlet_count)
        fluence[free] = (
            self._setup.prescription.dose_gy / dose_per_weight_gy if start is None else start[free]
        )
        return np.maximum(fluence, 0)


def _run_lbfgsb(
    cost: Cost,
    fluence: FloatArray,
    free: IntArray,
    max_iterations: int,
    monitor: ConvergenceMonitor,
    start_gy: FloatArray | None = None,
) -> tuple[FloatArray, float, bool]:
    """Run L-BFGS-B once. Return the fluence, its value, and whether the run converged or stalled."""
    voxel_weights = np.zeros(cost.operator.voxel_count)
    for term in cost.terms:
        voxel_weights[term.indices] += term.weight
    curvature = cost.operator.adjoint(voxel_weights)[free]
    # Precondition with an estimate of the Hessian's diagonal, offset by 1 % of its maximum.
    scale = (np.maximum(curvature, 0) + 0.01 * (curvature.max() or 100)) ** -0.5
    fluence = fluence.copy()
    stopped = False
    # Only the dose change is computed in single precision, so rounding error shrinks with the steps.
    initial_fluence = fluence.copy()
    initial_dose_gy = (cost.operator.forward(fluence) if start_gy is None else start_gy).astype(float)

    def evaluate_scaled(x: FloatArray) -> tuple[float, FloatArray]:
        fluence[free] = x * scale
        value, dose_gradient = cost.evaluate_dose(
            fluence, initial_dose_gy + cost.operator.forward(fluence - initial_fluence)
        )
        return value, (cost.operator.adjoint(dose_gradient) + cost.linear)[free] * scale

    def has_converged(value: float) -> bool:
        nonlocal stopped
        stopped = monitor.record_value(value)
        return stopped

    initial_iterations, bounds = monitor.iterations, np.tile([0, np.inf], (len(free), 1))
    fluence[free] = scale * minimize_in_bounds(
        evaluate_scaled, fluence[free] / scale, bounds, max_iterations, has_converged, memory=15
    )
    # A failed line search counts as convergence only if a restart makes no progress.
    stalled = monitor.iterations - initial_iterations < min(max_iterations, 3)
    monitor.iterations = max(monitor.iterations, initial_iterations + 1)
    return fluence, cost(fluence)[0], stopped or stalled
