"""Processor time of an exported plan's dose: the collapsed cone against OpenTPS's C++ engine.

python -m benchmarks.collapsed_cone.compare_speed PLAN_DIRECTORY --opentps SITE_PACKAGES [--every N]

OpenTPS calculates one rectangle at a time. It gets a single one for each gantry angle, with the aperture's mean
open area, which is far less work than its own beamlets would be. Its engine is built with its own makefile.
"""

import argparse
import resource
import shutil
import subprocess
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np

from benchmarks.collapsed_cone.exported_plan import read_plan
from kbp_core.dose.collapsed_cone.superposition import CollapsedCone, average_over_voxels
from kbp_core.dose.machine import load_bundled_machine
from kbp_core.geometry.grid import Image, compute_cell_edges


def format_row(values):
    return " ".join(f"{value:f}" for value in values)


def time_opentps(photons_directory, density, grid, fluence_maps, directory):
    """Return the processor seconds that the engine takes for `fluence_maps`. Its lengths are in cm."""
    shutil.copytree(photons_directory / "CCC_DoseEngine", directory / "engine")
    subprocess.run(["make", "--always-make"], cwd=directory / "engine", check=True, capture_output=True)
    kernels = [
        f"{'' if path.suffix == '.txt' else 'kernel_'}{path.stem}\n{path}\n"
        for path in (photons_directory / "Kernels_differentFluence").iterdir()
    ]
    (directory / "kernels.txt").write_text("".join(kernels))
    average_over_voxels(density, [compute_cell_edges(axis) for axis in grid.axes_mm]).tofile(
        directory / "density.bin"
    )
    (directory / "header.txt").write_text(
        f"Xcount Ycount Zcount\n{' '.join(map(str, grid.shape[::-1]))}\n"
        f"Xstart Ystart Zstart\n{format_row((grid.low_mm - fluence_maps[0].isocenter_mm) / 10)}\n"
        f"dx dy dz\n{format_row(grid.spacing_mm / 10)}\n"
    )
    (directory / "geometry.txt").write_text("geometry_header\nheader.txt\ngeometry_density\ndensity.bin\n")
    beams = [f"beamnum:\n{len(fluence_maps)}\n \n"]
    for index, beam in enumerate(fluence_maps):
        side_cm = np.sqrt(beam.integral_mm2 / beam.weights.max()) / 10
        u, v, w = beam.axes
        beams.append(
            f"num\n{index}\nSAD xp yp del_xp del_yp\n{format_row([100, 0, 0, side_cm, side_cm])}\n"
            f"y_vec\n{format_row(-100 * w)}\nip\n{format_row(u)}\njp\n{format_row(-v)}\nkp\n{format_row(w)}\n\n \n"
        )
    (directory / "beams.txt").write_text("".join(beams))
    start = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    command = [directory / "engine/CCC_DoseEngine", "kernels.txt", "geometry.txt", "beams.txt", "dose.bin"]
    output = subprocess.run(
        command, cwd=directory, capture_output=True, text=True
    ).stdout  # success is status 1
    if output.count("Successfully calculated") != len(fluence_maps):
        raise RuntimeError(f"OpenTPS's engine failed:\n{output}")
    print(
        f"OpenTPS wrote {(directory / 'dose.bin').stat().st_size // 8 // len(fluence_maps)} voxels per angle"
    )
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - start


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--opentps", type=Path, required=True, help="where opentps-core 2.0.0 is installed")
    parser.add_argument(
        "--every", type=int, default=1, help="time OpenTPS on every Nth angle, and extrapolate"
    )
    arguments = parser.parse_args()
    plan = read_plan(arguments.directory)
    grid, density = plan.setup.dose_grid, Image(plan.setup.ct.grid, plan.setup.compute_density())
    start = time.process_time()
    algorithm = CollapsedCone(density, load_bundled_machine(), grid)
    print(f"Preparation, with commissioning: {time.process_time() - start:.2f} s")
    tracemalloc.start()
    algorithm.compute_dose(plan.fluence_maps)  # this call also loads the compiled kernels
    print(f"Peak allocation of one dose: {tracemalloc.get_traced_memory()[1] / 1e6:.0f} MB")
    tracemalloc.stop()
    for fluence_maps in plan.fluence_maps, plan.fluence_maps[::5]:
        start = time.process_time()
        algorithm.compute_dose(fluence_maps)
        print(f"Ours, {len(fluence_maps)} angles: {time.process_time() - start:.2f} s", flush=True)
    photons_directory = arguments.opentps.resolve() / "opentps/core/processing/doseCalculation/photons"
    sample = plan.fluence_maps[arguments.every // 2 :: arguments.every]
    with tempfile.TemporaryDirectory() as directory:
        seconds = time_opentps(photons_directory, density, grid, sample, Path(directory))
    total = seconds * len(plan.fluence_maps) / len(sample)
    print(f"OpenTPS, {len(sample)} angles: {seconds:.1f} s, so {total:.0f} s for all")


if __name__ == "__main__":
    main()
