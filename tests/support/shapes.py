"""Analytic shapes, contoured as a planning system would."""

import numpy as np

from kbp_core.geometry.shape import Shape


def make_circle(x, y, radius, points=180):
    angles = np.linspace(0, 2 * np.pi, points, endpoint=False)
    return np.column_stack([x + radius * np.cos(angles), y + radius * np.sin(angles)])


def make_rectangle(x0, x1, y0, y1):
    return np.array([[x0, y0], [x1, y0], [x1, y1], [x0, y1]], float)


def make_slices(step, offset=0.0):
    """Return slice positions from about -120 to 120 mm. `step` is a spacing in mm, or "uneven"."""
    steps = np.resize([1.0, 3.0, 2.5, 1.5, 3.0, 2.0] if step == "uneven" else [step], 240)
    heights = np.cumsum(steps) - 120.0 + offset
    return heights[heights < 120]


def make_sphere(centre, radius, heights):
    squares = radius**2 - (heights - centre[2]) ** 2
    return Shape.from_slices(
        heights, [[make_circle(*centre[:2], np.sqrt(s))] if s > 1e-6 else [] for s in squares]
    )


def make_prism(rings, bottom, top, heights):
    return Shape.from_slices(heights, [rings if bottom < z < top else [] for z in heights])
