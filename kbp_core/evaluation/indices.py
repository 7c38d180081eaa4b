"""Indices of how a dose fits its target: conformity, fall-off and homogeneity."""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from kbp_core.evaluation.dvh import Dvh
from kbp_core.evaluation.metrics import INDICES, TargetMeasurements
from kbp_core.geometry.distance import compute_signed_distance_mm
from kbp_core.geometry.grid import FloatArray, Grid, Image, compute_cell_edges
from kbp_core.geometry.shape import Shape

_NEAR_MM = 20.0
_MAX_SHARED_MM = 60.0  # dose beyond this from all targets counts for each
_SAMPLES_ACROSS = 100


def compute_indices(
    target: Shape,
    dvh: Dvh,
    body: Shape,
    dose: Image,
    prescription_gy: float,
    other_targets: Sequence[Shape] = (),
) -> dict[str, float]:
    """Compute every index of `metrics.INDICES`.

    Parameters
    ----------
    target
        The target's shape.
    dvh
        The target's DVH in `dose`.
    body
        The body's shape. Dose outside it is ignored.
    dose
        The dose in Gy.
    prescription_gy
        The target's prescribed dose.
    other_targets
        Separate targets. Dose that is nearer to one of them than to `target` is ignored.

    Returns
    -------
    dict[str, float]
        Each index's value by name.
    """
    # Voxels are too coarse for an isodose of a few cc, so those around the target are subdivided.
    edges_mm, box, fine_mm = [compute_cell_edges(axis) for axis in dose.grid.axes_mm], [], []
    for edges, low_mm, high_mm in zip(
        edges_mm, target.low_mm - _NEAR_MM - 3, target.high_mm + _NEAR_MM + 3, strict=True
    ):
        first, last = (
            max(np.searchsorted(edges, low_mm) - 1, 0),
            min(np.searchsorted(edges, high_mm), len(edges) - 1),
        )
        box.append(slice(first, last))
        fine_mm.append(np.linspace(edges[first], edges[last], _SAMPLES_ACROSS + 1))
    fine_grid = Grid(*((edges[1:] + edges[:-1]) / 2 for edges in fine_mm))
    near_gy, far_gy = (
        dose.resample(fine_grid).values * _compute_region(target, body, other_targets, fine_grid),
        dose.values * _compute_region(target, body, other_targets, dose.grid),
    )
    far_gy[tuple(box[::-1])] = 0
    full_cc, half_cc = (
        _compute_volume_cc(near_gy >= dose_gy, fine_mm) + _compute_volume_cc(far_gy >= dose_gy, edges_mm)
        for dose_gy in (prescription_gy, prescription_gy / 2)
    )
    distance_mm = compute_signed_distance_mm(target, fine_grid, _NEAR_MM + 1)
    is_distant = distance_mm >= _NEAR_MM
    spill_cc = _compute_volume_cc((near_gy >= 1.05 * prescription_gy) & (distance_mm > 0), fine_mm)
    spill_cc += _compute_volume_cc(far_gy >= 1.05 * prescription_gy, edges_mm)
    distant_max_gy = float(near_gy[is_distant].max(initial=far_gy.max()))
    measurements = TargetMeasurements(
        dvh, target.volume_cc, prescription_gy, full_cc, half_cc, distant_max_gy, spill_cc
    )
    return {name: index.formula(measurements) for name, index in INDICES.items()}


def _compute_region(target: Shape, body: Shape, other_targets: Sequence[Shape], grid: Grid) -> np.ndarray:
    """Return the mask of the body's voxels that are not nearer to one of `other_targets` than to `target`."""
    mask = body.rasterize(grid)
    if not other_targets:
        return mask
    target_mm, *others_mm = (
        compute_signed_distance_mm(s, grid, _MAX_SHARED_MM) for s in (target, *other_targets)
    )
    return mask & (target_mm <= np.min(others_mm, axis=0))


def _compute_volume_cc(inside: np.ndarray, edges_mm: list[FloatArray]) -> float:
    """Return the volume of the mask `inside` (z, y, x), whose cell edges along x, y and z are `edges_mm`."""
    return float(reduce(np.matmul, map(np.diff, edges_mm), inside)) / 1000
