"""Atomic outputs, temporary directories that a killed run does not leave for good, and the overwrite check."""

import os
import re
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kbp_core.errors import InputError

_PARTIAL_PREFIX, _SYSTEM_PREFIX = ".partial-", "kbp-scratch-"
_TEMPORARY_NAME = re.compile(r"(\.partial|kbp-scratch|kbp-push)-[a-z0-9_]{8}")  # kbp-push: release 0.2.0
_LOCK_NAME, _DATA_NAME = "kbp.lock", "data"
_MAX_UNLOCKED_IDLE_S = 600
IS_WINDOWS = sys.platform == "win32"
_RETRY_DELAYS_S = (0.05, 0.15, 0.5, 1.3)


@contextmanager
def atomic(path: Path, *, remove_stale: bool = True) -> Iterator[Path]:
    """Yield a scratch path at which to create a file or a directory, and move it to `path` on success.

    Pass `remove_stale=False` when writing many files into one directory, which each call would list.
    """
    with create_temporary_directory(path.parent, remove_stale=remove_stale) as directory:
        scratch = directory / path.name
        yield scratch
        if scratch.is_file():
            with scratch.open("rb+") as file:
                os.fsync(file.fileno())  # a full disk may only show here
        elif path.is_dir():
            path.rmdir()  # POSIX replaces an empty directory, but Windows does not
        move_path(scratch, path)


def move_path(source: Path, target: Path) -> None:
    """Rename `source` to `target`, replacing a file there.

    Windows refuses while any of the files is open, and virus scanners briefly open each new one, so it is retried.
    """
    for delay_s in _RETRY_DELAYS_S if IS_WINDOWS else ():
        with suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(delay_s)
    source.replace(target)


def check_not_open(*paths: Path) -> None:
    """On Windows, raise `InputError` if one of `paths` cannot be replaced because a program has it open.

    Call this before replacing several files, so that the replacement does not fail halfway.
    """
    for path in filter(Path.is_file, paths) if IS_WINDOWS else ():
        try:
            move_path(path, path)
        except PermissionError:
            raise InputError(
                f"{path} cannot be replaced. Close any program that has it open, or check its permissions."
            ) from None


@contextmanager
def create_temporary_directory(parent: Path | None = None, *, remove_stale: bool = True) -> Iterator[Path]:
    """Yield an empty directory that is removed on exit or, if the process is killed, by the next call.

    Under `parent` it is hidden and has default permissions, which files moved out of it keep (on Windows they
    would keep the owner-only ACL of `mkdtemp`). Without `parent` it is private, in the system's directory.
    """
    from filelock import FileLock

    prefix, mode = (_PARTIAL_PREFIX, 0o777) if parent else (_SYSTEM_PREFIX, 0o700)
    parent = parent or Path(tempfile.gettempdir())
    parent.mkdir(parents=True, exist_ok=True)
    if remove_stale:
        remove_stale_directories(parent)
    root = parent / f"{prefix}{os.urandom(4).hex()}"
    root.mkdir(mode)
    lock = FileLock(root / _LOCK_NAME, timeout=0, thread_local=False)
    try:
        with suppress(OSError, NotImplementedError):  # without locks, no other run can remove it either
            lock.acquire()
        (root / _DATA_NAME).mkdir()  # after locking, so that its presence proves that the lock was taken
        yield root / _DATA_NAME
    finally:
        shutil.rmtree(root / _DATA_NAME, ignore_errors=True)
        lock.release()
        shutil.rmtree(root, ignore_errors=True)


def remove_stale_directories(parent: Path) -> None:
    """Remove the temporary directories directly under `parent` whose process has exited."""
    with suppress(OSError):  # `parent` may be missing, or writable but not readable
        for root in [path for path in parent.iterdir() if _TEMPORARY_NAME.fullmatch(path.name)]:
            with suppress(OSError, NotImplementedError):  # locked, another user's, or removed meanwhile
                _remove_if_stale(root)


def _remove_if_stale(root: Path) -> None:
    from filelock import FileLock

    if root.is_symlink() or not root.is_dir():
        return
    if (root / _DATA_NAME).is_dir():
        with FileLock(root / _LOCK_NAME, timeout=0):
            shutil.rmtree(root / _DATA_NAME)
    elif time.time() - max(p.lstat().st_mtime for p in (root, *root.rglob("*"))) < _MAX_UNLOCKED_IDLE_S:
        return  # just created, or in use by release 0.2.0, which takes no lock
    shutil.rmtree(root)


def check_output(
    path: Path, is_own_output: Callable[[Path], bool], *, force: bool = False, inputs: Iterable[Path] = ()
) -> None:
    """Raise `InputError` unless a file may be written at `path`.

    An existing file is replaced only if `is_own_output(path)` or `force` is true. One of `inputs`, under any
    name, a directory, and on Windows an open file are never replaced.
    """
    if not os.path.lexists(path):
        return
    if path.is_dir():
        raise InputError(f"{path} is a directory, where a file is to be written. Choose another output path.")
    if path.exists() and any(source.exists() and path.samefile(source) for source in inputs):
        raise InputError(f"{path} is the input, which is never overwritten. Choose another output path.")
    if not (force or (path.is_file() and is_own_output(path))):
        raise InputError(
            f"{path} exists, and is not an unmodified earlier output of this command. Choose another output "
            "path, or overwrite it with `force=True`."
        )
    check_not_open(path)
