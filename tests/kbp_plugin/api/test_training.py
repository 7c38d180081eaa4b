import csv
import json
import shutil
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest

import kbp_plugin as kbp
from kbp_core.case.dicom import write_dicom
from kbp_core.case.matfile import write_case
from kbp_core.diagnostics import Diagnostic
from kbp_core.domain.case import Structure
from kbp_core.domain.prescription import Prescription
from kbp_core.errors import InputError
from kbp_core.geometry.grid import Grid, Image
from kbp_core.learn.model_file import read_model
from kbp_core.planning.past_dose import get_validated_past_dose
from kbp_core.protocols.format_v1 import replace_keys
from kbp_core.protocols.patient import Patient
from kbp_core.training.commissioning import _collect_held_out_predictions, predict_held_out_case
from kbp_core.training.eligibility import check_eligibility
from kbp_core.training.train import check_model_quality
from kbp_plugin.cli import main
from tests.support.cohorts import COARSE, PROTOCOL, create_formula_cohort, create_small_case

OPTIONS = {**COARSE, "jobs": 1, "replan": 2, "method": "balance"}


class Interrupted(Exception):
    pass


def read_duration_s(record):
    """Return a cached task's duration, which changes on recomputation. The file's mtime also changes on reuse."""
    return json.loads(record.read_text())["seconds"]


@pytest.fixture(scope="module")
def cases():
    return [create_small_case(seed) for seed in range(10)]


@pytest.fixture(scope="module")
def clinic(cases, tmp_path_factory):
    """Ten valid cases and three invalid ones, trained once after an interrupted run."""
    directory = tmp_path_factory.mktemp("clinic")
    for i, case in enumerate(cases):
        write_case(directory / "plans" / f"Müller-47110{i}.mat", case)
    write_dicom(cases[0], directory / "plans" / "Müller-again", label="Müller")
    write_case(directory / "plans" / "=no dose.mat", replace(cases[1], dose=None))
    (directory / "plans" / "<b>torn.mat").write_bytes(b"MATLAB")

    def interrupt(stage, fraction):
        if fraction and fraction > 0.5:
            raise Interrupted

    with pytest.raises(Interrupted):
        kbp.train("prostate", directory / "plans", directory / "ours.json", progress=interrupt, **OPTIONS)
    finished = {path: read_duration_s(path) for path in directory.glob("ours.cache/.kbp/records/*.json")}
    assert not (directory / "ours.json").exists()
    return directory, kbp.train("prostate", directory / "plans", directory / "ours.json", **OPTIONS), finished


def run_command(capfd, *arguments):
    with pytest.raises(SystemExit) as stop:
        main([str(argument) for argument in arguments])
    return stop.value.code or 0, *capfd.readouterr()


def test_each_excluded_case_has_its_reason(clinic):
    excluded = clinic[1].cohort.excluded
    assert excluded.keys() == {"Müller-again", "=no dose", "<b>torn"}
    assert "duplicate" in excluded["Müller-again"] and "Müller-471100" in excluded["Müller-again"]
    assert "no dose" in excluded["=no dose"].rpartition(":")[2]


def test_dvhs_without_skill_are_noted(clinic):
    result = clinic[1]
    for score_gy, is_expected in ((1.08, True), (0.9, False)):
        figures = result.figures | {"dvh_score_gy": score_gy, "baseline_dvh_score_gy": 1.02}
        codes = [diagnostic.code for diagnostic in check_model_quality(result.cohort, figures)]
        assert ("dvh_model_no_skill" in codes) == is_expected


def test_an_interrupted_training_resumes_from_the_cache(clinic):
    finished = clinic[2]
    assert len(finished) >= 4
    assert all(read_duration_s(path) == duration_s for path, duration_s in finished.items())


def test_only_the_local_files_name_the_cases(clinic):
    directory, result, _ = clinic
    text = (directory / "ours.json").read_text()
    assert not [word for word in ("ller", "plans/", directory.name, '"47110', "torn") if word in text]
    with (directory / "ours.cases.csv").open(encoding="utf-8") as file:
        pseudonyms = {row["case"]: row["pseudonym"] for row in csv.DictReader(file)}
    assert {pseudonyms[f"Müller-47110{i}"] for i in range(10)} == result.model.reference.cases.keys()
    assert "'=no dose" in pseudonyms
    html = (directory / "ours.html").read_text("utf-8")
    assert "&lt;b&gt;torn" in html and "<b>torn" not in html
    assert all(title in html for title in ("Goal pass rates", "Worst cases", "Appendix", "Learning curve"))


