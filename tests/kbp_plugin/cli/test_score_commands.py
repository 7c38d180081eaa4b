"""`kbp score` and `kbp compare`, on analytic doses whose differences are known."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import kbp_plugin as api
from kbp_core.case.dicom import write_dicom
from kbp_core.case.matfile import write_case
from kbp_core.domain.case import PastPlan
from kbp_core.geometry.grid import Image
from kbp_core.simulate.pelvis import create_pelvis_case


def create_planned_case(seed, left_femur_gy=0.0):
    """Give 79 Gy to the PTV's box, `left_femur_gy` around the left femoral head, and nothing elsewhere."""
    case = create_pelvis_case(seed, pixel_mm=6, slice_mm=6)
    patient, grid = api.load(case), case.ct.grid
    points_mm = np.stack(np.meshgrid(grid.z_mm, grid.y_mm, grid.x_mm, indexing="ij")[::-1], axis=-1)
    dose_gy = np.zeros(grid.shape, np.float32)
    for role, level_gy in (("femur_l", left_femur_gy), ("ptv", 79)):
        shape = patient.get_shape(role)
        dose_gy[((points_mm > shape.low_mm - 7) & (points_mm < shape.high_mm + 7)).all(axis=-1)] = level_gy
    return replace(case, plan=PastPlan(39, 78, (0, 120, 240)), dose=Image(grid, dose_gy))


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("scores")
    for seed in range(2):
        write_case(directory / "cold" / f"p{seed}.mat", create_planned_case(seed))
        write_case(directory / "hot" / f"p{seed}.mat", create_planned_case(seed, 57 + seed))
    write_dicom(create_planned_case(0, 57), directory / "dicom", label="p0")
    (directory / "hot" / "torn.mat").write_bytes(b"MATLAB")
    return directory


def test_a_hot_organ_is_named_with_its_excess(directory, kbp):
    cold = api.score(directory / "cold/p0.mat", model="prostate-sim").as_json()["sparing"]["femur_l"]
    run = kbp("score", directory / "hot/p0.mat", "--model", "prostate-sim", "--out", "score.html", "--json")
    document = json.loads(run.out)
    hot = document["sparing"]["femur_l"]
    assert (cold["flagged"], hot["flagged"], document["sparing"]["femur_r"]["flagged"]) == (
        False,
        True,
        False,
    )
    assert hot["excess_gy"] - cold["excess_gy"] == pytest.approx(57, abs=0.5)
    assert "organ_could_be_spared" in [diagnostic["code"] for diagnostic in document["diagnostics"]]
    assert f"Left femoral head by {hot['excess_gy']:.1f} Gy" in Path("score.html").read_text("utf-8")


def test_sparing_is_never_passed_without_predicted_dvhs(directory, kbp):
    assert (
        "Organ sparing was not assessed"
        in kbp("score", directory / "hot/p0.mat", "--model", "boutilier2015").out
    )


def test_two_plans_of_one_patient_are_compared_across_formats(directory, kbp):
    run = kbp("compare", directory / "cold/p0.mat", directory / "dicom", "--out", "compare.html", "--json")
    document = json.loads(run.out)
    assert document["metrics"]["femur_l"]["mean_gy"]["difference"] == pytest.approx(57, abs=0.5)
    assert document["dvh_distances_gy"]["femur_l"] == pytest.approx(57, abs=0.5)
    assert [goal["change"] for goal in document["goals"] if goal["role"].startswith("femur")] == [
        "worse",
        None,
    ]


def test_a_case_is_not_judged_by_another_plans_course(directory):
    case = directory / "cold/p0.mat"
    other_course = replace(create_planned_case(0), plan=PastPlan(28, 70, (0, 120, 240)))
    write_case(directory / "result" / "plan.mat", other_course)
    content = api.score(other_course).as_json() | {"source": {"options": {"prescription": "70/28"}}}
    (directory / "result" / "result.json").write_text(json.dumps(content))
    assert "compared_prescriptions_differ" in [
        d.code for d in api.compare(directory / "result", case).diagnostics
    ]
    assert "scored_fractions_differ" in [d.code for d in api.score(case, prescription="70/28").diagnostics]


def test_different_patients_are_refused(directory, kbp):
    run = kbp("compare", directory / "cold/p0.mat", directory / "cold/p1.mat")
    assert run.code == 2 and "different patients" in run.err


def test_cohorts_are_scored_resumed_and_paired(directory, kbp):
    options = ["--cohort", "--jobs", 1, "--json", "--model", "boutilier2015"]
    assert kbp("score", directory / "cold", "--out", "a", *options).code == 0
    for reused_count in (0, 2):
        run = kbp("score", directory / "hot", "--out", "b", *options)
        assert (run.code, json.loads(run.out)["counts"]["failed"], json.loads(run.out)["reused"]) == (
            1,
            1,
            reused_count,
        )
    document = json.loads(kbp("compare", "a", "b", "--out", "compare.html", "--json").out)
    (row,) = (r for r in document["metrics"] if (r["role"], r["metric"]) == ("femur_l", "mean_gy"))
    assert (row["cases"], row["difference"]["mean"]) == (2, pytest.approx(57.5, abs=0.5))

    Path("b/cases/p0/score.json").write_bytes(Path("b/cases/p1/score.json").read_bytes())
    run = kbp("compare", "a", "b")
    assert run.code == 2 and "these cases differ: p0." in run.err
    assert "Give two result directories" in kbp("compare", "a", directory / "dicom").err


def test_scores_never_replace_a_batch(directory, kbp):
    (result := Path("out/cases/p0/result.json")).parent.mkdir(parents=True)
    result.write_text("{}")
    run = kbp("score", directory / "cold", "--cohort", "--out", "out", "--force")
    assert run.code == 2 and "holds a batch's plans" in run.err
