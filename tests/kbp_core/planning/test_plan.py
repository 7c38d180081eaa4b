from dataclasses import replace

import pytest

import kbp_plugin as kbp
from kbp_core.domain.case import Structure
from kbp_core.errors import InputError
from kbp_core.evaluation.goals import ClinicalGoal
from kbp_core.geometry.derive import combine_shapes, expand_shape
from kbp_core.geometry.grid import Grid, Image
from kbp_core.planning.goal_objectives import is_goal_driven
from kbp_core.planning.score import score_dose
from kbp_core.protocols.format_v1 import serialize_protocol
from kbp_core.protocols.loader import deserialize_protocol, load_bundled_protocol, read_protocol
from kbp_core.simulate.pelvis import create_pelvis_case

COARSE = {"beamlet_mm": 12, "grid_mm": 6}


@pytest.fixture(scope="module")
def case():
    return create_pelvis_case(0, pixel_mm=3)


@pytest.fixture(scope="module")
def lp_plan(case):
    return kbp.plan(kbp.predict(case).edited({"bladder": 0.3, "rectum": 0.644}), solver="lp", **COARSE)


# Planning to goals spares the rectum at any weight, so its range is narrower than the linear program's.
@pytest.mark.parametrize(("solver", "min_range_pct"), [("stock", 1), ("lp", 8)])
def test_more_rectum_weight_gives_less_rectum_dose(case, solver, min_range_pct):
    low, high = (
        kbp.plan(
            kbp.predict(case).edited({"bladder": 0.944 - w, "rectum": w}), solver=solver, **COARSE
        ).scorecard.metrics
        for w in (0.01, 0.93)
    )
    assert high["rectum"]["v54.3_pct"] < low["rectum"]["v54.3_pct"] - min_range_pct
    assert high["bladder"]["v54.3_pct"] > low["bladder"]["v54.3_pct"] + min_range_pct


def test_inverse_weights_reproduce_the_plan(case, lp_plan):
    inversion = kbp.invert(kbp.load(replace(case, dose=lp_plan.solution.dose)), **COARSE)
    assert inversion.gap_ratio == pytest.approx(1, abs=0.01)
    replanned_metrics = kbp.plan(lp_plan.prediction.edited(inversion.weights), solver="lp").scorecard.metrics
    for role in ("bladder", "rectum"):
        for metric in ("v54.3_pct", "v70_pct"):
            assert replanned_metrics[role][metric] == pytest.approx(
                lp_plan.scorecard.metrics[role][metric], abs=0.5
            )


def test_invalid_past_doses_are_rejected(case, lp_plan):
    grid, values = lp_plan.solution.dose.grid, lp_plan.solution.dose.values
    kept_slices = grid.z_mm < kbp.load(case).get_shape("bladder").high_mm[2] - 15
    for dose, message in (
        (None, "no dose"),
        (Image(grid, values / 39), "does not fit 78 Gy"),
        (
            Image(Grid(grid.x_mm, grid.y_mm, grid.z_mm[kept_slices]), values[kept_slices]),
            "'Bladder' is outside",
        ),
    ):
        with pytest.raises(InputError, match=message):
            kbp.invert(kbp.load(replace(case, dose=dose)), **COARSE)


def test_missing_structure_is_not_evaluated_and_overlap_is_impossible(case, lp_plan):
    shapes = {s.name: s.shape for s in case.structures if s.name != "Femur_Head_L"}
    shapes["Rectum"] = combine_shapes(shapes["Rectum"], "intersection", expand_shape(shapes["PTV"], 3))
    patient = kbp.load(replace(case, structures=tuple(Structure(*item) for item in shapes.items())))
    goals = {(g.role, g.metric): g.as_json() for g in score_dose(patient, lp_plan.solution.dose).goals}
    assert (goals["femur_l", "max_gy"]["status"], goals["femur_l", "max_gy"]["passed"]) == (
        "not evaluated",
        None,
    )
    assert (goals["rectum", "v70_pct"]["status"], goals["rectum", "v70_pct"]["passed"]) == (
        "impossible",
        False,
    )


def plan_with_goals(case, *goals, protocol_id="prostate", **options):
    protocol = replace(load_bundled_protocol(protocol_id), goals=goals)
    prediction = kbp.predict(case, protocol=protocol).edited({"bladder": 0.94, "rectum": 0.004})
    return kbp.plan(prediction, **COARSE, **options)


def test_the_default_plan_spares_the_rectum_more_than_the_papers_objectives(case):
    plan, paper_plan = (
        kbp.plan(kbp.predict(case, protocol=name), **COARSE) for name in ("prostate", "prostate-paper")
    )
    assert not plan.scorecard.failed
    assert (
        plan.scorecard.metrics["rectum"]["mean_gy"] < 0.92 * paper_plan.scorecard.metrics["rectum"]["mean_gy"]
    )
    assert plan.prediction.objectives == plan.setup.objectives != kbp.predict(case).objectives
    assert [entry["penalty"] for entry in plan.as_json()["objectives"]] == [
        o.penalty for o in plan.setup.objectives
    ]
    assert paper_plan.goal_plan is None


def test_refinement_supplements_a_protocols_own_objectives_for_a_missed_goal(case):
    baseline = plan_with_goals(case, protocol_id="prostate-paper", refine=True)
    assert "nothing was changed" in baseline.refinement[0]
    limit_pct = baseline.scorecard.metrics["rectum"]["v54.3_pct"] - 2
    goal = ClinicalGoal(role="rectum", metric="v54.3_pct", below=round(limit_pct, 1))
    plan = plan_with_goals(case, goal, protocol_id="prostate-paper", refine=True)
    assert not plan.scorecard.failed
    added = set(plan.setup.objectives) - set(baseline.setup.objectives)
    assert ("rectum", "MaxDVH") in {(objective.role, objective.kind) for objective in added}
    assert set(baseline.setup.objectives) < set(plan.prediction.objectives)
    assert "were added" in plan.refinement[0]


def test_a_conflict_keeps_coverage_and_is_reported_with_its_shortfall(case):
    plan = plan_with_goals(
        case,
        ClinicalGoal(role="ptv", metric="d95_gy", at_least=72),
        ClinicalGoal(role="ring", metric="mean_gy", at_most=5),
    )
    assert [goal.status for goal in plan.scorecard.goals] == ["passed", "failed"]
    (message,) = [d.message for d in plan.diagnostics if d.code == "goal_conflict" and d.needs_review]
    assert message.startswith(f"ring mean ≤ 5 Gy is missed by {plan.scorecard.goals[1].value - 5:.0f} Gy")
    assert "goals_missed" in [diagnostic.code for diagnostic in plan.diagnostics]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('extends = "prostate"\ndose_gy = 74\nfractions = 37', True),
        ('extends = "lung"\ndose_gy = 55', True),
        ('extends = "prostate-paper"', False),
        ('extends = "prostate"\nobjectives = [OBJECTIVE]', False),
        ('extends = "prostate-78-39-nodes"\nobjectives = [OBJECTIVE]', False),
        ('extends = "prostate"\ngoal_driven = true\nobjectives = [OBJECTIVE]', True),
    ],
)
def test_only_a_protocols_own_objectives_replace_the_goals(tmp_path, content, expected):
    objective = '{ role = "ptv", kind = "SquaredDeviation", dose_gy = 78, penalty = 800 }'
    (path := tmp_path / "clinic.toml").write_text(content.replace("OBJECTIVE", objective), "utf-8")
    protocol = read_protocol(path)
    assert is_goal_driven(protocol) == expected
    assert is_goal_driven(deserialize_protocol(serialize_protocol(protocol), path)) == expected
