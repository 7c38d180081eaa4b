"""The jobs that the window can submit to its worker. They call the same API as the command line."""

import itertools
import shutil
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from kbp_core.case.read import read_case
from kbp_core.delivery.complexity import summarize_delivery
from kbp_core.diagnostics import Diagnostic
from kbp_core.errors import InputError
from kbp_core.files import atomic, check_output
from kbp_core.planning.autoplan.monitor import PlanMonitor, RoundReport
from kbp_core.planning.plan import Plan
from kbp_core.planning.predict import Prediction
from kbp_core.planning.score import score_dose
from kbp_core.planning.score_case import score_case
from kbp_core.protocols.goal_cells import GoalCells, write_goal_file
from kbp_core.protocols.patient import Patient
from kbp_plugin.api import cases as api
from kbp_plugin.api.planning import plan_prediction, serialize_planning
from kbp_plugin.gui import plan_presenter, prediction_presenter, presenters
from kbp_plugin.gui import view_models as views
from kbp_plugin.gui.delivery_presenter import create_delivery_view
from kbp_plugin.gui.job_context import JobContext
from kbp_plugin.gui.open_case import CachedPlan, OpenCase, format_goal_error, resolve_options
from kbp_plugin.gui.tradeoff import compute_tradeoff_view
from kbp_plugin.gui.view_models import PlanRequest
from kbp_plugin.matrad.push import write_push
from kbp_plugin.reports import tables
from kbp_plugin.results.file_names import DICOM_DIRECTORY, PLAN_FILE
from kbp_plugin.results.ownership import is_own_objectives_file
from kbp_plugin.results.provenance import describe_source
from kbp_plugin.review import ReviewFolder
from kbp_plugin.review.record import DecisionOutcome

_MIN_IDLE_TO_SCORING_RATIO = 4  # limits the time that live results take from the optimisation


