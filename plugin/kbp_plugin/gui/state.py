"""The panel's state. A result is displayed only beside the request that produced it."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from PyQt5.QtCore import QObject, pyqtSignal

from kbp_core.errors import InputError
from kbp_core.protocols.goal_cells import GoalCells
from kbp_plugin.gui import view_models as views
from kbp_plugin.gui.client import PendingJob, WorkerClient
from kbp_plugin.gui.control_names import format_parameters_as_controls
from kbp_plugin.gui.plan_history import IDEAL, ComparisonKey, PlanHistory, PlanRecord
from kbp_plugin.gui.request_edits import apply_options, describe_dropped_edits, set_explicit_site
from kbp_plugin.gui.view_models import PlanRequest


class BannerMessage(NamedTuple):
    text: str
    style: str = "error"  # or "done" or "review"


class _DerivedResult:
    """The result of a background job, which is valid for the inputs `key` only."""

    def __init__(self, key: object = None) -> None:
        self.key, self.error = key, ""
        self.value: Any = None


class PanelState(QObject):
    """The open case, the history of requests and the worker's results. Emits `changed` after every update.

    Jobs run on channels: "case" reads and predicts, "plan" plans, "write" saves and pushes, "preview" computes
    the trade-off slider's plans, "bands" predicts DVHs, and "comparison" scores another dose.
    """

    changed = pyqtSignal()

    def __init__(self) -> None:
        super().__init__()
        self.client = WorkerClient()
        self.is_preview_enabled = False
        self.client.worker_exited.connect(self._handle_worker_exit)
        self._clear_case(PlanRequest())

    def _clear_case(self, request: PlanRequest) -> None:
        self._history, self._history_index = [request], 0
        self.plans = PlanHistory()
        self.message: BannerMessage | None = None
        self._is_predicting = False
        self.client.cancel_jobs("plan", "stored", "preview", "bands", "comparison")
        self.case_view: views.CaseView | None = None
        self.match_view: views.MatchView | None = None
        self.prediction_view: views.PredictionView | None = None
        self._matched_key: tuple[object, ...] = ()
        self._round_view: views.RoundView | None = None
        self._derived = {channel: _DerivedResult() for channel in ("bands", "preview", "comparison")}

    @property
    def request(self) -> PlanRequest:
        """The current settings and edits."""
        return self._history[self._history_index]

    @property
    def is_updating(self) -> bool:
        """Whether `match_view` and `prediction_view` may still be those of an earlier request."""
        return bool(self.client.find_job("case"))

    @property
    def plan_record(self) -> PlanRecord | None:
        """The plan of exactly the current request, unless it is being planned again."""
        if self.prediction_view is None or self.client.find_job("case", "plan"):
            return None
        return self.plans.find_plan(self.request, self.prediction_view)

    @property
    def plan_view(self) -> views.PlanView | None:
        return record.view if (record := self.plan_record) else None

    @property
    def round_view(self) -> views.RoundView | None:
        """The latest round of the running optimisation."""
        return self._round_view if self.client.find_job("plan") else None

    @property
    def goals(self) -> list[GoalCells]:
        """The goals to display. The planner's own rows stay while they are being checked, or are invalid."""
        is_valid = not (self.is_updating or self.match_view is None or self.match_view.error)
        if self.request.goals is not None and not is_valid:
            return self.request.goals
        view = (self.plan_view and self.plan_view.scored) or self.prediction_view or self.match_view
        return view.goals if view else []

    @property
    def bands(self) -> list[views.ChartSeries]:
        return self._derived["bands"].value or []

    @property
    def tradeoff(self) -> views.TradeoffView | None:
        return self._derived["preview"].value

    @property
    def comparison_key(self) -> ComparisonKey:
        return self.plans.select_comparison(self.plan_record)

    @property
    def comparison(self) -> views.ComparisonView | None:
        """The dose of `comparison_key`, judged by the current goals."""
        if self.comparison_key == IDEAL and (plan_view := self.plan_view):
            return plan_view.ideal
        return self._derived["comparison"].value

    @property
    def comparison_error(self) -> str:
        return self._derived["comparison"].error

    @property
    def can_undo(self) -> bool:
        return self._history_index > 0

    @property
    def can_redo(self) -> bool:
        return self._history_index < len(self._history) - 1

    def open_case(self, request: PlanRequest, *, predict: bool = False) -> None:
        """Read and match the case of `request`, and then predict if `predict` is true."""
        if self.client.find_job("case", "write"):
            self.client.stop_worker()
        self._clear_case(request)
        self._is_predicting = predict

        def handle_result(case_view: views.CaseView) -> None:
            self.case_view = case_view
            self._submit_match()

        self.submit_job("case", "Reading the case", handle_result, "open_case", request)

    def set_sum_phases(self, sum_phases: bool) -> None:
        """Read the case again, with or without summing its phases."""
        self.open_case(self.request.replace_options(sum_phases=sum_phases), predict=self._is_predicting)

    def update_options(self, options: Mapping[str, Any]) -> None:
        """Change some options, as one step of the history. Invalid ones change nothing."""
        try:
            request = apply_options(self.request, options, self.case_view, self.match_view)
        except InputError as error:
            return self.show_message(str(error), "error")
        self._append_history(request, describe_dropped_edits(self.request, request))

    def set_goals(self, goals: list[GoalCells] | None) -> None:
        """Replace the goals. None restores those of the protocol or the file."""
        request = set_explicit_site(replace(self.request, objectives=None), self.case_view, self.match_view)
        self._append_history(replace(request, goals=goals), describe_dropped_edits(self.request, request))

    def apply_edit(self, values: dict[str, float]) -> None:
        """Replace some predicted values."""
        request = replace(self.request, edits=[*self.request.edits, values], objectives=None)
        self._append_history(request, describe_dropped_edits(self.request, request))

    def update_request(self, **fields: Any) -> None:
        """Replace fields of the request, such as `objectives` or `gantry_deg`."""
        self._append_history(replace(self.request, **fields))

    def undo_edit(self) -> None:
        self._set_history_index(max(self._history_index - 1, 0))

    def redo_edit(self) -> None:
        self._set_history_index(min(self._history_index + 1, len(self._history) - 1))

    def start_prediction(self) -> None:
        """Predict now, and again after every change of the request."""
        self._is_predicting, self.message = True, None
        if not self.is_updating:  # otherwise the pending match submits it
            self._submit_prediction()

    def start_plan(self) -> None:
        """Plan the current request."""
        request, self.message, self._round_view = self.request, None, None
        self.client.cancel_jobs("plan")

        def handle_result(plan_view: views.PlanView) -> None:
            self.plans.add_plan(request, plan_view)
            if plan_view.is_stopped and request.options.deliverable and not plan_view.delivery_view:
                text = "Stopped before the apertures were made, so this plan is an ideal fluence."
                self.message = BannerMessage(text, "review")

        def handle_update(round_view: views.RoundView) -> None:
            self._round_view = round_view
            self.publish_changes()

        retained_ids = [record.view.plan_id for record in self.plans.records]
        self.submit_job(
            "plan", "Planning", handle_result, "create_plan", request, retained_ids, on_update=handle_update
        )

    def stop_plan(self) -> None:
        """End the optimisation after its current round, with the best plan so far."""
        self.client.stop_jobs("plan")
        self.publish_changes()

    def keep_plan(self, is_kept: bool) -> None:
        """Keep the displayed plan, and compare the next ones with it; or release it."""
        if record := self.plan_record:
            record.is_kept = is_kept
            if is_kept:
                self.plans.comparison_choice = record.view.plan_id
        self.publish_changes()

    def choose_comparison(self, key: ComparisonKey) -> None:
        self.plans.comparison_choice = key
        self.publish_changes()

    def cancel_jobs(self) -> None:
        """Cancel planning and pushing or, if no case is open yet, reading."""
        if self.case_view is None:
            self.client.stop_worker()
            self._clear_case(PlanRequest())
        self.client.cancel_jobs("plan", "write")
        self.show_message("Cancelled.")

    def show_message(self, text: str, style: str = "done") -> None:
        """Show `text` in the banner, in the style "done", "review" or "error"."""
        self.message = BannerMessage(self.format_message(text), style)
        self.publish_changes()

    def format_message(self, text: str) -> str:
        """Return a message of the core in the terms of this window."""
        return format_parameters_as_controls(text, is_review=bool(self.request.review_directory))

    def submit_job(
        self,
        channel: str,
        stage: str,
        on_result: Callable[[Any], None],
        method: str,
        *arguments: Any,
        on_error: Callable[[], None] = lambda: None,
        on_update: Callable[[Any], None] = lambda update: None,
    ) -> None:
        """Call the `method` of `WorkerJobs`, with `stage` in the status bar. An error appears in the banner."""

        def handle_result(result: Any) -> None:
            on_result(result)
            self.publish_changes()

        def handle_error(text: str) -> None:
            on_error()
            self.show_message(text, "error")

        job = PendingJob(channel, handle_result, handle_error, stage, on_update=on_update)
        self.client.submit_job(job, method, *arguments)
        self.publish_changes()

    def publish_changes(self) -> None:
        """Discard the derived results of other inputs, submit the missing ones, and emit `changed`."""
        request, view, plan_view = self.request, self.prediction_view, self.plan_view
        is_matched = view is not None and self._matched_key == request.patient_key
        bands_key = request.patient_key if is_matched else None
        self._require_result("bands", bands_key, "Predicting DVHs", "predict_dvhs")
        plan_id, other_id = plan_view.plan_id if plan_view else None, self.comparison_key
        comparison_key = (bands_key, plan_id, other_id) if is_matched and isinstance(other_id, int) else None
        self._require_result("comparison", comparison_key, "Comparing", "compare_plans", plan_id, other_id)
        preview_key = None
        if is_matched and view and view.tradeoff_terms and not (view.blocking_reason or request.objectives):
            fixed_values = {n: round(v, 9) for n, v in view.values.items() if n not in view.tradeoff_terms}
            preview_key = (bands_key, fixed_values, request.gantry_deg, request.options.algorithm)
            is_paused = not self.is_preview_enabled or self.client.find_job("plan", "case")
            if is_paused and not (self.tradeoff and self._derived["preview"].key == preview_key):
                preview_key = None
        self._require_result("preview", preview_key, "Trade-off", "preview_tradeoff")
        self.changed.emit()

    def _require_result(self, channel: str, key: object, stage: str, method: str, *arguments: Any) -> None:
        """Replace the result of `channel` unless it is for `key`. A `key` of None leaves none."""
        if self._derived[channel].key == key:
            return
        self.client.cancel_jobs(channel)
        self._derived[channel] = result = _DerivedResult(key)

        def set_field(name: str, value: Any) -> None:
            setattr(result, name, value)
            if name == "error" and channel != "comparison":
                self.message = BannerMessage(self.format_message(value))
            self.changed.emit()

        if key is not None:
            job = PendingJob(channel, partial(set_field, "value"), partial(set_field, "error"), stage)
            self.client.submit_job(job, method, self.request, *arguments)

    def _append_history(self, request: PlanRequest, notice: str = "") -> None:
        if request == self.request:
            return self.publish_changes()
        self._history[self._history_index + 1 :] = [request]
        self._set_history_index(self._history_index + 1, BannerMessage(notice, "review") if notice else None)

    def _set_history_index(self, index: int, message: BannerMessage | None = None) -> None:
        previous, self._history_index, self.message = self.request, index, message
        self.client.cancel_jobs("plan")
        if self.request.prediction_key == previous.prediction_key:
            return self.publish_changes()
        self.client.cancel_jobs("case")
        if self._matched_key == self.request.patient_key:
            self._submit_prediction()
        else:
            self._submit_match()

    def _submit_match(self) -> None:
        def handle_result(match_view: views.MatchView) -> None:
            self.match_view, self._matched_key = match_view, self.request.patient_key
            self._submit_prediction()

        def handle_error() -> None:
            self.prediction_view, self._matched_key = None, ()

        job = "match_structures", self.request
        self.submit_job("case", "Matching structures", handle_result, *job, on_error=handle_error)

    def _submit_prediction(self) -> None:
        if not self._is_predicting or self.match_view is None or self.match_view.error:
            self.prediction_view = None
            return self.publish_changes()

        def revert_edit() -> None:
            """Take back an invalid edit of values, objectives or beams. Other settings stay, to be corrected."""
            index = self._history_index
            if index and self._history[index - 1].patient_key == self.request.patient_key:
                del self._history[index:]
                self._history_index -= 1
                self._submit_prediction()
            else:
                self.prediction_view = None

        set_view = partial(setattr, self, "prediction_view")
        self.submit_job(
            "case", "Predicting", set_view, "predict_objectives", self.request, on_error=revert_edit
        )

    def _handle_worker_exit(self) -> None:
        self._clear_case(PlanRequest())
        self.show_message(
            "The panel's worker process stopped, perhaps for lack of memory. Open the case again.", "error"
        )
