"""Discovery of the user's Octave and matRad installations."""

import os
import re
import shutil
import subprocess
import sys
from glob import glob
from importlib.util import find_spec
from pathlib import Path

from kbp_core.errors import InputError
from kbp_core.hashing import hash_file, hash_json, list_files

M_FOLDER = Path(__file__).resolve().parent / "m"
"""Contains `kbp_ensure_optimizer.m`, for scripts and GUIs that run matRad themselves."""
_MACHINE_FILE_NAME = "photons_Generic.mat"
_OCTAVE_INSTALL_COMMANDS = {  # by package manager
    "apt-get": "sudo apt-get install octave octave-image",
    "dnf": "sudo dnf install octave octave-image",
    "zypper": "sudo zypper install octave octave-forge-image",
    "pacman": "sudo pacman -S octave; then, in Octave: pkg install -forge image",
    "brew": "brew install octave; then, in Octave: pkg install -forge image",
}


class MissingToolError(InputError):
    """A required tool is missing or unsupported."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(cause, remedy)
        self.cause, self.remedy = cause, remedy

    def __str__(self) -> str:
        return f"{self.cause} {self.remedy}"


def require_oct2py() -> None:
    """Raise `MissingToolError` unless oct2py and psutil are installed."""
    # Importing oct2py would start an Octave process, so only look for it.
    if missing := [name for name in ("oct2py", "psutil") if find_spec(name) is None]:
        raise MissingToolError(
            f"{missing[0]} is not installed.", "In the matrad-kbp directory, run: pip install -e '.[matrad]'"
        )


def find_octave() -> Path:
    """Return the path of OCTAVE_EXECUTABLE, or else of Octave on the PATH. Raise `MissingToolError` if none."""
    configured = os.environ.get("OCTAVE_EXECUTABLE")
    if (
        executable := shutil.which(configured)
        if configured
        else shutil.which("octave") or shutil.which("octave-cli")
    ):
        return Path(executable).absolute()
    raise MissingToolError(
        f"OCTAVE_EXECUTABLE is {configured}, which is not executable."
        if configured
        else "Octave is not on the PATH.",
        f"Install it ({get_octave_install_hint()}), or set OCTAVE_EXECUTABLE to its program.",
    )


def get_octave_install_hint() -> str:
    """Return how to install Octave and its image package on this operating system."""
    if sys.platform == "win32":
        return "the installer from https://octave.org/download, which includes the image package"
    for program, command in _OCTAVE_INSTALL_COMMANDS.items():
        if shutil.which(program):
            return command
    return "see https://octave.org/download; then, in Octave: pkg install -forge image"


def find_matlab() -> Path:
    """Return the path of MATLAB, on the PATH or in its default directory. Raise `MissingToolError` if none."""
    if executable := shutil.which("matlab"):
        return Path(executable).absolute()
    pattern = {
        "win32": Path(os.environ.get("PROGRAMFILES", ""), "MATLAB", "R*", "bin", "matlab.exe"),
        "darwin": Path("/Applications/MATLAB_R*.app/bin/matlab"),
    }.get(sys.platform, Path("/usr/local/MATLAB/R*/bin/matlab"))
    if paths := glob(str(pattern)):  # noqa: PTH207 (the pattern is absolute)
        return Path(max(paths))
    raise MissingToolError("MATLAB was not found.", "If you have it, add its bin directory to the PATH.")


def build_octave_environment() -> dict[str, str]:
    """Build the environment variables with which to run `find_octave()`.

    conda's Octave finds its functions only through OCTAVE_HOME, which activating its environment sets. Any
    other Octave that inherits this value starts conda's executable instead of its own.
    """
    environment, prefix = dict(os.environ), find_octave().resolve().parent.parent
    if (prefix / "conda-meta").is_dir():
        environment["OCTAVE_HOME"] = str(prefix)
    elif (home := environment.get("OCTAVE_HOME")) and Path(home, "conda-meta").is_dir():
        del environment["OCTAVE_HOME"]
    return environment


def read_octave_version() -> str:
    """Return Octave's version, such as "7.3.0", from `--version`, which is faster than starting a session."""
    octave = find_octave()
    process = subprocess.run(
        [octave, "--version"], env=build_octave_environment(), stdin=subprocess.DEVNULL, capture_output=True
    )
    if match := re.search(rb"GNU Octave.* version (\S+)", process.stdout):
        return match[1].decode()
    raise MissingToolError(
        f"{octave} does not answer as GNU Octave.", "Set OCTAVE_EXECUTABLE to Octave's program."
    )


def find_matrad(root: Path | str | None = None) -> Path:
    """Locate matRad.

    Parameters
    ----------
    root
        Its root directory; by default MATRAD_ROOT, or else ~/matRad.

    Returns
    -------
    Path
        The resolved root directory.

    Raises
    ------
    MissingToolError
        If the directory holds no matRad of version 3.1 or later.
    """
    directory = Path(root or os.environ.get("MATRAD_ROOT") or "~/matRad").expanduser().resolve()
    remedy = (
        "Get matRad 3.1 or later from https://github.com/e0404/matRad, "
        "and give the directory that contains matRad_rc.m as `matrad` or MATRAD_ROOT."
    )
    if not any((directory / name).is_file() for name in ("matRad_rc.m", "matRad_fluenceOptimization.m")):
        raise MissingToolError(f"There is no matRad in {directory}.", remedy)
    version = read_matrad_version(directory)
    if version < (3, 1):
        name = ".".join(map(str, version)) or "2.x or older"
        raise MissingToolError(
            f"The matRad in {directory} is version {name}, whose API is not supported.", remedy
        )
    return directory


def read_matrad_version(root: Path) -> tuple[int, ...]:
    """Read matRad's (major, minor, patch) version. Return () for the directory layout of matRad 2."""
    file = root / "matRad" / "matRad_version.m"
    source = file.read_text("latin-1") if file.is_file() else ""
    return tuple(map(int, re.findall(r"\.(?:major|minor|patch)\s*=\s*(\d+)", source)[:3]))


def compute_fingerprint(root: Path) -> dict[str, str]:
    """Identify everything in the installation that can change a dose.

    matRad's files are hashed, since its version number does not change with commits between releases.
    """
    files = (
        path for path in list_files(root / "matRad") if path.suffix == ".m" or path.name == _MACHINE_FILE_NAME
    )
    return {
        "octave_version": read_octave_version(),
        "matrad_sha256": hash_json(list(map(hash_file, files))),
    }
