"""Manages one worker process, and replaces it after a crash or a timeout."""

import json
import os
import queue
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from kbp_core.processes import WorkerProcess
from kbp_core.runner.resources import THREAD_VARIABLES
from kbp_core.runner.task import Message

POLL_INTERVAL_S = 0.2
_MAX_ATTEMPTS = 2  # the OOM killer may kill a process because of another process's memory use


class Worker:
    """A worker process for one thread, which must outlive it: on Linux it is killed when that thread exits."""

    def __init__(self, thread_count: int) -> None:
        self.thread_count = thread_count
        self._process: WorkerProcess | None = None

    def execute_request(self, request: Message, is_cancelled: Callable[[], bool]) -> Message:
        """Return the reply to `request`, or a failure reason. Each attempt has its own scratch directory."""
        for _ in range(_MAX_ATTEMPTS):
            scratch = Path(request["scratch"], os.urandom(8).hex(), Path(request["output"]).name or "out")
            reply = self._send_request(request | {"scratch": str(scratch)}, is_cancelled)
            if not reply.get("died"):
                break
        return reply | {"scratch": str(scratch)}

    def _send_request(self, request: Message, is_cancelled: Callable[[], bool]) -> Message:
        if self._process and self._process.poll() is not None:
            self.close()
        process = self._process or self._start_process()
        process.send_line(json.dumps(request).encode())
        deadline_s = time.monotonic() + request["timeout_s"]
        while time.monotonic() < deadline_s and not is_cancelled():
            try:
                line = self._replies.get(timeout=POLL_INTERVAL_S)
            except queue.Empty:
                if process.poll() is None:
                    continue
                line = b""
            if line and line.endswith(b"\n"):
                return json.loads(line)
            stderr_tail = self._read_stderr_tail()
            self.close()
            return {"reason": _format_exit_reason(process.returncode, stderr_tail), "died": True}
        self.close(timeout_s=0)
        return {
            "reason": f"Stopped after {request['timeout_s']:g} s. If the case needs longer, increase `timeout_s`."
        }

    def _start_process(self) -> WorkerProcess:
        self._stderr_file = tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as the process
        self._replies: queue.Queue[bytes | None] = queue.Queue()
        self._process = WorkerProcess(
            ["-c", "from kbp_core.runner.serve import serve_requests; serve_requests()"],
            self._replies.put,
            environment=os.environ
            | dict.fromkeys(THREAD_VARIABLES, str(self.thread_count))
            | {"PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)},
            stderr=self._stderr_file,
        )
        return self._process

    def _read_stderr_tail(self) -> str:
        self._stderr_file.seek(max(self._stderr_file.seek(0, os.SEEK_END) - 200, 0))
        return self._stderr_file.read().decode(errors="replace").strip().rpartition("\n")[2]

    def close(self, timeout_s: float = 5) -> None:
        """Stop the process and its descendants. The next request starts a new process."""
        process, self._process = self._process, None
        if process:
            process.stop(timeout_s)
            self._stderr_file.close()


def _format_exit_reason(exit_code: int, stderr_tail: str) -> str:
    cause = signal.strsignal(-exit_code) if exit_code < 0 else f"exit code {exit_code}"
    return (
        f"Its worker process died each time ({'; '.join(filter(None, [cause, stderr_tail]))}). "
        "If memory ran out, reduce `jobs`, or increase `beamlet_mm` or `grid_mm`."
    )
