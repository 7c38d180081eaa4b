"""Dose algorithms by name. To add one, write a package with a `DoseAlgorithm` and list it in `ALGORITHMS`."""

from collections.abc import Callable
from pkgutil import resolve_name

from kbp_core.domain.dose import COLLAPSED_CONE, PENCIL_BEAM, DoseAlgorithm
from kbp_core.domain.machine import Machine
from kbp_core.dose.machine import load_bundled_machine
from kbp_core.errors import InputError

# Import paths, so that listing the names loads no Numba kernel. Each class takes a `Machine`.
ALGORITHMS = {
    PENCIL_BEAM: "kbp_core.dose.pencil_beam.algorithm:PencilBeamAlgorithm",
    COLLAPSED_CONE: "kbp_core.dose.collapsed_cone.algorithm:CollapsedConeAlgorithm",
}


def check_algorithm_name(name: str | None) -> None:
    """Raise `InputError` unless `name` is a key of `ALGORITHMS`, or None for the automatic choice."""
    if name is not None and name not in ALGORITHMS:
        raise InputError(f'Invalid `algorithm="{name}"`: expected {" or ".join(map(repr, ALGORITHMS))}.')


def create_algorithm(name: str, machine: Machine | None = None) -> DoseAlgorithm:
    """Create a dose algorithm.

    Parameters
    ----------
    name
        A key of `ALGORITHMS`.
    machine
        The beam model; by default the bundled 6 MV model.

    Returns
    -------
    DoseAlgorithm
        The algorithm, bound to `machine`.

    Raises
    ------
    InputError
        If `name` is unknown.
    """
    check_algorithm_name(name)
    algorithm_class: Callable[[Machine], DoseAlgorithm] = resolve_name(ALGORITHMS[name])
    return algorithm_class(machine or load_bundled_machine())
