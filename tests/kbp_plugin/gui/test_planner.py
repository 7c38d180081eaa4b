"""The planner's window, with its real worker process."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from PyQt5.QtCore import QMimeData, QPointF, Qt, QUrl
from PyQt5.QtGui import QDropEvent
from PyQt5.QtWidgets import QFileDialog

import kbp_plugin as api
from kbp_core.case.dicom import write_dicom
from kbp_core.case.matfile import write_case
from kbp_core.case.read import read_case
from kbp_core.domain.case import PastPlan, Structure
from kbp_core.geometry.shape import Shape
from kbp_core.planning.options import PlanOptions
from kbp_plugin.gui.planner import PlannerPanel
from tests.support.panel_cases import (
    COARSE,
    COARSE_OPTIONS,
    SPECIAL_CHARACTER_NAME,
    move_mouse,
    read_gantry_angles_deg,
    read_objectives,
    select_item,
    write_lung_model,
    write_small_prostate,
    write_wide_leaf_protocol,
)


def test_prostate_from_opening_to_a_plan_and_edited_weights(
    panel, predict, settle, enter_text, prostate, kbp, tmp_path
):
    prediction_view = predict(prostate)
    assert panel.settings.site.currentText() == "Prostate IMRT"
    assert panel.roles.roles["rectum"].currentText() == "Rectum"
    assert prediction_view.values == api.predict(prostate).values
    assert panel.results.values.numbers["bladder"].value() == round(prediction_view.values["bladder"], 3)
    assert prediction_view.curve.patient == [
        api.predict(prostate).features["ov_0.4"],
        prediction_view.values["bladder"],
    ]

    panel.save_objectives(tmp_path / "panel.mat")
    settle(panel)
    assert kbp("predict", prostate, "--out", "command.mat", *COARSE_OPTIONS).code == 0
    assert read_objectives(tmp_path / "panel.mat") == read_objectives(tmp_path / "command.mat") != []

    panel.plan.click()
    settle(panel)
    assert panel.results.goals.table.rowCount() == len(api.load(prostate).protocol.goals)
    assert all(text[0] in "✓✗△" for text in panel.results.goals.table.get_column_texts("Plan 1"))
    ptv = next(line for line in panel.doses.dvhs.lines if line.label == "PTV")
    assert ptv.y[ptv.x < 60].min() > 99 and ptv.y[-1] == 0
    assert panel.state.plan_view.scored.layer.peak_gy == pytest.approx(82, abs=6)

    predicted = prediction_view.values
    plan = panel.state.plan_view

    enter_text(panel.results.values.numbers["rectum"], "0,6")
    assert panel.state.plan_view is None
    assert not panel.push.isEnabled()  # until the new objectives are displayed
    settle(panel)
    panel.save_objectives(tmp_path / "edited.mat")
    settle(panel)
    edited = panel.state.prediction_view.values
    assert edited["rectum"] == pytest.approx(0.6) and sum(edited.values()) == pytest.approx(1)
    assert panel.state.plan_view is None and not any(panel.results.goals.table.get_column_texts("This plan"))
    api.push(api.predict(prostate).edited(edited), tmp_path / "expected.mat", **COARSE)
    assert read_objectives(tmp_path / "edited.mat") == read_objectives(tmp_path / "expected.mat")

    undo, redo, reset = panel.undo, panel.redo, panel.results.values.reset
    for button, values in ((undo, predicted), (redo, edited), (reset, predicted), (undo, edited)):
        button.click()
        settle(panel)
        assert panel.state.prediction_view.values == values
        assert panel.state.plan_view is (plan if values is predicted else None)


def test_the_slider_moves_the_dvhs_at_once_and_is_one_edit(qtbot, panel, predict, settle, prostate):
    before, slider = predict(prostate).values, panel.results.values.slider
    panel.results.tabs.setCurrentWidget(panel.results.values)
    qtbot.waitUntil(lambda: bool(panel.state.tradeoff), timeout=300_000)

    def compute_excess_gy(label):
        line = next(line for line in panel.doses.dvhs.lines if line.label == label)
        return (line.x - 42).clip(0).mean()

    slider.setSliderDown(True)
    excesses_gy = []
    for position in (slider.minimum(), 77, slider.maximum()):
        slider.setValue(position)
        excesses_gy.append((compute_excess_gy("Bladder"), -compute_excess_gy("Rectum")))
        assert not panel.state.client.pending_jobs
    assert all(a < b < c for a, b, c in zip(*excesses_gy, strict=True))
    slider.setSliderDown(False)
    settle(panel)
    after = panel.state.prediction_view.values
    assert after["rectum"] / (before["bladder"] + before["rectum"]) == pytest.approx(0.99)
    assert after["ring"] == pytest.approx(before["ring"])
    panel.undo.click()
    settle(panel)
    assert panel.state.prediction_view.values == before and not panel.undo.isEnabled()
    panel.results.tabs.setCurrentWidget(panel.results.goals)


def test_lung_from_opening_to_an_edited_arc(qtbot, settle, enter_text, tmp_path):
    case, model = api.sample_case("lung"), write_lung_model(tmp_path / "model.json")
    panel = PlannerPanel([case], PlanOptions(model=model, algorithm="pencil-beam", **COARSE))
    qtbot.addWidget(panel)
    panel.show()
    settle(panel)
    panel.predict.click()
    settle(panel)
    predicted = api.predict(case, model=model)
    assert panel.state.prediction_view.values == predicted.values
    assert not panel.results.values.slider.isVisibleTo(panel.results.values)
    assert panel.state.prediction_view.fields[2].interval_text == "3.20 to 4.80 Gy"
    assert len(panel.results.details.similar_cases.table.rows) == 3

    enter_text(panel.results.values.numbers["v20_pct"], "50")
    settle(panel)
    assert "V20 cannot be above V10" in panel.banner.text()
    assert panel.results.values.numbers["v20_pct"].value() == 4.5 and not panel.undo.isEnabled()

    axial, start_deg = panel.doses.slices.planes[2], predicted.values["start_deg"]
    qtbot.mousePress(axial, Qt.LeftButton, pos=axial.get_beam_point(start_deg).toPoint())
    move_mouse(axial, axial.get_beam_point(start_deg + 30), Qt.LeftButton)
    qtbot.mouseRelease(axial, Qt.LeftButton)
    settle(panel)
    enter_text(panel.results.values.numbers["mean_gy"], "3.5")
    settle(panel)
    panel.save_objectives(tmp_path / "lung.mat")
    settle(panel)
    final = predicted.edited({"start_deg": (start_deg + 30) % 360, "mean_gy": 3.5})
    api.push(final, tmp_path / "expected.mat", **COARSE)
    assert read_gantry_angles_deg(tmp_path / "lung.mat")[0] == (start_deg + 30) % 360
    assert read_objectives(tmp_path / "lung.mat") == read_objectives(tmp_path / "expected.mat")
    panel.plan.click()
    settle(panel)
    assert "Lungs" in [line.label for line in panel.doses.dvhs.lines]


def test_a_bad_file_leaves_no_earlier_result_and_a_usable_window(panel, predict, settle, prostate, tmp_path):
    predict(prostate)
    (bad := tmp_path / "<b>cut.mat").write_bytes(prostate.read_bytes()[:3000])
    panel.open_case([bad])
    settle(panel)
    assert str(bad) in panel.banner.text() and panel.banner.textFormat() == Qt.PlainText
    assert panel.isVisible() and panel.doses.slices.scene.case_view is None and not panel.push.isEnabled()
    assert predict(prostate) and not panel.banner.isVisible()


def test_cancel_and_a_second_case_in_mid_run(panel, predict, settle, qtbot, prostate, tmp_path):
    other = write_small_prostate(tmp_path / "other.mat", spacing_mm=6)
    first = predict(prostate).values
    panel.settings.resolution["grid_mm"].setValue(3)
    settle(panel)
    for interrupt in (panel.cancel.click, lambda: panel.open_case([other])):
        with qtbot.waitSignal(panel.state.client.progress_changed, timeout=60_000):
            panel.plan.click()
        assert panel.cancel.isVisible() and not panel.push.isEnabled()
        interrupt()
        settle(panel)
        assert panel.state.plan_view is None and not panel.cancel.isVisible()
    assert (
        panel.title.text() == "other.mat"
        and panel.state.prediction_view is None
        and not panel.doses.dvhs.lines
    )

    panel.open_case([prostate])  # and another before that one is read
    assert predict(other).values == api.predict(other).values != first


def test_a_dropped_dicom_directory_with_an_unmatched_structure(panel, settle, prostate, tmp_path):
    case = read_case(write_small_prostate(tmp_path / "named.mat", names={"Rectum": SPECIAL_CHARACTER_NAME}))
    write_dicom(case, tmp_path / "dicom", label="test")
    dropped = QMimeData()
    dropped.setUrls([QUrl.fromLocalFile(str(tmp_path / "dicom"))])
    panel.dropEvent(
        event := QDropEvent(
            QPointF(9, 9), Qt.MoveAction | Qt.CopyAction, dropped, Qt.LeftButton, Qt.ShiftModifier
        )
    )
    settle(panel)
    assert event.dropAction() == Qt.CopyAction
    assert "rectum" in panel.banner.text() and "`" not in panel.banner.text()
    assert not panel.predict.isEnabled() and panel.roles.isVisible()
    select_item(panel.roles.roles["rectum"], SPECIAL_CHARACTER_NAME)
    settle(panel)
    panel.predict.click()
    settle(panel)
    assert panel.state.prediction_view.values == pytest.approx(api.predict(prostate).values, abs=0.03)


def test_another_prescription_must_be_confirmed(panel, predict, settle, enter_text, tmp_path):
    predict(write_small_prostate(tmp_path / "thirty.mat", plan=PastPlan(fractions=30)))
    assert "30 fractions" in panel.banner.text() and "`" not in panel.banner.text()
    assert not panel.push.isEnabled() and not panel.save.isEnabled()
    panel.confirm.click()
    settle(panel)
    assert panel.push.isEnabled() and "78 Gy / 39" in panel.headline.text()
    enter_text(dose := panel.settings.targets.doses["PTV"], "sixty")
    assert "sixty" in panel.banner.text() and dose.text() == "78"
    enter_text(dose, "74")
    enter_text(panel.settings.targets.fractions, "37")
    settle(panel)
    assert "goals are for 78 Gy / 39, and are not evaluated" in panel.results.reasons.text()


def test_an_input_is_neither_overwritten_nor_used_after_it_changed(
    panel, predict, settle, prostate, tmp_path
):
    predict(case := shutil.copy(prostate, tmp_path / "case.mat"))
    (other := tmp_path / "other.mat").write_text("mine")
    panel.save_objectives(other)
    settle(panel)
    assert "other.mat exists" in panel.banner.text() and other.read_text() == "mine"
    panel.save_objectives(other, force=True)
    settle(panel)
    assert other.read_bytes().startswith(b"MATLAB")
    panel.save_objectives(case, force=True)
    settle(panel)
    assert "never overwritten" in panel.banner.text() and case.read_bytes() == prostate.read_bytes()
    write_small_prostate(case, spacing_mm=6)
    panel.save_objectives(tmp_path / "out.mat")
    settle(panel)
    assert "has changed since it was opened" in panel.banner.text() and not (tmp_path / "out.mat").exists()


def test_the_window_outlives_its_worker(panel, predict, qtbot, prostate):
    predict(prostate)
    with qtbot.waitSignal(panel.state.client.worker_exited, timeout=60_000):
        panel.state.client.process.kill()
    assert "Open the case again" in panel.banner.text() and not panel.push.isEnabled()
    assert predict(prostate)


@pytest.mark.matrad
def test_planning_in_matrad(panel, predict, settle, enter_text, prostate):
    predict(prostate)
    enter_text(panel.settings.beams.gantry, "0 120 240")
    panel.settings.resolution["beamlet_mm"].setValue(30)
    panel.settings.resolution["grid_mm"].setValue(10)
    settle(panel)
    select_item(panel.settings.engine, "matRad")
    panel.plan.click()
    settle(panel)
    assert not panel.banner.text() and "on matRad" in panel.state.plan_view.method
    select_item(panel.settings.engine, "Built-in (quick)")
    assert panel.state.plan_view is None


def test_a_missing_display_is_reported(kbp, monkeypatch):
    monkeypatch.setattr("sys.platform", "linux")
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "QT_QPA_PLATFORM"):
        monkeypatch.delenv(name, raising=False)
    run = kbp("gui")
    assert run.code == 2 and "no display" in run.err


def test_a_second_target_is_shown_and_settled_in_the_window(panel, settle, prostate, tmp_path):
    case = read_case(prostate)
    grid, centre_mm = case.ct.grid, api.load(case).get_shape("ptv").centre_mm + np.array([45, 0, 30])
    z_mm, y_mm, x_mm = np.meshgrid(*grid.axes_mm[::-1], indexing="ij")
    distance_mm = np.linalg.norm(np.stack([x_mm, y_mm, z_mm], axis=-1) - centre_mm, axis=-1)
    second_target = Structure("SV PTV", Shape.from_field(grid, distance_mm - 14))
    write_case(tmp_path / "two.mat", replace(case, structures=(*case.structures, second_target)))
    panel.open_case([tmp_path / "two.mat"])
    settle(panel)
    assert "'SV PTV'" in panel.banner.text() and "`" not in panel.banner.text()
    assert panel.roles.roles["ptv"].currentText() == "Choose…" and not panel.predict.isEnabled()
    assert sum(style.is_target for style in panel.doses.slices.scene.styles) >= 2

    select_item(panel.roles.roles["ptv"], "PTV")
    for button in (panel.predict, panel.plan):
        settle(panel)
        button.click()
    settle(panel)
    assert "'SV PTV'" in panel.results.reasons.text()
    assert [row[0] for row in panel.doses.tables["Other targets"].table.rows] == ["SV PTV"]


def test_a_protocol_file_is_chosen_in_the_window(panel, predict, settle, prostate, tmp_path, monkeypatch):
    predict(prostate)
    path = write_wide_leaf_protocol("prostate", tmp_path)
    monkeypatch.setattr(QFileDialog, "getOpenFileName", lambda *_, **__: (str(path), ""))
    select_item(panel.settings.protocol, "From a file…")
    settle(panel)
    assert panel.settings.protocol.currentText() == "prostate.toml" and panel.push.isEnabled()
    assert panel.state.request.options.protocol == str(path)


def test_the_prescription_or_the_chooser_selects_a_bundled_protocol(
    panel, predict, settle, prostate, enter_text
):
    predict(prostate)
    enter_text(panel.settings.targets.doses["PTV"], "60")
    settle(panel)
    assert (
        panel.settings.protocol.currentText() == "Auto: 60 Gy / 20"
        and panel.settings.targets.assumption.isVisibleTo(panel.settings)
    )
    select_item(panel.settings.protocol, "36.25 Gy / 5")
    settle(panel)
    doses = {label: field.text() for label, field in panel.settings.targets.doses.items()}
    assert doses == {"PTV": "36.25", "CTV": "40"} and panel.push.isEnabled()
    assert "bowel" not in panel.roles.roles
    panel.roles.all_roles.click()
    assert panel.roles.roles["bowel"].currentText() == "none"
    panel.roles.all_roles.click()


def test_goals_and_a_target_plan_a_case_of_any_site(panel, settle, tmp_path, monkeypatch, enter_text):
    names = {"PTV": "Tumour", "CTV": "Core", "Bladder": "Organ A", "Rectum": "Organ B"}
    names |= {"Femur_Head_L": "Bone 1", "Femur_Head_R": "Bone 2"}
    (goals := tmp_path / "goals.csv").write_text(
        "structure,metric,goal,priority,points\nTumour,D95%[Gy],>=38,1,6\nOrgan B,Mean[Gy],<=35,2,4\n"
    )
    panel.open_case([write_small_prostate(tmp_path / "case.mat", names=names)])
    settle(panel)
    monkeypatch.setattr(QFileDialog, "getOpenFileName", lambda *_, **__: (str(goals), ""))
    for step in (
        lambda: select_item(panel.settings.targets.add, "Tumour"),
        lambda: enter_text(panel.settings.targets.doses["Tumour"], "40"),
        lambda: enter_text(panel.settings.targets.fractions, "15"),
        panel.results.goals.load.click,
        lambda: select_item(panel.settings.algorithm, "Collapsed cone"),
        panel.predict.click,
        panel.plan.click,
    ):
        step()
        settle(panel)
    plan_view = panel.state.plan_view
    select_item(panel.settings.algorithm, "Automatic")
    assert plan_view.scored.goal_summary == "2 of 2 goals passed; 10.0 of 10 points"
    assert "collapsed-cone dose" in plan_view.method and panel.state.plan_view is None
    labels = {"Core", "Organ A", "Organ B", "Bone 1", "Bone 2"}
    assert labels <= {series.label for series in plan_view.scored.dvhs} & {
        row[0] for row in plan_view.scored.metrics.rows
    }
    assert len(panel.state.match_view.styles) == 7
