"""`--deliverable`, from the command line to the exported files and back."""

import csv
import hashlib
import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from pydicom import dcmread

import kbp_plugin
from benchmarks.export_check import find_limit_violations
from kbp_core.case.dicom import write_dicom
from kbp_core.case.read import read_case
from kbp_core.domain.case import PastPlan
from kbp_core.dose.machine import load_bundled_machine
from kbp_core.matio.storage import open_variables
from kbp_core.matio.values import get_fields
from kbp_plugin.review import ReviewFolder
from tests.kbp_core.dose.test_machine import write_machine
from tests.support.export_checks import compare_recalculated_dose, find_dciodvfy_errors
from tests.support.panel_cases import (
    COARSE,
    COARSE_OPTIONS,
    create_small_lung,
    write_small_prostate,
    write_three_beam_protocol,
    write_wide_leaf_protocol,
)

PATIENT_ID = "Secret-4711"


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("inputs")
    write_dicom(create_small_lung(), directory / "lung", label=PATIENT_ID)
    for path in list((directory / "lung").iterdir()):  # as planning systems name them
        path.rename(path.with_suffix(f".{PATIENT_ID}.dcm"))
    write_small_prostate(directory / "prostate.mat")
    return directory


@pytest.fixture(scope="module")
def plan(inputs):
    prediction = kbp_plugin.predict(
        inputs / "prostate.mat", protocol=write_wide_leaf_protocol("prostate", inputs)
    )
    return kbp_plugin.plan(prediction, technique="segments", **COARSE)


@pytest.fixture(scope="module")
def first_save(plan, tmp_path_factory):
    kbp_plugin.save(plan, directory := tmp_path_factory.mktemp("saved"))
    return directory


@pytest.fixture
def saved(first_save, tmp_path):
    return shutil.copytree(first_save, tmp_path, dirs_exist_ok=True)


def write_lung_protocol(directory):
    """Write a protocol with fixed objectives, since planning to goals with coarse beams takes many rounds."""
    path = write_wide_leaf_protocol("lung", directory)
    path.write_text("goal_driven = false\n" + path.read_text("utf-8"), "utf-8")
    return path


def verify_export(directory):
    result = json.loads((directory / "result.json").read_bytes())
    assert find_limit_violations(directory / "dicom" / "RP.dcm", result["delivery"]["limits"]) == []
    gamma_pct, worst_pct = compare_recalculated_dose(directory / "dicom")
    assert gamma_pct >= 99 and worst_pct < 0.5
    return result


def read_files(directory):
    return {
        str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("*") if path.is_file()
    }


@pytest.mark.skipif(not shutil.which("dciodvfy"), reason="dciodvfy (dicom3tools) is not installed")
def test_exported_files_conform_to_dicom(first_save):
    assert find_dciodvfy_errors(first_save / "dicom") == []


def test_arcs_from_dicom(kbp, inputs):
    options = "--protocol", write_lung_protocol(inputs), "--algorithm", "pencil-beam", *COARSE_OPTIONS
    command_result = kbp("plan", inputs / "lung", "--out", "out", "--deliverable", *options)
    assert command_result.code == 0, command_result.err
    result = verify_export(Path("out"))
    assert result["dicom"]["files"] == ["RD.dcm", "RP.dcm", "RS.dcm"]
    inspection = json.loads(kbp("inspect", "out/dicom", "--json").out)
    assert inspection["plan"]["technique"] == "arc" and inspection["ct"]
    assert inspection["plan"]["arc"] == pytest.approx(result["arc"], abs=0.1)
    report = Path("out/report.html").read_text()
    for text in (command_result.out, report):
        assert f"{result['delivery']['monitor_units']:.1f} MU" in text
        assert all(
            phrase in text for phrase in ("Ideal", "Deliverable", "1 MU gives 1 cGy", "Modulation index")
        )
    assert PATIENT_ID not in command_result.out + command_result.err + report + json.dumps(result)
    assert "Ideal" in ReviewFolder("out").decide(".", "accepted", reason="Checked").report.read_text()
    (unrelated_file := inputs / "lung" / "notes.txt").write_text("Not read, so no change.")
    assert ReviewFolder("out").get_item(".").status == "accepted"
    last = max(inputs.glob("lung/CT*"))
    last.replace(unrelated_file.with_name(".hidden"))
    assert ReviewFolder("out").get_item(".").status == "stale"
    assert read_case("out/dicom").ct is None
    unrelated_file.with_name(".hidden").replace(last)


