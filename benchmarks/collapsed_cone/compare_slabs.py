"""Central-axis dose in slabs of lung, bone and air: the collapsed cone against ompmc.

python -m benchmarks.collapsed_cone.compare_slabs --cache DIR [--batches N]

Both doses are divided by the same field's dose in water, so that differences between the beam models cancel.
"""

import argparse
from pathlib import Path

import numpy as np

from benchmarks.collapsed_cone.slab_phantoms import (
    DEPTH_EDGES_MM,
    SCORED_HALF_WIDTH_MM,
    SLABS,
    compute_slab_dose,
    get_slab_density,
    simulate_slab,
)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cache", type=Path, required=True)
    parser.add_argument("--batches", type=int, default=10)
    arguments = parser.parse_args()
    depths_mm = (DEPTH_EDGES_MM[1:] + DEPTH_EDGES_MM[:-1]) / 2
    lines = [f"Deviation in % at depths of {depths_mm[1:].tolist()} mm. * touches an interface."]
    for side_mm in SCORED_HALF_WIDTH_MM:
        for slab, (*interfaces_mm, _) in SLABS.items():
            batches = simulate_slab(slab, side_mm, arguments.batches, arguments.cache)
            # ompmc reports no dose in air.
            scored = (depths_mm > 15) & (get_slab_density(slab, depths_mm) > 0.05)
            reference = np.where(scored, batches.mean(axis=0), np.nan)
            ratios = compute_slab_dose(slab, side_mm) / reference
            error_pct = 100 * np.sqrt(np.nanmean(batches.var(axis=0, ddof=1) / reference**2) / len(batches))
            if slab == "water":  # a parabola in depth removes most of its noise
                water_ratios = np.polyval(np.polyfit(depths_mm[scored], ratios[scored], 2), depths_mm)
                water = reference * ratios / water_ratios
                lines.append(f"{side_mm} mm, water, unscaled: {np.round(water_ratios[1::3] * 1e3, 4)}")
                continue
            deviations_pct = 100 * (ratios / water_ratios - 1)
            near = np.abs(depths_mm[:, None] - interfaces_mm).min(axis=1) < 15
            cells = [
                f"{value:+.1f}{'*' * int(flag)}" for value, flag in zip(deviations_pct, near, strict=True)
            ]
            worst_pct = np.nanmax(np.abs(deviations_pct[~near]))
            lines.append(
                f"| {slab} | {side_mm} | {worst_pct:.1f} | {error_pct:.1f} | {' '.join(cells[1:])} |"
            )
            lines.append(f"    ompmc over water: {np.round(reference / water, 3)[1:].tolist()}")
    print("\n".join(lines))


if __name__ == "__main__":
    main()
