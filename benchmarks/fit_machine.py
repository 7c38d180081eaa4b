"""Fit the shipped parametric 6 MV beam to a matRad photon machine file.

python benchmarks/fit_machine.py ~/matRad/matRad/basedata/photons_Generic.mat
"""

import argparse
import json
from pathlib import Path

import numpy as np

from kbp_core.domain.machine import PIXEL_MM, Machine
from kbp_core.dose.machine import MODEL_FILE, compute_kernel_terms, read_machine
from kbp_core.files import atomic
from kbp_core.geometry.grid import FloatArray

RANGES_MM = np.array([2.0, 5.0, 12.0, 30.0, 75.0])
SSD_MM = (700.0, 1000.0)
FIELD_RADII_MM = np.r_[1.0:66, 70:116:5]  # the large radii matter only to wide beamlets


def integrate_kernels(kernels_per_mm2: FloatArray, radius_mm: FloatArray) -> FloatArray:
    """Sum each kernel over the pixels of circular fields, which gives their central-axis dose."""
    axis_mm = np.arange(-115, 115 + PIXEL_MM, PIXEL_MM)
    pixel_mm, count = np.unique(np.hypot(axis_mm, axis_mm[:, None]), return_counts=True)
    fields = (pixel_mm[:, None] <= FIELD_RADII_MM) * count[:, None] * PIXEL_MM**2
    return (
        np.apply_along_axis(lambda kernel: np.interp(pixel_mm, radius_mm, kernel), -1, kernels_per_mm2)
        @ fields
    )


def fit_kernel_weights(machine: Machine) -> tuple[FloatArray, float]:
    """Return the weights (2 SSDs, 3 components, terms) and the relative RMS error of axis dose at 10 cm depth."""
    ssd_mask = (machine.ssd_mm >= SSD_MM[0]) & (machine.ssd_mm <= SSD_MM[1])
    expected = (
        integrate_kernels(machine.kernels_per_mm2[ssd_mask], machine.radius_mm)
        .transpose(0, 2, 1)
        .reshape(-1, 3)
    )
    terms = integrate_kernels(compute_kernel_terms(machine.radius_mm, RANGES_MM), machine.radius_mm)
    ssd_fraction = (machine.ssd_mm[ssd_mask] - SSD_MM[0]) / (SSD_MM[1] - SSD_MM[0])
    design = np.kron(np.column_stack([1 - ssd_fraction, ssd_fraction]), terms.T)
    weights = np.linalg.lstsq(design, expected)[0]
    at_10_cm = machine.depth_curves[400]
    errors = (design @ weights @ at_10_cm) / (expected @ at_10_cm) - 1
    return weights.reshape(2, -1, 3).transpose(0, 2, 1), float(np.sqrt(np.mean(errors**2)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("machine", type=Path)
    parser.add_argument("--out", type=Path, default=MODEL_FILE)
    arguments = parser.parse_args()
    machine = read_machine(arguments.machine)
    weights, error = fit_kernel_weights(machine)
    model = {
        "version": 1,
        "sad_mm": machine.sad_mm,
        "penumbra_fwhm_mm": machine.penumbra_fwhm_mm,
        "attenuation_per_mm": machine.attenuation_per_mm,
        "buildup_per_mm": machine.buildup_per_mm.tolist(),
        "ranges_mm": RANGES_MM.tolist(),
        "ssd_mm": SSD_MM,
        "weights": weights.round(5).tolist(),
    }
    lines = ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in model.items())
    with atomic(arguments.out) as temporary_path:
        temporary_path.write_text(f"{{\n{lines}\n}}\n", encoding="utf-8")
    print(f"{weights.size} weights; central-axis dose error at 10 cm: {error:.2%} RMS")


if __name__ == "__main__":
    main()
