"""The commands that score and compare existing plans."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from kbp_core.errors import InputError
from kbp_core.planning.options import PlanOptions
from kbp_plugin.cli.cohort_commands import report_cohort_rows
from kbp_plugin.cli.options import (
    CasePaths,
    ForceFlag,
    JobsFlag,
    JsonFlag,
    SchedulerFlag,
    TimeoutFlag,
    select_plan_flags,
)
from kbp_plugin.cli.terminal import print_blocks, print_json, print_list, report_progress

_COMPARE_OPTION_NAMES = ("site", "protocol", "prescription", "mapping", "sum_phases", "goals", "targets")


def score(
    case: CasePaths,
    out: Annotated[
        Path | None,
        Option(metavar="F.html|DIR", help="Write a report or, for a cohort, a directory of results."),
    ] = None,
    cohort: Annotated[
        bool, Option("--cohort", help="CASE is a directory of cases, or a CSV manifest.")
    ] = False,
    *,
    options: Annotated[PlanOptions, select_plan_flags(*PlanOptions.list_names("case", "goals"))],
    jobs: JobsFlag = None,
    scheduler: SchedulerFlag = None,
    timeout_s: TimeoutFlag = 3600,
    force: ForceFlag = False,
    json: JsonFlag = False,
) -> None:
    """Judge existing doses by the goals, and find the organs that could have been spared more."""
    from kbp_core.case.redact import format_note_for_terminal
    from kbp_plugin.api import past_plans
    from kbp_plugin.reports import score_tables, tables

    arguments = options.get_values("case", "goals")
    if cohort or (len(case) == 1 and case[0].suffix.lower() == ".csv"):
        from kbp_plugin.api.cohort_scores import score_cohort

        if len(case) > 1 or out is None or out.suffix.lower() == ".html":
            raise InputError("A cohort needs one path, and --out with a directory for its results.")
        with report_progress() as progress:
            rows = score_cohort(
                case[0],
                out,
                jobs=jobs,
                scheduler=scheduler,
                timeout_s=timeout_s,
                force=force,
                progress=progress,
                **arguments,
            )
        return report_cohort_rows(rows, out, json=json)
    if out and out.suffix.lower() != ".html":
        raise InputError(
            f"{out}: for one case, --out is an .html file. For a directory of cases, add --cohort."
        )
    with report_progress():
        result = past_plans.score(case, report=out, force=force, **arguments)
    if json:
        return print_json(result.as_json())
    scores = score_tables.get_scores(result)
    print_blocks(
        score_tables.format_headline(result),
        tables.tabulate_metrics(scores),
        tables.tabulate_other_targets(scores),
        tables.tabulate_indices(scores),
        tables.tabulate_goals(scores),
        score_tables.tabulate_sparing(result),
    )
    print_list("Notes", map(format_note_for_terminal, result.notes))
    print_list("Needs review", result.review_reasons, "bold yellow")
    print_blocks(f"\n{score_tables.format_conclusion(result)}", f"Wrote {out}." if out else None)


def compare(
    first: Annotated[
        Path,
        Argument(metavar="A", help="A plan's directory, a case with a dose, or a cohort's result directory."),
    ],
    second: Annotated[Path, Argument(metavar="B", help="Another of the same patient or cohort.")],
    out: Annotated[Path | None, Option(metavar="F.html", help="Write a report.")] = None,
    *,
    options: Annotated[PlanOptions, select_plan_flags(*_COMPARE_OPTION_NAMES)],
    force: ForceFlag = False,
    json: JsonFlag = False,
) -> None:
    """Compare two plans of one patient, or two results of one cohort. Differences are B minus A."""
    from kbp_core.diagnostics import get_review_reasons
    from kbp_plugin.api import comparison
    from kbp_plugin.reports.comparison import format_conclusion, list_sources, tabulate_comparison

    arguments = {name: getattr(options, name) for name in _COMPARE_OPTION_NAMES}
    with report_progress():
        result = comparison.compare(first, second, report=out, force=force, **arguments)
    if json:
        return print_json(result.as_json())
    print_blocks(*list_sources(result), *tabulate_comparison(result))
    print_list("Needs review", get_review_reasons(result.diagnostics), "bold yellow")
    print_blocks(f"\n{format_conclusion(result)}", f"Wrote {out}." if out else None)


COMMANDS = (score, compare)
