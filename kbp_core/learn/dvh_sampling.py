"""Samples an anatomy for the DVH model, in a way that does not depend on how the case was stored.

Structures become occupancies (each voxel's volume fraction) on a grid that is fixed to the targets' centroid. A small
change of a contour, such as storing it on other voxels, then changes them little. The body counts only on the targets'
slices, since its extent beyond them is a property of the scan or of the dose grid.

Stored models depend on every constant here.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from kbp_core.geometry.distance import compute_signed_distance_mm
from kbp_core.geometry.grid import FloatArray, Grid
from kbp_core.geometry.shape import Shape
from kbp_core.learn.dvh_point_features import MAX_DISTANCE_MM, find_nearest_voxels, interpolate_volume

_STEP_MM, _MAX_VOXELS, _PAD_MM = 3.0, 1_000_000, 15.0
_TARGET_SAMPLE_SIZE, _MAX_POINTS_PER_VOXEL = 16_000, 32
# Rationally independent increments, which give each (x, y, z, repetition) a well-spread offset and threshold.
_PHASE_INCREMENTS = np.sqrt([[2, 3, 5, 7], [11, 13, 17, 19], [23, 29, 31, 37], [41, 43, 47, 53]]) % 1


class SampledAnatomy:
    """A patient's structures as occupancies on `grid`, which has a voxel centre at `origin_mm`.

    Parameters
    ----------
    shapes
        The structures by role. At least one must be in `levels`.
    body
        The external contour.
    levels
        Each target's dose as a fraction of the prescription. The attribute has the patient's own, ascending.
    """

    def __init__(self, shapes: Mapping[str, Shape], body: Shape, levels: Mapping[str, float]) -> None:
        self.levels = {
            role: levels[role] for role in sorted(levels, key=levels.__getitem__) if role in shapes
        }
        self.organs = [role for role in shapes if role not in levels]
        targets = [shapes[role] for role in self.levels]
        self.origin_mm = np.average(
            [t.centre_mm for t in targets], axis=0, weights=[t.slab_volume_cc for t in targets]
        )
        low_mm = np.min([shape.low_mm for shape in shapes.values()], axis=0) - _PAD_MM
        high_mm = np.max([shape.high_mm for shape in shapes.values()], axis=0) + _PAD_MM
        # Whole millimetres, so that a slightly different extent almost always gives the same grid.
        self._step_mm = max(_STEP_MM, math.ceil(np.cbrt(np.prod(high_mm - low_mm) / _MAX_VOXELS)))
        self.grid = self._create_grid(low_mm, high_mm, self._step_mm)
        self.occupancies = {role: _compute_occupancy(shape, self.grid) for role, shape in shapes.items()}

        bottom_mm, top_mm = min(t.low_mm[2] for t in targets), max(t.high_mm[2] for t in targets)
        self.target_slice_fractions = _compute_slab_weights(
            self.grid, np.array([bottom_mm]), np.array([top_mm])
        )[:, 0]
        self._body_shape = _extrude_body(body, bottom_mm, top_mm)
        self.body = _compute_occupancy(self._body_shape, self.grid)
        self.target = self.compute_union(list(self.levels))
        self.target_points_mm = self.sample_points(self.target, _TARGET_SAMPLE_SIZE)
        self.target_volume_mm3 = float(self.target.sum()) * self._step_mm**3
        self.prescribed_dose = np.zeros(self.grid.shape, np.float32)
        for index, increment in enumerate(np.diff([0, *self.levels.values()]).tolist()):
            self.prescribed_dose += increment * self.compute_union(list(self.levels)[index:])

    def compute_union(self, roles: Sequence[str]) -> FloatArray:
        """Compute the occupancy of the union of `roles`, with no gap where two of them touch."""
        return sum((self.occupancies[role] for role in roles), np.zeros(self.grid.shape, np.float32)).clip(
            0, 1
        )

    def compute_whole_body(self, step_mm: float) -> tuple[Grid, FloatArray]:
        """Return a grid with the slices of `grid` and pixels of `step_mm` that covers the body, and its occupancy."""
        body, grid = self._body_shape, self.grid
        low_mm, high_mm = np.minimum(body.low_mm, grid.low_mm), np.maximum(body.high_mm, grid.high_mm)
        body_grid = replace(self._create_grid(low_mm, high_mm, step_mm), z_mm=grid.z_mm)
        return body_grid, _compute_occupancy(body, body_grid)

    def compute_distances_mm(self, role: str, positions_mm: FloatArray) -> FloatArray:
        """Compute the signed distance from each of `positions_mm` (n, 3) to the surface of the role's occupancy."""
        occupancy = self.occupancies[role]
        shape = Shape.from_field(self.grid, occupancy.max() / 2 - occupancy)
        return interpolate_volume(
            self.grid, compute_signed_distance_mm(shape, self.grid, MAX_DISTANCE_MM), positions_mm
        )

    def sample_points(self, occupancy: FloatArray, count: int) -> FloatArray:
        """Return about `count` evenly spread points (n >= 1, 3) where `occupancy` exceeds half of its maximum.

        A point's position depends only on its voxel, so a slightly different region has mostly the same points.
        """
        density = count / max(float(occupancy.sum()), count / _MAX_POINTS_PER_VOXEL)
        centres_mm = self.grid.get_points_mm(np.flatnonzero(occupancy))
        voxel_phases = np.rint((centres_mm - self.origin_mm) / self._step_mm) @ _PHASE_INCREMENTS[:3]
        groups_mm = []
        for repetition in range(math.ceil(density)):
            phases = voxel_phases + repetition * _PHASE_INCREMENTS[3]
            phases -= np.floor(phases)
            is_kept = repetition + phases[:, 3] < density
            groups_mm.append(centres_mm[is_kept] + (phases[is_kept, :3] - 0.5) * self._step_mm)
        points_mm = np.concatenate(groups_mm)
        points_mm = points_mm[interpolate_volume(self.grid, occupancy, points_mm) > occupancy.max() / 2]
        return points_mm if len(points_mm) else self.grid.get_points_mm(np.array([occupancy.argmax()]))

    def _create_grid(self, low_mm: FloatArray, high_mm: FloatArray, step_mm: float) -> Grid:
        return Grid.from_bounds(low_mm - (low_mm - self.origin_mm) % step_mm, high_mm + step_mm, step_mm)


