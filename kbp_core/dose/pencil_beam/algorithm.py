"""The decomposed pencil beam as a `DoseAlgorithm`."""

from dataclasses import dataclass

from kbp_core.domain.dose import PENCIL_BEAM, DoseInfluence
from kbp_core.domain.machine import Machine
from kbp_core.domain.setup import Setup
from kbp_core.dose.pencil_beam.influence import PencilBeamInfluence
from kbp_core.dose.pencil_beam.map_dose import PencilBeamMapCalculator
from kbp_core.geometry.grid import FloatArray, Image, IntArray
from kbp_core.progress import Progress, ignore_progress


@dataclass(frozen=True, eq=False)
class PencilBeamAlgorithm:
    """The algorithm of Bortfeld, Schlegel and Rhein. Its reported dose is that of its influence."""

    machine: Machine
    name = PENCIL_BEAM

    def create_influence(
        self, setup: Setup, progress: Progress = ignore_progress, *, beamlet_indices: IntArray | None = None
    ) -> PencilBeamInfluence:
        return PencilBeamInfluence(setup, self.machine, progress, beamlet_indices=beamlet_indices)

    def create_map_calculator(self, setup: Setup) -> PencilBeamMapCalculator:
        return PencilBeamMapCalculator(setup, self.machine)

    def compute_dose(self, influence: DoseInfluence, fluence: FloatArray) -> Image:
        return influence.dose(fluence)
