import numpy as np
import pytest
from pydantic import TypeAdapter
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.model_selection import GridSearchCV, LeaveOneOut
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVR

import kbp_plugin as kbp
from kbp_core.learn.lung_estimators import (
    SVR_EPSILONS,
    SVR_KERNELS,
    MirroredGaussianProcess,
    SideAverageEstimator,
    SvrEstimator,
)
from kbp_core.learn.model_file import AnyPredictor

FEATURES = ("x", "depth", "size", "gap")
TARGETS = ("start_deg", "stop_deg", "mean_gy", "v10_pct", "v20_pct", "ribs_max_gy")
INPUTS = dict.fromkeys(TARGETS, ("depth", "size")) | {"ribs_max_gy": ("gap",)}


def cohort(count, seed=0):
    """The arc's centre is 40° + depth on the tumour's side, and doses are power laws."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(30, 110, count) * (-1) ** np.arange(count)
    depth, size, gap = rng.uniform(-15, 15, count), rng.lognormal(3, 0.7, count), rng.uniform(1, 30, count)
    centre, mean = np.sign(x) * (40 + depth), 0.3 * size**0.7
    labels = [centre - 120, centre + 120, mean, 3 * mean, 1.5 * mean, 50 * np.exp(-gap / 30)]
    return np.column_stack([x, depth, size, gap]), np.column_stack(labels)


def predicted(model, rows):
    record = TypeAdapter(AnyPredictor).validate_json(model.predictor_.model_dump_json())
    return np.array([list(record.predict(dict(zip(FEATURES, row, strict=True))).values()) for row in rows])


@pytest.fixture(scope="module")
def ours():
    return MirroredGaussianProcess(FEATURES, TARGETS, side="x", inputs=INPUTS, log_features=("size",)).fit(
        *cohort(30)
    )


def test_ours_learns_both_sides_and_a_power_law(ours):
    rows, labels = cohort(20, seed=1)
    assert predicted(ours, rows) == pytest.approx(labels, rel=0.02)


def test_the_stored_process_is_scikit_learns():
    rows, labels = cohort(30)
    labels[:, -1] *= np.exp(0.3 * np.sin(rows[:, -1] / 4))
    model = MirroredGaussianProcess(FEATURES, TARGETS, side="x", inputs=INPUTS).fit(rows, labels)
    scaler, new = StandardScaler().fit(rows[:, -1:]), cohort(5, seed=1)[0]
    process = GaussianProcessRegressor(
        model.hyperparameters_["ribs_max_gy"], optimizer=None, normalize_y=True
    )
    process.fit(scaler.transform(rows[:, -1:]), np.log(labels[:, -1]))
    assert predicted(model, new)[:, -1] == pytest.approx(
        np.exp(process.predict(scaler.transform(new[:, -1:]))), rel=2e-3
    )


def test_the_papers_method_is_scikit_learns_grid_search():
    rows, labels = cohort(16)
    inputs = dict.fromkeys(TARGETS, ("x", "size"))
    model = SvrEstimator(FEATURES, TARGETS[:5], side="x", inputs=inputs).fit(rows, labels[:, :5])
    found = model.predictor_.regressions
    assert (found["start_deg"].features, found["mean_gy"].features) == (("x",), ("size",))
    z, y = StandardScaler().fit_transform(rows[:, 2:3]), labels[:, 2]
    grid = {"kernel": SVR_KERNELS, "epsilon": SVR_EPSILONS}
    search = GridSearchCV(SVR(gamma="auto"), grid, cv=LeaveOneOut(), scoring="neg_mean_squared_error")
    search.fit(z, (y - y.mean()) / y.std())
    assert search.best_params_ == {"kernel": found["mean_gy"].kernel, "epsilon": found["mean_gy"].epsilon}
    assert predicted(model, rows)[:, 2] == pytest.approx(y.mean() + y.std() * search.predict(z), rel=1e-3)
    # A tumour at the midline still gets one side's arc.
    assert predicted(model, [[1, 0, 20, 5], [-1, 0, 20, 5]])[:, :2].mean(axis=1) * (1, -1) == pytest.approx(
        30, abs=6
    )


def test_the_average_is_per_side_and_mirrors_a_side_that_it_never_saw():
    rows, labels = cohort(20)
    both = SideAverageEstimator(FEATURES, TARGETS, side="x").fit(rows, labels)
    assert predicted(both, rows[:2]) == pytest.approx(
        np.array([labels[::2].mean(0), labels[1::2].mean(0)]), abs=0.06
    )
    left, right = predicted(
        SideAverageEstimator(FEATURES, TARGETS, side="x").fit(rows[::2], labels[::2]), rows[:2]
    )
    assert right[:2] == pytest.approx(-left[1::-1])


def test_what_cases_lack_is_left_out(ours):
    assert list(ours.predictor_.predict({"x": 50, "depth": 0, "size": 20})) == list(TARGETS[:5])
    rows, labels = cohort(12)
    labels[:4, :2] = labels[3:, -1] = np.nan
    model = MirroredGaussianProcess(FEATURES, TARGETS, side="x", inputs=INPUTS)
    assert model.fit(rows, labels).predictor_.targets == TARGETS[:5]
    labels[:9, :2] = np.nan
    with pytest.raises(kbp.InputError, match="Only 3 cases of a training fold give start_deg"):
        model.fit(rows, labels)
    with pytest.raises(kbp.InputError, match="Only 0 cases of a training fold give start_deg"):
        model.set_params(target_names=TARGETS[2:]).fit(rows, labels[:, 2:])
