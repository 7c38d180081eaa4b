"""The callbacks through which a caller observes the rounds of `optimize_to_goals`, and stops them."""

from collections.abc import Callable
from dataclasses import dataclass

from kbp_core.geometry.grid import Image
from kbp_core.planning.autoplan.goals import PlanningGoal


@dataclass(frozen=True, eq=False)
class RoundReport:
    """The result of one round.

    Attributes
    ----------
    stage
        The stage's name, as `Progress` gets it.
    round_number
        Counted from 1 in each call of `optimize_to_goals`.
    dose
        The normalised whole-course dose in Gy. `score_dose(patient, dose)` gives its DVHs and scorecard.
        With the collapsed cone it may be an estimate, unless `is_best`.
    missed_goals
        The goals that `dose` misses, default goals included.
    is_best
        Whether a stop after this round returns it.
    """

    stage: str
    round_number: int
    dose: Image
    missed_goals: tuple[PlanningGoal, ...]
    is_best: bool


@dataclass(frozen=True)
class PlanMonitor:
    """Callbacks, both called on the planning thread.

    Attributes
    ----------
    on_round
        Called after each round.
    is_stop_requested
        Polled before each round but the first. If it returns True, the best round so far is the result.
    """

    on_round: Callable[[RoundReport], None] = lambda report: None
    is_stop_requested: Callable[[], bool] = lambda: False


NO_MONITOR = PlanMonitor()
