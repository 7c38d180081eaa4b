"""Fluence and dose from control points.

The engine's beams are static. Each half of an interval is assigned to the beam at its nearer control point,
with the leaf motion of that half.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from kbp_core.delivery.fluence import LeafFluenceModel, Sweeps
from kbp_core.domain.delivery import Delivery, DeliveryBeam
from kbp_core.domain.dose import DoseAlgorithm
from kbp_core.domain.fluence import FluenceMap
from kbp_core.domain.machine import Machine
from kbp_core.domain.machine_limits import MachineLimits
from kbp_core.domain.orientation import compute_beam_axes, convert_to_hfs_orientation
from kbp_core.domain.setup import Beams, Setup
from kbp_core.dose.pencil_beam.calibration import compute_weight_per_mu
from kbp_core.dose.registry import create_algorithm
from kbp_core.dose.selection import choose_algorithm
from kbp_core.errors import InputError
from kbp_core.geometry.grid import FloatArray, Image
from kbp_core.progress import Progress, ignore_progress

_MAX_STEP_DEG = 10
_MAX_JAW_MM = 400
_COLUMN_MM = 1.0  # of the reported dose's fluence maps


def create_hfs_beams(
    orientations_deg: Iterable[Sequence[float]],
    position: str,
    isocenter_mm: tuple[float, float, float],
    beamlet_mm: float,
) -> Beams:
    """Create beams whose u and v are the collimator's X and Y, from the machine's (gantry, collimator, couch)."""
    gantry_deg, collimator_deg, couch_deg = zip(
        *(
            convert_to_hfs_orientation(gantry, collimator, couch, position)
            for gantry, collimator, couch in orientations_deg
        ),
        strict=True,
    )
    return Beams(gantry_deg, isocenter_mm, beamlet_mm, collimator_deg, couch_deg)


def create_delivery(
    beams: Sequence[DeliveryBeam], setup: Setup, limits: MachineLimits, machine: Machine, position: str
) -> Delivery:
    """Create the delivery of `beams` on the protocol's machine. Raise `InputError` if `machine` has another energy."""
    delivery = Delivery(
        tuple(beams),
        limits.leaf_edges_mm,
        setup.beams.isocenter_mm,
        setup.prescription.fractions,
        position,
        machine.sad_mm,
        limits.energy_mv or machine.energy_mv,
        machine.sha256,
        limits.leaf_transmission,
        limits.dosimetric_leaf_gap_mm,
        limits.machine_name,
    )
    _check_machine(delivery, machine)
    return delivery


def _check_machine(delivery: Delivery, machine: Machine) -> None:
    if abs(delivery.sad_mm - machine.sad_mm) > 0.01:
        raise InputError(
            f"The plan's source lies {delivery.sad_mm:g} mm from the isocentre, and the beam model's "
            f"{machine.sad_mm:g} mm. Give a machine file with that distance as `machine`."
        )
    if len({delivery.energy_mv, machine.energy_mv} - {None}) > 1:
        raise InputError(
            f"The plan's beams are of {delivery.energy_mv:g} MV, and the beam model's of "
            f"{machine.energy_mv:g} MV. Give a machine file of that energy as `machine`."
        )


def _check_control_points(delivery: Delivery) -> None:
    if max(np.abs(beam.turns_deg).max() for beam in delivery.beams) > _MAX_STEP_DEG:
        raise InputError(
            f"The control points lie over {_MAX_STEP_DEG}° apart, which is too far for a dose calculation."
        )
    if max(np.abs(beam.jaws_mm).max() for beam in delivery.beams) > _MAX_JAW_MM:
        raise InputError(f"A jaw lies over {_MAX_JAW_MM} mm from the axis. Export the plan again.")


def _compute_maps_mu(
    delivery: Delivery, beam: DeliveryBeam, u_edges_mm: FloatArray, v_edges_mm: FloatArray
) -> FloatArray:
    """Return the fluence in MU, (angles, rows, columns), at each of `_list_orientations_deg(beam)`."""
    angles_deg, indices = np.unique(beam.gantry_deg, return_inverse=True)
    leaves_mm, jaws_mm = beam.leaves_mm, beam.jaws_mm
    sweeps = Sweeps(
        np.concatenate([leaves_mm[:-1], leaves_mm[1:]]),
        np.concatenate([(leaves_mm[:-1] + leaves_mm[1:]) / 2] * 2),
        np.tile(np.diff(beam.cumulative_mu) / 2, 2),
        np.r_[indices[:-1], indices[1:]],
        np.concatenate([3 * jaws_mm[:-1] + jaws_mm[1:], jaws_mm[:-1] + 3 * jaws_mm[1:]]) / 4,
    )
    model = LeafFluenceModel(
        u_edges_mm,
        v_edges_mm,
        delivery.leaf_edges_mm,
        delivery.leaf_transmission,
        delivery.dosimetric_leaf_gap_mm,
    )
    return np.maximum(model.compute_maps(sweeps, len(angles_deg)), 0)


