"""The features of the DVH model. They depend on contours and beams, never on a dose, a CT or a voxel grid.

Stored models depend on every constant here. A change needs a new `DvhModel.version`, with the old one kept.
"""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Final, NamedTuple

import numpy as np

from kbp_core.geometry.grid import FloatArray, Grid, IntArray
from kbp_core.geometry.shape import Shape
from kbp_core.learn import dvh_point_features as features
from kbp_core.learn.approximate_dose import ApproximateDoseModel
from kbp_core.learn.dvh_sampling import SampledAnatomy

FEATURE_VERSION: Final = 2
TRAINING_POINT_COUNT, PREDICTION_POINT_COUNT = 256, 1536
"""Points per structure. Training averages sampling noise over cases, whereas one prediction needs more points."""

IN_BODY_COLUMN, APPROXIMATE_DOSE_COLUMNS, BASE_DOSE_COLUMN = 0, (2, 3, 4), 3
"""Feature columns: 0 for a point in air; the three optimised approximate doses; the middle one of those."""

_STRUCTURE_SAMPLE_SIZE, _ORGAN_SAMPLE_SIZE, _TISSUE_SAMPLE_SIZE = 5000, 1500, 6000
_BODY_STEP_MM = 4.0


class AnatomyFeatures(NamedTuple):
    """The features of one patient.

    Attributes
    ----------
    point_features
        (roles, points, features), for sample points in each structure.
    structure_features
        (roles, features). The first column is the logarithm of the volume in cc.
    """

    roles: tuple[str, ...]
    point_features: FloatArray
    structure_features: FloatArray


def _compute_quantile_edges(point_count: int) -> FloatArray:
    return (1 - np.cos(np.linspace(0, np.pi, point_count + 1))) / 2


def compute_volume_fractions(point_count: int) -> FloatArray:
    """Return the volume fraction that each point represents. Points are denser at the highest and lowest doses."""
    return np.diff(_compute_quantile_edges(point_count))


def select_quantile_points(doses: FloatArray, point_count: int) -> IntArray:
    """Return the indices of `point_count` of `doses`, ascending in dose, that have those volume fractions."""
    edges = _compute_quantile_edges(point_count)
    return np.argsort(doses, kind="stable")[((edges[1:] + edges[:-1]) / 2 * len(doses)).astype(int)]


def compute_anatomy_features(
    shapes: Mapping[str, Shape],
    body: Shape,
    *,
    roles: Sequence[str],
    levels: Mapping[str, float],
    gantry_deg: Sequence[float],
    point_count: int = PREDICTION_POINT_COUNT,
) -> tuple[AnatomyFeatures, FloatArray]:
    """Compute the features of a patient's structures.

    Parameters
    ----------
    shapes
        The structures by role. At least one must be in `levels`.
    body
        The external contour.
    roles
        All roles of the model, in feature order.
    levels
        Each target's dose as a fraction of the prescription.
    gantry_deg
        The beam angles.
    point_count
        The number of points that describe each structure.

    Returns
    -------
    tuple[AnatomyFeatures, FloatArray]
        The features, and the positions (shapes, `point_count`, 3) of their points in mm.
    """
    anatomy = SampledAnatomy(shapes, body, levels)
    grid = anatomy.grid
    samples_mm = [anatomy.sample_points(anatomy.occupancies[role], _STRUCTURE_SAMPLE_SIZE) for role in shapes]
    dose_features = _compute_dose_features(anatomy, np.concatenate(samples_mm), gantry_deg)
    selected = np.concatenate(
        [
            start + select_quantile_points(dose_features[start:stop, BASE_DOSE_COLUMN - 1], point_count)
            for start, stop in pairwise(np.cumsum([0, *map(len, samples_mm)]))
        ]
    )
    positions_mm = np.concatenate(samples_mm)[selected]
    z_mm, in_body = positions_mm[:, 2], features.interpolate_volume(grid, anatomy.body, positions_mm)
    target_z_mm = np.quantile(anatomy.target_points_mm[:, 2], [0.002, 0.998]).tolist()
    distances_mm = {role: anatomy.compute_distances_mm(role, positions_mm) for role in anatomy.levels}
    organ_points_mm = {role: anatomy.sample_points(anatomy.occupancies[role], 200) for role in anatomy.organs}
    columns = [
        (in_body > 0) | (z_mm < target_z_mm[0]) | (z_mm > target_z_mm[1]),
        dose_features[selected],
        features.compute_distance_features(3 - 6 * in_body, distances_mm, levels),
        features.compute_neighbourhood_features(
            grid,
            positions_mm,
            anatomy.prescribed_dose,
            target=anatomy.target,
            body=anatomy.body,
            organ=anatomy.compute_union(anatomy.organs),
        ),
        features.compute_direction_features(grid, positions_mm, anatomy.prescribed_dose),
        features.compute_axial_features(grid, z_mm, anatomy.prescribed_dose, [target_z_mm]),
        *(
            features.compute_organ_proximity(positions_mm, organ_points_mm.get(role))
            for role in roles
            if role not in levels
        ),
    ]
    points = np.column_stack(columns).reshape(len(shapes), point_count, -1).astype(np.float16)
    case_features = [
        np.log(anatomy.target_volume_mm3 / 1000),
        *anatomy.target_points_mm.std(axis=0),
        *(np.log1p(shapes[role].slab_volume_cc) if role in shapes else 0 for role in roles),
    ]
    structure_features = [
        [np.log(shape.volume_cc), *np.log1p(sample_mm.std(axis=0)), *case_features]
        for shape, sample_mm in zip(shapes.values(), samples_mm, strict=True)
    ]
    return AnatomyFeatures(tuple(shapes), points, np.array(structure_features)), positions_mm.reshape(
        -1, point_count, 3
    )


def _compute_dose_features(
    anatomy: SampledAnatomy, positions_mm: FloatArray, gantry_deg: Sequence[float]
) -> FloatArray:
    """Compute the dose features (positions, 9), with objectives at sample points."""
    grid, target_points_mm, origin_mm = anatomy.grid, anatomy.target_points_mm, anatomy.origin_mm
    target_doses = np.full(len(target_points_mm), min(anatomy.levels.values()))
    for index, level in list(enumerate(anatomy.levels.values()))[1:]:
        occupancy = anatomy.compute_union(list(anatomy.levels)[index:])
        target_doses[features.interpolate_volume(grid, occupancy, target_points_mm) > 0.5] = level
    tissue = np.minimum(anatomy.body, 1 - anatomy.target) * anatomy.target_slice_fractions[:, None, None]
    groups_mm, organ_counts = [target_points_mm, anatomy.sample_points(tissue, _TISSUE_SAMPLE_SIZE)], []
    for role in anatomy.organs:
        points_mm = anatomy.sample_points(anatomy.occupancies[role], _ORGAN_SAMPLE_SIZE)
        groups_mm.append(points_mm[features.interpolate_volume(grid, anatomy.target, points_mm) < 0.5])
        organ_counts.append((len(groups_mm[-1]), len(points_mm)))
    body_grid, body = anatomy.compute_whole_body(_BODY_STEP_MM)
    dose_model = ApproximateDoseModel(
        np.concatenate([*groups_mm, positions_mm]) - origin_mm,
        len(target_points_mm),
        gantry_deg,
        Grid(*(axis - centre for axis, centre in zip(body_grid.axes_mm, origin_mm, strict=True))),
        body,
        anatomy.target_volume_mm3 / len(target_points_mm),
    )
    return features.compute_dose_features(dose_model, target_doses, len(groups_mm[1]), organ_counts)
