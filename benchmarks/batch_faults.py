"""Inject faults into batches of small simulated pelvises: python benchmarks/batch_faults.py WORK [PART ...]

kills    --valid-cases and 20 faulty or unusual ones, with the run killed three times
cluster  the first --cluster-cases of them on a Dask cluster on loopback, which loses one of its two workers
matrad   10 cases through matRad, whose Octave is killed
"""

import argparse
import csv
import os
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import psutil
from batch_cohort import (
    COARSE_OPTIONS,
    SINGLE_THREAD_ENV,
    BatchProcess,
    find_surviving_processes,
    read_result_mtimes,
    read_results,
    simulate_patient,
    write_valid_cases,
)

from kbp_core import limits
from kbp_core.case.dicom import write_dicom
from kbp_core.case.matfile import write_case
from kbp_core.domain.case import PastPlan, Structure
from kbp_core.runner import read_cohort

OPTIONS = (*COARSE_OPTIONS, "--site", "prostate", "--timeout", "120")
# No file is known that hangs or crashes a reader, so an audit hook does that when two cases are opened.
FAULT_INJECTION_CODE = """
import os, sys, time
def hook(event, arguments):
    if event == "open" and str(arguments[0]).endswith("-hangs.mat"):
        time.sleep(1e6)
    if event == "open" and str(arguments[0]).endswith("-crashes.mat"):
        os.kill(os.getpid(), 9)
sys.addaudithook(hook)
"""


