"""The features of version 1 DVH models, kept so that stored models predict as they did when trained.

They depend on the CT's voxel size and on the extent of the body contour. No new model is trained on them.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from kbp_core.geometry.distance import compute_signed_distance_mm
from kbp_core.geometry.grid import FloatArray, Grid, IntArray, Mask
from kbp_core.geometry.sampling import subsample_voxels
from kbp_core.geometry.shape import Shape
from kbp_core.learn import dvh_point_features as features
from kbp_core.learn.approximate_dose import ApproximateDoseModel
from kbp_core.learn.dvh_features import (
    BASE_DOSE_COLUMN,
    IN_BODY_COLUMN,
    AnatomyFeatures,
    select_quantile_points,
)

_POINT_COUNT = 192
_STEP_MM, _MAX_VOXELS, _PAD_MM = 3.0, 700_000, 15.0
_TARGET_SAMPLE_SIZE, _STRUCTURE_SAMPLE_SIZE, _ORGAN_SAMPLE_SIZE, _TISSUE_SAMPLE_SIZE = 12_000, 2500, 600, 5000


def compute_v1_anatomy_features(
    shapes: Mapping[str, Shape],
    body: Shape,
    ct_grid: Grid | None,
    *,
    roles: Sequence[str],
    levels: Mapping[str, float],
    gantry_deg: Sequence[float],
) -> tuple[AnatomyFeatures, FloatArray]:
    """Compute version 1 of `compute_anatomy_features`. `ct_grid` is None without a CT."""
    targets = {role: shapes[role] for role in sorted(levels, key=levels.__getitem__) if role in shapes}
    grid = _create_grid(list(shapes.values()), [*targets.values()][-1], ct_grid)
    voxels = {role: _find_voxels(shape, grid) for role, shape in shapes.items()}
    prescribed_dose, body_mask = np.zeros(grid.shape, np.float32), body.rasterize(grid)
    for role in targets:
        prescribed_dose.ravel()[voxels[role]] = levels[role]
    organs = {role: indices for role, indices in voxels.items() if role not in levels}

    samples = [subsample_voxels(indices, _STRUCTURE_SAMPLE_SIZE) for indices in voxels.values()]
    sampled_voxels = np.concatenate(samples)
    dose_features = np.column_stack(
        [
            body_mask.ravel()[sampled_voxels],
            _compute_dose_features(
                grid, prescribed_dose, body_mask, body, organs, sampled_voxels, gantry_deg
            ),
        ]
    )
    selections = []
    structure_features = []
    offset = 0
    extent = _compute_size_features(grid, list(targets.values()), body)
    for shape, sample in zip(shapes.values(), samples, strict=True):
        values = dose_features[offset : offset + len(sample)]
        base_doses = values[:, BASE_DOSE_COLUMN] * values[:, IN_BODY_COLUMN]
        selections.append(offset + select_quantile_points(base_doses, _POINT_COUNT))
        structure_features.append(
            [
                np.log(shape.volume_cc),
                values[:, IN_BODY_COLUMN].mean(),
                *np.log(shape.high_mm - shape.low_mm),
                *extent,
            ]
        )
        offset += len(sample)
    selected = np.concatenate(selections)
    point_voxels = sampled_voxels[selected]
    positions_mm = grid.get_points_mm(point_voxels)
    distances_mm = {
        role: compute_signed_distance_mm(shape, grid, features.MAX_DISTANCE_MM).ravel()[point_voxels]
        for role, shape in targets.items()
    }
    skin_mm = compute_signed_distance_mm(body, grid, _PAD_MM).ravel()[point_voxels]
    organ_mask = np.zeros(grid.shape, np.float32)
    for indices in organs.values():
        organ_mask.ravel()[indices] = 1
    organ_points_mm = {
        role: grid.get_points_mm(subsample_voxels(indices, 200)) for role, indices in organs.items()
    }
    target_z_mm = grid.z_mm[prescribed_dose.any(axis=(1, 2))]
    columns = [
        dose_features[selected],
        features.compute_distance_features(skin_mm, distances_mm, levels),
        features.compute_neighbourhood_features(
            grid,
            positions_mm,
            prescribed_dose,
            target=np.sign(prescribed_dose),
            body=body_mask.astype(np.float32),
            organ=organ_mask,
        ),
        features.compute_direction_features(grid, positions_mm, prescribed_dose),
        features.compute_axial_features(
            grid,
            positions_mm[:, 2],
            prescribed_dose,
            [(target_z_mm[0], target_z_mm[-1]), (body.low_mm[2], body.high_mm[2])],
        ),
        *(
            features.compute_organ_proximity(positions_mm, organ_points_mm.get(role))
            for role in roles
            if role not in levels
        ),
    ]
    points = np.column_stack(columns).reshape(len(shapes), _POINT_COUNT, -1).astype(np.float16)
    anatomy = AnatomyFeatures(tuple(shapes), points, np.array(structure_features))
    return anatomy, positions_mm.reshape(-1, _POINT_COUNT, 3)


def _create_grid(shapes: Sequence[Shape], target: Shape, ct_grid: Grid | None) -> Grid:
    """Create a grid around `shapes`, aligned with target slices and CT pixels so that coarse masks stay exact."""
    low_mm = np.min([shape.low_mm for shape in shapes], axis=0) - _PAD_MM
    high_mm = np.max([shape.high_mm for shape in shapes], axis=0) + _PAD_MM
    step_mm = max(_STEP_MM, float(np.cbrt(np.prod(high_mm - low_mm) / _MAX_VOXELS)))
    pixel_mm, corner_mm = (
        (ct_grid.spacing_mm[:2], ct_grid.low_mm[:2]) if ct_grid else ([step_mm] * 2, low_mm[:2])
    )
    fine_mm = np.array([*pixel_mm, np.median(target.top_mm - target.bottom_mm)]).clip(0, _PAD_MM / 2)
    steps_mm = fine_mm * np.maximum(1, np.floor(step_mm / fine_mm + 0.3))
    return Grid.from_bounds(low_mm - (low_mm - [*corner_mm, target.z_mm[0]]) % steps_mm, high_mm, steps_mm)


def _find_voxels(shape: Shape, grid: Grid) -> IntArray:
    """Return the flat indices of the voxels in `shape`, or the voxel nearest to its centre if there are none."""
    voxels = np.flatnonzero(shape.rasterize(grid))
    return voxels if len(voxels) else features.find_nearest_voxels(grid, shape.centre_mm[None])


def _compute_dose_features(
    grid: Grid,
    prescribed_dose: FloatArray,
    body_mask: Mask,
    body: Shape,
    organs: Mapping[str, IntArray],
    sampled_voxels: IntArray,
    gantry_deg: Sequence[float],
) -> FloatArray:
    """Compute the dose features (sampled voxels, 9), with objectives at voxel centres."""
    levels = prescribed_dose.ravel()
    target_voxels = subsample_voxels(np.flatnonzero(levels), _TARGET_SAMPLE_SIZE)
    tissue_voxels = subsample_voxels(
        np.flatnonzero(body_mask & prescribed_dose.any(axis=(1, 2), keepdims=True) & (prescribed_dose == 0)),
        _TISSUE_SAMPLE_SIZE,
    )
    organ_samples = [subsample_voxels(voxels, _ORGAN_SAMPLE_SIZE) for voxels in organs.values()]
    groups = [target_voxels, tissue_voxels, *(voxels[levels[voxels] == 0] for voxels in organ_samples)]
    objective_voxels = np.concatenate(groups)
    box = Grid.from_bounds(np.minimum(body.low_mm, grid.low_mm), np.maximum(body.high_mm, grid.high_mm), 4.0)
    body_grid = Grid(box.x_mm, box.y_mm, grid.z_mm)
    dose_model = ApproximateDoseModel(
        grid.get_points_mm(np.r_[objective_voxels, sampled_voxels]),
        len(target_voxels),
        gantry_deg,
        body_grid,
        body.rasterize(body_grid),
    )
    organ_counts = [
        (len(group), len(sample)) for group, sample in zip(groups[2:], organ_samples, strict=True)
    ]
    return features.compute_dose_features(dose_model, levels[target_voxels], len(tissue_voxels), organ_counts)


def _compute_size_features(grid: Grid, targets: Sequence[Shape], body: Shape) -> list[float]:
    """Compute the sizes of the targets, the body and the voxels, and the body's extent beyond the targets."""
    low_mm = np.min([shape.low_mm for shape in targets], axis=0)
    high_mm = np.max([shape.high_mm for shape in targets], axis=0)
    return [
        np.log(sum(shape.volume_cc for shape in targets)),
        high_mm[2] - low_mm[2],
        *np.arcsinh(np.array([body.high_mm[2] - high_mm[2], low_mm[2] - body.low_mm[2]]) / 10),
        *(body.high_mm - body.low_mm)[:2],
        np.log(body.volume_cc),
        *grid.spacing_mm[1:],
    ]
