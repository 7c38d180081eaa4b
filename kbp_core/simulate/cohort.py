"""Writes a cohort of planned synthetic patients."""

import json
from pathlib import Path
from typing import Any, Literal

from kbp_core.errors import InputError
from kbp_core.files import atomic
from kbp_core.hashing import hash_packages
from kbp_core.progress import Progress, ignore_progress
from kbp_core.runner import Entry, Runner, Task, TaskResult
from kbp_core.runner.cohort import list_directory_entries
from kbp_core.runner.entry import MAX_CASES, get_case_name
from kbp_core.runner.task import STATE_DIRECTORY
from kbp_core.training.simulated_cases import format_simulated_name

_MAX_SEED = 10**9


def simulate(
    site: str,
    out: str | Path,
    *,
    cases: int,
    seed: int = 0,
    clinic: str = "a",
    format: Literal["dicom", "mat"] = "dicom",
    jobs: int | None = None,
    scheduler: str | None = None,
    progress: Progress = ignore_progress,
) -> list[TaskResult]:
    """Write a cohort of planned synthetic patients. Cases that this code has already written are reused.

    Parameters
    ----------
    site
        "prostate" or "lung".
    out
        The cohort's directory.
    cases
        The number of cases. A larger cohort starts with the cases of a smaller one.
    seed
        Cohorts with different seeds share no patient.
    clinic
        Whose preferences the planners follow: "a", or for the prostate also "b". The patients are the same.
    format
        "dicom" for a directory per case, or "mat" for a matRad file.
    jobs
        The number of worker processes. By default one per core, if memory allows.
    scheduler
        The address of a Dask scheduler, instead of `jobs`.
    progress
        Receives the stage and the completed fraction.

    Returns
    -------
    list[TaskResult]
        One result for each case, whose `value` is the simulated planner's record.

    Raises
    ------
    InputError
        If an argument is invalid, or `out` contains other cases.
    RunError
        If another run has locked `out`.
    """
    from kbp_core.simulate.registry import PLANNERS

    out = Path(out).absolute()
    if site not in PLANNERS:
        raise InputError(f"There is no simulated site '{site}'. Choose from: {', '.join(PLANNERS)}.")
    if clinic not in PLANNERS[site].clinics:
        expected = " or ".join(map(repr, PLANNERS[site].clinics))
        raise InputError(f"Invalid `clinic` {clinic!r}: expected {expected} for the site {site}.")
    if format not in ("dicom", "mat"):
        raise InputError(f"Invalid `format` {format!r}: expected 'dicom' or 'mat'.")
    if not 1 <= cases <= MAX_CASES:
        raise InputError(f"Invalid `cases={cases}`: expected 1 to {MAX_CASES:,}.")
    if not 0 <= seed <= _MAX_SEED:
        raise InputError(f"Invalid `seed={seed}`: expected 0 to {_MAX_SEED:,}.")
    names = [format_simulated_name(site, seed, index) for index in range(cases)]
    suffix = ".mat" if format == "mat" else ""
    settings = {"site": site, "clinic": clinic, "code": hash_packages("kbp_core")}
    tasks = [
        Task(name, settings | {"seed": derive_patient_seed(seed, index)}, output=name + suffix)
        for index, name in enumerate(names)
    ]
    existing_names = {entry.paths[0].name for entry in list_directory_entries(out)} if out.is_dir() else set()
    if foreign_names := existing_names - {task.output for task in tasks}:
        raise InputError(
            f"{out} holds {min(foreign_names)}, which is not part of this cohort. Set `out` to a new directory."
        )
    with Runner(out, jobs=jobs, scheduler=scheduler, progress=progress) as runner:
        results = {}
        for result in runner.run(_write_patient, tasks, stage="Simulating"):
            results[result.name] = result
            if result.ok:
                with atomic(_get_record_path(out / result.name), remove_stale=False) as scratch:
                    scratch.write_text(json.dumps({"format": 1, "facts": result.value}))
    return [results[name] for name in names]


def derive_patient_seed(seed: int, index: int) -> int:
    """Return the planner's seed for case `index` of a cohort. Seeds below `MAX_CASES` are reserved for samples."""
    return (seed + 1) * MAX_CASES + index


def read_planner_record(entry: Entry) -> dict[str, Any] | None:
    """Return the simulated planner's record of `entry`, or None. Use it for validation only, never for training."""
    path = _get_record_path(entry.paths[0].resolve())
    return json.loads(path.read_bytes())["facts"] if path.is_file() else None


def _get_record_path(case: Path) -> Path:
    return case.parent / STATE_DIRECTORY / "planner" / f"{get_case_name(case)}.json"


def _write_patient(task: Task) -> dict[str, Any]:
    from kbp_core.simulate.registry import PLANNERS

    settings = task.settings
    case, record = PLANNERS[settings["site"]].simulate_case(settings["seed"], settings["clinic"])
    if task.scratch.suffix == ".mat":
        from kbp_core.case.matfile import write_case

        write_case(task.scratch, case)
    else:
        from kbp_core.case.dicom import write_dicom

        write_dicom(case, task.scratch, label=task.name)
    return record
