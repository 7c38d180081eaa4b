"""Bulk parsing of Contour Data, of which a structure set holds millions of decimal numbers."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from kbp_core.geometry.grid import FloatArray
from kbp_core.jit import kernel

_SEPARATOR, _MINUS, _POINT, _ZERO = b"\\-.0"
_MAX_DIGITS = (
    15  # the digits and the power of ten are then exact doubles, so one division rounds as `float` does
)


def parse_points_mm(texts: Sequence[bytes], point_count: int) -> FloatArray:
    """Parse the (x, y) of all `point_count` points in `texts`, as (n, 2). Raises `ValueError` as `float` does."""
    text = b"\\".join([*texts, b""])
    _parse_decimals(np.frombuffer(text, np.uint8), values := np.full(3 * point_count, np.nan))
    points_mm = np.column_stack([values[0::3], values[1::3]])
    if len(indices := np.flatnonzero(np.isnan(points_mm))):
        numbers = text.split(b"\\")
        points_mm.flat[indices] = [float(numbers[index]) for index in (indices + indices // 2).tolist()]
    return points_mm


@kernel()
def _parse_decimals(text: NDArray[np.uint8], out: FloatArray) -> None:
    """Parse the numbers, each followed by a separator, into `out`. Skip those in another form than -12.345."""
    count = start = digit_count = 0
    digits, point_index, is_plain = 0, -1, True
    for index in range(len(text)):
        character = np.int64(text[index])
        if _ZERO <= character <= _ZERO + 9:
            digits, digit_count = 10 * digits + int(character) - _ZERO, digit_count + 1
        elif character == _SEPARATOR:
            if is_plain and 0 < digit_count <= _MAX_DIGITS and count < len(out):
                divisor = -1.0 if text[start] == _MINUS else 1.0
                for _ in range(index - 1 - point_index if point_index >= 0 else 0):
                    divisor *= 10
                out[count] = digits / divisor
            count, start, digit_count = count + 1, index + 1, 0
            digits, point_index, is_plain = 0, -1, True
        elif character == _POINT and point_index < 0:
            point_index = index
        elif character != _MINUS or index > start:
            is_plain = False
