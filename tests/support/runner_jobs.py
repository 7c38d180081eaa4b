"""Jobs that workers can import. Each case is a text file with a command for `run_command`."""

import errno
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

from kbp_core.errors import InputError


def _log_process(task, pid):
    with Path(task.settings["log"]).open("a") as file:
        file.write(f"{task.name} {pid}\n")


def run_command(task):
    text = task.inputs[0].read_text()
    _log_process(task, os.getpid())
    if task.output:
        task.scratch.mkdir()
        (task.scratch / "result.txt").write_text(text)
    print("noise on stdout")  # noqa: T201
    match text.split():
        case ["corrupt"]:
            raise InputError("It is corrupt.")
        case ["bug"]:
            return 1 / 0
        case ["full"]:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        case ["hang"]:
            re.match(r"(a+)+$", "a" * 80 + "b")  # never releases the GIL
        case ["child"]:
            child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
            _log_process(task, child.pid)
            child.wait()
        case ["die"]:
            os.kill(os.getpid(), signal.SIGKILL)
        case ["exit"]:
            sys.exit("fatal error")
        case ["change"]:
            task.inputs[0].write_text("changed")
        case ["wait", flag]:
            while not Path(flag).exists():
                time.sleep(0.02)
    return {"text": text, "factor": task.settings.get("factor")}


def get_thread_count(task):
    return int(os.environ["OPENBLAS_NUM_THREADS"])
