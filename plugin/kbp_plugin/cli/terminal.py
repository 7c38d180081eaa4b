"""Results go to stdout, and progress to stderr. Users' text is never read as markup."""

import json
import logging
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import typer

from kbp_core.diagnostics import Diagnostic, group_diagnostics
from kbp_core.progress import Progress
from kbp_plugin.cli.option_names import format_parameters_as_flags
from kbp_plugin.reports.table import Table

if TYPE_CHECKING:
    from kbp_plugin.reports.tables import Scores

_STYLES = {
    "passed": "green",
    "failed": "bold red",
    "impossible": "yellow",
    "minor deviation": "yellow",
    "not evaluated": "yellow",
    "ready": "green",
    "not ready": "yellow",
}


def print_json(document: Any) -> None:
    """Print `document` unchanged: messages in JSON keep their Python parameter names."""
    typer.echo(json.dumps(document, indent=2, allow_nan=False))


def print_blocks(*blocks: str | Table | None) -> None:
    """Print lines and tables, with quoted parameters as flags. None and empty tables are skipped."""
    from rich import box, table, text

    console = _create_console(stderr=False)
    for block in filter(None, blocks):
        if isinstance(block, str):
            console.print(format_parameters_as_flags(block), soft_wrap=True)
        elif block.rows:
            rich_table = table.Table(
                title=text.Text(block.title, "bold"),
                title_justify="left",
                box=box.SIMPLE_HEAD,
                show_edge=False,
            )
            for heading, numeric in zip(block.headings, block.numeric, strict=True):
                rich_table.add_column(heading, justify="right" if numeric else "left", overflow="fold")
            for row in block.rows:
                rich_table.add_row(
                    *(text.Text(format_parameters_as_flags(cell), _STYLES.get(cell, "")) for cell in row)
                )
            console.print("", rich_table)


def print_list(title: str, lines: Iterable[str], style: str = "bold") -> None:
    """Print `lines` under `title`, with quoted parameters as flags. Print nothing if there are none."""
    if lines := list(lines):
        console = _create_console(stderr=False)
        console.print(f"\n{title}", style=style)
        for line in lines:
            console.print(f"  - {format_parameters_as_flags(line)}", soft_wrap=True)


def print_headline(headline: str, diagnostics: Iterable[Diagnostic]) -> None:
    """Print the first line of a result, and then its reasons for review."""
    print_blocks(headline)
    print_list("Needs review", group_diagnostics(diagnostics).review_reasons, "bold yellow")


def print_scores(scores: "Scores") -> None:
    """Print the dose metrics, the goals and their summary."""
    from kbp_plugin.reports import tables

    print_blocks(
        tables.tabulate_metrics(scores),
        tables.tabulate_other_targets(scores),
        tables.tabulate_indices(scores),
        tables.tabulate_goals(scores),
        f"{tables.summarize_goals(scores.scorecard.goals)}.",
    )


def print_notes(diagnostics: Iterable[Diagnostic], model_tables: Iterable[Table] = ()) -> None:
    """Print the end of a result: notes, details of the model, and a reminder of any reasons for review."""
    from kbp_core.case.redact import format_note_for_terminal

    groups, console = group_diagnostics(diagnostics), _create_console(stderr=False)
    print_list("Notes", map(format_note_for_terminal, groups.notes))
    print_list("Model details", groups.model_details)
    print_blocks(*model_tables)
    if count := len(groups.review_reasons):
        reasons = "The reason is" if count == 1 else f"The {count} reasons are"
        console.print(f"\nThis result needs review. {reasons} listed at the top.", style="bold yellow")


@contextmanager
def report_progress() -> Iterator[Progress]:
    """Yield a callback that draws a bar on a terminal, else prints each stage. Log records go to stderr."""
    logger, handler = logging.getLogger("kbp_core"), _StderrHandler()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        if sys.stderr.isatty():
            yield from _draw_progress_bar()
        else:
            yield _LineProgress()
    finally:
        logger.removeHandler(handler)


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        sys.stderr.write(
            f"{format_parameters_as_flags(record.getMessage())}\n"
        )  # looked up late: a live bar redirects it


class _LineProgress:
    last_report: tuple[str, int] = ("", 0)

    def __call__(self, stage: str, fraction: float | None) -> None:
        quarter = min(int(4 * (fraction or 0)), 3)
        if stage != self.last_report[0] or quarter > self.last_report[1]:
            self.last_report = stage, quarter
            typer.echo(
                f"{stage}: {100 * fraction:.0f} %" if fraction and quarter else f"{stage}...", err=True
            )


def _draw_progress_bar() -> Iterator[Progress]:
    from rich import progress as bars

    columns = (
        bars.SpinnerColumn(),
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.TimeElapsedColumn(),
    )
    with bars.Progress(
        *columns, console=_create_console(stderr=True), transient=True, redirect_stdout=False
    ) as bar:
        task = bar.add_task("Reading", total=1)
        yield lambda stage, fraction: bar.update(task, description=stage, completed=min(fraction or 0, 0.999))


def _create_console(*, stderr: bool) -> Any:
    from rich.console import Console

    stream = sys.stderr if stderr else sys.stdout
    return Console(
        stderr=stderr, markup=False, emoji=False, highlight=False, width=None if stream.isatty() else 140
    )
