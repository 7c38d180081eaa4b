"""Measure time and peak memory of every command, its Python call and its panel action, on a small and a large case.

    python -m benchmarks.width WORK_DIRECTORY [--openkbp DIRECTORY] [--only PATTERN ...]
        [--limit 60] [--name NAME] [--release DIRECTORY]

Times are processor seconds on one thread, of all the processes of a run. A Python call is timed within its
command. The small case is a simulated patient or, for head and neck, one of OpenKBP's. See `width_cases` for the
large one. Finished rows are kept in WORK_DIRECTORY under `--name`, and a pattern is as in "lung/large/plan*".
With `--release`, an unpacked earlier release runs the same rows on the same cases, and the table compares the two.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

import psutil

from benchmarks.peers import ROOT, build_job_command, get_peak_gb, get_thread_limits, run_job

SITES = ("prostate", "lung", "head-neck")
COHORT_CASES = 10  # the minimum for training
_MODELS = {"prostate": "prostate-sim", "lung": "lung-sim", "head-neck": "head-neck-openkbp"}
_PREDICT, _PLAN = "kbp_core.planning.resolve:predict_case", "kbp_plugin.api.planning:plan_prediction"
_PLANNING = (_PREDICT, _PLAN, "kbp_plugin.results.plan_directory:write_plan_directory")

_PREREQUISITES = {  # the row whose output a row reads
    "recalculate": "plan --deliverable",
    "review --accept": "batch --predict-only",
    "review panel": "batch --predict-only",
}


class SiteInputs:
    """One site's cases, each made on first use."""

    def __init__(self, work_directory, site, openkbp):
        self._directory, self._site, self._openkbp = work_directory / "inputs" / site, site, openkbp

    def get_cohort(self):
        directory = self._directory / "cohort"
        if len(_list_entries(directory)) < COHORT_CASES:
            if self._site == "head-neck":
                for case in _list_entries(self._openkbp)[:COHORT_CASES]:
                    shutil.copytree(case, directory / case.name, dirs_exist_ok=True)
            else:
                argv = ["simulate", self._site, "--cases", str(COHORT_CASES), "--out", str(directory)]
                subprocess.run([sys.executable, "-m", "kbp_plugin", *argv], check=True, stdout=sys.stderr)
        return directory

    def get_case(self, size):
        """Return the case of `size`. It is alone in its parent directory, which therefore serves as a cohort."""
        if not _list_entries(directory := self._directory / size):
            directory.mkdir(parents=True, exist_ok=True)
            small = _list_entries(self.get_cohort())[0]
            if size == "small":
                shutil.copytree(small, directory / small.name)
            else:
                run_job(
                    "width_cases.write_large_case",
                    threads=1,
                    site=self._site,
                    small_case=small,
                    output_directory=directory / "case",
                )
        return _list_entries(directory)[0]


def _list_entries(directory):
    return sorted(directory.glob("[!.]*"))


def make_command_job(*argv, calls=()):
    return "run_command", {"argv": list(map(str, argv)), "calls": calls}


