from dataclasses import replace

import numpy as np
import pytest

from kbp_core.delivery.check import diagnose_scan_extent, violations
from kbp_core.delivery.dose import DeliveryDoseCalculator, compute_fluence_maps, delivered_dose
from kbp_core.domain.orientation import compute_beam_axes
from kbp_core.dose.machine import load_bundled_machine
from kbp_core.dose.registry import create_algorithm
from kbp_core.errors import InputError
from tests.support.treatment_room import LIMITS, POSITIONS, make_beam, make_delivery, project_to_collimator_mm
from tests.support.water_phantom import make_phantom

BOX = ((-10, 10), (-7.5, 7.5))


@pytest.fixture(scope="module")
def water():
    return make_phantom(inserts=False)


@pytest.mark.parametrize(
    ("position", "collimator_deg", "couch_deg", "options"),
    [
        *((position, 30, 325, {}) for position in POSITIONS),
        ("HFS", 0, 0, {}),
        ("FFP", 0, 0, {"beamlet_mm": 5}),
        ("FFS", 300, 20, {"beamlet_mm": 5}),
        ("HFP", 30, 325, {"algorithm": "collapsed-cone"}),
    ],
)
def test_beams_intersect_at_the_iec_61217_position(water, position, collimator_deg, couch_deg, options):
    point_mm, beams = np.array([25.0, -15.0, 20.0]), []
    for gantry_deg in (20, 110, 250, 310):
        centre_mm = project_to_collimator_mm(point_mm, gantry_deg, position, collimator_deg, couch_deg)
        beam = make_beam(gantry_deg, [centre_mm[:, None] + (-4, 4)] * 2, [0, 100])
        beams.append(replace(beam, collimator_deg=collimator_deg, couch_deg=couch_deg))
    dose = delivered_dose(make_delivery(*beams, position=position), water, **options)
    assert dose.grid.get_points_mm(np.array([dose.values.argmax()]))[0] == pytest.approx(point_mm)


def test_a_positive_couch_angle_turns_the_feet_towards_gantry_90():
    """Counter-clockwise from above, the end of the couch that is far from the gantry moves to the room's +X."""
    for position, superior in {"HFS": 1, "HFP": 1, "FFS": -1, "FFP": -1}.items():
        assert compute_beam_axes(90, 0, 90, position)[2] == pytest.approx([0, 0, superior])


def test_an_oblique_beam_has_the_depth_dose_of_a_coplanar_one(water):
    """Any couch angle but 0° selects the other ray tracer."""
    beam = make_beam(20, [((-20, 20), (-20, 20))] * 2, [0, 100])
    coplanar, oblique = (
        delivered_dose(make_delivery(replace(beam, couch_deg=couch_deg)), water).values
        for couch_deg in (0, 0.01)
    )
    np.testing.assert_allclose(oblique, coplanar, atol=0.002 * coplanar.max())


@pytest.mark.parametrize("algorithm", ["pencil-beam", "collapsed-cone"])
def test_leaf_ends_are_resolved_within_a_beamlet(water, algorithm):
    """A field that moves by a fraction of a beamlet gives the dose of one whose isocentre moves instead."""
    calculator = DeliveryDoseCalculator(water, create_algorithm(algorithm))
    moved_leaves = make_delivery(make_beam(0, [((-8.2, 11.8), (-20, 20))] * 2, [0, 100]))
    moved_isocenter = make_delivery(
        make_beam(0, [((-10, 10), (-20, 20))] * 2, [0, 100]), isocenter_mm=(1.8, 0, 0)
    )
    actual, expected = (
        calculator.compute_dose(each).values[12, 18] for each in (moved_leaves, moved_isocenter)
    )
    np.testing.assert_allclose(actual, expected, atol=0.01 * expected.max())


def test_a_sweeping_gap_measures_the_transmission_and_the_dosimetric_gap(water):
    """The commissioning measurement: corrected for transmission, dose extrapolates to 0 at minus the gap."""
    calculator = DeliveryDoseCalculator(water, create_algorithm("pencil-beam"))

    def measure_gy(start_mm, stop_mm):
        beam = make_beam(0, [(start_mm, (-30, 30)), (stop_mm, (-30, 30))], [0, 100])
        beam.jaws_mm[:, 0] = -30, 30
        delivery = replace(make_delivery(beam), leaf_transmission=0.015, dosimetric_leaf_gap_mm=1.4)
        return float(calculator.compute_dose(delivery).values[12, 18, 22])

    blocked_gy, gaps_mm = measure_gy((-50, -50), (-50, -50)), np.array([2, 10, 20])
    assert blocked_gy / measure_gy((-50, 50), (-50, 50)) == pytest.approx(0.015, rel=1e-3)
    doses_gy = [measure_gy((-60 - mm / 2, -60 + mm / 2), (60 - mm / 2, 60 + mm / 2)) for mm in gaps_mm]
    slope, intercept = np.polyfit(gaps_mm, np.array(doses_gy) - blocked_gy, 1)
    assert intercept / slope == pytest.approx(1.4, abs=0.01)


@pytest.mark.parametrize("collimator_deg", [0, 30])
def test_fluence_maps_and_beamlets_give_the_same_penumbra(water, collimator_deg):
    beam = make_beam(40, [((-22.5, 17.5), (-12.5, 27.5))] * 2, [0, 100])
    delivery = make_delivery(replace(beam, collimator_deg=collimator_deg, couch_deg=10))
    expected = delivered_dose(delivery, water, beamlet_mm=5).values[:, 6:]  # beyond the steep build-up
    np.testing.assert_allclose(
        delivered_dose(delivery, water).values[:, 6:], expected, atol=0.015 * expected.max()
    )


