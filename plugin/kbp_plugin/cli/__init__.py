"""The `kbp` command. Each command imports what it needs when it runs, so that `--help` is instant."""

import atexit
import errno
import gc
import io
import os
import sys
from typing import Annotated

import typer

from kbp_core import __version__
from kbp_core.errors import OS_ERROR_REMEDY, InputError, RunError
from kbp_plugin import NOTICE
from kbp_plugin.cli import (
    case_commands,
    cohort_commands,
    doctor,
    dose_commands,
    model_commands,
    panel_commands,
    protocol_commands,
    score_commands,
)
from kbp_plugin.cli.option_names import format_parameters_as_flags
from kbp_plugin.cli.options import expand_flag_groups
from kbp_plugin.cli.strict_command import StrictCommand

app = typer.Typer(
    help="Knowledge-based planning for matRad: starting objectives learnt from past plans.",
    epilog=NOTICE,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for module in (
    case_commands,
    score_commands,
    dose_commands,
    protocol_commands,
    model_commands,
    cohort_commands,
    panel_commands,
    doctor,
):
    for command in module.COMMANDS:
        app.command(cls=StrictCommand)(expand_flag_groups(command))

_PATH_ERRNOS = (
    errno.ENOENT,
    errno.EACCES,
    errno.EEXIST,
    errno.ENOTDIR,
    errno.EISDIR,
    errno.EROFS,
    errno.ENAMETOOLONG,
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        typer.echo(f"matrad-kbp {__version__}")
        raise typer.Exit


@app.callback()
def _declare_global_flags(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version and exit.")
    ] = False,
) -> None:
    pass


def main(arguments: list[str] | None = None) -> None:
    """Exit with 0 for success, 1 for a failed run and 2 for bad input."""
    # Numba, SciPy and pydicom create many long-lived objects. Traversing them often, and at exit, takes a second.
    gc.set_threshold(10_000)
    atexit.register(gc.freeze)
    # By default OpenBLAS's threads busy-wait after each product, on the cores that the dose threads need.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(
            encoding="utf-8", errors="replace"
        )  # Windows redirects in cp1252, which lacks "≥"
    try:
        app(arguments, prog_name="kbp")
    except InputError as error:
        _exit_with_error(str(error), 2)
    except RunError as error:
        _exit_with_error(str(error), 1)
    except MemoryError:
        _exit_with_error("Out of memory. Use a larger --beamlet or --grid.", 1)
    except OSError as error:
        _exit_with_error(f"{error}. {OS_ERROR_REMEDY}", 2 if error.errno in _PATH_ERRNOS else 1)


def _exit_with_error(message: str, exit_code: int) -> None:
    typer.echo(f"kbp: {format_parameters_as_flags(message)}", err=True)
    sys.exit(exit_code)
