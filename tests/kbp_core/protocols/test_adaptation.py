"""A goals file and several targets: roles, doses, default goals, and what must never pass unnoticed."""

import numpy as np
import pytest

import kbp_plugin as kbp
from kbp_core.geometry.grid import Image
from kbp_core.planning.score import normalize_dose, score_dose
from kbp_core.protocols.format_v1 import serialize_protocol
from kbp_core.protocols.loader import deserialize_protocol
from tests.kbp_core.protocols.test_goal_results import VESICLES, create_pelvis, create_uniform_dose
from tests.support.lung_cases import create_block_thorax, create_box

SECOND_TUMOUR = create_box((-95, 5, -11), (-65, 35, 19))
GENERIC = {"targets": {"PTV": 40}, "prescription": "40/10"}


@pytest.fixture
def write_goals(tmp_path):
    def write_rows(*rows):
        (path := tmp_path / "goals.csv").write_text(
            "\n".join(["structure,metric,goal,variation,points", *rows])
        )
        return path

    return write_rows


@pytest.mark.parametrize("site", [None, "prostate"])
def test_goals_are_evaluated_in_order_under_the_prescription_they_are_used_with(write_goals, site):
    goals = write_goals("rectum,Mean[Gy],<=30,50,4", "my_scar,Max[%],<=100,,1", "PTV,V95%[%],>=99,,2")
    patient = kbp.load(create_pelvis(**{"My scar": VESICLES}), goals=goals, site=site, **GENERIC)
    scorecard = score_dose(patient, create_uniform_dose(39))
    assert [(goal.structure, goal.value, goal.status) for goal in scorecard.goals][:3] == [
        ("Rectum", pytest.approx(39), "minor deviation"),
        ("My scar", pytest.approx(97.5), "passed"),
        ("PTV", 100, "passed"),
    ]
    assert scorecard.as_json()["score"] == pytest.approx({"points": 4 * 11 / 20 + 3, "max_points": 7})
    assert (patient.protocol.site, patient.review_reasons) == (site or "generic", ())
    assert deserialize_protocol(serialize_protocol(patient.protocol), "dump").goals == patient.protocol.goals


@pytest.mark.parametrize("name", ["Kidney", "cord"])
def test_a_goal_on_a_missing_structure_needs_review_and_earns_nothing(write_goals, name):
    patient = kbp.load(create_pelvis(), goals=write_goals(f"{name},Max[Gy],<=45,,5"), **GENERIC)
    scorecard = score_dose(patient, create_uniform_dose(40))
    assert (scorecard.goals[0].status, scorecard.score) == ("not evaluated", {"points": 0, "max_points": 5})
    assert f"'{name}' (line 2)" in patient.review_reasons[0]


@pytest.mark.parametrize(
    "row", ["Rectum,V70Gy[%],<=20", "Rectum,CV70Gy[cc],>=10", "Rectum,V5Gy[cc],<=900", "Rectum,Max[%],<=200"]
)
def test_a_goal_that_cannot_fail_does_not_pass(write_goals, row):
    patient = kbp.load(create_pelvis(), goals=write_goals(row), **GENERIC)
    assert score_dose(patient, create_uniform_dose(40)).goals[0].cause == "cannot_fail"


@pytest.mark.parametrize("row", ["Rectum,Mean[Gy],<=35", "PTV,V20Gy[%],>=95"])
def test_a_target_whose_dose_no_goal_checks_gets_a_coverage_goal(write_goals, row):
    patient = kbp.load(create_pelvis(), goals=write_goals(row), **GENERIC)
    assert [goal.status for goal in score_dose(patient, create_uniform_dose(30)).goals] == [
        "passed",
        "failed",
    ]


def test_a_target_with_only_an_upper_limit_is_still_reported_as_untreated(write_goals):
    patient = kbp.load(create_pelvis(PTV_SV=VESICLES), goals=write_goals("PTV_SV,Max[Gy],<=44"), **GENERIC)
    assert [structure.name for structure in patient.other_targets] == ["PTV_SV"]


