"""Dose and optimisation by the user's own, unmodified matRad."""

import hashlib
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from kbp_core.case.matfile.build import build_setup_cst, build_setup_ct, build_setup_mask, build_setup_pln
from kbp_core.case.matfile.cubes import CubeLayout
from kbp_core.diagnostics import Diagnostic
from kbp_core.domain.dose import PENCIL_BEAM, DoseAlgorithm, DoseInfluence, InfluenceMatrix, Solution
from kbp_core.domain.machine import Machine
from kbp_core.domain.materials import compute_union_mask
from kbp_core.domain.setup import Setup
from kbp_core.dose.correction import solve_objectives
from kbp_core.dose.machine import read_machine
from kbp_core.dose.registry import check_algorithm_name, create_algorithm
from kbp_core.dose.selection import choose_algorithm
from kbp_core.errors import InputError, RunError
from kbp_core.geometry.grid import FloatArray, Grid, Image, IntArray
from kbp_core.matio.values import get_array, get_fields, get_items, get_numbers, get_text
from kbp_core.progress import Progress, ignore_progress
from matrad_bridge import memory
from matrad_bridge.install import find_matrad, find_octave, require_oct2py
from matrad_bridge.session import OctaveSession


@dataclass(frozen=True, eq=False)
class MatradInfluence:
    """An `InfluenceMatrix` of matRad's `dij.physicalDose`. It stays valid after the engine is closed."""

    grid: Grid
    matrix: Any  # sparse float32 (voxels, beamlets), with the voxels in matRad's order

    @property
    def beamlet_count(self) -> int:
        return self.matrix.shape[1]

    def rows(self, voxels: IntArray) -> FloatArray:
        k, j, i = np.unravel_index(voxels, self.grid.shape)
        _, rows, columns = self.grid.shape
        return self.matrix[j + rows * (i + columns * k)].toarray()

    def dose(self, fluence: FloatArray) -> Image:
        return _convert_to_image(self.grid, self.matrix @ np.asarray(fluence, np.float32))


