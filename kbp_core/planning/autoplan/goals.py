"""The input of goal-driven planning: targets with their doses, and goals in physical dose."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from kbp_core.domain.case import Structure
from kbp_core.domain.objectives import Objective
from kbp_core.errors import InputError
from kbp_core.evaluation.dvh_metrics import Metric
from kbp_core.evaluation.metrics import parse_metric
from kbp_core.geometry.shape import Shape

PEAK_OUTSIDE = "peak_outside_gy"  # the plan's maximum dose minus the structure's
BODY = "body"
LARGE_VOLUME_CC = 3000.0  # the sub-voxel DVH of a larger structure is slow, and little finer than its voxels

_HOT_SPOT_CC, _HOT_SPOT_PCT = 2.0, 2.0
_STEREOTACTIC_FRACTION_GY = 7.0  # from this fraction dose on, a steep gradient matters more than homogeneity


class DvhPoint(NamedTuple):
    """A bound as a point that the cumulative DVH must pass below (`is_upper`) or above."""

    dose_gy: float
    volume_pct: float
    is_upper: bool


@dataclass(frozen=True)
class PlanningGoal:
    """A bound on one metric of one structure, in physical dose for the whole course.

    `metric` is a name that `parse_metric` accepts, or `PEAK_OUTSIDE`. An index is taken at `reference_gy`.
    `limit` is compared without rounding. `variation` is a looser bound, and priority 1 is the highest.
    """

    role: str
    metric: str
    relation: Literal["<=", ">="]
    limit: float
    variation: float | None = None
    priority: int = 1
    reference_gy: float = 0.0
    label: str = ""  # for messages
    is_default: bool = False  # added by the planning, not stated by the user
    scorecard_index: int | None = None  # of the clinical goal that it stands for

    def __post_init__(self) -> None:
        if not 0 <= self.limit < math.inf:
            raise InputError(f"Invalid goal {self}: limit = {self.limit} must be finite and >= 0.")
        if self.variation is not None and self.sign * (self.variation - self.limit) < 0:
            raise InputError(f"Invalid goal {self}: variation = {self.variation} is stricter than the limit.")
        if self.is_index and not self.reference_gy > 0:
            raise InputError(f"Invalid goal {self}: reference_gy = {self.reference_gy} must be > 0.")

    def __str__(self) -> str:
        return self.label or f"{self.role} {self.metric} {self.relation} {self.limit:g}"

    @property
    def parsed_metric(self) -> Metric:
        return Metric(self.metric) if self.metric == PEAK_OUTSIDE else parse_metric(self.metric)

    @property
    def is_index(self) -> bool:
        return self.parsed_metric.is_index

    @property
    def sign(self) -> int:
        """1 if a larger value is worse, else -1."""
        return 1 if self.relation == "<=" else -1

    @property
    def limits_dose(self) -> bool:
        """Whether less dose helps the goal. If not, it is a coverage goal."""
        return (self.relation == "<=") == (self.parsed_metric.increases_with_dose and self.metric != "ci")

    def get_dvh_point(self, volume_cc: float, limit: float | None = None) -> DvhPoint | None:
        """Return the goal, or the same goal with another `limit`, as a DVH point. None for other metrics."""
        point = self.parsed_metric.get_dvh_point(self.limit if limit is None else limit, volume_cc)
        return point and DvhPoint(*point, self.limits_dose)

    def is_hot_spot(self, volume_cc: float) -> bool:
        """Return whether the goal caps the dose to at most 2 cc, or to at most 2 % if stated in %."""
        point = self.get_dvh_point(volume_cc)
        max_pct = min(100 * _HOT_SPOT_CC / volume_cc, 5.0) if "cc" in self.metric else _HOT_SPOT_PCT
        return point is not None and point.is_upper and point.volume_pct <= max_pct


@dataclass(frozen=True, eq=False)
class PlanningTask:
    """What to plan for. It needs no dose, no beams and no model.

    Parameters
    ----------
    structures
        By role. Without the role "body" there are no normal-tissue objectives.
    target_doses_gy
        The prescribed dose of each target's role. Targets may be nested or apart.
    goals
        Goals on roles that are missing from `structures`, or empty, are ignored.
    grid_mm
        The dose grid's spacing, which sets the padding of helper structures.
    organ_weights
        How the organs share the dose reduction, by role. By default, equally among those with a goal.
    mean_weights
        The part of `organ_weights` that is on an organ's mean dose. The rest is on its high doses.
    ring_weight
        The weight of the tissue around the targets, on the scale of `organ_weights`.
    target_weights
        Squared objectives on targets, whose penalties are weights on that scale too.
    predicted_goals
        What a model expects to be achievable. They direct the sparing, and are not judged.
    tissue_roles
        Structures that are the body less the targets' surroundings. Deriving objectives never computes their contours.
    hot_spot_role
        The tumour, in which a stereotactic plan's maximum dose must lie.
    normalize_pct
        If set, goals are judged on the dose scaled so that this volume of every target gets at least its dose.
    separate_targets
        By role, the other tumours, whose dose its indices leave out.
    """

    structures: Mapping[str, Structure]
    target_doses_gy: Mapping[str, float]
    fraction_count: int
    goals: tuple[PlanningGoal, ...]
    grid_mm: float
    organ_weights: Mapping[str, float] = field(default_factory=dict)
    mean_weights: Mapping[str, float] = field(default_factory=dict)
    ring_weight: float = 0.06
    target_weights: tuple[Objective, ...] = ()
    predicted_goals: tuple[PlanningGoal, ...] = ()
    tissue_roles: frozenset[str] = frozenset()
    hot_spot_role: str | None = None
    normalize_pct: float | None = None
    separate_targets: Mapping[str, Sequence[Shape]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not self.target_doses_gy:
            raise InputError("Invalid target_doses_gy: expected at least one target.")
        for role, dose_gy in self.target_doses_gy.items():
            if not (self.has_volume(role) and 0 < dose_gy < math.inf):
                raise InputError(
                    f"Invalid target_doses_gy[{role!r}] = {dose_gy}: expected a dose > 0 for a structure with a volume."
                )
        for role, weight in self.organ_weights.items():
            if not 0 <= weight < math.inf:
                raise InputError(
                    f"Invalid organ_weights[{role!r}] = {weight}: expected a finite weight >= 0."
                )

    @property
    def reference_gy(self) -> float:
        """The highest prescribed dose."""
        return max(self.target_doses_gy.values())

    @property
    def is_stereotactic(self) -> bool:
        return self.reference_gy / self.fraction_count >= _STEREOTACTIC_FRACTION_GY

    def has_volume(self, role: str) -> bool:
        return role in self.structures and self.get_volume_cc(role) > 0

    def get_volume_cc(self, role: str) -> float:
        return self.structures[BODY if role in self.tissue_roles else role].shape.volume_cc

    def is_normalization_goal(self, goal: PlanningGoal) -> bool:
        """Return whether the normalisation always meets `goal`."""
        if self.normalize_pct is None or goal.role not in self.target_doses_gy:
            return False
        point = DvhPoint(self.target_doses_gy[goal.role], self.normalize_pct, is_upper=False)
        stated = goal.get_dvh_point(self.get_volume_cc(goal.role))
        return stated is not None and all(abs(a - b) < 1e-3 for a, b in zip(stated, point, strict=True))
