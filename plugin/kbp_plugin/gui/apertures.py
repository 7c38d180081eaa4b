"""A deliverable plan's apertures in beam's-eye view, one control point or segment at a time."""

from typing import Any

import numpy as np
from PyQt5.QtCore import QRectF, Qt
from PyQt5.QtGui import QColor, QPainter
from PyQt5.QtWidgets import QSlider, QWidget

from kbp_plugin.gui import widgets as w
from kbp_plugin.gui.drawing import create_pen, create_polygon
from kbp_plugin.gui.view_models import DeliveryView

_MARGIN_MM = 12


class ApertureViewer(QWidget):
    """An aperture, with a slider that selects it and the plan's totals."""

    def __init__(self) -> None:
        super().__init__()
        self.delivery_view: DeliveryView | None = None
        self.slider = QSlider(Qt.Orientation.Horizontal, pageStep=5)
        self.slider.valueChanged.connect(self._show_step)
        self.caption, self.totals = w.create_label(wrap=True), w.create_label(wrap=True)
        self._calibration, self._canvas = w.create_label("", "quiet", wrap=True), _ApertureCanvas(self)
        self.back = w.create_button("‹", lambda: self.slider.setValue(self.slider.value() - 1))
        self.next = w.create_button("›", lambda: self.slider.setValue(self.slider.value() + 1))
        controls = w.create_row(self.back, self.slider, self.next)
        sidebar = w.create_column(controls, self.caption, None, self.totals, self._calibration)
        page = w.create_row(self._canvas, sidebar)
        page.setContentsMargins(8, 8, 8, 8)
        page.setSpacing(12)
        page.setStretch(0, 1)
        page.setStretch(1, 1)
        self.setLayout(page)

    def set_delivery(self, delivery_view: DeliveryView | None) -> None:
        if delivery_view is self.delivery_view:
            return
        self.delivery_view = delivery_view
        if delivery_view:
            self.totals.setText("\n".join(f"{name}: {value}" for name, value in delivery_view.totals.rows))
            self._calibration.setText(delivery_view.calibration)
            self.slider.setMaximum(len(delivery_view.captions) - 1)
            self._show_step()

    def _show_step(self) -> None:
        if self.delivery_view:
            self.caption.setText(self.delivery_view.captions[self.slider.value()])
        self._canvas.update()


class _ApertureCanvas(QWidget):
    """Draws collimator X to the right and Y upwards, at one scale for all apertures of the plan."""

    def __init__(self, viewer: ApertureViewer) -> None:
        super().__init__(minimumWidth=120, minimumHeight=120)
        self._viewer = viewer

    def paintEvent(self, event: Any) -> None:
        view, index = self._viewer.delivery_view, self._viewer.slider.value()
        if view is None:
            return
        low_mm, high_mm = view.jaws_mm.min(axis=(0, 2)), view.jaws_mm.max(axis=(0, 2))
        scale = float(np.min([self.width(), self.height()] / (high_mm - low_mm + 2 * _MARGIN_MM)))
        far_mm = 1000

        def create_rect(x_mm: Any, y_mm: Any) -> QRectF:
            return QRectF(x_mm[0], y_mm[0], x_mm[1] - x_mm[0], y_mm[1] - y_mm[0])

        with QPainter(self) as painter:
            painter.setRenderHint(QPainter.RenderHint.Antialiasing)
            painter.fillRect(self.rect(), QColor("#fff8d6"))
            painter.translate(self.width() / 2, self.height() / 2)
            painter.scale(scale, -scale)
            painter.translate(*(-(low_mm + high_mm) / 2))
            painter.setPen(create_pen("#6f7b8c", 0))
            painter.setBrush(QColor("#97a3b4"))
            for pair, (left_mm, right_mm) in enumerate(view.leaves_mm[index].T):
                for x_mm in ((-far_mm, left_mm), (right_mm, far_mm)):
                    painter.drawRect(create_rect(x_mm, view.leaf_edges_mm[pair : pair + 2]))
            (x1, x2), (y1, y2) = view.jaws_mm[index]
            jaw_colour, full_range_mm = QColor(32, 37, 45, 200), (-far_mm, far_mm)
            for x_mm, y_mm in (
                (full_range_mm, (-far_mm, y1)),
                (full_range_mm, (y2, far_mm)),
                ((-far_mm, x1), (y1, y2)),
                ((x2, far_mm), (y1, y2)),
            ):
                painter.fillRect(create_rect(x_mm, y_mm), jaw_colour)
            painter.setBrush(Qt.BrushStyle.NoBrush)
            for colour, outlines_mm in view.targets_mm.items():
                painter.setPen(create_pen(colour, 1.6 / scale))
                painter.drawPolygon(create_polygon(outlines_mm[index]))
            painter.setPen(create_pen("#1c2430", 0))
            for line_mm in ([[-3, 0], [3, 0]], [[0, -3], [0, 3]]):
                painter.drawPolyline(create_polygon(np.array(line_mm)))
