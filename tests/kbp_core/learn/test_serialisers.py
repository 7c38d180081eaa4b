"""The JSON keys of release 0.2.0 must not follow the names of attributes."""

import numpy as np
import pytest

from kbp_core.learn.dvh_intervals import VOLUMES_PCT, DvhPredictionInterval
from kbp_core.learn.reference import FeatureRangeCheck, SimilarCase
from kbp_core.learn.sensitivity import SensitivityPrediction
from kbp_core.learn.targets import PredictionInterval


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (PredictionInterval(1, 2), {"low": 1, "high": 2}),
        (SensitivityPrediction(40, 0.2), {"area_gy_pct": 40, "insensitive_chance": 0.2}),
        (SimilarCase("a", 0.5, {"x": 1}), {"pseudonym": "a", "distance": 0.5, "values": {"x": 1}}),
        (
            FeatureRangeCheck(2, 1, 3, 50, "inside"),
            {"value": 2, "least": 1, "most": 3, "percentile": 50, "status": "inside"},
        ),
        (
            DvhPredictionInterval(
                np.array([2.0]), np.array([1.0]), np.array([3.0]), 9, False, {"mean_gy": 2}
            ),
            {
                "volume_pct": VOLUMES_PCT.tolist(),
                "dose_gy": [2],
                "low_gy": [1],
                "high_gy": [3],
                "volume_cc": 9,
                "is_target": False,
                "metrics": {"mean_gy": 2},
            },
        ),
    ],
)
def test_json_has_the_released_keys(value, expected):
    assert value.as_json() == expected
