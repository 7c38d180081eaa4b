"""Unpenalised fractional-response logit fits, vectorised over thousands of feature sets.

Fractions y (n, k) have the log-likelihood Σ y log p, where p is the softmax of linear scores. k = 2 gives
logistic regression. AIC and Wald tests assume a dispersion of 1 unless another is given.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc

from kbp_core.geometry.grid import FloatArray, IntArray
from kbp_core.learn.weight_selection import search_feature_sets

SIGNIFICANCE = 0.05
_DAMPING = 1e-10  # keeps collinear sets solvable; it shortens steps and does not move the optimum
_TOLERANCE = 1e-9  # on the Newton decrement; one more step follows
_MAX_ITERATIONS = 200  # separating features take about 30, and others under 10
_BATCH_VALUES = 150_000  # keeps a batch's arrays in the cache


class LogitFits(NamedTuple):
    """One fit for each of m sets of s features."""

    coefficients: FloatArray  # (m, k, 1 + s), intercept first, relative to the first fraction
    aic: FloatArray  # (m,)
    p_values: FloatArray  # (m, s): Wald's test of each feature, jointly over the k - 1 equations


def fit_feature_sets(
    features: FloatArray,
    fractions: FloatArray,
    sets: IntArray,
    dispersion: float = 1.0,
    *,
    start: FloatArray | None = None,
    max_aic: float = np.inf,
) -> LogitFits:
    """Fit one logit model to each set of features.

    Parameters
    ----------
    features
        The standardised features (n, p).
    fractions
        The responses (n, k), with k >= 2. No column may be all zero.
    sets
        The column indices (m, s) of each set.
    dispersion
        The divisor of the log-likelihood and the Wald statistics.
    start
        The coefficients (k, s) of a fit without each set's last feature, from which to start.
    max_aic
        A fit stops unconverged once its AIC provably stays above this value.

    Returns
    -------
    LogitFits
        The coefficients, AIC and p-values of the m fits.
    """
    # The largest fraction is the best conditioned reference category.
    order = np.argsort(-fractions.sum(axis=0), kind="stable")
    table = np.vstack([np.ones(len(features)), features.T])
    rows = np.column_stack([np.zeros(len(sets), int), sets + 1])
    batch_size = _compute_batch_size(fractions, sets)
    initial = np.zeros((len(order), rows.shape[1]))
    if start is None:
        initial[:, 0] = np.log(fractions.sum(axis=0))
    else:
        initial[:, :-1] = start
    initial = initial[order[1:]] - initial[order[0]]
    min_likelihood = dispersion * (initial.size - max_aic / 2)
    batches = (
        _fit_by_newton(table[rows[i : i + batch_size]], fractions.T[order], initial, min_likelihood)
        for i in range(0, len(sets), batch_size)
    )
    beta, likelihood, wald = map(np.concatenate, zip(*batches, strict=True))
    coefficients = np.pad(beta, ((0, 0), (1, 0), (0, 0)))[:, np.argsort(order)]
    aic = 2 * beta[0].size - 2 * likelihood / dispersion
    return LogitFits(
        coefficients - coefficients[:, :1], aic, chdtrc(beta.shape[1], wald.clip(0) / dispersion)
    )


def estimate_dispersion(fractions: FloatArray) -> float:
    """Estimate Pearson's dispersion of `fractions` (n, k): 1 for class labels, and far less for smooth ones."""
    return max(
        float((fractions.var(axis=0) / fractions.mean(axis=0)).sum()) / (fractions.shape[1] - 1), 1e-12
    )


