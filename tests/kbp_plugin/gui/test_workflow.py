"""A planner's work in the window, with its real worker process: edit, plan, compare and push."""

import json
from dataclasses import replace

import numpy as np
import pytest
from PyQt5.QtCore import QPointF

import kbp_plugin as api
from kbp_core.case.dicom import write_dicom
from kbp_core.case.read import read_case
from kbp_core.domain.case import PastPlan
from kbp_core.geometry.grid import Image
from kbp_core.planning.options import PlanOptions
from kbp_plugin.gui.planner import PlannerPanel
from kbp_plugin.review import ReviewFolder
from tests.support.dicom_phantom import PhantomDirectory, make_phantom, split_into_phases
from tests.support.panel_cases import (
    COARSE,
    move_mouse,
    read_gantry_angles_deg,
    read_objectives,
    select_item,
    write_two_target_prostate,
)


def parse_result(text):
    """Return the mark and the number of a result such as "✓ 24.6 %"."""
    mark, number, _ = text.split()
    return mark, float(number)


def list_displayed_objectives(panel):
    table = panel.results.objectives.table
    return sorted(
        zip(table.get_column_texts("Structure"), map(float, table.get_column_texts("Penalty")), strict=True)
    )


def list_written_objectives(path):
    return sorted((name, penalty) for name, _, penalty, _ in read_objectives(path))


def test_two_targets_from_opening_to_a_pushed_vmat_plan(qtbot, settle, enter_text, edit_cell, tmp_path):
    case, pushed = write_two_target_prostate(tmp_path / "case.mat"), tmp_path / "pushed.mat"
    qtbot.addWidget(panel := PlannerPanel([case], PlanOptions(**COARSE), push_to=pushed))
    panel.show()
    settle(panel)
    goals, slices, doses = panel.results.goals.table, panel.doses.slices, panel.settings.targets.doses
    assert "several targets" in panel.banner.text() and not panel.plan.isEnabled()
    assert {label: field.text() for label, field in doses.items()} == {"PTV_68": "", "PTV_56": ""}

    enter_text(doses["PTV_56"], "56")
    enter_text(doses["PTV_68"], "68")  # before the first dose has been applied
    settle(panel)
    assert "68 Gy / 34 (PTV_56 56 Gy)" in panel.headline.text()
    panel.plan.click()
    settle(panel)
    panel.results.keep.click()
    first, row = panel.state.plan_view.scored, goals.get_column_texts("Structure").index("Rectum")
    assert goals.get_column_texts("Plan 1")[row] == "not judged"  # its limit was stated for 78 Gy / 39
    rectum = next(series for series in first.dvhs if series.label == "Rectum")
    first_pct = np.interp(float(goals.get_column_texts("Metric")[row][1:-5]), rectum.x, rectum.y)

    edit_cell(goals, row, "Goal", f"{(limit_pct := round(first_pct - 3))}")
    assert not any(goals.get_column_texts("This plan")) and not any(goals.get_column_texts("Plan 1"))
    assert not panel.push_plan.isEnabled() and not panel.push.isEnabled()
    settle(panel)
    assert goals.get_column_texts("Goal")[row] == f"< {limit_pct}" and not panel.push_plan.isEnabled()
    assert parse_result(goals.get_column_texts("Plan 1")[row]) == ("✗", pytest.approx(first_pct, abs=0.2))

    select_item(panel.settings.beams.technique, "VMAT")
    select_item(panel.settings.beams.arc_count, "1")
    panel.plan.click()
    settle(panel)
    plan_view = panel.state.plan_view
    assert plan_view, panel.banner.text()
    assert plan_view.delivery_view.captions[-1].startswith("Arc 1,")
    mark, value_pct = parse_result(goals.get_column_texts("Plan 2")[row])
    assert value_pct < first_pct - 1 and (mark == "✓") == (value_pct < limit_pct)
    assert [series.label for series in panel.doses.dvhs.dashed] == [series.label for series in first.dvhs]
    select_item(slices.dose_source, "Difference")
    expected_gy = plan_view.scored.layer.dose.values - first.layer.dose.values
    np.testing.assert_allclose(slices.scene.layer.dose.values, expected_gy, atol=1e-4)

    objectives = list_displayed_objectives(panel)
    panel.push_plan.click()
    qtbot.waitUntil(panel.isHidden, timeout=300_000)
    np.testing.assert_allclose(read_case(pushed).dose.values.max(), plan_view.scored.layer.peak_gy, rtol=0.03)
    assert {*list_written_objectives(pushed)} <= {*objectives}


