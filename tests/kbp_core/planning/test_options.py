import json
from dataclasses import replace
from inspect import signature
from pathlib import Path

import pytest

import kbp_plugin
from kbp_core.domain.prescription import Prescription
from kbp_core.errors import InputError
from kbp_core.learn.model_file import read_model
from kbp_core.planning.options import PlanOptions


def test_json_round_trip_has_absolute_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = PlanOptions(
        model="prostate-sim:reversed",
        protocol=Path("a.toml"),
        prescription=Prescription(36.25, 5),
        technique="arcs",
    )
    restored = PlanOptions.from_json(json.loads(json.dumps(options.as_json())))
    assert (restored.model, restored.protocol) == ("prostate-sim:reversed", str(tmp_path / "a.toml"))
    assert restored.parse_prescription() == Prescription(36.25, 5)
    assert restored.deliverable


def test_groups_have_the_released_keys_and_defaults():
    assert PlanOptions(density=None).as_json("case") == {
        "site": None,
        "model": None,
        "protocol": None,
        "prescription": None,
        "mapping": {},
        "density": "ct",
        "sum_phases": False,
    }
    assert PlanOptions().as_json("method") == {
        "solver": "stock",
        "refine": False,
        "deliverable": False,
        "technique": None,
    }


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"density": "air"}, "`density` 'air': expected 'ct' or 'water'"),
        ({"engine": "other"}, "`engine` 'other'"),
        ({"solver": "qp"}, "`solver` 'qp'"),
        ({"technique": "tomo"}, "`technique` 'tomo'"),
        ({"mlc": "halcyon"}, "`mlc` 'halcyon'"),
        ({"arc_count": 0}, "`arc_count` 0: expected 1 to 4"),
        ({"arc_count": 1.5}, "`arc_count` 1.5"),
        ({"collimator_deg": float("nan")}, "`collimator_deg` nan"),
        ({"couch_deg": [0, 120]}, "within 90° of 0°"),
        ({"couch_deg": "15"}, "a list of 1 to 4 angles"),
        ({"couch_deg": [0, 15], "arc_count": 3}, "one couch angle for each arc"),
        ({"arc_count": 1, "technique": "segments"}, "applies to arcs only"),
        ({"grid_mm": "4"}, "`grid_mm` '4': expected a number"),
        ({"mapping": "ptv=PTV"}, "`mapping`"),
        ({"prescription": 78}, "78/39"),
        ({"grid": 4}, "Unknown option 'grid'"),
    ],
)
def test_invalid_values_are_named(content, message):
    with pytest.raises(InputError, match=message):
        PlanOptions.from_json(content)


def test_delivery_options_imply_a_deliverable_plan():
    assert PlanOptions(mlc="hd120").deliverable and PlanOptions(collimator_deg=0).deliverable
    options = PlanOptions(couch_deg=[15, -15], collimator_deg=-30)
    assert (options.technique, options.couch_deg, options.collimator_deg) == ("arcs", (15, 345), 330)
    assert PlanOptions.from_json(json.loads(json.dumps(options.as_json()))) == options


def test_a_model_object_cannot_be_serialised():
    with pytest.raises(InputError, match="`model`: expected a file"):
        replace(PlanOptions(), model=read_model("boutilier2015")).as_json()


def test_public_signatures_have_every_option():
    assert set(PlanOptions.list_names()) <= set(signature(kbp_plugin.batch).parameters)
    for name in ("inspect", "load", "predict", "score"):
        assert set(PlanOptions.list_names("case")) <= set(signature(getattr(kbp_plugin, name)).parameters)
    assert set(PlanOptions.list_names("case")) - {"sum_phases"} <= set(
        signature(kbp_plugin.recalculate).parameters
    )
    assert set(PlanOptions.list_names("resolution", "method", "delivery")) <= set(
        signature(kbp_plugin.plan).parameters
    )
