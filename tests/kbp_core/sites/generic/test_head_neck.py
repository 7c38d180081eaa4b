from dataclasses import replace

import numpy as np
import pytest

import kbp_plugin as kbp
from kbp_core.dose.builtin import BuiltinEngine
from kbp_core.errors import InputError
from kbp_core.evaluation.dvh import compute_dvh
from kbp_core.geometry.grid import Image
from kbp_core.learn.dvh_intervals import DvhPredictionInterval, interpolate_doses_gy
from kbp_core.planning.invert import invert
from kbp_core.planning.linear_problem import MAX_SAMPLED_VOXELS, build_weights_problem
from kbp_core.planning.past_dose import get_validated_past_dose
from kbp_core.planning.reverse import extract_predicted_metrics, invert_dvh_intervals
from kbp_core.planning.score import score_dose
from kbp_core.sites.generic.site import GenericSite
from kbp_core.training.specs.generic import GenericTrainingSpec
from tests.support.head_neck import PROTOCOL, create_average_model
from tests.support.openkbp_cases import NECK, write_openkbp_case

COARSE = {"beamlet_mm": 15, "grid_mm": 5}


def create_dvh_intervals(patient):
    """Return the case's DVHs, as if a model had predicted them."""
    intervals = {}
    for role in patient.contoured_structures.keys() - {"body"}:
        curve = compute_dvh(patient.get_shape(role), patient.case.dose)
        intervals[role] = DvhPredictionInterval(
            *[interpolate_doses_gy(curve)] * 3, curve.volume_cc, role in PROTOCOL.structures.targets, {}
        )
    return intervals


def test_overlaps_are_those_of_two_balls(tmp_path):
    balls = {"PTV70": ((0, 0, 0), (30, 30, 30)), "Larynx": ((0, 40, 0), (20, 20, 20))}
    write_openkbp_case(tmp_path / "case", balls)
    features = GenericSite().compute_features(kbp.load(tmp_path / "case"))
    for cm in (0, 1, 2):
        big, small, separation = 30 + 10 * cm, 20, 40
        lens = (big + small - separation) ** 2 * (
            separation**2 + 2 * separation * (big + small) - 3 * (big - small) ** 2
        )
        assert features[f"ov_larynx_ptv70_{cm}.0"] == pytest.approx(
            lens / (16 * separation * small**3), abs=0.05
        )
    assert features["ov_larynx_ptv56_1.0"] == features["ov_larynx_ptv70_1.0"]
    assert features["v_cord"] == features["ov_cord_ptv70_2.0"] == 0


@pytest.mark.parametrize("without", [(), ("PTV70", "Larynx", "LeftParotid")])
def test_a_plan_meets_the_goals_of_contoured_roles(tmp_path, without):
    write_openkbp_case(tmp_path / "case", without=without)
    prediction = kbp.predict(tmp_path / "case", model=create_average_model())
    plan = kbp.plan(prediction, beamlet_mm=10, grid_mm=4)
    absent = {"ptv70", "larynx", "parotid_l"} if without else set()
    assert {
        PROTOCOL.solver.terms[name].role for name, weight in prediction.values.items() if not weight
    } == absent
    assert sum(prediction.values.values()) == pytest.approx(1)
    assert {g.role: g.status for g in plan.scorecard.goals if g.status != "passed"} == dict.fromkeys(
        absent, "not evaluated"
    )
    assert plan.scorecard.dvhs["body"].metric("d0.1cc_gy") <= 80.001  # where the protocol's limit applies
    assert plan.solution.dose.values.max() < 81


def test_a_target_at_the_skin_is_covered(tmp_path):
    write_openkbp_case(
        tmp_path / "case", {"PTV70": ((0, 48, 0), (20, 20, 20)), "SpinalCord": NECK["SpinalCord"]}
    )
    plan = kbp.plan(kbp.predict(tmp_path / "case", model=create_average_model()), beamlet_mm=10, grid_mm=4)
    assert plan.scorecard.metrics["ptv70"]["d99_gy"] > 65


def test_nested_levels_leave_out_the_higher_ones(neck):
    separation = kbp.load(neck).get_shape("ptv63").volume_cc
    with (neck / "PTV63.csv").open("a") as file:
        file.write((neck / "PTV70.csv").read_text().removeprefix(",data\n"))
    assert kbp.load(neck).get_shape("ptv63").volume_cc == pytest.approx(separation, rel=0.04)


def test_a_level_wholly_within_a_higher_one_is_not_evaluated(neck):
    (neck / "PTV63.csv").write_text((neck / "PTV70.csv").read_text())
    plan = kbp.plan(kbp.predict(neck, model=create_average_model()), **COARSE)
    assert [goal.role for goal in plan.scorecard.goals if goal.value is None] == ["ptv63"]


def test_a_case_needs_some_target(tmp_path):
    write_openkbp_case(tmp_path / "case", without=("PTV70", "PTV63", "PTV56"))
    with pytest.raises(InputError, match=r"mapping=..ptv70"):
        kbp.load(tmp_path / "case")


@pytest.mark.parametrize("solver", ["stock", "lp"])
def test_more_weight_spares_an_organ(neck, solver):
    usual = kbp.predict(neck, model=create_average_model())
    before, after = (
        kbp.plan(usual.edited({"larynx_mean": weight}), solver=solver, **COARSE).scorecard.metrics
        for weight in (0, 0.1)
    )
    assert after["larynx"]["mean_gy"] < before["larynx"]["mean_gy"] - 2
    assert after["ptv70"]["mean_gy"] == pytest.approx(70, abs=2)


