import pytest
from hypothesis import given
from hypothesis import strategies as st

from kbp_core.domain.case import Structure
from kbp_core.errors import InputError
from kbp_core.protocols.matching import match_roles
from tests.support.shapes import make_slices, make_sphere


def create_structure(name, x=0.0, kind=""):
    return Structure(name, make_sphere((x, 0, 0), 10, make_slices(3)), kind=kind)


def match_names(*structures, **options):
    matching = match_roles([create_structure(s) if isinstance(s, str) else s for s in structures], **options)
    return {role: s.name for role, s in matching.structures.items()}


NAMES = {
    "femur_r": [
        "Femoral Head RT",
        "Femur_Head_R",
        "RFemur",
        "Hüftkopf re",
        "Tête fémorale D",
        "Rt femoral head",
    ],
    "femur_l": ["Lt_femoral_head", "FemHead_L", "left femoral head", "LT FEMUR", "Femur_Head_L1"],
    "lung_l": ["Lung L", "Lung_L", "L Lung", "Poumon gauche"],
    "heart": ["HEART4", "Cœur", "Heart_1"],
    "cord": ["SPINAL CORD2", "SpinalCord", "Rückenmark", "Ruckenmark"],
    "esophagus": ["Oesophagus", "Ösophagus"],
    "bladder": ["Vessie", " bladder ", "膀胱", "Мочевой пузырь"],
    "rectum": ["Rektum", "RECTUM"],
    "ptv": ["PTV_7800", "PTV-1", "ptv", "PTV 78Gy", "PTVp", "PTV_Lung", "PTV_PRIMARY"],
    "body": ["Patient", "External", "BODY"],
    "lungs": ["LUNGS-ITV's", "Lungs-GTV", "Lungs"],
}


@pytest.mark.parametrize(("role", "name"), [(role, name) for role, names in NAMES.items() for name in names])
def test_usual_names_are_matched(role, name):
    assert match_names(name) == {role: name}


@pytest.mark.parametrize(
    "name",
    [
        *(
            "Gall Bladder",
            "optRectum",
            "Bladder-CTV",
            "SC PRV",
            "Rectal wall",
            "Bladder_Wall",
            "Rectum50",
            "Bladder+3",
        ),
        *(
            "Cord_5",
            "SpinalCord_05",
            "PTV_opt",
            "PTV-Rectum",
            "PTV+5",
            "zPTV",
            "PTV-03",
            "PTV ring",
            "PTV-CTV",
            "Femur",
        ),
    ],
)
def test_helpers_and_lookalikes_are_not_matched(name):
    assert match_names(name) == {}


@given(
    st.permutations(
        ["PTV", "PTV_opt", "Bladder", "Gall Bladder", "optRectum", "Rectum", "Lungs-GTV", "Lungs", "GTV"]
    )
)
def test_order_does_not_matter(names):
    assert match_names(*names) == {
        "ptv": "PTV",
        "bladder": "Bladder",
        "rectum": "Rectum",
        "lungs": "Lungs",
        "gtv": "GTV",
    }


@pytest.mark.parametrize(("role", "names"), [("ptv", ["PTV_68", "PTV_56"]), ("rectum", ["Rectum", "Rectum"])])
def test_two_candidates_need_a_map(role, names):
    structures = [create_structure(name) for name in names]
    matching = match_roles(structures)
    assert not matching.structures
    assert matching.diagnostics[role].code == "role_ambiguous"
    assert f'`mapping={{"{role}": "NAME"}}`' in matching.diagnostics[role].message
    assert match_roles(structures, mapping={role: "#2"}).structures[role] is structures[1]


def test_an_empty_duplicate_is_no_candidate():
    empty = Structure("Rectum", make_sphere((0, 0, 500), 1, make_slices(3)))
    assert match_roles([empty, full := create_structure("Rectum")]).structures["rectum"] is full


def test_sides_are_checked_against_the_geometry():
    swapped = [create_structure("Femur_L", -80), create_structure("Femur_R", 80)]
    matching = match_roles(swapped)
    assert not matching.structures
    assert matching.diagnostics["femur_l"].code == "sides_swapped"
    assert match_names(*swapped, mapping={"femur_l": "Femur_R", "femur_r": "Femur_L"}) == {
        "femur_l": "Femur_R",
        "femur_r": "Femur_L",
    }
    assert match_names(create_structure("Body"), create_structure("Femur_L", -80)) == {"body": "Body"}
    with pytest.raises(InputError, match="Correct `mapping`"):
        match_roles(swapped, mapping={"femur_l": "Femur_L", "femur_r": "Femur_R"})


def test_aliases_and_the_external_kind_are_used():
    assert match_names("Blase_voll", "Bladder", aliases={"bladder": ["Blase voll"]}) == {
        "bladder": "Blase_voll"
    }
    assert match_names(create_structure("BODY_P6", kind="EXTERNAL")) == {"body": "BODY_P6"}


@pytest.mark.parametrize(
    ("mapping", "message"),
    [
        ({"ptv": "nope"}, "'PTV', 'Rectum'"),
        ({"blader": "PTV"}, "does not exist"),
        ({"bladder": "Rectum", "rectum": "Rectum"}, "both"),
    ],
)
def test_a_bad_map_is_explained(mapping, message):
    with pytest.raises(InputError, match=message):
        match_names("PTV", "Rectum", mapping=mapping)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["Skin"], {"body": "Skin"}),
        (["Skin", "Body"], {"body": "Body", "skin": "Skin"}),
        (["PTV", "PTVn"], {"ptv": "PTV", "ptv_nodes": "PTVn"}),
        (["PTVp_6000", "PTV_LN_50.4"], {"ptv": "PTVp_6000", "ptv_nodes": "PTV_LN_50.4"}),
        (["PTV_Pelvis"], {"ptv": "PTV_Pelvis"}),
    ],
)
def test_no_structure_gets_two_competing_roles(names, expected):
    structures = [Structure(name, make_sphere((0, 0, 0), 9, make_slices(3))) for name in names]
    matching = match_roles(structures, roles=["ptv", "ptv_nodes", "skin", "body"])
    assert {role: structure.name for role, structure in matching.structures.items()} == expected


def test_exact_name_settles_an_inner_target_but_never_the_ptv():
    matching = match_roles([create_structure(name) for name in ("CTV_SV", "CTV", "PTV_SV", "PTV")])
    assert (matching.structures["ctv"].name, list(matching.diagnostics)) == ("CTV", ["ptv"])
