"""In water: the collapsed cone against the pencil beam, and both beside a TrueBeam's published data.

python -m benchmarks.collapsed_cone.compare_water [--machine FILE] [PLAN_DIRECTORY ...]
"""

import argparse
from pathlib import Path

import numpy as np

from benchmarks.collapsed_cone.exported_plan import read_plan
from benchmarks.dose_vs_matrad import compute_gamma_pass_pct
from kbp_core.domain.case import Structure
from kbp_core.domain.objectives import Objective
from kbp_core.domain.prescription import Prescription
from kbp_core.domain.setup import Beams, Setup
from kbp_core.dose.collapsed_cone.algorithm import SetupCollapsedCone
from kbp_core.dose.collapsed_cone.fluence import create_fluence_maps
from kbp_core.dose.machine import load_bundled_machine, read_machine
from kbp_core.dose.pencil_beam.influence import PencilBeamInfluence
from kbp_core.geometry.grid import Grid, Image
from kbp_core.geometry.shape import Shape

GRID_MM = 3.0
# Varian's representative 6 MV data. Depth doses: SSD 100 cm, at 5, 10, 20 and 30 cm. Output: SSD 95 cm, at 5 cm.
TRUEBEAM_DEPTH_DOSE_PCT = {
    30: (82.6, 60.4, 32.4, 18.0),
    60: (84.7, 63.6, 35.2, 19.9),
    100: (86.1, 66.4, 38.1, 22.0),
    200: (87.3, 69.5, 42.4, 25.5),
}
TRUEBEAM_OUTPUT = {30: 0.880, 50: 0.928, 100: 1.0, 200: 1.067}
DEPTHS_MM = np.arange(1.5, 360, GRID_MM)


def compute_square_field(machine, side_mm, isocenter_depth_mm):
    """Return the collapsed cone's and the pencil beam's dose (z, y, x) in a water tank."""
    lateral_mm = np.arange(-55, 56) * GRID_MM
    grid = Grid(lateral_mm, np.r_[-1.5, DEPTHS_MM], lateral_mm)
    z, y, x = np.meshgrid(*grid.axes_mm[::-1], indexing="ij", sparse=True)
    masks = {"body": (y > 0) & (abs(x) < 163) & (abs(z) < 163), "ptv": x**2 + (y - 100) ** 2 + z**2 < 20**2}
    beams = Beams((0.0,), (0.0, isocenter_depth_mm, 0.0), 5.0)
    setup = Setup(
        ct=Image(grid, np.where(masks["body"], 0, -1000)),
        density_table=((-1000.0, 0.001), (0.0, 1.0)),
        structures={role: Structure(role, Shape.from_mask(grid, mask)) for role, mask in masks.items()},
        targets=("ptv",),
        prescription=Prescription(2, 1),
        beams=beams,
        grid_mm=GRID_MM,
        objectives=(Objective("ptv", "MeanDose", 1, 0),),
    )
    reach = round(side_mm / 10)
    indices = np.indices((2 * reach + 1,) * 2).reshape(2, -1).T - reach
    fluence = np.where(np.abs(indices) == reach, 0.5, 1).prod(axis=1)  # the field's edge halves a beamlet
    influence = PencilBeamInfluence(setup, machine, beamlet_indices=indices)
    fluence_maps = create_fluence_maps(
        beams, influence.beamlet_beams, influence.beamlet_positions_mm, fluence
    )
    return SetupCollapsedCone(setup, machine).compute_dose(fluence_maps).values, influence.dose(
        fluence
    ).values


def format_values(values, digits=1):
    return ", ".join(f"{value:.{digits}f}" for value in values)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directories", type=Path, nargs="*", help="plans for the bundled machine")
    parser.add_argument("--machine", type=Path)
    arguments = parser.parse_args()
    machine = read_machine(arguments.machine) if arguments.machine else load_bundled_machine()
    print("| Field (mm) | Collapsed cone | Pencil beam | TrueBeam | Gamma 2 %/2 mm |\n|---|---|---|---|---|")
    for side_mm, expected_pct in TRUEBEAM_DEPTH_DOSE_PCT.items():
        doses = compute_square_field(machine, side_mm, 0.0)
        curves = [100 * dose[55, 1:, 55] / dose[55, :, 55].max() for dose in doses]
        cells = [format_values(np.interp([50, 100, 200, 300], DEPTHS_MM, curve)) for curve in curves]
        # The pencil beam cuts off the scatter of wider fields, and a search over that many failures takes minutes.
        gamma_pct = compute_gamma_pass_pct(*doses[::-1], GRID_MM, pct=2, mm=2) if side_mm <= 100 else np.nan
        print(
            f"| {side_mm} | {' | '.join(cells)} | {format_values(expected_pct)} | {gamma_pct:.1f} |",
            flush=True,
        )
    outputs = np.array(
        [
            [
                np.interp(50, DEPTHS_MM, dose[55, 1:, 55])
                for dose in compute_square_field(machine, side_mm, 50.0)
            ]
            for side_mm in TRUEBEAM_OUTPUT
        ]
    )
    for name, values in zip(("Collapsed cone", "Pencil beam"), (outputs / outputs[2]).T, strict=True):
        print(f"Output factors, {name}: {format_values(values, 3)}")
    print(f"Output factors, TrueBeam: {format_values(TRUEBEAM_OUTPUT.values(), 3)}")
    print(f"Collapsed cone over pencil beam, 100 mm field at 50 mm: {outputs[2, 0] / outputs[2, 1]:.4f}")
    for directory in arguments.directories:
        plan = read_plan(directory, in_water=True)
        dose = SetupCollapsedCone(plan.setup, load_bundled_machine()).compute_dose(plan.fluence_maps).values
        gamma_pct = compute_gamma_pass_pct(plan.pencil_beam_gy, dose, plan.setup.grid_mm, pct=2, mm=2)
        ratio = dose[plan.masks["ptv"]].mean() / plan.pencil_beam_gy[plan.masks["ptv"]].mean()
        print(
            f"{directory.name} in water: gamma {gamma_pct:.1f} %, PTV mean {100 * (ratio - 1):+.1f} %",
            flush=True,
        )


if __name__ == "__main__":
    main()
