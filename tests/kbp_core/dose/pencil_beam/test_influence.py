from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numba
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.dose_vs_matrad import GENERIC_MACHINE, calculate_matrad_reference, compute_gamma_pass_pct
from kbp_core.domain.case import Structure
from kbp_core.dose.builtin import BuiltinEngine
from kbp_core.errors import InputError
from kbp_core.geometry.grid import Image
from kbp_core.geometry.shape import Shape
from kbp_core.optimize.stock import StockProblem
from tests.support.water_phantom import make_irregular_fluence, make_phantom

# From matRad 3.2.2 (generic machine, no sampling) for `phantom()` and `rough_fluence`.
MATRAD_MAX_GY = 97.368
MATRAD_GY = {
    (12, 17, 23): 67.944,  # target
    (12, 3, 23): 21.449,  # build-up
    (12, 8, 21): 53.028,  # bone
    (12, 30, 23): 13.929,  # exit
    (12, 21, 34): 61.244,  # lung
    (12, 24, 38): 45.024,
    (12, 27, 8): 32.178,  # an oblique beam
    (18, 17, 23): 59.987,
    (6, 17, 23): 60.991,
    (12, 17, 30): 79.317,
    (12, 6, 10): 15.761,
    (21, 17, 23): 5.859,  # penumbra
}
MATRAD_VALUES = [300.432, 2.6337, 0.7145, 3.3471, 68.7602, 19.1858]

SETUP = make_phantom()


@pytest.fixture(scope="module")
def influence():
    return BuiltinEngine().influence(SETUP)


def test_layout_and_voxels_match_matrad(influence):
    assert np.bincount(influence.beamlet_beams).tolist() == [47, 53, 57]
    assert influence.beamlet_positions_mm[[0, 1, 60, -1]].tolist() == [
        [-30, -20],
        [-30, -10],
        [-20, -20],
        [40, 20],
    ]
    assert [len(SETUP.voxels(role)) for role in SETUP.structures] == [33825, 395, 442]


def test_dose_matches_matrad(influence):
    dose = influence.dose(make_irregular_fluence(157)).values
    assert dose.max() == pytest.approx(MATRAD_MAX_GY, abs=0.005 * MATRAD_MAX_GY)
    assert {voxel: dose[voxel] for voxel in MATRAD_GY} == pytest.approx(MATRAD_GY, abs=0.005 * MATRAD_MAX_GY)


def test_objective_values_match_matrad(influence):
    problem = StockProblem(influence)
    values = [problem.cost([objective])(make_irregular_fluence(157))[0] for objective in SETUP.objectives]
    assert values == pytest.approx(MATRAD_VALUES, rel=0.02)


@pytest.mark.matrad
def test_gamma_against_real_matrad(tmp_path):
    # matRad adds a margin for beamlets narrower than a slice, and 2.8 mm is no multiple of its pixel size.
    setup = make_phantom(gantry_deg=(63,), beamlet_mm=2.8, grid_mm=6)
    generic, bundled = BuiltinEngine(GENERIC_MACHINE).influence(setup), BuiltinEngine().influence(setup)
    fluence = make_irregular_fluence(generic.beamlet_count)
    expected = calculate_matrad_reference(setup, fluence, tmp_path)
    np.testing.assert_allclose(generic.beamlet_positions_mm, expected["positions"])
    assert compute_gamma_pass_pct(expected["dose"], generic.dose(fluence).values, 6, pct=1, mm=1) >= 98
    assert compute_gamma_pass_pct(expected["dose"], bundled.dose(fluence).values, 6, pct=2, mm=2) >= 95


def test_gamma_pass_rate_matches_analytic_ramp():
    ramp = np.broadcast_to(np.linspace(50, 100, 11), (3, 3, 11))  # 2.5 Gy per mm
    assert compute_gamma_pass_pct(ramp, ramp + 2.5, 2, pct=1, mm=1) == pytest.approx(100 * 10 / 11)
    assert compute_gamma_pass_pct(ramp, ramp + 2.8, 2, pct=1, mm=1) == 0


