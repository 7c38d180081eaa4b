"""Simulated prostate planners of two clinics, who share the protocol's goals and differ in how they spare organs.

A planner optimises the clinic's gEUD costs with personal weights. While a goal fails, they raise the weight of the
term that serves it. They see no feature and no model.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from kbp_core.domain.case import Case, PastPlan
from kbp_core.dose.builtin import BuiltinEngine
from kbp_core.evaluation.dvh import compute_dvh
from kbp_core.geometry.grid import Image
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
from kbp_core.simulate.pelvis import create_pelvis_case

CLINIC_PREFERENCES = {
    # Bowel toxicity first: the whole rectal DVH is lowered, through lateral beams that cross the hips.
    "a": (
        GeudCost("rectum", 8, 60, 1.0),
        GeudCost("rectum", 1, 28, 0.6),
        GeudCost("bladder", 8, 62, 0.5),
        GeudCost("bladder", 1, 40, 0.05),
        GeudCost("femur_l", 4, 35, 0.02),
        GeudCost("femur_r", 4, 35, 0.02),
        GeudCost("ring", 4, 62, 0.3),
    ),
    # Urinary toxicity and the hips first, with conformal plans. Only the rectum's high doses count.
    "b": (
        GeudCost("rectum", 8, 60, 1.0),
        GeudCost("rectum", 1, 40, 0.05),
        GeudCost("bladder", 8, 62, 1.0),
        GeudCost("bladder", 1, 30, 0.6),
        GeudCost("femur_l", 2, 15, 0.1),
        GeudCost("femur_r", 2, 15, 0.1),
        GeudCost("ring", 4, 62, 0.6),
    ),
}
# The bound that serves each goal, by (role, metric).
_GOAL_BOUNDS = {
    ("ptv", "d99_gy"): DosePenalty("ptv_padded", 76, 2, is_lower=True),
    ("ptv", "d1cc_gy"): DosePenalty("ptv_padded", 81, 2),
    ("ctv", "d99_gy"): DosePenalty("ctv_padded", 79, 2, is_lower=True),
    ("femur_l", "max_gy"): DosePenalty("femur_l", 46, 0.3),
    ("femur_r", "max_gy"): DosePenalty("femur_r", 46, 0.3),
    ("beyond_ring", "d1cc_gy"): DosePenalty("beyond_ring", 60, 10),
}
_FIXED_BOUNDS = (DosePenalty("ptv_skirt", 70, 1, is_lower=True), DosePenalty("ring", 80, 2))
_MAX_TRIALS, _WEIGHT_STEP = 3, 2.5
_COLD_ITERATIONS, _WARM_ITERATIONS = 300, 120


def simulate_planned_case(seed: int, clinic: str = "a") -> tuple[Case, dict[str, Any]]:
    """Simulate a prostate patient and plan it, with 10 mm beamlets on a 5 mm grid.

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
    protocol = load_bundled_protocol("prostate").replace_resolution(beamlet_mm=10, grid_mm=5)
    patient = Patient.from_case(create_pelvis_case(seed), protocol)
    preferences = personalize_weights(CLINIC_PREFERENCES[clinic], np.random.default_rng([seed, 1]))
    bounds = dict(_GOAL_BOUNDS)
    terms: list[CostTerm] = [*preferences, *_FIXED_BOUNDS, *bounds.values()]
    influence = BuiltinEngine().influence(build_setup(patient, protocol.beams.gantry_deg, terms))
    fluence = None
    for trial_count in range(1, _MAX_TRIALS + 1):
        iteration_count = _COLD_ITERATIONS if trial_count == 1 else _WARM_ITERATIONS
        terms = [*preferences, *_FIXED_BOUNDS, *bounds.values()]
        fluence = FluenceOptimizer(influence, terms, fluence).minimize(terms, iteration_count, start=fluence)[
            0
        ]
        dose = influence.dose(fluence)
        if not (failed_goals := _find_failed_goals(patient, dose)):
            break
        for key in failed_goals & bounds.keys():
            bounds[key] = replace(bounds[key], weight=bounds[key].weight * _WEIGHT_STEP)
        failed_organs = {role for role, _ in failed_goals - bounds.keys()}
        preferences = [  # the organs' goals are on high doses
            replace(term, weight=term.weight * _WEIGHT_STEP)
            if term.role in failed_organs and term.exponent > 1
            else term
            for term in preferences
        ]
    plan = PastPlan(
        fractions=protocol.prescription.fractions,
        prescription_gy=protocol.prescription.dose_gy,
        gantry_deg=protocol.beams.gantry_deg,
        technique="static",
        isocenters_mm=(influence.setup.beams.isocenter_mm,),
    )
    facts = {
        "clinic": clinic,
        "weights": [term.weight for term in preferences],
        "trials": trial_count,
        "failed_goals": sorted(map(".".join, failed_goals)),
    }
    return replace(patient.case, plan=plan, dose=dose), facts


def _find_failed_goals(patient: Patient, dose: Image) -> set[tuple[str, str]]:
    """Return (role, metric) of each goal that `dose` fails."""
    goals = [goal for goal in patient.goals if goal.role in patient.structures]
    curves = {role: compute_dvh(patient.get_shape(role), dose) for role in {goal.role for goal in goals}}
    return {
        (goal.role, goal.metric)
        for goal in goals
        if (curve := curves[goal.role]) and not goal.is_met_by(curve.metric(goal.metric), 1)
    }
