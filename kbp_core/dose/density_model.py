"""Ray tracing in the patient's density: matRad's beamlet selection, and each voxel's radiological depth.

A beam's u and v are its collimator's axes, projected onto the plane through the isocentre. Depths are traced at
collimator 0°, so that all collimator angles share them. Positions here are millimetres from the isocentre.
"""

import itertools
from typing import NamedTuple

import numpy as np

from kbp_core.domain.materials import compute_union_mask
from kbp_core.domain.orientation import compute_beam_axes, compute_hfs_direction_deg
from kbp_core.domain.setup import Setup
from kbp_core.errors import InputError
from kbp_core.geometry.grid import FloatArray, IntArray, Mask
from kbp_core.jit import helper, kernel

SKIN_DENSITY = 0.05
_BLOCK_SIZE = 1024


class BeamDirection(NamedTuple):
    """The direction of a beam's axis, as the angles of a head-first supine patient."""

    gantry_deg: float
    couch_deg: float

    @property
    def axes(self) -> FloatArray:
        """The beam's axes at collimator 0°."""
        return compute_beam_axes(self.gantry_deg, 0, self.couch_deg)


def compute_direction(axes: FloatArray) -> BeamDirection:
    """Return the direction of a beam with `axes`. Coplanar and vertical beams get a couch angle of 0°."""
    return BeamDirection(*compute_hfs_direction_deg(axes[2]))


def find_dose_voxels(setup: Setup, inside: Mask) -> IntArray:
    """Return the dose grid's flat indices that receive dose, from the CT voxels `inside` the setup's structures.

    matRad has no depth, and so no dose, where interpolation touches a CT voxel outside the patient.
    """
    for axis, ct_mm, dose_mm in zip(
        range(3), setup.ct.grid.axes_mm[::-1], setup.dose_grid.axes_mm[::-1], strict=True
    ):
        indices = np.interp(dose_mm, ct_mm, np.arange(len(ct_mm))).round(9)
        inside = inside.take(np.floor(indices).astype(int), axis) & inside.take(
            np.ceil(indices).astype(int), axis
        )
    if min(inside.shape) < 2 or not inside.any():
        raise InputError(f"A dose grid of {setup.grid_mm:g} mm misses the patient. Use a finer `grid_mm`.")
    return np.flatnonzero(inside)