def test_goals_are_edited_saved_and_loaded(panel, predict, settle, enter_text, edit_cell, prostate, tmp_path):
    predict(prostate)
    widget, table = panel.results.goals, panel.results.goals.table
    before, row = panel.state.prediction_view, table.get_column_texts("Metric").index("V50Gy[%]")
    edit_cell(table, row, "Goal", "lower")
    settle(panel)
    assert panel.banner.text().startswith(f"Goal {row + 1}: the goal 'lower'") and not panel.push.isEnabled()
    edit_cell(table, row, "Goal", "<= 22,5")
    edit_cell(table, row, "Priority", "1")
    select_item(widget.new_structure, "Bladder")
    enter_text(widget.new_limit, "30")
    table.selectRow(0)
    widget.remove.click()
    settle(panel)
    edited = panel.state.prediction_view
    assert edited.goals[row - 1] == replace(before.goals[row], goal="≤ 22.5", priority="1", source="")
    assert before.goals[0] not in edited.goals and edited.objectives != before.objectives
    widget.save_goals(path := tmp_path / "goals.csv")
    settle(panel)
    assert "Bladder,Mean[Gy],<= 30" in path.read_text("utf-8-sig")
    assert (
        list(api.predict(prostate, goals=path).replace_resolution(**COARSE).objectives) == edited.objectives
    )

    enter_text(panel.settings.targets.doses["PTV"], "60")  # limits for 39 fractions must not judge 20
    settle(panel)
    assert "goals were reset" in panel.banner.text() and panel.state.request.goals is None
    panel.undo.click()
    settle(panel)
    assert panel.state.goals == edited.goals and panel.settings.targets.doses["PTV"].text() == "78"
    widget.reset.click()
    settle(panel)
    assert panel.state.prediction_view.objectives == before.objectives


def test_a_stopped_plan_and_edited_objectives_are_written_as_displayed(
    qtbot, panel, predict, settle, enter_text, edit_cell, prostate, tmp_path
):
    initial = predict(prostate).objectives
    goals, objectives = panel.results.goals.table, panel.results.objectives.table
    edit_cell(goals, goals.get_column_texts("Metric").index("V50Gy[%]"), "Goal", "3")  # it needs many rounds
    enter_text(panel.settings.beams.gantry, "0 72, 144; 216 288°")
    settle(panel)
    panel.plan.click()
    qtbot.waitUntil(panel.stop.isEnabled, timeout=300_000)
    assert (
        goals.headings[-1].startswith("Round") and panel.doses.dvhs.lines and not panel.push_plan.isEnabled()
    )
    panel.stop.click()
    settle(panel)
    assert panel.state.plan_view.is_stopped and "stopped" in panel.results.reasons.text()
    panel.save_objectives(final := tmp_path / "final.mat")
    settle(panel)
    assert list_written_objectives(final) == list_displayed_objectives(panel)
    assert read_gantry_angles_deg(final) == [0, 72, 144, 216, 288]

    panel.results.tabs.setCurrentWidget(panel.results.objectives)
    edit_cell(objectives, 0, "Penalty", "-1")
    settle(panel)
    assert "penalty is -1" in panel.banner.text() and panel.state.plan_view
    edit_cell(objectives, 0, "Penalty", "1234")
    assert panel.state.plan_view is None
    settle(panel)
    expected = list_displayed_objectives(panel)
    panel.plan.click()
    settle(panel)
    panel.export_plan(directory := tmp_path / "out")
    settle(panel)
    assert list_written_objectives(directory / "plan.mat") == expected
    result = json.loads((directory / "result.json").read_bytes())
    assert result["objectives"][0]["penalty"] == 1234 != initial[0].penalty
    assert 3 in [goal["limit"] for goal in result["goals"]]
    item = ReviewFolder(directory).decide(".", "accepted", reason="As edited")
    assert list_written_objectives(item.file) == expected


