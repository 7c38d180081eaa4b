"""Signed distances to a shape's surface with sub-voxel accuracy, also between its slices."""

import numpy as np

from kbp_core.geometry import scanline
from kbp_core.geometry.grid import FloatArray, Grid, Mask
from kbp_core.geometry.profile import Profile, compute_profile
from kbp_core.geometry.shape import Shape
from kbp_core.jit import helper, kernel

_TILE = 8  # pixels along each side
_ROW_ALIGNMENT = 16  # rows are padded, so that vectorised loops leave no scalar remainder
_PLANAR_MARGIN_MM = (
    6.0  # extra in-plane range, so that interpolation between slices is valid up to the cut-off
)


def compute_signed_distance_mm(shape: Shape, grid: Grid, max_distance_mm: float) -> FloatArray:
    """Compute each voxel centre's signed distance to the surface of a shape.

    Along one vertical line, the in-plane distance to each level's contour traces a curve in the (in-plane
    distance, z) plane. A point's distance to the surface is its distance to that curve.

    Parameters
    ----------
    shape
        A shape that is not empty.
    grid
        The voxels to evaluate.
    max_distance_mm
        The magnitude at which distances are clipped.

    Returns
    -------
    FloatArray
        Distances (z, y, x) in mm, float32, negative inside.
    """
    x_mm, y_mm, z_mm = (np.ascontiguousarray(axis, float) for axis in grid.axes_mm)
    planar_max_mm = max_distance_mm + _PLANAR_MARGIN_MM
    planar_mm = np.empty((len(shape.z_mm), len(y_mm), len(x_mm)), np.float32)
    inside = np.zeros(planar_mm.shape, bool)
    for k in range(len(planar_mm)):
        edges_mm = shape.get_slice_edges_mm(k)
        scanline.fill_mask(edges_mm, x_mm, y_mm, inside[k])
        _compute_contour_distances(edges_mm, x_mm, y_mm, inside[k], planar_max_mm, planar_mm[k])
    out = np.empty(grid.shape, np.float32)
    _compute_surface_distances(planar_mm, compute_profile(shape), z_mm, float(max_distance_mm), out)
    return out


