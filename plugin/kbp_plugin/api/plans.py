"""The public function `plan`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from kbp_core.planning.autoplan.monitor import NO_MONITOR, PlanMonitor
from kbp_core.planning.options import Algorithm, Mlc, PlanOptions
from kbp_core.progress import Progress, ignore_progress
from kbp_plugin.api.engines import open_engine
from kbp_plugin.api.planning import plan_prediction

if TYPE_CHECKING:
    from kbp_core.domain.delivery import Technique
    from kbp_core.domain.dose import Engine
    from kbp_core.planning.plan import Plan, Solver
    from kbp_core.planning.predict import Prediction


def plan(
    prediction: Prediction,
    *,
    engine: str | Engine = "builtin",
    algorithm: Algorithm | None = None,
    solver: Solver = "stock",
    refine: bool = False,
    deliverable: bool = False,
    technique: Technique | None = None,
    mlc: Mlc | None = None,
    arc_count: int | None = None,
    collimator_deg: float | None = None,
    couch_deg: Sequence[float] | None = None,
    beamlet_mm: float | None = None,
    grid_mm: float | None = None,
    arc_step_deg: float | None = None,
    progress: Progress = ignore_progress,
    monitor: PlanMonitor = NO_MONITOR,
) -> Plan:
    """Optimise and score a prediction.

    Parameters
    ----------
    prediction
        The result of `predict`, edited or not.
    engine
        "builtin", "matrad", or an engine from `open_engine`.
    algorithm
        "pencil-beam" or "collapsed-cone", for the reported dose. By default it is chosen for the case.
    solver
        "stock" for matRad's objectives, or "lp" for the linear program.
    refine
        Whether to adjust the objectives until the goals pass or conflict.
    deliverable
        Whether to optimise apertures. A `technique` implies it.
    technique
        "arcs" or "segments". By default arcs for prostate, head and neck, and a site that predicts an arc.
    mlc
        "millennium120", "hd120" or "agility". By default the protocol's. It implies `deliverable`.
    arc_count
        The number of arcs, from 1 to 4. By default one for each couch angle, else 2. It implies arcs.
    collimator_deg
        The collimator angle. Every second arc has 360° minus it. By default 30° for arcs, and 0° for segments.
        It implies `deliverable`.
    couch_deg
        Each arc's couch angle, within 90° of 0°. By default 0°. It implies arcs.
    beamlet_mm
        The beamlet width. By default the protocol's.
    grid_mm
        The dose grid spacing. By default the protocol's.
    arc_step_deg
        The spacing of the beams that approximate an arc. By default the protocol's.
    progress
        Called with the stage and the completed fraction. It may raise to cancel.
    monitor
        Gets each round's dose, and can stop the optimisation with the best plan so far.

    Returns
    -------
    Plan
        The plan, with its dose, scorecard and diagnostics.

    Raises
    ------
    InputError
        The options are invalid or incompatible, or a blocking diagnostic withholds the objectives.
    RunError
        The engine or the solver failed.
    """
    options = PlanOptions(
        algorithm=algorithm,
        solver=solver,
        refine=refine,
        deliverable=deliverable,
        technique=technique,
        mlc=mlc,
        arc_count=arc_count,
        collimator_deg=collimator_deg,
        couch_deg=couch_deg,
        beamlet_mm=beamlet_mm,
        grid_mm=grid_mm,
        arc_step_deg=arc_step_deg,
    )
    with open_engine(engine, algorithm=algorithm) as dose_engine:
        return plan_prediction(prediction, options, engine=dose_engine, progress=progress, monitor=monitor)
