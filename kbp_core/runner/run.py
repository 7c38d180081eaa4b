"""Dispatches tasks to workers, and stores their results."""

import math
import shutil
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any, Self

from kbp_core import __version__
from kbp_core.errors import InputError
from kbp_core.progress import Progress, ignore_progress
from kbp_core.runner import cluster, local, resources
from kbp_core.runner.serve import format_os_error
from kbp_core.runner.snapshot import hash_job_code
from kbp_core.runner.store import ReplaceHook, ResultStore
from kbp_core.runner.task import TIMEOUT_S, Message, Task, TaskResult

Job = Callable[[Task], Any]
_PROGRESS_INTERVAL_S = 2


class Runner:
    """A context manager that runs jobs in worker processes and caches their results.

    Parameters
    ----------
    directory
        Where results are stored. It is locked while the runner is open.
    jobs
        The number of local workers. By default one per core, as far as each can have `memory_gb`.
    scheduler
        The address of a Dask scheduler whose workers share the file system, instead of `jobs`.
    timeout_s
        The time limit for each task.
    memory_gb
        The memory that one worker needs.
    progress
        Receives the stage and the completed fraction.
    before_replace
        Called with a task's output path and that output's current location, before an earlier
        output is moved or deleted.

    Raises
    ------
    InputError
        If `jobs`, `scheduler` or `timeout_s` is invalid.
    RunError
        On entry, if another run has locked `directory`.
    """

    def __init__(
        self,
        directory: Path,
        *,
        jobs: int | None = None,
        scheduler: str | None = None,
        timeout_s: float = TIMEOUT_S,
        memory_gb: float = 2,
        progress: Progress = ignore_progress,
        before_replace: ReplaceHook | None = None,
    ) -> None:
        if jobs is not None and scheduler:
            raise InputError("Set `jobs` or `scheduler`, not both: a cluster has its own number of workers.")
        if jobs is not None and jobs < 1:
            raise InputError(f"Invalid `jobs={jobs}`: expected at least 1.")
        if not timeout_s > 0:
            raise InputError(f"Invalid `timeout_s={timeout_s:g}`: expected a number of seconds above 0.")
        self.directory = directory.absolute()
        self.jobs, self.scheduler, self.timeout_s = jobs, scheduler, timeout_s
        self.memory_gb, self.progress = memory_gb, progress
        self.before_replace = before_replace

    def __enter__(self) -> Self:
        self._store, self._cleanup = ResultStore(self.directory, self.before_replace), ExitStack()
        self._cleanup.callback(self._store.close)
        self._idle_pool: local.WorkerPool | None = None
        self._cleanup.callback(self._close_idle_pool)
        return self

    def __exit__(self, *error: object) -> None:
        self._cleanup.close()

    def find_foreign_outputs(self, job: Job, tasks: Sequence[Task]) -> list[Path]:
        """Return the tasks' output paths that exist, but that no run wrote."""
        return [
            self.directory / task.output
            for task in tasks
            if self._store.is_foreign(get_import_path(job), task)
        ]

    def collect_results(self, job: Job, tasks: Sequence[Task], *, stage: str = "Working") -> list[TaskResult]:
        """Run like `run`, and return all results in the order of `tasks`."""
        results_by_name = {result.name: result for result in self.run(job, tasks, stage=stage)}
        return [results_by_name[task.name] for task in tasks]

    def run(self, job: Job, tasks: Sequence[Task], *, stage: str = "Working") -> Iterator[TaskResult]:
        """Run `job` on each task that has no current cached result.

        Parameters
        ----------
        job
            A module-level function that takes a `Task` and returns JSON.
        tasks
            Tasks with unique names.
        stage
            The label for progress reports.

        Returns
        -------
        Iterator[TaskResult]
            An iterator over the results in completion order. The runner does not keep them in memory.

        Raises
        ------
        ValueError
            If workers cannot import `job`, or a task name is repeated.
        """
        job_path, tasks_by_name = get_import_path(job), {task.name: task for task in tasks}
        if len(tasks_by_name) < len(tasks):
            raise ValueError("The names of `tasks` must be unique.")
        meter = _ProgressMeter(stage, len(tasks), self.progress)
        with self._cleanup.enter_context(ExitStack()) as stack:
            replies = stack.enter_context(closing(self._dispatch_tasks(job_path, tasks)))
            for reply in replies:
                result = self._store_reply(job_path, tasks_by_name[reply["name"]], reply)
                meter.record_result(result)
                yield result

    def _dispatch_tasks(self, job: list[str], tasks: Sequence[Task]) -> Generator[Message, None, None]:
        requests = (self._build_request(job, task) for task in tasks)
        if self.scheduler:
            code = {"code": hash_job_code(job[0])}
            requests = (request | code for request in requests)
            return cluster.dispatch_requests(requests, self.scheduler, self._store.scratch.name)
        return self._dispatch_locally(requests, len(tasks))

    def _dispatch_locally(
        self, requests: Iterator[Message], task_count: int
    ) -> Generator[Message, None, None]:
        """Use the previous run's workers if this run needs as many, and keep them for the next."""
        allocate_workers = partial(resources.allocate_workers, task_count, self.jobs, self.memory_gb)
        if self._idle_pool and self._idle_pool.allocation != allocate_workers():
            self._close_idle_pool()  # its memory is then available to the new workers
        pool, self._idle_pool = self._idle_pool or local.WorkerPool(*allocate_workers()), None
        yield from pool.dispatch_requests(requests)
        self._close_idle_pool()  # that of a nested run
        self._idle_pool = pool

    def _close_idle_pool(self) -> None:
        pool, self._idle_pool = self._idle_pool, None
        if pool:
            pool.close()

    def _build_request(self, job: list[str], task: Task) -> Message:
        record = self._store.find_finished_record(job, task)
        return {
            "version": __version__,
            "job": job,
            "name": task.name,
            "settings": dict(task.settings),
            "inputs": [str(path.absolute()) for path in task.inputs],
            "output": task.output,
            "scratch": str(self._store.scratch),
            "timeout_s": self.timeout_s,
            "known": {key: record[key] for key in ("inputs_sha256", "stamp") if record},
        }

    def _store_reply(self, job: list[str], task: Task, reply: Message) -> TaskResult:
        try:
            if reply.get("reused"):
                if not (record := self._store.find_finished_record(job, task)):
                    return TaskResult(
                        task.name, reason="Its result was removed during the run. Run it again."
                    )
                if record["stamp"] != reply["stamp"]:
                    self._store.write_record(job, task, record | {"stamp": reply["stamp"]})
                reply = record | reply
            elif "reason" not in reply:
                self._store.store_result(job, task, reply)
            elif not reply.get("unread"):  # keep earlier results if an input drive is temporarily unavailable
                self._store.archive_output(job, task)
        except OSError as error:
            return TaskResult(task.name, reason=format_os_error(error))
        finally:
            if "scratch" in reply:
                shutil.rmtree(Path(reply["scratch"]).parent, ignore_errors=True)
        return TaskResult(**{key: reply[key] for key in TaskResult.__annotations__ if key in reply})


