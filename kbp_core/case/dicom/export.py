"""Export of a deliverable plan as unapproved DICOM-RT objects, in the case's study or in a new one."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydicom import dcmread

from kbp_core.case.dicom.delivery import build_beam_sequence
from kbp_core.case.dicom.densities import build_export_ct
from kbp_core.case.dicom.elements import translate_parse_errors
from kbp_core.case.dicom.exported import MODEL_NAME, write_export_physics, write_leaf_physics
from kbp_core.case.dicom.source_study import read_source_study
from kbp_core.case.dicom.study import DicomStudy, create_dataset, generate_uid, save_dataset
from kbp_core.case.dicom.write import CtSeries, build_dose, build_structure_set, check_position, save_ct
from kbp_core.case.dicom.write_plan import rt_plan
from kbp_core.domain.case import HFS_ASSUMED, Case, Structure
from kbp_core.domain.delivery import Delivery
from kbp_core.domain.setup import Setup
from kbp_core.files import atomic
from kbp_core.geometry.grid import Image

_ROI_TYPE_BY_ROLE = {"body": "EXTERNAL", "ptv": "PTV", "ctv": "CTV", "gtv": "GTV", "itv": "CTV"}
_MAX_NAME_BYTES = 64


def export_plan(
    output_directory: Path,
    case: Case,
    setup: Setup,
    delivery: Delivery,
    dose: Image,
    *,
    in_water: bool = False,
    physics: Mapping[str, Any] | None = None,
) -> None:
    """Write `RS.dcm`, `RP.dcm` and `RD.dcm`, and the CT slices unless `case` was read from DICOM.

    Parameters
    ----------
    output_directory
        The directory to create.
    case, setup, delivery
        The source case, its planning setup and the beams to export.
    dose
        The total dose of `delivery` over all fractions, in Gy.
    in_water
        Whether `dose` was calculated in water.
    physics
        Settings to store in the RTPLAN as JSON, for `read_export_physics`.

    Raises
    ------
    InputError
        If DICOM cannot represent the position or an image, or the source CT has changed.
    """
    check_position(case.position)
    series: CtSeries | None = None
    if case.dicom_files:
        study, series = read_source_study(case)
    else:
        # A file name may identify the patient, and a constant ID would merge patients on import.
        study = DicomStudy(f"KBP-{generate_uid()[-10:]}", case.position)
    study.shared_attributes.ManufacturerModelName = MODEL_NAME
    output_directory.mkdir()
    structures = _collect_export_structures(case, setup.structures)
    if not case.dicom_files:
        ct, density_structures = build_export_ct(case, setup, in_water=in_water)
        series = save_ct(study, ct, output_directory)
        structures += density_structures
    structure_set = build_structure_set(study, structures, series)
    plan = rt_plan(
        study,
        structure_set,
        build_beam_sequence(delivery),
        fractions=delivery.fractions,
        prescription_gy=setup.prescription.dose_gy,
        metersets_mu=[beam.mu for beam in delivery.beams],
    )
    # A planning system calculates with a bolus only where the beams reference it.
    if bolus_numbers := [n for n, structure in enumerate(structures, 1) if structure.kind == "BOLUS"]:
        for beam in plan.BeamSequence:
            beam.NumberOfBoli = len(bolus_numbers)
            beam.ReferencedBolusSequence = [create_dataset(ReferencedROINumber=n) for n in bolus_numbers]
    if case.position_assumed:
        plan.PatientSetupSequence[0].SetupTechniqueDescription = HFS_ASSUMED
    write_leaf_physics(plan, delivery)
    if physics:
        write_export_physics(plan, physics)
    dose_dataset = build_dose(study, dose, plan)
    dose_dataset.TissueHeterogeneityCorrection = "WATER" if in_water else "IMAGE"
    for name, dataset in {"RS": structure_set, "RP": plan, "RD": dose_dataset}.items():
        save_dataset(dataset, output_directory / f"{name}.dcm")


def write_plan_dose(path: Path, case: Case, dose: Image, *, in_water: bool) -> None:
    """Write `dose` as an RTDOSE that references the RTPLAN of the DICOM `case`, in that case's study."""
    with translate_parse_errors(case.files[1]):
        dataset = build_dose(read_source_study(case)[0], dose, dcmread(case.files[1], force=True))
    dataset.TissueHeterogeneityCorrection = "WATER" if in_water else "IMAGE"
    with atomic(path) as temporary:
        save_dataset(dataset, temporary)


def _collect_export_structures(case: Case, by_role: Mapping[str, Structure]) -> list[Structure]:
    """Return the case's non-empty structures and the body. The role determines an unspecific ROI type."""
    kinds = {
        structure: _ROI_TYPE_BY_ROLE.get(role.rstrip("0123456789_")) for role, structure in by_role.items()
    }
    return [
        Structure(
            _sanitize_roi_name(s.name) or f"ROI {n}",
            s.shape,
            kind=(s.kind in ("", "TARGET", "OAR") and kinds.get(s)) or s.kind,
            density=s.density,
        )
        for n, s in enumerate(dict.fromkeys([*case.structures, by_role["body"]]), 1)
        if s.shape
    ]


def _sanitize_roi_name(name: str) -> str:
    """Replace the characters that DICOM forbids in `name`, and truncate it."""
    printable = "".join(
        character if character.isprintable() else " " for character in name.replace("\\", "/")
    )
    return printable.encode()[:_MAX_NAME_BYTES].decode(errors="ignore").strip()