def write_invalid_cases(directory):
    """Write 20 invalid cases, named so that they sort between the valid ones."""
    from scipy.io import savemat

    case, valid_bytes, indices = (
        simulate_patient(0),
        (directory / "p0000.mat").read_bytes(),
        iter(range(0, 180, 8)),
    )

    def make_path(name):
        return directory / f"p{next(indices):04d}-{name}"

    def write_dicom_case(name, case=case):
        write_dicom(case, case_directory := make_path(name), label=name)
        return case_directory

    def remove_structure(name):
        return replace(case, structures=tuple(s for s in case.structures if s.name != name))

    make_path("empty.mat").touch()
    make_path("text.mat").write_text("This is no matRad file.\n" * 20)
    make_path("truncated.mat").write_bytes(valid_bytes[: len(valid_bytes) // 2])
    make_path("scrambled.mat").write_bytes(
        valid_bytes[:2000] + valid_bytes[3000:2000:-1] + valid_bytes[3000:]
    )
    savemat(make_path("other-variables.mat"), {"x": 1})
    with make_path("huge.mat").open("wb") as file:
        file.truncate(limits.FILE_BYTES.maximum + 1)
    make_path("broken-link.mat").symlink_to("nowhere")
    write_case(make_path("no-ptv.mat"), remove_structure("PTV"))
    write_case(make_path("no-rectum.mat"), remove_structure("Rectum"))
    write_case(
        make_path("two-ptvs.mat"),
        replace(case, structures=(*case.structures, Structure("PTV", case.structures[1].shape))),
    )
    write_case(make_path("other-prescription.mat"), replace(case, plan=PastPlan(20, 60, (0, 90))))
    make_path("empty-folder").mkdir()
    (write_dicom_case("no-structures") / "RS.dcm").unlink()
    os.truncate(write_dicom_case("truncated-structures") / "RS.dcm", 20_000)
    os.truncate(write_dicom_case("truncated-slice") / "CT0010.dcm", 3000)
    write_dicom_case("no-ct", replace(case, ct=None))
    for slice_file in sorted(write_dicom_case("short-ct").glob("CT*"))[8:]:
        slice_file.unlink()
    shutil.copytree(directory / "p0009", write_dicom_case("two-patients") / "other")
    make_path("crashes.mat").write_bytes(valid_bytes)
    make_path("hangs.mat").write_bytes(valid_bytes)


def run_baseline(work_directory, valid_count):
    """Return the cohort's directory and the results of an uninterrupted run."""
    cohort, output_directory = work_directory / "cohort", work_directory / "undisturbed"
    if not cohort.exists():
        write_invalid_cases(write_valid_cases(cohort, valid_count))
    (work_directory / "sabotage").mkdir(exist_ok=True)
    (work_directory / "sabotage/sitecustomize.py").write_text(FAULT_INJECTION_CODE)
    os.environ["PYTHONPATH"] = os.pathsep.join(
        filter(None, [str(work_directory / "sabotage"), os.environ.get("PYTHONPATH")])
    )
    if not (output_directory / "summary.csv").exists():
        BatchProcess(cohort, output_directory, *OPTIONS, "--jobs", "2").collect_rows()
    return cohort, read_results(output_directory)


def benchmark_kills(work_directory, valid_count):
    (cohort, expected), output_directory = (
        run_baseline(work_directory, valid_count),
        clear_directory(work_directory / "killed"),
    )
    finished, surviving = {}, []
    for fraction in (0.15, 0.4, 0.65):
        run = BatchProcess(cohort, output_directory, *OPTIONS, "--jobs", "2")
        run.wait_for_results(int(fraction * valid_count))
        processes = run.list_children()
        run.process.kill()
        run.process.wait()
        surviving += find_surviving_processes(processes)
        finished = read_result_mtimes(output_directory) | finished
    run = BatchProcess(cohort, output_directory, *OPTIONS, "--jobs", "2")
    run.wait_for_results(int(0.85 * valid_count))
    processes = run.list_children()
    failed = [row for row in run.collect_rows() if row["status"] == "failed"]
    for row in failed:
        print(f"  {row['case']}: {row['reason'].replace(str(cohort), '')}")
    print(
        f"equal to the uninterrupted run: {count_equal_results(output_directory, expected)} of {len(expected)}; "
        f"failed: {len(failed)}"
    )
    print(
        f"recomputed: {len(finished.items() - read_result_mtimes(output_directory).items())} "
        f"of {len(finished)} finished before a kill"
    )
    print(f"surviving processes: {len(surviving + find_surviving_processes(processes))}")


def benchmark_cluster(work_directory, valid_count, count):
    from distributed import LocalCluster

    (cohort, expected), output_directory = (
        run_baseline(work_directory, valid_count),
        clear_directory(work_directory / "cluster"),
    )
    entries = read_cohort(cohort)[:count]
    with (work_directory / "cluster.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("path",), *(entry.paths for entry in entries)])
    scheduler_options = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=0, host="127.0.0.1", scheduler_kwargs=scheduler_options) as dask:
        command = [sys.executable, "-m", "distributed.cli.dask_worker", dask.scheduler_address, "--no-nanny"]
        command += [
            "--host",
            "127.0.0.1",
            "--no-dashboard",
            "--dashboard-address",
            "127.0.0.1:0",
            "--nthreads",
            "1",
        ]
        workers = [
            psutil.Popen(command, env=os.environ | SINGLE_THREAD_ENV, stderr=subprocess.DEVNULL)
            for _ in range(2)
        ]
        try:
            run = BatchProcess(
                work_directory / "cluster.csv",
                output_directory,
                *OPTIONS,
                "--scheduler",
                dask.scheduler_address,
            )
            run.wait_for_results(len(entries) // 3)
            processes = [child for worker in workers for child in worker.children(recursive=True)]
            workers[0].kill()
            failed = sum(row["status"] == "failed" for row in run.collect_rows())
            surviving = find_surviving_processes(processes + workers[1].children(recursive=True))
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()
    expected_count = sum(entry.name in expected for entry in entries)
    print(
        f"equal to the local run: {count_equal_results(output_directory, expected)} of {expected_count}; "
        f"failed: {failed} of {len(entries) - expected_count} invalid"
    )
    print(f"surviving processes: {len(surviving)}")


def benchmark_matrad(work_directory):
    cohort, output_directory = (
        write_valid_cases(work_directory / "ten", 10, distinct=5),
        clear_directory(work_directory / "matrad"),
    )
    protocol = work_directory / "three-beams.toml"
    protocol.write_text('extends = "prostate"\ngantry_deg = [0, 120, 240]\nbeamlet_mm = 25\ngrid_mm = 12\n')
    run = BatchProcess(cohort, output_directory, "--protocol", protocol, "--engine", "matrad", "--jobs", "1")
    seen, octave_processes = set(), []
    while run.process.poll() is None:
        try:
            seen.update(processes := run.list_children())
            new_processes = [
                p
                for p in processes
                if p not in octave_processes and "octave" in p.name() and p.cpu_times().user > 3
            ]
            octave_processes += new_processes
            if (
                len(octave_processes) == 1
                and len(read_result_mtimes(output_directory)) >= 3
                and octave_processes[0].status() == psutil.STATUS_RUNNING
            ):
                octave_processes[0].kill()
        except psutil.NoSuchProcess:
            pass
        time.sleep(0.5)
    planned = sum(row["status"] != "failed" for row in run.collect_rows())
    metrics = [result["metrics"] for _, result in sorted(read_results(output_directory).items())]
    print(
        f"planned by matRad: {planned} of 10; Octave sessions: {len(octave_processes)}; "
        f"surviving processes: {len(find_surviving_processes(seen))}"
    )
    print(
        f"copies of a case with equal metrics: {sum(a == b for a, b in zip(metrics, metrics[5:], strict=False))} of 5"
    )


def count_equal_results(output_directory, expected):
    return sum(result == expected.get(name) for name, result in read_results(output_directory).items())


def clear_directory(directory):
    shutil.rmtree(directory, ignore_errors=True)
    return directory


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work", type=lambda text: Path(text).absolute())
    parser.add_argument("parts", nargs="*", default=["kills", "cluster", "matrad"])
    parser.add_argument("--valid-cases", type=int, default=180)
    parser.add_argument("--cluster-cases", type=int, default=200)
    arguments = parser.parse_args()
    parts = {
        "kills": lambda work_directory: benchmark_kills(work_directory, arguments.valid_cases),
        "cluster": lambda work_directory: benchmark_cluster(
            work_directory, arguments.valid_cases, arguments.cluster_cases
        ),
        "matrad": benchmark_matrad,
    }
    for part in arguments.parts:
        print(f"{part}:", flush=True)
        parts[part](arguments.work)
