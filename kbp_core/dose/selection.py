"""The default choice of a dose algorithm: the collapsed cone wherever the pencil beam is wrong at the target."""

import math
from collections.abc import Iterator

import numpy as np

from kbp_core.diagnostics import Diagnostic
from kbp_core.domain.dose import COLLAPSED_CONE, PENCIL_BEAM
from kbp_core.domain.materials import compute_union_mask
from kbp_core.domain.setup import Setup
from kbp_core.geometry.grid import FloatArray, Grid

_LUNG_ROLES = ("lungs", "lung_l", "lung_r")
_GAS_DENSITY, _GAS_DISTANCE_MM, _MIN_GAS_CC = 0.6, 10.0, 0.5
_METAL_DENSITY, _MIN_METAL_CC = 2.3, 2.0  # above cortical bone, and larger than fiducial markers
_MAX_FIELD_MM = 110.0  # the pencil beam cuts scatter off 5 cm from a beamlet
_GAS_SPACING_MM, _METAL_SPACING_MM, _LUNG_SPACING_MM = 2.0, 4.0, 8.0  # at which the CT is sampled


def choose_algorithm(setup: Setup) -> str:
    """Return the name of the default algorithm for `setup`. Its beams and objectives do not matter."""
    return COLLAPSED_CONE if find_pencil_beam_limitation(setup) else PENCIL_BEAM


def find_pencil_beam_limitation(setup: Setup) -> str | None:
    """Return why the pencil beam would misstate the targets' dose, as a clause, or None if it would not."""
    if any(_is_aerated(setup, role) for role in _LUNG_ROLES if role in setup.structures):
        return "the beams pass through lung"
    shapes = [setup.structures[role].shape for role in setup.targets]
    low_mm = np.min([shape.low_mm for shape in shapes], axis=0)
    high_mm = np.max([shape.high_mm for shape in shapes], axis=0)
    width_mm, depth_mm, length_mm = high_mm - low_mm
    if max(width_mm, depth_mm) * length_mm > _MAX_FIELD_MM**2:
        return f"the fields are over {_MAX_FIELD_MM / 10:g} cm wide"
    if _measure_gas_cc(setup, low_mm, high_mm) > _MIN_GAS_CC:
        return f"there is air or lung within {_GAS_DISTANCE_MM:g} mm of the target"
    unbounded_mm = np.array([math.inf, math.inf, 0])
    density, _, voxel_mm = _sample_density(
        setup, low_mm - unbounded_mm, high_mm + unbounded_mm, _METAL_SPACING_MM
    )
    if np.count_nonzero(density > _METAL_DENSITY) * voxel_mm.prod() / 1000 > _MIN_METAL_CC:
        return "there is metal at the target's level"
    return None


def diagnose_algorithm(setup: Setup, name: str) -> Iterator[Diagnostic]:
    """Yield a review reason if the algorithm `name` is unfit for `setup`, or a note on why it is needed."""
    if not (limitation := find_pencil_beam_limitation(setup)):
        return
    if name == PENCIL_BEAM:
        message = (
            f"The pencil beam misstates the target's dose, because {limitation}. "
            "Leave out `algorithm` to use the collapsed cone."
        )
        yield Diagnostic("pencil_beam_inaccurate", "review", message)
    else:
        message = (
            f"The dose is the collapsed cone's, because {limitation}. "
            "matRad's pencil beam gives another dose for the same weights."
        )
        yield Diagnostic("collapsed_cone_dose", "note", message)


def _is_aerated(setup: Setup, role: str) -> bool:
    """Return whether a lung has low density anywhere. It has none if the body is treated as water."""
    shape = setup.structures[role].shape
    if not shape:
        return False
    density, grid, _ = _sample_density(setup, shape.low_mm, shape.high_mm, _LUNG_SPACING_MM)
    return bool((density[shape.rasterize(grid)] < _GAS_DENSITY).any())


def _measure_gas_cc(setup: Setup, low_mm: FloatArray, high_mm: FloatArray) -> float:
    """Return the volume of low density near the targets, whose bounds are given. It may be outside the body."""
    density, grid, voxel_mm = _sample_density(
        setup, low_mm - _GAS_DISTANCE_MM, high_mm + _GAS_DISTANCE_MM, _GAS_SPACING_MM
    )
    is_gas = density < _GAS_DENSITY
    if not is_gas.any():
        return 0.0
    from scipy.ndimage import distance_transform_edt

    target = compute_union_mask([setup.structures[role] for role in setup.targets], grid)
    is_near = distance_transform_edt(~target, voxel_mm[::-1]) <= _GAS_DISTANCE_MM
    return float(np.count_nonzero(is_gas & is_near) * voxel_mm.prod() / 1000)


def _sample_density(
    setup: Setup, low_mm: FloatArray, high_mm: FloatArray, spacing_mm: float
) -> tuple[FloatArray, Grid, FloatArray]:
    """Return the density (z, y, x) in a box at about `spacing_mm`, its grid, and its voxel size (x, y, z)."""
    ct_grid = setup.ct.grid
    strides = np.maximum(spacing_mm // ct_grid.spacing_mm, 1).astype(int)
    parts = []
    for axis_mm, low, high, stride in zip(ct_grid.axes_mm, low_mm, high_mm, strides, strict=True):
        first, last = np.searchsorted(axis_mm, (low, high))
        parts.append(slice(max(first - stride, 0), last + stride + 1, stride))
    grid = Grid(*(axis_mm[part] for axis_mm, part in zip(ct_grid.axes_mm, parts, strict=True)))
    return setup.compute_density(tuple(parts[::-1])), grid, strides * ct_grid.spacing_mm
