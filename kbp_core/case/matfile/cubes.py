"""Conversion between (z, y, x) arrays and matRad's (y, x, z) cubes with 1-based column-major indices."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kbp_core.geometry.grid import FloatArray, Grid, Mask
from kbp_core.geometry.scanline import find_crossings
from kbp_core.geometry.shape import Shape
from kbp_core.matio.values import Doubles

MIN_COMPACT_VOXELS = 4_000_000
_CHUNK_VOXELS = 1 << 17
_STRIP_ROWS = 32


@dataclass(frozen=True, eq=False)
class CubeLayout:
    """The (x, y, z) axes of a file's cubes in patient coordinates, in stored order, which may descend."""

    axes_mm: tuple[FloatArray, ...]

    @property
    def cube_shape(self) -> tuple[int, int, int]:
        x_mm, y_mm, z_mm = self.axes_mm
        return len(y_mm), len(x_mm), len(z_mm)

    @property
    def grid(self) -> Grid:
        return Grid(*map(np.sort, self.axes_mm))

    def is_stored_as(self, grid: Grid) -> bool:
        return all(map(np.array_equal, self.axes_mm, grid.axes_mm))

    def to_patient_order(self, cube: NDArray[Any]) -> NDArray[Any]:
        """Return a (z, y, x) view of `cube` with ascending axes."""
        descending = [2 - i for i, axis in enumerate(self.axes_mm) if axis[0] > axis[-1]]
        return np.flip(cube.transpose(2, 0, 1), tuple(descending))

    def build_mask(self, indices: NDArray[Any]) -> Mask:
        flat = np.zeros(np.prod(self.cube_shape), bool)
        flat[indices.astype(np.intp) - 1] = True
        return self.to_patient_order(flat.reshape(self.cube_shape, order="F"))


def to_double_cube(values: NDArray[Any], *, compact: bool = False) -> Doubles:
    """Convert `values` (z, y, x). If they are many or `compact` is set, store them in the narrowest exact type."""
    dtype: type[np.number[Any]] = np.float64
    if compact or values.size >= MIN_COMPACT_VOXELS:
        dtype = next((narrow for narrow in (np.int16, np.float32) if _is_exact_as(values, narrow)), dtype)
    return Doubles(to_cube(values).shape, dtype, lambda: map(transpose_plane, values))


def _is_exact_as(values: NDArray[Any], dtype: type[np.number[Any]]) -> bool:
    with np.errstate(invalid="ignore", over="ignore"):
        return values.dtype == dtype or all(np.array_equal(plane.astype(dtype), plane) for plane in values)


def transpose_plane(plane: NDArray[Any]) -> NDArray[Any]:
    """Return a contiguous (x, y) copy of `plane` (y, x). Strips of rows keep the reads within the CPU cache."""
    transposed = np.empty(plane.shape[::-1], plane.dtype)
    for row in range(0, len(plane), _STRIP_ROWS):
        transposed[:, row : row + _STRIP_ROWS] = plane[row : row + _STRIP_ROWS].T
    return transposed


def to_cube(values: NDArray[Any]) -> NDArray[Any]:
    return values.transpose(1, 2, 0)


def to_stored_indices(indices: NDArray[Any]) -> Doubles:
    """Return the voxel indices of a file as a column, stored as integers if they are many."""
    is_compact = indices.size >= MIN_COMPACT_VOXELS and _is_exact_as(indices[None], np.int32)
    return Doubles((indices.size, 1), np.int32 if is_compact else np.float64, lambda: [indices.ravel("F")])


def to_indices(shape: Shape, grid: Grid, *, compact: bool = False) -> Doubles:
    """Return the shape's voxel indices as a column, as in `cst{i,4}`. See `to_double_cube` for `compact`."""
    starts, stops = _find_column_runs(shape, grid)
    totals = np.cumsum(stops - starts)
    count = int(totals[-1]) if len(totals) else 0
    splits = np.searchsorted(totals, np.arange(_CHUNK_VOXELS, count, _CHUNK_VOXELS))
    return Doubles(
        (count, 1),
        np.int32 if compact or math.prod(grid.shape) >= MIN_COMPACT_VOXELS else np.float64,
        lambda: map(_expand_ranges, np.split(starts + 1, splits), np.split(stops + 1, splits)),
    )


def _find_column_runs(shape: Shape, grid: Grid) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """Return the starts and stops of the runs of `shape.rasterize(grid)`, as 0-based column-major indices.

    A run starts or stops where a row differs from the row before, so no mask is needed.
    """
    _, row_count, column_count = grid.shape
    slice_indices, rows = shape.find_slices(grid.z_mm), shape.find_box(grid)[1]
    if not len(planes := np.flatnonzero(slice_indices >= 0)):
        return np.empty(0, np.int32), np.empty(0, np.int32)
    y_mm = np.array(grid.y_mm[rows], float)
    offsets, crossings_mm = zip(
        *(find_crossings(shape.get_slice_edges_mm(k), y_mm) for k in slice_indices[planes]), strict=True
    )
    # Number the rows of all planes, with a spare row after each plane and a spare column after each row.
    row_numbers = planes[:, None] * (row_count + 1) + np.arange(rows.start, rows.stop)
    keys = np.repeat(row_numbers.ravel() * (column_count + 1), np.diff(offsets).ravel())
    keys += np.searchsorted(grid.x_mm, np.concatenate(crossings_mm))
    # Merged with the previous row's, a row's crossings delimit the columns in which the two differ.
    keys = np.sort(np.concatenate([keys, keys + column_count + 1]), kind="stable")
    row_numbers, columns = np.divmod(_expand_ranges(keys[::2], keys[1::2]), column_count + 1)
    k, j = np.divmod(row_numbers, row_count + 1)
    boundaries = np.sort((k * column_count + columns) * row_count + j)
    return boundaries[::2], boundaries[1::2]


def _expand_ranges(starts: NDArray[Any], stops: NDArray[Any]) -> NDArray[np.int32]:
    """Concatenate `range(start, stop)` for each pair."""
    lengths = stops - starts
    values = np.repeat((stops - np.cumsum(lengths)).astype(np.int32), lengths)
    values += np.arange(len(values), dtype=np.int32)
    return values
