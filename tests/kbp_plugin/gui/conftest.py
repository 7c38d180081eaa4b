import os
import select
import shutil
import subprocess

import pytest
from PyQt5.QtCore import Qt

from tests.support.panel_cases import COARSE, write_small_prostate

os.environ["QT_QPA_PLATFORM"] = "offscreen"


@pytest.fixture(scope="session")
def prostate(tmp_path_factory):
    return write_small_prostate(tmp_path_factory.mktemp("cases") / "prostate.mat")


@pytest.fixture
def settle(qtbot):
    """Wait until a panel has no pending job."""

    def wait_until_idle(panel):
        qtbot.waitUntil(lambda: not panel.state.client.pending_jobs, timeout=600_000)
        panel.grab()  # paints everything, so that a paint error fails the test

    return wait_until_idle


@pytest.fixture(scope="session")
def panel(qapp):
    """One window for all tests, so that state left by an earlier case is exposed."""
    from kbp_core.planning.options import PlanOptions
    from kbp_plugin.gui.planner import PlannerPanel

    window = PlannerPanel(options=PlanOptions(**COARSE))
    window.resize(1366, 705)
    window.show()
    yield window
    process = window.state.client.process
    window.close()
    assert process.wait(60) == 0


@pytest.fixture
def predict(panel, settle):
    def open_and_predict(path):
        panel.open_case([path])
        settle(panel)
        assert panel.predict.isEnabled(), panel.banner.text()
        panel.predict.click()
        settle(panel)
        return panel.state.prediction_view

    return open_and_predict


@pytest.fixture
def enter_text(qtbot):
    def type_text(field, text):
        field.selectAll()
        qtbot.keyClicks(field, text)
        qtbot.keyClick(field, Qt.Key_Return)

    return type_text


@pytest.fixture
def edit_cell(qtbot, enter_text):
    def click_and_type(table, row, heading, text):
        item = table.item(row, table.headings.index(heading))
        table.scrollToItem(item)
        qtbot.mouseClick(table.viewport(), Qt.LeftButton, pos=table.visualItemRect(item).center())
        enter_text(table.indexWidget(table.currentIndex()), text)
        qtbot.wait(1)  # the editor commits from the event loop

    return click_and_type


@pytest.fixture
def display(monkeypatch):
    """An X server of the test's own, for the programs that it starts."""
    if missing := [name for name in ("Xvfb", "xdotool") if not shutil.which(name)]:
        pytest.skip(f"matRad's window is tested with {missing[0]}, which is not installed")
    command = ["Xvfb", "-displayfd", "1", "-screen", "0", "1366x768x24", "-nolisten", "tcp", "-noreset"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:
        try:
            assert select.select([server.stdout], [], [], 60)[0], "Xvfb did not start"
            monkeypatch.setenv("DISPLAY", f":{server.stdout.readline().strip()}")
            monkeypatch.delenv("QT_QPA_PLATFORM")
            yield
        finally:
            server.terminate()
