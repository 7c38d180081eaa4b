"""A simulated lung planner, whose decisions depend on optimised plans and never on the model's features.

The arc's span is a random personal preference. Its centre is that of the best trial plan, plus a few degrees of
noise. Trials use the pencil beam at a coarse resolution. The plan itself is optimised for the collapsed cone.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from kbp_core.domain.arc_angles import create_centred_arc
from kbp_core.domain.case import Case, PastPlan
from kbp_core.domain.dose import COLLAPSED_CONE
from kbp_core.dose.builtin import BuiltinEngine
from kbp_core.dose.correction import CorrectedInfluence
from kbp_core.dose.registry import create_algorithm
from kbp_core.geometry.grid import FloatArray
from kbp_core.planning.score import normalize_dose
from kbp_core.protocols.loader import load_bundled_protocol
from kbp_core.protocols.patient import Patient
from kbp_core.simulate.optimizer import (
    CostTerm,
    DosePenalty,
    FluenceOptimizer,
    GeudCost,
    build_setup,
    personalize_weights,
)
from kbp_core.simulate.thorax import create_thorax_case
from kbp_core.sites.lung import arc as arcs

CLINIC_PREFERENCES = {
    # Pneumonitis and a steep gradient first. Serial organs are lowered where that costs the lungs little.
    "a": (
        GeudCost("lungs", 1, 4, 0.5),
        GeudCost("ring", 3, 32, 2.0),
        GeudCost("ribs", 10, 30, 0.1),
        GeudCost("cord", 10, 12, 0.05),
        GeudCost("heart", 4, 12, 0.05),
        GeudCost("esophagus", 8, 15, 0.05),
        GeudCost("bronchus", 8, 20, 0.05),
    ),
}
_SPAN_DEG = (220, 260)
_NOISE_DEG = 5.0
_FAN_PROBABILITY = 74 / 125  # as in the paper's cohort
_STEP_DEG = 20
_TUMOUR_DOSE_GY = (58, 66)  # the range of the least dose that planners ask for in the ITV
_BOUNDS = (
    DosePenalty("ptv", 52, 1, is_lower=True),
    DosePenalty("ptv_padded", 46, 1, is_lower=True),
    DosePenalty("ptv", 71, 1),
)
# For a goal's role: its dose in Gy less a margin, and the weight per target volume.
_ORGAN_BOUNDS = {
    "ring": (47, 0.2),
    "cord": (12, 0.3),
    "ribs": (40, 0.1),
    "heart": (49, 1.0),
    "esophagus": (49, 1.0),
    "bronchus": (49, 1.0),
}
_D2CM_MARGIN_GY, _D2CM_WEIGHT = 4.0, 2.0
_TRIAL_ITERATIONS, _DRAFT_ITERATIONS, _FINAL_ITERATIONS = 20, 60, 160


def simulate_planned_case(seed: int, clinic: str = "a") -> tuple[Case, dict[str, Any]]:
    """Simulate a lung patient and plan it, at the lung protocol's resolution.

    Parameters
    ----------
    seed
        Determines the anatomy and the planner.
    clinic
        A key of `CLINIC_PREFERENCES`.

    Returns
    -------
    tuple[Case, dict[str, Any]]
        The case with its plan and dose, and a JSON record of the planner's decisions.
    """
    patient = Patient.from_case(create_thorax_case(seed), load_bundled_protocol("lung"))
    case, facts = simulate_planning(patient, np.random.default_rng([seed, 1]), clinic)
    return case, {"seed": seed, **facts}


def simulate_planning(
    patient: Patient, rng: np.random.Generator, clinic: str = "a"
) -> tuple[Case, dict[str, Any]]:
    """Plan `patient` as one simulated planner would. The dose of an arc is that of its fan of static beams.

    Parameters
    ----------
    patient
        A case, matched to the lung protocol.
    rng
        Determines the planner's personal preferences.
    clinic
        A key of `CLINIC_PREFERENCES`.

    Returns
    -------
    tuple[Case, dict[str, Any]]
        The case with its plan and dose, and a JSON record of the planner's decisions.
    """
    span_deg, noise_deg = rng.uniform(*_SPAN_DEG), rng.normal(0, _NOISE_DEG)
    is_fan, tumour_gy = rng.random() < _FAN_PROBABILITY, rng.uniform(*_TUMOUR_DOSE_GY)
    preferences = personalize_weights(CLINIC_PREFERENCES[clinic], rng)
    terms: list[CostTerm] = [
        *preferences,
        *_create_bounds(patient),
        DosePenalty("itv", tumour_gy, 0.1, is_lower=True),
    ]
    terms = [term for term in terms if term.role in patient.structures]
    centres_deg, costs = _compute_arc_costs(
        patient.replace_resolution(beamlet_mm=10, grid_mm=5), terms, span_deg
    )
    best_deg = _interpolate_minimum_deg(centres_deg, costs)
    arc = create_centred_arc(best_deg + noise_deg, span_deg)
    influence = BuiltinEngine().influence(
        build_setup(patient, arcs.sample_arc_angles_deg(arc, _STEP_DEG), terms)
    )
    algorithm = create_algorithm(COLLAPSED_CONE)
    draft = FluenceOptimizer(influence, terms).minimize(terms, _DRAFT_ITERATIONS)[0]
    optimizer = FluenceOptimizer(CorrectedInfluence(algorithm, influence, draft), terms, draft)
    fluence = optimizer.minimize(terms, _FINAL_ITERATIONS, start=draft)[0]
    dose, normalization = normalize_dose(patient, algorithm.compute_dose(influence, fluence))
    beams = influence.setup.beams
    plan = PastPlan(
        fractions=patient.prescription.fractions,
        prescription_gy=patient.prescription.dose_gy,
        gantry_deg=beams.gantry_deg if is_fan else (),
        arc=arc,
        technique="fan" if is_fan else "arc",
        isocenters_mm=(beams.isocenter_mm,),
    )
    facts = {
        "clinic": clinic,
        "weights": [term.weight for term in preferences],
        "span_deg": span_deg,
        "best_centre_deg": best_deg,
        "noise_deg": noise_deg,
        "centres_deg": centres_deg.tolist(),
        "costs": costs.tolist(),
        "normalization": normalization,
    }
    return replace(patient.case, plan=plan, dose=dose), facts


def _create_bounds(patient: Patient) -> list[DosePenalty]:
    """Return the bounds that serve the protocol's goals. Outside the target, each voxel has a fixed weight."""
    d2cm_pct = next(goal for goal in patient.planning_goals if goal.metric == "d2cm_pct").get_limit(1)
    d2cm_gy = d2cm_pct / 100 * patient.prescription.dose_gy - _D2CM_MARGIN_GY
    target_cc = patient.get_shape("ptv").volume_cc
    limits = _ORGAN_BOUNDS | {"beyond_ring": (d2cm_gy, _D2CM_WEIGHT)}
    return [
        *_BOUNDS,
        *(
            DosePenalty(role, dose_gy, weight * patient.get_shape(role).volume_cc / target_cc)
            for role, (dose_gy, weight) in limits.items()
            if role in patient.structures
        ),
    ]


