"""Intersections of horizontal scanlines with a slice's contours, by the even-odd rule.

The rule handles holes and islands alike, whether they are contoured as nested rings, keyholes or XOR.
"""

from typing import NamedTuple

import numpy as np

from kbp_core.geometry.grid import FloatArray, IntArray, Mask
from kbp_core.jit import helper, kernel


class Edges(NamedTuple):
    """The contour edges of a stack of slices, packed for the kernels."""

    xy_mm: FloatArray  # (n, 4): x0, y0, x1, y1
    start: IntArray  # the edges of slice k are start[k]:start[k + 1]


@kernel()
def find_crossings(edges_mm: FloatArray, y_mm: FloatArray) -> tuple[IntArray, FloatArray]:
    """Intersect one slice's edges (n, 4) with the ascending scanlines `y_mm`.

    Return `start` and `x_mm`: line j alternately enters and exits at `x_mm[start[j]:start[j + 1]]`.
    """
    first = np.zeros(len(edges_mm), np.int64)
    last = np.zeros(len(edges_mm), np.int64)
    start = np.zeros(len(y_mm) + 1, np.int64)
    line = 0
    for e in range(len(edges_mm)):
        # Consecutive edges are close, so a linear search from the last line beats a binary one.
        low, high = min(edges_mm[e, 1], edges_mm[e, 3]), max(edges_mm[e, 1], edges_mm[e, 3])
        while line > 0 and y_mm[line - 1] >= low:
            line -= 1
        while line < len(y_mm) and y_mm[line] < low:
            line += 1
        first[e] = line
        while line < len(y_mm) and y_mm[line] < high:
            line += 1
            start[line] += 1
        last[e] = line
    end = np.zeros(len(y_mm), np.int64)
    for j in range(len(y_mm)):
        start[j + 1] += start[j]
        end[j] = start[j]
    x_mm = np.empty(start[-1])
    for e in range(len(edges_mm)):
        x0, y0, x1, y1 = edges_mm[e, 0], edges_mm[e, 1], edges_mm[e, 2], edges_mm[e, 3]
        for j in range(first[e], last[e]):
            x = x0 + (y_mm[j] - y0) * (x1 - x0) / (y1 - y0)
            index = end[j]
            while index > start[j] and x_mm[index - 1] > x:
                x_mm[index] = x_mm[index - 1]
                index -= 1
            x_mm[index] = x
            end[j] += 1
    return start, x_mm


@helper
def compute_scanlines(edges_mm: FloatArray, step_mm: float, min_count: int) -> tuple[FloatArray, float]:
    """Return the centre lines of at least `min_count` equal strips that span a slice, and their height in mm."""
    low, high = np.inf, -np.inf
    for e in range(len(edges_mm)):
        low, high = min(low, edges_mm[e, 1]), max(high, edges_mm[e, 1])
    y_mm = np.empty(max(min_count, int((high - low) / step_mm) + 1))
    height_mm = (high - low) / len(y_mm)
    for j in range(len(y_mm)):
        y_mm[j] = low + (j + 0.5) * height_mm
    return y_mm, height_mm


@kernel()
def add_moments(edges: Edges, out: FloatArray) -> None:
    """Add each slice's area (mm²) and its first moments in x and y (mm³) to `out` (slices, 3)."""
    for k in range(len(out)):
        edges_mm = edges.xy_mm[edges.start[k] : edges.start[k + 1]]
        y_mm, height_mm = compute_scanlines(edges_mm, 0.25, 256)
        start, x_mm = find_crossings(edges_mm, y_mm)
        for j in range(len(y_mm)):
            for r in range(start[j], start[j + 1], 2):
                area = (x_mm[r + 1] - x_mm[r]) * height_mm
                out[k, 0] += area
                out[k, 1] += area * (x_mm[r + 1] + x_mm[r]) / 2
                out[k, 2] += area * y_mm[j]


@kernel()
def fill_mask(edges_mm: FloatArray, x_mm: FloatArray, y_mm: FloatArray, out: Mask) -> None:
    """Set `out` (y, x) to True at each pixel whose centre is inside the contours `edges_mm` (n, 4)."""
    start, crossings_mm = find_crossings(edges_mm, y_mm)
    for j in range(len(y_mm)):
        for r in range(start[j], start[j + 1], 2):
            row = out[j, search_sorted(x_mm, crossings_mm[r]) : search_sorted(x_mm, crossings_mm[r + 1])]
            for i in range(len(row)):
                row[i] = True


@helper
def search_sorted(axis_mm: FloatArray, position_mm: float) -> int:
    """Return `np.searchsorted(axis_mm, position_mm)`, which Numba compiles ten times more slowly."""
    low, high = 0, len(axis_mm)
    while low < high:
        middle = (low + high) >> 1
        if axis_mm[middle] < position_mm:
            low = middle + 1
        else:
            high = middle
    return low