def compute_fluence_maps(delivery: Delivery, machine: Machine) -> list[FluenceMap]:
    """Compute the whole-course fluence of each beam at each of its gantry angles, on 1 mm columns."""
    _check_machine(delivery, machine)
    _check_control_points(delivery)
    weight_per_mu, fluence_maps = delivery.fractions * compute_weight_per_mu(machine), []
    for beam in delivery.beams:
        isocenter_mm = np.array(beam.isocenter_mm or delivery.isocenter_mm, float)
        (x1_mm, y1_mm), (x2_mm, y2_mm) = beam.jaws_mm.min(axis=(0, 2)), beam.jaws_mm.max(axis=(0, 2))
        u_mm = np.arange(x1_mm // _COLUMN_MM, x2_mm // _COLUMN_MM + 2) * _COLUMN_MM
        # Rows end at the leaves' sides and, to within a column's width, at the Y jaws.
        v_mm = np.r_[delivery.leaf_edges_mm, (beam.jaws_mm[:, 1].ravel() / _COLUMN_MM).round() * _COLUMN_MM]
        v_mm = np.unique(np.r_[y1_mm, v_mm[(v_mm > y1_mm) & (v_mm < y2_mm)], y2_mm])
        maps_mu = _compute_maps_mu(delivery, beam, u_mm, v_mm)
        for angles_deg, map_mu in zip(_list_orientations_deg(beam), maps_mu, strict=True):
            axes = compute_beam_axes(*angles_deg, delivery.position)
            fluence_maps.append(FluenceMap(axes, isocenter_mm, u_mm, v_mm, weight_per_mu * map_mu.T))
    # The collapsed cone groups maps in order, so a fixed order makes its dose independent of the beams' order.
    return sorted(fluence_maps, key=lambda each: np.arctan2(-each.axes[2, 0], each.axes[2, 1]) % (2 * np.pi))


class DeliveryDoseCalculator:
    """The reported dose of deliveries to the patient of `setup`, whose beams are ignored."""

    def __init__(self, setup: Setup, algorithm: DoseAlgorithm) -> None:
        self._machine, self._calculator = algorithm.machine, algorithm.create_map_calculator(setup)

    def compute_dose(self, delivery: Delivery, progress: Progress = ignore_progress) -> Image:
        """Return the whole-course dose in Gy. Later calls with the same angles and jaws are faster."""
        return self._calculator.compute_dose(compute_fluence_maps(delivery, self._machine), progress)


def _list_orientations_deg(beam: DeliveryBeam) -> list[tuple[float, float, float]]:
    return [(gantry_deg, beam.collimator_deg, beam.couch_deg) for gantry_deg in np.unique(beam.gantry_deg)]


def _compute_beamlet_dose(
    delivery: Delivery, setup: Setup, algorithm: DoseAlgorithm, beamlet_mm: float, progress: Progress
) -> Image:
    """Compute the dose of the fluence's means over matRad's beamlets, which cover the jaws."""
    _check_machine(delivery, algorithm.machine)
    if any(beam.isocenter_mm for beam in delivery.beams):
        raise InputError("Beamlets have one isocentre, and the plan has several. Leave out `beamlet_mm`.")
    reach_mm = np.max([np.abs(beam.jaws_mm).max(axis=(0, 2)) for beam in delivery.beams], axis=0)
    highs = np.rint(reach_mm / beamlet_mm).astype(int)
    u_mm, v_mm = ((np.arange(-high, high + 2) - 0.5) * beamlet_mm for high in highs)
    maps_mu: dict[tuple[float, float, float], FloatArray] = {}
    for beam in delivery.beams:
        for angles_deg, map_mu in zip(
            _list_orientations_deg(beam), _compute_maps_mu(delivery, beam, u_mm, v_mm), strict=True
        ):
            gantry_deg, collimator_deg, couch_deg = convert_to_hfs_orientation(*angles_deg, delivery.position)
            # Half a turn of the collimator reverses both axes, which keeps feet-first plans on matRad's beamlets.
            key, step = (gantry_deg, collimator_deg % 180, couch_deg), -1 if collimator_deg >= 180 else 1
            maps_mu[key] = maps_mu.get(key, 0) + map_mu[::step, ::step].T
    beams = create_hfs_beams(maps_mu, "HFS", delivery.isocenter_mm, beamlet_mm)
    indices = np.indices(2 * highs + 1).reshape(2, -1).T - highs
    influence = algorithm.create_influence(replace(setup, beams=beams), progress, beamlet_indices=indices)
    weights = np.ravel(list(maps_mu.values())) * delivery.fractions * influence.weight_per_mu
    return algorithm.compute_dose(influence, weights)


def delivered_dose(
    delivery: Delivery,
    setup: Setup,
    *,
    machine: Machine | None = None,
    beamlet_mm: float | None = None,
    algorithm: str | None = None,
    progress: Progress = ignore_progress,
) -> Image:
    """Calculate the dose of a delivery from its control points alone.

    Parameters
    ----------
    delivery
        The control points, and the leaves' transmission and dosimetric gap.
    setup
        Supplies the CT, the structures and the dose grid. Its beams are ignored.
    machine
        The beam model; by default the bundled 6 MV model.
    beamlet_mm
        If given, the fluence is averaged over matRad's beamlets of this width, which blurs the leaves' ends.
    algorithm
        The name of a dose algorithm in `kbp_core.dose.registry`; by default chosen for `setup`, as in planning.
    progress
        Called while the beams are traced.

    Returns
    -------
    Image
        The whole-course dose in Gy, on the dose grid.

    Raises
    ------
    InputError
        If control points are over 10° apart, a jaw is over 400 mm off axis, or `machine` does not match the
        plan.
    """
    _check_control_points(delivery)
    dose_algorithm = create_algorithm(algorithm or choose_algorithm(setup), machine)
    if beamlet_mm:
        return _compute_beamlet_dose(delivery, setup, dose_algorithm, beamlet_mm, progress)
    orientations_deg = [angles_deg for beam in delivery.beams for angles_deg in _list_orientations_deg(beam)]
    beams = create_hfs_beams(
        orientations_deg, delivery.position, delivery.isocenter_mm, setup.beams.beamlet_mm
    )
    setup = replace(setup, beams=beams)  # which checks where they enter the patient
    return DeliveryDoseCalculator(setup, dose_algorithm).compute_dose(delivery, progress)
