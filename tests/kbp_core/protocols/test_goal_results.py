"""No goal passes that does not apply, cannot fail, or refers to a truncated organ; no target is left out unnoticed."""

import re
from dataclasses import replace

import numpy as np
import pytest

import kbp_plugin as kbp
from kbp_core.domain.case import Case, Structure
from kbp_core.geometry.grid import Grid, Image
from kbp_core.learn.model_file import read_model
from kbp_core.planning.score import score_dose
from kbp_core.protocols.format_v1 import serialize_protocol
from kbp_core.protocols.loader import deserialize_protocol, read_protocol
from kbp_core.simulate.pelvis import create_pelvis_case
from kbp_plugin.reports.plan import render_plan_report
from tests.support.lung_cases import create_ball, create_block_thorax, create_box, replace_structures

COARSE = {"beamlet_mm": 10, "grid_mm": 6}
PTV = create_box((-30, -30, -31), (30, 30, 29))
VESICLES = create_box((-20, 0, 39), (20, 20, 59))


def create_pelvis(**changes):
    shapes = {
        "Body": create_box((-160, -90, -141), (160, 90, 141)),
        "PTV": PTV,
        "CTV": create_box((-20, -20, -21), (20, 20, 19)),
        "Rectum": create_box((-12, 25, -41), (12, 60, 39)),
        "Bladder": create_box((-30, -70, -21), (30, -25, 79)),
    }
    return replace_structures(Case(tuple(Structure(*item) for item in shapes.items())), **changes)


def create_uniform_dose(dose_gy, top_mm=150.0):
    grid = Grid.from_bounds(np.array([-170.0, -100, -150]), np.array([170.0, 100, top_mm]), 10.0)
    return Image(grid, np.full(grid.shape, dose_gy, np.float32))


def get_goal_results(patient, dose):
    return {f"{goal.role}.{goal.metric}": goal for goal in score_dose(patient, dose).goals}


def write_protocol(directory, text, site="prostate"):
    (path := directory / "clinic.toml").write_text(f'extends = "{site}"\n{text}')
    return path


def create_trained_model(protocol_path=None, **settings):
    """Return `lung-sim` as release 0.2.0 would store it after training under another protocol or prescription."""
    model = read_model("lung-sim")
    protocol = serialize_protocol(read_protocol(protocol_path)) if protocol_path else model.protocol
    update = {"name": "clinic", "protocol": protocol, "settings": model.settings.model_copy(update=settings)}
    return model.model_copy(update=update)


@pytest.mark.parametrize("source", ["option", "protocol", "model protocol", "model settings", "dump"])
def test_organ_goals_of_another_prescription_are_not_evaluated(tmp_path, source):
    """The library has no protocol for 51 Gy in 3 fractions."""
    path = write_protocol(tmp_path, "dose_gy = 51\nfractions = 3", "lung")
    options = {
        "option": {"prescription": "51/3"},
        "protocol": {"protocol": path},
        "dump": {
            "protocol": deserialize_protocol(
                serialize_protocol(read_protocol(path), exclude_none=True), "dump"
            )
        },
        "model protocol": {"model": create_trained_model(path, dose_gy=51, fractions=3)},
        "model settings": {"model": create_trained_model(dose_gy=51, fractions=3)},
    }[source]
    prediction = kbp.predict(create_block_thorax(), **options)
    assert str(prediction.patient.prescription) == "51 Gy / 3"
    results = get_goal_results(prediction.patient, create_uniform_dose(54.5))
    assert {goal.status for goal in results.values() if goal.role != "ptv"} == {"not evaluated"}
    assert results["heart.max_gy"].limit == 52.5
    assert results["heart.max_gy"].note == "The goal is for 50 Gy / 5. The plan has 54.5 Gy."
    assert (results["ptv.d95_gy"].limit, results["ptv.d95_gy"].status) == (51, "passed")
    assert "not evaluated" in " ".join(prediction.review_reasons)
    # 30 Gy in 5 fractions and 24 Gy in 3 have the same BED at alpha/beta = 2 Gy.
    cord_goal = next(goal for goal in prediction.patient.planning_goals if goal.name == "cord.max_gy")
    assert cord_goal.get_limit(1) == pytest.approx(24)


