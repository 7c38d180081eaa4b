"""Listing of the files under the paths that the user gave."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from kbp_core import limits
from kbp_core.errors import InputError


def list_input_files(paths: Sequence[Path]) -> dict[Path, bool]:
    """Map each distinct file under `paths` to whether it is listed in `paths` itself. Listed files come first."""
    entries_by_real_path: dict[Path, tuple[Path, bool]] = {}
    for input_path in paths:
        try:
            if input_path.is_dir():
                for path, real_path in _walk_files(input_path):
                    entries_by_real_path.setdefault(real_path, (path, False))
                    limits.check_limit(input_path, len(entries_by_real_path), limits.FILES)
            else:
                entries_by_real_path[input_path.resolve(strict=True)] = input_path, True
        except (OSError, RuntimeError) as error:  # RuntimeError: a loop of symbolic links
            cause = getattr(error, "strerror", None) or "Too many levels of symbolic links"
            raise InputError(
                f"{getattr(error, 'filename', None) or input_path}: {cause}. Check the path and its permissions."
            ) from None
    return dict(sorted(entries_by_real_path.values(), key=lambda entry: not entry[1]))


def _walk_files(directory: Path) -> Iterator[tuple[Path, Path]]:
    """Yield each file's path and resolved path. Follow symbolic links, and skip hidden entries."""
    pending, visited = [directory], set()
    while pending:
        parent = pending.pop()
        real_path = parent.resolve()
        if real_path in visited:
            continue
        visited.add(real_path)
        with os.scandir(parent) as entries:
            visible = sorted((e for e in entries if not e.name.startswith(".")), key=lambda e: e.name)
        for entry in visible:
            path = parent / entry.name
            if entry.is_dir():
                pending.append(path)
            elif entry.is_file():
                yield path, path.resolve() if entry.is_symlink() else real_path / entry.name