def select_columns(features: FloatArray, fractions: FloatArray, dispersion: float = 1.0) -> tuple[int, ...]:
    """Select the feature set with the lowest AIC among those whose features all pass Wald's test.

    That test has no power where a feature separates the responses perfectly. So if no set passes, the best
    single feature is selected if it passes a likelihood-ratio test.

    Parameters
    ----------
    features, fractions, dispersion
        As for `fit_feature_sets`.

    Returns
    -------
    tuple[int, ...]
        The selected column indices, possibly none.
    """

    def compute_costs(sets: IntArray, best_aic: float) -> FloatArray:
        start = None
        if sets.shape[1] > 2:  # all sets extend the best one so far
            start = fit_feature_sets(features, fractions, sets[:1, :-1]).coefficients[0]
        costs, batch_size = np.empty(len(sets)), _compute_batch_size(fractions, sets)
        for first in range(0, len(sets), batch_size):
            batch = slice(first, first + batch_size)
            fits = fit_feature_sets(
                features, fractions, sets[batch], dispersion, start=start, max_aic=best_aic
            )
            costs[batch] = np.where((fits.p_values < SIGNIFICANCE).all(axis=1), fits.aic, np.inf)
            best_aic = min(best_aic, costs[batch].min())
        return costs

    def estimate_costs(sets: IntArray, cases: IntArray) -> FloatArray:
        # The offset keeps a rare response from being all zero in the subsample.
        return fit_feature_sets(features[cases], fractions[cases] + 1e-9, sets).aic

    candidates = np.flatnonzero(features.any(axis=0))
    columns = search_feature_sets(candidates, len(features), compute_costs, estimate_costs).columns
    if columns or not len(candidates):
        return columns
    aic = fit_feature_sets(features, fractions, candidates[:, None], dispersion).aic
    degrees_of_freedom = fractions.shape[1] - 1
    likelihood_ratio = (
        fit_feature_sets(features, fractions, np.empty((1, 0), int), dispersion).aic[0]
        - aic.min()
        + 2 * degrees_of_freedom
    )
    return (
        (int(candidates[aic.argmin()]),)
        if chdtrc(degrees_of_freedom, max(likelihood_ratio, 0)) < SIGNIFICANCE
        else ()
    )


def _compute_batch_size(fractions: FloatArray, sets: IntArray) -> int:
    return max(1, _BATCH_VALUES // (fractions.size * (1 + sets.shape[1])))


def _fit_by_newton(
    designs: FloatArray, fractions: FloatArray, initial: FloatArray, min_likelihood: float
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return coefficients (m, k - 1, q), log-likelihoods and Wald statistics for (m, q, n) and (k, n) inputs."""
    m, q, _ = designs.shape
    e = len(fractions) - 1
    observed = fractions[1:] @ designs.mT
    beta = np.tile(initial, (m, 1, 1))
    trial, step = beta.copy(), np.zeros_like(beta)
    likelihood, information = np.full(m, -np.inf), np.empty((m, e * q, e * q))
    is_converged = np.zeros(m, bool)
    active = np.arange(m)
    for _ in range(_MAX_ITERATIONS):
        scores = trial[active] @ designs[active]
        max_scores = np.maximum(scores.max(axis=1), 0)
        odds = np.exp(scores - max_scores[:, None])
        total = odds.sum(axis=1) + np.exp(-max_scores)
        trial_likelihood = (trial[active] * observed[active]).sum(axis=(1, 2)) - (
            max_scores + np.log(total)
        ).sum(axis=1)
        improved = trial_likelihood >= likelihood[active] - _TOLERANCE
        accepted, rejected = active[improved], active[~improved]
        beta[accepted], likelihood[accepted] = trial[accepted], trial_likelihood[improved]
        predicted = (odds / total[:, None])[improved]
        expected, information[accepted] = _compute_moments(designs[accepted], predicted)
        gradient = (observed[accepted] - expected).reshape(-1, e * q, 1)
        newton_step = np.linalg.solve(information[accepted], gradient)
        step[accepted] = newton_step.reshape(-1, e, q)
        step[rejected] /= 2
        decrement = (newton_step * gradient).sum(axis=(1, 2))
        # If the linearised predictions after the step are probabilities, they are dual feasible, and bound the
        # likelihood's remaining gain by the decrement.
        is_low = likelihood[accepted] + decrement < min_likelihood
        score_steps = step[accepted[is_low]] @ designs[accepted[is_low]]
        relative_changes = score_steps.min(axis=1, initial=0) - (predicted[is_low] * score_steps).sum(axis=1)
        is_converged[accepted[is_low]] |= relative_changes.min(axis=1) >= -1
        active = active[~is_converged[active]]
        if not len(active):
            break
        is_converged[accepted] = decrement < _TOLERANCE
        trial = beta + step
    blocks = np.einsum("maibi->miab", np.linalg.inv(information).reshape(m, e, q, e, q))[:, 1:]
    slopes = beta.mT[:, 1:, :, None]
    return beta, likelihood, (slopes * (np.linalg.pinv(blocks) @ slopes)).sum(axis=(2, 3))


def _compute_moments(designs: FloatArray, predicted: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the expected sufficient statistics (m, e, q) and the damped Fisher information (m, e q, e q)."""
    (m, q, n), e = designs.shape, predicted.shape[1]
    products = (predicted[:, :, None] * designs[:, None]).reshape(m, e * q, n)
    diagonal_blocks = (products @ designs.mT).reshape(m, e, q, q)
    information = -(products @ products.mT)
    np.einsum("maiaj->maij", information.reshape(m, e, q, e, q))[...] += diagonal_blocks + _DAMPING * np.eye(
        q
    )
    return diagonal_blocks[..., 0], information
