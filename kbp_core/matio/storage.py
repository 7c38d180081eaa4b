"""Opening and saving of MAT files, with decoding errors translated into `InputError`."""

import hashlib
import struct
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO, cast

from isal import isal_zlib

from kbp_core import limits
from kbp_core.errors import InputError, RunError
from kbp_core.files import atomic
from kbp_core.matio import v5
from kbp_core.matio.values import LazyValue

_DECODE_ERRORS = (
    ValueError,
    LookupError,
    TypeError,
    OSError,
    RuntimeError,
    StopIteration,
    struct.error,
    cast(type[Exception], isal_zlib.error),  # its stub declares an instance
)


@contextmanager
def translate_decode_errors(path: Path) -> Iterator[None]:
    """Translate exceptions from decoding the file at `path` into an `InputError` that names it."""
    try:
        yield
    except limits.LimitError as error:
        limits.check_limit(path, *error.args)
    except _DECODE_ERRORS as error:
        cause = f" ({error})" if isinstance(error, ValueError | OSError) else ""
        raise InputError(f"{path} is damaged{cause}. Copy it again, or save it again.") from error


@contextmanager
def open_variables(path: Path) -> Iterator[dict[str, LazyValue]]:
    """Open a MAT file as a context manager.

    Parameters
    ----------
    path
        A file of version 5, 7 or 7.3.

    Yields
    ------
    dict[str, LazyValue]
        The variables by name, which can be loaded until the context exits.

    Raises
    ------
    InputError
        If the file cannot be opened, is corrupt or has another format.
    """
    with ExitStack() as stack:
        try:
            file = stack.enter_context(path.open("rb"))
        except OSError as error:
            raise InputError(f"{path} cannot be opened: {error.strerror}. Check the path.") from error
        with translate_decode_errors(path):
            version = file.read(128)[124:]
            if version == b"\x00\x01IM":
                variables = v5.read_variables(file)
            elif version == b"\x00\x02IM":
                import h5py

                from kbp_core.matio import v73

                variables = v73.read_variables(stack.enter_context(h5py.File(file)))
            else:
                raise InputError(
                    f"{path} is not a MATLAB file of version 5, 7 or 7.3. "
                    "Save it again in MATLAB or Octave with save('-v7', FILE)."
                )
        yield variables


def has_kbp_header(path: Path) -> bool:
    """Return whether `save_variables` wrote the file, and its checksum holds. Release 0.2.0 wrote no checksum.

    MATLAB and Octave write their own header when they save, but keep ours with `save -append`.
    """
    with path.open("rb") as file:
        header = file.read(116).rstrip()
        return header == v5.HEADER or (header.startswith(v5.HEADER) and header == _compute_header(file))


def _compute_header(file: BinaryIO) -> bytes:
    """Return the header's text, with a checksum of all that follows the header."""
    file.seek(128)
    digest = hashlib.sha256()
    while chunk := file.read(1 << 20):
        digest.update(chunk)
    return v5.HEADER + b", sha256 " + digest.hexdigest()[:32].encode()


def save_variables(path: Path, variables: Mapping[str, Any], *, compression_level: int = 1) -> None:
    """Atomically write a version 7 file, which MATLAB and Octave load.

    Parameters
    ----------
    path
        The output file.
    variables
        The values by name, in the representation of `kbp_core.matio.values`.
    compression_level
        The zlib level.

    Raises
    ------
    InputError
        If a variable exceeds the format's limit of 2 GB.
    RunError
        If `path` cannot be written.
    """
    try:
        with atomic(path) as temporary_path, temporary_path.open("w+b") as output_file:
            v5.write_variables(output_file, variables, compression_level=compression_level)
            header = _compute_header(output_file)
            output_file.seek(0)
            output_file.write(header)
    except OverflowError as error:
        raise InputError(
            f"{path} cannot be written: the variable {error} exceeds the format's limit of 2 GB. "
            "Reduce its resolution, or omit that variable."
        ) from error
    except OSError as error:
        raise RunError(f"{path} cannot be written: {error.strerror}. Choose another path.") from error
