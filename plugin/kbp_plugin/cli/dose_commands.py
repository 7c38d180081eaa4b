"""The command that calculates the dose of an existing plan."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from kbp_core.planning.options import PlanOptions
from kbp_plugin.cli.options import CASE_OPTION_NAMES, CasePaths, ForceFlag, JsonFlag, select_plan_flags
from kbp_plugin.cli.terminal import (
    print_blocks,
    print_headline,
    print_json,
    print_notes,
    print_scores,
    report_progress,
)
from kbp_plugin.reports.table import Table

if TYPE_CHECKING:
    from kbp_core.planning.recalculate_case import RecalculatedCase

_FLAGS = select_plan_flags(
    *(name for name in CASE_OPTION_NAMES if name != "sum_phases"),
    *PlanOptions.list_names("goals"),
    "machine",
    "algorithm",
    "grid_mm",
    help_by_name={
        "algorithm": "By default an export's own, and the collapsed cone for other systems' plans.",
        "grid_mm": "Dose grid spacing. By default that of the case's dose.",
    },
)


def recalculate(
    case: CasePaths,
    out: Annotated[Path | None, Option(metavar="F.dcm", help="Write the dose as an RTDOSE.")] = None,
    *,
    options: Annotated[PlanOptions, _FLAGS],
    force: ForceFlag = False,
    json: JsonFlag = False,
) -> None:
    """Calculate the dose of a DICOM plan, from any planning system, and evaluate it."""
    from kbp_core.case.dicom.export import write_plan_dose
    from kbp_core.files import check_output
    from kbp_core.planning.recalculate_case import recalculate_case
    from kbp_core.planning.resolve import resolve_case
    from kbp_plugin.reports import tables

    with report_progress() as progress:
        source = resolve_case(case, options)
        if out:
            inputs = [*source.files, *source.dicom_files, *options.list_input_files()]
            check_output(out, lambda _: False, force=force, inputs=inputs)
        result = recalculate_case(source, options, progress)
        patient = result.patient
        if out:
            write_plan_dose(out, source, result.dose, in_water=patient.in_water)
    if json:
        return print_json(result.as_json())
    names = {role: structure.name for role, structure in patient.contoured_structures.items()}
    print_headline(tables.format_protocol(patient), result.diagnostics)
    print_scores(tables.Scores(result.scorecard.metric_names, result.scorecard, structure_names=names))
    print_blocks(_tabulate_comparison(result, names))
    print_notes(result.diagnostics)
    print_blocks(
        f"\nCalculated {result.delivery.mu:.1f} MU in each of {result.delivery.fractions} fractions with the "
        f"{result.dose_algorithm.replace('-', ' ')}, in {'water' if patient.in_water else 'the CT'}.",
        f"Wrote {out}." if out else None,
    )


def _tabulate_comparison(result: RecalculatedCase, names: dict[str, str]) -> Table | None:
    rows = [
        (names[role], *(f"{gy:.2f}" for values in metrics.values() for gy in values.values()))
        for role, metrics in result.comparison.items()
    ]
    headings = ("Structure", "Mean", "stored", "D95", "stored", "D2", "stored")
    return Table("Beside the stored dose (Gy)", headings, rows) if rows else None


COMMANDS = (recalculate,)
