"""Conversion of doses and scorecards to the view models that the window draws."""

from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import replace

import numpy as np
from PIL.ImageColor import getcolor

from kbp_core.diagnostics import Diagnostic
from kbp_core.evaluation.comparison import PlanComparison
from kbp_core.evaluation.dvh import Dvh
from kbp_core.evaluation.goals import GoalResult
from kbp_core.evaluation.scorecard import Scorecard
from kbp_core.geometry.grid import FloatArray, Image
from kbp_core.planning.compare import summarize_scorecard
from kbp_core.planning.predict import Prediction
from kbp_core.protocols.goal_cells import GoalCells, format_notation, list_goal_cells
from kbp_core.protocols.patient import Patient
from kbp_core.protocols.unions import format_structure_numbers
from kbp_plugin.gui import view_models as views
from kbp_plugin.gui.presenters import (
    assign_colours,
    assign_structure_colours,
    get_dvh_colours,
    list_role_numbers,
)
from kbp_plugin.reports import tables
from kbp_plugin.reports.comparison_tables import tabulate_metric_pairs
from kbp_plugin.reports.figure_style import (
    create_dose_levels,
    format_dvh_label,
    shorten_label,
)

_DVH_POINT_COUNT = 300
_DIFFERENCE_LEVELS_PCT = np.array([-20, -10, -5, -2, 2, 5, 10, 20])  # of the prescription
_DIFFERENCE_COLOURS = (
    "#0a3b70", "#2b73b3", "#62a7ce", "#b1d5e7", "#f7f6f600", "#f8bfa4", "#e27b62", "#bd2d35", "#760521",
)  # fmt: skip


def create_plan_view(
    prediction: Prediction,
    dose: Image,
    scores: tables.Scores,
    method: str,
    diagnostics: Sequence[Diagnostic],
    ideal_dose: Image | None = None,
) -> views.PlanView:
    """Convert a plan of `prediction`. `ideal_dose` is that of `scores.ideal`, if it is known."""
    patient, ideal = prediction.patient, scores.ideal
    worse_roles = prediction.compare_with_dvh_intervals(scores.scorecard.dvhs)
    return views.PlanView(
        values=dict(prediction.values),
        scored=create_scored_dose(patient, dose, scores.scorecard, worse_roles),
        other_targets=tables.tabulate_other_targets(scores),
        method=method,
        diagnostics=list(diagnostics),
        ideal=create_comparison_view(patient, (dose, scores.scorecard), ideal_dose, ideal) if ideal else None,
    )


def create_scored_dose(
    patient: Patient, dose: Image | None, scorecard: Scorecard, worse_roles: Container[str] = ()
) -> views.ScoredDose:
    """Convert the `scorecard` of `dose`. The legend marks `worse_roles` as worse than predicted."""
    names = {role: structure.name for role, structure in patient.contoured_structures.items()}
    return views.ScoredDose(
        _create_dose_layer(dose, patient.prescription.dose_gy) if dose else None,
        _create_dvh_series(patient, scorecard, worse_roles),
        _list_evaluated_goals(patient, scorecard.goals),
        _list_outcomes(scorecard.goals),
        tables.summarize_goals(scorecard.goals),
        tables.tabulate_metrics(tables.Scores(scorecard.metric_names, scorecard, None, names)),
    )


def create_comparison_view(
    patient: Patient,
    current: tuple[Image, Scorecard] | None,
    other_dose: Image | None,
    other_scorecard: Scorecard,
    other_fractions: int | None = None,
) -> views.ComparisonView:
    """Compare `other_dose` with the `current` plan. It is judged only if it has the patient's fraction count."""
    view = views.ComparisonView(create_scored_dose(patient, other_dose, other_scorecard))
    if other_fractions not in (None, patient.prescription.fractions):
        note = f"It is for {other_fractions} fractions, so its doses are shown without a verdict."
        outcomes = [views.GoalOutcome(outcome.value, "", note) for outcome in view.scored.outcomes]
        view = views.ComparisonView(
            replace(view.scored, outcomes=outcomes, goal_summary="not judged"), note=note
        )
    if current is None:
        return view
    (dose, scorecard), prescription_gy = current, patient.prescription.dose_gy
    comparison = PlanComparison(
        *(summarize_scorecard(patient, card) for card in (other_scorecard, scorecard))
    )
    changes = Counter(pair.change for pair in comparison.goals)
    summary = f"Goals gained: {changes['better']}. Goals lost: {changes['worse']}."
    return replace(
        view,
        difference=_create_difference_layer(dose, other_dose, prescription_gy) if other_dose else None,
        metric_pairs=tabulate_metric_pairs(comparison, ("Compared", "This plan")),
        note=view.note or summary * bool(changes["better"] or changes["worse"]),
    )


