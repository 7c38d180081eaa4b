"""The DVHs, metrics and goal results of one dose distribution."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from kbp_core.domain.case import Structure
from kbp_core.evaluation.dvh import Dvh
from kbp_core.evaluation.goals import GoalResult


@dataclass(frozen=True, eq=False)
class StructureDose:
    """The dose of a structure without a role. `dvh` is None if it is empty or outside the dose grid."""

    structure: Structure
    dvh: Dvh | None
    metrics: Mapping[str, float]
    is_source: bool = False  # of a role's derived structure, such as a target minus the higher ones

    def as_json(self) -> dict[str, Any]:
        return {"name": self.structure.name, "volume_cc": self.structure.shape.volume_cc, **self.metrics}


@dataclass(frozen=True, eq=False)
class Scorecard:
    """DVHs and metrics by role, and a result for each of the protocol's goals.

    `indices` are the target's conformity and homogeneity. They are among its `metrics` too.
    `metrics` omits what is undefined for a structure, such as the mean dose of a truncated one.
    `other_targets` has the `name`, `volume_cc` and dose metrics of each target that the plan leaves out.
    `metric_names` are the dose columns: the metrics that every structure has, if they are defined for it.
    """

    dvhs: Mapping[str, Dvh]
    metrics: Mapping[str, Mapping[str, float]]
    goals: tuple[GoalResult, ...]
    indices: Mapping[str, float] = field(default_factory=dict)
    other_targets: tuple[Mapping[str, Any], ...] = ()
    metric_names: tuple[str, ...] = ()
    score_other_structures: Callable[[], tuple[StructureDose, ...]] = field(default=tuple, repr=False)

    @cached_property
    def other_structures(self) -> tuple[StructureDose, ...]:
        """The case's structures that have no role, in its order. They are scored on first use."""
        return self.score_other_structures()

    @property
    def score(self) -> dict[str, float] | None:
        """`points` and `max_points`, or None if no goal carries points."""
        max_points = sum(goal.max_points for goal in self.goals)
        points = sum(goal.points for goal in self.goals)
        return {"points": points, "max_points": max_points} if max_points else None

    @property
    def failed(self) -> tuple[GoalResult, ...]:
        """The missed goals that the anatomy does not rule out."""
        return tuple(goal for goal in self.goals if goal.status in ("failed", "minor deviation"))

    def find_regressions(self, other: "Scorecard") -> tuple[GoalResult, ...]:
        """Return the results that are worse than on `other`, a scorecard of the same patient."""
        rank = {"passed": 0, "minor deviation": 1}
        pairs = zip(self.goals, other.goals, strict=True)
        return tuple(
            result for result, baseline in pairs if rank.get(result.status, 2) > rank.get(baseline.status, 2)
        )

    def as_json(self) -> dict[str, Any]:
        return {
            "metrics": dict(self.metrics),
            "goals": [goal.as_json() for goal in self.goals],
            "other_targets": list(self.other_targets),
            "other_structures": [entry.as_json() for entry in self.other_structures],
            "score": self.score,
        }
