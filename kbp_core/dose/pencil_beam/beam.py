"""One beam's linear map from beamlet weights to dose.

All beamlets of a beam share one lateral kernel. The fluence is therefore convolved once, on a plane of cells
that subdivide the beamlets, and each voxel interpolates the 4 x 4 cells around its ray. A cell's basis
function is a box blurred by the penumbra, which represents the primary beam exactly. Scatter is fitted in
that basis.
"""

import itertools
import math
from collections.abc import Iterable
from functools import cached_property

import numpy as np

from kbp_core.domain.machine import DEPTH_STEP_MM, FWHM_PER_SIGMA, PIXEL_MM, Machine
from kbp_core.dose.density_model import DensityModel, project_point
from kbp_core.dose.pencil_beam.stencil import gather, scatter
from kbp_core.geometry.grid import FloatArray, IntArray
from kbp_core.jit import kernel

CUT_OFF_MM = 50.0  # matRad's, measured from a beamlet's corner
PHASE_BITS = 8  # a ray's position within a cell is quantised to 1/256
PHASES = 1 << PHASE_BITS
PADDING = 3  # empty cells around a footprint, so that any overlapping stencil is in bounds
PAIR_BYTES = 28

Rays = tuple[IntArray, FloatArray]
"""Per voxel in the beam: int32 (output index, u, v in phases) and float32 (three depth factors, 0)."""
RayChunks = Iterable[tuple[Rays, slice]]
"""Rays, each with the part of the output that its indices refer to."""


class Cells:
    """The convolution cells for one machine and beamlet width."""

    def __init__(self, machine: Machine, beamlet_mm: float) -> None:
        self.machine = machine
        self.beamlet_mm = beamlet_mm
        self.per_beamlet = math.ceil(beamlet_mm / 5)
        self.size_mm = beamlet_mm / self.per_beamlet
        sigma_mm = machine.penumbra_fwhm_mm / FWHM_PER_SIGMA

        # The blur must fit in four cells; the remainder is folded into the footprint.
        blur = min(sigma_mm / self.size_mm, 0.45)
        offsets = (np.arange(PHASES)[:, None] + 0.5) / PHASES + 1 - np.arange(4)
        erf = np.vectorize(math.erf)
        shape = erf((offsets + 0.5) / (blur * math.sqrt(2))) - erf((offsets - 0.5) / (blur * math.sqrt(2)))
        self.taps = (shape / shape.sum(axis=1, keepdims=True)).astype(np.float32)

        # matRad's beamlet is a run of pixels whose middle lies a quarter of a millimetre off its ray.
        pixels_mm = (np.arange(int(beamlet_mm / PIXEL_MM)) - math.ceil(beamlet_mm / 2 / PIXEL_MM)) * PIXEL_MM
        cut_off_mm = CUT_OFF_MM + beamlet_mm / math.sqrt(2)
        count = self.per_beamlet + 2 * math.ceil((cut_off_mm - beamlet_mm / 2) / self.size_mm)
        centres_mm = (np.arange(count) - (count - 1) / 2) * self.size_mm
        self.width = count + 2 * PADDING
        self.ray_offset_mm = float(pixels_mm.mean())
        self.first_mm = float(centres_mm[0] - PADDING * self.size_mm)
        self._cut_off_weights = np.clip(
            (cut_off_mm - np.hypot(centres_mm, centres_mm[:, None])) / self.size_mm + 0.5, 0, 1
        )
        stencils_mm = (np.arange(self.width - 3) - (self.width - 4) / 2) * self.size_mm
        self.within_cut_off = np.hypot(stencils_mm, stencils_mm[:, None]) <= cut_off_mm + 0.75 * self.size_mm

        # Least-squares cell coefficients, along one axis, of a beamlet shifted to each kernel pixel.
        half = math.ceil((centres_mm[-1] + 5 * self.size_mm + beamlet_mm / 2 + 4 * sigma_mm) / PIXEL_MM)
        axis_mm = np.arange(-half, half + 1) * PIXEL_MM
        gaussian_sum = np.exp(-0.5 * ((axis_mm[:, None] - pixels_mm + pixels_mm.mean()) / sigma_mm) ** 2).sum(
            axis=1
        )
        profile = gaussian_sum * PIXEL_MM / (sigma_mm * math.sqrt(2 * math.pi))
        shifted = np.interp(axis_mm[:, None] - axis_mm, axis_mm, profile)
        padded_offsets = (axis_mm[:, None] - centres_mm[0]) / self.size_mm - np.arange(
            -PADDING, count + PADDING
        )
        order = np.argsort(offsets, axis=None)
        basis = np.interp(padded_offsets, offsets.ravel()[order], self.taps.ravel()[order], left=0, right=0)
        fit = np.linalg.solve(basis.T @ basis, basis.T @ shifted)[PADDING:-PADDING] * PIXEL_MM
        self._fit = fit[:, half:].copy()  # kernels are symmetric, so one quadrant is enough
        self._fit[:, 1:] += fit[:, half - 1 :: -1]
        radii_mm = np.hypot(axis_mm[half:], axis_mm[half:, None])
        self._radii_mm, self._radius_indices = np.unique(radii_mm, return_inverse=True)
        self._footprints: dict[int, FloatArray] = {}  # by the index of the kernels

    def compute_footprint(self, ssd_mm: float) -> FloatArray:
        """Return the plane (width, width, 4) of a unit-weight beamlet, from the kernels nearest to `ssd_mm`."""
        machine = self.machine
        if (index := int(np.abs(machine.ssd_mm - ssd_mm).argmin())) in self._footprints:
            return self._footprints[index]
        out = np.zeros((self.width, self.width, 4), np.float32)
        for k, radial in enumerate(machine.kernels_per_mm2[index]):
            quadrant = np.interp(self._radii_mm, machine.radius_mm, radial, right=0)[self._radius_indices]
            out[PADDING:-PADDING, PADDING:-PADDING, k] = (
                self._fit @ quadrant @ self._fit.T * self._cut_off_weights
            )
        return self._footprints.setdefault(index, out)


