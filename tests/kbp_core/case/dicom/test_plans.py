import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kbp_core.case.dicom.study import create_dataset
from kbp_core.domain.case import Arc
from kbp_core.domain.sector import find_arc_sector, find_static_sector
from tests.support.dicom_phantom import PLAN


def make_arc(angles_deg, *directions, weights=None):
    """Build control points. An angle of None is omitted, and so is the direction after the last of `directions`."""
    weights = weights or np.linspace(0, 1, len(angles_deg)).round(4).tolist()
    points = [{"CumulativeMetersetWeight": weight} for weight in weights]
    for point, angle_deg, direction in zip(
        points, angles_deg, [*directions, *[None] * len(points)], strict=False
    ):
        point |= {} if angle_deg is None else {"GantryAngle": angle_deg % 360}
        point |= {} if direction is None else {"GantryRotationDirection": direction}
    return points


def make_static_beam(angle_deg, **values):
    first, last = make_arc([angle_deg, None], "NONE")
    return [first | values, last]


def read_past_plan(files):
    return files.read("RS.dcm", "RP.dcm").plan


@pytest.mark.parametrize(
    ("beams", "sector", "irregularities"),
    [
        ([make_arc([300, 60], "CW")], (300, 60), ()),
        ([make_arc([60, 300], "CC")], (300, 60), ()),
        ([make_arc([180.1, 180], "CW")], (180.1, 180), ()),
        ([make_arc([180, 180.1], "CC")], (180.1, 180), ()),
        ([make_arc([180, 180], "CW")], (180, 180), ()),
        ([make_arc([180, 0], "CW")], (180, 0), ()),
        ([make_arc([180, 0], "CC")], (0, 180), ()),
        ([make_arc(range(200, 441, 4), "CW"), make_arc(range(440, 199, -4), "CC")], (200, 80), ()),
        ([make_arc([200, 20], "CW"), make_arc([60, 340], "CC")], (200, 60), ()),
        ([make_arc([300, 0, 60, 0, 280], "CW", None, "CC")], (280, 60), ()),
        ([make_arc([340, 350, 0, 10, 0, 350, 340, 330], "CW")], (330, 10), ()),
        ([make_arc([300, 0, None, 0, 60], "CW")], (300, 60), ()),
        ([make_arc([200, 240, 300, 0], "CW", weights=[0, 0, 1, 1])], (240, 300), ()),
        ([make_arc([181, 300, 60, 179], "CW", weights=[0, 0.5, 0.5, 1])], (181, 179), ("separate sectors",)),
        ([make_arc([120, 240], "CW")], (120, 240), ("sector through 180°",)),
        ([make_arc([300, 60], "CW"), make_static_beam(90)], (300, 60), ("arcs mixed with static beams",)),
    ],
)
def test_arcs(files, beams, sector, irregularities):
    files.set_beams(*beams)
    plan = read_past_plan(files)
    assert (plan.technique, plan.arc, plan.irregularities) == ("arc", Arc(*sector), irregularities)


def test_a_static_beam_may_repeat_its_angle_and_name_a_direction(files):
    files.set_beams(make_arc([40, 40, 40], "CW"), make_arc([90, 90], "NONE"))
    assert (read_past_plan(files).technique, read_past_plan(files).gantry_deg) == ("static", (40, 90))


def test_set_up_beams_are_left_out(files):
    setup_attributes = {"IsocenterPosition": [0, 0, 0], "PatientSupportAngle": 90}
    beams = (
        make_arc([300, 60], "CW"),
        make_static_beam(0, **setup_attributes),
        make_static_beam(90, **setup_attributes),
        make_arc([181, 179], "CW"),
    )
    files.set_beams(*beams, metersets=[100, 5, None, 0])
    files.edit("RP.dcm", lambda plan: plan.BeamSequence[1].update({"TreatmentDeliveryType": "SETUP"}))
    plan = read_past_plan(files)
    assert (plan.arc, plan.gantry_deg, plan.irregularities) == (Arc(300, 60), (), ())


@pytest.mark.parametrize(
    ("values", "irregularity"),
    [
        ({"PatientSupportAngle": 15}, ["non-coplanar"]),
        ({"PatientSupportAngle": 359.8}, []),
        ({"IsocenterPosition": [20, -15, 30]}, ["several isocentres"]),
        ({"IsocenterPosition": [20.01, -15, 8]}, []),
    ],
)
def test_couch_and_isocentres(files, values, irregularity):
    files.set_beams(make_static_beam(0), make_static_beam(90, **values))
    assert read_past_plan(files).irregularities == ("irregular beam set", *irregularity)


def test_helical_plans_are_detected(files):
    files.set_beams(make_arc(range(0, 1500, 20), "CW"))
    spiral = read_past_plan(files)
    files.set_beams(make_static_beam(0))
    files.edit("RP.dcm", Manufacturer="TomoTherapy Incorporated")
    for plan in (spiral, read_past_plan(files)):
        assert (plan.technique, plan.arc, plan.irregularities) == ("helical", None, ("helical",))


def test_no_fraction_group(files):
    files.edit("RP.dcm", FractionGroupSequence=None)
    assert (read_past_plan(files).fractions, read_past_plan(files).gantry_deg) == (None, PLAN.gantry_deg)


@pytest.mark.parametrize(
    ("references", "dose_gy"),
    [
        ([], None),
        ([("TARGET", "SITE", None)], None),
        ([("ORGAN_AT_RISK", "VOLUME", 45)], None),
        ([("TARGET", "COORDINATES", 80.2), ("TARGET", "SITE", 78)], 78),
        ([("TARGET", "VOLUME", 56), ("TARGET", "VOLUME", 70)], 70),
    ],
)
def test_prescription_comes_only_from_target_references(files, references, dose_gy):
    items = [
        create_dataset(
            DoseReferenceType=kind,
            DoseReferenceStructureType=form,
            TargetPrescriptionDose=dose,
            DeliveryMaximumDose=99,
        )
        for kind, form, dose in references
    ]
    files.edit("RP.dcm", DoseReferenceSequence=items)
    assert read_past_plan(files).prescription_gy == dose_gy


@given(st.integers(0, 99), st.integers(100, 260), st.sampled_from([4, 20]), st.randoms())
def test_a_fan_and_an_arc_pair_give_the_sector_that_they_cover(turn_deg, span_deg, step_deg, random):
    expected = Arc((180 + turn_deg) % 360, (180 + turn_deg + span_deg) % 360)
    angles_deg = [expected.start_deg + turn for turn in (*range(0, span_deg, step_deg), span_deg)]
    random.shuffle(angles_deg)
    assert find_static_sector(angles_deg) == ("fan", expected, ())
    assert find_arc_sector([expected, expected]) == ("arc", expected, ())


@pytest.mark.parametrize(
    ("angles_deg", "sector"),
    [
        ([], ("", None, ())),
        ([40, 80, 110, 250, 280, 310, 355], ("static", None, ("irregular beam set",))),
        (range(0, 360, 40), ("static", None, ("irregular beam set",))),
        ([0, 360, 20, 40], ("static", None, ("irregular beam set",))),
        (range(10, 360, 20), ("fan", Arc(190, 170), ())),
        (range(100, 261, 20), ("fan", Arc(100, 260), ("sector through 180°",))),
    ],
)
def test_static_sectors(angles_deg, sector):
    assert find_static_sector(angles_deg) == sector
