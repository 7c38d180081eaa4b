"""A structure with an unrecognised name is never omitted from a plan without a diagnostic."""

import shutil

import pytest

import kbp_plugin as kbp
from kbp_core.errors import InputError
from kbp_core.planning.past_dose import get_validated_past_dose
from kbp_core.protocols.matching import resembles_role
from tests.support.lung_cases import create_block_thorax, create_box
from tests.support.openkbp_cases import NECK, write_openkbp_case


def rename_structure(directory, old, new):
    (directory / f"{old}.csv").rename(directory / f"{new}.csv")
    return directory


@pytest.mark.parametrize(("old", "new"), [("PTV70", "PTV_66"), ("PTV70", "PTV boost"), ("PTV56", "PTV_54")])
def test_a_level_with_an_unusual_name_needs_a_mapping(neck, old, new):
    role = old.lower()
    with pytest.raises(InputError, match=f"leave out '{new}'.*mapping=..{role}"):
        kbp.load(rename_structure(neck, old, new))
    mapped = kbp.load(neck, mapping={role: new})
    has_other_dose = new != "PTV boost"
    assert (mapped.contoured_structures[role].name, len(mapped.review_reasons)) == (new, has_other_dose)
    assert bool(mapped.blocking_diagnostic) == has_other_dose
    assert f"'{new}', which the plan leaves out" in kbp.load(neck, mapping={role: ""}).review_reasons[-1]


def test_two_candidates_for_a_level_need_a_mapping(neck):
    shutil.copy(rename_structure(neck, "PTV70", "PTV_High") / "PTV_High.csv", neck / "PTV_7000.csv")
    with pytest.raises(InputError, match=r"mapping=..ptv70"):
        kbp.load(neck)


@pytest.mark.parametrize(("without", "flagged"), [("PTV70", True), ("PTV63", False), ("Larynx", False)])
def test_only_the_prescriptions_level_is_missed_where_nothing_stands_for_it(tmp_path, without, flagged):
    write_openkbp_case(tmp_path / "case", without=[without])
    assert bool(kbp.load(tmp_path / "case").review_reasons) == flagged


def test_a_further_ptv_is_refused_unless_the_levels_cover_it(tmp_path):
    write_openkbp_case(tmp_path / "covered", NECK | {"PTV_extra": NECK["PTV70"]})
    assert kbp.load(tmp_path / "covered").review_reasons == ()
    write_openkbp_case(tmp_path / "apart", NECK | {"PTV_extra": NECK["RightParotid"]})
    with pytest.raises(InputError, match="leave out 'PTV_extra'"):
        kbp.load(tmp_path / "apart")
    assert "'PTV_extra'" in kbp.load(tmp_path / "apart", mapping={"ptv70": "PTV70"}).review_reasons[0]


def test_an_organ_that_seems_to_be_contoured_needs_review_until_it_is_mapped(neck):
    (reason,) = kbp.load(rename_structure(neck, "SpinalCord", "SpinalCord_PRV05")).review_reasons
    assert "'SpinalCord_PRV05'" in reason and '`mapping={"cord": "NAME"}`' in reason
    for name in ("SpinalCord_PRV05", ""):
        assert kbp.load(neck, mapping={"cord": name}).review_reasons == ()


@pytest.mark.parametrize(
    ("name", "role", "expected"),
    [
        ("Rib 5 left", "ribs", True),
        ("optParotid_L", "parotid_l", True),
        ("Left kidney 2mm", "kidney_l", True),
        ("Parotid_R_PRV", "parotid_l", False),
        ("Cribriform", "ribs", False),
        ("Record", "cord", False),
    ],
)
def test_names_resemble_a_role_by_whole_words(name, role, expected):
    assert resembles_role(name, role) == expected


def test_a_missing_dose_is_named_as_the_cases_format_does(neck):
    (neck / "dose.csv").unlink()
    with pytest.raises(InputError, match=r"Add its dose\.csv"):
        get_validated_past_dose(kbp.load(neck), [])


def test_an_organ_that_is_made_from_others_is_not_missed():
    helper = create_box((60, -50, -101), (140, 50, 0))
    assert kbp.load(create_block_thorax(**{"Lungs-PTV": helper})).review_reasons == ()
    assert "'Rib 5'" in kbp.load(create_block_thorax(**{"Rib 5": helper})).review_reasons[0]
