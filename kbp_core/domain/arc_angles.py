"""Conversions between arcs and signed gantry angles.

The gantry cannot pass 180° (IEC 61217), so sums and means of angles use signed angles, from -180° to 180°.
"""

from typing import Any

from kbp_core.domain.case import Arc

GANTRY_LIMIT_DEG = 179.0
MIN_SPAN_DEG = 20.0


def convert_to_signed_angle(angle_deg: Any) -> Any:
    """Convert an angle, or an array of angles, to the range [-180°, 180°)."""
    return (angle_deg + 180) % 360 - 180


def get_signed_ends_deg(arc: Arc) -> tuple[float, float]:
    """Return the signed start and stop angles. Exactly 180° is -180° as a start and +180° as a stop."""
    return convert_to_signed_angle(arc.start_deg), -convert_to_signed_angle(-arc.stop_deg)


def create_centred_arc(centre_deg: float, span_deg: float) -> Arc:
    """Create the arc of `span_deg` nearest to the signed `centre_deg` within the gantry's range, to 0.1°."""
    half_deg = min(max(span_deg, MIN_SPAN_DEG) / 2, GANTRY_LIMIT_DEG)
    centre_deg = min(max(centre_deg, half_deg - GANTRY_LIMIT_DEG), GANTRY_LIMIT_DEG - half_deg)
    return Arc(
        *(round(round(float(end), 1) % 360, 1) for end in (centre_deg - half_deg, centre_deg + half_deg))
    )
