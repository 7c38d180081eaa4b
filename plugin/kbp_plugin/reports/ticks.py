"""The tick positions of an axis, for reports and the panel."""

import math

import numpy as np

from kbp_core.geometry.grid import FloatArray


def compute_ticks(low: float, high: float, max_count: float) -> FloatArray:
    """Return about `max_count` ticks or fewer, at multiples of 1, 2 or 5 times a power of ten."""
    min_step = (high - low) / max(max_count, 2)
    step = next(
        s for s in np.array([1, 2, 5, 10]) * 10.0 ** math.floor(math.log10(min_step)) if s >= min_step
    )
    return step * np.arange(math.ceil(low / step), math.floor(high / step + 1e-9) + 1)
