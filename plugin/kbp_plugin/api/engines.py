"""Dose engines by name, for this process and for a cohort's workers."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kbp_core.errors import InputError
from kbp_core.planning.options import FilePath, PlanOptions

if TYPE_CHECKING:
    from kbp_core.domain.dose import Engine

MEMORY_GB = {"builtin": 2, "matrad": 6}  # for each worker, with a clinical CT
_open_engines = ExitStack()  # closed when the worker exits


@contextmanager
def open_engine(
    engine: "str | Engine",
    *,
    matrad: FilePath | None = None,
    machine: FilePath | None = None,
    algorithm: str | None = None,
) -> Iterator["Engine"]:
    """Open a dose engine, to reuse one Octave session or to use a machine file.

    Parameters
    ----------
    engine
        "builtin", "matrad", or an open engine, which is yielded unchanged and left open.
    matrad
        matRad's directory. By default MATRAD_ROOT, then ~/matRad.
    machine
        A matRad photon machine file, for the built-in engine.
    algorithm
        "pencil-beam" or "collapsed-cone", for the reported dose. By default it is chosen for each case.

    Returns
    -------
    contextlib.AbstractContextManager
        A context manager that yields the engine.

    Raises
    ------
    InputError
        `engine` is unknown, matRad is not found, or `machine` is invalid or given for matRad.
    """
    if not isinstance(engine, str):
        if algorithm and algorithm != getattr(engine, "algorithm_name", None):
            raise InputError(
                f'The open engine does not use `algorithm="{algorithm}"`. Give that to `open_engine`.'
            )
        yield engine
    elif PlanOptions(engine=engine).engine == "builtin":
        from kbp_core.dose.builtin import BuiltinEngine

        yield BuiltinEngine(Path(machine) if machine else None, algorithm=algorithm)
    else:
        from matrad_bridge import MatradEngine

        if machine:
            raise InputError(
                "`machine` is for the built-in engine. matRad uses its own generic photon machine."
            )
        with MatradEngine(Path(matrad) if matrad else None, algorithm=algorithm) as matrad_engine:
            yield matrad_engine


def serialize_engine(
    engine: str, matrad: FilePath | None = None, machine: FilePath | None = None
) -> dict[str, Any]:
    """Return the arguments of `get_worker_engine`, and the digests that identify the engine's results."""
    from kbp_core.hashing import hash_file

    settings = {"engine": engine, "matrad": None, "machine": machine and str(Path(machine).absolute())}
    if engine != "builtin" or machine:
        with open_engine(engine, matrad=matrad, machine=machine):  # validates, without starting Octave
            pass
    if engine == "matrad":
        from matrad_bridge.install import compute_fingerprint, find_matrad, read_matrad_version

        root = find_matrad(Path(matrad) if matrad else None)
        return (
            settings
            | {"matrad": str(root), "matrad_version": read_matrad_version(root)}
            | compute_fingerprint(root)
        )
    return settings | {"machine_sha256": machine and hash_file(Path(machine))}


@cache
def get_worker_engine(
    engine: str, matrad: str | None = None, machine: str | None = None, algorithm: str | None = None
) -> "Engine":
    """Return this process's cached engine, so that its cases share one Octave, which restarts after a crash."""
    return _open_engines.enter_context(
        open_engine(engine, matrad=matrad, machine=machine, algorithm=algorithm)
    )
