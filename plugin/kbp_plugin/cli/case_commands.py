"""The commands for one case."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from kbp_core.errors import InputError
from kbp_core.planning.options import PlanOptions
from kbp_plugin.cli.options import (
    CASE_OPTION_NAMES,
    CasePaths,
    ForceFlag,
    JsonFlag,
    KeepIdentifiersFlag,
    WeightsFlag,
    parse_weights,
    select_plan_flags,
)
from kbp_plugin.cli.terminal import (
    print_blocks,
    print_headline,
    print_json,
    print_list,
    print_notes,
    print_scores,
    report_progress,
)
from kbp_plugin.reports.table import Table
from kbp_plugin.results.file_names import (
    DICOM_DIRECTORY,
    PLAN_FILE,
    REPORT_FILE,
    RESULT_FILE,
)

if TYPE_CHECKING:
    from kbp_core.planning.predict import Prediction


def demo(
    site: Annotated[str, Argument(metavar="SITE", help="The site whose sample is planned.")] = "prostate",
    out: Annotated[Path, Option(metavar="DIR", help="Where the plan and its report go.")] = Path("kbp-demo"),
    *,
    options: Annotated[PlanOptions, select_plan_flags("engine", "deliverable")],
    force: ForceFlag = False,
    json: JsonFlag = False,
) -> None:
    """Predict, plan and score a synthetic sample patient."""
    from kbp_plugin.api.cases import sample_case

    plan([sample_case(site)], out, options=replace(options, site=site), force=force, json=json)


def inspect(
    case: CasePaths,
    *,
    options: Annotated[
        PlanOptions, select_plan_flags(*(name for name in CASE_OPTION_NAMES if name != "density"))
    ],
    json: JsonFlag = False,
) -> None:
    """Show what was read from a case: structures, roles, doses and the plan."""
    from kbp_core.case.redact import format_note_for_terminal
    from kbp_plugin.api import cases
    from kbp_plugin.reports.inspection import format_case_summary, tabulate_inspection

    with report_progress():
        result = cases.inspect(case, **options.get_values("case"))
    if json:
        return print_json(result)
    print_blocks(*format_case_summary(result), tabulate_inspection(result))
    print_list("Notes", map(format_note_for_terminal, result["warnings"]))


def predict(
    case: CasePaths,
    out: Annotated[
        Path | None, Option(metavar="F.mat", help="Write a matRad case with the objectives.")
    ] = None,
    *,
    options: Annotated[
        PlanOptions, select_plan_flags(*PlanOptions.list_names("case", "goals", "resolution"))
    ],
    weights: WeightsFlag = None,
    dvh: Annotated[bool, Option("--dvh", help="Predict each structure's DVH too, with its band.")] = False,
    force: ForceFlag = False,
    keep_identifiers: KeepIdentifiersFlag = False,
    json: JsonFlag = False,
) -> None:
    """Predict a case's starting objectives."""
    from kbp_core.files import check_output
    from kbp_plugin.api import cases
    from kbp_plugin.reports import tables
    from kbp_plugin.results.ownership import is_own_objectives_file

    if out and out.is_file():
        check_output(out, is_own_objectives_file, force=force, inputs=[*case, *options.list_input_files()])
    with report_progress():
        prediction = predict_with_edits(case, options, weights)
        if dvh and not prediction.bands:
            raise InputError(
                f"The model '{prediction.model.name}' predicts no DVHs for this case. Choose another with "
                "--model, or leave out --dvh."
            )
        replaced = cases.push(prediction, out, force=force, keep_identifiers=keep_identifiers) if out else ()
    if json:
        return print_json(
            prediction.as_json()
            | {"replaced": replaced}
            | (prediction.serialize_dvh_intervals() if dvh else {})
        )
    print_headline(tables.format_headline(prediction), prediction.diagnostics)
    print_blocks(tables.tabulate_structures(prediction))
    if not _is_blocked(prediction):
        print_blocks(
            tables.tabulate_values(prediction),
            tables.tabulate_dvh_intervals(prediction) if dvh else None,
            tables.tabulate_objectives(prediction),
        )
    print_list("Replaced in the written file", replaced)
    print_notes(prediction.diagnostics, _tabulate_model_details(prediction))
    if out:
        print_blocks(f"\nWrote {out}. Load it in matRad, then calculate the dose influence and optimise.")


