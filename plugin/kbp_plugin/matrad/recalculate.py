"""`kbp_recalculate`: the collapsed cone's dose for the beamlets of matRad's `stf`."""

from pathlib import Path
from typing import Any

import numpy as np

from kbp_core.case.matfile.build import build_fraction_dose_cube
from kbp_core.case.matfile.cubes import CubeLayout
from kbp_core.domain.fluence import FluenceMap
from kbp_core.domain.setup import Beams
from kbp_core.dose.collapsed_cone.fluence import create_fluence_maps
from kbp_core.dose.collapsed_cone.superposition import CollapsedCone
from kbp_core.dose.machine import read_machine
from kbp_core.errors import InputError
from kbp_core.geometry.grid import FloatArray, Grid, Image
from kbp_core.matio.storage import open_variables, save_variables
from kbp_core.matio.values import get_array, get_fields, get_items, get_numbers


def recalculate_file(path: Path, machine_path: Path, reply_path: Path) -> None:
    """Read the variables that kbp_recalculate.m saved in `path`, and write `physicalDose` to `reply_path`."""
    with open_variables(path) as variables:
        layout = CubeLayout(tuple(map(get_numbers, get_items(variables["axes_mm"]))))
        if not layout.is_stored_as(grid := layout.grid):
            raise InputError("Invalid ct: expected ct.x, ct.y and ct.z to ascend.")
        density = layout.to_patient_order(get_array(variables["density"])).astype(np.float32, order="C")
        is_contoured = get_array(variables["is_contoured"]).astype(bool)
        dose_grid = Grid.from_bounds(grid.low_mm, grid.high_mm, get_numbers(variables["grid_mm"])[0])
        fluence_maps = _create_maps(list(get_items(variables["beams"])), get_numbers(variables["w"]))
    dose = CollapsedCone(Image(grid, density), read_machine(machine_path), dose_grid).compute_dose(
        fluence_maps
    )
    cube = build_fraction_dose_cube(dose, grid, 1)
    cube[~is_contoured] = 0  # as in matRad
    save_variables(reply_path, {"physicalDose": cube})


def _create_maps(stored_beams: list[Any], weights: FloatArray) -> list[FluenceMap]:
    """Convert each beam with its part of `weights`. The beams may have different isocentres."""
    if not weights.any():
        raise InputError("Invalid weights w: expected at least one above 0.")
    fluence_maps, first_index = [], 0
    for beam in map(get_fields, stored_beams):
        gantry_deg, couch_deg, beamlet_mm = (
            float(get_numbers(beam[name])[0]) for name in ("gantry_deg", "couch_deg", "beamlet_mm")
        )
        positions_mm = get_array(beam["positions_mm"]).astype(float)
        if not np.allclose(positions_mm / beamlet_mm, np.rint(positions_mm / beamlet_mm), rtol=0, atol=1e-3):
            raise InputError(f"Invalid stf: expected ray positions at multiples of {beamlet_mm:g} mm.")
        x_mm, y_mm, z_mm = get_numbers(beam["isocenter_mm"]).tolist()
        beams = Beams((gantry_deg,), (x_mm, y_mm, z_mm), beamlet_mm, couch_deg=(couch_deg,))
        beam_weights = weights[first_index : first_index + len(positions_mm)]
        fluence_maps += create_fluence_maps(
            beams, np.zeros(len(positions_mm), int), positions_mm, beam_weights
        )
        first_index += len(positions_mm)
    return fluence_maps
