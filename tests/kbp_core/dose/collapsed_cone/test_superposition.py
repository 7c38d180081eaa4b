"""The collapsed cone against Monte Carlo values, physical theorems and symmetries."""

import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from kbp_core.domain.fluence import FluenceMap
from kbp_core.domain.orientation import compute_beam_axes
from kbp_core.dose.collapsed_cone.superposition import CollapsedCone, average_over_voxels
from kbp_core.dose.collapsed_cone.transport import create_cones, transport_energy
from kbp_core.dose.machine import load_bundled_machine
from kbp_core.errors import InputError
from kbp_core.geometry.grid import Grid, Image

AXIS_MM = np.arange(-14, 15) * 3.0
CUBE = Grid(AXIS_MM, AXIS_MM, AXIS_MM)


def create_field(
    u_edges_mm=(-10, 10), v_edges_mm=(-10, 10), weights=((1,),), axes=None, isocenter_mm=(0, 0, 0)
):
    arrays = (compute_beam_axes(0) if axes is None else axes, isocenter_mm, u_edges_mm, v_edges_mm, weights)
    return FluenceMap(*(np.array(values, float) for values in arrays))


def create_tumor_in_lung(grid=CUBE):
    z, y, x = np.meshgrid(*grid.axes_mm[::-1], indexing="ij", sparse=True)
    radius_mm = np.sqrt(x**2 + y**2 + z**2)
    return Image(grid, np.select([radius_mm < 10, radius_mm < 30, radius_mm < 42], [1, 0.2, 1], 0))


def compute_dose(fluence_maps, dose_grid=CUBE):
    return (
        CollapsedCone(create_tumor_in_lung(), load_bundled_machine(), dose_grid)
        .compute_dose(fluence_maps)
        .values
    )


def compute_slab_dose(side_mm, half_width_mm, last_mm, density):
    """Return the mean dose of a central square in bins of 15 mm, with a slab from 45 mm to `last_mm`."""
    lateral_mm = np.arange(-103.5, 105, 3)
    grid = Grid(lateral_mm, np.arange(1.5, 210, 3), lateral_mm)
    values = np.ones(grid.shape) * np.where((grid.y_mm > 45) & (grid.y_mm < last_mm), density, 1)[:, None]
    edges_mm = (-side_mm / 2, side_mm / 2)
    field = create_field(edges_mm, edges_mm, isocenter_mm=(0, 100, 0))
    dose = CollapsedCone(Image(grid, values), load_bundled_machine(), grid).compute_dose([field]).values
    scored = np.abs(lateral_mm) < half_width_mm
    return dose[scored][:, :, scored].mean(axis=(0, 2)).reshape(-1, 5).mean(axis=1)


# Dose over that in water by bin, from ompmc 0.4.0 (benchmarks.collapsed_cone.compare_slabs); error about 0.8 %.
@pytest.mark.parametrize(
    ("side_mm", "half_width_mm", "last_mm", "density", "expected"),
    [
        (
            20,
            6,
            135,
            0.26,
            {3: 0.854, 4: 0.818, 5: 0.841, 6: 0.883, 7: 0.914, 8: 0.998, 10: 1.353, 11: 1.357},
        ),
        (50, 15, 135, 0.26, {4: 0.982, 6: 1.039, 10: 1.303}),
        (100, 33, 135, 0.26, {5: 1.039, 7: 1.118, 11: 1.259}),
        (20, 6, 90, 1.7, {4: 0.980, 7: 0.866, 10: 0.872}),
        (20, 6, 75, 0.001, {6: 1.135, 8: 1.137}),
    ],
)
def test_slab_dose_matches_monte_carlo(side_mm, half_width_mm, last_mm, density, expected):
    slab, water = (compute_slab_dose(side_mm, half_width_mm, last_mm, value) for value in (density, 1))
    assert {index: (slab / water)[index] for index in expected} == pytest.approx(expected, rel=0.03)


def test_uniform_terma_gives_uniform_dose_at_any_density():
    """Fano's theorem, in the voxels that are many ranges from the grid's boundary."""
    density = np.random.default_rng(1).uniform(0.001, 2, (30, 30, 30)).astype(np.float32)
    solid_angles = create_cones()[2]
    energies = (solid_angles / (4 * np.pi))[:, None, None]
    dose = transport_energy(density, np.ones((1, *density.shape), np.float32), energies, np.array([0.8]))
    assert dose[10:20, 10:20, 10:20] == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("cone", [0, 21, 38, 55, 76, 95])
def test_cone_conserves_energy_and_carries_it_one_range(cone):
    directions = create_cones()[1]
    terma, energies = np.zeros((1, 41, 41, 41), np.float32), np.zeros((len(directions), 1, 1))
    terma[0, 20, 20, 20] = energies[cone] = 1
    dose = transport_energy(np.full(terma.shape[1:], 0.5, np.float32), terma, energies, np.array([0.75]))
    assert dose.sum() == pytest.approx(1, abs=1e-3)
    centroid = np.tensordot(np.indices(dose.shape) - 20, dose, 3)[::-1]
    assert centroid == pytest.approx(1.5 * directions[cone], abs=5e-3)


