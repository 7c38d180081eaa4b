import numpy as np
import pytest

from kbp_core.learn.dvh_estimators import LinearRegressor
from kbp_core.learn.dvh_features import APPROXIMATE_DOSE_COLUMNS, IN_BODY_COLUMN, AnatomyFeatures
from kbp_core.learn.dvh_fit import DvhSample, fit_dvh_model
from kbp_core.learn.dvh_model import DvhLayout

LAYOUT = DvhLayout(roles=("ptv", "followed", "unrelated"), levels={"ptv": 1}, targets=("ptv",))
POINT_COUNT, OUTPUT_COUNT, DOSE_GY = 24, 22, 50


def create_sample(rng):
    """The dose of "followed" is its approximate dose. That of "unrelated" is noise, whatever its features say."""
    approximate_doses = np.array([1, *rng.uniform(0.1, 0.7, 2)])
    doses = np.array([*approximate_doses[:2], 0.4]) + rng.normal(0, [0.005, 0.005, 0.03])
    points = rng.normal(size=(3, 1, 12)).repeat(POINT_COUNT, axis=1)
    points[..., IN_BODY_COLUMN], points[..., APPROXIMATE_DOSE_COLUMNS] = 1, approximate_doses[:, None, None]
    anatomy = AnatomyFeatures(LAYOUT.roles, points, np.full((3, 1), np.log(10)))
    return DvhSample(
        anatomy, np.outer(doses, np.ones(POINT_COUNT)), np.outer(doses, np.ones(OUTPUT_COUNT)), DOSE_GY
    )


def test_a_dose_that_anatomy_does_not_explain_is_predicted_as_well_as_by_its_median():
    rng = np.random.default_rng(0)
    model, _ = fit_dvh_model(LAYOUT, [create_sample(rng) for _ in range(15)])
    errors_gy, median_errors_gy = [], []
    for sample in (create_sample(rng) for _ in range(40)):
        intervals, actual_gy = model.predict_intervals(sample.anatomy, DOSE_GY), DOSE_GY * sample.doses[1:, 0]
        errors_gy.append([intervals[role].metrics["mean_gy"] for role in LAYOUT.roles[1:]] - actual_gy)
        median_errors_gy.append(DOSE_GY * model.medians.array[1:, 0] - actual_gy)
    followed_ratio, unrelated_ratio = np.abs(errors_gy).mean(axis=0) / np.abs(median_errors_gy).mean(axis=0)
    assert followed_ratio < 0.2 and unrelated_ratio < 1.1


def test_linear_regressor_takes_a_missing_value_as_the_mean_of_its_column():
    table = np.random.default_rng(0).uniform(-1, 1, (400, 2)) + np.array([0, 5])
    table[::4, 1] = np.nan
    labels = table[:, :1] + np.nan_to_num(table[:, 1:] - 5)
    offset = labels.mean()  # the regressor has no intercept
    regressor, _ = LinearRegressor.fit(
        table, labels - offset, np.ones(1), column_weights=np.ones(2), folds=np.arange(400) % 5
    )
    predictions = regressor(np.array([[0.5, np.nan], [0.5, 5.5]]))[:, 0] + offset
    assert predictions == pytest.approx([0.5, 1], abs=0.05)
