"""matRad's stock objectives as functions of dose, with matRad's scaling."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import get_args

import numpy as np

from kbp_core.domain.dose import DoseOperator
from kbp_core.domain.objectives import Objective, ObjectiveKind
from kbp_core.errors import InputError
from kbp_core.geometry.grid import FloatArray, IntArray
from kbp_core.jit import kernel

OVERDOSE_KINDS = ("SquaredOverdosing", "MaxDVH")  # voxels below the objective's dose contribute 0
NEGLIGIBLE_COST = 1e-9  # a value at which all objectives count as met


def check_objective(objective: Objective) -> None:
    """Raise `InputError` if the kind, penalty, dose or volume of `objective` is invalid."""
    name = f"The {objective.kind} objective on {objective.role}"
    if objective.kind not in get_args(ObjectiveKind):
        raise InputError(f"{name} has an unknown kind: expected one of {', '.join(get_args(ObjectiveKind))}.")
    if not (0 <= objective.penalty < math.inf and 0 <= objective.dose_gy < math.inf):
        raise InputError(
            f"{name} has penalty {objective.penalty} and dose_gy {objective.dose_gy}: "
            "both must be finite and 0 or more."
        )
    if objective.kind == "MeanDose" and objective.dose_gy:
        raise InputError(f"{name} has a reference dose, for which matRad's gradient is wrong. Set it to 0.")
    if objective.kind.endswith("DVH") and not (
        objective.volume_pct is not None and 0 <= objective.volume_pct <= 100
    ):
        raise InputError(f"{name} needs a volume_pct from 0 to 100, not {objective.volume_pct}.")


@dataclass(frozen=True, eq=False)
class SquaredTerm:
    """A squared objective on a structure of `voxel_count` voxels, of which those at `indices` are evaluated."""

    objective: Objective
    indices: IntArray
    voxel_count: int
    fractions: int

    @property
    def weight(self) -> float:
        """The coefficient of one voxel's squared whole-course deviation."""
        return self.objective.penalty / (self.voxel_count * self.fractions**2)

    def accumulate(self, dose_gy: FloatArray, dose_gradient: FloatArray) -> float:
        """Return the value at `dose_gy` (voxels,), and add its gradient to `dose_gradient`."""
        kind, reference_gy = self.objective.kind, float(self.objective.dose_gy)
        low_gy = reference_gy if kind in OVERDOSE_KINDS else -math.inf
        high_gy = reference_gy if kind in ("SquaredUnderdosing", "MinDVH") else math.inf
        if self.objective.volume_pct is not None and kind.endswith("DVH"):
            rank = max(1, math.ceil(self.objective.volume_pct / 100 * self.voxel_count))
            voxel_gy = dose_gy[self.indices]
            voxel_gy = voxel_gy[voxel_gy > low_gy]
            if rank > len(voxel_gy):  # the dose at that volume is below the limit
                return 0.0
            at_volume_gy = float(np.partition(voxel_gy, -rank)[-rank])
            low_gy, high_gy = (low_gy, at_volume_gy) if kind == "MaxDVH" else (at_volume_gy, high_gy)
        return _accumulate_squares(
            dose_gy, self.indices, reference_gy, low_gy, high_gy, self.weight, dose_gradient
        )


@dataclass(frozen=True, eq=False)
class Cost:
    """A sum of objectives. Called with a fluence, it returns the value and the gradient."""

    operator: DoseOperator
    terms: Sequence[SquaredTerm]
    linear: FloatArray  # the sum of the mean-dose objectives, which needs no voxels
    correction_gy: FloatArray | None = None  # added to the dose at the operator's voxels

    def __call__(self, fluence: FloatArray) -> tuple[float, FloatArray]:
        dose_gy = self.operator.forward(fluence)
        if self.correction_gy is not None:
            dose_gy = dose_gy + self.correction_gy
        value, dose_gradient = self.evaluate_dose(fluence, dose_gy)
        return value, self.operator.adjoint(dose_gradient) + self.linear

    def evaluate_dose(self, fluence: FloatArray, dose_gy: FloatArray) -> tuple[float, FloatArray]:
        """Return the value and the squared terms' dose gradient, given `dose_gy` at the operator's voxels."""
        dose_gradient = np.zeros_like(dose_gy)
        return sum(term.accumulate(dose_gy, dose_gradient) for term in self.terms) + float(
            self.linear @ fluence
        ), dose_gradient


@kernel()
def _accumulate_squares(
    dose_gy: FloatArray,
    indices: IntArray,
    reference_gy: float,
    low_gy: float,
    high_gy: float,
    weight: float,
    dose_gradient: FloatArray,
) -> float:
    total = 0.0
    for n in range(len(indices)):
        index = np.uint64(indices[n])
        deviation = (dose_gy[index] - reference_gy) * (
            (dose_gy[index] >= low_gy) & (dose_gy[index] <= high_gy)
        )
        total += deviation * deviation
        dose_gradient[index] += 2 * weight * deviation
    return weight * total
