from dataclasses import replace

import numpy as np
import pytest

import kbp_plugin as kbp
from kbp_core.domain import arc_angles
from kbp_core.domain.case import Arc, PastPlan
from kbp_core.dose.builtin import BuiltinEngine
from kbp_core.geometry.grid import Image
from kbp_core.planning.score import normalize_dose, score_dose
from kbp_core.simulate.lung_planner import simulate_planning
from kbp_core.sites.lung import arc as arcs
from kbp_core.training.specs.lung import LungTrainingSpec, extract_arc_labels
from matrad_bridge import MatradEngine
from tests.conftest import SHARED
from tests.support.lung_cases import drop_index_goals, replace_structures

COARSE = {"beamlet_mm": 12, "grid_mm": 6}
SBRT = SHARED / "lung-sbrt"


def test_the_sample_meets_every_goal_and_its_fluence_gives_its_dose():
    plan = kbp.plan(kbp.predict(kbp.sample_case("lung")))
    result = plan.as_json()
    assert {goal["status"] for goal in result["goals"] if goal["structure"]} == {"passed"}
    assert not result["needs_review"]
    assert result["metrics"]["ptv"]["d95_gy"] == pytest.approx(50, abs=0.01)
    assert result["metrics"]["ptv"]["max_gy"] == pytest.approx(result["metrics"]["itv"]["max_gy"], abs=0.01)
    assert result["normalization"] == pytest.approx(1, abs=0.04)  # so matRad's plan is right without it
    assert result["metrics"]["lungs"]["mean_gy"] <= result["lung"]["mean_gy"]
    assert "static beams" in " ".join(result["warnings"])
    engine = BuiltinEngine()
    again = engine.compute_dose(plan.setup, engine.influence(plan.setup), plan.solution.fluence)
    np.testing.assert_allclose(again.values, plan.solution.dose.values, atol=1e-3)


def test_objectives_aim_at_the_lower_edge_unless_a_planner_gives_the_value(prediction):
    def get_v20_pct(candidate):
        return next(o.volume_pct for o in candidate.objectives if o.role == "lungs" and o.dose_gy == 20)

    assert get_v20_pct(prediction) == pytest.approx(prediction.intervals["v20_pct"].low, abs=0.01)
    assert get_v20_pct(prediction) < prediction.values["v20_pct"]
    edited = prediction.edited({"v20_pct": 2.5, "ribs_max_gy": 12})
    assert (
        0.9 * 2.5
        < min(o.volume_pct for o in edited.objectives if o.role == "lungs" and 19 < o.dose_gy <= 20)
        <= 2.5
    )
    assert 11 < min(o.dose_gy for o in edited.objectives if o.role == "kbp_ribs_PRV") <= 12


def test_a_value_that_the_planner_sets_is_honoured(prediction):
    prediction = drop_index_goals(prediction)
    options = {**COARSE, "arc_step_deg": 30, "algorithm": "pencil-beam"}
    limit_gy = round(0.6 * kbp.plan(prediction, **options).scorecard.metrics["cord"]["max_gy"], 1)
    metrics = kbp.plan(prediction.edited({"cord_max_gy": limit_gy}), **options).scorecard.metrics
    assert metrics["cord"]["max_gy"] <= limit_gy + 0.01


def test_an_organ_that_is_not_contoured_gets_no_prediction(chest):
    result = kbp.predict(replace_structures(chest, Ribs=None))
    assert "ribs_max_gy" not in result.values
    assert not any("ribs" in objective.role for objective in result.objectives)


def test_another_prescription_scales_the_doses_and_not_the_cords_limit(chest, prediction):
    result = kbp.predict(chest, prescription="60/5")
    assert result.needs_review
    assert result.values["mean_gy"] == pytest.approx(1.2 * prediction.values["mean_gy"])
    assert prediction.values["v20_pct"] < result.values["v20_pct"] < prediction.values["v10_pct"]
    assert {0, 10, 20} <= {o.dose_gy for o in result.objectives if o.role == "lungs"}
    assert max(o.dose_gy for o in result.objectives if o.role == "kbp_cord_PRV") < 30


def test_refining_turns_an_arc_from_the_wrong_side(prediction):
    wrong = drop_index_goals(prediction).edited({"start_deg": 181, "stop_deg": 1})
    plan = kbp.plan(
        wrong.replace_resolution(beamlet_mm=15, grid_mm=8, arc_step_deg=45),
        refine=True,
        algorithm="pencil-beam",
    )
    assert arc_angles.convert_to_signed_angle(plan.prediction.values["start_deg"]) >= -159
    assert "other sets of beams: the arc from" in plan.refinement[0]


