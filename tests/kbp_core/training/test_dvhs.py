import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import kbp_plugin as kbp
from kbp_core.errors import InputError
from kbp_core.evaluation.dvh import Dvh
from kbp_core.geometry.grid import Grid
from kbp_core.geometry.shape import Shape
from kbp_core.learn import dvh_fit
from kbp_core.learn.dvh_features import (
    APPROXIMATE_DOSE_COLUMNS,
    IN_BODY_COLUMN,
    AnatomyFeatures,
    compute_anatomy_features,
    compute_volume_fractions,
)
from kbp_core.learn.dvh_intervals import VOLUMES_PCT, DvhPredictionInterval
from kbp_core.learn.dvh_model import DvhLayout, DvhModel
from kbp_core.learn.model_file import read_model
from kbp_core.planning import dvh_prediction
from kbp_core.planning.predict import predict
from kbp_core.training import dvh_validation
from kbp_plugin.results.provenance import hash_record
from tests.support.openkbp_cases import write_openkbp_case
from tests.support.shapes import make_circle, make_prism, make_sphere

LAYOUT = DvhLayout(roles=("ptv", "organ", "rare"), levels={"ptv": 1}, targets=("ptv",))
BUNDLED_MODEL = "head-neck-openkbp"
POINT_COUNT = 96
POINT_VOLUME_FRACTIONS = compute_volume_fractions(POINT_COUNT)


def create_formula_sample(rng, roles=("ptv", "organ")):
    """Scale the approximate dose by a factor that one feature determines, and add per-plan noise."""
    cumulative_volumes = np.cumsum(POINT_VOLUME_FRACTIONS) - POINT_VOLUME_FRACTIONS / 2
    points, doses, outputs = rng.normal(size=(len(roles), POINT_COUNT, 7)), [], []
    for role_points, role in zip(points, roles, strict=True):
        low, span = (0.95, 0.1) if role == "ptv" else (rng.uniform(0.2, 0.4), 0.4)
        role_points[:, IN_BODY_COLUMN], role_points[:, APPROXIMATE_DOSE_COLUMNS], role_points[:, 5] = (
            1,
            (low + span * cumulative_volumes)[:, None],
            rng.uniform(-1, 1),
        )
        doses.append((low + span * cumulative_volumes) * (1 + 0.1 * role_points[0, 5]) + rng.normal(0, 0.01))
        *curve, hottest = np.interp(
            [*(1 - VOLUMES_PCT / 100), 0.01, 0.05, 0.99, 0.99], cumulative_volumes, doses[-1]
        )
        outputs.append([*curve, POINT_VOLUME_FRACTIONS @ doses[-1], hottest])
    anatomy = AnatomyFeatures(roles, points.astype(np.float16), np.full((len(roles), 1), np.log(10)))
    return dvh_fit.DvhSample(anatomy, np.array(doses), np.array(outputs), 50.0)


@pytest.fixture(scope="module")
def formula_result():
    """A model after a JSON round trip, with its results on 150 further cases."""
    rng = np.random.default_rng(1)
    samples = [create_formula_sample(rng, LAYOUT.roles), *(create_formula_sample(rng) for _ in range(39))]
    fitted_model = dvh_fit.fit_dvh_model(LAYOUT, samples)[0]
    result = dvh_validation.DvhValidationResult(
        DvhModel.model_validate(json.loads(fitted_model.model_dump_json()))
    )
    for case in range(150):
        sample = create_formula_sample(rng, LAYOUT.roles if case == 0 else LAYOUT.roles[:2])
        result.add_case(str(case), sample, result.model.predict_intervals(sample.anatomy, 50))
    return result


def test_the_score_approaches_the_noise_and_intervals_have_nominal_coverage(formula_result):
    figures, noise_gy = formula_result.compute_figures(), 0.5 * np.sqrt(2 / np.pi)
    assert 0.85 * noise_gy < figures["dvh_score_gy"] < 1.4 * noise_gy < figures["baseline_dvh_score_gy"] / 3
    assert 0.83 < figures["band_coverage"] < 0.97
    assert figures["dvhs"]["flagged_share"] < 0.1


def test_intervals_are_monotone_and_contain_their_curve(formula_result):
    for interval in (interval for case in formula_result.intervals.values() for interval in case.values()):
        curves_gy = np.array([interval.low_gy, interval.dose_gy, interval.high_gy])
        assert (np.diff(curves_gy, axis=0) >= 0).all() and (np.diff(curves_gy, axis=1) >= 0).all()


