"""The orientation of a beam in the patient, from the gantry, collimator and couch angles of IEC 61217."""

import numpy as np

from kbp_core.domain.position import convert_to_hfs_angle, get_hfs_transform
from kbp_core.geometry.grid import FloatArray


def compute_beam_axes(
    gantry_deg: float, collimator_deg: float = 0.0, couch_deg: float = 0.0, position: str = "HFS"
) -> FloatArray:
    """Compute a beam's axes in DICOM patient coordinates.

    Parameters
    ----------
    gantry_deg, collimator_deg, couch_deg
        The machine's angles. The collimator's increases counter-clockwise as seen from the source, and the
        couch's as seen from above.
    position
        The DICOM Patient Position.

    Returns
    -------
    FloatArray
        Orthonormal rows (3, 3): u (the collimator's X), v (its Y), and the direction from the source to the
        isocentre.

    Raises
    ------
    InputError
        If `position` is unknown.
    """
    offset_deg, sign = get_hfs_transform(position)
    cos, sin = _compute_cos_sin(gantry_deg)
    gantry = np.array([[cos, sin, 0], [0, 0, 1], [-sin, cos, 0]])
    cos, sin = _compute_cos_sin(collimator_deg)
    collimator = np.array([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]])
    cos, sin = _compute_cos_sin(couch_deg)
    couch = np.array([[cos, 0, -sin], [0, 1, 0], [sin, 0, cos]])
    cos, sin = _compute_cos_sin(offset_deg)
    patient = np.array([[sign * cos, sign * sin, 0], [-sin, cos, 0], [0, 0, sign]])
    return collimator @ gantry @ couch @ patient


def convert_to_hfs_orientation(
    gantry_deg: float, collimator_deg: float, couch_deg: float, position: str
) -> tuple[float, float, float]:
    """Return the (gantry, collimator, couch) angles that give a head-first supine patient the same beam axes."""
    axes = compute_beam_axes(gantry_deg, collimator_deg, couch_deg, position)
    if position == "HFS" or couch_deg % 360 == 0:
        gantry_deg = convert_to_hfs_angle(gantry_deg, position)
    else:
        gantry_deg, couch_deg = compute_hfs_direction_deg(axes[2])
    cos, sin, _ = compute_beam_axes(gantry_deg, 0, couch_deg) @ axes[0]
    angles_deg = np.round([gantry_deg, np.degrees(np.arctan2(sin, cos)), couch_deg], 6) % 360
    return float(angles_deg[0]), float(angles_deg[1]), float(angles_deg[2])


def compute_hfs_direction_deg(direction: FloatArray) -> tuple[float, float]:
    """Return the (gantry, couch) angles of the unit vector `direction`, with the couch within 90° of 0°."""
    x, y, z = direction.round(12) + 0.0  # adding 0 removes negative zeros
    sine = np.copysign(np.hypot(x, z), -x)
    couch = np.arctan2(z / sine, -x / sine) if sine else 0.0
    gantry_deg, couch_deg = np.degrees([np.arctan2(sine, y), couch]).round(9) % 360
    return float(gantry_deg), float(couch_deg)


def _compute_cos_sin(angle_deg: float) -> tuple[float, float]:
    """Return the cosine and sine. They are exact at right angles, where a voxel can lie on a beamlet's border."""
    angle = np.radians(angle_deg % 360)
    return round(float(np.cos(angle)), 15), round(float(np.sin(angle)), 15)
