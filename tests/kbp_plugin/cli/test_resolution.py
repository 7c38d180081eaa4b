"""Every interface solves a linear program at the same resolution."""

import json

import pytest

import kbp_plugin
from kbp_core.learn.model_file import write_model
from tests.support.head_neck import create_average_model
from tests.support.openkbp_cases import write_openkbp_case


@pytest.fixture
def neck_case(tmp_path):
    write_openkbp_case(tmp_path / "cohort" / "neck")
    return tmp_path / "cohort" / "neck"


def test_the_interfaces_agree(kbp, neck_case, tmp_path):
    write_model(model := tmp_path / "model.json", create_average_model())
    setup = kbp_plugin.plan(kbp_plugin.predict(neck_case, model=model), solver="lp", grid_mm=12).setup
    assert (setup.beams.beamlet_mm, setup.grid_mm) == (15, 12)
    options = "--model", model, "--solver", "lp", "--grid", 12
    assert kbp("plan", neck_case, "--out", "one", *options).code == 0
    assert kbp("batch", neck_case.parent, "--out", "all", "--jobs", 1, *options).code == 0
    for directory in ("one", "all/cases/neck"):
        result = json.loads((tmp_path / directory / "result.json").read_bytes())
        assert (result["beams"]["beamlet_mm"], result["grid_mm"]) == (15, 12)
        assert result["source"]["planning"].items() >= {"solver": "lp", "machine_sha256": None}.items()
        assert result["source"]["resolution"] == {"beamlet_mm": 15, "grid_mm": 12, "arc_step_deg": None}


def test_an_explicit_resolution_is_not_coarsened(neck_case):
    patient = kbp_plugin.load(neck_case)
    protocol = (
        patient.replace_resolution(beamlet_mm=patient.protocol.beams.beamlet_mm)
        .coarsen_for_linear_program()
        .protocol
    )
    assert (protocol.beams.beamlet_mm, protocol.solver.grid_mm) == (patient.protocol.beams.beamlet_mm, 5)