def test_a_rare_role_has_no_interval_and_is_reported(formula_result):
    assert list(formula_result.intervals["0"]) == ["ptv", "organ"]
    assert "0 (rare:" in formula_result.diagnostics[0].message


@pytest.mark.parametrize(
    ("role", "shift_gy", "flagged"),
    [("organ", 5, True), ("organ", -5, False), ("ptv", -5, True), ("ptv", 0.3, False)],
)
def test_a_worse_plan_is_flagged(formula_result, role, shift_gy, flagged):
    intervals = formula_result.intervals["1"]
    dvhs = {name: interval.dvh for name, interval in intervals.items()}
    dvhs[role] = Dvh(intervals[role].dose_gy + shift_gy, VOLUMES_PCT, 10, 0, 0)
    assert list(formula_result.model.describe_shortfalls(intervals, dvhs, 50)) == [role] * flagged


@pytest.fixture(scope="module")
def head_neck_cohort(tmp_path_factory):
    """A typical case, one with few structures, a copy with a dose that training rejects, and one without dose."""
    directory = tmp_path_factory.mktemp("necks")
    numbers = write_openkbp_case(directory / "usual")
    write_openkbp_case(
        directory / "sparse", seed=1, without=("PTV70", "PTV63", "Larynx", "Mandible", "Brainstem")
    )
    write_openkbp_case(directory / "undosed", seed=2, without=("dose",))
    shutil.copytree(directory / "usual", directory / "flat")
    (directory / "flat/dose.csv").write_text(
        ",data\n" + "".join(f"{n},20\n" for n in numbers["possible_dose_mask"])
    )
    return directory


def test_validation_scores_every_patient_without_seeing_a_dose(head_neck_cohort, tmp_path):
    report = tmp_path / "report.html"
    result = kbp.validate(BUNDLED_MODEL, head_neck_cohort, replan=0, jobs=1, report=report).as_json()
    cases = {case["case"]: case for case in result["dvh_cases"]}
    assert {case["case"] for case in result["excluded"]} == {"flat", "undosed"}
    assert list(cases) == ["flat", "sparse", "usual"] and list(result["dvh_left_out"]) == ["undosed"]
    assert cases["flat"]["predicted"] == cases["usual"]["predicted"]
    assert cases["flat"]["reference"]["cord"] == pytest.approx({"mean_gy": 20, "d0.1cc_gy": 20})
    errors_gy = [
        abs(dose_gy - case["reference"][role][name])
        for case in cases.values()
        for role, metrics in case["predicted"].items()
        for name, dose_gy in metrics.items()
    ]
    assert len(errors_gy) == 2 * (3 * 3 + 7 * 2) + 3 + 4 * 2
    assert result["dvh_score_gy"] == pytest.approx(np.mean(errors_gy))
    assert "Predicted and actual DVHs" in report.read_text()


def test_intervals_are_computed_lazily(head_neck_cohort, monkeypatch):
    calls, original = [], dvh_prediction.compute_anatomy_features
    monkeypatch.setattr(
        dvh_prediction,
        "compute_anatomy_features",
        lambda *args, **kwargs: calls.append(1) or original(*args, **kwargs),
    )
    prediction = kbp.predict(head_neck_cohort / "undosed", model=f"{BUNDLED_MODEL}:direct")
    assert prediction.values and not calls
    assert prediction.bands is prediction.edited({"cord_max": 0.5}).bands and len(calls) == 1
    stored = json.loads(json.dumps(prediction.serialize_dvh_intervals()))["predicted_dvhs"]
    assert DvhPredictionInterval.from_json(stored["cord"]).high_gy == pytest.approx(
        prediction.bands["cord"].high_gy
    )


def test_a_model_of_release_0_4_keeps_its_digest_and_predictions(head_neck_cohort):
    """A failure means that the features changed, which would make every stored model wrong."""
    path = Path(__file__).parents[2] / "formats/v0.4.0/head-neck-v2.json"
    assert read_model(path).compute_digest().startswith("8811ab7817cb26c6")
    result = kbp.predict(head_neck_cohort / "usual", model=path).bands
    means_gy = [result[role].dvh.mean_gy for role in ("ptv70", "ptv56", "cord", "parotid_l", "larynx")]
    assert means_gy == pytest.approx([73.1, 60.59, 20.48, 27.97, 14.04], abs=0.05)


