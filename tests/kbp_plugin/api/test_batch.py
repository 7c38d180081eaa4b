import csv
import hashlib
import json
import shutil
from html.parser import HTMLParser
from urllib.parse import unquote

import pytest

import kbp_plugin
from kbp_core.case.read import read_case
from kbp_core.learn.model_file import read_model
from kbp_plugin.api.batches import batch
from tests.support.panel_cases import write_three_beam_protocol

SINGLE_JOB = ("--jobs", 1)
OCTAVE, MARKUP, FORMULA = "'); disp(1); %", "<b>x</b>", "=1+1"


def read_summary(out):
    with (out / "summary.csv").open(encoding="utf-8", newline="") as file:
        return {row["case"]: row for row in csv.DictReader(file)}


def read_result(out, row):
    return json.loads((out / row["folder"] / "result.json").read_text())


class ParsedPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.texts, self.links = [], []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.links += [unquote(value) for name, value in attributes if name == "href"]

    def handle_data(self, data):
        self.texts.append(data.strip())


def test_predicting_a_directory(run_json_command, cohort, tmp_path):
    exit_code, document = run_json_command("batch", cohort, "--out", tmp_path, "--predict-only", *SINGLE_JOB)
    rows = read_summary(tmp_path)
    statuses = {"contours": "ok", "corrupt": "failed", "hypo": "needs_review", "plain": "ok"}
    assert exit_code == 1
    assert {name: row["status"] for name, row in rows.items()} == statuses
    assert document["counts"] == {"ok": 2, "needs_review": 1, "failed": 1}
    assert "corrupt.mat" in rows["corrupt"]["reason"]
    assert "`prescription" in rows["hypo"]["reason"]
    assert [path.parent.name for path in tmp_path.glob("cases/*/objectives.mat")] == ["plain"]
    assert [text for text in ParsedPage(tmp_path / "overview.html").texts if text in rows][:2] == [
        "hypo",
        "corrupt",
    ]

    plain = read_result(tmp_path, rows["plain"])
    source = plain["source"]
    assert source["sha256"] == hashlib.sha256((cohort / "plain.mat").read_bytes()).hexdigest()
    assert plain["weights"] == kbp_plugin.predict(source["paths"], **source["options"]).values
    assert float(rows["plain"]["predicted.rectum"]) == plain["weights"]["rectum"]


def test_a_changed_input_model_or_option_invalidates_the_cache(cohort, tmp_path):
    directory, model = tmp_path / "cohort", tmp_path / "model.json"
    directory.mkdir()
    shutil.copy(cohort / "plain.mat", directory / "a.mat")
    content = read_model("boutilier2015").model_dump(mode="json")
    model.write_text(json.dumps(content))

    def run_batch(**options):
        (row,) = batch(directory, directory / "out", predict_only=True, model=model, jobs=1, **options)
        return row["reused"], row["status"], row["model"]

    assert run_batch() == (False, "ok", "boutilier2015")
    assert run_batch() == (True, "ok", "boutilier2015")
    model.write_text(json.dumps(content | {"name": "second"}))
    assert run_batch() == (False, "ok", "second")
    shutil.copy(cohort / "hypo.mat", directory / "a.mat")
    assert run_batch() == (False, "needs_review", "second")
    assert not (directory / "out/cases/a/objectives.mat").exists()
    assert run_batch(prescription="78/39") == (False, "ok", "second")


@pytest.mark.parametrize("engine", ["builtin", pytest.param("matrad", marks=pytest.mark.matrad)])
def test_manifest_names_are_escaped_in_every_output(run_json_command, write_renamed_case, tmp_path, engine):
    file, out = tmp_path / f"{OCTAVE}.mat", tmp_path / f"out {OCTAVE}"
    write_renamed_case(file, PTV=OCTAVE, Bladder=MARKUP, Rectum=FORMULA)
    mapping = f"ptv={OCTAVE}; bladder={MARKUP}; rectum={FORMULA}"
    with (tmp_path / "list.csv").open("w", newline="") as manifest:
        csv.writer(manifest).writerows(
            [
                ("case", "path", "map", "prescription"),
                (MARKUP, file.name, mapping, "60/20"),
                (FORMULA, file.name, "", ""),
                (f"x;{FORMULA}", "missing.mat", "", ""),
                ("../up", file.name, mapping, "2 Gy"),
            ]
        )
    exit_code, _ = run_json_command(
        "batch",
        tmp_path / "list.csv",
        "--out",
        out,
        "--engine",
        engine,
        "--protocol",
        write_three_beam_protocol(tmp_path),
        "--beamlet",
        20,
        "--grid",
        10,
        *SINGLE_JOB,
    )
    rows = read_summary(out)
    assert exit_code == 1
    assert list(rows) == [MARKUP, f"'{FORMULA}", f"x;'{FORMULA}", "../up"]
    assert [row["status"] for row in rows.values()] == ["needs_review", "failed", "failed", "failed"]

    planned, directory = read_result(out, rows[MARKUP]), out / rows[MARKUP]["folder"]
    assert (planned["case"], planned["engine"], planned["grid_mm"]) == (MARKUP, engine, 10)
    assert planned["metrics"]["ptv"]["mean_gy"] == pytest.approx(60, rel=0.05)
    assert float(rows[MARKUP]["ptv.d99_gy"]) == planned["metrics"]["ptv"]["d99_gy"]
    assert {OCTAVE, MARKUP, FORMULA} <= {
        structure.name for structure in read_case(directory / "plan.mat").structures
    }
    overview = ParsedPage(out / "overview.html")
    assert {MARKUP, FORMULA} <= set(overview.texts)
    assert [(out / link).is_file() for link in overview.links] == [True, True]
    for page in (out / "overview.html", directory / "report.html"):
        assert MARKUP not in page.read_text("utf-8")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (("--site", "knee"), "no site or protocol 'knee'"),
        (("--model", "missing.json"), "no such model"),
        (("--prescription", "2"), "78/39"),
        (("--grid", "0"), "--grid"),
        (("--jobs", "0"), "--jobs"),
        (("--engine", "matrad", "--machine", "m.mat"), "--machine"),
    ],
)
def test_an_option_that_would_fail_every_case_is_refused_first(
    run_json_command, cohort, tmp_path, options, cause
):
    exit_code, message = run_json_command("batch", cohort, "--out", tmp_path / "out", *options)
    assert exit_code == 2
    assert cause in message
    assert not (tmp_path / "out").exists()


def test_results_never_overwrite_the_inputs(run_json_command, cohort, tmp_path):
    shutil.copytree(cohort, tmp_path / "cases")
    exit_code, message = run_json_command("batch", tmp_path / "cases", "--out", tmp_path)
    assert exit_code == 2
    assert "is an input" in message