def test_held_out_plans_are_compared_and_too_few_never_pass(clinic):
    directory, result, _ = clinic
    document = result.as_json()["commissioning"]
    assert (document["cases"], document["unplanned"]) == (2, [])
    assert document["verdict"] != "passed"
    assert document["model_sha256"] == read_model(directory / "ours.json").compute_digest()
    plan = document["plans"][0]
    past = kbp.score(directory / "plans" / f"{plan['case']}.mat").scorecard
    assert [goal["first"]["value"] for goal in plan["goals"]] == [goal.value for goal in past.goals]
    assert plan["metrics"]["ptv"]["d99_gy"]["second"] > 72


def test_a_held_out_prediction_has_not_seen_its_case(clinic):
    directory, result, _ = clinic
    name, held_out = next(
        iter(_collect_held_out_predictions(result.model, result.cross_validation, result.dvhs).items())
    )
    patient = kbp.load(directory / "plans" / f"{name}.mat")
    prediction, fitted = (
        predict_held_out_case(patient, {"model": str(directory / "ours.json"), "held_out": content})
        for content in (held_out, None)
    )
    assert list(prediction.values.values()) == pytest.approx(
        result.cross_validation.predicted["balance"][0], abs=1e-4
    )
    assert prediction.values != pytest.approx(fitted.values, abs=1e-5)
    assert prediction.bands["rectum"].metrics == result.dvhs.intervals[name]["rectum"].metrics
    assert prediction.bands["rectum"].metrics != fitted.bands["rectum"].metrics


def test_a_sign_off_holds_only_for_the_signed_content(clinic, tmp_path):
    model, report = (shutil.copy(clinic[0] / name, tmp_path / name) for name in ("ours.json", "ours.html"))
    original = model.read_bytes()
    with pytest.raises(InputError, match="give a `reason`"):
        kbp.sign(model, reviewer="A. Physicist")
    kbp.sign(model, reviewer="A. Physicist", reason="For teaching.")
    assert model.read_bytes() == original
    signed_model = read_model(model)
    assert signed_model.diagnostics[-1].code == "model_signed_off"
    assert all(
        text in signed_model.diagnostics[-1].message for text in ("A. Physicist", "2 cases", "teaching")
    )
    assert signed_model.select_order(reverse=True).get_sign_off().status == "void"

    content = json.loads(original)
    content["predictor"]["coefficients"][0] += 0.01
    model.write_text(json.dumps(content))
    diagnostic = read_model(model).diagnostics[-1]
    assert (diagnostic.code, diagnostic.severity) == ("model_sign_off_void", "review")
    with pytest.raises(InputError, match="report of another model"):
        kbp.sign(model, reviewer="B", reason="Again.")
    report.write_text(report.read_text("utf-8").replace('"cases": 2', '"cases": 20'), "utf-8")
    with pytest.raises(InputError, match="was edited"):
        kbp.sign(model, reviewer="B", reason="Again.")
    model.write_text(json.dumps(json.loads(original)))  # another layout of the signed content
    assert read_model(model).get_sign_off().status == "signed"


def test_a_training_case_finds_itself_and_its_range(clinic):
    directory, result, _ = clinic
    example = next(e for e in result.cross_validation.examples if e.entry == "Müller-471103")
    document = kbp.predict(directory / "plans" / "Müller-471103.mat", model=directory / "ours.json").as_json()
    assert document["similar_cases"][0]["pseudonym"] == example.pseudonym
    assert document["similar_cases"][0]["values"] == pytest.approx(example.labels, rel=1e-4)
    assert (
        document["intervals"]["bladder"]["low"]
        <= document["weights"]["bladder"]
        <= document["intervals"]["bladder"]["high"]
    )
    assert not document["needs_review"]
    assert any(f"is the training case {example.pseudonym}" in warning for warning in document["warnings"])
    assert any("20 mm beamlets" in warning for warning in document["warnings"])


