"""Conversion of a structure's contours on one slice to rings for the even-odd rule."""

from collections.abc import Sequence

import numpy as np

from kbp_core.geometry import scanline
from kbp_core.geometry.grid import FloatArray

_MIN_NESTED_FRACTION = 0.9  # of a ring's area: a hole may extend slightly beyond its outer ring
_OVERLAP_TOLERANCE = 0.002  # of a ring's area: rounding makes neighbours overlap this much
_ROUNDING_MM = 0.02
_SCANLINE_FRACTIONS = (np.arange(64) + 0.5) / 64


def has_area(ring_mm: FloatArray) -> bool:
    """Return whether the points (n, 2) are not collinear."""
    (x0, y0), (x1, y1), (x2, y2) = ring_mm[:3].tolist()
    if abs((x1 - x0) * (y2 - y0) - (x2 - x0) * (y1 - y0)) > 1e-9:  # the first term of the sum usually decides
        return True
    x_mm, y_mm = (ring_mm[1:] - ring_mm[0]).T
    return bool(np.abs(x_mm[:-1] * y_mm[1:] - x_mm[1:] * y_mm[:-1]).sum() > 1e-9)


def normalize_rings(rings_mm: list[FloatArray], *, xor: bool) -> list[FloatArray]:
    """Remove duplicate rings and, unless `xor`, merge rings that overlap in part. A nested ring is a hole."""
    if len(rings_mm) < 2:
        return rings_mm
    boxes_mm = _compute_bounding_boxes(rings_mm)
    is_unique = np.zeros(len(rings_mm), bool)
    for k, ring_mm in enumerate(rings_mm):
        similar_indices = np.flatnonzero(
            is_unique & (np.abs(boxes_mm - boxes_mm[k]).max(axis=1) < _ROUNDING_MM)
        )
        is_unique[k] = not any(_is_same_ring(ring_mm, rings_mm[other]) for other in similar_indices)
    rings_mm = [rings_mm[k] for k in np.flatnonzero(is_unique)]
    if xor:
        return rings_mm
    depths, has_partial_overlap = compute_nesting(rings_mm)
    return _merge_rings(rings_mm, depths) if has_partial_overlap else rings_mm


def compute_nesting(rings_mm: Sequence[FloatArray]) -> tuple[list[int], bool]:
    """Return each ring's nesting depth, and whether any two rings overlap only in part."""
    boxes_mm = _compute_bounding_boxes(rings_mm)
    starts_before_end = np.logical_and.reduce(boxes_mm[:, None, :2] < boxes_mm[:, 2:], axis=2)
    boxes_overlap = starts_before_end & starts_before_end.T
    depths, has_partial_overlap = [0] * len(rings_mm), False
    if boxes_overlap.sum() <= len(rings_mm):
        return depths, has_partial_overlap
    order = np.argsort([-abs(e[:, 0] @ e[:, 3] - e[:, 2] @ e[:, 1]) for e in map(_build_edges, rings_mm)])
    for rank, small in enumerate(order):  # the largest first
        for large in order[:rank][boxes_overlap[small, order[:rank]]]:
            overlap_fraction = _compute_overlap_fraction(rings_mm[small], rings_mm[large])
            if overlap_fraction >= _MIN_NESTED_FRACTION:
                depths[small] = max(depths[small], depths[large] + 1)
            elif overlap_fraction > _OVERLAP_TOLERANCE:
                has_partial_overlap = True
    return depths, has_partial_overlap


def _compute_bounding_boxes(rings_mm: Sequence[FloatArray]) -> FloatArray:
    """Return (rings, 4) in mm: minimum x and y, then maximum x and y."""
    return np.array([[x.min(), y.min(), x.max(), y.max()] for x, y in (ring.T for ring in rings_mm)])


def _build_edges(ring_mm: FloatArray) -> FloatArray:
    return np.hstack([ring_mm, np.concatenate([ring_mm[1:], ring_mm[:1]])], dtype=np.float64)


def _is_same_ring(ring_mm: FloatArray, other_mm: FloatArray) -> bool:
    """Compare by area, since a duplicate may differ in its start point, direction or rounding."""
    return (
        min(_compute_overlap_fraction(ring_mm, other_mm), _compute_overlap_fraction(other_mm, ring_mm)) > 0.99
    )


def _compute_overlap_fraction(ring_mm: FloatArray, other_mm: FloatArray) -> float:
    """Return the fraction of the area of `ring_mm` inside `other_mm`, estimated along scanlines."""
    y_mm = ring_mm[:, 1].min() + _SCANLINE_FRACTIONS * np.ptp(ring_mm[:, 1])
    pair = _build_edges(ring_mm), _build_edges(other_mm)
    crossings_mm = (scanline.find_crossings(edges_mm, y_mm)[1] for edges_mm in (*pair, np.vstack(pair)))
    ring_length_mm, other_length_mm, xor_length_mm = (
        float((x_mm[1::2] - x_mm[::2]).sum()) for x_mm in crossings_mm
    )
    return (
        (ring_length_mm + other_length_mm - xor_length_mm) / (2 * ring_length_mm) if ring_length_mm else 0.0
    )


def _merge_rings(rings_mm: list[FloatArray], depths: list[int]) -> list[FloatArray]:
    import shapely

    # `make_valid` leaves line segments in keyhole contours, which the zero buffer removes.
    polygons = shapely.buffer(shapely.make_valid([shapely.Polygon(ring) for ring in rings_mm]), 0)
    region = shapely.Polygon()
    for depth in range(max(depths) + 1):
        layer = shapely.union_all(polygons[np.equal(depths, depth)])
        region = region.difference(layer) if depth % 2 else region.union(layer)
    return [shapely.get_coordinates(ring)[:-1] for ring in shapely.get_rings(shapely.get_parts(region))]
