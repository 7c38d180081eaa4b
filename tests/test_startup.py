"""Commands import only the libraries that they use."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]


@pytest.mark.parametrize(
    ("arguments", "unused"),
    [
        (["--help"], {"numpy", "numba", "pydantic", "rich"}),
        (
            ["predict", str(ROOT / "sample_cases" / "prostate.mat")],
            {"matplotlib", "sklearn", "oct2py", "pydicom", "shapely", "h5py", "PyQt5", "scipy.optimize"}
            | {"kbp_core.dose.pencil_beam.beam", "kbp_core.optimize.lp"},
        ),
        (["demo"], {"matplotlib", "sklearn", "pydicom"}),
    ],
)
def test_commands_import_only_what_they_use(arguments, unused, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = [sys.executable, "-X", "importtime", "-m", "kbp_plugin", *arguments]
    # Loading a cached kernel makes Numba import scipy.linalg, so that module is allowed.
    run = subprocess.run(command, capture_output=True, text=True, check=True)
    if "Compiling" in run.stderr:  # only a first run needs the compiler
        run = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "Compiling" not in run.stderr
    assert not unused & {line.split("|")[-1].strip() for line in run.stderr.splitlines()}


def test_output_is_utf8_in_any_locale():
    command = [sys.executable, "-m", "kbp_plugin", "protocols", "prostate"]
    run = subprocess.run(command, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    assert run.returncode == 0, run.stderr
    assert "≥ 74.1 Gy" in run.stdout.decode("utf-8")
