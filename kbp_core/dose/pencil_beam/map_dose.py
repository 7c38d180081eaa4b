"""The pencil beam's dose of fluence maps with any cells and any collimator angle.

The machine's penumbra is a Gaussian, which no rotation changes. One part of its variance is applied to each map
exactly, in the map's own frame. That leaves a fluence smooth enough to sample on one grid for each beam
direction, without moving a leaf's end. The beamlets of that grid supply the remaining variance.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np

from kbp_core.domain.fluence import FluenceMap
from kbp_core.domain.machine import FWHM_PER_SIGMA, PIXEL_MM, Machine
from kbp_core.domain.setup import Setup
from kbp_core.dose.density_model import BeamDirection, DensityModel, compute_direction
from kbp_core.dose.pencil_beam.beam import Beam, Cells
from kbp_core.dose.pencil_beam.influence import PencilBeamOperator, check_setup
from kbp_core.dose.threads import map_in_threads
from kbp_core.geometry.grid import FloatArray, Image, IntArray
from kbp_core.progress import Progress, ignore_progress

_CELL_RANGE_MM = (1.0, 2.5)
_SIGMA_PER_CELL = 0.56  # of the blur before sampling; it limits aliasing to 0.2 %
_PIXELS_PER_CELL = 2.5  # of the blurred map, which is interpolated linearly
# The errors of coarser ray tracing cancel over the directions of an arc.
_ARC_DIRECTION_COUNT, _ARC_STEP_MM = 20, 3.0


@lru_cache(maxsize=4)
def _create_cells(machine: Machine) -> Cells:
    """Return the cells whose beamlets complete the penumbra of `machine`."""
    sigma_mm = machine.penumbra_fwhm_mm / FWHM_PER_SIGMA
    cell_mm = float(np.clip(1.2 * sigma_mm // PIXEL_MM * PIXEL_MM, *_CELL_RANGE_MM))
    used_mm2 = cell_mm**2 * (_SIGMA_PER_CELL**2 + 1 / 12 + 1 / (6 * _PIXELS_PER_CELL**2))
    remaining_mm = math.sqrt(max(sigma_mm**2 - used_mm2, (0.4 * cell_mm) ** 2))
    return Cells(replace(machine, penumbra_fwhm_mm=remaining_mm * FWHM_PER_SIGMA), cell_mm)


class PencilBeamMapCalculator:
    """A `MapDoseCalculator`. It keeps the traced depths of each isocentre and beam direction between calls."""

    def __init__(self, setup: Setup, machine: Machine) -> None:
        check_setup(setup)
        self._setup, self._machine = setup, machine
        self._beam_sets: dict[tuple[tuple[float, ...], float], _BeamSet] = {}

    def compute_dose(self, fluence_maps: Sequence[FluenceMap], progress: Progress = ignore_progress) -> Image:
        """Return the dose in Gy on the setup's dose grid."""
        by_isocenter: dict[tuple[float, ...], dict[BeamDirection, list[FluenceMap]]] = {}
        for fluence_map in fluence_maps:
            if fluence_map.weights.any():
                groups = by_isocenter.setdefault(tuple(fluence_map.isocenter_mm), {})
                groups.setdefault(compute_direction(fluence_map.axes), []).append(fluence_map.crop())
        grid = self._setup.dose_grid
        values = np.zeros(grid.shape, np.float32)
        for isocenter_mm, groups in by_isocenter.items():
            min_step_mm = _ARC_STEP_MM if len(groups) >= _ARC_DIRECTION_COUNT else 0.0
            if (key := (isocenter_mm, min_step_mm)) not in self._beam_sets:
                density_model = DensityModel(self._setup, self._machine.sad_mm, np.array(isocenter_mm))
                self._beam_sets[key] = _BeamSet(density_model, _create_cells(self._machine), min_step_mm)
            self._beam_sets[key].add_dose(groups, values.ravel(), progress)
        return Image(grid, np.maximum(values, 0))


class _BeamSet:
    """The beams of one isocentre, by direction, each with the bounds of its beamlet indices."""

    def __init__(self, density_model: DensityModel, cells: Cells, min_step_mm: float) -> None:
        self._density_model, self._cells, self._min_step_mm = density_model, cells, min_step_mm
        self._beams: dict[BeamDirection, tuple[IntArray, Beam]] = {}

    def add_dose(
        self, groups: dict[BeamDirection, list[FluenceMap]], dose: FloatArray, progress: Progress
    ) -> None:
        """Add the dose of each direction's maps to the flattened dose grid `dose`."""
        beams, weights, count = [], [], 0
        for beam, beam_weights in map_in_threads(
            lambda item: self._sample_maps(*item), sorted(groups.items())
        ):
            beams.append((beam, slice(count, count := count + len(beam_weights))))
            weights.append(beam_weights)
            progress("Tracing beams", len(beams) / len(groups))
        voxels = self._density_model.voxels
        operator = PencilBeamOperator(beams, np.arange(len(voxels), dtype=np.int32), count, cache_rays=False)
        dose[voxels] += operator.forward(np.concatenate(weights))

    def _sample_maps(
        self, direction: BeamDirection, fluence_maps: list[FluenceMap]
    ) -> tuple[Beam, FloatArray]:
        """Return the beam of `direction` at collimator 0°, and the weights that sum `fluence_maps` on it."""
        from scipy.ndimage import map_coordinates

        cell_mm, axes = self._cells.beamlet_mm, direction.axes
        sigma_mm, pixel_mm = _SIGMA_PER_CELL * cell_mm, cell_mm / _PIXELS_PER_CELL
        margin_mm = 3.5 * sigma_mm
        corners_mm = np.concatenate([each.compute_corners_mm() for each in fluence_maps]) @ axes[:2].T
        bounds = np.rint(np.array([corners_mm.min(0) - margin_mm, corners_mm.max(0) + margin_mm]) / cell_mm)
        if not np.array_equal(bounds, self._beams.get(direction, ((),))[0]):
            indices = np.indices(np.ptp(bounds, axis=0).astype(int) + 1).reshape(2, -1).T + bounds[0].astype(
                int
            )
            beam = Beam(self._density_model, self._cells, axes, indices, is_centred=True)
            beam.depths_mm = self._density_model.compute_depths_mm(
                direction, beam.corners_mm, self._min_step_mm
            )
            self._beams[direction] = bounds.astype(int), beam
        beam = self._beams[direction][1]
        weights = np.zeros(len(beam.beamlets_mm))
        for fluence_map in fluence_maps:
            u_mm, v_mm = fluence_map.create_pixel_axes(pixel_mm, margin_mm)
            blurred = fluence_map.blur(u_mm, v_mm, np.array([sigma_mm]), np.ones(1))
            points_mm = beam.beamlets_mm @ axes[:2] @ fluence_map.axes[:2].T
            weights += map_coordinates(blurred, (points_mm - (u_mm[0], v_mm[0])).T / pixel_mm, order=1)
        return beam, weights
