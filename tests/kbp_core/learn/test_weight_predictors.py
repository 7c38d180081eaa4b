import subprocess
import sys

import numpy as np
import pytest
from pydantic import TypeAdapter, ValidationError

from kbp_core.errors import InputError
from kbp_core.learn.weight_predictors import AnyWeightPredictor, LogisticPredictor, NeighbourPredictor

PUBLISHED = LogisticPredictor(
    targets=("bladder", "rectum", "femur_l", "femur_r", "ring"),
    features=("ov_0.4", "ovsr_0.0"),
    intercept=6.44,
    coefficients=(-7.41, 7.26),
    minor={"femur_l": 0.003, "femur_r": 0.003, "ring": 0.05},
)
NEIGHBOUR_PREDICTOR = NeighbourPredictor(
    targets=("a", "b"),
    features=("x",),
    kernel="rank",
    neighbours=2,
    scales=(2.0,),
    points=((4.0,), (1.0,), (-2.0,), (9.0,)),
    clusters=(0, 0, 1, 1),
    centroids=((1.0, 0.0), (0.0, 1.0)),
)


@pytest.mark.parametrize(
    ("ov", "slope", "bladder", "rectum"),
    [
        (0.627, 0.144, 0.893, 0.052),
        (1.024, 0.177, 0.505, 0.440),
        (1.265, 0.168, 0.144, 0.801),
        (1e9, 0, 0, 0.944),
    ],
)
def test_logistic_arithmetic_reproduces_table_ii(ov, slope, bladder, rectum):
    """Check arithmetic only: the paper's coefficients and feature values give the paper's predicted weights.

    This does not test feature extraction, or the model's accuracy on any patient.
    """
    weights = PUBLISHED.predict({"ovsr_0.0": slope, "unused": np.nan, "ov_0.4": ov})
    assert weights == pytest.approx({"bladder": bladder, "rectum": rectum, **PUBLISHED.minor}, abs=0.003)


# From 0, the voters are at 1/4 and 1/2 of the third one's distance; 0.9674 is the normal's 5/6 quantile.
@pytest.mark.parametrize(
    ("kernel", "near", "far"),
    [
        ("rectangular", 1, 1),
        ("triangular", 3 / 4, 1 / 2),
        ("epanechnikov", 15 / 16, 3 / 4),
        ("gaussian", np.exp(-((0.9674 / 4) ** 2) / 2), np.exp(-((0.9674 / 2) ** 2) / 2)),
        ("rank", 2, 1),
    ],
)
def test_kernel_votes_match_analytic_values(kernel, near, far):
    weights = NEIGHBOUR_PREDICTOR.model_copy(update={"kernel": kernel}).predict({"x": 0})
    assert weights["a"] == pytest.approx(near / (near + far), abs=1e-5)


@pytest.mark.parametrize("features", [{"ov_0.4": 1}, {"ov_0.4": 1, "ovsr_0.0": np.inf}])
def test_a_missing_or_infinite_feature_is_named(features):
    with pytest.raises(InputError, match="ovsr_0"):
        PUBLISHED.predict(features)


@pytest.mark.parametrize(
    ("record", "corruption"),
    [
        (PUBLISHED, {"coefficients": [1.0]}),
        (PUBLISHED, {"intercept": np.nan}),
        (PUBLISHED, {"minor": {"femur_l": 0.1, "femur_r": 0.1, "rim": 0.1}}),
        (PUBLISHED, {"features": ["ov_0.4", "ov_0.4"]}),
        (PUBLISHED, {"kind": "forest"}),
        (NEIGHBOUR_PREDICTOR, {"neighbours": 4}),
        (NEIGHBOUR_PREDICTOR, {"clusters": [0, 0, 1, 2]}),
        (NEIGHBOUR_PREDICTOR, {"centroids": [[1, 0], [0.5, 0.6]]}),
    ],
)
def test_corrupt_record_is_rejected(record, corruption):
    with pytest.raises(ValidationError):
        TypeAdapter(AnyWeightPredictor).validate_python(record.model_dump() | corruption)


def test_predicting_imports_no_heavy_library():
    code = "import sys, kbp_core.learn.weight_predictors; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "pydantic" in loaded and not {"sklearn", "scipy", "numba"} & set(loaded.split())