def test_dose_is_the_sum_of_the_beams_doses():
    """Nearby beams share a kernel orientation, which may change no voxel by 1 % of the maximum."""
    fields = [
        create_field(weights=[[1 + index % 3]], axes=compute_beam_axes(angle_deg))
        for index, angle_deg in enumerate([0, 4, 8, 12, 16, 50, 100, 150, 200, 250])
    ]
    expected = sum(compute_dose([field]) for field in fields)
    assert np.abs(compute_dose(fields) - expected).max() < 0.01 * expected.max()


def test_collimator_rotation_equals_rotating_the_map():
    u, v, w = compute_beam_axes(30)
    weights = np.array([[1, 0.015, 2], [3, 1, 0.015]])
    expected = compute_dose([create_field((-5, 0, 12), (-15, -5, 0, 5), weights, [u, v, w])])
    rotated = compute_dose([create_field((-15, -5, 0, 5), (-12, 0, 5), weights.T[:, ::-1], [v, -u, w])])
    assert np.abs(rotated - expected).max() < 0.002 * expected.max()


def test_non_coplanar_beam_gives_the_rotated_dose_in_a_sphere():
    axes = compute_beam_axes(25)
    expected = compute_dose([create_field((-5, 15), axes=axes)]).transpose(1, 0, 2)
    dose = compute_dose([create_field((-5, 15), axes=axes[:, [0, 2, 1]])])
    assert np.abs(dose - expected).max() < 1e-3 * expected.max()


@pytest.mark.parametrize("spacing_mm", [1, 2, 2.5, 4, 10])
def test_central_dose_does_not_depend_on_the_dose_grid(spacing_mm):
    fields = [create_field((-15, 15), (-15, 15), axes=compute_beam_axes(angle)) for angle in (0, 120, 240)]
    axis_mm = np.arange(-2, 3) * float(spacing_mm)
    dose = compute_dose(fields, Grid(axis_mm, axis_mm, axis_mm))
    assert dose[2, 2, 2] == pytest.approx(compute_dose(fields)[14, 14, 14], rel=0.015)


@pytest.mark.parametrize("fields", [[], [create_field(weights=[[0]])], [create_field((300, 310))]])
def test_dose_is_zero_without_fluence_on_the_patient(fields):
    assert not compute_dose(fields).any()


def test_dose_does_not_depend_on_the_thread_count(tmp_path):
    script = (
        "import runpy, sys; module = runpy.run_path(sys.argv[1]); "
        "fields = [module['create_field'](axes=module['compute_beam_axes'](a)) for a in range(0, 200, 9)]; "
        "module['compute_dose'](fields).tofile(sys.argv[2])"
    )
    for count in "1", "3":
        environment = os.environ | {"NUMBA_NUM_THREADS": count}
        subprocess.run(
            [sys.executable, "-c", script, __file__, tmp_path / count], env=environment, check=True
        )
    assert np.fromfile(tmp_path / "1", np.float32).any()
    assert (tmp_path / "1").read_bytes() == (tmp_path / "3").read_bytes()


def test_averaging_conserves_mass_on_uneven_slices():
    grid = Grid(np.array([0.0, 1]), np.array([0.0, 2]), np.array([0.0, 1, 4]))  # slices of 1, 2 and 3 mm
    values = np.ones(grid.shape) * np.array([1, 2, 4])[:, None, None]
    edges_mm = np.arange(-3.0, 10, 3)
    assert average_over_voxels(Image(grid, values), [edges_mm] * 3).sum() * 27 == pytest.approx(2 * 4 * 17)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"weights": [[-1]]}, "weights with minimum -1"),
        ({"weights": [[np.nan]]}, "weights with minimum nan"),
        ({"weights": [[1, 1]]}, r"weights of shape \(1, 2\)"),
        ({"u_edges_mm": (5, -5)}, "u_edges_mm"),
        ({"axes": 2 * np.eye(3)}, "axes"),
        ({"isocenter_mm": (0, np.inf, 0)}, "isocenter_mm"),
        ({"isocenter_mm": (0, 1000, 0)}, "isocenter_mm"),
    ],
)
def test_invalid_beam_is_refused(arguments, message):
    with pytest.raises(InputError, match=f"Invalid {message}"):
        compute_dose([create_field(**arguments)])


@pytest.mark.parametrize("value", [0, -1, np.nan, np.inf])
def test_invalid_density_is_refused(value):
    with pytest.raises(InputError, match="Invalid density"):
        CollapsedCone(Image(CUBE, np.full(CUBE.shape, float(value))), load_bundled_machine(), CUBE)


def test_machine_that_the_model_cannot_fit_is_refused():
    machine = load_bundled_machine()
    machine = replace(machine, kernels_per_mm2=machine.kernels_per_mm2 * (machine.radius_mm > 20))
    with pytest.raises(InputError, match="differs from this machine's dose in water"):
        CollapsedCone(create_tumor_in_lung(), machine, CUBE)
