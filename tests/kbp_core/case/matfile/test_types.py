from dataclasses import replace

from scipy.io import loadmat

from kbp_core.case.matfile import write_setup
from kbp_core.domain.case import Structure
from tests.support.matfile_phantom import make_case, make_setup


def test_targets_without_objectives_are_still_targets(tmp_path):
    setup = make_setup(phantom := make_case())
    shape = setup.structures["ptv"].shape
    kinds = {"Prostate": "", "GTV 1": "", "Boost": "PTV", "Lungs-GTV": "TARGET", "PTV_ring": ""}
    added = {name: Structure(name, shape, kind=kind) for name, kind in kinds.items()}
    roles = {"ctv": added["Prostate"], "lungs": added["Lungs-GTV"]}
    case = replace(phantom, structures=(*phantom.structures, *added.values()))
    write_setup(tmp_path / "a.mat", case, replace(setup, structures={**setup.structures, **roles}))
    cst = loadmat(tmp_path / "a.mat", simplify_cells=True)["cst"]
    assert [row[2] for row in cst if row[1] in added] == ["TARGET", "TARGET", "TARGET", "OAR", "OAR"]
