import numpy as np
import pytest

from kbp_core.learn.dvh_intervals import VOLUMES_PCT, DvhPredictionInterval
from kbp_core.learn.model_file import read_model
from kbp_core.planning.sparing import assess_sparing
from tests.support.cohorts import SETTINGS

DOSES_GY = 60 - 0.6 * VOLUMES_PCT
INTERVAL = DvhPredictionInterval(DOSES_GY, DOSES_GY - 1, DOSES_GY + 4, 80, False, {"mean_gy": 30})


def create_model(**errors_gy):
    update = {"validation": {"organ_errors_gy": errors_gy}, "settings": SETTINGS}
    return read_model("boutilier2015").model_copy(update=update)


def test_five_in_a_hundred_ordinary_plans_are_flagged():
    rng, roles, sds_gy = np.random.default_rng(0), ("a", "b", "c"), np.array([2, 3, 5])
    model = create_model(**dict(zip(roles, rng.normal(0, sds_gy, (1000, 3)).T.tolist(), strict=True)))
    organs = assess_sparing(model, dict.fromkeys(roles, 30), dict.fromkeys(roles, INTERVAL), 78)
    is_flagged = rng.normal(30, sds_gy, (20_000, 3)) > [organ.threshold_gy for organ in organs]
    assert is_flagged.any(axis=1).mean() == pytest.approx(0.05, abs=0.01)


@pytest.mark.parametrize(("errors_gy", "threshold_gy"), [([], 34), ([0.1, None, -0.1] * 10, 30 + 0.03 * 78)])
def test_the_tolerance_falls_back_on_the_band_and_has_a_floor(errors_gy, threshold_gy):
    (organ,) = assess_sparing(create_model(rectum=errors_gy), {"rectum": 33}, {"rectum": INTERVAL}, 78)
    assert (organ.excess_gy, organ.threshold_gy) == pytest.approx((3, threshold_gy))
