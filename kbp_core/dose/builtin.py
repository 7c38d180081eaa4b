"""The built-in engine: a dose algorithm and a solver for matRad's objectives, without Octave."""

from pathlib import Path
from typing import cast

from kbp_core.domain.dose import PENCIL_BEAM, DoseAlgorithm, DoseInfluence, InfluenceMatrix, Solution
from kbp_core.domain.setup import Setup
from kbp_core.dose.correction import solve_objectives
from kbp_core.dose.machine import read_machine
from kbp_core.dose.registry import check_algorithm_name, create_algorithm
from kbp_core.dose.selection import choose_algorithm
from kbp_core.geometry.grid import FloatArray, Image
from kbp_core.progress import Progress, ignore_progress


class BuiltinEngine:
    """An `Engine` that needs no Octave.

    Parameters
    ----------
    machine
        The path of a matRad photon machine file; by default the bundled 6 MV model.
    algorithm
        The name of a dose algorithm in `kbp_core.dose.registry`; by default chosen for each setup.

    Raises
    ------
    InputError
        If that file is unreadable or invalid, or `algorithm` is unknown.
    """

    name = "builtin"

    def __init__(self, machine: Path | None = None, *, algorithm: str | None = None) -> None:
        check_algorithm_name(algorithm)
        self.algorithm_name = algorithm
        self._machine = None if machine is None else read_machine(machine)

    def select_algorithm(self, setup: Setup) -> DoseAlgorithm:
        """Return the algorithm of the reported dose for `setup`."""
        return create_algorithm(self.algorithm_name or choose_algorithm(setup), self._machine)

    def compute_dose(self, setup: Setup, influence: InfluenceMatrix, fluence: FloatArray) -> Image:
        """Compute the dose to report for `fluence` on the beamlets of `self.influence(setup)`."""
        return self.select_algorithm(setup).compute_dose(cast(DoseInfluence, influence), fluence)

    def influence(self, setup: Setup, progress: Progress = ignore_progress) -> DoseInfluence:
        """Trace the beams of a setup.

        Parameters
        ----------
        setup
            The CT, structures, beams and dose grid.
        progress
            Called after each beam.

        Returns
        -------
        DoseInfluence
            The linear map from fluence to dose. It only approximates the collapsed cone's: see `compute_dose`.

        Raises
        ------
        InputError
            If `setup` is invalid, or exceeds the memory limit.
        """
        return create_algorithm(self.algorithm_name or PENCIL_BEAM, self._machine).create_influence(
            setup, progress
        )

    def optimize(self, setup: Setup, progress: Progress = ignore_progress) -> Solution:
        """Minimise the stock objectives of a setup, for the dose of `select_algorithm(setup)`.

        Parameters
        ----------
        setup
            The CT, structures, beams, dose grid and objectives.
        progress
            Called during tracing and optimisation. It may raise to cancel.

        Returns
        -------
        Solution
            The whole-course fluence and dose.

        Raises
        ------
        InputError
            If `setup` or one of its objectives is invalid, or the memory limit is exceeded.
        """
        algorithm = self.select_algorithm(setup)
        return solve_objectives(
            algorithm, algorithm.create_influence(setup, progress), setup.objectives, progress
        )
