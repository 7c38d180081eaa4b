"""Optimisation against an algorithm that has no adjoint, by scaling each voxel of its approximate influence."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kbp_core.domain.dose import PENCIL_BEAM, DoseAlgorithm, DoseInfluence, DoseOperator, Solution
from kbp_core.domain.objectives import Objective
from kbp_core.geometry.grid import FloatArray, Image, IntArray
from kbp_core.optimize.stock import StockProblem
from kbp_core.progress import Progress, ignore_progress

# Both doses are offset by this fraction of the target's, so that ratios outside the fields stay near 1.
_OFFSET_FRACTION = 0.005
_CORRECTION_ROUNDS = 2
_DRAFT_TOLERANCE = 0.05  # of a solve whose result only determines the next correction


@dataclass(frozen=True, eq=False)
class _ScaledOperator:
    operator: DoseOperator
    factors: FloatArray

    @property
    def voxel_count(self) -> int:
        return self.operator.voxel_count

    def forward(self, fluence: FloatArray) -> FloatArray:
        return self.factors * self.operator.forward(fluence)

    def adjoint(self, dose_gradient: FloatArray) -> FloatArray:
        return self.operator.adjoint(self.factors * dose_gradient)


class CorrectedInfluence:
    """A `DoseInfluence`: `influence` with each voxel scaled, so that `fluence` gives the dose of `algorithm`."""

    def __init__(self, algorithm: DoseAlgorithm, influence: DoseInfluence, fluence: FloatArray) -> None:
        self._influence = influence
        self.setup, self.machine = influence.setup, influence.machine
        self.beamlet_count, self.beamlet_beams = influence.beamlet_count, influence.beamlet_beams
        self.beamlet_positions_mm = influence.beamlet_positions_mm
        approximate_gy = influence.dose(fluence).values
        target_gy = approximate_gy.ravel()[self.setup.voxels(self.setup.targets[0])]
        offset_gy = np.float32(_OFFSET_FRACTION * target_gy.max(initial=0) or 1)
        accurate_gy = algorithm.compute_dose(influence, fluence).values
        self._factors = (accurate_gy + offset_gy) / (approximate_gy + offset_gy)

    @property
    def weight_per_mu(self) -> float:
        return self._influence.weight_per_mu

    def operator(
        self, voxels: IntArray, *, beams: Sequence[int] | None = None, cache_rays: bool = True
    ) -> DoseOperator:
        operator = self._influence.operator(voxels, beams=beams, cache_rays=cache_rays)
        return _ScaledOperator(operator, self._factors.ravel()[voxels])

    def rows(self, voxels: IntArray) -> FloatArray:
        return self._factors.ravel()[voxels, None] * self._influence.rows(voxels)

    def dose(self, fluence: FloatArray) -> Image:
        dose = self._influence.dose(fluence)
        return Image(dose.grid, self._factors * dose.values)


def solve_objectives(
    algorithm: DoseAlgorithm,
    influence: DoseInfluence,
    objectives: Sequence[Objective],
    progress: Progress = ignore_progress,
) -> Solution:
    """Minimise stock `objectives` for the dose of `algorithm`, on the beamlets of its `influence`."""
    problem, fluence = StockProblem(influence), None
    for _ in range(0 if algorithm.name == PENCIL_BEAM else _CORRECTION_ROUNDS):
        fluence = problem.solve(
            objectives, start=fluence, tolerance=_DRAFT_TOLERANCE, progress=progress
        ).fluence
        problem = StockProblem(CorrectedInfluence(algorithm, influence, fluence))
    optimum = problem.solve(objectives, start=fluence, progress=progress)
    dose = algorithm.compute_dose(influence, optimum.fluence)
    return Solution(optimum.fluence, dose, optimum.value, optimum.diagnostics)
