import numpy as np
import pytest

import kbp_plugin as kbp
from kbp_core.case.matfile.contours import CONTOURS_FIELD, build_contour_field, read_shape
from kbp_core.case.matfile.write import write_setup
from kbp_core.geometry.grid import Grid
from kbp_core.geometry.shape import Shape
from kbp_core.simulate.pelvis import create_pelvis_case
from tests.support.shapes import make_slices, make_sphere

SPHERE = make_sphere((1, 2, 0), 14, make_slices(3.0))
GRID = Grid.from_bounds(np.full(3, -30.0), np.full(3, 30.0), 3.0)


def test_a_saved_plan_of_the_linear_program_inverts_to_a_gap_ratio_of_one(tmp_path):
    resolution = {"beamlet_mm": 15, "grid_mm": 6}
    case = create_pelvis_case(0, pixel_mm=3)
    plan = kbp.plan(kbp.predict(case), solver="lp", **resolution)
    write_setup(tmp_path / "plan.mat", case, plan.setup, plan.solution)
    patient = kbp.load(tmp_path / "plan.mat")
    assert patient.get_shape("ptv").volume_cc == plan.patient.get_shape("ptv").volume_cc
    assert kbp.invert(patient, **resolution).gap_ratio == pytest.approx(1, abs=1e-3)


def test_voxels_edited_in_matrad_take_precedence():
    properties, mask = build_contour_field(SPHERE), SPHERE.rasterize(GRID)
    assert read_shape(properties, GRID, mask).volume_cc == SPHERE.volume_cc
    mask[10, 10, 10] = False
    np.testing.assert_array_equal(read_shape(properties, GRID, mask).rasterize(GRID), mask)


@pytest.mark.parametrize("name", ["version", "slabsMm", "ringCounts", "pointCounts", "pointsMm"])
@pytest.mark.parametrize("factor", [np.nan, -1e6])
def test_an_invalid_record_gives_the_voxels(name, factor):
    properties, mask = build_contour_field(SPHERE), SPHERE.rasterize(GRID)
    properties[CONTOURS_FIELD][name] = properties[CONTOURS_FIELD][name] * factor
    assert read_shape(properties, GRID, mask).volume_cc == Shape.from_mask(GRID, mask).volume_cc