def test_the_cases_own_dose_is_read_under_the_cursor_and_hidden_with_its_structure(
    panel, predict, settle, prostate, tmp_path
):
    case = read_case(prostate)
    grid, centre_mm = case.ct.grid, api.load(case).get_shape("ptv").centre_mm
    x_gy = 78 + 0.2 * (grid.x_mm - centre_mm[0])  # a linear gradient, whose value is known everywhere
    dose = Image(grid, np.broadcast_to(x_gy, grid.shape).astype(np.float32))
    write_dicom(replace(case, dose=dose, plan=PastPlan(39, 78, (0, 90))), tmp_path / "dicom", label="test")
    predict(tmp_path / "dicom")
    select_item(panel.results.comparison, "The case's own dose")
    settle(panel)
    slices, chart, table = panel.doses.slices, panel.doses.dvhs, panel.results.goals.table
    assert parse_result(table.get_column_texts("Case's dose")[3]) == ("✗", 100), (
        panel.results.comparison_note.text()
    )
    assert not panel.push_plan.isEnabled() and panel.settings.sum_phases.isVisibleTo(panel.settings)

    axial = slices.planes[2]
    move_mouse(axial, QPointF(*axial.to_pixels(centre_mm[:2] + np.array([-50, 0]))))
    assert axial.readout.startswith("Case's dose: 68.0 Gy\n") and axial.readout.endswith(" HU")
    slices.hot_spot.click()
    assert slices.position_mm[0] == pytest.approx(grid.x_mm[-1], abs=0.01)
    assert slices.hot_spot.text() == f"Max {x_gy[-1]:.1f} Gy"
    slices.reset_view()
    select_item(slices.dose_style, "Isodose lines")
    slices.level.setValue(-100)
    assert slices.scene.window_hu == (-400, 200) and slices.preset.currentText() == "Custom"

    femur = min(chart.dashed, key=lambda series: series.x[-1])
    move_mouse(chart, QPointF(*chart.to_pixels(np.interp(-50, -femur.y, femur.x), 50)[0]))
    title, values = chart.read_cursor()[2].split("\n")
    assert title.startswith("Right femoral head at") and float(values.split()[2]) == pytest.approx(
        50, abs=1.5
    )
    image = axial.grab().toImage()
    panel.structures.hide_all.click()
    assert not chart.dashed and axial.grab().toImage() != image
    panel.structures.show_all.click()
    assert femur in chart.dashed and axial.grab().toImage() == image
    select_item(slices.dose_style, "Colour wash")


def test_phases_are_summed_from_the_start_page(panel, settle, tmp_path):
    write_dicom(make_phantom(), tmp_path, label="test")
    split_into_phases(PhantomDirectory(tmp_path), summed=False)
    panel.open_case([tmp_path])
    settle(panel)
    assert panel.sum_phases.text() in panel.banner.text() and panel.sum_phases.isVisible()
    panel.sum_phases.click()
    settle(panel)
    assert panel.state.case_view.has_dose and panel.settings.sum_phases.isChecked()


def test_another_site_leaves_the_protocols_goals_and_model(panel, predict, settle, prostate):
    predict(prostate)
    select_item(panel.settings.site, "Other site")
    settle(panel)
    assert panel.headline.text() == "Plan to goals, 78 Gy / 39, no model", panel.banner.text()
    assert panel.results.goals.table.get_column_texts("Structure") == ["PTV"] and panel.push.isEnabled()
