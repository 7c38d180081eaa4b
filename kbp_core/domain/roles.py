"""Structure roles and their display names."""

import re

TARGET_ROLES = ("ptv", "ctv", "gtv", "itv")


def format_role(role: str) -> str:
    """Return the display name of a role: "femur_l" gives "Left femoral head"."""
    words = re.sub(r"(.*)_([lr])(?=_|$)", lambda m: f"{'left' if m[2] == 'l' else 'right'} {m[1]}", role)
    label = words.replace("femur", "femoral head").replace("_", " ").capitalize()
    return re.sub(r"(?i)\b[cgip]tv", lambda target: target[0].upper(), label)
