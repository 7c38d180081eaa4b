"""The sections on predicted DVHs in a commissioning or validation report."""

import numpy as np

from kbp_core.domain.roles import format_role
from kbp_core.learn.targets import COVERAGE
from kbp_core.training.dvh_validation import DvhValidationResult
from kbp_core.training.result import TrainingResult
from kbp_plugin.reports import training_tables as tables
from kbp_plugin.reports.blocks import Block, Picture, create_subplots
from kbp_plugin.reports.figure_style import get_role_colours
from kbp_plugin.reports.table import Table

_EXAMPLE_QUANTILES = {"Typical": 0.5, "Poor": 0.9, "Worst": 1.0}  # of the cases' DVH scores


def build_sections(result: TrainingResult) -> list[Block]:
    if not (result.dvhs and result.dvhs.comparisons):
        return []
    dvh_result, figures = result.dvhs, result.figures["dvhs"]
    calibration = (
        ""
        if result.cross_validation.model
        else " The bands were calibrated on these cases, so test them with kbp validate."
    )
    return [
        tables.tabulate_dvh_errors(result),
        "The score is OpenKBP's: the mean error of each target's D99, D95 and D1, and of each organ's mean and "
        f"D0.1cc. A band should hold {100 * COVERAGE:.0f} % of its curve's points. "
        f"{100 * figures['flagged_share']:.0f} % of these plans would be flagged as worse than their bands."
        f"{calibration}",
        _plot_examples(dvh_result),
        Table("Left out of the DVH figures", ("Case", "Reason"), sorted(dvh_result.omissions.items())),
    ]


def _plot_examples(dvh_result: DvhValidationResult) -> Picture:
    scores_gy = {
        entry: np.mean([error for comparison in by_role.values() for error in comparison.errors_gy.values()])
        for entry, by_role in dvh_result.comparisons.items()
    }
    ranked, roles = sorted(scores_gy, key=scores_gy.__getitem__), dvh_result.model.layout.roles
    kinds = {
        ranked[round(quantile * (len(ranked) - 1))]: kind for kind, quantile in _EXAMPLE_QUANTILES.items()
    }  # each case once
    figure, axes = create_subplots(len(kinds), column_count=1, height_in=2.8)
    lines, colours = {}, get_role_colours(roles)
    for subplot, (entry, kind) in zip(axes, kinds.items(), strict=True):
        for role, (interval, curve_gy, *_) in dvh_result.comparisons[entry].items():
            colour = colours[role]
            subplot.fill_betweenx(
                interval.volume_pct, interval.low_gy, interval.high_gy, color=colour, alpha=0.15, linewidth=0
            )
            subplot.plot(interval.dose_gy, interval.volume_pct, "--", color=colour, linewidth=0.9)
            (lines[role],) = subplot.plot(curve_gy, interval.volume_pct, color=colour)
        subplot.set_title(f"{kind}: {entry}, score {scores_gy[entry]:.2f} Gy", parse_math=False)
        subplot.set(xlabel="Dose (Gy)", ylabel="Volume (%)", xlim=0, ylim=(0, 101))
    plotted_roles = [role for role in roles if role in lines]
    figure.legend(
        [lines[role] for role in plotted_roles],
        map(format_role, plotted_roles),
        loc="outside right upper",
        frameon=False,
    )
    return Picture(
        "Predicted and actual DVHs", figure, "Solid: the case's own dose. Dashed and shaded: predicted."
    )
