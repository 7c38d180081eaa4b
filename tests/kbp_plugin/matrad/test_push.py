"""The pushed file, and the settings that the button starts from."""

import json
from dataclasses import replace

import numpy as np
import pytest

import kbp_plugin as kbp
from kbp_core.case.read import read_case
from kbp_core.domain.case import PastPlan
from kbp_core.geometry.grid import Image
from kbp_core.matio.storage import open_variables, save_variables
from kbp_core.matio.values import get_fields, get_numbers, get_text
from kbp_core.planning.options import PlanOptions
from kbp_plugin import gui
from kbp_plugin.cli.exchange import serve_request
from kbp_plugin.matrad.push import write_push
from kbp_plugin.matrad.settings import read_settings
from tests.support.panel_cases import read_gantry_angles_deg, write_small_prostate

OPTIONS = PlanOptions(protocol="prostate-paper", mapping={"rectum": "Darm"}, beamlet_mm=20, grid_mm=8)
STORED = {"protocol": "prostate-paper", "mapping": {"rectum": "Darm"}, "beamlet_mm": 20, "grid_mm": 8}


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    path = tmp_path_factory.mktemp("push") / "case.mat"
    write_small_prostate(path, names={"Rectum": "Darm"}, spacing_mm=8, plan=PastPlan(fractions=39))
    return kbp.plan(kbp.predict(path, **OPTIONS.get_values("case")), beamlet_mm=20, grid_mm=8)


def read_result(path):
    with open_variables(path) as variables:
        result = get_fields(variables["resultGUI"])
        return get_numbers(result.get("w")), get_text(result.get("kbpNotice"))


def edit_pln(path, **changes):
    with open_variables(path) as variables:
        save_variables(path, {**variables, "pln": get_fields(variables["pln"]) | changes})


def test_a_pencil_beam_plan_has_weights_and_no_notice(plan, tmp_path):
    assert write_push(tmp_path / "a.mat", plan, OPTIONS) == ()
    weights, notice = read_result(tmp_path / "a.mat")
    assert (39 * weights, notice) == (pytest.approx(plan.solution.fluence), "")


@pytest.mark.parametrize(("algorithm", "machine"), [("collapsed-cone", None), ("pencil-beam", "linac.mat")])
def test_a_dose_that_matrad_would_not_reproduce_is_announced(plan, tmp_path, algorithm, machine):
    path, options = tmp_path / "a.mat", replace(OPTIONS, machine=machine)
    (note,) = write_push(path, replace(plan, dose_algorithm=algorithm), options)
    assert (note.code, note.message) == ("matrad_dose_differs", read_result(path)[1])


def test_a_deliverable_plan_gives_matrad_its_dose_but_no_weights(plan, tmp_path):
    beams = replace(plan.setup.beams, gantry_deg=tuple(range(0, 360, 4)))
    dose = Image(plan.solution.dose.grid, 1.01 * plan.solution.dose.values)
    deliverable = replace(
        plan,
        setup=replace(plan.setup, beams=beams),
        solution=replace(plan.solution, dose=dose),
        ideal=plan,
        delivery=object(),  # only its presence matters
    )
    (note,) = write_push(path := tmp_path / "a.mat", deliverable, OPTIONS)
    weights, notice = read_result(path)
    assert (note.code, weights.size, notice) == ("matrad_weights_omitted", 0, note.message)
    assert read_gantry_angles_deg(path) == list(plan.setup.beams.gantry_deg)
    np.testing.assert_allclose(read_case(path).dose.values, dose.values, atol=1e-4)


@pytest.mark.parametrize(("has_pushed", "grid_mm"), [(True, 8), (False, 4)])
def test_the_panel_starts_from_the_later_choice(plan, tmp_path, monkeypatch, has_pushed, grid_mm):
    write_push(tmp_path / "case.mat", plan.prediction, OPTIONS)
    request = {"action": "panel", "options": {"grid_mm": 4}, "has_pushed": has_pushed}
    (tmp_path / "request.json").write_text(json.dumps(request))
    received = []
    monkeypatch.setattr(gui, "plan_cases", lambda paths, options, push_to: received.append(options))
    serve_request(tmp_path)
    assert received == [replace(OPTIONS, grid_mm=grid_mm)]


def test_settings_restore_goals_and_drop_doses_of_another_course(plan, tmp_path):
    (goals := tmp_path / "edited.csv").write_text(text := "structure,metric,goal\nDarm,Mean[Gy],<=30\n")
    options = replace(OPTIONS, goals=goals, targets={"PTV": 78}, matrad="elsewhere")
    write_push(path := tmp_path / "a.mat", plan.prediction, options)
    assert read_settings(path, tmp_path) == STORED | {"goals": str(goals), "targets": {"PTV": 78}}
    goals.unlink()
    edit_pln(path, numOfFractions=20)
    settings = read_settings(path, tmp_path)
    assert (settings.pop("goals").read_text(), settings) == (text, STORED)


def test_settings_of_another_patient_are_ignored(plan, tmp_path):
    write_push(tmp_path / "a.mat", plan.prediction, OPTIONS)
    other = write_small_prostate(tmp_path / "other.mat", spacing_mm=8, plan=PastPlan(fractions=39))
    with open_variables(tmp_path / "a.mat") as variables:
        edit_pln(other, kbp=get_fields(variables["pln"])["kbp"])
    assert read_settings(other, tmp_path) == {}
