"""Features for any protocol: volumes, and each organ's overlap with each dose level."""

import numpy as np

from kbp_core.geometry.distance import compute_signed_distance_mm
from kbp_core.geometry.grid import Grid
from kbp_core.protocols.patient import Patient

_EXPANSIONS_CM = (0.0, 1.0, 2.0)
_MAX_CELL_COUNT = 300_000  # in the box around the structures
_MIN_STEP_MM = 2.0


def compute_level_features(patient: Patient) -> dict[str, float]:
    """Return volumes in cc (`v_cord`) and overlaps (`ov_cord_ptv70_1.0`: the cord's fraction within 1 cm of ptv70).

    Each level includes those above it, so that it has a value even if it is not contoured.
    All features of a structure that the case lacks are 0.
    """
    protocol = patient.protocol
    roles = [role for role in protocol.contoured_roles if role != "body"]
    shapes = {
        role: patient.contoured_structures[role].shape
        for role in roles
        if role in patient.contoured_structures
    }
    features = {f"v_{role}": shapes[role].volume_cc if role in shapes else 0.0 for role in roles}
    low_mm = np.min([shape.low_mm for shape in shapes.values()], axis=0)
    high_mm = np.max([shape.high_mm for shape in shapes.values()], axis=0)
    step_mm = max(float(np.cbrt((high_mm - low_mm).prod() / _MAX_CELL_COUNT)), _MIN_STEP_MM)
    grid = Grid.from_bounds(low_mm + step_mm / 2, high_mm + step_mm, step_mm)
    organs = {
        role: np.flatnonzero(shapes[role].rasterize(grid)) if role in shapes else np.empty(0, int)
        for role in roles
        if role not in (*protocol.structures.targets, *patient.prescription.target_doses_gy)
    }
    reach_mm = 10 * _EXPANSIONS_CM[-1] + step_mm
    distance_mm = np.full(grid.shape, reach_mm).ravel()
    for level in patient.prescription.target_doses_gy:
        if level in patient.structures and (shape := shapes.get(level) or patient.get_shape(level)):
            distance_mm = np.minimum(distance_mm, compute_signed_distance_mm(shape, grid, reach_mm).ravel())
        for organ, cells in organs.items():
            for expansion_cm in _EXPANSIONS_CM:
                inside_fractions = np.clip(0.5 + (10 * expansion_cm - distance_mm[cells]) / step_mm, 0, 1)
                features[f"ov_{organ}_{level}_{expansion_cm:.1f}"] = float(
                    inside_fractions.sum() / max(len(cells), 1)
                )
    return features
