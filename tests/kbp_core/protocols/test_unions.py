import numpy as np
import pytest

from kbp_core.domain.case import Structure
from kbp_core.errors import InputError
from kbp_core.geometry.derive import merge_shapes
from kbp_core.protocols.matching import match_roles
from kbp_core.protocols.unions import format_structure_numbers
from tests.support.shapes import make_prism, make_rectangle, make_slices

LOBES = [
    f"lung_{lobe}_lobe_{side}"
    for side, lobes in (("right", "upper middle lower"), ("left", "upper lower"))
    for lobe in lobes.split()
]


def make_box(x0_mm, x1_mm):
    return make_prism([make_rectangle(x0_mm, x1_mm, 0, 10)], 0, 10, make_slices(2, 1))


def make_structures(*names):
    """Return adjacent 1 cc cubes, from the patient's right to left."""
    return [Structure(name, make_box(10 * index, 10 * index + 10)) for index, name in enumerate(names)]


def get_volumes_cc(matching):
    return {role: round(structure.shape.volume_cc, 3) for role, structure in matching.structures.items()}


@pytest.mark.parametrize(
    ("names", "expected_cc"),
    [
        (LOBES, {"lung_r": 3, "lung_l": 2, "lungs": 5}),
        (["Lung_RUL", "Lung_RML", "Lung_RLL", "Lung_L"], {"lung_r": 3, "lung_l": 1}),
        ([*LOBES, "Lungs"], {"lungs": 1}),
        (["rib_right_1", "rib_right_12", "Rib03_L", "rib_left_13"], {"ribs": 3}),
        (["Rib1", "Rib2", "Rib3"], {"ribs": 3}),
        (["Rib1", "Rib2", "Ribs"], {}),
        (["rib_left_1", "rib_left_2", "Ribs"], {"ribs": 1}),
        (
            [
                "heart_myocardium",
                *(f"heart_{c}_{s}" for c in ("atrium", "ventricle") for s in ("left", "right")),
            ],
            {"heart": 5},
        ),
        (
            ["femur_right", "urinary_bladder", "spinal_cord", "hip_left"],
            {"femur_r": 1, "bladder": 1, "cord": 1},
        ),
    ],
)
def test_parts_are_united_unless_the_whole_is_contoured(names, expected_cc):
    assert get_volumes_cc(match_roles(make_structures(*names))) == expected_cc


def test_missing_lobe_needs_a_mapping():
    structures = make_structures(*LOBES[1:])
    matching = match_roles(structures)
    assert get_volumes_cc(matching) == {"lung_l": 2}
    assert f'"lung_r": "{LOBES[1]}+{LOBES[2]}"' in matching.diagnostics["lung_r"].message
    matching = match_roles(structures, mapping={"lung_r": f"{LOBES[1]}+{LOBES[2]}"})
    assert (get_volumes_cc(matching), matching.diagnostics) == ({"lung_l": 2, "lung_r": 2}, {})


def test_lobes_on_the_wrong_side_are_not_matched():
    matching = match_roles(make_structures(*LOBES[::-1]))
    assert {diagnostic.code for diagnostic in matching.diagnostics.values()} == {"sides_swapped"}


@pytest.mark.parametrize(
    ("name", "expected"),
    [("A+B", "#3"), ("B+A", "#2+#1"), ("a + #2", "#1+#2"), ("B+C+5", "#2+#4"), ("A+A", "#1")],
)
def test_mapping_joins_names_and_a_whole_name_wins(name, expected):
    structures = make_structures("A", "B", "A+B", "C+5")
    lungs = match_roles(structures, mapping={"lungs": name}).structures["lungs"]
    assert format_structure_numbers(structures, lungs) == expected


@pytest.mark.parametrize(
    ("mapping", "cause"),
    [
        ({"lungs": "A+X"}, '"X"'),
        ({"lungs": "A+"}, "none such"),
        ({"lungs": "A+B", "heart": "B"}, "both lungs and heart"),
    ],
)
def test_invalid_union_is_rejected(mapping, cause):
    with pytest.raises(InputError, match=cause):
        match_roles(make_structures("A", "B"), mapping=mapping)


def test_stored_role_names_select_the_same_structures():
    structures = make_structures(*LOBES, *(f"rib_left_{n}" for n in range(1, 9)))
    matched = match_roles(structures).structures
    restored = match_roles(structures, mapping={role: s.name for role, s in matched.items()}).structures
    assert {role: s.parts for role, s in restored.items()} == {role: s.parts for role, s in matched.items()}


def test_cracks_are_closed_and_gaps_are_kept():
    merged = merge_shapes([make_box(0, 10), make_box(10.2, 20), make_box(22, 30)])
    assert np.unique([len(rings) for rings in merged.contours]).tolist() == [2]
    assert merged.volume_cc == pytest.approx(2.8)
