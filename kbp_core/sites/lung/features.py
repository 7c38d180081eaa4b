"""Lung SBRT features: the paper's eleven, and further ones that are invariant under left-right mirroring.

The further ones use the *beam exposure*: the fraction of coplanar directions from which a point is in line with the
PTV. A conformal arc gives a point about that fraction of the prescription, so it needs no dose calculation.
Model files store these features under names that end in "shadow".
"""

import numpy as np

from kbp_core.diagnostics import Diagnostic
from kbp_core.errors import InputError
from kbp_core.geometry.distance import compute_signed_distance_mm
from kbp_core.geometry.grid import FloatArray, Grid
from kbp_core.geometry.shape import Shape
from kbp_core.protocols.matching import format_mapping, format_names
from kbp_core.protocols.patient import Patient

PAPER_FEATURES = (
    "v_ptv", "v_lung", "v_heart", "d_pl", "d_ph", "ovz_pl", "ovz_ph", "x_pl", "y_pl", "x_ph", "y_ph",
)  # fmt: skip
SIDE_FEATURE = "x_pm"  # the PTV's centre less the midline, in mm: positive in the left lung
SERIAL_ORGANS = ("ribs", "cord", "heart", "esophagus", "bronchus")
MAP_BOTH_LUNGS = '`mapping={"lung_l": "NAME", "lung_r": "NAME"}`'
_MAX_GAP_MM = 40.0  # gaps are measured up to here

_MIN_SIDE_FRACTION = 0.15  # of both lungs, on each side of the midline
_LUNG_ROLES = ("lungs", "lung_l", "lung_r")
_TOUCH_MM = 5.0
_PENUMBRA_MM = 4.0
_SCATTER, _SCATTER_MM = 0.1, 30.0  # beyond the PTV's ends, a fraction of the dose falls off slowly


def get_lung_shapes(patient: Patient) -> list[Shape]:
    """Return both lungs as disjoint shapes. If the name says that a contoured target was subtracted, add it back."""
    contoured = patient.contoured_structures
    if {"lung_l", "lung_r"} <= contoured.keys():
        return [contoured["lung_l"].shape, contoured["lung_r"].shape]
    if "lungs" not in contoured:
        names = format_names(patient.case.structures)
        lung_name = next((contoured[role].name for role in ("lung_l", "lung_r") if role in contoured), None)
        causes = dict.fromkeys(d for role, d in patient.ambiguous_roles.items() if role in _LUNG_ROLES)
        raise InputError(
            f"{patient.case.label}: "
            + (
                f"only one lung, '{lung_name}', was matched. "
                if lung_name
                else "no structure is named as the lungs. "
            )
            + "".join(f"{cause.message} " for cause in causes)
            + f"Use {MAP_BOTH_LUNGS}, or {format_mapping('lungs')} for all lung in one, from: {names}."
        )
    for target_role in ("itv", "gtv"):
        if target_role in contoured and target_role in contoured["lungs"].name.casefold():
            from kbp_core.geometry.derive import combine_shapes

            return [combine_shapes(contoured["lungs"].shape, "union", contoured[target_role].shape)]
    return [contoured["lungs"].shape]


def check_both_lungs(patient: Patient) -> list[Diagnostic]:
    """Return a review reason if the lung contours are one lung's. Raise `InputError` if a side is unmatched."""
    if not is_one_lung(patient):
        return []
    message = (
        "The lung contours lie on one side of the midline, but the model and the goals are for both lungs. "
        f"If the other is contoured, use {MAP_BOTH_LUNGS}."
    )
    return [Diagnostic("single_lung", "review", message)]


def is_one_lung(patient: Patient) -> bool:
    """Return whether the lung contours lie on one side of the spine."""
    parts, midline_mm = get_lung_shapes(patient), _estimate_midline_mm(patient)
    grid = _create_centred_grid(_compute_centre_mm(parts), *_compute_bounds_mm(parts), 6.0)
    columns = sum(part.rasterize(grid).sum(axis=(0, 1)) for part in parts)
    left = np.sum(columns * (grid.x_mm > midline_mm)) / max(np.sum(columns), 1)
    return bool(min(left, 1 - left) < _MIN_SIDE_FRACTION)


def touches_lung(patient: Patient) -> bool:
    ptv = patient.get_shape("ptv")
    grid = _create_centred_grid(ptv.centre_mm, ptv.low_mm - _TOUCH_MM, ptv.high_mm + _TOUCH_MM, 2.0)
    near = compute_signed_distance_mm(ptv, grid, 2 * _TOUCH_MM) < _TOUCH_MM
    return any(part.rasterize(grid)[near].any() for part in get_lung_shapes(patient))


