"""The dose around a photon interaction in water, as a sum of terms that decay exponentially along each ray."""

import json
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np

from kbp_core.geometry.grid import FloatArray

KERNEL_FILE = Path(__file__).with_name("kernel_6mv.json")


@dataclass(frozen=True, eq=False)
class PointKernel:
    """Term t decays over `ranges_mm[t]` of water. Its angular distribution is a sum of von Mises-Fisher lobes.

    A range does not depend on the angle to the beam, so all beams can share one transport.
    """

    ranges_mm: FloatArray  # (terms,)
    weights: FloatArray  # (terms, lobes): energy, relative to that of all electron terms
    concentrations: FloatArray  # (terms, lobes)

    def distribute_energy(self, cosines: FloatArray, solid_angles: FloatArray) -> FloatArray:
        """Return each term's energy in each cone, (cones, terms), from the cones' cosines to the beam."""
        lobes = solid_angles[:, None, None] * np.exp(self.concentrations * (cosines[:, None, None] - 1))
        return (lobes / lobes.sum(axis=0) * self.weights).sum(axis=2)

    def scale(self, *, range_factor: float = 1.0, weight_factor: float = 1.0) -> "PointKernel":
        """Return the kernel with its ranges and weights multiplied."""
        return replace(self, ranges_mm=self.ranges_mm * range_factor, weights=self.weights * weight_factor)

    def widen(self, concentration_factor: float) -> tuple["PointKernel", float]:
        """Return the kernel with wider lobes and the same mean lateral reach, and the forward reach (mm) it loses."""
        widened = replace(self, concentrations=self.concentrations * concentration_factor)
        (lateral_mm, forward_mm), (new_lateral_mm, new_forward_mm) = (
            self._measure_reach(),
            widened._measure_reach(),
        )
        factors = lateral_mm / new_lateral_mm
        lost_mm = (forward_mm - factors * new_forward_mm).sum() / self.weights.sum()
        return replace(widened, ranges_mm=self.ranges_mm * factors), float(lost_mm)

    def _measure_reach(self) -> tuple[FloatArray, FloatArray]:
        """Return each term's energy times its mean lateral distance, and times its mean forward distance."""
        angles = (np.arange(180) + 0.5) * np.pi / 180
        reach_mm = self.distribute_energy(np.cos(angles), np.sin(angles)) * self.ranges_mm
        return np.sin(angles) @ reach_mm, np.cos(angles) @ reach_mm


@cache
def load_kernels() -> tuple[PointKernel, PointKernel]:
    """Return the 6 MV kernels of primary electrons and of scattered photons."""
    stored = json.loads(KERNEL_FILE.read_text(encoding="utf-8"))
    electron, scatter = (
        PointKernel(**{key: np.array(value) for key, value in stored[name].items()})
        for name in ("electron", "scatter")
    )
    return electron, scatter
