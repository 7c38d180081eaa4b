"""The tables and the HTML report of `kbp compare`."""

from kbp_core.planning.compare import ComparisonResult
from kbp_plugin.reports import comparison_tables as tables
from kbp_plugin.reports.table import Table

LABELS = ("A", "B")


def format_conclusion(result: ComparisonResult) -> str:
    pairs = [pair for comparison in result.comparisons.values() for pair in comparison.goals]
    first_count, second_count = (sum(pair[i]["status"] == "passed" for pair in pairs) for i in (0, 1))
    text = f"Of {len(pairs)} goals, A passes {first_count} and B passes {second_count}."
    if unevaluated_count := sum(not pair.is_evaluated for pair in pairs):
        text += f" Not evaluated in one or both: {unevaluated_count}."
    return f"Paired cases: {len(result.comparisons)}. {text}" if result.is_cohort else text


def list_sources(result: ComparisonResult) -> list[str]:
    return [f"{label}: {name}" for label, name in zip(LABELS, result.names, strict=True)]


def tabulate_comparison(result: ComparisonResult) -> list[Table]:
    """Return the tables of the goals and of the doses and, for cohorts, of the cases whose goals differ."""
    if not result.is_cohort:
        (comparison,) = result.comparisons.values()
        return [
            tables.tabulate_goal_pairs(comparison, LABELS),
            tables.tabulate_metric_pairs(comparison, LABELS),
        ]
    return [
        tables.tabulate_pass_rates(result.summary, LABELS),
        tables.tabulate_paired_metrics(result.summary, LABELS),
        tables.tabulate_goal_changes(result.comparisons, LABELS),
    ]


def render_comparison_report(result: ComparisonResult) -> str:
    """Return the report as HTML."""
    from kbp_plugin.reports.blocks import Block
    from kbp_plugin.reports.comparison_figures import plot_dvh_pairs, plot_mean_dose_differences
    from kbp_plugin.reports.sections import Conclusion, Section, render_sections

    comparisons = list(result.comparisons.values())
    goal_table, dose_table, *other_tables = tabulate_comparison(result)
    roles = [*{r: None for c in comparisons for r in c.metrics if r != "body" and "mean_gy" in c.metrics[r]}]
    blocks: list[Block] = [dose_table]
    if result.is_cohort:
        figures = [plot_mean_dose_differences(comparisons, roles, LABELS)] if roles else []
        blocks = [*figures, dose_table, tables.STATISTICS_CAPTION, *other_tables]
    elif roles:
        blocks = [plot_dvh_pairs("Dose-volume histograms", {"": comparisons[0]}, roles, LABELS), dose_table]
    return render_sections(
        f"Comparison of two {'cohorts of plans' if result.is_cohort else 'plans'}",
        Conclusion(format_conclusion(result)),
        list_sources(result),
        result.diagnostics,
        [Section("", [goal_table]), Section("", blocks)],
    )
