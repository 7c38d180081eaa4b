"""The planner's window: open, predict, plan, compare, push."""

from collections.abc import Sequence
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any

from PyQt5.QtCore import Qt
from PyQt5.QtWidgets import QFileDialog

from kbp_core.planning.options import PlanOptions
from kbp_plugin.gui import widgets as w
from kbp_plugin.gui.dialogs import confirm_overwrite, prompt_output_file
from kbp_plugin.gui.roles_widget import RolesWidget
from kbp_plugin.gui.settings_widget import SettingsWidget, create_phases_check_box
from kbp_plugin.gui.view_models import PlanRequest
from kbp_plugin.gui.window import BasePanel
from kbp_plugin.results.file_names import DICOM_DIRECTORY, PLAN_FILE, REPORT_FILE, RESULT_FILE

_CASE_OPTION_NAMES = ("prescription", "mapping", "targets", "density", "sum_phases")


class PlannerPanel(BasePanel):
    """With `push_to`, it serves matRad's button: the case is fixed, and a push writes that file and closes it."""

    def __init__(
        self,
        paths: Sequence[Path] = (),
        options: PlanOptions | None = None,
        *,
        push_to: Path | None = None,
        keep_identifiers: bool = False,
    ) -> None:
        super().__init__(is_editable=True)
        self._options, self._push_to = options or PlanOptions(), push_to
        self._keep_identifiers = keep_identifiers
        self._had_missing_role = False
        self.settings, self.roles = SettingsWidget(self.state), RolesWidget(self.state)
        self.predict = w.create_button("Predict objectives", self._predict_objectives, "primary")
        self.confirm = w.create_button("", self._confirm_prescription, "primary")
        self.save = w.create_button("Save…", self._choose_output, shortcut="Ctrl+S")
        self.export = w.create_button("Export…", self._choose_export, shortcut="Ctrl+E")
        self.push_plan = w.create_button(
            "Push plan", partial(self.push_to_matrad, includes_dose=True), shortcut="Ctrl+Shift+M"
        )
        for button, tooltip in {
            self.plan: "Optimise the dose to meet the goals",
            self.save: "Save the case with its beams and objectives as a .mat file",
            self.export: "Export the plan, its report and, if it is deliverable, its DICOM files",
            self.push: "Give matRad the beams and objectives, to optimise there",
            self.push_plan: "Give matRad this plan with its dose",
        }.items():
            button.setToolTip(f"{tooltip} ({button.toolTip()})")
        self._open_buttons_box = w.wrap_layout(self._create_open_buttons(""))
        self._start_label = w.create_label("", "title")
        self._start_buttons_box = w.wrap_layout(self._create_start_buttons())
        self.sum_phases = create_phases_check_box(self.state)  # for a case that does not open without it
        start = w.create_column(
            None,
            w.create_row(None, self._start_label, None),
            w.create_row(None, self.sum_phases, None),
            self._start_buttons_box,
            None,
        )
        start.setSpacing(18)
        actions = w.create_row(
            self.predict, self.plan, self.stop, self.save, self.export, self.push, self.push_plan
        )
        for index in range(3):  # one of them is shown at a time
            actions.setStretch(index, 1)
        self.build_layout(
            top=w.create_row(self._open_buttons_box),
            left_pages={"Set-up": self.settings, "Roles": self.roles},
            start=w.wrap_layout(start, "card"),
            below=w.create_column(self.confirm, actions),
        )
        self.setAcceptDrops(push_to is None)
        self.refresh_widgets()
        if paths:
            self.open_case(paths)

    def open_case(self, paths: Sequence[Path | str]) -> None:
        """Open the case in `paths`: a matRad file, or DICOM files or directories."""
        request = PlanRequest([str(Path(path).absolute()) for path in paths], self._options)
        # These fit one case only.
        self._options = request.replace_options(**dict.fromkeys(_CASE_OPTION_NAMES)).options
        self.state.open_case(request, predict=self._push_to is not None)

    def save_objectives(self, path: Path | str, *, force: bool = False) -> None:
        """Write the case with the displayed beams and objectives to `path`. `force` overwrites a user's file."""

        def handle_result(replaced: list[str]) -> None:
            details = f" Replaced in it: {'; '.join(replaced)}." if replaced else ""
            self.show_push_message(f"Saved {path}.{details[:500]}{'…' * (len(details) > 500)}")

        if arguments := self.get_push_arguments(includes_dose=False):
            job = *arguments, str(path), force, self._keep_identifiers
            self.state.submit_job("write", "Saving", handle_result, "save_objectives", *job)

    def export_plan(self, directory: Path | str, *, force: bool = False) -> None:
        """Write the displayed plan's output directory. `force` overwrites a user's files."""
        if plan_view := self.state.plan_view:
            files = f"{PLAN_FILE}, {REPORT_FILE}" + f", {DICOM_DIRECTORY}/" * bool(plan_view.delivery_view)
            message = f"Wrote {files} and {RESULT_FILE} to {directory}."
            job = (
                "export_plan",
                self.state.request,
                plan_view.plan_id,
                str(directory),
                force,
                self._keep_identifiers,
            )
            self.state.submit_job("write", "Exporting", lambda _: self.state.show_message(message), *job)

    def push_to_matrad(self, *, includes_dose: bool = False) -> None:
        if self._push_to is None:
            return super().push_to_matrad(includes_dose=includes_dose)
        if arguments := self.get_push_arguments(includes_dose):
            job = *arguments, includes_dose, str(self._push_to)
            self.state.submit_job("write", "Pushing", lambda _: self.close(), "write_push_file", *job)

    def refresh_widgets(self) -> None:
        super().refresh_widgets()
        state = self.state
        name = "matRad's case" if self._push_to else state.case_view.name if state.case_view else ""
        self.title.setText(name or "matrad-kbp")
        self.setWindowTitle(f"{name} – matrad-kbp" if name else "matrad-kbp")
        is_reading = bool(state.client.find_job("case"))
        idle_text = (
            "Close this window to return to matRad"
            if self._push_to
            else "Drop a DICOM folder or a matRad file here"
        )
        self._start_label.setText("Reading the case…" if is_reading else idle_text)
        self._start_buttons_box.setVisible(not (is_reading or self._push_to))
        self._open_buttons_box.setVisible(bool(state.case_view or is_reading) and not self._push_to)
        is_unread = state.request.paths and not (state.case_view or is_reading or self._push_to)
        self.sum_phases.setVisible(bool(is_unread) and not state.request.paths[0].lower().endswith(".mat"))
        self.left_tabs.setVisible(bool(state.case_view))
        self.settings.refresh_widgets()
        self.roles.refresh_widgets()
        if self.roles.has_missing_role and not self._had_missing_role:
            self.left_tabs.setCurrentWidget(self.roles)
        self._had_missing_role = self.roles.has_missing_role
        self._show_actions()

    def _show_actions(self) -> None:
        """Show the next step as the primary button."""
        state, match_view, has_plan = self.state, self.state.match_view, bool(self.state.plan_view)
        needs_confirmation = bool(
            state.prediction_view and match_view and match_view.is_prescription_unconfirmed
        )
        self.predict.setVisible(state.prediction_view is None)
        self.predict.setEnabled(bool(match_view and (state.is_updating or not match_view.error)))
        self.export.setVisible(state.prediction_view is not None)  # leaves room for the longer button
        self.confirm.setVisible(needs_confirmation)
        if match_view and needs_confirmation:
            self.confirm.setText(f"Confirm {match_view.dose_gy:g} Gy in {match_view.fractions} fractions")
        for button in (self.save, self.push):
            button.setEnabled(self.ready)
        for button in (self.export, self.push_plan):
            button.setEnabled(self.ready and has_plan)
        w.set_style(self.plan, "" if has_plan else "primary")
        w.set_style(self.push_plan, "primary" if has_plan else "")

    def dragEnterEvent(self, event: Any) -> None:
        if _get_dropped_paths(event):
            event.setDropAction(Qt.DropAction.CopyAction)  # a move would delete the user's files
            event.accept()

    def dropEvent(self, event: Any) -> None:
        self.dragEnterEvent(event)
        self.open_case(_get_dropped_paths(event))

    def closeEvent(self, event: Any) -> None:
        if self._push_to and self.state.client.find_job("write"):  # matRad must not read a partial file
            return event.ignore()
        super().closeEvent(event)

    def _create_open_buttons(self, style: str) -> Any:
        return w.create_row(
            w.create_button("Open DICOM folder…", self._choose_directory, style),
            w.create_button("Open .mat file…", self._choose_files, style, shortcut="Ctrl+O"),
        )

    def _create_start_buttons(self) -> Any:
        paths = sorted(Path(str(files("kbp_samples"))).glob("*.mat"))
        self.samples = {
            p.stem: w.create_button(p.stem.capitalize(), partial(self.open_case, [p])) for p in paths
        }
        samples = w.create_row(
            None, w.create_label("Or try a synthetic patient:", "quiet"), *self.samples.values(), None
        )
        layout = w.create_column(w.create_row(None, self._create_open_buttons("primary"), None), samples)
        layout.setSpacing(28)
        return layout

    def _get_last_directory(self) -> Path:
        return next((Path(path).parent for path in self.state.request.paths), Path.cwd())

    def _choose_directory(self) -> None:
        if directory := QFileDialog.getExistingDirectory(
            self, "Open a DICOM folder", str(self._get_last_directory())
        ):
            self.open_case([directory])

    def _choose_files(self) -> None:
        name_filter = "matRad files (*.mat *.MAT);;DICOM files (*)"
        if paths := QFileDialog.getOpenFileNames(
            self, "Open a case", str(self._get_last_directory()), name_filter
        )[0]:
            self.open_case(paths)

    def _choose_output(self) -> None:
        name = f"{Path(self.state.request.paths[0]).stem}-objectives.mat"
        if path := prompt_output_file(self, "Save for matRad", "matRad files (*.mat)", name):
            self.save_objectives(path, force=path.exists())

    def _choose_export(self) -> None:
        if not (directory := QFileDialog.getExistingDirectory(self, "Export the plan to a folder")):
            return
        names = [name for name in (PLAN_FILE, REPORT_FILE, RESULT_FILE) if Path(directory, name).exists()]
        if not names or confirm_overwrite(self, names):
            self.export_plan(directory, force=bool(names))

    def _predict_objectives(self) -> None:
        self.results.goals.table.setFocus()  # the button is about to be hidden
        self.state.start_prediction()

    def _confirm_prescription(self) -> None:
        if view := self.state.match_view:
            self.state.update_options({"prescription": f"{view.dose_gy:g}/{view.fractions}"})


def _get_dropped_paths(event: Any) -> list[str]:
    return [url.toLocalFile() for url in event.mimeData().urls() if url.isLocalFile()]
