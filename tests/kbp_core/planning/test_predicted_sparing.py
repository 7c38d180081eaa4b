from dataclasses import replace

import numpy as np
import pytest

import kbp_plugin as kbp
from kbp_core.evaluation.dvh import compute_dvh
from kbp_core.learn.dvh_intervals import DvhPredictionInterval, interpolate_doses_gy
from kbp_core.protocols.loader import load_bundled_protocol
from kbp_core.simulate.pelvis import create_pelvis_case
from kbp_core.sites.prostate.site import ProstateSite
from tests.support.clinic_cases import simulate_clinic_case

ORGANS = ("rectum", "bladder", "femur_l", "femur_r")


def compute_clinic_curves_gy(clinic):
    patient = kbp.load(simulate_clinic_case(clinic))
    return {
        role: interpolate_doses_gy(compute_dvh(patient.get_shape(role), patient.case.dose)) for role in ORGANS
    }


def plan_with_curves(curves_gy):
    intervals = {role: DvhPredictionInterval(gy, gy, gy, 1, False, {}) for role, gy in curves_gy.items()}
    prediction = kbp.predict(simulate_clinic_case("a"))
    prediction = replace(prediction, follows_predicted_dvhs=True, predict_dvh_intervals=intervals.copy)
    return kbp.plan(prediction, beamlet_mm=10, grid_mm=5)


def list_dvh_doses_gy(prediction, role):
    objectives = prediction.goal_objectives.sparing_objectives
    return np.array([o.dose_gy for o in objectives if o.role == role and o.kind == "MaxDVH"])


@pytest.fixture(scope="module")
def prediction():
    return kbp.predict(create_pelvis_case(0, pixel_mm=5, slice_mm=5), model="prostate-sim")


@pytest.mark.parametrize(("clinic", "other_clinic"), ["ab", "ba"])
def test_a_plan_follows_the_predicted_clinic(clinic, other_clinic):
    plan = plan_with_curves(compute_clinic_curves_gy(clinic))
    own_distance_gy, other_distance_gy = (
        np.mean(
            [
                np.abs(interpolate_doses_gy(plan.scorecard.dvhs[role]) - curve_gy)
                for role, curve_gy in compute_clinic_curves_gy(name).items()
            ]
        )
        for name in (clinic, other_clinic)
    )
    assert own_distance_gy < other_distance_gy / 2
    assert not plan.scorecard.failed


def test_an_unreachable_prediction_costs_no_goal():
    plan = plan_with_curves({role: 0.4 * gy for role, gy in compute_clinic_curves_gy("a").items()})
    assert not plan.scorecard.failed


def test_a_raised_weight_lowers_that_organs_doses(prediction):
    edited = prediction.edited({"bladder": (prediction.values["bladder"] + 1) / 2})
    assert len(list_dvh_doses_gy(prediction, "bladder")) > 1
    assert (list_dvh_doses_gy(edited, "bladder") < list_dvh_doses_gy(prediction, "bladder")).all()
    assert (list_dvh_doses_gy(edited, "rectum") > list_dvh_doses_gy(prediction, "rectum")).all()


def test_another_course_scales_the_predicted_doses(prediction):
    other = kbp.predict(prediction.patient.case, model="prostate-sim", prescription="60/20")
    assert other.patient.protocol.id == "prostate-60-20"
    expected_gy = list_dvh_doses_gy(prediction, "rectum") * 60 / 78
    assert list_dvh_doses_gy(other, "rectum") == pytest.approx(expected_gy, abs=0.01)
    assert "multiplied by 0.77" in " ".join(other.review_reasons)


def test_the_result_stores_the_dvhs_that_its_objectives_follow(prediction):
    content = prediction.as_json()
    assert content["follows_predicted_dvhs"] and set(ORGANS) <= content["predicted_dvhs"].keys()
    assert not replace(prediction, uses_protocol_objectives=True).as_json()["follows_predicted_dvhs"]


@pytest.mark.parametrize("model", ["prostate-sim", "prostate-sim:reversed"])
def test_a_target_that_training_lacked_gives_no_dvhs(model):
    nodal = kbp.predict(create_pelvis_case(0, pixel_mm=5, slice_mm=5, nodes=True), model=model)
    messages = {diagnostic.code: diagnostic.message for diagnostic in nodal.diagnostics}
    assert "no target like 'PTVn'" in messages["dvh_model_not_applicable"] and "nodal_target" in messages
    assert not nodal.bands and not len(list_dvh_doses_gy(nodal, "rectum"))


def test_nodes_are_in_scope_of_a_model_that_is_trained_with_them(prediction):
    protocol = load_bundled_protocol("prostate-78-39-nodes")
    nodal = kbp.load(create_pelvis_case(0, pixel_mm=5, slice_mm=5, nodes=True))
    assert "nodal_target" not in [d.code for d in ProstateSite().check_model_scope(nodal, protocol)]
    assert "nodal_target" in [d.code for d in ProstateSite().check_model_scope(prediction.patient, protocol)]
