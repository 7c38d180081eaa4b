"""The right of the window: reasons for review first, then goals, objectives, prediction and model details."""

from collections.abc import Iterable
from typing import Any

from PyQt5.QtWidgets import QTabWidget, QWidget

from kbp_core.diagnostics import group_diagnostics
from kbp_plugin.gui import widgets as w
from kbp_plugin.gui.goals_widget import GoalsWidget
from kbp_plugin.gui.model_details import ModelDetailsWidget
from kbp_plugin.gui.objectives_widget import ObjectivesWidget
from kbp_plugin.gui.plan_history import IDEAL, NOTHING, ComparisonKey
from kbp_plugin.gui.prediction_widget import PredictionWidget
from kbp_plugin.gui.state import PanelState
from kbp_plugin.gui.view_models import CASE_DOSE_ID, ScoredDose

_MAX_REASONS_HEIGHT_RATIO = 0.2  # to the column's height; further reasons scroll
_COMPARISON_NAMES: dict[ComparisonKey, str] = {
    CASE_DOSE_ID: "Case's dose",
    IDEAL: "Ideal",
    NOTHING: "Nothing",
}


class ResultsColumn(QWidget):
    """Without `is_editable`, only the predicted values can be changed."""

    def __init__(self, state: PanelState, *, is_editable: bool) -> None:
        super().__init__()
        self._state = state
        self.reasons = w.create_label(wrap=True)
        self._reasons_heading = w.create_label("", "heading")
        reasons = w.create_column(self._reasons_heading, self.reasons, None)
        reasons.setSpacing(1)
        self._reasons_box = w.create_scroll_area(reasons)
        self._reasons_box.setObjectName("review")
        self.goals = GoalsWidget(state, is_editable=is_editable)
        self.objectives = ObjectivesWidget(state, is_editable=is_editable)
        self.values, self.details = PredictionWidget(state), ModelDetailsWidget()
        self.notes = w.create_label(wrap=True)
        self._notes_page = w.create_scroll_area(w.create_column(self.notes, None, margin=10))
        self.tabs = QTabWidget()
        pages = self.goals, self.objectives, self.values, self._notes_page, self.details
        for page, title in zip(
            pages, ("Goals", "Objectives", "Prediction", "Notes", "Model details"), strict=True
        ):
            self.tabs.addTab(page, title)
        self.summary = w.create_label("", "heading", wrap=True)
        self.comparison = w.ComboBox(state.choose_comparison)
        self.comparison_note = w.create_label("", "quiet", wrap=True)
        self.keep = w.create_button("Keep this plan", lambda: state.keep_plan(self.keep.isChecked()), "small")
        self.keep.setCheckable(True)
        self.keep.setToolTip("Compare the next plans with this one")
        row = w.create_row(w.create_label("Compare with"), self.comparison, self.keep)
        row.setStretch(1, 1)
        footer = w.create_column(self.summary, row, self.comparison_note)
        footer.setContentsMargins(10, 6, 10, 0)
        footer.setSpacing(4)
        self.setLayout(
            page_layout := w.create_column(self._reasons_box, self.tabs, w.wrap_layout(footer, "footer"))
        )
        page_layout.setSpacing(0)
        page_layout.setStretch(1, 1)

    def list_doses(self) -> dict[str, ScoredDose | None]:
        """Return, by name, the current dose and then the one that it is compared with. Each may be missing."""
        state, key = self._state, self._state.comparison_key
        doses: dict[str, ScoredDose | None] = {"This plan": None}
        if round_view := state.round_view:
            doses = {f"Round {round_view.round_number}": round_view.scored}
        elif (record := state.plan_record) and not self.values.slider.isSliderDown():
            doses = {record.name: record.view.scored}
        if key != NOTHING and state.prediction_view:
            names = _COMPARISON_NAMES | {record.view.plan_id: record.name for record in state.plans.records}
            doses.setdefault(names[key], state.comparison.scored if state.comparison else None)
        return doses

    def refresh_widgets(self) -> None:
        state, view, doses = self._state, self._state.prediction_view, self.list_doses()
        self.goals.refresh_widgets(doses)
        self.objectives.refresh_widgets()
        self.values.refresh_widgets()
        self._show_diagnostics()
        has_model = bool(view and view.fields)
        for page, is_visible in (
            (self.objectives, view),
            (self.values, has_model),
            (self.details, has_model),
        ):
            w.set_page_visible(self.tabs, page, bool(is_visible))
        name, current = next(iter(doses.items()))
        if current:
            self.summary.setText(
                f"{name}{', still running' * bool(state.round_view)}: {current.goal_summary}"
            )
        elif state.client.find_job("plan"):
            self.summary.setText("Planning…")
        else:
            self.summary.setText("These settings are not planned yet")
        self._show_comparison()

    def resizeEvent(self, event: Any) -> None:
        super().resizeEvent(event)
        self._fit_reasons()

    def _show_diagnostics(self) -> None:
        state, view, plan_view = self._state, self._state.prediction_view, self._state.plan_view
        case_diagnostics = view.diagnostics if view else []
        # The plan's own findings, such as missed goals, come first.
        diagnostics = [d for d in (plan_view.diagnostics if plan_view else ()) if d not in case_diagnostics]
        groups = group_diagnostics([*diagnostics, *case_diagnostics])
        # The banner already shows the blocking reason.
        reasons = self._format_messages(
            m for m in groups.review_reasons if not view or m != view.blocking_reason
        )
        self._reasons_heading.setText(f"Needs review ({len(reasons)})")
        self.reasons.setText("\n".join(f"• {reason}" for reason in reasons))
        self._reasons_box.setVisible(bool(reasons))
        self._fit_reasons()
        notes, index = self._format_messages(groups.notes), self.tabs.indexOf(self._notes_page)
        self.notes.setText("\n\n".join(notes))
        if self.tabs.tabText(index) != (title := f"Notes ({len(notes)})"):
            self.tabs.setTabText(index, title)
        w.set_page_visible(self.tabs, self._notes_page, bool(notes))
        if view:
            sign_off = [state.match_view.sign_off] if state.match_view and state.match_view.sign_off else []
            self.details.set_prediction(view, self._format_messages([*sign_off, *groups.model_details]))

    def _format_messages(self, messages: Iterable[str]) -> list[str]:
        return [*map(self._state.format_message, dict.fromkeys(messages))]

    def _fit_reasons(self) -> None:
        height = (
            self.reasons.heightForWidth(self.width() - 24) + self._reasons_heading.sizeHint().height() + 10
        )
        self._reasons_box.setFixedHeight(min(height, round(_MAX_REASONS_HEIGHT_RATIO * self.height())))

    def _show_comparison(self) -> None:
        state, record = self._state, self._state.plan_record
        labels: dict[ComparisonKey, str] = {NOTHING: "Nothing"}
        labels |= {other.view.plan_id: other.label for other in state.plans.records if other is not record}
        if record and record.view.ideal:
            labels[IDEAL] = "This plan's ideal fluence"
        if state.case_view and state.case_view.has_dose:
            labels[CASE_DOSE_ID] = "The case's own dose"
        self.comparison.set_items(labels, state.comparison_key)
        self.comparison.setEnabled(len(labels) > 1 and bool(state.prediction_view))
        self.keep.setEnabled(bool(record))
        self.keep.setChecked(bool(record and record.is_kept))
        self.keep.setText("Kept" if self.keep.isChecked() else "Keep this plan")
        note = state.comparison.note if state.comparison else state.comparison_error
        w.set_text(self.comparison_note, state.format_message(note))
