"""The simulated planner of each site."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from kbp_core.domain.case import Case
from kbp_core.simulate import lung_planner, prostate_planner


class SimulatedPlanner(NamedTuple):
    """`simulate_case` takes a patient seed and one of `clinics`. It returns a planned case and a JSON record."""

    simulate_case: Callable[[int, str], tuple[Case, dict[str, Any]]]
    clinics: Collection[str]


PLANNERS = {
    "lung": SimulatedPlanner(lung_planner.simulate_planned_case, lung_planner.CLINIC_PREFERENCES),
    "prostate": SimulatedPlanner(prostate_planner.simulate_planned_case, prostate_planner.CLINIC_PREFERENCES),
}
