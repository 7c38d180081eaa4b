"""A small water box with a round target, and optionally a lung and a bone."""

import numpy as np

from kbp_core.domain.case import Structure
from kbp_core.domain.objectives import Objective
from kbp_core.domain.prescription import Prescription
from kbp_core.domain.setup import Beams, Setup
from kbp_core.geometry.grid import Grid, Image
from kbp_core.geometry.shape import Shape

DENSITY_TABLE = ((-1000.0, 0.001), (0.0, 1.0), (3000.0, 2.5))
OBJECTIVES = (
    Objective("ptv", "SquaredDeviation", 800, 60),
    Objective("ptv", "SquaredUnderdosing", 3000, 59),
    Objective("ptv", "MinDVH", 500, 62, 99),
    Objective("organ", "MeanDose", 2, 0),
    Objective("organ", "MaxDVH", 50, 10, 20),
    Objective("body", "SquaredOverdosing", 100, 30),
)


def make_phantom(
    *, gantry_deg=(0, 110, 235), beamlet_mm=10.0, grid_mm=5.0, inserts=True, objectives=OBJECTIVES
):
    grid = Grid(np.arange(-110, 111, 2.5), np.arange(-90, 91, 2.5), np.arange(-60.0, 61, 3))
    z, y, x = np.meshgrid(*grid.axes_mm[::-1], indexing="ij")
    masks = {
        "body": (abs(x) <= 100) & (abs(y) <= 80),
        "ptv": (x - 8) ** 2 + (y + 4) ** 2 + (z - 2) ** 2 < 23**2,
        "organ": ((x - 8) ** 2 + (y - 30) ** 2 < 15**2) & (abs(z) < 40),
    }
    hu = np.where(masks["body"], 0, -1000).astype(np.int16)
    hu[(abs(x) < 50) & (y == -87.5)] = 2000  # outside the body, which matRad treats as air
    if inserts:
        hu[(x - 60) ** 2 + (y - 15) ** 2 + (z / 2) ** 2 < 25**2] = -750
        hu[(abs(x + 5) < 15) & (abs(y + 50) < 8) & (z > -10)] = 900
    return Setup(
        ct=Image(grid, hu),
        density_table=DENSITY_TABLE,
        structures={role: Structure(role, Shape.from_mask(grid, mask)) for role, mask in masks.items()},
        targets=("ptv",),
        prescription=Prescription(60, 30),
        beams=Beams(gantry_deg, (7.0, -3.0, 1.0), beamlet_mm),
        grid_mm=grid_mm,
        objectives=objectives,
    )


def make_irregular_fluence(count):
    """Return `count` irregular weights from 10 to 50, so that a wrong beamlet order changes the dose."""
    return 10 + 40 * (np.arange(count) ** 2 * 0.6180339887 % 1)
