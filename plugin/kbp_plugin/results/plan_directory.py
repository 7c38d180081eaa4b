"""A plan's output directory. While `result.json` exists, the files beside it are from the same run."""

from __future__ import annotations

import json
import logging
import os
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kbp_core.domain.case import Case
from kbp_core.errors import InputError
from kbp_core.files import check_not_open, check_output, create_temporary_directory, move_path
from kbp_plugin.reports import write_text
from kbp_plugin.results.file_names import DICOM_DIRECTORY, PLAN_FILE, REPORT_FILE, RESULT_FILE
from kbp_plugin.results.ownership import is_own_plan_file, is_own_report, is_own_result

if TYPE_CHECKING:
    from kbp_core.planning.plan import Plan

_OWNERSHIP_CHECKS = {PLAN_FILE: is_own_plan_file, REPORT_FILE: is_own_report, RESULT_FILE: is_own_result}
_FILE_MANAGER_FILES = ("Thumbs.db", "desktop.ini")  # like hidden files, left by file managers


def check_plan_directory(
    case: Case,
    directory: Path,
    *,
    deliverable: bool = False,
    force: bool = False,
    inputs: Sequence[Path] = (),
) -> list[Path]:
    """Raise `InputError` if a plan would overwrite or mix with other files. Return an earlier export's files.

    `force` allows a user's files to be overwritten, but never the case's files or other `inputs`.
    """
    from kbp_core.case.matfile.size_check import check_matfile_size

    check_matfile_size(case)
    if directory.is_file():
        raise InputError(f"{directory} is a file. Set `out` to a directory.")
    dicom_directory, exported_files = directory / DICOM_DIRECTORY, []
    if dicom_directory.is_dir():
        from kbp_core.case.dicom.exported import list_exported_files

        exported_files = list_exported_files(dicom_directory)
    input_identities = {_get_file_identity(path) for path in (*case.files, *inputs) if path.exists()}
    for path in (*(directory / name for name in _OWNERSHIP_CHECKS), *exported_files):
        if path.exists() and _get_file_identity(path) in input_identities:
            raise InputError(
                f"{path} is the input, which is never overwritten. Set `out` to another directory."
            )
    for name, is_own_output in _OWNERSHIP_CHECKS.items():
        check_output(directory / name, is_own_output, force=force)
    check_not_open(*exported_files)
    if deliverable and os.path.lexists(dicom_directory):
        foreign_paths = (
            sorted({*dicom_directory.iterdir()} - {*exported_files})
            if dicom_directory.is_dir()
            else [dicom_directory]
        )
        if foreign_paths := [
            path
            for path in foreign_paths
            if not path.name.startswith(".") and path.name not in _FILE_MANAGER_FILES
        ]:
            raise InputError(
                f"{foreign_paths[0]} is not from an earlier export, and {dicom_directory} is to hold this plan alone. "
                "Move it, or set `out` to another directory."
            )
    return exported_files


def write_plan_directory(
    plan: Plan,
    directory: Path,
    extra_keys: Mapping[str, Any],
    *,
    force: bool = False,
    keep_identifiers: bool = False,
) -> dict[str, Any]:
    """Replace the directory's plan, and return the content of `result.json`, which includes `extra_keys`.

    All files are written to a temporary directory first, so that a failure leaves the earlier plan intact.
    """
    from kbp_plugin.reports.plan import render_plan_report
    from kbp_plugin.results.archive import archive_reviewed_result
    from kbp_plugin.results.plan_file import write_plan_file

    patient = plan.patient
    case, in_water, result = patient.case, patient.in_water, plan.as_json()
    check_plan_directory(case, directory, deliverable=bool(plan.delivery), force=force)
    with create_temporary_directory(directory) as temporary_directory:
        result["replaced"] = write_plan_file(
            temporary_directory / PLAN_FILE, plan, keep_identifiers=keep_identifiers
        )
        if plan.delivery:
            from kbp_core.case.dicom.export import export_plan
            from kbp_core.planning.recalculate import serialize_physics

            export_plan(
                temporary_directory / DICOM_DIRECTORY,
                case,
                plan.setup,
                plan.delivery,
                plan.solution.dose,
                in_water=in_water,
                physics=serialize_physics(plan),
            )
            result["dicom"] = {
                "files": sorted(path.name for path in (temporary_directory / DICOM_DIRECTORY).iterdir()),
                # Directories only: a slice's file name often holds the patient's ID.
                "ct": sorted({str(path.absolute().parent) for path in case.dicom_files[1:]}),
                "ct_slices": len(case.dicom_files[1:]),
            }
        if plan.prediction and plan.prediction.bands:
            result |= plan.prediction.serialize_dvh_intervals()
            result["worse_than_predicted"] = plan.prediction.compare_with_dvh_intervals(plan.scorecard.dvhs)
        result |= extra_keys
        write_text(temporary_directory / REPORT_FILE, render_plan_report(plan))
        write_text(temporary_directory / RESULT_FILE, json.dumps(result, indent=2))
        exported_files = check_plan_directory(case, directory, deliverable=bool(plan.delivery), force=force)
        for path in archive_reviewed_result(directory):
            logging.getLogger("kbp_core").warning("The reviewed plan is kept at %s.", path)
        (directory / RESULT_FILE).unlink(missing_ok=True)
        _replace_export(directory / DICOM_DIRECTORY, exported_files, temporary_directory / DICOM_DIRECTORY)
        for name in _OWNERSHIP_CHECKS:
            move_path(temporary_directory / name, directory / name)
    return result


def _replace_export(directory: Path, exported_files: list[Path], new_directory: Path) -> None:
    for path in exported_files:
        path.unlink()
    if exported_files:
        with suppress(OSError):  # a directory with other files is kept
            directory.rmdir()
    if new_directory.exists() and directory.exists():
        for path in sorted(new_directory.iterdir()):
            shutil.move(path, directory)  # a symbolic link may lead to another file system
    elif new_directory.exists():
        move_path(new_directory, directory)


def _get_file_identity(path: Path) -> tuple[int, int]:
    stat = path.stat()
    return stat.st_dev, stat.st_ino
