"""The check of a `report` argument, before any work."""

from collections.abc import Sequence
from pathlib import Path

from kbp_core.errors import InputError
from kbp_core.files import check_output
from kbp_core.planning.options import FilePath
from kbp_plugin.results.ownership import is_own_report


def check_report(report: FilePath | None, *, force: bool, inputs: Sequence[Path] = ()) -> None:
    """Raise `InputError` unless `report` is None, or an HTML file that may be written."""
    if not report:
        return
    if Path(report).suffix.lower() != ".html" or Path(report).is_dir():
        raise InputError(f"{report}: set `report` to the name of an .html file to write.")
    check_output(Path(report), is_own_report, force=force, inputs=inputs)
