import numpy as np
import pytest

from kbp_core.delivery.fluence import LeafFluenceModel, Sweeps

LEAF_EDGES_MM = np.array([-15, -5, -2.5, 0, 5, 15.0])
MODEL = LeafFluenceModel(np.arange(-12, 13, 4.0), np.array([-12, -4, 4, 12.0]), LEAF_EDGES_MM, 0.02, 1.6)


def create_sweeps(seed):
    """Return sweeps whose leaves cross the jaws and the map's border. The last one is static."""
    generator = np.random.default_rng(seed)
    starts_mm, stops_mm = np.sort(generator.uniform(-16, 16, (2, 3, 2, 5)), axis=2)
    stops_mm[-1] = starts_mm[-1]
    jaws_mm = np.array([[[-9, 7], [-8, 9]], [[-20, 20], [-20, 20]], [[-5, 14], [-1, 3]]], float)
    return Sweeps(starts_mm, stops_mm, generator.uniform(1, 2, 3), np.array([0, 1, 0]), jaws_mm)


@pytest.mark.parametrize("seed", range(3))
def test_fluence_matches_point_samples_in_space_and_time(seed):
    sweeps, expected = create_sweeps(seed), np.zeros((2, 3, 6))
    x_mm, y_mm = np.arange(-11.99, 12, 0.02), np.arange(-11.75, 12, 0.5)
    pairs, times = np.digitize(y_mm, LEAF_EDGES_MM) - 1, (np.arange(200)[:, None, None, None] + 0.5) / 200
    for start_mm, stop_mm, weight, index, ((x1, x2), (y1, y2)) in zip(*sweeps, strict=True):
        leaves_mm = start_mm[..., None] + times * (stop_mm - start_mm)[..., None]
        is_open = (x_mm > leaves_mm[:, 0] - 0.8) & (x_mm < leaves_mm[:, 1] + 0.8)
        within_jaws = np.outer((y_mm > y1) & (y_mm < y2), (x_mm > x1) & (x_mm < x2))
        samples = np.where(is_open, 1, 0.02).mean(axis=0)[pairs] * within_jaws
        expected[index] += weight * samples.reshape(3, 16, 6, 200).mean(axis=(1, 3))
    assert MODEL.compute_maps(sweeps, 2) == pytest.approx(expected, abs=0.004)


@pytest.mark.parametrize("field_index", range(3))
def test_gradients_match_finite_differences(field_index):
    sweeps, generator = create_sweeps(5), np.random.default_rng(0)
    map_gradient, name = generator.normal(size=(2, 3, 6)), Sweeps._fields[field_index]
    step = 1e-3 * generator.normal(size=sweeps[field_index].shape)
    after, before = (
        np.vdot(MODEL.compute_maps(sweeps._replace(**{name: sweeps[field_index] + s}), 2), map_gradient)
        for s in (step, -step)
    )
    gradient = MODEL.compute_gradients(sweeps, map_gradient)[field_index]
    assert np.vdot(gradient, step) == pytest.approx((after - before) / 2, rel=2e-3)
