"""The reversed order: predict DVHs first, then find the weights under which they are closest to optimal."""

from collections.abc import Mapping

import numpy as np

from kbp_core.domain.dose import Engine
from kbp_core.errors import InputError
from kbp_core.learn.dvh_intervals import DvhPredictionInterval
from kbp_core.planning.invert import Inversion, invert_term_values
from kbp_core.planning.linear_problem import MAX_SAMPLED_VOXELS, build_weights_problem
from kbp_core.protocols.patient import Patient
from kbp_core.sites.generic.objectives import PREDICTED_METRICS

_VOLUMES_PCT = np.linspace(0, 100, 2001)


def invert_dvh_intervals(
    patient: Patient, intervals: Mapping[str, DvhPredictionInterval], engine: Engine
) -> Inversion:
    """Find the weights that explain the predicted DVHs. Each term depends only on its structure's DVH."""
    _, _, problem = build_weights_problem(patient, engine, sample=MAX_SAMPLED_VOXELS)
    values_gy = {}
    for term in problem.terms:
        role = patient.protocol.solver.terms[term.name].role
        if not len(term.voxels):
            values_gy[term.name] = 0.0
        elif role in intervals:
            interval = intervals[role]
            values_gy[term.name] = term.evaluate(
                np.interp(-_VOLUMES_PCT, -interval.volume_pct, interval.dose_gy)
            )
        else:
            raise InputError(
                f"{patient.case.label}: the model predicts no DVH for the {role}, which the reversed order needs. "
                f'Train on more cases that have one, or leave it out with `mapping={{"{role}": ""}}`.'
            )
    return invert_term_values(patient, problem, values_gy)


def extract_predicted_metrics(
    patient: Patient, intervals: Mapping[str, DvhPredictionInterval]
) -> dict[str, float]:
    """Return the predicted organ metrics that objectives can refer to, with keys such as "cord.mean_gy"."""
    return {
        f"{role}.{metric}": interval.dvh.metric(metric)
        for role, interval in intervals.items()
        if role not in patient.protocol.prescription.target_doses_gy
        for metric in PREDICTED_METRICS
    }
