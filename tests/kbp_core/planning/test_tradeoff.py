import numpy as np
import pytest

from kbp_core.planning.dvh_envelope import MEMBER_COUNT, DvhEnvelope, interpolate_doses
from kbp_core.planning.replan import compute_volume_metrics
from kbp_core.planning.tradeoff import suggest_weights

RAMP_GY = np.linspace(0, 70, 7001)


def test_envelope_area_is_the_dose_shift_times_the_whole_volume():
    members = interpolate_doses({0: {"rectum": RAMP_GY}, MEMBER_COUNT - 1: {"rectum": RAMP_GY + 3.8}})
    assert members[5]["rectum"] == pytest.approx(RAMP_GY + 1)
    assert DvhEnvelope([], members).compute_area_gy_pct("rectum") == pytest.approx(380, rel=1e-3)


@pytest.mark.parametrize(("dose_scale", "doses_gy"), [(1, (54.3, 70)), (60 / 78, (41.8, 53.8))])
def test_volume_metric_keys_name_the_dose_that_is_measured(dose_scale, doses_gy):
    expected = {f"rectum.v{dose_gy}_pct": 100 * (1 - dose_gy / 70) for dose_gy in doses_gy}
    assert compute_volume_metrics({"rectum": RAMP_GY}, ["rectum"], dose_scale) == pytest.approx(
        expected, abs=0.02
    )


def create_metrics(bladder_pct, rectum_pct):
    return {"bladder.v54.3_pct": bladder_pct, "rectum.v54.3_pct": rectum_pct}


def test_suggestion_spares_one_organ_at_negligible_cost():
    organs, weights = ["bladder", "rectum"], [{"index": index} for index in range(3)]
    members = [create_metrics(20.1, 27), create_metrics(20.2, 24), create_metrics(22, 20)]
    suggestion = suggest_weights(organs, create_metrics(20, 30), members, weights)
    assert (suggestion.weights, suggestion.spared, suggestion.gain_pct) == (weights[1], "rectum", 6)
    assert suggestion.cost_pct == pytest.approx(0.2)
    assert suggest_weights(organs, create_metrics(20.2, 24), members, weights) is None
