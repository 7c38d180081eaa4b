"""The jobs of `benchmarks.width`, each run in a new process. A job logs each step's time when the step ends."""

import json
import os
import resource
from contextlib import contextmanager, suppress
from functools import wraps
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

import kbp_plugin as kbp

if TYPE_CHECKING:
    from kbp_plugin.gui.planner import PlannerPanel
    from kbp_plugin.gui.reviewer import ReviewPanel


def _get_cpu_s():
    """Return the CPU seconds of this process and of its terminated children."""
    return sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))


@contextmanager
def _time_step(timings_path, name, clock=_get_cpu_s):
    start = clock()
    yield
    with Path(timings_path).open("a") as file:
        print(json.dumps([name, clock() - start]), file=file)


def run_command(timings_path, argv, calls):
    """Run a `kbp` command, and time the API functions `calls` ("module:name") within it."""
    from kbp_plugin.cli import main

    for module, name in (call.split(":") for call in calls):
        function = getattr(import_module(module), name)
        setattr(import_module(module), name, wraps(function)(_time_step(timings_path, "python")(function)))
    try:
        main(argv)
    except SystemExit as end:
        if end.code:
            raise


def recalculate_dose(timings_path, case):
    with _time_step(timings_path, "python"):
        kbp.recalculate(case)


def train_on_large_table(timings_path, site, cohort, cache):
    """Time fitting, selection and validation on 3,000 cases blended from those of `cohort`."""
    from benchmarks.width_cases import make_large_cohort
    from kbp_core.planning.options import PlanOptions
    from kbp_core.protocols.loader import load_bundled_protocol
    from kbp_core.training.train import train
    from kbp_plugin.api.training_cohort import open_cohort

    with open_cohort(cohort, load_bundled_protocol(site), PlanOptions(), cache=cache) as cases:
        large = make_large_cohort(cases)
    with _time_step(timings_path, "python"):
        train(large, name="large")


def run_planner_panel(timings_path, case, output_directory):
    from kbp_plugin.gui.planner import PlannerPanel

    panel: PlannerPanel
    with _open_panel(timings_path, PlannerPanel) as (panel, time_action):
        time_action("open", lambda: panel.open_case([case]))
        time_action("predict", panel.predict.click, "case", "bands")
        if panel.state.client.find_job("preview"):
            time_action("tradeoff", lambda: None)
        time_action("predict --out", lambda: panel.save_objectives(Path(output_directory, "pushed.mat")))
        time_action("plan", panel.plan.click)
        time_action("plan", lambda: panel.export_plan(output_directory))


def run_review_panel(timings_path, directory):
    from kbp_plugin.gui.reviewer import ReviewPanel

    panel: ReviewPanel
    with _open_panel(timings_path, lambda: ReviewPanel(Path(directory), reviewer="benchmark")) as (
        panel,
        time_action,
    ):
        time_action("review --accept", lambda: None)
        panel.reason.setText("Benchmark")
        time_action("review --accept", panel.decisions["accepted"].click)


@contextmanager
def _open_panel(timings_path, create_panel):
    """Yield a panel, and a function that times an action in both processes until the given channels are idle."""
    import psutil
    from PyQt5.QtWidgets import QApplication

    from benchmarks.panel_response import measure_longest_stall

    os.environ.setdefault("QT_QPA_PLATFORM", "offscreen")
    application = QApplication([])
    panel: PlannerPanel | ReviewPanel = create_panel()
    panel.show()
    application.processEvents()
    worker = psutil.Process(panel.state.client.process.pid)

    def time_action(name, action, *channels):
        with _time_step(timings_path, name, lambda: _get_cpu_s() + sum(worker.cpu_times()[:2])):
            measure_longest_stall(panel, action, *channels)

    yield panel, time_action
    panel.close()
    with suppress(psutil.NoSuchProcess):
        worker.wait()
