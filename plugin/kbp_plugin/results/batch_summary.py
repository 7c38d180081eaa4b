"""A batch's `summary.csv` and `overview.html`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from kbp_core.files import atomic, check_output
from kbp_plugin.reports import write_csv, write_text
from kbp_plugin.results.file_names import OVERVIEW_FILE, SUMMARY_FILE
from kbp_plugin.results.ownership import is_own_report, is_own_summary, record_summary_checksum

STATUSES = ("needs_review", "failed", "ok")
SummaryRow = dict[str, Any]
ResultKind = Literal["plans", "predictions", "scores"]
_FIRST_COLUMNS = ("case", "status", "reason", "site", "model", "folder", "seconds", "reused")


def check_summary_outputs(output_directory: Path, *, force: bool = False) -> None:
    """Raise `InputError` if the summary or the overview would replace a user's file, unless `force` is true."""
    check_output(output_directory / SUMMARY_FILE, is_own_summary, force=force)
    check_output(output_directory / OVERVIEW_FILE, is_own_report, force=force)


def write_summary(output_directory: Path, rows: Sequence[SummaryRow]) -> None:
    """Write the summary with the union of the rows' columns, and record its checksum."""
    columns = dict.fromkeys(_FIRST_COLUMNS) | dict.fromkeys(column for row in rows for column in row)
    with atomic(output_directory / SUMMARY_FILE) as temporary_path:
        write_csv(temporary_path, [columns, *(map(row.get, columns) for row in rows)])
        record_summary_checksum(output_directory / SUMMARY_FILE, temporary_path)


def write_overview(
    output_directory: Path,
    rows: Sequence[SummaryRow],
    cohort_name: str,
    *,
    kind: ResultKind,
    notes: Sequence[str] = (),
) -> None:
    """Write the overview, grouped by status. The largest flagged excess is first, then the most missed goals."""
    from kbp_plugin.reports.page import render_template

    sorted_rows = sorted(
        rows,
        key=lambda row: (
            -row["max_excess_gy"] if row.get("flagged_organs") else 0,
            row.get("goals_passed", 0) - row.get("goals_judged", 0),
        ),
    )
    groups = {status: [row for row in sorted_rows if row["status"] == status] for status in STATUSES}
    html = render_template(
        "batch.html",
        title=f"{'Scores' if kind == 'scores' else 'Batch'} of {cohort_name}",
        groups=groups,
        planned=kind != "predictions",
        notes=notes,
        sparing_rows=[row for row in rows if row.get("max_excess_gy") is not None]
        if kind == "scores"
        else None,
    )
    write_text(output_directory / OVERVIEW_FILE, html)
