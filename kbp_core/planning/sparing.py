"""Which organs could have been spared more: a plan's mean doses against those that a model predicts."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from kbp_core.domain.roles import format_role
from kbp_core.learn.dvh_intervals import DvhPredictionInterval
from kbp_core.learn.model_file import Model

_MIN_EXCESS_FRACTION = 0.03  # of the prescription; a smaller excess is not worth planning again
_FALSE_FLAG_RATE = 0.05  # of ordinary plans, for normal errors; the bands' own flag adds up to 0.05
_MIN_ERROR_COUNT = 10


class OrganSparing(NamedTuple):
    """An organ's mean dose, the predicted one, and the mean dose above which the organ is flagged."""

    role: str
    mean_gy: float
    expected_gy: float
    threshold_gy: float

    @property
    def excess_gy(self) -> float:
        return self.mean_gy - self.expected_gy

    @property
    def is_flagged(self) -> bool:
        return self.mean_gy > self.threshold_gy

    def format_message(self) -> str:
        return (
            f"{format_role(self.role)} could have been spared by about {self.excess_gy:.1f} Gy: its mean dose is "
            f"{self.mean_gy:.1f} Gy, where the model expects {self.expected_gy:.1f} Gy."
        )

    def as_json(self) -> dict[str, Any]:
        return {
            "mean_gy": self.mean_gy,
            "expected_gy": self.expected_gy,
            "threshold_gy": self.threshold_gy,
            "excess_gy": self.excess_gy,
            "flagged": self.is_flagged,
        }


def assess_sparing(
    model: Model,
    means_gy: Mapping[str, float],
    intervals: Mapping[str, DvhPredictionInterval],
    prescription_gy: float,
) -> tuple[OrganSparing, ...]:
    """Compare the mean doses of one plan's organs with their predicted DVHs.

    An organ's tolerance is a one-sided Student's prediction limit of its held-out errors in training, with
    Bonferroni's correction for the number of organs. Without those errors, it is the band's mean upper width.

    Parameters
    ----------
    model
        The model that predicted `intervals`.
    means_gy, intervals
        By organ role.
    prescription_gy
        The dose that `intervals` are scaled to.

    Returns
    -------
    tuple[OrganSparing, ...]
        One result for each of `means_gy`.
    """
    from scipy.special import stdtrit

    results, errors_by_role = [], model.validation.get("organ_errors_gy", {})
    scale = prescription_gy / model.settings.dose_gy if model.settings else 1.0
    for role, mean_gy in means_gy.items():
        interval = intervals[role]
        errors_gy = [error_gy for error_gy in errors_by_role.get(role, ()) if error_gy is not None]
        if len(errors_gy) >= _MIN_ERROR_COUNT:
            quantile = stdtrit(len(errors_gy), 1 - _FALSE_FLAG_RATE / len(means_gy))
            tolerance_gy = scale * quantile * np.sqrt(np.mean(np.square(errors_gy)))
        else:
            tolerance_gy = -np.trapezoid(interval.high_gy - interval.dose_gy, interval.volume_pct) / 100
        expected_gy = float(interval.metrics["mean_gy"])
        tolerance_gy = max(float(tolerance_gy), _MIN_EXCESS_FRACTION * float(prescription_gy))
        results.append(OrganSparing(role, float(mean_gy), expected_gy, expected_gy + tolerance_gy))
    return tuple(results)
