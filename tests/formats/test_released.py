"""A file of each released format, which every later release must open. The files are never regenerated."""

from pathlib import Path

import pytest

import kbp_plugin as kbp
from kbp_core.learn.model_file import read_model
from kbp_core.protocols.loader import read_protocol
from kbp_plugin.review.record import read_record
from kbp_plugin.review.result import StoredResult

V1 = Path(__file__).parent / "v1"


@pytest.mark.parametrize(
    ("site", "prescription", "goals"), [("prostate", (78, 39), 15), ("lung", (50, 5), 13)]
)
def test_protocols(site, prescription, goals):
    protocol = read_protocol(V1 / f"{site}.toml")
    assert ((protocol.prescription.dose_gy, protocol.prescription.fractions), len(protocol.goals)) == (
        prescription,
        goals,
    )


@pytest.mark.parametrize(
    ("site", "name", "value"), [("prostate", "rectum", 0.921849), ("lung", "mean_gy", 4.835709)]
)
def test_models_predict_what_they_did(site, name, value):
    model = read_model(V1 / f"{site}-sim.json")
    features = dict(zip(model.reference.features, next(iter(model.reference.cases.values())), strict=False))
    assert model.predictor.predict(features)[name] == pytest.approx(value, abs=1e-6)


def test_a_plan_its_result_and_its_review():
    patient = kbp.load(V1 / "plan.mat")
    assert (patient.case.plan.prescription_gy, patient.case.plan.fractions) == (78, 39)
    assert patient.case.dose.grid.spacing_mm == pytest.approx([12, 12, 12])
    (decision,) = read_record(V1 / "record.jsonl")
    assert (decision.outcome, decision.reason) == ("overridden", "Example")
    assert decision.suggested == pytest.approx(StoredResult.read(V1 / "result.json").values)
