"""Decisions without a window."""

import hashlib
import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

import kbp_plugin
from kbp_core.errors import InputError
from kbp_core.planning.options import PlanOptions
from kbp_plugin.reports import tables
from kbp_plugin.review import ReviewFolder
from kbp_plugin.review.result import StoredResult
from tests.support.panel_cases import (
    COARSE,
    COARSE_OPTIONS,
    SPECIAL_CHARACTER_NAME,
    read_gantry_angles_deg,
    read_objectives,
    write_lung_model,
    write_small_prostate,
)


def compute_sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def get_statuses(directory):
    return {item.case: item.status for item in ReviewFolder(directory).queue()}


def test_flagged_cases_come_first_and_listing_writes_nothing(kbp, out):
    cases = json.loads(kbp("review", out, "--json").out)["cases"]
    assert [(c["case"], c["status"]) for c in cases] == [("b", "flagged"), ("c", "flagged"), ("a", "open")]
    assert "nodal" in kbp("review", out, "--list").out
    assert not (out / "review").exists()


def test_the_approved_file_follows_the_last_decision_and_the_record_keeps_all(kbp, out, tmp_path):
    case, approved, record = (
        out.parent / "cohort/a.mat",
        out / "review/approved/a.mat",
        out / "review/record.jsonl",
    )
    assert kbp("review", out, "--accept", "a", "--reviewer", "Zoë").code == 0
    assert read_objectives(approved) == read_objectives(out / "cases/a/objectives.mat")
    first = record.read_bytes()

    assert (
        kbp("review", out, "--override", "a", "--set", "rectum=.8", "--reason", "Earlier\nproctitis").code
        == 0
    )
    kbp("predict", case, "--weights", "rectum=.8", "--out", "expected.mat", *COARSE_OPTIONS)
    assert read_objectives(approved) == read_objectives(tmp_path / "expected.mat")
    assert read_objectives(approved) != read_objectives(out / "cases/a/objectives.mat")
    file_sha256 = compute_sha256(approved)

    assert kbp("review", out, "--reject", "a", "--reason", "<i>Contours</i>").code == 0
    assert not list((out / "review/approved").iterdir())
    report = (out / "review/reports/a.html").read_text("utf-8")
    assert "<b>rejected</b>" in report and "&lt;i&gt;Contours" in report and "Penalty" not in report

    assert record.read_bytes().startswith(first)
    accepted, overridden, rejected = map(json.loads, record.read_bytes().splitlines())
    assert [d["version"] for d in (accepted, overridden, rejected)] == [1, 2, 3]
    assert accepted["reviewer"] == "Zoë" and accepted["input_sha256"] == compute_sha256(case)
    assert (
        accepted["final"]
        == accepted["suggested"]
        == overridden["suggested"]
        == kbp_plugin.predict(case).values
    )
    assert overridden["final"] == kbp_plugin.predict(case).edited({"rectum": 0.8}).values
    assert overridden["file_sha256"] == file_sha256 and rejected["final"] is None


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        (["--reject", "a", "--reason", " "], "with a reason"),
        (["--override", "a", "--set", "rectum=.8"], "with a reason"),
        (["--override", "a", "--reason", "Why not"], "must change a value"),
        (["--accept", "a", "--set", "rectum=.8"], "goes with --override"),
        (["--accept", "a", "--reject", "c"], "one of"),
        (["--accept", "z"], "no result for 'z'"),
        (["--accept", "b"], "30 fractions"),
    ],
)
def test_a_refused_decision_records_nothing(kbp, out, arguments, expected_text):
    command_result = kbp("review", out, *arguments)
    assert command_result.code == 2 and expected_text in command_result.err
    assert [path.name for path in (out / "review").rglob("*") if path.name != ".lock"] == []


@pytest.mark.parametrize("part", ["input", "model", "result"])
def test_a_change_makes_a_decision_stale_until_it_is_undone(out, part):
    ReviewFolder(out).decide("a", "accepted")
    path = {
        "input": out.parent / "cohort/a.mat",
        "model": out.parent / "model.json",
        "result": out / "cases/a/result.json",
    }[part]
    before = path.read_bytes()
    if part == "input":
        write_small_prostate(path, spacing_mm=6)
    else:
        path.write_bytes(before.replace(b"6.44", b"6.45").replace(b'"fractions": 39', b'"fractions": 38'))
    first = ReviewFolder(out).queue()[0]
    assert (first.case, first.status, first.file) == ("a", "stale", None) and part in first.detail
    assert not list((out / "review/approved").iterdir()) and not list((out / "review/reports").iterdir())
    if part != "result":
        with pytest.raises(InputError, match=f"the {part} changed"):
            ReviewFolder(out).decide("a", "accepted")
    path.write_bytes(before)
    assert get_statuses(out)["a"] == "accepted" and (out / "review/approved/a.mat").exists()


def test_a_missing_or_damaged_result_stays_in_the_queue(out):
    ReviewFolder(out).decide("a", "accepted")
    shutil.rmtree(out / "cases/a")
    (out / "cases/b/result.json").write_text("{")
    assert get_statuses(out) == {"a": "stale", "b": "unavailable", "c": "flagged"}


def test_a_changed_record_is_refused(kbp, out):
    for reason in ("first", "second"):
        ReviewFolder(out).decide("c", "rejected", reason=reason)
    record = out / "review/record.jsonl"
    record.write_bytes(record.read_bytes().replace(b"first", b"other"))
    command_result = kbp("review", out, "--list")
    assert command_result.code == 2 and "was changed or removed" in command_result.err


