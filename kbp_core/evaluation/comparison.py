"""Two plans of one patient, or two plans for each patient of a cohort. Differences are second minus first."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from kbp_core.evaluation.goals import GoalResultJson
from kbp_core.evaluation.paired_statistics import (
    adjust_p_values,
    compute_mcnemar_p_value,
    compute_paired_statistics,
)

DVH_VOLUMES_PCT = np.array([0, 0.1, 0.5, *range(1, 100), 99.5, 99.9, 100])
_STATUS_RANKS = {"passed": 0, "minor deviation": 1, "failed": 2, "impossible": 2}


@dataclass(frozen=True)
class PlanSummary:
    """What a comparison needs of one plan, as plain data.

    Attributes
    ----------
    goals, metrics
        As in a plan's JSON.
    dvhs
        By role, the dose in Gy at each of `DVH_VOLUMES_PCT`. Truncated structures are omitted.
    monitor_units
        Of one fraction, if known.
    """

    goals: Sequence[GoalResultJson]
    metrics: Mapping[str, Mapping[str, float]]
    dvhs: Mapping[str, Sequence[float]] = field(default_factory=dict)
    monitor_units: float | None = None

    def as_json(self) -> dict[str, Any]:
        return {
            "goals": list(self.goals),
            "metrics": dict(self.metrics),
            "dvhs": dict(self.dvhs),
            "monitor_units": self.monitor_units,
        }

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> Self:
        return cls(content["goals"], content["metrics"], content["dvhs"], content["monitor_units"])


class GoalPair(NamedTuple):
    """The results of two plans for one goal."""

    first: GoalResultJson
    second: GoalResultJson

    @property
    def is_evaluated(self) -> bool:
        return all(goal["status"] in _STATUS_RANKS for goal in self)

    @property
    def change(self) -> str:
        """Whether the second plan's status is "better" or "worse". It is "" if equal or not evaluated."""
        if not self.is_evaluated:
            return ""
        first_rank, second_rank = (_STATUS_RANKS[goal["status"]] for goal in self)
        return "" if first_rank == second_rank else "worse" if second_rank > first_rank else "better"

    def as_json(self) -> dict[str, Any]:
        first, second = self
        return {
            **{key: value for key, value in first.items() if key in ("role", "metric", "relation", "limit")},
            "first": {"value": first["value"], "status": first["status"]},
            "second": {"value": second["value"], "status": second["status"]},
            "change": self.change or None,
        }


@dataclass(frozen=True, eq=False)
class PlanComparison:
    """Two plans of one patient. `kbp_core.planning.compare.compare_plans` verifies the patient and builds it."""

    first: PlanSummary
    second: PlanSummary

    @cached_property
    def goals(self) -> tuple[GoalPair, ...]:
        """The goals that both plans were judged by, with equal limits, in the first plan's order."""
        candidates, pairs = list(self.second.goals), []
        for goal in self.first.goals:
            if match := next((other for other in candidates if _is_same_goal(goal, other)), None):
                candidates.remove(match)
                pairs.append(GoalPair(goal, match))
        return tuple(pairs)

    @property
    def unpaired_goal_count(self) -> int:
        """The number of goals that only one plan was judged by."""
        return len(self.first.goals) + len(self.second.goals) - 2 * len(self.goals)

    @property
    def lost_goals(self) -> tuple[GoalPair, ...]:
        return tuple(pair for pair in self.goals if pair.change == "worse")

    @cached_property
    def metrics(self) -> dict[str, dict[str, tuple[float, float]]]:
        """Both values of each metric that both plans have, by role and name."""
        return {
            role: {name: (value, other[name]) for name, value in values.items() if name in other}
            for role, values in self.first.metrics.items()
            if (other := self.second.metrics.get(role))
        }

    def get_difference(self, role: str, metric: str) -> float | None:
        """Return the second plan's value minus the first's, or None if either lacks it."""
        values = self.metrics.get(role, {}).get(metric)
        return values[1] - values[0] if values else None

    @cached_property
    def dvh_distances_gy(self) -> dict[str, float]:
        """By role, the area between the two DVHs, as the mean absolute dose difference at equal volume."""
        return {
            role: float(np.trapezoid(np.abs(np.subtract(other, doses_gy)), DVH_VOLUMES_PCT)) / 100
            for role, doses_gy in self.first.dvhs.items()
            if (other := self.second.dvhs.get(role))
        }

    def as_json(self) -> dict[str, Any]:
        return {
            "goals": [pair.as_json() for pair in self.goals],
            "metrics": {
                role: {name: {"first": a, "second": b, "difference": b - a} for name, (a, b) in pairs.items()}
                for role, pairs in self.metrics.items()
            },
            "dvh_distances_gy": self.dvh_distances_gy,
            "monitor_units": {"first": self.first.monitor_units, "second": self.second.monitor_units},
        }


