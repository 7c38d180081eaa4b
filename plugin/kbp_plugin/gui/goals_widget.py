"""The editable table of clinical goals, with the results of the plan and of the dose that it is compared with."""

from dataclasses import replace
from pathlib import Path

from PyQt5.QtWidgets import QComboBox, QFileDialog, QLineEdit, QWidget

from kbp_core.protocols.goal_cells import GoalCells
from kbp_plugin.gui import widgets as w
from kbp_plugin.gui.dialogs import prompt_output_file
from kbp_plugin.gui.state import PanelState
from kbp_plugin.gui.table_widgets import Cell, CellTable
from kbp_plugin.gui.view_models import GoalOutcome, ScoredDose

_FIELDS = ("structure", "metric", "goal", "variation", "priority", "points")
_TOOLTIPS = {
    "metric": "As in V50Gy[%], D95%[Gy], D0.03cc[Gy], Mean[Gy] or Max[Gy]",
    "variation": "A looser bound. A miss within it is a minor deviation",
    "priority": "1 is the highest. A goal never gives way to one of lower priority",
}
_COMMON_METRICS = (
    "Mean[Gy]",
    "Max[Gy]",
    "D0.03cc[Gy]",
    "D95%[Gy]",
    "D98%[%]",
    "V20Gy[%]",
    "V50Gy[%]",
    "V95%[%]",
)
_STATUS_MARKS = {"passed": "✓ ", "failed": "✗ ", "impossible": "✗ ", "minor deviation": "△ "}
_FILE_FILTER = "Goals (*.csv *.txt *.tsv);;All files (*)"


