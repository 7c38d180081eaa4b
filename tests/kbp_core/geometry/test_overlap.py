import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.integrate import quad

from kbp_core.geometry.distance import compute_signed_distance_mm
from kbp_core.geometry.grid import Grid
from kbp_core.geometry.overlap import compute_overlap_curve
from tests.support.shapes import make_circle, make_prism, make_rectangle, make_slices, make_sphere

DISTANCES = np.arange(26.0)


def compute_lens_volume(a, b, distance):
    if distance >= a + b:
        return 0.0
    return (
        np.pi
        * (a + b - distance) ** 2
        * (distance**2 + 2 * distance * (a + b) - 3 * (a - b) ** 2)
        / (12 * distance)
    )


def compute_lens_area(a, b, distance):
    if distance >= a + b:
        return 0.0
    if distance <= abs(a - b):
        return np.pi * min(a, b) ** 2
    alpha = np.arccos((distance**2 + a**2 - b**2) / (2 * distance * a))
    beta = np.arccos((distance**2 + b**2 - a**2) / (2 * distance * b))
    return a**2 * (alpha - np.sin(2 * alpha) / 2) + b**2 * (beta - np.sin(2 * beta) / 2)


def compute_relative_errors(step, offset, bladder_centre):
    """Return the maximum relative errors of OV and its slopes: spherical PTV and bladder, cylindrical rectum."""
    heights = make_slices(step, offset)
    ptv = make_sphere((0, 0, 0), 32, heights)
    rectum = make_prism([make_circle(0, 40, 15)], -65, 65, heights)
    length = rectum.top_mm[-1] - rectum.bottom_mm[0]
    exact_rectum = np.array(
        [
            quad(lambda z, r=r: compute_lens_area(np.sqrt(r**2 - z**2), 15, 40), -r, r)[0]
            for r in 32 + DISTANCES
        ]
    ) / (np.pi * 15**2 * length)
    distance = np.linalg.norm(bladder_centre)
    exact_bladder = np.array([compute_lens_volume(32 + x, 38, distance) for x in DISTANCES]) / (
        4 / 3 * np.pi * 38**3
    )
    actual_rectum = compute_overlap_curve(rectum, ptv, DISTANCES)
    actual_bladder = compute_overlap_curve(make_sphere(bladder_centre, 38, heights), ptv, DISTANCES)
    ratio = actual_rectum / actual_bladder / (exact_rectum / exact_bladder)
    slopes = np.diff([actual_rectum, actual_bladder]) / np.diff([exact_rectum, exact_bladder])
    return np.abs(ratio - 1).max(), np.abs(slopes - 1).max()


@pytest.mark.parametrize("step", [1, 2, 3, "uneven"])
@pytest.mark.parametrize("offset", [0.0, 0.7, 1.5, 2.3])
@pytest.mark.parametrize("bladder_centre", [(0, 0, 58), (3, -30, 49)])
def test_overlap_ratios_and_slopes_match_analytic_shapes(step, offset, bladder_centre):
    ratio_error, slope_error = compute_relative_errors(step, offset, bladder_centre)
    assert ratio_error < 0.03
    assert slope_error < 0.05


@pytest.mark.parametrize("axis", ["y", "z"])
def test_an_organ_that_only_touches_the_target_has_no_overlap_and_its_full_first_slope(axis):
    heights = make_slices(2, 1)
    target = make_prism([make_rectangle(-40, 40, -40, 0)], -40, 0, heights)
    organ = (
        make_prism([make_rectangle(-30, 30, 0, 50)], -36, -4, heights)
        if axis == "y"
        else make_prism([make_rectangle(-30, 30, -36, -4)], 0, 50, heights)
    )
    assert compute_overlap_curve(organ, target, [0, 1, 10]) == pytest.approx(
        [0, 1 / 50, 10 / 50], abs=5e-4, rel=0.01
    )


@given(st.tuples(*[st.floats(-20, 20)] * 3), st.floats(12, 35), st.sampled_from([1, 2, 3, "uneven"]))
def test_distances_to_a_sphere_are_sub_voxel(centre, radius, step):
    grid = Grid.from_bounds(np.full(3, -60.0), np.full(3, 60.0), 4.3)
    exact = np.linalg.norm(grid.get_points_mm(np.arange(np.prod(grid.shape))) - centre, axis=1) - radius
    actual = compute_signed_distance_mm(make_sphere(centre, radius, make_slices(step)), grid, 20).ravel()
    tolerance_mm = 0.25 if step in (1, 2) else 3 / 8  # an eighth of the widest slice spacing, from 2 mm up
    assert np.abs(actual - exact)[(exact > -5) & (exact < 20)].max() < tolerance_mm


def test_distances_preserve_a_gap_between_slices():
    heights = make_slices(3)
    shape = type(make_sphere((0, 0, 0), 5, heights)).from_slices(
        heights, [[make_circle(0, 0, 20)] if 5 < abs(z) < 20 else [] for z in heights]
    )
    line = Grid(np.zeros(1), np.zeros(1), np.array([0.0, 3.0, 9.0]))
    assert compute_signed_distance_mm(shape, line, 10).ravel() == pytest.approx([4.5, 1.5, -4.5], abs=0.01)
