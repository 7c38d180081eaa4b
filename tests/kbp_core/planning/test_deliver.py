from dataclasses import replace

import numpy as np
import pytest

import kbp_plugin as kbp
from kbp_core.delivery.check import violations
from kbp_core.delivery.dose import delivered_dose
from kbp_core.domain.case import Arc
from kbp_core.domain.machine_limits import MachineLimits
from kbp_core.dose.builtin import BuiltinEngine
from kbp_core.errors import InputError
from kbp_core.planning.deliver import check_deliverable, deliver
from kbp_core.planning.delivery_beams import (
    FULL_ARC,
    TYPICAL_CLEARANCE,
    choose_arc_angles,
    compute_clearance_mm,
)
from kbp_core.planning.options import PlanOptions
from kbp_core.protocols.format_v1 import replace_keys
from kbp_core.simulate.pelvis import create_pelvis_case
from kbp_core.simulate.thorax import create_thorax_case
from tests.support.water_phantom import make_phantom


@pytest.fixture(scope="module")
def lung():
    prediction = kbp.predict(create_thorax_case(1, pixel_mm=4, slice_mm=4))
    return kbp.plan(prediction, beamlet_mm=10, grid_mm=6, algorithm="pencil-beam")


@pytest.fixture(scope="module")
def prostate():
    return kbp.plan(kbp.predict(create_pelvis_case(0, pixel_mm=3)), beamlet_mm=10, grid_mm=5)


def deliver_with_limits(ideal, technique=None, **limits):
    machine = MachineLimits(**{"leaf_width_mm": 10, "leaf_pairs": 30, "control_point_deg": 6} | limits)
    patient = replace(ideal.patient, protocol=replace_keys(ideal.patient.protocol, delivery=machine))
    plan = deliver(
        replace(ideal, patient=patient), BuiltinEngine(algorithm=ideal.dose_algorithm), technique=technique
    )
    assert violations(plan.delivery, machine) == []
    return plan


def test_arcs_run_both_ways_over_the_sector_and_score_their_own_dose(lung):
    plan = deliver_with_limits(lung)
    ends = [lung.prediction.values[name] for name in ("start_deg", "stop_deg")]
    assert [(b.direction, *b.gantry_deg[[0, -1]]) for b in plan.delivery.beams] == [
        ("CW", *ends),
        ("CC", *ends[::-1]),
    ]
    dose_gy = plan.solution.dose.values
    recalculated = delivered_dose(plan.delivery, lung.setup, algorithm=plan.dose_algorithm)
    assert np.abs(recalculated.values - dose_gy).max() < 1e-3 * dose_gy.max()
    result = plan.as_json()
    assert result["metrics"]["ptv"]["d95_gy"] == pytest.approx(50, abs=0.005)
    assert result["ideal"]["metrics"] == lung.scorecard.metrics != result["metrics"]
    assert result["metrics"]["lungs"]["mean_gy"] < 1.05 * result["ideal"]["metrics"]["lungs"]["mean_gy"]
    assert [beam.collimator_deg for beam in plan.delivery.beams] == [30, 330]
    assert 1000 < plan.delivery.mu < 3000  # for a fraction of 10 Gy


def test_non_coplanar_arcs_are_cut_to_their_clear_part(lung):
    ideal = replace(lung, arc=FULL_ARC)
    angles = choose_arc_angles(ideal, PlanOptions(couch_deg=[0, 20], collimator_deg=10), MachineLimits())
    coplanar, rotated = angles.orientations_deg
    assert (coplanar[:, 1:] == (10, 0)).all() and (rotated[:, 1:] == (350, 20)).all()
    assert 10 < len(rotated) < len(coplanar) == 91
    assert [diagnostic.code for diagnostic in angles.diagnostics] == ["arc_shortened"]
    assert compute_clearance_mm(ideal.setup, rotated, "HFS", TYPICAL_CLEARANCE).min() >= 30
    with pytest.raises(InputError, match="`couch_deg` nearer to 0°"):
        choose_arc_angles(replace(lung, arc=Arc(70, 110)), PlanOptions(couch_deg=[90]), MachineLimits())


