"""Stock objectives on the fast dose model, restricted to the voxels that matter."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kbp_core.delivery.fast_dose import FastDoseModel
from kbp_core.domain.objectives import Objective
from kbp_core.domain.setup import Setup
from kbp_core.geometry.grid import FloatArray, IntArray
from kbp_core.geometry.sampling import subsample_voxels
from kbp_core.optimize.stock import Cost
from kbp_core.optimize.stock_screening import restrict_terms, sample_terms
from kbp_core.optimize.stock_terms import SquaredTerm

_MAX_MEAN_VOXELS = 30_000
_DRAFT_FRACTION = 0.25


@dataclass(frozen=True, eq=False)
class ReferenceDose:
    """The reported dose cube of a `fluence` near the one to be optimised."""

    fluence: FloatArray
    dose_gy: FloatArray


class ApertureProblem:
    """Builds costs of fluence maps. `setup` has every structure that an objective may name."""

    def __init__(self, model: FastDoseModel, setup: Setup) -> None:
        self.model, self.setup = model, setup
        self._voxels: dict[str, IntArray] = {}
        self._mean_dose_rows: dict[str, FloatArray] = {}

    def get_voxels(self, role: str) -> IntArray:
        """Return a structure's flat indices into the dose grid."""
        if role not in self._voxels:
            self._voxels[role] = self.setup.voxels(role)
        return self._voxels[role]

    def get_mean_dose_row(self, role: str) -> FloatArray:
        """Return the vector whose product with a fluence is a structure's mean dose in Gy."""
        if role not in self._mean_dose_rows:
            voxels = subsample_voxels(self.get_voxels(role), _MAX_MEAN_VOXELS)
            self._mean_dose_rows[role] = self.model.compute_mean_dose_row(voxels)
        return self._mean_dose_rows[role]

    def build_cost(
        self,
        objectives: Sequence[Objective],
        fluence: FloatArray,
        reference: ReferenceDose | None,
        *,
        margin: float,
        is_draft: bool = False,
    ) -> Cost:
        """Build the sum of `objectives`, for use near `fluence`.

        The dose is exact at `reference`. `sample_terms` chooses the voxels with `margin`, and a draft has a
        quarter of those of each large term.
        """
        prescription = self.setup.prescription
        linear, terms = np.zeros(len(fluence)), []
        for objective in objectives:
            voxels = self.get_voxels(objective.role)
            if objective.penalty and objective.kind == "MeanDose":
                linear += objective.penalty / prescription.fractions * self.get_mean_dose_row(objective.role)
            elif objective.penalty and len(voxels):
                terms.append(SquaredTerm(objective, voxels, len(voxels), prescription.fractions))
        dose_gy = self.estimate_dose(fluence, reference)
        fraction = _DRAFT_FRACTION if is_draft else 1.0
        terms = sample_terms(terms, dose_gy, prescription.dose_gy, margin=margin, max_fraction=fraction)
        voxels, terms = restrict_terms(np.arange(dose_gy.size), terms, [slice(None)] * len(terms))
        operator = self.model.create_operator(voxels)
        correction_gy = None
        if reference:
            correction_gy = reference.dose_gy.ravel()[voxels] - operator.forward(reference.fluence)
        return Cost(operator, terms, linear, correction_gy)

    def estimate_dose(self, fluence: FloatArray, reference: ReferenceDose | None) -> FloatArray:
        """Return the dose cube of `fluence`: that of `reference`, plus the fast model's for the difference."""
        if reference is None:
            return self.model.compute_dose_cube(fluence)
        return np.maximum(reference.dose_gy + self.model.compute_dose_cube(fluence - reference.fluence), 0)

    def evaluate_objectives(self, objectives: Sequence[Objective], dose_gy: FloatArray) -> float:
        """Return matRad's value of `objectives` for the cube `dose_gy`."""
        flat_gy, fractions, value = dose_gy.ravel(), self.setup.prescription.fractions, 0.0
        unused_gradient = np.zeros_like(flat_gy)
        for objective in objectives:
            if len(voxels := self.get_voxels(objective.role)) and objective.kind == "MeanDose":
                value += objective.penalty / fractions * float(flat_gy[voxels].mean())
            elif len(voxels):
                value += SquaredTerm(objective, voxels, len(voxels), fractions).accumulate(
                    flat_gy, unused_gradient
                )
        return value

    def compute_scale_factor(self, fluence: FloatArray, dose_gy: FloatArray) -> float:
        """Return the factor on `fluence` that gives the targets, on average, their mean doses in the cube `dose_gy`."""
        roles = [role for role in self.setup.targets if len(self.get_voxels(role))]
        expected_gy = sum(float(dose_gy.ravel()[self.get_voxels(role)].mean()) for role in roles)
        return expected_gy / sum(float(self.get_mean_dose_row(role) @ fluence) for role in roles)
