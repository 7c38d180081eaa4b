"""Measure how a batch's time and memory scale with case and worker count, on small simulated pelvises.

python benchmarks/batch_scaling.py WORK [OPTION ...], where the options are those of kbp batch.
The default, --predict-only, minimises the work per case, and so exposes the runner's overhead.
"""

import contextlib
import shutil
import sys
import time
from pathlib import Path

import psutil
from batch_cohort import BatchProcess, read_result_mtimes, write_valid_cases

SMALL_CASE_COUNT, LARGE_CASE_COUNT = 20, 200


def measure_batch(cohort, output_directory, jobs, options):
    """Return the total wall time in seconds, and the cases per second after worker start-up."""
    shutil.rmtree(output_directory, ignore_errors=True)
    run, peak_mb = BatchProcess(cohort, output_directory, "--jobs", str(jobs), *options), {}
    while run.process.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in (run.process, *run.list_children()):
                peak_mb[process] = max(peak_mb.get(process, 0), process.memory_info().rss / 1e6)
        time.sleep(0.2)
    rows = run.collect_rows()
    assert all(row["status"] != "failed" for row in rows)
    finish_times_s = [ns / 1e9 for ns in sorted(read_result_mtimes(output_directory).values())[jobs - 1 :]]
    throughput = (len(finish_times_s) - 1) / (finish_times_s[-1] - finish_times_s[0])
    print(
        f"{len(rows):4} cases, --jobs {jobs}: {run.seconds:5.1f} s, {throughput:.2f} cases/s when warm, "
        f"parent {peak_mb.pop(run.process):.0f} MB, largest worker {max(peak_mb.values()):.0f} MB",
        flush=True,
    )
    return run.seconds, throughput


def main(work_directory, options):
    small_cohort, large_cohort = (
        write_valid_cases(work_directory / "few", SMALL_CASE_COUNT),
        write_valid_cases(work_directory / "many", LARGE_CASE_COUNT),
    )
    small_cohort_s, _ = measure_batch(small_cohort, work_directory / "out", 1, options)
    one_worker_s, one_worker_throughput = measure_batch(large_cohort, work_directory / "out", 1, options)
    two_workers_s, two_workers_throughput = measure_batch(large_cohort, work_directory / "out", 2, options)
    print(
        f"{LARGE_CASE_COUNT // SMALL_CASE_COUNT} times the cases take {one_worker_s / small_cohort_s:.1f} times as long"
    )
    print(
        f"two workers: {one_worker_s / two_workers_s:.2f} times the throughput, "
        f"{two_workers_throughput / one_worker_throughput:.2f} when warm"
    )
    rerun = BatchProcess(large_cohort, work_directory / "out", *options)
    print(
        f"a rerun reuses {sum(row['reused'] for row in rerun.collect_rows())} cases in {rerun.seconds:.1f} s"
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute(), sys.argv[2:] or ["--predict-only"])