@pytest.mark.parametrize("beamlet_mm", [None, 5, 2.4, 7.15])
def test_100_mu_give_1_gy_in_each_fraction_under_the_stated_calibration(water, beamlet_mm):
    field = make_beam(0, [((-50, 50), (-50, 50))] * 2, [0, 100])
    dose = delivered_dose(
        make_delivery(field, isocenter_mm=(0, -65, 0), fractions=3), water, beamlet_mm=beamlet_mm
    )  # 16 mm deep
    assert dose.values[12, 5, 22] == pytest.approx(3, rel=0.01)
    assert dose.grid.axes_mm[1][5] == -65


def test_an_interval_is_shared_by_its_two_control_points(water):
    moving = make_beam([358, 2], [((-2.5, 2.5), (-2.5, 2.5)), ((-2.5, 12.5), (-2.5, 2.5))], [0, 8], "CW")
    first, second = sorted(
        compute_fluence_maps(make_delivery(moving), load_bundled_machine()), key=lambda each: each.axes[0, 1]
    )
    scale = 4 / first.weights.max()
    # The leaf reaches 7.5 mm at the middle of the interval. Each half has 4 MU, over an opening 5 mm high.
    assert [scale * first.integral_mm2, scale * second.integral_mm2] == pytest.approx(
        [4 * 7.5 * 5, 4 * 12.5 * 5], rel=1e-5
    )
    assert (first.crop().u_edges_mm[-1], second.crop().u_edges_mm[-1]) == (8, 13)


def test_duration_and_modulation_match_analytic_values():
    left, right = ((-50, 0), BOX[1]), ((0, 50), BOX[1])
    halves = make_beam(310, [left, left, right, right], [0, 10, 10, 40])
    assert make_delivery(halves).modulation_index == pytest.approx(0.5)
    assert make_delivery(halves).estimate_duration_s(LIMITS) == pytest.approx(1 + 50 / 25 + 3)
    both = make_delivery(halves, make_beam(166, [right] * 2, [0, 60]))
    assert (both.mu, both.segment_count, both.modulation_index) == (100, 3, pytest.approx(0.2))
    assert both.estimate_duration_s(LIMITS) == pytest.approx(
        6 + 216 / 4.8 + 6
    )  # the gantry cannot pass through 180°


@pytest.mark.parametrize(
    ("invalid_beam", "limit"),
    [
        (make_beam([0, 4], [BOX] * 2, [0, 8], "CW"), "max_gantry_speed"),
        (make_beam([4, 0], [BOX] * 2, [0, 81], "CC"), "min_gantry_speed"),
        (make_beam([0, 5], [BOX] * 2, [0, 20], "CW"), "control_point_deg"),
        (make_beam([178, 182], [BOX] * 2, [0, 20], "CW"), "180°"),
        (make_beam([182, 178], [BOX] * 2, [0, 20], "CC"), "180°"),
        (make_beam([0, 4], [BOX, ((-10, 36), BOX[1])], [0, 10], "CW"), "leaf_speed"),
        (make_beam([0, 4], [BOX, ((0, 0), BOX[1])], [0, 10], "CW"), "leaf_gap"),
        (make_beam([0, 4], [BOX] * 2, [0, 20], "CW", rate=601), "max_dose_rate"),
        (make_beam([0, 4], [BOX] * 2, [0, 2], "CW", rate=59), "min_dose_rate"),
        (make_beam(0, [((10, 151), BOX[1])] * 2, [0, 5]), "leaf_travel"),
        (make_beam(0, [((40, 60), BOX[1])] * 2, [0, 5]), "jaw_overtravel"),
        (make_beam(0, [(BOX[0], (0, 201))] * 2, [0, 5]), "beyond the leaves"),
        (make_beam(0, [BOX] * 2, [0, 1.9]), "min_segment_mu"),
        (make_beam(0, [BOX, ((-9, 10), BOX[1])], [0, 5]), "move during a segment"),
        (make_beam(0, [BOX] * 142, np.arange(72).repeat(2)[1:-1] * 2), "max_segments"),
    ],
)
def test_each_limit_is_checked(invalid_beam, limit):
    (message,) = violations(make_delivery(invalid_beam), LIMITS)
    assert limit in message


def test_overlapping_leaves_are_rejected():
    with pytest.raises(InputError, match=r"Beam 1.*overlap"):
        make_delivery(make_beam(0, [((10, -10), BOX[1])] * 2, [0, 5]))


def test_each_beam_has_its_own_isocentre(water):
    beam, moved_mm = make_beam(30, [BOX] * 2, [0, 100]), (20.0, 5.0, -10.0)
    parts = make_delivery(beam), make_delivery(beam, isocenter_mm=moved_mm)
    expected = sum(delivered_dose(part, water).values for part in parts)
    actual = delivered_dose(make_delivery(beam, replace(beam, isocenter_mm=moved_mm)), water).values
    np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.parametrize(("couch_deg", "codes"), [(0, []), (15, []), (310, ["beam_enters_scan_end"])])
def test_a_beam_through_the_end_of_the_scan_needs_review(water, couch_deg, codes):
    delivery = make_delivery(replace(make_beam(90, [BOX] * 2, [0, 100]), couch_deg=couch_deg))
    assert [each.code for each in diagnose_scan_extent(delivery, water.structures["body"].shape)] == codes
