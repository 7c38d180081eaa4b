"""The course and the targets choose the protocol, and a model is flagged only for what differs."""

from dataclasses import replace
from functools import cache

import pytest

import kbp_plugin
from kbp_core.domain.case import PastPlan, Structure
from kbp_core.domain.prescription import Prescription
from kbp_core.learn.model_file import read_model
from kbp_core.planning.model_checks import check_training_settings
from kbp_core.protocols import loader
from kbp_core.protocols.detection import detect_protocol
from kbp_core.protocols.format_v1 import replace_keys, serialize_protocol
from kbp_core.protocols.selection import select_protocol
from kbp_core.simulate.pelvis import create_pelvis_case
from tests.formats.test_released import V1

PROSTATE = loader.load_bundled_protocol("prostate")


@cache
def get_pelvis(nodes):
    return create_pelvis_case(3, nodes=nodes, pixel_mm=5, slice_mm=5)


def create_case(*, nodes=False, names=None, **plan):
    case = get_pelvis(nodes)
    structures = tuple(
        Structure((names or {}).get(s.name, s.name), s.shape, kind=s.kind) for s in case.structures
    )
    return replace(case, structures=structures, plan=PastPlan(**plan) if plan else None)


@pytest.mark.parametrize(
    ("case_options", "options", "expected"),
    [
        ({}, {}, "prostate"),
        ({"prescription_gy": 60.02, "fractions": 20}, {}, "prostate-60-20"),
        ({"prescription_gy": 60, "fractions": 30}, {}, "prostate"),
        ({"prescription_gy": 60}, {}, "prostate"),
        ({"fractions": 28}, {}, "prostate"),
        ({"names": {"PTV": "PTV_6000"}}, {}, "prostate"),
        ({"prescription_gy": 60, "fractions": 20}, {"prescription": Prescription(70, 28)}, "prostate-70-28"),
        ({}, {"prescription": Prescription(66, 33)}, "prostate-bed"),
        ({}, {"default_prescription": Prescription(36.25, 5)}, "prostate-36.25-5"),
        ({"nodes": True}, {}, "prostate-78-39-nodes"),
        ({"nodes": True}, {"prescription": Prescription(74, 37)}, "prostate-78-39-nodes"),
        ({"nodes": True, "prescription_gy": 70, "fractions": 28}, {}, "prostate-70-28-nodes"),
        ({"nodes": True}, {"prescription": Prescription(36.25, 5)}, "prostate-36.25-5"),
        ({"nodes": True}, {"mapping": {"ptv_nodes": ""}}, "prostate"),
        ({"nodes": True}, {"mapping": {"ptv": "PTVn"}}, "prostate"),
        ({"nodes": True, "names": {"PTVn": "PTV_56"}}, {}, "prostate"),
        (
            {"nodes": True, "names": {"PTVn": "PTV_56"}},
            {"mapping": {"ptv_nodes": "PTV_56"}},
            "prostate-78-39-nodes",
        ),
        ({"names": {"PTV": "PTV_Pelvis"}}, {}, "prostate"),
    ],
)
def test_the_course_and_the_targets_select_the_protocol(case_options, options, expected):
    assert select_protocol(create_case(**case_options), PROSTATE, **options).id == expected


def test_a_released_models_protocol_follows_the_library_unless_it_is_the_clinics_own():
    released = next(p for p in loader.load_released_protocols() if p.site == "prostate")
    stored, case = loader.deserialize_protocol(serialize_protocol(released), "model"), create_case()
    selected = select_protocol(case, stored.replace_resolution(grid_mm=4), prescription=Prescription(60, 20))
    assert (selected.id, selected.solver.grid_mm) == ("prostate-60-20", 4)
    own = replace_keys(stored, gantry_deg=(0.0, 120.0, 240.0))
    assert select_protocol(case, own, prescription=Prescription(60, 20)) is own


