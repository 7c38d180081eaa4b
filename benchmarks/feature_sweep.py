"""Time feature selection against plain statsmodels and scikit-learn loops, in CPU seconds on one thread.

Our time is a whole selection among 76 features of 315 simulated cases, forward steps included. The loop
searches a sample of the features, where both must select the same, and its time per set is scaled to the 2,926
sets of one or two features.
"""

import time
from functools import cache, partial
from math import comb

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.peers import ComparisonRow
from kbp_core.learn.weight_models import (
    LogisticWeights,
    MultinomialWeights,
    NeighbourWeights,
    cluster_weights,
)
from kbp_core.learn.weight_predictors import NEIGHBOUR_KERNELS
from tests.support import weight_reference as reference


def select_regression_baseline(fit, features, weights):
    """Return the features that the baseline loop selects, and the number of sets that it evaluated."""
    cost = cache(lambda columns: reference.compute_logit_cost(fit, features[:, columns], weights))
    return {
        "features": format_feature_names(reference.search_columns(features.shape[1], cost))
    }, cost.cache_info().currsize


def select_neighbours_baseline(features, weights):
    points, clusters = features / features.std(axis=0), cluster_weights(weights)
    count_errors = cache(
        lambda columns: reference.count_neighbour_errors(
            points[:, columns], clusters, NEIGHBOUR_KERNELS, range(1, 51)
        )
    )
    best = reference.search_columns(features.shape[1], lambda columns: count_errors(columns).min())
    kernel, k = divmod(int(count_errors(best).argmin()), 50)
    return {
        "features": format_feature_names(best),
        "kernel": NEIGHBOUR_KERNELS[kernel],
        "neighbours": k + 1,
    }, count_errors.cache_info().currsize


def format_feature_names(columns):
    return tuple(f"x{c}" for c in columns)


def time_call(function, *arguments):
    start = time.process_time()
    return function(*arguments), time.process_time() - start


def generate_rows(options):
    features, weights = reference.generate_cohort(315)
    set_count = features.shape[1] + comb(features.shape[1], 2)
    totals_s = np.zeros(2)
    for name, estimator, baseline, sample_size in (
        ("logistic", LogisticWeights, partial(select_regression_baseline, reference.fit_logistic), 25),
        (
            "multinomial",
            MultinomialWeights,
            partial(select_regression_baseline, reference.fit_multinomial),
            20,
        ),
        ("250 KNN variants", NeighbourWeights, select_neighbours_baseline, 5),
    ):
        sample = features[:, np.linspace(2, features.shape[1] - 1, sample_size).astype(int)]
        with threadpool_limits(1):
            record = estimator().fit(sample, weights).predictor_  # compiles the kernels, too
            (choice, evaluated_count), sample_s = time_call(baseline, sample, weights)
            _, ours_s = time_call(estimator().fit, features, weights)
        assert record.model_dump(include=set(choice)) == choice, (
            "both implementations must select the same model"
        )
        totals_s += (times_s := (ours_s, sample_s / evaluated_count * set_count))
        yield _format_row(f"{set_count:,} feature sets of 315 cases: {name}", *times_s)
    yield _format_row("The whole sweep", *totals_s)


def _format_row(description, ours_s, baseline_s):
    return ComparisonRow(
        description,
        f"{ours_s:.2f} s",
        f"statsmodels and scikit-learn: {baseline_s:,.0f} s",
        f"({baseline_s / ours_s:.0f})",
    )
