"""The figures and tables of Boutilier et al. (2015), for one cohort."""

from kbp_core.domain.roles import format_role
from kbp_core.learn.dataset import JsonObject
from kbp_core.learn.validation import MAX_LEAVE_ONE_OUT_CASES
from kbp_core.training.spec import CrossValidationResult
from kbp_plugin.reports.blocks import Block, Picture, create_subplots
from kbp_plugin.reports.comparison_tables import format_p_value
from kbp_plugin.reports.table import Table

_POINT_COLOUR = "#1f77b4"
_CLUSTER_COLOURS = ("#d9a400", "#7f7f7f", "#8c564b")


def build_sections(cross_validation: CrossValidationResult, figures: JsonObject) -> list[Block]:
    scheme = (
        "plain leave-one-out, as in the paper"
        if len(cross_validation.examples) <= MAX_LEAVE_ONE_OUT_CASES
        else "ten folds"
    )
    caveat = f" By {scheme}: features were chosen on all cases, so the errors are optimistic."
    blocks: list[Block] = [
        _plot_labels(cross_validation),
        _tabulate_weight_errors(figures["weights"]),
        "In brackets are Mann-Whitney-Wilcoxon p-values: against the average and then, where it "
        "was fitted, against logistic regression." + caveat * bool(cross_validation.left_one_out),
    ]
    if sensitivity := figures.get("sensitivity"):
        blocks += _build_sensitivity_section(sensitivity)
    return blocks


def _plot_labels(cross_validation: CrossValidationResult) -> Picture:
    from kbp_core.learn.weight_models import cluster_weights

    figure, (curve_axes, cluster_axes, gap_axes) = create_subplots(3, height_in=3.2)
    labels, ratio, (first, second, *_) = (
        cross_validation.labels,
        cross_validation.get_feature("ov_0.4"),
        map(format_role, cross_validation.scales),
    )
    curve_axes.scatter(ratio, labels[:, 0], s=14, color=_POINT_COLOUR, alpha=0.7, linewidths=0)
    curve_axes.set(
        title="The S-curve", xlabel="Overlap ratio at 0.4 cm", ylabel=f"{first} weight", ylim=(-0.03, 1.03)
    )
    groups = cluster_weights(labels)
    for group in range(groups.max() + 1):
        members = labels[groups == group, :2]
        cluster_axes.scatter(
            members[:, 0],
            members[:, 1],
            s=14,
            color=_CLUSTER_COLOURS[group],
            linewidths=0,
            label=f"n = {len(members)}",
        )
        cluster_axes.plot(*members.mean(axis=0), "kx")
    cluster_axes.set(title="3-means clusters", xlabel=f"{first} weight", ylabel=f"{second} weight")
    cluster_axes.legend(frameon=False)
    gap_axes.hist(
        [example.metadata["gap_ratio"] for example in cross_validation.examples], 20, color=_POINT_COLOUR
    )
    gap_axes.axvline(1, color="black", linewidth=0.8)
    gap_axes.set(title="Gap ratios", xlabel="Gap ratio", ylabel="Cases")
    gap_axes.locator_params("y", integer=True)
    caption = (
        "Below a gap ratio of 1, a past plan could have been better; above 1, the beams cannot reach it."
    )
    return Picture("The weights behind the past plans", figure, caption)


def _tabulate_weight_errors(comparison: JsonObject) -> Table:
    def format_cell(statistics: JsonObject) -> str:
        tests = "; ".join(format_p_value(p) for key, p in statistics.items() if key.startswith("p_against"))
        return f"{statistics['median']:.4f}" + (f" ({tests})" if tests else "")

    methods = list(next(iter(comparison.values())))
    return Table(
        "Median weight error",
        ("", *methods),
        [
            (format_role(name), *map(format_cell, statistics.values()))
            for name, statistics in comparison.items()
        ],
    )


def _build_sensitivity_section(figures: JsonObject) -> list[Block]:
    rows = [
        (
            format_role(name),
            f"{figures['median_area_gy_pct'][name]:.1f}" if name in figures["median_area_gy_pct"] else "",
            f"{100 * statistics['share']:.0f} %",
            "" if statistics["auc"] is None else f"{statistics['auc']:.2f}",
        )
        for name, statistics in figures["insensitive"].items()
    ]
    headings = ("Organ", "Median cloud (Gy·%)", "Insensitive", "AUC from anatomy")
    return [
        Table(f"Sensitivity to the weights, in {figures['cases']} cases", headings, rows),
        "An organ is insensitive if its DVH cloud is smaller than in nine tenths of the training cases. The AUC is for "
        "cases that the model had not seen.",
    ]
