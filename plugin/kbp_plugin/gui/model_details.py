"""What a physicist asks of the model: its origin, notes, curve, features and similar training cases."""

from collections.abc import Sequence

from PyQt5.QtWidgets import QWidget

from kbp_plugin.gui import widgets as w
from kbp_plugin.gui.chart import LineChart
from kbp_plugin.gui.table_widgets import TableView
from kbp_plugin.gui.view_models import PredictionView

_ROW_HEIGHT, _TABLE_MARGIN = 21, 42


class ModelDetailsWidget(QWidget):
    def __init__(self) -> None:
        super().__init__()
        self.notes = w.create_label(wrap=True)
        self.curve = LineChart(has_legend=False, y_max=1)
        self.curve.setFixedHeight(190)
        self.features, self.similar_cases = TableView(stretches=True), TableView(stretches=True)
        self._similar_heading = w.create_label("Similar training cases", "heading")
        page = w.create_column(
            self.notes,
            self.curve,
            self._similar_heading,
            self.similar_cases,
            self.features,
            None,
            margin=10,
        )
        self.setLayout(w.create_column(w.create_scroll_area(page)))

    def set_prediction(self, view: PredictionView, notes: Sequence[str]) -> None:
        self.notes.setText("\n".join([view.model_description, *(f"• {note}" for note in notes)]))
        self.curve.setVisible(bool(view.curve))
        if curve := view.curve:
            key = "the model's mean. Grey: training cases" if curve.series.markers else "the model"
            self.curve.set_series(
                [curve.series],
                caption=f"{curve.series.label}. Line: {key}. Red: this patient.",
                x_label=curve.feature,
                point=curve.patient,
            )
        self._similar_heading.setVisible(bool(view.similar_cases.rows))
        for table_view, table in ((self.features, view.features), (self.similar_cases, view.similar_cases)):
            table_view.set_table(table)
            table_view.setVisible(bool(table.rows))
            table_view.setFixedHeight(_ROW_HEIGHT * len(table.rows) + _TABLE_MARGIN)
