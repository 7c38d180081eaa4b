"""Feedback control of each goal's objectives, and the choice of which goal yields in a conflict."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from kbp_core.planning.autoplan.evaluate import Evaluation, Measurement
from kbp_core.planning.autoplan.goals import PEAK_OUTSIDE, PlanningGoal
from kbp_core.planning.autoplan.template import Adjustment, GoalObjectives

# Ratios of the highest prescribed dose.
_DEAD_BAND = 0.002  # further slack that is left unused
_WAITING_EXCESS = 0.01  # of a goal for which lower priorities wait
_MAX_STEP, _MIN_SHIFT, _MAX_SHIFT = 0.04, -0.05, 0.08

# How much a conceded goal may worsen through sparing: a ratio of its shortfall, and at least a ratio of its value.
_HOLD_TOLERANCE, _MIN_TOLERANCE = 0.05, 0.005
_DELIVERY_TOLERANCE = 0.02  # the same for apertures, as a ratio of the highest prescribed dose

_SHIFT_GAIN = 1.2
_PENALTY_STEP, _MAX_MULTIPLIER, _RETREAT = 2.0, 256.0, 4.0
_MAX_RESTARTS = 2
_MAX_NORMALIZATION, _NORMALIZATION_STEP = 1.02, 0.05
_STALL_WINDOW, _STALL_RATIO = 3, 0.6  # a goal stalls if 3 more misses leave over 60 % of its excess
_MIN_STALL_MULTIPLIER, _MAX_MINOR_MULTIPLIER = 12.0, 32.0


@dataclass(frozen=True)
class _Gains:
    setpoint: float  # how far inside its limit a goal is steered, as a ratio of the highest prescribed dose
    relax: float  # the part of a surplus that is taken back
    relapse_step: float  # on the penalty of a goal that is missed again after it was met
    joint_round_count: int  # the first rounds, in which no goal waits for another or is conceded


_SEARCH_GAINS = _Gains(setpoint=0.002, relax=0.8, relapse_step=_PENALTY_STEP, joint_round_count=0)
# An earlier plan has met the limits together, so small steps suffice. The setpoint covers the error of estimates.
_RESTORING_GAINS = _Gains(setpoint=0.004, relax=0.3, relapse_step=1.0, joint_round_count=8)


@dataclass(eq=False)
class GoalState:
    """One goal's working limit and adjustment. The limit is infinite while the goal yields to others."""

    goal: PlanningGoal
    limit: float
    minor_priority: float  # replaces the goal's priority while it is within its variation
    multiplier: float = 1.0
    shift_gy: float = 0.0
    excesses_gy: list[float] = field(default_factory=list)  # at each miss since the last concession
    missed_rounds: list[int] = field(default_factory=list)
    last_excess_gy: float = 0.0
    adjustment_at_concession: Adjustment | None = None
    excess_at_concession_gy: float = 0.0
    restart_count: int = 0
    is_within_variation: bool = False  # at its last miss
    variation_excess_gy: float = 0.0  # at its last miss

    def concede(self, is_blocking: bool) -> None:
        """Pursue only the variation, or nothing, with weaker objectives: weaker still if they block a higher rank."""
        if self.adjustment_at_concession is None:
            self.adjustment_at_concession = Adjustment(self.multiplier, self.shift_gy)
            self.excess_at_concession_gy = self.last_excess_gy
        variation = self.goal.variation
        is_variation_next = variation is not None and not self.is_conceded and variation != self.limit
        if self.is_stalled and self.variation_excess_gy > max(self.excesses_gy) - self.excesses_gy[-1]:
            is_variation_next = False  # it is further off than all the rounds so far have gained
        self.limit = variation if variation is not None and is_variation_next else self.goal.sign * math.inf
        self.multiplier = max(self.multiplier / _RETREAT, 1.0)
        if is_blocking:
            self.shift_gy = min(self.shift_gy, self.shift_gy / 2)
        self.excesses_gy.clear()

    def restart(self) -> None:
        """Undo a concession, unless that has been tried often enough."""
        if self.adjustment_at_concession and self.restart_count < _MAX_RESTARTS:
            self.multiplier = self.adjustment_at_concession.multiplier
            self.shift_gy = self.adjustment_at_concession.shift_gy
            self.limit, self.adjustment_at_concession = self.goal.limit, None
            self.restart_count += 1

    @property
    def priority(self) -> float:
        return self.minor_priority if self.is_within_variation else self.goal.priority

    @property
    def rank(self) -> tuple[float, bool]:
        """Orders goals by precedence. Within a priority, coverage comes first."""
        return self.priority, self.goal.limits_dose

    @property
    def is_conceded(self) -> bool:
        return self.limit != self.goal.limit

    @property
    def is_retreating(self) -> bool:
        return math.isinf(self.limit) or (self.is_conceded and self.limit == self.goal.variation)

    @property
    def is_stalled(self) -> bool:
        history = self.excesses_gy
        if self.is_within_variation and len(history) >= _STALL_WINDOW and self.multiplier >= _RETREAT:
            # A minor deviation is worth fewer rounds.
            is_slow = history[-1] > _STALL_RATIO * history[-_STALL_WINDOW]
            return is_slow or self.multiplier >= _MAX_MINOR_MULTIPLIER
        if len(history) <= _STALL_WINDOW or self.multiplier < _MIN_STALL_MULTIPLIER:
            return False
        return history[-1] > _STALL_RATIO * history[-1 - _STALL_WINDOW] or self.multiplier >= _MAX_MULTIPLIER


