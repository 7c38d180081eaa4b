"""Geometry of the slice viewer, DVH interpolation, and message serialisation."""

import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PyQt5.QtGui import QColor

from kbp_core.geometry.grid import Grid
from kbp_core.geometry.shape import Shape
from kbp_plugin.gui import serialization
from kbp_plugin.gui.presenters import pack_contours
from kbp_plugin.gui.sections import slice_contours
from kbp_plugin.gui.slices import SliceViewer
from kbp_plugin.gui.view_models import CaseView, ImageData, SampledDoses, TradeoffView

GRID = Grid.from_bounds(np.full(3, -60.0), np.full(3, 60.0), np.array([1, 1.5, 2]))
Z, Y, X = np.meshgrid(*GRID.axes_mm[::-1], indexing="ij")
CENTRE_MM = np.array([10.0, -6.0, 4.0])


RADIUS_MM = np.sqrt((X - 10) ** 2 + (Y + 6) ** 2 + (Z - 4) ** 2)
HOLLOW_BALL, EMPTY, SPLIT_BALL = range(3)
FIELDS = np.abs(RADIUS_MM - 30) - 10, np.ones(GRID.shape), np.where(np.abs(Z) < 5, 1, RADIUS_MM - 30)
CONTOURS = pack_contours([Shape.from_field(GRID, field) for field in FIELDS])


@given(axis=st.integers(0, 2), offset_mm=st.floats(-12, 12))
def test_a_hollow_ball_is_cut_in_two_closed_circles(axis, offset_mm):
    segments_mm = slice_contours(CONTOURS, axis, CENTRE_MM[axis] + offset_mm)[HOLLOW_BALL]
    assert not (np.unique(segments_mm.reshape(-1, 2), axis=0, return_counts=True)[1] % 2).any()
    radii_mm = np.linalg.norm(segments_mm - np.delete(CENTRE_MM, axis), axis=2)
    lengths_mm = np.linalg.norm(segments_mm[:, 1] - segments_mm[:, 0], axis=1)
    for is_on_circle, ball_mm in ((radii_mm[:, 0] < 28, 20), (radii_mm[:, 0] >= 28, 40)):
        expected_mm = np.sqrt(ball_mm**2 - offset_mm**2)
        assert np.abs(radii_mm[is_on_circle] - expected_mm).max() < 1.6
        assert lengths_mm[is_on_circle].sum() == pytest.approx(2 * np.pi * expected_mm, rel=0.06)


def test_a_gap_between_slices_is_preserved():
    z_mm = slice_contours(CONTOURS, 0, 10)[SPLIT_BALL][..., 1]
    assert (z_mm[z_mm < 0].max(), z_mm[z_mm > 0].min()) == pytest.approx((-5, 5), abs=0.01)
    assert (z_mm.prod(axis=1) > 0).all()
    assert list(slice_contours(CONTOURS, 2, 0)) == [HOLLOW_BALL] and slice_contours(CONTOURS, 1, 100) == {}


@pytest.mark.parametrize(("axis", "right", "down"), [(2, True, False), (1, True, False), (0, False, False)])
def test_the_patients_left_front_and_head_match_the_orientation_labels(qtbot, axis, right, down):
    bone = (np.abs(X - 30) < 9) & (np.abs(Y + 30) < 9) & (np.abs(Z - 30) < 9)
    slices = SliceViewer()
    qtbot.addWidget(slices)
    slices.resize(900, 500)
    slices.set_case(
        CaseView("", ImageData(list(GRID.axes_mm), np.int16(1000) * bone - np.int16(300)), {}, {}),
        None,
        frozenset(),
    )
    slices.set_position(np.array([30.0, -30, 30]))
    slices.grab()
    plane = slices.planes[axis]
    image, quarter = plane.grab().toImage(), min(plane.width(), plane.height()) // 4
    for is_right, is_down in ((True, True), (True, False), (False, True), (False, False)):
        x = plane.width() // 2 + (quarter if is_right else -quarter) + 6
        y = plane.height() // 2 + (quarter if is_down else -quarter) + 6
        assert (QColor(image.pixel(x, y)).red() > 200) == ((is_right, is_down) == (right, down))


def test_the_slider_interpolates_doses_voxel_by_voxel():
    plans = TradeoffView([0.2, 0.6], {}, [SampledDoses("Rectum", "red", np.array([[0.0, 40], [40, 0]]))])
    assert plans.interpolate_dvhs(0.4)[0].x[1:] == pytest.approx(20)
    assert plans.interpolate_dvhs(0.3)[0].x[[1, -1]] == pytest.approx([10, 30])
    assert plans.interpolate_dvhs(1)[0].x[-1] == 40


def test_messages_round_trip_and_truncated_ones_are_dropped():
    stream, values = io.BytesIO(), np.arange(24, dtype=np.int16).reshape(2, 3, 4).T
    serialization.write_message(
        stream, {"value": ImageData([np.empty(0), np.array([0.1])], values), "name": "Zoë\n"}
    )
    message = serialization.read_message(io.BytesIO(stream.getvalue()))
    assert np.array_equal(message["value"].values, values) and message["name"] == "Zoë\n"
    assert serialization.read_message(io.BytesIO(stream.getvalue()[:-1])) is None