def define_jobs(site, size, inputs, output_directory):
    """Map each row to a function that returns its job and arguments. A row writes to `output_directory / row`."""

    def make_case_job(*argv, calls):
        return lambda: make_command_job(argv[0], inputs.get_case(size), *argv[1:], calls=calls)

    def define_plan_job(*options):
        name = " ".join(["plan", *options])
        return {name: make_case_job("plan", *options, "--out", output_directory / name, calls=_PLANNING)}

    def get_cohort_directory():
        return inputs.get_case(size).parent

    def copy_result(row):
        return shutil.copytree(
            output_directory / "batch --predict-only", output_directory / row, dirs_exist_ok=True
        )

    rows = {
        "inspect": make_case_job("inspect", calls=["kbp_plugin.api.cases:inspect"]),
        "predict": make_case_job("predict", calls=[_PREDICT]),
        "predict --out": make_case_job(
            "predict",
            "--out",
            output_directory / "predict --out" / "pushed.mat",
            calls=[_PREDICT, "kbp_plugin.api.cases:push"],
        ),
        **define_plan_job(),
        **define_plan_job("--refine"),
        **define_plan_job("--deliverable"),
        "recalculate": lambda: (
            "recalculate_dose",
            {"case": [output_directory / "plan --deliverable" / "dicom", *inputs.get_case(size).glob("CT*")]},
        ),
    }
    if site != "lung":
        rows |= define_plan_job("--solver", "lp")
        rows["invert"] = make_case_job(
            "invert", calls=["kbp_core.planning.resolve:load_patient", "kbp_plugin.api.past_plans:invert"]
        )
    if site == "prostate":
        rows["tradeoff"] = make_case_job("tradeoff", calls=[_PREDICT, "kbp_plugin.api.tradeoff:tradeoff"])
    rows |= {
        "panel": lambda: (
            "run_planner_panel",
            {"case": inputs.get_case(size), "output_directory": output_directory / "panel"},
        ),
        "batch --predict-only": lambda: make_command_job(
            "batch", get_cohort_directory(), "--predict-only", "--out", output_directory / "batch --predict-only",
            calls=["kbp_plugin.api.batches:run_batch"],
        ),
        "review --accept": lambda: make_command_job(
            "review", copy_result("review --accept"), "--accept", inputs.get_case(size).name, "--reason", "Benchmark"
        ),
        "review panel": lambda: ("run_review_panel", {"directory": copy_result("review panel")}),
        "validate --replan 0": lambda: make_command_job(
            "validate", _MODELS[site], get_cohort_directory(), "--replan", 0,
            calls=["kbp_plugin.api.validation:validate"],
        ),
    }  # fmt: skip
    if size == "large":
        cache = output_directory.with_name("small") / "train --replan 0" / "model.cache"
        return rows | {
            "train --replan 0": lambda: (
                "train_on_large_table",
                {"site": site, "cohort": inputs.get_cohort(), "cache": cache},
            )
        }
    rows["train --replan 0"] = lambda: make_command_job(
        "train", site, inputs.get_cohort(), "--replan", 0, "--jobs", 1,
        "--out", output_directory / "train --replan 0" / "model.json",
        calls=["kbp_plugin.api.training:train"],
    )  # fmt: skip
    if site != "head-neck":
        rows["simulate"] = partial(
            make_command_job, "simulate", site, "--cases", 1, "--out", output_directory / "simulate",
            calls=["kbp_core.simulate.cohort:simulate"],
        )  # fmt: skip
        for row in ("demo", "demo, first run"):
            rows[row] = partial(
                make_command_job, "demo", site, "--out", output_directory / row, calls=_PLANNING
            )
    if site == SITES[0]:
        rows["predict, first run"] = rows["predict"]
        rows |= {row: partial(make_command_job, row) for row in ("--help", "doctor")}
    return rows


def measure_job(job, arguments, limit_s, *, first_run):
    """Return `cpu_s`, `peak_gb` and the timed `steps`, plus `over` if killed at `limit_s` or `error` on failure."""
    with tempfile.TemporaryDirectory() as directory, tempfile.TemporaryFile("w+") as log:
        (timings_path := Path(directory, "timings")).touch()
        command = build_job_command(
            f"width_jobs.{job}", arguments | {"timings_path": timings_path}, Path(directory, "result")
        )
        cache_environment = {"NUMBA_CACHE_DIR": str(Path(directory, "kernels"))} if first_run else {}
        environment = os.environ | get_thread_limits(1) | cache_environment
        process = psutil.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=log)
        cpu_s = max_rss_gb = 0.0
        while not (wait_result := os.wait4(process.pid, os.WNOHANG))[0]:
            with suppress(psutil.NoSuchProcess):
                tree = [process, *process.children(recursive=True)]
                cpu_s = sum(sum(member.cpu_times()[:4]) for member in tree)
                max_rss_gb = max(max_rss_gb, sum(member.memory_info().rss for member in tree) / 1e9)
                for member in tree if cpu_s > limit_s else ():
                    member.kill()
            time.sleep(0.25)
        _, status, usage = wait_result
        steps = Counter()
        for name, seconds in map(json.loads, timings_path.read_text().splitlines()):
            steps[name] += seconds
        measurement = {
            "cpu_s": max(cpu_s, sum(usage[:2])),
            "peak_gb": max(max_rss_gb, get_peak_gb(usage)),
            "steps": steps,
        }
        if status and cpu_s > limit_s:
            return measurement | {"over": limit_s}
        log.seek(0)
        return measurement | ({"error": log.read()[-600:]} if status else {})


def measure_warm_job(row, job, directory, limit_s):
    """Measure `job`, and repeat the measurement once if it compiled a kernel."""
    for _ in range(2):
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir(parents=True)
        job_and_arguments, compiled = job(), _read_kernel_mtimes()
        measurement = measure_job(*job_and_arguments, limit_s, first_run=row.endswith("first run"))
        if _read_kernel_mtimes() == compiled:
            break
    return measurement


def _read_kernel_mtimes():
    cache = Path(os.environ.get("NUMBA_CACHE_DIR") or ROOT / "kbp_core")
    return {path: path.stat().st_mtime for path in cache.rglob("*.nbc")}


def format_cell(results, column, row):
    """Format the times of the command, the Python call and the panel action, and the peak memory."""
    if (measurement := results.get(f"{column}/{row}")) is None:
        return ""
    if "error" in measurement:
        return "failed"
    panels = (results.get(f"{column}/{name}", {}).get("steps", {}) for name in ("panel", "review panel"))
    steps = {"python": measurement["steps"].get("python") if "over" not in measurement else None}
    steps["panel"] = next((panel_steps[row] for panel_steps in panels if row in panel_steps), None)
    if row == "panel":
        steps["panel"] = measurement["steps"].get("open")
    command_time = f"over {measurement['over']:g}" if "over" in measurement else f"{measurement['cpu_s']:.1f}"
    times = " / ".join(
        [command_time, *("–" if seconds is None else f"{seconds:.1f}" for seconds in steps.values())]
    )
    return f"{times.removesuffix(' / –').removesuffix(' / –')} s, {measurement['peak_gb']:.1f} GB"