class WorkerJobs:
    """Each public method is a job."""

    def __init__(self) -> None:
        self._open_case: OpenCase | None = None
        self._plan_ids = itertools.count(1)

    def open_case(self, request: PlanRequest, *, context: JobContext) -> views.CaseView:
        """Read a case, or the case of a result under review, in place of the open one."""
        self._open_case = None
        self._open_case = OpenCase(request)
        return presenters.create_case_view(self._open_case.case)

    def match_structures(self, request: PlanRequest, *, context: JobContext) -> views.MatchView:
        """Match the open case to its protocol. A result under review uses its stored options."""
        current = self._get_open_case(request)
        if current.result:
            return presenters.create_match_view(current.case, current.result.resolve_options(current.case))
        with resolve_options(request) as options:
            view = presenters.create_match_view(current.case, options)
        is_table = request.goals is not None
        return replace(view, error=format_goal_error(view.error, str(options.goals))) if is_table else view

    def predict_objectives(self, request: PlanRequest, *, context: JobContext) -> views.PredictionView:
        current = self._get_open_case(request)
        return prediction_presenter.create_prediction_view(
            current.get_edited_prediction(request), current.get_prediction(request)
        )

    def preview_tradeoff(self, request: PlanRequest, *, context: JobContext) -> views.TradeoffView:
        prediction = self._get_open_case(request).get_edited_prediction(request)
        return compute_tradeoff_view(prediction, request.options.algorithm, context.progress)

    def predict_dvhs(self, request: PlanRequest, *, context: JobContext) -> list[views.ChartSeries]:
        return prediction_presenter.create_interval_series(
            self._get_open_case(request).get_prediction(request)
        )

    def create_plan(
        self, request: PlanRequest, retained_ids: list[int], *, context: JobContext
    ) -> views.PlanView:
        """Plan the edited prediction, and cache the plan. Cached plans that are not in `retained_ids` are freed."""
        current = self._get_open_case(request)
        current.plans = {
            plan_id: entry for plan_id, entry in current.plans.items() if plan_id in retained_ids
        }
        prediction = current.get_edited_prediction(request)
        monitor = PlanMonitor(_create_round_callback(prediction.patient, context), context.is_stop_requested)
        options = (current.result and current.result.get_planning_options()) or request.options
        plan = plan_prediction(prediction, options, progress=context.progress, monitor=monitor)
        context.progress("Scoring", None)
        assert plan.prediction
        view = plan_presenter.create_plan_view(
            plan.prediction,
            plan.solution.dose,
            tables.Scores.from_plan(plan),
            tables.format_method(plan),
            plan.diagnostics,
            plan.ideal.solution.dose if plan.ideal else None,
        )
        if plan.delivery:
            summary = summarize_delivery(
                plan.delivery, plan.patient.protocol.delivery, plan.patient.prescription
            )
            view = replace(view, delivery_view=create_delivery_view(plan.delivery, summary, plan.patient))
        plan_id, fractions = next(self._plan_ids), plan.patient.prescription.fractions
        current.plans[plan_id] = CachedPlan(request, plan.solution.dose, plan.scorecard, fractions, plan)
        objectives = list(plan.prediction.objectives)
        return replace(view, objectives=objectives, plan_id=plan_id, is_stopped=plan.is_stopped)

    def compare_plans(
        self, request: PlanRequest, plan_id: int | None, other_id: int, *, context: JobContext
    ) -> views.ComparisonView:
        """Judge the plan `other_id`, or the case's own dose, by the current goals. Subtract it from `plan_id`."""
        current = self._get_open_case(request)
        patient = current.get_prediction(request).patient
        entry = None if plan_id is None else current.get_plan(plan_id)
        plan = (entry.dose, entry.scorecard) if entry else None
        if other_id != views.CASE_DOSE_ID:
            other = current.get_plan(other_id)
            is_scored = other.request.patient_key == request.patient_key
            is_scored = is_scored and (other.plan is None or other.plan.patient.goals == patient.goals)
            scorecard = other.scorecard if is_scored else score_dose(patient, other.dose)
            return plan_presenter.create_comparison_view(
                patient, plan, other.dose, scorecard, other.fractions
            )
        with resolve_options(request) as options:
            options = current.result.resolve_options(current.case) if current.result else options
            scored = score_case(current.case, options)
        case = scored.patient.case
        view = plan_presenter.create_comparison_view(
            patient, plan, case.dose, scored.scorecard, case.plan.fractions if case.plan else None
        )
        codes = ("dose_scale_uncertain", "dose_contradicts_prescription")
        notes = [view.note, *(d.message for d in scored.diagnostics if d.code in codes)]
        return replace(view, note=" ".join(filter(None, notes)))

    def export_plan(
        self,
        request: PlanRequest,
        plan_id: int,
        output_directory: str,
        force: bool,
        keep_identifiers: bool,
        *,
        context: JobContext,
    ) -> None:
        """Write a cached plan's output directory, as `kbp plan` does."""
        current = self._get_open_case(request)
        current.check_unchanged()
        plan_request, *_, plan = current.get_plan(plan_id)
        assert plan and plan.prediction
        options, protocol = plan_request.options, None
        if plan_request.goals is not None:  # they have no file, and are stored in the result's protocol
            options, protocol = replace(options, goals=None), plan.patient.protocol
        source = describe_source(list(map(Path, request.paths)), options, plan.prediction, protocol=protocol)
        if not plan.delivery:  # it may have been stopped before the apertures
            cleared: dict[str, Any] = dict.fromkeys(
                ("deliverable", "technique", *options.list_names("delivery"))
            )
            options = replace(options, **cleared)
        source["planning"] = serialize_planning(options)
        api.save(plan, output_directory, source=source, force=force, keep_identifiers=keep_identifiers)

    def save_goals(
        self, request: PlanRequest, goals: list[GoalCells], path: str, force: bool, *, context: JobContext
    ) -> None:
        """Write a goals file. Only the file that the goals were loaded from may be among the inputs."""
        inputs = replace(request.options, goals=None).list_input_files()
        case_files = self._get_open_case(request).case.files
        check_output(Path(path), lambda _: False, force=force, inputs=[*case_files, *inputs])
        write_goal_file(Path(path), goals)

    def save_objectives(
        self,
        request: PlanRequest,
        plan_id: int | None,
        path: str,
        force: bool,
        keep_identifiers: bool,
        *,
        context: JobContext,
    ) -> tuple[str, ...]:
        """Write the final objectives of `plan_id`, or else the prediction's. Return what they replace in the case."""
        source = self._get_push_source(request, plan_id, includes_dose=False)
        assert isinstance(source, Prediction)
        return api.push(source, path, force=force, keep_identifiers=keep_identifiers)

    def write_push_file(
        self,
        request: PlanRequest,
        plan_id: int | None,
        includes_dose: bool,
        path: str,
        *,
        context: JobContext,
    ) -> tuple[Diagnostic, ...]:
        """Write the plan `plan_id` or the objectives for matRad or, in a review, the approved file."""
        if not request.review_directory:
            source = self._get_push_source(request, plan_id, includes_dose=includes_dose)
            with resolve_options(request) as options:
                return write_push(Path(path), source, options)
        current = self._get_open_case(request)
        current.check_unchanged()
        item = ReviewFolder(request.review_directory).get_item(request.review_case)
        if item.file is None:
            raise InputError(f"'{item.case}' is {item.status}, so it has no approved file. {item.detail}")
        check_output(Path(path), is_own_objectives_file, force=False, inputs=current.case.files)
        with atomic(Path(path)) as temporary_path:
            shutil.copyfile(item.file, temporary_path)
        return ()

    def push_to_matrad(
        self, request: PlanRequest, plan_id: int | None, includes_dose: bool, *, context: JobContext
    ) -> tuple[int, list[Diagnostic]]:
        """Open matRad's window on the result of `write_push_file`. Return Octave's process ID, and the notes."""
        from kbp_plugin.matrad.window import open_window

        notes: list[Diagnostic] = []

        def write_case(path: Path) -> None:
            notes.extend(self.write_push_file(request, plan_id, includes_dose, str(path), context=context))

        matrad = request.options.matrad
        return open_window(write_case, str(matrad) if matrad else None, context.progress), notes

    def list_queue(self, directory: str, *, context: JobContext) -> list[dict[str, Any]]:
        return [item.as_json() for item in ReviewFolder(directory).queue()]

    def read_stored_plan(self, request: PlanRequest, *, context: JobContext) -> views.PlanView | None:
        """Read the plan of the result under review, with its stored goal results. Return None if it has none."""
        current = self._get_open_case(request)
        result, prediction = current.result, current.get_prediction(request)
        if result is None or not (path := result.path.with_name(PLAN_FILE)).is_file():
            return None
        if (dose := read_case(path).dose) is None:
            return None
        kind = "deliverable plan" if "delivery" in result.content else "plan"
        method = f"The stored {kind}, made by the engine '{result.content.get('engine')}'"
        method += f", with {result.content.get('dose_algorithm', 'pencil-beam')} dose."
        scores, patient = result.get_scores(prediction), prediction.patient
        rescored = score_dose(patient, dose)
        scorecard = replace(
            scores.scorecard,
            dvhs=rescored.dvhs,
            metric_names=tuple(scores.metric_names),
            other_targets=rescored.other_targets,
            score_other_structures=rescored.score_other_structures,
        )
        ideal = scores.ideal and replace(scores.ideal, metric_names=scorecard.metric_names)
        scores = scores._replace(scorecard=scorecard, ideal=ideal)
        view = plan_presenter.create_plan_view(prediction, dose, scores, method, result.diagnostics)
        view = replace(view, plan_id=next(self._plan_ids))
        current.plans[view.plan_id] = CachedPlan(request, dose, scorecard, patient.prescription.fractions)
        rtplan_path = path.parent / DICOM_DIRECTORY / "RP.dcm"
        if (summary := result.content.get("delivery")) and rtplan_path.is_file():
            from kbp_core.case.dicom.delivery import read_delivery

            return replace(
                view, delivery_view=create_delivery_view(read_delivery(rtplan_path), summary, patient)
            )
        return view

    def record_decision(
        self,
        request: PlanRequest,
        outcome: DecisionOutcome,
        reason: str,
        reviewer: str,
        keep_identifiers: bool = False,
        label: str = "",
        *,
        context: JobContext,
    ) -> dict[str, Any]:
        """Record a decision on the displayed result, and return the case's updated queue item."""
        current = self._get_open_case(request)
        assert current.result is not None
        get_prediction = current.get_prediction if outcome == "rejected" else current.get_edited_prediction
        review = ReviewFolder(request.review_directory, keep_identifiers=keep_identifiers)
        return review.record_decision(
            request.review_case,
            current.result,
            get_prediction(request),
            outcome,
            reason=reason,
            reviewer=reviewer,
            label=label,
            progress=context.progress,
        ).as_json()

    def _get_open_case(self, request: PlanRequest) -> OpenCase:
        if (current := self._open_case) is None or current.case_key != request.case_key:
            raise InputError("The case is no longer open. Open it again.")
        return current

    def _get_push_source(
        self, request: PlanRequest, plan_id: int | None, *, includes_dose: bool
    ) -> Prediction | Plan:
        """Return the plan `plan_id` or its prediction, or without a plan the edited prediction."""
        current = self._get_open_case(request)
        current.check_unchanged()
        if plan_id is None:
            return current.get_edited_prediction(request)
        plan = current.get_plan(plan_id).plan
        assert plan and plan.prediction
        return plan if includes_dose else plan.prediction


def _create_round_callback(patient: Patient, context: JobContext) -> Callable[[RoundReport], None]:
    """Return a callback that sends the scores of rounds to the window, without the structures that have no role."""
    next_time_s, round_numbers = 0.0, itertools.count(1)

    def send_round(report: RoundReport) -> None:
        nonlocal next_time_s
        round_number, start_s = next(round_numbers), time.monotonic()
        if start_s >= next_time_s:
            scorecard = replace(score_dose(patient, report.dose), score_other_structures=tuple)
            scored = plan_presenter.create_scored_dose(patient, report.dose, scorecard)
            context.send_update(views.RoundView(round_number, scored))
            next_time_s = start_s + (1 + _MIN_IDLE_TO_SCORING_RATIO) * (time.monotonic() - start_s)

    return send_round
