"""The editable table of matRad objectives. It shows what "Push objectives" writes."""

from dataclasses import replace
from typing import Any

from PyQt5.QtWidgets import QWidget

from kbp_core.domain.objectives import Objective
from kbp_plugin.gui import widgets as w
from kbp_plugin.gui.state import PanelState
from kbp_plugin.gui.table_widgets import Cell, CellTable

_HEADINGS = {
    "role": "Structure",
    "kind": "Objective",
    "dose_gy": "Dose (Gy)",
    "volume_pct": "Volume (%)",
    "penalty": "Penalty",
}
_KIND_LABELS = {
    "SquaredUnderdosing": "Underdosing",
    "SquaredOverdosing": "Overdosing",
    "SquaredDeviation": "Deviation",
    "MeanDose": "Mean dose",
    "MinDVH": "Min DVH",
    "MaxDVH": "Max DVH",
}
_INITIAL_VOLUME_PCT = 50.0


class ObjectivesWidget(QWidget):
    """Shows the planner's edited objectives, else the plan's final ones, else the prediction's."""

    def __init__(self, state: PanelState, *, is_editable: bool) -> None:
        super().__init__()
        self._state, self._is_editable = state, is_editable
        self.objectives: list[Objective] = []
        self.table = CellTable(stretches=True)
        self.table.cell_edited.connect(self._edit_objective)
        self.table.itemSelectionChanged.connect(self._enable_buttons)
        self.source = w.create_label("", "quiet", wrap=True)
        self.add = w.create_button("Add", self._add_objective, "small")
        self.add.setToolTip("Add a copy of the selected objective, to edit")
        self.remove = w.create_button("Remove", self._remove_objective, "small")
        self.reset = w.create_button("Reset", lambda: state.update_request(objectives=None), "small")
        self.reset.setToolTip("Let the objectives follow from the goals again")
        buttons = w.wrap_layout(w.create_row(None, self.add, self.remove, self.reset))
        self.setLayout(w.create_column(self.source, self.table, buttons, margin=8))
        buttons.setVisible(is_editable)

    def refresh_widgets(self) -> None:
        state, view, plan_view = self._state, self._state.prediction_view, self._state.plan_view
        if not view or (state.is_updating and not state.request.objectives):
            self.objectives, source = [], ""
        elif state.request.objectives is not None:
            self.objectives = state.request.objectives
            source = (
                "Your objectives. “Plan” optimises them as they are, and the goals only judge the result."
            )
        elif plan_view and plan_view.objectives:
            subject = "this plan's ideal fluence" if plan_view.delivery_view else "this plan"
            self.objectives, source = plan_view.objectives, f"The objectives that {subject} ended with."
        elif state.request.review_directory and state.plans.records and not plan_view:
            self.objectives = []  # the starting ones are not what an override approves
            source = "An override is planned again, and its final objectives are approved. “Plan” shows them."
        elif not view.is_goal_driven:
            self.objectives, source = (
                view.objectives,
                "The protocol's own objectives. The goals only judge the plan.",
            )
        else:
            self.objectives = view.objectives
            source = "The starting objectives. “Plan” adjusts them to meet the goals, unless you edit them."
        self.source.setText(
            source if self._is_editable or not self.objectives else "matRad's objectives for these values."
        )
        names = view.structure_names if view else {}
        can_edit = self._is_editable and not state.client.find_job("write")
        rows = [[_create_cell(o, field, names, can_edit) for field in _HEADINGS] for o in self.objectives]
        self.table.set_rows(list(_HEADINGS.values()), rows, [False, False, True, True, True])
        self._enable_buttons()

    def _enable_buttons(self) -> None:
        self.add.setEnabled(bool(self.objectives))
        self.remove.setEnabled(bool(self.table.selectedItems()))
        self.reset.setEnabled(self._state.request.objectives is not None)

    def _edit_objective(self, row: int, column: int, text: str) -> None:
        field, objectives = list(_HEADINGS)[column], list(self.objectives)
        values: dict[str, Any] = {field: text if field in ("role", "kind") else w.parse_number(text)}
        if values[field] is None:
            return self._state.show_message(
                f"Invalid {_HEADINGS[field]} '{text}': expected a number.", "error"
            )
        if field == "kind":
            objective = objectives[row]
            values["volume_pct"] = (
                (objective.volume_pct or _INITIAL_VOLUME_PCT) if text.endswith("DVH") else None
            )
            values["dose_gy"] = 0.0 if text == "MeanDose" else objective.dose_gy
        objectives[row] = replace(objectives[row], **values)
        self._state.update_request(objectives=objectives)

    def _add_objective(self) -> None:
        row = self.table.currentRow() if self.table.selectedItems() else len(self.objectives) - 1
        self._state.update_request(objectives=[*self.objectives[: row + 1], *self.objectives[row:]])
        self.table.selectRow(row + 1)

    def _remove_objective(self) -> None:
        row = self.table.currentRow()
        self.table.clearSelection()
        self._state.update_request(objectives=[o for index, o in enumerate(self.objectives) if index != row])


def _create_cell(objective: Objective, field: str, names: dict[str, str], is_editable: bool) -> Cell:
    value = getattr(objective, field)
    if field in ("role", "kind"):
        choices = names if field == "role" else _KIND_LABELS
        text = choices.get(value, value)
        tooltip = text if field == "role" else f"matRad_{value}"
        return Cell(text, tooltip=tooltip, is_editable=is_editable, choices=choices)
    if value is None or (field == "dose_gy" and objective.kind == "MeanDose"):
        return Cell("")
    return Cell(f"{value:g}", is_editable=is_editable)