def test_an_export_stores_its_physics_and_assumptions(inputs, tmp_path):
    """A structure set alone, with a clinic's density table and a 15 MV beam, and then moved beside its CT."""
    machine = write_machine(
        tmp_path / "m.mat", version=2, distances=len(load_bundled_machine().ssd_mm), energy=15
    )
    protocol = write_lung_protocol(tmp_path)
    text = re.sub(r"(?ms)^density_table = \[.*?\]\s*,?\s*\]", "", protocol.read_text())
    protocol.write_text(f"density_table = [[-1000, 0], [0, 0.8], [3000, 2]]\n{text}")
    prediction = kbp_plugin.predict(next(inputs.glob("lung/RS*")), protocol=protocol, density="water")
    with kbp_plugin.open_engine("builtin", machine=machine) as engine:
        plan = kbp_plugin.plan(prediction, engine=engine, deliverable=True, beamlet_mm=15, grid_mm=8)
    assert any("is assumed" in reason for reason in plan.review_reasons)
    kbp_plugin.save(plan, tmp_path / "out")
    delivery = json.loads((tmp_path / "out/result.json").read_bytes())["delivery"]
    assert delivery["machine_sha256"] == hashlib.sha256(machine.read_bytes()).hexdigest()
    moved = (tmp_path / "out/dicom").rename(tmp_path / "moved")
    assert {b.ControlPointSequence[0].NominalBeamEnergy for b in dcmread(moved / "RP.dcm").BeamSequence} == {
        15
    }

    recalculated = kbp_plugin.recalculate(moved, machine=machine)
    np.testing.assert_allclose(recalculated.values, plan.solution.dose.values, atol=0.25)
    on_ct = kbp_plugin.recalculate([inputs / "lung", moved], machine=machine).resample(recalculated.grid)
    high_dose_mask = recalculated.values > 45
    assert on_ct.values[high_dose_mask].mean() == pytest.approx(
        recalculated.values[high_dose_mask].mean(), rel=0.05
    )
    with pytest.raises(kbp_plugin.InputError, match="machine"):
        kbp_plugin.recalculate(moved)
    with pytest.raises(kbp_plugin.InputError, match=r"15 MV.*6 MV"):
        kbp_plugin.recalculate(moved, machine=write_machine(tmp_path / "other.mat", version=2, energy=6))


@pytest.mark.usefixtures("saved")
def test_segments_from_a_matrad_file(plan, tmp_path):
    result = verify_export(tmp_path)
    assert "CT0001.dcm" in result["dicom"]["files"]
    assert result["metrics"] != result["ideal"]["metrics"] == plan.ideal.scorecard.metrics
    with open_variables(tmp_path / "plan.mat") as variables:
        assert "w" not in get_fields(variables["resultGUI"])