def test_outliers_are_excluded_and_the_model_is_fitted_again(tmp_path, monkeypatch):
    """A formula supplies the labels, since a cohort of plans that can spare a case takes a minute to label."""
    cohort = create_formula_cohort(14, 0)
    odd_case = replace(
        cohort.examples[5], outlier_diagnostics=(Diagnostic("example", "review", "Check it."),)
    )
    cohort.examples[5] = odd_case
    monkeypatch.setattr("kbp_plugin.api.training_cohort.open_cohort", lambda *_, **__: nullcontext(cohort))
    result = kbp.train("prostate", tmp_path / "plans", tmp_path / "model.json", exclude_outliers=True)
    assert "outlier: Check it." in result.cohort.excluded["Smith 5"]
    assert odd_case.pseudonym not in result.model.reference.cases
    assert result.model.provenance.cases == 14 - len(result.cohort.excluded)


def test_odd_anatomy_and_other_settings_need_review(clinic, cases):
    model, case = clinic[1].model, cases[0]
    bladder = next(s for s in case.structures if s.name == "Bladder")
    shape = bladder.shape
    raised = replace(shape, z_mm=shape.z_mm + 22, bottom_mm=shape.bottom_mm + 22, top_mm=shape.top_mm + 22)
    unusual_case = replace(
        case, structures=tuple(Structure("Bladder", raised) if s is bladder else s for s in case.structures)
    )
    for candidate in (model, "boutilier2015"):
        assert any(
            "training range" in reason for reason in kbp.predict(unusual_case, model=candidate).review_reasons
        )
    beams = replace_keys(PROTOCOL, gantry_deg=(0, 120, 240))
    assert "gantry_deg" in kbp.predict(case, model=model, protocol=beams).review_reasons[0]
    assert "78 Gy / 39, not 60" in kbp.predict(case, model=model, prescription="60/20").review_reasons[-1]


