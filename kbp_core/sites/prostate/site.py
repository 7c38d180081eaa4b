"""Prostate IMRT: the overlap features of Boutilier et al., and the exclusion criteria of their study."""

import re

import numpy as np

from kbp_core.diagnostics import Diagnostic
from kbp_core.domain.case import Structure
from kbp_core.domain.objectives import Objective
from kbp_core.domain.target_names import is_target_name
from kbp_core.geometry.grid import Grid, compute_cell_edges
from kbp_core.geometry.overlap import compute_overlap_curve
from kbp_core.protocols.patient import Patient
from kbp_core.protocols.schema import Protocol
from kbp_core.protocols.selection import NODAL_ROLE
from kbp_core.protocols.target_recognition import parse_name_doses
from kbp_core.sites.generic.site import GenericSite
from kbp_core.sites.site import PredictedValues

_EXPANSIONS_CM = np.arange(26) / 10
_TARGET_PENALTY = 1000.0  # as for the PTV in the bundled protocol
_MIN_OVERLAP = 1e-3  # an empty overlap counts as this, so that the ratio stays finite

_NODES_PATTERN = re.compile(
    r"lymph|node|nodal|ganglion|pelvi[sc]|(?<![a-z])(p?ln|lk|lag)s?(?![a-z])|[pc]tv[ _]?n(?![a-z])"
)
_BED_PATTERN = re.compile(r"(?<![a-z])bed|prostatebed|fossa|loge|post[ _-]?op|prostatectomy")
_PROSTHESIS_PATTERN = re.compile(r"prosth|proth[eè]s|hip[ _]?(implant|replacement)")
_MAX_PTV_LENGTH_MM = 120  # a prostate with whole seminal vesicles and margins stays below this
_METAL_HU, _METAL_CC = 2500, 10  # denser than any bone, and far more than markers or seeds


class ProstateSite(GenericSite):
    """Its models are for an intact prostate, with nodes only if their training protocol has that target."""

    def compute_features(self, patient: Patient) -> dict[str, float]:
        """Return 26 ratios of rectum to bladder overlap (`ov_0.4`), and each organ's 25 slopes in fraction per cm."""
        rectum, bladder = (
            compute_overlap_curve(patient.get_shape(role), patient.get_shape("ptv"), 10 * _EXPANSIONS_CM)
            for role in ("rectum", "bladder")
        )
        columns = {
            "ov": np.maximum(rectum, _MIN_OVERLAP) / np.maximum(bladder, _MIN_OVERLAP),
            "ovsr": np.diff(rectum) / np.diff(_EXPANSIONS_CM),
            "ovsb": np.diff(bladder) / np.diff(_EXPANSIONS_CM),
        }
        return {
            f"{name}_{_EXPANSIONS_CM[i]:.1f}": float(v)
            for name, values in columns.items()
            for i, v in enumerate(values)
        }

    def build_objectives(self, patient: Patient, values: PredictedValues) -> tuple[Objective, ...]:
        """Add an objective for each target that the protocol's own omit, since only such targets get beamlets."""
        objectives, protocol = super().build_objectives(patient, values), patient.protocol
        roles = {objective.role for objective in objectives}
        return objectives + tuple(
            Objective(role, "SquaredUnderdosing", _TARGET_PENALTY, dose_gy)
            for role, dose_gy in patient.target_doses_gy.items()
            if role != patient.target and roles.isdisjoint([role, *protocol.get_serving_roles(role)])
        )

    def check_model_scope(
        self, patient: Patient, training_protocol: Protocol | None = None
    ) -> list[Diagnostic]:
        ptv, diagnostics = patient.contoured_structures["ptv"].shape, []
        length_mm = ptv.high_mm[2] - ptv.low_mm[2]
        if NODAL_ROLE in (training_protocol or patient.protocol).structures.targets:
            if NODAL_ROLE not in patient.contoured_structures:
                message = "There is no nodal target. The model is for the prostate with nodes."
                diagnostics.append(Diagnostic("nodal_target", "review", message))
        elif name := _find_treated_name(patient, _NODES_PATTERN):
            message = f"'{name}' suggests a nodal target. The model is for the prostate alone."
            diagnostics.append(Diagnostic("nodal_target", "review", message))
        elif length_mm > _MAX_PTV_LENGTH_MM:
            message = (
                f"The PTV is {length_mm:.0f} mm long, which suggests a nodal target. "
                "The model is for the prostate alone."
            )
            diagnostics.append(Diagnostic("nodal_target", "review", message))
        if name := _find_treated_name(patient, _BED_PATTERN):
            message = f"'{name}' suggests a post-operative target. The model is for an intact prostate."
            diagnostics.append(Diagnostic("postoperative_target", "review", message))
        elif patient.protocol.id == "prostate-bed":
            message = "The protocol prostate-bed is used, but no target's name suggests a prostatectomy."
            diagnostics.append(Diagnostic("bed_protocol_used", "note", message))
        nodes = patient.contoured_structures.get(NODAL_ROLE)
        if nodes and not (parse_name_doses(nodes.name) or patient.is_dose_requested(NODAL_ROLE)):
            dose_gy = patient.prescription.for_role(NODAL_ROLE).dose_gy
            message = f"'{nodes.name}' is planned to {dose_gy:.4g} Gy, which its name does not confirm. See `targets`."
            diagnostics.append(Diagnostic("nodal_dose_unconfirmed", "review", message))
        if _find_structures(patient, _PROSTHESIS_PATTERN) or _measure_metal_cc(patient) > _METAL_CC:
            message = "There seems to be a hip prosthesis, which the model and the protocol's beams do not allow for."
            diagnostics.append(Diagnostic("hip_prosthesis", "review", message))
        for role in ("bladder", "rectum"):
            if compute_overlap_curve(patient.get_shape(role), ptv, [4])[0] < _MIN_OVERLAP:
                message = (
                    f"The {role} does not come within 4 mm of the PTV, so overlap ratios say little. "
                    "Check both contours."
                )
                diagnostics.append(Diagnostic("organ_far_from_target", "review", message))
        return diagnostics


def _find_structures(patient: Patient, pattern: re.Pattern[str]) -> list[Structure]:
    """Return the non-empty structures whose case-folded names match `pattern`."""
    return [s for s in patient.case.structures if pattern.search(s.name.casefold()) and s.shape]


def _find_treated_name(patient: Patient, pattern: re.Pattern[str]) -> str:
    """Return the first name that matches `pattern` of a target or a structure mostly inside a PTV, or ""."""
    ptv = patient.contoured_structures["ptv"]
    for structure in _find_structures(patient, pattern):
        if any(is_target_name(structure.name, role) for role in ("ptv", "ctv")):
            return structure.name
        ptvs = [s for s in patient.case.structures if s is ptv or (is_target_name(s.name, "ptv") and s.shape)]
        if any(compute_overlap_curve(structure.shape, target.shape, [0])[0] > 0.5 for target in ptvs):
            return structure.name
    return ""


def _measure_metal_cc(patient: Patient) -> float:
    """Return the volume of metal in the slices within 20 mm of the PTV."""
    ct, ptv = patient.case.ct, patient.get_shape("ptv")
    if ct is None:
        return 0.0
    grid: Grid = ct.grid
    slices = slice(*np.searchsorted(grid.z_mm, [ptv.low_mm[2] - 20, ptv.high_mm[2] + 20]))
    counts = (ct.values[slices] > _METAL_HU).sum(axis=(1, 2))
    return float(counts @ np.diff(compute_cell_edges(grid.z_mm))[slices] * grid.spacing_mm[:2].prod()) / 1000
