"""The physicist's acceptance criteria, and the verdict of a commissioning against them."""

import tomllib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import ConfigDict, Field

from kbp_core.domain.roles import format_role
from kbp_core.errors import InputError
from kbp_core.evaluation.comparison import PlanComparison
from kbp_core.evaluation.goals import GoalResultJson
from kbp_core.evaluation.metrics import format_metric
from kbp_core.learn.dataset import JsonObject
from kbp_core.learn.sign_off import Verdict
from kbp_core.records import Record

_MIN_CASES = 10  # with fewer, one case moves a rate by over 10 points
_WAIVABLE_CAUSES = ("missing_structure", "cannot_fail")
_MAX_LISTED_ITEMS = 4

Percentage = Annotated[float, Field(ge=0, le=100, strict=True)]
DoseGy = Annotated[float, Field(ge=-50, le=50, strict=True)]
PositiveNumber = Annotated[float, Field(gt=0, strict=True)]


class AcceptanceCriteria(Record):
    """Limits on automatic plans, relative to the same patients' past plans. The fields are the TOML keys.

    Attributes
    ----------
    min_cases
        The number of held-out cases that must be compared.
    max_pass_rate_drop_pct
        By how many percentage points any goal's pass rate may fall.
    max_organ_increase_gy, max_target_decrease_gy
        By how much any organ's mean dose may rise, and any target's D95 may fall, on average over the cases.
    max_worse_cases_pct, case_organ_increase_gy
        The percentage of cases that may be worse: that lose a goal, or raise an organ's mean dose by over this.
    min_pass_rate_pct
        The pass rate that every goal must reach, whatever the past plans'.
    max_monitor_units, max_monitor_units_ratio
        The limits on any plan's monitor units per fraction, and on their mean over the past plans' mean.
    optional_structures
        The roles that a case may lack, or have too small for a goal, without making the verdict "incomplete".
    """

    model_config = ConfigDict(title="criteria")

    min_cases: int = Field(20, ge=_MIN_CASES, strict=True)
    max_pass_rate_drop_pct: Percentage = 5.0
    max_organ_increase_gy: DoseGy = 2.0
    max_target_decrease_gy: DoseGy = 2.0
    max_worse_cases_pct: Percentage = 10.0
    case_organ_increase_gy: DoseGy = 5.0
    min_pass_rate_pct: Percentage | None = None
    max_monitor_units: PositiveNumber | None = None
    max_monitor_units_ratio: PositiveNumber | None = None
    optional_structures: tuple[str, ...] = ()


class PlannedCase(NamedTuple):
    """A held-out case. `comparison` has the past plan first and the automatic plan second."""

    comparison: PlanComparison
    organ_roles: Sequence[str]
    target_roles: Sequence[str]

    def find_largest_organ_increase(self) -> tuple[float, str]:
        """Return the largest rise of an organ's mean dose in Gy, with its role; (0, "") if there is no organ."""
        increases = ((self.comparison.get_difference(role, "mean_gy"), role) for role in self.organ_roles)
        return max(((gy, role) for gy, role in increases if gy is not None), default=(0.0, ""))

    def is_worse(self, criteria: AcceptanceCriteria) -> bool:
        increase_gy, role = self.find_largest_organ_increase()
        return bool(self.comparison.lost_goals or (role and increase_gy > criteria.case_organ_increase_gy))


class CriterionResult(NamedTuple):
    """One criterion's `value` against its `limit`. `detail` names what decides the value."""

    name: str
    label: str
    relation: Literal["≤", "≥"]
    limit: float
    value: float | None
    unit: str = ""
    detail: str = ""
    is_precondition: bool = False  # missing it leaves the evidence incomplete, and does not fail the model

    @property
    def status(self) -> Verdict:
        if self.value is None:
            return "incomplete"
        excess = (self.value - self.limit) * (1 if self.relation == "≤" else -1)
        return "passed" if excess <= 1e-9 else "incomplete" if self.is_precondition else "failed"

    def as_json(self) -> JsonObject:
        return {
            "name": self.name,
            "label": self.label,
            "relation": self.relation,
            "limit": self.limit,
            "value": self.value,
            "unit": self.unit,
            "detail": self.detail,
            "status": self.status,
        }


def read_criteria(source: Path | Mapping[str, Any] | None) -> AcceptanceCriteria:
    """Read a TOML file of criteria, or validate a mapping of them. Raises `InputError` for an invalid one."""
    if not isinstance(source, Path):
        return AcceptanceCriteria.validate_content(source or {}, "`criteria`")
    try:
        content = tomllib.loads(source.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"{source}: cannot be read as UTF-8 TOML criteria ({error}).") from None
    if not content:
        raise InputError(f"{source} sets no criterion. Add one, or leave out `criteria` for the defaults.")
    if unknown_keys := [key for key in content if key not in AcceptanceCriteria.model_fields]:
        raise InputError(
            f"{source}: unknown criterion '{unknown_keys[0]}': expected one of "
            f"{', '.join(AcceptanceCriteria.model_fields)}."
        )
    return AcceptanceCriteria.validate_content(content, source)


