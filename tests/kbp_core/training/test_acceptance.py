"""Verdicts on constructed plans, whose differences are known."""

from dataclasses import replace

import numpy as np
import pytest

from kbp_core.errors import InputError
from kbp_core.evaluation.comparison import PlanComparison, PlanSummary
from kbp_core.evaluation.goals import GoalResult
from kbp_core.training.acceptance import PlannedCase, read_criteria
from kbp_core.training.commissioning import CommissioningResult
from kbp_core.training.outliers import _find_unusual_structures
from tests.support.cohorts import create_formula_cohort


def create_summary(rectum_gy=30.0, ptv_gy=76.0, status="passed", cause=None, monitor_units=None):
    goals = [
        GoalResult("ptv", "d95_gy", "≥", 70, ptv_gy, "passed"),
        GoalResult("rectum", "v70_pct", "<", 20, None if cause else 15, status, cause=cause),
    ]
    metrics = {"ptv": {"d95_gy": ptv_gy}, "rectum": {"mean_gy": rectum_gy}}
    return PlanSummary([goal.as_json() for goal in goals], metrics, monitor_units=monitor_units)


def commission(automatic_plans, failures=(), **criteria):
    past = create_summary(monitor_units=500)
    cases = {
        str(i): PlannedCase(PlanComparison(past, plan), ["rectum"], ["ptv"])
        for i, plan in enumerate(automatic_plans)
    }
    return CommissioningResult("", read_criteria(criteria), cases, dict.fromkeys(failures, "No CT."))


EQUAL = [create_summary()] * 20
MISSING = create_summary(status="not evaluated", cause="missing_structure")
TRUNCATED = create_summary(status="not evaluated", cause="truncated")


@pytest.mark.parametrize(
    ("plans", "options", "verdict", "names"),
    [
        (EQUAL, {}, "passed", []),
        (EQUAL[1:], {}, "incomplete", ["min_cases"]),
        (EQUAL[:10], {"min_cases": 10}, "passed", []),
        (EQUAL, {"failures": ["a"]}, "incomplete", ["unplanned_cases"]),
        ([*EQUAL, MISSING], {}, "incomplete", ["unevaluated_goals"]),
        ([*EQUAL, MISSING], {"optional_structures": ["rectum"]}, "passed", []),
        ([*EQUAL, TRUNCATED], {"optional_structures": ["rectum"]}, "incomplete", ["unevaluated_goals"]),
        ([*EQUAL[1:], create_summary(status="failed")], {}, "passed", []),
        (EQUAL[2:] + [create_summary(status="failed")] * 2, {}, "failed", ["max_pass_rate_drop_pct"]),
        (
            [*EQUAL[1:], create_summary(status="failed")],
            {"min_pass_rate_pct": 100},
            "failed",
            ["min_pass_rate_pct"],
        ),
        ([create_summary(rectum_gy=32.1)] * 20, {}, "failed", ["max_organ_increase_gy"]),
        ([create_summary(rectum_gy=32.1)] * 20, {"max_organ_increase_gy": 3}, "passed", []),
        ([create_summary(ptv_gy=73.9)] * 20, {}, "failed", ["max_target_decrease_gy"]),
        (EQUAL[3:] + [create_summary(rectum_gy=36)] * 3, {}, "failed", ["max_worse_cases_pct"]),
        (EQUAL, {"max_monitor_units_ratio": 1.2}, "incomplete", ["max_monitor_units_ratio"]),
        (
            [create_summary(monitor_units=650)] * 20,
            {"max_monitor_units_ratio": 1.2, "max_monitor_units": 700},
            "failed",
            ["max_monitor_units_ratio"],
        ),
    ],
)
def test_verdict(plans, options, verdict, names):
    result = commission(plans, **options)
    assert result.verdict == verdict
    assert [check.name for check in result.criterion_results if check.status != "passed"] == names


def test_no_case_is_incomplete():
    assert [diagnostic.code for diagnostic in commission([]).diagnostics] == ["commissioning_incomplete"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("min_cases = 3", "min_cases: Input should be greater than or equal to 10"),
        ("max_organ_increase = 1", "unknown criterion 'max_organ_increase': expected one of min_cases"),
        ("", "sets no criterion"),
        ("max_organ_increase_gy = nan", "max_organ_increase_gy"),
        ("max_organ_increase_gy = true", "max_organ_increase_gy"),
        ("max_organ_increase_gy = 1,5", "line 1"),
    ],
)
def test_invalid_criteria_are_named(tmp_path, text, message):
    (path := tmp_path / "criteria.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        read_criteria(path)


def test_only_the_odd_structures_are_geometric_outliers():
    rng, examples = np.random.default_rng(0), create_formula_cohort(40, 0).examples
    rows = rng.normal([np.log(80), 0, 35, 0], [0.3, 2, 4, 4], (40, 4))
    rows[3, 0], rows[7, 3] = np.log(800), 80
    examples = [
        replace(e, metadata={"fingerprint": {"rectum": row}}) for e, row in zip(examples, rows, strict=True)
    ]
    reasons = {example.entry: reason for example, reason in _find_unusual_structures(examples)}
    assert reasons.keys() == {"Smith 3", "Smith 7"}
    assert "800.0 cc" in reasons["Smith 3"] and "mm from the target" in reasons["Smith 7"]
