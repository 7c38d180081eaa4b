"""The prediction's editable values, and the trade-off slider."""

from functools import partial
from typing import Any

from PyQt5.QtCore import QPointF, QRectF, Qt, pyqtSignal
from PyQt5.QtGui import QColor, QPainter
from PyQt5.QtWidgets import QSlider, QWidget

from kbp_plugin.gui import widgets as w
from kbp_plugin.gui.drawing import create_pen
from kbp_plugin.gui.plan_history import are_values_close
from kbp_plugin.gui.state import PanelState
from kbp_plugin.gui.view_models import PredictionView, ValueField

# By unit: the largest value that can be typed, and the arrows' step.
_MAXIMUM_AND_STEP = {"": (1, 0.01), "°": (360, 5), "%": (100, 0.5), "Gy": (150, 0.5)}
_SLIDER_STEPS = 200
_MAX_FULL_SCALE_FIELDS = 8


class ValueGauge(QWidget):
    """A value on its scale, with the model's prediction and interval. Dragging the dot edits the value."""

    def __init__(self, field: ValueField, suggested: float, number: w.NumberInput, max_weight: float) -> None:
        super().__init__(minimumWidth=30)
        self._field, self._suggested, self._number = field, suggested, number
        self._dragged: float | None = None
        max_value = 1.5 * max(suggested, *field.interval, 1)
        self._low = -180 if field.unit == "°" else 0
        self._span = {"": max_weight, "°": 360.0}.get(field.unit, max_value)

    def _to_x(self, value: float) -> float:
        offset = (value - self._low) % 360 if self._field.unit == "°" else value
        return 5 + min(offset / self._span, 1) * (self.width() - 10)

    def mouseMoveEvent(self, event: Any) -> None:
        fraction = min(max((event.x() - 5) / (self.width() - 10), 0.003), 0.997)
        self._dragged = (self._low + fraction * self._span) % 360
        self.update()

    def mouseReleaseEvent(self, event: Any) -> None:
        dragged, self._dragged = self._dragged, None
        if dragged is not None:
            self._number.setValue(dragged)
        self.update()

    def paintEvent(self, event: Any) -> None:
        middle = self.height() / 2
        with QPainter(self) as painter:
            painter.setRenderHint(QPainter.RenderHint.Antialiasing)
            painter.fillRect(QRectF(5, middle - 1.5, self.width() - 10, 3), QColor("#e1e5eb"))
            if self._field.interval:
                low, high = map(self._to_x, self._field.interval)
                painter.fillRect(QRectF(low, middle - 4, max(high - low, 1), 8), QColor("#b5cbf0"))
            painter.setPen(create_pen("#566070", 1.5))
            x = self._to_x(self._suggested)
            painter.drawLine(QPointF(x, middle - 6), QPointF(x, middle + 6))
            painter.setPen(create_pen("white"))
            painter.setBrush(QColor("#2563c9"))
            value = self._number.value() if self._dragged is None else self._dragged
            painter.drawEllipse(QPointF(self._to_x(value), middle), 4.5, 4.5)


