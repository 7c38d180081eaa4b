"""What was reviewed is always kept, and a decision holds only for the plan that the reviewer saw."""

import json
import shutil

import pytest

import kbp_plugin
from kbp_core.errors import InputError
from kbp_plugin.gui.reviewer import ReviewPanel
from kbp_plugin.review import ReviewFolder
from tests.support.panel_cases import write_three_beam_protocol

RESOLUTION = {"beamlet_mm": 20, "grid_mm": 8}
RESOLUTION_OPTIONS = ("--beamlet", 20, "--grid", 8)


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def get_status(directory, case):
    return ReviewFolder(directory).get_item(case).status


def set_goal(result_directory, **fields):
    """Give a result one goal, with `fields` in place of those of a passed one."""
    goal = {
        "role": "rectum",
        "metric": "v50_pct",
        "relation": "<",
        "limit": 50,
        "value": 40,
        "status": "passed",
    }
    path = result_directory / "result.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()) | {"goals": [goal | {"note": ""} | fields]}))


@pytest.mark.parametrize("command", ["batch", "plan"])
def test_a_rerun_with_other_settings_keeps_the_reviewed_plan(kbp, prostate, tmp_path, command):
    (cohort := tmp_path / "cohort").mkdir()
    shutil.copy(prostate, cohort / "a.mat")
    root = tmp_path / "out"
    result_directory = root / ("cases/a" if command == "batch" else "a")
    paths = (cohort, "--out", root) if command == "batch" else (cohort / "a.mat", "--out", result_directory)
    arguments = (
        command,
        *paths,
        "--protocol",
        write_three_beam_protocol(tmp_path),
        *RESOLUTION_OPTIONS,
    )
    assert kbp(*arguments, "--technique", "segments").code == 0
    ReviewFolder(root).decide("a", "accepted", reason="Checked")
    reviewed_files = read_files(result_directory)
    assert {"plan.mat", "report.html", "RP.dcm", "RD.dcm"} <= {path.name for path in reviewed_files}

    assert kbp(*arguments, "--map", "rectum=Mistyped").code != 0
    assert kbp(*arguments).code == 0
    assert set(reviewed_files.values()) <= set(read_files(root).values())
    assert [(item.case, item.status) for item in ReviewFolder(root).queue()] == [("a", "stale")]

    assert kbp(*arguments, "--prescription", "74/37").code == 0  # replaces a plan that nobody reviewed
    archive = root / "review/archive/a/decision-1/result"
    archived_files = {
        result_directory / p.relative_to(archive): data for p, data in read_files(archive).items()
    }
    assert archived_files == reviewed_files


def test_a_decision_holds_for_the_same_plan_only(kbp, prostate, tmp_path):
    arguments = ("plan", prostate, "--out", "out", *RESOLUTION_OPTIONS)
    kbp(*arguments)
    ReviewFolder("out").decide(".", "accepted", reason="Checked")
    kbp(*arguments)
    assert get_status("out", ".") == "accepted"
    path = tmp_path / "out/result.json"
    content = json.loads(path.read_bytes())
    for change in ({"engine": "matrad"}, {"solver": "lp"}, {"normalization": 1.01}, {"metrics": {}}):
        path.write_text(json.dumps(content | change))
        assert get_status("out", ".") == "stale"


def test_an_edited_approved_file_survives_a_rerun_and_another_acceptance(out):
    ReviewFolder(out).decide("a", "accepted")
    (out / "review/approved/a.mat").write_bytes(b"edited in matRad")
    kbp_plugin.batch(out.parent / "cohort", out, predict_only=True, jobs=1, **RESOLUTION)
    assert ReviewFolder(out).decide("a", "accepted").status == "accepted"
    assert b"edited in matRad" in read_files(out / "review").values()


