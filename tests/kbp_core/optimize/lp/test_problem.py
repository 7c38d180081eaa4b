"""Linear problems with analytic solutions, and the errors for invalid input."""

from dataclasses import replace

import numpy as np
import pytest

from kbp_core.errors import InputError, RunError
from kbp_core.optimize.lp import Limit, LinearProblem, Relaxation, Term, problem
from tests.support.highs_oracle import MatrixInfluence

# Two beamlets reach the target. Each crosses one organ.
MATRIX = [[1, 1], [1, 0], [0, 0.5]]
TARGET, BLADDER, RECTUM = np.arange(3)[:, None]
MEAN_TERMS = [Term("bladder", BLADDER, "overdose"), Term("rectum", RECTUM, "overdose")]
TARGET_LIMITS = [Limit("ptv", TARGET, min_gy=60)]


def make_problem(terms=MEAN_TERMS, limits=TARGET_LIMITS, *, matrix=MATRIX, fluence_cap=None, **options):
    return LinearProblem(MatrixInfluence(matrix), terms, limits, fluence_cap=fluence_cap, **options)


def approximate(expected):
    return pytest.approx(expected, abs=1e-3)


def test_the_cheaper_beamlet_is_used_up_to_its_cap():
    weights = {"bladder": 2, "rectum": 2}
    assert make_problem().forward(weights).fluence == approximate([0, 60])
    capped = make_problem(fluence_cap=1.5).forward(weights)
    assert capped.fluence == approximate([15, 45])
    assert capped.values == approximate({"bladder": 15, "rectum": 22.5})
    assert capped.objective == approximate(75)
    assert capped.relaxation == {}


@pytest.mark.parametrize("ratio", [0.8, 1, 1.25])
def test_the_inverse_finds_the_slope_of_the_trade_off(ratio):
    result = make_problem().inverse({"bladder": 20 / ratio, "rectum": 20 / ratio})
    assert result.weights == approximate({"bladder": 1 / 3, "rectum": 2 / 3})
    assert result.gap_ratio == approximate(ratio)
    assert result.fluence == approximate([20, 40])


def test_a_zero_weight_still_breaks_ties():
    terms = [Term("bladder", BLADDER, "overdose", 50), MEAN_TERMS[1]]
    result = make_problem(terms).forward({"bladder": 1, "rectum": 0})
    assert result.fluence == pytest.approx([50, 10], abs=0.1)


def test_past_value_of_zero_gives_weights_that_reproduce_the_plan():
    lp = make_problem([Term("bladder", BLADDER, "overdose", 50), MEAN_TERMS[1]])
    result = lp.inverse({"bladder": 0, "rectum": 5})
    assert result.gap_ratio == approximate(1)
    assert result.fluence == pytest.approx([50, 10], abs=0.01)
    assert result.weights == approximate({"bladder": 1 / 3, "rectum": 2 / 3})


def test_a_term_without_voxels_is_zero_and_gets_no_weight():
    lp = make_problem([*MEAN_TERMS, Term("femur", np.empty(0, int), "max")])
    assert lp.forward({"bladder": 1, "rectum": 1, "femur": 1}).values["femur"] == 0
    assert lp.inverse({"bladder": 20, "rectum": 20, "femur": 0}).weights["femur"] == 0


def test_underdose_term_drives_the_dose_without_limits():
    lp = make_problem([*MEAN_TERMS, Term("ptv", TARGET, "underdose", 60)], [])
    assert lp.forward({"bladder": 1, "rectum": 1, "ptv": 1}).fluence == approximate([0, 60])
    assert make_problem(limits=[]).forward({"bladder": 1, "rectum": 1}).fluence == approximate([0, 0])


def test_limits_are_relaxed_by_the_minimum_plus_headroom_in_both_problems():
    # The target gets at most 40 Gy. Each extra Gy in the rectum adds 2 Gy to it.
    limits = [*TARGET_LIMITS, Limit("bladder", BLADDER, max_gy=20), Limit("rectum", RECTUM, max_gy=10)]
    lp = make_problem(limits=limits, headroom_gy=0.5)
    plan = lp.forward({"bladder": 1, "rectum": 1})
    assert plan.relaxation == {"rectum": Relaxation(max_gy=approximate(10.5))}
    assert plan.fluence == approximate([19, 41])
    inverse = lp.inverse(plan.values)
    assert inverse.relaxation == plan.relaxation
    assert inverse.gap_ratio == approximate(1)


