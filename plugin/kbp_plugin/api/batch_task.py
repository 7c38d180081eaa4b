"""The task that a batch's worker runs for each case."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kbp_core.case.matfile.size_check import check_matfile_size
from kbp_core.diagnostics import Diagnostic
from kbp_core.errors import InputError, RunError
from kbp_core.evaluation.goals import GoalResultJson
from kbp_core.learn.model_file import Model, read_model
from kbp_core.planning.compare import describe_anatomy
from kbp_core.planning.options import PlanOptions
from kbp_core.planning.predict import Prediction
from kbp_core.planning.resolve import load_protocol, predict_case
from kbp_core.planning.serialization import serialize_beams
from kbp_core.protocols.format_v1 import compute_protocol_cache_key
from kbp_core.protocols.schema import Protocol
from kbp_core.runner import Task
from kbp_plugin.api.cases import push
from kbp_plugin.api.engines import get_worker_engine
from kbp_plugin.api.planning import plan_prediction, serialize_method
from kbp_plugin.results import objectives_file
from kbp_plugin.results.batch_summary import SummaryRow
from kbp_plugin.results.file_names import OBJECTIVES_FILE, RESULT_FILE
from kbp_plugin.results.plan_directory import write_plan_directory
from kbp_plugin.results.provenance import (
    UserFiles,
    describe_source,
    describe_user_files,
    hash_record,
    hash_user_file,
)

if TYPE_CHECKING:
    from kbp_core.planning.plan import Plan

_DELIVERY_COLUMNS = (
    "technique", "monitor_units", "mu_per_cgy", "delivery_time_s", "modulation_index", "modulation_complexity_score",
)  # fmt: skip


def run_case(task: Task) -> SummaryRow:
    """Write the case's output directory, and return its row of the summary."""
    settings = task.settings
    options = PlanOptions.from_json({name: settings[name] for name in PlanOptions.list_names()})
    model, protocol, user_files = read_unchanged_files(
        settings["model"], settings["protocol"], *settings["sha256"]
    )
    user_files = user_files | describe_user_files(None, None, settings["goals"])
    prediction = predict_case(
        task.inputs, replace(options, model=model, protocol=protocol, arc_step_deg=None)
    )
    check_goals_unchanged(options, settings["goals_sha256"])
    if prediction.patient.protocol.beams.arc_step_deg is None:  # a cohort may mix sites with and without arcs
        options = replace(options, arc_step_deg=None)
    prediction = prediction.replace_resolution(arc_step_deg=options.arc_step_deg)
    planning = None if settings["predict_only"] else settings["planning"]
    if planning:
        planning = planning | serialize_method(options)
        check_matfile_size(prediction.patient.case)
    plan = _plan_with_retry(prediction, options) if planning else None
    prediction = (plan and plan.prediction) or prediction
    source = describe_source(
        task.inputs,
        options,
        prediction,
        protocol=protocol,
        paths_sha256=task.inputs_sha256,
        user_files=user_files,
    )
    extra_keys = {
        "case": task.name,
        "anatomy": describe_anatomy(prediction.patient.contoured_structures),
        "source": source | {"planning": planning},
    }
    keep_identifiers = settings["keep_identifiers"]
    if plan:
        result = write_plan_directory(plan, task.scratch, extra_keys, keep_identifiers=keep_identifiers)
    else:
        task.scratch.mkdir()
        result = _write_objectives(prediction, task.scratch / OBJECTIVES_FILE, keep_identifiers)
        result = {"format": 1, **result, **extra_keys}
        if (path := task.scratch / OBJECTIVES_FILE).exists():
            result["source"][objectives_file.SOURCE_KEY] = objectives_file.describe_objectives_file(
                path, prediction, result, keep_identifiers=keep_identifiers
            )
        (task.scratch / RESULT_FILE).write_text(json.dumps(result, indent=2), "utf-8")
    return _build_summary_row(result, prediction)


