"""The simulated planners' optimiser: gEUD cost functions for organs, and quadratic penalties for dose bounds.

It shares no objective for an organ with the linear program or with planning to goals, so that a model cannot
reproduce a simulated plan merely by using the same formula.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from kbp_core.domain.dose import DoseInfluence
from kbp_core.domain.objectives import Objective
from kbp_core.domain.setup import Setup
from kbp_core.geometry.grid import FloatArray, IntArray
from kbp_core.geometry.sampling import subsample_voxels
from kbp_core.optimize.lbfgsb import minimize_in_bounds
from kbp_core.protocols.patient import Patient

_RESPONSE_POWER = 3  # the cost is convex in the gEUD, so the hotter organ gets the larger gradient
_MIN_FIELD_DOSE_RATIO = 0.04  # of the target's dose: voxels below it are outside every field
_SAMPLE_COUNT = 2500
_WEIGHT_LOG_SD = 0.3


@dataclass(frozen=True)
class DosePenalty:
    """`weight` times the mean squared dose, in Gy², above `dose_gy`, or below it if `is_lower`."""

    role: str
    dose_gy: float
    weight: float
    is_lower: bool = False

    def evaluate(self, dose_gy: FloatArray, voxel_fraction: float) -> tuple[float, FloatArray]:
        """Return the value and its gradient. Each of `dose_gy` stands for `voxel_fraction` of the structure."""
        violation_gy = (np.minimum if self.is_lower else np.maximum)(dose_gy - self.dose_gy, 0)
        factor = self.weight * voxel_fraction
        return factor * float(violation_gy @ violation_gy), 2 * factor * violation_gy


@dataclass(frozen=True)
class GeudCost:
    """`weight` times (gEUD / `reference_gy`)³. An `exponent` of 1 acts on low doses, and a large one on high doses."""

    role: str
    exponent: float
    reference_gy: float
    weight: float

    def evaluate(self, dose_gy: FloatArray, voxel_fraction: float) -> tuple[float, FloatArray]:
        """Return the value and its gradient. Each of `dose_gy` stands for `voxel_fraction` of the structure."""
        ratios = np.maximum(dose_gy / self.reference_gy, 1e-6)
        powers = ratios ** (self.exponent - 1)
        moment = voxel_fraction * float(powers @ ratios)
        value = self.weight * moment ** (_RESPONSE_POWER / self.exponent)
        return value, _RESPONSE_POWER * value * voxel_fraction / (moment * self.reference_gy) * powers


CostTerm = DosePenalty | GeudCost


def personalize_weights(terms: Iterable[GeudCost], rng: np.random.Generator) -> list[GeudCost]:
    """Multiply each weight by a log-normal factor, which stands for one planner's judgement on one day."""
    return [replace(term, weight=term.weight * float(rng.lognormal(0, _WEIGHT_LOG_SD))) for term in terms]


def build_setup(patient: Patient, gantry_deg: Sequence[float], terms: Iterable[CostTerm]) -> Setup:
    """Build an engine's input that has the structures of `terms`. Its objectives only name them."""
    roles = dict.fromkeys(term.role for term in terms)
    return patient.build_setup(gantry_deg, [Objective(role, "SquaredDeviation", 1, 0) for role in roles])


class FluenceOptimizer:
    """Minimises sums of cost terms on a sample of the voxels that the beams of `influence` reach."""

    def __init__(
        self, influence: DoseInfluence, terms: Sequence[CostTerm], draft: FloatArray | None = None
    ) -> None:
        """Voxels are chosen by the dose of the fluence `draft`, or of open fields."""
        self._influence, setup = influence, influence.setup
        fluence = np.ones(influence.beamlet_count) if draft is None else draft
        dose_gy = influence.dose(fluence).values.ravel()
        target_gy = dose_gy[setup.voxels(setup.targets[0])].mean()
        self._weight_scale = fluence.mean() * setup.prescription.dose_gy / target_gy
        geud_roles = {term.role for term in terms if isinstance(term, GeudCost)}
        samples: dict[str, IntArray] = {}
        self._voxel_fractions: dict[str, float] = {}
        for role in dict.fromkeys(term.role for term in terms if term.role in setup.structures):
            voxels = setup.voxels(role)
            if not len(reached := voxels[dose_gy[voxels] > _MIN_FIELD_DOSE_RATIO * target_gy]):
                continue
            if role in geud_roles:
                samples[role] = subsample_voxels(reached, _SAMPLE_COUNT)
                self._voxel_fractions[role] = len(reached) / len(samples[role]) / len(voxels)
            else:  # a bound acts on the hottest voxels, and on streaks wherever they form
                is_target = role in setup.targets
                hottest = voxels if is_target else reached[np.argsort(dose_gy[reached])[-_SAMPLE_COUNT:]]
                samples[role] = np.union1d(hottest, subsample_voxels(reached, _SAMPLE_COUNT))
                self._voxel_fractions[role] = 1 / len(voxels)
        self._voxels = np.unique(np.concatenate(list(samples.values())))
        self._indices = {role: np.searchsorted(self._voxels, sample) for role, sample in samples.items()}

    def minimize(
        self,
        terms: Sequence[CostTerm],
        iteration_count: int,
        *,
        start: FloatArray | None = None,
        beams: Sequence[int] | None = None,
    ) -> tuple[FloatArray, float]:
        """Return the fluence and its cost after `iteration_count` iterations. Only `beams` get fluence, if given."""
        influence, terms = self._influence, [term for term in terms if term.role in self._indices]
        operator, scale = influence.operator(self._voxels, beams=beams), self._weight_scale
        is_free = np.isin(influence.beamlet_beams, influence.beamlet_beams if beams is None else beams)
        fluence = is_free * (scale if start is None else start)

        def evaluate(variables: FloatArray) -> tuple[float, FloatArray]:
            fluence[is_free] = scale * variables
            dose_gy, total = operator.forward(fluence).astype(float), 0.0
            dose_gradient = np.zeros_like(dose_gy)
            for term in terms:
                indices = self._indices[term.role]
                value, gradient = term.evaluate(dose_gy[indices], self._voxel_fractions[term.role])
                total += value
                dose_gradient[indices] += gradient
            return total, scale * operator.adjoint(dose_gradient)[is_free].astype(float)

        bounds = np.tile([0, np.inf], (int(is_free.sum()), 1))
        optimum = minimize_in_bounds(evaluate, fluence[is_free] / scale, bounds, iteration_count)
        value = evaluate(optimum)[0]
        fluence[is_free] = scale * optimum
        return fluence, value