def _create_dose_layer(dose: Image, prescription_gy: float) -> views.DoseLayer:
    levels_gy, colours = create_dose_levels(prescription_gy, float(dose.values.max()))
    return _create_layer(dose, levels_gy, ["#00000000", *colours])


def _create_difference_layer(
    dose: Image, other_dose: Image, prescription_gy: float
) -> views.DoseLayer | None:
    """Subtract `other_dose` on the grid of `dose`. Return None if the grids do not overlap."""
    x, y, z = (
        (axis_mm >= other_mm[0] - 1e-3) & (axis_mm <= other_mm[-1] + 1e-3)
        for axis_mm, other_mm in zip(dose.grid.axes_mm, other_dose.grid.axes_mm, strict=True)
    )
    if not (is_covered := z[:, None, None] & y[:, None] & x).any():
        return None
    difference_gy = np.where(is_covered, dose.values - other_dose.resample(dose.grid).values, np.nan)
    layer = _create_layer(
        Image(dose.grid, difference_gy), _DIFFERENCE_LEVELS_PCT / 100 * prescription_gy, _DIFFERENCE_COLOURS
    )
    return replace(layer, is_difference=True)


def _create_layer(dose: Image, levels_gy: FloatArray, colours: Sequence[str]) -> views.DoseLayer:
    peak_index = np.nanargmax(np.abs(dose.values))
    return views.DoseLayer(
        views.ImageData(list(dose.grid.axes_mm), dose.values.astype(np.float32)),
        levels_gy,
        np.array([getcolor(colour, "RGBA") for colour in colours], np.uint8),
        float(dose.values.flat[peak_index]),
        dose.grid.get_points_mm(np.array([peak_index]))[0].tolist(),
    )


def _list_evaluated_goals(patient: Patient, results: Sequence[GoalResult]) -> list[GoalCells]:
    """Return the goal of each result. A stored result may have other goals than this release gives `patient`."""
    candidates = list(zip(patient.goals, list_goal_cells(patient), strict=True))
    rows = []
    for index, result in enumerate(results):
        goal, cells = candidates[index] if index < len(candidates) else (None, None)
        key = goal and (goal.role, goal.metric, goal.relation, round(goal.get_limit(patient.dose_scale), 4))
        if cells is None or key != (result.role, result.metric, result.relation, round(result.limit, 4)):
            variation = "" if result.minor_limit is None else f"{result.minor_limit:g}"
            bound = f"{result.relation} {result.limit:g}"
            cells = GoalCells(
                result.structure or result.role, format_notation(result.metric), bound, variation
            )
        rows.append(cells)
    return rows


def _list_outcomes(goals: Sequence[GoalResult]) -> list[views.GoalOutcome]:
    table = tables.tabulate_goal_results(goals)
    rows = [dict(zip(table.headings, row, strict=True)) for row in table.rows]
    return [
        views.GoalOutcome(
            row["Plan"] or ("absent" if goal.cause == "missing_structure" else goal.status),
            goal.status,
            goal.note,
            row.get("Points", ""),
        )
        for goal, row in zip(goals, rows, strict=True)
    ]


def _create_dvh_series(
    patient: Patient, scorecard: Scorecard, worse_roles: Container[str]
) -> list[views.ChartSeries]:
    colours, series = get_dvh_colours(patient.protocol), []
    for role, dvh in scorecard.dvhs.items():
        if role in colours:
            label = format_dvh_label(role, patient.structures[role].name, worse_roles)
            markers = [
                list(point)
                for goal in scorecard.goals
                if goal.role == role and (point := goal.get_dvh_point(dvh.volume_cc))
            ]
            line = _create_series(label, colours[role], dvh, list_role_numbers(patient, role))
            series.append(replace(line, markers=markers))
    role_colours, structures = assign_colours(patient.protocol), patient.case.structures
    other_colours = assign_structure_colours(structures, patient.other_targets)
    other_colours |= {s: role_colours[role] for role, s in patient.contoured_structures.items()}
    for entry in scorecard.other_structures:
        if entry.dvh:
            label, numbers = (
                shorten_label(entry.structure.name),
                [format_structure_numbers(structures, entry.structure)],
            )
            line = _create_series(label, other_colours[entry.structure], entry.dvh, numbers)
            series.append(replace(line, is_thin=True))
    return series


def _create_series(label: str, colour: str, dvh: Dvh, numbers: list[str]) -> views.ChartSeries:
    """Sample `dvh` between its extremes only, so that a target's steep curve is as exact as an organ's."""
    dose_gy = np.r_[0, np.linspace(dvh.dose_gy[0], dvh.dose_gy[-1] + 0.01, _DVH_POINT_COUNT)]
    return views.ChartSeries(
        label, colour, dose_gy, dvh.get_volume_pct(dose_gy), numbers=numbers, volume_cc=dvh.volume_cc
    )
