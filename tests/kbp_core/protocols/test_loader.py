import json
import shutil
from dataclasses import replace

import pytest

import kbp_plugin as kbp
from kbp_core.domain.prescription import Prescription
from kbp_core.learn.model_file import read_model, write_model
from kbp_core.protocols import loader
from kbp_core.protocols.detection import detect_protocol
from kbp_core.protocols.format_v1 import compute_protocol_cache_key, serialize_protocol
from kbp_core.protocols.loader import read_protocol
from tests.support.lung_cases import create_ball, create_block_thorax


def write_protocol(directory, text):
    (directory / "clinic.toml").write_text(text)
    return directory / "clinic.toml"


@pytest.mark.parametrize(
    ("site", "prescription", "expected_goals", "expected_limits_gy"),
    [
        # The CTV's 100 %, the PTV's 95 % and 105 %. An organ's goal keeps its stated bound.
        (
            "prostate",
            Prescription(60, 20),
            {"ctv.d99_gy": 60, "ptv.d99_gy": 57, "ptv.d1cc_gy": 63, "femur_l.max_gy": 55},
            [(60, None), (57, None), (None, 63)],
        ),
        # The PTV's 100 %, 90 % and 150 %. The lung protocol has no hard limits.
        (
            "lung",
            Prescription(54, 3),
            {"ptv.d95_gy": 54, "ptv.d99_gy": 48.6, "ptv.max_gy": 81, "cord.max_gy": 30, "heart.max_gy": 52.5},
            [],
        ),
    ],
)
def test_a_protocols_prescription_acts_as_the_argument_does(
    tmp_path, site, prescription, expected_goals, expected_limits_gy
):
    dose_gy, fractions = prescription.dose_gy, prescription.fractions
    path = write_protocol(
        tmp_path, f'extends = "{site.title()}"\ndose_gy = {dose_gy}\nfractions = {fractions}'
    )
    case = create_block_thorax(Bladder=create_ball((100, -15, 0), 25), Rectum=create_ball((100, 45, 0), 15))
    from_file = kbp.predict(case, protocol=path)
    from_argument = kbp.predict(case, site=site, protocol=site, prescription=f"{dose_gy}/{fractions}")
    assert from_file.values == pytest.approx(from_argument.values)
    for first, second in zip(from_file.objectives, from_argument.objectives, strict=True):
        assert replace(first, dose_gy=second.dose_gy) == second
        assert first.dose_gy == pytest.approx(second.dose_gy, abs=0.011)  # both are rounded to 0.01 Gy
    file_goals, argument_goals = (
        {goal.name: goal.get_limit(patient.dose_scale) for goal in patient.goals}
        for patient in (from_file.patient, from_argument.patient)
    )
    assert file_goals == pytest.approx(argument_goals)
    assert {name: file_goals[name] for name in expected_goals} == pytest.approx(expected_goals)
    limits = from_file.patient.protocol.solver.limits
    assert [(limit.min_gy, limit.max_gy) for limit in limits] == expected_limits_gy


def test_each_target_gets_its_dose_under_another_prescription(neck):
    prescription = kbp.load(neck, prescription="63/30").prescription
    assert prescription.target_doses_gy == pytest.approx({"ptv70": 63, "ptv63": 56.7, "ptv56": 50.4})
    assert prescription == Prescription(63, 30)
    assert prescription.as_json() == {"dose_gy": 63, "fractions": 30}


