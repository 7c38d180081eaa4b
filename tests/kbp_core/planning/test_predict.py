from dataclasses import replace

import numpy as np
import pytest

import kbp_plugin as kbp
from kbp_core.domain.case import PastPlan, Structure
from kbp_core.domain.prescription import Prescription
from kbp_core.errors import InputError
from kbp_core.geometry.grid import Grid, Image
from kbp_core.geometry.shape import Shape
from kbp_core.learn.model_file import read_model
from kbp_core.protocols.loader import read_protocol
from kbp_core.simulate.pelvis import create_pelvis_case
from tests.conftest import SHARED
from tests.support.shapes import make_circle, make_prism, make_slices, make_sphere


@pytest.fixture(scope="module")
def case():
    return create_pelvis_case(0, pixel_mm=3)


def replace_structure(case, name, shape=None, new_name=None):
    """Return `case` with the structure `name` removed, reshaped or renamed."""
    original = next(s for s in case.structures if s.name == name)
    replacements = [Structure(new_name or name, shape or original.shape)] if shape or new_name else []
    return replace(case, structures=(*(s for s in case.structures if s is not original), *replacements))


@pytest.mark.parametrize(
    ("ov", "slope", "bladder", "rectum"),
    [
        (0.627, 0.144, 0.893, 0.052),
        (1.024, 0.177, 0.505, 0.440),
        (1.265, 0.168, 0.144, 0.801),
        (0.997, 0.117, 0.450, 0.495),
        (1.154, 0.132, 0.226, 0.719),
    ],
)
def test_published_coefficients_reproduce_table_ii_arithmetic(ov, slope, bladder, rectum):
    """Check the arithmetic only: the features are given, so neither their units nor their extraction is tested."""
    weights = read_model("boutilier2015").predictor.predict({"ov_0.4": ov, "ovsr_0.0": slope})
    assert list(weights.values()) == pytest.approx([bladder, rectum, 0.003, 0.003, 0.05], abs=0.01)


def test_typical_patient_has_76_features_and_needs_no_review(case):
    result = kbp.predict(case).as_json()
    assert len(result["features"]) == 76
    assert {"ov_0.4", "ov_2.5", "ovsr_0.0", "ovsb_1.3", "ovsb_2.4"} <= result["features"].keys()
    assert not result["needs_review"]
    assert sum(result["weights"].values()) == pytest.approx(1)
    assert any("fraction per cm" in warning for warning in result["warnings"])


def test_features_are_translation_invariant(case):
    def translate_shape(s):
        rings = [[ring + np.array([31.7, -8.2]) for ring in rings] for rings in s.contours]
        return Shape(s.z_mm + 100.3, s.bottom_mm + 100.3, s.top_mm + 100.3, rings)

    translated_case = replace(
        case, ct=None, structures=tuple(Structure(s.name, translate_shape(s.shape)) for s in case.structures)
    )
    assert kbp.predict(translated_case).features == pytest.approx(kbp.predict(case).features, abs=1e-3)


def test_ring_is_15_mm_wide_and_derived_structures_partition_the_body(case):
    patient = kbp.load(replace_structure(case, "PTV", make_sphere((0, 0, 0), 30, case.ct.grid.z_mm)))
    volumes = {role: patient.get_shape(role).volume_cc for role in ("ptv", "ring", "beyond_ring", "body")}
    assert volumes["ring"] == pytest.approx(4 / 3 * np.pi * (4.5**3 - 3**3), rel=0.01)
    assert volumes["ptv"] + volumes["ring"] + volumes["beyond_ring"] == pytest.approx(
        volumes["body"], rel=1e-3
    )


def test_missing_body_is_segmented_from_the_ct(case):
    contoured_cc = kbp.load(case).get_shape("body").volume_cc
    assert kbp.load(replace_structure(case, "Body")).get_shape("body").volume_cc == pytest.approx(
        contoured_cc, rel=0.02
    )


def test_distant_bladder_gives_finite_features(case):
    prediction = kbp.predict(
        replace_structure(case, "Bladder", make_sphere((0, -30, 100), 15, make_slices(3)))
    )
    assert np.isfinite(list(prediction.features.values())).all()
    assert prediction.values["rectum"] > 0.9
    assert "bladder does not come within" in " ".join(prediction.review_reasons)


def add_prosthesis(case):
    metal = make_sphere((85, 0, 15), 22, case.ct.grid.z_mm).rasterize(case.ct.grid)
    return replace(case, ct=Image(case.ct.grid, np.where(metal, 3071, case.ct.values)))


@pytest.mark.parametrize(
    ("modify_case", "reason"),
    [
        (
            lambda c: replace_structure(
                c, "PTV", make_prism([make_circle(0, 0, 35)], -40, 110, make_slices(3))
            ),
            "nodal",
        ),
        (lambda c: replace_structure(c, "PTV", new_name="PTV_Pelvis"), "nodal"),
        (lambda c: replace_structure(c, "CTV", new_name="CTV_ProstateBed"), "post-operative"),
        (add_prosthesis, "prosthesis"),
    ],
)
def test_patients_outside_the_study_need_review(case, modify_case, reason):
    assert reason in " ".join(kbp.predict(modify_case(case)).review_reasons)