class MatradEngine:
    """An `Engine` that drives matRad under Octave. Use it in a `with` block, or `close` it.

    Octave starts on first use, and again after a timeout or cancellation. The last dose influence is reused
    while only the objectives change.

    Parameters
    ----------
    root
        matRad's directory; by default MATRAD_ROOT, then ~/matRad.
    timeout_s
        The time limit of each call to Octave, or None for no limit.
    sampling
        Whether `optimize` samples the beamlets' tails at random, as matRad does by default.
    warm_start
        Whether `optimize` starts from the built-in engine's solution. Use False for an independent check of it.
    algorithm
        The name of the reported dose's algorithm; by default chosen for each setup. matRad always optimises on
        its own pencil beam, whose dose is reported only for "pencil-beam".

    Raises
    ------
    MissingToolError
        If oct2py, Octave or matRad is not installed.
    """

    name = "matrad"

    def __init__(
        self,
        root: Path | str | None = None,
        *,
        timeout_s: float | None = 7200,
        sampling: bool = True,
        warm_start: bool = True,
        algorithm: str | None = None,
    ) -> None:
        check_algorithm_name(algorithm)
        self.algorithm_name = algorithm
        require_oct2py()
        find_octave()
        self.root = find_matrad(root)
        self.timeout_s = timeout_s
        self.sampling, self.warm_start = sampling, warm_start
        self._session: OctaveSession | None = None
        self._versions: dict[str, str] = {}
        self._geometry_hash = b""
        self._beamlets_mm: tuple[FloatArray, ...] = ()
        self._dij_sampling: bool | None = None  # None if the session holds no dij for these beams

    def __enter__(self) -> "MatradEngine":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        if self._session:
            self._session.close()

    def session(self, progress: Progress = ignore_progress) -> OctaveSession:
        """Return the session, starting it if necessary, with matRad and an optimiser on its path."""
        if not (self._session and self._session.is_open):
            self._session, self._geometry_hash = OctaveSession(timeout_s=self.timeout_s), b""
            try:
                versions = self._session.call(
                    "kbp_start", str(self.root), stage="Starting matRad", progress=progress
                )
            except RunError:
                self.close()
                raise
            self._versions = {name: get_text(value) for name, value in get_fields(versions).items()}
        return self._session

    def about(self) -> dict[str, str]:
        """Return the versions of "octave" and "matrad", and the "optimizer": "IPOPT", "fmincon" or "matrad-kbp"."""
        self.session()
        return dict(self._versions)

    @cached_property
    def _machine(self) -> Machine:
        """matRad's generic photon machine, which gives the beamlet weights their meaning."""
        return read_machine(self.root / "matRad" / "basedata" / "photons_Generic.mat")

    def select_algorithm(self, setup: Setup) -> DoseAlgorithm:
        """Return the algorithm of the reported dose for `setup`, on matRad's machine."""
        return create_algorithm(self.algorithm_name or choose_algorithm(setup), self._machine)

    def compute_dose(self, setup: Setup, influence: InfluenceMatrix, fluence: FloatArray) -> Image:
        """Compute the dose to report for `fluence` on the beamlets of `self.influence(setup)`."""
        return self._recalculate_dose(setup, fluence, influence.dose(fluence))

    def _recalculate_dose(self, setup: Setup, fluence: FloatArray, matrad_dose: Image) -> Image:
        """Return the selected algorithm's dose for matRad's `fluence`. For the pencil beam it is `matrad_dose`."""
        algorithm = self.select_algorithm(setup)
        if algorithm.name == PENCIL_BEAM:
            return matrad_dose
        if not self._has_matrad_beamlets(influence := algorithm.create_influence(setup)):
            raise RunError("This matRad lays out its beamlets in an unknown way. Use matRad 3.2.")
        return algorithm.compute_dose(influence, fluence)

    def steering(self, setup: Setup, progress: Progress = ignore_progress) -> tuple[FloatArray, ...]:
        """Return each beam's beamlet centres (n, 2), in the fluence's order.

        They are (x, z) in mm of matRad's beam's-eye view, in the isocentre's plane.
        """
        if not setup.beams.is_matrad_layout:
            raise InputError(
                'matRad plans coplanar beams without a collimator angle. Use `engine="builtin"`.'
            )
        session, geometry_hash = self.session(progress), _hash_geometry(setup)
        if geometry_hash != self._geometry_hash:
            self._geometry_hash, self._dij_sampling = b"", None
            memory.check_ct_memory(setup)
            variables = build_setup_ct(setup), build_setup_cst(setup), build_setup_pln(setup)
            beams = session.call(
                "kbp_generate_stf", *variables, stage="Laying out beamlets", progress=progress
            )
            self._geometry_hash, self._beamlets_mm = (
                geometry_hash,
                tuple(get_array(beam).astype(float) for beam in get_items(beams)),
            )
        return self._beamlets_mm

    def influence(self, setup: Setup, progress: Progress = ignore_progress) -> MatradInfluence:
        """Calculate the dose of each beamlet, without sampling."""
        from scipy.sparse import csc_array

        session = self._ensure_dij(setup, progress, sampling=False)
        counts = get_numbers(
            session.call("kbp_export_dij", stage="Fetching the dose influence", progress=progress)
        )
        files = session.directory / "rows.bin", session.directory / "values.bin"
        rows, values = np.fromfile(files[0], np.int32), np.fromfile(files[1], np.float32)
        for file in files:
            file.unlink()
        if not len(rows) == len(values) == counts.sum():
            raise RunError(
                f"The dose influence did not fit in {session.directory}. Free some space, or set TMPDIR."
            )
        starts = np.r_[0, np.cumsum(counts)].astype(np.int32 if len(rows) < 2**31 else np.int64)
        grid = setup.dose_grid
        return MatradInfluence(
            grid, csc_array((values, rows, starts), (np.prod(grid.shape), len(counts))).tocsr()
        )

    def optimize(self, setup: Setup, progress: Progress = ignore_progress) -> Solution:
        """Minimise the setup's objectives with `matRad_fluenceOptimization`. The dose is `select_algorithm`'s."""
        cst, pln = build_setup_cst(setup), build_setup_pln(setup)
        fractions = setup.prescription.fractions
        start_fluence = self._solve_builtin(setup, progress) if self.warm_start else None
        start = [] if start_fluence is None else [start_fluence / fractions]
        session = self._ensure_dij(setup, progress, sampling=self.sampling)
        result = get_fields(
            session.call("kbp_optimize", cst, pln, *start, stage="Optimising", progress=progress)
        )
        dose_gy = get_numbers(result["dose"]) * fractions
        if not (np.isfinite(dose_gy).all() and dose_gy.any()):
            raise RunError(
                "matRad's plan gives no dose. Check that the target lies within the body and the CT."
            )
        failure_message = get_text(result["failure_message"])
        message = f"matRad's optimisation may not have reached the best plan: {failure_message}"
        fluence = get_numbers(result["w"]) * fractions
        return Solution(
            fluence,
            self._recalculate_dose(setup, fluence, _convert_to_image(setup.dose_grid, dose_gy)),
            float(get_numbers(result["value"])[0]),
            (Diagnostic("matrad_not_converged", "review", message),) if failure_message else (),
        )

    def _solve_builtin(self, setup: Setup, progress: Progress) -> FloatArray | None:
        """Minimise the objectives on the built-in pencil beam. Return None if its beamlets are not matRad's."""
        algorithm = create_algorithm(PENCIL_BEAM, self._machine)
        influence = algorithm.create_influence(setup, progress)
        if not self._has_matrad_beamlets(influence, progress):
            return None
        return np.asarray(solve_objectives(algorithm, influence, setup.objectives, progress).fluence, float)

    def _has_matrad_beamlets(self, influence: DoseInfluence, progress: Progress = ignore_progress) -> bool:
        matrad_mm = np.concatenate(self.steering(influence.setup, progress))
        positions_mm = influence.beamlet_positions_mm
        return positions_mm.shape == matrad_mm.shape and np.allclose(positions_mm, matrad_mm, atol=1e-3)

    def _ensure_dij(self, setup: Setup, progress: Progress, *, sampling: bool) -> OctaveSession:
        """Return the session, once it holds the dose influence for `setup` and `sampling`."""
        counts = [len(beam) for beam in self.steering(setup, progress)]
        session = self.session(progress)
        if self._dij_sampling != sampling:
            self._dij_sampling = None
            session.call("kbp_clear_dij")
            memory.check_dij_memory(setup, counts, sampling=sampling)
            axes = session.call(
                "kbp_calc_dij",
                sampling,
                stage="Calculating dose",
                progress=progress,
                parse_progress=_parse_beam_progress,
            )
            for matrad_axis_mm, axis_mm in zip(
                map(get_numbers, get_items(axes)), setup.dose_grid.axes_mm, strict=True
            ):
                if matrad_axis_mm.shape != axis_mm.shape or not np.allclose(
                    matrad_axis_mm, axis_mm, rtol=0, atol=1e-6
                ):
                    raise RunError("This matRad lays out its dose grid in an unknown way. Use matRad 3.2.")
            self._dij_sampling = sampling
        return session


def _parse_beam_progress(line: str) -> float | None:
    """Return the completed fraction of the beams, if `line` of matRad's log states it."""
    match = re.search(r"Beam (\d+) of (\d+)", line)
    return (int(match[1]) - 1) / int(match[2]) if match else None


def _convert_to_image(grid: Grid, column: FloatArray) -> Image:
    cubes = CubeLayout(grid.axes_mm)
    return Image(
        grid,
        cubes.to_patient_order(column.reshape(cubes.cube_shape, order="F")).astype(np.float32, order="C"),
    )


def _hash_geometry(setup: Setup) -> bytes:
    """Hash everything that the steering and the dose influence depend on."""
    digest = hashlib.sha256(repr((setup.beams, setup.grid_mm, setup.density_table)).encode())
    optimized_targets = [role for role in setup.targets if any(o.role == role for o in setup.objectives)]
    masks = (
        compute_union_mask(setup.dose_structures, setup.ct.grid),
        build_setup_mask(setup, optimized_targets or setup.targets),
    )
    for values in (*setup.ct.grid.axes_mm, setup.compute_density(), *masks):
        digest.update(np.ascontiguousarray(values).data)
    return digest.digest()
