"""The HTML report of a case's own dose."""

import numpy as np

from kbp_core.case.redact import get_case_title
from kbp_core.domain.roles import format_role
from kbp_core.learn.targets import COVERAGE
from kbp_core.planning.score_case import ScoredCase
from kbp_plugin.reports import score_tables, tables
from kbp_plugin.reports.blocks import Block, Picture, create_subplots
from kbp_plugin.reports.figure_style import get_role_colours
from kbp_plugin.reports.sections import Conclusion, ConclusionStyle, Section, render_sections


def render_score_report(result: ScoredCase, name: str | None = None) -> str:
    """Return the report as HTML. `name` is the case's name in its cohort."""
    scores, goals = score_tables.get_scores(result), result.scorecard.goals
    style: ConclusionStyle = "uncertain" if result.review_reasons or not goals else "good"
    if any(goal.status == "failed" for goal in goals):
        style = "bad"
    sparing_blocks: list[Block] = []
    if result.predicted_dvhs:
        sparing_blocks = [
            score_tables.tabulate_sparing(result),
            score_tables.SPARING_CAPTION,
            _plot_bands(result),
        ]
    sections = [
        Section("", [tables.tabulate_goals(scores)]),
        Section("Against the model's predicted DVHs", sparing_blocks),
        Section(
            "Dose",
            [
                _plot_dvhs(result),
                tables.tabulate_metrics(scores),
                tables.tabulate_indices(scores),
                tables.tabulate_other_targets(scores),
            ],
        ),
    ]
    return render_sections(
        f"Score of {name or get_case_title(result.patient.case)}",
        Conclusion(score_tables.format_conclusion(result), style),
        [score_tables.format_headline(result)],
        result.diagnostics,
        sections,
    )


def _get_colours(result: ScoredCase) -> dict[str, str]:
    return get_role_colours(role for role in result.scorecard.dvhs if role != "body")


def _plot_dvhs(result: ScoredCase) -> Picture:
    figure, (axes,) = create_subplots(1, height_in=3.8)
    dvhs, colours, lines = result.scorecard.dvhs, _get_colours(result), []
    for role, colour in colours.items():
        dose_gy = np.linspace(0, dvhs[role].dose_gy[-1] + 0.01, 500)
        lines += axes.plot(dose_gy, dvhs[role].get_volume_pct(dose_gy), color=colour)
    for goal in result.scorecard.goals:
        if goal.role in colours and (point := goal.get_dvh_point(dvhs[goal.role].volume_cc)):
            marker = "o" if goal.status == "passed" else "X"
            axes.plot(
                *point, marker, color=colours[goal.role], markersize=5 + 3 * (marker == "X"), clip_on=False
            )
    axes.set(xlabel="Dose (Gy)", ylabel="Volume (%)", xlim=0, ylim=(0, 102))
    figure.legend(lines, map(format_role, colours), loc="outside right upper", frameon=False)
    return Picture(
        "Dose-volume histograms", figure, "Dots mark the goals that are met, and crosses the others."
    )


def _plot_bands(result: ScoredCase) -> Picture:
    figure, axes = create_subplots(len(result.predicted_dvhs), height_in=2.3)
    colours, excesses_gy = (
        _get_colours(result),
        {organ.role: organ.excess_gy for organ in result.flagged_organs},
    )
    for subplot, (role, interval) in zip(axes, result.predicted_dvhs.items(), strict=True):
        colour, dvh = colours.get(role, "#7f7f7f"), result.scorecard.dvhs[role]
        subplot.fill_betweenx(
            interval.volume_pct, interval.low_gy, interval.high_gy, color=colour, alpha=0.25, linewidth=0
        )
        subplot.plot(interval.dose_gy, interval.volume_pct, "--", color=colour, linewidth=0.9)
        dose_gy = np.linspace(dvh.dose_gy[0], dvh.dose_gy[-1] + 0.01, 300)
        subplot.plot(dose_gy, dvh.get_volume_pct(dose_gy), color="black", linewidth=1.3)
        suffix = f": mean {excesses_gy[role]:+.1f} Gy" if role in excesses_gy else ""
        subplot.set_title(format_role(role) + suffix, fontsize=10, color="#c01818" if suffix else "black")
        subplot.set(ylim=(0, 102), xlim=max(subplot.get_xlim()[0], 0))
    figure.supxlabel("Dose (Gy)", fontsize=10)
    figure.supylabel("Volume (%)", fontsize=10)
    caption = f"Black is this plan. Dashed is the prediction, in its {100 * COVERAGE:.0f} % band."
    return Picture("The plan beside its predicted DVHs", figure, caption)
