"""The solver of `optimize_to_goals` for beamlet weights. It optimises an influence plus a per-voxel correction."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kbp_core.domain.dose import PENCIL_BEAM, DoseAlgorithm, DoseInfluence
from kbp_core.domain.objectives import Objective
from kbp_core.geometry.grid import FloatArray, Image
from kbp_core.optimize.stock import StockProblem
from kbp_core.progress import Progress

ITERATIONS_PER_EFFORT = 70
_COLD_ITERATIONS = (15, 35, 100)  # between the first updates of which voxels are near an overdose limit
_CORRECTION_OFFSET = 0.005  # of the prescription: keeps the ratio of two doses near 1 outside the fields
_MAX_VALUE_RATIO = 1.2  # of the objective after a solve to that before


@dataclass(frozen=True, eq=False)
class FluenceSolution:
    """`correction_factors` is the last known ratio of the algorithm's dose to the influence's, if they differ."""

    fluence: FloatArray
    dose: Image
    correction_factors: FloatArray | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class _FluenceEstimate(FluenceSolution):
    """A `DoseEstimate`: `dose` is `approximate_gy`, the influence's dose, scaled by `correction_factors`."""

    approximate_gy: FloatArray
    influence: DoseInfluence
    algorithm: DoseAlgorithm

    def verify(self) -> FluenceSolution:
        dose = self.algorithm.compute_dose(self.influence, self.fluence)
        offset_gy = _get_offset_gy(self.influence)
        return FluenceSolution(
            self.fluence, dose, (dose.values + offset_gy) / (self.approximate_gy + offset_gy)
        )


class FluenceSolver:
    """A `Solver` for beamlet weights. `problem` must be on an influence from `algorithm`."""

    def __init__(self, problem: StockProblem, algorithm: DoseAlgorithm) -> None:
        self._problem, self._algorithm = problem, algorithm

    def solve(
        self,
        objectives: Sequence[Objective],
        start: FluenceSolution | None,
        effort: float,
        progress: Progress,
    ) -> FluenceSolution:
        solution = self._improve(objectives, start, effort, progress)
        # Estimates drift, so no two follow each other.
        return (
            solution.verify()
            if isinstance(solution, _FluenceEstimate) and isinstance(start, _FluenceEstimate)
            else solution
        )

    def _improve(
        self,
        objectives: Sequence[Objective],
        start: FluenceSolution | None,
        effort: float,
        progress: Progress,
    ) -> FluenceSolution:
        problem, iteration_count = self._problem, round(effort * ITERATIONS_PER_EFFORT)
        if start is None:
            fluence = problem.create_uniform_fluence()
            for cold_count in _COLD_ITERATIONS[:-1]:
                dose_gy = problem.influence.dose(fluence).values
                fluence = problem.improve(objectives, fluence, dose_gy, cold_count, progress)
            start = FluenceSolution(fluence, self._algorithm.compute_dose(problem.influence, fluence))
            iteration_count = round(effort * _COLD_ITERATIONS[-1])
        fluence = problem.improve(objectives, start.fluence, start.dose.values, iteration_count, progress)
        result = self._compute_solution(fluence, start.correction_factors)
        before, after = (
            problem.evaluate_objectives(objectives, s.fluence, s.dose.values) for s in (start, result)
        )
        if after <= _MAX_VALUE_RATIO * before:
            return result
        # A streak has formed in omitted voxels. They are near their limit now, and so take part.
        fluence = problem.improve(objectives, fluence, result.dose.values, iteration_count, progress)
        return self._compute_solution(fluence, start.correction_factors)

    def _compute_solution(self, fluence: FloatArray, factors: FloatArray | None) -> FluenceSolution:
        influence = self._problem.influence
        dose = influence.dose(fluence)
        if self._algorithm.name == PENCIL_BEAM:
            return FluenceSolution(fluence, dose)
        offset_gy, scaled = _get_offset_gy(influence), dose
        if factors is not None:
            scaled = Image(dose.grid, np.maximum(factors * (dose.values + offset_gy) - offset_gy, 0))
        estimate = _FluenceEstimate(
            fluence,
            scaled,
            factors,
            approximate_gy=dose.values,
            influence=influence,
            algorithm=self._algorithm,
        )
        return estimate.verify() if factors is None else estimate


def _get_offset_gy(influence: DoseInfluence) -> float:
    return _CORRECTION_OFFSET * influence.setup.prescription.dose_gy