class GoalController:
    """Turns each round's measurements into the adjustments for the next round."""

    def __init__(
        self,
        template: GoalObjectives,
        adjustments: Sequence[Adjustment] | None = None,
        missed_values: Mapping[PlanningGoal, float] | None = None,
    ) -> None:
        """A goal in `missed_values` is pursued only to its variation, or else, for a dose, to near that value."""
        self._task, self._reference_gy = template.task, template.task.reference_gy
        self._round_index = 0
        self._gains = _SEARCH_GAINS if missed_values is None else _RESTORING_GAINS
        self.states = [
            GoalState(
                goal,
                goal.limit,
                template.get_minor_priority(goal),
                adjustment.multiplier,
                adjustment.shift_gy,
            )
            for goal, adjustment in zip(
                template.goals, adjustments or template.get_adjustments(), strict=True
            )
        ]
        for index, state in enumerate(self.states):
            goal, value = state.goal, (missed_values or {}).get(state.goal)
            if value is not None and goal.variation is not None and goal.sign * (value - goal.variation) <= 0:
                state.limit = goal.variation
                if not goal.is_index:  # apertures have less to spare for a goal that is lost anyway
                    state.multiplier = min(state.multiplier, 1.0)
            elif index in template.overruled or not template.goal_objectives[index]:
                state.limit = goal.sign * math.inf
            elif value is not None:
                is_dose = not goal.is_default and goal.parsed_metric.is_dose
                state.limit = value + goal.sign * (
                    _DELIVERY_TOLERANCE * self._reference_gy if is_dose else math.inf
                )

    @property
    def adjustments(self) -> tuple[Adjustment, ...]:
        return tuple(Adjustment(state.multiplier, state.shift_gy) for state in self.states)

    def find_missed(self, evaluation: Evaluation) -> list[GoalState]:
        """Return the goals whose working limits `evaluation` misses."""
        pairs = zip(self.states, evaluation.measurements, strict=True)
        return [state for state, measurement in pairs if not measurement.meets(state.limit)]

    def is_minor_and_persistent(self, state: GoalState) -> bool:
        """Return whether the goal is within its variation, and has been missed in all recent rounds."""
        return state.is_within_variation and self._count_recent_misses(state) > _STALL_WINDOW

    def update(self, evaluation: Evaluation) -> None:
        """Tighten the objectives of missed goals, and loosen those that exceed their goals."""
        self._round_index += 1
        # The slack that a concession frees is kept for the conceded goal to approach its limit.
        is_slack_reserved = any(
            state.adjustment_at_concession and state.is_retreating and not state.goal.is_default
            for state in self.states
        )
        pairs = list(zip(self.states, evaluation.measurements, strict=True))
        for state, measurement in pairs:
            if (variation := state.goal.variation) is not None and not measurement.meets(state.limit):
                state.is_within_variation = measurement.meets(variation)
        # Penalties only count relative to each other, so lower priorities wait while a goal makes little progress.
        min_excess_gy = _WAITING_EXCESS * self._reference_gy
        leading_priority = min(
            (
                state.priority
                for state, measurement in pairs
                if state.excesses_gy
                and not measurement.meets(state.limit)
                and measurement.get_excess_gy(state.limit)
                > max(_STALL_RATIO * state.excesses_gy[-1], min_excess_gy)
            ),
            default=math.inf,
        )
        for state, measurement in pairs:
            if self._task.is_normalization_goal(state.goal):
                self._steer_normalization(state, evaluation.target_factors[state.goal.role])
            elif not measurement.meets(state.limit):
                if state.priority <= leading_priority or self._round_index <= self._gains.joint_round_count:
                    self._tighten(state, measurement)
            elif state.multiplier and not (state.is_conceded or is_slack_reserved):
                self._loosen(state, measurement)

    def resolve_stalls(self, evaluation: Evaluation) -> None:
        """If a goal has stalled, concede the lowest-ranked goals that compete with it, or else the goal itself."""
        contested = [s for s in self.states if math.isfinite(s.limit) and self._count_recent_misses(s) > 1]
        stalled = [state for state in self.find_missed(evaluation) if state.is_stalled and state in contested]
        if not stalled or self._round_index <= self._gains.joint_round_count:
            return
        top = min(stalled, key=lambda state: state.rank)
        # Those that push the other way compete even if they are met, or have been conceded before.
        opposed = [
            state
            for state in self.states
            if state.multiplier > (1 if state.adjustment_at_concession else _PENALTY_STEP)
            and state.goal.limits_dose != top.goal.limits_dose
        ]
        competing = stalled + [state for state in (*contested, *opposed) if state.rank > top.rank]
        last_rank = max(state.rank for state in competing)
        competing = [state for state in competing if state.rank == last_rank]
        # Minor deviations are preferred to a major one.
        competing = [s for s in competing if s.is_within_variation and not s.is_conceded] or competing
        # The goal that is furthest off strains the others of its rank, which may succeed without it.
        max_excess_gy = max(state.last_excess_gy for state in competing)
        conceded = [state for state in competing if state.last_excess_gy >= max_excess_gy / 2]
        is_blocking = any(state.rank < last_rank for state in contested)
        for state in self.states:
            if state in conceded:
                state.concede(is_blocking)
            elif state.rank > last_rank:  # conceding it did not help
                state.restart()
            elif state in stalled:  # gets two rounds to gain from the change
                del state.excesses_gy[:-2]

    def interpolate_conceded(self, start: Sequence[Adjustment], fraction: float) -> None:
        """Set the adjustments to `start`, with each conceded goal's moved by `fraction` of the way back."""
        for state, first in zip(self.states, start, strict=True):
            last = state.adjustment_at_concession or first
            state.multiplier = first.multiplier ** (1 - fraction) * last.multiplier**fraction
            state.shift_gy = first.shift_gy + fraction * (last.shift_gy - first.shift_gy)

    def hold_conceded(self, evaluation: Evaluation) -> None:
        """Set the limit of each conceded goal to what it has reached, so that sparing cannot worsen it."""
        for state, measurement in zip(self.states, evaluation.measurements, strict=True):
            if state.is_conceded or not measurement.meets(state.limit):
                state.limit = _get_held_limit(measurement)
            state.excesses_gy.clear()

    def hold_estimate(self, evaluation: Evaluation) -> None:
        """Pursue only the limits that `evaluation` meets."""
        for state, measurement in zip(self.states, evaluation.measurements, strict=True):
            goal = state.goal
            limits = (goal.limit, goal.variation, goal.sign * math.inf)
            state.limit = next(limit for limit in limits if limit is not None and measurement.meets(limit))
            state.excesses_gy.clear()

    def _steer_normalization(self, state: GoalState, normalization: float) -> None:
        """Normalising always meets the goal, so its objectives are adjusted to bring the factor to 1."""
        is_shift_spent = (
            normalization > _MAX_NORMALIZATION and state.shift_gy > _MAX_STEP * self._reference_gy
        )
        # Dose limits that win against coverage are undone by the factor, so coverage must keep up with them.
        step_count = int((normalization - 1) / _NORMALIZATION_STEP) or is_shift_spent
        state.multiplier = min(
            state.multiplier * _PENALTY_STEP ** min(max(step_count, 0), 2), 4 * _MAX_MULTIPLIER
        )
        self._shift(state, self._task.target_doses_gy[state.goal.role] * (1 - 1 / normalization))

    def _tighten(self, state: GoalState, measurement: Measurement) -> None:
        excess_gy = max(measurement.get_excess_gy(state.limit), 0.0)
        step_gy = _SHIFT_GAIN * excess_gy + self._gains.setpoint * self._reference_gy
        # A shift leaves the problem as well conditioned as it was, so the penalty rises only if that fails.
        is_slow = bool(state.excesses_gy) and excess_gy > 0.3 * state.excesses_gy[-1]
        if is_slow and state.shift_gy < 0:  # a loosened objective may not act at all
            step_gy -= state.shift_gy / 2
        if not state.multiplier:  # a supplement's objectives start here
            state.multiplier, step_gy = 1.0, 0.0
        elif state.goal.metric.startswith(("mean", "geud", "ci")):
            is_large = excess_gy > 0.1 * state.goal.limit and state.goal.metric != "ci"
            state.multiplier *= _PENALTY_STEP * (1 + is_large)
        elif is_slow and state.shift_gy >= _MAX_SHIFT * self._reference_gy:  # only the penalty is left
            state.multiplier *= _PENALTY_STEP ** (1 + (excess_gy > _WAITING_EXCESS * self._reference_gy))
        elif is_slow or step_gy > _MAX_STEP * self._reference_gy:
            is_relapse = is_slow and state.missed_rounds[-1] < self._round_index - 1
            state.multiplier *= self._gains.relapse_step if is_relapse else _PENALTY_STEP
        is_minor_index = state.is_within_variation and state.goal.is_index
        state.multiplier = min(state.multiplier, _MAX_MINOR_MULTIPLIER if is_minor_index else _MAX_MULTIPLIER)
        if state.goal.metric != "ci":
            self._shift(state, step_gy)
        state.excesses_gy.append(excess_gy)
        state.last_excess_gy = excess_gy
        if state.goal.variation is not None:
            state.variation_excess_gy = measurement.get_excess_gy(state.goal.variation)
        state.missed_rounds.append(self._round_index)

    def _loosen(self, state: GoalState, measurement: Measurement) -> None:
        slack_gy = -measurement.get_excess_gy(state.limit) - self._gains.setpoint * self._reference_gy
        if slack_gy > _DEAD_BAND * self._reference_gy and measurement.is_exact:
            # Surplus coverage costs organ dose. Surplus sparing costs nothing, unless it was added here.
            max_gy = max(state.shift_gy, 0.0) if state.goal.limits_dose else math.inf
            self._shift(state, -min(self._gains.relax * slack_gy, max_gy))
        elif slack_gy < 0 and measurement.is_exact and state.goal.metric not in ("ci", PEAK_OUTSIDE):
            self._shift(state, -slack_gy)  # any change of the other objectives would lose a goal this close

    def _shift(self, state: GoalState, step_gy: float) -> None:
        reference_gy = self._reference_gy
        step_gy = min(max(step_gy, -_MAX_STEP * reference_gy), _MAX_STEP * reference_gy)
        state.shift_gy = min(
            max(state.shift_gy + step_gy, _MIN_SHIFT * reference_gy), _MAX_SHIFT * reference_gy
        )

    def _count_recent_misses(self, state: GoalState) -> int:
        return sum(index >= self._round_index - _STALL_WINDOW for index in state.missed_rounds)


def _get_held_limit(measurement: Measurement) -> float:
    """Return the value reached plus a tolerance, but no limit or variation that it meets."""
    goal, value = measurement.goal, measurement.value
    if measurement.meets(goal.limit):
        return goal.limit
    limit = value + goal.sign * max(_MIN_TOLERANCE * value, _HOLD_TOLERANCE * abs(value - goal.limit))
    if goal.variation is not None and measurement.meets(goal.variation):
        return goal.sign * min(goal.sign * limit, goal.sign * goal.variation)
    return limit
