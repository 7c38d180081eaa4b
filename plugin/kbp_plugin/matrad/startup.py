"""The lines in Octave's or MATLAB's start-up file that put the plugin's functions on the path."""

import os
import re
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

from kbp_core.errors import InputError
from kbp_core.files import atomic
from matrad_bridge.install import M_FOLDER, MissingToolError, find_matlab, find_octave

BUTTON_DIRECTORY = Path(__file__).resolve().parents[1] / "m"
_FIRST_LINE, _LAST_LINE = "% BEGIN matrad-kbp: written by kbp install-button", "% END matrad-kbp"
_BLOCK = re.compile(rf"{_FIRST_LINE}\r?\n(?:(?!{_FIRST_LINE}).)*?{_LAST_LINE}(\r?\n|\Z)", re.DOTALL)
# A byte order mark and, in a function file, everything up to the end of the signature's line
_HEADER = re.compile(r"\ufeff?((?:[ \t]*(?:[%#].*)?\r?\n)*[ \t]*function\b.*\n)?")


def build_button_command() -> str:
    """Return the Octave or MATLAB command that adds the button without a start-up file."""
    return f"{_build_addpath_call()} setenv('KBP_PYTHON', {_quote_text(sys.executable)}); kbp_button;"


def list_startup_files() -> list[Path]:
    """Return the start-up file of each of Octave and MATLAB that is installed. The files need not exist."""
    matlab_directory = Path.home() / "Documents" / "MATLAB"  # MATLAB's default userpath
    paths = [Path.home() / ".octaverc"] if _is_installed(find_octave) else []
    return paths + [matlab_directory / "startup.m"] * (
        matlab_directory.is_dir() or _is_installed(find_matlab)
    )


def has_startup_block(path: Path) -> bool:
    """Return whether the start-up file `path` sets up this installation of the plugin."""
    block = _BLOCK.search(_read_text(path))
    return bool(block and _build_addpath_call() in block[0] and _quote_text(sys.executable) in block[0])


def write_startup_block(path: Path, matrad_root: Path | None) -> None:
    """Add or replace the plugin's lines in the start-up file `path`, and keep all its other bytes.

    `matrad_root` is where `kbp_button` looks if matRad is not on the path. Variables that are already set win.
    """
    variables = {"KBP_PYTHON": sys.executable} | ({"MATRAD_ROOT": str(matrad_root)} if matrad_root else {})
    lines = [
        _FIRST_LINE,
        f"if exist({_quote_text(BUTTON_DIRECTORY)}, 'dir')",
        f"    {_build_addpath_call()}",
        *(
            f"    if isempty(getenv('{name}')), setenv('{name}', {_quote_text(value)}); end"
            for name, value in variables.items()
        ),
        "end",
        _LAST_LINE,
    ]
    text = _BLOCK.sub("", _read_text(path))
    newline, header = "\r\n" if "\r\n" in text else "\n", _HEADER.match(text)
    # Octave's start-up file is always a script, even if it begins with a function.
    index = header.end() if header and path.suffix == ".m" else int(text.startswith("\ufeff"))
    _replace_text(path, text[:index] + newline.join([*lines, ""]) + text[index:])


def remove_startup_block(path: Path) -> bool:
    """Remove the plugin's lines from the start-up file `path`. Return whether it had them."""
    text, block_count = _BLOCK.subn("", _read_text(path))
    if block_count:
        _replace_text(path, text)
    return bool(block_count)


def _is_installed(find_program: Callable[[], Path]) -> bool:
    try:
        return bool(find_program())
    except MissingToolError:
        return False


def _build_addpath_call() -> str:
    return f"addpath({_quote_text(BUTTON_DIRECTORY)}, {_quote_text(M_FOLDER)});"


def _quote_text(text: str | Path) -> str:
    if re.search(r"[\r\n]", os.fspath(text)):
        raise InputError(f"Invalid path {os.fspath(text)!r}: Octave and MATLAB cannot quote a line break.")
    return "'" + os.fspath(text).replace("'", "''") + "'"


def _read_text(path: Path) -> str:
    return path.read_bytes().decode("utf-8", "surrogateescape") if path.is_file() else ""


def _replace_text(path: Path, text: str) -> None:
    """Write `text` atomically, keeping a symbolic link and the file's permissions."""
    with atomic(target := path.resolve()) as temporary_path:
        temporary_path.write_bytes(text.encode("utf-8", "surrogateescape"))
        if target.exists():
            shutil.copymode(target, temporary_path)
