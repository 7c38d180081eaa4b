import contextlib
import time

import psutil


def wait_until(condition, timeout_s=60):
    deadline_s = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline_s, f"the condition was not met within {timeout_s} s"
        time.sleep(0.02)
    return result


def has_process_exited(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True