class DensityModel:
    """Density inside the setup's structures, and the dose grid's voxels that can receive dose."""

    def __init__(self, setup: Setup, sad_mm: float, isocenter_mm: FloatArray) -> None:
        grid = setup.ct.grid
        self._sad_mm = sad_mm
        self._beamlet_mm = float(setup.beams.beamlet_mm)
        self._spacing_mm = grid.spacing_mm
        self._step_mm = float(np.clip(setup.grid_mm / 2, 1.0, 2.5))

        inside = compute_union_mask(setup.dose_structures, grid)
        target = compute_union_mask([setup.structures[role] for role in setup.targets], grid)
        if not target.any():
            raise InputError("The target covers no voxel of the CT. Check that both belong to one patient.")
        self._target_points_mm = grid.get_points_mm(
            _dilate_target(target, inside, self._beamlet_mm, grid.spacing_mm)
        )
        self._target_points_mm -= isocenter_mm

        box = _find_bounding_box(inside, (0, 0, 0))
        # Indexed (y, x, z), so that a coplanar beam reads whole columns, and padded with one voxel of air.
        self._density = np.pad(np.ascontiguousarray(setup.compute_density(box).transpose(1, 2, 0)), 1)
        first = np.array([part.start for part in box[::-1]])
        self._origin_mm = grid.low_mm + (first - 1) * grid.spacing_mm - isocenter_mm
        far_mm = self._origin_mm + np.array(self._density.shape)[[1, 0, 2]] * grid.spacing_mm
        body_mm = np.hypot(*np.maximum(-self._origin_mm, far_mm)[:2])
        if body_mm > 0.9 * sad_mm or (self._target_points_mm**2).sum(axis=1).max() > (0.4 * sad_mm) ** 2:
            raise InputError(
                "The isocentre is too far from the target or the body. Put it inside the target."
            )

        self.voxels = find_dose_voxels(setup, inside)
        self.points_mm = (setup.dose_grid.get_points_mm(self.voxels) - isocenter_mm).astype(np.float32)
        self._z_mm = self.points_mm[:, 2].copy()

    def select_beamlets(self, axes: FloatArray) -> IntArray:
        """Return the beamlets' (u, v) in beamlet widths, (n, 2), sorted by u and then v."""
        hit, low = _mark_beamlets(self._target_points_mm, axes, self._sad_mm, self._beamlet_mm)
        beamlet_indices = np.argwhere(hit) + low
        coarsest_mm = round(float(self._spacing_mm.max()), 9)
        if self._beamlet_mm < coarsest_mm:  # some beamlets may contain no voxel centre
            padding = int(coarsest_mm / self._beamlet_mm)
            neighbor_offsets = np.indices((2 * padding + 1,) * 2).reshape(2, -1).T - padding
            # In millimetres, as in matRad: its rounding lists some beamlets twice, and the order must match.
            padded_mm = beamlet_indices[:, None] * self._beamlet_mm + neighbor_offsets * self._beamlet_mm
            beamlet_indices = np.rint(np.unique(padded_mm.reshape(-1, 2), axis=0) / self._beamlet_mm).astype(
                int
            )
        return beamlet_indices

    def compute_ssd_mm(self, axes: FloatArray, beamlets_mm: FloatArray) -> float:
        """Return the source-to-surface distance along the most central beamlet that intersects the patient."""
        source_mm = -self._sad_mm * axes[2]
        along_mm = np.arange(0, 2 * self._sad_mm, 0.5)
        last = np.array(self._density.shape)[[1, 0, 2]] - 1
        for u_mm, v_mm in beamlets_mm[np.argsort((beamlets_mm**2).sum(axis=1), kind="stable")]:
            ray = u_mm * axes[0] + v_mm * axes[1] - source_mm
            offsets_mm = (source_mm - self._origin_mm)[:, None] + np.outer(
                ray / np.linalg.norm(ray), along_mm
            )
            i, j, k = np.clip(np.rint(offsets_mm / self._spacing_mm[:, None]), 0, last[:, None]).astype(int)
            is_tissue = self._density[j, i, k] > SKIN_DENSITY
            if is_tissue.any():
                return float(along_mm[is_tissue.argmax()])
        gantry_deg = compute_direction(axes).gantry_deg
        raise InputError(f"The beam at {gantry_deg:g}° meets only air. Check the CT and its density table.")

    def compute_depths_mm(
        self, direction: BeamDirection, corners_mm: FloatArray, min_step_mm: float = 0.0
    ) -> FloatArray:
        """Return the water-equivalent depth of each of `voxels`, or -1 outside the field.

        The field is the bounding rectangle of `corners_mm` (n, 3), which lie in the isocentre plane.
        """
        axes, step_mm = direction.axes, max(self._step_mm, min_step_mm)
        size_mm = (np.array(self._density.shape)[[1, 0, 2]] - 1) * self._spacing_mm
        box_mm = self._origin_mm + np.array(list(itertools.product((0, 1), repeat=3))) * size_mm
        distances_mm, field_mm = self._sad_mm + box_mm @ axes[2], corners_mm @ axes[:2].T
        start_mm = np.r_[distances_mm.min(), field_mm.min(axis=0)]
        extent_mm = np.r_[distances_mm.max(), field_mm.max(axis=0)] - start_mm
        lattice = np.zeros((extent_mm / step_mm + 1e-9).astype(int) + 2, np.float32)
        frame = (axes, self._sad_mm, start_mm, step_mm)
        integrate = _integrate_oblique_density if direction.couch_deg else _integrate_coplanar_density
        integrate(self._density, self._origin_mm, self._spacing_mm, *frame, lattice)
        # Voxels are sorted by z, so those that a coplanar field can reach are contiguous.
        reach_mm = np.outer(
            start_mm[2] + np.array([0, lattice.shape[2] * step_mm]), distances_mm / self._sad_mm
        )
        bounds_mm = np.array([reach_mm.min(), reach_mm.max()], np.float32)
        part = slice(None) if direction.couch_deg else slice(*np.searchsorted(self._z_mm, bounds_mm))
        depths_mm = np.full(len(self.points_mm), -1, np.float32)
        depths_mm[part] = _interpolate_depths(self.points_mm[part], *frame, lattice)
        return depths_mm


def _find_bounding_box(mask: Mask, margins: tuple[int, ...]) -> tuple[slice, ...]:
    plane = np.asarray(mask.any(axis=0))
    occupied_indices = map(np.flatnonzero, (mask.any(axis=(1, 2)), plane.any(axis=1), plane.any(axis=0)))
    return tuple(
        slice(max(u[0] - m, 0), u[-1] + m + 1) for u, m in zip(occupied_indices, margins, strict=True)
    )


