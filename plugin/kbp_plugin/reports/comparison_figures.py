"""The figures that compare two plans, for one patient or for a cohort."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.lines import Line2D

from kbp_core.domain.roles import format_role
from kbp_core.evaluation.comparison import DVH_VOLUMES_PCT, PlanComparison
from kbp_plugin.reports.blocks import Picture, create_subplots
from kbp_plugin.reports.comparison_tables import Labels
from kbp_plugin.reports.figure_style import get_role_colours

_FIRST_COLOUR, _SECOND_COLOUR = "#566070", "#1f77b4"


def plot_dvh_pairs(
    title: str, comparisons: Mapping[str, PlanComparison], roles: Sequence[str], labels: Labels
) -> Picture:
    """Plot both plans' DVHs of `roles`, on one pair of axes for each of `comparisons`, which are keyed by title."""
    figure, axes = create_subplots(len(comparisons), column_count=1, height_in=2.6 + 2 / len(comparisons))
    colours = get_role_colours(roles)
    for subplot, (name, comparison) in zip(axes, comparisons.items(), strict=True):
        for summary, style in ((comparison.first, "--"), (comparison.second, "-")):
            for role in (role for role in roles if role in summary.dvhs):
                doses_gy = [*summary.dvhs[role], 0]
                subplot.plot(doses_gy, [*DVH_VOLUMES_PCT, 100], style, color=colours[role], linewidth=1.3)
        subplot.set_title(name, parse_math=False, fontsize=10)
        subplot.set(xlabel="Dose (Gy)", ylabel="Volume (%)", xlim=0, ylim=(0, 102))
    handles = [Line2D([], [], color=colours[role], label=format_role(role)) for role in roles]
    handles.append(Line2D([], [], color="black", linestyle="--", label=labels[0]))
    handles.append(Line2D([], [], color="black", linestyle="-", label=labels[1]))
    figure.legend(handles=handles, loc="outside right upper", frameon=False)
    return Picture(title, figure)


def plot_cohort_dvhs(comparisons: Sequence[PlanComparison], roles: Sequence[str], labels: Labels) -> Picture:
    """Plot the median DVH and the interquartile range of each of `roles`, for both sets of plans."""
    figure, axes = create_subplots(len(roles), height_in=2.3)
    for subplot, role in zip(axes, roles, strict=True):
        curves_gy = [
            (c.first.dvhs[role], c.second.dvhs[role]) for c in comparisons if role in c.dvh_distances_gy
        ]
        quartiles_gy = np.percentile(curves_gy, [25, 50, 75], axis=0).swapaxes(0, 1)
        for (low_gy, median_gy, high_gy), label, colour, style in zip(
            quartiles_gy, labels, (_FIRST_COLOUR, _SECOND_COLOUR), ("--", "-"), strict=True
        ):
            subplot.fill_betweenx(DVH_VOLUMES_PCT, low_gy, high_gy, color=colour, alpha=0.18, linewidth=0)
            subplot.plot(median_gy, DVH_VOLUMES_PCT, style, color=colour, label=label)
        subplot.set_title(format_role(role), parse_math=False, fontsize=10)
        subplot.set(ylim=(0, 102), xlim=max(subplot.get_xlim()[0], 0))
    figure.supxlabel("Dose (Gy)", fontsize=10)
    figure.supylabel("Volume (%)", fontsize=10)
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False)
    return Picture(
        "DVHs of the cohort", figure, "Lines are medians, and shaded are the middle halves of the cases."
    )


def plot_mean_dose_differences(
    comparisons: Sequence[PlanComparison], roles: Sequence[str], labels: Labels
) -> Picture:
    """Plot each case's difference in the mean dose of each of `roles`."""
    figure, (axes,) = create_subplots(1, height_in=0.9 + 0.36 * len(roles))
    colours, rng = get_role_colours(roles), np.random.default_rng(0)
    for row, role in enumerate(roles):
        differences_gy = [gy for c in comparisons if (gy := c.get_difference(role, "mean_gy")) is not None]
        offsets = rng.uniform(-0.22, 0.22, len(differences_gy))
        axes.scatter(differences_gy, row + offsets, s=16, color=colours[role], alpha=0.75, linewidths=0)
        axes.vlines(np.mean(differences_gy), row - 0.35, row + 0.35, color="black")
    axes.axvline(0, color=_FIRST_COLOUR, linewidth=0.8)
    axes.set_yticks(range(len(roles)), map(format_role, roles), parse_math=False)
    axes.set(xlabel=f"Mean dose: {labels[1]} minus {labels[0]} (Gy)", ylim=(len(roles) - 0.5, -0.5))
    return Picture(
        "Mean dose, case by case", figure, "Each dot is a case, and each bar the cohort's average."
    )
