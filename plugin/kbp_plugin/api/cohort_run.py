"""Runs one job on every case of a cohort, and writes the summary and the overview."""

import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from kbp_core.case.redact import redact_file_names
from kbp_core.errors import InputError
from kbp_core.hashing import hash_packages
from kbp_core.learn.model_file import read_model
from kbp_core.planning.options import PlanOptions
from kbp_core.runner import Runner, read_cohort
from kbp_core.runner.run import Job
from kbp_plugin.api.cohort_files import (
    assign_case_directories,
    check_inputs_outside_outputs,
    describe_entry_files,
)
from kbp_plugin.results.batch_summary import (
    ResultKind,
    SummaryRow,
    check_summary_outputs,
    write_overview,
    write_summary,
)
from kbp_plugin.results.file_names import OVERVIEW_FILE, SUMMARY_FILE

_STAGES = {"plans": "Planning", "predictions": "Predicting", "scores": "Scoring"}


def run_cohort(
    job: Job,
    cohort: Path,
    options: PlanOptions,
    settings: Mapping[str, Any],
    runner: Runner,
    *,
    kind: ResultKind,
    force: bool,
) -> list[SummaryRow]:
    """Open `runner`, run `job` on the unfinished cases of `cohort`, and return every case's row of the summary.

    Each task's settings are `options`, `settings` and those of `describe_entry_files`.
    """
    output_directory = runner.directory
    entries = read_cohort(cohort, out=output_directory)
    check_inputs_outside_outputs(cohort, entries, options, output_directory)
    check_summary_outputs(output_directory, force=force)
    file_settings, directories = describe_entry_files(options, entries), assign_case_directories(entries)
    settings = {
        **options.as_json(),
        **settings,
        "code": hash_packages("kbp_core", "matrad_bridge", "kbp_plugin"),
    }
    # The paths are among the settings since each result records them.
    tasks = [
        entry.task(
            settings | file_settings[entry.name] | {"paths": list(map(str, entry.paths))},
            output=directories[entry.name],
        )
        for entry in entries
    ]
    rows: dict[str, SummaryRow] = {entry.name: {"case": entry.name} for entry in entries}
    with runner:
        if not force and (foreign_paths := runner.find_foreign_outputs(job, tasks)):
            raise InputError(
                f"{foreign_paths[0]} exists, and no batch wrote it. Choose another output directory, "
                "or move it to .kbp/replaced with `force=True`."
            )
        has_old_summary = True
        for task_result in runner.run(job, tasks, stage=_STAGES[kind]):
            if has_old_summary and not task_result.reused:
                # If this run is interrupted, the previous summary must not be taken for this run's.
                check_summary_outputs(output_directory, force=force)
                has_old_summary = False
                (output_directory / SUMMARY_FILE).unlink(missing_ok=True)
                (output_directory / OVERVIEW_FILE).unlink(missing_ok=True)
            columns = task_result.value or {"status": "failed", "reason": task_result.reason}
            rows[task_result.name] |= {sys.intern(column): value for column, value in columns.items()} | {
                "seconds": round(task_result.seconds, 2),
                "reused": task_result.reused,
                "folder": directories[task_result.name] if task_result.ok else "",
            }
        # A failure's reason may name a file, and a file's name may hold a patient's ID.
        redacted_rows = [
            row | {"reason": redact_file_names(row["reason"], entry.paths)}
            if row["status"] == "failed"
            else row
            for entry, row in zip(entries, rows.values(), strict=True)
        ]
        check_summary_outputs(output_directory, force=force)  # a user may have saved one during the run
        write_overview(
            output_directory,
            redacted_rows,
            Path(cohort).resolve().name,
            kind=kind,
            notes=_list_sign_offs(file_settings.values()),
        )
        write_summary(output_directory, redacted_rows)
    return list(rows.values())


def _list_sign_offs(file_settings: Iterable[Mapping[str, Any]]) -> list[str]:
    """Describe the models' sign-offs as they are now. A finished case records them as they were when it ran."""
    models = map(read_model, sorted({settings["model"] for settings in file_settings if settings["model"]}))
    return [f"{model.name}: {d.message}" for model in models for d in model.get_sign_off().diagnostics]
