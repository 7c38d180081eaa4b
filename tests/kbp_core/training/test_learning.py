import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit

from kbp_core.diagnostics import Diagnostic
from kbp_core.errors import InputError
from kbp_core.learn import sensitivity_fit as sensitivity_model
from kbp_core.learn import validation
from kbp_core.learn.model_file import read_model, write_model
from kbp_core.learn.reference import ReferenceCohort
from kbp_core.learn.targets import TargetScale, calibrate_target
from kbp_core.learn.weight_models import BalanceWeights
from kbp_core.training.train import train, validate
from tests.support.cohorts import create_formula_cohort


@pytest.fixture(scope="module")
def trained():
    return train(create_formula_cohort(60, 0), name="formula")


def test_selection_finds_the_informative_feature(trained):
    assert trained.figures["has_skill"]
    assert trained.figures["methods"]["logistic"]["features"] == ["ov_0.4"]
    assert (
        trained.figures["errors"]["bladder"]["median"]
        < trained.figures["baseline_errors"]["bladder"]["median"] / 4
    )


def test_shuffled_labels_show_no_skill():
    result = train(create_formula_cohort(30, 0, shuffled=True), name="shuffled")
    assert result.model.predictor.kind == "average"
    assert not result.figures["has_skill"]
    assert "model_no_skill" in [diagnostic.code for diagnostic in result.diagnostics]
    assert [diagnostic.code for diagnostic in result.model.diagnostics] == ["model_no_skill"]


def test_intervals_cover_new_cases_and_few_are_flagged(trained):
    figures = validate(trained.model, create_formula_cohort(400, 1)).figures
    assert 0.85 <= np.mean(list(figures["coverage"].values())) <= 0.95
    assert figures["outside_range"] < 0.1 * 400
    assert figures["seen_in_training"] == 0


def test_validation_reports_overlap_with_training(trained):
    diagnostic = validate(trained.model, trained.cohort).as_json()["diagnostics"][0]
    assert diagnostic["code"] == "validation_overlaps_training"
    assert "trained on 60 of these 60" in diagnostic["message"]


def test_a_training_case_is_recognised_under_another_pseudonym(trained):
    examples = [
        replace(example, pseudonym=f"other-{example.pseudonym}") for example in trained.cohort.examples
    ]
    assert (
        validate(trained.model, replace(trained.cohort, examples=examples)).figures["seen_in_training"] == 60
    )


def test_the_published_models_baseline_is_the_papers_average():
    cohort = create_formula_cohort(5, 2)
    expected = np.median([abs(example.labels["bladder"] - 0.508) for example in cohort.examples])
    result = validate(read_model("boutilier2015"), cohort)
    assert result.figures["baseline_errors"]["bladder"]["median"] == pytest.approx(expected)


def test_a_wrong_label_is_flagged_and_kept(trained):
    cohort = create_formula_cohort(30, 3)
    extreme_case = max(cohort.examples, key=lambda example: example.features["ov_0.4"])
    mislabelled = replace(
        extreme_case,
        labels={
            **extreme_case.labels,
            "bladder": extreme_case.labels["rectum"],
            "rectum": extreme_case.labels["bladder"],
        },
    )
    result = validate(
        trained.model,
        replace(cohort, examples=[mislabelled if e is extreme_case else e for e in cohort.examples]),
    )
    assert "Bladder weight" in result.outliers[extreme_case.pseudonym]
    assert result.figures["cases"] == 30


def test_only_an_outlier_diagnostic_flags_a_case(trained):
    cohort = create_formula_cohort(30, 3)
    outliers = validate(trained.model, cohort).outliers
    unflagged = [example for example in cohort.examples if example.pseudonym not in outliers][:2]
    diagnostics = (Diagnostic("example", "review", "Check it."),)
    examples = [
        replace(unflagged[0], diagnostics=diagnostics),
        replace(unflagged[1], outlier_diagnostics=diagnostics),
    ]
    result = validate(trained.model, replace(cohort, examples=examples))
    assert result.outliers == {examples[1].pseudonym: "Check it."}
    cases = {case["pseudonym"]: case for case in result.as_json()["included"]}
    noted, flagged = (cases[example.pseudonym] for example in examples)
    assert (noted["warnings"], noted.get("doubt")) == (["Check it."], None)
    assert (flagged["warnings"], flagged["doubt"]) == ([], "Check it.")


