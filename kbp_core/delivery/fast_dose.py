"""A fast, approximate map from fluence maps to dose, which gives the aperture optimiser its gradients.

A voxel's dose from one field is a depth factor times the blurred fluence at the pixel that its ray crosses. The
blur is the pencil beam's line-spread function along each axis, so all fields are blurred by two matrix products.
The optimiser adds each voxel's difference from the reported dose, so this model's errors only slow convergence.
"""

import math
from functools import cached_property, lru_cache

import numpy as np

from kbp_core.delivery.fields import FieldLayout
from kbp_core.domain.machine import DEPTH_STEP_MM, PIXEL_MM, Machine
from kbp_core.domain.materials import compute_union_mask
from kbp_core.dose.density_model import find_dose_voxels
from kbp_core.geometry.grid import FloatArray, Grid, Image, IntArray
from kbp_core.jit import kernel

_PLANE_MARGIN_MM = 12.0  # of the blurred plane around the fluence map
_MANY_FIELDS = 30  # with more fields, the errors of coarse pixels average out
_RAY_SPACING_MM, _RAY_STEP_MM, _DENSITY_MM = 6.0, 4.0, 2.0
_KERNEL_RADIUS_MM = 50.0
_TYPICAL_DEPTH_MM, _TYPICAL_FIELD_MM, _CALIBRATION_FIELD_MM = 80.0, 40.0, 100.0
# A (field, voxel) pair is one uint32: the pixel's index, then the depth factor in units of `_FACTOR_UNIT`.
_FACTOR_BITS = 12
_MAX_FACTOR = (1 << _FACTOR_BITS) - 1
_FACTOR_UNIT = 3 / _MAX_FACTOR  # in cGy per MU
_CHUNK_SIZE = 8192
_COARSE_MM, _FINE_MARGIN_VOXELS = 6.0, 3
_MAX_LUNG_DENSITY = 0.55
_LUNG_SPREAD_MM = 3.5  # the mean lateral distance that electrons travel in lung, beyond that in water


