"""Rarely used features of DICOM PS3.3."""

import numpy as np
import pytest

from kbp_core.case.dicom.study import create_dataset
from kbp_core.errors import InputError
from tests.support.dicom_phantom import GRID, compute_hu, get_codes, get_shape


@pytest.mark.parametrize(
    ("point", "values", "irregularity"),
    [
        (0, {"TableTopPitchAngle": 5.0}, "non-coplanar"),
        (0, {"GantryPitchAngle": -10.0}, "non-coplanar"),
        (1, {"IsocenterPosition": [20, -15, 40]}, "several isocentres"),
    ],
)
def test_tilts_and_a_moving_isocentre(files, point, values, irregularity):
    files.edit(
        "RP.dcm",
        lambda plan: plan.BeamSequence[0].ControlPointSequence[point].update(create_dataset(**values)),
    )
    assert irregularity in files.read().plan.irregularities


def test_electron_beams_are_flagged(files):
    files.edit("RP.dcm", lambda plan: setattr(plan.BeamSequence[1], "RadiationType", "ELECTRON"))
    assert "not photons" in files.read().plan.irregularities


def test_a_prescription_may_be_in_the_fraction_group(files):
    def modify(plan):
        del plan.DoseReferenceSequence[0].TargetPrescriptionDose
        plan.FractionGroupSequence[0].ReferencedDoseReferenceSequence = [
            create_dataset(ReferencedDoseReferenceNumber=n, TargetPrescriptionDose=gy)
            for n, gy in ((1, 60), (2, 99))
        ]

    files.edit("RP.dcm", modify)
    assert files.read().plan.prescription_gy == 60


def test_electron_density_map_is_rejected(files):
    files.edit("CT*", RescaleType="EDW")
    with pytest.raises(InputError, match="EDW values, not Hounsfield"):
        _ = files.read().ct.values


def test_padding_is_air_and_not_metal(files):
    def add_padding(image):
        pixels = image.pixel_array.copy()
        pixels[0, 0] = 32000
        image.PixelData = pixels.tobytes()
        image.add_new("PixelPaddingValue", "SS", 32000)

    files.edit("CT*", add_padding)
    expected = compute_hu(GRID)
    expected[:, 0, 0] = -1000
    np.testing.assert_array_equal(files.read().ct.values, expected)


def test_a_slab_lies_at_its_offset(files):
    def modify(structure_set):
        for contour in structure_set.ROIContourSequence[1].ContourSequence:
            contour.ContourSlabThickness, contour.ContourOffsetVector = 3, [0, 0, 1.5]

    files.edit("RS.dcm", modify)
    files.remove("CT*")
    files.edit("RS.dcm", lambda rs: setattr(rs, "ROIContourSequence", [rs.ROIContourSequence[1]]))
    assert get_shape(files.read()).centre_mm[2] == pytest.approx(9.5)


def test_assigned_density_and_water_dose_are_reported(files):
    density = [create_dataset(ROIPhysicalProperty="REL_ELEC_DENSITY", ROIPhysicalPropertyValue=1)]
    files.edit(
        "RS.dcm",
        lambda rs: setattr(rs.RTROIObservationsSequence[2], "ROIPhysicalPropertiesSequence", density),
    )
    files.edit("RD.dcm", TissueHeterogeneityCorrection="WATER")
    case = files.read()
    assert get_codes(case) == ["densities_assigned", "dose_in_water"]
    assert "densities: 'Rectum' 1." in case.warnings[0]
