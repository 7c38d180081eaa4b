"""The public function `score_cohort`, and the task that scores one of its cases."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from kbp_core.domain.prescription import Prescription
from kbp_core.errors import InputError
from kbp_core.planning.options import Density, FilePath, PlanOptions
from kbp_core.planning.score_case import score_case
from kbp_core.progress import Progress, ignore_progress
from kbp_core.runner import Runner, Task
from kbp_core.runner.task import TIMEOUT_S
from kbp_plugin.api.batch_task import check_goals_unchanged, read_unchanged_files, summarize_goal_results
from kbp_plugin.api.cohort_run import run_cohort
from kbp_plugin.results.batch_summary import SummaryRow
from kbp_plugin.results.file_names import CASES_DIRECTORY, RESULT_FILE
from kbp_plugin.results.score_directory import write_score_directory


def score_cohort(
    cohort: FilePath,
    out: FilePath,
    *,
    site: str | None = None,
    model: FilePath | None = None,
    protocol: FilePath | None = None,
    prescription: str | Prescription | None = None,
    mapping: Mapping[str, str] | None = None,
    density: Density | None = None,
    sum_phases: bool = False,
    goals: FilePath | None = None,
    targets: Mapping[str, float] | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
    timeout_s: float = TIMEOUT_S,
    force: bool = False,
    progress: Progress = ignore_progress,
) -> list[SummaryRow]:
    """Score the own dose of every case of a cohort. A second call skips the finished cases.

    Parameters
    ----------
    cohort
        A directory of cases, or a CSV manifest, whose columns override the options for each case.
    out
        The output directory.
    site, model, protocol, prescription, mapping, density, sum_phases, goals, targets
        As for `score`, but `model` and `protocol` only as files or names.
    jobs, scheduler, timeout_s, force, progress
        As for `batch`.

    Returns
    -------
    list[SummaryRow]
        The rows of `summary.csv`. A case that fails has the `status` "failed" and a `reason`.

    Raises
    ------
    InputError
        The cohort cannot be read, the options would fail every case, or `out` may not be written.
    """
    options = PlanOptions(
        site=site,
        model=model,
        protocol=protocol,
        prescription=prescription,
        mapping=mapping,
        density=density,
        sum_phases=sum_phases,
        goals=goals,
        targets=targets,
    )
    if any(Path(out).glob(f"{CASES_DIRECTORY}/*/{RESULT_FILE}")):
        raise InputError(
            f"{out} holds a batch's plans, which scores would replace. Set `out` to another directory."
        )
    runner = Runner(Path(out), jobs=jobs, scheduler=scheduler, timeout_s=timeout_s, progress=progress)
    return run_cohort(
        run_score_task,
        Path(cohort),
        options,
        {"is_model_requested": bool(model)},
        runner,
        kind="scores",
        force=force,
    )


def run_score_task(task: Task) -> SummaryRow:
    """Write the case's output directory, and return its row of the summary."""
    settings = task.settings
    options = PlanOptions.from_json(
        {name: settings[name] for name in PlanOptions.list_names("case", "goals")}
    )
    model, protocol, _ = read_unchanged_files(settings["model"], settings["protocol"], *settings["sha256"])
    model = model if settings["is_model_requested"] else None  # else it is the protocol's
    result = score_case(task.inputs, replace(options, model=model, protocol=protocol))
    check_goals_unchanged(options, settings["goals_sha256"])
    write_score_directory(result, task.name, task.scratch)
    goals = [goal.as_json() for goal in result.scorecard.goals]
    return {
        "status": "needs_review" if result.review_reasons else "ok",
        "reason": " ".join(result.review_reasons),
        "site": result.patient.protocol.site,
        "model": result.model.name if result.model else None,
        **summarize_goal_results(goals),
        **(result.scorecard.score or {}),
        "flagged_organs": " ".join(organ.role for organ in result.flagged_organs),
        "max_excess_gy": max((organ.excess_gy for organ in result.sparing), default=None),
        **{f"excess_gy.{organ.role}": organ.excess_gy for organ in result.sparing},
        **{f"{goal['role']}.{goal['metric']}": goal["value"] for goal in goals if goal["value"] is not None},
    }