def measure_release(release_directory, work_directory, key, options):
    """Return the measurement of `key` by the release's own copy of this benchmark, which keeps it for reuse."""
    (directory := work_directory / "release").mkdir(exist_ok=True)
    with suppress(FileExistsError):
        (directory / "inputs").symlink_to(work_directory / "inputs")
    name, paths = key.replace("/", " "), [release_directory, release_directory / "plugin"]
    argv = [directory, "--only", key, "--limit", options.limit, "--name", name]
    argv += ["--openkbp", options.openkbp.absolute()] if options.openkbp else []
    subprocess.run(
        [sys.executable, "-m", "benchmarks.width", *map(str, argv)],
        cwd=release_directory,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))},
        stdout=subprocess.DEVNULL,
        check=True,
    )
    return json.loads((directory / f"{name}.json").read_text()).get(key)


def print_comparison(results, release_results):
    """Print each row's whole process, then each of its timed steps, before and after."""
    print("Processor seconds and peak memory of the release (before) and of this tree (after).\n")
    print("| | Before (s) | After (s) | Ratio | Before (GB) | After (GB) |\n" + "|---" * 6 + "|")
    for key, before in release_results.items():
        after = results[key]
        if not before or "error" in before or "error" in after:
            print(f"| {key} | {'failed' if before else 'not in the release'} |")
            continue
        before_bound, after_bound = ("over " * ("over" in side) for side in (before, after))
        ratio = "–" if after_bound else f"{before_bound}{before['cpu_s'] / after['cpu_s']:.1f}"
        print(
            f"| {key} | {before_bound}{before['cpu_s']:.1f} | {after_bound}{after['cpu_s']:.1f} | {ratio} "
            f"| {before['peak_gb']:.2f} | {after['peak_gb']:.2f} |"
        )
        for step, after_s in after["steps"].items():
            if step in before["steps"] and not (before_bound or after_bound):
                before_s = before["steps"][step]
                print(f"| {key}: {step} | {before_s:.1f} | {after_s:.1f} | {before_s / after_s:.1f} | | |")


def print_results(results, columns, rows):
    print("Command / Python call / panel action, and the command's peak memory.")
    print('The row "panel" is a whole panel session, and its action is opening the case.\n')
    print("| |", " | ".join(column.replace("/", ", ") for column in columns), "|")
    print("|---" * (len(columns) + 1) + "|")
    for row in rows:
        if any(cells := [format_cell(results, column, row) for column in columns]):
            print(f"| {row} |", " | ".join(cells), "|")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("work", type=Path)
    parser.add_argument("--openkbp", type=Path, help="a directory of OpenKBP patients, for head and neck")
    parser.add_argument("--only", nargs="+", default=["*"], metavar="SITE/SIZE/ROW")
    parser.add_argument("--limit", type=float, default=60, help="processor seconds of a run")
    parser.add_argument("--name", default="results")
    parser.add_argument("--release", type=Path, help="the source tree of an earlier release, to compare with")
    options = parser.parse_args()
    work_directory = options.work.absolute()
    results_path = work_directory / f"{options.name}.json"
    results = json.loads(results_path.read_text()) if results_path.exists() else {}
    columns, rows, release_results = [], {}, {}
    for site in SITES if options.openkbp else SITES[:-1]:
        for size in ("small", "large"):
            columns.append(column := f"{site}/{size}")
            output_directory = work_directory / "outputs" / options.name / column
            jobs = define_jobs(
                site, size, SiteInputs(work_directory, site, options.openkbp), output_directory
            )
            rows |= dict.fromkeys(jobs)
            selected = {row for row in jobs if any(fnmatchcase(f"{column}/{row}", p) for p in options.only)}
            selected |= {_PREREQUISITES.get(row) for row in selected}
            for row in filter(selected.__contains__, jobs):
                if (key := f"{column}/{row}") not in results or "error" in results[key]:
                    results[key] = measurement = measure_warm_job(
                        row, jobs[row], output_directory / row, options.limit
                    )
                    results_path.write_text(json.dumps(results, indent=1))
                    print(
                        key, format_cell(results, column, row), measurement.get("error", ""), file=sys.stderr
                    )
                if options.release:
                    release_results[key] = measure_release(
                        options.release.absolute(), work_directory, key, options
                    )
    if options.release:
        print_comparison(results, release_results)
    else:
        print_results(results, columns, rows)


if __name__ == "__main__":
    main()
