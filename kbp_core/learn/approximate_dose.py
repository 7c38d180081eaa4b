"""Approximate optimised doses in about 0.1 s: parallel beams in water, evaluated at sample points.

The DVH model learns how real plans differ from these doses. They need not be accurate, but stored models
require that they never change, so they do not come from a dose engine.
"""

from collections.abc import Sequence

import numpy as np

from kbp_core.geometry.grid import FloatArray, Grid, IntArray, Mask
from kbp_core.jit import kernel

_CELL_MM = 5.0  # the cell size of a fluence map
_ATTENUATION_PER_MM, _BUILD_UP_MM = 0.0045, 4.0
_PENUMBRA_MM, _SCATTER_MM, _SCATTER_FRACTION = 3.5, 22.0, 0.2
_FIELD_EDGE_THRESHOLD = 0.12  # a cell is open where the target's blurred projection exceeds this
_OPAQUE_MM = 8.0  # the target thickness at which its projection saturates
_ITERATIONS = 40


def create_blur_matrix(to_mm: FloatArray, from_mm: FloatArray, sigma_mm: float) -> FloatArray:
    """Create the float32 Gaussian blur matrix (to, from) from the uniform axis `from_mm` to positions `to_mm`."""
    step_mm = from_mm[1] - from_mm[0]
    total = np.exp(-0.5 * (np.arange(-99, 100) * step_mm / sigma_mm) ** 2).sum()
    weights = np.exp(-0.5 * ((to_mm[:, None] - from_mm) / sigma_mm) ** 2) / total
    return np.where(weights > 1e-6, weights, 0).astype(np.float32)  # subnormal values slow down products


class ApproximateDoseModel:
    """A linear map from fluence maps (beams, rows, columns) to relative doses at sample points.

    Parameters
    ----------
    points_mm
        The sample points (n, 3), those in the targets first.
    target_count
        The number of points in the targets.
    gantry_deg
        The beam angles.
    grid, body
        The body's mask or volume fractions, and its grid.
    point_volume_mm3
        The volume that each target point represents. With it, cells are aligned with the origin and field edges
        are gradual, so that doses vary continuously with the target. None is for version 1 DVH models.
    """

    def __init__(
        self,
        points_mm: FloatArray,
        target_count: int,
        gantry_deg: Sequence[float],
        grid: Grid,
        body: Mask | FloatArray,
        point_volume_mm3: float | None = None,
    ) -> None:
        angles = np.radians(gantry_deg)
        across_mm = points_mm[:, :2] @ np.array([np.cos(angles), np.sin(angles)])
        (columns, column_fractions, u_mm), (rows, row_fractions, z_mm) = (
            _locate_cells(along_mm, target_count, point_volume_mm3 is not None)
            for along_mm in (across_mm, points_mm[:, 2:])
        )
        self._shape = len(angles), len(z_mm), len(u_mm)
        self._cells = ((np.arange(len(angles)) * len(z_mm) + rows) * len(u_mm) + columns).astype(np.int32)
        self._column_fractions, self._row_fractions = column_fractions, row_fractions[:, 0].copy()
        self.depth_mm = np.empty(across_mm.shape, np.float32)
        voxels = (points_mm - grid.low_mm) / grid.spacing_mm
        _trace_depths(voxels, np.sin(angles), -np.cos(angles), body, self.depth_mm)
        self.depth_mm *= grid.spacing_mm[0]
        self._gains = np.exp(-_ATTENUATION_PER_MM * self.depth_mm) * -np.expm1(-self.depth_mm / _BUILD_UP_MM)
        self._blurs = [
            (fraction, create_blur_matrix(z_mm, z_mm, sigma_mm), create_blur_matrix(u_mm, u_mm, sigma_mm))
            for fraction, sigma_mm in (
                (1 - _SCATTER_FRACTION, _PENUMBRA_MM),
                (_SCATTER_FRACTION, _SCATTER_MM),
            )
        ]
        projection = np.zeros(self._shape, np.float32)
        _, row_blur, column_blur = self._blurs[0]
        if point_volume_mm3 is None:
            nearest = self._cells + (column_fractions > 0.5) + (row_fractions > 0.5) * len(u_mm)
            projection.ravel()[nearest[:target_count]] = 1
            self.open_fluence = (row_blur @ projection @ column_blur > _FIELD_EDGE_THRESHOLD).astype(
                np.float32
            )
        else:
            thickness_mm = np.full(target_count, point_volume_mm3 / _CELL_MM**2, np.float32)
            projection = self._scatter(thickness_mm, np.ones_like(self._gains[:target_count]))
            blurred = row_blur @ np.tanh(projection / _OPAQUE_MM) @ column_blur
            self.open_fluence = (blurred / _FIELD_EDGE_THRESHOLD - 0.5).clip(0, 1)

    def compute_beam_doses(self, fluence: FloatArray) -> FloatArray:
        """Compute the dose (points, beams) of each beam separately."""
        return np.column_stack(
            [
                self.compute_dose(fluence * selector[:, None, None])
                for selector in np.eye(len(fluence), dtype=np.float32)
            ]
        )

    def compute_dose(self, fluence: FloatArray, point_count: int | None = None) -> FloatArray:
        """Compute the dose at the first `point_count` points (default: all) from `fluence` (beams, rows, columns)."""
        dose = np.empty(point_count or len(self._cells), np.float32)
        maps = self._blur_maps(fluence).ravel()
        _gather_doses(
            maps, self._shape[2], self._cells, self._column_fractions, self._row_fractions, self._gains, dose
        )
        return dose

    def optimise_fluence(
        self, min_doses: FloatArray, max_doses: FloatArray, weights: FloatArray, start: FloatArray
    ) -> FloatArray:
        """Minimise the weighted squared violation of the dose bounds at the first `len(weights)` points."""
        point_count, weights = len(weights), weights.astype(np.float32)
        curvature = self._apply_adjoint(weights * self.compute_dose(self.open_fluence, point_count))
        steps = self.open_fluence / np.maximum(curvature, 1e-3 * curvature.max() + 1e-20)
        fluence = extrapolated = start
        for iteration in range(_ITERATIONS):  # accelerated projected gradients
            dose = self.compute_dose(extrapolated, point_count)
            gradient = self._apply_adjoint(weights * (dose - dose.clip(min_doses, max_doses)))
            previous, fluence = fluence, np.maximum(extrapolated - steps * gradient, 0)
            extrapolated = fluence + iteration / (iteration + 3) * (fluence - previous)
        return fluence

    def _apply_adjoint(self, point_values: FloatArray) -> FloatArray:
        """Apply the transpose of `compute_dose` to values at the first points."""
        return self._blur_maps(self._scatter(point_values, self._gains))

    def _scatter(self, point_values: FloatArray, gains: FloatArray) -> FloatArray:
        """Distribute values at the first points, times `gains` (points, beams), over the cells of each map."""
        maps = np.zeros(self._shape, np.float32)
        _scatter_values(
            maps.ravel(),
            maps.shape[2],
            self._cells,
            self._column_fractions,
            self._row_fractions,
            gains,
            point_values,
        )
        return maps

    def _blur_maps(self, maps: FloatArray) -> FloatArray:
        """Convolve `maps` (beams, rows, columns) with the penumbra and scatter kernels."""
        primary, scatter = (
            fraction * (row_blur @ maps @ column_blur) for fraction, row_blur, column_blur in self._blurs
        )
        return primary + scatter


