"""The commands that train, validate and sign off models."""

from inspect import signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from kbp_core.planning.options import PlanOptions
from kbp_plugin.cli.case_commands import predict_with_edits
from kbp_plugin.cli.options import (
    CasePaths,
    CohortPath,
    FlagGroup,
    ForceFlag,
    JobsFlag,
    JsonFlag,
    SchedulerFlag,
    SiteName,
    TimeoutFlag,
    WeightsFlag,
    create_plan_parameter,
    parse_mapping,
    select_plan_flags,
)
from kbp_plugin.cli.terminal import print_blocks, print_json, print_list, report_progress

if TYPE_CHECKING:
    from kbp_core.training.result import TrainingResult

_LISTED_CASE_COUNT = 5
_COHORT_HELP = {
    "density": "Calculate in the CT, or in water inside the body.",
    "engine": "The dose engine. By default a model's, or builtin.",
    "beamlet_mm": "Beamlet width. By default a model's or the site's for labels, and the protocol's for plans.",
    "grid_mm": "Dose grid spacing. The defaults are as for --beamlet.",
}
ReplanFlag = Annotated[
    int | None,
    Option(
        metavar="N",
        min=0,
        help="Plan up to N held-out cases for the verdict. By default 100 for prostate and lung, else 20.",
    ),
]
CriteriaFlag = Annotated[
    Path | None, Option(metavar="F.toml", help="Your acceptance criteria for the verdict.")
]
ExcludeFlag = Annotated[list[str] | None, Option(metavar="CASE", help="Leave this case out. Repeatable.")]
CacheFlag = Annotated[
    Path | None, Option(metavar="DIR", help="Keeps finished cases, so that a run can resume.")
]


def _build_cohort_arguments(
    replan: ReplanFlag = None,
    criteria: CriteriaFlag = None,
    exclude: ExcludeFlag = None,
    cache: CacheFlag = None,
    jobs: JobsFlag = None,
    scheduler: SchedulerFlag = None,
    timeout_s: TimeoutFlag = 3600,
    **options: Any,
) -> dict[str, Any]:
    """Return the keyword arguments that `train` and `validate` share."""
    arguments = {
        "replan": replan,
        "criteria": criteria,
        "exclude": exclude or (),
        "cache": cache,
        "jobs": jobs,
        "scheduler": scheduler,
        "timeout_s": timeout_s,
    }
    return options | arguments | {"mapping": parse_mapping(options["mapping"])}


def _select_cohort_flags() -> FlagGroup:
    names = (
        "protocol",
        "prescription",
        "mapping",
        "sum_phases",
        *_COHORT_HELP,
        "matrad",
        "machine",
        "algorithm",
        "goals",
        "deliverable",
        "technique",
        "mlc",
    )
    *runner_parameters, _ = signature(_build_cohort_arguments).parameters.values()
    plan_parameters = [create_plan_parameter(name, cohort_help=_COHORT_HELP.get(name, "")) for name in names]
    return FlagGroup([*plan_parameters, *runner_parameters], _build_cohort_arguments)


CohortArguments = Annotated[dict[str, Any], _select_cohort_flags()]
TradeoffOptions = Annotated[
    PlanOptions,
    select_plan_flags(
        *PlanOptions.list_names("case", "engine"),
        "beamlet_mm",
        "grid_mm",
        help_by_name={
            "beamlet_mm": "Beamlet width. By default a model's.",
            "grid_mm": "Dose grid spacing. By default a model's.",
        },
    ),
]


def train(
    site: SiteName,
    cohort: CohortPath,
    out: Annotated[
        Path, Option(metavar="MODEL", help="The model file. Its report and case list go beside it.")
    ],
    name: Annotated[str | None, Option(help="The model's name. By default its file's.")] = None,
    description: Annotated[str, Option(help="One line about the model.")] = "",
    method: Annotated[
        str | None,
        Option(help="Keep this method, whichever validates best. 'reversed' inverts predicted DVHs."),
    ] = None,
    exclude_outliers: Annotated[
        bool, Option("--exclude-outliers", help="Train again without the outliers.")
    ] = False,
    *,
    options: CohortArguments,
    force: ForceFlag = False,
    json: JsonFlag = False,
) -> None:
    """Learn a model from past plans, and write its commissioning report."""
    from kbp_plugin.api import training

    with report_progress() as progress:
        result = training.train(
            site,
            cohort,
            out,
            name=name,
            description=description,
            method=method,
            exclude_outliers=exclude_outliers,
            force=force,
            progress=progress,
            **options,
        )
    files = training.get_training_paths(out)
    if json:
        return print_json(
            result.as_json() | {"files": {k: str(files[k]) for k in ("model", "report", "cases")}}
        )
    _print_training_result(result)
    print_blocks(
        f"\nWrote the model {out}, which names no patient. Beside it, {files['report'].name} and "
        f"{files['cases'].name} name the cohort's files: keep them in the clinic."
    )


