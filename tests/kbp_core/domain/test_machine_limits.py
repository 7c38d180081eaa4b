import numpy as np
import pytest

from kbp_core.domain.collimators import identify_collimator
from kbp_core.domain.machine_limits import MachineLimits
from kbp_core.errors import InputError
from kbp_core.protocols.format_v1 import serialize_protocol
from kbp_core.protocols.loader import deserialize_protocol, load_bundled_protocol, read_protocol

# As releases 0.2.0 and 0.3.0 dump a `[delivery]` table. Stored digests cover this text.
RELEASED_DUMP = {
    "leaf_width_mm": 10.0, "leaf_pairs": 31, "leaf_travel_mm": 150.0, "leaf_span_mm": 150.0, "leaf_gap_mm": 0.5,
    "leaf_speed_mm_s": 25.0, "min_gantry_speed_deg_s": 0.5, "max_gantry_speed_deg_s": 4.8,
    "min_dose_rate_mu_min": 60.0, "max_dose_rate_mu_min": 600.0, "control_point_deg": 4.0, "max_segments": 70,
    "min_segment_mu": 2.0, "segment_pause_s": 1.0,
}  # fmt: skip


def read_delivery_table(tmp_path, text):
    path = tmp_path / "clinic.toml"
    path.write_text(f'extends = "lung"\n[delivery]\n{text}')
    return read_protocol(path)


@pytest.mark.parametrize(
    ("text", "pair_count", "first_edges_mm", "narrowest_mm", "speed_mm_s", "transmission"),
    [
        ('mlc = "millennium120"', 60, [-200, -190], 5, 25, 0.015),
        ('mlc = "hd120"\nleaf_transmission = 0.011', 60, [-110, -105], 2.5, 25, 0.011),
        ('mlc = "agility"\nmachine_name = "Linac 2"\nenergy_mv = 6', 80, [-200, -195], 5, 35, 0.004),
        ("leaf_pairs = 40\nleaf_width_mm = 10", 40, [-200, -190], 10, 25, 0.015),
        ("leaf_boundaries_mm = [-14, -4, 0, 4, 14]\nleaf_speed_mm_s = 30", 4, [-14, -4], 4, 30, 0.015),
    ],
)
def test_collimators_are_read_and_survive_storage(
    tmp_path, text, pair_count, first_edges_mm, narrowest_mm, speed_mm_s, transmission
):
    protocol = read_delivery_table(tmp_path, text)
    limits = protocol.delivery
    assert (limits.leaf_pairs, limits.leaf_width_mm) == (pair_count, narrowest_mm)
    assert (limits.leaf_speed_mm_s, limits.leaf_transmission) == (speed_mm_s, transmission)
    assert limits.leaf_edges_mm[:2].tolist() == first_edges_mm
    np.testing.assert_array_equal(limits.leaf_edges_mm, -limits.leaf_edges_mm[::-1])
    assert identify_collimator(limits.leaf_edges_mm) == (limits.mlc if "mlc" in text else None)
    assert deserialize_protocol(serialize_protocol(protocol), "model").delivery == limits


def test_released_dumps_are_unchanged():
    assert MachineLimits(**RELEASED_DUMP).model_dump(mode="json") == RELEASED_DUMP
    assert MachineLimits().as_json().keys() >= RELEASED_DUMP.keys()
    assert "delivery" not in serialize_protocol(load_bundled_protocol("lung"))


def test_another_mlc_brings_its_own_leaves_and_keeps_the_other_limits():
    limits = MachineLimits(**RELEASED_DUMP | {"max_dose_rate_mu_min": 1400}).replace_mlc("agility")
    assert limits == MachineLimits(mlc="agility", max_dose_rate_mu_min=1400)
    with pytest.raises(InputError, match="expected one of millennium120, hd120, agility"):
        limits.replace_mlc("halcyon")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('mlc = "halcyon"', "must be one of millennium120"),
        ('mlc = "hd120"\nleaf_pairs = 60', "only one of"),
        ("leaf_boundaries_mm = [-10, 0, -5, 10]", "ascend"),
        ("leaf_boundaries_mm = [0, 5, 10, 15]", "through 0"),
        ("leaf_boundaries_mm = 5", "4 or more numbers"),
        ("leaf_transmission = 1.5", "leaf_transmission"),
        ('machine_name = "Seventeen letters"', "machine_name"),
    ],
)
def test_invalid_collimators_are_refused(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read_delivery_table(tmp_path, text)
