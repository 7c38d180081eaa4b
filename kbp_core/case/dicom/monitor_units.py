"""The monitor units of a DICOM case's own plan."""

import pydicom

from kbp_core.case.dicom.elements import get_sequence_items, get_string, parse_optional_number
from kbp_core.case.dicom.plan import get_treatment_beams
from kbp_core.domain.case import Case


def read_monitor_units(case: Case) -> float | None:
    """Return the monitor units of one fraction. None unless one RTPLAN states them for every treatment beam."""
    if not (case.dicom_files and case.plan and case.phase_count == 1):
        return None
    dataset = pydicom.dcmread(case.files[1], force=True)
    groups, beams = get_sequence_items(dataset, "FractionGroupSequence"), get_treatment_beams(dataset)
    if len(groups) != 1 or any(
        get_string(b, "PrimaryDosimeterUnit") not in ("MU", "") for b in beams.values()
    ):
        return None
    metersets_mu = [
        parse_optional_number(item, "BeamMeterset") or 0.0
        for item in get_sequence_items(groups[0], "ReferencedBeamSequence")
        if parse_optional_number(item, "ReferencedBeamNumber") in beams
    ]
    return sum(metersets_mu) if metersets_mu and all(metersets_mu) else None
