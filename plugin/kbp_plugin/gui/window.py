"""The base class of the planner's and the reviewer's windows."""

import traceback
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from PyQt5.QtCore import Qt
from PyQt5.QtWidgets import (
    QApplication,
    QLayout,
    QMainWindow,
    QProgressBar,
    QShortcut,
    QSplitter,
    QStackedWidget,
    QStatusBar,
    QTabWidget,
    QWidget,
)

from kbp_core.diagnostics import Diagnostic
from kbp_plugin import NOTICE
from kbp_plugin.gui import widgets as w
from kbp_plugin.gui.dose_area import DoseArea
from kbp_plugin.gui.results_column import ResultsColumn
from kbp_plugin.gui.state import PanelState
from kbp_plugin.gui.structures_widget import StructuresWidget

_LEFT_WIDTH, _RIGHT_WIDTH = 262, 524
_SLICE_HINT = (
    "Slices: scroll to step, with Ctrl to zoom. Click to move the planes. Right-drag for window and level."
)


class BasePanel(QMainWindow):
    """Shows the case in the middle and its results on the right. Subclasses call `build_layout`."""

    def __init__(self, *, is_editable: bool) -> None:
        super().__init__()
        self.state = state = PanelState()
        self.octave_pid: int | None = None
        self.setStyleSheet(w.STYLE)
        self.title, self.headline = w.create_label("", "title"), w.create_label("", "quiet", wrap=True)
        self.banner = w.create_label(wrap=True)
        self.left_tabs, self.structures = QTabWidget(), StructuresWidget()
        self.doses, self.results = DoseArea(state), ResultsColumn(state, is_editable=is_editable)
        self.undo = w.create_button("Undo", state.undo_edit, shortcut="Ctrl+Z")
        self.redo = w.create_button("Redo", state.redo_edit, shortcut="Ctrl+Shift+Z")
        self.plan = w.create_button("Plan", self.start_plan, shortcut="Ctrl+P")
        QShortcut("Ctrl+Return", self, self.plan.click)
        self.stop = w.create_button("Stop, keep best", state.stop_plan)
        self.stop.setToolTip("End the optimisation with the best plan so far")
        self.push = w.create_button("Push objectives", self.push_to_matrad, shortcut="Ctrl+M")
        self.cancel = w.create_button("Cancel", state.cancel_jobs, shortcut="Esc")
        self.cancel.setStyleSheet("padding: 1px 9px")
        self.stage, self._bar = w.create_label(), QProgressBar(textVisible=False, maximumWidth=160)
        self.stage.setMinimumWidth(1)
        self._pages = QStackedWidget()
        status = QStatusBar(sizeGripEnabled=False, minimumHeight=26)
        status.addWidget(
            w.wrap_layout(w.create_row(w.create_label(" "), self.stage, self._bar, self.cancel, None)), 1
        )
        status.addPermanentWidget(w.create_label(f"{NOTICE}  ", "quiet"))
        self.setStatusBar(status)
        self._log_text = ""
        state.client.progress_changed.connect(self._show_progress)
        state.client.log_received.connect(self._show_log)
        self.results.values.slider_moved.connect(self._handle_slider)
        self.results.tabs.currentChanged.connect(self._enable_preview, Qt.ConnectionType.QueuedConnection)
        self.structures.visibility_changed.connect(self._show_doses)
        self.structures.centre_chosen.connect(lambda mm: self.doses.slices.set_position(np.array(mm)))
        screen: Any = QApplication.primaryScreen()
        geometry = screen.availableGeometry()
        self.resize(min(1600, geometry.width()), min(900, geometry.height() - 30))

    def build_layout(
        self, *, top: QLayout, left_pages: dict[str, QWidget], start: QWidget, below: QLayout
    ) -> None:
        """Lay out the window. `start` shows until a case is open, and `below` is under the results."""
        for title, widget in left_pages.items():
            self.left_tabs.addTab(widget, title)
        self.left_tabs.insertTab(1, self.structures, "Structures")
        self.left_tabs.setFixedWidth(_LEFT_WIDTH)
        below.setContentsMargins(10, 2, 10, 10)
        right = w.wrap_layout(w.create_column(self.results, below), "card")
        right.setMinimumWidth(420)
        splitter = QSplitter(childrenCollapsible=False, handleWidth=6)
        for stretch, widget in ((1, self.doses), (0, right)):
            splitter.addWidget(widget)
            splitter.setStretchFactor(splitter.indexOf(widget), stretch)
        splitter.setSizes([400, _RIGHT_WIDTH])
        self._pages.addWidget(start)
        self._pages.addWidget(splitter)
        heading = w.create_row(self.title, self.headline, w.create_row(self.undo, self.redo), top)
        heading.setStretch(1, 1)
        heading.setSpacing(12)
        page = w.create_column(heading, self.banner, w.create_row(self.left_tabs, self._pages))
        page.setContentsMargins(8, 8, 8, 0)
        page.setStretch(2, 1)
        self.setCentralWidget(w.wrap_layout(page))
        self.state.changed.connect(self.refresh_widgets)

    @property
    def can_plan(self) -> bool:
        """Whether there are objectives, and neither planning nor writing is in progress."""
        view = self.state.prediction_view
        return bool(view and not view.blocking_reason and not self.state.client.find_job("plan", "write"))

    @property
    def ready(self) -> bool:
        """Whether planning is possible, and the displayed objectives are those of the current request."""
        return self.can_plan and not self.state.is_updating

    def refresh_widgets(self) -> None:
        """Update every widget from `state`."""
        state, view, plan_job = self.state, self.state.prediction_view, self.state.client.find_job("plan")
        if self._pages.currentIndex() != bool(state.case_view):
            self._pages.setCurrentIndex(int(bool(state.case_view)))
            self.doses.slices.planes[2].setFocus()
        self.headline.setText(view.headline if view else "")
        self._show_banner()
        self.structures.set_structures(state.case_view, state.match_view.styles if state.match_view else [])
        self.results.refresh_widgets()
        self._show_doses()
        for button, is_possible in ((self.undo, state.can_undo), (self.redo, state.can_redo)):
            button.setVisible(bool(state.case_view))
            button.setEnabled(is_possible and not state.client.find_job("write"))
        self.plan.setEnabled(self.can_plan)
        self.plan.setVisible(bool(view) and not plan_job)
        self.stop.setVisible(bool(plan_job))
        self.stop.setEnabled(bool(plan_job and state.round_view and not plan_job.is_stopping))
        self._show_progress()

    def start_plan(self) -> None:
        """Plan the current request, and show the goals as they are met."""
        self.results.tabs.setCurrentWidget(self.results.goals)
        self.results.goals.table.setFocus()
        self.state.start_plan()

    def push_to_matrad(self, *, includes_dose: bool = False) -> None:
        """Open matRad's window with the displayed objectives or, with `includes_dose`, the displayed plan."""

        def handle_result(result: tuple[int, list[Diagnostic]]) -> None:
            self.octave_pid, notes = result
            steps = "objectives. There, press Calc. Dose Influence, then Optimize"
            text = f"matRad is open with {'this plan' if includes_dose else f'these {steps}'}."
            self.show_push_message(text, notes, includes_dose=includes_dose)

        submit = partial(self.state.submit_job, "write", "Writing the case", handle_result, "push_to_matrad")
        if arguments := self.get_push_arguments(includes_dose):
            submit(*arguments, includes_dose)

    def get_push_arguments(self, includes_dose: bool) -> tuple[object, ...]:
        """Return the request and the displayed plan's id, or () if a last edit has not been displayed yet."""
        plan_view = self.state.plan_view
        if not self.ready or (includes_dose and not plan_view):
            return ()
        return self.state.request, plan_view.plan_id if plan_view else None

    def show_push_message(
        self, text: str, notes: Sequence[Diagnostic] = (), *, includes_dose: bool = False
    ) -> None:
        """Confirm a push or a save, with the reasons why matRad's own dose will differ."""
        diagnostics = self.state.prediction_view.diagnostics if self.state.prediction_view else []
        warnings = [
            *notes,
            *(d for d in diagnostics if d.code == "pencil_beam_in_lung" and not includes_dose),
        ]
        self.state.show_message(
            " ".join([text, *(d.message for d in warnings)]), "review" if warnings else "done"
        )

    def report_exception(self, error_type: type[BaseException], error: BaseException, trace: Any) -> None:
        """Show an uncaught exception in the banner. This is the `sys.excepthook`."""
        traceback.print_exception(error)
        w.set_style(self.banner, "error")
        w.set_text(self.banner, f"Internal error ({error!r}). Please report it.")

    def closeEvent(self, event: Any) -> None:
        self.state.client.stop_worker()
        super().closeEvent(event)

    def _show_banner(self) -> None:
        text, style = self.state.message or ("", "")
        if (reason := self._get_blocking_reason()) and style != "error":
            notice = f" {text}" if style == "review" else ""
            text, style = self.state.format_message(reason) + notice, "review"
        w.set_style(self.banner, style)
        w.set_text(self.banner, text)

    def _show_doses(self) -> None:
        state, view = self.state, self.state.prediction_view
        if state.client.find_job("preview", "plan"):
            placeholder = "Calculating the dose…"
        elif self._get_blocking_reason():
            placeholder = "Resolve the message above to continue."
        else:
            placeholder = (
                f"Press “{'Plan' if view else 'Predict objectives'}” for the dose-volume histograms."
            )
        has_preview = view and view.tradeoff_terms and state.is_preview_enabled
        ratio = self.results.values.ratio if has_preview else None
        self.doses.refresh_widgets(
            self.results.list_doses(), self.structures.hidden_indices, ratio, placeholder
        )

    def _handle_slider(self) -> None:
        self.results.refresh_widgets()  # the plan's results are hidden while the slider moves
        self._show_doses()

    def _enable_preview(self) -> None:
        """Compute the slider's plans only while it is shown, since they take as long as a plan."""
        is_shown = self.results.tabs.currentWidget() is self.results.values
        if is_shown != self.state.is_preview_enabled:
            self.state.is_preview_enabled = is_shown
            self.state.publish_changes()

    def _get_blocking_reason(self) -> str:
        match_view, view = self.state.match_view, self.state.prediction_view
        return (match_view and match_view.error) or (view and view.blocking_reason) or ""

    def _show_log(self, text: str) -> None:
        self._log_text = text
        self._show_progress()

    def _show_progress(self) -> None:
        client, plan_view = self.state.client, self.state.plan_view
        job = client.find_job("write", "plan", "case", "queue", "stored", "comparison", "bands", "preview")
        self._log_text = self._log_text if job else ""
        hint = _SLICE_HINT if self.state.case_view else ""
        stage = job and ("Stopping after this round" if job.is_stopping else job.stage)
        self.stage.setText(f"{stage}…  {self._log_text}" if job else plan_view.method if plan_view else hint)
        self._bar.setVisible(bool(job))
        self._bar.setMaximum(0 if job and job.completed_fraction is None else 100)
        self._bar.setValue(round(100 * ((job and job.completed_fraction) or 0)))
        # Writing a file cannot be cancelled, but starting matRad can.
        can_cancel = job and (job.channel == "plan" or job.stage == "Opening matRad")
        self.cancel.setVisible(bool(can_cancel or (client.find_job("case") and not self.state.case_view)))
