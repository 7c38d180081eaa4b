"""Cones and cylinders at any orientation in linear dose gradients, with DVH values from their exact geometry.

The sizes and the gradient follow Nelms et al. (2015): 24 mm solids, 1 Gy/mm, and 4 Gy at the coldest point.
"""

import itertools

import numpy as np
from scipy.spatial import ConvexHull
from scipy.spatial.transform import Rotation
from scipy.stats import qmc

from kbp_core.evaluation.dvh import compute_dvh
from kbp_core.geometry.grid import Grid, Image
from kbp_core.geometry.shape import Shape
from tests.support.shapes import make_circle

RADIUS_MM = 12.0
METRICS = ("volume_cc", "mean_gy", "d99_gy", "d95_gy", "d5_gy", "d1_gy")
_GRID = Grid.from_bounds(np.full(3, -30.0), np.full(3, 30.0), 3)
_UNIT_POINTS = qmc.Sobol(3, rng=0).random_base2(16)


def build_solid(name, rotation):
    """Return the edges (n, 2, 3) of a fine polyhedron, uniform points in the solid, and its volume in cc."""
    ring_mm, is_cone = make_circle(0, 0, RADIUS_MM, 120), name == "cone"
    base_mm, top_mm = (np.c_[ring_mm * scale, np.full(120, z)] for scale, z in ((1, -12), (not is_cone, 12)))
    pairs = ((base_mm, top_mm), *((ring, np.roll(ring, 1, axis=0)) for ring in (base_mm, top_mm)))
    edges_mm = np.concatenate([np.stack(pair, axis=1) for pair in pairs])
    u, v, w = _UNIT_POINTS.T
    depth = np.cbrt(u) if is_cone else u
    r_mm = RADIUS_MM * np.sqrt(v) * (depth if is_cone else 1)
    points_mm = np.c_[r_mm * np.cos(2 * np.pi * w), r_mm * np.sin(2 * np.pi * w), 12 - 24 * depth]
    matrix = rotation.as_matrix().T
    return edges_mm @ matrix, points_mm @ matrix, np.pi * RADIUS_MM**2 * 24 / (3000 if is_cone else 1000)


def contour_solid(edges_mm, slices_mm):
    contours = []
    for z_mm in slices_mm + 1e-7:
        start, end = edges_mm[(edges_mm[:, 0, 2] - z_mm) * (edges_mm[:, 1, 2] - z_mm) < 0].transpose(1, 0, 2)
        cuts_mm = (start + (end - start) * ((z_mm - start[:, 2]) / (end - start)[:, 2])[:, None])[:, :2]
        has_area = len(cuts_mm) > 2 and np.linalg.svd(cuts_mm - cuts_mm.mean(axis=0))[1][1] > 1e-2
        contours.append([cuts_mm[ConvexHull(cuts_mm).vertices]] if has_area else [])
    return Shape.from_slices(slices_mm, contours)


def compute_errors(name, rotation, step_mm, offset):
    """Return the relative errors (2, METRICS) in gradients along y and z. `offset` is in slices."""
    edges_mm, points_mm, volume_cc = build_solid(name, rotation)
    shape = contour_solid(edges_mm, step_mm * (np.arange(-25, 26) + offset))
    grid_points_mm, errors = _GRID.get_points_mm(np.arange(np.prod(_GRID.shape))), []
    for axis in (1, 2):
        offset_gy = 4 - edges_mm[..., axis].min()
        dvh = compute_dvh(shape, Image(_GRID, (grid_points_mm[:, axis] + offset_gy).reshape(_GRID.shape)))
        doses_gy = points_mm[:, axis] + offset_gy
        expected = [volume_cc, doses_gy.mean(), *np.percentile(doses_gy, [1, 5, 95, 99])]
        errors.append(np.array([shape.volume_cc, *map(dvh.metric, METRICS[1:])]) / expected - 1)
    return np.array(errors)


def iter_setups(orientation, count=3, seed=0):
    """Yield `compute_errors`' arguments for solids that are "upright", "lying" or at "random" orientations."""
    rng = np.random.default_rng(seed)
    for name, step_mm, index in itertools.product(("cylinder", "cone"), (1.0, 2.0, 3.0), range(count)):
        if orientation == "upright":  # contours do not locate a flat end, so it lies midway between slices
            yield name, Rotation.from_euler("x", 180 * index, degrees=True), step_mm, 0.5
        elif orientation == "lying":
            yield name, Rotation.from_euler("xz", [90, 90 * index], degrees=True), step_mm, index / count
        else:
            yield name, Rotation.random(rng=rng), step_mm, rng.random()
