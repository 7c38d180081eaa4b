"""The public function `validate`. It imports the core's training code on first use."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kbp_core.learn.model_file import Model
from kbp_core.planning.options import Algorithm, Density, FilePath, Mlc, PlanOptions
from kbp_core.planning.resolve import resolve_model, resolve_protocol
from kbp_core.progress import Progress, ignore_progress
from kbp_core.protocols.loader import load_bundled_protocol
from kbp_core.protocols.schema import Protocol
from kbp_core.runner.task import TIMEOUT_S
from kbp_plugin.api.report_file import check_report
from kbp_plugin.api.training import write_commissioning_report

if TYPE_CHECKING:
    from kbp_core.domain.delivery import Technique
    from kbp_core.training.result import TrainingResult


def validate(
    model: FilePath | Model,
    cohort: FilePath,
    *,
    report: FilePath | None = None,
    replan: int | None = None,
    goals: FilePath | None = None,
    deliverable: bool = False,
    technique: Technique | None = None,
    mlc: Mlc | None = None,
    criteria: FilePath | Mapping[str, Any] | None = None,
    exclude: Sequence[str] = (),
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
    """Commission a model on other cases: plan them, and compare the plans with their past plans.

    Parameters
    ----------
    model
        A model, its file or a bundled model's name.
    cohort
        A directory of cases with dose, or a CSV manifest.
    report
        An HTML file to write.
    replan
        The maximum number of held-out cases that are planned. By default the site's.
    goals, deliverable, technique, mlc
        As for `plan`, for the held-out cases.
    criteria
        A TOML file of acceptance criteria, or a mapping of them. Omitted ones keep their defaults.
    exclude
        The names of cases to leave out.
    protocol
        A protocol or its file. By default the model's.
    prescription
        The cohort's dose and fraction count, as in "78/39". By default the model's.
    mapping
        Structure names by role, for every case.
    density
        "ct" or "water". By default the model's.
    sum_phases
        Whether several DICOM plans, each with its own dose, are the phases of one course.
    engine
        "builtin" or "matrad". By default the model's.
    matrad
        matRad's directory, for `engine="matrad"`.
    machine
        A matRad machine file, for the built-in engine.
    algorithm
        "pencil-beam" or "collapsed-cone", for the held-out cases' plans. By default it is chosen for each.
    beamlet_mm
        The beamlet width. By default the model's for the labels, and the protocol's for the plans.
    grid_mm
        The dose grid spacing, with the same defaults.
    cache
        The directory of per-case results, from which a later call resumes. By default a temporary one.
    jobs
        The number of worker processes. By default one per core, if memory allows.
    scheduler
        The address of a Dask scheduler, instead of `jobs`.
    timeout_s
        The time limit for each per-case task.
    force
        Whether to overwrite a `report` that is not an output of an earlier call.
    progress
        Receives the stage and the completed fraction.

    Returns
    -------
    TrainingResult
        The model, its commissioning and its figures on this cohort, and the diagnostics.

    Raises
    ------
    InputError
        If an argument is invalid, `report` would overwrite another file, or no case is usable.
    RunError
        If the cache is locked, or no case is usable for reasons other than its input.
    """
    from kbp_core.training import train as training
    from kbp_plugin.api.commissioning import add_commissioning, check_commissioning_inputs
    from kbp_plugin.api.training_cohort import open_cohort

    loaded_model = resolve_model(model)
    if model_settings := loaded_model.settings:
        density, engine = density or model_settings.density, engine or model_settings.engine
    options = PlanOptions(
        site=loaded_model.site,
        model=model,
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
    check_report(report, force=force, inputs=[Path(cohort), *options.list_input_files()])
    protocol = resolve_protocol(replace(options, model=loaded_model)) or load_bundled_protocol(
        loaded_model.site
    )
    acceptance_criteria = check_commissioning_inputs(criteria, protocol, options)
    with open_cohort(
        cohort,
        protocol,
        options,
        model_settings=model_settings,
        outputs=[Path(report)] if report else [],
        exclude=exclude,
        cache=cache,
        jobs=jobs,
        scheduler=scheduler,
        timeout_s=timeout_s,
        progress=progress,
    ) as labelled_cohort:
        result = training.validate(
            loaded_model,
            labelled_cohort,
            max_replanned_count=training.resolve_replanned_count(protocol, replan),
        )
        result = add_commissioning(result, options, acceptance_criteria)
    if report:
        check_report(report, force=force)
        write_commissioning_report(Path(report), result)
    return result
