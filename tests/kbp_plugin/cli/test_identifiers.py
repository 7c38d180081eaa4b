"""Patient identifiers, in a matRad input or in file names, reach no output unless that is requested."""

import json
import shutil
from pathlib import Path

import pytest
from pydicom import dcmread
from scipy.io import loadmat

from kbp_core.case.dicom import write_dicom
from kbp_core.case.matfile import write_case
from kbp_core.matio.storage import open_variables, save_variables
from kbp_core.matio.values import get_fields
from kbp_core.simulate.pelvis import create_pelvis_case
from kbp_plugin.cli import exchange

PATIENT_ID = "MRN4711"
PLAN_OPTIONS = "--protocol", "prostate-paper", "--beamlet", 20, "--grid", 8


@pytest.fixture(scope="module")
def matrad_case(tmp_path_factory):
    write_case(
        plain := tmp_path_factory.mktemp("plain") / "case.mat", create_pelvis_case(0, pixel_mm=6, slice_mm=6)
    )
    with open_variables(plain) as variables:
        ct = get_fields(variables["ct"]) | {"dicomMeta": {"PatientID": PATIENT_ID}}
        save_variables(path := tmp_path_factory.mktemp("cohort") / "case.mat", variables | {"ct": ct})
    return path


def has_patient_id(path):
    ct = loadmat(path, simplify_cells=True)["ct"]
    return PATIENT_ID in str({name: value for name, value in ct.items() if not name.startswith("cube")})


@pytest.mark.parametrize("flags", [(), ("--keep-identifiers",)])
def test_matrad_outputs_have_identifiers_only_on_request(kbp, matrad_case, flags):
    kbp("predict", matrad_case, "--out", "pushed.mat", *flags)
    kbp("plan", matrad_case, "--out", "plan", *PLAN_OPTIONS, *flags)
    kbp("batch", matrad_case.parent, "--predict-only", "--jobs", 1, "--out", "batch", *flags)
    kbp("review", "batch", "--accept", "case", *flags)
    paths = "pushed.mat", "plan/plan.mat", "batch/cases/case/objectives.mat", "batch/review/approved/case.mat"
    assert {path: has_patient_id(path) for path in paths} == dict.fromkeys(paths, bool(flags))


def test_matrad_workspace_keeps_identifiers(matrad_case, tmp_path):
    shutil.copy(matrad_case, tmp_path / "case.mat")
    (tmp_path / "request.json").write_text(json.dumps({"action": "predict", "options": {}}))
    exchange.serve_request(tmp_path)
    assert has_patient_id(tmp_path / "reply.mat")


def test_file_names_reach_the_terminal_but_no_output(kbp):
    Path("cohort").mkdir()
    write_dicom(create_pelvis_case(0, pixel_mm=6, slice_mm=6), directory := Path("cohort/a"), label="a")
    for path in list(directory.iterdir()):
        path.rename(path.with_name(f"{PATIENT_ID} {path.name}"))
    first_slice = min(directory.glob("*CT*"))
    foreign_slice = dcmread(first_slice)
    foreign_slice.PatientID = "other"
    foreign_slice.save_as(directory / f"{PATIENT_ID} stranger.dcm")
    (directory / f"{PATIENT_ID} notes.dcm").write_text("Not DICOM")
    damaged = shutil.copytree(directory, Path("cohort/b")) / first_slice.name
    damaged.write_bytes(damaged.read_bytes()[:-100])
    Path("cohort/c").mkdir()
    shutil.copy(next(directory.glob("*RS*")), "cohort/c")

    assert f"{PATIENT_ID} stranger.dcm" in kbp("inspect", directory).out
    assert kbp("plan", directory, "--out", "out/plan", "--beamlet", 20, "--grid", 8).code == 0
    assert kbp("plan", "cohort/c", "--density", "water", "--out", "out/water", *PLAN_OPTIONS).code == 0
    assert damaged.name in kbp("batch", "cohort", "--predict-only", "--jobs", 1, "--out", "out/batch").out
    assert "another patient" in Path("out/plan/result.json").read_text()
    assert "truncated or damaged" in Path("out/batch/summary.csv").read_text()
    outputs = [path for path in Path("out").rglob("*") if path.is_file()]
    assert [path for path in outputs if PATIENT_ID.encode() in path.read_bytes()] == []
