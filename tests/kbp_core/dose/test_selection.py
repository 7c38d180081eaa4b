"""The default algorithm is the collapsed cone wherever the pencil beam misstates the target's dose."""

from dataclasses import replace

import numpy as np
import pytest

from kbp_core.domain.case import Structure
from kbp_core.domain.materials import Materials
from kbp_core.dose.builtin import BuiltinEngine
from kbp_core.dose.selection import choose_algorithm, diagnose_algorithm
from kbp_core.geometry.grid import Image
from kbp_core.geometry.shape import Shape
from tests.support.water_phantom import make_phantom

WATER = make_phantom(inserts=False, grid_mm=3)
GRID = WATER.ct.grid
Z, Y, X = np.meshgrid(*GRID.axes_mm[::-1], indexing="ij")


def create_ball(offset_mm, radius_mm):
    """Return a ball at `offset_mm` from the centre of the target, whose radius is 23 mm."""
    x, y, z = np.add((8, -4, 2), offset_mm)
    return (X - x) ** 2 + (Y - y) ** 2 + (Z - z) ** 2 < radius_mm**2


def insert_ball(offset_mm, radius_mm, hu):
    return replace(WATER, ct=Image(GRID, np.where(create_ball(offset_mm, radius_mm), hu, WATER.ct.values)))


def replace_structure(role, mask):
    return replace(WATER, structures={**WATER.structures, role: Structure(role, Shape.from_mask(GRID, mask))})


@pytest.mark.parametrize(
    ("offset_mm", "radius_mm", "hu", "expected"),
    [
        pytest.param((0, -35, 0), 12, 1200, "pencil-beam", id="bone beside the target"),
        pytest.param((0, 0, 0), 3, 3000, "pencil-beam", id="fiducial marker"),
        pytest.param((0, 25, 0), 3, -1000, "pencil-beam", id="small bubble"),
        pytest.param((0, 55, 0), 15, -1000, "pencil-beam", id="distant gas"),
        pytest.param((0, 0, 48), 10, 3000, "pencil-beam", id="metal at another level"),
        pytest.param((0, 30, 0), 15, -1000, "collapsed-cone", id="rectal gas"),
        pytest.param((0, 0, 0), 8, -1000, "collapsed-cone", id="cavity in the target"),
        pytest.param((-75, 0, 0), 20, 3000, "collapsed-cone", id="prosthesis"),
    ],
)
def test_density_decides_the_algorithm(offset_mm, radius_mm, hu, expected):
    setup = insert_ball(offset_mm, radius_mm, hu)
    assert choose_algorithm(setup) == expected
    if expected == "pencil-beam":  # then the two must agree at the target
        influence = BuiltinEngine().influence(setup)
        fluence, ptv = np.ones(influence.beamlet_count), setup.voxels("ptv")
        pencil_gy, cone_gy = (
            BuiltinEngine(algorithm=name).compute_dose(setup, influence, fluence).values.flat[ptv]
            for name in ("pencil-beam", "collapsed-cone")
        )
        assert cone_gy.mean() == pytest.approx(pencil_gy.mean(), rel=0.015)
        assert np.percentile(cone_gy, 5) == pytest.approx(np.percentile(pencil_gy, 5), rel=0.02)


def test_lungs_wide_targets_and_targets_at_the_skin_get_the_collapsed_cone():
    assert choose_algorithm(WATER) == "pencil-beam"
    lung_in_water = replace_structure("lungs", create_ball((-70, 0, 0), 15))
    assert choose_algorithm(lung_in_water) == "pencil-beam"
    assert (
        choose_algorithm(replace(lung_in_water, ct=insert_ball((-70, 0, 0), 15, -750).ct)) == "collapsed-cone"
    )
    for role, mask in (
        ("ptv", (abs(X) < 80) & (abs(Y) < 30) & (abs(Z) < 50)),
        ("ptv", create_ball((0, -55, 0), 20)),
    ):
        assert choose_algorithm(replace_structure(role, mask)) == "collapsed-cone"


def test_assigned_density_replaces_the_ct_in_the_choice_and_in_the_dose():
    gas = insert_ball((0, 30, 0), 15, -1000)
    override = Structure("gas", Shape.from_mask(GRID, create_ball((0, 30, 0), 15)), density=1.0)
    filled = replace(gas, materials=Materials(structures=(override,)))
    assert choose_algorithm(filled) == "pencil-beam"
    engine = BuiltinEngine(algorithm="collapsed-cone")
    influence = engine.influence(filled)
    fluence = np.ones(influence.beamlet_count)
    expected = engine.compute_dose(WATER, engine.influence(WATER), fluence).values
    np.testing.assert_allclose(engine.compute_dose(filled, influence, fluence).values, expected, atol=1e-4)


def test_pencil_beam_needs_review_only_where_it_is_inaccurate():
    gas = insert_ball((0, 30, 0), 15, -1000)
    assert not list(diagnose_algorithm(WATER, "pencil-beam"))
    assert [d.needs_review for d in diagnose_algorithm(gas, "pencil-beam")] == [True]
    assert [d.needs_review for d in diagnose_algorithm(gas, "collapsed-cone")] == [False]
