"""Finds a result's inputs after they were moved together with it. Their digests prove that they are the same."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kbp_core.learn.model_file import split_order_suffix

_PATH_KEYS = {"options": ("model", "protocol", "goals"), "protocol": ("model",), "planning": ("machine",)}


def relocate_source(source: Mapping[str, Any], result_directory: Path) -> dict[str, Any]:
    """Return a result's `source` with each missing path replaced by its current location, if there is one."""
    relocated = dict(source)
    for key in {"paths", "files"} & source.keys():
        relocated[key] = [relocate_path(path, result_directory) for path in source[key]]
    for key, names in _PATH_KEYS.items():
        if entry := source.get(key):
            relocated[key] = entry | {
                name: relocate_path(entry[name], result_directory) for name in names if entry.get(name)
            }
    if "user_files" in source:
        relocated["user_files"] = {
            kind: file | {"path": relocate_path(file["path"], result_directory)}
            for kind, file in source["user_files"].items()
        }
    return relocated


def relocate_path(stored_path: str, result_directory: Path) -> str:
    """Return the longest tail of a missing `stored_path` that exists below an ancestor of `result_directory`."""
    path = split_order_suffix(stored_path)[0]
    parts = re.split(r"[\\/]+", path)  # it may be another operating system's
    if Path(path).exists():
        return stored_path
    for start in range(1, len(parts)):
        for root in result_directory.parents:
            if (candidate := root.joinpath(*parts[start:])) != result_directory and candidate.exists():
                return str(candidate) + stored_path.removeprefix(path)
    return stored_path
