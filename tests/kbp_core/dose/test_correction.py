"""Optimisation for the collapsed cone's dose, on the pencil beam's scaled influence."""

from dataclasses import replace

import numpy as np
import pytest

from kbp_core.dose.builtin import BuiltinEngine
from kbp_core.dose.correction import CorrectedInfluence
from kbp_core.geometry.grid import Image
from tests.support.water_phantom import OBJECTIVES, make_irregular_fluence, make_phantom


@pytest.fixture(scope="module")
def island():
    """A solid tumour of radius 16 mm in lung. The target, of radius 23 mm, ends in the lung."""
    setup = make_phantom(inserts=False, grid_mm=6, objectives=(OBJECTIVES[0], OBJECTIVES[-1]))
    z, y, x = np.meshgrid(*setup.ct.grid.axes_mm[::-1], indexing="ij")
    radius_mm = np.sqrt((x - 8) ** 2 + (y + 4) ** 2 + (z - 2) ** 2)
    hu = np.where((radius_mm > 16) & (radius_mm < 58), -750, setup.ct.values)
    return replace(setup, ct=Image(setup.ct.grid, hu))


def test_corrected_influence_gives_the_accurate_dose_and_its_own_transpose(island):
    algorithm = BuiltinEngine().select_algorithm(island)
    influence, ptv = algorithm.create_influence(island), island.voxels("ptv")
    fluence = make_irregular_fluence(influence.beamlet_count)
    corrected = CorrectedInfluence(algorithm, influence, fluence)
    expected = algorithm.compute_dose(influence, fluence).values.flat[ptv]
    assert (expected / influence.dose(fluence).values.flat[ptv]).min() < 0.93
    operator, rows = corrected.operator(ptv), corrected.rows(ptv)
    for dose in (corrected.dose(fluence).values.flat[ptv], operator.forward(fluence), rows @ fluence):
        np.testing.assert_allclose(dose, expected, rtol=5e-3)
    np.testing.assert_allclose(operator.adjoint(expected), expected @ rows, rtol=5e-3)


def test_engine_covers_the_edge_that_a_scaled_pencil_beam_plan_leaves_cold(island):
    engine, ptv = BuiltinEngine(), island.voxels("ptv")
    accurate_gy = engine.optimize(island).dose.values.flat[ptv]
    fluence = BuiltinEngine(algorithm="pencil-beam").optimize(island).fluence
    naive_gy = engine.compute_dose(island, engine.influence(island), fluence).values.flat[ptv]
    assert naive_gy.mean() < 56
    assert accurate_gy.mean() == pytest.approx(60, abs=1)
    assert accurate_gy.std() < 0.75 * (naive_gy * 60 / naive_gy.mean()).std()
