from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kbp_core.delivery.apertures import OptimizationStage
from kbp_core.delivery.arcs import ArcApertures, compute_control_points_deg
from kbp_core.delivery.check import violations
from kbp_core.delivery.dose import create_delivery, delivered_dose
from kbp_core.delivery.fast_dose import FastDoseModel
from kbp_core.delivery.fields import FieldLayout
from kbp_core.delivery.optimizer import ApertureOptimizer
from kbp_core.delivery.problem import ApertureProblem
from kbp_core.delivery.segments import SegmentApertures
from kbp_core.delivery.sequence import sequence_segments
from kbp_core.domain.case import Arc, Structure
from kbp_core.domain.machine_limits import MachineLimits
from kbp_core.domain.setup import Beams
from kbp_core.dose.machine import load_bundled_machine
from kbp_core.geometry.derive import combine_shapes
from tests.support.lung_cases import create_ball
from tests.support.treatment_room import project_to_collimator_mm
from tests.support.water_phantom import make_irregular_fluence, make_phantom

ISOCENTRE_MM = (-20.0, 15.0, -15.0)  # far from the target
TWO_TARGETS_MM = ((-45, 0, 10), (45, 0, -10))  # some leaf rows have a gap, and some cover only one target
GANTRY_DEG = np.arange(20.0, 45, 4)


@cache
def create_setup(centres_mm):
    setup = make_phantom(grid_mm=7.5, inserts=False)
    shapes = [create_ball(np.array(centre_mm, float), 12) for centre_mm in centres_mm]
    target = Structure("ptv", combine_shapes(shapes[0], "union", shapes[-1]))
    return replace(setup, beams=Beams((0,), ISOCENTRE_MM, 10), structures={**setup.structures, "ptv": target})


def optimize_apertures(kind, limits, centres_mm=TWO_TARGETS_MM, position="HFS", couch_deg=0, iterations=15):
    """Return the apertures and their problem: two arcs, or their control points as static beams."""
    setup = create_setup(centres_mm)
    angles_deg = np.array([(deg, collimator, couch_deg) for collimator in (30, 330) for deg in GANTRY_DEG])
    layout = FieldLayout(setup, limits, angles_deg, position, 1000)
    problem = ApertureProblem(FastDoseModel(layout, load_bundled_machine()), setup)
    if kind is ArcApertures:
        apertures = ArcApertures(layout, [len(GANTRY_DEG)] * 2)
    else:
        is_usable = layout.find_usable_cells().ravel()
        apertures = SegmentApertures(layout, is_usable * make_irregular_fluence(len(is_usable)))
    apertures.initialize_weights(lambda fluence: 60 / (problem.get_mean_dose_row("ptv") @ fluence))
    stages = [OptimizationStage(iterations, 1, 0.5), OptimizationStage(5, 1, prune_first=True)]
    ApertureOptimizer(apertures, problem, 10).run(setup.objectives, stages)
    return apertures, problem


def build_delivery(apertures, factor=1.0):
    layout = apertures.layout
    beams = apertures.build_beams(factor)
    return create_delivery(beams, layout.setup, layout.limits, load_bundled_machine(), layout.position)


@given(st.integers(-1790, 1590), st.integers(200, 3580))
def test_control_points_cover_the_sector_in_even_steps(start, span):
    stop = min(start + span, 1790)
    angles_deg = compute_control_points_deg(Arc(start / 10 % 360, stop / 10 % 360), MachineLimits())
    signed_deg = (angles_deg + 180) % 360 - 180
    assert signed_deg[[0, -1]] == pytest.approx([start / 10, stop / 10])
    assert 3.29 < np.diff(signed_deg).min() <= np.diff(signed_deg).max() < 4.001


@pytest.mark.parametrize(
    ("position", "mlc"), [("HFS", "millennium120"), ("FFS", "hd120"), ("HFP", "agility"), ("FFDL", "hd120")]
)
@pytest.mark.parametrize("kind", [ArcApertures, SegmentApertures])
def test_rotated_leaves_follow_a_target_off_the_axis(kind, position, mlc):
    centre_mm, limits = (15, -10, 12), MachineLimits(mlc=mlc)
    delivery = build_delivery(optimize_apertures(kind, limits, (centre_mm,), position)[0])
    widths_mm, errors_mm, weights = np.diff(limits.leaf_edges_mm), [], []
    for beam in delivery.beams:
        # Seen from the source, IEC 61217 turns the collimator anticlockwise.
        cos, sin = np.cos(np.radians(beam.collimator_deg)), np.sin(np.radians(beam.collimator_deg))
        for deg, (low_mm, high_mm), mu in zip(
            beam.gantry_deg, beam.leaves_mm, np.diff(beam.cumulative_mu), strict=False
        ):
            x_mm, y_mm = project_to_collimator_mm(np.subtract(centre_mm, ISOCENTRE_MM), deg, position)
            centres_mm = np.column_stack([(low_mm + high_mm) / 2, limits.leaf_edges_mm[1:] - widths_mm / 2])
            errors_mm += [*(centres_mm - (x_mm * cos + y_mm * sin, y_mm * cos - x_mm * sin))]
            weights += [*(mu * (high_mm - low_mm) * widths_mm)]
    assert np.average(np.hypot(*np.transpose(errors_mm)), weights=weights) < 13  # the target's radius is 12


