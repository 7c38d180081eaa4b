"""Predicted DVHs for a site with many structures: in the terminal, the report and the panel."""

import json
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest

import kbp_plugin as api
from kbp_core.geometry.grid import Image
from kbp_core.learn.dvh_features import FEATURE_VERSION, TRAINING_POINT_COUNT
from kbp_core.learn.dvh_fit import fit_dvh_model
from kbp_core.learn.model_file import write_model
from kbp_core.planning.options import PlanOptions
from kbp_core.planning.score import score_dose
from kbp_core.training.dvh_tasks import create_dvh_layout, deserialize_dvh_sample, read_dvh_sample
from kbp_plugin.gui import plan_presenter
from kbp_plugin.gui.planner import PlannerPanel
from kbp_plugin.reports import tables
from kbp_plugin.reports.dvh_figures import plot_dvh_intervals, plot_dvhs
from tests.support.head_neck import PROTOCOL, create_average_model
from tests.support.openkbp_cases import write_openkbp_case
from tests.support.panel_cases import COARSE


@pytest.fixture(scope="module")
def neck(tmp_path_factory):
    write_openkbp_case(directory := tmp_path_factory.mktemp("neck") / "case", without=("Larynx",))
    return directory


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """The usual weights, and DVHs that are learnt from a few synthetic patients."""
    directory, layout, samples = tmp_path_factory.mktemp("model"), create_dvh_layout(PROTOCOL), []
    for seed in range(4):
        write_openkbp_case(directory / str(seed), seed=seed)
        parameters = {"layout": layout.model_dump(), "values": {}}
        parameters |= {"version": FEATURE_VERSION, "point_count": TRAINING_POINT_COUNT}
        samples.append(
            deserialize_dvh_sample(read_dvh_sample(api.load(directory / str(seed)), None, parameters))
        )
    write_model(
        directory / "model.json",
        create_average_model().model_copy(update={"dvh": fit_dvh_model(layout, samples * 3)[0]}),
    )
    return directory / "model.json"


def test_predict_lists_the_bands(kbp, neck, model, prostate):
    bands = json.loads(kbp("predict", neck, "--dvh", "--model", model, "--json").out)["predicted_dvhs"]
    assert "cord" in bands and "larynx" not in bands
    middle = bands["cord"]["volume_pct"].index(50)
    cell = "{:.1f} ({:.1f}–{:.1f})".format(
        *(bands["cord"][key][middle] for key in ("dose_gy", "low_gy", "high_gy"))
    )
    output = kbp("predict", neck, "--dvh", "--model", model).out
    assert cell in output and "Left parotid mean weight" in output and "Larynx mean" not in output
    rejected_run = kbp("predict", prostate, "--dvh", "--model", "boutilier2015")
    assert rejected_run.code == 2 and "predicts no DVHs" in rejected_run.err


def test_a_plan_that_is_worse_than_its_band_is_marked(neck, model, tmp_path):
    plan = api.plan(api.predict(neck, model=model), **COARSE)
    prediction, grid = plan.prediction, plan.solution.dose.grid
    uniform_dose = Image(grid, np.full(grid.shape, 95, np.float32))
    plan = replace(plan, scorecard=score_dose(prediction.patient, uniform_dose))
    legend = ElementTree.fromstring(plot_dvhs(plan)).findall(".//text[@class='legend']")
    assert "Cord (worse than band)" in [text.text for text in legend]
    charts = {g.findtext("text"): g for g in ElementTree.fromstring(plot_dvh_intervals(plan)).findall("g")}
    assert "Cord (worse than band)" in charts
    assert [len(g.findall("path[@class='band']")) for g in charts.values()] == [1] * len(prediction.bands)
    plan_view = plan_presenter.create_plan_view(
        prediction, uniform_dose, tables.Scores.from_plan(plan), "", ()
    )
    assert "Cord (worse than band)" in [line.label for line in plan_view.scored.dvhs]
    api.save(plan, tmp_path)
    result = json.loads((tmp_path / "result.json").read_bytes())
    assert result["worse_than_predicted"]["cord"] in result["review_reasons"]
    assert "Cord is worse than predicted" in (tmp_path / "report.html").read_text()


def test_a_target_and_its_part_outside_higher_targets_have_different_labels(neck, model):
    plan = replace(api.plan(api.predict(neck, model=model), **COARSE), prediction=None)
    legend = ElementTree.fromstring(plot_dvhs(plan)).findall(".//text[@class='legend']")
    rows = tables.tabulate_metrics(tables.Scores.from_plan(plan)).rows
    for labels in ([text.text for text in legend], [row[0] for row in rows]):
        assert {"PTV56", "PTV56 (as contoured)"} <= set(labels) and len(set(labels)) == len(labels)


def test_the_panel_shows_the_bands_before_there_is_a_plan(qtbot, settle, neck, model):
    qtbot.addWidget(panel := PlannerPanel([neck], PlanOptions(model=model, **COARSE)))
    panel.show()
    settle(panel)
    panel.predict.click()
    settle(panel)
    assert [line.label for line in panel.doses.dvhs.bands][:3] == ["PTV70", "PTV63", "PTV56"]
    assert len(panel.results.values.numbers) == 18 and "larynx_mean" not in panel.results.values.numbers
    panel.state.update_options({"mapping": {"cord": ""}})
    assert not panel.doses.dvhs.bands
    settle(panel)
    assert panel.doses.dvhs.bands and "Cord" not in [line.label for line in panel.doses.dvhs.bands]
