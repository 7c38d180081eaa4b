"""The reviewer's window."""

import pytest

from kbp_plugin.gui.reviewer import ReviewPanel
from kbp_plugin.review import ReviewFolder
from tests.support.panel_cases import COARSE_OPTIONS, read_objectives


def get_enabled_outcomes(panel):
    return {outcome for outcome, button in panel.decisions.items() if button.isEnabled()}


def test_deciding_each_case_of_the_queue(qtbot, settle, kbp, out, prostate, tmp_path):
    assert kbp("plan", prostate, "--out", out / "planned", *COARSE_OPTIONS).code == 0
    panel = ReviewPanel(out, reviewer="Zoë")
    qtbot.addWidget(panel)
    panel.show()
    settle(panel)
    assert panel.case == "b" and get_enabled_outcomes(panel) == set()
    panel.reason.setText("Which prescription?")
    assert get_enabled_outcomes(panel) == {"rejected"}
    panel.decisions["rejected"].click()
    settle(panel)

    assert panel.case == "c" and "nodal" in panel.results.reasons.text() and not panel.reason.text()
    panel.results.values.numbers["rectum"].setValue(0.7)
    settle(panel)
    assert get_enabled_outcomes(panel) == set() and not panel.push.isEnabled()
    panel.reason.setText("Spare the rectum")
    panel.decisions["overridden"].click()
    settle(panel)

    panel.queue.setCurrentRow(list(panel.items).index("planned"))
    settle(panel)
    assert panel.state.plan_view and panel.results.goals.table.rowCount() > 0
    panel.reason.setText("Coarse on purpose")
    panel.decisions["accepted"].click()
    settle(panel)
    items = {item.case: item for item in ReviewFolder(out).queue()}
    assert {case: item.status for case, item in items.items()} == {
        "a": "open",
        "b": "rejected",
        "c": "overridden",
        "planned": "accepted",
    }
    assert items["c"].history[0].reviewer == "Zoë"

    panel.queue.setCurrentRow(list(panel.items).index("c"))
    settle(panel)
    assert panel.results.values.numbers["rectum"].value() == pytest.approx(0.7) and panel.push.isEnabled()
    panel.state.submit_job(
        "write",
        "Saving",
        lambda _: None,
        "write_push_file",
        panel.state.request,
        None,
        False,
        str(tmp_path / "pushed.mat"),
    )
    settle(panel)
    assert read_objectives(tmp_path / "pushed.mat") == read_objectives(items["c"].file)
    panel.results.values.reset.click()
    settle(panel)
    assert not panel.push.isEnabled()
