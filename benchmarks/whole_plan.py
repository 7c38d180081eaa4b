"""Time `kbp plan` on each sample as a whole process (5 mm beamlets, 3 mm grid), against pyRadPlan.

pyRadPlan gets the file that `kbp predict --out` writes, and neither scores its plan nor writes a report. Our figures
are medians of the runs before and after pyRadPlan's, so that a drift in the machine's speed cancels.
"""

import tempfile
from statistics import median

from benchmarks import peers
from kbp_plugin import sample_case

_REPEAT_COUNT = 2  # on each side of the peer's run


def run_plan(site, threads, *flags):
    with tempfile.TemporaryDirectory() as directory:
        return peers.run_kbp("plan", sample_case(site), "--out", directory, *flags, threads=threads)


def run_both_plans(site, threads):
    return [(run_plan(site, threads), run_plan(site, threads, "--deliverable")) for _ in range(_REPEAT_COUNT)]


def generate_rows(options):
    for site in ("prostate", "lung"):
        with tempfile.TemporaryDirectory() as directory:
            run_plan(site, options.threads, "--deliverable")  # compiles any uncached kernels
            runs = run_both_plans(site, options.threads)
            problem_path = f"{directory}/pushed.mat"
            peers.run_kbp("predict", sample_case(site), "--out", problem_path, threads=options.threads)
            job_options = {"python": options.peer_python, "threads": options.threads, "path": problem_path}
            peer_record = peers.run_job("peers.run_pyradplan", **job_options)
            runs += run_both_plans(site, options.threads)
            ideal, deliverable = (
                {key: median(record[key] for record in records) for key in records[0]}
                for records in zip(*runs, strict=True)
            )
            description = f"`kbp plan` on the {site} sample, whole process"
            yield peers.format_row(description, ideal, "pyRadPlan", peer_record, "process")
            yield peers.format_row(
                "The same, `--deliverable`", deliverable, "pyRadPlan's ideal fluence", peer_record, "process"
            )
