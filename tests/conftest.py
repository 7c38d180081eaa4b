import os
import shutil
import sys
from pathlib import Path

import pytest
from hypothesis import settings

pytest_plugins = ["tests.support.command"]

SHARED = Path(__file__).resolve().parents[2] / "shared" / "data"
MATRAD = Path(os.environ.get("MATRAD_ROOT", Path.home() / "matRad"))

# Tests run side by side, where BLAS threads only spin and starve each other.
for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
    os.environ.setdefault(variable, "1")

# Tests start many Python processes. Without cached bytecode, each would compile the source again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """Run the end-to-end files first, so that the short files of kbp_core balance the workers at the end."""
    items.sort(key=lambda item: item.path, reverse=True)  # stable within a file


def pytest_runtest_setup(item):
    if item.get_closest_marker("shared") and not SHARED.is_dir():
        pytest.skip("the real files in ../shared/data are absent")
    if item.get_closest_marker("matrad"):
        if not shutil.which("octave"):
            pytest.skip("Octave is not installed")
        if not (MATRAD / "matRad_rc.m").is_file():
            pytest.skip("matRad is at neither MATRAD_ROOT nor ~/matRad")
