"""Shared code of the comparison benchmarks: run one job in a new process, and measure time and peak memory.

A job is a function of this package that takes and returns JSON. Peers' jobs run under the peers' own
interpreter, so this module imports neither side at module level.
"""

import argparse
import importlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[1]
Record = dict[str, Any]


class ComparisonRow(NamedTuple):
    """One line of the table of ratios."""

    description: str
    kbp: str
    peer: str
    ratio: str


def format_row(description: str, record: Record, peer: str, peer_record: Record, name: str) -> ComparisonRow:
    """Format both sides' wall time for the step `name`, and their processes' peak memory."""
    summary, peer_summary = (
        f"{side[f'{name}_s']:.3g} s, {side['peak_gb']:.2f} GB" for side in (record, peer_record)
    )
    ratio, cpu_ratio = (peer_record[key] / record[key] for key in (f"{name}_s", f"{name}_cpu_s"))
    return ComparisonRow(description, summary, f"{peer}: {peer_summary}", f"{ratio:.0f} ({cpu_ratio:.0f})")


def run_kbp(*arguments: object, threads: int) -> Record:
    """Run and measure a whole `kbp` command."""
    return run_process([sys.executable, "-m", "kbp_plugin", *map(str, arguments)], threads=threads)


def create_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--peer-python", required=True, help="an interpreter that has pyRadPlan")
    parser.add_argument("--threads", type=int, default=2, help="thread limit of each side")
    return parser


def get_thread_limits(threads: int) -> dict[str, str]:
    return dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS"), str(threads))


def get_peak_gb(usage: Any) -> float:
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def build_job_command(
    job: str, arguments: Record, result_path: Path, python: str = sys.executable
) -> list[str]:
    return [python, "-m", "benchmarks.peers", job, json.dumps(arguments, default=str), str(result_path)]


def run_process(command: Sequence[str], *, threads: int) -> Record:
    """Run `command`, and return its `process_s`, `process_cpu_s` and `peak_gb`."""
    limits = get_thread_limits(threads)
    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        process = subprocess.Popen(
            command, cwd=ROOT, env=os.environ | limits, stdin=subprocess.DEVNULL, stdout=log, stderr=log
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            log.seek(0)
            raise RuntimeError(f"{' '.join(command)} failed:\n{log.read()[-3000:]}")
    return {
        "process_s": seconds,
        "process_cpu_s": usage.ru_utime + usage.ru_stime,
        "peak_gb": get_peak_gb(usage),
    }


def run_job(job: str, *, threads: int, python: str = sys.executable, **arguments: Any) -> Record:
    """Run `job` ("module.function" in this package), and return its result merged with `run_process`'s."""
    with tempfile.TemporaryDirectory() as directory:
        result_path = Path(directory) / "result.json"
        command = build_job_command(job, arguments, result_path, python)
        return run_process(command, threads=threads) | json.loads(result_path.read_text())


@contextmanager
def measure_time(record: Record, name: str) -> Iterator[None]:
    """Store the block's wall and CPU seconds in `record`, as `<name>_s` and `<name>_cpu_s`."""
    wall, cpu = time.perf_counter(), time.process_time()
    yield
    record |= {f"{name}_s": time.perf_counter() - wall, f"{name}_cpu_s": time.process_time() - cpu}


def get_pyradplan_data() -> Record:
    """Job: return the directory of pyRadPlan's phantoms and machines."""
    import pyRadPlan

    return {"directory": str(Path(pyRadPlan.__file__).parent / "data")}


def run_pyradplan(path: str, *, sampling: bool = True, optimize: bool = True) -> Record:
    """Job: run pyRadPlan on a file from `write_setup`. `sampling`, its default, subsamples beamlet tails."""
    from pyRadPlan import PhotonPlan, calc_dose_influence, fluence_optimization, generate_stf, load_patient
    from scipy.io import loadmat

    ct, cst = load_patient(Path(path))
    stored = loadmat(path, variable_names=["pln"], simplify_cells=True)["pln"]
    beams, resolution = stored["propStf"], stored["propDoseCalc"]["doseGrid"]["resolution"]
    pln = PhotonPlan(
        machine="Generic", num_of_fractions=int(stored["numOfFractions"]), dose_convention="total"
    )
    pln.prop_stf = {
        "gantry_angles": beams["gantryAngles"].tolist(),
        "couch_angles": beams["couchAngles"].tolist(),
        "bixel_width": float(beams["bixelWidth"]),
        "iso_center": beams["isoCenter"],
    }
    pln.prop_dose_calc = {"dose_grid": {"resolution": resolution}, "enable_dij_sampling": sampling}
    pln.prop_opt = {"solver": "scipy"}

    record: Record = {}
    with measure_time(record, "influence"):
        stf = generate_stf(ct, cst, pln)
        dij = calc_dose_influence(ct, cst, stf, pln)
    record |= {"beamlets": int(dij.total_num_of_bixels), "entries": int(dij.physical_dose.flat[0].nnz)}
    if optimize:
        info: Any = {}
        with measure_time(record, "optimize"):
            fluence_optimization(ct, cst, stf, dij, pln, opt_info=info)
        record |= {"value": float(info["result_info"]["fun"]), "iterations": info["num_iter"]}
    return record


if __name__ == "__main__":
    module, function = sys.argv[1].split(".")
    result = getattr(importlib.import_module(f"benchmarks.{module}"), function)(**json.loads(sys.argv[2]))
    Path(sys.argv[3]).write_text(json.dumps(result))
