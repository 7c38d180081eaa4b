"""Per-case tasks of DVH model training."""

from collections.abc import Mapping

import numpy as np

from kbp_core.domain.case import require_photon_plan
from kbp_core.domain.dose import Engine
from kbp_core.domain.roles import TARGET_ROLES
from kbp_core.evaluation.dvh import compute_dvh
from kbp_core.learn.dataset import JsonObject
from kbp_core.learn.dvh_estimators import PackedArray
from kbp_core.learn.dvh_features import AnatomyFeatures
from kbp_core.learn.dvh_fit import DvhSample
from kbp_core.learn.dvh_intervals import DvhPredictionInterval, interpolate_doses_gy
from kbp_core.learn.dvh_model import CURVE_LENGTH, DvhLayout
from kbp_core.learn.dvh_score import METRICS, compute_voxel_metrics
from kbp_core.planning.dvh_prediction import extract_anatomy_features
from kbp_core.planning.score import MAX_OUTSIDE_PCT, normalize_dose
from kbp_core.protocols.patient import Patient
from kbp_core.protocols.schema import Protocol
from kbp_core.sites.registry import get_site


def create_dvh_layout(protocol: Protocol) -> DvhLayout:
    """Return the layout with every contoured role except the body, and every role that has a term."""
    levels = {
        role: level_gy / protocol.prescription.dose_gy
        for role, level_gy in protocol.prescription.target_doses_gy.items()
    }
    roles = dict.fromkeys(
        [*levels, *protocol.contoured_roles, *(term.role for term in protocol.solver.terms.values())]
    )
    if all(term.role != "body" for term in protocol.solver.terms.values()):
        del roles["body"]
    targets = tuple(role for role in roles if role in (*levels, *protocol.structures.targets, *TARGET_ROLES))
    return DvhLayout(roles=tuple(roles), levels=levels, targets=targets)


def read_dvh_sample(patient: Patient, engine: Engine, arguments: JsonObject) -> JsonObject:
    """Return a case's `DvhSample` as JSON, or an empty object if it has no dose. A `CaseFunction`."""
    from scipy.ndimage import map_coordinates

    if patient.case.dose is None:
        return {}
    require_photon_plan(patient.case)
    values = arguments["values"] and get_site(patient.protocol).adapt_to_patient(patient, arguments["values"])
    anatomy, positions_mm = extract_anatomy_features(
        patient,
        DvhLayout.model_validate(arguments["layout"]),
        values,
        version=arguments["version"],
        point_count=arguments["point_count"],
    )
    dose, dose_gy = normalize_dose(patient, patient.case.dose)[0], patient.prescription.dose_gy
    outputs: dict[str, list[float]] = {}
    for role in anatomy.roles:
        curve = compute_dvh(patient.get_shape(role), dose)
        if curve and curve.outside_pct <= MAX_OUTSIDE_PCT:
            metrics = compute_voxel_metrics(patient.get_shape(role), dose) or {
                name: curve.metric(name) for name in METRICS
            }
            outputs[role] = [*interpolate_doses_gy(curve).tolist(), *metrics.values()]
    indices = [
        np.interp(positions_mm[..., i], axis, np.arange(len(axis)))
        for i, axis in enumerate(dose.grid.axes_mm)
    ]
    doses_gy = map_coordinates(dose.values, indices[::-1], order=1, output=float)
    return {
        "roles": anatomy.roles,
        "points": PackedArray.from_array(anatomy.point_features, "<f2").model_dump(),
        "structures": anatomy.structure_features.tolist(),
        "doses": PackedArray.from_array(doses_gy / dose_gy, "<f2").model_dump(),
        "outputs_gy": outputs,
        "dose_gy": dose_gy,
    }


def deserialize_dvh_sample(content: JsonObject) -> DvhSample:
    """Convert the result of `read_dvh_sample` to a `DvhSample`."""
    roles, missing_row = tuple(content["roles"]), [np.nan] * (CURVE_LENGTH + len(METRICS))
    points, doses = (PackedArray.model_validate(content[key]).array for key in ("points", "doses"))
    outputs = np.array([content["outputs_gy"].get(role, missing_row) for role in roles]) / content["dose_gy"]
    return DvhSample(
        AnatomyFeatures(roles, points, np.array(content["structures"])), doses, outputs, content["dose_gy"]
    )


def invert_predicted_dvhs(patient: Patient, engine: Engine, arguments: JsonObject) -> JsonObject:
    """Return the weights that explain the predicted DVH intervals in `arguments`. A `CaseFunction`."""
    from kbp_core.planning.reverse import invert_dvh_intervals

    intervals: Mapping[str, DvhPredictionInterval] = {
        role: DvhPredictionInterval.from_json(interval) for role, interval in arguments.items()
    }
    return invert_dvh_intervals(patient, intervals, engine).weights