@pytest.mark.parametrize("plan", [PastPlan(20, 60.0), PastPlan(fractions=20), PastPlan(39, 70.2)])
def test_conflicting_prescription_blocks_the_objectives(case, plan, tmp_path):
    prediction = kbp.predict(replace(case, plan=plan), protocol="prostate")
    assert prediction.needs_review
    assert prediction.objectives == ()
    assert prediction.as_json()["diagnostics"][0]["severity"] == "blocking"
    with pytest.raises(InputError, match="`prescription"):
        kbp.push(prediction, tmp_path / "out.mat")
    assert not list(tmp_path.iterdir())
    assert not kbp.predict(replace(case, plan=plan), prescription="78/39").needs_review


def test_a_stated_prescription_scales_the_doses(case):
    default, hypofractionated = (
        kbp.predict(case, protocol="prostate-paper", prescription=course) for course in ("78/39", "60/20")
    )
    assert hypofractionated.needs_review
    assert [o.dose_gy for o in hypofractionated.objectives] == pytest.approx(
        [o.dose_gy * 60 / 78 for o in default.objectives], abs=0.01
    )


@pytest.mark.parametrize("text", ["78/39", " 78 Gy / 39 ", "78,0/39", "78.0gy/39fx"])
def test_prescription_parser_accepts_common_notations(text):
    assert Prescription.parse(text) == Prescription(78, 39)


@pytest.mark.parametrize("text", ["78", "2/39", "7800/39", "78/0", "78/39.5", "nan/39", "-78/39", ""])
def test_invalid_prescriptions_are_rejected(text):
    with pytest.raises(InputError, match="78/39"):
        Prescription.parse(text)


def test_a_structure_set_alone_predicts_but_needs_a_density_to_be_pushed(case, tmp_path):
    without_ct = replace(case, ct=None)
    assert kbp.predict(without_ct).values == kbp.predict(case).values
    with pytest.raises(InputError, match='density="water"'):
        kbp.push(kbp.predict(without_ct), tmp_path / "out.mat")
    kbp.push(kbp.predict(without_ct, density="water"), tmp_path / "out.mat")
    pushed = kbp.predict(tmp_path / "out.mat")
    assert set(np.unique(pushed.patient.case.ct.values)) == {-1000, 0}
    assert pushed.features["ov_0.4"] == pytest.approx(kbp.predict(case).features["ov_0.4"], rel=0.03)


def test_a_target_beyond_the_ct_is_rejected(case):
    kept_slices = case.ct.grid.z_mm < kbp.load(case).get_shape("ptv").centre_mm[2]
    cropped_ct = Image(
        Grid(case.ct.grid.x_mm, case.ct.grid.y_mm, case.ct.grid.z_mm[kept_slices]),
        case.ct.values[kept_slices],
    )
    with pytest.raises(InputError, match="beyond the CT"):
        kbp.predict(replace(case, ct=cropped_ct)).build_setup()


def test_extending_protocol_overrides_only_its_own_keys(case, tmp_path):
    path = tmp_path / "ours.toml"
    path.write_text(
        'extends = "prostate"\r\ngantry_deg = [0, 120, 240]\r\n[aliases]\r\nbladder = ["Füllung"]',
        "utf-8-sig",
    )
    setup = kbp.predict(replace_structure(case, "Bladder", new_name="FULLUNG"), protocol=path).build_setup()
    assert setup.beams.gantry_deg == (0, 120, 240)
    assert setup.structures["bladder"].name == "FULLUNG"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fractons = 20", "fractons"),
        ("format = 99", "upgrade"),
        ('format = "1"', "should be 1"),
        ("grid_mm = 0", "grid_mm"),
        ('goals = [{role = "rectom", metric = "v70_pct", below = 20}]', "rectom"),
        ('goals = [{role = "rectum", metric = "V70", below = 20}]', "V70"),
        ("dose_gy = 78,5", "line 2"),
    ],
)
def test_invalid_protocol_error_names_the_cause(tmp_path, line, message):
    path = tmp_path / "ours.toml"
    path.write_text(f'extends = "prostate"\n{line}\n')
    with pytest.raises(InputError, match=f"ours.toml.*{message}"):
        read_protocol(path)


@pytest.mark.shared
def test_the_real_prostate_cases_are_flagged():
    cort = kbp.predict(SHARED / "prostate-cort" / "case.mat", mapping={"ptv": "PTV_68"})
    assert cort.features["ov_0.4"] == pytest.approx(0.76, abs=0.03)
    assert "nodal" in " ".join(cort.review_reasons)
    assert "46 Gy" in " ".join(kbp.predict(SHARED / "prostate-eclipse").review_reasons)
