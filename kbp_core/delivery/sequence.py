"""Leaf sequencing: a least-squares approximation of a fluence by a given number of segments."""

from typing import NamedTuple

import numpy as np

from kbp_core.geometry.grid import FloatArray, Mask

_LEVELS = np.geomspace(0.05, 1, 14)  # candidate weights, as fractions of the maximum residual


class Segment(NamedTuple):
    beam: int
    weight: float
    opening: Mask  # (rows, columns), with at most one run per row
    allowed: Mask  # where its leaves may open
    gain: float  # the reduction in the residual sum of squares


def sequence_segments(
    maps: FloatArray, usable: Mask, *, count: int, max_span: int, min_weight: float
) -> list[Segment]:
    """Sequence fluence `maps` (beams, rows, columns) greedily into at most `count` segments.

    Each segment is within `usable`, spans at most `max_span` columns and has at least `min_weight`. It is
    added to the beam where it reduces the residual most.
    """
    residual = maps.copy()
    windows = [_enumerate_windows(mask, max_span) for mask in usable]

    def fit_best_segment(beam: int) -> Segment:
        return max(
            (_fit_segment(beam, residual[beam], mask, min_weight) for mask in windows[beam]), key=_get_gain
        )

    segments_by_beam: list[list[Segment]] = [[] for _ in maps]
    candidates = [fit_best_segment(beam) for beam in range(len(maps))]
    for _ in range(count):
        best = max(candidates, key=_get_gain)
        if best.gain <= 0:
            break
        segments = segments_by_beam[best.beam]
        segments.append(best)
        residual[best.beam] -= best.weight * best.opening
        for index in [*range(len(segments))] * 2:  # two passes of coordinate descent
            old = segments[index]
            residual[best.beam] += old.weight * old.opening
            segments[index] = refitted = _fit_segment(
                best.beam, residual[best.beam], old.allowed, min_weight, old.weight
            )
            residual[best.beam] -= refitted.weight * refitted.opening
        candidates[best.beam] = fit_best_segment(best.beam)
    return [segment for segments in segments_by_beam for segment in segments if segment.opening.any()]


def _get_gain(segment: Segment) -> float:
    return segment.gain


def _enumerate_windows(usable: Mask, max_span: int) -> list[Mask]:
    """Return masks (rows, columns), each at most `max_span` columns wide, that together cover `usable`."""
    indices, columns = np.arange(usable.shape[1]), np.flatnonzero(usable.any(axis=0))
    if not len(columns):
        return [usable]
    excess_width = max(columns[-1] + 1 - columns[0] - max_span, 0)
    starts = columns[0] + np.unique(np.linspace(0, excess_width, 3 + excess_width // max_span).astype(int))
    return [usable & (indices >= first) & (indices < first + max_span) for first in starts]


def _fit_segment(
    beam: int, residual: FloatArray, allowed: Mask, min_weight: float, *extra_weights: float
) -> Segment:
    """Fit the one segment within `allowed` that best approximates `residual` (rows, columns)."""
    levels = np.maximum(np.r_[_LEVELS * residual.max(), extra_weights], min_weight)
    barrier = -np.abs(residual).sum() - 1
    scores = np.where(allowed, residual - levels[:, None, None] / 2, barrier)
    sums = np.concatenate([np.zeros((*scores.shape[:2], 1)), scores.cumsum(axis=2)], axis=2)
    run_scores = sums - np.minimum.accumulate(sums, axis=2)
    level = (levels * run_scores.max(axis=2).sum(axis=1)).argmax()
    stops, edges = run_scores[level].argmax(axis=1)[:, None], np.arange(sums.shape[2])
    starts = np.where(edges <= stops, sums[level], np.inf).argmin(axis=1)[:, None]
    opening = (edges[:-1] >= starts) & (edges[:-1] < stops)
    total, area = float(residual[opening].sum()), int(opening.sum())
    weight = max(total / max(area, 1), min_weight)
    return Segment(beam, weight, opening, allowed, weight * (2 * total - weight * area))
