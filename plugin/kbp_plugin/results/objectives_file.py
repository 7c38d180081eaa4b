"""The matRad file of a batch without planning, which an acceptance copies instead of writing it again."""

import os
import shutil
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from kbp_core import __version__
from kbp_core.files import atomic
from kbp_core.hashing import hash_file, hash_json
from kbp_core.planning.predict import Prediction
from kbp_plugin.results.provenance import get_resolution

SOURCE_KEY = "objectives_file"


def describe_objectives_file(
    path: Path, prediction: Prediction, result: Mapping[str, Any], *, keep_identifiers: bool
) -> dict[str, str]:
    """Return the digests of the file that `prediction` was pushed to, and of what decided its content."""
    return {"sha256": hash_file(path), "setup_sha256": _hash_setup(prediction, result, keep_identifiers)}


def copy_objectives_file(
    path: Path,
    output_path: Path,
    prediction: Prediction,
    result: Mapping[str, Any],
    *,
    keep_identifiers: bool,
) -> str | None:
    """Copy the file `path` of `result` if it is unaltered and pushing `prediction` would write the same.

    Return the copy's digest, or None if nothing was copied.
    """
    description = result["source"].get(SOURCE_KEY)
    if not (description and path.is_file() and os.access(path, os.R_OK)):
        return None
    if description.get("setup_sha256") != _hash_setup(prediction, result, keep_identifiers):
        return None
    with atomic(output_path) as temporary_path:
        shutil.copyfile(path, temporary_path)
    if (sha256 := hash_file(output_path)) == description.get("sha256"):
        return sha256
    output_path.unlink()
    return None


def _hash_setup(prediction: Prediction, result: Mapping[str, Any], keep_identifiers: bool) -> str:
    """Hash all that determines `prediction.build_setup()`, without deriving the shapes as that would."""
    patient, overrides, beams = prediction.patient, prediction.get_overrides(), result["beams"]
    row_indices = {structure: index for index, structure in enumerate(patient.case.structures)}
    return hash_json(
        [
            [__version__, keep_identifiers, patient.in_water, bool(patient.blocking_diagnostic)],
            [result["source"].get(key) for key in ("sha256", "options", "protocol", "helper_rules")],
            [result.get("helper_structures"), get_resolution(patient), asdict(patient.prescription)],
            {role: row_indices.get(structure) for role, structure in patient.contoured_structures.items()},
            overrides.gantry_deg or prediction.site.get_gantry_angles_deg(patient, prediction.values),
            [beams, overrides.isocenter_mm or beams["isocenter_mm"]],
            [asdict(objective) for objective in prediction.objectives],
        ]
    )