@settings(max_examples=15)
@given(gantry_deg=st.floats(-360, 360), beamlet_mm=st.floats(3, 50), seed=st.integers(0, 99))
def test_dose_rows_operator_and_matrix_agree(gantry_deg, beamlet_mm, seed):
    beams = replace(SETUP.beams, gantry_deg=(gantry_deg, 90), beamlet_mm=beamlet_mm)
    influence = BuiltinEngine().influence(replace(SETUP, beams=beams, grid_mm=9))
    rng = np.random.default_rng(seed)
    fluence = rng.random(influence.beamlet_count)
    dose = influence.dose(fluence).values.ravel()
    voxels = rng.integers(len(dose), size=500)  # unsorted, repeated, and some in the air
    rows, operator, dose_gradient = influence.rows(voxels), influence.operator(voxels), rng.random(500)
    assert rows.dtype == np.float32 and rows.min() >= 0 and dose.max() > 0.2
    np.testing.assert_allclose(rows @ fluence, dose[voxels], atol=1e-5)
    np.testing.assert_allclose(operator.forward(fluence), dose[voxels], atol=1e-5)
    np.testing.assert_allclose(operator.adjoint(dose_gradient), dose_gradient @ rows, rtol=1e-4, atol=1e-6)
    matrix = influence.matrix()
    stored = matrix[voxels].toarray()
    np.testing.assert_allclose(stored[stored > 0], rows[stored > 0], atol=1e-6)
    np.testing.assert_allclose(matrix @ fluence, dose, atol=3e-3 * dose.max())


def test_results_are_independent_of_thread_count(monkeypatch):
    setup = make_phantom(gantry_deg=(0, 70, 140, 210, 280), grid_mm=3)

    def compute_products():
        influence = BuiltinEngine().influence(setup)
        operator = influence.operator(setup.voxels("body"))
        dose = operator.forward(make_irregular_fluence(influence.beamlet_count))
        return np.r_[dose, operator.adjoint(dose)]

    monkeypatch.setattr(numba.config, "NUMBA_NUM_THREADS", 1)
    single_threaded = compute_products()
    monkeypatch.setattr(numba.config, "NUMBA_NUM_THREADS", 3)
    with ThreadPoolExecutor(2) as callers:
        for result in [callers.submit(compute_products) for _ in range(2)]:
            np.testing.assert_array_equal(result.result(), single_threaded)


def test_density_outside_the_structures_is_ignored(influence):
    hu = np.where(SETUP.structures["body"].shape.rasterize(SETUP.ct.grid), SETUP.ct.values, 3000)
    dense_exterior = BuiltinEngine().influence(replace(SETUP, ct=Image(SETUP.ct.grid, hu)))
    np.testing.assert_array_equal(
        dense_exterior.dose(make_irregular_fluence(157)).values,
        influence.dose(make_irregular_fluence(157)).values,
    )


def test_fluence_of_wrong_length_is_rejected(influence):
    with pytest.raises(ValueError, match="157"):
        influence.dose(np.ones(156))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"grid_mm": 0.3}, "GB.*`grid_mm="),
        ({"grid_mm": 0}, "above 0"),
        ({"grid_mm": 500}, "finer"),
        ({"beams": replace(SETUP.beams, beamlet_mm=0.1)}, "1 to 50 mm"),
        ({"beams": replace(SETUP.beams, gantry_deg=())}, "gantry angle"),
        ({"beams": replace(SETUP.beams, isocenter_mm=(0, 950, 0))}, "isocentre"),
        ({"beams": replace(SETUP.beams, isocenter_mm=(0, 0, 950))}, "isocentre"),
        ({"density_table": ((0, 1), (-1000, 0))}, "ascending"),
        ({"ct": Image(SETUP.ct.grid, np.full(SETUP.ct.grid.shape, -1000))}, "only air"),
        ({"ct": Image(SETUP.ct.grid, np.full(SETUP.ct.grid.shape, np.nan))}, "not numbers"),
        (
            {"structures": SETUP.structures | {"ptv": Structure("", Shape.from_slices(np.arange(2), []))}},
            "no voxel",
        ),
    ],
)
def test_invalid_setup_raises_input_error(changes, message):
    with pytest.raises(InputError, match=message):
        BuiltinEngine().influence(replace(SETUP, **changes))