@pytest.mark.parametrize("kind", [ArcApertures, SegmentApertures])
def test_fast_dose_approximates_the_dose_of_the_control_points(kind):
    apertures, problem = optimize_apertures(kind, MachineLimits(), couch_deg=15)
    expected_gy = delivered_dose(
        build_delivery(apertures), problem.setup, algorithm="pencil-beam"
    ).values.ravel()
    voxels = problem.get_voxels("ptv")
    operator, fluence = problem.model.create_operator(voxels), apertures.compute_fluence()
    dose_gy = operator.forward(fluence)
    assert np.abs(dose_gy / expected_gy[voxels] - 1).mean() < 0.06
    slopes = make_irregular_fluence(len(voxels))
    assert operator.adjoint(slopes) @ fluence == pytest.approx(slopes @ dose_gy, rel=1e-4)


@pytest.mark.parametrize("kind", [ArcApertures, SegmentApertures])
def test_gradients_match_finite_differences(kind):
    apertures, _ = optimize_apertures(kind, MachineLimits(leaf_speed_mm_s=8), iterations=3)
    rng = np.random.default_rng(0)
    slopes = rng.normal(size=np.prod(apertures.layout.shape))
    is_active = apertures.is_active[:, None]
    apertures.positions_mm += is_active * rng.uniform(0, 0.4, apertures.positions_mm.shape)

    def evaluate_total():
        parts = (
            apertures.evaluate(lambda fluence: (slopes @ fluence, slopes), 0.5),
            apertures.compute_regularization(),
        )
        return [dose + 1000 * penalty for dose, penalty in zip(*parts, strict=True)]

    initial_value, position_gradient, weight_gradient = evaluate_total()
    for values, gradient, free in (
        (apertures.positions_mm, position_gradient, is_active),
        (apertures.weights, weight_gradient, 1),
    ):
        step = 1e-6 * free * rng.normal(size=values.shape)
        values += step
        assert evaluate_total()[0] - initial_value == pytest.approx((gradient * step).sum(), rel=1e-3)
        values -= step


@settings(max_examples=10)
@given(
    st.sampled_from([ArcApertures, SegmentApertures]),
    st.builds(
        MachineLimits,
        leaf_width_mm=st.just(10),
        leaf_pairs=st.sampled_from([6, 31]),
        leaf_travel_mm=st.floats(60, 150),
        leaf_span_mm=st.floats(60, 150),
        jaw_overtravel_mm=st.tuples(st.floats(0, 20), st.floats(0, 20)),
        leaf_gap_mm=st.floats(0.1, 2),
        leaf_speed_mm_s=st.floats(3, 25),
        min_gantry_speed_deg_s=st.floats(0.5, 4),
        min_dose_rate_mu_min=st.floats(10, 300),
        max_dose_rate_mu_min=st.floats(300, 600),
        max_segments=st.integers(1, 20),
        min_segment_mu=st.floats(0.1, 20),
    ),
    st.floats(0.5, 2),
)
def test_delivery_meets_random_limits(kind, limits, total_factor):
    apertures, _ = optimize_apertures(kind, limits)
    factor = apertures.find_weight_factor(total_factor)
    delivery = build_delivery(apertures, factor or total_factor)
    assert violations(delivery, limits) == []
    assert (delivery.mu == pytest.approx(total_factor * apertures.weights.sum(), rel=1e-3)) or factor is None


@pytest.mark.parametrize("collimator_deg", [0, 30])
def test_arcs_expose_every_part_of_a_target_wider_than_the_leaf_span(collimator_deg):
    centres_mm = ((-75, 15, -45), (35, 15, 15))  # on both sides of the isocentre, along X and Y
    angles_deg = np.array(
        [(deg % 360, c, 0) for c in (collimator_deg, -collimator_deg) for deg in range(-176, 177, 8)]
    )
    layout = FieldLayout(create_setup(centres_mm), MachineLimits(leaf_span_mm=100), angles_deg, "HFS", 1000)
    low_mm, high_mm = ArcApertures(layout, [45, 45]).windows_mm.T[:, :, None]
    assert np.ptp(layout.surface_x_mm) > 120
    assert ((layout.surface_x_mm > low_mm) & (layout.surface_x_mm < high_mm)).mean(axis=0).min() > 0.35


def test_sequencing_recovers_a_sum_of_apertures():
    maps = np.zeros((2, 4, 8))
    maps[0, :, 1:7] = 2
    maps[0, 1:3, 2:4] += 5
    maps[1, 2:, 4:] = 3
    segments = sequence_segments(maps, np.ones(maps.shape, bool), count=4, max_span=8, min_weight=0.1)
    for segment in segments:
        maps[segment.beam] -= segment.weight * segment.opening
    assert np.abs(maps).max() < 0.05
