"""Predict or plan every case of a cohort."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from kbp_core.errors import InputError
from kbp_core.planning.options import Algorithm, Density, FilePath, Mlc, PlanOptions
from kbp_core.progress import Progress, ignore_progress
from kbp_core.protocols.loader import list_bundled_sites, load_bundled_protocol
from kbp_core.runner import Runner
from kbp_core.runner.task import TIMEOUT_S
from kbp_plugin.api.batch_task import run_case
from kbp_plugin.api.cohort_run import run_cohort
from kbp_plugin.api.engines import MEMORY_GB
from kbp_plugin.api.planning import serialize_planning
from kbp_plugin.results.archive import archive_reviewed_result
from kbp_plugin.results.batch_summary import SummaryRow

if TYPE_CHECKING:
    from kbp_core.domain.delivery import Technique
    from kbp_core.domain.prescription import Prescription
    from kbp_core.planning.plan import Solver


def batch(
    cohort: FilePath,
    out: FilePath,
    *,
    predict_only: bool = False,
    site: str | None = None,
    model: FilePath | None = None,
    protocol: FilePath | None = None,
    prescription: str | Prescription | None = None,
    mapping: Mapping[str, str] | None = None,
    density: Density | None = None,
    sum_phases: bool = False,
    goals: FilePath | None = None,
    targets: Mapping[str, float] | None = None,
    beamlet_mm: float | None = None,
    grid_mm: float | None = None,
    arc_step_deg: float | None = None,
    engine: str = "builtin",
    matrad: FilePath | None = None,
    machine: FilePath | None = None,
    algorithm: Algorithm | None = None,
    solver: Solver = "stock",
    refine: bool = False,
    deliverable: bool = False,
    technique: Technique | None = None,
    mlc: Mlc | None = None,
    arc_count: int | None = None,
    collimator_deg: float | None = None,
    couch_deg: Sequence[float] | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
    timeout_s: float = TIMEOUT_S,
    force: bool = False,
    keep_identifiers: bool = False,
    progress: Progress = ignore_progress,
) -> list[SummaryRow]:
    """Plan every case of a cohort. A second call skips the finished cases.

    A reviewed result is archived before it is replaced.

    Parameters
    ----------
    cohort
        A directory of cases, or a CSV manifest, whose columns override the options for each case.
    out
        The output directory.
    predict_only
        Whether to write objectives without calculating dose.
    site, prescription, mapping, density, sum_phases, goals, targets
        As for `predict`.
    model, protocol
        As for `predict`, but only as files or names.
    beamlet_mm, grid_mm, arc_step_deg, algorithm, solver, refine, deliverable, technique
        As for `plan`.
    mlc, arc_count, collimator_deg, couch_deg
        As for `plan`.
    engine, matrad, machine
        As for `open_engine`, with `engine` as a name.
    jobs
        The number of worker processes. By default one for each core that memory allows.
    scheduler
        The address of a Dask cluster to run on.
    timeout_s
        The time after which a case is stopped, and fails.
    force
        Whether to overwrite a file that is not an unmodified earlier output. Inputs never are.
    keep_identifiers
        Whether to copy a `.mat` input's patient name, ID and dates.
    progress
        Called with the stage and the completed fraction. It may raise to cancel.

    Returns
    -------
    list[SummaryRow]
        The rows of `summary.csv`. A case that fails has the `status` "failed" and a `reason`.

    Raises
    ------
    InputError
        The cohort cannot be read, the options would fail every case, or `out` may not be written.
    """
    options = PlanOptions(
        site=site,
        model=model,
        protocol=protocol,
        prescription=prescription,
        mapping=mapping,
        density=density,
        sum_phases=sum_phases,
        goals=goals,
        targets=targets,
        beamlet_mm=beamlet_mm,
        grid_mm=grid_mm,
        arc_step_deg=arc_step_deg,
        engine=engine,
        matrad=matrad,
        machine=machine,
        algorithm=algorithm,
        solver=solver,
        refine=refine,
        deliverable=deliverable,
        technique=technique,
        mlc=mlc,
        arc_count=arc_count,
        collimator_deg=collimator_deg,
        couch_deg=couch_deg,
    )
    return run_batch(
        Path(cohort),
        Path(out),
        options,
        predict_only=predict_only,
        jobs=jobs,
        scheduler=scheduler,
        timeout_s=timeout_s,
        force=force,
        keep_identifiers=keep_identifiers,
        progress=progress,
    )


def run_batch(
    cohort: Path,
    output_directory: Path,
    options: PlanOptions,
    *,
    predict_only: bool,
    jobs: int | None,
    scheduler: str | None,
    timeout_s: float,
    force: bool,
    keep_identifiers: bool,
    progress: Progress,
) -> list[SummaryRow]:
    """Run `batch` with its options as one value."""
    options = _resolve_batch_options(options, predict_only=predict_only)
    settings = {
        "predict_only": predict_only,
        "keep_identifiers": keep_identifiers,
        "planning": serialize_planning(options),
    }
    runner = Runner(
        output_directory,
        jobs=jobs,
        scheduler=scheduler,
        timeout_s=timeout_s,
        memory_gb=MEMORY_GB[options.engine],
        progress=progress,
        before_replace=archive_reviewed_result,
    )
    return run_cohort(
        run_case,
        cohort,
        options,
        settings,
        runner,
        kind="predictions" if predict_only else "plans",
        force=force,
    )


def _resolve_batch_options(options: PlanOptions, *, predict_only: bool) -> PlanOptions:
    """Return the options that the workers use. Raise `InputError` for those that would fail every case."""
    if options.deliverable:
        from kbp_core.planning.deliver import check_delivery_method

        check_delivery_method(options.engine, options.solver, options.technique)
        if predict_only:
            raise InputError("A deliverable plan needs dose. Leave out `predict_only` or `deliverable`.")
    _check_resolution(options)
    return replace(options, engine="builtin") if predict_only else options


def _check_resolution(options: PlanOptions) -> None:
    """Raise `InputError` if the resolution is invalid for every bundled site."""
    errors = []
    for site in list_bundled_sites():
        try:
            load_bundled_protocol(site).replace_resolution(**options.get_values("resolution"))
            return
        except InputError as error:
            errors.append(error)
    raise errors[0]
