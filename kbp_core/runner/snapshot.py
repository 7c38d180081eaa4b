"""Detects whether inputs and code have changed since an earlier run."""

import time
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from kbp_core import limits
from kbp_core.errors import InputError
from kbp_core.files import IS_WINDOWS
from kbp_core.hashing import hash_file, hash_json, hash_packages, list_files

_CLOCK_TICK_NS = 2_000_000_000  # the coarsest among file systems


@cache
def hash_job_code(module: str) -> str:
    """Hash the project's packages that a job in `module` uses. They must match on all machines of a cluster."""
    packages = {"kbp_core", module.partition(".")[0]}
    return hash_packages(*sorted(package for package in packages if package.startswith("kbp_")))


class FileSnapshot:
    """The current state of the files at or under `paths`. Hidden files are skipped, as by the case readers."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.files: list[Path] = []
        for path in paths:
            if not path.exists():
                raise InputError(f"{path}: no such file or directory. Check the path.")
            for file in list_files(path, hidden=False):
                self.files.append(file)
                limits.check_limit(path, len(self.files), limits.FILES)
        stats = [file.stat() for file in self.files]
        self.stamp = hash_json(
            [
                (str(f), s.st_size, s.st_mtime_ns, s.st_ctime_ns)
                for f, s in zip(self.files, stats, strict=True)
            ]
        )
        # A file modified within the last clock tick could change again with the same timestamps.
        # On Windows, `st_ctime_ns` is the creation time, so a copy that keeps size and mtime would go unnoticed.
        self.is_stable = not IS_WINDOWS and all(
            time.time_ns() - s.st_ctime_ns > _CLOCK_TICK_NS for s in stats
        )

    def compute_sha256(self) -> str:
        """Hash the files' content, and any names that identify a structure. For one file, return its SHA-256."""
        openkbp_directories = {file.parent for file in self.files if file.suffix.lower() == ".csv"}
        if openkbp_directories:
            from kbp_core.case.openkbp import is_openkbp

            openkbp_directories = set(
                filter(is_openkbp, openkbp_directories)
            )  # file names are structure names
        digests = sorted(
            hash_json([file.name, _hash_content(file)])
            if file.parent in openkbp_directories
            else _hash_content(file)
            for file in self.files
        )
        return digests[0] if len(digests) == 1 else hash_json(digests)


def _hash_content(path: Path) -> str:
    size = path.stat().st_size
    is_readable = size <= limits.FILE_BYTES.maximum or path.suffix.lower() == ".mat"
    return hash_file(path) if is_readable else hash_json(size)  # the readers skip files this large
