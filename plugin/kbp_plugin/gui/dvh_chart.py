"""The DVH chart, with the values under the cursor."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from PyQt5.QtCore import QPointF, QRectF
from PyQt5.QtGui import QColor, QPainter

from kbp_plugin.gui.chart import LineChart
from kbp_plugin.gui.drawing import create_pen, draw_readout, draw_segments, list_segments
from kbp_plugin.gui.view_models import ChartSeries

_MAX_CURSOR_DISTANCE = 25  # in pixels


class DvhChart(LineChart):
    """The cursor selects the nearest curve, and reads it and its dashed counterpart at one dose."""

    def __init__(self) -> None:
        self._cursor: QPointF | None = None
        self._names = ("", "")
        super().__init__(has_legend=True, y_max=100)
        self.setMouseTracking(True)

    def set_dvhs(
        self,
        lines: Sequence[ChartSeries],
        dashed: Sequence[ChartSeries],
        bands: Sequence[ChartSeries],
        *,
        names: tuple[str, str],
        hidden_numbers: set[str],
    ) -> None:
        """Show the DVHs, except those of `hidden_numbers`. `names` say what `lines` and `dashed` are."""
        lines, dashed, bands = (
            [series for series in group if not (series.numbers and hidden_numbers.issuperset(series.numbers))]
            for group in (lines, dashed, bands)
        )
        keys = {
            f"Solid: {names[0]}.": lines,
            f"Dashed: {names[1]}.": dashed,
            "◆ Goals.": any(series.markers for series in lines or dashed),
            "Shaded: 90 % band.": bands,
        }
        caption = " ".join(["Volume (%).", *(text for text, is_shown in keys.items() if is_shown)])
        self._names = names
        caption = caption if lines or dashed else "All structures are hidden."
        self.set_series(lines, caption=caption, x_label="Dose (Gy)", dashed=dashed, bands=bands)

    def read_cursor(self) -> tuple[ChartSeries, float, str] | None:
        """Return the curve nearest to the cursor, the dose in Gy at its nearest point, and the text of its values."""
        curves = [*self.lines, *self.dashed]
        if self._cursor is None or not curves or not self._area.adjusted(-8, -8, 8, 8).contains(self._cursor):
            return None
        x, y = (np.concatenate([getattr(curve, name) for curve in curves]) for name in "xy")
        starts = self.to_pixels(x, y) - [self._cursor.x(), self._cursor.y()]
        steps, ends = (
            np.diff(starts, axis=0, append=starts[-1:]),
            np.cumsum([len(curve.x) for curve in curves]),
        )
        steps[ends - 1] = 0  # no segment joins two curves
        fractions = (
            -np.einsum("ij,ij->i", starts, steps) / (np.einsum("ij,ij->i", steps, steps) + 1e-12)
        ).clip(0, 1)
        distances = np.hypot(*(starts + fractions[:, None] * steps).T)
        if distances[index := int(distances.argmin())] > _MAX_CURSOR_DISTANCE:
            return None
        curve = curves[int(np.searchsorted(ends, index, side="right"))]
        dose_gy = round(float(np.interp(index + fractions[index], np.arange(len(x)), x)), 1)
        texts = [f"{curve.label} at {dose_gy:.1f} Gy"]
        for name, group in zip(self._names, (self.lines, self.dashed), strict=True):
            for series in group:
                if series.numbers == curve.numbers and (series.numbers or series.label == curve.label):
                    volume_pct = float(np.interp(dose_gy, series.x, series.y))
                    volume = f" ({volume_pct * series.volume_cc / 100:.1f} cc)" if series.volume_cc else ""
                    texts.append(f"{name[:1].upper()}{name[1:]}: {volume_pct:.1f} %{volume}")
        return curve, dose_gy, "\n".join(texts)

    def mouseMoveEvent(self, event: Any) -> None:
        self._cursor = event.localPos()
        self.update()

    def leaveEvent(self, event: Any) -> None:
        self._cursor = None
        self.update()

    def paintEvent(self, event: Any) -> None:
        super().paintEvent(event)
        if self._cursor is None or not (reading := self.read_cursor()):
            return
        curve, dose_gy, text = reading
        with QPainter(self) as painter:
            painter.setRenderHint(QPainter.RenderHint.Antialiasing)
            if curve in self.lines:
                draw_segments(painter, list_segments(self.to_pixels(curve.x, curve.y)), curve.colour, 3)
            painter.setPen(create_pen("white", 1.5))
            painter.setBrush(QColor(curve.colour))
            painter.drawEllipse(
                QPointF(*self.to_pixels(dose_gy, np.interp(dose_gy, curve.x, curve.y))[0]), 4.5, 4.5
            )
            draw_readout(painter, QRectF(self.rect()), self._cursor, text)