def test_goals_that_a_released_model_inherited_belong_to_their_own_course():
    released = next(p for p in loader.load_released_protocols() if p.site == "lung")
    dump = loader.serialize_scaled_protocol(released, Prescription(48, 4)) | {"dose_gy": 48, "fractions": 4}
    assert loader.deserialize_protocol(dump, "model").get_stated_prescription("goals") == Prescription(50, 5)
    assert not loader.deserialize_protocol(serialize_protocol(released), "model").inherited


@pytest.mark.parametrize(
    ("protocol_id", "model_name"),
    [
        *((n, m) for n in loader.list_bundled_protocols() if n.startswith("prostate")
          for m in ("boutilier2015", "prostate-sim", V1 / "prostate-sim.json")),
        *((n, m) for n in ("lung", "lung-34-1", "lung-54-3", "lung-48-4", "lung-55-5", "lung-60-8")
          for m in ("lung-sim", V1 / "lung-sim.json")),
    ],
)  # fmt: skip
def test_a_model_is_flagged_for_another_course_and_nothing_else(protocol_id, model_name):
    protocol = loader.load_bundled_protocol(protocol_id)
    messages = check_training_settings(read_model(model_name), protocol, protocol.prescription)
    is_other_course = protocol_id not in ("prostate", "prostate-paper", "prostate-78-39-nodes", "lung")
    assert [f"not {protocol.prescription}" in message for message in messages] == [True] * is_other_course


def test_a_cases_own_course_is_planned_under_its_own_goals():
    prediction = kbp_plugin.predict(create_case(nodes=True, prescription_gy=60, fractions=20))
    patient = prediction.patient
    assert patient.target_doses_gy == {"ptv": 60, "ptv_nodes": 44}
    assert not patient.inapplicable_goal_indices and not patient.blocking_diagnostic
    assert {"training_settings_differ", "nodal_dose_unconfirmed"} <= {d.code for d in prediction.diagnostics}
    bed = kbp_plugin.predict(create_case(prescription_gy=66, fractions=33))
    assert "bed_protocol_used" in {d.code for d in bed.diagnostics}


def test_a_requested_nodal_dose_needs_no_confirmation():
    prediction = kbp_plugin.predict(create_case(nodes=True), prescription="60/20", targets={"PTVn": 47})
    assert prediction.patient.target_doses_gy == {"ptv": 60, "ptv_nodes": 47}
    assert "nodal_dose_unconfirmed" not in {d.code for d in prediction.diagnostics}


def test_a_dose_in_a_name_settles_nothing():
    patient = kbp_plugin.load(create_case(names={"PTV": "PTV_6000"}))
    assert patient.blocking_diagnostic.code == "prescription_conflict"


def test_a_neck_with_thoracic_organs_is_no_lung():
    names = "PTV70 Brainstem Larynx Mandible SpinalCord Esophagus Trachea BrachialPlexs GreatVes Chestwall"
    shape = get_pelvis(False).structures[1].shape
    case = replace(create_case(), structures=tuple(Structure(name, shape) for name in names.split()))
    assert detect_protocol(case).site == "head-neck"


def test_the_linear_program_covers_the_nodes():
    prediction = kbp_plugin.predict(create_case(nodes=True), prescription="60/20")
    plan = kbp_plugin.plan(prediction, solver="lp", algorithm="pencil-beam", beamlet_mm=20, grid_mm=10)
    assert plan.scorecard.metrics["ptv_nodes"]["mean_gy"] > 0.95 * 44


def test_a_further_target_is_no_change_of_the_training_protocol():
    prediction = kbp_plugin.predict(
        create_case(nodes=True, names={"PTVn": "PTV_B"}), targets={"PTV": 78, "PTV_B": 56}
    )
    codes = {diagnostic.code for diagnostic in prediction.diagnostics}
    assert "model_ignores_targets" in codes and "training_settings_differ" not in codes
