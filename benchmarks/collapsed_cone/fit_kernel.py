"""Fit the collapsed cone's point kernel to ompmc's dose of a 6 MV pencil beam in water.

python -m benchmarks.collapsed_cone.fit_kernel --cache DIR

Only water enters the fit. Commissioning widens the electrons' lobes and lengthens their ranges.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from kbp_core.dose.collapsed_cone.point_kernel import KERNEL_FILE, PointKernel

ELECTRON_TERM_COUNT = 3
INITIAL_RANGES_MM = [0.5, 2.0, 5.0, 80.0, 250.0]
MAX_CONCENTRATION = 25.0  # a narrower lobe would fall between the cones
# Ring edges (mm), slab edges (mm) and histories. The thin cylinder resolves electrons, the thick one photons.
CYLINDERS = {
    "thin": ([0, 0.4, 0.8, 1.5, 2.5, 4, 6, 9, 14, 25], [0, 1, 2, 3.5, 5, 7, 10, 14, 20, 28, 32], 150_000),
    "thick": ([0, 14, 25, 40, 60, 90, 130, 200], [0, 20, 40, 70, 110, 160, 220, 290, 360, 400], 100_000),
}


def simulate_cylinder(name, cache_directory):
    """Return the energy per history and mm of depth within each ring's outer radius, (rings, slabs)."""
    radii_mm, depths_mm, history_count = CYLINDERS[name]
    path = cache_directory / f"cylinder-{name}-{history_count}.npy"
    if not path.exists():
        import ompmc

        cylinder = ompmc.CylinderGeometry(
            r_bounds=np.array(radii_mm) / 10,
            z_bounds=np.array(depths_mm) / 10,
            material="H2O700ICRU",
            density=1.0,
        )
        physics = ompmc.Physics(esave=3.0)
        source = ompmc.PencilBeamSource()
        np.save(path, ompmc.calc_radial(cylinder, source, physics=physics, n_histories=history_count)[0])
    return np.cumsum(np.load(path) * np.diff(np.square(radii_mm))[:, None], axis=0)


def predict_cylinder(name, kernel, attenuation_per_mm, hardening_per_mm2):
    """Return the kernel's counterpart of `simulate_cylinder`, in arbitrary units."""
    radii_mm, depths_mm, _ = CYLINDERS[name]
    angles = (np.arange(60) + 0.5) * np.pi / 60
    cos, sin = np.cos(angles), np.sin(angles)
    nodes, node_weights = np.polynomial.legendre.leggauss(3)
    # Axes: ring, slab, depth node, angle, term.
    depth_mm = (np.array(depths_mm)[:-1, None] + np.outer(np.diff(depths_mm), nodes + 1) / 2)[..., None]
    to_face_mm = np.where(cos > 0, depth_mm, depth_mm - depths_mm[-1]) / cos
    length_mm = np.minimum(np.array(radii_mm)[1:, None, None, None] / sin, to_face_mm)[..., None]
    # Between the interaction and the dose point, the attenuation coefficient is taken as constant.
    local_per_mm = attenuation_per_mm - hardening_per_mm2 * (2 * depth_mm - np.minimum(depth_mm, 60))
    rate_per_mm = 1 / kernel.ranges_mm - (local_per_mm * cos)[..., None]
    collected = -np.expm1(-rate_per_mm * length_mm) / (rate_per_mm * kernel.ranges_mm)
    terma = np.exp(-attenuation_per_mm * depth_mm + hardening_per_mm2 * depth_mm**2)[..., 0]
    return (
        (np.einsum("rsnat,at->rsn", collected, kernel.distribute_energy(cos, sin)) * terma) @ node_weights / 2
    )


def fit_kernel(energies):
    """Return the kernel of all terms, and the residuals as fractions of each slab's total."""
    count = len(INITIAL_RANGES_MM)
    weights = np.outer([0.3, 0.4, 0.3, 0.4, 0.4], [0.5, 0.5])
    initial = np.log(np.r_[INITIAL_RANGES_MM, weights.ravel(), [1.0, 8.0] * count, 0.0048, 1e-6])
    upper = np.r_[[np.inf] * 3 * count, [np.log(MAX_CONCENTRATION)] * 2 * count, np.inf, np.inf]

    def create_kernel(values):
        return PointKernel(values[:count], *values[count:-2].reshape(2, count, 2))

    def compute_residuals(logarithms):
        values = np.exp(logarithms)
        parts = [
            (predict_cylinder(name, create_kernel(values), *values[-2:]) - energy) / energy[-1]
            for name, energy in energies.items()
        ]
        # The weak prior settles the parameters that the data leave open.
        return np.concatenate([*(part.ravel() for part in parts), 0.001 * (logarithms - initial)])

    result = least_squares(compute_residuals, initial, bounds=(-np.inf, upper), ftol=1e-4)
    print(f"Attenuation {np.exp(result.x[-2]):.5f} /mm, hardening {np.exp(result.x[-1]):.2g} /mm²")
    return create_kernel(np.exp(result.x)), result.fun[: -len(initial)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cache", type=Path, required=True)
    parser.add_argument("--out", type=Path, default=KERNEL_FILE)
    arguments = parser.parse_args()
    arguments.cache.mkdir(parents=True, exist_ok=True)
    energies = {name: simulate_cylinder(name, arguments.cache) for name in CYLINDERS}
    kernel, residuals = fit_kernel({name: e / energies["thin"].max() for name, e in energies.items()})
    print(f"Residuals: RMS {100 * residuals.std():.2f} %, maximum {100 * np.abs(residuals).max():.2f} %")
    kernel = kernel.scale(weight_factor=1 / kernel.weights[:ELECTRON_TERM_COUNT].sum())
    parts = {"electron": slice(ELECTRON_TERM_COUNT), "scatter": slice(ELECTRON_TERM_COUNT, None)}
    stored = {
        name: {
            key: getattr(kernel, key)[part].round(4).tolist()
            for key in ("ranges_mm", "weights", "concentrations")
        }
        for name, part in parts.items()
    }
    lines = ",\n".join(f'  "{name}": {json.dumps(values)}' for name, values in stored.items())
    arguments.out.write_text(f"{{\n{lines}\n}}\n", encoding="utf-8")


if __name__ == "__main__":
    main()
