import pytest

from kbp_core.dose.builtin import BuiltinEngine
from kbp_core.dose.pencil_beam.algorithm import PencilBeamAlgorithm
from kbp_core.dose.registry import ALGORITHMS, create_algorithm
from kbp_core.errors import InputError
from kbp_core.geometry.grid import Image
from tests.support.water_phantom import OBJECTIVES, make_phantom


class HalvedPencilBeam(PencilBeamAlgorithm):
    name = "halved"

    def compute_dose(self, influence, fluence):
        dose = influence.dose(fluence)
        return Image(dose.grid, dose.values / 2)


@pytest.mark.parametrize("name", ALGORITHMS)
def test_algorithm_is_registered_under_its_name(name):
    assert create_algorithm(name).name == name


def test_unknown_algorithm_error_lists_the_names():
    with pytest.raises(InputError, match=r'`algorithm="monte-carlo"`.*pencil-beam'):
        BuiltinEngine(algorithm="monte-carlo")


def test_one_registry_entry_selects_the_reported_dose(monkeypatch):
    monkeypatch.setitem(ALGORITHMS, "halved", f"{__name__}:HalvedPencilBeam")
    setup = make_phantom(beamlet_mm=20, grid_mm=10, objectives=(OBJECTIVES[0], OBJECTIVES[-1]))
    default, halved = (BuiltinEngine(algorithm=name).optimize(setup) for name in ("pencil-beam", "halved"))
    ptv, influence = setup.voxels("ptv"), BuiltinEngine().influence(setup)
    # The optimiser makes up for the algorithm's lower dose.
    assert halved.dose.values.flat[ptv].mean() == pytest.approx(
        default.dose.values.flat[ptv].mean(), rel=0.01
    )
    assert influence.dose(halved.fluence).values.flat[ptv].mean() == pytest.approx(120, rel=0.03)
