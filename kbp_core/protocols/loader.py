"""Loading of protocols from the bundled library, from users' files, and from stored dumps.

Each TOML file in library/ is one protocol, whose id is the file's stem. A site's default has the site's name as its id.
"""

import json
import tomllib
from collections.abc import Iterable
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from kbp_core.domain.prescription import Prescription
from kbp_core.domain.roles import TARGET_ROLES
from kbp_core.errors import InputError
from kbp_core.evaluation.metrics import parse_metric
from kbp_core.limits import SizeLimit, check_limit
from kbp_core.protocols.format_v1 import ProtocolRecordV1, serialize_protocol
from kbp_core.protocols.ranges import check_prescription_range
from kbp_core.protocols.schema import Protocol

LIBRARY_DIRECTORY = Path(__file__).with_name("library")
_MAX_FILE_SIZE = SizeLimit(1_000_000, "bytes in a protocol file")
_INHERITABLE_KEYS = ("goals", "objectives")
_EXTENSION_KEYS = ("extends", "keep_goals")


def list_bundled_protocols() -> list[str]:
    """Return the sorted ids of the bundled protocols."""
    return sorted(path.stem for path in LIBRARY_DIRECTORY.glob("*.toml"))


def list_bundled_sites() -> list[str]:
    """Return the sorted names of the sites that have a default protocol."""
    return [
        protocol_id
        for protocol_id in list_bundled_protocols()
        if _read_stated_site(LIBRARY_DIRECTORY / f"{protocol_id}.toml") == protocol_id
    ]


def list_site_protocols(site: str) -> list[Protocol]:
    """Load the bundled protocols of `site`, whose ids start with its name. The default comes first."""
    protocol_ids = [name for name in list_bundled_protocols() if f"{name}-".startswith(f"{site}-")]
    return [protocol for protocol in map(load_bundled_protocol, protocol_ids) if protocol.site == site]


@lru_cache(maxsize=256)
def _read_stated_site(path: Path) -> str | None:
    return _parse_file(path).get("site")


@cache
def load_sources() -> dict[str, dict[str, str]]:
    """Return the `kind` and the `citation` of each source that a bundled goal names."""
    return _parse_file(Path(__file__).with_name("sources.toml"))


def load_released_protocols() -> list[Protocol]:
    """Return the protocols that release 0.2.0 bundled, which its models store."""
    path = Path(__file__).with_name("released.json")
    return [
        ProtocolRecordV1.validate_content(content, path).to_protocol(site)
        for site, content in json.loads(path.read_bytes()).items()
    ]


def load_bundled_protocol(protocol_id: str) -> Protocol:
    """Load a protocol from the library.

    Parameters
    ----------
    protocol_id
        One of `list_bundled_protocols()`. A site's name gives its default protocol.

    Raises
    ------
    InputError
        If there is no such protocol.
    """
    if protocol_id not in (protocol_ids := list_bundled_protocols()):
        raise InputError(
            f"There is no site or protocol '{protocol_id}'. Choose from: {', '.join(protocol_ids)}."
        )
    return read_protocol(LIBRARY_DIRECTORY / f"{protocol_id}.toml")


def read_protocol(path: Path) -> Protocol:
    """Read a protocol file.

    Parameters
    ----------
    path
        A TOML file. With `extends = "prostate"` it needs only the keys that it replaces. If those include
        `dose_gy` or `fractions`, what it inherits is treated as under another prescription. `keep_goals` names
        the inherited goals that hold for this protocol too, besides its own `goals`.

    Returns
    -------
    Protocol
        The protocol, whose id is the stem of `path`.

    Raises
    ------
    InputError
        If the file is unreadable or invalid.
    """
    content = _parse_file(path)
    unknown = [
        key
        for key in content
        if key not in {*_EXTENSION_KEYS, *ProtocolRecordV1.model_fields} - {"inherited"}
    ]
    if unknown and content.get("format", 1) == 1:  # a later format is refused as such
        raise InputError(
            f"{path}: not a valid protocol file. There is no key '{unknown[0]}'. Check its spelling."
        )
    if isinstance(model := content.get("model"), str) and (path.parent / model).is_file():
        content["model"] = str((path.parent / model).resolve())
    if path.parent == LIBRARY_DIRECTORY:
        for goal in content.get("goals", ()):
            goal["source_kind"] = load_sources()[goal["source"]]["kind"]
    if "extends" in content:
        content = _merge_with_base(content, path)
    elif "keep_goals" in content:
        raise InputError(f"{path}: not a valid protocol file. keep_goals needs extends.")
    return ProtocolRecordV1.validate_content(content, path).to_protocol(path.stem)


def deserialize_protocol(content: Any, source: object) -> Protocol:
    """Restore a protocol from the result of `serialize_protocol`.

    Parameters
    ----------
    content
        The dump. If it lacks the key `inherited`, as in older models and results, that is inferred.
    source
        What contains the dump, for error messages.

    Raises
    ------
    InputError
        If `content` is invalid.
    """
    record = ProtocolRecordV1.validate_content(content, source)
    protocol = record.to_protocol(None)
    if "inherited" in record.model_fields_set:
        return protocol
    return replace(protocol, inherited=_infer_inheritance(protocol))


def rescale_protocol(protocol: Protocol, prescription: Prescription) -> Protocol:
    """Restate `protocol` for `prescription`, as a file that extends it with those two keys alone would."""
    if prescription == protocol.prescription:
        return protocol
    content = (
        serialize_scaled_protocol(protocol, prescription) | prescription.as_json() | {"model": protocol.model}
    )
    content["inherited"] = _get_inheritance(protocol, prescription, _INHERITABLE_KEYS)
    return ProtocolRecordV1.validate_content(content, "`prescription`").to_protocol(protocol.id)


