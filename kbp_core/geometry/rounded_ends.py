"""Ends at which a shape's area falls as a square root, as at the side of a cylinder that lies in the slices.

Such an end is so blunt that neither a half-slice cap nor a parabola in area locates it: on 3 mm slices, either
loses up to 5 % of a 24 mm cylinder. The squared area, however, is a parabola in z.
"""

from typing import NamedTuple

import numpy as np

from kbp_core.geometry.grid import FloatArray

SLICE_COUNT = 4  # three determine the parabola, and the fourth tests it
_MAX_RESIDUAL = 0.01  # of the end slice's area
_MAX_RESIDUAL_RATIO = 0.2  # to that of a parabola in area
_MAX_TIP_STEPS = 1.1  # the next slice has no contour


class RoundedEnd(NamedTuple):
    """The area near an end, by the offset in mm outwards from the end slice."""

    coefficients: FloatArray  # of the squared area, highest power first
    tip_mm: float  # the offset at which the shape closes
    extra_volume_mm3: float  # compared with the slabs

    def compute_area_mm2(self, offsets_mm: FloatArray) -> FloatArray:
        return np.sqrt(np.maximum(np.polyval(self.coefficients, offsets_mm), 0))


def fit_rounded_end(z_mm: FloatArray, area_mm2: FloatArray, half_mm: float) -> RoundedEnd | None:
    """Fit contiguous slices, ordered from the end inwards, whose end slab extends `half_mm` outwards.

    Return None unless the fit predicts a further slice's area much better than a parabola in area does.
    """
    if len(z_mm) < SLICE_COUNT or not 0 < area_mm2[0] < area_mm2[1]:
        return None
    offsets_mm, area_mm2 = -np.abs(z_mm[:SLICE_COUNT] - z_mm[0]), area_mm2[:SLICE_COUNT]
    squared, plain = np.linalg.solve(np.vander(offsets_mm[:3]), np.c_[area_mm2[:3] ** 2, area_mm2[:3]]).T
    end = RoundedEnd(squared, 0.0, 0.0)
    residual_mm2 = abs(end.compute_area_mm2(offsets_mm)[3] - area_mm2[3])
    plain_residual_mm2 = abs(np.polyval(plain, offsets_mm[3]) - area_mm2[3])
    a, b, c = squared
    if a >= 0 or residual_mm2 > min(_MAX_RESIDUAL * area_mm2[0], _MAX_RESIDUAL_RATIO * plain_residual_mm2):
        return None
    tip_mm = float(2 * c / (np.sqrt(b * b - 4 * a * c) - b))
    if tip_mm > _MAX_TIP_STEPS * 2 * half_mm:
        return None
    tip_mm = min(tip_mm, 2 * half_mm)
    # Only the two outermost slabs are replaced, so that the two ends of a short shape share none.
    faces_mm = np.r_[half_mm, (offsets_mm[:2] + offsets_mm[1:3]) / 2]
    samples_mm = np.linspace(faces_mm[-1], tip_mm, 200)
    volume_mm3 = np.trapezoid(end.compute_area_mm2(samples_mm), samples_mm)
    return RoundedEnd(squared, tip_mm, float(volume_mm3 + area_mm2[:2] @ np.diff(faces_mm)))