def evaluate_criteria(
    criteria: AcceptanceCriteria, cases: Sequence[PlannedCase], summary: JsonObject, failure_count: int
) -> list[CriterionResult]:
    """Evaluate `criteria` on `cases`, whose `summarize_comparisons` is `summary`."""
    worse_count = sum(case.is_worse(criteria) for case in cases)
    return [
        CriterionResult(
            "min_cases", "Held-out cases compared", "≥", criteria.min_cases, len(cases), is_precondition=True
        ),
        CriterionResult(
            "unplanned_cases", "Cases that could not be planned", "≤", 0, failure_count, is_precondition=True
        ),
        _check_unevaluated_goals(criteria, cases),
        *_check_pass_rates(criteria, summary["goals"]),
        *_check_doses(criteria, cases, summary["metrics"]),
        CriterionResult(
            "max_worse_cases_pct",
            f"Cases that lose a goal, or add over {criteria.case_organ_increase_gy:g} Gy to an organ's mean",
            "≤",
            criteria.max_worse_cases_pct,
            100 * worse_count / len(cases) if cases else None,
            "%",
            f"{worse_count} of {len(cases)}" * bool(cases),
        ),
        *_check_monitor_units(criteria, cases, summary["monitor_units"]),
    ]


def decide_verdict(results: Sequence[CriterionResult]) -> Verdict:
    """Return "failed" if a criterion fails, else "incomplete" if one lacks evidence, else "passed"."""
    statuses = {result.status for result in results}
    return "failed" if "failed" in statuses else "passed" if statuses == {"passed"} else "incomplete"


def format_goal_name(goal: GoalResultJson | JsonObject) -> str:
    return f"{format_role(goal['role'])} {format_metric(goal['metric'])}"


def _check_unevaluated_goals(criteria: AcceptanceCriteria, cases: Sequence[PlannedCase]) -> CriterionResult:
    counts: Counter[str] = Counter()
    for pair in (pair for case in cases for pair in case.comparison.goals if not pair.is_evaluated):
        cause = next(goal["cause"] for goal in pair if goal["status"] == "not evaluated")
        is_optional = pair.first["role"] in criteria.optional_structures
        if not (is_optional and all(goal["cause"] in (None, *_WAIVABLE_CAUSES) for goal in pair)):
            counts[f"{pair.first['role']} {format_metric(pair.first['metric'])} ({cause})"] += 1
    items = [f"{name} in {count}" for name, count in counts.most_common(_MAX_LISTED_ITEMS)]
    detail = "; ".join(items) + "; ..." * (len(counts) > _MAX_LISTED_ITEMS)
    return CriterionResult(
        "unevaluated_goals", "Goals not evaluated", "≤", 0, counts.total(), "", detail, is_precondition=True
    )


def _check_pass_rates(criteria: AcceptanceCriteria, goals: Sequence[JsonObject]) -> Iterator[CriterionResult]:
    rows = [row for row in goals if row["cases"]]
    drops = [(100 * (r["first_passed"] - r["second_passed"]) / r["cases"], format_goal_name(r)) for r in rows]
    label = "Largest fall of a goal's pass rate"
    yield _check_worst("max_pass_rate_drop_pct", label, "≤", criteria.max_pass_rate_drop_pct, drops, "points")
    if criteria.min_pass_rate_pct is not None:
        rates = [(100 * row["second_passed"] / row["cases"], format_goal_name(row)) for row in rows]
        label = "Lowest pass rate of a goal"
        yield _check_worst("min_pass_rate_pct", label, "≥", criteria.min_pass_rate_pct, rates, "%")


def _check_doses(
    criteria: AcceptanceCriteria, cases: Sequence[PlannedCase], rows: Sequence[JsonObject]
) -> Iterator[CriterionResult]:
    def collect_differences(roles: set[str], metric: str, sign: int) -> list[tuple[float, str]]:
        selected_rows = (row for row in rows if row["role"] in roles and row["metric"] == metric)
        return [(sign * row["difference"]["mean"], format_role(row["role"])) for row in selected_rows]

    increases_gy = collect_differences({role for case in cases for role in case.organ_roles}, "mean_gy", 1)
    label = "Largest average rise of an organ's mean dose"
    yield _check_worst(
        "max_organ_increase_gy", label, "≤", criteria.max_organ_increase_gy, increases_gy, "Gy"
    )
    decreases_gy = collect_differences({role for case in cases for role in case.target_roles}, "d95_gy", -1)
    label = "Largest average fall of a target's D95"
    yield _check_worst(
        "max_target_decrease_gy", label, "≤", criteria.max_target_decrease_gy, decreases_gy, "Gy"
    )


def _check_monitor_units(
    criteria: AcceptanceCriteria, cases: Sequence[PlannedCase], statistics: JsonObject | None
) -> Iterator[CriterionResult]:
    if limit := criteria.max_monitor_units:
        value = max(filter(None, (case.comparison.second.monitor_units for case in cases)), default=None)
        detail = "" if value else "No plan is deliverable"
        yield CriterionResult("max_monitor_units", "Most monitor units", "≤", limit, value, "MU", detail)
    if limit := criteria.max_monitor_units_ratio:
        count = statistics["cases"] if statistics else 0
        has_enough_cases = count >= criteria.min_cases
        ratio = (
            statistics["second"]["mean"] / statistics["first"]["mean"]
            if statistics and has_enough_cases
            else None
        )
        label, detail = "Mean monitor units, automatic over past", f"Both are known in {count} cases"
        yield CriterionResult("max_monitor_units_ratio", label, "≤", limit, ratio, "", detail)


def _check_worst(
    name: str,
    label: str,
    relation: Literal["≤", "≥"],
    limit: float,
    values: Sequence[tuple[float, str]],
    unit: str,
) -> CriterionResult:
    """Evaluate a criterion on the worst of `values`, each of which has the name of what it measures."""
    if not values:
        return CriterionResult(name, label, relation, limit, None, unit)
    value, detail = (max if relation == "≤" else min)(values)
    is_tied = sum(other == value for other, _ in values) > 1
    return CriterionResult(name, label, relation, limit, value, unit, "" if is_tied and not value else detail)
