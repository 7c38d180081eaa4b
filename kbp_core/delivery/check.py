"""Checks of a delivery against the machine's limits and the extent of the scan."""

from collections.abc import Iterator

import numpy as np

from kbp_core.diagnostics import Diagnostic
from kbp_core.domain.collimators import are_edges_equal
from kbp_core.domain.delivery import Delivery, DeliveryBeam
from kbp_core.domain.machine_limits import MachineLimits
from kbp_core.domain.orientation import compute_beam_axes
from kbp_core.geometry.grid import FloatArray, Grid, Mask
from kbp_core.geometry.shape import Shape

_TOLERANCE = 1e-6
_CUT_AREA_MM2 = 5000.0  # a body that ends with a larger cross-section continues beyond the scan
_END_SPACING_MM = 4.0


def violations(delivery: Delivery, limits: MachineLimits) -> list[str]:
    """List the machine limits that a delivery violates.

    Parameters
    ----------
    delivery
        The beams to check.
    limits
        The machine's limits.

    Returns
    -------
    list of str
        One message for each beam and violated limit, naming the first such control point. Empty if there is
        none.
    """
    messages = []
    if not are_edges_equal(delivery.leaf_edges_mm, limits.leaf_edges_mm):
        messages.append(f"The leaves are not those of the collimator, {limits.mlc_title}.")
    if delivery.segment_count > limits.max_segments:
        messages.append(
            f"There are {delivery.segment_count} segments, and max_segments is {limits.max_segments}."
        )
    for number, beam in enumerate(delivery.beams, 1):
        messages += [
            f"Beam {number}, control point {violated.argmax()}: {description}."
            for description, violated in _check_beam(beam, limits)
            if violated.any()
        ]
    return messages


def _check_beam(beam: DeliveryBeam, limits: MachineLimits) -> Iterator[tuple[str, Mask]]:
    """Yield each limit's description, and a mask of the control points or intervals that violate it."""

    def check_maximum(values: FloatArray, key: str, scale: FloatArray | float = 1.0) -> tuple[str, Mask]:
        return f"over {key} = {getattr(limits, key):g}", values > getattr(limits, key) * scale + _TOLERANCE

    def check_minimum(values: FloatArray, key: str, scale: FloatArray | float = 1.0) -> tuple[str, Mask]:
        return f"under {key} = {getattr(limits, key):g}", values < getattr(limits, key) * scale - _TOLERANCE

    mu, gaps_mm = np.diff(beam.cumulative_mu), beam.leaves_mm[:, 1] - beam.leaves_mm[:, 0]
    yield check_maximum(np.abs(beam.leaves_mm).max(axis=(1, 2)), "leaf_travel_mm")
    yield check_maximum(np.ptp(beam.leaves_mm, axis=2).max(axis=1), "leaf_span_mm")
    y_mm, edges_mm = beam.jaws_mm[:, 1], limits.leaf_edges_mm
    yield (
        "the Y jaws open beyond the leaves",
        (y_mm[:, 0] < edges_mm[0] - 0.01) | (y_mm[:, 1] > edges_mm[-1] + 0.01),
    )
    overtravel_mm = (beam.jaws_mm * [1, -1]).max(axis=2) - limits.jaw_overtravel_mm
    yield (
        f"a jaw is over jaw_overtravel_mm = {list(limits.jaw_overtravel_mm)}",
        overtravel_mm.max(axis=1) > _TOLERANCE,
    )
    yield check_maximum(beam.dose_rate_mu_min, "max_dose_rate_mu_min")
    yield check_minimum(beam.dose_rate_mu_min, "min_dose_rate_mu_min")
    if beam.direction == "NONE":
        yield "leaves move during a segment", (mu > 0) & (beam.max_leaf_travel_mm > 0)
        yield check_minimum(np.where(mu > 0, mu, np.inf), "min_segment_mu")
        yield check_minimum(np.where(gaps_mm > 0, gaps_mm, np.inf).min(axis=1), "leaf_gap_mm")
        return
    parked = (gaps_mm == 0).all(axis=0) & (np.ptp(beam.leaves_mm[:, 0], axis=0) == 0)
    yield check_minimum(np.where(parked, np.inf, gaps_mm).min(axis=1), "leaf_gap_mm")
    turns_deg, beam_on_s = np.abs(beam.turns_deg), beam.beam_on_s
    yield check_maximum(turns_deg, "control_point_deg")
    yield check_maximum(turns_deg, "max_gantry_speed_deg_s", beam_on_s)
    yield check_minimum(turns_deg, "min_gantry_speed_deg_s", beam_on_s)
    yield check_maximum(beam.max_leaf_travel_mm, "leaf_speed_mm_s", beam_on_s)
    unwrapped_deg = (beam.gantry_deg[0] + 180) % 360 - 180 + np.r_[0, beam.turns_deg.cumsum()]
    yield "the gantry reaches 180°", np.abs(unwrapped_deg) >= 180


def diagnose_scan_extent(delivery: Delivery, body: Shape) -> list[Diagnostic]:
    """Return a review reason if a non-coplanar beam enters through an end of `body`, where tissue is missing."""
    oblique_beams = {number: beam for number, beam in enumerate(delivery.beams, 1) if beam.couch_deg % 180}
    ends_mm = _sample_cut_ends_mm(body) if oblique_beams else np.empty((0, 3))
    numbers = []
    for number, beam in oblique_beams.items():
        offsets_mm = ends_mm - (beam.isocenter_mm or delivery.isocenter_mm)
        for gantry_deg, jaws_mm in zip(beam.gantry_deg, beam.jaws_mm, strict=True):
            points_mm = (
                offsets_mm
                @ compute_beam_axes(gantry_deg, beam.collimator_deg, beam.couch_deg, delivery.position).T
            )
            points_mm = points_mm[points_mm[:, 2] < 0]  # before the isocentre
            projected_mm = points_mm[:, :2] / (1 + points_mm[:, 2:] / delivery.sad_mm)
            if ((projected_mm > jaws_mm[:, 0]) & (projected_mm < jaws_mm[:, 1])).all(axis=1).any():
                numbers.append(str(number))
                break
    message = (
        f"Beam {', '.join(numbers)} enters through an end of the scan, so the dose lacks the attenuation of the "
        "tissue beyond it. Use a longer CT, or a couch angle nearer to 0°."
    )
    return [Diagnostic("beam_enters_scan_end", "review", message)] if numbers else []


def _sample_cut_ends_mm(body: Shape) -> FloatArray:
    """Return points (n, 3) on the first and last slices of `body`, unless it tapers there as a head does."""
    x_mm, y_mm = (np.arange(body.low_mm[i], body.high_mm[i], _END_SPACING_MM) for i in range(2))
    grid = Grid(x_mm, y_mm, np.array([body.low_mm[2] + 1, body.high_mm[2] - 1]))
    inside = body.rasterize(grid)
    is_cut = inside.sum(axis=(1, 2), keepdims=True) * _END_SPACING_MM**2 > _CUT_AREA_MM2
    return grid.get_points_mm(np.flatnonzero(inside & is_cut))
