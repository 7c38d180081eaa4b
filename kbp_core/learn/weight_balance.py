"""Fitting of weights as a mixture of two weight vectors, with a mixing fraction logistic in the features.

The loss is the fractional-response likelihood, so the fit estimates each patient's mean weights. The
objective is linear in the weights, so the plan from their mean also minimises the expected regret.
"""

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, softmax

from kbp_core.geometry.grid import FloatArray

RIDGE_PENALTIES = (3.0, 1.0, 0.3, 0.1, 0.03, 0.01)
_FOLD_COUNT = 5
_ENDPOINT_PENALTY = 0.01  # keeps a poorly determined endpoint near its initial value
_EPSILON = 1e-9


def fit_balance(points: FloatArray, weights: FloatArray, penalty: float) -> tuple[FloatArray, FloatArray]:
    """Fit the mixture by penalised maximum likelihood.

    Parameters
    ----------
    points, weights
        The standardised features (n, p) and the weights (n, k).
    penalty
        The ridge penalty on the slopes.

    Returns
    -------
    tuple[FloatArray, FloatArray]
        The logistic coefficients (1 + p,), intercept first, and the two endpoints (2, k).
    """
    design, coefficient_count = np.column_stack([np.ones(len(points)), points]), points.shape[1] + 1
    # The initial endpoints are the means of the upper and lower thirds by the first weight.
    order, third = np.argsort(-weights[:, 0], kind="stable"), max(len(weights) // 3, 1)
    initial_scores = np.log(
        np.array([weights[order[:third]].mean(axis=0), weights[order[-third:]].mean(axis=0)]) + _EPSILON
    )
    initial = np.append(np.zeros(coefficient_count), initial_scores)
    regularization_weights = np.r_[
        _ENDPOINT_PENALTY,
        np.full(coefficient_count - 1, penalty),
        np.full(initial_scores.size, _ENDPOINT_PENALTY),
    ]

    def compute_loss(x: FloatArray) -> tuple[float, FloatArray]:
        fraction = expit(design @ x[:coefficient_count])
        endpoints = softmax(x[coefficient_count:].reshape(2, -1), axis=1)
        mixture = np.column_stack([fraction, 1 - fraction])
        predicted = mixture @ endpoints + _EPSILON
        gradient = -weights / predicted
        coefficient_gradient = design.T @ (
            gradient @ (endpoints[0] - endpoints[1]) * fraction * (1 - fraction)
        )
        endpoint_gradient = mixture.T @ gradient
        score_gradient = endpoints * (
            endpoint_gradient - (endpoints * endpoint_gradient).sum(axis=1, keepdims=True)
        )
        penalty_gradient = regularization_weights * (x - initial)
        loss = penalty_gradient @ (x - initial) / 2 - (weights * np.log(predicted)).sum()
        return loss, np.append(coefficient_gradient, score_gradient) + penalty_gradient

    x = minimize(compute_loss, initial, jac=True, method="BFGS", options={"gtol": 1e-6}).x
    return x[:coefficient_count], softmax(x[coefficient_count:].reshape(2, -1), axis=1)


def select_penalty(points: FloatArray, weights: FloatArray) -> float:
    """Return the ridge penalty with the lowest cross-validated squared error. Ties go to the largest."""
    folds, errors = np.arange(len(points)) % _FOLD_COUNT, np.zeros(len(RIDGE_PENALTIES))
    for fold in np.unique(folds) if len(points) > 1 else ():
        for i, penalty in enumerate(RIDGE_PENALTIES):
            coefficients, endpoints = fit_balance(points[folds != fold], weights[folds != fold], penalty)
            fraction = expit(coefficients[0] + points[folds == fold] @ coefficients[1:])[:, None]
            errors[i] += (
                (fraction * endpoints[0] + (1 - fraction) * endpoints[1] - weights[folds == fold]) ** 2
            ).sum()
    return RIDGE_PENALTIES[errors.argmin()]
