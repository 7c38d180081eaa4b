"""The gantry, collimator and couch angles of a deliverable plan, and the gantry's clearance."""

from dataclasses import dataclass
from itertools import groupby

import numpy as np

from kbp_core.delivery.arcs import compute_control_points_deg
from kbp_core.delivery.fields import sample_surface_mm
from kbp_core.diagnostics import Diagnostic
from kbp_core.domain.arc_angles import GANTRY_LIMIT_DEG, MIN_SPAN_DEG
from kbp_core.domain.case import Arc
from kbp_core.domain.machine_limits import MachineLimits
from kbp_core.domain.orientation import compute_beam_axes
from kbp_core.domain.position import get_hfs_transform
from kbp_core.domain.setup import Setup
from kbp_core.errors import InputError
from kbp_core.geometry.grid import FloatArray, Mask
from kbp_core.planning.options import PlanOptions
from kbp_core.planning.plan import Plan
from kbp_core.protocols.entries import Clearance

DEFAULT_ARC_COUNT = 2
DEFAULT_ARC_COLLIMATOR_DEG = 30.0
FULL_ARC = Arc(360 - GANTRY_LIMIT_DEG, GANTRY_LIMIT_DEG)
# For a protocol that states none.
TYPICAL_CLEARANCE = Clearance(
    gantry_mm=400, head_width_mm=700, couch_width_mm=530, couch_depth_mm=50, margin_mm=30
)
_LONGITUDINAL_MM = np.arange(-1000.0, 1001, 10)  # patient and couch continue beyond the CT
_OUTLINE_POINTS = 48


@dataclass(frozen=True, eq=False)
class DeliveryAngles:
    """For each arc, or for all static beams, the machine's (gantry, collimator, couch) angles, (fields, 3)."""

    orientations_deg: list[FloatArray]
    diagnostics: list[Diagnostic]


def choose_static_angles(ideal: Plan, options: PlanOptions) -> DeliveryAngles:
    """Return the ideal plan's beams as machine angles."""
    zero_deg, sign = get_hfs_transform(ideal.patient.case.position)
    gantry_deg = np.round(sign * (np.array(ideal.setup.beams.gantry_deg, float) - zero_deg) % 360, 6) % 360
    return DeliveryAngles([_stack_angles(gantry_deg, options.collimator_deg or 0.0, 0.0)], [])


def choose_arc_angles(ideal: Plan, options: PlanOptions, limits: MachineLimits) -> DeliveryAngles:
    """Return arcs over the ideal plan's sector, or else full arcs. One with a rotated couch is cut to its clear part.

    Raises
    ------
    InputError
        If no part of an arc is clear at its couch angle.
    """
    setup, position = ideal.setup, ideal.patient.case.position
    clearance = ideal.patient.protocol.machine.clearance or TYPICAL_CLEARANCE
    gantry_deg = compute_control_points_deg(ideal.arc or FULL_ARC, limits)
    collimator_deg = DEFAULT_ARC_COLLIMATOR_DEG if options.collimator_deg is None else options.collimator_deg
    arcs, diagnostics = [], []
    for index, couch_deg in enumerate(options.couch_deg or [0.0] * (options.arc_count or DEFAULT_ARC_COUNT)):
        angles_deg = _stack_angles(gantry_deg, round((-1) ** index * collimator_deg % 360, 1), couch_deg)
        if couch_deg:
            is_clear = compute_clearance_mm(setup, angles_deg, position, clearance) >= clearance.margin_mm
            angles_deg = _cut_arc(
                angles_deg, is_clear & ~_find_entries_at_ct_ends(setup, angles_deg, position)
            )
        if len(angles_deg) < len(gantry_deg):
            message = (
                f"At couch {couch_deg:g}°, arc {index + 1} is cut to gantry {angles_deg[0, 0]:g}° to "
                f"{angles_deg[-1, 0]:g}°. Beyond that, the gantry risks a collision or the beam enters outside the CT."
            )
            diagnostics.append(Diagnostic("arc_shortened", "note", message))
        arcs.append(angles_deg)
    # A site that predicts an arc has checked it already.
    if ideal.arc is None and (coplanar := [angles_deg for angles_deg in arcs if not angles_deg[0, 2]]):
        gaps_mm = compute_clearance_mm(setup, coplanar[0], position, clearance)
        if gaps_mm.min() < clearance.margin_mm:
            message = (
                f"In a full arc, the gantry risks a collision with the couch or the patient near "
                f"{gantry_deg[gaps_mm.argmin()]:.0f}°. Check the clearance on the machine."
            )
            diagnostics.append(Diagnostic("full_arc_collision_risk", "review", message))
    return DeliveryAngles(arcs, diagnostics)


