"""Measure the panel's event loop stalls and frame rates, on a synthetic 512 x 512 DICOM CT with 100 structures.

    python benchmarks/panel_response.py [--cold] [--slices 160] [--structures 100] [--beamlet 5] [--pictures DIR]

`--cold` recompiles the kernels, as a first run does. Set QT_SCALE_FACTOR=2 for double scale. Each figure is given in
the GUI thread's processor time and in wall time. On a busy machine, the latter includes waiting for a core.
"""

import argparse
import os
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from PyQt5.QtCore import QEvent, QEventLoop, QPointF, Qt, QTimer
from PyQt5.QtGui import QMouseEvent
from PyQt5.QtWidgets import QApplication

import kbp_plugin as kbp
from kbp_core.case.dicom import write_dicom
from kbp_core.case.read import read_case
from kbp_core.domain.case import Structure
from kbp_core.geometry.grid import Grid
from kbp_core.geometry.shape import Shape
from kbp_core.planning.options import PlanOptions
from kbp_plugin.gui.planner import PlannerPanel

RING_POINT_COUNT = 120


def create_ellipsoid(z_mm, centre_mm, radii_mm):
    angles = np.linspace(0, 2 * np.pi, RING_POINT_COUNT, endpoint=False)
    ring_mm = radii_mm[:2] * np.column_stack([np.cos(angles), np.sin(angles)])
    squared_scales = 1 - ((z_mm - centre_mm[2]) / radii_mm[2]) ** 2
    return Shape.from_slices(
        z_mm, [[centre_mm[:2] + ring_mm * s**0.5] if s > 0.05 else [] for s in squared_scales]
    )


def write_large_case(directory, slice_count, structure_count):
    """Write the prostate sample with further structures, most of which cross each plane through the target."""
    case, generator = read_case(kbp.sample_case("prostate")), np.random.default_rng(0)
    axis_ranges = zip(case.ct.grid.low_mm, case.ct.grid.high_mm, (512, 512, slice_count), strict=True)
    grid = Grid(*(np.linspace(*axis_range) for axis_range in axis_ranges))
    centre_mm = kbp.load(case).get_shape("ptv").centre_mm
    others = [
        Structure(
            f"Region {number}",
            create_ellipsoid(
                grid.z_mm,
                centre_mm + generator.uniform(-1, 1, 3) * [70, 40, 25],
                generator.uniform(15, 45, 3),
            ),
        )
        for number in range(len(case.structures) + 1, structure_count + 1)
    ]
    write_dicom(
        replace(case, ct=case.ct.resample(grid), structures=(*case.structures, *others)),
        directory,
        label="large",
    )


def read_clocks():
    return time.thread_time(), time.perf_counter()


def measure_longest_stall(panel: PlannerPanel, action, *channels):
    """Run `action`. Return the longest gap between ticks of a 5 ms timer, in seconds of processor and of wall time.

    The measurement ends when `channels` are idle, or all channels if none is given.
    """
    loop, timer, ticks = QEventLoop(), QTimer(interval=5, timerType=Qt.PreciseTimer), [read_clocks()]
    idle_ticks = []

    def record_tick():
        ticks.append(read_clocks())
        if not (panel.state.client.find_job(*channels) if channels else panel.state.client.pending_jobs):
            idle_ticks.append(True)
        if len(idle_ticks) > 3:  # the response has also been painted
            loop.quit()

    timer.timeout.connect(record_tick)
    timer.start()
    action()
    loop.exec()
    timer.stop()
    assert not panel.state.message or panel.state.message.style != "error", panel.state.message
    return np.diff(ticks, axis=0).max(axis=0)


def measure_frame_times(step, frame_count=40):
    """Return the seconds (frames, 2) of processor and of wall time that each step takes, with its painting."""
    clocks = [read_clocks()]
    for index in range(frame_count):
        step(index)
        for _ in range(3):  # a chart of many curves is painted in a later pass
            QApplication.processEvents()
        clocks.append(read_clocks())
    return np.diff(clocks, axis=0)


