"""The public function `train`. It imports the core's training code on first use."""

from __future__ import annotations

import csv
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kbp_core.errors import InputError
from kbp_core.files import check_output
from kbp_core.learn.model_file import read_model, write_model
from kbp_core.planning.options import Algorithm, Density, FilePath, Mlc, PlanOptions
from kbp_core.planning.resolve import resolve_protocol
from kbp_core.progress import Progress, ignore_progress
from kbp_core.protocols.loader import load_bundled_protocol
from kbp_core.protocols.schema import Protocol
from kbp_core.runner.task import TIMEOUT_S
from kbp_plugin.reports import write_csv, write_text
from kbp_plugin.results.ownership import is_own_case_list, is_own_model, is_own_report

if TYPE_CHECKING:
    from kbp_core.domain.delivery import Technique
    from kbp_core.training.result import TrainingResult

_OWNERSHIP_CHECKS = {"model": is_own_model, "report": is_own_report, "cases": is_own_case_list}


def train(
    site: str,
    cohort: FilePath,
    out: FilePath,
    *,
    name: str | None = None,
    description: str = "",
    method: str | None = None,
    replan: int | None = None,
    goals: FilePath | None = None,
    deliverable: bool = False,
    technique: Technique | None = None,
    mlc: Mlc | None = None,
    criteria: FilePath | Mapping[str, Any] | None = None,
    exclude: Sequence[str] = (),
    exclude_outliers: bool = False,
    protocol: FilePath | Protocol | None = None,
    prescription: str | None = None,
    mapping: Mapping[str, str] | None = None,
    density: Density | None = None,
    sum_phases: bool = False,
    engine: str | None = None,
    matrad: FilePath | None = None,
    machine: FilePath | None = None,
    algorithm: Algorithm | None = None,
    beamlet_mm: float | None = None,
    grid_mm: float | None = None,
    cache: FilePath | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
    timeout_s: float = TIMEOUT_S,
    force: bool = False,
    progress: Progress = ignore_progress,
) -> TrainingResult:
    """Train a model on past plans, and write it with its commissioning report and its case list.

    Parameters
    ----------
    site
        The treatment site.
    cohort
        A directory of cases with dose, or a CSV manifest.
    out
        The model file. `get_training_paths` names the files that are written beside it.
    name
        The model's name. By default the stem of `out`.
    description
        One line about the model.
    method
        The method to keep, instead of the best in cross-validation.
    replan
        The maximum number of held-out cases that are planned. By default the site's.
    goals, deliverable, technique, mlc
        As for `plan`, for the held-out cases.
    criteria
        A TOML file of acceptance criteria, or a mapping of them. Omitted ones keep their defaults.
    exclude
        The names of cases to leave out.
    exclude_outliers
        Whether to train twice, the second time without the outliers of the first.
    protocol
        A protocol or its file. By default the site's bundled one.
    prescription
        The cohort's dose and fraction count, as in "78/39". By default the protocol's.
    mapping
        Structure names by role, for every case.
    density
        "ct" (the default) or "water".
    sum_phases
        Whether several DICOM plans, each with its own dose, are the phases of one course.
    engine
        "builtin" (the default) or "matrad".
    matrad
        matRad's directory, for `engine="matrad"`.
    machine
        A matRad machine file, for the built-in engine.
    algorithm
        "pencil-beam" or "collapsed-cone", for the held-out cases' plans. By default it is chosen for each.
    beamlet_mm
        The beamlet width. By default the site's for the labels, and the protocol's for the plans.
    grid_mm
        The dose grid spacing, with the same defaults.
    cache
        The directory of per-case results, from which a later call resumes. By default beside `out`.
    jobs
        The number of worker processes. By default one per core, if memory allows.
    scheduler
        The address of a Dask scheduler, instead of `jobs`.
    timeout_s
        The time limit for each per-case task.
    force
        Whether to overwrite files that are not outputs of an earlier call.
    progress
        Receives the stage and the completed fraction.

    Returns
    -------
    TrainingResult
        The model, its commissioning, its cross-validation figures and the diagnostics.

    Raises
    ------
    InputError
        If an argument is invalid, an output would overwrite another file, or too few cases are usable.
    RunError
        If the cache is locked, or too many cases fail for reasons other than their input.
    """
    from kbp_core.training import train as training
    from kbp_core.training.registry import get_training_spec
    from kbp_plugin.api.commissioning import add_commissioning, check_commissioning_inputs
    from kbp_plugin.api.training_cohort import open_cohort

    paths = get_training_paths(out)
    options = PlanOptions(
        site=site,
        protocol=protocol,
        prescription=prescription,
        mapping=mapping,
        density=density,
        sum_phases=sum_phases,
        engine=engine or "builtin",
        matrad=matrad,
        machine=machine,
        algorithm=algorithm,
        beamlet_mm=beamlet_mm,
        grid_mm=grid_mm,
        goals=goals,
        deliverable=deliverable,
        technique=technique,
        mlc=mlc,
    )
    protocol = resolve_protocol(options) or load_bundled_protocol(site)
    training.check_training_method(protocol, method)
    acceptance_criteria = check_commissioning_inputs(criteria, protocol, options)
    inputs = [Path(cohort), *options.list_input_files()]
    min_case_count = get_training_spec(protocol).min_case_count
    _check_training_outputs(paths, force=force, inputs=inputs)
    with open_cohort(
        cohort,
        protocol,
        options,
        min_case_count=min_case_count,
        outputs=[paths[key] for key in _OWNERSHIP_CHECKS],
        exclude=exclude,
        cache=cache or paths["cache"],
        jobs=jobs,
        scheduler=scheduler,
        timeout_s=timeout_s,
        progress=progress,
    ) as labelled_cohort:
        train_model = partial(
            training.train,
            name=name or paths["model"].stem,
            description=description,
            method=method,
            max_replanned_count=training.resolve_replanned_count(protocol, replan),
            progress=progress,
        )
        result = train_model(labelled_cohort)
        if exclude_outliers and (outliers := result.outliers):
            reasons = {
                example.entry: f"Excluded as an outlier: {outliers[example.pseudonym]}"
                for example in labelled_cohort.examples
                if example.pseudonym in outliers
            }
            result = train_model(labelled_cohort.exclude_cases(reasons, min_case_count=min_case_count))
        result = add_commissioning(result, options, acceptance_criteria)
    progress("Writing", None)
    _check_training_outputs(paths, force=force, inputs=inputs)
    write_commissioning_report(paths["report"], result)
    _write_case_list(paths["cases"], result)
    write_model(paths["model"], result.model)
    # The file may have sign-offs of its earlier content.
    saved_model = read_model(paths["model"])
    diagnostics = (*result.diagnostics, *saved_model.get_sign_off().diagnostics)
    return replace(result, model=saved_model, diagnostics=diagnostics)


