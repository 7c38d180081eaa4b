import numpy as np
import pytest
from scipy.optimize import approx_fprime

import kbp_plugin as kbp
from kbp_core.planning.score import score_dose
from kbp_core.simulate.optimizer import DosePenalty, GeudCost
from tests.support.clinic_cases import simulate_clinic_case


@pytest.mark.parametrize(
    ("term", "expected"),
    [
        (GeudCost("rectum", 1, 20, 2), 2 * (40 / 20) ** 3),
        (GeudCost("rectum", 2, 10, 1), (np.sqrt((10**2 + 40**2 + 70**2) / 3) / 10) ** 3),
        (DosePenalty("ptv", 60, 3), 10**2),
        (DosePenalty("ptv", 30, 3, is_lower=True), 20**2),
    ],
)
def test_cost_terms_have_their_analytic_values_and_gradients(term, expected):
    dose_gy = np.array([10.0, 40.0, 70.0])
    value, gradient = term.evaluate(dose_gy, 1 / 3)
    assert value == pytest.approx(expected)
    assert gradient == pytest.approx(approx_fprime(dose_gy, lambda gy: term.evaluate(gy, 1 / 3)[0]), abs=1e-4)


def test_both_clinics_meet_the_goals_and_differ_in_low_doses():
    cases = [simulate_clinic_case(clinic) for clinic in "ab"]
    first, second = (score_dose(kbp.load(case), case.dose) for case in cases)
    assert not first.failed and not second.failed
    assert first.metrics["rectum"]["mean_gy"] < second.metrics["rectum"]["mean_gy"] - 5
    assert second.metrics["femur_l"]["mean_gy"] < first.metrics["femur_l"]["mean_gy"] - 5
