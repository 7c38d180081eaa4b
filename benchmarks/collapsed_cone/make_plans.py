"""Export the deliverable lung plans that `compare_plans` checks against Monte Carlo.

python -m benchmarks.collapsed_cone.make_plans --out DIR [--lung-ct DIR] [NAME ...]

A name is POSITION-DIAMETER_MM-LUNG_DENSITY, as in island-24-0.26. Existing plans are kept.
"""

import argparse
import itertools
from pathlib import Path

import numpy as np

import kbp_plugin as kbp
from kbp_core.simulate.solids import MUSCLE_HU, create_case, create_ellipsoid, create_loft, create_tube

LUNG_HU = {"0.26": -751, "0.15": -856}  # by the bundled protocol's density table
POSITIONS = ("island", "wall", "central")
NAMES = ["-".join(parts) for parts in itertools.product(POSITIONS, ("24", "10", "45"), LUNG_HU)]


def create_thorax(name):
    """Return a geometric thorax with one spherical tumour of unit density in the left lung."""
    position, diameter_mm, lung_density = name.split("-")
    radius_mm = float(diameter_mm) / 2
    centre_x_mm = {"island": 80, "wall": 135 - radius_mm, "central": 25 + radius_mm}[position]
    tumor = create_ellipsoid((centre_x_mm, 0, 0), radius_mm)
    body = create_loft((-120, 0, 0, 162, 112), (120, 0, 0, 162, 112), squareness=2.7)
    heart = create_ellipsoid((5, -45, -60), (45, 38, 42))
    left, right = (create_ellipsoid((x_mm, 0, 0), (55, 82, 105)).subtract(heart) for x_mm in (80, -80))
    tissues = [
        (body, ((0, MUSCLE_HU),)),
        *((lung, ((0, LUNG_HU[lung_density]),)) for lung in (left, right)),
        (create_tube((0, 55, -130, 17), (0, 55, 130, 17)), ((0, 450),)),
        (tumor, ((0, 0),)),
    ]
    organs = [
        ("Body", "EXTERNAL", body, 5.0),
        ("Lung_L", "ORGAN", left, 3.0),
        ("Lung_R", "ORGAN", right, 3.0),
        ("Heart", "ORGAN", heart, 3.0),
        ("SpinalCord", "ORGAN", create_tube((0, 80, -110, 5), (0, 80, 110, 5)), 1.5),
        ("GTV", "GTV", tumor, 1.0),
        ("PTV", "PTV", create_ellipsoid((centre_x_mm, 0, 0), radius_mm + 6), 1.0),
    ]
    return create_case(organs, lambda: tissues, origin_mm=np.zeros(3), pixel_mm=1.5, slice_mm=3.0)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--lung-ct", type=Path, help="a real DICOM case, planned as lung-ct")
    arguments = parser.parse_args()
    for name in dict.fromkeys(arguments.names + ["lung-ct"] * bool(arguments.lung_ct)):
        if not (arguments.out / name / "result.json").exists():
            case = arguments.lung_ct if name == "lung-ct" else create_thorax(name)
            kbp.save(kbp.plan(kbp.predict(case, site="lung"), deliverable=True), arguments.out / name)
            print(name, flush=True)


if __name__ == "__main__":
    main()
