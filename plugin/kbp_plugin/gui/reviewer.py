"""The physicist's window: the queue on the left, and a decision on each case."""

import getpass
from functools import partial
from pathlib import Path
from typing import Any

from PyQt5.QtCore import Qt, QUrl
from PyQt5.QtGui import QColor, QDesktopServices
from PyQt5.QtWidgets import QLineEdit, QListWidget, QListWidgetItem

from kbp_core.planning.options import PlanOptions
from kbp_plugin.gui import widgets as w
from kbp_plugin.gui.plan_history import are_values_close
from kbp_plugin.gui.view_models import PlanRequest, PlanView
from kbp_plugin.gui.window import BasePanel

_PENDING_STATUSES = ("stale", "flagged", "open")
_BUTTON_LABELS = {"accepted": "Accept", "overridden": "Override", "rejected": "Reject"}


class ReviewPanel(BasePanel):
    """Shows each result of `directory`, and records the reviewer's decisions."""

    def __init__(
        self,
        directory: Path,
        *,
        reviewer: str | None = None,
        matrad: Path | None = None,
        keep_identifiers: bool = False,
    ) -> None:
        super().__init__(is_editable=False)
        self._options = PlanOptions(matrad=matrad)
        self._directory, self._keep_identifiers = str(directory), keep_identifiers
        self.items: dict[str, dict[str, Any]] = {}
        self.case = ""
        self._is_restored = False
        self.setWindowTitle(f"Review of {directory.name} – matrad-kbp")
        self.queue = QListWidget(uniformItemSizes=True, spacing=3, textElideMode=Qt.TextElideMode.ElideMiddle)
        self.queue.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.queue.currentRowChanged.connect(self._select_case)
        self.reviewer = QLineEdit(reviewer or getpass.getuser(), maximumWidth=180)
        self.label = QLineEdit(placeholderText="Identifies the case on the page to sign", maxLength=80)
        self.reason = QLineEdit(
            placeholderText="Reason (to override, reject, or accept unmet goals)", maxLength=400
        )
        self.reason.textChanged.connect(self.refresh_widgets)
        self.decisions = {
            name: w.create_button(verb, partial(self._record_decision, name))
            for name, verb in _BUTTON_LABELS.items()
        }
        self.report = w.create_button("Report", self._open_report)
        self.status_label, self._count_label = w.create_label(wrap=True), w.create_label("", "heading")
        self._start_label = w.create_label("", "title")
        left = w.wrap_layout(w.create_column(self._count_label, self.queue, margin=10), "card")
        self.build_layout(
            top=w.create_row(w.create_label("Reviewer"), self.reviewer),
            left_pages={"Queue": left},
            start=w.wrap_layout(w.create_row(None, self._start_label, None), "card"),
            below=w.create_column(
                self.status_label,
                w.create_row(w.create_label("Label"), self.label),
                self.reason,
                w.create_row(*self.decisions.values()),
                w.create_row(self.plan, self.stop, self.report, self.push),
            ),
        )
        self.state.submit_job("queue", "Reading the queue", self._fill_queue, "list_queue", self._directory)

    def refresh_widgets(self) -> None:
        state, prediction_view, item = self.state, self.state.prediction_view, self.items.get(self.case, {})
        approved_values = item["history"][-1]["final"] if item.get("file") else None
        if prediction_view and not self._is_restored:
            return self._restore_result(approved_values)
        super().refresh_widgets()
        self.title.setText(self.case if self.case not in ("", ".") else Path(self._directory).name)
        self._start_label.setText(
            "Reading…" if state.client.find_job("case", "queue") else "Choose a case on the left"
        )
        pending_count = sum(entry["status"] in _PENDING_STATUSES for entry in self.items.values())
        self._count_label.setText(f"{pending_count} of {len(self.items)} to review")
        self.queue.setEnabled(not state.client.find_job("write"))
        status = item.get("status", "")
        flags_shown = status == "flagged" and bool(state.plan_view)
        w.set_text(
            self.status_label,
            f"{status.capitalize()}. {item['detail']}" if item.get("detail") and not flags_shown else "",
        )
        w.set_style(
            self.status_label, "done" if approved_values else "error" if status == "rejected" else "review"
        )
        is_edited = prediction_view is not None and not are_values_close(
            prediction_view.values, prediction_view.unedited
        )
        if state.plan_view and not is_edited:  # a new plan would hide the stored one, which Accept approves
            self.plan.setEnabled(False)
        has_reason = bool(self.reason.text().strip())
        allowed = {
            "accepted": self.ready and not is_edited and (has_reason or not item.get("needs_reason")),
            "overridden": self.ready and is_edited and has_reason,
            "rejected": bool(prediction_view) and has_reason and not state.client.find_job("write"),
        }
        for outcome, button in self.decisions.items():
            button.setEnabled(allowed[outcome])
            w.set_style(button, "primary" if outcome == ("overridden" if is_edited else "accepted") else "")
        self.decisions["accepted"].setToolTip(
            "A goal was missed or not evaluated, so accepting needs a reason"
            if item.get("needs_reason")
            else ""
        )
        self.report.setEnabled(bool(item.get("report")))
        self.push.setEnabled(
            bool(
                self.ready
                and prediction_view
                and approved_values
                and are_values_close(approved_values, prediction_view.values)
            )
        )
        self.push.setToolTip("" if self.push.isEnabled() else "Only accepted or overridden values are pushed")

    def _restore_result(self, approved_values: dict[str, float] | None) -> None:
        """Load the stored plan, and apply the values of an earlier override."""
        state, prediction_view, self._is_restored = self.state, self.state.prediction_view, True
        assert prediction_view
        if approved_values and not are_values_close(approved_values, prediction_view.values):
            state.apply_edit(approved_values)

        def handle_result(plan_view: PlanView | None) -> None:
            if plan_view:
                state.plans.add_plan(state.request, plan_view, "Stored plan")

        state.submit_job("stored", "Reading the plan", handle_result, "read_stored_plan", state.request)

    def _fill_queue(self, items: list[dict[str, Any]]) -> None:
        self.items = {item["case"]: item for item in items}
        for item in items:
            self.queue.addItem(entry := QListWidgetItem())
            self._update_entry(entry, item)
        self.queue.setCurrentRow(0)

    def _update_entry(self, entry: Any, item: dict[str, Any]) -> None:
        name = Path(self._directory).name if item["case"] == "." else item["case"]
        entry.setText(f"{name}\n{item['status']}")
        entry.setForeground(QColor(w.STATUS_COLOURS.get(item["status"], "#1c2430")))

    def _select_case(self, row: int) -> None:
        self.case, self._is_restored = list(self.items)[row], False
        self.state.open_case(
            PlanRequest(options=self._options, review_directory=self._directory, review_case=self.case),
            predict=True,
        )
        self.reason.clear()
        self.label.clear()

    def _record_decision(self, outcome: str) -> None:
        def handle_result(item: dict[str, Any]) -> None:
            self.items[item["case"]] = item
            self._update_entry(self.queue.currentItem(), item)
            self.reason.clear()
            statuses = [entry["status"] for entry in self.items.values()]
            later_rows = range(self.queue.currentRow() + 1, len(statuses))
            if (
                row := next((row for row in later_rows if statuses[row] in _PENDING_STATUSES), None)
            ) is not None:
                self.queue.setCurrentRow(row)
            self.state.show_message(f"{item['case']}: {outcome}, and recorded.")

        reason, reviewer = self.reason.text(), self.reviewer.text()
        job = "record_decision", self.state.request, outcome, reason, reviewer, self._keep_identifiers
        self.state.submit_job("write", "Recording", handle_result, *job, self.label.text())

    def _open_report(self) -> None:
        QDesktopServices.openUrl(QUrl.fromLocalFile(self.items[self.case]["report"]))
