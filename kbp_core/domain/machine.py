"""The photon beam model that all dose algorithms share."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from kbp_core.geometry.grid import FloatArray

PIXEL_MM = 0.5  # matRad samples kernels at this pitch; their value at radius 0 is the primary beam
DEPTH_STEP_MM = 0.25
FWHM_PER_SIGMA = float(np.sqrt(8 * np.log(2)))


@dataclass(frozen=True, eq=False)
class Machine:
    """A beam model. `kernels_per_mm2` is (source-to-surface distances, 3 components, radii at isocentre)."""

    sad_mm: float
    penumbra_fwhm_mm: float
    attenuation_per_mm: float
    buildup_per_mm: FloatArray
    ssd_mm: FloatArray
    radius_mm: FloatArray
    kernels_per_mm2: FloatArray
    energy_mv: float | None = 6.0  # None if the file does not state it
    sha256: str | None = None  # of the machine file; None for the bundled model

    @cached_property
    def depth_curves(self) -> FloatArray:
        """The three components, (depths, 3), at every `DEPTH_STEP_MM` of water down to 2 m."""
        depth_mm = np.arange(0, 2000, DEPTH_STEP_MM)[:, None]
        m, beta = self.attenuation_per_mm, self.buildup_per_mm
        curves = beta / (beta - m) * (np.exp(-m * depth_mm) - np.exp(-beta * depth_mm))
        return curves.astype(np.float32)