def _dilate_target(target: Mask, inside: Mask, beamlet_mm: float, spacing_mm: FloatArray) -> IntArray:
    """Return the target's flat voxel indices after matRad's margin: a dilation by one beamlet, within `inside`."""
    margins = tuple(max(int(beamlet_mm / step_mm + 0.5 + 1e-9), 1) for step_mm in spacing_mm[::-1])
    box = _find_bounding_box(target, tuple(m + 1 for m in margins))
    dilated = target[box].copy()
    for step in range(max(margins)):
        seeds = np.zeros_like(dilated)
        seeds[1:-1, 1:-1, 1:-1] = dilated[1:-1, 1:-1, 1:-1]  # voxels on the CT's faces are not dilated
        for axis in np.flatnonzero(np.array(margins) > step):
            view = np.moveaxis(seeds, axis, 0)
            view[1:] |= view[:-1]
            view[:-1] |= view[1:]
        dilated |= seeds & inside[box]
    mask = np.zeros(target.shape, bool)
    mask[box] = dilated
    return np.flatnonzero(mask)


@helper
def interpolate_trilinear(values: FloatArray, a: float | np.float32, b: float, c: float) -> float:
    """Return the trilinear value at the fractional index (a, b, c), which must be inside the array."""
    i, j, k = np.uint32(a), np.uint32(b), np.uint32(c)
    fa, fb, fc, one = a - np.float32(i), b - np.float32(j), c - np.float32(k), np.uint32(1)
    v00 = values[i, j, k] + fc * (values[i, j, k + one] - values[i, j, k])
    v01 = values[i, j + one, k] + fc * (values[i, j + one, k + one] - values[i, j + one, k])
    v10 = values[i + one, j, k] + fc * (values[i + one, j, k + one] - values[i + one, j, k])
    v11 = values[i + one, j + one, k] + fc * (values[i + one, j + one, k + one] - values[i + one, j + one, k])
    v0, v1 = v00 + fb * (v01 - v00), v10 + fb * (v11 - v10)
    return v0 + fa * (v1 - v0)


@helper
def project_point(points_mm: FloatArray, n: int | np.uint32, axes: FloatArray) -> tuple[float, float, float]:
    """Return the components of `points_mm[n]` along the three rows of `axes`."""
    x, y, z = points_mm[n, 0], points_mm[n, 1], points_mm[n, 2]
    return (
        x * axes[0, 0] + y * axes[0, 1] + z * axes[0, 2],
        x * axes[1, 0] + y * axes[1, 1] + z * axes[1, 2],
        x * axes[2, 0] + y * axes[2, 1] + z * axes[2, 2],
    )


@kernel()
def _mark_beamlets(
    points_mm: FloatArray, axes: FloatArray, sad_mm: float, width_mm: float
) -> tuple[Mask, int]:
    """Return the mask (u, v) of the beamlets that contain a point, and the beamlet index of its first element."""
    half = int(sad_mm / 2 / width_mm)
    hit = np.zeros((2 * half + 1, 2 * half + 1), np.bool_)
    for n in range(len(points_mm)):
        along_u, along_v, along_axis = project_point(points_mm, n, axes)
        distance = sad_mm + along_axis
        u = along_u * sad_mm / distance / width_mm
        v = along_v * sad_mm / distance / width_mm
        if abs(u) < half and abs(v) < half:  # halves round away from zero, as in MATLAB
            hit[half + int(u + np.copysign(0.5, u)), half + int(v + np.copysign(0.5, v))] = True
    return hit, -half


@kernel(fastmath=True)
def _integrate_coplanar_density(
    density: FloatArray,
    origin_mm: FloatArray,
    spacing_mm: FloatArray,
    axes: FloatArray,
    sad_mm: float,
    start_mm: FloatArray,
    step_mm: float,
    lattice: FloatArray,
) -> None:
    """Sum density along diverging rays, plane by plane, into `lattice` (distance from the source, u, v)."""
    ny, nx, nz = density.shape
    planes, nu, nv = lattice.shape
    cos, sin = axes[0, 0], axes[0, 1]
    lower_indices, fractions, column = (
        np.zeros(nv, np.uint32),
        np.zeros(nv, np.float32),
        np.zeros(nz, np.float32),
    )
    for t in range(1, planes):
        distance = start_mm[0] + (t - 0.5) * step_mm
        for v in range(nv):
            z = ((start_mm[2] + v * step_mm) * distance / sad_mm - origin_mm[2]) / spacing_mm[2]
            z = min(max(z, 0.0), nz - 1.0)
            lower_indices[v] = min(int(z), nz - 2)
            fractions[v] = z - lower_indices[v]
        for u in range(nu):
            across = (start_mm[1] + u * step_mm) * distance / sad_mm
            x = (across * cos - (distance - sad_mm) * sin - origin_mm[0]) / spacing_mm[0]
            y = (across * sin + (distance - sad_mm) * cos - origin_mm[1]) / spacing_mm[1]
            if not (0 < x < nx - 1 and 0 < y < ny - 1):
                for v in range(nv):
                    lattice[t, u, v] = lattice[t - 1, u, v]
                continue
            i, j = int(x), int(y)
            fx, fy, step = np.float32(x - i), np.float32(y - j), np.float32(step_mm)
            a, b, c, d = density[j, i], density[j, i + 1], density[j + 1, i], density[j + 1, i + 1]
            for k in range(nz):
                front, back = a[k] + fx * (b[k] - a[k]), c[k] + fx * (d[k] - c[k])
                column[k] = step * (front + fy * (back - front))
            for v in range(nv):
                low, high = column[lower_indices[v]], column[lower_indices[v] + np.uint32(1)]
                lattice[t, u, v] = lattice[t - 1, u, v] + low + fractions[v] * (high - low)