def test_the_model_file_round_trips_without_case_names(trained, tmp_path):
    write_model(path := tmp_path / "model.json", trained.model)
    assert read_model(path) == trained.model
    assert "Smith" not in path.read_text()
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 2}))
    with pytest.raises(InputError, match="cannot read format 2"):
        read_model(path)


def test_held_out_predictions_never_see_their_own_label():
    from kbp_core.learn.weight_models import AverageWeights

    examples, targets = (
        create_formula_cohort(10, 4).examples,
        ["bladder", "rectum", "femur_l", "femur_r", "ring"],
    )
    average = AverageWeights(feature_names=[], target_names=targets)
    result, _ = validation.cross_validate(average, examples, targets, validation.assign_folds([0] * 10, 10))
    labels = np.array([example.labels["bladder"] for example in examples])
    assert result[:, 0] == pytest.approx((labels.sum() - labels) / 9)


def test_the_balance_model_recovers_its_own_law():
    features = np.random.default_rng(0).lognormal(0, 0.5, (300, 2))
    fraction = expit(0.5 + np.log(features) @ [6, -3])[:, None]
    ends = np.array([[0.9, 0.08, 0.02], [0.05, 0.85, 0.1]])
    result = BalanceWeights().fit(features, fraction * ends[0] + (1 - fraction) * ends[1]).predictor_
    assert result.coefficients == pytest.approx([6, -3], rel=0.03)
    assert np.array(result.ends) == pytest.approx(ends, abs=0.005)


def test_an_interval_is_the_conformal_order_statistic():
    errors = np.arange(1.0, 20)
    assert calibrate_target(TargetScale(), errors, 0 * errors, [0] * 19).half_widths[0] == 18
    assert calibrate_target(TargetScale(), errors[:8], 0 * errors[:8], [0] * 8).predict_interval(1, 0) is None


def test_each_regime_has_its_own_width_and_missing_labels_are_ignored():
    actual = np.r_[np.full(10, 1.0), np.full(10, 5.0), np.nan]
    assert calibrate_target(TargetScale(), actual, np.zeros(21), [0] * 10 + [1] * 11).half_widths == (1, 5)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.sampled_from(["identity", "log", "root", "arcsine"]), st.floats(0, 1), st.floats(0, 100))
def test_an_interval_holds_its_value_within_the_bounds(link, value, half_width):
    low, high = TargetScale(most=1, link=link).create_interval(value, half_width)
    assert 0 <= low <= value <= high <= 1


SIDES = ReferenceCohort(
    features=("side", "size"),
    targets=("arc",),
    regime="side",
    cases={
        f"{side}{size}": (side, size + 100 * (side < 0), 9.0 * side) for side in (1, -1) for size in range(9)
    },
)


@pytest.mark.parametrize(
    ("size", "status"),
    [(0, "inside"), (8, "inside"), (8.9, "edge"), (9.1, "outside"), (-1.1, "outside"), (104, "outside")],
)
def test_a_feature_range_is_checked_within_its_regime(size, status):
    assert SIDES.check_feature_ranges({"side": 1, "size": size}, ["size"])["size"].status == status


def test_similar_cases_are_the_nearest_on_the_same_side():
    assert [case.pseudonym for case in SIDES.find_similar_cases({"side": 1, "size": 3.2})] == [
        "13",
        "14",
        "12",
    ]
    assert {case.values["arc"] for case in SIDES.find_similar_cases({"side": -1, "size": 3.2})} == {-9}


@pytest.mark.parametrize(("power", "min_auc", "max_auc"), [(2, 0.95, 1), (0, 0.3, 0.7)])
def test_insensitivity_is_detected_only_with_informative_features(power, min_auc, max_auc):
    rng = np.random.default_rng(0)
    sizes = rng.lognormal(0, 0.5, (200, 2))
    areas = 100 * sizes**power * rng.lognormal(0, 0.05, (200, 2))
    model, figures = sensitivity_model.fit_sensitivity_model(
        ["a", "b"], [{"a": a, "b": b} for a, b in sizes], [{"bladder": a, "rectum": b} for a, b in areas]
    )
    assert figures["insensitive"]["bladder"]["share"] == 0.1
    assert min_auc <= figures["insensitive"]["either"]["auc"] <= max_auc
    assert model.organs["rectum"].insensitive_below_gy_pct == pytest.approx(np.percentile(areas[:, 1], 10))
