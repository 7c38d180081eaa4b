"""The interfaces of dose algorithms and engines.

A fluence has one weight per beamlet, in matRad's order. It is for the whole course: matRad's `w` times the
number of fractions. Doses are whole-course Gy on the setup's dose grid, and voxels are flat indices into it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from kbp_core.diagnostics import Diagnostic
from kbp_core.domain.fluence import FluenceMap
from kbp_core.domain.machine import Machine
from kbp_core.domain.setup import Setup
from kbp_core.geometry.grid import FloatArray, Image, IntArray
from kbp_core.progress import Progress, ignore_progress

PENCIL_BEAM, COLLAPSED_CONE = "pencil-beam", "collapsed-cone"


class DoseOperator(Protocol):
    """Matrix-free products with the influence matrix rows of some voxels."""

    @property
    def voxel_count(self) -> int: ...

    def forward(self, fluence: FloatArray) -> FloatArray:
        """Return the float32 dose in Gy, (voxels,), for `fluence` (beamlets,)."""
        ...

    def adjoint(self, dose_gradient: FloatArray) -> FloatArray:
        """Return the float64 gradient (beamlets,) for `dose_gradient` (voxels,): the transpose of `forward`."""
        ...


class InfluenceMatrix(Protocol):
    """The linear map from fluence to dose, as the linear programs need it. Every engine provides one."""

    @property
    def beamlet_count(self) -> int: ...

    def rows(self, voxels: IntArray) -> FloatArray:
        """Return the dense float32 matrix (voxels, beamlets), in Gy per unit weight."""
        ...

    def dose(self, fluence: FloatArray) -> Image:
        """Return the product with `fluence` on the whole dose grid."""
        ...


class DoseInfluence(InfluenceMatrix, Protocol):
    """The linear map with its beamlet geometry, and the products that gradient-based optimisers need."""

    @property
    def setup(self) -> Setup: ...

    @property
    def machine(self) -> Machine: ...

    @property
    def beamlet_beams(self) -> IntArray:
        """Each beamlet's index into `setup.beams.gantry_deg`, (beamlets,)."""
        ...

    @property
    def beamlet_positions_mm(self) -> FloatArray:
        """Each beamlet's centre (u, v) in the isocentre plane, (beamlets, 2)."""
        ...

    @property
    def weight_per_mu(self) -> float:
        """The weight that 1 MU gives an open beamlet in one fraction."""
        ...

    def operator(
        self, voxels: IntArray, *, beams: Sequence[int] | None = None, cache_rays: bool = True
    ) -> DoseOperator:
        """Create the products for `voxels` and the beam indices `beams`. `cache_rays` trades memory for speed."""
        ...


class MapDoseCalculator(Protocol):
    """A patient that is prepared for repeated dose calculations, without beamlets."""

    def compute_dose(self, fluence_maps: Sequence[FluenceMap], progress: Progress = ignore_progress) -> Image:
        """Compute the dose to report for `fluence_maps`."""
        ...


class DoseAlgorithm(Protocol):
    """Fluence to dose, for one machine. `kbp_core.dose.registry` lists the implementations."""

    @property
    def name(self) -> str:
        """The algorithm's key in the registry."""
        ...

    @property
    def machine(self) -> Machine: ...

    def create_map_calculator(self, setup: Setup) -> MapDoseCalculator:
        """Prepare the CT, structures and dose grid of `setup`. Its beams are ignored."""
        ...

    def create_influence(
        self, setup: Setup, progress: Progress = ignore_progress, *, beamlet_indices: IntArray | None = None
    ) -> DoseInfluence:
        """Create the linear map to optimise on. It may approximate `compute_dose`.

        `beamlet_indices` (n, 2), in beamlet widths, replaces matRad's choice of beamlets in every beam.
        """
        ...

    def compute_dose(self, influence: DoseInfluence, fluence: FloatArray) -> Image:
        """Compute the dose to report for `fluence` on the beamlets of `influence`, from `create_influence`."""
        ...


@dataclass(frozen=True, eq=False)
class Solution:
    """An optimised fluence, its dose, and the optimiser's diagnostics."""

    fluence: FloatArray
    dose: Image
    objective_value: float
    diagnostics: tuple[Diagnostic, ...] = ()

    @property
    def warnings(self) -> tuple[str, ...]:
        """The messages of `diagnostics`."""
        return tuple(diagnostic.message for diagnostic in self.diagnostics)


class Engine(Protocol):
    """A dose calculation with an optimiser for matRad's stock objectives."""

    @property
    def name(self) -> str:
        """The name by which `open_engine` selects this engine."""
        ...

    @property
    def algorithm_name(self) -> str | None:
        """The dose algorithm that the user chose, or None to choose one for each setup."""
        ...

    def select_algorithm(self, setup: Setup) -> DoseAlgorithm:
        """Return the algorithm of the reported dose, on this engine's machine."""
        ...

    def compute_dose(self, setup: Setup, influence: InfluenceMatrix, fluence: FloatArray) -> Image:
        """Compute the dose to report for `fluence` on the beamlets of this engine's `influence` for `setup`."""
        ...

    def influence(self, setup: Setup, progress: Progress = ignore_progress) -> InfluenceMatrix:
        """Calculate the linear map from fluence to dose."""
        ...

    def optimize(self, setup: Setup, progress: Progress = ignore_progress) -> Solution:
        """Minimise the setup's stock objectives. The solution has the dose of `select_algorithm(setup)`."""
        ...