def test_a_version_1_model_predicts_as_in_its_release_with_a_note(head_neck_cohort):
    path = Path(__file__).parents[2] / "formats/v0.2.0/head-neck-v1.json"
    prediction = kbp.predict(head_neck_cohort / "usual", model=path)
    means_gy = [
        prediction.bands[role].dvh.mean_gy for role in ("ptv70", "ptv56", "cord", "parotid_l", "larynx")
    ]
    assert means_gy == pytest.approx([73.25, 59.64, 22.39, 26.01, 21.28], abs=0.02)
    assert "dvh_model_grid_dependent" in {diagnostic.code for diagnostic in prediction.diagnostics}


def predict_phantom_gy(convert_shape, body_half_length_mm=100):
    """Predict the score's metrics of an analytic neck, whose shapes pass through `convert_shape`."""
    model, slices_mm = read_model(BUNDLED_MODEL).dvh, np.arange(-119.75, 120, 0.5)
    shapes = {
        "ptv70": make_sphere((14, -16, 3), 24, slices_mm),
        "ptv56": make_sphere((-27, -6, -22), 19, slices_mm),
        "cord": make_prism([make_circle(0, 33, 6)], -60, 60, slices_mm),
        "parotid_l": make_sphere((50, 4, 17), 16, slices_mm),
    }
    body = make_prism([make_circle(0, 0, 75)], -body_half_length_mm, body_half_length_mm, slices_mm)
    anatomy, _ = compute_anatomy_features(
        {role: convert_shape(shape) for role, shape in shapes.items()},
        convert_shape(body),
        roles=model.layout.roles,
        levels=model.layout.levels,
        gantry_deg=range(0, 360, 40),
    )
    return np.concatenate(
        [list(band.metrics.values()) for band in model.predict_intervals(anatomy, 70).values()]
    )


@pytest.fixture(scope="module")
def phantom_metrics_gy():
    return predict_phantom_gy(lambda shape: shape)


@pytest.mark.parametrize("spacing_mm", [(1.0, 1.0, 1.0), (1.3, 1.3, 2.0), (2.0, 2.0, 3.0)])
def test_predictions_do_not_depend_on_the_voxel_size(phantom_metrics_gy, spacing_mm):
    spacing_mm = np.array(spacing_mm)
    grid = Grid.from_bounds(np.array([-80, -80, -108]) + spacing_mm / 2, np.array([80, 80, 108]), spacing_mm)
    metrics_gy = predict_phantom_gy(lambda shape: Shape.from_mask(grid, shape.rasterize(grid)))
    assert metrics_gy == pytest.approx(phantom_metrics_gy, abs=0.5)


def test_predictions_do_not_depend_on_the_extent_of_the_body(phantom_metrics_gy):
    assert predict_phantom_gy(lambda shape: shape, 42) == pytest.approx(phantom_metrics_gy, abs=0.01)


def test_a_model_without_dvhs_has_no_bands_and_cannot_be_reversed():
    prediction = kbp.predict(Path(__file__).parents[3] / "sample_cases/prostate.mat", model="boutilier2015")
    assert prediction.bands == {} and prediction.compare_with_dvh_intervals({}) == {}
    with pytest.raises(InputError, match="predicts no DVHs"):
        read_model("boutilier2015:reversed")


def test_a_model_without_dvhs_keeps_its_digest():
    released = json.loads((Path(__file__).parents[2] / "formats/v1/result.json").read_text())
    assert hash_record(read_model("boutilier2015")) == released["source"]["model_sha256"]


def test_a_missing_level_that_every_training_case_had_needs_review(head_neck_cohort):
    prediction = kbp.predict(head_neck_cohort / "sparse", model=f"{BUNDLED_MODEL}:direct")
    assert prediction.feature_ranges["v_ptv70"].status == "outside"
    assert any(d.code == "outside_training_range" and d.needs_review for d in prediction.diagnostics)


def test_a_damaged_dvh_part_gets_a_message(head_neck_cohort):
    model = read_model(f"{BUNDLED_MODEL}:direct")
    layout = model.dvh.layout.model_copy(update={"roles": model.dvh.layout.roles[:-1]})
    damaged = model.model_copy(update={"dvh": model.dvh.model_copy(update={"layout": layout})})
    with pytest.raises(InputError, match="damaged"):
        predict(kbp.load(head_neck_cohort / "usual"), damaged).serialize_dvh_intervals()
