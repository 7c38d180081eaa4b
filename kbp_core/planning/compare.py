"""Comparison of two plans, after verifying by their anatomy that they are of one patient."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from kbp_core.diagnostics import Diagnostic
from kbp_core.domain.case import Structure
from kbp_core.domain.roles import TARGET_ROLES, format_role
from kbp_core.errors import InputError
from kbp_core.evaluation.comparison import DVH_VOLUMES_PCT, PlanComparison, PlanSummary, summarize_comparisons
from kbp_core.evaluation.scorecard import Scorecard
from kbp_core.planning.plan import Plan
from kbp_core.planning.score import MAX_OUTSIDE_PCT
from kbp_core.planning.serialization import serialize_diagnostics
from kbp_core.protocols.matching import list_known_roles
from kbp_core.protocols.patient import Patient

Anatomy = Mapping[str, Sequence[float]]
"""By role: the volume in cc, and the centre (x, y, z) in mm."""

# They cover a change of file format or grid.
_VOLUME_TOLERANCE, _POSITION_TOLERANCE_MM = 0.06, 2.0
_MIN_MATCHING_FRACTION = 2 / 3  # of the shared roles, so that an edited contour does not make another patient
_STANDARD_METRICS = ("mean_gy", "d95_gy", "d2_gy")


@dataclass(frozen=True, eq=False)
class ComparisonResult:
    """The result of comparing two plans, or two sets of plans.

    Attributes
    ----------
    names
        Of the first and the second source.
    comparisons
        By case name. Two plans have one, whose name is empty.
    unpaired_cases
        The cases that only one cohort has a plan for.
    """

    names: tuple[str, str]
    comparisons: Mapping[str, PlanComparison]
    is_cohort: bool
    diagnostics: tuple[Diagnostic, ...] = ()
    unpaired_cases: tuple[str, ...] = ()

    @cached_property
    def summary(self) -> dict[str, Any]:
        """The paired statistics."""
        return summarize_comparisons(list(self.comparisons.values()))

    def as_json(self) -> dict[str, Any]:
        """Serialise as `kbp compare` prints it."""
        plans = [{"case": name, **comparison.as_json()} for name, comparison in self.comparisons.items()]
        content = (
            self.comparisons[""].as_json()
            if not self.is_cohort
            else {**self.summary, "plans": plans, "unpaired": list(self.unpaired_cases)}
        )
        return {
            "first": self.names[0],
            "second": self.names[1],
            **content,
            **serialize_diagnostics(self.diagnostics),
        }


def compare_plans(first: Plan, second: Plan) -> PlanComparison:
    """Compare two plans of one patient. For a case's own dose, use `PlanComparison` and `summarize_scorecard`.

    Parameters
    ----------
    first, second
        The plans. Differences are `second` minus `first`.

    Returns
    -------
    PlanComparison
        Their paired goals, metrics, DVHs and monitor units.

    Raises
    ------
    InputError
        If the plans are of different patients.
    """
    require_same_patient(*(describe_anatomy(plan.patient.contoured_structures) for plan in (first, second)))
    return PlanComparison(summarize_plan(first), summarize_plan(second))


def summarize_plan(plan: Plan) -> PlanSummary:
    """Summarise `plan`, with its monitor units if it is deliverable."""
    return summarize_scorecard(plan.patient, plan.scorecard, plan.delivery.mu if plan.delivery else None)


def summarize_scorecard(
    patient: Patient, scorecard: Scorecard, monitor_units: float | None = None
) -> PlanSummary:
    """Summarise `scorecard`. Each whole structure also gets its mean dose, D95 and D2."""
    dvhs = {role: scorecard.dvhs[role] for role in list_whole_roles(patient, scorecard)}
    metrics = {
        role: {name: dvhs[role].metric(name) for name in _STANDARD_METRICS if role in dvhs}
        | {name: float(value) for name, value in values.items()}
        for role, values in scorecard.metrics.items()
    }
    curves = {
        role: np.interp(-DVH_VOLUMES_PCT, -dvh.volume_pct, dvh.dose_gy).round(3).tolist()
        for role, dvh in dvhs.items()
    }
    return PlanSummary([goal.as_json() for goal in scorecard.goals], metrics, curves, monitor_units)


def list_whole_roles(patient: Patient, scorecard: Scorecard) -> list[str]:
    """List the roles of `scorecard` that neither the scan nor the dose grid truncates."""
    return [
        role
        for role, dvh in scorecard.dvhs.items()
        if role not in patient.truncated_roles and dvh.outside_pct <= MAX_OUTSIDE_PCT
    ]


def list_organ_roles(patient: Patient) -> list[str]:
    """List the roles of the organs at risk: not targets, the body, or planning structures such as rings."""
    other_roles = {"body", *TARGET_ROLES, *patient.target_doses_gy, *patient.protocol.structures.targets}
    anatomical_roles = {*patient.contoured_structures, *list_known_roles()} - other_roles
    return [role for role in patient.structures if role in anatomical_roles]


def describe_anatomy(structures: Mapping[str, Structure]) -> Anatomy:
    """Return the volume and centre of each non-empty structure, by role."""
    return {
        role: [round(float(value), 3) for value in (s.shape.volume_cc, *s.shape.centre_mm)]
        for role, s in structures.items()
        if s.shape and s.shape.volume_cc > 0.001
    }


def require_same_patient(first: Anatomy, second: Anatomy) -> list[str]:
    """Verify that two anatomies are one patient's, on one scan. The origin of their coordinates may differ.

    Returns
    -------
    list[str]
        The roles whose contours differ nevertheless.

    Raises
    ------
    InputError
        If fewer than two roles are shared, or over a third of them differ.
    """
    roles = [role for role in first if role in second]
    if len(roles) < 2:
        raise InputError(
            "The plans share fewer than two matched structures, so they cannot be verified as one patient's."
        )
    first_rows, second_rows = (np.array([anatomy[role] for role in roles]) for anatomy in (first, second))
    shifts_mm = second_rows[:, 1:] - first_rows[:, 1:]
    distances_mm = np.linalg.norm(shifts_mm - np.median(shifts_mm, axis=0), axis=1)
    volume_errors = np.abs(np.log(second_rows[:, 0] / first_rows[:, 0]))
    differs = (volume_errors > _VOLUME_TOLERANCE) | (distances_mm > _POSITION_TOLERANCE_MM)
    if (~differs).sum() < _MIN_MATCHING_FRACTION * len(roles):
        details = [
            f"{format_role(roles[i])} has {first_rows[i, 0]:.1f} and {second_rows[i, 0]:.1f} cc, "
            f"{distances_mm[i]:.0f} mm apart"
            for i in np.flatnonzero(differs)[:3]
        ]
        raise InputError(f"The plans are of different patients, or of different scans: {'; '.join(details)}.")
    return [roles[i] for i in np.flatnonzero(differs)]
