"""Goals that the overlap of an organ with a target rules out, found before any dose is calculated."""

from collections.abc import Sequence

import numpy as np

from kbp_core.geometry.grid import Grid
from kbp_core.geometry.shape import Shape
from kbp_core.planning.autoplan.goals import PlanningGoal, PlanningTask

_OVERLAP_SAMPLES_ACROSS = 40


def find_overruled_goals(task: PlanningTask, goals: Sequence[PlanningGoal]) -> dict[int, int]:
    """Map each dose limit that a coverage goal of at least its priority makes impossible to that goal's index."""
    overruled: dict[int, int] = {}
    overlaps_cc: dict[tuple[str, str], float] = {}
    for cover_index, cover in enumerate(goals):
        if cover.limits_dose or not (required := cover.get_dvh_point(task.get_volume_cc(cover.role))):
            continue
        uncovered_cc = (1 - required.volume_pct / 100) * task.get_volume_cc(cover.role)
        for index, goal in enumerate(goals):
            if not goal.limits_dose or goal.is_default or goal.priority < cover.priority:
                continue
            if goal.role in task.tissue_roles:
                continue
            volume_cc = task.get_volume_cc(goal.role)
            point = goal.get_dvh_point(volume_cc)
            if point and point.dose_gy < required.dose_gy:
                allowed_cc = point.volume_pct / 100 * volume_cc
            elif goal.metric == "mean_gy" and required.dose_gy:
                allowed_cc = goal.limit / required.dose_gy * volume_cc
            else:
                continue
            if (pair := (goal.role, cover.role)) not in overlaps_cc:
                overlaps_cc[pair] = estimate_overlap_cc(*(task.structures[role].shape for role in pair))
            if max(overlaps_cc[pair] - uncovered_cc, 0) > allowed_cc:
                overruled.setdefault(index, cover_index)
    return overruled


def estimate_overlap_cc(first: Shape, second: Shape) -> float:
    """Return the volume that two shapes share, from a lattice in the intersection of their bounding boxes."""
    low_mm, high_mm = np.maximum(first.low_mm, second.low_mm), np.minimum(first.high_mm, second.high_mm)
    if (high_mm <= low_mm).any():
        return 0.0
    step_mm = (high_mm - low_mm) / _OVERLAP_SAMPLES_ACROSS
    grid = Grid.from_bounds(low_mm + step_mm / 2, high_mm, step_mm)
    return float(np.count_nonzero(first.rasterize(grid) & second.rasterize(grid)) * step_mm.prod() / 1000)
