"""Doses that may be of one fraction or of the whole course. Systems use DICOM's tag FRACTION for both."""

from dataclasses import replace
from typing import Literal

import numpy as np

from kbp_core.diagnostics import Diagnostic
from kbp_core.domain.case import Case
from kbp_core.domain.prescription import Prescription
from kbp_core.geometry.grid import Image

MIN_FRACTION_GY = 1.0  # hyperfractionation gives 1.1 Gy
_MAX_COURSE_GY = 150.0  # above the hot spot of any fractionated course
_MAX_PRESCRIPTION_RATIOS = 0.9, 1.75  # the range of a plan's maximum dose, over its prescription

DoseExtent = Literal["fraction", "course"]


def infer_dose_extent(max_gy: float, fractions: int, prescription_gy: float | None) -> DoseExtent | None:
    """Return what a dose with the maximum `max_gy` covers, or None if both readings or neither are plausible."""
    if fractions == 1:
        return "course"
    if prescription_gy:
        low_gy, high_gy = (ratio * prescription_gy for ratio in _MAX_PRESCRIPTION_RATIOS)
    else:
        low_gy, high_gy = MIN_FRACTION_GY * fractions, _MAX_COURSE_GY
    is_course, is_fraction = (low_gy <= max_gy * factor <= high_gy for factor in (1, fractions))
    return None if is_course == is_fraction else "course" if is_course else "fraction"


def multiply_dose(dose: Image, fractions: int) -> Image:
    return Image(dose.grid, lambda: dose.values * np.float32(fractions))


def describe_dose_extent(extent: DoseExtent, max_gy: float, fractions: int) -> Diagnostic:
    """Report how a dose with the stored maximum `max_gy` was read."""
    if extent == "fraction":
        message = (
            f"The stored dose peaks at {max_gy:.3g} Gy, so it is read as one fraction's, times {fractions}."
        )
        return Diagnostic("fraction_dose_scaled", "note", message)
    message = (
        f"The stored dose peaks at {max_gy:.3g} Gy, so it is read as the whole course's, not one fraction's."
    )
    return Diagnostic("dose_is_whole_course", "note", message)


def apply_fraction_count(case: Case, prescription: Prescription | None) -> Case:
    """Return `case` with the course's dose, if its files lack the fraction count that `prescription` gives."""
    if not (prescription and case.dose and case.dose_needs_fractions):
        return case
    max_gy, fractions = float(case.dose.values.max()), prescription.fractions
    if not (extent := infer_dose_extent(max_gy, fractions, prescription.dose_gy)):
        return case
    diagnostics = [d for d in case.diagnostics if d.code != "dose_units_uncertain"]
    return replace(
        case,
        dose=multiply_dose(case.dose, fractions) if extent == "fraction" else case.dose,
        dose_doubt="",
        dose_needs_fractions=False,
        diagnostics=(*diagnostics, describe_dose_extent(extent, max_gy, fractions)),
    )
