"""Read what the benchmarks need from an exported plan. Only this module uses planning's interfaces."""

from dataclasses import dataclass, replace

import numpy as np

import kbp_plugin as kbp
from kbp_core.case.read import read_case
from kbp_core.delivery.dose import compute_fluence_maps
from kbp_core.domain.materials import Materials
from kbp_core.domain.objectives import Objective
from kbp_core.domain.setup import Setup
from kbp_core.dose.machine import load_bundled_machine
from kbp_core.dose.pencil_beam.map_dose import PencilBeamMapCalculator
from kbp_core.planning.recalculate import read_exported_plan


@dataclass(frozen=True)
class BenchmarkPlan:
    setup: Setup
    fluence_maps: list
    pencil_beam_gy: np.ndarray
    masks: dict  # of the tumour, the PTV and the lungs without the tumour, on the dose grid


def read_plan(directory, *, in_water=False):
    """Return the plan in `directory`, with fluences from its RTPLAN. `in_water` fills the body with water."""
    case = read_case(directory / "dicom")
    export = read_exported_plan(case)
    patient, delivery = kbp.load(case, **export.resolve_options({})), export.delivery
    roles = {"tumor": "gtv" if "gtv" in patient.structures else "itv", "ptv": "ptv", "lungs": "lungs"}
    objectives = [
        Objective(role, "MeanDose", 1, 0) for role in (*patient.protocol.structures.targets, *roles.values())
    ]
    setup = patient.build_setup([0], objectives)
    if in_water:
        setup = replace(setup, density_table=((-1000.0, 1.0), (3000.0, 1.0)), materials=Materials())

    masks = {name: np.zeros(setup.dose_grid.shape, bool) for name in roles}
    for name, role in roles.items():
        masks[name].flat[setup.voxels(role)] = True
    masks["lungs"] &= ~masks["tumor"]
    fluence_maps = compute_fluence_maps(delivery, load_bundled_machine())
    pencil_beam = PencilBeamMapCalculator(setup, load_bundled_machine())
    return BenchmarkPlan(setup, fluence_maps, pencil_beam.compute_dose(fluence_maps).values, masks)
