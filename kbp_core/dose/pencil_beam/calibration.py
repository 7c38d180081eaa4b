"""The conversion from monitor units to beamlet weights."""

from functools import lru_cache

import numpy as np

from kbp_core.domain.machine import PIXEL_MM, Machine
from kbp_core.dose.pencil_beam.beam import Cells

_REFERENCE_FIELD_MM = 100  # the side of the calibration field
_REFERENCE_DEPTH_MM = 15  # about the depth of maximum dose; it only selects the kernels


@lru_cache(maxsize=4)
def compute_weight_per_mu(machine: Machine, beamlet_mm: float = PIXEL_MM) -> float:
    """Return the weight that 1 MU gives an open beamlet, under `CALIBRATION`. The default is a `FluenceMap`'s."""
    cells = Cells(machine, 5.0)
    footprint = cells.compute_footprint(machine.sad_mm - _REFERENCE_DEPTH_MM)[..., :3]
    # By symmetry, each beamlet gives the axis the dose that the central one gives at its position.
    offsets_mm = np.abs(np.arange(cells.width) - (cells.width - 1) / 2) * cells.size_mm
    inside = np.clip((_REFERENCE_FIELD_MM / 2 - offsets_mm) / cells.size_mm + 0.5, 0, 1)
    peak_gy = float((machine.depth_curves @ np.einsum("i,j,ijk->k", inside, inside, footprint)).max())
    return 0.01 / compute_fill_factor(beamlet_mm) / peak_gy


def compute_fill_factor(beamlet_mm: float) -> float:
    """Return the fraction of its cell that a beamlet covers. As in matRad, it is a whole number of pixels wide."""
    return (int(beamlet_mm / PIXEL_MM) * PIXEL_MM / beamlet_mm) ** 2
