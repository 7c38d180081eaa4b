"""The DVH model's input features and prediction intervals for one patient."""

import numpy as np

from kbp_core.diagnostics import Diagnostic
from kbp_core.errors import InputError
from kbp_core.geometry.grid import FloatArray
from kbp_core.learn.dvh_features import (
    FEATURE_VERSION,
    PREDICTION_POINT_COUNT,
    AnatomyFeatures,
    compute_anatomy_features,
)
from kbp_core.learn.dvh_features_v1 import compute_v1_anatomy_features
from kbp_core.learn.dvh_intervals import DvhPredictionInterval
from kbp_core.learn.dvh_model import DvhLayout, DvhModel
from kbp_core.protocols.patient import Patient
from kbp_core.sites.registry import get_site
from kbp_core.sites.site import PredictedValues

_MAX_BEAM_COUNT = 12
_LEVEL_TOLERANCE = 0.05  # of the prescription


def describe_target_mismatch(patient: Patient, layout: DvhLayout) -> str:
    """Describe a target of `patient` that the DVH model would ignore or take at another dose, or return ""."""
    for role, dose_gy in patient.target_doses_gy.items():
        name, level = patient.structures[role].name, dose_gy / patient.prescription.dose_gy
        if role not in layout.levels:
            return f"its training plans had no target like '{name}'"
        if abs(level - layout.levels[role]) > _LEVEL_TOLERANCE:
            return (
                f"'{name}' gets {100 * level:.0f} % of the prescription, "
                f"and got {100 * layout.levels[role]:.0f} % in its training plans"
            )
    return ""


def extract_anatomy_features(
    patient: Patient,
    layout: DvhLayout,
    values: PredictedValues,
    *,
    version: int = FEATURE_VERSION,
    point_count: int = PREDICTION_POINT_COUNT,
) -> tuple[AnatomyFeatures, FloatArray]:
    """Compute the features of the structures in `layout`, with the beams that the site derives from `values`."""
    body, ct = patient.get_shape("body"), patient.case.ct
    shapes = {
        role: shape
        for role in layout.roles
        if role in patient.structures and (shape := patient.get_shape(role)) and shape.volume_cc > 0
    }
    if shapes.keys().isdisjoint(layout.levels):
        raise InputError(
            f"{patient.case.label}: it has none of the targets that DVHs are predicted from: "
            f"{', '.join(layout.levels)}. "
            'Choose one with `mapping={"ROLE": "NAME"}`.'
        )
    angles_deg = get_site(patient.protocol).get_gantry_angles_deg(patient, values)
    beam_indices = (
        np.linspace(0, len(angles_deg) - 1, min(len(angles_deg), _MAX_BEAM_COUNT)).round().astype(int)
    )
    gantry_deg = [angles_deg[index] for index in beam_indices]
    if version == 1:
        return compute_v1_anatomy_features(
            shapes,
            body,
            ct.grid if ct else None,
            roles=layout.roles,
            levels=layout.levels,
            gantry_deg=gantry_deg,
        )
    return compute_anatomy_features(
        shapes, body, roles=layout.roles, levels=layout.levels, gantry_deg=gantry_deg, point_count=point_count
    )


def predict_dvh_intervals(
    patient: Patient, model: DvhModel, values: PredictedValues
) -> dict[str, DvhPredictionInterval]:
    """Predict each role's DVH at the patient's prescription. The result is empty for other targets than the model's."""
    if describe_target_mismatch(patient, model.layout):
        return {}
    return model.predict_intervals(
        extract_anatomy_features(patient, model.layout, values, version=model.version)[0],
        patient.prescription.dose_gy,
    )


def diagnose_dvh_model(model: DvhModel | None) -> list[Diagnostic]:
    """Return a note if the DVHs that `model` predicts depend on how a case is stored."""
    if model is None or model.version > 1:
        return []
    message = (
        "The model's predicted DVHs depend on the CT's voxel size and on the extent of the body contour, "
        "which can move them by several Gy. Train the model again to remove both features."
    )
    return [Diagnostic("dvh_model_grid_dependent", "note", message)]