@pytest.mark.usefixtures("saved")
def test_saving_again_removes_the_earlier_export(plan, tmp_path):
    first = read_files(tmp_path / "dicom")
    shutil.copy(tmp_path / "dicom" / "CT0001.dcm", tmp_path / "dicom" / "CT9999.dcm")  # of a longer scan
    (tmp_path / "dicom" / ".DS_Store").write_text("")
    kbp_plugin.save(plan, tmp_path)
    second = read_files(tmp_path / "dicom")
    assert second.keys() == {*first, ".DS_Store"} and all(first[name] != second[name] for name in first)
    (tmp_path / "dicom" / ".DS_Store").unlink()
    kbp_plugin.save(plan.ideal, tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["plan.mat", "report.html", "result.json"]


@pytest.mark.parametrize("name", ["notes.txt", "RP copy.dcm", "CT9999.dcm"])
@pytest.mark.usefixtures("saved")
def test_users_files_are_never_removed(plan, inputs, tmp_path, name):
    source = next(inputs.glob("lung/CT*")) if name.startswith("CT") else tmp_path / "dicom" / "RP.dcm"
    shutil.copy(source, tmp_path / "dicom" / name)
    before = read_files(tmp_path)
    with pytest.raises(kbp_plugin.InputError, match=f"{name} is not from an earlier export"):
        kbp_plugin.save(plan, tmp_path)
    assert read_files(tmp_path) == before
    kbp_plugin.save(plan.ideal, tmp_path)
    assert list(read_files(tmp_path / "dicom")) == [name]


def test_an_export_that_is_the_input_is_kept(kbp, first_save, tmp_path):
    shutil.copytree(first_save, tmp_path / "out")
    before = read_files(tmp_path)
    command_result = kbp("plan", "out/dicom", "--out", "out")
    assert command_result.code == 2 and "is the input" in command_result.err
    assert read_files(tmp_path) == before


@pytest.mark.usefixtures("saved")
def test_a_failed_export_leaves_the_earlier_plan(plan, tmp_path):
    before = read_files(tmp_path)
    seated_patient = replace(plan.patient, case=replace(plan.patient.case, position="SITTING"))
    with pytest.raises(kbp_plugin.InputError, match="SITTING"):
        kbp_plugin.save(replace(plan, patient=seated_patient), tmp_path)
    assert read_files(tmp_path) == before


def test_a_deliverable_batch(kbp, inputs, tmp_path):
    (tmp_path / "cohort").mkdir()
    shutil.copy(inputs / "prostate.mat", tmp_path / "cohort")
    command = (
        "batch",
        "cohort",
        "--out",
        "out",
        "--deliverable",
        "--protocol",
        write_three_beam_protocol(inputs),
    )
    assert kbp(*command, "--predict-only").code == 2
    assert kbp(*command, *COARSE_OPTIONS, "--jobs", 1).code == 0
    (row,) = csv.DictReader(Path("out/summary.csv").read_text().splitlines())
    result = json.loads(Path("out", row["folder"], "result.json").read_bytes())
    assert float(row["monitor_units"]) == result["delivery"]["monitor_units"]
    assert read_case(Path("out", row["folder"])).plan.fractions == 39
    assert [item.status for item in ReviewFolder("out").queue()] in (["open"], ["flagged"])


def test_inspect_reports_a_conflicting_prescription(kbp, tmp_path):
    case = write_small_prostate(tmp_path / "case.mat", plan=PastPlan(39, 78.0))
    same, other = (
        json.loads(kbp("inspect", case, "--prescription", prescription, "--json").out)
        for prescription in ("78/39", "60/20")
    )
    assert other["prescription"] == {"dose_gy": 60, "fractions": 20}
    assert len(other["warnings"]) == len(same["warnings"]) + 1 and "60 Gy / 20" in other["warnings"][-1]
    assert kbp("inspect", case, "--prescription", "2/39").code == 2


def test_the_water_note_persists_through_repeated_pushes(inputs, tmp_path):
    kbp_plugin.push(kbp_plugin.predict(inputs / "prostate.mat", density="water"), tmp_path / "a.mat")
    kbp_plugin.push(kbp_plugin.predict(tmp_path / "a.mat"), tmp_path / "b.mat")
    assert any("water" in note for note in kbp_plugin.predict(tmp_path / "b.mat").notes)
    assert not any("water" in note for note in kbp_plugin.predict(inputs / "prostate.mat").notes)
