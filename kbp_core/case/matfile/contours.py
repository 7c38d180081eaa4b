"""A structure's contours, stored in addition to the voxels that matRad uses.

Margins and rings that are derived from the voxels differ from those of the contours. A plan that is read back
would then be judged, and inverted, under other limits than it was made with.
"""

from itertools import pairwise
from typing import Any

import numpy as np

from kbp_core import limits
from kbp_core.geometry.grid import Grid, Mask
from kbp_core.geometry.shape import Shape
from kbp_core.matio.values import get_array, get_fields, get_number, get_numbers

CONTOURS_FIELD = "kbpContours"  # of `cst{i,5}`
_VERSION = 1


def build_contour_field(shape: Shape) -> dict[str, Any]:
    """Return the field of `cst{i,5}` that holds `shape`, or no field if it is empty."""
    if not shape:
        return {}
    rings = [ring for slice_rings in shape.contours for ring in slice_rings]
    record = {
        "version": _VERSION,
        "slabsMm": np.column_stack([shape.z_mm, shape.bottom_mm, shape.top_mm]),
        "ringCounts": np.array([len(slice_rings) for slice_rings in shape.contours], float),
        "pointCounts": np.array([len(ring) for ring in rings], float),
        "pointsMm": np.concatenate(rings, dtype=float),
    }
    return {CONTOURS_FIELD: record}


def load_contour_field(properties: Any) -> dict[str, Any]:
    """Load the contours' field of `cst{i,5}` into memory, so that it outlives the open file."""
    record = get_fields(get_fields(properties).get(CONTOURS_FIELD))
    return {CONTOURS_FIELD: {name: get_array(value) for name, value in record.items()}}


def read_shape(properties: dict[str, Any], grid: Grid, mask: Mask) -> Shape:
    """Return the contours in `properties` (`cst{i,5}`) if their voxels are `mask`, or else the shape of `mask`.

    So a structure that was edited or resampled in matRad is read from its voxels.
    """
    shape = _parse_record(properties[CONTOURS_FIELD])
    if shape and np.array_equal(shape.rasterize(grid), mask):
        return shape
    return Shape.from_mask(grid, mask)


def _parse_record(record: dict[str, Any]) -> Shape | None:
    """Return the shape in `record`, or None if the record is absent or invalid."""
    slabs_mm, points_mm = (get_array(record.get(name)).astype(float) for name in ("slabsMm", "pointsMm"))
    ring_counts, point_counts = (get_numbers(record.get(name)) for name in ("ringCounts", "pointCounts"))
    if not (
        get_number(record.get("version")) == _VERSION
        and slabs_mm.shape == (len(ring_counts), 3)
        and points_mm.shape == (point_counts.sum(), 2)
        and ring_counts.sum() == len(point_counts) <= limits.CONTOURS.maximum
        and np.isin(ring_counts, np.arange(1, limits.SLICE_CONTOURS.maximum + 1)).all()
        and ((point_counts >= 3) & (point_counts == np.floor(point_counts))).all()
        and all((np.abs(values) <= limits.DISTANCE_MM.maximum).all() for values in (slabs_mm, points_mm))
        and (np.diff(slabs_mm, axis=0) > 0).all()
        and (slabs_mm[:, 1] < slabs_mm[:, 2]).all()
    ):
        return None
    rings = np.split(np.ascontiguousarray(points_mm), np.cumsum(point_counts, dtype=int)[:-1])
    contours = [rings[start:stop] for start, stop in pairwise([0, *np.cumsum(ring_counts, dtype=int)])]
    z_mm, bottom_mm, top_mm = np.ascontiguousarray(slabs_mm.T)
    return Shape(z_mm, bottom_mm, top_mm, contours)
