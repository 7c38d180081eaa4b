"""The physical scale of each predicted value, and its calibrated prediction interval."""

import math
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from pydantic import NonNegativeFloat

from kbp_core.geometry.grid import FloatArray
from kbp_core.records import Record

COVERAGE = 0.9
_MIN_ERROR_SCALE = 0.15

# Each link function, its inverse, and the domain on which the inverse is increasing.
_LINKS: dict[
    str, tuple[Callable[[FloatArray], FloatArray], Callable[[FloatArray], FloatArray], tuple[float, float]]
] = {
    "identity": (np.positive, np.positive, (-np.inf, np.inf)),
    "log": (lambda v: np.log(np.maximum(v, 1e-3)), np.exp, (-np.inf, 50)),
    "root": (lambda v: np.sqrt(np.maximum(v, 0)), np.square, (0, np.inf)),
    "arcsine": (lambda v: np.arcsin(np.sqrt(np.clip(v, 0, 1))), lambda a: np.sin(a) ** 2, (0, np.pi / 2)),
}


class PredictionInterval(NamedTuple):
    """A prediction interval. For an angle, it runs clockwise from `low` to `high`."""

    low: float
    high: float

    def as_json(self) -> dict[str, float]:
        """Serialise with the released JSON keys."""
        return {"low": self.low, "high": self.high}


class TargetScale(Record):
    """The physical range of a predicted value. The field names are keys of the model file.

    Attributes
    ----------
    least, most
        The lower and upper bounds. None is unbounded.
    link
        The transform under which errors have constant variance: "log" for proportional errors, "arcsine" for
        fractions. Angles are signed, so their differences need no wrapping.
    aim_low
        Whether objectives are built from the interval's lower bound.
    """

    least: float = 0
    most: float | None = None
    link: Literal["identity", "log", "root", "arcsine"] = "identity"
    aim_low: bool = False

    def compute_nonconformity(self, actual: ArrayLike, predicted: ArrayLike) -> FloatArray:
        """Compute the absolute errors of `predicted`, in the units of an interval's half-width."""
        centre = self._apply_link(predicted)
        return np.abs(self._apply_link(actual) - centre) / self._compute_error_scale(centre)

    def create_interval(self, value: float, half_width: float) -> PredictionInterval:
        """Create the interval of values with nonconformity <= `half_width` from `value`, clipped to the bounds."""
        (_, inverse_link, domain), centre = _LINKS[self.link], self._apply_link(value)
        edges = inverse_link(
            np.clip(centre + self._compute_error_scale(centre) * np.array([-half_width, half_width]), *domain)
        )
        low, high = edges.clip(self.least, self.most).tolist()
        return PredictionInterval(min(low, value), max(high, value))

    def _apply_link(self, values: ArrayLike) -> FloatArray:
        return _LINKS[self.link][0](np.asarray(values, float))

    def _compute_error_scale(self, linked: FloatArray) -> FloatArray | float:
        """Return the relative size of errors. That of a fraction peaks at 0.5, where its curve is steepest."""
        return np.maximum(np.sin(2 * linked), _MIN_ERROR_SCALE) if self.link == "arcsine" else 1.0


class CalibratedTarget(TargetScale):
    """A scale with the interval's half-width in each regime. None means too few cases for calibration."""

    half_widths: tuple[NonNegativeFloat | None, NonNegativeFloat | None] = (None, None)

    def predict_interval(self, value: float, regime: int) -> PredictionInterval | None:
        """Return the interval around `value` in `regime` (0 or 1), or None if it is not calibrated."""
        half_width = self.half_widths[regime]
        return None if half_width is None else self.create_interval(value, half_width)


def calibrate_target(
    scale: TargetScale, actual: FloatArray, held_out: FloatArray, regimes: Sequence[int]
) -> CalibratedTarget:
    """Calibrate conformal prediction intervals.

    Parameters
    ----------
    scale
        The value's scale.
    actual, held_out
        The labels (n,) and their cross-validated predictions (n,).
    regimes
        Each case's regime, 0 or 1. A regime with too few cases uses the cases of both.

    Returns
    -------
    CalibratedTarget
        The scale with its half-widths.
    """
    scores = scale.compute_nonconformity(actual, held_out)
    regime_widths = [_compute_conformal_quantile(scores[np.equal(regimes, regime)]) for regime in (0, 1)]
    first, second = (
        _compute_conformal_quantile(scores) if width is None else width for width in regime_widths
    )
    return CalibratedTarget(**scale.model_dump(), half_widths=(first, second))


def _compute_conformal_quantile(scores: FloatArray) -> float | None:
    """Return the score that bounds a new case's with probability >= COVERAGE, or None for too few scores."""
    scores = np.sort(scores[np.isfinite(scores)])
    rank = math.ceil(COVERAGE * (len(scores) + 1) - 1e-9)
    return float(scores[rank - 1]) if rank <= len(scores) else None
