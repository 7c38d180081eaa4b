"""A line chart that redraws in a few milliseconds, for DVHs and feature curves."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from PyQt5.QtCore import QPointF, QRectF, Qt, QTimer
from PyQt5.QtGui import QColor, QPainter
from PyQt5.QtWidgets import QWidget

from kbp_core.geometry.grid import FloatArray
from kbp_plugin.gui.drawing import (
    PixmapCache,
    create_pen,
    create_polygon,
    draw_hairlines,
    draw_segments,
    list_segments,
)
from kbp_plugin.gui.view_models import ChartSeries
from kbp_plugin.reports.ticks import compute_ticks

_Align = Qt.AlignmentFlag
_TEXT_COLOUR, _AXIS_COLOUR = "#1c2430", "#566070"
_MAX_LEGEND_LABEL_WIDTH, _LEGEND_ROW_HEIGHT, _DASH_LENGTH = 130, 14, 4
_MAX_IMMEDIATE_CURVES = 40


class LineChart(QWidget):
    """With a legend, markers are drawn as goals. Without one, they are drawn as a scatter plot."""

    def __init__(self, *, has_legend: bool, y_max: float) -> None:
        super().__init__()
        self._has_legend, self._y_max = has_legend, y_max
        self._area, self._x_range = QRectF(0, 0, 1, 1), (0.0, 1.0)
        self._content, self._content_key = PixmapCache(self, "white", self._draw_content), ()
        self._is_due, self._timer = False, QTimer(self, singleShot=True, interval=0)
        self._timer.timeout.connect(self._draw_deferred)
        self.set_series()

    def set_series(
        self,
        lines: Sequence[ChartSeries] = (),
        *,
        caption: str = "",
        x_label: str = "",
        dashed: Sequence[ChartSeries] = (),
        bands: Sequence[ChartSeries] = (),
        point: Sequence[float] = (),
    ) -> None:
        """Replace the chart's content. Without `lines` and `dashed`, only `caption` is drawn, in the centre."""
        self.lines, self.dashed, self.bands = lines, dashed, bands
        self.caption, self._x_label, self._point = caption, x_label, point
        key: Any = (lines, dashed, bands, caption, x_label, point)
        if key != self._content_key:
            self._content_key = key
            self.update()

    def to_pixels(self, x: Any, y: Any) -> FloatArray:
        """Return the pixels (n, 2) of data points, as the chart was last drawn."""
        area, (low, high) = self._area, self._x_range
        x_pixels = area.left() + (np.asarray(x) - low) / (high - low) * area.width()
        return np.column_stack([x_pixels, area.bottom() - np.asarray(y) / self._y_max * area.height()])

    def paintEvent(self, event: Any) -> None:
        # Many curves are drawn in a pass of their own, so that input is handled between them and the slices.
        is_slow = len(self.lines) + len(self.dashed) > _MAX_IMMEDIATE_CURVES
        is_deferred = is_slow and not (self._is_due or self._content.is_current(self._content_key))
        if is_deferred:
            self._timer.start()
        with QPainter(self) as painter:
            painter.fillRect(self.rect(), QColor("white"))
            painter.drawPixmap(
                0, 0, self._content.pixmap if is_deferred else self._content.get_pixmap(self._content_key)
            )
        self._is_due = False

    def _draw_deferred(self) -> None:
        self._is_due = True
        self.update()

    def _draw_content(self, painter: QPainter) -> None:
        painter.setPen(create_pen(_AXIS_COLOUR))
        if not (legend_lines := self.lines or self.dashed):
            box = self.rect().adjusted(20, 0, -20, 0)
            painter.drawText(box, _Align.AlignCenter | Qt.TextFlag.TextWordWrap, self.caption)
            return
        metrics = painter.fontMetrics()
        row_height = metrics.height() + 2
        legend_lines = legend_lines[: max((self.height() - row_height - 10) // _LEGEND_ROW_HEIGHT, 2)]
        label_width = min(
            max(metrics.horizontalAdvance(s.label) for s in legend_lines), _MAX_LEGEND_LABEL_WIDTH
        )
        legend_width = (28 + max(label_width, 60)) * self._has_legend
        self._area = area = QRectF(self.rect()).adjusted(
            36, row_height + 10, -10 - legend_width, -2 * row_height - 2
        )
        painter.drawText(
            8, row_height, metrics.elidedText(self.caption, Qt.TextElideMode.ElideRight, self.width() - 12)
        )
        x_values = np.concatenate([self._point[:1], *(s.x[[0, -1]] for s in (*self.lines, *self.dashed))])
        low, high = float(x_values.min()), float(x_values.max())
        # A dose axis is rounded, so that it is stable while the curves move.
        self._x_range = low, 5 * math.ceil(high / 5 + 0.3) if self._has_legend else max(high, low + 1e-6)
        self._draw_axes(painter, compute_ticks(*self._x_range, area.width() / 55), row_height)
        painter.setRenderHint(QPainter.RenderHint.Antialiasing)
        self._draw_curves(painter)
        if self._has_legend:
            self._draw_legend(painter, legend_lines)
        if self._point:
            painter.setPen(create_pen("white", 1.5))
            painter.setBrush(QColor("#d62728"))
            painter.drawEllipse(QPointF(*self.to_pixels(*self._point)[0]), 5.5, 5.5)

    def _draw_curves(self, painter: QPainter) -> None:
        painter.save()
        painter.setClipRect(self._area)
        painter.setPen(Qt.PenStyle.NoPen)
        for line in self.bands:
            if line.interval is not None:
                painter.setBrush(create_pen(line.colour, alpha=36).color())
                painter.drawPolygon(create_polygon(self.to_pixels(*line.interval.T)))
        painter.restore()
        for lines, segment_step in ((self.dashed, 2), (self.lines, 1)):
            thin_lines = [(s.colour, self.to_pixels(s.x[::3], s.y[::3])) for s in lines if s.is_thin]
            draw_hairlines(
                painter, ((colour, list_segments(points)[::segment_step]) for colour, points in thin_lines)
            )
        for line in reversed([line for line in self.dashed if not line.is_thin]):
            if not self.lines:
                self._draw_markers(painter, line)
            draw_segments(painter, _split_into_dashes(self.to_pixels(line.x, line.y)), line.colour, 1.2)
        for line in reversed([line for line in self.lines if not line.is_thin]):
            self._draw_markers(painter, line)
            draw_segments(painter, list_segments(self.to_pixels(line.x, line.y)), line.colour, 1.7)

    def _draw_legend(self, painter: QPainter, lines: Sequence[ChartSeries]) -> None:
        omitted_count = len(self.lines or self.dashed) - len(lines)
        for row, line in enumerate(lines):
            position = QPointF(self._area.right() + 12, self._area.top() + 2 + row * _LEGEND_ROW_HEIGHT)
            if omitted_count and line is lines[-1]:  # the cursor names them
                label = f"{omitted_count + 1} more"
            else:
                label = painter.fontMetrics().elidedText(
                    line.label, Qt.TextElideMode.ElideMiddle, _MAX_LEGEND_LABEL_WIDTH
                )
                painter.setPen(create_pen(line.colour, 1 if line.is_thin else 2))
                painter.drawLine(position, position + QPointF(12, 0))
            painter.setPen(create_pen(_TEXT_COLOUR))
            painter.drawText(position + QPointF(18, 4), label)

    def _draw_axes(self, painter: QPainter, ticks: FloatArray, row_height: int) -> None:
        area, to_pixels = self._area, self.to_pixels
        for value in ticks:
            x = to_pixels(value, 0)[0, 0]
            painter.setPen(create_pen("#e8ebef"))
            painter.drawLine(QPointF(x, area.top()), QPointF(x, area.bottom()))
            painter.setPen(create_pen(_AXIS_COLOUR))
            painter.drawText(
                QRectF(x - 30, area.bottom() + 2, 60, row_height), _Align.AlignCenter, f"{value:.4g}"
            )
        for value in np.linspace(0, self._y_max, 6 if area.height() > 6 * row_height else 3):
            y = to_pixels(0, value)[0, 1]
            painter.setPen(create_pen("#e8ebef"))
            painter.drawLine(QPointF(area.left(), y), QPointF(area.right(), y))
            painter.setPen(create_pen(_AXIS_COLOUR))
            painter.drawText(
                QRectF(0, y - row_height / 2, 31, row_height),
                int(_Align.AlignRight | _Align.AlignVCenter),
                f"{value:g}",
            )
        painter.drawText(
            QRectF(area.left(), area.bottom() + row_height, area.width(), row_height),
            _Align.AlignCenter,
            self._x_label,
        )

    def _draw_markers(self, painter: QPainter, line: ChartSeries) -> None:
        painter.setPen(Qt.PenStyle.NoPen)
        painter.setBrush(QColor(line.colour) if self._has_legend else QColor(110, 122, 140, 90))
        markers = np.reshape(
            [xy for xy in line.markers if self._x_range[0] <= xy[0] <= self._x_range[1]], (-1, 2)
        )
        for marker in self.to_pixels(*markers.T):
            if self._has_legend:
                painter.drawPolygon(create_polygon(marker + np.array([[-4, 0], [0, -4], [4, 0], [0, 4]])))
            else:
                painter.drawEllipse(QPointF(*marker), 1.8, 1.8)


def _split_into_dashes(points: FloatArray) -> FloatArray:
    """Return the dashes (m, 2, 2) of the polyline `points` (n, 2). Qt's own dashing is much slower."""
    lengths = np.concatenate([[0], np.hypot(*np.diff(points, axis=0).T).cumsum()])
    positions = np.arange(0, lengths[-1], _DASH_LENGTH)
    return list_segments(np.column_stack([np.interp(positions, lengths, column) for column in points.T]))[::2]