@kernel(fastmath=True)
def _integrate_oblique_density(
    density: FloatArray,
    origin_mm: FloatArray,
    spacing_mm: FloatArray,
    axes: FloatArray,
    sad_mm: float,
    start_mm: FloatArray,
    step_mm: float,
    lattice: FloatArray,
) -> None:
    """Do as `_integrate_coplanar_density` for any `axes`, at about three times the cost."""
    ny, nx, nz = density.shape
    planes, nu, nv = lattice.shape
    unit_u, unit_v, unit_w = axes[0], axes[1], axes[2]
    for t in range(1, planes):
        distance = start_mm[0] + (t - 0.5) * step_mm
        scale, w_mm = distance / sad_mm, distance - sad_mm
        for u in range(nu):
            u_mm = (start_mm[1] + u * step_mm) * scale
            for v in range(nv):
                v_mm = (start_mm[2] + v * step_mm) * scale
                x = (u_mm * unit_u[0] + v_mm * unit_v[0] + w_mm * unit_w[0] - origin_mm[0]) / spacing_mm[0]
                y = (u_mm * unit_u[1] + v_mm * unit_v[1] + w_mm * unit_w[1] - origin_mm[1]) / spacing_mm[1]
                z = (u_mm * unit_u[2] + v_mm * unit_v[2] + w_mm * unit_w[2] - origin_mm[2]) / spacing_mm[2]
                lattice[t, u, v] = lattice[t - 1, u, v]
                if 0 < x < nx - 1 and 0 < y < ny - 1 and 0 < z < nz - 1:
                    lattice[t, u, v] += step_mm * interpolate_trilinear(density, y, x, z)


@kernel(fastmath=True)
def _interpolate_depths(
    points_mm: FloatArray,
    axes: FloatArray,
    sad_mm: float,
    start_mm: FloatArray,
    step_mm: float,
    lattice: FloatArray,
) -> FloatArray:
    """Interpolate `lattice` at `points_mm` (n, 3). Return the depths along the rays, or -1 outside it."""
    f32, (_, nu, nv) = np.float32, lattice.shape
    depths_mm, indices = np.empty(len(points_mm), f32), np.empty((3, _BLOCK_SIZE), f32)
    axes, sad, start, scale = axes.astype(f32), f32(sad_mm), start_mm.astype(f32), f32(1 / step_mm)
    for first in range(0, len(points_mm), _BLOCK_SIZE):
        block_mm, results_mm = points_mm[first : first + _BLOCK_SIZE], depths_mm[first : first + _BLOCK_SIZE]
        for n in range(len(block_mm)):  # two loops, since only the first can use SIMD instructions
            along_u, along_v, along_axis = project_point(block_mm, n, axes)
            distance = sad + along_axis
            slope_u, slope_v = along_u / distance, along_v / distance
            indices[0, n] = (distance - start[0]) * scale
            indices[1, n] = (slope_u * sad - start[1]) * scale
            indices[2, n] = (slope_v * sad - start[2]) * scale
            results_mm[n] = np.sqrt(f32(1) + slope_u * slope_u + slope_v * slope_v)
        for n in range(len(block_mm)):
            t, u, v = max(indices[0, n], f32(0)), indices[1, n], indices[2, n]
            if 0 <= u < nu - 1 and 0 <= v < nv - 1:
                results_mm[n] *= interpolate_trilinear(lattice, t, u, v)
            else:
                results_mm[n] = -1
    return depths_mm