def _stack_angles(gantry_deg: FloatArray, collimator_deg: float, couch_deg: float) -> FloatArray:
    return np.column_stack(np.broadcast_arrays(gantry_deg, collimator_deg, couch_deg))


def _cut_arc(angles_deg: FloatArray, is_usable: Mask) -> FloatArray:
    """Return the longest run of control points that are all usable."""
    runs = [list(run) for usable, run in groupby(range(len(is_usable)), is_usable.__getitem__) if usable]
    kept_deg = angles_deg[max(runs, key=len, default=[0])]
    if (kept_deg[-1, 0] - kept_deg[0, 0]) % 360 < MIN_SPAN_DEG:
        raise InputError(
            f"At a couch angle of {angles_deg[0, 2]:g}°, less than {MIN_SPAN_DEG:g}° of the arc is clear of the "
            "patient and the couch, and enters within the CT. Choose `couch_deg` nearer to 0°."
        )
    return kept_deg


def compute_clearance_mm(
    setup: Setup, orientations_deg: FloatArray, position: str, clearance: Clearance
) -> FloatArray:
    """Return the gap between the gantry's head, a cylinder, and the patient or couch, for each orientation.

    The patient lies centred on the couch, and has the body's largest cross-section along the whole couch.
    """
    across, along, down = compute_beam_axes(0, 0, 0, position)
    skin_mm = sample_surface_mm([setup.structures["body"].shape]) - setup.beams.isocenter_mm
    section_mm = skin_mm @ np.column_stack([across, down])
    (left_mm, _), (right_mm, back_mm) = section_mm.min(axis=0), section_mm.max(axis=0)
    angles = np.linspace(0, 2 * np.pi, _OUTLINE_POINTS, endpoint=False)
    outline_mm = section_mm[(section_mm @ np.array([np.cos(angles), np.sin(angles)])).argmax(axis=0)]
    couch_x_mm = (left_mm + right_mm) / 2 + np.linspace(-0.5, 0.5, 21) * clearance.couch_width_mm
    couch_mm = np.column_stack(np.broadcast_arrays(couch_x_mm, back_mm + clearance.couch_depth_mm))
    section_points_mm = np.vstack([outline_mm, couch_mm]) @ np.array([across, down])
    points_mm = (section_points_mm[:, None] + _LONGITUDINAL_MM[:, None] * along).reshape(-1, 3)
    heights_mm = _compute_source_directions(orientations_deg, position) @ points_mm.T
    is_under_head = (points_mm**2).sum(axis=1) - heights_mm**2 <= (clearance.head_width_mm / 2) ** 2
    return clearance.gantry_mm - np.where(is_under_head, heights_mm, 0).max(axis=1)


def _compute_source_directions(orientations_deg: FloatArray, position: str) -> FloatArray:
    return -np.array(
        [
            compute_beam_axes(gantry, collimator, couch, position)[2]
            for gantry, collimator, couch in orientations_deg
        ]
    )


def _find_entries_at_ct_ends(setup: Setup, orientations_deg: FloatArray, position: str) -> Mask:
    """Return which beams reach a target through an end of the body contour, beyond which tissue is missing."""
    body = setup.structures["body"].shape
    points_mm = sample_surface_mm([setup.structures[role].shape for role in setup.targets])[:300]
    is_entering = np.zeros(len(orientations_deg), bool)
    for index, direction in enumerate(_compute_source_directions(orientations_deg, position)):
        if abs(direction[2]) > 1e-6:
            end = len(body.z_mm) - 1 if direction[2] > 0 else 0
            outline_mm = body.edges.xy_mm[body.edges.start[end] : body.edges.start[end + 1], :2]
            lengths_mm = (body.z_mm[end] - points_mm[:, 2:]) / direction[2]
            crossings_mm = points_mm[:, :2] + lengths_mm * direction[:2]
            is_within = (crossings_mm >= outline_mm.min(axis=0)) & (crossings_mm <= outline_mm.max(axis=0))
            is_entering[index] = is_within.all(axis=1).any()
    return is_entering