def compute_lung_features(patient: Patient) -> dict[str, float]:
    """Return volumes in cc and lengths in mm. Signed lengths are the PTV's centre less the organ's."""
    ptv, heart, lungs = patient.get_shape("ptv"), patient.get_shape("heart"), get_lung_shapes(patient)
    features = {
        "v_ptv": ptv.volume_cc,
        "v_lung": sum(part.volume_cc for part in lungs),
        "v_heart": heart.volume_cc,
    }
    for letter, parts in (("l", lungs), ("h", [heart])):
        offset_mm, (low_mm, high_mm) = ptv.centre_mm - _compute_centre_mm(parts), _compute_bounds_mm(parts)
        features |= {
            f"d_p{letter}": float(np.linalg.norm(offset_mm)),
            f"ovz_p{letter}": max(min(high_mm[2], ptv.high_mm[2]) - max(low_mm[2], ptv.low_mm[2]), 0),
            f"x_p{letter}": offset_mm[0],
            f"y_p{letter}": offset_mm[1],
        }
    features = {name: features[name] for name in PAPER_FEATURES}
    low_mm, high_mm = _compute_bounds_mm(lungs)
    middle_mm = (low_mm + high_mm) / 2
    features[SIDE_FEATURE] = ptv.centre_mm[0] - (
        _estimate_midline_mm(patient) if is_one_lung(patient) else middle_mm[0]
    )
    features["lateral"] = abs(features[SIDE_FEATURE])
    features["posterior"] = ptv.centre_mm[1] - middle_mm[1]
    features |= _compute_lung_exposure(ptv, patient.get_shape("lungs"))
    near = _create_centred_grid(ptv.centre_mm, ptv.low_mm - _MAX_GAP_MM, ptv.high_mm + _MAX_GAP_MM, 2.0)
    gaps_mm = compute_signed_distance_mm(ptv, near, _MAX_GAP_MM)
    for role in SERIAL_ORGANS:
        if role in patient.contoured_structures:
            features[f"{role}_gap"] = _compute_gap_mm(gaps_mm, near, patient.get_shape(role))
            features[f"{role}_shadow"] = _compute_max_exposure(ptv, patient.get_shape(role))
    return {name: float(value) for name, value in features.items()}


def _compute_gap_mm(to_ptv_mm: FloatArray, grid: Grid, organ: Shape) -> float:
    """Return the gap to the PTV, negative for an overlap, as the minimum sum of the distances to both surfaces."""
    reach_mm = 3.0
    to_organ_mm = compute_signed_distance_mm(organ, grid, reach_mm)
    known = (np.abs(to_organ_mm) < reach_mm - 0.01) & (to_ptv_mm < _MAX_GAP_MM - 0.01)
    return float((to_ptv_mm + to_organ_mm)[known].min(initial=_MAX_GAP_MM))


def _compute_lung_exposure(ptv: Shape, lungs: Shape) -> dict[str, float]:
    """Return the lungs' mean beam exposure, and their percentage above two levels of it."""
    step_mm = 4.0
    exposure, voxel_fraction = (
        _compute_beam_exposure(ptv, _sample_offsets_mm(ptv, lungs, step_mm)),
        step_mm**3 / (1000 * lungs.volume_cc),
    )
    return {
        "lung_shadow": exposure.sum() * voxel_fraction,
        # Soft thresholds, since real beams streak.
        "lung_shadow_low": 100 * voxel_fraction * np.sum(exposure**4 / (exposure**4 + 0.2**4)),
        "lung_shadow_high": 100 * voxel_fraction * np.sum(exposure**4 / (exposure**4 + 0.4**4)),
    }


def _compute_max_exposure(ptv: Shape, organ: Shape) -> float:
    offsets_mm = _sample_offsets_mm(ptv, organ, 2.5)
    if not len(offsets_mm):  # it is thinner than the samples
        offsets_mm = (organ.centre_mm - ptv.centre_mm)[None]
    return float(_compute_beam_exposure(ptv, offsets_mm).max())


def _compute_beam_exposure(ptv: Shape, offsets_mm: FloatArray) -> FloatArray:
    """Return the beam exposure at `offsets_mm` (n, 3) from the PTV's centre. Each PTV slice is modelled as a disc."""
    z_mm = offsets_mm[:, 2] + ptv.centre_mm[2]
    radius_mm = np.interp(z_mm, ptv.z_mm, np.sqrt(ptv.area_mm2 / np.pi)) + _PENUMBRA_MM
    beyond_mm = np.maximum(np.maximum(ptv.bottom_mm[0] - z_mm, z_mm - ptv.top_mm[-1]), 0)
    along = (1 - _SCATTER) * np.exp(-((beyond_mm / (2 * _PENUMBRA_MM)) ** 2)) + _SCATTER * np.exp(
        -beyond_mm / _SCATTER_MM
    )
    sine = radius_mm / np.maximum(np.hypot(offsets_mm[:, 0], offsets_mm[:, 1]), radius_mm)
    return along * np.arcsin(sine) * 2 / np.pi


def _sample_offsets_mm(ptv: Shape, organ: Shape, step_mm: float) -> FloatArray:
    grid = _create_centred_grid(ptv.centre_mm, organ.low_mm, organ.high_mm, step_mm)
    return grid.get_points_mm(np.flatnonzero(organ.rasterize(grid))) - ptv.centre_mm


def _create_centred_grid(
    centre_mm: FloatArray, low_mm: FloatArray, high_mm: FloatArray, step_mm: float
) -> Grid:
    """Create a grid with a point at `centre_mm`, so that features are invariant under translation and mirroring."""
    ends = zip(
        np.floor((low_mm - centre_mm) / step_mm), np.ceil((high_mm - centre_mm) / step_mm), strict=True
    )
    return Grid(*(c + step_mm * np.arange(a, b + 1) for c, (a, b) in zip(centre_mm, ends, strict=True)))


def _estimate_midline_mm(patient: Patient) -> float:
    """Return the centre's x of the cord, else of the body, else of the heart."""
    return float(
        next(
            patient.get_shape(r) for r in ("cord", "body", "heart") if r in patient.contoured_structures
        ).centre_mm[0]
    )


def _compute_centre_mm(parts: list[Shape]) -> FloatArray:
    return np.average([part.centre_mm for part in parts], axis=0, weights=[part.volume_cc for part in parts])


def _compute_bounds_mm(parts: list[Shape]) -> tuple[FloatArray, FloatArray]:
    return np.min([part.low_mm for part in parts], axis=0), np.max([part.high_mm for part in parts], axis=0)
