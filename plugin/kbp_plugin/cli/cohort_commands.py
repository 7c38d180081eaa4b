"""The commands for many cases."""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Exit, Option

from kbp_core.planning.options import PlanOptions
from kbp_plugin.cli.options import (
    CohortPath,
    ForceFlag,
    JobsFlag,
    JsonFlag,
    KeepIdentifiersFlag,
    SchedulerFlag,
    SiteName,
    TimeoutFlag,
    select_plan_flags,
)
from kbp_plugin.cli.terminal import print_blocks, print_json, print_list, report_progress
from kbp_plugin.results.file_names import (
    OVERVIEW_FILE,
    SUMMARY_FILE,
)

_MAX_LISTED_FAILURES = 20


def simulate(
    site: SiteName,
    cases: Annotated[int, Option(metavar="N", help="How many patients.")],
    out: Annotated[Path, Option(metavar="DIR", help="The output directory, with one entry for each case.")],
    seed: Annotated[int, Option(metavar="S", help="Cohorts of different seeds share no patient.")] = 0,
    format: Annotated[Literal["dicom", "mat"], Option(help="DICOM directories, or matRad files.")] = "dicom",
    clinic: Annotated[
        Literal["a", "b"], Option(help="Whose preferences the planners follow. Lung has only a.")
    ] = "a",
    jobs: JobsFlag = None,
    scheduler: SchedulerFlag = None,
    json: JsonFlag = False,
) -> None:
    """Make a cohort of synthetic patients, each planned by a simulated planner."""
    from kbp_core.simulate import cohort

    with report_progress() as progress:
        task_results = cohort.simulate(
            site,
            out,
            cases=cases,
            seed=seed,
            format=format,
            clinic=clinic,
            jobs=jobs,
            scheduler=scheduler,
            progress=progress,
        )
    case_names = [task_result.name for task_result in task_results if task_result.ok]
    failed = {task_result.name: task_result.reason for task_result in task_results if not task_result.ok}
    if json:
        print_json({"site": site, "seed": seed, "out": str(out), "cases": case_names, "failed": failed})
    else:
        print_blocks(f"{len(case_names)} simulated {site} cases are in {out}.")
        print_list("Failed", (f"{name}: {reason}" for name, reason in failed.items()), "bold red")
    raise Exit(1 if failed else 0)


def batch(
    cohort: CohortPath,
    out: Annotated[
        Path, Option(metavar="DIR", help="Where the results go. A rerun skips the finished cases.")
    ],
    predict_only: Annotated[
        bool, Option("--predict-only", help="Write objectives, and calculate no dose.")
    ] = False,
    *,
    options: Annotated[PlanOptions, select_plan_flags()],
    jobs: JobsFlag = None,
    scheduler: SchedulerFlag = None,
    timeout_s: TimeoutFlag = 3600,
    force: ForceFlag = False,
    keep_identifiers: KeepIdentifiersFlag = False,
    json: JsonFlag = False,
) -> None:
    """Plan every case of a cohort. One that fails stops no other."""
    from kbp_plugin.api.batches import run_batch

    with report_progress() as progress:
        rows = run_batch(
            cohort,
            out,
            options,
            predict_only=predict_only,
            jobs=jobs,
            scheduler=scheduler,
            timeout_s=timeout_s,
            force=force,
            keep_identifiers=keep_identifiers,
            progress=progress,
        )
    report_cohort_rows(rows, out, json=json)


def report_cohort_rows(rows: list[dict[str, Any]], out: Path, *, json: bool) -> None:
    """Print the outcome of a cohort's run, and exit with 1 if a case failed."""
    from kbp_plugin.results.batch_summary import STATUSES

    counts = {status: sum(row["status"] == status for row in rows) for status in STATUSES}
    reused_count = sum(row["reused"] for row in rows)
    if json:
        files = {"summary": str(out / SUMMARY_FILE), "overview": str(out / OVERVIEW_FILE)}
        print_json({"counts": counts, "reused": reused_count, **files, "cases": rows})
    else:
        failed = [f"{row['case']}: {row['reason']}" for row in rows if row["status"] == "failed"]
        overflow_line = (
            [f"and {len(failed) - _MAX_LISTED_FAILURES} more"] if len(failed) > _MAX_LISTED_FAILURES else []
        )
        print_list("Failed", failed[:_MAX_LISTED_FAILURES] + overflow_line, "bold red")
        print_blocks(
            f"\nOK: {counts['ok']}. Need review: {counts['needs_review']}. Failed: {counts['failed']}."
            + (f" Kept from an earlier run: {reused_count}." if reused_count else ""),
            f"Wrote {SUMMARY_FILE} and {OVERVIEW_FILE} to {out}.",
        )
    raise Exit(1 if counts["failed"] else 0)


COMMANDS = (simulate, batch)
