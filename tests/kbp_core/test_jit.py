"""Commands work when Numba has no writable cache directory."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import kbp_plugin as kbp

ROOT = Path(__file__).resolve().parents[2]


def test_command_runs_uncached_without_a_writable_cache_directory(tmp_path):
    # A regular file in place of each directory blocks root too, which permissions do not.
    package = shutil.copytree(
        ROOT / "kbp_core", tmp_path / "kbp_core", ignore=shutil.ignore_patterns("__pycache__")
    )
    for directory in {path.parent for path in package.rglob("*.py")}:
        (directory / "__pycache__").touch()
    (regular_file := tmp_path / "file").touch()
    variables = ("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR")
    case_path = kbp.sample_case("prostate")

    process = subprocess.run(
        [sys.executable, "-m", "kbp_plugin", "inspect", str(case_path), "--json"],
        cwd=tmp_path,  # `-m` imports the copy from here
        env=os.environ | dict.fromkeys(variables, str(regular_file)),
        capture_output=True,
        text=True,
    )

    assert process.returncode == 0, process.stderr
    assert "set NUMBA_CACHE_DIR" in process.stderr
    assert json.loads(process.stdout)["structures"] == kbp.inspect(case_path)["structures"]
    assert not list(tmp_path.rglob("*.nbi"))
