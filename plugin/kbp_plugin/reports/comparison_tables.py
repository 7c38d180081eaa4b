"""Comparisons of plans as text tables, shared by the terminal, the reports and the panel."""

from collections.abc import Iterable, Mapping
from typing import Any

from kbp_core.domain.roles import TARGET_ROLES, format_role
from kbp_core.evaluation.comparison import PlanComparison
from kbp_core.evaluation.goals import GoalResultJson
from kbp_core.evaluation.metrics import format_metric, get_metric_unit
from kbp_core.evaluation.paired_statistics import CONFIDENCE
from kbp_plugin.reports.table import Table

Labels = tuple[str, str]
"""The column headings of the first and the second plan."""

STATISTICS_CAPTION = (
    f"Mean ± standard deviation. The {100 * CONFIDENCE:.0f} % confidence interval (CI) is Student's. p is Wilcoxon's "
    "signed-rank test, or McNemar's exact test for pass rates; q is p adjusted for the false discovery rate."
)


def format_p_value(p_value: float | None) -> str:
    return "" if p_value is None else "< 0.001" if p_value < 0.001 else f"{p_value:.3f}"


def tabulate_goal_pairs(comparison: PlanComparison, labels: Labels) -> Table:
    """Tabulate both plans' values and results for each shared goal."""
    rows = [
        (
            format_role(pair.first["role"]),
            _format_goal(pair.first),
            *(cell for goal in pair for cell in (_format_goal_value(goal), goal["status"])),
            pair.change,
        )
        for pair in comparison.goals
    ]
    return Table("Goals", ("Structure", "Goal", labels[0], "Result", labels[1], "Result", "Change"), rows)


def tabulate_metric_pairs(comparison: PlanComparison, labels: Labels) -> Table:
    """Tabulate each structure's main doses, and the monitor units if either plan has them."""
    goals = [pair.first for pair in comparison.goals]
    goal_keys = {(goal["role"], goal["metric"]) for goal in goals}
    rows = [
        (format_role(role), _format_metric_heading(name), f"{a:.2f}", f"{b:.2f}", f"{b - a:+z.2f}")
        for role, pairs in comparison.metrics.items()
        for name, (a, b) in pairs.items()
        if _is_main_metric(role, name, goals) and (name == "mean_gy" or (role, name) not in goal_keys)
    ]
    first_mu, second_mu = comparison.first.monitor_units, comparison.second.monitor_units
    if first_mu or second_mu:
        cells = [f"{mu:.0f}" if mu else "-" for mu in (first_mu, second_mu)]
        difference = f"{second_mu - first_mu:+z.0f}" if first_mu and second_mu else ""
        rows.append(("Plan", "MU per fraction", *cells, difference))  # type: ignore[arg-type]
    return Table("Doses", ("Structure", "Metric", *labels, "Difference"), rows)


def tabulate_pass_rates(summary: Mapping[str, Any], labels: Labels) -> Table:
    """Tabulate the goals of a result of `summarize_comparisons`."""
    rows = [
        (
            format_role(row["role"]),
            _format_goal(row),
            str(row["cases"]),
            *(
                f"{100 * row[key] / row['cases']:.0f} %" if row["cases"] else "-"
                for key in ("first_passed", "second_passed")
            ),
            format_p_value(row["p_value"]),
            format_p_value(row["adjusted_p_value"]),
            str(row["not_evaluated"] or ""),
        )
        for row in summary["goals"]
    ]
    headings = ("Structure", "Goal", "Cases", *labels, "p", "q", "Not evaluated")
    column_count = len(headings) - (not any(row[-1] for row in rows))
    return Table("Goal pass rates", headings[:column_count], [row[:column_count] for row in rows])


def tabulate_goal_changes(comparisons: Mapping[str, PlanComparison], labels: Labels) -> Table:
    """Tabulate the cases in which a goal's result differs, those with the most lost goals first."""
    rows = []
    for name, comparison in sorted(comparisons.items(), key=lambda item: -len(item[1].lost_goals)):
        worse, better = (
            "; ".join(
                f"{format_role(p.first['role'])} {_format_goal(p.first)}"
                for p in comparison.goals
                if p.change == change
            )
            for change in ("worse", "better")
        )
        if worse or better:
            rows.append((name, worse, better))
    return Table(
        "Cases whose goal results differ", ("Case", f"Worse in {labels[1]}", f"Better in {labels[1]}"), rows
    )


def tabulate_paired_metrics(summary: Mapping[str, Any], labels: Labels, *, brief: bool = False) -> Table:
    """Tabulate the main metrics and the monitor units of a result of `summarize_comparisons`.

    Unless `brief`, the metrics of the goals are included.
    """
    goals = summary["goals"]
    goal_keys = [] if brief else [(goal["role"], goal["metric"]) for goal in goals]
    roles = list(dict.fromkeys(row["role"] for row in summary["metrics"]))

    def get_sort_key(row: Mapping[str, Any]) -> tuple[int, int]:
        key = row["role"], row["metric"]
        return roles.index(row["role"]), goal_keys.index(key) if key in goal_keys else -1

    rows = [
        (format_role(row["role"]), _format_metric_heading(row["metric"]), *_format_statistics(row, 2))
        for row in sorted(summary["metrics"], key=get_sort_key)
        if _is_main_metric(row["role"], row["metric"], goals) or (row["role"], row["metric"]) in goal_keys
    ]
    if statistics := summary["monitor_units"]:
        rows.append(("Plan", "MU per fraction", *_format_statistics(statistics, 0)))
    headings = (
        "Structure",
        "Metric",
        "Cases",
        *labels,
        "Difference",
        f"{100 * CONFIDENCE:.0f} % CI",
        "p",
        "q",
    )
    return Table(f"Doses: {labels[1]} minus {labels[0]}", headings, rows)


def _format_statistics(row: Mapping[str, Any], decimals: int) -> tuple[str, ...]:
    def format_sample(sample: Mapping[str, Any]) -> str:
        deviation = "" if sample["sd"] is None else f" ± {sample['sd']:.{decimals}f}"
        return f"{sample['mean']:.{decimals}f}{deviation}"

    return (
        str(row["cases"]),
        format_sample(row["first"]),
        format_sample(row["second"]),
        f"{row['difference']['mean']:+z.{decimals}f}",
        " to ".join(f"{bound:+z.{decimals}f}" for bound in row["confidence_interval"] or ()),
        format_p_value(row["p_value"]),
        format_p_value(row.get("adjusted_p_value")),
    )


def _is_main_metric(role: str, metric: str, goals: Iterable[Mapping[str, Any]]) -> bool:
    """Select the mean dose and D2 of every structure, and D95 of one that is to be covered."""
    if metric != "d95_gy":
        return metric in ("mean_gy", "d2_gy")
    return role.startswith(TARGET_ROLES) or any(g["role"] == role and g["relation"] in "≥>" for g in goals)


def _format_metric_heading(metric: str) -> str:
    label, unit = format_metric(metric), get_metric_unit(metric)
    return label[0].upper() + label[1:] + f" ({unit})" * bool(unit)


def _format_goal(goal: Mapping[str, Any]) -> str:
    unit = get_metric_unit(goal["metric"])
    limit = "each case's limit" if goal["limit"] is None else f"{goal['limit']:.4g} {unit}"
    return f"{format_metric(goal['metric'])} {goal['relation']} {limit}".strip()


def _format_goal_value(goal: GoalResultJson) -> str:
    return "" if goal["value"] is None else f"{goal['value']:.2f} {get_metric_unit(goal['metric'])}".strip()
