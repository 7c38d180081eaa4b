"""Checks of an exported plan that use its files alone."""

import subprocess
from pathlib import Path

import numpy as np

import kbp_plugin as kbp
from benchmarks.dose_vs_matrad import compute_gamma_pass_pct
from kbp_core.case.read import read_case


def find_dciodvfy_errors(directory: Path) -> list[str]:
    runs = (
        subprocess.run(["dciodvfy", path], capture_output=True, text=True) for path in directory.iterdir()
    )
    return [line for run in runs for line in run.stderr.splitlines() if "Error" in line or run.returncode]


def compare_recalculated_dose(directory: Path) -> tuple[float, float]:
    """Return the gamma pass rate at 1 %/1 mm, and the largest difference in percent of the maximum dose."""
    stored_dose, recalculated_dose = read_case(directory).dose, kbp.recalculate(directory)
    assert stored_dose is not None
    np.testing.assert_allclose(recalculated_dose.grid.low_mm, stored_dose.grid.low_mm, atol=1e-3)
    passed_pct = compute_gamma_pass_pct(
        stored_dose.values, recalculated_dose.values, stored_dose.grid.spacing_mm[0], pct=1, mm=1
    )
    return passed_pct, float(
        100 * np.abs(stored_dose.values - recalculated_dose.values).max() / stored_dose.values.max()
    )
