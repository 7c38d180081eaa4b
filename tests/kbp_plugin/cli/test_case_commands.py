import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import kbp_plugin as api
from kbp_core.case.dicom import write_dicom
from kbp_core.domain.case import PastPlan, Structure
from kbp_core.planning.planner import Planner
from kbp_core.simulate.pelvis import create_pelvis_case
from kbp_plugin.api.cases import sample_case
from matrad_bridge import MatradEngine
from tests.conftest import SHARED
from tests.support.panel_cases import write_small_prostate, write_three_beam_protocol

SAMPLE = sample_case("prostate")
COARSE = ("--beamlet", 15, "--grid", 6)


def test_the_demo_meets_every_goal(kbp):
    command_result = kbp("demo", "--json")
    result = json.loads(command_result.out)
    assert command_result.code == 0
    assert all(goal["passed"] for goal in result["goals"])
    assert not result["needs_review"]
    assert {"site", "model", "features", "objectives", "warnings", "weights", "seconds"} <= result.keys()
    assert {"v54.3_pct", "v70_pct", "d99_gy", "mean_gy", "max_gy"} <= result["metrics"]["rectum"].keys()
    assert json.loads(Path("kbp-demo/result.json").read_text()) == result
    stored = {
        s["role"]: s for s in json.loads(kbp("inspect", "kbp-demo/plan.mat", "--json").out)["structures"]
    }
    assert stored["rectum"]["dose"]["mean_gy"] == pytest.approx(
        result["metrics"]["rectum"]["mean_gy"], abs=0.2
    )


def test_predict_pushes_what_it_shows(kbp):
    first = json.loads(kbp("predict", SAMPLE, "--out", "pushed.mat", "--json").out)
    second = json.loads(kbp("predict", "pushed.mat", "--out", "twice.mat", "--json").out)
    assert second["objectives"] == first["objectives"]
    assert any("Rectum" in line for line in second["replaced"])
    assert f"{first['weights']['bladder']:.3f}" in kbp("predict", SAMPLE).out


def test_weights_accept_decimal_commas_and_spaces(kbp):
    spellings = ["bladder=.5,rectum=.444", "Bladder=0,5; rectum=0,444", "bladder = 0.5, rectum = 0.444,"]
    for text in spellings:
        weights = json.loads(kbp("predict", SAMPLE, "--weights", text, "--json").out)["weights"]
        assert [weights["bladder"], weights["rectum"]] == pytest.approx([0.5, 0.444])


def test_names_are_escaped_in_the_terminal_and_the_report(kbp):
    case, name = create_pelvis_case(0, pixel_mm=4), "<b>x</b> [red]$é$"
    structures = tuple(Structure(name, s.shape) if s.name == "Bladder" else s for s in case.structures)
    write_dicom(replace(case, structures=structures), Path("case"), label="Test")
    command_result = kbp("plan", "case", "--map", f"bladder={name}", "--out", "out", *COARSE)
    assert name in command_result.out
    html = Path("out/report.html").read_text("utf-8")
    assert "&lt;b&gt;x&lt;/b&gt;" in html
    assert "<b>x" not in html
    assert "http" not in html.replace("base64,", "\0").split("\0")[0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["predict", "absent.mat"], "absent.mat: no such file"),
        (["predict", "case.mat", "--out", "case.mat"], "case.mat"),
        (["predict", "case.mat", "--out", "out.txt"], ".mat"),
        (["predict", "case.mat", "--map", "ptv"], "ptv=PTV_68"),
        (["predict", "case.mat", "--site", "knee"], "prostate"),
        (["predict", "case.mat", "--model", "case.mat"], "kbp train"),
        (["predict", "case.mat", "--prescription", "78"], "78/39"),
        (["predict", "case.mat", "--weights", "blader=1"], "bladder"),
        (["predict", "case.mat", "--weights", "rectum=nan"], "rectum"),
        (["predict", "case.mat", "--weights", "rectum=-1"], "rectum"),
        (["plan", "case.mat", "--out", "out", "--grid", "0"], "--grid"),
        (["plan", "case.mat", "--out", "case.mat"], "--out to a directory"),
        (["plan", "case.mat", "--out", "out", "--engine", "matrad", "--matrad", "."], ""),
        (["invert", "case.mat"], "no dose"),
    ],
)
def test_bad_input_gets_one_message_and_changes_nothing(kbp, arguments, message):
    shutil.copy(SAMPLE, "case.mat")
    command_result = kbp(*arguments, "--json")
    assert (command_result.code, command_result.out) == (2, "")
    assert message in command_result.err
    assert command_result.err.count("kbp: ") == 1
    assert [path.name for path in Path().iterdir()] == ["case.mat"]
    assert Path("case.mat").read_bytes() == SAMPLE.read_bytes()


@pytest.mark.matrad
def test_real_matrad_makes_the_plan_that_the_builtin_engine_previews(tmp_path):
    prediction = api.predict(
        write_small_prostate(tmp_path / "case.mat", spacing_mm=8),
        protocol=write_three_beam_protocol(tmp_path),
    )
    builtin_plan = api.plan(prediction, beamlet_mm=25, grid_mm=8)
    with MatradEngine(warm_start=False) as engine:  # an independent check
        matrad_plan = Planner(engine).plan_setup(builtin_plan.patient, builtin_plan.setup)
    builtin_metrics, matrad_metrics = builtin_plan.scorecard.metrics, matrad_plan.scorecard.metrics
    for role in ("bladder", "rectum"):
        assert matrad_metrics[role]["v70_pct"] == pytest.approx(builtin_metrics[role]["v70_pct"], abs=1)
    assert matrad_metrics["ptv"]["d99_gy"] == pytest.approx(builtin_metrics["ptv"]["d99_gy"], abs=0.5)


def test_doctor_prints_remedies(kbp):
    command_result = kbp("doctor", "--matrad", "nowhere")
    assert command_result.code == 1
    assert "To fix" in command_result.out and "MATRAD_ROOT" in command_result.out


def test_review_reasons_come_first_and_model_details_last(kbp):
    text = kbp("predict", SAMPLE, "--prescription", "74/37").out
    headings = "Needs review", "Structures", "Bladder weight", "Model details", "The paper names no units"
    assert sorted(headings, key=text.index) == list(headings)
    assert "ov_0.4" not in text


def test_a_blocked_prediction_prints_no_weights(kbp):
    text = kbp("predict", write_small_prostate(Path("case.mat"), plan=PastPlan(fractions=30))).out
    assert "prescription in doubt" in text and "Needs review" in text
    assert "Bladder weight" not in text


@pytest.mark.shared
@pytest.mark.parametrize(
    "sources",
    [
        ["prostate-cort/case.mat"],
        ["prostate-eclipse"],
        ["lung-ct"],
        ["beam-doses"],
        *(
            ["lung-sbrt/RS.dcm", f"lung-sbrt/{plan}"]
            for plan in ("eclipse-imrt", "eclipse-vmat", "monaco-vmat", "pinnacle-imrt")
        ),
    ],
)
def test_inspect_reads_every_real_set(kbp, sources):
    inspection = json.loads(kbp("inspect", *(SHARED / source for source in sources), "--json").out)
    assert len(inspection["structures"]) >= 6
    assert all(structure["volume_cc"] > 0 for structure in inspection["structures"])
