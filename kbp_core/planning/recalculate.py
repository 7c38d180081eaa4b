"""Recalculation of a DICOM plan's dose, with the physics settings that its export records."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from kbp_core.case.dicom.delivery import read_case_delivery
from kbp_core.case.dicom.exported import read_export_physics
from kbp_core.delivery.dose import delivered_dose
from kbp_core.domain.case import Case
from kbp_core.domain.collimators import are_edges_equal
from kbp_core.domain.delivery import Delivery
from kbp_core.domain.dose import COLLAPSED_CONE, PENCIL_BEAM
from kbp_core.domain.machine_limits import MachineLimits
from kbp_core.domain.objectives import Objective
from kbp_core.domain.position import convert_to_hfs_angle
from kbp_core.domain.prescription import Prescription
from kbp_core.domain.setup import Setup
from kbp_core.dose.machine import read_machine
from kbp_core.errors import InputError
from kbp_core.geometry.grid import Image
from kbp_core.planning.plan import Plan
from kbp_core.planning.serialization import serialize_helper_rules
from kbp_core.progress import Progress, ignore_progress
from kbp_core.protocols.entries import DerivedStructureRule
from kbp_core.protocols.format_v1 import serialize_protocol
from kbp_core.protocols.loader import deserialize_protocol
from kbp_core.protocols.patient import Patient
from kbp_core.protocols.unions import format_structure_numbers


def serialize_physics(plan: Plan) -> dict[str, Any]:
    """Return the settings, besides the CT and the control points, that determine a deliverable plan's dose."""
    patient = plan.patient
    exported_structures = [structure for structure in patient.case.structures if structure.shape]
    roi_numbers = {
        role: format_structure_numbers(exported_structures, structure)
        for role, structure in patient.contoured_structures.items()
        if structure.shape
    }
    # A body that was segmented from the CT is exported last.
    roi_numbers.setdefault("body", f"#{len(exported_structures) + 1}")
    return {
        "format": 1,
        "density": "water" if patient.in_water else "ct",
        "dose_algorithm": plan.dose_algorithm,
        "machine_sha256": plan.delivery and plan.delivery.machine_sha256,
        "resolves_leaf_ends": True,
        "protocol": serialize_protocol(patient.protocol),
        "mapping": {role: roi_numbers.get(role, "") for role in patient.protocol.contoured_roles},
        "roles": list(plan.setup.structures),  # all outside these structures is air
        "helper_structures": serialize_helper_rules(
            plan.goal_plan.template.helper_rules if plan.goal_plan else {}
        ),
    }


@dataclass(frozen=True, eq=False)
class ExportedPlan:
    """The RTPLAN of `case`. `physics` is from `serialize_physics`, or empty if another program wrote the file."""

    case: Case
    delivery: Delivery
    physics: Mapping[str, Any]

    def resolve_options(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """Return the case options that the plan was made with, overridden by those set in `options`."""
        case, physics = self.case, self.physics
        defaults = {"density": physics.get("density", "water" if case.dose_in_water else "ct")}
        if case.plan and case.plan.prescription_gy:
            defaults["prescription"] = Prescription(case.plan.prescription_gy, self.delivery.fractions)
        if physics and not options.get("protocol"):
            defaults["protocol"] = deserialize_protocol(physics["protocol"], case.files[1])
            defaults["mapping"] = physics["mapping"]
        return defaults | {name: value for name, value in options.items() if value}

    def resolve_algorithm(self, algorithm: str | None = None) -> str:
        """Return `algorithm`, or else the export's own. Another program's fields may be of any size and shape."""
        # Exports that state no algorithm were made when there was only the pencil beam.
        return algorithm or (
            self.physics.get("dose_algorithm", PENCIL_BEAM) if self.physics else COLLAPSED_CONE
        )

    def resolve_delivery(self, limits: MachineLimits) -> Delivery:
        """Return the delivery. Another program's plan takes the physics of `limits` if its leaves are the same."""
        if self.physics or not are_edges_equal(limits.leaf_edges_mm, self.delivery.leaf_edges_mm):
            return self.delivery
        return replace(
            self.delivery,
            leaf_transmission=limits.leaf_transmission,
            dosimetric_leaf_gap_mm=limits.dosimetric_leaf_gap_mm,
        )


def read_exported_plan(case: Case) -> ExportedPlan:
    """Read the RTPLAN of a DICOM `case`. Raises `InputError` if it has none with control points."""
    return ExportedPlan(case, read_case_delivery(case), read_export_physics(case.files[1]))


def recalculate(
    patient: Patient,
    export: ExportedPlan,
    *,
    machine: Path | None = None,
    grid_mm: float | None = None,
    algorithm: str | None = None,
    progress: Progress = ignore_progress,
) -> Image:
    """Calculate the dose of an exported plan from its control points.

    Parameters
    ----------
    patient
        The case, loaded with `export.resolve_options`.
    export
        The result of `read_exported_plan`.
    machine
        The path of a matRad photon machine file; by default the bundled 6 MV model.
    grid_mm
        The dose grid's spacing; by default that of the case's dose, or else the protocol's.
    algorithm
        The name of a dose algorithm; by default the export's own, or else the collapsed cone.
    progress
        Called while the beams are traced.

    Returns
    -------
    Image
        The whole-course dose in Gy.

    Raises
    ------
    InputError
        If the plan was made with a machine file and `machine` is None, or its control points are unsupported.
    """
    case, delivery = patient.case, export.resolve_delivery(patient.protocol.delivery)
    if (sha256 := export.physics.get("machine_sha256")) and not machine:
        raise InputError(
            f"{case.label}: the plan was made with a machine file, whose SHA-256 is {sha256}. Give it as `machine`."
        )
    # Earlier exports were calculated on beamlets as wide as their leaves.
    uses_beamlets = export.physics and not export.physics.get("resolves_leaf_ends")
    return delivered_dose(
        delivery,
        build_dose_setup(patient, export, grid_mm),
        machine=read_machine(machine) if machine else None,
        beamlet_mm=round(float(np.diff(delivery.leaf_edges_mm).min()), 6) if uses_beamlets else None,
        algorithm=export.resolve_algorithm(algorithm),
        progress=progress,
    )


def build_dose_setup(patient: Patient, export: ExportedPlan, grid_mm: float | None = None) -> Setup:
    """Build the setup that holds the densities and the dose grid of `recalculate`."""
    case, delivery = patient.case, export.delivery
    grid_mm = grid_mm or (round(float(case.dose.grid.spacing_mm[0]), 6) if case.dose else None)
    # The export's helper structures may add tissue beyond the body contour.
    rules = {
        role: DerivedStructureRule.validate_content(rule, case.label)
        for role, rule in export.physics.get("helper_structures", {}).items()
    }
    patient = replace(patient, protocol=patient.protocol.add_derived_structures(rules))
    patient = patient.replace_resolution(grid_mm=grid_mm)
    roles = (*patient.protocol.structures.targets, *export.physics.get("roles", ()))
    # A setup holds only the structures that have objectives. `delivered_dose` replaces its beams.
    objectives = [Objective(role, "MeanDose", 1, 0) for role in roles if role in patient.structures]
    first_deg = convert_to_hfs_angle(delivery.beams[0].gantry_deg[:1], delivery.position)
    return patient.build_setup(first_deg.tolist(), objectives)