def get_training_paths(out: FilePath) -> dict[str, Path]:
    """Return the absolute paths that `train` writes.

    Parameters
    ----------
    out
        The model file.

    Returns
    -------
    dict[str, Path]
        The "model", and beside it the "report", the "cases" list that resolves pseudonyms, and the "cache".

    Raises
    ------
    InputError
        If `out` is a directory, or has the suffix of another file type.
    """
    model_path = Path(out).absolute()
    if model_path.is_dir() or model_path.suffix.lower() in (
        ".html",
        ".csv",
        ".mat",
        ".dcm",
        ".toml",
        ".cache",
    ):
        raise InputError(f"{out}: set `out` to the name of a model file to write, such as clinic.json.")
    if model_path.name.endswith(".sign-off.json"):
        raise InputError(f"{out}: that name is reserved for a model's sign-offs. Set `out` to another.")
    stem = model_path.name.removesuffix(".json")
    suffixes = {"report": ".html", "cases": ".cases.csv", "cache": ".cache"}
    return {
        "model": model_path,
        **{key: model_path.with_name(stem + suffix) for key, suffix in suffixes.items()},
    }


def _check_training_outputs(paths: Mapping[str, Path], *, force: bool, inputs: Sequence[Path]) -> None:
    for key, is_own_output in _OWNERSHIP_CHECKS.items():
        check_output(paths[key], is_own_output, force=force, inputs=inputs)


def write_commissioning_report(path: Path, result: TrainingResult) -> None:
    """Write the HTML report of `result` to `path`."""
    from kbp_plugin.reports.commissioning import render_commissioning_report

    write_text(path, render_commissioning_report(result))


def _write_case_list(path: Path, result: TrainingResult) -> None:
    rows = [
        (example.entry, example.pseudonym, "used", result.outliers.get(example.pseudonym, ""))
        for example in result.cohort.examples
    ]
    rows += [(name, "", "excluded", reason) for name, reason in result.cohort.excluded.items()]
    write_csv(path, [("case", "pseudonym", "status", "reason"), *sorted(rows)], quoting=csv.QUOTE_ALL)
