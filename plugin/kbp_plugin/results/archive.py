"""Keeps a reviewed result before another run replaces it."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path

from kbp_core.errors import RunError
from kbp_core.files import atomic
from kbp_core.runner.task import STATE_DIRECTORY
from kbp_plugin.results.file_names import (
    ARCHIVE_DIRECTORY,
    CASES_DIRECTORY,
    DICOM_DIRECTORY,
    OBJECTIVES_FILE,
    PLAN_FILE,
    RECORD_FILE,
    REPORT_FILE,
    RESULT_FILE,
    REVIEW_DIRECTORY,
)

_RESULT_FILES = (PLAN_FILE, OBJECTIVES_FILE, REPORT_FILE, RESULT_FILE)
_LOCK_TIMEOUT_S = 60


def archive_reviewed_result(output_directory: Path, content_directory: Path | None = None) -> list[Path]:
    """Copy the result in `output_directory` into the archive of each review that has a decision on it.

    A review may be rooted at any ancestor. Only the first result to be replaced after a decision is copied,
    since later ones were not reviewed. `content_directory` holds the files if they were already moved away.
    Returns the new copies.
    """
    output_directory, copies = output_directory.resolve(), []
    for root in (output_directory, *output_directory.parents):
        record_path = root / REVIEW_DIRECTORY / RECORD_FILE
        if not _is_accessible_file(record_path):
            continue
        case, stat = get_case_name(root, output_directory), record_path.stat()
        if version := _read_last_versions(record_path, stat.st_size, stat.st_mtime_ns).get(case):
            destination = get_archive_directory(record_path.parent, case, version) / "result"
            with lock_review(record_path.parent):
                if not destination.exists() and _copy_result(
                    content_directory or output_directory, destination
                ):
                    copies.append(destination)
    return copies


def get_case_name(root: Path, result_directory: Path) -> str:
    """Return the path of `result_directory` relative to the review's `root`, without a batch's `cases/`."""
    is_in_batch = result_directory.parent == root / CASES_DIRECTORY and (root / STATE_DIRECTORY).is_dir()
    return result_directory.name if is_in_batch else result_directory.relative_to(root).as_posix()


def get_archive_directory(review_directory: Path, case: str, version: int) -> Path:
    """Return the directory that keeps the files of decision number `version` on `case`."""
    return review_directory / ARCHIVE_DIRECTORY / case / f"decision-{version}"


@contextmanager
def lock_review(review_directory: Path) -> Iterator[None]:
    """Hold the review's file lock. Raises `RunError` after a timeout."""
    from filelock import FileLock, Timeout

    review_directory.mkdir(exist_ok=True)
    try:
        with FileLock(review_directory / ".lock", timeout=_LOCK_TIMEOUT_S):
            yield
    except Timeout:
        raise RunError(f"{review_directory} is being written by another review. Try again.") from None


def _is_accessible_file(path: Path) -> bool:
    """Return False also below a directory without permission, such as another user's `review`."""
    try:
        return path.is_file()
    except OSError:
        return False


@lru_cache(maxsize=8)
def _read_last_versions(record_path: Path, size: int, mtime_ns: int) -> dict[str, int]:
    """Map each case to its last decision's version. `size` and `mtime_ns` are the cache key.

    Unlike a review, this skips damaged lines, so that the other decisions still protect their results.
    """
    versions = {}
    for line in record_path.read_bytes().splitlines():
        with suppress(ValueError, LookupError, TypeError):
            decision = json.loads(line)
            versions[decision["case"]] = int(decision["version"])
    return versions


def _copy_result(source: Path, destination: Path) -> bool:
    paths = [source / name for name in _RESULT_FILES if (source / name).is_file()]
    if (source / DICOM_DIRECTORY).is_dir():
        from kbp_core.case.dicom.exported import list_exported_files

        paths += list_exported_files(source / DICOM_DIRECTORY)
    if paths:
        with atomic(destination) as temporary_directory:
            for path in paths:
                (copy := temporary_directory / path.relative_to(source)).parent.mkdir(
                    parents=True, exist_ok=True
                )
                shutil.copy2(path, copy)
    return bool(paths)