def test_clearance_of_a_box_on_the_couch():
    setup = make_phantom()
    setup = replace(setup, beams=replace(setup.beams, isocenter_mm=(0, 0, 0)))
    angles_deg = np.array([[0, 0, 0], [180, 0, 0], [90, 0, 0], [90, 0, 20], [270, 0, 20], [90, 0, 90]])
    # The couch's edge is 265 mm to the side and 131 mm down. Turned, it meets the rim of the 700 mm head.
    turned_mm = 400 - 265 / np.cos(np.radians(20)) - np.sqrt(350**2 - 131**2) * np.tan(np.radians(20))
    assert compute_clearance_mm(setup, angles_deg, "HFS", TYPICAL_CLEARANCE) == pytest.approx(
        [400 - 81, 400 - 131, 400 - 265, turned_mm, turned_mm, -600], abs=4
    )


def test_prostate_is_two_full_arcs_by_default(prostate):
    plan = deliver(prostate, BuiltinEngine(), mlc="agility")
    assert [(b.direction, *b.gantry_deg[[0, -1]]) for b in plan.delivery.beams] == [
        ("CW", 181, 179),
        ("CC", 179, 181),
    ]
    assert len(plan.delivery.leaf_edges_mm) == 81 and plan.as_json()["delivery"]["limits"]["mlc"] == "agility"
    assert not plan.lost_goals and plan.delivery.mu < 3.5 * 200
    assert plan.scorecard.metrics["rectum"]["mean_gy"] < 1.1 * prostate.scorecard.metrics["rectum"]["mean_gy"]


@pytest.mark.parametrize(
    ("technique", "limits"),
    [("arcs", {"min_gantry_speed_deg_s": 2, "control_point_deg": 6}), ("segments", {"min_segment_mu": 120})],
)
def test_normalization_respects_active_limits(lung, technique, limits):
    plan = deliver_with_limits(lung, technique, **limits)
    assert plan.delivery.technique == technique
    assert plan.scorecard.metrics["ptv"]["d95_gy"] == pytest.approx(50, abs=0.005)


def test_short_arc_uses_wider_apertures_to_meet_its_mu_limit():
    prediction = kbp.predict(create_thorax_case(7100, pixel_mm=4, slice_mm=4, ptv_cc=10))
    prediction = replace(
        prediction, uses_protocol_objectives=True
    )  # the goal loop would steer the factor to 1
    short = prediction.edited({"stop_deg": (prediction.values["start_deg"] + 60) % 360})
    plan = kbp.plan(short, deliverable=True, grid_mm=5, algorithm="pencil-beam")
    assert plan.normalization > 1.1  # far beyond the optimiser's initial weight margin
    assert plan.delivery.mu <= 2 * 60 / 0.5 * 600 / 60
    assert plan.scorecard.metrics["ptv"]["d95_gy"] == pytest.approx(50, abs=0.005)


def test_insufficient_mu_limit_raises_input_error(lung):
    with pytest.raises(InputError, match="needs more monitor units"):
        deliver_with_limits(lung, min_gantry_speed_deg_s=4, max_dose_rate_mu_min=100, control_point_deg=6)


def test_segments_meet_the_ideal_goals_with_another_leaf_width(prostate):
    plan = deliver_with_limits(prostate, "segments", leaf_width_mm=8)
    assert plan.delivery.mu < 4 * 200
    assert 40 < plan.delivery.segment_count <= 70
    assert not plan.lost_goals
    for organ in ("bladder", "rectum"):
        assert plan.scorecard.metrics[organ]["v70_pct"] < prostate.scorecard.metrics[organ]["v70_pct"] + 2


def test_a_lost_goal_and_high_mu_are_reasons_for_review(prostate):
    plan = deliver_with_limits(prostate, "segments", max_segments=2, max_mu_per_cgy=1)
    assert plan.lost_goals
    assert {"goals_lost_in_delivery", "monitor_units_high"} <= {
        d.code for d in plan.diagnostics if d.needs_review
    }


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        (("matrad", "stock"), "`engine`"),
        (("builtin", "lp"), "`solver`"),
        (("builtin", "stock", "tomo"), "`technique"),
    ],
)
def test_undeliverable_options_are_rejected_before_planning(prostate, options, advice):
    with pytest.raises(InputError, match=advice):
        check_deliverable(prostate.prediction, *options)
