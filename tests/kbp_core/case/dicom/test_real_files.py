"""The known answers of the real exports in ../shared/data."""

import csv

import numpy as np
import pytest
from pydicom import dcmread

from kbp_core.case.dicom import read_dicom
from kbp_core.domain.case import Arc
from kbp_core.errors import InputError
from kbp_core.geometry.grid import Grid
from tests.conftest import SHARED
from tests.support.dicom_phantom import get_codes, get_shape

pytestmark = pytest.mark.shared


def read_shared_case(*names):
    return read_dicom([SHARED / name for name in names])


@pytest.mark.parametrize(
    ("name", "volumes_cc"),
    [
        ("prostate-eclipse", {"Bladder": 116.8, "Rectum": 30.3, "PTV": 48.6}),
        ("lung-sbrt/RS.dcm", {"PTV_PRIMARY": 227.4, "PTV_LN": 18.9, "LUNGS-ITV's": 1868.9, "HEART4": 531.1}),
    ],
)
def test_volumes(name, volumes_cc):
    case = read_shared_case(name)
    assert {key: get_shape(case, key).volume_cc for key in volumes_cc} == pytest.approx(volumes_cc, rel=0.03)


def test_an_untagged_set_up_beam_is_left_out():
    plan = read_shared_case("prostate-eclipse").plan
    assert (plan.prescription_gy, plan.fractions, plan.gantry_deg) == (46, 23, (0, 270, 180, 90))


@pytest.mark.parametrize(
    ("directory", "technique", "arc", "isocentres", "paired"),
    [
        ("monaco-vmat", "arc", Arc(180, 0), 1, True),
        ("pinnacle-imrt", "fan", Arc(210, 150), 1, True),
        ("eclipse-vmat", "arc", Arc(181, 179), 2, False),
        ("eclipse-imrt", "static", None, 2, True),
        ("", "arc", Arc(181, 179), 2, False),
    ],
)
def test_sectors(directory, technique, arc, isocentres, paired):
    case = read_shared_case("lung-sbrt/RS.dcm", f"lung-sbrt/{directory}")
    assert (case.plan.technique, case.plan.arc, len(case.plan.isocenters_mm)) == (technique, arc, isocentres)
    assert ("files_paired_without_reference" in get_codes(case)) == paired
    assert ("FRACTION" in case.dose_doubt) == (directory == "pinnacle-imrt")
    assert bool(case.dose and case.dose.values.any()) == (directory in ("monaco-vmat", "pinnacle-imrt"))


def test_beam_doses_are_summed():
    beams = [dcmread(SHARED / "beam-doses" / f"RD{n}.dcm") for n in (5, 7, 8)]
    total_gy = sum(beam.pixel_array * float(beam.DoseGridScaling) for beam in beams)
    np.testing.assert_allclose(read_shared_case("beam-doses").dose.values, total_gy, atol=1e-5)


def test_real_ct_is_aligned_with_its_structures():
    case, without_ct = read_shared_case("lung-ct"), read_shared_case("lung-ct/RS.dcm")
    for name, low_hu, high_hu in (("Lung L", -950, -600), ("Lung R", -950, -600), ("Heart", 0, 200)):
        shape = get_shape(case, name)
        assert low_hu < np.median(case.ct.values[shape.rasterize(case.ct.grid)]) < high_hu
        assert shape.volume_cc == pytest.approx(get_shape(without_ct, name).volume_cc)


def test_analytic_volumes_and_central_doses():
    with (SHARED / "analytic-dvh" / "expected.csv").open() as table:
        rows = list(csv.DictReader(table))
    assert rows
    for row in rows:
        case = read_shared_case(*(f"analytic-dvh/{row[key]}" for key in ("structure_file", "dose_file")))
        (shape,) = (structure.shape for structure in case.structures if structure.shape)
        assert shape.volume_cc == pytest.approx(float(row["volume_cc"]), rel=0.03)
        # In a linear gradient the mean dose is the dose at the centre.
        centre = case.dose.resample(Grid(*shape.centre_mm[:, None]))
        assert centre.values.item() == pytest.approx(float(row["mean_gy"]), rel=0.01)
    with pytest.raises(InputError, match="18 structure sets"):
        read_shared_case("analytic-dvh")
