"""Features of sample points, common to all versions of the DVH model. Stored models depend on every constant."""

from collections.abc import Mapping, Sequence

import numpy as np

from kbp_core.geometry.grid import FloatArray, Grid, IntArray
from kbp_core.learn.approximate_dose import ApproximateDoseModel, create_blur_matrix

MAX_DISTANCE_MM = 30.0
# For each approximate dose: the weights of an organ's and of other tissue's mean squared dose. Targets have 1.
_SPARING_WEIGHTS = ((0.0, 0.01), (0.0006, 0.01), (0.006, 0.02))


def interpolate_volume(grid: Grid, volume: FloatArray, positions_mm: FloatArray) -> FloatArray:
    """Interpolate `volume`, on the evenly spaced `grid`, trilinearly at `positions_mm` (n, 3)."""
    from scipy.ndimage import map_coordinates

    indices = ((positions_mm - grid.low_mm) / grid.spacing_mm).T[::-1]
    return np.asarray(map_coordinates(volume.reshape(grid.shape), indices, order=1, mode="nearest"))


def find_nearest_voxels(grid: Grid, positions_mm: FloatArray) -> IntArray:
    """Return the flat index of the voxel nearest to each of `positions_mm` (..., 3)."""
    x, y, z = np.moveaxis(np.rint((positions_mm - grid.low_mm) / grid.spacing_mm).astype(int), -1, 0)
    return np.asarray(np.ravel_multi_index((z, y, x), grid.shape, mode="clip"))


def compute_dose_features(
    dose_model: ApproximateDoseModel,
    target_doses: FloatArray,
    tissue_count: int,
    organ_counts: Sequence[tuple[int, int]],
) -> FloatArray:
    """Compute (points, 9): the open-field dose, three doses with increasing sparing, and beam statistics.

    The points of `dose_model` are those of the targets, which have `target_doses`, of other tissue, of each
    organ, and last those to describe. `organ_counts` has each organ's point count without and with the points
    inside targets.
    """
    group_sizes = [len(target_doses), tissue_count, *(count for count, _ in organ_counts)]
    min_doses = np.pad(target_doses.astype(np.float32), (0, sum(group_sizes[1:])))
    max_doses = min_doses + np.float32(0.02) * (min_doses > 0)
    open_fluence = dose_model.open_fluence
    fluence = open_fluence / dose_model.compute_dose(open_fluence, len(target_doses)).mean()
    doses = [dose_model.compute_dose(fluence)]
    for organ_weight, tissue_weight in _SPARING_WEIGHTS:
        group_weights = [
            1 / len(target_doses),
            tissue_weight / max(tissue_count, 1),
            *(organ_weight / count for _, count in organ_counts),
        ]
        fluence = dose_model.optimise_fluence(
            min_doses, max_doses, np.repeat(group_weights, group_sizes), fluence
        )
        doses.append(dose_model.compute_dose(fluence))
    beam_doses, depth_mm = dose_model.compute_beam_doses(open_fluence), dose_model.depth_mm
    beam_features = [
        beam_doses.min(axis=1),
        beam_doses.max(axis=1),
        beam_doses.std(axis=1),
        np.log(depth_mm.min(axis=1)),
        depth_mm.mean(axis=1),
    ]
    return np.column_stack([*doses, *beam_features])[len(min_doses) :]


def compute_distance_features(
    skin_mm: FloatArray, distances_mm: Mapping[str, FloatArray], levels: Mapping[str, float]
) -> FloatArray:
    """Compress the points' distances to the skin and to each target, since the first millimetres matter most."""
    target_distances_mm = [
        distances_mm.get(role, np.full(len(skin_mm), MAX_DISTANCE_MM)) for role in sorted(levels)
    ]
    dose_falloffs = [
        np.max(
            [
                levels[role] * np.exp(-distance_mm.clip(0) / length_mm)
                for role, distance_mm in distances_mm.items()
            ],
            axis=0,
        )
        for length_mm in (6, 20)
    ]
    return np.column_stack(
        [
            np.arcsinh(
                np.column_stack([skin_mm, np.min(target_distances_mm, axis=0), *target_distances_mm]) / 4
            ),
            *dose_falloffs,
        ]
    )


def _blur_volume(grid: Grid, values: FloatArray, sigma_mm: float) -> tuple[FloatArray, FloatArray]:
    """Return `values` blurred in three dimensions and blurred within each slice, both flattened."""
    x, y, z = (create_blur_matrix(axis, axis, sigma_mm) for axis in grid.axes_mm)
    in_plane = y @ (values.reshape(-1, len(x)) @ x).reshape(grid.shape)
    return (z @ in_plane.reshape(len(z), -1)).ravel(), in_plane.ravel()