def _parse_file(path: Path) -> dict[str, Any]:
    try:
        check_limit(path, path.stat().st_size, _MAX_FILE_SIZE)
        return tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(
            f"{path}: cannot be read as a protocol ({error}). It must be TOML, in UTF-8, with a point in decimals."
        ) from None


def _merge_with_base(content: dict[str, Any], path: Path) -> dict[str, Any]:
    """Resolve `extends`. Tables are merged by key, `if_drawn` is extended, and every other value is replaced."""
    if (base_id := str(content.pop("extends")).lower()) not in (protocol_ids := list_bundled_protocols()):
        raise InputError(
            f"{path}: extends names no site or protocol, '{base_id}'. Choose from: {', '.join(protocol_ids)}."
        )
    base = load_bundled_protocol(base_id)
    dose_gy = content.get("dose_gy", base.prescription.dose_gy)
    fractions = content.get("fractions", base.prescription.fractions)
    if not all(type(number) in (int, float) for number in (dose_gy, fractions)):
        raise InputError(
            f"{path}: not a valid protocol file. dose_gy is {dose_gy!r} and fractions is {fractions!r}, "
            "but they must be numbers, as in 78 and 39."
        )
    try:
        check_prescription_range(prescription := Prescription(dose_gy, fractions))
    except (ValueError, OverflowError) as error:
        raise InputError(f"{path}: not a valid protocol file. {error}.") from None
    merged = serialize_scaled_protocol(base, prescription)
    if "keep_goals" in content:
        _keep_goals(content, merged, path)
    if isinstance(content.get("goals"), list):
        names = {None, *map(_get_goal_name, content["goals"])}
        merged["objectives"] = [objective for objective in merged["objectives"] if objective["goal"] in names]
    if isinstance(content.get("if_drawn"), list):  # inherited goals and derived structures name these roles
        content["if_drawn"] = [*merged["if_drawn"], *content["if_drawn"]]
    if "objectives" in content:
        merged.pop("goal_driven", None)
    merged["inherited"] = _get_inheritance(
        base, prescription, (k for k in _INHERITABLE_KEYS if k not in content)
    )
    return merged | {
        key: merged[key] | value if isinstance(merged.get(key), dict) and isinstance(value, dict) else value
        for key, value in content.items()
    }


def _keep_goals(content: dict[str, Any], base: dict[str, Any], path: Path) -> None:
    """Put the goals of `base` that `keep_goals` matches among those of `content`, with the targets' first."""

    patterns, goals = content.pop("keep_goals"), content.get("goals", [])
    if not (isinstance(patterns, list) and isinstance(goals, list)):
        raise InputError(f"{path}: not a valid protocol file. keep_goals and goals must be lists.")
    base_names = [*map(_get_goal_name, base["goals"])]
    kept_names = set()
    for pattern in patterns:
        if not (matches := {name for name in base_names if fnmatchcase(name, str(pattern))}):
            raise InputError(
                f"{path}: keep_goals has '{pattern}', which matches no inherited goal: {', '.join(base_names)}."
            )
        kept_names |= matches
    kept_names -= {*map(_get_goal_name, goals)}
    content["goals"] = sorted(
        [goal for goal in base["goals"] if _get_goal_name(goal) in kept_names] + goals,
        key=lambda goal: not _get_goal_name(goal).startswith(TARGET_ROLES),
    )


def _get_goal_name(goal: Any) -> str:
    """Return the name of a goal that is not yet validated, as in "cord.max_gy", or "" if it has none."""
    try:
        return f"{goal['role']}.{parse_metric(goal['metric']).name}"
    except (TypeError, KeyError, ValueError, AttributeError):
        return ""


def serialize_scaled_protocol(protocol: Protocol, prescription: Prescription) -> dict[str, Any]:
    """Serialise `protocol`, with every dose that follows the prescription scaled to `prescription`."""
    solver = replace(protocol.solver, objectives=protocol.scale_objectives(prescription))
    content = serialize_protocol(replace(protocol, solver=solver))
    scale = prescription.dose_gy / protocol.prescription.dose_gy
    for entries, keys in (
        ([content], ["limit_margin_gy"]),
        ([doses_gy := content.get("target_dose_gy", {})], list(doses_gy)),
        (content["terms"].values(), ["threshold_gy"]),
        (content["limits"], ["min_gy", "max_gy"]),
        ([goal for goal in content["goals"] if goal["scale"]], ["at_least", "at_most", "below", "minor"]),
    ):
        for entry in entries:
            entry |= {key: np.multiply(entry[key], scale).round(6).tolist() for key in keys if entry[key]}
    return content


def _infer_inheritance(protocol: Protocol) -> dict[str, tuple[float, int]]:
    """Count a key as inherited if it equals what extending a site's default, today's or 0.2.0's, would give."""
    content = serialize_protocol(protocol)
    inherited: dict[str, tuple[float, int]] = {}
    for base in (*load_released_protocols(), *map(load_bundled_protocol, list_bundled_sites())):
        scaled = serialize_scaled_protocol(base, protocol.prescription)
        keys = [key for key in _INHERITABLE_KEYS if content[key] and content[key] == scaled[key]]
        inherited |= _get_inheritance(base, protocol.prescription, keys)
    return inherited


def _get_inheritance(
    base: Protocol, prescription: Prescription, keys: Iterable[str]
) -> dict[str, tuple[float, int]]:
    """Map each of `keys` that `base` states for another prescription than `prescription` to that one."""
    return {
        key: (stated.dose_gy, stated.fractions)
        for key in keys
        if (stated := base.get_stated_prescription(key)) != prescription
    }
