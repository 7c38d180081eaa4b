"""SHA-256 digests of JSON values, files and source trees."""

import hashlib
import json
import os
from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path
from typing import Any

_SOURCE_SUFFIXES = (".py", ".m", ".toml", ".json", ".html", ".svg")


def hash_json(content: Any) -> str:
    """Return the SHA-256 digest of a JSON value, independent of key order."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def hash_file(path: Path) -> str:
    """Return the SHA-256 digest of a file's content."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_packages(*packages: str) -> str:
    """Return the digest of the packages' sources and data, which can change while the version does not."""
    directories = [Path(str(files(package))) for package in packages]
    sources = (
        path for directory in directories for path in list_files(directory) if path.suffix in _SOURCE_SUFFIXES
    )
    return hash_json(list(map(hash_file, sources)))


def list_files(path: Path, *, hidden: bool = True) -> Iterator[Path]:
    """Yield the regular files at or under `path`, in a fixed order. Links are followed, each directory once."""
    if path.is_file():
        yield path
    visited = set()
    for directory, directories, names in os.walk(path, followlinks=True):
        if (real_path := os.path.realpath(directory)) in visited:
            directories.clear()
            continue
        visited.add(real_path)
        for entries in (directories, names):
            entries[:] = sorted(name for name in entries if hidden or not name.startswith("."))
        yield from filter(Path.is_file, (Path(directory, name) for name in names))
