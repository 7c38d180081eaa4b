"""A case of an unknown site, from a goals file and targets alone: plan, score, push, batch and review."""

import json
from dataclasses import replace

import pytest

import kbp_plugin
from kbp_core.case.matfile import write_case
from kbp_core.case.read import read_case
from kbp_plugin.cli.exchange import serve_request
from tests.support.pelvis import BODY, HU, build_case, build_ellipsoid, write_directory

GOALS = """structure;metric;goal;variation;priority;points
Tumour A;V95%[%];>=95;90;1;10
Duct;D0.1cc[Gy];<=20;25;2;5
"""
COARSE = ("--beamlet", 10, "--grid", 6)
OPTIONS = (
    "--goals",
    "goals.csv",
    "--target",
    "Tumour A=40",
    "--target",
    "Tumour B=30",
    "--prescription",
    "40/10",
)


@pytest.fixture(autouse=True)
def write_inputs(tmp_path):
    structures = (
        BODY,
        build_ellipsoid("Tumour A", (-40, 0, 0), (21, 21, 21)),
        build_ellipsoid("Tumour B", (50, 0, 0), (16, 16, 16)),
        build_ellipsoid("Duct", (-40, 45, 0), (11, 11, 31)),
        build_ellipsoid("Scar", (0, -60, 0), (11, 11, 11)),
    )
    write_case(tmp_path / "case.mat", replace(build_case(), structures=structures))
    (tmp_path / "goals.csv").write_text(GOALS)


def run_json(kbp, *arguments):
    result = kbp(*arguments, "--json")
    assert result.code == 0, result.err
    return json.loads(result.out)


def test_plan_meets_the_goals_and_a_changed_goal_makes_its_decision_stale(kbp, tmp_path):
    plan = run_json(kbp, "plan", "case.mat", "--out", "plan", *OPTIONS, *COARSE)
    assert (plan["model"], plan["site"], plan["score"]["max_points"]) == (None, "generic", 15)
    statuses = [(goal["structure"], goal["status"]) for goal in plan["goals"]]
    assert statuses == [("Tumour A", "passed"), ("Duct", "passed"), ("Tumour B", "passed")]
    assert 30 <= plan["metrics"]["tumour_b"]["mean_gy"] < 36
    assert [entry["name"] for entry in plan["other_structures"]] == ["Scar"]
    scored = run_json(kbp, "score", "plan/plan.mat", *OPTIONS)
    assert scored["score"] == pytest.approx(plan["score"], abs=0.5)

    assert run_json(kbp, "review", "plan", "--accept", ".")["cases"][0]["status"] == "accepted"
    (tmp_path / "goals.csv").write_text(GOALS.replace(";", ","))
    assert run_json(kbp, "review", "plan")["cases"][0]["status"] == "accepted"
    (tmp_path / "goals.csv").write_text(GOALS.replace("<=20", "<=15"))
    assert run_json(kbp, "review", "plan")["cases"][0]["status"] == "stale"


def test_predict_and_matrads_button_push_the_same_objectives(kbp, tmp_path):
    assert kbp("predict", "case.mat", "--out", "pushed-by-command.mat", *OPTIONS).code == 0
    assert "Tumour B" in [
        structure.name for structure in read_case(tmp_path / "pushed-by-command.mat").structures
    ]
    objectives = run_json(kbp, "predict", "case.mat", *OPTIONS)["objectives"]
    assert "Duct" in " ".join(objective["structure"] for objective in objectives)
    options = {"goals": "goals.csv", "targets": "Tumour A=40; Tumour B=30", "prescription": "40/10"}
    (tmp_path / "request.json").write_text(json.dumps({"action": "predict", "options": options}))
    serve_request(tmp_path)
    assert json.loads((tmp_path / "info.json").read_text())["objectives"] == objectives


def test_a_batch_reruns_a_case_whose_goals_changed(kbp, tmp_path):
    (manifest := tmp_path / "cohort.csv").write_text(
        "case,path,prescription,goals,targets\n"
        "a,case.mat,40/10,goals.csv,Tumour A=40; Tumour B=30\n"
        "b,case.mat,40/10,missing.csv,Tumour A=40\n"
    )
    runs = []
    for text in (GOALS, GOALS, GOALS.replace("<=20", "<=15")):
        (tmp_path / "goals.csv").write_text(text)
        runs.append(kbp_plugin.batch(manifest, tmp_path / "out", predict_only=True, jobs=1))
    assert [(rows[0]["status"], rows[0]["reused"]) for rows in runs] == [
        ("ok", False),
        ("ok", True),
        ("ok", False),
    ]
    assert "missing.csv cannot be read" in runs[0][1]["reason"]


def test_a_result_whose_ct_is_now_refused_can_be_rejected_but_not_accepted(kbp, tmp_path):
    (tmp_path / "cohort").mkdir()
    write_directory(tmp_path / "cohort" / "a", build_case(hu=HU + 1000))
    kbp_plugin.batch(tmp_path / "cohort", tmp_path / "out", predict_only=True, density="water", jobs=1)
    content = json.loads((path := tmp_path / "out/cases/a/result.json").read_text())
    content["source"]["options"]["density"] = "ct"  # as a release without the CT checks wrote it
    path.write_text(json.dumps(content))
    assert kbp("review", "out", "--accept", "a", "--reason", "Tested").code == 2
    assert (
        run_json(kbp, "review", "out", "--reject", "a", "--reason", "CT offset")["cases"][0]["status"]
        == "rejected"
    )
