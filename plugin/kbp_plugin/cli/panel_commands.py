"""The commands with a window: the planner's panel and the physicist's review."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from kbp_core.errors import InputError
from kbp_core.planning.options import PlanOptions
from kbp_plugin.cli.options import (
    CASE_OPTION_NAMES,
    JsonFlag,
    KeepIdentifiersFlag,
    WeightsFlag,
    parse_weights,
    select_plan_flags,
)
from kbp_plugin.cli.terminal import print_blocks, print_json, report_progress
from kbp_plugin.reports.table import Table

if TYPE_CHECKING:
    from kbp_plugin.review.record import DecisionOutcome


def gui(
    case: Annotated[list[Path] | None, Argument(metavar="[CASE]", help="A case to open at once.")] = None,
    *,
    options: Annotated[
        PlanOptions,
        select_plan_flags(
            *CASE_OPTION_NAMES, "goals", "targets", "algorithm", "beamlet_mm", "grid_mm", "matrad"
        ),
    ],
    keep_identifiers: KeepIdentifiersFlag = False,
) -> None:
    """Open the planner's panel."""
    from kbp_plugin.gui import plan_cases

    if missing_paths := [path for path in case or () if not path.exists()]:
        raise InputError(
            f"{missing_paths[0]}: no such file or directory. Give a .mat file, or DICOM files or directories."
        )
    plan_cases(case or (), options, keep_identifiers=keep_identifiers)


def review(
    directory: Annotated[Path, Argument(metavar="DIR", help="Results of kbp batch, or of kbp plan.")],
    list_only: Annotated[bool, Option("--list", help="Print the queue, without a window.")] = False,
    accept: Annotated[
        list[str] | None, Option(metavar="CASE", help="Accept a case as it is. Repeatable.")
    ] = None,
    override: Annotated[
        list[str] | None, Option(metavar="CASE", help="Approve a case with --set values. Repeatable.")
    ] = None,
    reject: Annotated[list[str] | None, Option(metavar="CASE", help="Reject a case. Repeatable.")] = None,
    weights: WeightsFlag = None,
    reason: Annotated[
        str,
        Option(
            metavar="TEXT", help="Why. Needed to override, to reject, or to accept a plan that misses a goal."
        ),
    ] = "",
    reviewer: Annotated[str | None, Option(metavar="NAME", help="By default your account's name.")] = None,
    label: Annotated[str, Option(metavar="TEXT", help="Identifies the case on the page to sign.")] = "",
    *,
    options: Annotated[PlanOptions, select_plan_flags("matrad")],
    keep_identifiers: KeepIdentifiersFlag = False,
    json: JsonFlag = False,
) -> None:
    """Accept, override or reject each result in a directory, flagged ones first."""
    from kbp_plugin.review import ReviewFolder

    cases_by_outcome: dict[DecisionOutcome, list[str] | None] = {
        "accepted": accept,
        "overridden": override,
        "rejected": reject,
    }
    decisions = [
        (case, outcome) for outcome, cases in cases_by_outcome.items() for case in dict.fromkeys(cases or ())
    ]
    if len({outcome for _, outcome in decisions}) > 1:  # one --reason cannot explain two outcomes
        raise InputError("Give one of --accept, --override and --reject at a time. Nothing was recorded.")
    if (weights and not override) or (reason and not decisions):
        raise InputError(
            "--set goes with --override CASE, and --reason with a decision. Nothing was recorded."
        )
    if label and len(decisions) != 1:
        raise InputError("--label goes with a decision on one case. Nothing was recorded.")
    results = ReviewFolder(directory, keep_identifiers=keep_identifiers)
    if not (decisions or list_only or json):
        from kbp_plugin.gui import review_cases

        matrad = Path(options.matrad) if options.matrad else None
        return review_cases(
            results.folder, reviewer=reviewer, matrad=matrad, keep_identifiers=keep_identifiers
        )
    with report_progress() as progress:
        edits = parse_weights(weights) if weights else None
        if len(decisions) > 1:  # every decision is checked before any is recorded
            for case, outcome in decisions:
                try:
                    results.check_decision(case, outcome, edits=edits, reason=reason)
                except InputError as error:
                    raise InputError(f"{case}: {error} Nothing was recorded.") from error
        items = [
            results.decide(
                *decision, edits=edits, reason=reason, reviewer=reviewer, label=label, progress=progress
            )
            for decision in decisions
        ]
        items = items or results.queue()
    if json:
        return print_json({"cases": [item.as_json() for item in items]})
    print_blocks(Table("Review", ("Case", "Status", "Detail"), [(i.case, i.status, i.detail) for i in items]))
    if decisions:
        print_blocks(*(f"Wrote {path}." for item in items for path in (item.file, item.report) if path))


COMMANDS = (gui, review)