def _locate_cells(
    along_mm: FloatArray, target_count: int, is_aligned: bool
) -> tuple[IntArray, FloatArray, FloatArray]:
    """Return each point's cell index and fractional offset, both (points, maps), and the cell positions in mm."""
    padding_mm = 2.5 * _SCATTER_MM
    low_mm = along_mm[:target_count].min(axis=0)
    coordinates = (along_mm - (low_mm - is_aligned * (low_mm % _CELL_MM)) + padding_mm) / _CELL_MM
    cell_count = int(coordinates[:target_count].max() + padding_mm / _CELL_MM) + 2
    coordinates = coordinates.clip(0, cell_count - 1.001)
    return coordinates.astype(int), (coordinates % 1).astype(np.float32), np.arange(cell_count) * _CELL_MM


@kernel()
def _trace_depths(
    voxels: FloatArray, dx: FloatArray, dy: FloatArray, body: Mask | FloatArray, out: FloatArray
) -> None:
    """Fill `out` (points, beams) with the path length through `body` towards each source, in pixels."""
    planes, rows, columns = body.shape
    for n in range(len(voxels)):
        k = min(max(int(voxels[n, 2] + 0.5), 0), planes - 1)
        for b in range(len(dx)):
            x, y, length = voxels[n, 0] + 0.5, voxels[n, 1] + 0.5, 0.5
            while True:
                x, y = x + dx[b], y + dy[b]
                if not (0 <= x < columns and 0 <= y < rows):
                    break
                length += body[k, int(y), int(x)]
            out[n, b] = length


@kernel(fastmath=True)
def _gather_doses(
    maps: FloatArray,
    width: int,
    cells: IntArray,
    column_fractions: FloatArray,
    row_fractions: FloatArray,
    gains: FloatArray,
    out: FloatArray,
) -> None:
    """Fill `out` with the sum over beams of the bilinearly interpolated `maps` times `gains`."""
    for n in range(len(out)):
        lower = upper = np.float32(0)
        for b in range(cells.shape[1]):
            c, u, gain = np.uint32(cells[n, b]), column_fractions[n, b], gains[n, b]
            d = np.uint32(c + width)
            lower += gain * (maps[c] + u * (maps[c + 1] - maps[c]))
            upper += gain * (maps[d] + u * (maps[d + 1] - maps[d]))
        out[n] = lower + row_fractions[n] * (upper - lower)


@kernel(fastmath=True)
def _scatter_values(
    maps: FloatArray,
    width: int,
    cells: IntArray,
    column_fractions: FloatArray,
    row_fractions: FloatArray,
    gains: FloatArray,
    values: FloatArray,
) -> None:
    """Add the transpose of `_gather_doses`, applied to `values`, to `maps`."""
    for n in range(len(values)):
        if values[n] == 0:
            continue
        upper = values[n] * row_fractions[n]
        lower = values[n] - upper
        for b in range(cells.shape[1]):
            c, right = np.uint32(cells[n, b]), gains[n, b] * column_fractions[n, b]
            d, left = np.uint32(c + width), gains[n, b] - right
            maps[c] += lower * left
            maps[c + 1] += lower * right
            maps[d] += upper * left
            maps[d + 1] += upper * right