class PredictionWidget(QWidget):
    """Emits `slider_moved` for each move of the slider. Releasing the slider commits one edit."""

    slider_moved = pyqtSignal()

    def __init__(self, state: PanelState) -> None:
        super().__init__()
        self._state = state
        self._prediction_view: PredictionView | None = None
        self.numbers: dict[str, w.NumberInput] = {}
        self._gauges: dict[str, ValueGauge] = {}
        self._grid = w.create_grid(2, stretch_column=2)
        self.reset = w.create_button(
            "Reset", lambda: state.update_request(edits=[], objectives=None), "small"
        )
        self.reset.setToolTip("Back to the prediction")
        self.slider = QSlider(
            Qt.Orientation.Horizontal, minimum=2, maximum=_SLIDER_STEPS - 2, singleStep=2, pageStep=20
        )
        self.slider.valueChanged.connect(self._handle_slider)
        self.slider.sliderReleased.connect(self._handle_slider)
        self._committed_position = 0
        self._end_labels = w.create_label("", "quiet"), w.create_label("", "quiet")
        self._slider_box = w.wrap_layout(
            w.create_column(self.slider, w.create_row(self._end_labels[0], None, self._end_labels[1]))
        )
        self._heading = w.create_label("", "heading")
        self.sign_off, self._hint = (
            w.create_label("", "quiet", wrap=True),
            w.create_label("", "quiet", wrap=True),
        )
        top = w.create_row(self._heading, None, self.reset)
        page = w.create_column(top, self._hint, self._grid, self._slider_box, self.sign_off, None, margin=10)
        self.setLayout(w.create_column(w.create_scroll_area(page)))

    @property
    def ratio(self) -> float:
        """The first trade-off weight over the sum of both, at the slider's current position."""
        assert self._prediction_view
        if self.slider.value() != self._committed_position:
            return 1 - self.slider.value() / _SLIDER_STEPS
        return compute_weight_ratio(self._prediction_view, self._prediction_view.values)

    def refresh_widgets(self) -> None:
        state, prediction_view, previous = self._state, self._state.prediction_view, self._prediction_view
        self._prediction_view = prediction_view
        if prediction_view is None:
            return
        self.setEnabled(not state.client.find_job("write"))
        self.reset.setEnabled(
            edited := not are_values_close(prediction_view.values, prediction_view.unedited)
        )
        is_invalid = any(d.code == "prediction_on_truncated_anatomy" for d in prediction_view.diagnostics)
        heading = "Edited values" if edited else "Predicted values"
        self._heading.setText("Invalid prediction" if is_invalid else heading)
        self._hint.setText(
            "These weights decide how the organs share the sparing."
            if prediction_view.fields and not prediction_view.fields[0].unit
            else "What the model expects to be achievable. A dose or volume that you set becomes a goal."
        )
        w.set_text(self.sign_off, state.match_view.sign_off if state.match_view else "")
        if prediction_view is previous:
            return
        if previous is None or (prediction_view.fields, prediction_view.suggested) != (
            previous.fields,
            previous.suggested,
        ):
            self._build_fields(prediction_view)
        self._slider_box.setVisible(bool(prediction_view.tradeoff_terms))
        if not self.slider.isSliderDown():
            self._show_values(prediction_view.values)
            if prediction_view.tradeoff_terms:
                self.slider.blockSignals(True)
                self.slider.setValue(
                    round(_SLIDER_STEPS * (1 - compute_weight_ratio(prediction_view, prediction_view.values)))
                )
                self.slider.blockSignals(False)
                self._committed_position = self.slider.value()

    def _build_fields(self, prediction_view: PredictionView) -> None:
        w.clear_layout(self._grid)
        self.numbers, self._gauges = {}, {}
        if not prediction_view.fields:
            return
        # Many weights are all small, so their common scale is shortened.
        largest = max(
            max(prediction_view.suggested[field.name], *field.interval, 0.05)
            for field in prediction_view.fields
        )
        max_weight = min(1.0, 1.5 * largest) if len(prediction_view.fields) > _MAX_FULL_SCALE_FIELDS else 1.0
        for i, field in enumerate(prediction_view.fields, 1):
            maximum, step = _MAXIMUM_AND_STEP.get(field.unit, (1e6, 1))
            number = w.NumberInput(
                partial(self._handle_input, field.name), field.unit, field.decimals, maximum
            )
            number.setSingleStep(step)
            number.setWrapping(field.unit == "°")
            self.numbers[field.name] = number
            self._gauges[field.name] = gauge = ValueGauge(
                field, prediction_view.suggested[field.name], number, max_weight
            )
            gauge.setToolTip(
                f"Predicted: {prediction_view.suggested[field.name]:.{field.decimals}f} {field.unit}"
            )
            title = field.label.removesuffix(" weight").replace("maximum", "max")
            for j, widget in enumerate(
                (w.create_label(title), number, gauge, w.create_label(field.interval_text, "quiet"))
            ):
                self._grid.addWidget(widget, i, j)
        has_intervals = any(field.interval for field in prediction_view.fields)
        self._grid.addWidget(
            w.create_label("Value" if prediction_view.fields[0].unit else "Weight", "quiet"), 0, 1
        )
        note = w.create_label("90 % interval" if has_intervals else "This model has no intervals", "quiet")
        self._grid.addWidget(note, 0, 2, 1, 2, Qt.AlignmentFlag.AlignRight)
        labels = {field.name: field.label.removesuffix(" weight").lower() for field in prediction_view.fields}
        for end, name in zip(self._end_labels, prediction_view.tradeoff_terms, strict=False):
            end.setText(f"Spare the {labels[name]}")

    def _show_values(self, values: dict[str, float]) -> None:
        for name in values.keys() & self.numbers.keys():
            self.numbers[name].show_value(values[name])
            self._gauges[name].update()

    def _handle_input(self, name: str, value: float) -> None:
        if self._prediction_view and name in self._prediction_view.values:
            self._state.apply_edit({name: value})

    def _handle_slider(self) -> None:
        if not (self._prediction_view and self._prediction_view.tradeoff_terms):
            return
        first, second = self._prediction_view.tradeoff_terms
        total = self._prediction_view.values[first] + self._prediction_view.values[second]
        self._show_values(values := {first: total * self.ratio, second: total * (1 - self.ratio)})
        if not self.slider.isSliderDown() and self.slider.value() != self._committed_position:
            self._state.apply_edit(values)
        self.slider_moved.emit()


def compute_weight_ratio(prediction_view: PredictionView, values: dict[str, float]) -> float:
    """Return the first trade-off weight of `values` over the sum of both."""
    first, second = (values[name] for name in prediction_view.tradeoff_terms)
    return first / (first + second or 1)
