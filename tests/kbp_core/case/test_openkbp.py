import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kbp_plugin as kbp
from kbp_core.case.read import read_case
from kbp_core.domain.case import Case, Structure
from kbp_core.errors import InputError
from kbp_core.protocols.detection import detect_protocol
from kbp_core.runner.cohort import read_cohort
from tests.support.openkbp_cases import SPACING_MM, write_openkbp_case


@pytest.fixture
def neck(tmp_path):
    write_openkbp_case(tmp_path / "neck")
    return tmp_path / "neck"


def get_voxel_numbers(case, name):
    """Return a structure's voxels as OpenKBP's flat indices."""
    grid = case.ct.grid
    shape = next(s.shape for s in case.structures if s.name == name)
    x_mm, y_mm, z_mm = grid.get_points_mm(np.flatnonzero(shape.rasterize(grid))).T
    back, left, up = np.rint([y_mm / SPACING_MM[0], x_mm / SPACING_MM[1], z_mm / SPACING_MM[2]]).astype(int)
    return sorted((back * 128 + left) * 128 + 127 - up)


def test_axes_map_to_patient_coordinates(neck):
    patient = kbp.load(neck)
    centre = {role: patient.get_shape(role).centre_mm for role in patient.contoured_structures}
    assert patient.protocol.site == "head-neck"
    assert len(centre) == 11
    assert not patient.review_reasons
    assert centre["parotid_l"] - centre["parotid_r"] == pytest.approx([88, 0, 0], abs=2)
    assert centre["brainstem"] - centre["mandible"] == pytest.approx([0, 76, 22], abs=2)
    assert patient.get_shape("ptv70").volume_cc == pytest.approx(4 / 3 * np.pi * 1.6**3, rel=0.05)


def test_inspect_reports_target_roles(neck):
    report = kbp.inspect(neck)
    assert {s["name"]: s["role"] for s in report["structures"]}.items() >= {
        ("PTV56", "ptv56"),
        ("SpinalCord", "cord"),
    }
    assert not any("Several" in warning for warning in report["warnings"])


def test_body_is_water_regardless_of_ct(neck):
    (neck / "ct.csv").write_text(",data\n1056832,3000\n")
    case = read_case(neck)
    body = next(s.shape for s in case.structures if s.name == "possible_dose_mask").rasterize(case.ct.grid)
    assert np.array_equal(case.ct.values, np.where(body, 0, -1000))
    assert np.array_equal(case.dose.values > 0, body)
    assert case.dose.values.max() == pytest.approx(70.7)


@given(st.sets(st.tuples(*[st.sampled_from([0, 1, 2, 3, 127])] * 3), min_size=1))
def test_mask_round_trip(tmp_path_factory, voxels):
    directory = tmp_path_factory.mktemp("case")
    expected_numbers = sorted((back * 128 + left) * 128 + feet for back, left, feet in voxels)
    (directory / "possible_dose_mask.csv").write_text(
        ",data\n" + "".join(f"{n},\n" for n in expected_numbers)
    )
    np.savetxt(directory / "voxel_dimensions.csv", SPACING_MM)
    case = read_case(directory)
    assert get_voxel_numbers(case, "possible_dose_mask") == expected_numbers
    assert case.dose is None


@pytest.mark.parametrize(
    "transform",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace(",", ";").replace(".", ","),
        lambda text: text.replace(",data", '"","data"').rstrip(),
        lambda text: text + ",\n\n" * text.startswith(","),
    ],
    ids=["windows", "semicolons", "quotes", "blank rows"],
)
def test_spreadsheet_csv_dialects(tmp_path, transform):
    numbers = write_openkbp_case(directory := tmp_path / "case")
    dose_gy = read_case(directory).dose.values
    for path in directory.iterdir():
        path.write_bytes(transform(path.read_text()).encode())
    case = read_case(directory)
    assert np.array_equal(case.dose.values, dose_gy)
    assert all(
        get_voxel_numbers(case, name) == expected_numbers.tolist()
        for name, expected_numbers in numbers.items()
    )


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("voxel_dimensions", None, "there is no voxel_dimensions.csv"),
        ("possible_dose_mask", None, "there is no possible_dose_mask.csv"),
        ("possible_dose_mask", b",data\n", "no body"),
        ("voxel_dimensions", b"3.9\n3.9\n", "three lines"),
        ("voxel_dimensions", b"3.9\n0\n2.5\n", "three lines"),
        ("Larynx", b",data\n2097152,\n", "from 0 to 2097151"),
        ("Larynx", b",data\n1.07E+06,\n1.07E+06,\n", "each listed once"),
        ("Larynx", b",data\n12,\n10", "a line is not"),
        ("Larynx", b"\xff\xfe,\x00", "UTF-8"),
        ("notes", b"name,age\n", "move the file out"),
        ("predicted", b",data\n12,40.5\n", "it holds values"),
        ("dose", b",data\n12,-1\n", "at least 0 Gy"),
        ("dose", b",data\n12,1\n13,\n", "at least 0 Gy"),
    ],
)
def test_error_names_file_and_cause(neck, name, content, cause):
    path = neck / f"{name}.csv"
    path.unlink() if content is None else path.write_bytes(content)
    with pytest.raises(InputError, match=cause) as error_info:
        read_case(neck)
    assert path.name in str(error_info.value)


def test_parent_directory_is_a_cohort(tmp_path):
    for name in ("pt_1", "pt_2"):
        write_openkbp_case(tmp_path / name)
    assert [entry.name for entry in read_cohort(tmp_path)] == ["pt_1", "pt_2"]
    with pytest.raises(InputError, match="Give it alone"):
        read_case([tmp_path / "pt_1", tmp_path / "pt_2"])


@pytest.mark.parametrize(
    ("names", "site"),
    [
        ("PTV70 SpinalCord", "head-neck"),
        ("PTV_5600 Myelon Parotis_li Hirnstamm Lungs", "head-neck"),
        ("PTV Cord Esophagus Heart", "lung"),
        ("PTV70 Lungs Heart Cord Esophagus Larynx Brainstem", "lung"),
        ("PTV70 PTV63 PTV56 Bladder Rectum", "prostate"),
    ],
)
def test_site_detection_with_shared_organs(neck, names, site):
    shape = read_case(neck).structures[0].shape
    assert detect_protocol(Case(tuple(Structure(name, shape) for name in names.split()))).site == site


def test_whitespace_is_ignored_and_spreadsheet_error_is_rejected(neck):
    def measure_volume_cc():
        return kbp.load(neck).get_shape("ptv70").volume_cc

    path, expected_cc = neck / "PTV70.csv", measure_volume_cc()
    path.write_text(path.read_text().replace(",\n", ", \n  \n"))
    assert measure_volume_cc() == expected_cc
    path.write_text(path.read_text() + "#REF!,\n")
    with pytest.raises(InputError, match="a line is not a voxel's number"):
        measure_volume_cc()
