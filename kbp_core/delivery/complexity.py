"""Monitor units per cGy and the modulation complexity score, and their clinical ranges."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from kbp_core.diagnostics import Diagnostic
from kbp_core.domain.delivery import Delivery, DeliveryBeam, Technique
from kbp_core.domain.machine_limits import MachineLimits
from kbp_core.domain.prescription import Prescription
from kbp_core.geometry.grid import FloatArray

DEFAULT_MAX_MU_PER_CGY = {"arcs": 3.5, "segments": 4.0}
DEFAULT_MIN_COMPLEXITY_SCORE = 0.15


def get_max_mu_per_cgy(limits: MachineLimits, technique: Technique) -> float:
    """Return the upper end of the clinical range of MU/cGy."""
    return limits.max_mu_per_cgy or DEFAULT_MAX_MU_PER_CGY[technique]


def is_stereotactic(prescription: Prescription) -> bool:
    """Return whether a fraction has at least 7 Gy."""
    return prescription.dose_gy >= 7 * prescription.fractions


def compute_mu_per_cgy(mu: float, prescription: Prescription) -> float:
    """Return one fraction's `mu` divided by its prescribed dose in cGy."""
    return mu * prescription.fractions / (100 * prescription.dose_gy)


def compute_complexity_score(delivery: Delivery) -> float:
    """Compute the modulation complexity score (MCS): 1 for a fixed rectangle, and lower with more modulation.

    It is that of McNiven et al. (Med. Phys. 37, 505, 2010), extended to arcs by Masi et al. (Med. Phys. 40,
    071718, 2013). Only open leaf pairs within the jaws count, and areas allow for the leaf widths.

    Parameters
    ----------
    delivery
        The control points.

    Returns
    -------
    float
        The MU-weighted mean of aperture area variability times leaf sequence variability.
    """
    return sum(_integrate_beam_score(delivery, beam) for beam in delivery.beams) / delivery.mu


def _integrate_beam_score(delivery: Delivery, beam: DeliveryBeam) -> float:
    openings_mm, heights_mm = beam.openings_mm, delivery.compute_open_heights_mm(beam)
    low_mm, high_mm = openings_mm.transpose(1, 0, 2)
    is_open = (high_mm > low_mm) & (heights_mm > 0)
    if not is_open.any():
        return 0.0
    extents_mm = np.where(is_open, high_mm, -np.inf).max(axis=0) - np.where(is_open, low_mm, np.inf).min(
        axis=0
    )
    max_area_mm2 = np.maximum(extents_mm, 0) @ heights_mm.max(axis=0)
    area_variability = ((high_mm - low_mm) * heights_mm).sum(axis=1) / max_area_mm2
    sequence_variability = np.array(
        [_compute_sequence_variability(mm[:, mask]) for mm, mask in zip(openings_mm, is_open, strict=True)]
    )
    area, sequence = ((values[1:] + values[:-1]) / 2 for values in (area_variability, sequence_variability))
    return float(np.diff(beam.cumulative_mu) @ (area * sequence))


def _compute_sequence_variability(banks_mm: FloatArray) -> float:
    """Return the leaf sequence variability of one aperture's open pairs, (2 banks, pairs)."""
    if banks_mm.shape[1] < 2:
        return 1.0
    ranges_mm = np.maximum(np.ptp(banks_mm, axis=1), 1e-9)
    return float(np.prod(1 - np.abs(np.diff(banks_mm)).mean(axis=1) / ranges_mm))


def summarize_delivery(
    delivery: Delivery, limits: MachineLimits, prescription: Prescription
) -> dict[str, Any]:
    """Return `delivery` of `result.json`: `Delivery.as_json`, with MU/cGy and the complexity score."""
    return delivery.as_json(limits) | {
        "mu_per_cgy": compute_mu_per_cgy(delivery.mu, prescription),
        "modulation_complexity_score": compute_complexity_score(delivery),
    }


def diagnose_complexity(
    delivery: Delivery, limits: MachineLimits, prescription: Prescription
) -> Iterator[Diagnostic]:
    """Yield a reason for review for each of MU/cGy and the complexity score that is outside its range."""
    mu_per_cgy = compute_mu_per_cgy(delivery.mu, prescription)
    if mu_per_cgy > (max_mu_per_cgy := get_max_mu_per_cgy(limits, delivery.technique)):
        yield Diagnostic(
            "monitor_units_high",
            "review",
            f"The plan needs {mu_per_cgy:.2f} MU/cGy, above the limit of {max_mu_per_cgy:g} for {delivery.technique}. "
            "That adds leakage dose and delivery time.",
        )
    min_score = limits.min_complexity_score
    min_score = DEFAULT_MIN_COMPLEXITY_SCORE if min_score is None else min_score
    if (score := compute_complexity_score(delivery)) < min_score:
        yield Diagnostic(
            "modulation_high",
            "review",
            f"The modulation complexity score is {score:.3f}, below the limit of {min_score:g}. "
            "The dose of so modulated a plan is sensitive to errors of the leaves and of their model.",
        )