def test_a_file_in_the_library_is_a_protocol(tmp_path, monkeypatch):
    library = shutil.copytree(loader.LIBRARY_DIRECTORY, tmp_path / "library")
    (library / "lung-60-4.toml").write_text('extends = "lung"\ndose_gy = 60\nfractions = 4')
    monkeypatch.setattr(loader, "LIBRARY_DIRECTORY", library)
    assert "lung-60-4" in loader.list_bundled_protocols()
    assert loader.list_bundled_sites() == ["head-neck", "lung", "prostate"]
    protocol = loader.load_bundled_protocol("lung-60-4")
    assert (protocol.id, protocol.site, protocol.prescription) == ("lung-60-4", "lung", Prescription(60, 4))
    assert detect_protocol(create_block_thorax()).id == "lung"
    extension = read_protocol(write_protocol(tmp_path, 'extends = "lung-60-4"'))
    assert extension.get_stated_prescription("goals") == Prescription(50, 5)


@pytest.mark.parametrize("protocol_id", loader.list_bundled_protocols())
def test_serialisation_keeps_every_setting(protocol_id):
    protocol = loader.load_bundled_protocol(protocol_id)
    restored = loader.deserialize_protocol(serialize_protocol(protocol), "dump")
    assert replace(restored, inherited=protocol.inherited) == protocol
    assert restored.get_stated_prescription("goals") == protocol.prescription
    assert restored.prescription.target_doses_gy == protocol.prescription.target_doses_gy


def test_pasting_inherited_goals_changes_the_cache_key_but_not_the_stored_digest(tmp_path):
    text = 'extends = "lung"\ndose_gy = 54\nfractions = 3\n'
    inheriting = read_protocol(write_protocol(tmp_path, text))
    for goal in serialize_protocol(inheriting, exclude_none=True)["goals"]:
        text += "[[goals]]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in goal.items())
    pasting = read_protocol(write_protocol(tmp_path, text))
    assert serialize_protocol(pasting) == serialize_protocol(inheriting)
    assert compute_protocol_cache_key(pasting) != compute_protocol_cache_key(inheriting)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('extends = "liver"', "extends names no site"),
        ('Extends = "lung"', "no key 'Extends'"),
        ('extends = "lung"\ndose_gy = 47,5', "a point in decimals"),
        ('extends = "lung"\ndose_gy = "high"', "dose_gy"),
        (
            'extends = "lung"\nmetrics = ["r50"]',
            "not a valid protocol file. metrics entry 1: 'r50' is an index",
        ),
        ('extends = "lung"\n[aliases]\nrips = ["Wall"]', "aliases names 'rips'"),
        ('extends = "prostate"\ngantry_deg = []', "no beams"),
        (
            'extends = "lung"\nobjectives = [{role = "ptv", kind = "SquaredUnderdosing", dose_gy = 10, penalty = 1}]',
            "raise the target to 10 Gy",
        ),
        ("a=" + "[" * 5000, "cannot be read"),
        ("#" * 1_000_001, "beyond the limit"),
    ],
    ids=lambda text: text[:30],
)
def test_errors_name_their_file(tmp_path, text, message):
    with pytest.raises(kbp.InputError, match=f"clinic.toml.*{message}"):
        read_protocol(write_protocol(tmp_path, text))


def test_an_alias_may_name_its_role_in_capitals(tmp_path):
    path = write_protocol(tmp_path, 'extends = "lung"\n[aliases]\nRibs = ["Wall"]')
    assert (
        kbp.load(create_block_thorax(Wall=create_ball((150, 0, 0), 8)), protocol=path)
        .contoured_structures["ribs"]
        .name
        == "Wall"
    )


def test_a_protocols_model_is_found_beside_it(tmp_path):
    write_model(tmp_path / "ours.json", read_model("lung-sim").model_copy(update={"name": "ours"}))
    path = write_protocol(tmp_path, 'extends = "lung"\nmodel = "ours.json"')
    assert kbp.predict(create_block_thorax(), protocol=path).model.name == "ours"
    assert serialize_protocol(read_protocol(path))["model"] == "ours.json"


def test_an_inner_target_outside_the_ptv_needs_review():
    assert "100 % of 'GTV' lies outside 'PTV'" in " ".join(
        kbp.load(create_block_thorax(GTV=create_ball((-80, 0, 0), 8))).review_reasons
    )