def test_values_evaluates_each_term_kind():
    both = np.array([1, 2])
    kinds = {"overdose": 25, "underdose": 25, "max": 0}
    lp = make_problem([Term(kind, both, kind, threshold_gy) for kind, threshold_gy in kinds.items()])
    dose = MatrixInfluence(MATRIX).dose(np.array([40.0, 40.0]))
    assert lp.values(dose) == {"overdose": 7.5, "underdose": 2.5, "max": 40}


def test_one_hot_voxel_in_a_large_body_is_found_and_few_rows_are_fetched():
    matrix = np.full((300_000, 2), 0.1)
    matrix[:3], matrix[123_456] = MATRIX, [0, 2]
    influence = MatrixInfluence(matrix)
    limits = [*TARGET_LIMITS, Limit("body", np.arange(len(matrix)), max_gy=70)]
    lp = LinearProblem(influence, MEAN_TERMS, limits, fluence_cap=None)
    assert lp.forward({"bladder": 1, "rectum": 1}).fluence == approximate([25, 35])
    assert len(influence.fetched) < 4000
    influence.fetched.clear()
    assert lp.forward({"bladder": 1, "rectum": 1.5}).fluence == approximate([25, 35])
    assert not influence.fetched


def test_progress_reaches_the_end_and_can_cancel():
    reports = []
    make_problem().forward({"bladder": 1, "rectum": 1}, lambda *report: reports.append(report))
    assert reports[-1] == ("Optimising", 1)

    def cancel(stage, fraction):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        make_problem().inverse({"bladder": 1, "rectum": 1}, cancel)


def test_no_convergence_is_an_error(monkeypatch):
    for name in ("TRIAL_OPTIONS", "FAST_OPTIONS", "ROBUST_OPTIONS"):
        monkeypatch.setattr(problem, name, replace(getattr(problem, name), max_iterations=2))
    with pytest.raises(RunError, match="did not converge"):
        make_problem().forward({"bladder": 1, "rectum": 1})


def test_memory_limit_is_checked_before_any_row_is_fetched():
    influence = MatrixInfluence(MATRIX)
    influence.beamlet_count = 50_000
    with pytest.raises(InputError, match=r"needs about 80 GB.*`beamlet_mm` and `grid_mm` at least 2.2 times"):
        LinearProblem(influence, MEAN_TERMS, TARGET_LIMITS, fluence_cap=None)
    assert not influence.fetched


def test_a_dose_that_is_not_a_number_is_an_error():
    with pytest.raises(RunError, match="not numbers"):
        make_problem(matrix=[[1, np.nan], [1, 0], [0, 1]])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Term("a", TARGET, "mean"), "kind"),
        (lambda: Term("a", TARGET, "max", -1), "threshold"),
        (lambda: Limit("a", TARGET, max_gy=np.nan), "finite"),
        (lambda: make_problem([MEAN_TERMS[0], MEAN_TERMS[0]]), "same name"),
        (lambda: make_problem([]), "No term"),
        (lambda: make_problem([Term("a", np.ones(3, bool), "max")]), "voxel indices"),
        (lambda: make_problem(fluence_cap=0.5), "cap"),
        (lambda: make_problem().forward({"bladder": 1}), "each of bladder, rectum"),
        (lambda: make_problem().forward({"bladder": 0, "rectum": 0}), "All weights"),
        (lambda: make_problem().forward({"bladder": 1, "rectum": -1}), "weight of 'rectum'"),
        (lambda: make_problem().inverse({"bladder": np.nan, "rectum": 1}), "value of 'bladder'"),
    ],
)
def test_invalid_input_raises_input_error(call, message):
    with pytest.raises(InputError, match=message):
        call()
