"""Plan one prediction with `PlanOptions`. The API, the command line, batches and the panel all call this."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from kbp_core.planning.autoplan.monitor import NO_MONITOR, PlanMonitor
from kbp_core.planning.options import PlanOptions
from kbp_core.progress import Progress, ignore_progress
from kbp_plugin.api.engines import open_engine, serialize_engine

if TYPE_CHECKING:
    from kbp_core.domain.dose import Engine
    from kbp_core.planning.plan import Plan
    from kbp_core.planning.predict import Prediction


def plan_prediction(
    prediction: Prediction,
    options: PlanOptions,
    *,
    engine: Engine | None = None,
    progress: Progress = ignore_progress,
    monitor: PlanMonitor = NO_MONITOR,
) -> Plan:
    """Optimise and score `prediction`. An open `engine` replaces the one that `options` names."""
    from kbp_core.planning.planner import Planner
    from kbp_core.planning.refine import refine

    prediction = prediction.replace_resolution(**options.get_values("resolution"))
    if options.solver == "lp":
        prediction = replace(prediction, patient=prediction.patient.coarsen_for_linear_program())
    with open_engine(
        engine or options.engine, matrad=options.matrad, machine=options.machine, algorithm=options.algorithm
    ) as dose_engine:
        planner = Planner(dose_engine, solver=options.solver, monitor=monitor)
        if options.deliverable:
            from kbp_core.planning.deliver import check_deliverable, deliver

            check_deliverable(prediction, dose_engine.name, options.solver, options.technique)
        plan = planner.plan(prediction, progress)
        if options.refine:
            plan = refine(planner, plan, progress)
        if options.deliverable and not plan.is_stopped:
            plan = deliver(
                plan,
                dose_engine,
                technique=options.technique,
                **options.get_values("delivery"),
                progress=progress,
                monitor=monitor,
            )
        return plan


def serialize_planning(options: PlanOptions) -> dict[str, Any]:
    """Return `source.planning` of `result.json`: the method, and the engine with its digests."""
    return serialize_method(options) | serialize_engine(options.engine, options.matrad, options.machine)


def serialize_method(options: PlanOptions) -> dict[str, Any]:
    """Return the "method" options, with `algorithm` and each "delivery" option only if it is set."""
    optional = {"algorithm": options.algorithm, **options.as_json("delivery")}
    return options.as_json("method") | {name: value for name, value in optional.items() if value is not None}
