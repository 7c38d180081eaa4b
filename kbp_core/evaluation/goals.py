"""Clinical goals, and the result of evaluating each."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal, Self, TypedDict

import numpy as np
from pydantic import AliasChoices, Field, field_validator, model_validator

from kbp_core.domain.prescription import Prescription
from kbp_core.evaluation.dvh_metrics import DvhPoint, Metric
from kbp_core.evaluation.metrics import parse_metric
from kbp_core.records import Record

GoalStatus = Literal["passed", "minor deviation", "failed", "impossible", "not evaluated"]
Cause = Literal["missing_structure", "other_prescription", "truncated", "cannot_fail"]
Bound = float | tuple[float, ...]
SourceKind = Literal["primary", "secondary"]

_MAX_DECIMALS = 3


def _is_unset(value: object) -> bool:
    return not value


class ClinicalGoal(Record):
    """A bound on one metric of one role. Bounds that `scale` follow another prescription; others stay.

    A miss within the looser bound `minor` is a minor deviation. With `target_cc`, each bound is a row of values
    for those target volumes. `served_by` names the roles whose objectives work for the goal, if not its own.

    `priority` 1 is the highest. `points` are full at the bound, and none at `minor`. `strict` excludes the bound
    `at_least` itself. `source_kind` says whether `source` is the original or a transcription of it.
    An `optimal` goal has no mandatory bound: any miss is a minor deviation.
    These keys are dumped only if set, so that earlier protocols keep their digest.
    """

    role: str
    metric: str
    at_least: Bound | None = None
    at_most: Bound | None = None
    below: Bound | None = None
    minor: Bound | None = Field(default=None, validation_alias=AliasChoices("minor", "variation"))
    target_cc: tuple[float, ...] = ()
    scale: bool = False
    served_by: tuple[str, ...] = ()
    strict: bool = Field(default=False, exclude_if=_is_unset)
    optimal: bool = Field(default=False, exclude_if=_is_unset)
    priority: int | None = Field(default=None, ge=1, le=99, exclude_if=_is_unset)
    points: float = Field(default=0, ge=0, le=10_000, exclude_if=_is_unset)
    source: str = Field(default="", exclude_if=_is_unset)
    source_kind: SourceKind | None = Field(default=None, exclude_if=_is_unset)

    @field_validator("metric")
    @classmethod
    def _convert_notation(cls, metric: str) -> str:
        return parse_metric(metric).name

    @model_validator(mode="after")
    def _validate(self) -> Self:
        if [self.at_least, self.at_most, self.below].count(None) != 2:
            raise ValueError("a goal needs exactly one of at_least, at_most and below")
        if self.scale and not self.parsed_metric.is_physical:
            raise ValueError(f"scale does not apply to {self.metric}, which follows the prescription itself")
        if self.optimal and self.minor is not None:
            raise ValueError("an optimal goal has no mandatory bound, so it takes no variation")
        if self.strict and self.at_least is None:
            raise ValueError("strict belongs to at_least; for an upper bound, use below")
        rows = [row for row in (self._bound, self.minor) if row is not None]
        if any(np.shape(row) != ((len(self.target_cc),) if self.target_cc else ()) for row in rows):
            raise ValueError("a bound is one number or, with target_cc, one for each of those volumes")
        if any(a >= b for a, b in pairwise(self.target_cc)):
            raise ValueError("the volumes of target_cc must ascend")
        if np.any(np.subtract(rows[-1], rows[0]) * (1 if self.at_least is None else -1) < 0):
            raise ValueError("minor must be the looser bound")
        return self

    @property
    def _bound(self) -> Bound:
        return next(bound for bound in (self.at_least, self.at_most, self.below) if bound is not None)

    @property
    def bounds(self) -> dict[str, Bound]:
        """The bounds that are set, by key."""
        keys = ("at_least", "at_most", "below", "minor")
        return {key: bound for key in keys if (bound := getattr(self, key)) is not None}

    def map_bounds(self, convert: Callable[[float], float]) -> Self:
        """Apply `convert` to each bound, and turn `scale` off. A table needs `interpolate_bounds` first."""
        bounds = {key: convert(bound) for key, bound in self.bounds.items() if not isinstance(bound, tuple)}
        return self.model_copy(update={**bounds, "scale": False})

    def to_physical(self, prescription: Prescription) -> Self:
        """Convert a goal in relative dose or EQD2 to one in Gy. A table needs `interpolate_bounds` first."""
        if self.parsed_metric.is_physical:
            return self
        metric, convert_bound = self.parsed_metric.to_physical(prescription.for_role(self.role))
        return self.map_bounds(convert_bound).model_copy(update={"metric": metric})

    def get_dose_gy(self, dose_scale: float) -> float:
        """Return the dose that the goal refers to: its bound, or the 70 of V70. It is 0 for an index."""
        return self.parsed_metric.get_dose_gy(self.get_limit(dose_scale))

    @property
    def name(self) -> str:
        return f"{self.role}.{self.metric}"

    @property
    def parsed_metric(self) -> Metric:
        return parse_metric(self.metric)

    @property
    def is_hot_spot(self) -> bool:
        """Whether it is an upper bound on the maximum, or on the dose to at most 2 cc or 2 %."""
        return self.at_least is None and self.parsed_metric.is_hot_spot

    @property
    def is_minimum_dose(self) -> bool:
        """Whether it is a lower bound in Gy."""
        return self.at_least is not None and self.parsed_metric.is_dose

    @property
    def is_coverage(self) -> bool:
        """Whether too little dose misses it. That excludes indices, and the lower bound on a spared volume."""
        metric = self.parsed_metric
        return not metric.is_index and (self.at_least is not None) == metric.increases_with_dose

    @property
    def relation(self) -> str:
        if self.at_least is not None:
            return ">" if self.strict else "≥"
        return "≤" if self.at_most is not None else "<"

    @property
    def decimals(self) -> int:
        """The decimals that a value is displayed and judged with: the metric's, or more if a bound needs them."""
        metric = self.parsed_metric
        bounds = [bound for bound in self.bounds.values() if not isinstance(bound, tuple)]
        counts = range(_MAX_DECIMALS + 1)
        count = next((n for n in counts if all(round(bound, n) == bound for bound in bounds)), 0)
        return max(metric.decimals, count + (metric.unit not in ("Gy", "%")))

    def interpolate_bounds(self, volume_cc: float) -> Self:
        """Return the goal with its table interpolated at the target's `volume_cc`, clamped to the table's ends."""
        if not self.target_cc:
            return self
        bounds = {key: float(np.interp(volume_cc, self.target_cc, row)) for key, row in self.bounds.items()}
        return self.model_copy(update={**bounds, "target_cc": ()})

    def get_limit(self, dose_scale: float, *, minor: bool = False) -> float:
        """Return the bound, or with `minor` the looser one, times `dose_scale` if the goal scales."""
        bound = self.minor if minor and self.minor is not None else self._bound
        assert not isinstance(bound, tuple), "a table needs interpolate_bounds first"
        return round(bound * (dose_scale if self.scale else 1), 6)

    def is_met_by(self, value: float, dose_scale: float, *, minor: bool = False) -> bool:
        """Return whether `value`, rounded to `decimals`, meets the bound. A bound with more gets it unrounded."""
        limit = self.get_limit(dose_scale, minor=minor)
        value = round(value, self.decimals if round(limit, self.decimals) == limit else 6)
        return {"≥": value >= limit, ">": value > limit, "≤": value <= limit, "<": value < limit}[
            self.relation
        ]

    def compute_points(self, value: float, dose_scale: float) -> float:
        """Return the points for the unrounded `value`. Without a looser bound, they are all or none."""
        limit, minor_limit = self.get_limit(dose_scale), self.get_limit(dose_scale, minor=True)
        if limit == minor_limit:
            return self.points * self.is_met_by(value, dose_scale)
        return self.points * min(max((value - minor_limit) / (limit - minor_limit), 0.0), 1.0)


