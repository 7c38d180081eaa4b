"""The stopping rule of the solver for stock objectives."""

import math

from kbp_core.optimize.stock_terms import NEGLIGIBLE_COST
from kbp_core.progress import Progress


class ConvergenceMonitor:
    """Tracks the objective value across stages, to report progress and detect convergence."""

    def __init__(self, tolerance: float, window: int, progress: Progress) -> None:
        self._tolerance, self._window, self._progress = tolerance, window, progress
        self._completed_fraction = 0.0
        self._values: list[float] = []
        self.iterations = 0

    def restart(self) -> None:
        self._values.clear()

    def record_value(self, value: float) -> bool:
        """Record one iteration's `value`, and return whether the optimisation has converged."""
        self.iterations += 1
        self._values.append(value)
        if value <= NEGLIGIBLE_COST:
            return True
        window = max(self._window, self.iterations // 4)  # slow problems need a longer window
        is_window_full = len(self._values) > window
        decrease = self._values[-1 - window] / value - 1 if is_window_full else 0.0
        if decrease > self._tolerance:
            self._completed_fraction = max(
                self._completed_fraction, min(math.log(decrease) / math.log(self._tolerance), 0.99)
            )
        if self.iterations % 10 == 0:
            self._progress("Optimising", self._completed_fraction)
        return is_window_full and decrease <= self._tolerance
