import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.ensemble import RandomForestRegressor

from kbp_core.errors import InputError
from kbp_core.geometry.grid import Grid, Image
from kbp_core.geometry.shape import Shape
from kbp_core.learn.dvh_estimators import (
    FeatureScaler,
    MlpRegressor,
    PackedArray,
    RbfRegressor,
    TreeEnsembleRegressor,
)
from kbp_core.learn.dvh_features import (
    APPROXIMATE_DOSE_COLUMNS,
    IN_BODY_COLUMN,
    AnatomyFeatures,
    compute_anatomy_features,
    compute_volume_fractions,
)
from kbp_core.learn.dvh_intervals import VOLUMES_PCT, DvhPredictionInterval
from kbp_core.learn.dvh_model import CURVE_LENGTH, DvhLayout, build_intervals
from kbp_core.learn.dvh_score import compute_voxel_metrics
from tests.support.shapes import make_circle, make_prism, make_slices, make_sphere

SLICE_POSITIONS_MM = make_slices(3.0)
BODY = make_prism([make_circle(0, 0, 80)], -60, 60, SLICE_POSITIONS_MM)


def compute_features(shapes, gantry_deg=tuple(range(0, 360, 40))):
    return compute_anatomy_features(
        shapes, BODY, roles=list(shapes), levels={"ptv": 1}, gantry_deg=gantry_deg, point_count=64
    )[0]


def compute_mean_approximate_doses(features, role):
    return compute_volume_fractions(64) @ features.point_features[features.roles.index(role)][
        :, APPROXIMATE_DOSE_COLUMNS
    ].astype(float)


def test_metrics_are_sampled_at_voxel_centres():
    grid = Grid(*(np.arange(12) * step for step in (4.0, 4.0, 2.0)))  # 0.1 cc is 3 voxels, rounded
    mask, dose = np.zeros(grid.shape, bool), np.full(grid.shape, 500.0)
    mask[2:6, 3:8, 3:8] = True
    dose[mask] = np.arange(100)
    assert compute_voxel_metrics(Shape.from_mask(grid, mask), Image(grid, dose)) == pytest.approx(
        {"d99_gy": 0.99, "d95_gy": 4.95, "d1_gy": 98.01, "mean_gy": 49.5, "d0.1cc_gy": 96.03}
    )


def test_approximate_doses_cover_target_with_increasing_sparing():
    patient_features = compute_features(
        {
            "ptv": make_sphere((0, 0, 0), 25, SLICE_POSITIONS_MM),
            "cord": make_prism([make_circle(0, 40, 6)], -20, 20, SLICE_POSITIONS_MM),
        }
    )
    assert compute_mean_approximate_doses(patient_features, "ptv") == pytest.approx(1, abs=0.02)
    assert (np.diff(compute_mean_approximate_doses(patient_features, "cord")) < -0.01).all()


def test_an_organ_gets_dose_only_where_beams_cross_it():
    shapes = {
        "ptv": make_sphere((0, 0, 0), 15, SLICE_POSITIONS_MM),
        "side": make_sphere((50, 0, 0), 8, SLICE_POSITIONS_MM),
    }
    in_field_dose, out_of_field_dose = (
        compute_mean_approximate_doses(compute_features(shapes, [angle]), "side")[0] for angle in (90, 0)
    )
    assert in_field_dose > 1 and out_of_field_dose < 0.03
    assert (
        compute_mean_approximate_doses(compute_features(shapes, [270]), "side")[0] < 0.9
    )  # behind the target


def test_degenerate_structures_have_finite_features():
    patient_features = compute_features(
        {
            "ptv": make_prism(
                [make_circle(70, 0, 20)], -1, 1, SLICE_POSITIONS_MM
            ),  # one slice, and partly in the air
            "speck": make_prism([make_circle(1.4, 1.4, 0.2)], -1, 1, SLICE_POSITIONS_MM),
            "beyond": make_sphere((0, 0, 90), 10, SLICE_POSITIONS_MM),
            "air": make_prism([make_circle(0, 100, 8)], -1, 1, SLICE_POSITIONS_MM),
        }
    )
    assert (
        np.isfinite(patient_features.point_features).all()
        and np.isfinite(patient_features.structure_features).all()
    )
    assert patient_features.point_features[2, :, IN_BODY_COLUMN].all()  # the body may just be cut short
    assert patient_features.point_features[3, :, IN_BODY_COLUMN].mean() < 0.1