def test_a_record_of_format_1_opens(out):
    (out / "review").mkdir()
    (out / "review/record.jsonl").write_text(
        '{"format":1,"case":"old","version":1,"outcome":"rejected","reason":"No","reviewer":"A","account":"a",'
        '"time":"2027-01-02T08:00:00+00:00","software":"0.1","model":"m","model_sha256":"1","protocol_sha256":"2",'
        '"input_sha256":"3","input_stamp":"","result_sha256":"4","suggested":{"bladder":1},"final":null,'
        f'"objectives":[],"file_sha256":null,"earlier_sha256":"{hashlib.sha256().hexdigest()}"}}\r\n'
    )
    assert ReviewFolder(out).get_item("old").history[0].reason == "No"


def test_directories_of_single_plans_keep_their_edits_and_print_on_one_page(kbp, prostate, tmp_path):
    lung = (
        kbp_plugin.sample_case("lung"),
        "--model",
        write_lung_model(tmp_path / "model.json").name,
        "--arc-step",
        40,
    )
    runs = {"lung": lung, SPECIAL_CHARACTER_NAME: (prostate, "--weights", "rectum=.5", "--refine")}
    for name, arguments in runs.items():
        assert kbp("plan", *arguments, "--out", f"plans/{name}", *COARSE_OPTIONS).code == 0
        item = ReviewFolder(tmp_path / "plans").decide(name, "accepted", reason="Checked. " * 40)
        planned = tmp_path / "plans" / name / "plan.mat"
        assert read_gantry_angles_deg(item.file) == read_gantry_angles_deg(planned)
        assert read_objectives(item.file) == read_objectives(planned)
    assert get_statuses(tmp_path / "plans/lung").keys() == {"."}
    if not (browser := shutil.which("chromium")):
        pytest.skip("the report's length is checked with chromium, which is not installed")
    report, pdf = tmp_path / "plans/review/reports/lung.html", tmp_path / "report.pdf"
    options = (
        "--headless",
        "--no-sandbox",
        "--disable-background-networking",
        f"--user-data-dir={tmp_path / 'browser'}",
    )
    subprocess.run(
        [browser, *options, f"--print-to-pdf={pdf}", report.as_uri()], capture_output=True, check=True
    )
    assert len(re.findall(rb"/Type /Page\b", pdf.read_bytes())) == 1


def test_an_override_approves_and_reports_the_plan_for_the_new_values(kbp, prostate, tmp_path):
    assert kbp("plan", prostate, "--out", "plan", *COARSE_OPTIONS).code == 0
    review, edits = ReviewFolder("plan"), {"rectum": 0.05}
    item = review.decide(".", "overridden", edits=edits, reason="Small bladder", label="<Study 7> A")
    expected = kbp_plugin.plan(kbp_plugin.predict(prostate).edited(edits), **COARSE)
    assert list(item.history[-1].objectives) == expected.as_json()["objectives"]
    page = item.report.read_text("utf-8")
    before, after = (
        next(f"{goal['value']:.1f} %" for goal in content["goals"] if goal["metric"] == "v50_pct")
        for content in (review.read_result(".").content, expected.as_json())
    )
    assert before != after and re.search(rf"{before}</td>\s*<td[^>]*>{after}</td>", page)
    assert "Review of &lt;Study 7&gt; A" in page and "Study 7" not in review.record.read_text("utf-8")


def test_an_override_is_planned_with_the_stored_delivery_options(out):
    content = json.loads((path := out / "cases/a/result.json").read_bytes())
    assert StoredResult(path, content).get_planning_options() is None
    content |= {"goals": [], "delivery": {"technique": "segments"}}
    content["source"]["planning"] = {"technique": None, "mlc": "hd120", "engine": "matrad", "refine": True}
    expected = PlanOptions(technique="segments", mlc="hd120")
    assert StoredResult(path, content).get_planning_options() == expected


def test_edited_objectives_cannot_be_overridden(out):
    content = json.loads((path := out / "cases/a/result.json").read_bytes())
    content["diagnostics"].append({"code": "objectives_edited", "severity": "note", "message": "Edited."})
    path.write_text(json.dumps(content))
    with pytest.raises(InputError, match="edited by hand"):
        ReviewFolder(out).decide("a", "overridden", edits={"rectum": 0.6}, reason="Checked")


def test_an_altered_approved_file_is_withdrawn_but_kept(kbp, out):
    kbp("review", out, "--override", "a", "--set", "rectum=.6", "--reason", "Earlier proctitis")
    assert ReviewFolder(out).get_item("a").history[-1].final["rectum"] == pytest.approx(0.6)
    (out / "review/approved/a.mat").write_bytes(b"saved over from matRad")
    item = ReviewFolder(out).get_item("a")
    assert (item.status, item.file) == ("stale", None)
    assert kbp("review", out, "--accept", "a").code == 0
    assert [path.read_bytes() for path in (out / "review/stale").glob("*.mat")] == [b"saved over from matRad"]


def test_a_format_1_result_can_be_tabulated(prostate):
    result = StoredResult.read(Path(__file__).parents[2] / "formats" / "v1" / "result.json")
    scores = result.get_scores(kbp_plugin.predict(prostate))
    assert tables.tabulate_goals(scores).headings[:5] == ("Structure", "Metric", "Goal", "Plan", "Result")
    assert [row[4] for row in tables.tabulate_goals(scores).rows] == [
        goal["status"] for goal in result.content["goals"]
    ]
    assert tables.tabulate_metrics(scores).rows[0][1] == f"{result.content['metrics']['ptv']['mean_gy']:.1f}"
