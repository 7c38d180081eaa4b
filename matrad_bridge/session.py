"""A managed Octave session. Arguments and results are passed in MAT files, so no text is evaluated as code."""

import json
import os
import queue
import shlex
import subprocess
import time
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from kbp_core.errors import RunError
from kbp_core.files import create_temporary_directory
from kbp_core.matio.storage import open_variables, save_variables
from kbp_core.matio.values import create_cell, get_fields, get_text
from kbp_core.processes import WorkerProcess
from kbp_core.progress import Progress, ignore_progress
from matrad_bridge.install import M_FOLDER, build_octave_environment, find_octave, require_oct2py

_POLL_INTERVAL_S = 0.25
_OCTAVE_FLAGS = ("--no-init-file", "--no-history", "--no-window-system")
MessageQueue = queue.Queue[list[str]]


class OctaveSession:
    """One Octave process, which runs until `close`. It is not thread-safe. `timeout_s` limits each call.

    An error in Octave leaves the session open. A timeout, a cancellation or a crash closes it.
    """

    def __init__(self, *, timeout_s: float | None = None) -> None:
        require_oct2py()
        self.timeout_s = timeout_s
        self._cleanup = ExitStack()
        self.close = weakref.finalize(self, self._cleanup.close)
        self.directory = self._cleanup.enter_context(create_temporary_directory())
        self._messages: MessageQueue = queue.Queue()
        try:
            self._start_worker()
        except BaseException:
            self.close()
            raise

    def _start_worker(self) -> None:
        if '"' in str(self.directory):  # oct2py puts its working directory between quotes
            raise RunError(
                f"Octave cannot work in {self.directory}. Set TMPDIR to a directory without quotes."
            )
        overrides = {
            "TMPDIR": str(self.directory),
            "TEMP": str(self.directory),
            "KBP_M_PATH": os.pathsep.join(map(str, (M_FOLDER, M_FOLDER / "session"))),
            # oct2py first asks this command for its version, and passes OCTAVE_CLI_OPTIONS only afterwards.
            "OCTAVE_EXECUTABLE": shlex.join([str(find_octave()), *_OCTAVE_FLAGS]),
            "OCTAVE_CLI_OPTIONS": "",
            "OCT2PY_TEMP_DIR": str(self.directory),
            "OCT2PY_LOAD_OCTAVERC": "false",
            "OCT2PY_BACKEND": "disable",
        }
        # Drop the user's own oct2py settings, such as a timeout.
        inherited = {
            k: v for k, v in build_octave_environment().items() if not k.upper().startswith("OCT2PY_")
        }
        self._worker = WorkerProcess(
            [str(Path(__file__).with_name("worker.py")), str(self.directory)],
            partial(_queue_message, self._messages),
            environment=inherited | overrides,
            working_directory=self.directory,
            stderr=subprocess.STDOUT,
        )
        self._cleanup.callback(self._worker.stop)
        self._cleanup.callback(self._worker.track_descendants)  # runs first: Octave has a session of its own

    def __enter__(self) -> "OctaveSession":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    @property
    def is_open(self) -> bool:
        return self.close.alive

    def call(
        self,
        function: str,
        *arguments: Any,
        stage: str = "Running Octave",
        progress: Progress = ignore_progress,
        parse_progress: Callable[[str], float | None] = lambda line: None,
    ) -> Any:
        """Call an Octave function.

        Parameters
        ----------
        function, arguments
            The function's name, and values that `kbp_core.matio` can write.
        stage
            The name of the step, for `progress` and for error messages.
        progress
            Called several times a second. It may raise to cancel.
        parse_progress
            Returns the completed fraction that a line of Octave's output states, or None.

        Returns
        -------
        Any
            The first output, to be read with `kbp_core.matio.values`, or None if there is none.

        Raises
        ------
        RunError
            If the function fails or times out, Octave exits, or the session is closed.
        """
        if not self.is_open:
            raise RunError("The Octave session is closed. Open a new one.")
        try:
            save_variables(
                self.directory / "request.mat",
                {"name": function, "args": create_cell(arguments)},
                compression_level=0,
            )
            self._worker.send_line(b"")
            self._wait_for_reply(stage, progress, parse_progress)
            with open_variables(self.directory / "reply.mat") as variables:
                reply = get_fields(variables["reply"])
        except BaseException:
            self.close()
            raise
        if "error" in reply:
            raise RunError(f"{stage} failed in Octave: {get_text(reply['error']).strip()}")
        return reply.get("value")

    def _wait_for_reply(
        self, stage: str, progress: Progress, parse_progress: Callable[[str], float | None]
    ) -> None:
        start_s = next_report_s = time.monotonic()
        fraction, last_lines = None, deque[str](maxlen=3)
        while True:
            if (current_s := time.monotonic()) >= next_report_s:
                next_report_s = current_s + _POLL_INTERVAL_S
                progress(stage, fraction)
            if self.timeout_s is not None and current_s - start_s > self.timeout_s:
                raise RunError(
                    f"{stage} took more than {self.timeout_s:g} s, and Octave was stopped. "
                    "Choose a coarser `grid_mm` or `beamlet_mm`, or a larger `timeout_s`."
                )
            try:
                kind, line = self._messages.get(timeout=_POLL_INTERVAL_S)
            except queue.Empty:
                continue
            if kind == "done":
                self._worker.track_descendants()  # so that they are stopped even if the worker exits first
                return
            if line.strip():
                last_lines.append(line.strip()[-200:])
            if kind == "failed":
                raise RunError(
                    f"{stage} failed: Octave stopped ({' / '.join(last_lines) or 'killed'}). "
                    "If memory ran out, choose a coarser `grid_mm` or `beamlet_mm`; otherwise run kbp doctor."
                )
            fraction = fraction if (parsed_fraction := parse_progress(line)) is None else parsed_fraction


def _queue_message(messages: MessageQueue, line: bytes | None) -> None:
    if line is None:
        return messages.put(["failed", ""])
    try:
        kind, content = json.loads(line)
    except (ValueError, TypeError):  # a library's own output
        kind, content = "output", line.decode(errors="replace")
    messages.put([kind, content])
