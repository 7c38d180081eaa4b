"""The geometry of a structure, whatever its file format: a stack of contoured slabs."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from kbp_core.geometry import scanline
from kbp_core.geometry.grid import FloatArray, Grid, IntArray, Mask, compute_cell_edges
from kbp_core.geometry.rounded_ends import RoundedEnd, fit_rounded_end


@dataclass(frozen=True, eq=False)
class Shape:
    """A stack of slabs. Slice k is contoured at `z_mm[k]` and extends from `bottom_mm[k]` to `top_mm[k]`.

    Slices ascend in z. `contours[k]` holds one or more (n >= 3, 2) float64 rings of (x, y), closed implicitly
    and combined by the even-odd rule. Where a slab's top is below the next slab's bottom, the shape has a
    gap. A shape with no slices is empty, and falsy.
    """

    z_mm: FloatArray
    bottom_mm: FloatArray
    top_mm: FloatArray
    contours: Sequence[Sequence[FloatArray]]

    @classmethod
    def from_slices(cls, z_mm: FloatArray, contours: Sequence[Sequence[FloatArray]]) -> "Shape":
        """Create a shape from contours on slices. Adjacent slabs meet at the midpoint between their slices.

        Parameters
        ----------
        z_mm
            Two or more ascending slice positions.
        contours
            Each slice's rings, (n, 2) in mm. A slice may have none.

        Returns
        -------
        Shape
            The contoured slices only.
        """
        edges_mm = compute_cell_edges(z_mm)
        contoured = np.array([k for k, rings in enumerate(contours) if len(rings)], int)
        return cls(
            z_mm[contoured], edges_mm[contoured], edges_mm[contoured + 1], [contours[k] for k in contoured]
        )

    @classmethod
    def from_field(cls, grid: Grid, field: FloatArray, level: float = 0.0) -> "Shape":
        """Create the shape of the region where a scalar field is below a level.

        Parameters
        ----------
        grid, field
            The voxels, and their values (z, y, x).
        level
            The value at the surface.

        Returns
        -------
        Shape
            Sub-voxel contours, closed at the grid's boundary.
        """
        import contourpy

        contours: list[list[FloatArray]] = [[] for _ in grid.z_mm]
        x_mm, y_mm = (np.r_[2 * a[0] - a[1], a, 2 * a[-1] - a[-2]] for a in (grid.x_mm, grid.y_mm))
        options: dict[str, Any] = {
            "corner_mask": False,
            "line_type": contourpy.LineType.Separate,
            "fill_type": contourpy.FillType.OuterOffset,
            "quad_as_tri": False,
            "z_interp": contourpy.ZInterp.Linear,
        }
        inside = field < level
        for k in np.flatnonzero(inside.any(axis=(1, 2))):
            j, i = (np.flatnonzero(inside[k].any(axis=axis)) for axis in (1, 0))
            rows, columns = np.arange(j[0] - 1, j[-1] + 2), np.arange(i[0] - 1, i[-1] + 2)
            # Mirror the field beyond the grid, so that contours close on the boundary voxels' outer faces.
            padded = field[k].take(rows, 0, mode="clip").take(columns, 1, mode="clip")
            padded = np.maximum(np.abs(padded - level), 1e-6)  # 0 is outside
            interior = padded[1:-1, 1:-1]
            np.negative(interior, out=interior, where=inside[k, j[0] : j[-1] + 1, i[0] : i[-1] + 1])
            # `contour_generator` checks and masks its arguments, which takes longer than contouring them.
            points_mm = np.empty((2, *padded.shape))
            points_mm[0], points_mm[1] = x_mm[columns + 1], y_mm[rows + 1, None]
            arrays: list[Any] = [*points_mm, padded, None]  # x, y, z and the mask
            lines = contourpy.SerialContourGenerator(*arrays, **options).lines(0.0)
            contours[k] = [np.asarray(line[:-1], float) for line in lines if len(line) > 3]
        return cls.from_slices(grid.z_mm, contours)

    @classmethod
    def from_mask(cls, grid: Grid, mask: Mask) -> "Shape":
        """Create a shape from a voxel mask.

        Parameters
        ----------
        grid, mask
            The voxels, and which of them (z, y, x) are inside.

        Returns
        -------
        Shape
            A shape whose slabs have the volume of those voxels, for which `rasterize(grid)` returns `mask`.
        """
        if not mask.any():
            return cls.from_slices(grid.z_mm, [])
        occupied = [np.flatnonzero(mask.any(axis=axes)) for axes in ((0, 1), (0, 2), (1, 2))]
        box = [slice(max(u[0] - 1, 0), u[-1] + 2) for u in occupied]
        grid = Grid(*(axis[part] for axis, part in zip(grid.axes_mm, box, strict=True)))
        mask = mask[box[2], box[1], box[0]]
        field = np.where(mask, np.float32(-0.5), np.float32(0.5))
        shape = cls.from_field(grid, field)
        # Marching squares cuts corners and shrinks small structures: offset the level to compensate.
        x_mm, y_mm, z_mm = (np.diff(compute_cell_edges(axis)) for axis in grid.axes_mm)
        missing_cc = np.einsum("kji,k,j,i->", mask, z_mm, y_mm, x_mm) / 1000 - shape.slab_volume_cc
        if abs(missing_cc) < 1e-3 * shape.slab_volume_cc:
            return shape
        growth_cc = cls.from_field(grid, field, 0.1).slab_volume_cc - shape.slab_volume_cc
        return cls.from_field(
            grid, field, float(np.clip(0.1 * missing_cc / max(growth_cc, 1e-12), -0.3, 0.3))
        )

    def __bool__(self) -> bool:
        return len(self.z_mm) > 0

    @cached_property
    def edges(self) -> scanline.Edges:
        rings = [ring for rings in self.contours for ring in rings]
        points_mm = np.concatenate(rings) if rings else np.empty((0, 2))
        sizes = np.array([len(ring) for ring in rings], np.int64)
        xy_mm, ring_ends = np.empty((len(points_mm), 4)), np.cumsum(sizes)
        for axis in range(2):  # NumPy copies a column several times faster than rows of two
            xy_mm[:, axis], xy_mm[:-1, 2 + axis] = points_mm[:, axis], points_mm[1:, axis]
        xy_mm[ring_ends - 1, 2:] = points_mm[ring_ends - sizes]
        start = np.cumsum([0, *(sum(map(len, rings)) for rings in self.contours)], dtype=np.int64)
        return scanline.Edges(xy_mm, start)

    def get_slice_edges_mm(self, k: int) -> FloatArray:
        """Return the contour edges (n, 4) of slice `k`, as x0, y0, x1, y1."""
        return self.edges.xy_mm[self.edges.start[k] : self.edges.start[k + 1]]

    @cached_property
    def _moments(self) -> FloatArray:
        scanline.add_moments(self.edges, moments := np.zeros((len(self.z_mm), 3)))
        return moments

    @property
    def area_mm2(self) -> FloatArray:
        """Each slice's area."""
        return self._moments[:, 0]

    @cached_property
    def runs(self) -> list[IntArray]:
        """The indices of each run of slices without a gap."""
        gaps = np.flatnonzero(self.bottom_mm[1:] - self.top_mm[:-1] > 1e-3) + 1
        return np.split(np.arange(len(self.z_mm)), gaps) if self else []

    @cached_property
    def rounded_ends(self) -> dict[tuple[int, int], RoundedEnd]:
        """The rounded ends of `runs`, by the end slice's index and the outward direction along z."""
        ends = {}
        for run in self.runs:
            for direction, indices, faces_mm in ((-1, run, self.bottom_mm), (1, run[::-1], self.top_mm)):
                k = int(indices[0])
                half_mm = abs(faces_mm[k] - self.z_mm[k])
                if end := fit_rounded_end(self.z_mm[indices], self.area_mm2[indices], half_mm):
                    ends[k, direction] = end
        return ends

    @property
    def slab_volume_cc(self) -> float:
        return float(self.area_mm2 @ (self.top_mm - self.bottom_mm)) / 1000

    @property
    def volume_cc(self) -> float:
        """The volume of the slabs, corrected at `rounded_ends`."""
        return self.slab_volume_cc + sum(end.extra_volume_mm3 for end in self.rounded_ends.values()) / 1000

    @property
    def centre_mm(self) -> FloatArray:
        """The centre of mass, (x, y, z)."""
        first_moments = np.column_stack(
            [self._moments[:, 1:], self.area_mm2 * (self.top_mm + self.bottom_mm) / 2]
        )
        return (self.top_mm - self.bottom_mm) @ first_moments / (1000 * self.slab_volume_cc)

    @cached_property
    def _bounds_mm(self) -> FloatArray:
        x_mm, y_mm = self.edges.xy_mm.T[:2]
        return np.array(
            [[x_mm.min(), y_mm.min(), self.bottom_mm[0]], [x_mm.max(), y_mm.max(), self.top_mm[-1]]]
        )

    @property
    def low_mm(self) -> FloatArray:
        """The bounding box's lowest corner, (x, y, z)."""
        return self._bounds_mm[0].copy()

    @property
    def high_mm(self) -> FloatArray:
        return self._bounds_mm[1].copy()

    def find_slices(self, z_mm: FloatArray) -> IntArray:
        """Return the index of the slab that contains each of `z_mm`, or -1 where none does."""
        k = np.searchsorted(self.bottom_mm, z_mm, side="right") - 1
        return np.where(z_mm < np.append(self.top_mm, -np.inf)[k], k, -1)

    def find_box(self, grid: Grid) -> tuple[slice, ...]:
        """Return the (z, y, x) slices of `grid` that the bounding box covers."""
        ends = zip(grid.axes_mm, self.low_mm - 1e-6, self.high_mm + 1e-6, strict=True) if self else ()
        box = [slice(*axis.searchsorted((low, high))) for axis, low, high in ends] or [slice(0, 0)] * 3
        return tuple(box[::-1])

    def rasterize_cropped(self, grid: Grid) -> tuple[tuple[slice, ...], Mask]:
        """Return `find_box(grid)`, and the mask within that box."""
        k, j, i = self.find_box(grid)
        return (k, j, i), self.rasterize(Grid(grid.x_mm[i], grid.y_mm[j], grid.z_mm[k]))

    def rasterize(self, grid: Grid) -> Mask:
        """Return the mask (z, y, x) of the voxels of `grid` whose centre is inside the shape."""
        out = np.zeros(grid.shape, bool)
        x_mm, y_mm = np.array(grid.x_mm, float), np.array(grid.y_mm, float)  # one signature to compile
        for plane, k in zip(out, self.find_slices(grid.z_mm), strict=True):
            if k >= 0:
                scanline.fill_mask(self.get_slice_edges_mm(k), x_mm, y_mm, plane)
        return out
