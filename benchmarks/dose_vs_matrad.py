"""Compare the built-in dose with real matRad's for the same fluence, by the gamma index.

python -m benchmarks.dose_vs_matrad [box phantom cort lung] [--cache DIR]
"""

import argparse
import hashlib
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from scipy.io import loadmat, savemat
from scipy.ndimage import map_coordinates

from kbp_core.case.dicom import read_dicom
from kbp_core.case.matfile import read_matfile, write_setup
from kbp_core.domain.case import Case
from kbp_core.domain.objectives import Objective
from kbp_core.domain.prescription import Prescription
from kbp_core.domain.setup import Beams, Setup
from kbp_core.dose.builtin import BuiltinEngine
from kbp_core.geometry.grid import FloatArray
from tests.conftest import MATRAD, SHARED
from tests.support.water_phantom import DENSITY_TABLE, make_irregular_fluence, make_phantom

GENERIC_MACHINE = MATRAD / "matRad" / "basedata" / "photons_Generic.mat"

OCTAVE_SCRIPT = """
addpath(getenv('MATRAD_ROOT')); matRad_rc; cfg = MatRad_Config.instance(); cfg.disableGUI = true; cfg.logLevel = 1;
load case.mat; load fluence.mat; n = pln.numOfFractions;
pln.propDoseCalc.enableDijSampling = false;
stf = matRad_generateStf(ct, cst, pln);
rays = [stf.ray]; positions = vertcat(rays.rayPos_bev)(:, [1 3]);
dij = matRad_calcDoseInfluence(ct, cst, stf, pln);
dose = reshape(dij.physicalDose{1} * fluence(:), dij.doseGrid.dimensions);
from = dij.ctGrid; to = dij.doseGrid;
cst = matRad_resizeCstToGrid(cst, from.x, from.y, from.z, to.x, to.y, to.z);
voxel_counts = cellfun(@(c) numel(c{1}), cst(:, 4)); values = [];
for i = 1:rows(cst)
  for j = 1:numel(cst{i, 6})
    o = matRad_DoseOptimizationFunction.createInstanceFromStruct(cst{i, 6}{j});
    o = o.setDoseParameters(o.getDoseParameters() / n);
    values(end + 1) = o.penalty * o.computeDoseObjectiveFunction(dose(cst{i, 4}{1}) / n);
  end
end
dose = permute(dose, [3 1 2]);
save -v7 result.mat dose positions voxel_counts values
"""


def calculate_matrad_reference(setup: Setup, fluence: FloatArray, directory: Path) -> dict[str, FloatArray]:
    """Return matRad's `dose` (z, y, x), beamlet `positions`, `voxel_counts` and objective `values`.

    A result that is already in `directory` is reused.
    """
    if not (directory / "result.mat").exists():
        write_setup(directory / "case.mat", Case(tuple(setup.structures.values()), setup.ct), setup)
        savemat(directory / "fluence.mat", {"fluence": fluence})
        command = ["octave", "--no-gui", "--no-window-system", "--norc", "--eval", OCTAVE_SCRIPT]
        environment = os.environ | {"MATRAD_ROOT": str(MATRAD)}
        process = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)
        if not (directory / "result.mat").exists():
            raise RuntimeError(f"matRad failed:\n{process.stderr[-2000:]}")
    return loadmat(directory / "result.mat", squeeze_me=True)


def compute_gamma_pass_pct(
    reference: FloatArray, dose: FloatArray, grid_mm: float, *, pct: float, mm: float
) -> float:
    """Return the global gamma pass rate over the voxels above 10 % of the maximum of `reference`."""
    failing = np.argwhere(reference > 0.1 * reference.max())
    count, tolerance = len(failing), pct / 100 * reference.max()
    steps = (np.indices((21,) * 3).reshape(3, -1).T - 10) / 10
    for step in sorted(steps[(steps**2).sum(axis=1) <= 1], key=lambda step: step @ step):
        shifted_dose = map_coordinates(dose, (failing + step * mm / grid_mm).T, order=1, mode="nearest")
        failing = failing[((shifted_dose - reference[tuple(failing.T)]) / tolerance) ** 2 + step @ step > 1]
    return 100 * (1 - len(failing) / count)


def build_setup(case: Case, names: dict[str, str], gantry_deg: tuple[float, ...], beamlet_mm: float) -> Setup:
    structures_by_name = {structure.name: structure for structure in case.structures}
    structures = {role: structures_by_name[name] for role, name in names.items()}
    beams = Beams(gantry_deg, tuple(structures["ptv"].shape.centre_mm), beamlet_mm)
    objectives = (Objective("ptv", "SquaredDeviation", 1, 60),)
    return Setup(case.ct, DENSITY_TABLE, structures, ("ptv",), Prescription(60, 30), beams, 3.0, objectives)


CASES = {
    "box": lambda: make_phantom(gantry_deg=(0, 45, 250), beamlet_mm=5, grid_mm=3, inserts=False),
    "phantom": make_phantom,
    "cort": lambda: build_setup(
        read_matfile(SHARED / "prostate-cort" / "case.mat"),
        {"body": "BODY", "ptv": "PTV_68"},
        (40, 110, 270),
        10,
    ),
    "lung": lambda: build_setup(
        read_dicom([SHARED / "lung-ct"]), {"body": "Patient", "ptv": "GTV-1"}, (20, 130), 10
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--cache", type=Path, default=Path(tempfile.gettempdir()) / "kbp-dose-vs-matrad")
    arguments = parser.parse_args()
    for name in arguments.cases:
        setup = CASES[name]()
        for label, machine, limit in (("matRad's machine", GENERIC_MACHINE, 1), ("shipped model", None, 2)):
            influence = BuiltinEngine(machine).influence(setup)
            fluence = make_irregular_fluence(influence.beamlet_count)
            key = hashlib.sha256(repr((setup.beams, setup.grid_mm, len(fluence))).encode()).hexdigest()[:8]
            matrad_result = calculate_matrad_reference(setup, fluence, arguments.cache / f"{name}-{key}")
            np.testing.assert_allclose(influence.beamlet_positions_mm, matrad_result["positions"])
            np.testing.assert_equal(
                [len(setup.voxels(role)) for role in setup.structures], matrad_result["voxel_counts"]
            )
            reference, dose = matrad_result["dose"], influence.dose(fluence).values
            pass_rate_pct = compute_gamma_pass_pct(reference, dose, setup.grid_mm, pct=limit, mm=limit)
            errors = 100 * (dose - reference)[reference > 0.1 * reference.max()] / reference.max()
            print(
                f"{name}, {len(fluence)} beamlets, {label}: gamma {limit} %/{limit} mm {pass_rate_pct:.2f} %; "
                f"difference {errors.mean():+.2f} ± {errors.std():.2f} % of the maximum",
                flush=True,
            )


if __name__ == "__main__":
    main()