def compute_neighbourhood_features(
    grid: Grid,
    positions_mm: FloatArray,
    prescribed_dose: FloatArray,
    *,
    target: FloatArray,
    body: FloatArray,
    organ: FloatArray,
) -> FloatArray:
    """Compute local averages at several scales. `target`, `body` and `organ` are each voxel's volume fractions."""
    volumes = [prescribed_dose, organ]
    for sigma_mm in (3, 7, 16, 40):
        volumes += _blur_volume(grid, prescribed_dose, sigma_mm)
    for fractions, sigmas_mm in ((target, (3, 7, 16)), (body, (4, 10)), (organ * (1 - target), (3, 6, 16))):
        volumes += [_blur_volume(grid, fractions, sigma_mm)[0] for sigma_mm in sigmas_mm]
    return np.column_stack([interpolate_volume(grid, volume, positions_mm) for volume in volumes])


def compute_direction_features(
    grid: Grid, positions_mm: FloatArray, prescribed_dose: FloatArray
) -> FloatArray:
    """Compute the directions in which targets lie. x is mirrored, so that left and right share training data."""
    centre_mm = (
        np.array([prescribed_dose.sum(axis=(0, 1)) @ grid.x_mm, prescribed_dose.sum(axis=(0, 2)) @ grid.y_mm])
        / prescribed_dose.sum()
    )
    x_mm, y_mm = (positions_mm[:, :2] - centre_mm).T
    side = np.where(x_mm > 0, 1, -1)
    mirror = np.column_stack([side, np.ones((len(side), 2))])[:, None]
    columns = [np.abs(x_mm), y_mm, side]
    for sigma_mm, offset_mm in ((10, 24), (4, 9)):
        blurred_dose = _blur_volume(grid, prescribed_dose, sigma_mm)[0]
        offset_doses = blurred_dose[
            find_nearest_voxels(
                grid, positions_mm[:, None] + offset_mm * mirror * np.r_[np.eye(3), -np.eye(3)]
            )
        ]
        columns += [offset_doses, side * (offset_doses[:, 0] - offset_doses[:, 3])]
    ray_doses = blurred_dose[_find_ray_voxels(grid, positions_mm, side)]
    ray_maxima = ray_doses.max(axis=2)
    pair_maxima = np.maximum(ray_maxima[:, :6], ray_maxima[:, 6:])
    pair_minima = np.minimum(ray_maxima[:, :6], ray_maxima[:, 6:])
    enclosure = [
        pair_maxima.mean(axis=1),
        pair_maxima.min(axis=1),
        pair_minima.mean(axis=1),
        pair_minima.max(axis=1),
    ]
    return np.column_stack([*columns, np.sqrt(ray_doses.mean(axis=2)), *enclosure])


def _find_ray_voxels(grid: Grid, positions_mm: FloatArray, side: IntArray) -> IntArray:
    """Return the flat voxel indices (positions, rays, steps) along 12 axial rays, mirrored in x by `side`."""
    angles, steps_mm = np.arange(12)[:, None] * np.pi / 6, np.arange(4, 100, 6)
    offsets_mm = side[:, None, None] * (np.sin(angles) * steps_mm), np.cos(angles) * steps_mm, np.zeros(1)
    x, y, z = (
        np.rint((positions_mm[:, axis, None, None] + offset_mm - grid.low_mm[axis]) / grid.spacing_mm[axis])
        .astype(np.int32)
        .clip(0, len(grid.axes_mm[axis]) - 1)
        for axis, offset_mm in enumerate(offsets_mm)
    )
    return np.asarray((z * grid.shape[1] + y) * grid.shape[2] + x)


def compute_axial_features(
    grid: Grid, z_mm: FloatArray, prescribed_dose: FloatArray, z_ranges_mm: Sequence[Sequence[float]]
) -> FloatArray:
    """Compute the amount of target in each point's slice, and its distance past both ends of each z range."""
    slice_sums, columns = prescribed_dose.sum(axis=(1, 2)), []
    for sigma_mm in (2, 8):
        blur = create_blur_matrix(z_mm, grid.z_mm, sigma_mm)
        columns += [np.sqrt(blur @ slice_sums) * grid.spacing_mm[0], blur @ prescribed_dose.max(axis=(1, 2))]
    beyond_mm = np.concatenate([[z_mm - high_mm, low_mm - z_mm] for low_mm, high_mm in z_ranges_mm])
    return np.column_stack([*columns, *np.arcsinh(beyond_mm.clip(-60, 60) / 5)])


def compute_organ_proximity(positions_mm: FloatArray, organ_points_mm: FloatArray | None) -> FloatArray:
    """Return exp(-distance / 20 mm) from each position to the organ, or 0 if `organ_points_mm` is None."""
    if organ_points_mm is None:
        return np.zeros(len(positions_mm))
    squared_distances = (positions_mm**2).sum(axis=1) + (
        (organ_points_mm**2).sum(axis=1) - 2 * positions_mm @ organ_points_mm.T
    ).min(axis=1)
    return np.exp(-np.sqrt(squared_distances.clip(0)) / 20)