class Beam:
    """One beam with `axes`. Weights are float32. Its creator sets `depths_mm`, which beams can share.

    Parameters
    ----------
    beamlet_indices
        Each beamlet's (u, v) in beamlet widths, (n, 2). `beamlets_mm` holds their centres.
    is_centred
        Whether to remove the offset of matRad's beamlets from their rays.
    """

    depths_mm: FloatArray  # from `DensityModel.compute_depths_mm`, for a field that covers `corners_mm`

    def __init__(
        self,
        density_model: DensityModel,
        cells: Cells,
        axes: FloatArray,
        beamlet_indices: IntArray,
        *,
        is_centred: bool = False,
    ) -> None:
        self._density_model, self._cells, self._axes = density_model, cells, axes
        self.beamlets_mm = beamlet_indices * cells.beamlet_mm
        self._corners: IntArray = np.ascontiguousarray(
            (beamlet_indices - beamlet_indices.min(axis=0)) * cells.per_beamlet, np.int64
        )
        self._footprint = cells.compute_footprint(density_model.compute_ssd_mm(axes, self.beamlets_mm))
        nu, nv = (self._corners.max(axis=0) + cells.width).tolist()
        self._shape = (nu, nv, 4)
        first_mm = cells.first_mm + (0 if is_centred else cells.ray_offset_mm)
        self._start_mm = self.beamlets_mm.min(axis=0) + first_mm + cells.size_mm  # of stencil (0, 0)
        u_mm, v_mm = self._start_mm[:, None] + np.array([[0.5, nu - 3.5], [0.5, nv - 3.5]]) * cells.size_mm
        self.corners_mm = np.array(list(itertools.product(u_mm, v_mm))) @ axes[:2]

    def compute_rays(self, voxel_indices: IntArray) -> Rays:
        """Compute the rays of int32 `voxel_indices` into the density model's voxels, skipping each -1.

        A ray's output index is its voxel's position in `voxel_indices`.
        """
        machine = self._cells.machine
        coordinates = np.empty((len(voxel_indices), 3), np.int32)
        factors = np.empty((len(voxel_indices), 4), np.float32)
        frame = (self._axes, machine.sad_mm, self._start_mm, PHASES / self._cells.size_mm)
        voxels = (voxel_indices, self._density_model.points_mm, self.depths_mm, machine.depth_curves)
        arguments = (*voxels, *frame, *self._shape[:2])
        count = _compute_rays(*arguments, coordinates, factors)
        coordinates.resize((count, 3), refcheck=False)
        factors.resize((count, 4), refcheck=False)
        return coordinates, factors

    def add_dose(self, chunks: RayChunks, weights: FloatArray, dose: FloatArray) -> None:
        """Add the dose in Gy of this beam's `weights` (beamlets,) to `dose`."""
        plane = np.zeros(self._shape, np.float32)
        _convolve(self._footprint, self._corners, weights, plane)
        for rays, chunk in chunks:
            _gather_dose(*rays, self._cells.taps, plane, dose[chunk])

    def add_gradient(self, chunks: RayChunks, dose_gradient: FloatArray, gradient: FloatArray) -> None:
        """Apply the transpose of `add_dose` to `dose_gradient`, and add the result to `gradient` (beamlets,)."""
        plane = np.zeros(self._shape, np.float32)
        for rays, chunk in chunks:
            _scatter_gradient(*rays, self._cells.taps, dose_gradient[chunk], plane)
        _correlate(self._footprint, self._corners, plane, gradient)

    def set_rows(self, rays: Rays, matrix: FloatArray, first_column: int) -> None:
        """Write this beam's columns of the dense `matrix` (voxels, beamlets), starting at `first_column`."""
        _fill_rows(*rays, self._cells.taps, self._footprint, self._corners, matrix, first_column)

    def count_entries(self, rays: Rays) -> IntArray:
        """Count the beamlets that contribute to each ray's voxel."""
        starts, stencils = self._beamlets_by_stencil[0], rays[0][:, 1:] >> PHASE_BITS
        return starts[stencils[:, 0], stencils[:, 1], 1] - starts[stencils[:, 0], stencils[:, 1], 0]

    def append_entries(
        self, rays: Rays, ends: IntArray, columns: IntArray, values: FloatArray, first_column: int
    ) -> None:
        """Write each ray's CSR entries at `ends[output_index]`, and advance that offset."""
        model = (*rays, self._cells.taps, self._footprint, self._corners, *self._beamlets_by_stencil)
        _fill_entries(*model, ends, columns, values, first_column)

    @cached_property
    def _beamlets_by_stencil(self) -> tuple[IntArray, IntArray]:
        """Each stencil's (start, stop) range, (u, v, 2), and the list of contributing beamlets that it
        indexes.
        """
        within_cut_off = self._cells.within_cut_off
        table = np.zeros((*self._shape[:2], len(self._corners)), bool)
        for b, (i, j) in enumerate(self._corners):
            table[i : i + len(within_cut_off), j : j + len(within_cut_off), b] = within_cut_off
        counts = table.sum(axis=2)
        stops = counts.cumsum().reshape(counts.shape)
        return np.stack([stops - counts, stops], axis=2), table.nonzero()[2].astype(np.uint32)


