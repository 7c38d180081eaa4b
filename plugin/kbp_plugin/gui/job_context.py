"""The callbacks that the worker gives to each job."""

from collections.abc import Callable
from typing import NamedTuple

from kbp_core.progress import Progress


class JobContext(NamedTuple):
    """`progress` raises when the job is cancelled. `send_update` sends an intermediate result to the window."""

    progress: Progress
    send_update: Callable[[object], None]
    is_stop_requested: Callable[[], bool]
