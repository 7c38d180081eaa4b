"""The cases of a cohort: the entries of a directory, or the rows of a manifest."""

import os
from collections import Counter
from pathlib import Path

from kbp_core.errors import InputError
from kbp_core.hashing import list_files
from kbp_core.runner.entry import Entry, check_case_count, get_case_name
from kbp_core.runner.manifest import read_manifest
from kbp_core.runner.task import STATE_DIRECTORY

_LOG_SUFFIXES = (".log", ".txt", ".out", ".err")
_SYSTEM_DIRECTORIES = {"__MACOSX", "$RECYCLE.BIN", "System Volume Information", "lost+found", "@eaDir"}


def read_cohort(source: str | os.PathLike[str], *, out: Path | None = None) -> list[Entry]:
    """List the cases of a cohort. Hidden entries and the runner's output directories are skipped.

    Parameters
    ----------
    source
        A directory of .mat files and subdirectories, or a CSV manifest.
    out
        This run's output directory, which need not exist. It is never listed as a case.

    Returns
    -------
    list[Entry]
        A directory's entries sorted by name, or a manifest's in row order.

    Raises
    ------
    InputError
        If `source` is invalid or empty, or `out` is `source` or inside a case.
    """
    path = Path(source).absolute()
    if path.is_dir():
        entries = list_directory_entries(path)
    elif path.is_file() and path.suffix.lower() in (".csv", ".tsv", ".txt"):
        entries = read_manifest(path)
    else:
        cause = "not a cohort" if path.exists() else "no such directory or file"
        raise InputError(f"{source}: {cause}. Use a directory of cases, or a manifest saved as .csv.")
    if out:
        entries = _exclude_output_directory(out, path, entries)
    if not entries:
        raise InputError(
            f"{source} holds no cases. A cohort has a .mat file, a subdirectory or a manifest row for each."
        )
    return entries


def list_directory_entries(directory: Path) -> list[Entry]:
    """Return an entry for each .mat file and case subdirectory of `directory`, sorted by name."""
    paths = sorted(filter(_is_case, directory.iterdir()))
    check_case_count(directory, len(paths))
    counts = Counter(map(get_case_name, paths))
    return [Entry(get_case_name(p) if counts[get_case_name(p)] == 1 else p.name, (p,)) for p in paths]


def _exclude_output_directory(out: Path, cohort: Path, entries: list[Entry]) -> list[Entry]:
    """Drop a subdirectory that only exists to contain `out`. Reject an `out` that is the cohort or in a case."""
    resolved_out = out.resolve()
    if resolved_out == cohort.resolve():
        raise InputError(
            f"{out} is the cohort itself. Set `out` to another directory, such as {out / 'results'}."
        )
    ancestors = {p for e in entries for p in e.paths if resolved_out.is_relative_to(os.path.realpath(p))}
    for ancestor in ancestors:
        if cohort.is_file() or any(
            file.suffix not in _LOG_SUFFIXES
            for file in list_files(ancestor, hidden=False)
            if not ((out / STATE_DIRECTORY).is_dir() and file.resolve().is_relative_to(resolved_out))
        ):
            raise InputError(
                f"{out} is within the case {ancestor}, which is never changed. Set `out` to a new directory."
            )
    return [entry for entry in entries if entry.paths[0] not in ancestors]


def _is_case(path: Path) -> bool:
    if path.name.startswith(".") or path.name in _SYSTEM_DIRECTORIES:
        return False
    if path.is_dir():
        return not _contains_only_outputs(path)
    return path.suffix.lower() == ".mat" or not path.exists()  # a broken link is reported as a failed case


def _contains_only_outputs(directory: Path) -> bool:
    try:
        if (directory / STATE_DIRECTORY).is_dir():
            return True
        children = [path for path in directory.iterdir() if not path.name.startswith(".")]
        return bool(children) and all(
            p.is_dir() and not p.is_symlink() and _contains_only_outputs(p) for p in children
        )
    except OSError:  # treat it as a case, whose task then reports the error
        return False
