"""Starts and stops the Python worker processes of the runner, the matRad bridge and the panel."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

# Windows ignores `start_new_session`. These keep Ctrl-C from the process, and open no console window.
DETACHED_FLAGS = 0
if sys.platform == "win32":
    DETACHED_FLAGS = subprocess.CREATE_NEW_PROCESS_GROUP | subprocess.CREATE_NO_WINDOW


def open_worker_streams() -> tuple[IO[bytes], IO[bytes]]:
    """In a worker, return private streams for requests and replies, and detach stdin and stdout from them.

    A library's output would corrupt the replies. On Windows, loading NumPy or SciPy deadlocks while
    another thread is reading descriptor 0 (NumPy issue 24290).
    """
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    return requests, replies


def _read_line(stream: IO[bytes]) -> bytes:
    return stream.readline()


class WorkerProcess(subprocess.Popen[bytes]):
    """A Python process that reads requests on stdin, replies on stdout, and exits when stdin is closed.

    It has its own session, so Ctrl-C reaches only the parent, which then stops it. `multiprocessing` would
    run the caller's script again in each worker.

    `arguments` are the interpreter's. A thread passes each message that `read_message` takes from stdout to
    `on_message`, and then None at the end of the stream.
    """

    def __init__(
        self,
        arguments: Sequence[str],
        on_message: Callable[[Any], object],
        *,
        read_message: Callable[[IO[bytes]], Any] = _read_line,
        environment: Mapping[str, str] | None = None,
        working_directory: Path | None = None,
        stderr: IO[bytes] | int | None = None,
    ) -> None:
        super().__init__(
            [sys.executable, "-P", *arguments],
            cwd=working_directory,
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stderr,
            start_new_session=True,
            creationflags=DETACHED_FLAGS,
        )
        self._descendants: set[Any] = set()
        threading.Thread(target=self._relay_messages, args=(read_message, on_message), daemon=True).start()

    def send_line(self, line: bytes) -> None:
        """Write `line` and a newline to stdin. If the process has died, `on_message` gets None instead."""
        assert self.stdin
        with suppress(OSError):
            self.stdin.write(line + b"\n")
            self.stdin.flush()

    def track_descendants(self) -> None:
        """Have `stop` kill the current descendants too, even those that are orphaned or in other sessions."""
        import psutil

        if self.poll() is None:
            with suppress(psutil.Error):
                self._descendants.update(psutil.Process(self.pid).children(recursive=True))

    def request_exit(self) -> None:
        """Close stdin, without waiting for the process."""
        assert self.stdin
        with suppress(OSError):
            self.stdin.close()

    def stop(self, timeout_s: float = 5) -> None:
        """Allow `timeout_s` for the process to exit, then kill it, its process group and tracked descendants."""
        import psutil

        if sys.platform == "win32":  # which cannot kill a process group
            self.track_descendants()
        self.request_exit()
        with suppress(subprocess.TimeoutExpired):
            self.wait(timeout_s)
        for descendant in self._descendants:
            with suppress(psutil.Error):
                descendant.kill()
        if sys.platform != "win32":
            with suppress(OSError):
                os.killpg(self.pid, signal.SIGKILL)
        self.kill()
        self.wait()

    def _relay_messages(
        self, read_message: Callable[[IO[bytes]], Any], on_message: Callable[[Any], object]
    ) -> None:
        assert self.stdout
        with self.stdout:
            while message := read_message(self.stdout):
                on_message(message)
        on_message(None)
        self.wait()  # so that one that was only asked to exit leaves no zombie
