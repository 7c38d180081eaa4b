"""A worker process. Each line of JSON on stdin is a request, and is answered by a line on stdout."""

import ctypes
import gc
import json
import os
import queue
import signal
import sys
import threading
import time
import traceback
from importlib import import_module
from pathlib import Path
from typing import IO

from kbp_core import __version__
from kbp_core.errors import OS_ERROR_REMEDY, InputError, KbpError, RunError
from kbp_core.hashing import list_files
from kbp_core.processes import open_worker_streams
from kbp_core.runner.snapshot import FileSnapshot, hash_job_code
from kbp_core.runner.task import Message, Task

_PR_SET_PDEATHSIG = 1
_EXIT_TIMEOUT_S = 3


def serve_requests() -> None:
    if sys.platform == "linux":  # also kills a job that holds the GIL and blocks `_read_requests`
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    request_stream, replies = open_worker_streams()
    requests: queue.Queue[bytes] = queue.Queue()
    threading.Thread(target=_read_requests, args=(request_stream, requests), daemon=True).start()
    gc.set_threshold(10_000)  # by default, imports and DICOM parsing cause many full collections
    while line := requests.get():
        replies.write(_handle_request(json.loads(line)).encode() + b"\n")
        replies.flush()
        gc.collect()
        gc.freeze()  # what outlives a request is modules and caches, which need no further traversal


def _read_requests(request_stream: IO[bytes], requests: "queue.Queue[bytes]") -> None:
    for line in request_stream:
        requests.put(line)
    requests.put(b"")
    time.sleep(_EXIT_TIMEOUT_S)
    os._exit(1)


def _handle_request(request: Message) -> str:
    started_s, inputs = time.perf_counter(), tuple(map(Path, request["inputs"]))
    try:
        _check_installation(request)
        snapshot, cached = FileSnapshot(inputs), request["known"]
        sha256 = (
            cached["inputs_sha256"] if cached.get("stamp") == snapshot.stamp else snapshot.compute_sha256()
        )
    except Exception as error:
        return json.dumps(_serialize_failure(error) | {"unread": True})
    reply: Message = {"inputs_sha256": sha256, "stamp": snapshot.stamp if snapshot.is_stable else ""}
    if sha256 == cached.get("inputs_sha256"):
        return json.dumps(reply | {"reused": True})
    try:
        scratch = Path(request["scratch"])
        scratch.parent.mkdir()
        module, name = request["job"]
        task = Task(request["name"], request["settings"], inputs, request["output"], scratch, sha256)
        value = getattr(import_module(module), name)(task)
        for path in list_files(scratch):
            with path.open("rb+") as file:
                os.fsync(file.fileno())  # a full disk may only show here
        if FileSnapshot(inputs).stamp != snapshot.stamp:
            raise RunError("The case's files changed while it was being processed. Run the command again.")
        return json.dumps(reply | {"value": value, "seconds": time.perf_counter() - started_s})
    except Exception as error:
        reply |= _serialize_failure(error)
        reply["reason"] = reply["reason"].replace(request["scratch"], request["output"])
        return json.dumps(reply | {"seconds": time.perf_counter() - started_s})


def _check_installation(request: Message) -> None:
    if request["version"] != __version__:
        raise RunError(
            f"A worker has matrad-kbp {__version__}. Install {request['version']} on every machine."
        )
    if "code" in request and request["code"] != hash_job_code(request["job"][0]):
        raise RunError(
            f"A worker has other code, though its matrad-kbp is {__version__} too. "
            "Install the same revision on every machine."
        )
    if not (directory := Path(request["scratch"]).parents[1]).is_dir():
        raise RunError(
            f"A worker cannot see {directory}. All machines must share the cohort and output directories."
        )


def _serialize_failure(error: Exception) -> Message:
    if isinstance(error, KbpError):
        reason = str(error)
    elif isinstance(error, MemoryError):
        reason = "Out of memory. Reduce `jobs`, or increase `beamlet_mm` or `grid_mm`."
    elif isinstance(error, OSError):
        reason = format_os_error(error)
    else:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        reason = (
            f"Unexpected {type(error).__name__} at {Path(frame.filename).name}:{frame.lineno} ({error}). "
            "Please report it."
        )
    return {"reason": reason or type(error).__name__, "bad_input": isinstance(error, InputError)}


def format_os_error(error: OSError) -> str:
    """Return the failure reason for an `OSError`, with a remedy."""
    return f"{error}. {OS_ERROR_REMEDY}"
