"""The set-up commands: `kbp doctor` and `kbp install-button`."""

from __future__ import annotations

import platform
from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kbp_core import __version__
from kbp_core.errors import InputError
from kbp_core.planning.options import PlanOptions
from kbp_plugin.cli.options import JsonFlag, select_plan_flags
from kbp_plugin.cli.terminal import print_blocks, print_json, print_list, report_progress
from kbp_plugin.reports.table import Table

if TYPE_CHECKING:
    from matrad_bridge.doctor import InstallationCheck


class Job(StrEnum):
    """What a user may need the installation for."""

    PLAN = "plan"
    PANEL = "panel"
    BUTTON = "button"
    ENGINE = "engine"


_JOB_TITLES = {
    Job.PLAN: "Predict, plan and train",
    Job.PANEL: "The panel (kbp gui)",
    Job.BUTTON: "The button in matRad",
    Job.ENGINE: "--engine matrad",
}


def doctor(
    *,
    job: Annotated[Job | None, typer.Option(help="Exit with 0 only if this job is ready.")] = None,
    options: Annotated[PlanOptions, select_plan_flags("matrad")],
    json: JsonFlag = False,
) -> None:
    """Check which jobs the installation is ready for, and say how to fix the others."""
    from kbp_plugin.matrad.startup import build_button_command, has_startup_block, list_startup_files
    from matrad_bridge.doctor import NOT_TRIED

    checks = {check.name: check for check in _run_checks(options)}
    failures = {
        listed_job: [checks[name] for name in names if not checks[name].ok]
        for listed_job, names in _list_requirements(checks).items()
    }
    startup_files = [str(path) for path in list_startup_files() if has_startup_block(path)]
    if json:
        print_json(
            {
                "checks": [
                    {"name": c.name, "ok": c.ok, "detail": c.detail, "remedy": c.remedy}
                    for c in checks.values()
                ],
                "jobs": [
                    {"name": str(name), "ok": not failed, "failed_checks": [check.name for check in failed]}
                    for name, failed in failures.items()
                ],
                "button_line": build_button_command(),
                "startup_files": startup_files,
            }
        )
    else:
        rows = [(_JOB_TITLES[name], "not ready" if failed else "ready") for name, failed in failures.items()]
        print_blocks(
            Table("Jobs", ("Job", "State"), rows),
            Table("Found", ("Part", "Detail"), [(c.name, c.detail) for c in checks.values() if c.ok]),
        )
        for name, failed in failures.items():
            print_list(
                f"To fix, only if you need it: {_JOB_TITLES[name]}",
                (f"{c.detail} {c.remedy}" for c in failed if c.detail != NOT_TRIED),
            )
        if not failures[Job.BUTTON]:
            first_step = "" if startup_files else "run kbp install-button once. Then "
            print_blocks(f"\nFor the button, {first_step}start MATLAB or Octave and type: kbp_button")
    # Without --job, one working way to matRad suffices.
    has_failed = (
        failures[job] if job else failures[Job.PLAN] or (failures[Job.BUTTON] and failures[Job.ENGINE])
    )
    raise typer.Exit(1 if has_failed else 0)


def _run_checks(options: PlanOptions) -> list[InstallationCheck]:
    from kbp_plugin.api import cases, plans
    from kbp_plugin.gui import QT_REMEDY, check_qt
    from matrad_bridge.doctor import InstallationCheck, run_checks

    with report_progress() as progress:
        progress("Checking the built-in engine", None)
        plan = plans.plan(cases.predict(cases.sample_case()), beamlet_mm=15, grid_mm=6)
        mean_gy, expected_gy = plan.scorecard.metrics["ptv"]["mean_gy"], plan.setup.prescription.dose_gy
        is_dose_correct = bool(abs(mean_gy / expected_gy - 1) < 0.05)
        detail = f"{mean_gy:.1f} Gy in the sample's target, which is prescribed {expected_gy:g} Gy"
        remedy = "" if is_dose_correct else "Install matrad-kbp again, in a new environment."
        progress("Checking matRad", None)
        qt_error = check_qt()
        return [
            InstallationCheck("matrad-kbp", True, f"{__version__}, on Python {platform.python_version()}"),
            InstallationCheck("built-in engine", is_dose_correct, detail, remedy),
            *run_checks(Path(options.matrad) if options.matrad else None),
            InstallationCheck(
                "panel", not qt_error, qt_error or "PyQt5 is installed", qt_error and QT_REMEDY
            ),
        ]


def _list_requirements(checks: dict[str, InstallationCheck]) -> dict[Job, tuple[str, ...]]:
    """Return the names of the checks that each job needs. With MATLAB, the button needs no Octave."""
    from matrad_bridge.doctor import WINDOW_CHECK_NAME

    host_names: tuple[str, ...] = ("MATLAB",)
    if not checks["MATLAB"].ok:
        host_names = (WINDOW_CHECK_NAME,) if checks["Octave"].ok else ("MATLAB", "Octave")
    return {
        Job.PLAN: ("built-in engine",),
        Job.PANEL: ("built-in engine", "panel"),
        Job.BUTTON: ("built-in engine", "panel", "matRad", *host_names),
        Job.ENGINE: ("oct2py", "Octave", "matRad", "optimiser", "plan"),
    }


def install_button(
    *,
    file: Annotated[
        Path | None, typer.Option(metavar="PATH", help="Another start-up file than the default ones.")
    ] = None,
    remove: Annotated[bool, typer.Option("--remove", help="Remove the plugin's lines again.")] = False,
    options: Annotated[PlanOptions, select_plan_flags("matrad")],
) -> None:
    """Add the plugin to MATLAB's and Octave's start-up files, so that kbp_button and kbp_plan are found."""
    from kbp_plugin.matrad.startup import list_startup_files, remove_startup_block, write_startup_block
    from matrad_bridge.install import MissingToolError, find_matrad

    if file and (file.is_dir() or not (file.suffix == ".m" or file.name.endswith("octaverc"))):
        raise InputError(f"Invalid --file {file}: expected a file such as startup.m or .octaverc.")
    if not (paths := [file] if file else list_startup_files()):
        raise InputError(
            "Neither MATLAB nor Octave was found. Give --file with the startup.m in the directory that "
            "MATLAB's command userpath prints."
        )
    if remove:
        lines = [f"Removed the plugin's lines from {path}." for path in paths if remove_startup_block(path)]
        return print_blocks(*lines or ["No start-up file has the plugin's lines."])
    matrad_root = None
    with suppress(*() if options.matrad else (MissingToolError,)):  # matRad may be on MATLAB's own path
        matrad_root = find_matrad(Path(options.matrad) if options.matrad else None)
    for path in paths:
        write_startup_block(path, matrad_root)
        print_blocks(f"Wrote the plugin's lines to {path}.")
    print_blocks(f"Restart MATLAB or Octave, {'' if matrad_root else 'run matRad_rc, '}and type: kbp_button")


COMMANDS = (doctor, install_button)
