"""One plane of the slice viewer: its mouse controls, and the beams and labels over its layers."""

import math
from typing import Any, NamedTuple

import numpy as np
from PyQt5.QtCore import QPointF, QRectF, QSizeF, Qt
from PyQt5.QtGui import QColor, QPainter
from PyQt5.QtWidgets import QWidget

from kbp_core.geometry.grid import FloatArray
from kbp_plugin.gui.drawing import (
    PixmapCache,
    create_pen,
    draw_readout,
    draw_segments,
    draw_tag,
    list_segments,
)
from kbp_plugin.gui.plane_layers import PlaneTransform, draw_dose_legend, draw_scene

# By the normal axis of a plane: its title, and the letters at its left, right, top and bottom.
_PLANES = {2: ("Axial", "RLAP"), 1: ("Coronal", "RLSI"), 0: ("Sagittal", "APSI")}
ARC_ENDS = ("start_deg", "stop_deg")
_BEAM_COLOUR = "#ffc526"
_MAX_Z_EXTENT_MM = 110  # shown above and below the target
_MAX_PEAK_DISTANCE_MM = 1.6  # from a plane that marks it
_MAX_LABELLED_BEAMS, _BEAM_RADIUS_MM = 12, 170
_WINDOW_HU_PER_PIXEL = 4
_Align = Qt.AlignmentFlag


class BeamOverlay(NamedTuple):
    """Beams about `centre_mm`, for a patient lying head first and supine.

    `arc_ends_deg` are the machine's angles of an arc that can be dragged. With `is_arc`, the beams sample an arc.
    """

    centre_mm: tuple[float, ...] = ()
    gantry_deg: tuple[float, ...] = ()
    arc_ends_deg: tuple[float, ...] = ()
    is_arc: bool = False