def test_inverse_weights_reproduce_the_plan_and_are_all_positive(neck):
    patient = kbp.load(neck).replace_resolution(**COARSE)
    result = invert(patient, BuiltinEngine(), sample=MAX_SAMPLED_VOXELS)
    _, influence, problem = build_weights_problem(patient, BuiltinEngine(), sample=MAX_SAMPLED_VOXELS)
    values_gy = problem.values(influence.dose(result.fluence))
    cost_gy = sum(weight * values_gy[name] for name, weight in result.weights.items())
    assert problem.forward(result.weights).objective == pytest.approx(cost_gy, rel=5e-3)
    assert min(result.weights.values()) > 1e-4


def test_a_target_that_was_partly_underdosed_is_still_eligible(neck):
    patient = kbp.load(neck)
    dose = patient.case.dose

    def scale_dose(factors):
        return replace(patient, case=replace(patient.case, dose=Image(dose.grid, dose.values * factors)))

    spared = np.where(dose.grid.x_mm < patient.get_shape("ptv70").centre_mm[0] + 6, 0.8, 1)
    assert get_validated_past_dose(scale_dose(spared), []).values.max() == dose.values.max()
    with pytest.raises(InputError, match="does not fit 70 Gy"):
        get_validated_past_dose(scale_dose(60 / 70), [])


def test_a_plans_dvhs_invert_as_its_dose_does(neck):
    patient = kbp.load(neck).replace_resolution(**COARSE)
    direct = invert(patient, BuiltinEngine(), sample=MAX_SAMPLED_VOXELS)
    reverse = invert_dvh_intervals(patient, intervals := create_dvh_intervals(patient), BuiltinEngine())
    for name in (name for name in PROTOCOL.solver.terms if name.endswith("_mean")):
        assert reverse.past_values_gy[name] == pytest.approx(direct.past_values_gy[name], abs=2.5)
    assert reverse.gap_ratio == pytest.approx(direct.gap_ratio, abs=0.1)
    del intervals["cord"]
    with pytest.raises(InputError, match="no DVH for the cord"):
        invert_dvh_intervals(patient, intervals, BuiltinEngine())


def test_objectives_tighten_only_for_a_goal_near_the_prediction(neck):
    prediction = kbp.predict(neck, model=create_average_model())
    interval = create_dvh_intervals(patient := prediction.patient)["parotid_l"]

    def get_penalty(mean_gy):
        intervals = {
            "parotid_l": replace(interval, dose_gy=interval.dose_gy * mean_gy / interval.dvh.mean_gy)
        }
        objectives = GenericSite().build_objectives(
            patient, prediction.values | extract_predicted_metrics(patient, intervals)
        )
        return next(o.penalty for o in objectives if (o.role, o.kind) == ("parotid_l", "MeanDose"))

    assert get_penalty(30) > 5 * get_penalty(10) == 5 * get_penalty(50)


def test_another_prescription_scales_the_targets_and_converts_organ_limits(neck):
    usual, lower = (
        {
            (o.role, o.kind): o.dose_gy
            for o in kbp.predict(neck, model=create_average_model(), prescription=prescription).objectives
        }
        for prescription in ("70/35", "63/30")
    )
    coverage = "kbp_ptv56_padded", "SquaredUnderdosing"
    assert lower[coverage] == pytest.approx(0.9 * usual[coverage], abs=0.01)
    assert 0.9 * 53.2 < lower[coverage] < 0.9 * 56
    # 45 Gy in 35 fractions and 43.04 Gy in 30 have the same BED at alpha/beta = 2 Gy.
    assert lower["kbp_cord_PRV", "SquaredOverdosing"] == pytest.approx(
        usual["kbp_cord_PRV", "SquaredOverdosing"] - (45 - 43.04), abs=0.3
    )


@pytest.mark.parametrize("method", ["average", "multinomial", "neighbours"])
def test_weights_are_learnt_although_structures_are_missing(method):
    random = np.random.default_rng(0)
    overlap, is_contoured = random.random(90), random.random(90) < 0.6
    sizes = np.column_stack([np.full(90, 8.0), np.exp(overlap), np.where(is_contoured, 3.0, np.nan)])
    weights = sizes / np.nansum(sizes, axis=1, keepdims=True)
    features, targets = ["overlap", "v_larynx"], ["ptv70_under", "cord_max", "larynx_mean"]
    estimator = GenericTrainingSpec(PROTOCOL).create_estimators(features, targets)[method]
    table = np.column_stack([overlap, 20.0 * is_contoured])[:, : len(estimator.feature_names)]
    predictor = estimator.fit(table, weights).predictor_
    at = 0.5 if method == "average" else 0.85
    for larynx in (0, 3):
        expected = np.array([8, np.exp(at), larynx]) / (8 + np.exp(at) + larynx)
        result = predictor.predict({"overlap": at, "v_larynx": 20.0 * bool(larynx)})
        assert list(result.values()) == pytest.approx(expected, abs=0.015)


def test_commands_that_need_another_site_say_so(neck):
    from kbp_core.simulate.cohort import simulate

    with pytest.raises(InputError, match="not two organs"):
        kbp.tradeoff(kbp.predict(neck, model=create_average_model()))
    with pytest.raises(InputError, match="no simulated site"):
        simulate("head-neck", neck.parent / "out", cases=1)


def test_a_hot_spot_beyond_the_limit_needs_review_though_no_goal_names_it(neck):
    plan = kbp.plan(kbp.predict(neck, model=create_average_model(), mapping={"body": ""}), **COARSE)
    assert not any("limit" in reason for reason in plan.review_reasons)
    dose = plan.solution.dose
    hot = replace(
        plan, scorecard=score_dose(plan.prediction.patient, Image(dose.grid, np.full(dose.grid.shape, 81.0)))
    )
    assert "The body's D0.1cc is 81.0 Gy, beyond the protocol's limit of 80.0 Gy." in hot.review_reasons
