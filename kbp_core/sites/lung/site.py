"""Lung SBRT: a predicted arc and achievable doses, and the exclusion criteria of the underlying study."""

import math
from typing import Any

import numpy as np

from kbp_core.diagnostics import Diagnostic
from kbp_core.domain import arc_angles
from kbp_core.domain.case import Arc
from kbp_core.domain.coverage import compute_outside_fraction
from kbp_core.domain.position import convert_to_hfs_angle
from kbp_core.domain.roles import format_role
from kbp_core.domain.target_names import is_target_name
from kbp_core.errors import InputError
from kbp_core.evaluation.metrics import get_metric_unit
from kbp_core.geometry.grid import Grid
from kbp_core.geometry.shape import Shape
from kbp_core.learn.lung_predictors import ANGLE_TARGETS, LUNG_DOSE_TARGETS
from kbp_core.protocols.matching import format_mapping
from kbp_core.protocols.patient import Patient
from kbp_core.protocols.schema import Protocol
from kbp_core.sites.generic.site import GenericSite
from kbp_core.sites.lung import arc as arcs
from kbp_core.sites.lung import features as lung_features
from kbp_core.sites.lung.features import SERIAL_ORGANS
from kbp_core.sites.site import PredictedValues, Quantity

MODEL_DOSE_GY = 50.0  # every model's doses are for this prescription, as in the paper
ROLE_BY_MAXIMUM = {f"{role}_max_gy": role for role in SERIAL_ORGANS}

_QUANTITIES = {
    "start_deg": Quantity("Arc start", "°", 1),
    "stop_deg": Quantity("Arc stop", "°", 1),
    "mean_gy": Quantity("Mean lung dose", "Gy", 2),
    "v10_pct": Quantity("Lung V10", "%", 1),
    "v20_pct": Quantity("Lung V20", "%", 1),
    **{name: Quantity(f"{format_role(role)} maximum", "Gy", 1) for name, role in ROLE_BY_MAXIMUM.items()},
}
_MAX_VALUE_BY_UNIT = {"Gy": 150, "%": 100}
_ALTERNATIVE_ROTATIONS_DEG = (-40, -20, 20, 40)
_MIN_COMPONENT_CC = 0.5
_PENCIL_BEAM_NOTE = (
    "matRad's own dose is a pencil beam, which overstates the dose to a target in lung, often by 20 % or more at its "
    "edge. For the right dose, make the plan with matrad-kbp, which uses the collapsed cone, and do not recalculate "
    "it in matRad."
)


