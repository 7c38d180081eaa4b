from itertools import combinations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial import KDTree

from kbp_core.errors import InputError
from kbp_core.geometry.grid import Grid
from kbp_core.geometry.shape import Shape
from kbp_core.simulate.pelvis import create_pelvis_case
from kbp_core.simulate.solids import create_ellipsoid, create_loft, create_rotation_matrix, create_tube
from kbp_core.simulate.thorax import create_thorax_case

SEEDS = st.integers(0, 10**6)


def get_shapes(case, *names):
    return {s.name: s.shape for s in case.structures if s.name in names or not names}


def contour_solid(solid):
    grid = solid.create_grid(1.0, 0.5)
    return Shape.from_field(grid, solid.sample_field(grid))


def assert_disjoint_and_inside_body(case, organs):
    masks = {name: shape.rasterize(case.ct.grid) for name, shape in get_shapes(case).items()}
    for a, b in combinations(organs, 2):
        assert not (masks[a] & masks[b]).any(), (a, b)
    for name, mask in masks.items():
        assert mask.any() and not (mask & ~masks["Body"]).any(), name
    return masks


@pytest.mark.parametrize(
    ("solid", "volume_mm3"),
    [
        (
            create_ellipsoid((1, 2, 3), (20, 10, 15), create_rotation_matrix(pitch_deg=30, yaw_deg=50)),
            4 / 3 * np.pi * 3000,
        ),
        (create_tube((0, 0, 0, 8), (12, 16, 0, 8), (24, 32, 0, 8)), np.pi * 64 * 40 + 4 / 3 * np.pi * 512),
        (create_loft((0.25, 0, 0, 12, 8), (30.25, 9, 0, 12, 8)), np.pi * 96 * 30),
        (create_ellipsoid((0, 0, 0), 15).expand(5), 4 / 3 * np.pi * 20**3),
    ],
)
def test_solids_have_their_analytic_volumes(solid, volume_mm3):
    assert contour_solid(solid).volume_cc == pytest.approx(volume_mm3 / 1000, rel=0.01)


def test_ptv_margin_is_10_mm_and_7_mm_posteriorly():
    targets = get_shapes(create_pelvis_case(3, slice_mm=0.5), "CTV", "PTV")
    ctv, ptv = (
        np.vstack(
            [
                np.c_[ring, [z] * len(ring)]
                for z, rings in zip(s.z_mm, s.contours, strict=True)
                for ring in rings
            ]
        )
        for s in (targets["CTV"], targets["PTV"])
    )
    ptv = ptv[::40]
    offsets = ptv[:, None] - ctv[KDTree(ctv).query(ptv, k=600)[1]]
    offsets[..., 1] *= np.where(offsets[..., 1] > 0, 10 / 7, 1)
    assert np.linalg.norm(offsets, axis=2).min(axis=1) == pytest.approx(10, abs=0.4)


@settings(max_examples=8)
@given(SEEDS)
def test_pelvic_organs_have_anatomical_positions(seed):
    case = create_pelvis_case(seed)
    masks = assert_disjoint_and_inside_body(
        case, ["CTV", "Bladder", "Rectum", "Femur_Head_L", "Femur_Head_R"]
    )
    assert not (masks["CTV"] & ~masks["PTV"]).any()
    offset = {name: s.centre_mm - get_shapes(case)["CTV"].centre_mm for name, s in get_shapes(case).items()}
    assert offset["Bladder"][2] > 15 and offset["Rectum"][1] > 20
    assert offset["Femur_Head_L"][0] > 70 and offset["Femur_Head_R"][0] < -70
    hu = case.ct.values
    assert hu.dtype == np.int16 and case.ct.grid.is_even
    assert hu[masks["Femur_Head_L"]].mean() > 200 and 0 < hu[masks["Bladder"]].mean() < 40
    assert hu[~masks["Body"]].mean() < -990 and hu[masks["Body"]].mean() > -60


def test_pelvic_volumes_match_a_real_cohort():
    rows = [
        [
            shape.volume_cc
            for shape in get_shapes(create_pelvis_case(seed), "CTV", "Bladder", "Rectum").values()
        ]
        for seed in range(1, 31)
    ]
    lund_probe_quartiles_cc = [[41, 90, 51], [51, 137, 62], [67, 205, 76]]
    assert np.percentile(rows, [25, 50, 75], axis=0) == pytest.approx(
        np.array(lund_probe_quartiles_cc), rel=0.25
    )


@settings(max_examples=6)
@given(SEEDS)
def test_thoracic_organs_have_anatomical_positions(seed):
    case = create_thorax_case(seed)
    organs = ["Lung_L", "Lung_R", "Heart", "SpinalCord", "Esophagus", "Bronchus", "Ribs"]
    masks = assert_disjoint_and_inside_body(case, organs)
    lungs = masks["Lung_L"] | masks["Lung_R"]
    assert not (masks["ITV"] & ~(lungs & masks["PTV"])).any()
    x, y, _ = np.array([get_shapes(case)[name].centre_mm for name in organs]).T
    assert x[1] < x[3] < x[2] < x[0] and y[2] < y[5] < y[4] < y[3]
    assert -900 < np.median(case.ct.values[lungs]) < -550 and case.ct.values[masks["ITV"]].max() > 0


@pytest.mark.parametrize(
    ("side", "lung", "ptv_cc"), [("left", "Lung_L", 3), ("right", "Lung_R", 40), ("left", "Lung_L", 400)]
)
def test_tumour_has_the_requested_side_and_volume(side, lung, ptv_cc):
    structures = get_shapes(create_thorax_case(5, side=side, ptv_cc=ptv_cc, slice_mm=2), "ITV", "PTV", lung)
    assert structures["PTV"].volume_cc == pytest.approx(ptv_cc, rel=0.06)
    grid = Grid.from_bounds(structures["PTV"].low_mm, structures["PTV"].high_mm, 1.1)
    assert not (structures["ITV"].rasterize(grid) & ~structures[lung].rasterize(grid)).any()


@pytest.mark.parametrize("make", [create_pelvis_case, create_thorax_case])
def test_anatomy_depends_on_the_seed_and_not_on_the_grid(make):
    first = get_shapes(make(1))
    again = get_shapes(make(1, pixel_mm=4, slice_mm=2))
    other = get_shapes(make(2), "PTV")
    for name, shape in first.items():
        assert again[name].volume_cc == pytest.approx(shape.volume_cc, rel=0.03), name
        assert again[name].centre_mm == pytest.approx(shape.centre_mm, abs=2), name
    assert other["PTV"].volume_cc != pytest.approx(first["PTV"].volume_cc, rel=0.03)


@pytest.mark.parametrize("options", [{"side": "L"}, {"ptv_cc": 0}, {"ptv_cc": 900}, {"pixel_mm": 0.01}])
def test_invalid_options_are_rejected(options):
    with pytest.raises(InputError, match=f"Invalid {next(iter(options))}"):
        create_thorax_case(0, **options)