def get_import_path(function: Callable[..., Any]) -> list[str]:
    """Return the module and name by which a worker imports `function`, or raise `ValueError` if it cannot."""
    if function.__module__ == "__main__" or not function.__qualname__.isidentifier():
        raise ValueError(
            f"Workers cannot import {function.__qualname__}. Define it at the top level of a module."
        )
    return [function.__module__, function.__qualname__]


class _ProgressMeter:
    """Reports the number of finished tasks, and estimates the remaining time from those that were computed."""

    def __init__(self, stage: str, total: int, progress: Progress) -> None:
        self.stage, self.total_count, self.progress = stage, total, progress
        self.done_count = self.computed_count = self.failed_count = 0
        self.started_s = self.reported_s = time.monotonic()
        progress(f"{stage} (0 of {total})", 0)

    def record_result(self, result: TaskResult) -> None:
        now_s = time.monotonic()
        self.done_count += 1
        self.failed_count += not result.ok
        self.computed_count += not (result.reused or result.bad_input)
        if now_s - self.reported_s < _PROGRESS_INTERVAL_S and self.done_count < self.total_count:
            return
        self.reported_s, parts = now_s, [f"{self.done_count} of {self.total_count}"]
        if self.failed_count:
            parts.append(f"{self.failed_count} failed")
        if self.computed_count and self.done_count < self.total_count:
            remaining_s = (
                (now_s - self.started_s) / self.computed_count * (self.total_count - self.done_count)
            )
            parts.append(f"about {_format_duration(remaining_s)} left")
        self.progress(f"{self.stage} ({', '.join(parts)})", self.done_count / self.total_count)


def _format_duration(seconds: float) -> str:
    if seconds < 90:
        return f"{math.ceil(seconds)} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