class LungSite(GenericSite):
    """Its values are an arc in the machine's degrees, three lung doses, and each serial organ's maximum."""

    def compute_features(self, patient: Patient) -> dict[str, float]:
        return lung_features.compute_lung_features(patient)

    def check_model_scope(
        self, patient: Patient, training_protocol: Protocol | None = None
    ) -> list[Diagnostic]:
        ptv, diagnostics = patient.contoured_structures["ptv"], []
        others = [
            f"'{s.name}'"
            for s in patient.case.structures
            if s is not ptv
            and any(is_target_name(s.name, role) for role in ("ptv", "itv", "gtv"))
            and s.shape
            and _is_separate_target(s.shape, ptv.shape)
        ]
        if others:
            message = (
                f"There are several lung targets: {', '.join(others)} apart from '{ptv.name}'. The model is for one, "
                "and neither the prediction nor the plan allows for dose from another."
            )
            diagnostics.append(Diagnostic("multiple_lung_targets", "review", message))
        if (component_count := _count_components(ptv.shape)) > 1:
            message = (
                f"'{ptv.name}' is in {component_count} separate pieces, so there are several lung targets. "
                f"The model is for one: choose it with {format_mapping('ptv')}."
            )
            diagnostics.append(Diagnostic("target_disconnected", "review", message))
        if single_lung := lung_features.check_both_lungs(patient):
            diagnostics += single_lung
        elif not lung_features.touches_lung(patient):
            message = f"'{ptv.name}' does not touch the lungs. The model is for a tumour in the lung."
            diagnostics.append(Diagnostic("target_outside_lung", "review", message))
        return diagnostics

    def adapt_to_patient(self, patient: Patient, values: PredictedValues) -> dict[str, float]:
        adapted = {
            name: value
            for name, value in values.items()
            if ROLE_BY_MAXIMUM.get(name, "ptv") in patient.contoured_structures
        }
        if "start_deg" in values:
            adapted |= _get_arc_values(arcs.convert_to_machine_arc(_get_arc(values), patient.case.position))
        if (scale := patient.prescription.dose_gy / MODEL_DOSE_GY) != 1:
            adapted |= {name: value * scale for name, value in adapted.items() if name.endswith("_gy")}
            if values.get("v20_pct"):  # the lungs' DVH is close to a power law about these two levels
                factor = (values["v10_pct"] / values["v20_pct"]) ** math.log2(scale)
                adapted |= {name: min(values[name] * factor, 100) for name in ("v10_pct", "v20_pct")}
        return adapted

    def check_values(self, patient: Patient, values: PredictedValues) -> list[Diagnostic]:
        beams_deg, position = self.get_gantry_angles_deg(patient, values), patient.case.position
        arc, contoured = _get_arc(values), patient.contoured_structures
        subtracted_roles = [role for role in ("gtv", "itv") if role in contoured] or ["ptv"]
        subtracted = " and ".join(f"'{contoured[role].name}'" for role in subtracted_roles)
        message = (
            f"matRad has no VMAT, so the arc is planned and pushed as {len(beams_deg)} static beams, "
            f"{arc.span_deg / (len(beams_deg) - 1):.1f}° apart."
        )
        diagnostics = [
            Diagnostic("arc_as_static_beams", "note", message),
            Diagnostic("lung_definition", "note", f"Lung doses are for both lungs minus {subtracted}."),
            Diagnostic("pencil_beam_in_lung", "note", _PENCIL_BEAM_NOTE),
        ]
        if not patient.is_structure_available("body"):
            message = "There is no body contour or CT, so there are no conformity objectives and no collision check."
            diagnostics.append(Diagnostic("body_unavailable", "note", message))
        if position != "HFS":
            message = (
                f"The arc's start and stop are the machine's own angles for a patient lying {position}. "
                f"In matRad the same beams run from {beams_deg[0]:g}° to {beams_deg[-1]:g}°."
            )
            diagnostics.append(Diagnostic("arc_in_machine_angles", "note", message))
        if risk := _describe_collision(patient, arc):
            message = f"{risk} Check the clearance on the machine, or shorten the arc."
            diagnostics.append(Diagnostic("collision_risk", "review", message))
        elif risk := _describe_collision(patient, Arc(180, 180)):
            message = f"{risk} The arc stays clear of that, but a full turn, as for a cone-beam CT, does not."
            diagnostics.append(Diagnostic("collision_risk_outside_arc", "note", message))
        if position not in ("HFS", "FFS"):
            message = (
                f"The model is for supine patients, and this one lies {position}. The arc follows the "
                "patient as far as it can without passing 180°, so it may not be the one that the model would choose."
            )
            diagnostics.append(Diagnostic("position_not_supine", "review", message))
        return diagnostics

    def list_beam_alternatives(self, values: PredictedValues) -> list[dict[str, float]]:
        arc = _get_arc(values)
        rotated_arcs = (
            arc_angles.create_centred_arc(arcs.get_centre_deg(arc) + rotation_deg, arc.span_deg)
            for rotation_deg in _ALTERNATIVE_ROTATIONS_DEG
        )
        return [_get_arc_values(other) for other in dict.fromkeys(rotated_arcs) if other != arc]

    def apply_edits(self, values: PredictedValues, edits: PredictedValues) -> dict[str, float]:
        for name, value in edits.items():
            if name not in values:
                raise InputError(f"There is no value '{name}'. Choose from: {', '.join(values)}.")
            if name in ANGLE_TARGETS and not 0 <= value <= 360:
                raise InputError(f"{name} is {value:g}. Give a gantry angle from 0 to 360°.")
            if (maximum := _MAX_VALUE_BY_UNIT.get(get_metric_unit(name))) and not 0 < value <= maximum:
                raise InputError(f"{name} is {value:g}. Give a number above 0, and at most {maximum}.")
        edited = {
            **values,
            **{name: value % 360 if name in ANGLE_TARGETS else value for name, value in edits.items()},
        }
        start_deg, stop_deg = arc_angles.get_signed_ends_deg(arc := _get_arc(edited))
        if (
            stop_deg - start_deg < arc_angles.MIN_SPAN_DEG
            or max(-start_deg, stop_deg) > arc_angles.GANTRY_LIMIT_DEG
        ):
            raise InputError(
                f"An arc from {arc.start_deg:g}° to {arc.stop_deg:g}° cannot be used. It must run clockwise for at "
                f"least {arc_angles.MIN_SPAN_DEG:g}°, within 181° to 179°: the gantry cannot pass 180°."
            )
        if edited["v20_pct"] > edited["v10_pct"]:
            raise InputError("Lung V20 cannot be above V10. Change v10_pct as well.")
        return edited

    def get_quantity(self, name: str) -> Quantity:
        return _QUANTITIES[name]

    def get_value_metric(self, name: str) -> tuple[str, str] | None:
        if name in ROLE_BY_MAXIMUM:
            return ROLE_BY_MAXIMUM[name], "max_gy"
        return ("lungs", name) if name in LUNG_DOSE_TARGETS else None

    def serialize_values(self, values: PredictedValues) -> dict[str, Any]:
        return {
            "arc": {name: values[name] for name in ANGLE_TARGETS},
            "lung": {name: values[name] for name in LUNG_DOSE_TARGETS},
            "maxima": {name: values[name] for name in ROLE_BY_MAXIMUM if name in values},
        }

    def get_gantry_angles_deg(self, patient: Patient, values: PredictedValues) -> tuple[float, ...]:
        beams = arcs.sample_arc_angles_deg(_get_arc(values), patient.protocol.beams.arc_step_deg or 20)
        return tuple(float(convert_to_hfs_angle(angle, patient.case.position, decimals=1)) for angle in beams)


