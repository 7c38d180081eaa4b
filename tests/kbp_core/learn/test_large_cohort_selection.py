"""The shortcuts of the feature search find the sets that an exhaustive search finds."""

import numpy as np
import pytest
from scipy.special import softmax

from kbp_core.learn import weight_logit, weight_selection
from kbp_core.learn.weight_models import MultinomialWeights, NeighbourWeights


def make_cohort(case_count, feature_count):
    """Only the difference of features 3 and 8, which are highly correlated, predicts the weights."""
    rng = np.random.default_rng(0)
    features = rng.standard_normal((case_count, feature_count))
    signal = rng.standard_normal(case_count)
    features[:, 8] = features[:, 3] + 0.4 * signal
    return features, softmax(
        np.outer(signal, [2, 0, -2]) + 0.1 * rng.standard_normal((case_count, 3)), axis=1
    )


@pytest.mark.parametrize("estimator_class", [MultinomialWeights, NeighbourWeights])
def test_shortlist_contains_the_best_pair(estimator_class, monkeypatch):
    features, weights = make_cohort(600, 14)
    selected = estimator_class().fit(features, weights).predictor_.features
    monkeypatch.setattr(weight_selection, "_MAX_EXHAUSTIVE_CASES", 600)
    assert selected == estimator_class().fit(features, weights).predictor_.features
    assert selected[:2] == ("x3", "x8")


def test_max_aic_does_not_change_any_fit_below_it():
    features, weights = make_cohort(80, 30)
    features[:, 10:] = np.exp(
        2 * features[:, 10:]
    )  # heavy tails, where Newton's decrement understates the gain
    features = weight_selection.standardise_features(features)[0]
    sets = np.column_stack(np.triu_indices(30, 1))
    expected = weight_logit.fit_feature_sets(features, weights, sets).aic
    max_aic = np.median(expected)
    actual = weight_logit.fit_feature_sets(features, weights, sets, max_aic=max_aic).aic
    assert actual[expected < max_aic] == pytest.approx(expected[expected < max_aic], abs=1e-8)
    assert (actual >= expected - 1e-8).all()
    assert (actual > expected + 1e-6).any()
