"""Exported lung plans: the collapsed cone and the pencil beam against ompmc.

python -m benchmarks.collapsed_cone.compare_plans --cache DIR [--batches N] PLAN_DIRECTORY ...

A rerun takes finished Monte Carlo batches from the cache, so a larger N only adds batches.
ompmc writes its log to the terminal, so the table is also written to DIR/plans.md, after every plan.
ompmc gets the RTPLAN's fluence, blurred by the machine's penumbra and head scatter. Its dose is scaled by one
factor: the one that makes it equal to the collapsed cone's for the same plan in water.
Deviations are in %, with the standard error over the batches. Gamma is global, within 12 mm of the PTV's
bounding box, after smoothing the difference between the doses by the stated sigma.
"""

import argparse
import time
from pathlib import Path

import numpy as np
from scipy.ndimage import find_objects, gaussian_filter

from benchmarks.collapsed_cone.exported_plan import read_plan
from benchmarks.collapsed_cone.monte_carlo import simulate_batches
from benchmarks.rtplan_monte_carlo import compute_gamma_pct
from kbp_core.dose.collapsed_cone.superposition import CollapsedCone, average_over_voxels
from kbp_core.dose.machine import load_bundled_machine
from kbp_core.geometry.grid import Image, compute_cell_edges

PHOTONS_PER_BATCH = 200_000
# The bundled machine's penumbra and head scatter as Gaussians: sigmas (mm) and weights. They are fixed here, so that
# the reference does not change with the algorithm.
SOURCE_BLUR = (np.array([1.17, 2.12, 5.31, 18.0]), np.array([0.256, 0.656, 0.0, 0.088]))
FINE_MARGIN = 4  # dose voxels around the PTV that ompmc scores one by one
COARSE_BLOCK = 4  # dose voxels a side of its other voxels, which are cheaper to cross
WATER_BLOCK = 8
MIN_DENSITY = 0.05  # ompmc reports no dose below about this
SMOOTHED_NOISE = 0.012  # of the highest dose. More would make an exact algorithm fail the gamma test
HEADER = (
    "| Plan (batches) | Tumour mean | PTV mean | PTV D95 | Lung mean | Gamma 3 %/2 mm (noise limit; sigma mm) "
    "| Pencil beam: the same | Voxel noise | Processor s: ours, ompmc at 2 % |\n" + "|---" * 9 + "|"
)


class Phantom:
    """Monte Carlo voxels, each a block of the dose grid's voxels. `bounds` index that grid along (z, y, x)."""

    def __init__(self, density, grid, bounds):
        self.bounds = bounds
        fine_edges_mm = [compute_cell_edges(axis) for axis in grid.axes_mm]
        self.edges_mm = [edges[indices] for edges, indices in zip(fine_edges_mm, bounds[::-1], strict=True)]
        self.fine_density = average_over_voxels(density, fine_edges_mm)
        self.density = average_over_voxels(density, self.edges_mm)

    def sum_blocks(self, values):
        for axis, indices in enumerate(self.bounds):
            values = np.add.reduceat(values, indices[:-1], axis, dtype=float)
        return values

    def average_dose(self, dose):
        """Return each block's energy over its mass, as Monte Carlo scores it."""
        mass = np.maximum(self.sum_blocks(self.fine_density), 1e-9)
        return self.sum_blocks(dose * self.fine_density) / mass * (self.density > MIN_DENSITY)

    def simulate(self, fluence_maps, photon_count, batch_count, cache_directory):
        return simulate_batches(
            self.edges_mm,
            self.density,
            fluence_maps,
            sad_mm=load_bundled_machine().sad_mm,
            photon_count=photon_count,
            batch_count=batch_count,
            cache_directory=cache_directory,
            blur=SOURCE_BLUR,
        )


def create_bounds(count, fine, block):
    """Return block boundaries from 0 to `count`: single voxels within the slice `fine`, else `block` voxels."""
    outer = np.r_[0, np.arange(fine.start, 0, -block), np.arange(fine.stop, count, block), count]
    return np.union1d(outer, np.arange(fine.start, fine.stop))