def _compute_arc_costs(
    patient: Patient, terms: Sequence[CostTerm], span_deg: float
) -> tuple[FloatArray, FloatArray]:
    """Return the signed centre of each fan of about `span_deg`, and the cost of that fan's trial plan."""
    angles_deg = np.arange(-180, 181, _STEP_DEG)
    beam_count = len(angles_deg) - 1
    setup = build_setup(patient, tuple((angles_deg[:-1] % 360).astype(float)), terms)
    optimizer = FluenceOptimizer(BuiltinEngine().influence(setup), terms)
    windows = np.lib.stride_tricks.sliding_window_view(
        np.arange(len(angles_deg)), round(span_deg / _STEP_DEG) + 1
    )
    # All trials start from the same fluence, so that the result does not depend on their order.
    start = optimizer.minimize(terms, _TRIAL_ITERATIONS)[0] * beam_count / windows.shape[1]
    costs = [
        optimizer.minimize(terms, _TRIAL_ITERATIONS, start=start, beams=window % beam_count)[1]
        for window in windows
    ]
    return angles_deg[windows].mean(axis=1), np.array(costs)


def _interpolate_minimum_deg(centres_deg: FloatArray, costs: FloatArray) -> float:
    """Return the centre with the lowest cost, refined by a parabola through its neighbours."""
    k = int(costs.argmin())
    if k in (0, len(costs) - 1):
        return float(centres_deg[k])
    before, minimum, after = costs[k - 1 : k + 2]
    return float(centres_deg[k] + _STEP_DEG * (before - after) / (2 * (before - 2 * minimum + after)))
