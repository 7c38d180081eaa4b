import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kbp_core.geometry.derive import combine_shapes, expand_shape
from kbp_core.geometry.grid import Grid, Image
from kbp_core.geometry.shape import Shape
from kbp_core.geometry.smooth_mask import create_smooth_shape
from tests.support.shapes import make_circle, make_prism, make_rectangle, make_slices, make_sphere

KEYHOLE = np.array(
    [[0, 0], [30, 0], [30, 30], [0, 30], [0, 0], [10, 10], [10, 20], [20, 20], [20, 10], [10, 10]], float
)


@pytest.mark.parametrize("rings", [[make_rectangle(0, 30, 0, 30), make_rectangle(10, 20, 10, 20)], [KEYHOLE]])
def test_holes_stay_empty(rings):
    shape = make_prism(rings, 0, 10, make_slices(2, 1))
    assert shape.volume_cc == pytest.approx(8.0, rel=2e-3)
    assert combine_shapes(shape, "intersection", shape).volume_cc == pytest.approx(8.0, rel=2e-3)
    line = Grid(np.array([5.0, 15.0, 25.0]), np.array([15.0]), np.array([5.0]))
    assert shape.rasterize(line).ravel().tolist() == [True, False, True]


@given(st.integers(0, 10_000), st.floats(0, 1))
def test_mask_round_trips_through_contours(seed, density):
    grid = Grid(np.arange(9) * 0.98, np.arange(7) * 1.5 - 40, np.array([0, 1, 4, 6.5, 7.5]))
    mask = np.random.default_rng(seed).random(grid.shape) < density
    assert (Shape.from_mask(grid, mask).rasterize(grid) == mask).all()


def test_a_small_mask_keeps_the_volume_of_its_voxels():
    grid = Grid.from_bounds(np.zeros(3), np.full(3, 30.0), 3)
    mask = np.zeros(grid.shape, bool)
    mask[2:8, 3:5, 4:7] = True
    shape = Shape.from_mask(grid, mask)
    assert shape.volume_cc == pytest.approx(36 * 0.027, rel=0.005)
    assert shape.centre_mm == pytest.approx([15, 10.5, 13.5], abs=0.01)


@pytest.mark.parametrize("step", [1, 3, "uneven"])
@pytest.mark.parametrize("margin", [-5, 15])
def test_a_margin_around_a_sphere_is_a_sphere(step, margin):
    expanded = expand_shape(make_sphere((5, -3, 1), 25, make_slices(step)), margin)
    assert expanded.volume_cc == pytest.approx(4 / 3 * np.pi * (25 + margin) ** 3 / 1000, rel=0.01)


@given(st.floats(0, 45), st.floats(-25, 25))
def test_set_operation_volumes_are_consistent_on_different_slices(x, z):
    a, b = (
        make_sphere((0, 0, 0), 20, make_slices(3)),
        make_prism([make_circle(x, 0, 15)], z - 9, z + 9, make_slices(2, 0.4)),
    )
    intersection_cc = combine_shapes(a, "intersection", b).volume_cc
    assert combine_shapes(a, "difference", b).volume_cc == pytest.approx(
        a.volume_cc - intersection_cc, rel=2e-3
    )
    assert combine_shapes(a, "union", b).volume_cc == pytest.approx(
        a.volume_cc + b.volume_cc - intersection_cc, rel=2e-3
    )


def test_resampling_is_exact_for_a_linear_field():
    def evaluate_field(grid):
        return (grid.get_points_mm(np.arange(np.prod(grid.shape))) @ [1, -2, 3]).reshape(grid.shape)

    source = Grid(np.arange(5.0), np.arange(6.0), np.array([0, 1, 4, 6.0]))
    target = Grid.from_bounds(np.full(3, 0.2), np.full(3, 4.0), 0.7)
    assert Image(source, evaluate_field(source)).resample(target).values == pytest.approx(
        evaluate_field(target), abs=1e-5
    )


@given(st.floats(-60, 60), st.floats(-40, 40))
def test_cropped_mask_matches_full_mask(x, z):
    grid = Grid.from_bounds(np.full(3, -30.0), np.full(3, 30.0), np.array([2, 2.5, 3]))
    for shape in (
        make_prism([make_rectangle(x, x + 10, -5, 40)], z, z + 9, make_slices(3)),
        Shape.from_slices(grid.z_mm, []),
    ):
        box, mask = shape.rasterize_cropped(grid)
        full_mask = np.zeros(grid.shape, bool)
        full_mask[box] = mask
        assert (full_mask == shape.rasterize(grid)).all()


@given(st.floats(-2, 8), st.floats(0, 4))
def test_resampling_outside_the_grid_uses_edge_values(start, length):
    source = Grid(np.arange(5.0), np.arange(6.0), np.arange(4.0))
    target = Grid(source.x_mm, np.linspace(start, start + length, 3), np.array([1.5]))
    values = np.broadcast_to(source.y_mm[:, None] ** 2, source.shape)
    expected = np.interp(target.y_mm, source.y_mm, source.y_mm**2)
    assert Image(source, values).resample(target).values[0, :, 2] == pytest.approx(expected, abs=1e-5)


def test_smooth_shape_keeps_the_voxels_and_loses_their_steps():
    grid = Grid.from_bounds(np.full(3, -30.0), np.full(3, 30.0), 1.5)
    mask = make_prism([make_circle(0.3, 0.4, 20)], -9, 9, grid.z_mm).rasterize(grid)
    shape = create_smooth_shape(grid, mask)
    assert np.array_equal(shape.rasterize(grid), mask)
    smooth_mm, stepped_mm = (
        np.std(np.linalg.norm(s.contours[0][0] - [0.3, 0.4], axis=1))
        for s in (shape, Shape.from_mask(grid, mask))
    )
    assert smooth_mm < 0.6 * stepped_mm
    mask[:] = False
    mask[:, 5, 5:30] = True  # one voxel thick
    assert create_smooth_shape(grid, mask).volume_cc == pytest.approx(mask.sum() * 1.5**3 / 1000, rel=0.01)


def test_a_contour_of_zero_area_is_ignored_in_a_union():
    square, line = make_rectangle(0, 10, 0, 10), np.array([[20.0, 0], [21, 0], [22, 0]])
    shape = Shape.from_slices(np.array([0.0, 5]), [[square, line], [square]])
    assert combine_shapes(shape, "union", shape).volume_cc == pytest.approx(1, rel=0.01)