@lru_cache(maxsize=4)
def _reduce_machine(machine: Machine) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return offsets in mm, the edge-spread functions there in water and in lung, and the depth curve in cGy per MU."""
    offsets_mm = np.arange(-_KERNEL_RADIUS_MM, _KERNEL_RADIUS_MM + PIXEL_MM, PIXEL_MM)
    radii_mm = np.hypot(offsets_mm, offsets_mm[:, None])
    radials = machine.kernels_per_mm2[np.abs(machine.ssd_mm - machine.sad_mm + _TYPICAL_DEPTH_MM).argmin()]
    kernels = np.array([np.interp(radii_mm, machine.radius_mm, radial, right=0) for radial in radials])
    kernels *= radii_mm <= _KERNEL_RADIUS_MM
    line_spread = machine.depth_curves[round(_TYPICAL_DEPTH_MM / DEPTH_STEP_MM)] @ kernels.sum(axis=1)
    penumbra = 0.5 ** ((2 * offsets_mm / machine.penumbra_fwhm_mm) ** 2)
    line_spread = np.convolve(line_spread, penumbra, "same")
    line_spread /= line_spread.sum()
    typical, calibration = (np.abs(offsets_mm) <= mm / 2 for mm in (_TYPICAL_FIELD_MM, _CALIBRATION_FIELD_MM))
    curve, calibration_curve = (
        machine.depth_curves @ (kernels @ mask @ mask) for mask in (typical, calibration)
    )
    curve = curve / (calibration_curve.max() * (line_spread @ typical) ** 2)
    in_lung = np.convolve(line_spread, np.exp(-np.abs(offsets_mm) / _LUNG_SPREAD_MM), "same")
    edge_spreads = np.cumsum([line_spread, in_lung / in_lung.sum()], axis=1)
    return offsets_mm + PIXEL_MM / 2, edge_spreads, curve.astype(np.float32)


class FastDoseModel:
    """Maps fluence (`layout.shape`, flattened), in MU of one fraction, to whole-course dose in Gy.

    If the reported dose `transports_electrons`, voxels in lung read a second plane with a wider blur.
    """

    def __init__(self, layout: FieldLayout, machine: Machine, *, transports_electrons: bool = False) -> None:
        self._setup = setup = layout.setup
        self.shape, self.grid = layout.shape, setup.dose_grid
        self._isocenter_mm, self._axes = np.array(setup.beams.isocenter_mm), layout.axes.astype(np.float32)
        self._sad_mm = float(machine.sad_mm)
        self._pixel_mm = 2.0 if len(layout.axes) > _MANY_FIELDS else 1.0
        ct_grid = setup.ct.grid
        strides = np.maximum(_DENSITY_MM // ct_grid.spacing_mm, 1).astype(int)
        density = setup.compute_density(tuple(slice(None, None, stride) for stride in strides[::-1]))
        self._has_dose = np.zeros(self.grid.shape, bool)
        self._has_dose.put(find_dose_voxels(setup, compute_union_mask(setup.dose_structures, ct_grid)), True)
        self._media = self._has_dose.astype(np.int8) - 1  # each voxel's plane, or -1
        if transports_electrons:
            density_grid = Grid(*(mm[::stride] for mm, stride in zip(ct_grid.axes_mm, strides, strict=True)))
            is_lung = Image(density_grid, density).resample(self.grid).values < _MAX_LUNG_DENSITY
            self._media += self._has_dose & is_lung

        offsets_mm, edge_spreads, curve = _reduce_machine(machine)
        edges_mm = (layout.u_edges_mm, layout.leaf_edges_mm)
        pixels_mm = [
            np.arange(mm[0] - _PLANE_MARGIN_MM, mm[-1] + _PLANE_MARGIN_MM, self._pixel_mm) for mm in edges_mm
        ]
        self._blurs = []
        for edge_spread in edge_spreads[: 1 + transports_electrons]:
            blur_u, blur_v = (
                -np.diff(np.interp(centres_mm[:, None] - mm, offsets_mm, edge_spread)).astype(np.float32)
                for centres_mm, mm in zip(pixels_mm, edges_mm, strict=True)
            )
            self._blurs.append(
                (blur_u, blur_v * np.float32(_FACTOR_UNIT * setup.prescription.fractions / 100))
            )
        self._plane_shape = (len(self._axes), len(self._blurs), len(pixels_mm[1]), len(pixels_mm[0]))

        body = setup.structures["body"].shape
        body_mm = np.array([body.low_mm, body.high_mm]) - self._isocenter_mm
        reach_mm = np.abs(layout.axes[:, 2]) @ np.abs(body_mm).max(axis=0)
        self._corner_mm = np.array(
            [*(mm[0] - self._pixel_mm / 2 for mm in pixels_mm), -reach_mm.max()], np.float32
        )
        ray_counts = (np.array(self._plane_shape[2:]) * self._pixel_mm / _RAY_SPACING_MM).astype(int) + 1
        step_count = int(2 * reach_mm.max() / _RAY_STEP_MM) + 1
        self._factors = np.empty((len(self._axes), *ray_counts, step_count), np.uint16)
        _trace_factors(
            density,
            ct_grid.low_mm - self._isocenter_mm,
            ct_grid.spacing_mm * strides,
            curve,
            self._axes,
            self._sad_mm,
            self._corner_mm,
            self._factors,
        )

    def create_operator(self, voxels: IntArray) -> "FastDoseOperator":
        """Create the products for `voxels`, which are flat indices into the dose grid."""
        return FastDoseOperator(self, self._compute_pairs(voxels))

    def compute_mean_dose_row(self, voxels: IntArray) -> FloatArray:
        """Return the vector whose product with a fluence is the mean dose of `voxels`."""
        planes = self.create_planes()
        for chunk in _split_voxels(voxels):
            _scatter(self._compute_pairs(chunk), np.ones(len(chunk), np.float32), planes)
        return self.blur_adjoint(planes) / max(len(voxels), 1)

    def compute_dose_cube(self, fluence: FloatArray) -> FloatArray:
        """Return the dose on the whole grid. Away from the targets it is interpolated from a coarser grid."""
        planes = self.blur(fluence)
        coarse_grid, coarse_voxels, coarse_pairs = self._coarse_sample
        coarse_gy = np.zeros(coarse_grid.shape, np.float32)
        coarse_gy.put(coarse_voxels, _gather(coarse_pairs, planes))
        dose_gy = Image(coarse_grid, coarse_gy).resample(self.grid).values * self._has_dose
        voxels, pairs = self._fine_sample
        dose_gy.put(voxels, _gather(pairs, planes))
        return dose_gy

    @cached_property
    def _coarse_sample(self) -> tuple[Grid, IntArray, IntArray]:
        """The coarse grid, the flat indices of its voxels that any field reaches, and their pairs."""
        stride = math.ceil(_COARSE_MM / self.grid.spacing_mm.min())
        voxels = np.arange(self._has_dose.size).reshape(self.grid.shape)[::stride, ::stride, ::stride].ravel()
        indices, pairs = [], []
        for chunk in _split_voxels(np.flatnonzero(self._has_dose.take(voxels))):
            chunk_pairs = self._compute_pairs(voxels[chunk])
            is_reached = chunk_pairs.any(axis=0)
            indices.append(chunk[is_reached])
            pairs.append(chunk_pairs.compress(is_reached, axis=1))
        grid = Grid(*(axis_mm[::stride] for axis_mm in self.grid.axes_mm))
        return grid, np.concatenate(indices), np.hstack(pairs)

    @cached_property
    def _fine_sample(self) -> tuple[IntArray, IntArray]:
        """The voxels in and next to the targets, and their pairs."""
        from scipy.ndimage import binary_dilation

        mask = np.zeros(self.grid.shape, bool)
        for role in self._setup.targets:
            mask.put(self._setup.voxels(role), True)
        voxels = np.flatnonzero(binary_dilation(mask, iterations=_FINE_MARGIN_VOXELS))
        return voxels, self._compute_pairs(voxels)

    def blur(self, fluence: FloatArray) -> FloatArray:
        """Return the blurred planes of `fluence`, flattened from (fields, media, v, u) to two axes."""
        rows = fluence.astype(np.float32).reshape(-1, self.shape[2])
        planes = np.empty(self._plane_shape, np.float32)
        for medium, (blur_u, blur_v) in enumerate(self._blurs):
            np.matmul(blur_v, (rows @ blur_u.T).reshape(*self.shape[:2], -1), out=planes[:, medium])
        return planes.reshape(len(planes), -1)

    def blur_adjoint(self, planes: FloatArray) -> FloatArray:
        """Apply the transpose of `blur`."""
        planes, gradient = planes.reshape(self._plane_shape), np.zeros(math.prod(self.shape))
        for medium, (blur_u, blur_v) in enumerate(self._blurs):
            gradient += ((blur_v.T @ planes[:, medium]).reshape(-1, len(blur_u)) @ blur_u).ravel()
        return gradient

    def create_planes(self) -> FloatArray:
        """Return flattened planes of zeros."""
        return np.zeros(self._plane_shape, np.float32).reshape(len(self._axes), -1)

    def _compute_pairs(self, voxels: IntArray) -> IntArray:
        points_mm = np.ascontiguousarray((self.grid.get_points_mm(voxels) - self._isocenter_mm).T, np.float32)
        frame = (self._axes, self._sad_mm, self._corner_mm, self._pixel_mm, *self._plane_shape[2:])
        return _compute_pairs(points_mm, self._media.take(voxels), *frame, self._factors)


class FastDoseOperator:
    """The `DoseOperator` of a `FastDoseModel` on some voxels."""

    def __init__(self, model: FastDoseModel, pairs: IntArray) -> None:
        self._model, self._pairs = model, pairs
        self.voxel_count = pairs.shape[1]

    def forward(self, fluence: FloatArray) -> FloatArray:
        return _gather(self._pairs, self._model.blur(fluence))

    def adjoint(self, dose_gradient: FloatArray) -> FloatArray:
        planes = self._model.create_planes()
        _scatter(self._pairs, dose_gradient.astype(np.float32), planes)
        return self._model.blur_adjoint(planes)


def _split_voxels(voxels: IntArray) -> list[IntArray]:
    return np.array_split(voxels, len(voxels) // _CHUNK_SIZE + 1)


@kernel(fastmath=True)
def _trace_factors(
    density: FloatArray,
    origin_mm: FloatArray,
    spacing_mm: FloatArray,
    curve: FloatArray,
    axes: FloatArray,
    sad_mm: float,
    corner_mm: FloatArray,
    factors: IntArray,
) -> None:
    """Fill `factors` (fields, v, u, steps) with depth dose times inverse square, along rays from the source."""
    nz, ny, nx = density.shape
    start, direction = np.empty(3), np.empty(3)
    for field in range(len(axes)):
        for row in range(factors.shape[1]):
            for column in range(factors.shape[2]):
                u_mm = corner_mm[0] + (column + 0.5) * _RAY_SPACING_MM
                v_mm = corner_mm[1] + (row + 0.5) * _RAY_SPACING_MM
                for k in range(3):
                    lateral_mm = u_mm * axes[field, 0, k] + v_mm * axes[field, 1, k]
                    direction[k] = (axes[field, 2, k] + lateral_mm / sad_mm) / spacing_mm[k]
                    start[k] = (-sad_mm * axes[field, 2, k] - origin_mm[k]) / spacing_mm[k] + 0.5
                depth_mm = 0.0
                for step in range(factors.shape[3]):
                    distance_mm = sad_mm + corner_mm[2] + (step + 0.5) * _RAY_STEP_MM
                    x, y = start[0] + distance_mm * direction[0], start[1] + distance_mm * direction[1]
                    z, step_mm = start[2] + distance_mm * direction[2], 0.0
                    if 0 <= x < nx and 0 <= y < ny and 0 <= z < nz:
                        step_mm = _RAY_STEP_MM * density[int(z), int(y), int(x)]
                    index = min(int((depth_mm + step_mm / 2) / DEPTH_STEP_MM), len(curve) - 1)
                    factor = curve[index] * (sad_mm / distance_mm) ** 2 / _FACTOR_UNIT
                    factors[field, row, column, step] = int(min(max(factor, 0.0) + 0.5, _MAX_FACTOR))
                    depth_mm += step_mm


@kernel(fastmath=True)
def _compute_pairs(
    points_mm: FloatArray,
    media: IntArray,
    axes: FloatArray,
    sad_mm: float,
    corner_mm: FloatArray,
    pixel_mm: float,
    row_count: int,
    column_count: int,
    factors: IntArray,
) -> IntArray:
    """Return the packed pairs (fields, voxels) of `points_mm` (3, voxels). A voxel outside a plane has 0."""
    pairs = np.zeros((len(axes), len(media)), np.uint32)
    rays_per_pixel, pixels_per_mm = pixel_mm / _RAY_SPACING_MM, 1 / pixel_mm
    for field in range(len(axes)):
        a = axes[field]
        for n in range(len(media)):
            x, y, z = points_mm[0, n], points_mm[1, n], points_mm[2, n]
            along_mm = a[2, 0] * x + a[2, 1] * y + a[2, 2] * z
            magnification = sad_mm / (sad_mm + along_mm)
            u = ((a[0, 0] * x + a[0, 1] * y + a[0, 2] * z) * magnification - corner_mm[0]) * pixels_per_mm
            v = ((a[1, 0] * x + a[1, 1] * y + a[1, 2] * z) * magnification - corner_mm[1]) * pixels_per_mm
            if media[n] >= 0 and 0 <= u < column_count and 0 <= v < row_count:
                step = min(max(int((along_mm - corner_mm[2]) / _RAY_STEP_MM), 0), factors.shape[3] - 1)
                factor = factors[field, int(v * rays_per_pixel), int(u * rays_per_pixel), step]
                pixel = (media[n] * row_count + int(v)) * column_count + int(u)
                pairs[field, n] = (pixel << _FACTOR_BITS) + factor
    return pairs


@kernel(fastmath=True)
def _gather(pairs: IntArray, planes: FloatArray) -> FloatArray:
    dose_gy = np.zeros(pairs.shape[1], np.float32)
    for field in range(len(pairs)):
        plane, row = planes[field], pairs[field]
        for n in range(len(dose_gy)):
            dose_gy[n] += plane[np.uint32(row[n] >> _FACTOR_BITS)] * np.float32(
                np.int32(row[n] & _MAX_FACTOR)
            )
    return dose_gy


@kernel(fastmath=True)
def _scatter(pairs: IntArray, dose_gradient: FloatArray, planes: FloatArray) -> None:
    nonzero = np.flatnonzero(dose_gradient).astype(np.uint32)
    for field in range(len(pairs)):
        plane, row = planes[field], pairs[field]
        for n in nonzero:
            factor = np.float32(np.int32(row[n] & _MAX_FACTOR))
            plane[np.uint32(row[n] >> _FACTOR_BITS)] += dose_gradient[n] * factor
