"""The `Solver` with which `optimize_to_goals` optimises leaf positions and monitor units."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kbp_core.delivery.apertures import ApertureSet
from kbp_core.delivery.dose import DeliveryDoseCalculator, create_delivery
from kbp_core.delivery.optimizer import ApertureOptimizer
from kbp_core.delivery.problem import ReferenceDose
from kbp_core.domain.delivery import Delivery
from kbp_core.domain.machine import Machine
from kbp_core.domain.objectives import Objective
from kbp_core.geometry.grid import Image
from kbp_core.progress import Progress

_MAX_ESTIMATE_AGE = 4  # the most rounds that may follow each other without the reported dose


@dataclass(frozen=True, eq=False)
class ApertureSolution:
    """A copy of the apertures, and the reported dose of their rounded control points."""

    apertures: ApertureSet
    dose: Image


@dataclass(frozen=True, eq=False)
class _ApertureEstimate(ApertureSolution):
    """A `DoseEstimate`: `dose` is that of `reference`, which is `age` rounds old, plus the fast model's change."""

    reference: ReferenceDose
    age: int
    solver: "ApertureSolver"

    def verify(self) -> ApertureSolution:
        return self.solver.compute_solution(self.apertures)


@dataclass(frozen=True, eq=False)
class ApertureSolver:
    """Optimises on the fast dose model, corrected by the reported dose of the last solution.

    `optimizer` modifies `apertures`, so each solution has a copy.
    """

    apertures: ApertureSet
    optimizer: ApertureOptimizer
    calculator: DeliveryDoseCalculator
    machine: Machine
    build_initial_objectives: Callable[[float], Sequence[Objective]]  # for a stage's `sparing_factor`

    def solve(
        self,
        objectives: Sequence[Objective],
        start: ApertureSolution | None,
        effort: float,
        progress: Progress,
    ) -> ApertureSolution:
        apertures = self.apertures
        if start is None:
            for stage in apertures.initial_stages:
                self.optimizer.run(
                    self.build_initial_objectives(stage.sparing_factor), [stage], None, progress
                )
            start, stages = self.compute_solution(self._copy_apertures()), apertures.corrected_stages
        else:
            apertures.positions_mm = start.apertures.positions_mm.copy()
            apertures.weights = start.apertures.weights.copy()
            stage = apertures.round_stage
            stages = (stage._replace(iterations=round(effort * stage.iterations)),)
        if isinstance(start, _ApertureEstimate):
            reference, age = start.reference, start.age + 1
        else:
            reference, age = ReferenceDose(start.apertures.compute_fluence(), start.dose.values), 1
        self.optimizer.run(objectives, stages, reference, progress)
        if age > _MAX_ESTIMATE_AGE:
            return self.compute_solution(self._copy_apertures())
        dose_gy = self.optimizer.problem.estimate_dose(apertures.compute_fluence(), reference)
        return _ApertureEstimate(
            self._copy_apertures(), Image(start.dose.grid, dose_gy), reference, age, self
        )

    def build_delivery(self, apertures: ApertureSet, factor: float = 1.0) -> Delivery:
        """Build the delivery of `apertures`, with their MU times `factor` as far as the machine allows."""
        layout = apertures.layout
        return create_delivery(
            apertures.build_beams(factor), layout.setup, layout.limits, self.machine, layout.position
        )

    def compute_solution(self, apertures: ApertureSet) -> ApertureSolution:
        """Return `apertures` with their reported dose."""
        return ApertureSolution(apertures, self.calculator.compute_dose(self.build_delivery(apertures)))

    def _copy_apertures(self) -> ApertureSet:
        snapshot = copy.copy(self.apertures)
        snapshot.positions_mm, snapshot.weights = snapshot.positions_mm.copy(), snapshot.weights.copy()
        return snapshot
