"""A protocol's terms and limits as one patient's linear problem."""

from dataclasses import replace

import numpy as np

from kbp_core.diagnostics import Diagnostic
from kbp_core.domain.dose import Engine, InfluenceMatrix
from kbp_core.domain.objectives import Objective
from kbp_core.domain.setup import Setup
from kbp_core.errors import InputError
from kbp_core.geometry.grid import IntArray
from kbp_core.geometry.sampling import subsample_voxels
from kbp_core.optimize import lp
from kbp_core.optimize.lp.rows import TargetBeamletInfluence
from kbp_core.progress import Progress, ignore_progress
from kbp_core.protocols.patient import Patient
from kbp_core.protocols.schema import Protocol
from kbp_core.sites.registry import get_site

MAX_SAMPLED_VOXELS = 1000  # for each mean term, where many problems are solved
_APPROXIMATE_TOLERANCE = 1e-3  # the relative duality gap of a subsampled problem with underdose terms


def build_linear_problem(
    patient: Patient, setup: Setup, influence: InfluenceMatrix, *, sample: int | None = None
) -> lp.LinearProblem:
    """Build the problem on the dose grid of `setup`. `sample` is the maximum voxel count of each mean term.

    Underdose terms make a problem far larger, so `sample` then also applies to the limits, and loosens the
    solver's tolerance.
    """
    protocol, scale = patient.protocol, patient.dose_scale
    full_setup = replace(setup, structures=patient.structures)  # a term of zero weight has no objective
    underdose_roles = protocol.traded_targets
    is_approximate = bool(sample and underdose_roles)
    open_field_gy = (
        influence.dose(np.ones(influence.beamlet_count)).values.ravel() if underdose_roles else np.empty(0)
    )

    def select_voxels(role: str, max_count: int | None) -> IntArray:
        voxels = full_setup.voxels(role) if role in patient.structures else np.empty(0, int)
        # Engines give some skin voxels no dose, and their underdose would dominate the term.
        return subsample_voxels(
            voxels[open_field_gy[voxels] > 0] if role in underdose_roles else voxels, max_count
        )

    terms = [
        lp.Term(
            name,
            select_voxels(term.role, None if term.kind == "max" else sample),
            term.kind,
            term.threshold_gy * scale,
        )
        for name, term in protocol.solver.terms.items()
    ]
    limits = [
        lp.Limit(
            limit.role,
            select_voxels(limit.role, sample if is_approximate else None),
            limit.min_gy and (limit.min_gy + protocol.solver.limit_margin_gy) * scale,
            limit.max_gy and patient.get_max_dose_gy(limit) - protocol.solver.limit_margin_gy * scale,
        )
        for limit in protocol.solver.limits
    ]
    tolerance = _APPROXIMATE_TOLERANCE if is_approximate else 0
    return lp.LinearProblem(
        influence, terms, limits, fluence_cap=protocol.solver.fluence_cap, tolerance=tolerance
    )


def build_weights_problem(
    patient: Patient, engine: Engine, *, sample: int | None = None, progress: Progress = ignore_progress
) -> tuple[Setup, InfluenceMatrix, lp.LinearProblem]:
    """Build the problem with the protocol's beams, which can be solved for any weights."""
    protocol, site = patient.protocol, get_site(patient.protocol)
    check_terms(protocol)
    equal_weights = dict.fromkeys(protocol.solver.terms, 1 / len(protocol.solver.terms))
    # Objectives only select the beamlets here, so the helper structures of term objectives are not derived.
    target_objectives = tuple(
        Objective(role, "SquaredDeviation", 1, 0)
        for role in protocol.prescription.target_doses_gy
        if role in patient.structures
    )
    objectives = (
        site.build_objectives(patient, equal_weights) if protocol.solver.objectives else target_objectives
    )
    setup = patient.build_setup(site.get_gantry_angles_deg(patient, equal_weights), objectives)
    influence = engine.influence(setup, progress)
    if sample and protocol.traded_targets:
        target_voxels = [subsample_voxels(setup.voxels(role), sample) for role in setup.targets]
        influence = TargetBeamletInfluence(influence, np.concatenate(target_voxels))
    return setup, influence, build_linear_problem(patient, setup, influence, sample=sample)


def check_terms(protocol: Protocol) -> None:
    """Raise `InputError` unless `protocol` has at least two weighted terms."""
    if len(protocol.solver.terms) < 2:
        raise InputError(
            f"The {protocol.site} protocol has no weighted terms, so there are no weights to find."
        )


def diagnose_relaxation(result: lp.ForwardResult | lp.InverseResult) -> tuple[Diagnostic, ...]:
    """Return a review reason for each limit that the solver relaxed."""
    return tuple(
        Diagnostic(
            "limit_relaxed",
            "review",
            f"These beams cannot meet the limits, so the {role}'s {bound} was relaxed by {amount_gy:.2f} Gy.",
        )
        for role, relaxation in result.relaxation.items()
        for bound, amount_gy in (("minimum", relaxation.min_gy), ("maximum", relaxation.max_gy))
        if amount_gy
    )
