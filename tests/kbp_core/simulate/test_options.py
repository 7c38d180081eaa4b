"""The simulator's margins and optional structures."""

import numpy as np
import pytest

from kbp_core.errors import InputError
from kbp_core.geometry.overlap import compute_overlap_curve
from kbp_core.protocols.matching import match_roles
from kbp_core.simulate.pelvis import create_pelvis_case
from kbp_core.simulate.thorax import create_thorax_case

SPACING = {"pixel_mm": 5, "slice_mm": 3}


def get_shapes(case):
    return {structure.name: structure.shape for structure in case.structures}


@pytest.mark.parametrize(
    ("create_case", "options", "roles"),
    [
        (create_pelvis_case, {"nodes": True}, ["ptv", "ptv_nodes", "bowel", "penile_bulb", "urethra"]),
        (
            create_thorax_case,
            {},
            ["body", "trachea", "great_vessels", "brachial_plexus", "chest_wall", "skin"],
        ),
    ],
)
def test_optional_structures_have_roles_and_change_nothing_else(create_case, options, roles):
    default, extended = create_case(2, **SPACING), create_case(2, all_organs=True, **options, **SPACING)
    assert [*match_roles(extended.structures, roles=roles).structures] == roles
    assert np.array_equal(default.ct.values, extended.ct.values)
    shapes = get_shapes(extended)
    for name, shape in get_shapes(default).items():
        assert np.array_equal(shape.edges.xy_mm, shapes[name].edges.xy_mm)


def test_the_ptv_has_the_margins():
    shapes = get_shapes(create_pelvis_case(2, margin_mm=5, posterior_margin_mm=3, **SPACING))
    ptv, ctv = shapes["PTV"], shapes["CTV"]
    assert (ctv.low_mm - ptv.low_mm)[:2] == pytest.approx([5, 5], abs=0.5)
    assert (ptv.high_mm - ctv.high_mm)[:2] == pytest.approx([5, 3], abs=0.5)
    with pytest.raises(InputError, match="margin_mm = 0"):
        create_pelvis_case(2, margin_mm=0)


def test_the_bed_includes_the_bladder_neck_but_no_rectum():
    shapes = get_shapes(create_pelvis_case(2, bed=True, **SPACING))
    bladder, rectum = (
        compute_overlap_curve(shapes[name], shapes["CTV"], [0])[0] for name in ("Bladder", "Rectum")
    )
    assert bladder > 0.02 and rectum < 0.005
