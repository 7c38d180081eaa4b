"""Dialogs that choose an output file."""

from collections.abc import Sequence
from pathlib import Path

from PyQt5.QtWidgets import QFileDialog, QMessageBox, QWidget


def prompt_output_file(parent: QWidget, title: str, name_filter: str, default_name: str) -> Path | None:
    """Return the path to write, or None if the user cancels. An existing file needs a confirmation."""
    dialog = QFileDialog(parent, title, filter=name_filter)
    dialog.setAcceptMode(QFileDialog.AcceptMode.AcceptSave)
    dialog.setDefaultSuffix(Path(default_name).suffix[1:])
    dialog.setOption(QFileDialog.Option.DontConfirmOverwrite)  # some dialogs ask before adding the suffix
    dialog.selectFile(default_name)
    if not dialog.exec():
        return None
    path = Path(dialog.selectedFiles()[0])
    return path if not path.exists() or confirm_overwrite(parent, [path.name]) else None


def confirm_overwrite(parent: QWidget, names: Sequence[str]) -> bool:
    """Ask whether the files `names` may be overwritten."""
    yes, no = QMessageBox.StandardButton.Yes, QMessageBox.StandardButton.No
    question = f"Overwrite {', '.join(names)}? The present content will be lost."
    return QMessageBox.question(parent, "Overwrite", question, yes | no, no) == yes
