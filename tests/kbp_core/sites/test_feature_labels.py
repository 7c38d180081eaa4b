import pytest

from kbp_core.learn.model_file import list_bundled_models, read_model
from kbp_core.learn.reference import FeatureRangeCheck
from kbp_core.planning.model_checks import check_feature_ranges, diagnose_feature_ranges
from kbp_core.sites.feature_labels import describe_feature


@pytest.mark.parametrize(
    ("name", "value", "label", "text"),
    [
        ("ov_0.4", 0.627, "Ratio of rectum to bladder overlap with PTV + 4 mm", "0.63"),
        ("ovsr_0.0", 0.144, "Slope of the rectum's overlap with PTV", "1.44 %/mm"),
        ("ov_parotid_l_ptv63_1.0", 0.25, "Left parotid overlap with PTV63 + 10 mm", "25.0 %"),
        ("ribs_gap", -0.2, "Ribs distance from the PTV", "0 mm"),
    ],
)
def test_features_have_labels_and_units(name, value, label, text):
    feature = describe_feature(name)
    assert (feature.label, feature.format_value(value)) == (label, text)


@pytest.mark.parametrize("model_name", list_bundled_models())
def test_no_bundled_feature_keeps_its_key(model_name):
    names = read_model(model_name).reference_model.reference.features
    assert names and not [name for name in names if "_" in describe_feature(name).label]


def test_a_range_message_has_plain_terms():
    (diagnostic,) = diagnose_feature_ranges({"v_lung": FeatureRangeCheck(1868.9, 2400, 7100, 0, "outside")})
    assert diagnostic.message.endswith(
        "Lung volume is 1,869 cc, below the training range (2,400 to 7,100 cc)."
    )


def test_a_mirrored_models_range_is_that_of_both_sides():
    model = read_model("lung-sim")
    gaps_mm = model.reference.get_column("esophagus_gap")
    for offset_mm in (-60, 60):
        checks = check_feature_ranges(model, {"x_pm": offset_mm, "esophagus_gap": gaps_mm.min()})
        assert checks["esophagus_gap"].status == "inside"
        assert checks["x_pm"].minimum * offset_mm > 0
