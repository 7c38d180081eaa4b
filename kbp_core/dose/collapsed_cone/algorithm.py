"""The collapsed cone as a `DoseAlgorithm`."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import numpy as np

from kbp_core.domain.dose import COLLAPSED_CONE, DoseInfluence
from kbp_core.domain.fluence import FluenceMap
from kbp_core.domain.machine import Machine
from kbp_core.domain.materials import compute_union_mask
from kbp_core.domain.setup import Setup
from kbp_core.dose.collapsed_cone.fluence import create_fluence_maps
from kbp_core.dose.collapsed_cone.superposition import CollapsedCone
from kbp_core.dose.density_model import find_dose_voxels
from kbp_core.dose.pencil_beam.influence import PencilBeamInfluence
from kbp_core.geometry.grid import FloatArray, Grid, Image, IntArray
from kbp_core.progress import Progress, ignore_progress


class SetupCollapsedCone:
    """The collapsed cone on a setup's density, with dose in the voxels where the pencil beam has dose."""

    def __init__(self, setup: Setup, machine: Machine) -> None:
        self._voxels = find_dose_voxels(setup, compute_union_mask(setup.dose_structures, setup.ct.grid))
        # Only air lies outside the structures' box, which is a third of a large CT.
        grid = setup.ct.grid
        boxes = [structure.shape.find_box(grid) for structure in setup.dose_structures if structure.shape]
        box = tuple(
            slice(max(min(b[n].start for b in boxes) - 1, 0), max(b[n].stop for b in boxes) + 1)
            for n in range(3)
        )
        cropped = Grid(*(axis[part] for axis, part in zip(grid.axes_mm, box[::-1], strict=True)))
        self._algorithm = CollapsedCone(Image(cropped, setup.compute_density(box)), machine, setup.dose_grid)

    def compute_dose(self, fluence_maps: Sequence[FluenceMap], progress: Progress = ignore_progress) -> Image:
        """Return the dose in Gy on the setup's dose grid."""
        progress("Calculating dose", None)
        dose = self._algorithm.compute_dose(fluence_maps)
        values = np.zeros(dose.grid.shape, np.float32)
        values.ravel()[self._voxels] = dose.values.ravel()[self._voxels]
        return Image(dose.grid, values)


class CollapsedConeAlgorithm:
    """Reports the collapsed cone's dose. It has no adjoint, so its influence is the pencil beam's."""

    name = COLLAPSED_CONE

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self._cones: WeakKeyDictionary[Setup, SetupCollapsedCone] = WeakKeyDictionary()

    def create_influence(
        self, setup: Setup, progress: Progress = ignore_progress, *, beamlet_indices: IntArray | None = None
    ) -> PencilBeamInfluence:
        return PencilBeamInfluence(setup, self.machine, progress, beamlet_indices=beamlet_indices)

    def create_map_calculator(self, setup: Setup) -> SetupCollapsedCone:
        if setup not in self._cones:
            self._cones[setup] = SetupCollapsedCone(setup, self.machine)
        return self._cones[setup]

    def compute_dose(self, influence: DoseInfluence, fluence: FloatArray) -> Image:
        setup = influence.setup
        return self.create_map_calculator(setup).compute_dose(
            create_fluence_maps(setup.beams, influence.beamlet_beams, influence.beamlet_positions_mm, fluence)
        )