def test_network_and_kernel_resist_outliers_and_stored_trees_equal_the_forest():
    rng = np.random.default_rng(0)
    table = rng.uniform(-1, 1, (1500, 2)).astype(np.float32)
    expected = np.abs(table[:, 0]) - 0.5 * table[:, 1]
    labels = expected + np.float32(20) * (rng.random(len(table)) < 0.1)  # the mean lies 2 higher

    def sample_batch(rng, count):
        indices = rng.integers(len(table), size=count)
        return table[indices], labels[indices]

    network = MlpRegressor.fit(sample_batch, 2, steps=400, seed=0)
    trees = TreeEnsembleRegressor.fit(table, expected[:, None], tree_count=30)
    assert np.abs(network(table) - expected).mean() < 0.05
    forest = RandomForestRegressor(30, max_depth=4, min_samples_leaf=10, max_features=0.1, random_state=0)
    assert trees(table)[:, 0] == pytest.approx(forest.fit(table, expected).predict(table), abs=1e-3)
    kernel, _ = RbfRegressor.fit(
        table, labels[:, None], np.ones(1), column_weights=np.ones(2), folds=np.arange(1500) % 2
    )
    assert np.abs(kernel(table)[:, 0] - expected).mean() < 0.3


def test_rbf_regressor_does_not_fit_noise_or_leak_folds():
    rng = np.random.default_rng(0)
    table, labels = rng.normal(size=(100, 50)), rng.normal(size=(100, 4))
    kernel, held_out = RbfRegressor.fit(
        table, labels, np.ones(4), column_weights=np.ones(50), folds=np.arange(100) % 5
    )
    assert np.abs(kernel(table)).mean() < 0.15
    assert np.abs(held_out - labels).mean() == pytest.approx(np.abs(labels).mean(), rel=0.02)


def test_metrics_are_in_order():
    layout = DvhLayout(roles=("ptv", "speck"), levels={"ptv": 1}, targets=("ptv",))
    outputs = np.tile([*np.ones(CURVE_LENGTH), 0.98, 0.96, 1, 0.9, 0.8], (2, 1))
    case = AnatomyFeatures(layout.roles, None, np.zeros((2, 1)))
    width_multipliers = dict.fromkeys(layout.roles, (1, 1))
    bands = build_intervals(case, layout, outputs, np.ones((2, CURVE_LENGTH)), width_multipliers, 50)
    assert bands["ptv"].metrics == {"d99_gy": 48, "d95_gy": 49, "d1_gy": 50}
    assert bands["speck"].metrics == {"mean_gy": 45, "d0.1cc_gy": 45}


def test_scaler_clips_to_training_range():
    standard = FeatureScaler.fit(np.array([[0.0, 3.0], [2.0, 3.0]]))
    assert standard(np.array([[50.0, 1.0]])) == pytest.approx(np.array([[1, 0]]), abs=0.01)


@pytest.mark.parametrize("change", [{"shape": [4]}, {"base64": "no!"}, {"base64": "AADAfwAAwH8AAMB/"}])
def test_corrupt_packed_array_is_rejected(change):
    with pytest.raises(InputError, match=r"model\.json"):
        PackedArray.validate_content(PackedArray.from_array([1, 2, 3]).model_dump() | change, "model.json")


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.floats(0.1, 10), st.booleans())
def test_shortfall_is_positive_only_in_the_adverse_direction(shift_gy, is_target):
    curve_gy = np.linspace(60, 70, len(VOLUMES_PCT))
    band = DvhPredictionInterval(curve_gy, curve_gy - 1, curve_gy + 1, 50, is_target, {})
    more_uniform_gy = curve_gy + np.where(VOLUMES_PCT >= 50, shift_gy, -shift_gy)

    def compute_shortfall(doses_gy):
        return band.compute_shortfall(doses_gy, margin_gy=1)[0]

    assert compute_shortfall(curve_gy + shift_gy) == pytest.approx(shift_gy / 2)
    assert compute_shortfall(curve_gy - shift_gy) == pytest.approx((1 if is_target else -1) * shift_gy / 2)
    assert (compute_shortfall(more_uniform_gy) < 0) == is_target


@pytest.mark.parametrize(("role", "level_gy"), [("ptv", 50), ("nodes", 40), ("itv", 50)])
def test_target_underdose_counts_only_below_its_prescription(role, level_gy):
    layout = DvhLayout(roles=("ptv", "nodes", "itv"), levels={"ptv": 1, "nodes": 0.8}, targets=(role,))
    curve_gy = np.full(len(VOLUMES_PCT), 65.0)
    band = DvhPredictionInterval(curve_gy, curve_gy - 1.5, curve_gy + 1.5, 50, True, {})
    assert layout.compute_shortfall(role, band, 0 * curve_gy + level_gy + 1, 50)[0] < 0
    assert layout.compute_shortfall(role, band, 0 * curve_gy + level_gy - 6, 50)[0] == pytest.approx(3)
