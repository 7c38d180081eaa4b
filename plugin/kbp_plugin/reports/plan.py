"""The HTML report of one plan."""

from dataclasses import replace

from kbp_core.diagnostics import group_diagnostics
from kbp_core.domain.delivery import CALIBRATION
from kbp_core.evaluation.scorecard import Scorecard
from kbp_core.learn.targets import COVERAGE
from kbp_core.planning.past_dose import describe_dose_mismatch
from kbp_core.planning.plan import Plan
from kbp_core.planning.predict import Prediction
from kbp_core.planning.score import score_dose
from kbp_core.protocols.patient import Patient
from kbp_plugin.reports import tables
from kbp_plugin.reports.dvh_figures import plot_dvh_intervals, plot_dvhs
from kbp_plugin.reports.figure_style import get_other_colours
from kbp_plugin.reports.page import render_template
from kbp_plugin.reports.plane_figures import list_plane_targets, plot_dose_planes
from kbp_plugin.reports.table import Table


def render_plan_report(plan: Plan) -> str:
    """Return the report as HTML. Without a model's prediction, its tables and figures are omitted."""
    prediction, scores = plan.prediction, tables.Scores.from_plan(plan)
    delivery = plan.as_json()["delivery"] if plan.delivery else None
    case_scorecard, case_dose_caveat = _score_case_dose(plan.patient)
    reference = case_scorecard or scores.ideal
    reference_name = "the case's own dose" if case_scorecard else "the ideal plan"
    captions = [
        f"Solid lines are this plan, and dashed ones {reference_name}." * bool(reference),
        "Triangles mark the goals. The contours above have the same colours.",
        "Dotted lines are the other structures, which have no goals." * bool(get_other_colours(plan)),
    ]
    goals, metrics = tables.tabulate_goals(scores), [tables.tabulate_metrics(scores)]
    if case_scorecard:
        goals = _insert_case_results(goals, case_scorecard)
        case_metrics = tables.tabulate_metrics(scores._replace(ideal=case_scorecard))
        metrics = [
            replace(case_metrics, title="Doses, with the case's own in brackets"),
            *metrics * bool(delivery),
        ]
    return render_template(
        "plan.html",
        title=tables.format_title(plan.patient),
        kind="Deliverable plan" if delivery else "Plan",
        headline=prediction and tables.format_headline(prediction),
        method=tables.format_method(plan),
        goal_summary=tables.summarize_goals(plan.scorecard.goals),
        case_goal_summary=case_scorecard and tables.summarize_goals(case_scorecard.goals),
        case_dose_caveat=case_dose_caveat,
        diagnostics=group_diagnostics(plan.diagnostics),
        refinement=plan.refinement,
        planes=[
            (target.name, plot_dose_planes(plan, target.shape.centre_mm))
            for target in list_plane_targets(plan)
        ],
        planes_caption="Violet contours are targets that are not planned." * bool(plan.patient.other_targets),
        dvhs=plot_dvhs(plan, reference),
        dvh_caption=" ".join(filter(None, captions)),
        goals=goals,
        other_targets=tables.tabulate_other_targets(scores),
        indices=tables.tabulate_indices(scores),
        metrics=metrics,
        band_charts=plot_dvh_intervals(plan) if prediction and prediction.bands else "",
        band_caption=f"Lines are the plan, and shaded are the {100 * COVERAGE:.0f} % bands of the predicted DVHs.",
        delivery=tables.tabulate_delivery(delivery) if delivery else (),
        calibration=CALIBRATION,
        inputs=[tables.tabulate_objectives(prediction or plan.setup), tables.tabulate_structures(plan)],
        model_tables=_tabulate_model(prediction) if prediction and prediction.values else (),
    )


def _score_case_dose(patient: Patient) -> tuple[Scorecard | None, str]:
    """Return the scorecard of the case's own dose, and a caveat. A dose of uncertain scale is not scored."""
    case = patient.case
    if case.dose is None:
        return None, ""
    if case.dose_doubt:
        return None, f"The case's own dose is not shown. {case.dose_doubt}"
    if case.plan and case.plan.fractions not in (None, patient.prescription.fractions):
        return None, (
            f"The case's own dose is not shown: it is for {case.plan.fractions} fractions, "
            f"and these goals are for {patient.prescription.fractions}."
        )
    scorecard = score_dose(patient, case.dose)
    if (target_dvh := scorecard.dvhs.get(patient.target)) is None:
        return None, "The case's own dose is not shown: its grid does not reach the target."
    if describe_dose_mismatch(patient, target_dvh):  # a lower dose would pass every organ's goal
        return None, (
            f"The case's own dose is not shown: its median in the target, {target_dvh.get_dose_gy(50):.1f} Gy, "
            f"does not fit {patient.prescription}."
        )
    kind = f"is of {case.radiation_type} radiation, and " * bool(case.radiation_type)
    return scorecard, f"The case's own dose {kind}is shown as stored: it was not recalculated or normalised."


def _insert_case_results(goals: Table, scorecard: Scorecard) -> Table:
    """Insert the value and the result of each goal in `scorecard` after the column "Result"."""
    index = list(goals.headings).index("Result") + 1
    rows = [
        (*row[:index], tables.format_goal_value(goal), goal.status, *row[index:])
        for row, goal in zip(goals.rows, scorecard.goals, strict=True)
    ]
    return Table(
        goals.title, (*goals.headings[:index], "Case's dose", "Result", *goals.headings[index:]), rows
    )


def _tabulate_model(prediction: Prediction) -> list[Table]:
    return [
        tables.tabulate_values(prediction),
        tables.tabulate_similar_cases(prediction),
        tables.tabulate_features(prediction),
        tables.tabulate_dvh_intervals(prediction),
    ]
