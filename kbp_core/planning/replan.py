"""Repeated solution of one patient's linear problem, with the dose sampled at fixed points."""

from collections.abc import Iterable, Mapping

import numpy as np

from kbp_core.diagnostics import Diagnostic
from kbp_core.domain.dose import Engine
from kbp_core.errors import InputError
from kbp_core.geometry.grid import FloatArray, Grid, Image, Mask
from kbp_core.planning.linear_problem import MAX_SAMPLED_VOXELS, build_weights_problem, diagnose_relaxation
from kbp_core.progress import Progress, ignore_progress
from kbp_core.protocols.patient import Patient

_METRIC_DOSES_GY = (54.3, 70.0)  # the paper's, at the protocol's prescription
_POINT_COUNT = 20_000  # in each structure

Doses = dict[str, FloatArray]
"""By role, the dose in Gy at evenly spaced points. It is linear in the fluence."""


class Replanner:
    """Solves the linear problem for any weights, and samples the dose in those `roles` that the patient has."""

    def __init__(
        self, patient: Patient, engine: Engine, roles: Iterable[str], progress: Progress = ignore_progress
    ) -> None:
        self.patient = patient
        self.diagnostics: tuple[Diagnostic, ...] = ()  # of the last `solve`
        _, self._influence, self.problem = build_weights_problem(
            patient, engine, sample=MAX_SAMPLED_VOXELS, progress=progress
        )
        self._points: dict[str, tuple[Grid, Mask]] = {}
        for role in roles:
            if role in patient.structures and (shape := patient.get_shape(role)):
                step_mm = float(np.cbrt(1000 * shape.volume_cc / _POINT_COUNT))
                grid = Grid.from_bounds(shape.low_mm + step_mm / 2, shape.high_mm, step_mm)
                self._points[role] = grid, shape.rasterize(grid)

    def compute_dose(self, fluence: FloatArray) -> Image:
        """Compute the dose of `fluence` on the whole grid."""
        return self._influence.dose(fluence)

    def sample_doses(self, dose: Image) -> Doses:
        """Sample `dose` at each structure's points."""
        return {role: dose.resample(grid).values[mask] for role, (grid, mask) in self._points.items()}

    def solve(self, weights: Mapping[str, float]) -> Doses:
        result = self.problem.forward(weights)
        self.diagnostics = diagnose_relaxation(result)
        return self.sample_doses(result.dose or self.compute_dose(result.fluence))


def scale_metric_doses_gy(dose_scale: float) -> tuple[float, ...]:
    """Return the doses of the paper's two volume metrics, scaled with the prescription and rounded to 0.1 Gy."""
    return tuple(round(dose_gy * dose_scale, 1) for dose_gy in _METRIC_DOSES_GY)


def compute_volume_metrics(doses: Doses, organs: Iterable[str], dose_scale: float) -> dict[str, float]:
    """Return each organ's volume at `scale_metric_doses_gy`. A key such as "rectum.v70_pct" names its dose."""
    return {
        f"{role}.v{level_gy:g}_pct": 100 * float(np.mean(doses[role] >= level_gy))
        for role in organs
        for level_gy in scale_metric_doses_gy(dose_scale)
    }


def get_leading_organs(patient: Patient) -> list[str]:
    """Return the roles of the protocol's first two terms, which define the main trade-off."""
    protocol = patient.protocol
    organs = [term.role for term in protocol.solver.terms.values()][:2]
    if (
        len({*organs} - {*protocol.prescription.target_doses_gy}) < 2
        or not {*organs} <= patient.structures.keys()
    ):
        raise InputError(
            f"A trade-off is between the organs of a protocol's first two terms, but in the {protocol.site} protocol "
            "these are not two organs of this case. Compare plans with different `weights` instead."
        )
    return organs