@kernel(fastmath=True)
def _compute_rays(
    voxel_indices: IntArray,
    points_mm: FloatArray,
    depths_mm: FloatArray,
    curves: FloatArray,
    axes: FloatArray,
    sad_mm: float,
    start_mm: FloatArray,
    phases_per_mm: float,
    nu: int,
    nv: int,
    coordinates: IntArray,
    factors: FloatArray,
) -> int:
    """Fill `coordinates` (n, 3) and `factors` (n, 4) for the voxels in the beam, and return their count."""
    f32, count, one = np.float32, np.uint32(0), np.uint32(1)
    axes, sad, scale = axes.astype(f32), f32(sad_mm), f32(phases_per_mm)
    start_u, start_v, last_depth = f32(start_mm[0]), f32(start_mm[1]), f32(len(curves) - 2)
    max_u, max_v = f32((nu - 3) * PHASES), f32((nv - 3) * PHASES)
    for output_index in range(len(voxel_indices)):
        n = np.uint32(voxel_indices[output_index])
        if voxel_indices[output_index] < 0 or depths_mm[n] < 0:
            continue
        along_u, along_v, along_axis = project_point(points_mm, n, axes)
        distance = sad + along_axis
        magnification = sad / distance
        u, v = (along_u * magnification - start_u) * scale, (along_v * magnification - start_v) * scale
        if 0 <= u < max_u and 0 <= v < max_v:
            coordinates[count, 0], coordinates[count, 1], coordinates[count, 2] = output_index, int(u), int(v)
            depth = min(depths_mm[n] * f32(1 / DEPTH_STEP_MM), last_depth)
            row = np.uint32(depth)
            inverse_square = sad * sad / (along_u * along_u + distance * distance + along_v * along_v)
            upper = (depth - f32(row)) * inverse_square
            lower = inverse_square - upper
            for k in range(3):
                factors[count, k] = lower * curves[row, k] + upper * curves[row + one, k]
            factors[count, 3] = 0
            count = np.uint32(count + one)
    return int(count)