def test_predicting_loads_neither_scipy_nor_scikit_learn():
    code = (
        "import sys; from kbp_core.learn.model_file import *; "
        "import kbp_core.planning.predict, kbp_plugin.reports.tables;"
        "[read_model(name) for name in list_bundled_models()];"
        "sys.exit(any(name.startswith(('sklearn', 'scipy.stats', 'scipy.optimize')) for name in sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_importing_the_api_does_not_load_the_training_specs():
    code = "import sys, kbp_plugin.api.training; sys.exit('kbp_core.training.registry' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_validate_prints_errors_beside_the_baselines(clinic, capfd):
    directory = clinic[0]
    options = [
        "--cache",
        directory / "ours.cache",
        "--exclude",
        "Müller-471104",
        "--jobs",
        1,
        "--out",
        directory / "check.html",
        "--json",
    ]
    code, out, _ = run_command(capfd, "validate", directory / "ours.json", directory / "plans", *options)
    result = json.loads(out)
    labels = np.array([case["labels"]["rectum"] for case in result["included"]])
    assert code == 0 and result["seen_in_training"] == 9
    assert {"case": "Müller-471104", "reason": "Excluded by name."} in result["excluded"]
    assert (result["commissioning"]["cases"], result["commissioning"]["verdict"]) == (0, "incomplete")
    training_mean = np.mean([example.labels["rectum"] for example in clinic[1].cohort.examples])
    assert result["baseline_errors"]["rectum"]["rmse"] == pytest.approx(
        np.sqrt(np.mean((labels - training_mean) ** 2))
    )
    assert result["errors"].keys() == PROTOCOL.solver.terms.keys()
    assert "Validation of the model ours" in (directory / "check.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "It holds 2, and at least 10 are needed"),
        (["--method", "magic"], "no method 'magic'"),
        (["--exclude", "aa"], "no such case. Is it 'a'?"),
        (["--criteria", "missing.toml"], "missing.toml: cannot be read"),
        (["--beamlet", "0"], "--beamlet"),
        (["--out", "plans/a/model.json"], "never changed"),
        (["--out", "plans"], "name of a model file"),
    ],
)
def test_bad_input_is_refused_before_any_work(options, message, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    for name in "ab":
        (tmp_path / "plans" / name).mkdir(parents=True)
        (tmp_path / "plans" / name / "CT.dcm").touch()
    default_output = [] if "--out" in options else ["--out", "m.json"]
    code, out, err = run_command(capfd, "train", "prostate", "plans", *default_output, *options)
    assert (code, out) == (2, "")
    assert message in err


@pytest.mark.parametrize(
    ("stated", "requested"),
    [((60, 20), None), ((60, 20), Prescription(78, 39)), ((70, 39), Prescription(78, 39))],
)
def test_another_prescription_is_never_learnt_from(cases, stated, requested):
    case = replace(cases[0], plan=replace(cases[0].plan, prescription_gy=stated[0], fractions=stated[1]))
    with pytest.raises(InputError, match="Another prescription"):
        check_eligibility(Patient.from_case(case, PROTOCOL, prescription=requested), PROTOCOL.prescription)


def test_a_case_out_of_scope_is_excluded(cases):
    case = replace(
        cases[0],
        structures=(*cases[0].structures, Structure("Hip prosthesis", cases[0].structures[-1].shape)),
    )
    with pytest.raises(InputError, match=r"Out of scope.*prosthesis"):
        check_eligibility(Patient.from_case(case, PROTOCOL), PROTOCOL.prescription)


@pytest.mark.parametrize("factor", [1 / 39, 100 / 78, 100])
def test_a_dose_per_fraction_in_per_cent_or_in_centigray_is_refused(cases, factor):
    dose = cases[0].dose
    with pytest.raises(InputError, match="does not fit"):
        get_validated_past_dose(
            Patient.from_case(replace(cases[0], dose=Image(dose.grid, dose.values * factor)), PROTOCOL), []
        )


def test_a_cut_off_organ_is_refused(cases):
    patient, (x_mm, y_mm, z_mm) = Patient.from_case(cases[0], PROTOCOL), cases[0].dose.grid.axes_mm
    dose = cases[0].dose.resample(Grid(x_mm, y_mm, z_mm[z_mm < patient.get_shape("ptv").high_mm[2] + 8]))
    with pytest.raises(InputError, match="'Bladder' is outside the dose grid"):
        get_validated_past_dose(Patient.from_case(replace(cases[0], dose=dose), PROTOCOL), ["bladder"])


def test_tradeoff_moves_dose_from_one_organ_to_the_other(clinic, capfd):
    directory = clinic[0]
    options = ["--quick", "--beamlet", 20, "--grid", 8, "--out", directory / "cloud.html", "--json"]
    code, out, _ = run_command(capfd, "tradeoff", directory / "plans" / "Müller-471102.mat", *options)
    result = json.loads(out)
    first, *_, last = result["cloud"]
    assert code == 0 and len(result["cloud"]) == 20
    assert (first["weights"]["bladder"], last["weights"]["bladder"]) == pytest.approx((0, 0.944))
    assert first["metrics"]["bladder.v54.3_pct"] > last["metrics"]["bladder.v54.3_pct"]
    assert first["metrics"]["rectum.v54.3_pct"] < last["metrics"]["rectum.v54.3_pct"]
    assert result["organs"]["rectum"]["insensitive"] is None  # no cohort has clouds this coarse
    assert "Plans along the trade-off" in (directory / "cloud.html").read_text("utf-8")


def test_an_organ_beyond_the_ct_is_excluded(cases):
    (x_mm, y_mm, z_mm), top_mm = (
        cases[0].ct.grid.axes_mm,
        Patient.from_case(cases[0], PROTOCOL).get_shape("ptv").high_mm[2],
    )
    case = replace(cases[0], ct=cases[0].ct.resample(Grid(x_mm, y_mm, z_mm[z_mm < top_mm + 12])))
    with pytest.raises(InputError, match="'Bladder' lies beyond the CT"):
        check_eligibility(Patient.from_case(case, PROTOCOL), PROTOCOL.prescription)


def test_the_published_model_is_flagged_under_another_protocol(cases):
    other = replace_keys(PROTOCOL, dose_gy=36.25, fractions=5, gantry_deg=(0, 120, 240))
    reasons = " ".join(kbp.predict(replace(cases[0], plan=None), protocol=other).review_reasons)
    assert "78 Gy / 39, not 36.25" in reasons and "gantry_deg" in reasons
