"""The built-in engine's map from fluence to dose. It stores each voxel's depth per beam, and no matrix."""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np

from kbp_core.domain.machine import Machine
from kbp_core.domain.orientation import compute_beam_axes
from kbp_core.domain.setup import Setup
from kbp_core.dose.density_model import BeamDirection, DensityModel, compute_direction
from kbp_core.dose.pencil_beam.beam import PAIR_BYTES, Beam, Cells, Rays
from kbp_core.dose.pencil_beam.calibration import compute_weight_per_mu
from kbp_core.dose.threads import map_in_threads
from kbp_core.errors import InputError
from kbp_core.geometry.grid import FloatArray, Image, IntArray
from kbp_core.progress import Progress, ignore_progress

if TYPE_CHECKING:
    from scipy.sparse import csr_array

MEMORY_LIMIT_BYTES = 8e9
BEAMLET_RANGE_MM = (1.0, 50.0)
_RAY_CHUNK_SIZE = 1 << 15  # voxels whose rays fit in the CPU cache
_ROW_CHUNK_SIZE = 2048  # voxels whose matrix rows fit in the CPU cache
_MIN_GROUP_PAIRS = 40_000  # of a beam and a voxel: less work does not repay a thread

_get_cells = lru_cache(maxsize=4)(Cells)


def _check_memory(size_bytes: float, setup: Setup) -> None:
    if size_bytes > MEMORY_LIMIT_BYTES:
        coarser_mm = math.ceil(2.1 * setup.grid_mm * (size_bytes / MEMORY_LIMIT_BYTES) ** (1 / 3)) / 2
        raise InputError(
            f"{len(setup.beams.gantry_deg)} beams on a {setup.grid_mm:g} mm dose grid need about "
            f"{size_bytes / 1e9:.0f} GB, and the limit is {MEMORY_LIMIT_BYTES / 1e9:g} GB. "
            f"Use `grid_mm={coarser_mm:g}` or fewer beams."
        )


def check_setup(setup: Setup) -> None:
    """Raise `InputError` if the beams, grid or densities of `setup` are invalid, or need too much memory."""
    beams, (low_mm, high_mm) = setup.beams, BEAMLET_RANGE_MM
    if not low_mm <= beams.beamlet_mm <= high_mm:
        raise InputError(f"Invalid `beamlet_mm={beams.beamlet_mm:g}`: expected {low_mm:g} to {high_mm:g} mm.")
    if not 0 < setup.grid_mm < math.inf:
        raise InputError(f"Invalid `grid_mm={setup.grid_mm:g}`: expected a finite spacing above 0.")
    if not beams.gantry_deg or not np.isfinite([*beams.orientations_deg.flat, *beams.isocenter_mm]).all():
        raise InputError("Invalid beams: expected at least one gantry angle and an isocentre, all finite.")
    if len(setup.density_table) < 2 or not (np.diff([hu for hu, _ in setup.density_table]) > 0).all():
        raise InputError("Invalid density table: expected two or more rows, in ascending HU.")
    if not setup.ct.grid.is_even:
        raise InputError("The CT's slices are unevenly spaced. Resample it to an even grid.")
    grid_mm3 = np.prod(setup.ct.grid.high_mm - setup.ct.grid.low_mm)
    direction_count = len(np.unique(beams.orientations_deg[:, ::2], axis=0))
    body_mm3 = 1000 * setup.structures["body"].shape.volume_cc
    _check_memory((16 * grid_mm3 + (100 + 4 * direction_count) * body_mm3) / setup.grid_mm**3, setup)


