"""Painting primitives."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cache

import numpy as np
from PyQt5 import sip
from PyQt5.QtCore import QLineF, QPointF, QRectF, Qt
from PyQt5.QtGui import QColor, QPainter, QPen, QPixmap, QPolygonF
from PyQt5.QtWidgets import QWidget

from kbp_core.geometry.grid import FloatArray


def create_polygon(points: FloatArray) -> QPolygonF:
    """Convert `points` (n, 2) without a Python loop."""
    polygon = QPolygonF(len(points))
    if buffer := polygon.data():
        buffer.setsize(16 * len(points))
        np.frombuffer(buffer, np.float64).reshape(-1, 2)[:] = points
    return polygon


def create_pen(colour: str, width: float = 1, *, dashed: bool = False, alpha: int = 255) -> QPen:
    """Create a solid or dashed pen. A `width` of 0 is one pixel at any scale."""
    rgba = QColor(colour)
    rgba.setAlpha(alpha)
    return QPen(rgba, width, Qt.PenStyle.DashLine if dashed else Qt.PenStyle.SolidLine)


def draw_segments(
    painter: QPainter, segments: FloatArray, colour: str, width: float, *, alpha: int = 255
) -> None:
    """Draw line `segments` (n, 2, 2), in pixels.

    Qt draws hairlines many times faster than wider lines, so a line of `width` is several shifted hairlines.
    """
    device = painter.device()
    pixel_ratio = device.devicePixelRatioF() if device else 1
    shifted = segments + _compute_hairline_offsets(round(width * pixel_ratio)) / pixel_ratio
    if shifted.size:
        lines = sip.array(QLineF, shifted.size // 4)  # any other sequence is converted item by item
        np.frombuffer(sip.voidptr(lines, shifted.nbytes), np.float64)[:] = shifted.ravel()
        painter.setPen(create_pen(colour, 0, alpha=alpha))
        painter.drawLines(lines)


@cache
def _compute_hairline_offsets(width: int) -> FloatArray:
    """Return the offsets (n, 1, 1, 2) of the hairlines that make a line of `width`, both in device pixels."""
    if width <= 1:
        return np.zeros((1, 1, 1, 2))
    angles = np.linspace(0.25, 2.25, 4 if width < 5 else 6, endpoint=False) * np.pi
    return 0.52 * (width - 1) * np.column_stack([np.cos(angles), np.sin(angles)])[:, None, None]


def draw_hairlines(
    painter: QPainter,
    entries: Iterable[tuple[str, FloatArray]],
    to_pixels: Callable[[FloatArray], FloatArray] = np.asarray,
) -> None:
    """Draw each colour and segments (n, 2, 2) of `entries`, with one call for each colour."""
    groups = defaultdict(list)
    for colour, segments in entries:
        groups[colour].append(segments)
    painter.save()
    if (
        device := painter.device()
    ) and device.devicePixelRatioF() >= 2:  # it costs most there, and shows least
        painter.setRenderHint(QPainter.RenderHint.Antialiasing, False)
    for colour, group in groups.items():
        draw_segments(painter, to_pixels(np.concatenate(group)), colour, 0)
    painter.restore()


def list_segments(polyline: FloatArray) -> FloatArray:
    """Return the line segments (n - 1, 2, 2) of `polyline` (n, 2)."""
    return np.stack([polyline[:-1], polyline[1:]], axis=1)


def draw_tag(painter: QPainter, available: QRectF, alignment: int, text: str, alpha: int = 150) -> None:
    """Draw `text` on a dark background, so that it is legible over bone."""
    box = painter.boundingRect(available, alignment, text)
    painter.fillRect(box.adjusted(-3, 0, 3, 0), QColor(0, 0, 0, alpha))
    painter.drawText(available, alignment, text)


def draw_readout(painter: QPainter, bounds: QRectF, cursor: QPointF, text: str) -> None:
    """Draw `text` beside `cursor`, within `bounds`."""
    box = painter.boundingRect(QRectF(), Qt.AlignmentFlag.AlignLeft, text)
    box.moveBottomLeft(cursor + QPointF(14, -8))
    if box.right() > bounds.right() - 4:
        box.moveLeft(max(cursor.x() - 14 - box.width(), bounds.left() + 4))
    if box.top() < bounds.top():
        box.moveTop(cursor.y() + 20)
    painter.setPen(create_pen("white"))
    draw_tag(painter, box, Qt.AlignmentFlag.AlignLeft, text, alpha=205)


class PixmapCache:
    """A widget's rendered content, which is drawn anew only when its key or the widget's size changes."""

    def __init__(self, widget: QWidget, background: str, render: Callable[[QPainter], None]) -> None:
        self._widget, self._background, self._render = widget, QColor(background), render
        self._key: object = None
        self.pixmap = QPixmap()

    def is_current(self, key: object) -> bool:
        return self._key == (key, self._widget.size(), self._widget.devicePixelRatioF())

    def get_pixmap(self, key: object) -> QPixmap:
        widget = self._widget
        if not self.is_current(key):
            self._key = key, widget.size(), widget.devicePixelRatioF()
            self.pixmap = QPixmap(widget.size() * widget.devicePixelRatioF())
            self.pixmap.setDevicePixelRatio(widget.devicePixelRatioF())
            self.pixmap.fill(self._background)
            with QPainter(self.pixmap) as painter:
                painter.setFont(widget.font())
                self._render(painter)
        return self.pixmap
