"""The collapsed-cone dose of any set of fluence maps on one patient."""

import math
from collections.abc import Sequence

import numpy as np

from kbp_core.domain.fluence import FluenceMap
from kbp_core.domain.machine import Machine
from kbp_core.dose.collapsed_cone.commissioning import commission_beam_model
from kbp_core.dose.collapsed_cone.point_kernel import PointKernel
from kbp_core.dose.collapsed_cone.terma import TermaTracer
from kbp_core.dose.collapsed_cone.transport import create_cones, transport_energy
from kbp_core.dose.threads import map_in_threads
from kbp_core.errors import InputError
from kbp_core.geometry.grid import FloatArray, Grid, Image, Mask, compute_cell_edges

SPACING_RANGE_MM = (2.0, 3.0)  # of the transport grid
_SCATTER_SPACING_MM = 9.0
_GROUP_WIDTH_DEG = 17.0
_MAX_RESIDUAL = 0.03
# Electrons are transported in the box where TERMA exceeds this fraction of its maximum.
_ELECTRON_CUTOFF = 1e-3
_ELECTRON_MARGIN_MM = 15.0


class CollapsedCone:
    """Prepares a patient once, so that `compute_dose` can be called for many fluences.

    Parameters
    ----------
    density
        Electron density relative to water, 0 outside the patient. Its grid may be uneven.
    machine
        The pencil beam's machine, to whose dose in water the beam model is fitted.
    dose_grid
        The points at which dose is returned.

    Raises
    ------
    InputError
        If a density is negative or not finite, none is positive, or the model cannot reproduce `machine`.
    """

    def __init__(self, density: Image, machine: Machine, dose_grid: Grid) -> None:
        low, high = density.values.min(), density.values.max()
        if not (low >= 0 and 0 < high < math.inf):
            raise InputError(
                f"Invalid density from {low} to {high}: expected finite values >= 0, some above 0."
            )
        self._spacing_mm = _choose_spacing(float(dose_grid.spacing_mm.min()))
        self._block = round(_SCATTER_SPACING_MM / self._spacing_mm)
        self.beam_model = commission_beam_model(machine, self._spacing_mm, self._block * self._spacing_mm)
        if self.beam_model.max_residual > _MAX_RESIDUAL:
            raise InputError(
                f"The collapsed cone differs from this machine's dose in water by {self.beam_model.max_residual:.1%}, "
                f"and the limit is {_MAX_RESIDUAL:.0%}. Check the machine's kernels, or use "
                '`algorithm="pencil-beam"`.'
            )
        self.dose_grid = dose_grid
        self._grid = _create_transport_grid(density, dose_grid.low_mm, self._spacing_mm, self._block)
        self._density = average_over_voxels(
            density, [compute_cell_edges(axis) for axis in self._grid.axes_mm]
        )
        self._tracer = TermaTracer(self.beam_model, self._density, self._grid.low_mm, self._spacing_mm)
        self._coarse_grid = Grid(*(axis.reshape(-1, self._block).mean(axis=1) for axis in self._grid.axes_mm))
        self._coarse_density = _average_blocks(self._density, self._block)

    def compute_dose(self, fluence_maps: Sequence[FluenceMap]) -> Image:
        """Return the float32 dose to water in Gy on `dose_grid`. It has no meaning outside the patient."""
        groups = _group_by_direction([beam.crop() for beam in fluence_maps if beam.weights.any()])
        terma = np.zeros((len(groups), *self._grid.shape), np.float32)

        def trace_group(index: int) -> FloatArray:
            for beam in groups[index]:
                self._tracer.add_terma(beam, terma[index])
            return _average_blocks(terma[index] * self._density, self._block)

        released = np.array(list(map_in_threads(trace_group, range(len(groups)))))
        if not released.any():
            return Image(self.dose_grid, np.zeros(self.dose_grid.shape, np.float32))

        scatter = self.beam_model.scatter_kernel
        coarse_dose = transport_energy(
            self._coarse_density,
            released / np.maximum(self._coarse_density, 1e-9),
            _distribute_energy(scatter, groups),
            scatter.ranges_mm / (self._block * self._spacing_mm),
        )
        dose = Image(self._coarse_grid, coarse_dose).resample(self._grid).values

        electron, total = self.beam_model.electron_kernel, terma.sum(axis=0)
        box = _find_box(total > _ELECTRON_CUTOFF * total.max(), round(_ELECTRON_MARGIN_MM / self._spacing_mm))
        total[box] = transport_energy(
            self._density[box],
            terma[:, *box],
            _distribute_energy(electron, groups),
            electron.ranges_mm / self._spacing_mm,
        )
        return Image(self._grid, np.maximum(dose + total, 0)).resample(self.dose_grid)


