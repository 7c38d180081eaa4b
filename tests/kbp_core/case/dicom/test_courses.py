from copy import deepcopy

import numpy as np
import pytest
from pydicom import dcmread

from kbp_core.case.dicom import read_dicom
from kbp_core.case.dicom.delivery import read_case_delivery
from kbp_core.domain.fraction_dose import apply_fraction_count
from kbp_core.domain.prescription import Prescription
from kbp_core.errors import InputError
from tests.support.dicom_phantom import (
    DOSE_GRID,
    PLAN,
    assert_is_phantom,
    compute_dose_gy,
    get_codes,
    split_into_phases,
    write_scaled_dose,
)


def test_plans_of_a_summed_dose_are_one_course(files):
    split_into_phases(files, summed=True)
    for case in (files.read(), read_dicom(list(files.directory.iterdir()))):
        assert_is_phantom(case)
        assert (case.plan, case.dose_doubt, get_codes(case)) == (PLAN, "", ["phases_summed"])
    with pytest.raises(InputError, match="2 phases"):
        read_case_delivery(case)


def test_named_phase_never_gets_the_summed_dose(files):
    split_into_phases(files, summed=True)
    case = files.read("", "RP2.dcm")
    assert case.plan.fractions == 16
    np.testing.assert_allclose(case.dose.values, compute_dose_gy(DOSE_GRID) * 32 / 78, atol=1e-2)
    files.remove("RD2.dcm")
    assert files.read("", "RP2.dcm").dose is None


def test_course_with_a_missing_plan_has_no_prescription(files):
    split_into_phases(files, summed=True)
    files.remove("RP2.dcm")
    case = files.read()
    assert_is_phantom(case)
    assert (case.plan.fractions, case.plan.prescription_gy) == (None, None)


def test_phase_doses_are_summed_only_on_request(files):
    split_into_phases(files, summed=False)
    with pytest.raises(InputError, match=r"2 plans.*`sum_phases=True`"):
        files.read()
    case = read_dicom([files.directory], sum_phases=True)
    assert_is_phantom(case)
    assert (case.plan, get_codes(case)) == (PLAN, ["phases_summed", "phase_doses_summed"])
    files.remove("RD2.dcm")
    with pytest.raises(InputError, match=r"none for .*RP2\.dcm"):
        read_dicom([files.directory], sum_phases=True)


def test_sum_phases_leaves_a_single_plan_unchanged(files):
    case = read_dicom([files.directory], sum_phases=True)
    assert_is_phantom(case)
    assert case.warnings == ()


def test_phases_of_different_fraction_sizes_need_review(files):
    split_into_phases(files, summed=True, courses=((46, 23), (32, 4)))
    assert [d.code for d in files.read().diagnostics if d.needs_review] == ["phase_fraction_sizes_differ"]


def test_plan_without_a_fraction_scheme_is_reported(files):
    files.edit("RP.dcm", FractionGroupSequence=None)
    assert get_codes(files.read()) == ["plan_fractions_missing"]


def export_like_matrad(files):
    """Replace the dose by one fraction's, beside LET and beam cubes. The plan's dose peaks at 63 Gy."""
    files.edit("RP.dcm", DoseReferenceSequence=None)
    write_scaled_dose(files, 1 / 39, DoseSummationType="FRACTION", DoseComment="physicalDose")
    write_scaled_dose(files, 3, to="LET.dcm", DoseComment="LET")
    for number in (1, 2, 3):
        for name, factor in (("physicalDose", 1 / 3), ("LET", 2)):
            comment = f"{name}_beam{number}"
            write_scaled_dose(
                files, factor, to=f"{comment}.dcm", DoseComment=comment, DoseSummationType="BEAM_SESSION"
            )


@pytest.mark.parametrize("removed", [(), ("RD.dcm",)])
def test_matrads_export_gives_the_courses_dose(files, removed):
    export_like_matrad(files)
    files.remove(*removed)
    case = files.read()
    assert_is_phantom(case)
    assert case.dose_doubt == "" and "fraction_dose_scaled" in get_codes(case)


def test_let_grid_is_never_read_as_dose(files):
    export_like_matrad(files)
    files.remove("RD.dcm", "physicalDose*")
    assert files.read().dose is None


def test_prescription_gives_the_fractions_that_the_files_lack(files):
    export_like_matrad(files)
    files.remove("RP.dcm")
    case = files.read()
    assert case.dose_doubt and case.dose.values.max() < 2
    assert apply_fraction_count(case, Prescription(54, 3)) is case  # neither reading fits
    case = apply_fraction_count(case, Prescription(60, 39))
    assert_is_phantom(case)
    assert case.dose_doubt == "" and apply_fraction_count(case, Prescription(60, 39)) is case


def test_a_session_dose_is_not_multiplied_by_several_fraction_groups(files):
    write_scaled_dose(files, 1 / 39, DoseSummationType="FRACTION_SESSION")
    plan = dcmread(files.directory / "RP.dcm")
    plan.FractionGroupSequence.append(deepcopy(plan.FractionGroupSequence[0]))
    for number, (group, count) in enumerate(zip(plan.FractionGroupSequence, (23, 16), strict=True), 1):
        group.FractionGroupNumber, group.NumberOfFractionsPlanned = number, count
    plan.save_as(files.directory / "RP.dcm")
    case = files.read()
    assert "FRACTION_SESSION" in case.dose_doubt
    assert not case.dose_needs_fractions