def test_the_planners_plan_gives_labels_whatever_its_normalisation(chest):
    case, facts = simulate_planning(kbp.load(chest).replace_resolution(**COARSE), np.random.default_rng(0))
    assert 220 <= case.plan.arc.span_deg <= 260
    assert facts["best_centre_deg"] > 0  # the tumour is on the left
    patient = kbp.load(case)
    labels = LungTrainingSpec().label_case(patient, None).values
    assert labels["stop_deg"] - labels["start_deg"] == pytest.approx(facts["span_deg"], abs=0.11)
    hotter = kbp.load(replace(case, dose=Image(case.dose.grid, 1.08 * case.dose.values)))
    assert LungTrainingSpec().label_case(hotter, None).values == pytest.approx(labels, rel=1e-3)
    assert LungTrainingSpec().label_case(kbp.load(case, prescription="54/5"), None).values == pytest.approx(
        labels, rel=1e-3
    )


def test_a_plan_without_a_dose_teaches_its_arc_unless_that_is_irregular(chest):
    plan = PastPlan(5, 50, arc=Arc(300, 180), technique="arc")
    assert LungTrainingSpec().label_case(kbp.load(replace(chest, plan=plan)), None).values == {
        "start_deg": -60,
        "stop_deg": 180,
    }
    with pytest.raises(kbp.InputError, match="no dose"):
        LungTrainingSpec().label_case(
            kbp.load(replace(chest, plan=replace(plan, irregularities=("non-coplanar",)))), None
        )


@pytest.mark.shared
@pytest.mark.parametrize(
    ("directory", "ends_deg", "reason"),
    [
        ("monaco-vmat", [-180, 0], ""),
        ("pinnacle-imrt", [-150, 150], ""),
        ("eclipse-vmat", [], "several isocentres"),
        ("eclipse-imrt", [], "irregular beam set"),
    ],
)
def test_real_plans_give_their_sector_or_a_named_exclusion(directory, ends_deg, reason):
    values, diagnostics = extract_arc_labels(
        kbp.load([SBRT / "RS.dcm", SBRT / directory], mapping={"ptv": "PTV_LN"})
    )
    assert list(values.values()) == ends_deg
    assert reason in " ".join(diagnostic.message for diagnostic in diagnostics)


@pytest.mark.shared
@pytest.mark.parametrize(("name", "volume_cc", "side"), [("PTV_PRIMARY", 227.4, 1), ("PTV_LN", 18.9, -1)])
def test_each_real_target_gets_an_arc_on_its_side(name, volume_cc, side):
    result = kbp.predict(SBRT / "RS.dcm", mapping={"ptv": name})
    assert [result.features[key] for key in ("v_ptv", "v_lung")] == pytest.approx(
        [volume_cc, 1868.9], rel=0.02
    )
    assert side * arcs.get_centre_deg(Arc(**result.as_json()["arc"])) > 10
    assert "several lung targets" in " ".join(result.review_reasons)


@pytest.mark.shared
def test_a_large_real_tumour_is_planned_and_flagged():
    prediction = kbp.predict(SHARED / "lung-ct")
    plan = kbp.plan(prediction, beamlet_mm=25, grid_mm=10, arc_step_deg=45, algorithm="pencil-beam")
    assert "above the training range" in " ".join(plan.review_reasons)
    assert plan.scorecard.metrics["ptv"]["d95_gy"] == pytest.approx(50, abs=0.01)


@pytest.mark.matrad
def test_matrad_makes_the_plan_that_we_preview(prediction):
    short = drop_index_goals(prediction).edited({"start_deg": 340, "stop_deg": 160})
    plan = kbp.plan(short, beamlet_mm=15, grid_mm=8, arc_step_deg=45)
    with MatradEngine(warm_start=False) as engine:
        dose = normalize_dose(plan.patient, engine.optimize(plan.setup).dose)[0]
    ours, theirs = plan.scorecard.metrics["lungs"], score_dose(plan.patient, dose).metrics["lungs"]
    assert theirs["v20_pct"] == pytest.approx(ours["v20_pct"], abs=1)
    assert theirs["mean_gy"] == pytest.approx(ours["mean_gy"], abs=0.3)
