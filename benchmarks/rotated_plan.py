"""Export the plan that `rtplan_monte_carlo` checks: arcs with a rotated collimator and couch, on an oblique target.

    python -m benchmarks.rotated_plan DIRECTORY

Two further RTDOSE files hold the dose with the sign of the collimator's angle, and of the couch's, reversed.
They show whether the comparison would notice such a fault.
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

import kbp_plugin as kbp
from kbp_core.case.dicom.export import write_plan_dose
from kbp_core.case.read import read_case
from kbp_core.delivery.dose import delivered_dose
from kbp_core.simulate.solids import create_case, create_ellipsoid, create_loft


def create_phantom():
    """Return a water cylinder with an elongated target, which is small so that Monte Carlo converges quickly."""
    body = create_loft((-66, 0, 0, 70, 60), (66, 0, 0, 70, 60))
    target = create_ellipsoid(
        (8, -5, 0), (27, 11, 11), Rotation.from_euler("yz", (40, 30), degrees=True).as_matrix()
    )
    organs = [("Body", "EXTERNAL", body, 3.0), ("PTV", "PTV", target, 1.0)]
    return create_case(organs, lambda: [(body, ((0, 0),))], origin_mm=np.zeros(3), pixel_mm=1.5, slice_mm=2.0)


def main():
    directory = Path(sys.argv[1])
    prediction = kbp.predict(create_phantom(), targets={"PTV": 30}, prescription="30/5")
    plan = kbp.plan(prediction, deliverable=True, collimator_deg=30, couch_deg=(15, 345))
    kbp.save(plan, directory)
    case = read_case(directory / "dicom")
    for name in "collimator_deg", "couch_deg":
        beams = tuple(replace(beam, **{name: -getattr(beam, name)}) for beam in plan.delivery.beams)
        dose = delivered_dose(replace(plan.delivery, beams=beams), plan.setup, algorithm=plan.dose_algorithm)
        write_plan_dose(directory / f"reversed_{name}.dcm", case, dose, in_water=False)


if __name__ == "__main__":
    main()