def summarize_comparisons(comparisons: Sequence[PlanComparison]) -> dict[str, Any]:
    """Compute the paired statistics of a cohort.

    Parameters
    ----------
    comparisons
        One for each patient.

    Returns
    -------
    dict[str, Any]
        JSON without case names: `cases`, `goals`, `metrics`, `dvh_distances_gy` and `monitor_units`. Each row
        counts only the cases in which both plans have its value.
    """
    metric_pairs, distances_gy = defaultdict(list), defaultdict(list)
    for comparison in comparisons:
        for role, pairs in comparison.metrics.items():
            for name, pair in pairs.items():
                metric_pairs[role, name].append(pair)
        for role, distance_gy in comparison.dvh_distances_gy.items():
            distances_gy[role].append(distance_gy)
    roles = list(dict.fromkeys(role for role, _ in metric_pairs))
    metric_rows = [
        {"role": role, "metric": name, **compute_paired_statistics(*zip(*values, strict=True))}
        for (role, name), values in sorted(metric_pairs.items(), key=lambda item: roles.index(item[0][0]))
    ]
    mu_pairs = [
        (c.first.monitor_units, c.second.monitor_units)
        for c in comparisons
        if c.first.monitor_units and c.second.monitor_units
    ]
    return {
        "cases": len(comparisons),
        "goals": _add_adjusted_p_values(_summarize_goals(comparisons)),
        "metrics": _add_adjusted_p_values(metric_rows),
        "dvh_distances_gy": {role: float(np.mean(values)) for role, values in distances_gy.items()},
        "monitor_units": compute_paired_statistics(*zip(*mu_pairs, strict=True)) if mu_pairs else None,
    }


def _summarize_goals(comparisons: Sequence[PlanComparison]) -> list[dict[str, Any]]:
    """Return a row for each goal. A limit that varies between cases, as with the target's volume, is None."""
    groups = defaultdict(list)
    for comparison in comparisons:
        counts: Counter[tuple[str, str, str]] = Counter()  # one metric may have several limits
        for pair in comparison.goals:
            key = pair.first["role"], pair.first["metric"], pair.first["relation"]
            groups[key, counts[key]].append(pair)
            counts[key] += 1
    rows = []
    for ((role, metric, relation), _), pairs in groups.items():
        limits = {pair.first["limit"] for pair in pairs}
        outcomes = Counter(
            tuple(goal["status"] == "passed" for goal in pair) for pair in pairs if pair.is_evaluated
        )
        lost_count, gained_count = outcomes[True, False], outcomes[False, True]
        rows.append(
            {
                "role": role,
                "metric": metric,
                "relation": relation,
                "limit": limits.pop() if len(limits) == 1 else None,
                "cases": outcomes.total(),
                "not_evaluated": len(pairs) - outcomes.total(),
                "first_passed": outcomes[True, True] + lost_count,
                "second_passed": outcomes[True, True] + gained_count,
                "p_value": compute_mcnemar_p_value(lost_count, gained_count) if outcomes.total() else None,
            }
        )
    return rows


def _add_adjusted_p_values(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    adjusted = adjust_p_values([row["p_value"] for row in rows])
    return [row | {"adjusted_p_value": p_value} for row, p_value in zip(rows, adjusted, strict=True)]


def _is_same_goal(first: GoalResultJson, second: GoalResultJson) -> bool:
    # A limit that follows the target's volume varies slightly with the file format.
    return (first["role"], first["metric"], first["relation"]) == (
        second["role"],
        second["metric"],
        second["relation"],
    ) and abs(first["limit"] - second["limit"]) <= 1e-3 * abs(first["limit"])
