import numpy as np
import pytest
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st
from pydantic import TypeAdapter
from scipy.special import expit, softmax
from sklearn.model_selection import LeaveOneOut, cross_val_predict

from kbp_core.errors import InputError
from kbp_core.learn.weight_models import (
    AverageWeights,
    LogisticWeights,
    MultinomialWeights,
    NeighbourWeights,
    cluster_weights,
)
from kbp_core.learn.weight_neighbours import NeighbourSearchSpace, count_misclassifications
from kbp_core.learn.weight_predictors import NEIGHBOUR_KERNELS, AnyWeightPredictor, compute_kernel_votes
from tests.support import weight_reference as reference

ESTIMATORS = [LogisticWeights, MultinomialWeights, NeighbourWeights]
FEATURES, WEIGHTS = reference.generate_cohort(150)
FEATURE_SUBSET = FEATURES[:, [26, 4, 60, 20, 40]]


def get_selected_columns(model):
    return tuple(int(name[1:]) for name in model.predictor_.features)


def test_logistic_fit_agrees_with_statsmodels():
    model = LogisticWeights(columns=["x4", "x26"]).fit(FEATURES, WEIGHTS)
    fraction = WEIGHTS[:, 0] / WEIGHTS[:, :2].sum(axis=1)
    fit = sm.GLM(fraction, sm.add_constant(FEATURES[:, [4, 26]]), sm.families.Binomial()).fit(tol=1e-12)
    assert [model.predictor_.intercept, *model.predictor_.coefficients] == pytest.approx(fit.params, rel=1e-7)
    assert model.p_values_ == pytest.approx(fit.pvalues[1:], rel=1e-4, abs=0)
    assert model.aic_ == pytest.approx(reference.fit_logistic(FEATURES[:, [4, 26]], WEIGHTS)[1])
    predicted, minor = model.predict(FEATURES), WEIGHTS[:, 2:].mean(axis=0)
    assert predicted[:, 0] == pytest.approx(fit.predict() * (1 - minor.sum()))
    assert np.allclose(predicted[:, 2:], minor)


def test_lead_targets_can_be_any_columns():
    expected = LogisticWeights().fit(FEATURE_SUBSET, WEIGHTS).predict(FEATURE_SUBSET)
    reordered = (
        LogisticWeights(lead=["w4", "w3"]).fit(FEATURE_SUBSET, WEIGHTS[:, ::-1]).predict(FEATURE_SUBSET)
    )
    assert np.allclose(reordered[:, ::-1], expected)


@pytest.mark.parametrize("targets", [2, 5, 20])
def test_multinomial_fit_agrees_with_statsmodels(targets):
    rng = np.random.default_rng(targets)
    features = rng.normal(3, (1, 0.5), (120, 2))
    weights = softmax(
        (features - 3) @ rng.normal(size=(2, targets)) + rng.normal(size=(120, targets)), axis=1
    )
    model = MultinomialWeights(columns=["x0", "x1"]).fit(features, weights)
    coefficients, aic, p_values = reference.fit_multinomial(features, weights)
    assert np.c_[model.predictor_.intercepts, model.predictor_.coefficients][1:] == pytest.approx(
        coefficients
    )
    assert model.aic_ == pytest.approx(aic) and model.p_values_ == pytest.approx(p_values, rel=1e-4, abs=0)


@pytest.mark.parametrize(
    ("estimator", "fit"),
    [(LogisticWeights, reference.fit_logistic), (MultinomialWeights, reference.fit_multinomial)],
)
def test_feature_selection_matches_reference_search(estimator, fit):
    rng = np.random.default_rng(1)
    features = rng.normal(size=(300, 6))
    lead = expit(features[:, [1, 3, 4]] @ (0.7, -1.5, 1.2) + rng.normal(0, 0.5, 300))
    weights = np.c_[0.9 * lead, 0.9 * (1 - lead), np.full(300, 0.1)]
    expected = reference.search_columns(
        6, lambda columns: reference.compute_logit_cost(fit, features[:, columns], weights)
    )
    assert get_selected_columns(estimator().fit(features, weights)) == expected == (3, 4, 1)