def compute_water_scale(plan, density, batch_count, cache_directory):
    """Return Gy per unit of ompmc's dose, and its relative standard error, from the plan's dose in water."""
    grid = plan.setup.dose_grid
    water = Image(density.grid, (density.values > 0).astype(np.float32))
    phantom = Phantom(water, grid, [np.r_[0:count:WATER_BLOCK, count] for count in grid.shape])
    dose = CollapsedCone(water, load_bundled_machine(), grid).compute_dose(plan.fluence_maps).values
    batches, _ = phantom.simulate(plan.fluence_maps, PHOTONS_PER_BATCH // 2, batch_count, cache_directory)
    weights = phantom.sum_blocks(plan.masks["ptv"])
    totals = np.tensordot(batches, weights, 3)
    scale = np.vdot(phantom.average_dose(dose), weights) / totals.mean()
    return scale, totals.std(ddof=1) / totals.mean() / np.sqrt(batch_count)


def smooth_residual(residual, valid, sigma_voxels):
    support = np.maximum(gaussian_filter(valid.astype(float), sigma_voxels), 1e-9)
    return gaussian_filter(residual * valid, sigma_voxels) / support


def choose_smoothing(noise, mask, valid, max_noise_gy):
    """Return the least sigma in voxels that brings the RMS of `noise` within `mask` below `max_noise_gy`."""
    for sigma_voxels in np.arange(0.5, 4, 0.125):
        if np.sqrt(np.mean(smooth_residual(noise, valid, sigma_voxels)[mask] ** 2)) < max_noise_gy:
            break
    return sigma_voxels


def compute_smoothed_gamma_pct(dose, residual, valid, sigma_voxels, spacing_mm):
    """Return the pass rate of `dose` against itself plus the smoothed residual."""
    reference = (dose + smooth_residual(residual, valid, sigma_voxels)) * valid
    max_gy = reference.max()
    return compute_gamma_pct(reference, dose, reference > 0.1 * max_gy, spacing_mm, 0.03 * max_gy)


def compare_plan(directory, batch_count, cache_directory):
    """Return the plan's row of the table."""
    plan = read_plan(directory)
    grid, density = plan.setup.dose_grid, Image(plan.setup.ct.grid, plan.setup.compute_density())
    algorithm = CollapsedCone(density, load_bundled_machine(), grid)
    start = time.process_time()
    cone_gy = algorithm.compute_dose(plan.fluence_maps).values
    cone_seconds = time.process_time() - start

    box = tuple(
        slice(max(part.start - FINE_MARGIN, 0), min(part.stop + FINE_MARGIN, count))
        for part, count in zip(find_objects(plan.masks["ptv"].astype(int))[0], grid.shape, strict=True)
    )
    phantom = Phantom(
        density, grid, [create_bounds(*pair, COARSE_BLOCK) for pair in zip(grid.shape, box, strict=True)]
    )
    fine = tuple(
        slice(*np.searchsorted(bounds, (part.start, part.stop)))
        for bounds, part in zip(phantom.bounds, box, strict=True)
    )
    batches, seconds = phantom.simulate(plan.fluence_maps, PHOTONS_PER_BATCH, batch_count, cache_directory)
    scale, scale_error = compute_water_scale(plan, density, batch_count, cache_directory)
    batches, valid = batches * scale, phantom.density > MIN_DENSITY
    reference = batches.mean(axis=0)

    # Noise would lower a D95 taken from ompmc's own histogram. To first order, the error of D95 is that of
    # the mean over the voxels that rank near it, and ranking them by our dose keeps the noise unbiased.
    ptv = plan.masks["ptv"]
    coldest = ptv & (cone_gy <= np.percentile(cone_gy[ptv], 15))
    regions = [
        phantom.sum_blocks(m) * valid for m in (plan.masks["tumor"], ptv, coldest, plan.masks["lungs"])
    ]
    totals = np.array([np.tensordot(batches, region, 3) for region in regions])
    errors_pct = 100 * np.hypot(
        totals.std(axis=1, ddof=1) / totals.mean(axis=1) / np.sqrt(batch_count), scale_error
    )
    cone_ratios, pencil_ratios = (
        np.array([np.vdot(phantom.average_dose(dose), region) for region in regions]) / totals.mean(axis=1)
        for dose in (cone_gy, plan.pencil_beam_gy)
    )
    pencil_ratios[2] = (
        cone_ratios[2] * np.percentile(plan.pencil_beam_gy[ptv], 5) / np.percentile(cone_gy[ptv], 5)
    )

    # Alternating signs cancel the dose and keep the noise: an exact algorithm would have that residual.
    noise = np.tensordot((-1.0) ** np.arange(batch_count), batches, 1)[fine] / batch_count
    residuals = [
        (cone_gy[box], reference[fine] - cone_gy[box]),
        (cone_gy[box], noise),
        (plan.pencil_beam_gy[box], reference[fine] - plan.pencil_beam_gy[box]),
    ]
    sigma_voxels = choose_smoothing(noise, ptv[box], valid[fine], SMOOTHED_NOISE * cone_gy.max())
    gammas = [
        compute_smoothed_gamma_pct(*pair, valid[fine], sigma_voxels, plan.setup.grid_mm) for pair in residuals
    ]
    noise_pct = 100 * np.sqrt(np.mean((noise / cone_gy[box])[ptv[box] & valid[fine]] ** 2))
    cells = [
        f"{directory.name} ({batch_count})",
        *(f"{100 * (r - 1):+.1f} ± {e:.1f}" for r, e in zip(cone_ratios, errors_pct, strict=True)),
        f"{gammas[0]:.1f} ({gammas[1]:.1f}; {sigma_voxels * plan.setup.grid_mm:.1f})",
        ", ".join(f"{100 * (r - 1):+.1f}" for r in pencil_ratios) + f", {gammas[2]:.0f}",
        f"{noise_pct:.1f}",
        f"{cone_seconds:.2f}, {seconds * (noise_pct / 2) ** 2:.0f}",
    ]
    return f"| {' | '.join(cells)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directories", type=Path, nargs="+")
    parser.add_argument("--cache", type=Path, required=True)
    parser.add_argument("--batches", type=int, default=12, help="an even number")
    arguments = parser.parse_args()
    if arguments.batches < 2 or arguments.batches % 2:
        parser.error(f"Invalid --batches {arguments.batches}: expected an even number of at least 2.")
    rows = [HEADER]
    for directory in arguments.directories:
        rows.append(compare_plan(directory, arguments.batches, arguments.cache))
        (arguments.cache / "plans.md").write_text("\n".join(rows) + "\n", encoding="utf-8")
    print(*rows, sep="\n")


if __name__ == "__main__":
    main()
