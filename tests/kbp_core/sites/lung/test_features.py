import numpy as np
import pytest

import kbp_plugin as kbp
from kbp_core.geometry.derive import combine_shapes
from kbp_core.sites.lung.site import LungSite
from tests.support.lung_cases import (
    combine_lungs,
    create_ball,
    create_block_thorax,
    create_box,
    get_shape,
    mirror_case,
    replace_structures,
)


def compute_features(case, **options):
    return LungSite().compute_features(kbp.load(case, site="lung", **options))


def list_scope_codes(case, **options):
    return [d.code for d in LungSite().check_model_scope(kbp.load(case, site="lung", **options))]


def test_the_papers_features_of_a_thorax_made_of_blocks():
    # Centres: PTV (100, 20, 4); lungs (0.6 * -80 + 0.4 * 100, 0, -1); heart (20, -30, -51).
    expected = {
        "v_ptv": 27, "v_lung": 4000, "v_heart": 360, "x_pl": 108, "y_pl": 20, "x_ph": 80, "y_ph": 50,
        "d_pl": np.linalg.norm([108, 20, 5]), "d_ph": np.linalg.norm([80, 50, 55]), "ovz_pl": 30, "ovz_ph": 10,
    }  # fmt: skip
    result = compute_features(create_block_thorax())
    assert {name: result[name] for name in expected} == pytest.approx(expected)
    assert result["x_pm"] == pytest.approx(100)
    assert result["heart_gap"] == pytest.approx(np.hypot(35, 5), abs=0.3)
    assert "ribs_gap" not in result


@pytest.mark.parametrize("name", ["Lungs", "LUNGS-ITV's"])
def test_features_do_not_depend_on_how_the_lungs_are_contoured(chest, name):
    lungs = combine_lungs(chest)
    lungs = combine_shapes(lungs, "difference", get_shape(chest, "ITV")) if "ITV" in name else lungs
    assert compute_features(
        replace_structures(chest, Lung_L=None, Lung_R=None, **{name: lungs})
    ) == pytest.approx(compute_features(chest), rel=1e-3, abs=1e-3)


@pytest.mark.parametrize(
    ("itv", "volume_cc"), [(None, 4000 - 27), (create_box((90, 10, -5), (110, 30, 15)), 4000 - 8)]
)
def test_lung_dose_leaves_out_the_inner_target_or_else_the_ptv(itv, volume_cc):
    assert kbp.load(create_block_thorax(ITV=itv)).get_shape("lungs").volume_cc == pytest.approx(
        volume_cc, abs=0.2
    )


def test_a_mirrored_patient_gets_the_mirrored_arc_and_the_same_doses(chest, prediction):
    values, other = prediction.values, kbp.predict(mirror_case(chest)).values
    assert (other["start_deg"], other["stop_deg"]) == pytest.approx(
        (360 - values["stop_deg"], 360 - values["start_deg"]), abs=0.11
    )
    doses = [name for name in values if not name.endswith("deg")]
    assert [other[name] for name in doses] == pytest.approx([values[name] for name in doses], rel=2e-3)


def test_one_lung_is_never_taken_for_both():
    case = create_block_thorax()
    assert list_scope_codes(case) == []
    with pytest.raises(kbp.InputError, match=r"only one lung, 'Lung_L'.*mapping=.*lung_r"):
        compute_features(replace_structures(case, Lung_R=None))
    with pytest.raises(kbp.InputError, match="no structure is named as the lungs"):
        compute_features(replace_structures(case, Lung_L=None, Lung_R=None))
    one = replace_structures(case, Lung_L=None, Lung_R=None, Lung=get_shape(case, "Lung_L"))
    assert "single_lung" in list_scope_codes(one)
    assert compute_features(one)["x_pm"] == pytest.approx(100)


def test_several_targets_are_flagged_and_each_can_be_predicted():
    right = create_ball((-80, 0, 40), 15)
    case = create_block_thorax(PTV_2=right)
    with pytest.raises(kbp.InputError, match=r"mapping=..ptv"):
        kbp.predict(case)
    for name, start_deg in (("PTV", (260, 340)), ("PTV_2", (181, 230))):
        result = kbp.predict(case, mapping={"ptv": name})
        assert "several lung targets" in " ".join(result.review_reasons)
        assert start_deg[0] <= result.values["start_deg"] <= start_deg[1]
    assert "target_disconnected" in list_scope_codes(
        create_block_thorax(PTV=combine_shapes(get_shape(case, "PTV"), "union", right))
    )


def test_a_ptv_a_heart_and_lungs_are_enough_to_predict():
    bare, whole = (
        kbp.predict(create_block_thorax(Body=None, SpinalCord=None)).as_json(),
        kbp.predict(create_block_thorax()).as_json(),
    )
    assert (bare["arc"], bare["lung"]) == (whole["arc"], whole["lung"])
    assert {objective["role"] for objective in bare["objectives"]} == {
        "ptv",
        "kbp_ptv_padded",
        "kbp_ptv_skirt",
        "lungs",
        "heart",
        "kbp_heart_PRV",
    }
    assert "no body contour" in " ".join(bare["warnings"])


def test_dose_levels_of_one_tumour_are_one_target():
    assert (
        list_scope_codes(
            create_block_thorax(PTV_low=create_box((75, -5, -21), (125, 45, 29))), mapping={"ptv": "PTV"}
        )
        == []
    )


def test_a_target_away_from_the_lungs_is_flagged():
    assert "target_outside_lung" in list_scope_codes(create_block_thorax(PTV=create_ball((100, 0, -125), 12)))
