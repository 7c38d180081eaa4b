"""Checks of everything that the matRad engine and matRad's window require."""

import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import numpy as np

from kbp_core.domain.case import Structure
from kbp_core.domain.objectives import Objective
from kbp_core.domain.prescription import Prescription
from kbp_core.domain.setup import Beams, Setup
from kbp_core.errors import KbpError, RunError
from kbp_core.geometry.grid import Grid, Image
from kbp_core.geometry.shape import Shape
from matrad_bridge.engine import MatradEngine
from matrad_bridge.install import (
    MissingToolError,
    build_octave_environment,
    find_matlab,
    find_matrad,
    find_octave,
    get_octave_install_hint,
    read_matrad_version,
    read_octave_version,
    require_oct2py,
)

_DOSE_GY = 2.0
WINDOW_CHECK_NAME = "matRad's window"
NOT_TRIED = "Not tried."


@dataclass(frozen=True)
class InstallationCheck:
    """The result of one check. `remedy` is empty if it passed."""

    name: str
    ok: bool
    detail: str
    remedy: str = ""


def run_checks(root: Path | str | None = None) -> list[InstallationCheck]:
    """Check the installation, starting Octave if its prerequisites are present.

    Parameters
    ----------
    root
        matRad's root directory; by default as in `find_matrad`.

    Returns
    -------
    list of InstallationCheck
        The results for "oct2py", "Octave", "MATLAB", "matRad", "optimiser", "plan" and "matRad's window".
    """
    oct2py, octave, matlab, matrad = (
        _run_check("oct2py", _probe_oct2py),
        _run_check("Octave", lambda: f"{read_octave_version()} at {find_octave()}"),
        _run_check("MATLAB", lambda: str(find_matlab())),
        _run_check("matRad", lambda: _describe_matrad(find_matrad(root))),
    )
    if missing_names := [check.name for check in (oct2py, octave, matrad) if not check.ok]:
        remedy = f"Fix {' and '.join(missing_names)} first."
        engine_checks = [InstallationCheck(name, False, NOT_TRIED, remedy) for name in ("optimiser", "plan")]
    else:
        with MatradEngine(root, timeout_s=300, warm_start=False) as engine:
            engine_checks = [
                _run_check("optimiser", lambda: _probe_optimizer(engine)),
                _run_check("plan", lambda: _probe_planning(engine)),
            ]
    if octave.ok:
        window = _run_check(WINDOW_CHECK_NAME, _probe_gui)
    else:
        window = InstallationCheck(WINDOW_CHECK_NAME, False, NOT_TRIED, "Fix Octave first.")
    return [oct2py, octave, matlab, matrad, *engine_checks, window]


def _run_check(name: str, probe: Callable[[], str]) -> InstallationCheck:
    try:
        return InstallationCheck(name, True, probe())
    except MissingToolError as error:
        return InstallationCheck(name, False, error.cause, error.remedy)
    except KbpError as error:
        return InstallationCheck(
            name, False, str(error), "Use Octave 7 or later, and an unchanged copy of matRad 3.1 or 3.2."
        )


def _probe_oct2py() -> str:
    require_oct2py()
    return version("oct2py")


def _describe_matrad(root: Path) -> str:
    return f"{'.'.join(map(str, read_matrad_version(root)))} in {root}"


def _probe_optimizer(engine: MatradEngine) -> str:
    name = engine.about()["optimizer"]
    return "the plugin's own" if name == "matrad-kbp" else name


def _probe_gui() -> str:
    """Look for the image package with a plain Octave process, as the window needs no oct2py."""
    code = "for package = pkg('list', 'image') disp(package{1}.version); end"
    process = subprocess.run(
        [find_octave(), "--norc", "--no-history", "--no-window-system", "--quiet", "--eval", code],
        env=build_octave_environment(),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="replace",
    )
    if not (image_version := process.stdout.strip()):
        raise MissingToolError(
            "Octave lacks its image package. Only matRad's window needs it.",
            f"In this Octave, run: pkg install -forge image. With a new Octave: {get_octave_install_hint()}",
        )
    return f"Octave's image package {image_version}"


def _probe_planning(engine: MatradEngine) -> str:
    """Optimise one beam on a small water cube, and check the target's mean dose."""
    grid = Grid.from_bounds(np.full(3, -50.0), np.full(3, 50.0), 10)
    distance_mm = np.abs(grid.get_points_mm(np.arange(11**3))).max(axis=1).reshape(grid.shape)
    body, target = distance_mm < 45, distance_mm < 15
    setup = Setup(
        ct=Image(grid, np.where(body, 0.0, -1000.0)),
        density_table=((-1000, 0), (0, 1)),
        structures={
            role: Structure(role, Shape.from_mask(grid, m)) for role, m in (("body", body), ("ptv", target))
        },
        targets=("ptv",),
        prescription=Prescription(_DOSE_GY, 1),
        beams=Beams((0.0,), (0.0, 0.0, 0.0), 20),
        grid_mm=10,
        objectives=(Objective("ptv", "SquaredDeviation", 100, _DOSE_GY),),
    )
    solution = engine.optimize(setup)
    mean_gy = solution.dose.values[target].mean()
    detail = f"{mean_gy:.2f} Gy in a test target prescribed {_DOSE_GY:g} Gy"
    if solution.warnings or abs(mean_gy - _DOSE_GY) > 0.02 * _DOSE_GY:
        raise RunError(" ".join([f"{detail}.", *solution.warnings]))
    return detail
