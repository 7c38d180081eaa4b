"""The Eclipse plan of `prostate-eclipse`, recalculated in water, beside Eclipse's dose.

    python -m benchmarks.eclipse_recalculation DIRECTORY

The plan has four 15 MV fields, and no 15 MV beam data are bundled. So it is calculated with the bundled 6 MV model,
which `kbp recalculate` refuses to do, and with that model's depth curves adjusted to two typical figures for 15 MV.
Nothing is fitted to Eclipse's dose.
"""

import gzip
import re
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

import kbp_plugin as kbp
from benchmarks.rtplan_monte_carlo import compute_gamma_pct
from kbp_core.case.read import read_case
from kbp_core.delivery.dose import delivered_dose
from kbp_core.domain.machine import DEPTH_STEP_MM
from kbp_core.dose.machine import load_bundled_machine
from kbp_core.evaluation.dvh import compute_dvh
from kbp_core.geometry.grid import Grid, Image
from kbp_core.planning.recalculate import build_dose_setup, read_exported_plan

MAX_DEPTH_MM, DEPTH_DOSE_AT_10_CM = 28.0, 0.77  # of 15 MV in a 10 x 10 cm field, at an SSD of 100 cm
METRICS = ("mean_gy", "d95_gy", "d2_gy")


def read_reference_dose(path):
    """Read an NRRD file of gzipped floats on an axial grid."""
    header, data = path.read_bytes().split(b"\n\n", 1)
    sizes, directions, origin_mm = (
        np.array(re.findall(r"-?[\d.]+", re.search(f"{key}: (.*)", header.decode())[1]), float)
        for key in ("sizes", "space directions", "space origin")
    )
    axes_mm = [origin_mm[i] + directions[4 * i] * np.arange(sizes[i]) for i in range(3)]
    return Image(Grid(*axes_mm), np.frombuffer(gzip.decompress(data), "<f4").reshape(sizes[::-1].astype(int)))


def create_15_mv_machine():
    """Return the bundled machine with the attenuation and build-up that give the two figures above."""
    machine = load_bundled_machine()
    ring_areas_mm2 = 2 * np.pi * machine.radius_mm * 0.5 * (machine.radius_mm < 56)
    ring_areas_mm2[0] = 0.25
    components = machine.kernels_per_mm2[-1] @ ring_areas_mm2

    def create_machine(factors):
        return replace(
            machine,
            energy_mv=15.0,
            attenuation_per_mm=factors[0] * machine.attenuation_per_mm,
            buildup_per_mm=machine.buildup_per_mm * factors[[1, 0, 0]],
        )

    def compute_residuals(factors):
        curves = create_machine(factors).depth_curves
        depths_mm = np.arange(len(curves)) * DEPTH_STEP_MM
        dose = curves @ components / (1000 + depths_mm) ** 2
        before, peak, after, deep = np.interp([*MAX_DEPTH_MM + np.array([-1, 0, 1]), 100], depths_mm, dose)
        return [10 * (after - before) / peak, deep / peak - DEPTH_DOSE_AT_10_CM]

    return create_machine(least_squares(compute_residuals, [0.7, 0.5], diff_step=1e-2).x)


def main():
    directory = Path(sys.argv[1])
    reference, export = (
        read_reference_dose(directory / "reference/dose.nrrd"),
        read_exported_plan(read_case(directory)),
    )
    patient = kbp.load(export.case, **export.resolve_options({"density": "water"}))
    setup, inside = (
        build_dose_setup(patient, export, 2.5),
        patient.get_shape("body").rasterize(reference.grid),
    )
    max_gy, mask = reference.values.max(), np.zeros(inside.shape, bool)
    mask[::2, ::2, ::2] = (inside & (reference.values > 0.1 * max_gy))[::2, ::2, ::2]  # a sample, for speed
    # The adjusted model keeps the lateral kernels of 6 MV, to which the collapsed cone cannot be fitted.
    for machine, algorithm in (
        (load_bundled_machine(), "collapsed-cone"),
        (create_15_mv_machine(), "pencil-beam"),
    ):
        delivery = replace(export.delivery, energy_mv=machine.energy_mv)
        dose = delivered_dose(delivery, setup, machine=machine, algorithm=algorithm)
        ratio = np.divide(
            *(compute_dvh(patient.get_shape("ptv"), each).mean_gy for each in (dose, reference))
        )
        values = dose.resample(reference.grid).values
        gammas = [
            compute_gamma_pct(reference.values, values / r, mask, 2.5, 0.03 * max_gy) for r in (1, ratio)
        ]
        print(
            f"\n{machine.energy_mv:g} MV: gamma 3 %/2 mm {gammas[0]:.1f} %, and {gammas[1]:.1f} % at equal PTV means"
        )
        for role, structure in patient.contoured_structures.items():
            ours, theirs = (compute_dvh(structure.shape, each) for each in (dose, reference))
            print(
                f"| {role} |",
                " | ".join(f"{ours.metric(m):.1f}, {theirs.metric(m):.1f}" for m in METRICS),
                "|",
            )


if __name__ == "__main__":
    main()
