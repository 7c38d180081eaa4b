"""Removal of file names, which often hold a patient ID, from text that is stored."""

import os
from collections.abc import Iterable
from pathlib import Path

from kbp_core.domain.case import Case


class FileNote(str):
    """A note about files, whose text names none. `format_note_for_terminal` adds their `paths`."""

    paths: tuple[Path, ...]

    def __new__(cls, text: str, paths: Iterable[Path] = ()) -> "FileNote":
        note = super().__new__(cls, text)
        note.paths = tuple(paths)
        return note


def format_note_for_terminal(note: str) -> str:
    """Return the note, followed by the first paths of a `FileNote`."""
    if not isinstance(note, FileNote):
        return note
    return f"{note} ({', '.join(map(str, note.paths[:3]))}{', ...' * (len(note.paths) > 3)})"


def get_case_title(case: Case) -> str:
    """Return the name of a case's matRad file or directory, never that of a DICOM file."""
    path = Path(case.label)
    return (path.parent if case.dicom_files and len(case.files) == 1 else path).name


def redact_file_names(message: str, inputs: Iterable[Path]) -> str:
    """Replace each path below a directory of `inputs` with that directory, which the user named."""
    for directory in inputs:
        if f"{directory}{os.sep}" not in message:
            continue
        paths, visited = [], set()
        for parent, subdirectories, names in os.walk(directory, followlinks=True):
            paths += [str(Path(parent, name)) for name in (*subdirectories, *names)]
            if (real_path := Path(parent).resolve()) in visited:
                subdirectories.clear()
            visited.add(real_path)
        for path in sorted(paths, key=len, reverse=True):
            message = message.replace(path, f"{directory} (an entry in it)")
    return message
