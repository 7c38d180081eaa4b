"""IEC 61217 room geometry derived independently from the anatomical axes, and builders of simple beams."""

import numpy as np
from scipy.spatial.transform import Rotation

from kbp_core.domain.delivery import Delivery, DeliveryBeam
from kbp_core.domain.machine_limits import MachineLimits

LIMITS = MachineLimits()
# The upward direction in DICOM patient coordinates (left, posterior, superior), by patient orientation.
_UP = {"S": (0, -1, 0), "P": (0, 1, 0), "DL": (-1, 0, 0), "DR": (1, 0, 0)}
POSITIONS = [end + side for end in ("HF", "FF") for side in _UP]


def project_to_collimator_mm(offset_mm, gantry_deg, position, collimator_deg=0, couch_deg=0):
    """Project a point, relative to the isocentre in patient coordinates, onto the collimator's X and Y."""
    room_y, room_z = np.array([0, 0, 1 if position[0] == "H" else -1]), np.array(_UP[position[2:]])
    # The couch turns the patient counter-clockwise about the room's Z, and so the room clockwise about the patient.
    room_y = Rotation.from_rotvec(-couch_deg * room_z, degrees=True).apply(room_y)
    room_x, angle = np.cross(room_y, room_z), np.radians(gantry_deg)
    to_source = np.sin(angle) * room_x + np.cos(angle) * room_z
    axes = Rotation.from_rotvec(collimator_deg * to_source, degrees=True).apply(
        [np.cross(room_y, to_source), room_y]
    )
    return axes @ offset_mm * 1000 / (1000 - offset_mm @ to_source)


def make_beam(gantry_deg, boxes_mm, cumulative_mu, direction="NONE", rate=600.0):
    """Build a beam from one box ((X1, X2), (Y1, Y2)) per control point: leaves along X, jaws along Y."""
    boxes_mm, count = np.array(boxes_mm, float), len(cumulative_mu)
    jaws_mm = boxes_mm.copy()
    jaws_mm[:, 0] = boxes_mm[:, 0].min(), boxes_mm[:, 0].max()
    leaves_mm = boxes_mm[:, 0, :, None].repeat(LIMITS.leaf_pairs, axis=2)
    angles_deg = np.broadcast_to(gantry_deg, count).astype(float)
    return DeliveryBeam(
        direction, angles_deg, leaves_mm, jaws_mm, np.array(cumulative_mu, float), np.full(count, rate)
    )


def make_delivery(*beams, isocenter_mm=(0, 0, 0), fractions=1, position="HFS"):
    return Delivery(beams, LIMITS.leaf_edges_mm, isocenter_mm, fractions, position)
