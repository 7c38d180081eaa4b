"""Products with the rows of an influence matrix. Rows are float32, for speed, and sums are float64."""

import numpy as np

from kbp_core.geometry.grid import FloatArray, IntArray
from kbp_core.jit import kernel

_VECTORISE = {"reassoc", "contract"}


@kernel(fastmath=_VECTORISE)
def compute_row_doses(matrix: FloatArray, rows: IntArray, fluence: FloatArray) -> FloatArray:
    """Return matrix[rows] @ fluence, as float64."""
    count, width = len(rows), matrix.shape[1]
    doses = np.empty(count)
    for first in range(0, count, 4):  # four rows share each load of the fluence
        i, j, k = min(first + 1, count - 1), min(first + 2, count - 1), min(first + 3, count - 1)
        row_a, row_b, row_c, row_d = matrix[rows[first]], matrix[rows[i]], matrix[rows[j]], matrix[rows[k]]
        a = b = c = d = 0.0
        for column in range(width):
            a += row_a[column] * fluence[column]
            b += row_b[column] * fluence[column]
            c += row_c[column] * fluence[column]
            d += row_d[column] * fluence[column]
        doses[first], doses[i], doses[j], doses[k] = a, b, c, d
    return doses


@kernel(fastmath=_VECTORISE)
def add_rows(total: FloatArray, matrix: FloatArray, rows: IntArray, factors: FloatArray) -> None:
    """Add factors @ matrix[rows] to the start of `total`."""
    count, width = len(rows), matrix.shape[1]
    for i in range(0, count - 3, 4):
        row_a, row_b = matrix[rows[i]], matrix[rows[i + 1]]
        row_c, row_d = matrix[rows[i + 2]], matrix[rows[i + 3]]
        a, b, c, d = factors[i], factors[i + 1], factors[i + 2], factors[i + 3]
        for column in range(width):
            total[column] += a * row_a[column] + b * row_b[column] + c * row_c[column] + d * row_d[column]
    for i in range(count - count % 4, count):
        for column in range(width):
            total[column] += factors[i] * matrix[rows[i], column]


@kernel(fastmath=_VECTORISE)
def sum_squared_doses(matrix: FloatArray, rows: IntArray, fluences: FloatArray) -> FloatArray:
    """Return the sum of (matrix[rows] @ fluence) ** 2 over the float32 `fluences` (a multiple of 4, beamlets)."""
    sums = np.zeros(len(rows))
    for i in range(0, len(rows), 2):
        j = min(i + 1, len(rows) - 1)
        row_i, row_j = matrix[rows[i]], matrix[rows[j]]
        sum_i = sum_j = 0.0
        for k in range(0, len(fluences), 4):
            p, q, r, s = fluences[k], fluences[k + 1], fluences[k + 2], fluences[k + 3]
            a = b = c = d = e = f = g = h = np.float32(0)
            for column in range(len(row_i)):
                u, v = row_i[column], row_j[column]
                a, b, c, d = a + u * p[column], b + u * q[column], c + u * r[column], d + u * s[column]
                e, f, g, h = e + v * p[column], f + v * q[column], g + v * r[column], h + v * s[column]
            sum_i += float(a * a + b * b + c * c + d * d)
            sum_j += float(e * e + f * f + g * g + h * h)
        sums[i], sums[j] = sum_i, sum_j
    return sums


@kernel()
def gather_scaled_rows(
    matrix: FloatArray, rows: IntArray, scales: FloatArray, columns: IntArray, out: FloatArray
) -> None:
    """Write scales[:, None] * matrix[rows][:, columns] to the top left of `out`."""
    for i in range(len(rows)):
        row, destination, scale = matrix[rows[i]], out[i], scales[i]
        for j in range(len(columns)):
            destination[j] = scale * row[np.uint64(columns[j])]
