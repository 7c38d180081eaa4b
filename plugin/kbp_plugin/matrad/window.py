"""Open matRad's window on a case."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from kbp_core.errors import RunError
from kbp_core.files import create_temporary_directory
from kbp_core.processes import DETACHED_FLAGS
from kbp_core.progress import Progress, ignore_progress
from kbp_plugin.matrad.startup import BUTTON_DIRECTORY
from matrad_bridge import M_FOLDER, build_octave_environment, find_matrad, find_octave

_OPEN_TIMEOUT_S = 600


def open_window(
    write_case: Callable[[Path], object], matrad: str | None = None, progress: Progress = ignore_progress
) -> int:
    """Open matRad's window under Octave on the file that `write_case` writes. Return Octave's process ID.

    The window outlives this process, and Octave exits when it is closed.
    """
    root, octave = find_matrad(matrad), find_octave()
    with create_temporary_directory() as directory:
        progress("Writing the case", None)
        write_case(case_path := Path(directory, "case.mat"))
        variables = {
            "KBP_CASE": str(case_path),
            "KBP_PYTHON": sys.executable,
            "KBP_M_PATH": os.pathsep.join(map(str, (root, BUTTON_DIRECTORY, M_FOLDER))),
        }
        command = [str(octave), "--no-gui", "--quiet", "--eval", "addpath(getenv('KBP_M_PATH')); kbp_open"]
        with (log_path := Path(directory, "log")).open("wb") as output:
            process = subprocess.Popen(
                command,
                env=build_octave_environment() | variables,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=output,
                start_new_session=True,
                creationflags=DETACHED_FLAGS,
            )
        try:
            deadline_s = time.monotonic() + _OPEN_TIMEOUT_S
            while case_path.exists():  # kbp_open removes it once the window is open
                progress("Opening matRad", None)
                if process.poll() is not None or time.monotonic() > deadline_s:
                    errors = [
                        line for line in log_path.read_text(errors="replace").splitlines() if "error" in line
                    ]
                    raise RunError(
                        f"matRad's window did not open ({errors[0] if errors else 'Octave gave no reason'}). "
                        "Run kbp doctor, or save the case and load it in matRad."
                    )
                time.sleep(0.1)
        except BaseException:
            process.kill()
            process.wait()
            raise
    return process.pid
