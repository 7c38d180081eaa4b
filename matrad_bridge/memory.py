"""Memory estimates for matRad's dose calculation, checked before it starts."""

from collections.abc import Sequence

import numpy as np

from kbp_core.domain.setup import Setup
from kbp_core.errors import RunError
from kbp_core.runner.resources import get_available_bytes

_CUTOFF_MM = 50  # matRad's geometricLateralCutOff
_SAMPLED_CORE_MM = 20  # within this radius, plus a beamlet, sampling keeps every voxel
_SAMPLED_FRACTION = 0.45  # of the voxels beyond it
_BYTES_PER_ENTRY = 80  # at the peak: 16 in the matrix, which is copied during assembly
_BYTES_PER_CT_VOXEL = 120  # matRad's cubes and coordinates


def estimate_dij_entries(setup: Setup, beamlet_counts: Sequence[int], *, sampling: bool) -> float:
    """Estimate the non-zero count of `dij`, assuming that each beamlet covers as many voxels as the central
    one.
    """
    voxels = setup.voxels("body")
    step = max(len(voxels) // 50_000, 1)
    x_mm, y_mm, z_mm = (setup.dose_grid.get_points_mm(voxels[::step]) - setup.beams.isocenter_mm).T
    entries = 0.0
    for angle, count in zip(np.radians(setup.beams.gantry_deg), beamlet_counts, strict=True):
        radius_mm = np.hypot(x_mm * np.cos(angle) + y_mm * np.sin(angle), z_mm)
        within_cutoff = radius_mm < _CUTOFF_MM + setup.beams.beamlet_mm / np.sqrt(2)
        sampled = sampling & (radius_mm > _SAMPLED_CORE_MM + setup.beams.beamlet_mm)
        entries += count * step * np.where(sampled, _SAMPLED_FRACTION, 1)[within_cutoff].sum()
    return entries


def check_ct_memory(setup: Setup) -> None:
    """Raise `RunError` if matRad's copies of the CT would exceed the available memory."""
    required_bytes, free_bytes = _estimate_ct_bytes(setup), get_available_bytes()
    if required_bytes > free_bytes:
        raise RunError(
            f"{_format_shortfall(required_bytes, free_bytes)} for this CT. "
            "Crop or coarsen the CT, or use `engine=builtin`."
        )


def check_dij_memory(setup: Setup, beamlet_counts: Sequence[int], *, sampling: bool) -> None:
    """Raise `RunError`, naming a `grid_mm` that fits, if `dij` would exceed the available memory."""
    required_bytes = estimate_dij_entries(setup, beamlet_counts, sampling=sampling) * _BYTES_PER_ENTRY
    free_bytes = get_available_bytes()
    usable_bytes = max(
        free_bytes - _estimate_ct_bytes(setup) / 2, free_bytes / 2
    )  # the session already holds some of the CT
    if required_bytes > usable_bytes:
        grid_mm = np.ceil(setup.grid_mm * (1.1 * required_bytes / usable_bytes) ** (1 / 3))
        raise RunError(
            f"{_format_shortfall(required_bytes + free_bytes - usable_bytes, free_bytes)} "
            f"for {sum(beamlet_counts):,} beamlets on a {setup.grid_mm:g} mm grid. "
            f"Use `grid_mm={grid_mm:g}`, a larger `beamlet_mm`, or `engine=builtin`."
        )


def _estimate_ct_bytes(setup: Setup) -> float:
    return float(np.prod(setup.ct.grid.shape)) * _BYTES_PER_CT_VOXEL


def _format_shortfall(required_bytes: float, free_bytes: float) -> str:
    return f"Only {free_bytes / 1e9:.2g} GB of memory is free, and matRad needs about {required_bytes / 1e9:.3g} GB"
