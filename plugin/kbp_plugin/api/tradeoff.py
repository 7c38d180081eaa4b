"""The public function `tradeoff`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from kbp_core.planning.options import FilePath
from kbp_core.progress import Progress, ignore_progress
from kbp_plugin.api.engines import open_engine
from kbp_plugin.api.report_file import check_report
from kbp_plugin.reports import write_text

if TYPE_CHECKING:
    from kbp_core.domain.dose import Engine
    from kbp_core.planning.predict import Prediction
    from kbp_core.planning.tradeoff import TradeoffResult


def tradeoff(
    prediction: Prediction,
    *,
    report: FilePath | None = None,
    force: bool = False,
    quick: bool = False,
    engine: str | Engine = "builtin",
    beamlet_mm: float | None = None,
    grid_mm: float | None = None,
    progress: Progress = ignore_progress,
) -> TradeoffResult:
    """Compute a patient's DVHs for 20 splits of the two leading weights.

    Parameters
    ----------
    prediction
        The patient's prediction, from `predict`.
    report
        An HTML file to write.
    force
        Whether to overwrite a `report` that is not an output of an earlier call.
    quick
        Whether to solve only six plans, and interpolate the others.
    engine
        "builtin", "matrad", or an engine from `open_engine`.
    beamlet_mm
        The beamlet width. By default that of the cohort which the patient is compared with.
    grid_mm
        The dose grid spacing, with the same default.
    progress
        Receives the stage and the completed fraction.

    Returns
    -------
    TradeoffResult
        The DVH envelopes, each organ's sensitivity, and any suggested weights.

    Raises
    ------
    InputError
        If the protocol has no two leading organs, or `report` would overwrite another file.
    """
    from kbp_core.planning.tradeoff import compute_tradeoff, find_sensitivity_model

    check_report(report, force=force, inputs=prediction.patient.case.files)
    sensitivity_model = find_sensitivity_model(prediction.model)
    if settings := sensitivity_model.settings if sensitivity_model else None:
        beamlet_mm = settings.beamlet_mm if beamlet_mm is None else beamlet_mm
        grid_mm = settings.grid_mm if grid_mm is None else grid_mm
    prediction = prediction.replace_resolution(beamlet_mm=beamlet_mm, grid_mm=grid_mm)
    with open_engine(engine) as opened_engine:
        result = compute_tradeoff(
            prediction, opened_engine, sensitivity_model, quick=quick, progress=progress
        )
    if report:
        from kbp_plugin.reports.tradeoff import render_tradeoff_report

        check_report(report, force=force)
        write_text(Path(report), render_tradeoff_report(result))
    return result