class GoalsWidget(QWidget):
    """Without `is_editable`, it only displays the goals and their results."""

    def __init__(self, state: PanelState, *, is_editable: bool) -> None:
        super().__init__()
        self._state, self._is_editable = state, is_editable
        self._goals: list[GoalCells] = []
        self.table = CellTable(stretches=True)
        self.table.cell_edited.connect(self._edit_goal)
        self.table.itemSelectionChanged.connect(self._show_selection)
        self.source = w.create_label("", "quiet", wrap=True)
        self.load = w.create_button("Load goals…", self._load_goals, "small")
        self.save = w.create_button("Save goals…", self._choose_output, "small")
        self.reset = w.create_button("Reset", lambda: state.update_options({"goals": None}), "small")
        self.reset.setToolTip("Back to the protocol's goals")
        self.remove = w.create_button("Remove", self._remove_goal, "small")
        self.remove.setToolTip("Remove the selected goal")
        self.conversion = w.create_label(wrap=True)
        self.adopt = w.create_button("Use these limits", lambda: state.set_goals(self._goals), "small")
        self._conversion_box = w.wrap_layout(w.create_row(self.conversion, self.adopt))
        self.new_structure = w.ComboBox(lambda _: None)
        self.new_metric = QComboBox(editable=True, toolTip=_TOOLTIPS["metric"], minimumWidth=104)
        self.new_metric.addItems(_COMMON_METRICS)
        self.new_relation = QComboBox()
        self.new_relation.addItems(["≤", "≥"])
        self.new_limit = QLineEdit(placeholderText="Limit", maximumWidth=50)
        self.new_limit.returnPressed.connect(self._add_goal)
        self.add = w.create_button("Add", self._add_goal, "small")
        self.note = w.create_label("", "quiet", wrap=True)
        top = w.create_row(self.source, self.load, self.save, self.reset)
        bottom = w.create_row(
            self.new_structure, self.new_metric, self.new_relation, self.new_limit, self.add, self.remove
        )
        for row in (top, bottom, self._conversion_box.layout()):
            row.setStretch(0, 1)
        self._editors = [w.wrap_layout(top), w.wrap_layout(bottom)]
        self.setLayout(
            w.create_column(
                self._editors[0], self._conversion_box, self.table, self.note, self._editors[1], margin=8
            )
        )
        for widget in (*self._editors, self._conversion_box):
            widget.setVisible(is_editable)

    def refresh_widgets(self, columns: dict[str, ScoredDose | None]) -> None:
        """Show the goals, with a column of results for each heading of `columns`."""
        state, match_view = self._state, self._state.match_view
        request, self._goals = state.request, state.goals
        # Rows of an earlier request must not become the planner's own.
        is_current = request.goals is not None or not state.is_updating
        can_edit = self._is_editable and is_current and not state.client.find_job("write")
        fields = [name for name in _FIELDS if name != "points" or any(goal.points for goal in self._goals)]
        labels = self._list_structure_labels()
        outcomes = [dict(zip(s.goals, s.outcomes, strict=True)) if s else {} for s in columns.values()]
        rows = [
            [
                *(_create_goal_cell(goal, name, labels, can_edit) for name in fields),
                *(_create_outcome_cell(results.get(goal)) for results in outcomes),
            ]
            for goal in self._goals
        ]
        self.table.set_rows([*map(str.capitalize, fields), *columns], rows)
        self.new_structure.set_items(labels, self.new_structure.currentData() or next(iter(labels), None))
        origin = f"From {Path(request.options.goals).name}" if request.options.goals else "From the protocol"
        origin += ", edited" if request.goals is not None else ". Click a cell to edit."
        self.source.setText(
            origin if self._goals or not self._is_editable else "Complete the set-up to see the goals."
        )
        is_valid = bool(match_view and not match_view.error and not state.is_updating)
        self.save.setEnabled(bool(self._goals) and is_valid)
        self.reset.setEnabled(bool(request.options.goals) or request.goals is not None)
        self.add.setEnabled(can_edit and (is_valid or request.goals is not None))
        converted_from = match_view.goals_converted_from if match_view else ""
        self._conversion_box.setVisible(bool(converted_from))
        self.adopt.setVisible(self._is_editable)
        self.adopt.setEnabled(can_edit)
        self.conversion.setText(
            f"Some limits were converted from {converted_from}, and only guide the optimiser."
            + " They are judged once you use or edit them." * self._is_editable
        )
        self._show_selection()

    def save_goals(self, path: Path | str, *, force: bool = False) -> None:
        """Write the displayed goals as a goals file. `force` overwrites an existing file."""
        job = "save_goals", self._state.request, self._goals, str(path), force
        self._state.submit_job("write", "Saving", lambda _: self._state.show_message(f"Saved {path}."), *job)

    def _list_structure_labels(self) -> dict[str, str]:
        """Map each value that a goal's structure may have to its label."""
        case_view, match_view = self._state.case_view, self._state.match_view
        if not (case_view and match_view):
            return {}
        entries = zip(
            case_view.structure_keys, case_view.structures.values(), case_view.volumes_cc, strict=True
        )
        labels = {
            key: name if key == name else f"{name} ({key})" for key, name, volume_cc in entries if volume_cc
        }
        roles = dict.fromkeys(goal.structure for goal in self._goals if goal.structure not in labels)
        return labels | {role: match_view.role_labels.get(role, role) for role in roles}

    def _show_selection(self) -> None:
        row = self.table.currentRow() if self.table.selectedItems() else -1
        cells = self.table.rows[row] if 0 <= row < len(self.table.rows) else []
        self.remove.setEnabled(bool(cells) and cells[0].is_editable)
        w.set_text(
            self.note, next((cell.tooltip for cell in cells[len(_FIELDS) - 1 :] if "." in cell.tooltip), "")
        )

    def _edit_goal(self, row: int, column: int, text: str) -> None:
        goals, name = list(self._goals), _FIELDS[column]
        if name == "goal" and text[:1].isdigit():  # a number alone keeps the relation
            text = f"{goals[row].goal.partition(' ')[0]} {text}"
        goals[row] = replace(goals[row], **{name: text, "source": ""})
        self._state.set_goals(goals)

    def _add_goal(self) -> None:
        if not (limit := self.new_limit.text().strip()):
            return self.new_limit.setFocus()
        if self.add.isEnabled():
            self.new_limit.clear()
            goal = f"{self.new_relation.currentText()} {limit}"
            row = GoalCells(self.new_structure.currentData(), self.new_metric.currentText().strip(), goal)
            self._state.set_goals([*self._goals, row])
            self.table.scrollToBottom()

    def _remove_goal(self) -> None:
        row = self.table.currentRow()
        self.table.clearSelection()
        self._state.set_goals([goal for index, goal in enumerate(self._goals) if index != row])

    def _load_goals(self) -> None:
        if path := QFileDialog.getOpenFileName(self, "Load goals", filter=_FILE_FILTER)[0]:
            self._state.update_options({"goals": path})

    def _choose_output(self) -> None:
        if path := prompt_output_file(self, "Save the goals", "Goals (*.csv)", "goals.csv"):
            self.save_goals(path, force=path.exists())


def _create_goal_cell(goal: GoalCells, name: str, labels: dict[str, str], is_editable: bool) -> Cell:
    if name == "structure":
        label = labels.get(goal.structure, goal.structure)
        tooltip = f"{label} (source: {goal.source})" if goal.source else label
        return Cell(label, tooltip=tooltip, is_editable=is_editable, choices=labels)
    return Cell(getattr(goal, name), tooltip=_TOOLTIPS.get(name, "") * is_editable, is_editable=is_editable)


def _create_outcome_cell(outcome: GoalOutcome | None) -> Cell:
    if outcome is None:
        return Cell("")
    parts = [outcome.status.capitalize(), outcome.points and f"{outcome.points} points", outcome.note]
    is_evaluated = outcome.status in _STATUS_MARKS
    return Cell(
        _STATUS_MARKS.get(outcome.status, "") + outcome.value.replace("not evaluated", "not judged"),
        w.STATUS_COLOURS[outcome.status] if is_evaluated else w.QUIET_COLOUR,
        ". ".join(filter(None, parts)),
    )
