from dataclasses import replace

import numpy as np

from kbp_core.delivery.arcs import ArcApertures
from kbp_core.delivery.dose import create_delivery, delivered_dose
from kbp_core.delivery.fast_dose import FastDoseModel
from kbp_core.delivery.fields import FieldLayout
from kbp_core.delivery.problem import ApertureProblem, ReferenceDose
from kbp_core.domain.machine_limits import MachineLimits
from kbp_core.dose.machine import load_bundled_machine
from kbp_core.geometry.grid import Image
from tests.support.water_phantom import make_phantom


def test_the_estimate_of_a_change_in_lung_follows_the_collapsed_cone():
    setup, machine, limits = make_phantom(grid_mm=6, inserts=False), load_bundled_machine(), MachineLimits()
    setup = replace(setup, ct=Image(setup.ct.grid, np.minimum(setup.ct.values, -740)))
    angles_deg = np.array([(deg, 30, 0) for deg in range(0, 41, 4)], float)
    layout = FieldLayout(setup, limits, angles_deg, "HFS", machine.sad_mm)
    apertures = ArcApertures(layout, [len(angles_deg)])
    apertures.weights = 5 * apertures.weights

    def compute_reference():
        delivery = create_delivery(apertures.build_beams(), setup, limits, machine, "HFS")
        dose = delivered_dose(delivery, setup, algorithm="collapsed-cone")
        return ReferenceDose(apertures.compute_fluence(), dose.values)

    before = compute_reference()
    apertures.positions_mm[:, 1] += 3
    after = compute_reference()
    voxels = setup.voxels("ptv")
    errors = []
    for transports_electrons in (True, False):
        problem = ApertureProblem(
            FastDoseModel(layout, machine, transports_electrons=transports_electrons), setup
        )
        error_gy = problem.estimate_dose(after.fluence, before) - after.dose_gy
        errors.append(
            np.linalg.norm(error_gy.take(voxels))
            / np.linalg.norm((after.dose_gy - before.dose_gy).take(voxels))
        )
    assert errors[0] < 0.25
    assert errors[0] < 0.7 * errors[1]
