import numpy as np
import pytest

from kbp_core.domain.objectives import Objective
from kbp_core.optimize.stock_screening import sample_terms
from kbp_core.optimize.stock_terms import SquaredTerm

# It rises along x, and its DVH is a straight line without ties.
DOSE_GY = np.linspace(0, 60, 72_000).reshape(60, 40, 30).T.copy()


def create_term(*fields):
    return SquaredTerm(Objective("organ", *fields), np.arange(DOSE_GY.size), DOSE_GY.size, 1)


def sample_term(term):
    sampled = sample_terms([create_term("SquaredUnderdosing", 1000, 60), term], DOSE_GY, 60)
    return [each for each in sampled if each.objective == term.objective]


def evaluate_terms(terms, dose_gy):
    return sum(term.accumulate(dose_gy.ravel(), np.zeros(dose_gy.size)) for term in terms)


@pytest.mark.parametrize("fields", [("SquaredOverdosing", 1, 30), ("MaxDVH", 1, 30, 20)])
def test_a_light_term_keeps_its_value_on_a_tenth_of_its_voxels(fields):
    term = create_term(*fields)
    sampled = sample_term(term)
    assert sum(len(each.indices) for each in sampled) < DOSE_GY.size / 10
    assert evaluate_terms(sampled, DOSE_GY) == pytest.approx(evaluate_terms([term], DOSE_GY), rel=0.06)


@pytest.mark.parametrize("fields", [("SquaredOverdosing", 1000, 50), ("MaxDVH", 1000, 50, 10)])
def test_moving_dose_into_voxels_that_were_cold_does_not_lower_the_value(fields):
    term, moved_gy = create_term(*fields), np.roll(DOSE_GY, -10, axis=2)
    expected = evaluate_terms([term], DOSE_GY)
    assert evaluate_terms(sample_term(term), moved_gy) == pytest.approx(expected, rel=0.15)


def test_a_stiff_term_keeps_every_voxel_above_its_limit():
    near, _ = sample_term(create_term("SquaredOverdosing", 1000, 50))
    assert np.isin(np.flatnonzero(DOSE_GY > 50), near.indices).all()


def test_a_clearly_met_dvh_term_is_omitted():
    assert not sample_term(create_term("MaxDVH", 1000, 50, 40))
