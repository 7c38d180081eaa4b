"""The rules for edits and plans, without a window."""

from dataclasses import replace

import numpy as np
import pytest

import kbp_plugin as api
from kbp_core.domain.objectives import Objective
from kbp_core.errors import InputError
from kbp_core.planning.manual import override_prediction
from kbp_core.planning.options import PlanOptions
from kbp_plugin.gui.prediction_presenter import create_prediction_view
from kbp_plugin.gui.prescription_edits import set_target_dose
from kbp_plugin.gui.view_models import MatchView, TargetView

PTV = TargetView("PTV", "PTV", "red", 78, is_primary=True, can_be_primary=True)
NODES, BOOST = TargetView("Nodes", "Nodes", "red"), TargetView("PTV_2", "PTV_2", "red", can_be_primary=True)
MATCH = MatchView(
    dose_gy=78, fractions=39, targets=[PTV, NODES, BOOST], site_prescriptions=[[78, 39], [60, 20]]
)


@pytest.fixture(scope="module")
def prediction(prostate):
    return api.predict(prostate, model="prostate-sim")


@pytest.mark.parametrize(
    ("target", "dose_gy", "fixed_fractions", "expected"),
    [
        (PTV, 60, None, {"targets": {}, "prescription": "60/20"}),
        (PTV, 74, None, {"targets": {}, "prescription": "74/37"}),
        (PTV, 60, 30, {"targets": {}, "prescription": "60/30"}),
        (NODES, 90, None, {"targets": {"Nodes": 90}}),
        (BOOST, 56, None, {"targets": {"PTV_2": 56}}),
        (BOOST, 84, 39, {"targets": {"PTV_2": 84, "PTV": 78}, "prescription": "84/39"}),
    ],
)
def test_a_dose_in_the_table_sets_the_options(target, dose_gy, fixed_fractions, expected):
    assert set_target_dose(MATCH, PlanOptions(), target, dose_gy, fixed_fractions) == expected


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"role": "spleen"}, "role 'spleen'"),
        ({"penalty": float("nan")}, "penalty is nan"),
        ({"dose_gy": 7800}, "dose is 7800 Gy"),
        ({"kind": "MinDVH"}, "volume is 0 %"),
        ({"kind": "SquaredOverdosing"}, "No objective raises the dose"),
    ],
)
def test_an_invalid_objective_is_refused(prediction, changes, message):
    with pytest.raises(InputError, match=message):
        override_prediction(
            prediction, objectives=[replace(Objective("ptv", "SquaredDeviation", 1, 78), **changes)]
        )


def test_repeated_gantry_angles_are_refused(prediction):
    with pytest.raises(InputError, match="angles 10, 10"):
        override_prediction(prediction, gantry_deg=[10, 10])


def test_the_models_curve_runs_through_its_training_cases(prediction):
    series = create_prediction_view(prediction, prediction).curve.series
    cases = np.array(sorted(xy for xy in series.markers if xy[0] <= series.x[-1]))
    residuals = cases[:, 1] - np.interp(cases[:, 0], series.x, series.y)
    assert len(cases) > 90  # of the 100 that prostate-sim learnt from
    assert max(abs(part.mean()) for part in np.array_split(residuals, 5)) < 0.06
