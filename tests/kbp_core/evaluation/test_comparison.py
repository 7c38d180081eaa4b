import numpy as np
import pytest
from scipy.stats import rankdata
from statsmodels.stats.contingency_tables import mcnemar
from statsmodels.stats.multitest import multipletests
from statsmodels.stats.weightstats import DescrStatsW

from kbp_core.evaluation.comparison import DVH_VOLUMES_PCT, PlanComparison, PlanSummary, summarize_comparisons
from kbp_core.evaluation.goals import GoalResult
from kbp_core.evaluation.paired_statistics import adjust_p_values, compute_paired_statistics


def create_summary(*statuses, limits=(20, 25)):
    goals = zip(limits, statuses, strict=False)
    return PlanSummary(
        [GoalResult("rectum", "v70_pct", "<", limit, 1, status).as_json() for limit, status in goals], {}
    )


def test_paired_statistics_match_independent_references():
    differences = np.array([1.1, -0.4, 2.3, 0.9, 1.7, -0.2, 3.0, 0.6])
    ranks = rankdata(np.abs(differences))
    sums = np.indices((2,) * 8).reshape(8, -1).T @ ranks
    result = compute_paired_statistics(np.arange(8.0), np.arange(8) + differences)
    assert result["p_value"] == pytest.approx(2 * np.mean(sums <= ranks[differences < 0].sum()))
    assert result["difference"]["mean"] == pytest.approx(1.125)
    assert result["confidence_interval"] == pytest.approx(DescrStatsW(differences).tconfint_mean())
    assert compute_paired_statistics([1, 2], [1, 2 + 1e-12])["p_value"] == 1
    assert compute_paired_statistics([1], [2])["p_value"] is None


def test_adjusted_p_values_skip_missing_ones():
    first, missing, *others = adjust_p_values([0.01, None, 0.04, 0.5])
    assert missing is None
    assert [first, *others] == pytest.approx(multipletests([0.01, 0.04, 0.5], method="fdr_bh")[1])


def test_pass_rates_count_only_cases_evaluated_in_both_plans():
    counts = {
        ("passed", "passed"): 4,
        ("passed", "failed"): 7,
        ("minor deviation", "passed"): 1,
        ("not evaluated", "passed"): 2,
    }
    comparisons = [
        PlanComparison(*map(create_summary, pair)) for pair, count in counts.items() for _ in range(count)
    ]
    (row,) = summarize_comparisons(comparisons)["goals"]
    assert [row[key] for key in ("cases", "not_evaluated", "first_passed", "second_passed")] == [12, 2, 11, 5]
    assert row["p_value"] == pytest.approx(mcnemar([[4, 7], [1, 0]]).pvalue)


def test_goals_pair_only_at_equal_limits():
    comparison = PlanComparison(create_summary("passed", "passed"), create_summary("failed", limits=(25,)))
    assert [pair.first["limit"] for pair in comparison.lost_goals] == [25]
    assert comparison.unpaired_goal_count == 1


def test_crossing_dvhs_have_a_distance():
    first, second = (
        PlanSummary([], {}, {"rectum": list(gy)})
        for gy in (60 - 0.6 * DVH_VOLUMES_PCT, 30 + 0 * DVH_VOLUMES_PCT)
    )
    assert PlanComparison(first, second).dvh_distances_gy["rectum"] == pytest.approx(15)
