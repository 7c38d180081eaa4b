"""The verdict and the plans of a commissioning as text, shared by the terminal and the report."""

import numpy as np

from kbp_core.domain.roles import format_role
from kbp_core.training.acceptance import CriterionResult, format_goal_name
from kbp_core.training.commissioning import CommissioningResult
from kbp_plugin.reports.table import Table

LABELS = ("Past", "Automatic")


def format_verdict(result: CommissioningResult) -> str:
    statuses, count = [check.status for check in result.criterion_results], len(result.cases)
    if result.verdict == "passed":
        return f"Verdict: passed. All {len(statuses)} criteria are met on {count} held-out cases."
    if result.verdict == "failed":
        return (
            f"Verdict: failed. {statuses.count('failed')} of {len(statuses)} criteria fail on {count} cases."
        )
    if not count:
        return "Verdict: incomplete. No held-out case was planned."
    return f"Verdict: incomplete. {statuses.count('incomplete')} of {len(statuses)} criteria lack evidence."


def tabulate_criteria(result: CommissioningResult) -> Table:
    def format_value(check: CriterionResult) -> str:
        if check.value is None:
            return "-"
        decimals = 0 if check.is_precondition else 1 if check.unit in ("%", "points", "MU") else 2
        # A miss must not read as equal to its limit.
        decimals += 2 * (check.status == "failed" and round(check.value, decimals) == check.limit)
        return f"{check.value:z.{decimals}f} {check.unit}".strip()

    rows = [
        (c.label, f"{c.relation} {c.limit:g} {c.unit}".strip(), format_value(c), c.status, c.detail)
        for c in result.criterion_results
    ]
    headings = ("Criterion", "Limit", "Value", "Result", "Detail")
    return Table("Acceptance criteria", headings, rows if result.cases or result.failures else [])


def tabulate_worst_cases(result: CommissioningResult, max_count: int) -> Table:
    rows = []
    for name, case in list(result.cases.items())[:max_count]:
        increase_gy, role = case.find_largest_organ_increase()
        lost_goals = [
            f"{format_goal_name(past)} ({past['value']:.4g} to {automatic['value']:.4g})"
            for past, automatic in case.comparison.lost_goals
        ]
        organ_cells = (format_role(role), f"{increase_gy:+z.1f}") if role else ("", "")
        rows.append((name, "; ".join(lost_goals) or "none", *organ_cells))
    return Table("Worst cases", ("Case", "Goals lost", "Worst organ", "Its mean dose, change (Gy)"), rows)


def tabulate_failures(result: CommissioningResult) -> Table:
    return Table("Cases that could not be planned", ("Case", "Reason"), sorted(result.failures.items()))


def tabulate_monitor_units(result: CommissioningResult) -> Table:
    comparisons = [case.comparison for case in result.cases.values()]
    samples = (
        [c.first.monitor_units for c in comparisons if c.first.monitor_units],
        [c.second.monitor_units for c in comparisons if c.second.monitor_units],
    )
    rows = [
        (label, str(len(values)), *(f"{mu:.0f}" for mu in np.percentile(values, [0, 50, 100])))
        for label, values in zip(LABELS, samples, strict=True)
        if values
    ]
    return Table("Monitor units per fraction", ("Plans", "Cases", "Minimum", "Median", "Maximum"), rows)
