"""Derived shapes: margins, unions, intersections and differences."""

from collections.abc import Sequence
from functools import reduce
from typing import Literal

import numpy as np
import shapely

from kbp_core.geometry.distance import compute_signed_distance_mm
from kbp_core.geometry.grid import FloatArray, Grid
from kbp_core.geometry.shape import Shape

_FACE_TOLERANCE_MM = 0.02  # slab faces this close differ only by rounding, and are merged
_MIN_AREA_MM2 = 1e-6
_CRACK_MM = 0.4  # half the width of the widest gap that `merge_shapes` closes


def expand_shape(shape: Shape, margin_mm: float) -> Shape:
    """Expand a shape by an isotropic margin.

    Parameters
    ----------
    shape
        The shape to expand. An empty one is returned unchanged.
    margin_mm
        The margin. A negative value contracts the shape.

    Returns
    -------
    Shape
        The result, on the slices of `shape` and on added slices beyond them.
    """
    if not shape or margin_mm == 0:
        return shape
    step_mm = max(1.0, float(np.max((shape.high_mm - shape.low_mm)[:2] + 2 * margin_mm)) / 128)
    max_distance_mm = abs(margin_mm) + 2 * step_mm
    bounding_grid = Grid.from_bounds(shape.low_mm - max_distance_mm, shape.high_mm + max_distance_mm, step_mm)
    grid = Grid(bounding_grid.x_mm, bounding_grid.y_mm, _extend_slices_mm(shape, max_distance_mm))
    return Shape.from_field(grid, compute_signed_distance_mm(shape, grid, max_distance_mm), margin_mm)


def _extend_slices_mm(shape: Shape, max_distance_mm: float) -> FloatArray:
    """Return the shape's slice positions, continued through its gaps and `max_distance_mm` past each end."""
    thickness_mm = shape.top_mm - shape.bottom_mm
    parts = [shape.z_mm]
    for end, direction in ((0, -1), (-1, 1)):
        count = int(max_distance_mm / thickness_mm[end]) + 2
        parts.append(shape.z_mm[end] + direction * thickness_mm[end] * np.arange(1, count + 1))
    for k in np.flatnonzero(shape.bottom_mm[1:] - shape.top_mm[:-1] > _FACE_TOLERANCE_MM):
        count = max(round((shape.z_mm[k + 1] - shape.z_mm[k]) / thickness_mm[k]), 2)
        parts.append(np.linspace(shape.z_mm[k], shape.z_mm[k + 1], count + 1)[1:-1])
    return np.sort(np.concatenate(parts))


def combine_shapes(
    first: Shape, operation: Literal["union", "intersection", "difference"], second: Shape
) -> Shape:
    """Apply an exact set operation to two shapes, whose slices may differ.

    Parameters
    ----------
    first, second
        The operands.
    operation
        "union", "intersection", or "difference" (`first` minus `second`).

    Returns
    -------
    Shape
        The result, which may be empty.
    """
    faces_mm, middle_mm = _merge_slabs([first, second])
    contours: list[Sequence[FloatArray]] = []
    for first_slice, second_slice in zip(
        first.find_slices(middle_mm), second.find_slices(middle_mm), strict=True
    ):
        if first_slice >= 0 and second_slice >= 0:
            region = getattr(shapely, operation)(
                _build_region(first.contours[first_slice]), _build_region(second.contours[second_slice])
            )
            rings = shapely.get_rings(_extract_polygons(region))
            contours.append([shapely.get_coordinates(ring)[:-1] for ring in rings])
        elif first_slice >= 0 and operation != "intersection":
            contours.append(first.contours[first_slice])
        else:
            contours.append(
                second.contours[second_slice] if second_slice >= 0 and operation == "union" else []
            )
    return _stack_slabs(faces_mm, contours)


def merge_shapes(shapes: Sequence[Shape]) -> Shape:
    """Unite the parts of one organ.

    Parameters
    ----------
    shapes
        The parts, whose slices may differ.

    Returns
    -------
    Shape
        Their union, without the hairline cracks between adjacent contours, which would count as surface.
    """
    faces_mm, middle_mm = _merge_slabs(shapes)
    contours: list[Sequence[FloatArray]] = []
    for indices in zip(*(shape.find_slices(middle_mm) for shape in shapes), strict=True):
        parts = [shape.contours[k] for shape, k in zip(shapes, indices, strict=True) if k >= 0]
        if len(parts) < 2:
            contours.append(parts[0] if parts else [])
            continue
        region = shapely.union_all([_build_region(rings) for rings in parts])
        region = region.buffer(_CRACK_MM, join_style="mitre").buffer(-_CRACK_MM, join_style="mitre")
        contours.append(
            [shapely.get_coordinates(ring)[:-1] for ring in shapely.get_rings(_extract_polygons(region))]
        )
    return _stack_slabs(faces_mm, contours)


def _merge_slabs(shapes: Sequence[Shape]) -> tuple[FloatArray, FloatArray]:
    """Return the distinct slab faces of all `shapes` in ascending z, and the midpoints between them."""
    faces_mm = np.sort(np.concatenate([z_mm for shape in shapes for z_mm in (shape.bottom_mm, shape.top_mm)]))
    faces_mm = faces_mm[np.diff(faces_mm, prepend=-np.inf) > _FACE_TOLERANCE_MM]
    return faces_mm, (faces_mm[1:] + faces_mm[:-1]) / 2


def _stack_slabs(faces_mm: FloatArray, contours: Sequence[Sequence[FloatArray]]) -> Shape:
    middle_mm = (faces_mm[1:] + faces_mm[:-1]) / 2
    contoured = np.array([k for k, rings in enumerate(contours) if len(rings)], int)
    return Shape(
        middle_mm[contoured], faces_mm[contoured], faces_mm[contoured + 1], [contours[k] for k in contoured]
    )


def _build_region(rings: Sequence[FloatArray]) -> shapely.Geometry:
    """Build the even-odd region of one slice's `rings`, each (n, 2) in mm."""
    parts = [part for part in map(_build_ring_region, rings) if part]
    return reduce(shapely.symmetric_difference, parts) if parts else shapely.Polygon()


def _build_ring_region(ring_mm: FloatArray) -> shapely.Geometry:
    polygon = shapely.polygons(ring_mm)
    if polygon.area > _MIN_AREA_MM2 and polygon.is_valid:
        return polygon
    return shapely.MultiPolygon(_extract_polygons(shapely.make_valid(polygon)))


def _extract_polygons(geometry: shapely.Geometry) -> list[shapely.Polygon]:
    """Return the parts with an area, dropping the lines and slivers that keyholes and touching edges leave."""
    return [part for part in shapely.get_parts(shapely.get_parts(geometry)) if part.area > _MIN_AREA_MM2]