def test_a_structures_name_means_its_contour_and_a_role_the_protocols_structure(write_goals):
    case = create_block_thorax(Lung_L=None, Lung_R=None, Lungs=create_box((60, -50, -101), (140, 50, 99)))
    patient = kbp.load(case, goals=write_goals("Lungs,V5Gy[cc],<=1000", "lungs,V5Gy[cc],<=1000"))
    values = [goal.value for goal in score_dose(patient, create_uniform_dose(10)).goals[:2]]
    assert values == pytest.approx([1600, 1600 - 27], abs=3)


def test_a_second_target_gets_its_dose_a_goal_and_no_ring():
    patient = kbp.load(create_pelvis(PTV_SV=VESICLES), targets={"PTV_SV": 56})
    assert (patient.target_doses_gy, patient.other_targets) == ({"ptv": 78, "ptv_sv": 56}, ())
    assert patient.isocenter_mm == pytest.approx((0, 0, 14), abs=1)
    grid = create_uniform_dose(0).grid
    assert not (patient.get_shape("beyond_ring").rasterize(grid) & VESICLES.rasterize(grid)).any()
    for dose_gy, expected in ((55, "failed"), (56, "passed")):
        goals = score_dose(patient, create_uniform_dose(dose_gy)).goals
        assert next(g.status for g in goals if (g.role, g.metric) == ("ptv_sv", "d95_pct")) == expected


def test_nested_levels_choose_the_first_target_by_the_prescription():
    case = create_pelvis(PTV_Boost=create_box((-10, -10, -11), (10, 10, 9)), CTV=None)
    patient = kbp.load(case, targets={"PTV": 60, "PTV_Boost": 78})
    doses_gy = {patient.structures[role].name: dose_gy for role, dose_gy in patient.target_doses_gy.items()}
    assert (doses_gy, patient.contoured_structures["ptv"].name) == ({"PTV_Boost": 78, "PTV": 60}, "PTV_Boost")


def test_a_level_of_the_protocol_takes_another_dose_with_its_goal(neck):
    patient = kbp.load(neck, targets={"ptv56": 54})
    assert patient.target_doses_gy["ptv56"] == 54
    assert [g.get_limit(1) for g in patient.goals if g.role == "ptv56"] == [pytest.approx(0.95 * 54)]


def test_normalisation_covers_both_tumours():
    patient = kbp.load(create_block_thorax(PTV2=SECOND_TUMOUR), targets={"PTV": 50, "PTV2": 45})
    grid = create_uniform_dose(0).grid
    dose = Image(grid, np.broadcast_to(np.where(grid.x_mm > 0, 50.0, 30.0), grid.shape))
    assert normalize_dose(patient, dose)[1] == pytest.approx(1.5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"targets": {"PTV": 60}}, 'prescription="60/FRACTIONS"'),
        ({"targets": {"PTV_9": 60}}, "names 'PTV_9', but no one structure"),
        ({"targets": {"PTV": 78, "ptv": 70}}, "two doses"),
        ({"targets": {"PTV": 7800}}, "from 1 to 150 Gy"),
    ],
)
def test_invalid_targets_are_refused(options, message):
    with pytest.raises(kbp.InputError, match=message):
        kbp.load(create_pelvis(), **options)


def test_every_structure_is_scored_in_columns_that_suit_the_prescription():
    patient = kbp.load(create_pelvis(Scar=VESICLES), protocol="prostate", prescription="40/10")
    scorecard = score_dose(patient, create_uniform_dose(30))
    assert not {"v54.3_pct", "v70_pct"} & {*scorecard.metric_names}
    (entry,) = scorecard.as_json()["other_structures"]
    assert (entry["name"], entry["v50pct_pct"], entry["v95pct_pct"]) == ("Scar", 100, 0)
    assert (entry["volume_cc"], entry["mean_gy"]) == pytest.approx((16, 30))
