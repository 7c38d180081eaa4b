from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kbp_plugin as kbp
from kbp_core.case.dicom.pixels import ORIENTATIONS
from kbp_core.domain import arc_angles
from kbp_core.domain.case import Arc
from kbp_core.domain.position import convert_to_hfs_angle
from kbp_core.domain.sector import find_static_sector
from kbp_core.protocols.loader import load_bundled_protocol
from kbp_core.sites.lung import arc as arcs
from tests.support.lung_cases import create_block_thorax, create_box


@given(st.floats(-400, 400), st.floats(-50, 500), st.sampled_from(list(ORIENTATIONS)), st.floats(2, 45))
def test_no_arc_passes_180_degrees(centre_deg, span_deg, position, step_deg):
    arc = arcs.convert_to_machine_arc(arc_angles.create_centred_arc(centre_deg, span_deg), position)
    signed_deg = arc_angles.convert_to_signed_angle(np.array(arcs.sample_arc_angles_deg(arc, step_deg)))
    assert np.abs(signed_deg).max() <= 179
    assert (np.diff(signed_deg) > 0).all()
    assert np.ptp(signed_deg) == pytest.approx(np.clip(span_deg, 20, 358), abs=0.21)


def test_an_end_at_180_degrees_is_settled_by_the_direction():
    assert arc_angles.get_signed_ends_deg(Arc(180, 0)) == (-180, 0)
    assert arc_angles.get_signed_ends_deg(Arc(300, 180)) == (-60, 180)


def test_a_fan_is_read_back_as_its_arc():
    fan = arcs.sample_arc_angles_deg(Arc(290, 170), 20)
    assert fan == (290, 310, 330, 350, 10, 30, 50, 70, 90, 110, 130, 150, 170)
    assert find_static_sector(fan).arc == Arc(290, 170)
    assert len(arcs.sample_arc_angles_deg(Arc(290, 170), 4)) == 61


@pytest.mark.parametrize("position", ORIENTATIONS)
def test_the_hfs_beam_meets_the_patient_as_the_machines_does(position):
    # An axial image shows the room from the couch's foot: its rows run towards gantry 90°, its columns down.
    row, column = np.reshape(ORIENTATIONS[position], (2, 3))
    for gantry_deg in (0, 35, 250):
        angle, hfs_angle = np.radians([gantry_deg, convert_to_hfs_angle(gantry_deg, position)])
        assert np.sin(angle) * row - np.cos(angle) * column == pytest.approx(
            [np.sin(hfs_angle), -np.cos(hfs_angle), 0]
        )


def test_feet_first_mirrors_the_machines_arc_and_keeps_the_patients_beams(chest, prediction):
    turned = kbp.predict(replace(chest, position="FFS"))
    assert turned.features == prediction.features
    assert turned.values["start_deg"] == pytest.approx(360 - prediction.values["stop_deg"])
    assert turned.build_setup().beams.gantry_deg[::-1] == pytest.approx(
        prediction.build_setup().beams.gantry_deg, abs=0.11
    )
    assert "machine's own angles" in " ".join(turned.notes)


def test_other_positions_are_named(chest):
    assert "lies HFP" in " ".join(kbp.predict(replace(chest, position="HFP")).review_reasons)
    with pytest.raises(kbp.InputError, match="position 'SITTING'"):
        kbp.predict(replace(chest, position="SITTING"))


def test_clearance_is_that_of_the_couchs_far_corner():
    room, body = (
        load_bundled_protocol("lung").machine.clearance,
        create_box((-160, -90, -141), (160, 90, 141)),
    )
    angles_deg = np.arange(0, 360, 0.5)
    gaps_mm = arcs.compute_clearance_mm(angles_deg, body, np.array([120.0, -40, 0]), "HFS", room)
    corner_mm = (-120 - 265, -(130 + 50))
    assert gaps_mm.min() == pytest.approx(400 - np.hypot(*corner_mm), abs=0.1)
    assert angles_deg[gaps_mm.argmin()] == pytest.approx(np.degrees(np.arctan2(*corner_mm)) % 360, abs=0.5)
    assert gaps_mm[0] == pytest.approx(400 - 50)


def test_an_arc_that_risks_a_collision_needs_review():
    result = kbp.predict(create_block_thorax(PTV=create_box((105, -45, -11), (135, -15, 19)))).edited(
        {"start_deg": 330, "stop_deg": 179}
    )
    assert "collision" in " ".join(result.notes)
    assert "collision" not in " ".join(result.review_reasons)
    assert "collision" in " ".join(result.edited({"start_deg": 200}).review_reasons)
    central = kbp.predict(create_block_thorax(PTV=create_box((-50, 15, -11), (-20, 45, 19))))
    assert "collision" not in " ".join(central.as_json()["warnings"])


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        ({"start_deg": 100, "stop_deg": 260}, "cannot pass 180°"),
        ({"start_deg": 300, "stop_deg": 180}, "cannot pass 180°"),
        ({"start_deg": 10, "stop_deg": 10}, "at least 20°"),
        ({"start_deg": float("nan")}, "from 0 to 360"),
        ({"mean_gy": 0}, "above 0"),
        ({"v10_pct": 101}, "at most 100"),
        ({"v10_pct": 2, "v20_pct": 3}, "cannot be above V10"),
        ({"bladder": 0.5}, "no value 'bladder'"),
    ],
)
def test_impossible_edits_are_refused(prediction, edits, message):
    with pytest.raises(kbp.InputError, match=message):
        prediction.edited(edits)
