from dataclasses import replace

import numpy as np
import pytest

from kbp_core.domain.case import Structure
from kbp_core.domain.coverage import check_scan_extent, compute_outside_fraction
from kbp_core.domain.density import create_water_ct, resample_to_even_grid
from kbp_core.errors import InputError
from kbp_core.geometry.grid import Grid, Image
from kbp_core.geometry.shape import Shape
from tests.support.matfile_phantom import make_case, make_setup

Z_MM = np.arange(40) * 3.0
CT = Grid(np.arange(-120, 121, 2.0), np.arange(-120, 121, 2.0), Z_MM)


def create_prism(name, slices, *half_widths_mm, x_mm=0):
    rings = [half * np.array([[-1, -1], [1, -1], [1, 1], [-1, 1.0]]) + [x_mm, 0] for half in half_widths_mm]
    return Structure(name, Shape.from_slices(Z_MM, [rings if k in slices else [] for k in range(40)]))


PTV, BODY = create_prism("PTV", range(10, 20), 20), create_prism("Body", range(40), 100)
STRUCTURES = {"ptv": PTV, "body": BODY, "bladder": create_prism("Bladder", range(20, 40), 30)}


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (create_prism("Skin", range(40), 100, 95), "'Skin' leaves out 100 % of 'PTV'"),
        (create_prism("Short", range(17), 100), "not contoured on every slice"),
        (create_prism("Gap", set(range(40)) - {15}, 100), "not contoured on every slice"),
    ],
)
def test_no_plan_is_made_with_air_in_place_of_tissue(body, cause):
    setup = make_setup(make_case())
    at_skin = create_prism("PTV", range(10, 20), 20, x_mm=84)
    assert replace(setup, structures={"ptv": at_skin, "body": BODY}).targets == ("ptv",)
    with pytest.raises(InputError, match=f"{cause}.*`mapping="):
        replace(setup, structures={"ptv": PTV, "body": body})


def test_outside_fraction_of_a_shifted_prism():
    assert compute_outside_fraction(
        create_prism("", range(10), 20, x_mm=90).shape, BODY.shape
    ) == pytest.approx(0.25, abs=0.01)


def test_anatomy_beyond_the_ct_or_body_is_reported():
    assert check_scan_extent(CT, STRUCTURES, "ptv") == check_scan_extent(None, STRUCTURES, "ptv") == []
    (cut_organ,) = check_scan_extent(replace(CT, z_mm=Z_MM[:35]), STRUCTURES, "ptv")
    assert cut_organ.message.startswith("25 % of 'Bladder' lies beyond the CT")
    (wide_body,) = check_scan_extent(replace(CT, x_mm=CT.x_mm[20:]), STRUCTURES, "ptv")
    assert "'Body' reaches 19 mm beyond" in wide_body.message
    (short_body,) = check_scan_extent(CT, STRUCTURES | {"body": create_prism("Body", range(22), 100)}, "ptv")
    assert "'Body' ends within 10 mm" in short_body.message
    assert check_scan_extent(CT, {"ptv": PTV}, "ptv") == []
    (short_ct,) = check_scan_extent(replace(CT, z_mm=Z_MM[:22]), {"ptv": PTV}, "ptv")
    assert "The CT ends within 10 mm" in short_ct.message


def test_uneven_axes_are_resampled_at_their_finest():
    grid = Grid(np.array([0, 2, 6.0]), np.array([0, 1.0]), np.array([0, 6, 9.0]))
    even = resample_to_even_grid(Image(grid, np.zeros(grid.shape) + grid.x_mm))
    assert [axis.tolist() for axis in even.grid.axes_mm] == [[0, 2, 4, 6], [0, 1], [0, 3, 6, 9]]
    assert even.values[1, 0] == pytest.approx([0, 2, 4, 6])


def test_rounded_slice_positions_keep_their_count():
    grid = replace(CT, z_mm=np.round(1.25 * np.arange(200), 1))
    assert resample_to_even_grid(Image(grid, np.zeros(1))).grid.shape == grid.shape


def test_water_needs_more_than_one_slice_of_body():
    with pytest.raises(InputError, match="one slice only"):
        create_water_ct(create_prism("Body", [3], 100).shape)
