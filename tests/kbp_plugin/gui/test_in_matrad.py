"""The button in real matRad's window, under Octave."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from kbp_core.domain.case import PastPlan
from kbp_core.matio.storage import open_variables
from kbp_core.matio.values import get_items, get_numbers, get_text
from kbp_core.planning.options import PlanOptions
from kbp_plugin.gui.planner import PlannerPanel
from kbp_plugin.matrad import startup
from tests.conftest import MATRAD
from tests.support.panel_cases import COARSE, SPECIAL_CHARACTER_NAME, read_objectives, write_small_prostate


def run_xdotool(*arguments):
    run = subprocess.run(["xdotool", *map(str, arguments)], capture_output=True, text=True, timeout=120)
    return run.stdout.split()


def find_panel_windows():
    return run_xdotool("search", "--onlyvisible", "--name", "matrad-kbp")


def press_keys_until_closed(keys, log):
    """Press the panel's shortcuts in turn, each of which is ignored while disabled, until a push closes it."""
    deadline_s, was_open = time.monotonic() + 240, False
    while (windows := find_panel_windows()) or not was_open:
        errors = log.read_text(errors="replace")
        assert time.monotonic() < deadline_s and "The plugin failed" not in errors, errors[-2000:]
        if windows:
            was_open = True
            run_xdotool("windowfocus", windows[0], "key", *reversed(keys))
        time.sleep(1)


@pytest.mark.matrad
def test_push_a_plan_recalculate_and_undo(display, kbp, tmp_path, monkeypatch):
    (directory := tmp_path / SPECIAL_CHARACTER_NAME).mkdir()
    (directory / "python").symlink_to(sys.prefix)
    (directory / "m").symlink_to(startup.BUTTON_DIRECTORY)
    rectum = f"{SPECIAL_CHARACTER_NAME} 直腸"
    write_small_prostate(
        directory / "case.mat", names={"Rectum": rectum}, spacing_mm=8, plan=PastPlan(fractions=39)
    )
    with monkeypatch.context() as patch:
        patch.setattr(
            sys, "executable", str(directory / "python" / Path(sys.executable).relative_to(sys.prefix))
        )
        patch.setattr(startup, "BUTTON_DIRECTORY", directory / "m")
        assert kbp("install-button", "--file", directory / "startup.m", "--matrad", MATRAD).code == 0
    seen = directory / "seen.mat"
    settings = {"STARTUP_FILE": str(directory / "startup.m"), "RECTUM": rectum, "TMPDIR": str(directory)}
    command = ["octave", "--no-gui", "--norc", str(Path(__file__).with_name("press_buttons.m"))]
    with (log := tmp_path / "log").open("w") as errors:
        octave = psutil.Popen(
            command, cwd=directory, env=os.environ | settings, stdout=subprocess.PIPE, stderr=errors
        )
    try:
        for line in octave.stdout:
            match line.decode(errors="replace").split():
                case ["click", x, y]:
                    run_xdotool("mousemove", x, y, "click", 1)
                case ["panel", *keys]:
                    press_keys_until_closed(keys, log)
        assert seen.exists(), log.read_text(errors="replace")[-2000:]
    finally:
        for process in [*octave.children(recursive=True), octave]:
            process.kill()
        octave.wait()

    objectives = read_objectives(seen, "pushed")
    assert objectives == read_objectives(seen, "scripted") and rectum in [row[0] for row in objectives]
    with open_variables(seen) as variables:
        displayed_texts = {get_text(entry) for entry in get_items(variables["shown"])}
        assert {name for name, *_ in objectives} <= displayed_texts
        stored_options = json.loads(get_text(variables["settings"]))["options"]
        assert (stored_options["mapping"]["rectum"], stored_options["grid_mm"]) == (rectum, 8)
        pushed_gy, matrad_gy, cone_gy = (
            get_numbers(variables[name]) for name in ("pushed_gy", "matrad_gy", "cone_gy")
        )
    assert pushed_gy.mean() == pytest.approx(79, abs=3)
    assert matrad_gy == pytest.approx(pushed_gy, rel=0.03)
    assert cone_gy.mean() == pytest.approx(pushed_gy.mean(), rel=0.04) and (cone_gy != pushed_gy).any()
    assert not list(directory.glob("kbp-exchange-*"))


def test_the_command_survives_opening_a_second_window(display):
    def find_window(name):
        return run_xdotool("search", "--sync", "--onlyvisible", "--name", name)[0]

    with subprocess.Popen([sys.executable, "-m", "kbp_plugin", "gui"]) as program:
        try:
            run_xdotool("windowfocus", "--sync", find_window("^matrad-kbp$"), "sleep", 1, "key", "ctrl+o")
            assert find_window("Open a case") and program.poll() is None
        finally:
            program.terminate()


@pytest.mark.matrad
def test_push_opens_matrad_on_the_case(qtbot, display, settle, prostate):
    panel = PlannerPanel([prostate], PlanOptions(matrad=MATRAD, **COARSE))
    qtbot.addWidget(panel)
    for button in (panel.predict, panel.push):
        settle(panel)
        button.click()
    settle(panel)
    assert "matRad is open" in panel.banner.text()
    octave = psutil.Process(panel.octave_pid)
    try:
        worker = panel.state.client.process
        panel.close()
        worker.wait(60)
        assert run_xdotool("search", "--onlyvisible", "--name", "matRad .NOT FOR CLINICAL")
    finally:
        for process in [*octave.children(recursive=True), octave]:
            process.kill()
