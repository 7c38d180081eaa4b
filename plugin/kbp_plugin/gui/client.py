"""The window's connection to the worker process."""

import contextlib
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from PyQt5.QtCore import QObject, pyqtSignal

from kbp_core.processes import WorkerProcess
from kbp_plugin.gui.serialization import read_message, write_message


@dataclass
class PendingJob:
    """A submitted job's callbacks and progress. The jobs of one `channel` run in order."""

    channel: str
    on_result: Callable[[Any], None]
    on_error: Callable[[str], None]
    stage: str
    completed_fraction: float | None = None
    on_update: Callable[[Any], None] = lambda update: None  # called with each intermediate result
    is_stopping: bool = False


class WorkerClient(QObject):
    """Submits jobs, and runs their callbacks on the GUI thread. A cancelled job's callbacks never run."""

    progress_changed = pyqtSignal()
    log_received = pyqtSignal(str)
    worker_exited = pyqtSignal()
    _message_received = pyqtSignal(object, object)

    def __init__(self) -> None:
        super().__init__()
        self.pending_jobs: dict[int, PendingJob] = {}
        self.process: Any = None
        self._job_ids = itertools.count()
        self._message_received.connect(self._dispatch_message)
        self._start_worker()

    def submit_job(self, job: PendingJob, method: str, *arguments: Any) -> None:
        """Call the `method` of `WorkerJobs` with `arguments`, starting a worker if none is running."""
        if self.process is None:
            self._start_worker()
        self.pending_jobs[job_id := next(self._job_ids)] = job
        self._send_message(job_id=job_id, channel=job.channel, method=method, arguments=arguments)

    def find_job(self, *channels: str) -> PendingJob | None:
        """Return the oldest pending job of the first of `channels` that has one."""
        jobs = self.pending_jobs.values()
        return next((job for channel in channels for job in jobs if job.channel == channel), None)

    def cancel_jobs(self, *channels: str) -> None:
        """Cancel every pending job of `channels`."""
        for job_id in [job_id for job_id, job in self.pending_jobs.items() if job.channel in channels]:
            del self.pending_jobs[job_id]
            self._send_message(cancel=job_id)

    def stop_jobs(self, channel: str) -> None:
        """Ask the pending jobs of `channel` to return their best result so far."""
        for job_id, job in self.pending_jobs.items():
            if job.channel == channel:
                job.is_stopping = True
                self._send_message(stop=job_id)

    def stop_worker(self) -> None:
        """Make the worker exit, even while it reads a case. The next job starts another."""
        self.pending_jobs.clear()
        if process := self.process:
            self.process = None
            process.request_exit()

    def _start_worker(self) -> None:
        self._worker_id = object()  # distinguishes this worker's messages from those of a stopped one
        self.process = WorkerProcess(
            ["-m", "kbp_plugin.gui.worker"],
            partial(self._emit_message, self._worker_id),
            read_message=read_message,
        )

    def _send_message(self, **message: Any) -> None:
        with contextlib.suppress(OSError):  # the reader thread reports a worker that has exited
            write_message(self.process.stdin, message)

    def _emit_message(self, worker_id: object, message: dict[str, Any] | None) -> None:
        with contextlib.suppress(RuntimeError):  # the window may have been deleted
            self._message_received.emit(worker_id, message)

    def _dispatch_message(self, worker_id: object, message: dict[str, Any] | None) -> None:
        if self.process is None or worker_id is not self._worker_id:
            return
        if message is None:
            self.stop_worker()
            self.worker_exited.emit()
        elif "log" in message:
            self.log_received.emit(message["log"])
        elif job := self.pending_jobs.get(message["job_id"]):
            if "update" in message:
                return job.on_update(message["update"])
            if "stage" in message:
                job.stage, job.completed_fraction = message["stage"], message["completed_fraction"]
                self.progress_changed.emit()
                return
            del self.pending_jobs[message["job_id"]]
            if "error" in message:
                job.on_error(message["error"])
            else:
                job.on_result(message["result"])
