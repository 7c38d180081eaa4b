"""A new release leaves earlier results and decisions as they were, whatever it bundles and however it plans."""

import json
import shutil
import zipfile
from dataclasses import replace

import numpy as np
import pytest

import kbp_plugin
from kbp_core.case.dicom import write_dicom
from kbp_core.case.matfile import write_case
from kbp_core.case.read import read_case
from kbp_core.errors import InputError
from kbp_core.geometry.grid import Grid
from kbp_core.learn import model_file
from kbp_core.protocols import loader
from kbp_core.protocols.schema import Protocol
from kbp_core.sites.generic.site import GenericSite
from kbp_plugin.results.provenance import hash_record
from kbp_plugin.review import ReviewFolder, migration
from kbp_plugin.review.result import StoredResult
from tests.formats.test_released import V1
from tests.support.panel_cases import (
    COARSE,
    create_small_lung,
    read_gantry_angles_deg,
    read_objectives,
    write_small_prostate,
)

EDITS = {
    "prostate": {"rectum": 0.6},
    "direct": {"rectum": 0.6},
    "own": {"rectum": 0.6},
    "reversed": {"cord_max": 0.3},
    "lung": {"mean_gy": 3, "start_deg": 350},
}
OWN_PROTOCOL = 'extends = "prostate"\nmodel = "model.json"\ndose_gy = 74\nfractions = 37\n'


@pytest.fixture
def released_results(tmp_path):
    """The results that release 0.2.0 made and accepted, beside their inputs."""
    with zipfile.ZipFile(V1.with_name("v0.2.0") / "reviewed.zip") as archive:
        archive.extractall(tmp_path)
    for path in tmp_path.rglob("result.json"):
        path.write_text(path.read_text("utf-8").replace("$ROOT", tmp_path.as_posix()), "utf-8")
    return tmp_path / "results"


@pytest.fixture
def upgrade(tmp_path, monkeypatch):
    """Return a function that replaces every bundled model and protocol, and the objectives' code."""

    def replace_release():
        (bundle := tmp_path / "bundle").mkdir()
        for name in model_file.list_bundled_models():
            shutil.copy(V1 / "prostate-sim.json", bundle / f"{name}.json")
        for site in loader.list_bundled_protocols():
            text = (loader.LIBRARY_DIRECTORY / f"{site}.toml").read_text("utf-8")
            (bundle / f"{site}.toml").write_text(
                text.replace("KBP ", "New ").replace("[40, ", "[45, "), "utf-8"
            )
        monkeypatch.setattr(model_file, "_BUNDLED_DIRECTORY", bundle)
        monkeypatch.setattr(loader, "LIBRARY_DIRECTORY", bundle)
        build_objectives = GenericSite.build_objectives
        monkeypatch.setattr(
            GenericSite, "build_objectives", lambda *arguments: build_objectives(*arguments)[1:]
        )
        monkeypatch.setattr(Protocol, "helper_rules", property(replace_helpers))

    def replace_helpers(protocol, original=Protocol.helper_rules.fget):
        return {role: rule.model_copy(update={"margin_mm": 3}) for role, rule in original(protocol).items()}

    return replace_release


def read_setup(path):
    """Return the objectives, the beams and each structure's volume in a matRad file."""
    volumes_cc = {structure.name: structure.shape.volume_cc for structure in read_case(path).structures}
    return read_objectives(path), read_gantry_angles_deg(path), volumes_cc


def check_review_after_upgrade(directory, case, edits):
    review = ReviewFolder(directory)
    item = review.get_item(case)
    assert item.status == "accepted"
    expected = read_setup(item.file)
    content, restored = (
        review.read_result(case).content,
        review.read_result(case).restore_prediction().as_json(),
    )
    for key in (
        "roles",
        "features",
        "suggested",
        "intervals",
        "feature_ranges",
        "similar_cases",
        "objectives",
    ):
        assert restored[key] == content[key]
    goals_prescription = review.read_result(case).restore_prediction().patient.protocol.inherited.get("goals")
    assert goals_prescription == ((78, 39) if case == "own" else None)
    assert read_setup(review.decide(case, "accepted", reason="Checked").file) == expected
    item = review.decide(case, "overridden", edits=edits, reason="Checked")
    assert item.status == "overridden" and read_objectives(item.file) != expected[0]
    assert {name: item.history[-1].final[name] for name in edits} == pytest.approx(edits)


@pytest.mark.parametrize("case", EDITS)
def test_a_released_result_is_current_and_reviewable(released_results, upgrade, case):
    upgrade()
    check_review_after_upgrade(released_results, case, EDITS[case])


@pytest.mark.parametrize("case", EDITS)
def test_a_released_result_has_diagnostics(released_results, case):
    result = ReviewFolder(released_results).read_result(case)
    assert [diagnostic.message for diagnostic in result.diagnostics] == result.content["warnings"]
    assert [d.message for d in result.diagnostics if d.needs_review] == result.content["review_reasons"]