def _compute_slab_weights(grid: Grid, bottom_mm: FloatArray, top_mm: FloatArray) -> FloatArray:
    """Compute the fraction (slices, slabs) of each slice of `grid` that lies in each slab."""
    z_mm, half_mm = grid.z_mm[:, None], grid.spacing_mm[2] / 2
    overlaps_mm = np.minimum(z_mm + half_mm, top_mm) - np.maximum(z_mm - half_mm, bottom_mm)
    return (overlaps_mm.clip(0) / (2 * half_mm)).astype(np.float32)


def _compute_occupancy(shape: Shape, grid: Grid) -> FloatArray:
    """Compute the fraction of each voxel that is inside `shape`. A shape that no subpixel hits gets one voxel."""
    step_mm = grid.spacing_mm[0]
    x, y = (
        slice(*grid.axes_mm[axis].searchsorted((shape.low_mm[axis] - step_mm, shape.high_mm[axis] + step_mm)))
        for axis in (0, 1)
    )
    factor = int(np.clip(400 // max(x.stop - x.start, y.stop - y.start, 1), 3, 6))
    offsets_mm = ((np.arange(factor) + 0.5) / factor - 0.5) * step_mm
    x_mm, y_mm = (np.add.outer(axis_mm, offsets_mm).ravel() for axis_mm in (grid.x_mm[x], grid.y_mm[y]))
    counts = shape.rasterize(Grid(x_mm, y_mm, shape.z_mm)).view(np.uint8)
    counts = np.add.reduce([counts[:, row::factor] for row in range(factor)], dtype=np.uint8)
    counts = np.add.reduce([counts[..., column::factor] for column in range(factor)], dtype=np.float32)
    occupancy = np.zeros(grid.shape, np.float32)
    weights = _compute_slab_weights(grid, shape.bottom_mm, shape.top_mm) / factor**2
    occupancy[:, y, x] = np.tensordot(weights, counts, 1)
    if not occupancy.any():
        occupancy.ravel()[find_nearest_voxels(grid, shape.low_mm)] = 1 / factor**2
    return occupancy


def _extrude_body(body: Shape, bottom_mm: float, top_mm: float) -> Shape:
    """Keep the slabs of `body` that lie between `bottom_mm` and `top_mm`, and extend the first and the last."""
    last_index = len(body.z_mm) - 1
    first = min(int(body.top_mm.searchsorted(bottom_mm + 0.01)), last_index)
    kept = slice(first, max(int(body.bottom_mm.searchsorted(top_mm - 0.01)), first + 1))
    bottoms_mm, tops_mm = body.bottom_mm[kept].copy(), body.top_mm[kept].copy()
    bottoms_mm[0] -= 2000
    tops_mm[-1] += 2000
    return Shape(body.z_mm[kept], bottoms_mm, tops_mm, body.contours[kept])
