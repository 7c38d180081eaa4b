"""Patient positions. Dose engines treat every patient as lying head first and supine (HFS)."""

from typing import Any

import numpy as np

from kbp_core.errors import InputError

_HFS_TRANSFORMS = {
    "HFS": (0, 1), "HFP": (180, 1), "HFDR": (90, 1), "HFDL": (-90, 1),
    "FFS": (0, -1), "FFP": (180, -1), "FFDR": (90, -1), "FFDL": (-90, -1),
}  # fmt: skip


def get_hfs_transform(position: str) -> tuple[int, int]:
    """Return `(offset_deg, sign)` such that the HFS gantry angle is `offset_deg + sign * machine angle`."""
    if position not in _HFS_TRANSFORMS:
        raise InputError(
            f"Invalid patient position '{position}' for gantry angles: expected one of "
            f"{', '.join(_HFS_TRANSFORMS)}."
        )
    return _HFS_TRANSFORMS[position]


def convert_to_hfs_angle(gantry_deg: Any, position: str, *, decimals: int = 6) -> Any:
    """Convert the machine's gantry angle, a number or an array, to the equivalent for an HFS patient."""
    offset_deg, sign = get_hfs_transform(position)
    return np.round((offset_deg + sign * gantry_deg) % 360, decimals) % 360
