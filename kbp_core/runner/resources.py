"""Allocation of one machine's cores and memory to workers."""

import os
from pathlib import Path

THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMBA_NUM_THREADS",
)
_CGROUP = Path("/sys/fs/cgroup")


def get_available_bytes() -> int:
    """Return the available memory, within the container's limit if there is one."""
    import psutil

    available_bytes = psutil.virtual_memory().available
    try:
        usage = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        return min(available_bytes, int((_CGROUP / "memory.max").read_text()) - int(usage["anon"]))
    except (OSError, ValueError, KeyError):
        return available_bytes


def allocate_workers(task_count: int, jobs: int | None, memory_gb: float) -> tuple[int, int]:
    """Return the worker count and the threads per worker: by default one worker per core, if memory allows."""
    from joblib import cpu_count  # respects container and scheduler limits

    core_count = cpu_count()
    worker_count = max(
        min(jobs or min(core_count, int(get_available_bytes() / 1e9 / memory_gb)), task_count), 1
    )
    thread_limits = [int(text) for name in THREAD_VARIABLES if (text := os.environ.get(name, "")).isdecimal()]
    return worker_count, max(min([core_count // worker_count, *thread_limits]), 1)