@kernel(fastmath=True)
def _compute_contour_distances(
    edges_mm: FloatArray,
    x_mm: FloatArray,
    y_mm: FloatArray,
    inside: Mask,
    max_distance_mm: float,
    out: FloatArray,
) -> None:
    """Fill `out` (y, x) with the distance in mm to the nearest of `edges_mm` (n, 4), negative where `inside`.

    Pixels are kept in square tiles, so that the inner loop has a fixed length and is vectorised whole.
    """
    tile_columns, tile_rows = (len(x_mm) + _TILE - 1) // _TILE, (len(y_mm) + _TILE - 1) // _TILE
    tile_x_mm, tile_y_mm = _tile_axis(x_mm, 1), _tile_axis(y_mm, _TILE)
    squared_mm2 = np.empty((tile_rows, tile_columns, _TILE * _TILE), np.float32)
    squared_mm2[:] = max_distance_mm * max_distance_mm
    zero, one = np.float32(0), np.float32(1)
    for e in range(len(edges_mm)):
        x0, y0, x1, y1 = edges_mm[e, 0], edges_mm[e, 1], edges_mm[e, 2], edges_mm[e, 3]
        left, right = _find_tiles(x_mm, min(x0, x1) - max_distance_mm, max(x0, x1) + max_distance_mm)
        first, last = _find_tiles(y_mm, min(y0, y1) - max_distance_mm, max(y0, y1) + max_distance_mm)
        ax, ay, dx, dy = np.float32(x0), np.float32(y0), np.float32(x1 - x0), np.float32(y1 - y0)
        scale = np.float32(1 / (dx * dx + dy * dy + 1e-12))
        for j in range(first, last):
            for i in range(left, right):
                for n in range(_TILE * _TILE):
                    px, py = tile_x_mm[i, n] - ax, tile_y_mm[j, n] - ay
                    t = min(max((px * dx + py * dy) * scale, zero), one)
                    u, v = px - t * dx, py - t * dy
                    squared_mm2[j, i, n] = _get_smaller(squared_mm2[j, i, n], u * u + v * v)
    for j in range(len(y_mm)):
        for i in range(len(x_mm)):
            distance_mm = np.sqrt(squared_mm2[j // _TILE, i // _TILE, j % _TILE * _TILE + i % _TILE])
            out[j, i] = -distance_mm if inside[j, i] else distance_mm


@helper
def _get_smaller(first: np.float32, second: np.float32) -> np.float32:
    """Return the smaller of two squares. Without `abs`, the compiler stores it by a slow masked instruction."""
    return abs(min(first, second))


@helper
def _tile_axis(axis_mm: FloatArray, stride: int) -> FloatArray:
    """Return the position along one axis of each pixel of each tile. It changes every `stride` pixels."""
    tiled_mm = np.empty(((len(axis_mm) + _TILE - 1) // _TILE, _TILE * _TILE), np.float32)
    for tile in range(len(tiled_mm)):
        for n in range(_TILE * _TILE):
            tiled_mm[tile, n] = axis_mm[min(tile * _TILE + n // stride % _TILE, len(axis_mm) - 1)]
    return tiled_mm


@helper
def _find_tiles(axis_mm: FloatArray, low_mm: float, high_mm: float) -> tuple[np.uint64, np.uint64]:
    """Return the range of tiles that covers `low_mm` to `high_mm`. Unsigned indices are not checked for wrapping."""
    start, stop = scanline.search_sorted(axis_mm, low_mm), scanline.search_sorted(axis_mm, high_mm)
    return np.uint64(start // _TILE), np.uint64((stop + _TILE - 1) // _TILE)


@kernel(fastmath=True)
def _compute_surface_distances(
    planar_mm: FloatArray, levels: Profile, z_mm: FloatArray, max_distance_mm: float, out: FloatArray
) -> None:
    """Fill `out` (z, y, x) with 3D signed distances, from the in-plane ones in `planar_mm` (slices, y, x)."""
    planes, rows, columns = out.shape
    width = (columns + _ROW_ALIGNMENT - 1) // _ROW_ALIGNMENT * _ROW_ALIGNMENT
    curve_mm = np.zeros((len(levels.z_mm), width), np.float32)
    step_mm, scale = np.empty(width, np.float32), np.empty(width, np.float32)
    squared_mm2, signs = np.empty((planes, width), np.float32), np.empty((planes, width), np.float32)
    zero, one, limit_mm = np.float32(0), np.float32(1), np.float32(max_distance_mm)
    for j in range(rows):
        for m in range(len(curve_mm)):
            lower, upper = np.uint64(levels.lower[m]), np.uint64(levels.upper[m])
            inset_mm = np.float32(levels.inset_mm[m])
            for i in range(columns):
                curve_mm[m, i] = (planar_mm[lower, j, i] + planar_mm[upper, j, i]) * np.float32(
                    0.5
                ) + inset_mm
        for k in range(planes):
            for i in range(width):
                squared_mm2[k, i], signs[k, i] = max_distance_mm * max_distance_mm, 1
        for m in range(len(curve_mm) - 1):
            near_count = 0
            for i in range(columns):
                near_count += min(curve_mm[m, i], curve_mm[m + 1, i]) < limit_mm
            if near_count == 0:
                continue
            z0, z1 = levels.z_mm[m], levels.z_mm[m + 1]
            dz = np.float32(z1 - z0)
            for i in range(width):
                step_mm[i] = curve_mm[m + 1, i] - curve_mm[m, i]
                scale[i] = one / (step_mm[i] * step_mm[i] + dz * dz + np.float32(1e-12))
            first = np.uint64(scanline.search_sorted(z_mm, z0 - max_distance_mm))
            for plane in range(first, np.uint64(scanline.search_sorted(z_mm, z1 + max_distance_mm))):
                pz = np.float32(z_mm[plane] - z0)
                for i in range(width):
                    t = min(max((pz * dz - curve_mm[m, i] * step_mm[i]) * scale[i], zero), one)
                    u, v = curve_mm[m, i] + t * step_mm[i], pz - t * dz
                    squared_mm2[plane, i] = _get_smaller(squared_mm2[plane, i], u * u + v * v)
                if z0 <= z_mm[plane] < z1:
                    for i in range(width):
                        signs[plane, i] = (
                            -one if curve_mm[m, i] + step_mm[i] * pz / dz < zero else signs[plane, i]
                        )
        for k in range(planes):
            for i in range(columns):
                out[k, j, i] = signs[k, i] * np.sqrt(squared_mm2[k, i])