class GoalResultJson(TypedDict):
    """One entry of the JSON key `goals`."""

    role: str
    metric: str
    relation: str
    limit: float
    value: float | None
    status: GoalStatus
    note: str
    minor_limit: float | None
    cause: Cause | None
    passed: bool | None
    structure: str | None
    priority: int | None
    points: float | None
    max_points: float | None
    decimals: int


@dataclass(frozen=True)
class GoalResult:
    """An evaluated goal. "impossible" is a failure that the target's overlap makes unavoidable.

    `cause` says why a goal is "not evaluated". Such a goal has no `value`, and earns no `points`.
    `structure` is the name of the role's structure, and `physical_goal` the goal in Gy, if its metric is not.
    """

    role: str
    metric: str
    relation: str
    limit: float
    value: float | None
    status: GoalStatus
    note: str = ""
    minor_limit: float | None = None
    cause: Cause | None = None
    structure: str | None = None
    priority: int | None = None
    points: float = 0
    max_points: float = 0
    decimals: int = 1
    physical_goal: ClinicalGoal | None = None

    def get_dvh_point(self, volume_cc: float) -> DvhPoint | None:
        """Return the goal as a point on the DVH of a structure of `volume_cc`, if it is one and was evaluated."""
        if self.status == "not evaluated":
            return None
        if goal := self.physical_goal:
            return goal.parsed_metric.get_dvh_point(goal.get_limit(1), volume_cc)
        return parse_metric(self.metric).get_dvh_point(self.limit, volume_cc)

    def as_json(self) -> GoalResultJson:
        """Serialise. `passed` is None for a goal that was not evaluated."""
        return {
            "role": self.role,
            "metric": self.metric,
            "relation": self.relation,
            "limit": self.limit,
            "value": self.value,
            "status": self.status,
            "note": self.note,
            "minor_limit": self.minor_limit,
            "cause": self.cause,
            "passed": None if self.status == "not evaluated" else self.status == "passed",
            "structure": self.structure,
            "priority": self.priority,
            "points": self.points if self.max_points else None,
            "max_points": self.max_points or None,
            "decimals": self.decimals,
        }
