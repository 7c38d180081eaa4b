"""Every output of a plan holds the dose of the algorithm that its result names."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from pydicom import dcmread

import kbp_plugin as kbp
from kbp_core.case.dicom.exported import read_export_physics, write_export_physics
from kbp_core.case.read import read_case
from kbp_core.delivery.dose import delivered_dose
from kbp_core.dose.builtin import BuiltinEngine
from kbp_core.geometry.grid import Image
from kbp_core.learn.model_file import read_model
from kbp_core.planning.options import PlanOptions
from kbp_core.planning.score import score_dose
from kbp_core.simulate.pelvis import create_pelvis_case
from kbp_core.simulate.thorax import create_thorax_case
from kbp_core.training.labelling import resolve_label_options
from tests.support.lung_cases import drop_index_goals
from tests.support.panel_cases import write_wide_leaf_protocol

COARSE = {"beamlet_mm": 10, "grid_mm": 6}


@pytest.fixture(scope="module")
def prediction(tmp_path_factory):
    protocol = write_wide_leaf_protocol("lung", tmp_path_factory.mktemp("protocol"))
    return kbp.predict(create_thorax_case(1, pixel_mm=3, slice_mm=3), protocol=protocol)


@pytest.fixture(scope="module")
def plan(prediction):
    return kbp.plan(prediction, deliverable=True, **COARSE)


@pytest.fixture(scope="module")
def directory(plan, tmp_path_factory):
    kbp.save(plan, directory := tmp_path_factory.mktemp("plan") / "out")
    return directory


def get_d95_gy(plan, dose):
    return score_dose(plan.patient, dose).metrics["ptv"]["d95_gy"]


def get_codes(plan):
    return {diagnostic.code: diagnostic.needs_review for diagnostic in plan.diagnostics}


def test_lung_outputs_all_hold_the_collapsed_cone_dose(plan, directory):
    result = json.loads((directory / "result.json").read_text())
    assert result["dose_algorithm"] == "collapsed-cone"
    assert result["metrics"]["ptv"]["d95_gy"] == pytest.approx(50, abs=0.05)
    for dose in (
        read_case(directory / "dicom").dose,
        read_case(directory / "plan.mat").dose,
        kbp.recalculate(directory / "dicom"),
        delivered_dose(plan.delivery, plan.setup),
    ):
        assert get_d95_gy(plan, dose) == pytest.approx(50, abs=0.25)


def test_lung_plan_is_optimised_for_that_dose_and_not_scaled_up(plan):
    for stage in (plan.ideal, plan):
        assert stage.normalization == pytest.approx(1, abs=0.04)
        assert stage.solution.dose.values.argmax() in stage.setup.voxels("itv")
    assert not {"pencil_beam_inaccurate", "dvh_worse_than_predicted"} & get_codes(plan).keys()


def test_export_without_an_algorithm_recalculates_with_the_pencil_beam(plan, directory, tmp_path):
    path = shutil.copytree(directory, tmp_path / "old") / "dicom" / "RP.dcm"
    physics, dataset = read_export_physics(path), dcmread(path)
    assert physics.pop("dose_algorithm") == "collapsed-cone"
    write_export_physics(dataset, physics)
    dataset.save_as(path)
    pencil_beam_gy = get_d95_gy(plan, delivered_dose(plan.delivery, plan.setup, algorithm="pencil-beam"))
    assert pencil_beam_gy > 53
    assert get_d95_gy(plan, kbp.recalculate(path.parent)) == pytest.approx(pencil_beam_gy, abs=0.25)
    assert get_d95_gy(plan, kbp.recalculate(path.parent, algorithm="collapsed-cone")) == pytest.approx(
        50, abs=0.25
    )


def test_lung_plan_on_the_pencil_beam_needs_review(prediction):
    plan = kbp.plan(drop_index_goals(prediction), algorithm="pencil-beam", arc_step_deg=45, **COARSE)
    assert plan.as_json()["dose_algorithm"] == "pencil-beam"
    assert get_codes(plan)["pencil_beam_inaccurate"]


@pytest.mark.parametrize("has_gas", [False, True])
def test_linear_program_reports_the_collapsed_cone_only_with_rectal_gas(has_gas):
    case = create_pelvis_case(0, pixel_mm=3)
    if has_gas:
        gas = kbp.load(case).get_shape("rectum").rasterize(case.ct.grid)
        case = replace(case, ct=Image(case.ct.grid, np.where(gas, -1000, case.ct.values)))
    plan = kbp.plan(kbp.predict(case), solver="lp", beamlet_mm=15, grid_mm=9)
    expected = "collapsed-cone" if has_gas else "pencil-beam"
    assert plan.dose_algorithm == expected
    engine = BuiltinEngine(algorithm=expected)
    dose = engine.compute_dose(plan.setup, engine.influence(plan.setup), plan.solution.fluence)
    np.testing.assert_allclose(plan.solution.dose.values, dose.values, atol=0.01)


def test_model_settings_record_the_algorithm_and_earlier_ones_omit_it(prediction):
    for algorithm in (None, "collapsed-cone"):
        _, settings = resolve_label_options(prediction.patient.protocol, PlanOptions(algorithm=algorithm))
        assert settings.model_dump()["dose_algorithm"] == (algorithm or "automatic")
    earlier = read_model(Path(__file__).parents[1] / "formats/v1/prostate-sim.json").settings
    assert earlier.dose_algorithm == "pencil-beam"
    assert "dose_algorithm" not in earlier.model_dump()


def test_dvh_above_its_interval_needs_review_unless_the_model_is_a_pencil_beams(plan):
    hotter = Image(plan.solution.dose.grid, 2 * plan.solution.dose.values)
    released_model = read_model(Path(__file__).parents[1] / "formats/v1/lung-sim.json")
    assert released_model.understates_lung_plans
    plan = replace(plan, scorecard=score_dose(plan.patient, hotter))
    assert get_codes(plan)["dvh_worse_than_predicted"]
    model = plan.prediction.model.model_copy(update={"provenance": released_model.provenance})
    plan = replace(plan, prediction=replace(plan.prediction, model=model))
    assert get_codes(plan)["dvh_above_pencil_beam_model"] is False
    assert "dvh_worse_than_predicted" not in get_codes(plan)
    assert get_codes(replace(plan, dose_algorithm="pencil-beam"))["dvh_worse_than_predicted"]


@pytest.mark.matrad
def test_matrad_optimises_and_the_collapsed_cone_normalises():
    prediction = kbp.predict(create_thorax_case(1, pixel_mm=6, slice_mm=6))
    prediction = replace(prediction, uses_protocol_objectives=True)  # three beams cannot meet the goals
    prediction = prediction.edited({"stop_deg": (prediction.values["start_deg"] + 90) % 360})
    plan = kbp.plan(prediction, engine="matrad", beamlet_mm=15, grid_mm=9, arc_step_deg=45)
    assert (plan.engine, plan.dose_algorithm) == ("matrad", "collapsed-cone")
    assert get_d95_gy(plan, plan.solution.dose) == pytest.approx(50, abs=0.01)
    engine, fluence = BuiltinEngine(), plan.solution.fluence
    influence = engine.influence(plan.setup)
    assert get_d95_gy(plan, engine.compute_dose(plan.setup, influence, fluence)) == pytest.approx(50, abs=0.5)
    assert get_d95_gy(plan, influence.dose(fluence)) > 52