def average_over_voxels(image: Image, edges_mm: Sequence[FloatArray]) -> FloatArray:
    """Return the float32 mean of `image` in the voxels between `edges_mm` (x, y, z). Beyond its grid it is 0."""
    values = image.values.astype(np.float32, copy=False)
    for centres_mm, new_mm in zip(image.grid.axes_mm[::-1], edges_mm[::-1], strict=True):
        overlaps_mm = np.diff(np.clip(compute_cell_edges(centres_mm), new_mm[:-1, None], new_mm[1:, None]))
        values = np.tensordot(values, (overlaps_mm / np.diff(new_mm)[:, None]).astype(np.float32), (0, 1))
    return values


def _choose_spacing(dose_spacing_mm: float) -> float:
    """Return a spacing within `SPACING_RANGE_MM`: if possible, one that divides `dose_spacing_mm`."""
    finest_mm, coarsest_mm = SPACING_RANGE_MM
    return round(max(dose_spacing_mm / math.ceil(dose_spacing_mm / coarsest_mm - 1e-6), finest_mm), 9)


def _find_box(mask: Mask, margin: int) -> tuple[slice, ...]:
    """Return the bounding box of `mask` (z, y, x), enlarged by `margin` voxels."""
    used = (np.flatnonzero(mask.any(axis=others)) for others in ((1, 2), (0, 2), (0, 1)))
    return tuple(slice(max(indices[0] - margin, 0), indices[-1] + margin + 1) for indices in used)


def _create_transport_grid(density: Image, anchor_mm: FloatArray, spacing_mm: float, block: int) -> Grid:
    """Return a grid through `anchor_mm` that holds the patient and an empty border, in whole blocks."""
    axes_mm = []
    box = _find_box(density.values > 0, 0)
    for centres_mm, part, start_mm in zip(density.grid.axes_mm, box[::-1], anchor_mm, strict=True):
        low, high = (compute_cell_edges(centres_mm)[[part.start, part.stop]] - start_mm) / spacing_mm
        first, last = math.floor(low - 0.5), math.ceil(high + 0.5)
        count = block * max(math.ceil((last - first + 1) / block), 2)
        axes_mm.append(start_mm + spacing_mm * np.arange(first, first + count))
    return Grid(*axes_mm)


def _average_blocks(values: FloatArray, block: int) -> FloatArray:
    """Return the means of `values` (z, y, x) over cubes of `block` voxels a side."""
    nz, ny, nx = values.shape
    rows = values.reshape(nz // block, block, ny, nx).sum(axis=1).reshape(-1, block, nx).sum(axis=1)
    sums = np.sum([rows[:, i::block] for i in range(block)], axis=0)
    return sums.reshape(nz // block, ny // block, -1) / block**3


def _group_by_direction(fluence_maps: Sequence[FluenceMap]) -> list[list[FluenceMap]]:
    """Group beams that are within `_GROUP_WIDTH_DEG` of each other. They share the kernel's orientation."""
    groups: list[list[FluenceMap]] = []
    min_cosine = math.cos(math.radians(_GROUP_WIDTH_DEG))
    for beam in fluence_maps:
        nearby = (g for g in groups if all(other.axes[2] @ beam.axes[2] >= min_cosine for other in g))
        if group := next(nearby, None):
            group.append(beam)
        else:
            groups.append([beam])
    return groups


def _distribute_energy(kernel: PointKernel, groups: Sequence[Sequence[FluenceMap]]) -> FloatArray:
    """Return the energy (cones, terms, groups): for each group, the fluence-weighted mean over its beams."""
    _, directions, solid_angles = create_cones()
    means = [
        np.average(
            [kernel.distribute_energy(directions @ beam.axes[2], solid_angles) for beam in group],
            axis=0,
            weights=[beam.integral_mm2 for beam in group],
        )
        for group in groups
    ]
    return np.stack(means, axis=2)
