"""Cubes and voxel indices that are computed while they are written, and stored in narrow types."""

import subprocess
from dataclasses import replace

import numpy as np
import pytest
from scipy.io import loadmat

from kbp_core.case.matfile import build, cubes, write_setup
from kbp_core.geometry.grid import Grid, Image
from kbp_core.geometry.shape import Shape
from tests.support.matfile_phantom import make_case, make_setup


@pytest.mark.parametrize("offset_mm", [0, 12, 100])
def test_indices_are_those_of_the_mask(monkeypatch, offset_mm):
    monkeypatch.setattr(cubes, "_CHUNK_VOXELS", 50)
    rng, grid = np.random.default_rng(1), Grid(np.arange(23.0), np.arange(17.0), np.arange(-2.0, 9))
    # Self-intersecting rings with vertices on voxel centres, which extend beyond the grid.
    rings = [[rng.integers(-5, 28, (7, 2)) + float(offset_mm) for _ in range(k % 3)] for k in range(6)]
    shape = Shape.from_slices(np.arange(6) * 1.5, rings)
    expected = np.flatnonzero(cubes.to_cube(shape.rasterize(grid)).ravel("F")) + 1
    indices = cubes.to_indices(shape, grid)
    assert indices.shape == (len(expected), 1)
    np.testing.assert_array_equal(np.concatenate(list(indices.iter_chunks())), expected)


def test_nan_does_not_spread_when_planes_are_selected():
    grid, values = Grid(*[np.arange(3.0)] * 3), np.ones((3, 3, 3), np.float32)
    values[2] = np.nan
    assert (Image(grid, values).resample(replace(grid, z_mm=grid.z_mm[:2])).values == 1).all()


@pytest.fixture
def pushed_setup(tmp_path, monkeypatch):
    """Write one setup as `plain.mat`, and as `compact.mat` in the types of a large case."""
    case = make_case()
    setup = make_setup(case)
    write_setup(tmp_path / "plain.mat", case, setup)
    for module in (build, cubes):
        monkeypatch.setattr(module, "MIN_COMPACT_VOXELS", 1)
    write_setup(tmp_path / "compact.mat", case, setup)
    return setup


def test_narrow_types_hold_the_exact_values(tmp_path, pushed_setup):
    ct = loadmat(tmp_path / "compact.mat", simplify_cells=True)["ct"]
    assert (ct["cubeHU"].dtype, ct["cube"].dtype) == (np.int16, np.float32)
    np.testing.assert_array_equal(ct["cubeHU"], cubes.to_cube(pushed_setup.ct.values))
    np.testing.assert_array_equal(ct["cube"], cubes.to_cube(pushed_setup.compute_density()))


@pytest.mark.matrad
def test_octave_loads_narrow_types_as_equal_doubles(tmp_path, pushed_setup):
    script = """
        plain = load('plain.mat'); compact = load('compact.mat'); assert(isequal(plain, compact));
        assert(all(cellfun(@(x) isa(x, 'double'), [compact.ct.cube, compact.ct.cubeHU, compact.cst{:, 4}])));
    """
    assert subprocess.run(["octave", "--norc", "--eval", script], cwd=tmp_path, check=False).returncode == 0
