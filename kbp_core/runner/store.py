"""The finished results in an output directory. Only the run that holds its lock modifies them."""

import json
import logging
import os
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from kbp_core import __version__
from kbp_core.errors import InputError, RunError
from kbp_core.files import atomic, move_path, remove_stale_directories
from kbp_core.hashing import hash_json, list_files
from kbp_core.runner.task import STATE_DIRECTORY, Message, Task

_FORMAT = 1
_FILE_MANAGER_FILES = (".DS_Store", "Thumbs.db", "desktop.ini")  # written when a user views a directory
ReplaceHook = Callable[[Path, Path], object]


class ResultStore:
    """A result is finished once its record and its output both exist. The record is written first."""

    def __init__(self, directory: Path, before_replace: ReplaceHook | None = None) -> None:
        from filelock import FileLock, Timeout

        if directory.is_file():
            raise InputError(f"{directory} is a file. Set `out` to a directory.")
        self.directory, self._records = directory, directory / STATE_DIRECTORY / "records"
        self._before_replace = before_replace or (lambda output, location: None)
        self._records.mkdir(parents=True, exist_ok=True)
        self._lock = FileLock(directory / STATE_DIRECTORY / "lock", timeout=1, thread_local=False)
        try:
            self._lock.acquire()
        except Timeout:
            raise RunError(
                f"Another run is using {directory}. Wait for it, or set `out` to another directory."
            ) from None
        for stale_path in (
            *(directory / STATE_DIRECTORY).glob("scratch-*"),
            *self._records.glob(".partial-*"),
        ):
            shutil.rmtree(stale_path, ignore_errors=True)
        remove_stale_directories(directory)
        self.scratch = directory / STATE_DIRECTORY / f"scratch-{os.urandom(8).hex()}"
        self.scratch.mkdir()

    def close(self) -> None:
        shutil.rmtree(self.scratch, ignore_errors=True)
        self._lock.release()

    def find_finished_record(self, job: list[str], task: Task) -> Message:
        """Return the record for this job and these settings if its output is complete, else an empty one.

        An archived output is restored first.
        """
        record = self._read_record(job, task)
        if record.get("key") != _compute_cache_key(job, task):
            return {}
        output, archived = self.directory / task.output, self._get_archive_path(job, task)
        if task.output and archived.exists() and not output.exists():
            with suppress(OSError):  # on failure the task is run again
                move_path(archived, output)
        return record if all((self.directory / name).is_file() for name in record["files"]) else {}

    def is_foreign(self, job: list[str], task: Task) -> bool:
        """Return whether something without a record is at the task's output path."""
        return (
            bool(task.output)
            and os.path.lexists(self.directory / task.output)
            and not self._get_record_path(job, task).exists()
        )

    def store_result(self, job: list[str], task: Task, reply: Message) -> None:
        """Write the record of a successful `reply`, then move its output into the directory."""
        scratch = Path(reply["scratch"])
        record = {name: reply[name] for name in ("value", "seconds", "inputs_sha256", "stamp")}
        files = _list_file_stats(scratch, task.output) if task.output else {}
        self.archive_output(job, task)
        if (archived := self._get_archive_path(job, task)).exists():
            self._before_replace(self.directory / task.output, archived)
            trash = tempfile.mkdtemp(dir=self.scratch)
            move_path(archived, Path(trash, archived.name))  # atomic: a partial output is never restored
            shutil.rmtree(trash, ignore_errors=True)
        self.write_record(
            job, task, record | {"format": _FORMAT, "key": _compute_cache_key(job, task), "files": files}
        )
        if files:
            (self.directory / task.output).parent.mkdir(parents=True, exist_ok=True)
            move_path(scratch, self.directory / task.output)

    def write_record(self, job: list[str], task: Task, record: Message) -> None:
        with atomic(self._get_record_path(job, task), remove_stale=False) as path:
            path.write_text(json.dumps(record))

    def archive_output(self, job: list[str], task: Task) -> None:
        """Move an outdated output aside until a new one is stored, since a mistyped option fails every case.

        An output with files that the runner did not write is kept permanently, under `replaced`.
        """
        output, archive_path = self.directory / task.output, self._get_archive_path(job, task)
        if not (task.output and output.exists()):
            return
        self._before_replace(output, output)
        is_unmodified = (
            _list_file_stats(output, task.output).items()
            <= self._read_record(job, task).get("files", {}).items()
        )
        if is_unmodified and not archive_path.exists():
            archive_path.parent.mkdir(exist_ok=True)
            move_path(output, archive_path)
            return
        (backup_directory := self.directory / STATE_DIRECTORY / "replaced" / os.urandom(4).hex()).mkdir(
            parents=True
        )
        move_path(output, backup_path := backup_directory / output.name)
        logging.getLogger("kbp_core").warning("An output had been changed, so it is kept at %s.", backup_path)

    def _get_archive_path(self, job: list[str], task: Task) -> Path:
        return self.directory / STATE_DIRECTORY / "shelved" / self._get_record_path(job, task).stem

    def _read_record(self, job: list[str], task: Task) -> Message:
        try:
            record = json.loads(self._get_record_path(job, task).read_bytes())
        except (OSError, ValueError):
            return {}
        return record if isinstance(record, dict) and record.get("format") == _FORMAT else {}

    def _get_record_path(self, job: list[str], task: Task) -> Path:
        # An output path has one record. A task without an output has one record for each of its settings.
        return (
            self._records
            / f"{hash_json(task.output or [task.name, _compute_cache_key(job, task)])[:32]}.json"
        )


def _compute_cache_key(job: list[str], task: Task) -> str:
    return hash_json([__version__, job, dict(task.settings)])


def _list_file_stats(path: Path, name: str) -> dict[str, list[int]]:
    return {
        Path(name, file.relative_to(path)).as_posix(): [(stat := file.stat()).st_size, stat.st_mtime_ns]
        for file in list_files(path)
        if file.name not in _FILE_MANAGER_FILES
    }
