"""The input of the collapsed cone: a `FluenceMap` for each beam, from beamlet weights."""

import numpy as np

from kbp_core.domain.fluence import FluenceMap
from kbp_core.domain.orientation import compute_beam_axes
from kbp_core.domain.setup import Beams
from kbp_core.dose.pencil_beam.calibration import compute_fill_factor
from kbp_core.geometry.grid import FloatArray, IntArray


def create_fluence_maps(
    beams: Beams, beamlet_beams: IntArray, beamlet_positions_mm: FloatArray, fluence: FloatArray
) -> list[FluenceMap]:
    """Convert a fluence vector to one map for each beam that has beamlets.

    Parameters
    ----------
    beams
        The angles, isocentre and beamlet width.
    beamlet_beams, beamlet_positions_mm
        Each beamlet's index into `beams.gantry_deg`, and its centre (u, v), as `PencilBeamInfluence` gives them.
    fluence
        Each beamlet's weight.

    Returns
    -------
    list of FluenceMap

    Raises
    ------
    ValueError
        If `fluence` does not have one weight for each beamlet.
    InputError
        If a weight is negative or not finite.
    """
    if np.shape(fluence) != beamlet_beams.shape:
        raise ValueError(f"Invalid fluence of shape {np.shape(fluence)}: expected {beamlet_beams.shape}.")
    width_mm, orientations_deg = beams.beamlet_mm, beams.orientations_deg
    fill_factor = compute_fill_factor(width_mm)
    fluence_maps = []
    # Beams are grouped in order, so a fixed order makes the dose independent of how a plan lists them.
    for beam_index in sorted(
        np.unique(beamlet_beams), key=lambda index: tuple(orientations_deg[index] % 360)
    ):
        selected = beamlet_beams == beam_index
        cells = np.rint(beamlet_positions_mm[selected] / width_mm).astype(int)
        first = cells.min(axis=0)
        weights = np.zeros(np.ptp(cells, axis=0) + 1)
        np.add.at(weights, tuple((cells - first).T), fill_factor * fluence[selected])
        u_mm, v_mm = ((first[i] - 0.5 + np.arange(weights.shape[i] + 1)) * width_mm for i in range(2))
        axes = compute_beam_axes(*orientations_deg[beam_index])
        fluence_maps.append(FluenceMap(axes, np.array(beams.isocenter_mm, float), u_mm, v_mm, weights))
    return fluence_maps