def validate(
    model: Annotated[str, Argument(metavar="MODEL", help="A model file, or a bundled model's name.")],
    cohort: CohortPath,
    out: Annotated[Path | None, Option(metavar="F.html", help="Write a report.")] = None,
    *,
    options: CohortArguments,
    force: ForceFlag = False,
    json: JsonFlag = False,
) -> None:
    """Commission a model on other cases: plan them, and compare with their past plans."""
    from kbp_plugin.api import validation

    with report_progress() as progress:
        result = validation.validate(model, cohort, report=out, force=force, progress=progress, **options)
    if json:
        return print_json(result.as_json())
    _print_training_result(result)
    print_blocks(f"\nWrote {out}." if out else None)


def sign(
    model: Annotated[str, Argument(metavar="MODEL", help="A model file.")],
    report: Annotated[
        Path | None,
        Argument(metavar="[REPORT]", help="Its report from train or validate. By default train's."),
    ] = None,
    *,
    reviewer: Annotated[str, Option(metavar="NAME", help="The physicist who signs.")],
    reason: Annotated[str, Option(metavar="TEXT", help="Required unless the verdict is passed.")] = "",
    json: JsonFlag = False,
) -> None:
    """Sign a model off. The sign-off is shown wherever the model is used, and is void once it changes."""
    from kbp_core.learn.sign_off import SignOffStatus
    from kbp_plugin.api import sign_off

    status = SignOffStatus("signed", sign_off.sign(model, report, reviewer=reviewer, reason=reason))
    if json:
        return print_json(status.as_json())
    print_blocks(status.message, "Keep the .sign-off.json file beside the model, also when you copy it.")


def tradeoff(
    case: CasePaths,
    out: Annotated[
        Path | None, Option(metavar="F.html", help="Write a report with the DVH envelopes.")
    ] = None,
    quick: Annotated[bool, Option("--quick", help="Solve 6 of the 20 plans, and blend the others.")] = False,
    *,
    options: TradeoffOptions,
    weights: WeightsFlag = None,
    force: ForceFlag = False,
    json: JsonFlag = False,
) -> None:
    """Show how much the weights matter for a case, and what can be gained for almost nothing."""
    from kbp_plugin.api import tradeoff as tradeoff_api
    from kbp_plugin.api.engines import open_engine
    from kbp_plugin.api.report_file import check_report
    from kbp_plugin.reports import tables, training_tables

    check_report(out, force=force, inputs=options.list_input_files())
    with report_progress() as progress, open_engine(**options.get_values("engine")) as engine:
        prediction = predict_with_edits(case, options, weights)
        result = tradeoff_api.tradeoff(
            prediction,
            report=out,
            force=force,
            quick=quick,
            engine=engine,
            beamlet_mm=options.beamlet_mm,
            grid_mm=options.grid_mm,
            progress=progress,
        )
    if json:
        return print_json(result.as_json())
    print_blocks(
        tables.format_headline(prediction),
        training_tables.tabulate_weight_sweep(result),
        training_tables.tabulate_sensitivity(result),
    )
    print_blocks(f"\n{training_tables.format_advice(result)}")
    print_list("Notes", result.notes)
    print_list("Needs review", prediction.review_reasons, "bold yellow")
    print_blocks(f"\nWrote {out}." if out else None)


def _print_training_result(result: "TrainingResult") -> None:
    from kbp_core.diagnostics import get_notes, get_review_reasons
    from kbp_plugin.reports import commissioning_tables, comparison_tables, training_tables

    commissioning, labels = result.commissioning, commissioning_tables.LABELS
    assert commissioning is not None
    print_blocks(training_tables.format_cohort(result), training_tables.format_headline(result))
    if commissioning.cases:
        print_blocks(
            comparison_tables.tabulate_pass_rates(commissioning.summary, labels),
            comparison_tables.tabulate_paired_metrics(commissioning.summary, labels, brief=True),
            commissioning_tables.tabulate_monitor_units(commissioning),
            commissioning_tables.tabulate_worst_cases(commissioning, _LISTED_CASE_COUNT),
        )
    else:
        print_blocks(training_tables.tabulate_errors(result), training_tables.tabulate_dvh_errors(result))
    print_blocks(
        commissioning_tables.tabulate_failures(commissioning),
        training_tables.tabulate_excluded_cases(result),
        training_tables.tabulate_outliers(result),
    )
    diagnostics = training_tables.list_other_diagnostics(result)
    print_list("Notes", get_notes(diagnostics))
    print_list("Needs review", get_review_reasons(diagnostics), "bold yellow")
    print_blocks(
        commissioning_tables.tabulate_criteria(commissioning),
        f"\n{commissioning_tables.format_verdict(commissioning)}",
    )
    if (sign_off := result.model.get_sign_off()).status != "void":
        print_blocks(sign_off.message)


COMMANDS = (train, validate, sign, tradeoff)
