"""Voxel grids and images.

Positions are DICOM patient millimetres: x to the patient's left, y posterior, z superior. Arrays are indexed
(z, y, x), and a *voxel index* is an index into the flattened array.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

FloatArray = NDArray[np.floating[Any]]
IntArray = NDArray[np.integer[Any]]
Mask = NDArray[np.bool_]


def compute_cell_edges(centres_mm: FloatArray) -> FloatArray:
    """Return the n + 1 edges of n >= 2 cells, in mm: the midpoints of `centres_mm`, mirrored at both ends."""
    middle = (centres_mm[1:] + centres_mm[:-1]) / 2
    return np.concatenate([[2 * centres_mm[0] - middle[0]], middle, [2 * centres_mm[-1] - middle[-1]]])


@dataclass(frozen=True, eq=False)
class Grid:
    """Voxel centres along each axis: ascending float64, not necessarily evenly spaced."""

    x_mm: FloatArray
    y_mm: FloatArray
    z_mm: FloatArray

    @classmethod
    def from_bounds(cls, low_mm: FloatArray, high_mm: FloatArray, spacing_mm: float | FloatArray) -> "Grid":
        """Create an evenly spaced grid that starts at `low_mm` (x, y, z) and does not exceed `high_mm`."""
        steps = np.broadcast_to(np.asarray(spacing_mm, float), 3)
        counts = np.floor((np.asarray(high_mm) - low_mm) / steps + 1e-9).astype(int) + 1
        return cls(*(low_mm[i] + steps[i] * np.arange(counts[i]) for i in range(3)))

    @property
    def axes_mm(self) -> tuple[FloatArray, FloatArray, FloatArray]:
        return self.x_mm, self.y_mm, self.z_mm

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.z_mm), len(self.y_mm), len(self.x_mm)

    @property
    def low_mm(self) -> FloatArray:
        """The first voxel's centre, (x, y, z)."""
        return np.array([axis[0] for axis in self.axes_mm])

    @property
    def high_mm(self) -> FloatArray:
        """The last voxel's centre, (x, y, z)."""
        return np.array([axis[-1] for axis in self.axes_mm])

    @property
    def spacing_mm(self) -> FloatArray:
        """The mean spacing along (x, y, z). It is the actual spacing only if `is_even`."""
        return (self.high_mm - self.low_mm) / (np.array(self.shape[::-1]) - 1)

    @property
    def is_even(self) -> bool:
        """Whether every centre is within 0.05 mm of even spacing. The tolerance allows for rounding in files."""
        return all(np.abs(a - np.linspace(a[0], a[-1], len(a))).max() < 0.05 for a in self.axes_mm)

    def get_points_mm(self, voxels: IntArray) -> FloatArray:
        """Return the centres (n, 3), as (x, y, z), of the voxels with the flat indices `voxels` (n,)."""
        rows = voxels // len(self.x_mm)  # several times faster than `unravel_index` or `divmod`
        k = rows // len(self.y_mm)
        j, i = rows - k * len(self.y_mm), voxels - rows * len(self.x_mm)
        return np.column_stack([self.x_mm[i], self.y_mm[j], self.z_mm[k]])


class Image:
    """Values (z, y, x) on a grid. If `values` is a function, it is called on first access."""

    def __init__(self, grid: Grid, values: NDArray[Any] | Callable[[], NDArray[Any]]) -> None:
        self.grid = grid
        self._source = values

    @cached_property
    def values(self) -> NDArray[Any]:
        return self._source() if callable(self._source) else self._source

    def resample(self, grid: Grid) -> "Image":
        """Resample the image by trilinear interpolation.

        Parameters
        ----------
        grid
            The output grid. Outside the image's own grid, the nearest edge value is used.

        Returns
        -------
        Image
            Float32 values on `grid`.
        """
        values, indices_by_axis = self.values, {}
        for axis, source_mm, target_mm in zip(
            (0, 1, 2), self.grid.axes_mm[::-1], grid.axes_mm[::-1], strict=True
        ):
            if not np.array_equal(source_mm, target_mm):
                # Crop all axes first, so that resampling one plane of a CT reads only its neighbours.
                indices = np.interp(target_mm, source_mm, np.arange(len(source_mm)))
                first, last = int(indices.min(initial=len(source_mm) - 1)), int(indices.max(initial=0)) + 1
                values = values[(*[slice(None)] * axis, slice(first, last + 1))]
                indices_by_axis[axis] = indices - first
        for axis, indices in indices_by_axis.items():
            lower = indices.astype(int)
            if np.array_equal(lower, indices):  # a subset of the planes, so no NaN reaches a neighbour
                values = values.take(lower, axis)
                continue
            upper = np.minimum(lower + 1, values.shape[axis] - 1)
            fraction = (
                (indices - lower).astype(np.float32).reshape([-1 if a == axis else 1 for a in range(3)])
            )
            values = values.take(lower, axis) * (1 - fraction) + values.take(upper, axis) * fraction
        return Image(grid, values.astype(np.float32, copy=False))
