import numpy as np
import pytest

from kbp_core.delivery.complexity import compute_complexity_score, diagnose_complexity, summarize_delivery
from kbp_core.domain.machine_limits import MachineLimits
from kbp_core.domain.prescription import Prescription
from tests.support.treatment_room import LIMITS, make_beam, make_delivery

SQUARE_MM = ((-20, 20), (-20, 20))


def test_a_fixed_rectangle_scores_one():
    summary = summarize_delivery(
        make_delivery(make_beam(0, [SQUARE_MM] * 2, [0, 500])), LIMITS, Prescription(60, 20)
    )
    assert summary["modulation_complexity_score"] == pytest.approx(1)
    assert summary["mu_per_cgy"] == pytest.approx(500 / 300)


def test_segments_are_weighted_by_mu():
    quarter_mm = ((-20, -10), (-20, 20))
    beam = make_beam(0, [SQUARE_MM, SQUARE_MM, quarter_mm, quarter_mm], [0, 10, 10, 40])
    assert compute_complexity_score(make_delivery(beam)) == pytest.approx((10 + 30 / 4) / 40)


def test_a_staircase_lowers_the_leaf_sequence_variability():
    edges_mm = LIMITS.leaf_edges_mm
    beam = make_beam(0, [((-20, 20), edges_mm[[28, 33]])] * 2, [0, 100])
    beam.leaves_mm[:, 1, 28:33] = np.arange(5) * 5  # four steps, each a quarter of the bank's range
    assert compute_complexity_score(make_delivery(beam)) == pytest.approx(0.75)


@pytest.mark.parametrize(
    ("mu", "slit_mm", "limits", "expected"),
    [
        (790, 10, {}, []),
        (810, 10, {}, ["monitor_units_high"]),
        (810, 10, {"max_mu_per_cgy": 5}, []),
        (400, 4, {}, ["modulation_high"]),
        (400, 4, {"min_complexity_score": 0}, []),
    ],
)
def test_a_plan_outside_the_clinical_range_needs_review(mu, slit_mm, limits, expected):
    left_mm, right_mm = ((-20, slit_mm - 20), (-20, 20)), ((20 - slit_mm, 20), (-20, 20))
    delivery = make_delivery(make_beam(0, [left_mm, left_mm, right_mm, right_mm], [0, mu / 2, mu / 2, mu]))
    diagnostics = diagnose_complexity(delivery, MachineLimits(**limits), Prescription(78, 39))
    assert [diagnostic.code for diagnostic in diagnostics if diagnostic.needs_review] == expected