def test_a_higher_prescription_never_raises_an_organ_objective(tmp_path):
    case = create_pelvis(Femur_L=create_ball((90, 0, 0), 20))
    path = write_protocol(tmp_path, "dose_gy = 86.4\nfractions = 48")
    for options in ({"prescription": "86.4/48"}, {"protocol": path}):
        objectives = kbp.predict(case, **options).objectives
        assert [o.dose_gy for o in objectives if o.role == "kbp_femur_l_PRV"] == [round(0.97 * 55, 2)]


@pytest.mark.parametrize(
    ("goal", "expected"),
    [
        ('role = "rectum", metric = "v36_pct", below = 5', "passed"),
        ('role = "rectum", metric = "v20_cc", below = 20', "passed"),
        ('role = "femur_l", metric = "d0.1cc_gy", at_most = 30', "passed"),
        ('role = "rectum", metric = "mean_gy", at_most = 5', "failed"),
        ('role = "rectum", metric = "v50_pct", below = 50', "not evaluated"),
        ('role = "rectum", metric = "max_gy", at_most = 55', "not evaluated"),
        ('role = "rectum", metric = "v20_cc", below = 70', "not evaluated"),  # of 67.2 cc
        ('role = "rectum", metric = "v20_pct", at_most = 100', "not evaluated"),
        ('role = "femur_l", metric = "d1cc_gy", at_most = 30', "not evaluated"),  # of 0.5 cc
    ],
)
def test_own_goals_are_evaluated_unless_they_cannot_fail(tmp_path, goal, expected):
    path = write_protocol(tmp_path, f"dose_gy = 36.25\nfractions = 5\ngoals = [{{{goal}}}]")
    patient = kbp.load(create_pelvis(Femur_L=create_box((90, 0, -1), (95, 10, 9))), protocol=path)
    assert [result.status for result in score_dose(patient, create_uniform_dose(10)).goals] == [expected]
    assert patient.review_reasons == ()


@pytest.mark.parametrize(
    "name",
    [
        "SV PTV",
        "BoostPTV",
        "CTV_nodes",
        "PTV Prostate+SV",
        "PTV_SV_5mm",
        "PTV_Optic",
        "Pelvis-PTV",
        "PTV_SV+LN",
    ],
)
@pytest.mark.parametrize("create_case", [create_pelvis, create_block_thorax])
def test_a_second_target_is_refused_until_a_target_is_mapped(create_case, name):
    case = create_case(**{name: VESICLES})
    with pytest.raises(kbp.InputError, match=f"leave out '{re.escape(name)}'.*mapping=..ptv"):
        kbp.load(case)
    patient = kbp.load(case, mapping={"ptv": "PTV"})
    assert f"'{name}', which the plan leaves out" in " ".join(patient.review_reasons)
    (entry,) = score_dose(patient, create_uniform_dose(3.5)).as_json()["other_targets"]
    assert (entry["name"], entry["mean_gy"]) == (name, pytest.approx(3.5))


@pytest.mark.parametrize("name", ["PTV ring", "zPTV", "Bowel-PTV", "Rectum_PTV", "NS_PTV", "KBP near PTV"])
def test_a_planning_structure_is_no_second_target(name):
    assert kbp.load(create_pelvis(**{name: VESICLES})).review_reasons == ()


def test_an_expansion_of_the_target_is_no_second_target():
    assert (
        kbp.load(create_pelvis(**{"PTV+6": create_box((-36, -36, -37), (36, 36, 35))})).review_reasons == ()
    )


@pytest.mark.parametrize(
    "name", ["PTV_6000", "PTV_68", "PTV 36,25Gy", "PTV_702", "PTV 5x8Gy", "PTV_78/35", "PTV_7800_20fx"]
)
def test_a_contradicting_dose_in_a_name_blocks_the_objectives(name):
    case = create_pelvis(PTV=None, **{name: PTV})
    prediction = kbp.predict(case)
    assert prediction.objectives == ()
    assert prediction.patient.blocking_diagnostic.code == "prescription_conflict"
    assert f"'{name}' suggests" in prediction.review_reasons[0]
    assert kbp.predict(case, prescription="78/39").objectives


