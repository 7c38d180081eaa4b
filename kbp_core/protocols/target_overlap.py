"""What the overlap of an organ with a covered target means for a goal on that organ."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from kbp_core.domain.case import Structure
from kbp_core.evaluation.goals import ClinicalGoal
from kbp_core.geometry.overlap import compute_overlap_curve
from kbp_core.geometry.shape import Shape

_MIN_OVERLAP_CC = 0.01
_MAX_UNCOVERED_FRACTION = 0.1  # a goal that frees more, such as one on the median, leaves room for the organ


class TargetOverlap(NamedTuple):
    """The part of an organ in a target that needs `dose_gy` in all but `uncovered_cc`."""

    target_name: str
    dose_gy: float
    uncovered_cc: float
    overlap_cc: float
    overlap_fraction: float  # of the organ
    is_competing: bool  # the overlap at that dose would count against the goal
    is_prohibitive: bool  # the goal is missed even if all of `uncovered_cc` lies in the organ

    def describe(self) -> str:
        text = f"of it lies in '{self.target_name}', which needs {self.dose_gy:.1f} Gy"
        if self.is_prohibitive:
            return f"{100 * self.overlap_fraction:.1f} % {text}."
        return f"{self.overlap_cc:.2f} cc {text} in all but {self.uncovered_cc:.2f} cc."


def find_target_overlaps(
    goal: ClinicalGoal, goals: Sequence[ClinicalGoal], structures: Mapping[str, Structure], dose_scale: float
) -> list[TargetOverlap]:
    """Return the overlap of a dose limit's organ for each coverage goal in `goals`, strictest volume first.

    All goals are in physical dose.
    """
    metric = goal.parsed_metric
    if goal.at_least is not None or metric.is_index or goal.role not in structures:
        return []
    if not (organ := structures[goal.role].shape):
        return []
    overlaps = []
    for coverage in goals:
        if not (coverage.is_coverage and coverage.at_least and coverage.role in structures):
            continue
        target, dose_gy = structures[coverage.role], coverage.get_dose_gy(dose_scale)
        fraction, target_cc = _compute_overlap_fraction(organ, target.shape), target.shape.volume_cc
        point = coverage.parsed_metric.get_dvh_point(coverage.get_limit(dose_scale), target_cc)
        uncovered_cc = target_cc * (1 - min(point[1], 100) / 100) if point else target_cc
        bound = metric.compute_lower_bound(
            max(fraction - uncovered_cc / organ.volume_cc, 0), organ.volume_cc, dose_gy
        )
        overlap_cc = fraction * organ.volume_cc
        is_competing = overlap_cc >= _MIN_OVERLAP_CC and dose_gy > goal.get_dose_gy(dose_scale)
        is_competing = is_competing and uncovered_cc <= _MAX_UNCOVERED_FRACTION * target_cc
        is_prohibitive = not goal.is_met_by(bound, dose_scale)
        overlaps.append(
            TargetOverlap(
                target.name, dose_gy, uncovered_cc, overlap_cc, fraction, is_competing, is_prohibitive
            )
        )
    return sorted(overlaps, key=lambda overlap: overlap.uncovered_cc)


@lru_cache(maxsize=8)
def _compute_overlap_fraction(organ: Shape, target: Shape) -> float:
    """Return the fraction of `organ` that lies in `target`."""
    if not (organ and target):
        return 0.0
    if (organ.low_mm > target.high_mm + 5).any() or (organ.high_mm < target.low_mm - 5).any():
        return 0.0
    return float(compute_overlap_curve(organ, target, [0])[0])