class PencilBeamOperator:
    """Matrix-free products with the influence rows of some voxels.

    Results are independent of the thread count.
    """

    def __init__(
        self,
        beams: Sequence[tuple[Beam, slice]],
        voxel_indices: IntArray,
        beamlet_count: int,
        cache_rays: bool,
    ) -> None:
        self._beams, self._voxel_indices, self._beamlet_count = beams, voxel_indices, beamlet_count
        self.voxel_count = len(voxel_indices)
        # The grouping, and so the summation order, depends on the problem size only.
        count = max(1, min(len(beams), 4, len(beams) * len(voxel_indices) // _MIN_GROUP_PAIRS))
        self._groups = [range(first, len(beams), count) for first in range(count)]
        self._cached_rays = (
            list(map_in_threads(lambda beam: beam[0].compute_rays(voxel_indices), beams))
            if cache_rays
            else None
        )

    def _iterate_chunks(self, index: int) -> Iterator[tuple[Rays, slice]]:
        if self._cached_rays is not None:
            yield self._cached_rays[index], slice(None)
            return
        for first in range(0, self.voxel_count, _RAY_CHUNK_SIZE):
            chunk = slice(first, first + _RAY_CHUNK_SIZE)
            yield self._beams[index][0].compute_rays(self._voxel_indices[chunk]), chunk

    def forward(self, fluence: FloatArray) -> FloatArray:
        """Compute the dose at the operator's voxels.

        Parameters
        ----------
        fluence
            A weight for every beamlet of the setup.

        Returns
        -------
        FloatArray
            The float32 dose in Gy, (voxels,).

        Raises
        ------
        ValueError
            If `fluence` has the wrong shape.
        """
        weights = _to_float32_vector(fluence, self._beamlet_count)

        def compute_group_dose(group: range) -> FloatArray:
            dose = np.zeros(self.voxel_count, np.float32)
            for index in group:
                beam, columns = self._beams[index]
                beam.add_dose(self._iterate_chunks(index), weights[columns], dose)
            return dose

        total, *others = map_in_threads(compute_group_dose, self._groups)
        for other in others:
            total += other
        return total

    def adjoint(self, dose_gradient: FloatArray) -> FloatArray:
        """Apply the transpose of `forward`.

        Parameters
        ----------
        dose_gradient
            A gradient with respect to each voxel's dose, (voxels,).

        Returns
        -------
        FloatArray
            The float64 gradient with respect to fluence, (beamlets,). It is 0 for unselected beams.

        Raises
        ------
        ValueError
            If `dose_gradient` has the wrong shape.
        """
        values, gradient = _to_float32_vector(dose_gradient, self.voxel_count), np.zeros(self._beamlet_count)

        def add_group_gradient(group: range) -> None:
            for index in group:
                beam, columns = self._beams[index]
                beam.add_gradient(self._iterate_chunks(index), values, gradient[columns])

        list(map_in_threads(add_group_gradient, self._groups))
        return gradient


def _to_float32_vector(values: FloatArray, length: int) -> FloatArray:
    if np.shape(values) != (length,):
        raise ValueError(f"Expected {length} values, not an array of shape {np.shape(values)}.")
    return np.ascontiguousarray(values, np.float32)


def _trace_beams(
    setup: Setup,
    machine: Machine,
    density_model: DensityModel,
    beamlet_indices: IntArray | None,
    progress: Progress,
) -> list[Beam]:
    """Create the beams of `setup`, in order. Those of one direction share their depths."""
    cells = _get_cells(machine, float(setup.beams.beamlet_mm))
    axes = [compute_beam_axes(*angles_deg) for angles_deg in setup.beams.orientations_deg]
    groups: dict[BeamDirection, list[int]] = {}
    for index, beam_axes in enumerate(axes):
        groups.setdefault(compute_direction(beam_axes), []).append(index)

    def trace_direction(direction: BeamDirection) -> dict[int, Beam]:
        group = {
            index: Beam(
                density_model,
                cells,
                axes[index],
                density_model.select_beamlets(axes[index]) if beamlet_indices is None else beamlet_indices,
                is_centred=not setup.beams.is_matrad_layout,
            )
            for index in groups[direction]
        }
        corners_mm = np.concatenate([beam.corners_mm for beam in group.values()])
        depths_mm = density_model.compute_depths_mm(direction, corners_mm)
        for beam in group.values():
            beam.depths_mm = depths_mm
        return group

    beams: dict[int, Beam] = {}
    for traced in map_in_threads(trace_direction, list(groups)):
        beams |= traced
        progress("Tracing beams", len(beams) / len(axes))
    return [beams[index] for index in range(len(axes))]


class PencilBeamInfluence:
    """The pencil beam's `DoseInfluence`.

    `beamlet_indices` (n, 2), in beamlet widths, replaces matRad's choice of beamlets in every beam.

    Attributes
    ----------
    beamlet_beams
        Each beamlet's index into `setup.beams.gantry_deg`, (n,).
    beamlet_positions_mm
        matRad's `rayPos_bev` (x, z), (n, 2): the collimator's X and Y in the isocentre plane. With all angles
        at 0°, x is to the patient's left and z superior.
    """

    def __init__(
        self,
        setup: Setup,
        machine: Machine,
        progress: Progress = ignore_progress,
        *,
        beamlet_indices: IntArray | None = None,
    ) -> None:
        check_setup(setup)
        progress("Tracing beams", 0.0)
        self.setup, self.machine = setup, machine
        density_model = DensityModel(setup, machine.sad_mm, np.array(setup.beams.isocenter_mm, float))
        self._voxels = density_model.voxels
        self._index_by_voxel = np.full(math.prod(setup.dose_grid.shape), -1, np.int32)
        self._index_by_voxel[density_model.voxels] = np.arange(len(density_model.voxels))
        self._beams: list[tuple[Beam, slice]] = []
        self.beamlet_count = 0
        for beam in _trace_beams(setup, machine, density_model, beamlet_indices, progress):
            first, self.beamlet_count = self.beamlet_count, self.beamlet_count + len(beam.beamlets_mm)
            self._beams.append((beam, slice(first, self.beamlet_count)))
        positions_mm = [beam.beamlets_mm for beam, _ in self._beams]
        self.beamlet_positions_mm = np.concatenate(positions_mm)
        self.beamlet_beams = np.repeat(np.arange(len(positions_mm)), [len(chunk) for chunk in positions_mm])

    @property
    def weight_per_mu(self) -> float:
        """The weight that 1 MU gives an open beamlet in one fraction."""
        return compute_weight_per_mu(self.machine, float(self.setup.beams.beamlet_mm))

    def operator(
        self, voxels: IntArray, *, beams: Sequence[int] | None = None, cache_rays: bool = True
    ) -> PencilBeamOperator:
        """Create the matrix-free operator for some voxels.

        Parameters
        ----------
        voxels
            Flat indices into the dose grid.
        beams
            The indices of the beams to include; by default all.
        cache_rays
            Whether to store the rays, which uses memory and speeds up repeated products.

        Returns
        -------
        PencilBeamOperator
            Its `forward` and `adjoint` products.

        Raises
        ------
        InputError
            If the cached rays would exceed the memory limit.
        """
        selected = self._beams if beams is None else [self._beams[index] for index in np.unique(beams)]
        if cache_rays:
            _check_memory(len(voxels) * len(selected) * PAIR_BYTES, self.setup)
        return PencilBeamOperator(selected, self._index_by_voxel[voxels], self.beamlet_count, cache_rays)

    def rows(self, voxels: IntArray) -> FloatArray:
        """Compute rows of the influence matrix.

        Parameters
        ----------
        voxels
            Flat indices into the dose grid.

        Returns
        -------
        FloatArray
            The dense float32 matrix (voxels, beamlets), in Gy per unit weight.

        Raises
        ------
        InputError
            If it would exceed the memory limit.
        """
        _check_memory(len(voxels) * self.beamlet_count * 4, self.setup)
        voxel_indices = self._index_by_voxel[voxels]
        matrix = np.zeros((len(voxels), self.beamlet_count), np.float32)

        def fill_chunk(first: int) -> None:
            chunk = slice(first, first + _ROW_CHUNK_SIZE)
            for beam, columns in self._beams:
                beam.set_rows(beam.compute_rays(voxel_indices[chunk]), matrix[chunk], columns.start)

        list(map_in_threads(fill_chunk, range(0, len(voxels), _ROW_CHUNK_SIZE)))
        return matrix

    def matrix(self) -> "csr_array":
        """Compute the full sparse influence matrix, like matRad's `dij`.

        It omits the dose that the cells blur past a beamlet's cut-off: up to 0.3 % of the maximum dose.

        Returns
        -------
        csr_array
            Float32, (voxels of the dose grid, beamlets).

        Raises
        ------
        InputError
            If it would exceed the memory limit.
        """
        from scipy.sparse import csr_array

        voxel_indices = np.arange(len(self._voxels), dtype=np.int32)
        starts = np.zeros(len(self._index_by_voxel) + 1, np.int64)
        for beam, _ in self._beams:
            rays = beam.compute_rays(voxel_indices)
            starts[1 + self._voxels[rays[0][:, 0]]] += beam.count_entries(rays)
        starts.cumsum(out=starts)
        _check_memory(8 * starts[-1], self.setup)
        columns, values = np.empty(starts[-1], np.int32), np.empty(starts[-1], np.float32)

        def fill_chunk(first: int) -> None:
            chunk = slice(first, first + _ROW_CHUNK_SIZE)
            ends = starts[self._voxels[chunk]]
            for beam, beam_columns in self._beams:
                beam.append_entries(
                    beam.compute_rays(voxel_indices[chunk]), ends, columns, values, beam_columns.start
                )

        list(map_in_threads(fill_chunk, range(0, len(voxel_indices), _ROW_CHUNK_SIZE)))
        return csr_array(
            (values, columns, starts.astype(np.int32)), shape=(len(starts) - 1, self.beamlet_count)
        )

    def dose(self, fluence: FloatArray) -> Image:
        """Compute the dose on the whole dose grid.

        Parameters
        ----------
        fluence
            Whole-course weights, (beamlets,).

        Returns
        -------
        Image
            The float32 dose in Gy.

        Raises
        ------
        ValueError
            If `fluence` has the wrong shape.
        """
        grid = self.setup.dose_grid
        values = np.zeros(grid.shape, np.float32)
        values.ravel()[self._voxels] = self.operator(self._voxels, cache_rays=False).forward(fluence)
        return Image(grid, values)