def test_neighbour_accuracy_and_prediction_agree_with_scikit_learn():
    points, clusters = FEATURE_SUBSET[:, :2] / FEATURE_SUBSET[:, :2].std(axis=0), cluster_weights(WEIGHTS)
    counts = np.array([1, 2, 3, 14, 31, 50])
    expected = reference.count_neighbour_errors(points, clusters, NEIGHBOUR_KERNELS, counts)
    assert np.array_equal(
        count_misclassifications(points, clusters, NeighbourSearchSpace(np.arange(5), counts)), expected
    )
    centroids = np.array([WEIGHTS[clusters == c].mean(axis=0) for c in range(3)])
    assert centroids[0, 0] > 0.7 > centroids[1, 0] > 0.25 > centroids[2, 0]
    for kernel in NEIGHBOUR_KERNELS:
        model = NeighbourWeights(columns=["x0", "x1"], kernel=kernel, neighbours=14).fit(
            FEATURE_SUBSET, WEIGHTS
        )
        probabilities = (
            reference.create_classifier(kernel, 14).fit(points, clusters).predict_proba(1.1 * points)
        )
        assert np.allclose(model.predict(1.1 * FEATURE_SUBSET), probabilities @ centroids)


@given(st.integers(0, 10**6), st.integers(3, 140), st.integers(1, 3), st.booleans())
def test_error_counts_match_predictor_votes_including_ties(seed, case_count, dimensions, tied):
    rng = np.random.default_rng(seed)
    points, clusters = rng.normal(size=(case_count, dimensions)), rng.integers(0, 3, case_count)
    points = (2 * points).round() if tied else points
    distances = np.linalg.norm(points[:, None] - points, axis=2) + np.diag([np.inf] * case_count)
    voters = np.eye(3)[clusters[distances.argsort(kind="stable")]]
    distances.sort()
    counts = np.arange(1, min(50, case_count - 2) + 1)
    error_counts = count_misclassifications(points, clusters, NeighbourSearchSpace(np.arange(5), counts))
    for row, kernel in zip(error_counts, NEIGHBOUR_KERNELS, strict=True):
        for error_count, k in zip(row, counts, strict=True):
            votes = np.einsum(
                "nk,nkc->nc", compute_kernel_votes(kernel, distances[:, : k + 1]), voters[:, :k]
            )
            assert error_count == np.sum(
                (votes > votes.max(axis=1, keepdims=True) - 1e-9).argmax(axis=1) != clusters
            )


def test_early_stopping_does_not_change_neighbour_selection():
    features, clusters = FEATURES[:, ::6], cluster_weights(WEIGHTS)
    points, variants = features / features.std(axis=0), NeighbourSearchSpace(np.arange(5), np.arange(1, 51))
    expected = reference.search_columns(
        13, lambda columns: count_misclassifications(points[:, columns], clusters, variants).min()
    )
    assert get_selected_columns(NeighbourWeights().fit(features, WEIGHTS)) == expected


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_cross_validation_shows_no_skill_on_shuffled_labels(estimator):
    def compute_error(model, weights, cv=5):
        return np.abs(cross_val_predict(model, FEATURE_SUBSET, weights, cv=cv) - weights)[:, 0].mean()

    shuffled = np.random.default_rng(0).permutation(WEIGHTS)
    assert compute_error(estimator(), WEIGHTS) < 0.4 * compute_error(AverageWeights(), WEIGHTS)
    assert compute_error(estimator(), shuffled) > 0.95 * compute_error(AverageWeights(), shuffled)


