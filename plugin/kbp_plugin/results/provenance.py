"""The key `source` of `result.json`, with which a review finds and verifies a result's inputs."""

import json
import tomllib
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from kbp_core.errors import InputError
from kbp_core.hashing import hash_file, hash_json
from kbp_core.learn.model_file import Model, split_order_suffix
from kbp_core.planning.no_model import NO_MODEL
from kbp_core.planning.options import PlanOptions, is_bundled_model, is_bundled_protocol
from kbp_core.planning.predict import Prediction
from kbp_core.planning.resolve import resolve_protocol
from kbp_core.protocols.format_v1 import serialize_protocol
from kbp_core.protocols.goal_table import read_goal_table
from kbp_core.protocols.loader import list_bundled_sites, load_bundled_protocol
from kbp_core.protocols.patient import Patient
from kbp_core.protocols.schema import Protocol
from kbp_core.runner.snapshot import FileSnapshot

UserFiles = dict[str, dict[str, str]]
"""The "path" and "sha256" of the user's own "model", "protocol" and "goals" files."""


def hash_record(record: Model | Protocol) -> str:
    """Hash a model's or a protocol's content, independently of its file's layout."""
    return hash_json(serialize_protocol(record)) if isinstance(record, Protocol) else record.compute_digest()


def parse_user_file(kind: str, path: Path) -> dict[str, Any]:
    """Parse a "model", "protocol" or "goals" file without applying defaults or `extends`."""
    if kind == "goals":
        return {"goals": read_goal_table(path).serialize()}
    try:
        text = path.read_text("utf-8-sig")
        return json.loads(text) if kind == "model" else tomllib.loads(text)
    except (OSError, ValueError) as error:
        raise InputError(f"The {kind} file {path} cannot be read ({error}).") from None


def hash_user_file(kind: str, path: Path) -> str:
    """Hash what a "model", "protocol" or "goals" file itself states, which no release and no comment changes."""
    return _hash_parsed_file(kind, path, hash_file(path) if path.is_file() else "")


@lru_cache(maxsize=8)
def _hash_parsed_file(kind: str, path: Path, content_sha256: str) -> str:
    """Hash the parsed file. `content_sha256` is only the cache key."""
    return hash_json(json.loads(json.dumps(parse_user_file(kind, path), default=str)))


def describe_user_files(
    model: str | Path | None, protocol: str | Path | None, goals: str | Path | None = None
) -> UserFiles:
    """Return the path and digest of `model`, `protocol` and `goals`, leaving out bundled ones."""
    names = {
        "model": model and not is_bundled_model(model) and split_order_suffix(model)[0],
        "protocol": not is_bundled_protocol(protocol) and protocol,
        "goals": goals,
    }
    paths = {kind: Path(name).absolute() for kind, name in names.items() if name}
    return {kind: {"path": str(path), "sha256": hash_user_file(kind, path)} for kind, path in paths.items()}


def _resolve_hashed_protocol(patient: Patient, options: PlanOptions) -> Protocol:
    """Return the protocol of `protocol_sha256`.

    A model's own protocol is covered by the model's digest, so it is used only for a site without a bundled one.
    """
    if options.protocol is None and patient.protocol.id:
        return load_bundled_protocol(patient.protocol.id)
    site = patient.protocol.site
    model = None if site in list_bundled_sites() else options.model
    return resolve_protocol(PlanOptions(model=model, protocol=options.protocol)) or load_bundled_protocol(
        site
    )


def get_resolution(patient: Patient) -> dict[str, float | None]:
    """Return the resolution options with the values that `patient` is planned at."""
    protocol = patient.protocol
    return {
        "beamlet_mm": protocol.beams.beamlet_mm,
        "grid_mm": protocol.solver.grid_mm,
        "arc_step_deg": protocol.beams.arc_step_deg,
    }


def describe_source(
    paths: Sequence[Path],
    options: PlanOptions,
    prediction: Prediction,
    *,
    protocol: Protocol | None = None,
    paths_sha256: str = "",
    user_files: UserFiles | None = None,
) -> dict[str, Any]:
    """Return the `source` of a `prediction` that was made from `paths` with `options`.

    A batch passes the `protocol`, the `user_files` and the digest of `paths` that it read before predicting.
    """
    patient, case_options = prediction.patient, options.as_json("case", "goals")
    if user_files is None:
        user_files = describe_user_files(
            case_options["model"] or patient.protocol.model, case_options["protocol"], case_options["goals"]
        )
    return {
        "paths": [str(path.absolute()) for path in paths],
        **({"sha256": paths_sha256} if paths_sha256 else _describe_input_files(paths, patient.case.files)),
        "model_sha256": "" if prediction.model is NO_MODEL else hash_record(prediction.model),
        "protocol_sha256": hash_record(
            patient.protocol
            if options.goals or options.targets
            else protocol or _resolve_hashed_protocol(patient, options)
        ),
        "options": case_options,
        "resolution": get_resolution(patient),
        "user_files": user_files,
        "protocol": serialize_protocol(patient.protocol, exclude_none=True)
        | {"inherited": patient.protocol.inherited},
        "helper_rules": {
            role: rule.model_dump(mode="json") for role, rule in patient.protocol.helper_rules.items()
        },
        "aim_low": [name for name, target in prediction.model.targets.items() if target.aim_low],
        "diagnostics": [diagnostic.as_json() for diagnostic in prediction.fixed_diagnostics],
    }


def _describe_input_files(paths: Sequence[Path], read_paths: Sequence[Path]) -> dict[str, Any]:
    """Hash and list `read_paths`. A file that is not in `paths` is listed by its directory, to omit patient IDs."""
    named_paths = {*paths}
    listed_paths = dict.fromkeys(
        str((path if path in named_paths else path.parent).absolute()) for path in read_paths
    )
    description = {"sha256": FileSnapshot(read_paths).compute_sha256(), "files": list(listed_paths)}
    return (
        description if named_paths.issuperset(read_paths) else description | {"file_count": len(read_paths)}
    )