@kernel(inline="always")
def _get_vector_range(width: int) -> tuple[int, np.uint64]:
    """Return the first cell and the float count to read of a footprint row: whole SIMD vectors if they fit."""
    cells = min((width - 2 * PADDING + 7) // 8 * 8, width)
    return (width - cells) // 2, np.uint64(4 * cells)


@kernel(fastmath=True)
def _convolve(footprint: FloatArray, corners: IntArray, weights: FloatArray, plane: FloatArray) -> None:
    width, cells, footprint_values = len(footprint), plane.ravel(), footprint.ravel()
    first, length = _get_vector_range(width)
    for b in range(len(corners)):
        weight = weights[b]
        if weight != 0:
            for i in range(PADDING, width - PADDING):
                destination = np.uint64(4 * ((corners[b, 0] + i) * plane.shape[1] + corners[b, 1] + first))
                source = np.uint64(4 * (i * width + first))
                for j in range(length):
                    cells[destination + j] += weight * footprint_values[source + j]


@kernel(fastmath=True)
def _gather_dose(
    coordinates: IntArray, factors: FloatArray, taps: FloatArray, plane: FloatArray, dose: FloatArray
) -> None:
    for n in range(len(coordinates)):
        u, v = coordinates[n, 1], coordinates[n, 2]
        dose[np.uint32(coordinates[n, 0])] += gather(
            plane, u >> PHASE_BITS, v >> PHASE_BITS, taps[u & PHASES - 1], taps[v & PHASES - 1], factors[n]
        )


@kernel(fastmath=True)
def _scatter_gradient(
    coordinates: IntArray, factors: FloatArray, taps: FloatArray, dose_gradient: FloatArray, plane: FloatArray
) -> None:
    for n in range(len(coordinates)):
        value = dose_gradient[np.uint32(coordinates[n, 0])]
        if value != 0:
            u, v = coordinates[n, 1], coordinates[n, 2]
            along_u, along_v = taps[u & PHASES - 1], taps[v & PHASES - 1]
            scatter(plane, u >> PHASE_BITS, v >> PHASE_BITS, along_u, along_v, factors[n], value)


@kernel(fastmath=True)
def _correlate(footprint: FloatArray, corners: IntArray, plane: FloatArray, gradient: FloatArray) -> None:
    width, cells, footprint_values = len(footprint), plane.ravel(), footprint.ravel()
    first, length = _get_vector_range(width)
    for b in range(len(corners)):
        total = np.float32(0)
        for i in range(PADDING, width - PADDING):
            offset = np.uint64(4 * ((corners[b, 0] + i) * plane.shape[1] + corners[b, 1] + first))
            source = np.uint64(4 * (i * width + first))
            for j in range(length):
                total += cells[offset + j] * footprint_values[source + j]
        gradient[b] += total


@kernel(fastmath=True)
def _fill_rows(
    coordinates: IntArray,
    factors: FloatArray,
    taps: FloatArray,
    footprint: FloatArray,
    corners: IntArray,
    matrix: FloatArray,
    first: int,
) -> None:
    last = len(footprint) - 4
    for n in range(len(coordinates)):
        u, v = coordinates[n, 1], coordinates[n, 2]
        along_u, along_v, row = taps[u & PHASES - 1], taps[v & PHASES - 1], matrix[coordinates[n, 0], first:]
        for b in range(len(corners)):
            i, j = (u >> PHASE_BITS) - corners[b, 0], (v >> PHASE_BITS) - corners[b, 1]
            if 0 <= i <= last and 0 <= j <= last:
                row[b] = gather(footprint, i, j, along_u, along_v, factors[n])


@kernel(fastmath=True)
def _fill_entries(
    coordinates: IntArray,
    factors: FloatArray,
    taps: FloatArray,
    footprint: FloatArray,
    corners: IntArray,
    ranges: IntArray,
    beamlets: IntArray,
    ends: IntArray,
    columns: IntArray,
    values: FloatArray,
    first: int,
) -> None:
    for n in range(len(coordinates)):
        u, v = coordinates[n, 1], coordinates[n, 2]
        i, j, offset = u >> PHASE_BITS, v >> PHASE_BITS, np.uint64(ends[coordinates[n, 0]])
        along_u, along_v, factor = taps[u & PHASES - 1], taps[v & PHASES - 1], factors[n]
        for b in beamlets[ranges[i, j, 0] : ranges[i, j, 1]]:
            columns[offset] = first + b
            values[offset] = gather(footprint, i - corners[b, 0], j - corners[b, 1], along_u, along_v, factor)
            offset += np.uint64(1)
        ends[coordinates[n, 0]] = offset