def test_earlier_approved_files_and_reports_are_kept(out):
    review, expected = ReviewFolder(out), {}
    for version, (outcome, edits) in enumerate([("accepted", None), ("overridden", {"rectum": 0.8})], 1):
        item = review.decide("a", outcome, edits=edits, reason="Checked")
        archive = out / f"review/archive/a/decision-{version}"
        expected[archive / "approved.mat"] = item.file.read_bytes()
        expected[archive / "decision.html"] = item.report.read_bytes()
    review.decide("a", "rejected", reason="Wrong contours")
    assert read_files(out / "review/archive") == expected


def test_rewording_messages_keeps_a_decision_but_a_new_code_does_not(kbp, prostate, tmp_path):
    kbp("plan", prostate, "--out", "out", "--protocol", "prostate-paper", *RESOLUTION_OPTIONS)
    ReviewFolder("out").decide(".", "accepted", reason="Checked")
    content = json.loads((path := tmp_path / "out/result.json").read_bytes())
    assert content["review_reasons"]
    for diagnostic in content["diagnostics"]:
        diagnostic["message"] += " Reworded."
    for key in ("review_reasons", "warnings"):
        content[key] = [f"{message} Reworded." for message in content[key]]
    for goal in content["goals"]:
        goal["note"] = "Reworded."
    path.write_text(json.dumps(content))
    assert get_status("out", ".") == "accepted"
    content["diagnostics"].append({"code": "another_finding", "severity": "review", "message": "New."})
    path.write_text(json.dumps(content))
    assert get_status("out", ".") == "stale"


def test_a_plan_that_misses_a_goal_is_accepted_only_with_a_reason(kbp, prostate, tmp_path):
    result = json.loads(
        kbp(
            "plan", prostate, "--out", "out", "--json", "--protocol", "prostate-paper", *RESOLUTION_OPTIONS
        ).out
    )
    assert "failed" in {goal["status"] for goal in result["goals"]}
    command_result = kbp("review", "out", "--accept", ".")
    assert (
        command_result.code == 2
        and "with a reason" in command_result.err
        and get_status("out", ".") == "flagged"
    )
    assert kbp("review", "out", "--accept", ".", "--reason", "Coarse on purpose").code == 0
    assert get_status("out", ".") == "accepted"


@pytest.mark.parametrize(
    ("goal", "needs_reason"),
    [
        ({"status": "failed"}, True),
        ({"status": "impossible"}, True),
        ({"status": "not evaluated", "value": None}, True),
        ({"status": "not evaluated", "value": None, "role": "bowel"}, False),
        ({"status": "minor deviation"}, False),
        ({}, False),
    ],
)
def test_which_goal_results_need_a_reason(out, goal, needs_reason):
    set_goal(out / "cases/a", **goal)
    if needs_reason:
        with pytest.raises(InputError, match="with a reason"):
            ReviewFolder(out).decide("a", "accepted", reason=" ")
    assert ReviewFolder(out).decide("a", "accepted", reason="Checked" * needs_reason).status == "accepted"


def test_the_window_enables_accept_for_a_missed_goal_only_with_a_reason(qtbot, settle, out):
    set_goal(out / "cases/a", status="failed")
    for case in "bc":
        shutil.rmtree(out / "cases" / case)
    qtbot.addWidget(panel := ReviewPanel(out))
    settle(panel)
    assert panel.ready and not panel.decisions["accepted"].isEnabled()
    panel.reason.setText("Agreed with the physician")
    panel.decisions["accepted"].click()
    settle(panel)
    assert get_status(out, "a") == "accepted"


def test_a_batch_leaves_a_users_own_directory_unless_forced(prostate, tmp_path):
    (cohort := tmp_path / "cohort").mkdir()
    shutil.copy(prostate, cohort / "a.mat")
    (notes := tmp_path / "out/cases/a/notes.txt").parent.mkdir(parents=True)
    notes.write_bytes(b"mine")
    options = {"predict_only": True, "jobs": 1, **RESOLUTION}
    with pytest.raises(InputError, match="no batch wrote it"):
        kbp_plugin.batch(cohort, tmp_path / "out", **options)
    assert notes.exists()
    kbp_plugin.batch(cohort, tmp_path / "out", force=True, **options)
    assert b"mine" in read_files(tmp_path / "out/.kbp/replaced").values()
