"""Arcs: their beams, the patient's position under them, and the gantry's clearance.

Angles are IEC 61217 degrees. The gantry cannot pass 180°, so sums and means use *signed* angles, from -180° to
180°. Dose engines treat every patient as lying head first and supine (HFS).
"""

import numpy as np

from kbp_core.domain.arc_angles import convert_to_signed_angle, create_centred_arc, get_signed_ends_deg
from kbp_core.domain.case import Arc
from kbp_core.domain.position import get_hfs_transform
from kbp_core.geometry.grid import FloatArray
from kbp_core.geometry.shape import Shape
from kbp_core.protocols.entries import Clearance


def get_centre_deg(arc: Arc) -> float:
    """Return the signed angle of the arc's midpoint."""
    return sum(get_signed_ends_deg(arc)) / 2


def sample_arc_angles_deg(arc: Arc, step_deg: float) -> tuple[float, ...]:
    """Return evenly spaced beams from start to stop, as near to `step_deg` apart as the span allows."""
    signed_deg = np.linspace(*get_signed_ends_deg(arc), max(round(arc.span_deg / step_deg), 1) + 1)
    return tuple((signed_deg.round(1) % 360).round(1).tolist())


def convert_to_machine_arc(hfs_arc: Arc, position: str) -> Arc:
    """Convert `hfs_arc` to the machine's angles for `position`, rotating it as needed to avoid passing 180°."""
    offset_deg, sign = get_hfs_transform(position)
    return create_centred_arc(
        convert_to_signed_angle(sign * (get_centre_deg(hfs_arc) - offset_deg)), hfs_arc.span_deg
    )


def compute_clearance_mm(
    gantry_deg: FloatArray, body: Shape, isocenter_mm: FloatArray, position: str, clearance: Clearance
) -> FloatArray:
    """Return, at each gantry angle, the gap between the head and the patient, who lies centred on the couch."""
    offset_deg, sign = get_hfs_transform(position)
    up, across = (np.array([np.sin(a), -np.cos(a)]) for a in np.radians([offset_deg, offset_deg + 90 * sign]))
    skin_mm = (body.edges.xy_mm[:, :2] - isocenter_mm[:2]) @ np.column_stack([across, up])
    (left_mm, back_mm), right_mm = skin_mm.min(axis=0), skin_mm[:, 0].max()
    couch_mm = [
        ((left_mm + right_mm) / 2 + fraction * clearance.couch_width_mm, back_mm - clearance.couch_depth_mm)
        for fraction in np.linspace(-0.5, 0.5, 21)
    ]
    x_mm, y_mm = np.vstack([skin_mm[:: max(len(skin_mm) // 4000, 1)], couch_mm]).T[:, :, None]
    sin, cos = np.sin(np.radians(gantry_deg)), np.cos(np.radians(gantry_deg))
    under_head = np.abs(x_mm * cos - y_mm * sin) <= clearance.head_width_mm / 2
    return clearance.gantry_mm - np.where(under_head, x_mm * sin + y_mm * cos, 0).max(axis=0)
