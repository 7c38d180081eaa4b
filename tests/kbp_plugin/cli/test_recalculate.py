"""`kbp recalculate` on plans that another system wrote."""

import json
from dataclasses import replace

import numpy as np
import pytest
from pydicom import dcmread

from kbp_core.case.dicom import read_dicom, write_dicom
from kbp_core.case.dicom.delivery import build_beam_sequence
from kbp_core.case.dicom.write_plan import rt_plan
from kbp_core.domain.case import Structure
from kbp_core.geometry.grid import Grid, Image
from tests.support.dicom_phantom import make_phantom, make_prism, make_rectangle
from tests.support.treatment_room import make_beam, make_delivery

OPTIONS = ("--target", "PTV=3", "--prescription", "3/3", "--grid", 6)


def write_calibration_case(directory, *, stored_gy, energy_mv=6):
    """Write 3 x 100 MU in a 10 x 10 cm field, with a small PTV at the isocentre, 18 mm deep in water."""
    grid = Grid(*(np.arange(first_mm, 73, 4.0) for first_mm in (-72, -24, -72)))
    z_mm = grid.z_mm
    structures = (
        Structure(
            "Body", make_prism(make_rectangle(-70, 70, -18, 70), range(len(z_mm)), z_mm), kind="EXTERNAL"
        ),
        Structure("PTV", make_prism(make_rectangle(-10, 10, -4.5, 4.5), range(16, 21), z_mm), kind="PTV"),
    )
    ct, dose = (Image(grid, np.full(grid.shape, value, np.float32)) for value in (0, stored_gy))
    beam = replace(make_beam(0, [((-50, 50), (-50, 50))] * 2, [0, 100]), collimator_deg=30, couch_deg=20)
    beams = build_beam_sequence(replace(make_delivery(beam), energy_mv=energy_mv))
    write_dicom(
        make_phantom(structures=structures, ct=ct, dose=dose),
        directory,
        label="phantom",
        plan=lambda *parents: rt_plan(*parents, beams, fractions=3, prescription_gy=3, metersets_mu=[100]),
    )
    return directory


@pytest.mark.parametrize(("stored_gy", "is_flagged"), [(3.0, False), (3.3, True)])
def test_the_calibration_field_gives_1_cgy_per_mu(kbp, tmp_path, stored_gy, is_flagged):
    case = write_calibration_case(tmp_path / "case", stored_gy=stored_gy)
    run = kbp("recalculate", case, *OPTIONS, "--json")
    assert run.code == 0, run.err
    result = json.loads(run.out)
    assert result["comparison"]["ptv"]["mean_gy"] == pytest.approx(
        {"recalculated": 3, "stored": stored_gy}, rel=0.025
    )
    assert (result["dose_algorithm"], result["leaf_transmission"]) == ("collapsed-cone", 0.015)
    codes = {diagnostic["code"] for diagnostic in result["diagnostics"]}
    assert "beam_model_assumed" in codes
    assert ("recalculated_dose_differs" in codes) == is_flagged


def test_the_dose_is_written_for_the_plan_and_replaces_no_file(kbp, tmp_path):
    case, out = write_calibration_case(tmp_path / "case", stored_gy=5), tmp_path / "dose.dcm"
    run = kbp("recalculate", case, *OPTIONS, "--algorithm", "pencil-beam", "--out", out)
    assert "Beside the stored dose" in run.out
    assert (
        dcmread(out).ReferencedRTPlanSequence[0].ReferencedSOPInstanceUID
        == dcmread(case / "RP.dcm").SOPInstanceUID
    )
    assert read_dicom([case / "RS.dcm", case / "RP.dcm", out]).dose.values.max() == pytest.approx(3, rel=0.03)
    assert "--force" in kbp("recalculate", case, *OPTIONS, "--out", out).err
    for name in "RD.dcm", "RP.dcm", "CT0001.dcm":
        assert "is the input" in kbp("recalculate", case, *OPTIONS, "--out", case / name, "--force").err


def test_another_energy_needs_a_machine_file(kbp, tmp_path):
    run = kbp("recalculate", write_calibration_case(tmp_path / "case", stored_gy=3, energy_mv=15), *OPTIONS)
    assert run.code == 2
    assert "15 MV" in run.err and "--machine" in run.err


def test_goals_of_another_fraction_count_are_refused(kbp, tmp_path):
    case = write_calibration_case(tmp_path / "case", stored_gy=3)
    run = kbp("recalculate", case, "--target", "PTV=5", "--prescription", "5/5")
    assert run.code == 2
    assert "the plan has 3 fractions" in run.err and "--prescription GY/3" in run.err