def move_mouse(widget, index, buttons=Qt.NoButton):
    position = QPointF(widget.width() * (0.4 + index % 20 / 100), widget.height() * (0.4 + index % 20 / 100))
    QApplication.sendEvent(
        widget, QMouseEvent(QEvent.MouseMove, position, Qt.NoButton, buttons, Qt.NoModifier)
    )


def list_actions(panel, case, directory):
    def tighten_goal():
        table = panel.results.goals.table
        table.cell_edited.emit(table.get_column_texts("Structure").index("Rectum"), 2, "18")

    return {
        "open": lambda: panel.open_case([case]),
        "list structures": lambda: panel.left_tabs.setCurrentWidget(panel.structures),
        "predict": panel.predict.click,
        "plan": panel.plan.click,
        "edit a goal": tighten_goal,
        "plan and compare": panel.plan.click,
        "dose table": lambda: panel.doses.tabs.setCurrentIndex(1),
        "DVHs": lambda: panel.doses.tabs.setCurrentIndex(0),
        "save": lambda: panel.save_objectives(Path(directory, "out.mat")),
    }


def list_moves(panel):
    slices, planes = panel.doses.slices, panel.doses.slices.planes
    return {
        "axial scrolling": lambda i: planes[2].step_slices(1 if i % 20 < 10 else -1),
        "coronal scrolling": lambda i: planes[1].step_slices(1 if i % 20 < 10 else -1),
        "dragging the planes": lambda i: move_mouse(planes[1], i, Qt.LeftButton),
        "window and level": lambda i: slices.set_window(600 + 5 * i, 50),
        "dose under cursor": lambda i: move_mouse(planes[2], i),
        "DVH under cursor": lambda i: move_mouse(panel.doses.dvhs, i),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cold", action="store_true")
    parser.add_argument("--slices", type=int, default=160)
    parser.add_argument("--structures", type=int, default=100)
    parser.add_argument("--beamlet", type=float, help="in mm; it changes the time to plan, not what is drawn")
    parser.add_argument("--pictures", type=Path, help="save a screenshot of each state")
    arguments = parser.parse_args()
    os.environ.setdefault("QT_QPA_PLATFORM", "offscreen")
    application = QApplication([])
    application.setStyle("Fusion")
    with tempfile.TemporaryDirectory() as directory:
        write_large_case(case := Path(directory, "case"), arguments.slices, arguments.structures)
        if arguments.cold:
            os.environ["NUMBA_CACHE_DIR"] = str(Path(directory, "kernels"))
        panel = PlannerPanel(options=PlanOptions(beamlet_mm=arguments.beamlet))
        panel.resize(1366, 705)
        panel.show()
        application.processEvents()

        def report_stall(name, action):
            processor_s, wall_s = measure_longest_stall(panel, action)
            print(
                f"{name:20} longest stall {1000 * processor_s:4.0f} ms ({1000 * wall_s:.0f} ms wall)",
                flush=True,
            )
            if arguments.pictures:
                panel.grab().save(str(arguments.pictures / f"{name}.png"))

        def report_frame_rate(name, move):
            times_s = measure_frame_times(move)
            processor_rate, wall_rate = 1 / times_s.mean(axis=0)
            slowest_ms = 1000 * times_s[:, 0].max()
            print(
                f"{name:20} {processor_rate:4.0f} frames a second ({wall_rate:.0f} wall), slowest {slowest_ms:.0f} ms"
            )

        for name, action in list_actions(panel, case, directory).items():
            report_stall(name, action)
        for name, move in list_moves(panel).items():
            report_frame_rate(name, move)
        report_stall("trade-off", lambda: panel.results.tabs.setCurrentWidget(panel.results.values))
        slider = panel.results.values.slider
        slider.setSliderDown(True)
        report_frame_rate("slider", lambda index: slider.setValue(10 + 3 * index))
        panel.close()


if __name__ == "__main__":
    main()
