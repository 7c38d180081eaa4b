"""The generic site, which serves any protocol: its model predicts the weights of the protocol's terms."""

from typing import Any

from kbp_core.domain.objectives import Objective
from kbp_core.domain.roles import format_role
from kbp_core.errors import InputError
from kbp_core.protocols.patient import Patient
from kbp_core.sites.generic.features import compute_level_features
from kbp_core.sites.generic.objectives import build_term_objectives
from kbp_core.sites.generic.templates import build_template_objectives
from kbp_core.sites.site import PredictedValues, Quantity, Site


class GenericSite(Site):
    """Overlap features, term weights as values, and the protocol's beams."""

    def compute_features(self, patient: Patient) -> dict[str, float]:
        return compute_level_features(patient)

    def apply_edits(self, values: PredictedValues, edits: PredictedValues) -> dict[str, float]:
        """Set the weights in `edits`, and scale the others so that all sum to 1."""
        if unknown := [name for name in edits if name not in values]:
            raise InputError(f"There is no weight '{unknown[0]}'. Choose from: {', '.join(values)}.")
        unedited_sum = sum(weight for name, weight in values.items() if name not in edits)
        factor = max(1 - sum(edits.values()), 0) / unedited_sum if unedited_sum else 0
        weights = {name: edits.get(name, weight * factor) for name, weight in values.items()}
        total = sum(weights.values())
        if not (min(weights.values()) >= 0 and 0 < total < float("inf")):
            listed = ", ".join(f"{name} = {weight:g}" for name, weight in edits.items())
            raise InputError(f"Invalid weights {listed}: each must be finite and at least 0, and not all 0.")
        return {name: weight / total for name, weight in weights.items()}

    def get_quantity(self, name: str) -> Quantity:
        return Quantity(f"{format_role(name)} weight", "", 3)

    def serialize_values(self, values: PredictedValues) -> dict[str, Any]:
        return {"weights": dict(values)}

    def get_gantry_angles_deg(self, patient: Patient, values: PredictedValues) -> tuple[float, ...]:
        return patient.protocol.beams.gantry_deg

    def build_objectives(self, patient: Patient, values: PredictedValues) -> tuple[Objective, ...]:
        build = build_template_objectives if patient.protocol.solver.objectives else build_term_objectives
        return build(patient, values)
