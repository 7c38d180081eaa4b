"""Shared code of the batch benchmarks: small simulated cohorts, and monitoring of a `kbp batch` process."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil

COARSE_OPTIONS = ("--beamlet", "15", "--grid", "8")
SINGLE_THREAD_ENV = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS"), "1")


def simulate_patient(seed):
    from kbp_core.simulate.pelvis import create_pelvis_case

    return create_pelvis_case(seed, pixel_mm=5, slice_mm=5)


def write_valid_cases(directory, count, *, distinct=20):
    """Write `count` cases, every fifth as DICOM. Those after `distinct` are copies, but are still planned."""
    from kbp_core.case.dicom import write_dicom
    from kbp_core.case.matfile import write_case

    directory.mkdir(parents=True, exist_ok=True)
    paths = [directory / (f"p{i:04d}" if i % distinct % 5 == 4 else f"p{i:04d}.mat") for i in range(count)]
    for i, path in enumerate(paths):
        if path.exists():
            continue
        if i >= distinct:
            (shutil.copy if path.suffix else shutil.copytree)(paths[i % distinct], path)
        elif path.suffix:
            write_case(path, simulate_patient(i))
        else:
            write_dicom(simulate_patient(i), path, label=path.name)
    return directory


class BatchProcess:
    """`kbp batch` running in a subprocess."""

    def __init__(self, cohort, output_directory, *options):
        self.output_directory, self.started_s = output_directory, time.perf_counter()
        self.process = psutil.Popen(
            [
                sys.executable,
                "-m",
                "kbp_plugin",
                "batch",
                cohort,
                "--out",
                output_directory,
                "--json",
                *options,
            ],
            env=os.environ | SINGLE_THREAD_ENV,
            stdout=(stdout := Path(f"{output_directory}.json").open("w")),  # noqa: SIM115
            stderr=subprocess.DEVNULL,
        )
        stdout.close()

    def list_children(self):
        return self.process.children(recursive=True)

    def wait_for_results(self, count):
        while len(read_result_mtimes(self.output_directory)) < count:
            assert self.process.poll() is None, "the batch exited before it wrote enough results"
            time.sleep(0.1)

    def collect_rows(self):
        self.process.wait()
        self.seconds = time.perf_counter() - self.started_s
        return json.loads(Path(f"{self.output_directory}.json").read_text())["cases"]


def find_surviving_processes(processes, timeout_s=5):
    """Return the `processes` that are still running after `timeout_s`."""

    def is_running(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    deadline_s = time.monotonic() + timeout_s
    while (processes := list(filter(is_running, processes))) and time.monotonic() < deadline_s:
        time.sleep(0.05)
    return processes


def read_result_mtimes(output_directory):
    """Map each finished case to the modification time of its result, in nanoseconds."""
    return {
        path.parent.name: path.stat().st_mtime_ns for path in output_directory.glob("cases/*/result.json")
    }


def read_results(output_directory):
    """Map each finished case to its result, with the run time set to 0."""
    paths = output_directory.glob("cases/*/result.json")
    return {path.parent.name: json.loads(path.read_text()) | {"seconds": 0} for path in paths}
