"""Inverse optimisation: the weights under which a past plan is closest to optimal."""

from dataclasses import dataclass, field
from typing import Any

from kbp_core.diagnostics import Diagnostic
from kbp_core.domain.dose import Engine
from kbp_core.geometry.grid import FloatArray
from kbp_core.optimize import lp
from kbp_core.planning.linear_problem import (
    build_weights_problem,
    check_terms,
    diagnose_relaxation,
)
from kbp_core.planning.past_dose import get_validated_past_dose
from kbp_core.progress import Progress, ignore_progress
from kbp_core.protocols.patient import Patient

# Floors on term values, as fractions of the prescription.
_SCATTER_FLOOR, _TARGET_DEVIATION_FLOOR = 0.1, 0.005


@dataclass(frozen=True, eq=False)
class Inversion:
    """The weights that explain a past plan.

    Attributes
    ----------
    gap_ratio
        Below 1, the past plan could have been better. Above 1, these beams cannot reach it.
    past_values_gy
        The value of each term in the past plan.
    fluence
        The optimal fluence for `weights`.
    """

    weights: dict[str, float]
    gap_ratio: float
    past_values_gy: dict[str, float]
    diagnostics: tuple[Diagnostic, ...]
    fluence: FloatArray = field(repr=False)

    @property
    def warnings(self) -> tuple[str, ...]:
        """The messages of `diagnostics`."""
        return tuple(diagnostic.message for diagnostic in self.diagnostics)

    def as_json(self) -> dict[str, Any]:
        """Serialise as `kbp invert` prints it."""
        return {
            "weights": self.weights,
            "gap_ratio": self.gap_ratio,
            "past_values_gy": self.past_values_gy,
            "warnings": list(self.warnings),
            "diagnostics": [diagnostic.as_json() for diagnostic in self.diagnostics],
        }


def invert(
    patient: Patient, engine: Engine, *, sample: int | None = None, progress: Progress = ignore_progress
) -> Inversion:
    """Find the weights under which the case's dose is closest to optimal, with the protocol's beams.

    Parameters
    ----------
    patient
        A case with a dose, matched to a protocol.
    engine
        The dose engine.
    sample
        The maximum voxel count of each mean term; by default all voxels.
    progress
        Called at each stage. It may raise to cancel.

    Returns
    -------
    Inversion
        The weights, and how well they explain the dose.

    Raises
    ------
    InputError
        If the protocol has no weighted terms, or the dose is missing, incomplete or of another prescription.
    """
    check_terms(patient.protocol)
    dose = get_validated_past_dose(patient, [term.role for term in patient.protocol.solver.terms.values()])
    setup, _, problem = build_weights_problem(patient, engine, sample=sample, progress=progress)
    # Terms are evaluated on the problem's own voxels, so that the discretisation error cancels in each ratio.
    return invert_term_values(patient, problem, problem.values(dose.resample(setup.dose_grid)), progress)


def invert_term_values(
    patient: Patient,
    problem: lp.LinearProblem,
    values_gy: dict[str, float],
    progress: Progress = ignore_progress,
) -> Inversion:
    """Find the weights that explain `values_gy`: the value of each term, measured or predicted."""
    # An organ far from the beams gets only scatter, which planners do not trade and engines disagree on.
    # A target's slight under- or overdose depends on the grid, and its ratio would dominate all others.
    protocol = patient.protocol
    floors_gy = {
        term.name: patient.prescription.dose_gy
        * (_TARGET_DEVIATION_FLOOR if term.threshold_gy else _SCATTER_FLOOR)
        for term in problem.terms
        if len(term.voxels)
        and (not term.threshold_gy or protocol.solver.terms[term.name].role in protocol.traded_targets)
    }
    clamped_gy = {name: max(value_gy, floors_gy.get(name, 0)) for name, value_gy in values_gy.items()}
    result = problem.inverse(clamped_gy, progress, floor=protocol.solver.inverse_floor)
    patient_diagnostics = sorted(patient.diagnostics, key=lambda diagnostic: not diagnostic.needs_review)
    diagnostics = (*patient_diagnostics, *diagnose_relaxation(result))
    return Inversion(result.weights, result.gap_ratio, values_gy, diagnostics, result.fluence)