@pytest.mark.parametrize("case", ["prostate", "own", "lung"])
def test_a_new_result_is_reviewable_after_an_upgrade(kbp, prostate, tmp_path, upgrade, case):
    shutil.copy(V1 / "prostate-sim.json", tmp_path / "model.json")
    (tmp_path / "clinic.toml").write_text(OWN_PROTOCOL)
    (cohort := tmp_path / "cohort").mkdir()
    write_case(path := cohort / f"{case}.mat", create_small_lung() if case == "lung" else read_case(prostate))
    options = {"protocol": tmp_path / "clinic.toml"} if case == "own" else {}
    kbp_plugin.batch(cohort, "out", predict_only=True, jobs=1, **options, **COARSE)
    assert (tmp_path / "out/cases" / case / "result.json").stat().st_size < 60_000
    expected = kbp_plugin.predict(path, **options).replace_resolution(**COARSE).edited(EDITS[case])
    restored = ReviewFolder("out").read_result(case).restore_prediction().edited(EDITS[case])
    assert (restored.objectives, restored.build_setup().beams) == (
        expected.objectives,
        expected.build_setup().beams,
    )
    assert set(restored.notes) == set(expected.notes)
    item = ReviewFolder("out").decide(case, "accepted")
    assert read_setup(item.file) == read_setup(tmp_path / "out/cases" / case / "objectives.mat")
    upgrade()
    check_review_after_upgrade("out", case, EDITS[case])


@pytest.mark.parametrize("is_released", [True, False])
def test_a_users_changed_file_makes_a_decision_stale(kbp, released_results, tmp_path, is_released):
    protocol, model = tmp_path / "cases/clinic.toml", tmp_path / "cases/model.json"
    if not is_released:
        options = ("--protocol", protocol, "--beamlet", 20, "--grid", 8, "--out", released_results / "own")
        assert kbp("plan", tmp_path / "cases/prostate.mat", *options).code == 0
        assert ReviewFolder(released_results).get_item("own").status == "stale"
        assert (released_results / "review/archive/own/decision-1/result/result.json").is_file()
        ReviewFolder(released_results).decide("own", "accepted", reason="Checked")
    for kind, path, old, new in (
        ("protocol", protocol, b"= 37", b"= 36"),
        ("model", model, b'ion": "', b'ion": "A'),
    ):
        original = path.read_bytes()
        path.write_bytes(original.replace(old, new, 1))
        item = ReviewFolder(released_results).get_item("own")
        assert item.status == "stale" and f"The {kind} changed" in item.detail
        path.write_bytes(b"\n" + original)
        assert ReviewFolder(released_results).get_item("own").status == "accepted"


def test_a_result_whose_roles_this_release_would_match_otherwise_keeps_them(kbp, tmp_path):
    write_small_prostate(tmp_path / "a.mat", names={"Femur_Head_L": "Hueftkopf 1"})
    kbp("plan", "a.mat", "--map", "femur_l=Hueftkopf 1", "--out", "out", "--beamlet", 20, "--grid", 8)
    content = json.loads((path := tmp_path / "out/result.json").read_bytes())
    content["source"]["options"]["mapping"], content["goals"] = {}, []  # as if that name had been a usual one
    path.write_text(json.dumps(content))
    with pytest.raises(InputError, match=r"Hueftkopf 1 as the femur_l.*with a reason"):
        ReviewFolder("out").decide(".", "accepted")
    item = ReviewFolder("out").decide(".", "accepted", reason="It is the femoral head")
    assert read_objectives(item.file) == read_objectives(tmp_path / "out/plan.mat")


def test_the_first_releases_digests_still_match():
    content = StoredResult.read(V1 / "result.json").content
    assert migration.find_changed_files(content) == []
    assert [
        hash_record(model_file.read_model(V1 / f"{site}-sim.json"))[:16] for site in ("lung", "prostate")
    ] == [
        "e381fd3a71887ade",
        "aa37a122f518298a",
    ]


def test_a_result_without_objectives_for_a_truncated_organ_can_be_overridden(prostate, tmp_path):
    case = read_case(prostate)
    grid, bladder = case.ct.grid, kbp_plugin.load(case).get_shape("bladder")
    ct = case.ct.resample(Grid.from_bounds(grid.low_mm, np.r_[grid.high_mm[:2], bladder.high_mm[2] - 5], 5))
    (cohort := tmp_path / "cohort").mkdir()
    write_dicom(replace(case, ct=ct), cohort / "a", label="a")
    kbp_plugin.batch(cohort, tmp_path / "out", predict_only=True, jobs=1, **COARSE)
    review = ReviewFolder(tmp_path / "out")
    with pytest.raises(InputError, match="whole of 'Bladder'"):
        review.decide("a", "accepted", reason="Checked")
    assert read_objectives(review.decide("a", "overridden", edits={"rectum": 0.6}, reason="Set by hand").file)
