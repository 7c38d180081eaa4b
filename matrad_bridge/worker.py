"""The process that imports oct2py, run by `OctaveSession` in the session's directory.

It is a separate process because importing oct2py starts an Octave, takes over Ctrl-C and changes the
environment, and because it must clean up if the parent process is killed.
Each line on stdin triggers one request. Each line on stdout is JSON: [kind, text].
"""

import contextlib
import json
import os
import queue
import shutil
import sys
import threading
from pathlib import Path

import psutil


def _send_message(kind: str, text: str = "") -> None:
    with contextlib.suppress(OSError):  # `_clean_up_on_disconnect` handles a closed pipe
        os.write(1, json.dumps([kind, text]).encode() + b"\n")


def _read_requests(descriptor: int, requests: "queue.Queue[bool]") -> None:
    while os.read(descriptor, 1):
        requests.put(True)


def _clean_up_on_disconnect(reader_thread: threading.Thread, parent: psutil.Process, directory: Path) -> None:
    while reader_thread.is_alive() and parent.is_running():
        reader_thread.join(0.2)
    for child in reversed(psutil.Process().children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            child.kill()
            child.wait(0.5)
    os.chdir(directory.parent)
    shutil.rmtree(directory, ignore_errors=True)
    os._exit(0)


def main(directory: Path) -> None:
    requests: queue.Queue[bool] = queue.Queue()
    # On Windows, NumPy and an Octave that inherits stdin deadlock on loading while a thread is reading it.
    descriptor = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    reader_thread = threading.Thread(target=_read_requests, args=(descriptor, requests), daemon=True)
    reader_thread.start()
    threading.Thread(
        target=_clean_up_on_disconnect, args=(reader_thread, psutil.Process().parent(), directory)
    ).start()
    try:
        from oct2py import octave

        octave.restart = lambda: None  # or oct2py would replace an Octave that was stopped
        octave.eval("addpath(getenv('KBP_M_PATH'));")
        while requests.get():
            octave.feval("kbp_serve", nout=0, stream_handler=lambda line: _send_message("output", line))
            _send_message("done")
    except Exception as error:  # the session reports any error, and stops this process
        _send_message("failed", str(error))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
