"""The goals that any plan needs, for a task that does not state them."""

from collections.abc import Iterator, Sequence

from kbp_core.planning.autoplan.goals import BODY, PEAK_OUTSIDE, PlanningGoal, PlanningTask
from kbp_core.planning.autoplan.helpers import HelperStructures

STREAK_DISTANCE_MM, STREAK_DOSE_RATIO = 30.0, 0.7
_MIN_DOSE_RATIO = 0.86  # of the coverage goal's dose, for the coldest point
_MIN_COVERAGE_PCT, _MAX_COVERAGE_PCT = 90.0, 99.5  # the coverage goals that imply such a bound, and lack one


def create_default_goals(
    task: PlanningTask, helpers: HelperStructures, stated: Sequence[PlanningGoal]
) -> Iterator[PlanningGoal]:
    """Yield what any plan needs and `stated` omits: coverage, a maximum dose, and no distant streaks."""
    last_priority = max((goal.priority for goal in stated), default=1) + 1
    # Default coverage yields to the highest stated priority, and to no other.
    coverage_priority = min((goal.priority for goal in stated), default=0) + 1
    for role, dose_gy in task.target_doses_gy.items():
        name = task.structures[role].name
        if volume_pct := task.normalize_pct:
            if not any(goal.role == role and task.is_normalization_goal(goal) for goal in stated):
                label = f"{name} D{volume_pct:g}% >= {dose_gy:g} Gy"
                yield PlanningGoal(role, f"d{volume_pct:g}_gy", ">=", dose_gy, label=label, is_default=True)
        elif not any(goal.role == role and not goal.limits_dose for goal in stated):
            label = f"{name} D98% >= {0.95 * dose_gy:.1f} Gy"
            yield PlanningGoal(
                role,
                "d98_gy",
                ">=",
                0.95 * dose_gy,
                priority=coverage_priority,
                label=label,
                is_default=True,
            )
    yield from _create_min_dose_goals(task, helpers, stated, last_priority)
    max_gy = get_max_dose_gy(task, stated)
    if not any(goal.role == BODY and goal.is_hot_spot(task.get_volume_cc(BODY)) for goal in stated):
        for role in [BODY] if BODY in task.structures else list(task.target_doses_gy):
            label = f"Maximum dose <= {max_gy:.1f} Gy"
            yield PlanningGoal(
                role, "max_gy", "<=", max_gy, priority=last_priority, label=label, is_default=True
            )
    if task.is_stereotactic and (tumour := task.hot_spot_role) and task.has_volume(tumour):
        label = f"Maximum dose within {task.structures[tumour].name}"
        yield PlanningGoal(
            tumour,
            PEAK_OUTSIDE,
            "<=",
            0,
            priority=min(coverage_priority + 1, last_priority),
            label=label,
            is_default=True,
        )
    if BODY in task.structures:
        role = helpers.add_distant_tissue(list(task.target_doses_gy), STREAK_DISTANCE_MM - task.grid_mm / 2)
        max_gy = STREAK_DOSE_RATIO * task.reference_gy
        label = f"Dose beyond {STREAK_DISTANCE_MM:g} mm from the targets <= {max_gy:.1f} Gy"
        yield PlanningGoal(role, "max_gy", "<=", max_gy, priority=last_priority, label=label, is_default=True)


def _create_min_dose_goals(
    task: PlanningTask, helpers: HelperStructures, stated: Sequence[PlanningGoal], priority: int
) -> Iterator[PlanningGoal]:
    """Bound the coldest point of the highest dose level, since a goal such as D99 leaves it free."""
    if task.is_stereotactic or (BODY in task.structures and helpers.add_skin_flash()):
        return
    for role in (role for role in task.target_doses_gy if task.target_doses_gy[role] == task.reference_gy):
        points = [
            g.get_dvh_point(task.get_volume_cc(role)) for g in stated if g.role == role and not g.limits_dose
        ]
        point = max(filter(None, points), key=lambda point: point.volume_pct, default=None)
        if point and _MIN_COVERAGE_PCT <= point.volume_pct < _MAX_COVERAGE_PCT:
            min_gy = _MIN_DOSE_RATIO * min(point.dose_gy, 0.95 * task.reference_gy)
            label = f"{task.structures[role].name} minimum dose >= {min_gy:.1f} Gy"
            yield PlanningGoal(role, "min_gy", ">=", min_gy, priority=priority, label=label, is_default=True)


def get_max_dose_gy(task: PlanningTask, stated: Sequence[PlanningGoal]) -> float:
    """Return the highest dose to allow anywhere: a little above the stated hot spot, if there is one."""
    points = [(goal, goal.get_dvh_point(task.get_volume_cc(goal.role))) for goal in stated]
    caps_gy = [
        point.dose_gy * (1.02 if goal.role == BODY else 1.05)
        for goal, point in points
        if point
        and goal.is_hot_spot(task.get_volume_cc(goal.role))
        and (goal.role == BODY or task.target_doses_gy.get(goal.role) == task.reference_gy)
    ]
    highest_gy = max([task.reference_gy, *(p.dose_gy for _, p in points if p and not p.is_upper)])
    return max(caps_gy, default=highest_gy * (1.5 if task.is_stereotactic else 1.1))
