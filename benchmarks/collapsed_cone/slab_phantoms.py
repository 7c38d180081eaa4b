"""Slab phantoms at SSD 900 mm, and their central-axis dose by Monte Carlo and by the collapsed cone."""

import numpy as np

from benchmarks.collapsed_cone.monte_carlo import simulate_batches
from kbp_core.domain.fluence import FluenceMap
from kbp_core.domain.orientation import compute_beam_axes
from kbp_core.dose.collapsed_cone.superposition import CollapsedCone
from kbp_core.dose.machine import load_bundled_machine
from kbp_core.geometry.grid import Grid, Image

DEPTH_EDGES_MM = np.arange(0.0, 211, 15)
HALF_WIDTH_MM = 105.0
ISOCENTER_MM = np.array([0.0, 100.0, 0.0])
# First depth (mm), last depth (mm) and relative electron density of the insert in water.
SLABS = {"water": (0, 0, 1.0), "lung": (45, 135, 0.26), "bone": (45, 90, 1.7), "air": (45, 75, 0.001)}
# Field side (mm) to the half width of the scored central square (mm).
SCORED_HALF_WIDTH_MM = {20: 6.0, 50: 15.0, 100: 33.0}


def get_slab_density(slab, depths_mm):
    first_mm, last_mm, density = SLABS[slab]
    return np.where((depths_mm > first_mm) & (depths_mm < last_mm), density, 1.0)


def create_square_field(side_mm, isocenter_mm=ISOCENTER_MM):
    edges_mm = np.array([-side_mm / 2, side_mm / 2])
    return FluenceMap(compute_beam_axes(0), isocenter_mm, edges_mm, edges_mm, np.ones((1, 1)))


def simulate_slab(slab, side_mm, batch_count, cache_directory):
    """Return the dose in the central square, (batches, depth bins)."""
    half_mm = SCORED_HALF_WIDTH_MM[side_mm]
    lateral_mm = np.array([-HALF_WIDTH_MM, -half_mm, half_mm, HALF_WIDTH_MM])
    density = np.ones((3, 1, 3)) * get_slab_density(slab, DEPTH_EDGES_MM[:-1] + 1)[:, None]
    doses, _ = simulate_batches(
        (lateral_mm, DEPTH_EDGES_MM, lateral_mm),
        density,
        [create_square_field(side_mm)],
        sad_mm=1000.0,
        photon_count=250_000,
        batch_count=batch_count,
        cache_directory=cache_directory,
    )
    return doses[:, 1, :, 1]


def compute_slab_dose(slab, side_mm):
    """Return the collapsed cone's dose in the central square, (depth bins,)."""
    lateral_mm = np.arange(-HALF_WIDTH_MM + 1.5, HALF_WIDTH_MM, 3)
    grid = Grid(lateral_mm, np.arange(1.5, DEPTH_EDGES_MM[-1], 3), lateral_mm)
    density = np.ones(grid.shape, np.float32) * get_slab_density(slab, grid.y_mm)[:, None]
    dose = CollapsedCone(Image(grid, density), load_bundled_machine(), grid).compute_dose(
        [create_square_field(side_mm)]
    )
    scored = np.abs(lateral_mm) < SCORED_HALF_WIDTH_MM[side_mm]
    return (
        dose.values[scored][:, :, scored].mean(axis=(0, 2)).reshape(len(DEPTH_EDGES_MM) - 1, -1).mean(axis=1)
    )
