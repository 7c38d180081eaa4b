"""Identification of a patient by anatomy alone, without a name or ID."""

import hashlib
import json
from collections.abc import Mapping, Sequence

import numpy as np

from kbp_core.protocols.patient import Patient

AnatomyFingerprint = Mapping[str, Sequence[float]]
"""By role: the logarithm of the volume, and the centre (x, y, z) in mm relative to the target's."""


def compute_anatomy_fingerprint(patient: Patient) -> AnatomyFingerprint:
    origin_mm = patient.get_shape(patient.target).centre_mm
    return {
        role: [float(np.log(structure.shape.volume_cc)), *(structure.shape.centre_mm - origin_mm).tolist()]
        for role, structure in patient.contoured_structures.items()
        if role != "body"  # its volume depends on the length of the scan
    }


def create_pseudonym(fingerprint: AnatomyFingerprint) -> str:
    """Hash `fingerprint`. The result is stable across training runs, and depends on no name or ID."""
    rounded = {role: [round(value, 3) + 0.0 for value in row] for role, row in fingerprint.items()}
    return "case-" + hashlib.sha256(json.dumps(rounded, sort_keys=True).encode()).hexdigest()[:10]