@pytest.mark.parametrize("estimator", [AverageWeights, *ESTIMATORS])
def test_json_round_trip_and_fixed_clone_reproduce_the_predictor(estimator):
    names = ["e", "d", "c", "b", "a"]
    model = estimator(feature_names=names, target_names=list("vwxyz")).fit(FEATURE_SUBSET, WEIGHTS)
    loaded = TypeAdapter(AnyWeightPredictor).validate_json(model.predictor_.model_dump_json())
    assert (
        loaded
        == model.predictor_
        == model.clone_with_fixed_hyperparameters().fit(FEATURE_SUBSET, WEIGHTS).predictor_
    )
    by_name = loaded.predict(dict(zip(names, FEATURE_SUBSET[7], strict=True)))
    assert [by_name[name] for name in "vwxyz"] == pytest.approx(model.predict(FEATURE_SUBSET)[7])
    plain = cross_val_predict(
        model.clone_with_fixed_hyperparameters(), FEATURE_SUBSET[:12], WEIGHTS[:12], cv=LeaveOneOut()
    )
    assert np.allclose(
        plain[0],
        model.clone_with_fixed_hyperparameters()
        .fit(FEATURE_SUBSET[1:12], WEIGHTS[1:12])
        .predict(FEATURE_SUBSET[:1]),
    )


@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize("columns", [None, ["x0", "x1", "x2"]])
def test_a_separating_feature_is_found_among_constant_and_collinear_ones(estimator, columns):
    x = np.r_[np.linspace(0.4, 0.9, 10), np.linspace(1.1, 2, 10)]
    features, weights = np.c_[np.full(20, 0.1), x, 3 * x + 1], np.c_[x < 1, x > 1, 0 * x]
    assert np.allclose(
        estimator(columns=columns).fit(features, weights).predict(features), weights, atol=1e-6
    )


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_constant_features_give_the_average(estimator):
    predicted = estimator().fit(np.full((150, 3), 0.3), WEIGHTS).predict([[0, 5, 9]])
    assert predicted[0] == pytest.approx(WEIGHTS.mean(axis=0), abs=0.003)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("estimator", ESTIMATORS)
@given(st.integers(0, 10**6), st.integers(3, 25), st.integers(2, 20), st.booleans())
def test_ill_conditioned_cohorts_give_valid_weights(estimator, seed, case_count, target_count, fixed):
    rng = np.random.default_rng(seed)
    features = rng.standard_cauchy((case_count, 4)).round(rng.integers(3)) * 10.0 ** rng.integers(-6, 7, 4)
    weights = rng.dirichlet(np.full(target_count, rng.choice([0.02, 1])), case_count).round(3)
    weights[0, 0] += 0.1
    model = estimator(columns=["x0", "x1", "x3"] if fixed else None).fit(features, weights)
    predicted = model.predict(np.vstack([features, 1e3 * features]))
    assert predicted.min() >= 0 and np.allclose(predicted.sum(axis=1), 1)
    if estimator is MultinomialWeights:  # at the likelihood's maximum, the means agree
        fractions = weights / weights.sum(axis=1, keepdims=True)
        assert predicted[:case_count].mean(axis=0) == pytest.approx(fractions.mean(axis=0), abs=1e-6)


@pytest.mark.parametrize(
    ("model", "features", "weights", "message"),
    [
        (AverageWeights(), [[1], [np.nan]], [[1, 0], [0, 1]], "x0 in row 1"),
        (AverageWeights(), [[1], [2]], [[1, 0], [0, 0]], r"weights\[1\] = \[0.0, 0.0\]"),
        (AverageWeights(), [[1], [2]], [[2, -1], [0, 1]], r"weights\[0\] = \[2.0, -1.0\]"),
        (AverageWeights(), [[1], [2]], [[1, 0]], "same"),
        (AverageWeights(), np.ones((5001, 1)), np.ones((5001, 2)), "5000"),
        (AverageWeights(feature_names=["a"]), FEATURE_SUBSET, WEIGHTS, "names"),
        (LogisticWeights(columns=["ov"]), FEATURE_SUBSET, WEIGHTS, "column 'ov'"),
        (LogisticWeights(lead=["w0"]), FEATURE_SUBSET, WEIGHTS, r"lead \['w0'\]"),
        (NeighbourWeights(), FEATURE_SUBSET[:2], WEIGHTS[:2], "at least 3"),
        (NeighbourWeights(neighbours=51), FEATURE_SUBSET, WEIGHTS, "1 to 50"),
        (NeighbourWeights(kernel="cosine"), FEATURE_SUBSET, WEIGHTS, "kernel 'cosine'"),
    ],
)
def test_invalid_input_raises_a_specific_error(model, features, weights, message):
    with pytest.raises(InputError, match=message):
        model.fit(features, weights)
