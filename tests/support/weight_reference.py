"""Reference implementations of the paper's fits and search in statsmodels and scikit-learn, and test data."""

from itertools import combinations

import numpy as np
import statsmodels.api as sm
from scipy.special import expit
from scipy.stats import chi2, norm
from sklearn.neighbors import KNeighborsClassifier

from kbp_core.learn.weight_predictors import BANDWIDTH_FACTOR, MIN_BANDWIDTH


def generate_cohort(cases, seed=0):
    """Generate 76 features of synthetic overlap curves, and five noisy weights that follow the published model."""
    rng = np.random.default_rng(seed)
    cm = np.arange(25) / 10
    size, initial_overlap, growth = rng.lognormal(0, 0.25, (3, 2, cases, 1))
    slopes = 0.15 * size * (1 + 0.3 * growth * cm) * rng.lognormal(0, 0.03, (2, cases, 25))
    rectum, bladder = np.concatenate([0.07 * size * initial_overlap, slopes / 10], axis=2).cumsum(axis=2)
    features = np.hstack([rectum / bladder, *slopes])
    lead = expit(6.44 - 7.41 * features[:, 4] + 7.26 * features[:, 26] + rng.normal(0, 0.7, cases))
    minor = rng.lognormal(0, 0.4, (cases, 3)) * (0.003, 0.003, 0.05)
    return features, np.column_stack([np.column_stack([lead, 1 - lead]) * (1 - minor.sum(1))[:, None], minor])


def fit_logistic(features, weights):
    """Return the coefficients, the AIC and each feature's Wald p-value."""
    fit = sm.Logit(weights[:, 0] / weights[:, :2].sum(axis=1), sm.add_constant(features)).fit(disp=0)
    # Logit's own `llf` holds for labels of 0 and 1 only.
    fraction, predicted = fit.model.endog, fit.predict().clip(1e-300, 1 - 1e-16)
    likelihood = fraction @ np.log(predicted) + (1 - fraction) @ np.log1p(-predicted)
    return fit.params, 2 * len(fit.params) - 2 * likelihood, fit.pvalues[1:]


def fit_multinomial(features, weights):
    """Return the coefficients (k - 1, 1 + s), the AIC and each feature's joint Wald p-value."""
    fit = sm.MNLogit(weights, sm.add_constant(features)).fit(disp=0)
    q, covariance = len(fit.params), fit.cov_params()
    wald = [fit.params[i] @ np.linalg.solve(covariance[i::q, i::q], fit.params[i]) for i in range(1, q)]
    return fit.params.T, fit.aic, chi2.sf(wald, weights.shape[1] - 1)


def compute_logit_cost(fit, features, weights):
    _, aic, p_values = fit(features, weights)
    return aic if (p_values < 0.05).all() else np.inf


def create_classifier(kernel, k):
    """Create a classifier in which neighbour k + 1 sets the bandwidth and has no vote."""

    def compute_votes(distances):
        u = distances / (distances[:, -1:] * BANDWIDTH_FACTOR + MIN_BANDWIDTH)
        values = {
            "rectangular": lambda: np.ones_like(u),
            "triangular": lambda: 1 - u,
            "epanechnikov": lambda: 1 - u**2,
            "gaussian": lambda: np.exp(-((u * norm.ppf(0.5 / (k + 1))) ** 2) / 2),
            "rank": lambda: np.ones_like(u) * np.arange(k, -1, -1),
        }[kernel]()
        values[:, -1] = 0
        return values

    return KNeighborsClassifier(k + 1, weights=compute_votes)


def count_neighbour_errors(points, clusters, kernels, counts):
    """Count the leave-one-out errors, as (kernels, counts)."""
    return np.array(
        [
            [
                np.sum(create_classifier(kernel, k).fit(points, clusters).predict(None) != clusters)
                for k in counts
            ]
            for kernel in kernels
        ]
    )


def search_columns(column_count, cost):
    """Return the best single column or pair, extended by forward selection while `cost` decreases."""
    best = min([*combinations(range(column_count), 1), *combinations(range(column_count), 2)], key=cost)
    while 1 < len(best) < column_count:
        step = min(((*best, c) for c in range(column_count) if c not in best), key=cost)
        if cost(step) >= cost(best):
            break
        best = step
    return best