def check_goals_unchanged(options: PlanOptions, expected_digest: str | None) -> None:
    """Raise `RunError` if the goals file of `options` no longer has `expected_digest`."""
    if options.goals and hash_user_file("goals", Path(options.goals)) != expected_digest:
        raise RunError("The goals file changed during the batch. Run the command again.")


def summarize_goal_results(goals: Sequence[GoalResultJson]) -> SummaryRow:
    """Return the summary's columns that count `goals`."""
    statuses = Counter(goal["status"] for goal in goals)
    return {
        "goals_passed": statuses["passed"],
        "goals_judged": len(goals) - statuses["not evaluated"],
        "goals_not_evaluated": statuses["not evaluated"],
    }


def read_model_and_protocol(
    model_file: str | None, protocol_file: str | None
) -> tuple[Model | None, Protocol | None, list[str | None]]:
    """Return the model, the protocol and their two digests, with None for a file that is not named."""
    model = read_model(model_file) if model_file else None
    protocol = load_protocol(protocol_file) if protocol_file else None
    digests = [
        hash_record(model) if model else None,
        compute_protocol_cache_key(protocol) if protocol else None,
    ]
    return model, protocol, digests


@cache
def read_unchanged_files(
    model_file: str | None, protocol_file: str | None, *expected_digests: str | None
) -> tuple[Model | None, Protocol | None, UserFiles]:
    """Read the model and the protocol once in each worker. Raise `RunError` unless they have `expected_digests`."""
    user_files = describe_user_files(model_file, protocol_file)
    model, protocol, digests = read_model_and_protocol(model_file, protocol_file)
    if digests != list(expected_digests):
        raise RunError("The model or the protocol changed during the batch. Run the command again.")
    return model, protocol, user_files


def _plan_with_retry(prediction: Prediction, options: PlanOptions) -> "Plan":
    engine = get_worker_engine(**options.as_json("engine"))
    try:
        return plan_prediction(prediction, options, engine=engine)
    except RunError:
        if options.engine != "matrad":
            raise
        # Octave may have crashed for a reason unrelated to this case.
        return plan_prediction(prediction, options, engine=engine)


def _write_objectives(prediction: Prediction, path: Path, keep_identifiers: bool) -> dict[str, Any]:
    """Write the matRad file if possible, and return the prediction's JSON, with a diagnostic if not."""
    result: dict[str, Any] = prediction.as_json() | {"replaced": ()}
    patient = prediction.patient
    if patient.blocking_diagnostic:
        return result
    try:
        replaced = push(prediction, path, keep_identifiers=keep_identifiers)
        return result | {"replaced": replaced, "beams": serialize_beams(prediction.build_setup().beams)}
    except InputError as error:
        diagnostic = Diagnostic(
            "objectives_not_written",
            "review"
            if patient.case.ct or patient.in_water
            else "note",  # a structure set alone is valid input
            "No matRad file was written. " + str(error).removeprefix(f"{patient.case.label}: "),
        )
        result["diagnostics"].append(diagnostic.as_json())
        result["warnings"].append(diagnostic.message)
        if diagnostic.needs_review:
            result["review_reasons"].append(diagnostic.message)
        return result | {"needs_review": bool(result["review_reasons"])}


def _build_summary_row(result: dict[str, Any], prediction: Prediction) -> SummaryRow:
    row = {
        "status": "needs_review" if result["needs_review"] else "ok",
        "reason": " ".join(result["review_reasons"]),
        "site": result["site"],
        "model": result["model"],
    }
    evaluated_goals = [goal for goal in result.get("goals", ()) if goal["status"] != "not evaluated"]
    if "goals" in result:
        row |= summarize_goal_results(result["goals"])
    row |= result.get("score") or {}
    if "dose_algorithm" in result:
        row["dose_algorithm"] = result["dose_algorithm"]
    if delivery := result.get("delivery"):
        row |= {key: delivery[key] for key in _DELIVERY_COLUMNS if key in delivery}
    row |= {f"predicted.{name}": value for name, value in prediction.suggested.items()}
    return row | {f"{goal['role']}.{goal['metric']}": goal["value"] for goal in evaluated_goals}
