import json

import numpy as np
import pytest

from kbp_core.delivery.check import violations
from kbp_core.delivery.dose import delivered_dose
from kbp_core.domain.case import Arc
from kbp_core.domain.machine_limits import MachineLimits
from kbp_core.domain.objectives import Objective
from kbp_core.dose.builtin import BuiltinEngine
from kbp_core.errors import InputError
from kbp_core.planning.autoplan.monitor import PlanMonitor
from kbp_core.planning.deliver import deliver
from kbp_core.planning.planner import Planner
from kbp_core.planning.refine import refine
from kbp_core.protocols.format_v1 import replace_keys
from kbp_core.protocols.loader import load_bundled_protocol
from kbp_core.protocols.patient import Patient
from kbp_core.simulate.pelvis import create_pelvis_case

OBJECTIVES = (Objective("ptv", "SquaredDeviation", 1000, 78), Objective("body", "SquaredOverdosing", 100, 50))


@pytest.fixture(scope="module")
def plan():
    protocol = replace_keys(
        load_bundled_protocol("prostate"),
        beamlet_mm=10,
        grid_mm=7,
        delivery=MachineLimits(leaf_width_mm=10, leaf_pairs=31, control_point_deg=6),
    )
    patient = Patient.from_case(create_pelvis_case(0, pixel_mm=4), protocol)
    setup = patient.build_setup(range(0, 360, 72), OBJECTIVES)
    return Planner(BuiltinEngine()).plan_setup(patient, setup, arc=Arc(270, 90))


def test_plan_is_scored_and_serialized_without_a_model(plan):
    result = json.loads(json.dumps(plan.as_json()))
    assert plan.prediction is None and result["model"] is None
    assert result["metrics"]["ptv"]["mean_gy"] == pytest.approx(78, abs=2)
    assert result["prescription"] == {"dose_gy": 78, "fractions": 39}
    assert [(o["structure"], o["dose_gy"]) for o in result["objectives"]] == [("PTV", 78), ("Body", 50)]
    assert len(result["goals"]) == len(plan.patient.goals) > 0
    assert set(plan.patient.diagnostics) <= set(plan.diagnostics)
    assert [diagnostic["message"] for diagnostic in result["diagnostics"]] == result["warnings"]


@pytest.mark.parametrize("technique", ["segments", "arcs"])
def test_plan_is_delivered_without_a_model(plan, technique):
    delivered = deliver(plan, BuiltinEngine(), technique=technique)
    assert delivered.delivery.technique == technique
    assert violations(delivered.delivery, plan.patient.protocol.delivery) == []
    dose_gy = delivered.solution.dose.values
    assert (
        np.abs(delivered_dose(delivered.delivery, plan.setup).values - dose_gy).max() < 1e-3 * dose_gy.max()
    )
    result, ideal_result = delivered.as_json(), plan.as_json()
    assert result["metrics"]["ptv"]["mean_gy"] == pytest.approx(78, abs=3)
    assert result["ideal"] == {
        key: ideal_result[key] for key in ("metrics", "goals", "beams", "normalization", "seconds")
    }


def test_steps_that_need_predicted_values_raise_input_error(plan):
    with pytest.raises(InputError, match=r"`weights`.*bladder"):
        Planner(BuiltinEngine(), solver="lp").plan_setup(plan.patient, plan.setup)
    with pytest.raises(InputError, match="from a prediction"):
        refine(Planner(BuiltinEngine()), plan)


def test_a_stopped_plan_is_scored_and_needs_review(plan):
    reports = []
    planner = Planner(BuiltinEngine(), monitor=PlanMonitor(reports.append, lambda: True))
    stopped = planner.plan_goals(plan.patient, plan.setup.beams.gantry_deg)
    (report,) = reports
    assert stopped.is_stopped
    assert "optimization_stopped" in [d.code for d in stopped.diagnostics if d.needs_review]
    assert stopped.solution.dose.values == pytest.approx(report.dose.values, rel=1e-4)