def plan(
    case: CasePaths,
    out: Annotated[Path, Option(metavar="DIR", help="Where plan.mat, report.html and result.json go.")],
    *,
    options: Annotated[PlanOptions, select_plan_flags()],
    weights: WeightsFlag = None,
    force: ForceFlag = False,
    keep_identifiers: KeepIdentifiersFlag = False,
    json: JsonFlag = False,
) -> None:
    """Predict, optimise and score a case."""
    from kbp_plugin.api.engines import open_engine
    from kbp_plugin.api.planning import plan_prediction, serialize_planning
    from kbp_plugin.reports import tables
    from kbp_plugin.results.plan_directory import check_plan_directory, write_plan_directory
    from kbp_plugin.results.plan_file import diagnose_matrad_dose
    from kbp_plugin.results.provenance import describe_source, get_resolution

    with report_progress() as progress, open_engine(**options.get_values("engine")) as engine:
        prediction = predict_with_edits(case, options, weights)
        exported_files = check_plan_directory(
            prediction.patient.case,
            out,
            deliverable=options.deliverable,
            force=force,
            inputs=options.list_input_files(),
        )
        source = describe_source(case, options, prediction)  # before the input can change
        source["planning"] = serialize_planning(options)
        scored_plan = plan_prediction(prediction, options, engine=engine, progress=progress)
        progress("Writing", None)
        result = write_plan_directory(
            scored_plan,
            out,
            {"source": source | {"resolution": get_resolution(scored_plan.patient)}},
            force=force,
            keep_identifiers=keep_identifiers,
        )
    if json:
        return print_json(result)
    prediction = scored_plan.prediction or prediction
    diagnostics = scored_plan.diagnostics
    if scored_plan.delivery:
        diagnostics += diagnose_matrad_dose(scored_plan)
    print_headline(tables.format_headline(prediction), diagnostics)
    print_blocks(tables.tabulate_structures(prediction), tables.tabulate_values(prediction))
    print_scores(tables.Scores.from_plan(scored_plan))
    if scored_plan.delivery:
        print_blocks(*tables.tabulate_delivery(result["delivery"]), f"\n{result['delivery']['calibration']}")
    print_list("Refinement", scored_plan.refinement)
    print_list("Replaced in the written file", result["replaced"])
    print_notes(diagnostics)
    export = f", {DICOM_DIRECTORY}/" if scored_plan.delivery else ""
    print_blocks(
        f"\n{tables.format_method(scored_plan)}",
        f"Wrote {PLAN_FILE}, {REPORT_FILE}{export} and {RESULT_FILE} to {out}.",
    )
    if exported_files and not scored_plan.delivery:
        print_blocks(f"Removed the earlier plan's export from {out / DICOM_DIRECTORY}.")


def invert(
    case: CasePaths,
    *,
    options: Annotated[
        PlanOptions,
        select_plan_flags(
            *PlanOptions.list_names("case"), "engine", "matrad", "machine", "beamlet_mm", "grid_mm"
        ),
    ],
    json: JsonFlag = False,
) -> None:
    """Find the weights that explain a case's dose."""
    from kbp_core.domain.roles import format_role
    from kbp_core.planning.resolve import load_patient
    from kbp_plugin.api import past_plans
    from kbp_plugin.api.engines import open_engine

    with report_progress() as progress, open_engine(**options.get_values("engine")) as engine:
        patient = load_patient(case, options)
        result = past_plans.invert(patient, engine=engine, progress=progress)
    if json:
        return print_json(result.as_json())
    rows = [
        (format_role(n), f"{w:.3f}", f"{result.past_values_gy[n]:.2f}") for n, w in result.weights.items()
    ]
    print_blocks(
        Table("Weights that explain the dose", ("Term", "Weight", "Its value in the past plan (Gy)"), rows),
        f"\nGap ratio {result.gap_ratio:.3f}. Below 1 the plan could have been better; "
        "above 1 these beams cannot reach it.",
    )
    print_list("Notes", result.warnings)


def predict_with_edits(case: list[Path], options: PlanOptions, weights: list[str] | None) -> Prediction:
    """Predict `case`, and apply the occurrences of `--weights`."""
    from kbp_core.planning.resolve import predict_case

    prediction = predict_case(case, options)
    return prediction.edited(parse_weights(weights)) if weights else prediction


def _is_blocked(prediction: Prediction) -> bool:
    return any(diagnostic.severity == "blocking" for diagnostic in prediction.diagnostics)


def _tabulate_model_details(prediction: Prediction) -> list[Table]:
    from kbp_plugin.reports import tables

    similar_cases = [] if _is_blocked(prediction) else [tables.tabulate_similar_cases(prediction)]
    return [tables.tabulate_features(prediction), *similar_cases]


COMMANDS = (demo, inspect, predict, plan, invert)
