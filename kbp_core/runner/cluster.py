"""Workers on a Dask cluster. Each Dask thread owns a worker process, which isolates the cluster from crashes."""

import contextlib
import logging
import threading
from collections.abc import Generator, Iterator
from itertools import islice

from kbp_core.errors import InputError, RunError
from kbp_core.runner.task import Message
from kbp_core.runner.worker import Worker

_MAX_QUEUED_REQUESTS = 2000  # enough for a cluster that grows with its queue
_CONNECT_TIMEOUT_S = 10
_IDLE_TIMEOUT_S = 30  # stops the worker processes of a run that was killed

_idle_workers: dict[int, tuple[str, Worker, threading.Timer]] = {}  # thread ID -> (run ID, worker, timer)
_idle_lock = threading.Lock()


def dispatch_requests(
    requests: Iterator[Message], address: str, run_id: str
) -> Generator[Message, None, None]:
    """Yield each request's reply, with its "name", in completion order. Dask retries tasks of lost machines."""
    try:
        import distributed
    except ImportError:
        raise InputError("`scheduler` requires Dask. Install matrad-kbp with its extra 'cluster'.") from None
    try:
        client = distributed.Client(address, timeout=_CONNECT_TIMEOUT_S, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f'`scheduler="{address}"`: no Dask scheduler responds ({error}). '
            "Use the address that the scheduler printed."
        ) from None
    with client:
        if not client.nthreads():
            logging.getLogger("kbp_core").info("Waiting for the cluster's first worker.")
        futures, names = distributed.as_completed(loop=client.loop), {}

        def submit_requests(count: int) -> None:
            for request in islice(requests, count):
                future = client.submit(_execute_request, request, run_id, pure=False)
                names[future.key] = request["name"]
                futures.add(future)

        submit_requests(_MAX_QUEUED_REQUESTS)
        for future in futures:
            try:
                reply = future.result()
            except distributed.KilledWorker:
                reply = {"reason": "Each Dask worker that took this case was lost. Run the command again."}
            except Exception as error:
                raise RunError(
                    f"The cluster at {address} failed ({type(error).__name__}: {error}). Check that it runs and "
                    "that its scheduler and workers have matrad-kbp, then run the command again: "
                    "finished cases are kept."
                ) from None
            yield reply | {"name": names.pop(future.key)}
            future.release()
            submit_requests(1)
        with contextlib.suppress(OSError):
            client.run(_stop_idle_workers, run_id, on_error="ignore")


def _execute_request(request: Message, run_id: str) -> Message:
    from distributed import get_worker

    dask_worker, thread_id = get_worker(), threading.get_ident()
    state = dask_worker.state.tasks[dask_worker.get_current_task()]
    with _idle_lock:
        last_run_id, worker, timer = _idle_workers.pop(thread_id, (run_id, Worker(thread_count=1), None))
    if timer:
        timer.cancel()
    if last_run_id != run_id:
        worker.close()
    try:
        return worker.execute_request(request, lambda: state.state == "cancelled")
    finally:
        timer = threading.Timer(_IDLE_TIMEOUT_S, _stop_idle_worker, (thread_id,))
        timer.daemon = True
        with _idle_lock:
            _idle_workers[thread_id] = run_id, worker, timer
        timer.start()


def _stop_idle_worker(thread_id: int) -> None:
    with _idle_lock:
        idle = _idle_workers.pop(thread_id, None)
    if idle:
        idle[2].cancel()
        idle[1].close()


def _stop_idle_workers(run_id: str) -> None:
    for thread_id, (last_run_id, *_) in _idle_workers.copy().items():
        if last_run_id == run_id:
            _stop_idle_worker(thread_id)
