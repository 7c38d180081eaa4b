"""The base class of the weight estimators and the lung estimators."""

from collections.abc import Mapping
from typing import Any, Self

from sklearn.base import BaseEstimator, clone
from sklearn.utils.validation import check_is_fitted


class PredictorEstimator(BaseEstimator):
    """A scikit-learn estimator whose `fit` stores a `Predictor`, the record for the model file, in `predictor_`."""

    def clone_with_fixed_hyperparameters(self) -> Self:
        """Return an unfitted clone that reuses the hyperparameters selected by this fit, and so refits quickly.

        Raises
        ------
        sklearn.exceptions.NotFittedError
            If `fit` has not been called.
        """
        check_is_fitted(self)
        return clone(self).set_params(**self._get_hyperparameters())

    def _get_hyperparameters(self) -> Mapping[str, Any]:
        """Return the constructor arguments that reproduce what `fit` selected. By default there are none."""
        return {}
