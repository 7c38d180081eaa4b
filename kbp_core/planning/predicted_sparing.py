"""Sparing objectives from predicted DVHs, which carry a clinic's trade-offs at low and intermediate doses.

The model's weights describe high doses only. These objectives replace most of the mean-dose sparing, whose shares
are the same for every clinic. Like all sparing objectives, they rise only for as long as no goal is lost.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from kbp_core.domain.objectives import Objective
from kbp_core.learn.dvh_intervals import DvhPredictionInterval
from kbp_core.planning.autoplan.goals import BODY, PlanningTask
from kbp_core.planning.autoplan.objectives import COVERAGE_PENALTY
from kbp_core.planning.autoplan.template import GoalObjectives

# Ratios of the lowest target dose. Above this range an organ's dose depends on coverage; below it, on scatter.
_MIN_DOSE_RATIO, _MAX_DOSE_RATIO = 0.08, 0.85
_MIN_VOLUME_PCT, _MAX_VOLUME_PCT = 1, 90
_MAX_POINT_COUNT = 4  # for each structure
_DOSE_RATIO = 0.95  # of the predicted dose, because a squared objective exerts no force at its own dose
_STIFFNESS = 0.1  # relative to target coverage, on a structure that counts as `_MAX_EFFECTIVE_CC` at most
_MAX_EFFECTIVE_CC = 60.0
_MEAN_DOSE_FACTOR = 0.1  # what remains of the mean-dose sparing, to take any gain beyond the prediction
_WEIGHT_SENSITIVITY = 0.4  # the relative fall of an organ's doses for each unit that its weight is raised


def add_predicted_sparing(
    template: GoalObjectives,
    dvh_intervals: Mapping[str, DvhPredictionInterval],
    weight_changes: Mapping[str, float],
) -> GoalObjectives:
    """Return `template` with `MaxDVH` objectives along each organ's predicted DVH.

    Parameters
    ----------
    template
        The objectives for the patient's goals.
    dvh_intervals
        The predicted DVHs by role.
    weight_changes
        By role, the planner's weight minus the model's. A higher weight lowers that organ's doses.

    Returns
    -------
    GoalObjectives
        The same goals, with other sparing objectives.
    """
    task = template.task
    intervals = {
        role: interval
        for role, interval in dvh_intervals.items()
        if task.has_volume(role) and not (interval.is_target or role in (BODY, *task.target_doses_gy))
    }
    predicted = [
        objective
        for role, interval in intervals.items()
        for objective in _create_dvh_objectives(task, role, interval, weight_changes.get(role, 0))
    ]
    roles = {objective.role for objective in predicted}
    general = [
        replace(o, penalty=o.penalty * _MEAN_DOSE_FACTOR) if o.kind == "MeanDose" and o.role in roles else o
        for o in template.sparing_objectives
    ]
    return replace(template, sparing_objectives=(*general, *predicted))


def _create_dvh_objectives(
    task: PlanningTask, role: str, interval: DvhPredictionInterval, weight_change: float
) -> Iterator[Objective]:
    """Yield objectives at points of the predicted DVH that are about evenly spaced in dose."""
    dose_ratios, volumes_pct = interval.dose_gy / min(task.target_doses_gy.values()), interval.volume_pct
    is_usable = (dose_ratios >= _MIN_DOSE_RATIO) & (dose_ratios <= _MAX_DOSE_RATIO)
    is_usable &= (volumes_pct >= _MIN_VOLUME_PCT) & (volumes_pct <= _MAX_VOLUME_PCT)
    doses_gy, volumes_pct = interval.dose_gy[is_usable], volumes_pct[is_usable]
    if not len(doses_gy):
        return
    spaced_doses_gy = np.linspace(doses_gy[0], doses_gy[-1], _MAX_POINT_COUNT)
    effective_cc = min(2 * task.get_volume_cc(role), _MAX_EFFECTIVE_CC)
    penalty = (
        _STIFFNESS * COVERAGE_PENALTY * effective_cc / sum(map(task.get_volume_cc, task.target_doses_gy))
    )
    dose_factor = _DOSE_RATIO * (1 - _WEIGHT_SENSITIVITY * weight_change)
    for index in np.unique(np.abs(doses_gy[:, None] - spaced_doses_gy).argmin(axis=0)):
        yield Objective(
            role, "MaxDVH", penalty, dose_factor * float(doses_gy[index]), float(volumes_pct[index])
        )
