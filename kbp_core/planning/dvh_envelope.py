"""The DVH envelope (the "DVH cloud" of Boutilier et al.): two organs' DVHs as weight moves between them."""

from dataclasses import dataclass

import numpy as np

from kbp_core.geometry.grid import FloatArray
from kbp_core.planning.replan import Doses, Replanner
from kbp_core.progress import Progress, ignore_progress
from kbp_core.protocols.schema import Protocol

MEMBER_COUNT = 20
QUICK_MEMBER_INDICES = (0, 1, 5, 14, 18, 19)  # plans change fastest as a weight nears 0
_MAX_TERM_WEIGHT, _TOTAL_MEAN_TERM_WEIGHT = (
    0.003,
    0.05,
)  # the paper's averages for a femoral head, and for the ring
_STEP_GY = 0.1


@dataclass(frozen=True, eq=False)
class DvhEnvelope:
    """Each member's weights and doses, from no weight on the first organ to none on the second."""

    weights: list[dict[str, float]]
    doses: list[Doses]

    def compute_curves(self, role: str) -> tuple[FloatArray, FloatArray]:
        """Return doses (bins,) in Gy, and each member's cumulative DVH (members, bins) in per cent."""
        bins_gy = np.arange(0, max(doses[role].max() for doses in self.doses) + 2 * _STEP_GY, _STEP_GY)
        return bins_gy, np.array([compute_volumes_pct(doses[role], bins_gy) for doses in self.doses])

    def compute_area_gy_pct(self, role: str) -> float:
        """Return the area between the highest and the lowest DVH."""
        return float(np.ptp(self.compute_curves(role)[1], axis=0).sum()) * _STEP_GY


def compute_volumes_pct(dose_gy: FloatArray, bins_gy: FloatArray) -> FloatArray:
    return 100 * (1 - np.searchsorted(np.sort(dose_gy), bins_gy) / len(dose_gy))


def create_member_weights(protocol: Protocol) -> list[dict[str, float]]:
    first, second, *other_terms = protocol.solver.terms
    mean_terms = [name for name in other_terms if protocol.solver.terms[name].kind != "max"]
    fixed_weights = {
        name: _TOTAL_MEAN_TERM_WEIGHT / len(mean_terms) if name in mean_terms else _MAX_TERM_WEIGHT
        for name in other_terms
    }
    traded_weight = 1 - sum(fixed_weights.values())
    return [
        {first: traded_weight * ratio, second: traded_weight * (1 - ratio), **fixed_weights}
        for ratio in np.linspace(0, 1, MEMBER_COUNT).tolist()
    ]


def compute_dvh_envelope(
    planner: Replanner, *, quick: bool, progress: Progress = ignore_progress
) -> DvhEnvelope:
    """Solve every member or, if `quick`, six of them, and interpolate the doses of the rest."""
    weights, solved = create_member_weights(planner.patient.protocol), {}
    members = QUICK_MEMBER_INDICES if quick else range(MEMBER_COUNT)
    for solved_count, member in enumerate(members):
        progress("Sweeping the weights", solved_count / len(members))
        solved[member] = planner.solve(weights[member])
    return DvhEnvelope(weights, interpolate_doses(solved))


def interpolate_doses(solved: dict[int, Doses]) -> list[Doses]:
    """Return all members' doses, interpolated linearly between those in `solved`, which is keyed by index."""
    solved_indices, solved_doses = list(solved), list(solved.values())
    coefficients = np.array(
        [np.interp(range(MEMBER_COUNT), solved_indices, row) for row in np.eye(len(solved_indices))]
    ).T
    tables = {
        role: coefficients @ np.array([doses[role] for doses in solved_doses]) for role in solved_doses[0]
    }
    return [{role: table[member] for role, table in tables.items()} for member in range(MEMBER_COUNT)]
