"""Workers on this machine. They communicate through pipes, so no port is opened."""

import queue
import threading
from collections.abc import Generator, Iterator

from kbp_core.runner.task import Message
from kbp_core.runner.worker import POLL_INTERVAL_S, Worker

_ReplyQueue = queue.Queue[Message | BaseException]


class WorkerPool:
    """Worker processes that serve successive runs, since each needs a second for its imports."""

    def __init__(self, worker_count: int, thread_count: int) -> None:
        self.allocation = worker_count, thread_count
        self._requests: queue.Queue[tuple[Message, _ReplyQueue] | None] = queue.Queue()
        self._stop_event = threading.Event()
        self._supervisors = [
            threading.Thread(target=self._supervise_worker, args=(Worker(thread_count),), daemon=True)
            for _ in range(worker_count)
        ]
        for supervisor in self._supervisors:
            supervisor.start()

    def dispatch_requests(self, requests: Iterator[Message]) -> Generator[Message, None, None]:
        """Yield each request's reply, with its "name", in completion order. An early exit closes the pool."""
        replies: _ReplyQueue = queue.Queue()
        try:
            pending_count = 0
            for request in requests:
                self._requests.put((request, replies))
                pending_count += 1
                if pending_count > 2 * len(self._supervisors):
                    pending_count -= 1
                    yield _get_reply(replies)
            for _ in range(pending_count):
                yield _get_reply(replies)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Cancel the requests in progress, and stop the workers."""
        self._stop_event.set()
        for _ in self._supervisors:
            self._requests.put(None)
        for supervisor in self._supervisors:
            supervisor.join()

    def _supervise_worker(self, worker: Worker) -> None:
        while (item := self._requests.get()) and not self._stop_event.is_set():
            request, replies = item
            try:
                replies.put(
                    worker.execute_request(request, self._stop_event.is_set) | {"name": request["name"]}
                )
            except BaseException as error:
                replies.put(error)
        worker.close()


def _get_reply(replies: _ReplyQueue) -> Message:
    while True:
        try:
            reply = replies.get(timeout=POLL_INTERVAL_S)
        except queue.Empty:  # on Windows, Ctrl-C does not interrupt a wait without a timeout
            continue
        if isinstance(reply, BaseException):
            raise reply
        return reply