@pytest.mark.parametrize(
    "name", ["PTV_7800", "PTV78", "PTV 39x2Gy", "PTV_78Gy_39fx", "PTV-1", "PTV_10", "PTV_2024"]
)
def test_other_numbers_in_a_name_need_no_review(name):
    assert kbp.load(create_pelvis(PTV=None, **{name: PTV})).review_reasons == ()


def test_without_a_ctv_the_plan_gives_and_checks_the_prescription():
    case = create_pelvis_case(0, pixel_mm=3)
    case = replace(case, structures=tuple(s for s in case.structures if s.name != "CTV"))
    prediction = kbp.predict(case)
    assert get_goal_results(prediction.patient, create_uniform_dose(75, 300))["ptv.d50_gy"].status == "failed"
    plan = kbp.plan(prediction, **COARSE)
    result = plan.scorecard.goals[-1]
    assert (result.metric, result.limit, result.status) == ("d50_gy", 78, "passed")
    assert "of 16 goals passed, 1 not evaluated" in render_plan_report(plan)


def test_a_truncated_organ_has_no_relative_volume_and_blocks_the_objectives():
    grid = Grid.from_bounds(np.array([-170.0, -100, -140]), np.array([170.0, 100, 60]), 4.0)
    case = create_pelvis()
    case = replace(case, ct=Image(grid, np.where(case.structures[0].shape.rasterize(grid), 0.0, -1000.0)))
    prediction = kbp.predict(case)
    assert prediction.objectives == ()
    assert set(prediction.as_json()["features"].values()) == {None}
    with pytest.raises(kbp.InputError, match="whole of 'Bladder'"):
        prediction.edited({}).build_setup()
    assert prediction.edited({"bladder": 0.123}).objectives
    for patient, top_mm in (
        (prediction.patient, 150),
        (kbp.load(create_pelvis()), 60),
    ):  # by the CT; by the grid
        scorecard = score_dose(patient, create_uniform_dose(10, top_mm))
        assert scorecard.metrics["bladder"].keys() == {"max_gy"}
        assert {goal.status for goal in scorecard.goals if goal.role == "bladder"} == {"not evaluated"}
        assert {goal.status for goal in scorecard.goals if goal.role == "rectum"} == {"passed"}


def test_a_hip_bone_is_no_femoral_head():
    left, right = create_ball((90, 0, 0), 20), create_ball((-90, 0, 0), 20)
    assert "femur_l" not in kbp.load(create_pelvis(hip_left=left, hip_right=right)).contoured_structures
    patient = kbp.load(create_pelvis(hip_left=left, femur_left=left))
    assert (patient.contoured_structures["femur_l"].name, patient.review_reasons) == ("femur_left", ())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("dose_gy = 780", "dose_gy is 780"),
        ("dose_gy = 2", r"2 Gy / 39"),
        ("fractions = 390", "fractions is 390"),
        ("density_table = [[-1000, 0], [0, 1000]]", "density_table is 1000"),
        ("density_table = [[0, 1], [1000, 1.5]]", "-1000 HU in density_table is 1"),
        ('metrics = ["d150_gy"]', "d150_gy is 150"),
        ('goals = [{role = "rectum", metric = "v7000_pct", below = 20}]', "v7000_pct is 7000"),
        ('goals = [{role = "rectum", metric = "v70_pct", below = 200}]', "below is 200"),
        ('goals = [{role = "rectum", metric = "max_gy", at_most = 5500}]', "at_most is 5500"),
        ('goals = [{role = "rectum", metric = "v70_cc", at_most = -1}]', "at_most is -1"),
        ('limits = [{role = "body", max_gy = 819}]', "max_gy is 819"),
        (
            '[terms]\nring = {role = "ring", kind = "overdose", threshold_gy = 5000}',
            "ring.threshold_gy is 5000",
        ),
        ("normalize_pct = 0.95", "normalize_pct is 0.95"),
    ],
)
def test_absurd_protocol_values_are_refused(tmp_path, text, message):
    with pytest.raises(kbp.InputError, match=f"clinic.toml.*{message}"):
        read_protocol(write_protocol(tmp_path, text))
