"""A deliverable plan in the planner's window, and then in the reviewer's."""

import json

import numpy as np
from pydicom import dcmread

from kbp_core.planning.options import PlanOptions
from kbp_plugin.gui.planner import PlannerPanel
from kbp_plugin.gui.reviewer import ReviewPanel
from tests.support.panel_cases import COARSE, select_item, write_wide_leaf_protocol


def show_panel(qtbot, settle, panel):
    qtbot.addWidget(panel)
    panel.show()
    settle(panel)
    return panel


def test_planning_stepping_exporting_and_reviewing(qtbot, settle, prostate, tmp_path):
    options = PlanOptions(protocol=write_wide_leaf_protocol("prostate", tmp_path), **COARSE)
    panel = show_panel(qtbot, settle, PlannerPanel([prostate], options))
    panel.predict.click()
    settle(panel)
    select_item(panel.settings.engine, "matRad")
    select_item(panel.settings.beams.technique, "Step-and-shoot IMRT")
    assert panel.settings.engine.currentData() == "builtin" and not panel.export.isEnabled()
    panel.plan.click()
    settle(panel)
    assert panel.export.isEnabled(), panel.banner.text()
    assert (
        panel.results.goals.table.headings[-2:] == ["Plan 1", "Ideal"] and "Ideal" in panel.doses.dvhs.caption
    )
    panel.doses.tabs.setCurrentWidget(panel.doses.apertures)
    panel.doses.apertures.next.click()
    panel.export_plan(tmp_path / "out")
    settle(panel)

    summary = json.loads((tmp_path / "out" / "result.json").read_bytes())["delivery"]
    assert panel.doses.apertures.slider.maximum() + 1 == summary["segments"]
    assert panel.doses.apertures.caption.text().startswith("Beam 1, segment 2 of")
    assert f"{summary['monitor_units']:.1f} MU" in panel.doses.apertures.totals.text()
    point = dcmread(tmp_path / "out" / "dicom" / "RP.dcm").BeamSequence[0].ControlPointSequence[2]
    leaves_mm = panel.doses.apertures.delivery_view.leaves_mm
    np.testing.assert_allclose(
        leaves_mm[1].ravel(), point.BeamLimitingDevicePositionSequence[-1].LeafJawPositions
    )
    goals = [cells[-2:] for cells in panel.results.goals.table.rows]
    select_item(panel.settings.beams.technique, "Ideal fluence")
    assert panel.doses.apertures.delivery_view is None and not panel.export.isEnabled()

    review = show_panel(qtbot, settle, ReviewPanel(tmp_path / "out"))
    np.testing.assert_allclose(review.doses.apertures.delivery_view.leaves_mm, leaves_mm)
    assert [cells[-2:] for cells in review.results.goals.table.rows] == goals
