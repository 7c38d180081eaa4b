"""The worker process of the panel. A thread would not do: reading DICOM and compiling kernels hold the GIL."""

import logging
import os
import threading
import time
import traceback
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from kbp_core.errors import KbpError
from kbp_core.processes import open_worker_streams
from kbp_plugin.gui.job_context import JobContext
from kbp_plugin.gui.serialization import read_message, write_message

_PROGRESS_INTERVAL_S = 0.1


class _JobCancelled(BaseException):
    """Raised from the progress callback. It is no `Exception`, so that no error handler catches it."""


class _JobServer(logging.Handler):
    """Runs each channel's jobs in order on a thread of its own, and forwards log records to the window."""

    def __init__(self, response_stream: Any) -> None:
        from kbp_plugin.gui.jobs import WorkerJobs

        super().__init__()
        self._jobs, self._response_stream, self._send_lock = WorkerJobs(), response_stream, threading.Lock()
        self._executors: dict[str, ThreadPoolExecutor] = defaultdict(lambda: ThreadPoolExecutor(1))
        self._active_job_ids: set[int] = set()
        self._stopped_job_ids: set[int] = set()

    def serve_requests(self, request_stream: Any) -> None:
        """Run, stop and cancel jobs until `request_stream` closes."""
        while message := read_message(request_stream):
            if "cancel" in message:
                self._active_job_ids.discard(message["cancel"])
            elif "stop" in message:
                self._stopped_job_ids.add(message["stop"])
            else:
                self._active_job_ids.add(message["job_id"])
                self._executors[message["channel"]].submit(self._run_job, message)
        self._active_job_ids.clear()
        self._executors["write"].shutdown()  # waits for a file or a decision that is being written

    def emit(self, record: logging.LogRecord) -> None:
        self._send_message(log=record.getMessage())

    def _send_message(self, **message: Any) -> None:
        try:
            with self._send_lock:
                write_message(self._response_stream, message)
        except OSError:
            self._active_job_ids.clear()

    def _run_job(self, message: dict[str, Any]) -> None:
        job_id, last_stage, last_report_s = message["job_id"], "", 0.0

        def report_progress(stage: str, completed_fraction: float | None) -> None:
            nonlocal last_stage, last_report_s
            if job_id not in self._active_job_ids:
                raise _JobCancelled
            if stage != last_stage or time.monotonic() > last_report_s + _PROGRESS_INTERVAL_S:
                last_stage, last_report_s = stage, time.monotonic()
                self._send_message(job_id=job_id, stage=stage, completed_fraction=completed_fraction)

        context = JobContext(
            report_progress,
            lambda update: self._send_message(job_id=job_id, update=update),
            lambda: job_id in self._stopped_job_ids,
        )
        try:
            if job_id in self._active_job_ids or message["channel"] == "write":
                method = getattr(self._jobs, message["method"])
                result = method(*message["arguments"], context=context)
                self._send_message(job_id=job_id, result=result)
        except _JobCancelled:
            pass
        except (KbpError, OSError) as error:
            self._send_message(job_id=job_id, error=str(error))
        except MemoryError:
            self._send_message(job_id=job_id, error="Out of memory. Use a larger `beamlet_mm` or `grid_mm`.")
        except Exception as error:  # the case stays open after a bug
            traceback.print_exc()
            self._send_message(job_id=job_id, error=f"Internal error ({error!r}). Please report it.")
        self._active_job_ids.discard(job_id)


def main() -> None:
    """Serve the requests on standard input, and respond on standard output."""
    request_stream, response_stream = open_worker_streams()
    server = _JobServer(response_stream)
    logger = logging.getLogger("kbp_core")
    logger.setLevel(logging.INFO)
    logger.addHandler(server)
    server.serve_requests(request_stream)
    os._exit(0)  # does not wait for cancelled jobs


if __name__ == "__main__":
    main()
