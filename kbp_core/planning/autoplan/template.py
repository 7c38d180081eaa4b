"""The objectives of a task, and the adjustments that the loop applies to them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from kbp_core.domain.case import Structure
from kbp_core.domain.objectives import Objective
from kbp_core.planning.autoplan.goals import PlanningGoal, PlanningTask
from kbp_core.protocols.entries import DerivedStructureRule

_STRICTER_DIRECTION = {"SquaredUnderdosing": 1, "MinDVH": 1, "SquaredOverdosing": -1, "MaxDVH": -1}


@dataclass(frozen=True)
class Adjustment:
    """The change to one goal's objectives: a factor on the penalties, and a dose shift that is > 0 if stricter."""

    multiplier: float = 1.0
    shift_gy: float = 0.0


@dataclass(frozen=True)
class Tuning:
    """What the loop changed: the adjustments by goal label, and the factor on the sparing objectives."""

    adjustments: Mapping[str, Adjustment] = field(default_factory=dict)
    sparing_scale: float = 1.0

    def as_json(self) -> dict[str, Any]:
        goals = {
            label: {"multiplier": adjustment.multiplier, "shift_gy": adjustment.shift_gy}
            for label, adjustment in self.adjustments.items()
        }
        return {"goals": goals, "sparing_scale": self.sparing_scale}

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> Self:
        entries = content["goals"].items()
        adjustments = {label: Adjustment(entry["multiplier"], entry["shift_gy"]) for label, entry in entries}
        return cls(adjustments, content["sparing_scale"])


@dataclass(frozen=True, eq=False)
class GoalObjectives:
    """The objectives of a task, grouped by purpose. `goal_objectives[i]` serve `goals[i]`.

    `goals` are the task's that apply to this patient, then the default ones. `overruled` maps the index of a goal
    that overlap makes impossible to the index of the coverage goal that takes precedence.
    `structures` include the helper structures, which `helper_rules` define.
    If `is_supplement`, `sparing_objectives` are a protocol's own and stay as they are, and a goal's objectives
    are added only once it is missed.
    """

    task: PlanningTask
    structures: dict[str, Structure]
    helper_rules: dict[str, DerivedStructureRule]
    goals: tuple[PlanningGoal, ...]
    goal_objectives: tuple[tuple[Objective, ...], ...]
    sparing_objectives: tuple[Objective, ...]
    overruled: dict[int, int]
    is_supplement: bool = False

    def get_adjustments(self, tuning: Tuning | None = None) -> tuple[Adjustment, ...]:
        """Return each goal's adjustment in `tuning`, or else its initial one."""
        initial, adjustments = (
            Adjustment(0.0 if self.is_supplement else 1.0),
            (tuning or Tuning()).adjustments,
        )
        return tuple(adjustments.get(str(goal), initial) for goal in self.goals)

    def get_minor_priority(self, goal: PlanningGoal) -> float:
        """Return the priority of `goal` while it is within its variation.

        An index such as R50 then ranks below all stated goals, so that it causes no major deviation in an organ.
        """
        if not (goal.is_index and goal.limits_dose):
            return goal.priority
        return max(other.priority for other in self.goals if not other.is_default) + 0.5

    def list_roles(self) -> list[str]:
        """Return the roles that have an objective under some adjustment."""
        groups = (*self.goal_objectives, self.sparing_objectives)
        return list(dict.fromkeys(objective.role for group in groups for objective in group))

    def build_objectives(
        self, adjustments: Sequence[Adjustment] | None = None, sparing_scale: float = 1.0
    ) -> tuple[Objective, ...]:
        """Return the stock objectives, rounded as a table shows them. With no arguments, the dose-free ones."""
        adjustments = adjustments or self.get_adjustments()
        objectives = [
            _adjust_objective(objective, adjustment)
            for group, adjustment in zip(self.goal_objectives, adjustments, strict=True)
            for objective in group
        ]
        objectives += [_adjust_objective(o, Adjustment(sparing_scale)) for o in self.sparing_objectives]
        return tuple(objective for objective in objectives if objective.penalty)


def _adjust_objective(objective: Objective, adjustment: Adjustment) -> Objective:
    direction = _STRICTER_DIRECTION.get(objective.kind, 0)
    return replace(
        objective,
        penalty=_round_significant(objective.penalty * adjustment.multiplier),
        dose_gy=round(max(objective.dose_gy + direction * adjustment.shift_gy, 0.0), 2),
        volume_pct=objective.volume_pct and _round_significant(objective.volume_pct),
    )


def _round_significant(value: float) -> float:
    return float(f"{value:.4g}")