def _get_arc(values: PredictedValues) -> Arc:
    return Arc(values["start_deg"], values["stop_deg"])


def _get_arc_values(arc: Arc) -> dict[str, float]:
    return {"start_deg": arc.start_deg, "stop_deg": arc.stop_deg}


def _is_separate_target(other: Shape, ptv: Shape) -> bool:
    """Return whether `other` lies mostly outside `ptv`, and is not a wider dose level around it."""
    return min(compute_outside_fraction(other, ptv), compute_outside_fraction(ptv, other)) > 0.5


def _count_components(shape: Shape) -> int:
    """Count the parts of `shape` that are more than about 5 mm apart."""
    from scipy import ndimage

    step_mm = 3.0
    grid = Grid.from_bounds(shape.low_mm, shape.high_mm, step_mm)
    inside = shape.rasterize(grid)
    labels, _ = ndimage.label(ndimage.binary_dilation(inside), np.ones((3, 3, 3)))
    return int(np.sum(np.bincount(labels[inside]) * step_mm**3 / 1000 >= _MIN_COMPONENT_CC))


def _describe_collision(patient: Patient, arc: Arc) -> str:
    """Describe where on `arc` the gantry head is too near the patient or the couch, or return ""."""
    clearance = patient.protocol.machine.clearance
    if clearance is None or not patient.is_structure_available("body"):
        return ""
    angles_deg, body, centre_mm = (
        np.array(arcs.sample_arc_angles_deg(arc, 2)),
        patient.get_shape("body"),
        patient.get_shape("ptv").centre_mm,
    )
    gaps_mm = arcs.compute_clearance_mm(angles_deg, body, centre_mm, patient.case.position, clearance)
    if gaps_mm.min() >= clearance.margin_mm:
        return ""
    offset_mm = abs(centre_mm[0] - (body.low_mm[0] + body.high_mm[0]) / 2)
    return (
        f"With the isocentre {offset_mm:.0f} mm off the midline, the gantry risks a collision with the couch or the "
        f"patient near {angles_deg[gaps_mm.argmin()]:.0f}°."
    )
