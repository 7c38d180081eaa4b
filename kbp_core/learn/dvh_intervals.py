"""A predicted DVH with its prediction interval, and the deviation of a plan from it."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from kbp_core.evaluation.dvh import Dvh
from kbp_core.geometry.grid import FloatArray

VOLUMES_PCT = np.array([100, 99, 98, 95, *range(90, 0, -10), 5, 2, 1, 0], float)
"""The volumes at which doses are predicted. They descend, so that doses ascend as in a `Dvh`."""

_IS_INNER_VOLUME = (VOLUMES_PCT > 0) & (
    VOLUMES_PCT < 100
)  # a single point's dose depends too much on the grid


@dataclass(frozen=True, eq=False)
class DvhPredictionInterval:
    """The predicted DVH of one structure, with its prediction interval (the band).

    Attributes
    ----------
    dose_gy, low_gy, high_gy
        The predicted dose and the interval's bounds at each of `volume_pct`. All three ascend.
    metrics
        The predicted metrics of OpenKBP's DVH score, as sampled at voxel centres.
    """

    dose_gy: FloatArray
    low_gy: FloatArray
    high_gy: FloatArray
    volume_cc: float
    is_target: bool
    metrics: dict[str, float]

    @property
    def volume_pct(self) -> FloatArray:
        return VOLUMES_PCT

    @property
    def dvh(self) -> Dvh:
        """The predicted DVH, from which any metric can be computed."""
        mean_gy = -float(np.trapezoid(self.dose_gy, VOLUMES_PCT)) / 100
        return Dvh(self.dose_gy, VOLUMES_PCT, self.volume_cc, 0.0, mean_gy)

    def contains(self, dose_gy: FloatArray) -> np.ndarray:
        """Return a mask of the doses in `dose_gy`, one for each of `volume_pct`, that lie in the interval."""
        return (self.low_gy <= dose_gy) & (dose_gy <= self.high_gy)

    def compute_shortfall(
        self, dose_gy: FloatArray, *, margin_gy: float, sufficient_gy: float = np.inf
    ) -> tuple[float, int]:
        """Compute how much worse a DVH is than predicted.

        An organ is worse where its dose is higher. A target is worse where a dose from D99 to D50 is lower,
        or a dose from D10 to D1 is higher.

        Parameters
        ----------
        dose_gy
            The DVH's dose at each of `volume_pct`.
        margin_gy
            Added to the interval's width on each side, so that a negligible difference gives a small
            shortfall.
        sufficient_gy
            A target's dose counts as too low only below this value.

        Returns
        -------
        tuple[float, int]
            The largest shortfall, in units of the widened interval, and its index in `volume_pct`.
        """
        excess = (dose_gy - self.dose_gy) / (self.high_gy - self.dose_gy + margin_gy)
        deficit = (np.minimum(self.dose_gy, sufficient_gy) - dose_gy) / (
            self.dose_gy - self.low_gy + margin_gy
        )
        if self.is_target:
            excess = np.select([VOLUMES_PCT >= 50, VOLUMES_PCT <= 10], [deficit, excess], -np.inf)
        index = int(np.argmax(np.where(_IS_INNER_VOLUME, excess, -np.inf)))
        return float(excess[index]), index

    def as_json(self) -> dict[str, Any]:
        """Serialise with the released JSON keys."""
        return {
            "volume_pct": VOLUMES_PCT.tolist(),
            "dose_gy": self.dose_gy.tolist(),
            "low_gy": self.low_gy.tolist(),
            "high_gy": self.high_gy.tolist(),
            "volume_cc": self.volume_cc,
            "is_target": self.is_target,
            "metrics": self.metrics,
        }

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> Self:
        """Deserialise the output of `as_json`."""
        expected, low, high = (np.array(content[name], float) for name in ("dose_gy", "low_gy", "high_gy"))
        return cls(expected, low, high, content["volume_cc"], content["is_target"], content["metrics"])


def interpolate_doses_gy(curve: Dvh) -> FloatArray:
    """Interpolate the dose of `curve` at each of VOLUMES_PCT."""
    return np.interp(-VOLUMES_PCT, -curve.volume_pct, curve.dose_gy)