class PlaneWidget(QWidget):
    """One plane of the `SliceViewer` `viewer`, normal to `axis`."""

    def __init__(self, viewer: Any, axis: int) -> None:
        super().__init__(focusPolicy=Qt.FocusPolicy.WheelFocus, mouseTracking=True)
        self._viewer, self._axis = viewer, axis
        self._plane_axes = [other for other in range(3) if other != axis]
        self._zoom, self._middle_mm, self._size_mm = 1.0, np.zeros(2), np.ones(2)
        self._drag: tuple[int, float] | None = None  # the index of the dragged arc end, and its angle
        self._cursor: QPointF | None = None
        self._wheel_remainder = 0
        self._layers = PixmapCache(
            self, "black", lambda painter: draw_scene(painter, viewer.scene, self._get_transform())
        )
        self.setMinimumSize(120, 90)
        self.setAttribute(Qt.WidgetAttribute.WA_OpaquePaintEvent)

    @property
    def readout(self) -> str:
        """The doses and the CT number under the cursor, or ""."""
        return "" if self._cursor is None else self._viewer.describe_point(self._to_point_mm(self._cursor))

    def fit_view(self, centre_mm: FloatArray) -> None:
        box_mm = self._viewer.box_mm.copy()
        box_mm[:, 2] = box_mm[:, 2].clip(centre_mm[2] - _MAX_Z_EXTENT_MM, centre_mm[2] + _MAX_Z_EXTENT_MM)
        self._zoom, self._middle_mm = 1.0, box_mm.mean(axis=0)[self._plane_axes]
        self._size_mm = np.maximum(np.ptp(box_mm, axis=0)[self._plane_axes], 1)

    def step_slices(self, count: int) -> None:
        case_view, position_mm = self._viewer.scene.case_view, self._viewer.position_mm.copy()
        ct = case_view and case_view.ct
        position_mm[self._axis] += count * (ct.image.grid.spacing_mm[self._axis] if ct else 2)
        self._viewer.set_position(position_mm)

    def to_pixels(self, points_mm: Any) -> FloatArray:
        return self._get_transform().to_pixels(points_mm)

    def get_beam_point(self, angle_deg: float, radius: float = 1) -> QPointF:
        """Return the pixel at `angle_deg` on the circle of beams about the isocentre, scaled by `radius`."""
        centre_mm = self._viewer.beams.centre_mm
        centre = self.to_pixels(centre_mm[:2]) if centre_mm else self._get_half_size()
        available = min(*centre, *(2 * self._get_half_size() - centre)) - 34
        radius_pixels, angle = (
            radius * min(max(available, 50), _BEAM_RADIUS_MM * self._get_scale()[0]),
            math.radians(angle_deg),
        )
        return QPointF(
            centre[0] + radius_pixels * math.sin(angle), centre[1] - radius_pixels * math.cos(angle)
        )

    def _get_half_size(self) -> FloatArray:
        return np.array([self.width(), self.height()]) / 2

    def _get_scale(self) -> FloatArray:
        """Return pixels per millimetre along both axes. Superior is up."""
        return (
            self._zoom
            * min(2 * self._get_half_size() / self._size_mm)
            * np.array([1, 1 if self._axis == 2 else -1])
        )

    def _get_transform(self) -> PlaneTransform:
        scale, position_mm = self._get_scale(), float(self._viewer.position_mm[self._axis])
        return PlaneTransform(self._axis, position_mm, scale, self._get_half_size() - self._middle_mm * scale)

    def _to_mm(self, position: Any) -> FloatArray:
        return (
            np.array([position.x(), position.y()]) - self._get_half_size()
        ) / self._get_scale() + self._middle_mm

    def _to_point_mm(self, position: Any) -> FloatArray:
        point_mm = self._viewer.position_mm.copy()
        point_mm[self._plane_axes] = self._to_mm(position)
        return point_mm

    def wheelEvent(self, event: Any) -> None:
        if event.modifiers() & Qt.KeyboardModifier.ControlModifier:
            fixed_mm = self._to_mm(event.pos())
            self._zoom = min(max(self._zoom * 1.2 ** (event.angleDelta().y() / 120), 0.5), 8)
            self._middle_mm = self._middle_mm + fixed_mm - self._to_mm(event.pos())
            self.update()
        else:  # a touchpad scrolls by fractions of a notch
            notches = int((wheel_delta := self._wheel_remainder + event.angleDelta().y()) / 120)
            self._wheel_remainder = wheel_delta - 120 * notches
            self.step_slices(notches)

    def keyPressEvent(self, event: Any) -> None:
        keys = {Qt.Key.Key_Up: 1, Qt.Key.Key_Down: -1, Qt.Key.Key_PageUp: 10, Qt.Key.Key_PageDown: -10}
        self.step_slices(keys.get(event.key(), 0))
        event.setAccepted(event.key() in keys)

    def mousePressEvent(self, event: Any) -> None:
        beams, self._cursor = self._viewer.beams, event.localPos()
        for end in (0, -1) if self._axis == 2 and beams.arc_ends_deg else ():
            if (self.get_beam_point(beams.gantry_deg[end]) - event.localPos()).manhattanLength() < 16:
                self._drag = end, beams.gantry_deg[end]
        self.mouseMoveEvent(event)

    def mouseMoveEvent(self, event: Any) -> None:
        viewer, previous, self._cursor = self._viewer, self._cursor, event.localPos()
        if self._drag:
            offset = event.localPos() - self.get_beam_point(0, 0)
            self._drag = self._drag[0], math.degrees(math.atan2(offset.x(), -offset.y()))
        elif event.buttons() & Qt.MouseButton.RightButton and previous is not None:
            step = (event.localPos() - previous) * _WINDOW_HU_PER_PIXEL
            viewer.set_window(viewer.window_width.value() + step.x(), viewer.level.value() - step.y())
        elif event.buttons() & Qt.MouseButton.MiddleButton and previous is not None:
            self._middle_mm = self._middle_mm + self._to_mm(previous) - self._to_mm(event.localPos())
        elif event.buttons() & Qt.MouseButton.LeftButton:
            viewer.set_position(self._to_point_mm(event.localPos()))
        self.update()

    def mouseReleaseEvent(self, event: Any) -> None:
        drag, self._drag, beams = self._drag, None, self._viewer.beams
        if drag and beams.arc_ends_deg:
            end, angle_deg = drag
            direction_sign = math.copysign(
                1, _compute_rotation_deg(*beams.gantry_deg[:2])
            )  # -1 for feet first
            if abs(rotation_deg := _compute_rotation_deg(beams.gantry_deg[end], angle_deg)) >= 1:
                end_deg = round(beams.arc_ends_deg[end] + direction_sign * rotation_deg) % 360
                self._viewer.edited.emit({ARC_ENDS[end]: float(end_deg)})
        self.update()

    def mouseDoubleClickEvent(self, event: Any) -> None:
        self._viewer.reset_view()

    def leaveEvent(self, event: Any) -> None:
        self._cursor = None
        self.update()

    def paintEvent(self, event: Any) -> None:
        scene, transform = self._viewer.scene, self._get_transform()
        key = scene, transform.position_mm, *transform.scale, *transform.offset
        with QPainter(self) as painter:
            painter.drawPixmap(0, 0, self._layers.get_pixmap(key))
            if scene.case_view is None:
                return
            painter.setRenderHint(QPainter.RenderHint.Antialiasing)
            if self._axis == 2:
                self._draw_beams(painter, self._viewer.beams)
            self._draw_labels(painter, transform.position_mm)
            if layer := scene.layer:
                if self._axis == 2:
                    draw_dose_legend(painter, layer, self.height() - 4)
                if abs(layer.peak_mm[self._axis] - transform.position_mm) <= _MAX_PEAK_DISTANCE_MM:
                    self._draw_peak(painter, layer.peak_mm)
            if self._cursor is not None and (text := self.readout):
                draw_readout(painter, QRectF(self.rect()), self._cursor, text)

    def _draw_peak(self, painter: QPainter, peak_mm: list[float]) -> None:
        painter.setBrush(Qt.BrushStyle.NoBrush)
        for pen in (create_pen("black", 3.5), create_pen("white", 1.5)):
            painter.setPen(pen)
            painter.drawEllipse(QPointF(*self.to_pixels(np.array(peak_mm)[self._plane_axes])), 4.5, 4.5)

    def _draw_beams(self, painter: QPainter, beams: BeamOverlay) -> None:
        painter.setPen(create_pen(_BEAM_COLOUR, 1.5, alpha=210))
        if beams.is_arc or beams.arc_ends_deg:
            return self._draw_arc(painter, beams)
        centre = self.get_beam_point(0, 0)
        for angle_deg in beams.gantry_deg:  # near the widget's edge, where they hide the least dose
            direction = QPointF(math.sin(math.radians(angle_deg)), -math.cos(math.radians(angle_deg)))
            is_beside_legend = self._viewer.scene.layer and direction.x() < 0 and direction.y() > 0.2
            free_width = self.width() - centre.x() if direction.x() > 0 else centre.x()
            free_height = self.height() - centre.y() if direction.y() > 0 else centre.y()
            radius = min(
                _BEAM_RADIUS_MM * self._get_scale()[0],
                (free_width - (68 if is_beside_legend else 36)) / max(abs(direction.x()), 1e-6),
                (free_height - 32) / max(abs(direction.y()), 1e-6),
            )
            if radius > 30:
                painter.drawLine(
                    centre + direction * float(radius - 8), centre + direction * float(radius - 28)
                )
                if len(beams.gantry_deg) <= _MAX_LABELLED_BEAMS:
                    box = QRectF(centre + direction * float(radius) - QPointF(30, 10), QSizeF(60, 20))
                    draw_tag(painter, box, _Align.AlignCenter, f"{angle_deg:g}°")

    def _draw_arc(self, painter: QPainter, beams: BeamOverlay) -> None:
        for angle_deg in () if beams.is_arc else beams.gantry_deg:
            painter.drawLine(self.get_beam_point(angle_deg), self.get_beam_point(angle_deg, 0.84))
        angles_deg = np.unwrap(beams.gantry_deg, period=360)
        along_deg = np.linspace(
            angles_deg[0], angles_deg[-1], round(abs(angles_deg[-1] - angles_deg[0]) / 2) + 2
        )
        centre, radius = self.get_beam_point(0, 0), self.get_beam_point(0, 0).y() - self.get_beam_point(0).y()
        directions = np.column_stack([np.sin(np.radians(along_deg)), -np.cos(np.radians(along_deg))])
        segments = list_segments([centre.x(), centre.y()] + radius * directions)
        if not beams.arc_ends_deg:  # dotted, since a solid ring would look like a contour
            return draw_segments(painter, segments[::2], _BEAM_COLOUR, 1.5, alpha=120)
        draw_segments(painter, segments, _BEAM_COLOUR, 2.5)
        painter.setBrush(QColor(_BEAM_COLOUR))
        for end in (0, -1) if beams.arc_ends_deg else ():
            angle_deg = self._drag[1] if self._drag and self._drag[0] == end else beams.gantry_deg[end]
            painter.setPen(create_pen(_BEAM_COLOUR, dashed=True, alpha=150))
            painter.drawLine(centre, point := self.get_beam_point(angle_deg))
            painter.setPen(create_pen("black"))
            painter.drawEllipse(point, 6, 6)
            offset_deg = math.copysign(
                math.degrees(48 / radius), _compute_rotation_deg(*beams.gantry_deg[:2])
            ) * (1 + 2 * end)
            box = QRectF(0, 0, 80, 17)
            box.moveCenter(self.get_beam_point(angle_deg - offset_deg))
            painter.setPen(create_pen(_BEAM_COLOUR))
            text = f"{ARC_ENDS[end].removesuffix('_deg')} {beams.arc_ends_deg[end]:.0f}°"
            draw_tag(painter, box, _Align.AlignCenter, text)

    def _draw_labels(self, painter: QPainter, position_mm: float) -> None:
        title, letters = _PLANES[self._axis]
        x, y = self.to_pixels(self._viewer.position_mm[self._plane_axes]).tolist()
        painter.setPen(create_pen("white", alpha=170))
        for dx, dy in ((1, 0), (-1, 0), (0, 1), (0, -1)):
            painter.drawLine(QPointF(x + 3 * dx, y + 3 * dy), QPointF(x + 8 * dx, y + 8 * dy))
        inner, middle, centre = self.rect().adjusted(6, 4, -6, -4), _Align.AlignVCenter, _Align.AlignHCenter
        alignments = (
            _Align.AlignLeft | middle,
            _Align.AlignRight | middle,
            _Align.AlignTop | centre,
            _Align.AlignBottom | centre,
        )
        corners = (_Align.AlignTop | _Align.AlignLeft, _Align.AlignBottom | _Align.AlignRight)
        texts = (*letters, title, f"{'xyz'[self._axis]} {position_mm:.1f} mm")
        painter.setPen(create_pen("#dde3ec"))
        for text, alignment in zip(texts, (*alignments, *corners), strict=True):
            draw_tag(painter, QRectF(inner), int(alignment), text)


def _compute_rotation_deg(start_deg: float, stop_deg: float) -> float:
    """Return the shorter rotation from `start_deg` to `stop_deg`. Clockwise is positive."""
    return (stop_deg - start_deg + 180) % 360 - 180
