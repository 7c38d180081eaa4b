"""The public functions on a case's own plan and dose: score, recalculate and invert."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from kbp_core.planning.options import Algorithm, Density, FilePath, PlanOptions
from kbp_core.planning.resolve import load_patient, resolve_case
from kbp_core.progress import Progress, ignore_progress
from kbp_plugin.api.engines import open_engine
from kbp_plugin.api.report_file import check_report
from kbp_plugin.reports import write_text

if TYPE_CHECKING:
    from kbp_core.case.read import Paths
    from kbp_core.domain.case import Case
    from kbp_core.domain.dose import Engine
    from kbp_core.domain.prescription import Prescription
    from kbp_core.geometry.grid import Image
    from kbp_core.learn.model_file import Model
    from kbp_core.planning.invert import Inversion
    from kbp_core.planning.score_case import ScoredCase
    from kbp_core.protocols.patient import Patient
    from kbp_core.protocols.schema import Protocol


def score(
    case: Paths | Case,
    *,
    site: str | None = None,
    model: FilePath | Model | None = None,
    protocol: FilePath | Protocol | None = None,
    prescription: str | Prescription | None = None,
    mapping: Mapping[str, str] | None = None,
    density: Density | None = None,
    sum_phases: bool = False,
    goals: FilePath | None = None,
    targets: Mapping[str, float] | None = None,
    report: FilePath | None = None,
    force: bool = False,
) -> ScoredCase:
    """Evaluate a case's own dose against the goals, and against the model's predicted DVHs.

    Parameters
    ----------
    case
        A matRad file, DICOM files and directories, an OpenKBP directory, or a `Case`. It must have a dose.
    site, model, protocol, prescription, mapping, density, sum_phases, goals, targets
        As for `load`. With `goals` alone, a case of any site is evaluated.
    report
        An HTML file to write.
    force
        Whether to overwrite a `report` that is not an output of an earlier call.

    Returns
    -------
    ScoredCase
        The patient, its `scorecard`, each organ's `sparing` and the diagnostics.

    Raises
    ------
    InputError
        As for `load`, or the case has no dose, or its scale or its prescription is in doubt.
    """
    from kbp_core.planning.score_case import score_case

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
    )
    check_report(report, force=force, inputs=options.list_input_files())
    result = score_case(case, options)
    if report:
        from kbp_plugin.reports.score import render_score_report

        write_text(Path(report), render_score_report(result))
    return result


def recalculate(
    case: Paths | Case,
    *,
    machine: FilePath | None = None,
    grid_mm: float | None = None,
    algorithm: Algorithm | None = None,
    site: str | None = None,
    model: FilePath | Model | None = None,
    protocol: FilePath | Protocol | None = None,
    prescription: str | Prescription | None = None,
    mapping: Mapping[str, str] | None = None,
    density: Density | None = None,
    progress: Progress = ignore_progress,
) -> Image:
    """Calculate the dose of a DICOM case's RTPLAN on the built-in engine.

    For an export of `save`, `density`, `protocol` and `mapping` default to those that it was planned with.

    Parameters
    ----------
    case
        A matRad file, DICOM files and directories, an OpenKBP directory, or a `Case`.
    site
        The treatment site. By default the protocol's or the model's, else detected from the structures.
    model
        A model, its file or a bundled model's name. By default the protocol's.
    protocol
        A protocol or its file. By default a trained model's own, else the site's bundled one.
    prescription
        The total dose and the fraction count, as in "78/39". By default the case's.
    mapping
        Structure names by role, as in {"ptv": "PTV_68"}.
    density
        "ct", the default, or "water" for unit density inside the body.
    machine
        A matRad photon machine file. Required if the plan was made with one.
    grid_mm
        The dose grid spacing. By default that of the case's dose.
    algorithm
        "pencil-beam" or "collapsed-cone". By default the export's own.
    progress
        Called with the stage and the completed fraction. It may raise to cancel.

    Returns
    -------
    Image
        The dose of the whole course, in Gy.

    Raises
    ------
    InputError
        As for `load`, or the RTPLAN is missing or unsupported, or `machine` is not the plan's.
    """
    from kbp_core.planning.recalculate import read_exported_plan
    from kbp_core.planning.recalculate import recalculate as recalculate_dose

    export = read_exported_plan(resolve_case(case))
    arguments = dict(
        site=site, model=model, protocol=protocol, prescription=prescription, mapping=mapping, density=density
    )
    patient = load_patient(export.case, PlanOptions(**export.resolve_options(arguments)))
    return recalculate_dose(
        patient,
        export,
        machine=Path(machine) if machine else None,
        grid_mm=grid_mm,
        algorithm=algorithm,
        progress=progress,
    )


def invert(
    patient: Patient,
    *,
    engine: str | Engine = "builtin",
    beamlet_mm: float | None = None,
    grid_mm: float | None = None,
    arc_step_deg: float | None = None,
    progress: Progress = ignore_progress,
) -> Inversion:
    """Find the objective weights that explain a patient's dose.

    Parameters
    ----------
    patient
        The result of `load`, for a case with a dose.
    engine
        "builtin", "matrad", or an engine from `open_engine`.
    beamlet_mm
        The beamlet width. By default the protocol's.
    grid_mm
        The dose grid spacing. By default the protocol's.
    arc_step_deg
        The spacing of the beams that approximate an arc. By default the protocol's.
    progress
        Called with the stage and the completed fraction. It may raise to cancel.

    Returns
    -------
    Inversion
        The weights and the gap ratio.

    Raises
    ------
    InputError
        The case has no usable dose, or its protocol has no linear program.
    RunError
        The engine or the solver failed.
    """
    from kbp_core.planning.invert import invert as invert_dose

    patient = patient.replace_resolution(beamlet_mm=beamlet_mm, grid_mm=grid_mm, arc_step_deg=arc_step_deg)
    with open_engine(engine) as dose_engine:
        return invert_dose(patient.coarsen_for_linear_program(), dose_engine, progress=progress)
