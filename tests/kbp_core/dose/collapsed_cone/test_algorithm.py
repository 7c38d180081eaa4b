"""In water, the collapsed cone gives the pencil beam's dose for the same setup, machine and fluence."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.ndimage import maximum_filter, minimum_filter

from kbp_core.domain.setup import Beams
from kbp_core.dose.collapsed_cone.algorithm import SetupCollapsedCone
from kbp_core.dose.collapsed_cone.fluence import create_fluence_maps
from kbp_core.dose.machine import load_bundled_machine, read_machine
from kbp_core.dose.pencil_beam.calibration import compute_weight_per_mu
from kbp_core.dose.pencil_beam.influence import PencilBeamInfluence
from tests.conftest import MATRAD
from tests.support.water_phantom import make_irregular_fluence, make_phantom

BUNDLED = load_bundled_machine()
MACHINES = {
    "bundled": BUNDLED,
    "harder": replace(BUNDLED, attenuation_per_mm=0.0038, buildup_per_mm=np.array([0.2, 0.014, 0.0045])),
    "shorter": replace(
        BUNDLED, sad_mm=800.0, penumbra_fwhm_mm=7.0, kernels_per_mm2=3 * BUNDLED.kernels_per_mm2
    ),
}


def compute_both_doses(setup, machine, create_fluence=make_irregular_fluence, **options):
    influence = PencilBeamInfluence(setup, machine, **options)
    fluence = create_fluence(influence.beamlet_count)
    fluence_maps = create_fluence_maps(
        setup.beams, influence.beamlet_beams, influence.beamlet_positions_mm, fluence
    )
    return SetupCollapsedCone(setup, machine).compute_dose(fluence_maps).values, influence.dose(
        fluence
    ).values


def assert_agreement_in_water(machine, beamlet_mm):
    setup = make_phantom(inserts=False, beamlet_mm=beamlet_mm, grid_mm=3)
    dose, expected = compute_both_doses(setup, machine)
    ptv = setup.voxels("ptv")
    assert dose.flat[ptv].mean() == pytest.approx(expected.flat[ptv].mean(), rel=0.01)
    # A dose passes within 2 % of the maximum, or within a third of the change to a neighbour: 1 mm.
    tolerance = 0.02 * expected.max() + (maximum_filter(expected, 3) - minimum_filter(expected, 3)) / 6
    assert np.mean((np.abs(dose - expected) < tolerance)[expected > 0.1 * expected.max()]) > 0.99
    assert not dose[:, :2].any()  # outside the body


@pytest.mark.parametrize(
    ("name", "beamlet_mm"), [("bundled", 5), ("bundled", 4.8), ("harder", 10), ("shorter", 5)]
)
def test_dose_in_water_matches_the_pencil_beam(name, beamlet_mm):
    assert_agreement_in_water(MACHINES[name], beamlet_mm)


@pytest.mark.matrad
def test_dose_in_water_matches_a_matrad_machine_file():
    assert_agreement_in_water(read_machine(MATRAD / "matRad/basedata/photons_Generic.mat"), 5)


def test_100_mu_give_1_gy_at_the_maximum_of_the_reference_field():
    setup = replace(make_phantom(inserts=False, grid_mm=2.5), beams=Beams((0.0,), (0.0, -66.25, 0.0), 4.0))
    weight = 100 * compute_weight_per_mu(BUNDLED, 4.0)
    indices = np.indices((25, 25)).reshape(2, -1).T - 12
    dose, expected = compute_both_doses(
        setup, BUNDLED, lambda count: np.full(count, weight), beamlet_indices=indices
    )
    assert dose[24, :, 44].max() == pytest.approx(1, abs=0.015)
    assert dose[24, 40, 44] == pytest.approx(expected[24, 40, 44], rel=0.01)


def test_duplicate_beamlets_add_up():
    positions_mm = np.array([[-5.0, 10], [-5, 10], [5, 10]])
    beams = Beams((0.0, 90.0), (1.0, 2.0, 3.0), 5.0)
    (fluence_map,) = create_fluence_maps(beams, np.array([1, 1, 1]), positions_mm, np.array([1.0, 2, 4]))
    assert fluence_map.weights.tolist() == [[3], [0], [4]]
    assert fluence_map.u_edges_mm.tolist() == [-7.5, -2.5, 2.5, 7.5]
    assert fluence_map.axes[2] == pytest.approx([-1, 0, 0])  # from the patient's left
    with pytest.raises(ValueError, match=r"fluence of shape \(2,\)"):
        create_fluence_maps(beams, np.array([1, 1, 1]), positions_mm, np.ones(2))
