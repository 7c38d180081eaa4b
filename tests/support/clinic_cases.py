"""One prostate patient, as each simulated clinic plans it."""

from functools import cache

from kbp_core.simulate.prostate_planner import simulate_planned_case


@cache
def simulate_clinic_case(clinic):
    return simulate_planned_case(5, clinic)[0]
