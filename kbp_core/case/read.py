"""Format detection: the entry point for reading a `Case`."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from kbp_core.case.input_files import list_input_files
from kbp_core.case.openkbp import is_openkbp, read_openkbp
from kbp_core.case.redact import FileNote
from kbp_core.domain.case import Case
from kbp_core.domain.skipped_files import SkipDiagnostic
from kbp_core.errors import InputError

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


def read_case(source: Paths, *, sum_phases: bool = False) -> Case:
    """Read a case in any supported format.

    Parameters
    ----------
    source
        A matRad `.mat` file, an OpenKBP directory, or one or more DICOM or NIfTI files and directories.
    sum_phases
        Whether several DICOM plans, each with its own dose, are the phases of one course.

    Returns
    -------
    Case
        Its images and shapes load on first use.

    Raises
    ------
    InputError
        If a path does not exist, or the files are not exactly one valid case.
    """
    paths = [Path(source)] if isinstance(source, str | os.PathLike) else [Path(path) for path in source]
    for path in paths:
        if not path.exists():
            raise InputError(
                f"{path}: no such file or directory. Give a matRad .mat file, or DICOM or NIfTI files or directories."
            )
    if openkbp_directories := list(filter(is_openkbp, paths)):
        if len(paths) > 1:
            raise InputError(
                f"{openkbp_directories[0]}: an OpenKBP directory is a whole case. Give it alone."
            )
        return read_openkbp(openkbp_directories[0])
    matfiles = [path for path in paths if path.suffix.lower() == ".mat" and path.is_file()]
    if not matfiles:
        return _read_images(paths, sum_phases)
    if len(paths) > 1:
        raise InputError(f"{matfiles[0]}: a matRad file is a whole case. Give it alone.")
    from kbp_core.case.matfile import read_matfile

    return read_matfile(paths[0])


def _read_images(paths: list[Path], sum_phases: bool) -> Case:
    """Read DICOM files, NIfTI files, or DICOM files with further structures from NIfTI files."""
    from kbp_core.case.dicom import read_dicom
    from kbp_core.case.dicom.scan import scan_files

    nifti_files = {
        path: is_explicit
        for path, is_explicit in list_input_files(paths).items()
        if path.name.lower().endswith((".nii", ".nii.gz"))
    }
    if not nifti_files:
        return read_dicom(paths, sum_phases=sum_phases)
    from kbp_core.case.nifti import read_nifti

    # A JSON file holds a label map's names, and is found by its own name.
    paths = [path for path in paths if path not in nifti_files and path.suffix.lower() != ".json"]
    dicom_files = scan_files(paths, [])
    structure_paths = [file.path for file in dicom_files if file.kind in ("RTSTRUCT", "SEG")]
    if not structure_paths and not any(file.kind == "CT" for file in dicom_files):
        reason = "DICOM plans and doses were left out, as no DICOM CT or structure set ties them to the case."
        return _add_skip_note(read_nifti(nifti_files), reason, [file.path for file in dicom_files])
    case = read_dicom(paths, sum_phases=sum_phases, require_structures=False)
    # Masks that merely lie beside DICOM structures may be copies of them, or an earlier version.
    mask_directories = [p for p in paths if not any(path.is_relative_to(p) for path in structure_paths)]
    requested = {
        path: is_explicit
        for path, is_explicit in nifti_files.items()
        if is_explicit or any(map(path.is_relative_to, mask_directories))
    }
    reason = "NIfTI files were left out, as there are DICOM structures. Name them, or their directory, to add them."
    case = _add_skip_note(case, reason, [path for path in nifti_files if path not in requested])
    return read_nifti(requested, case) if requested else case


def _add_skip_note(case: Case, message: str, paths: list[Path]) -> Case:
    diagnostic = SkipDiagnostic("files_excluded", "note", FileNote(message, paths))
    return replace(case, diagnostics=(*case.diagnostics, diagnostic)) if paths else case
