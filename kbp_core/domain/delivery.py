"""The machine instructions of a plan, in the terms of a DICOM RTPLAN.

Angles are the machine's (IEC 61217). X and Y are the collimator's axes in the isocentre plane: with gantry and
collimator at 0°, Y points to the gantry, and X to the right when facing it. Leaves move along X. Monitor units
are for one fraction.
"""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from kbp_core.domain.machine_limits import DEFAULT_MACHINE_NAME, MachineLimits
from kbp_core.errors import InputError
from kbp_core.geometry.grid import FloatArray

Technique = Literal["arcs", "segments"]
Direction = Literal["CW", "CC", "NONE"]

CALIBRATION = (
    "1 MU gives 1 cGy to water at the isocentre, at the depth of the maximum, in a field of 10 × 10 cm."
)
DOSE_MODEL_LIMITATIONS = (
    "The dose leaves out transmission through the jaws, tongue and groove, the couch, and the change of head "
    "scatter with the jaws."
)


@dataclass(frozen=True, eq=False)
class DeliveryBeam:
    """One beam's n control points. Between two of them, gantry, leaves and jaws move linearly with the MU.

    A step-and-shoot segment is two control points with one aperture. No MU are delivered between segments.
    """

    direction: Direction
    gantry_deg: FloatArray  # (n,), from 0 to under 360
    leaves_mm: FloatArray  # (n, 2, pairs): the banks X1 and X2, each from -Y to +Y
    jaws_mm: FloatArray  # (n, 2, 2): ((X1, X2), (Y1, Y2))
    cumulative_mu: FloatArray  # (n,), from 0
    dose_rate_mu_min: FloatArray  # (n,): from this control point to the next
    collimator_deg: float = 0.0
    couch_deg: float = 0.0
    isocenter_mm: tuple[float, float, float] | None = None  # if it is not the delivery's

    @property
    def mu(self) -> float:
        return float(self.cumulative_mu[-1])

    @property
    def turns_deg(self) -> FloatArray:
        """The gantry rotation in each of the n - 1 intervals. Clockwise is positive."""
        steps_deg = np.diff(self.gantry_deg)
        return -(-steps_deg % 360) if self.direction == "CC" else steps_deg % 360

    @property
    def max_leaf_travel_mm(self) -> FloatArray:
        """The largest leaf travel in each interval."""
        return np.abs(np.diff(self.leaves_mm, axis=0)).max(axis=(1, 2))

    @property
    def beam_on_s(self) -> FloatArray:
        """The time to deliver each interval's monitor units."""
        return 60 * np.diff(self.cumulative_mu) / self.dose_rate_mu_min[:-1]

    @property
    def openings_mm(self) -> FloatArray:
        """`leaves_mm`, clipped to the X jaws."""
        return np.clip(self.leaves_mm, self.jaws_mm[:, 0, :1, None], self.jaws_mm[:, 0, 1:, None])


@dataclass(frozen=True, eq=False)
class Delivery:
    """One fraction's beams, in delivery order. Raises `InputError` if they are inconsistent."""

    beams: tuple[DeliveryBeam, ...]
    leaf_edges_mm: FloatArray  # (pairs + 1,), ascending along Y
    isocenter_mm: tuple[float, float, float]  # in DICOM patient coordinates
    fractions: int
    position: str = "HFS"
    sad_mm: float = 1000.0  # from the source to the isocentre
    energy_mv: float | None = 6.0  # None where it is not stated
    machine_sha256: str | None = None  # of the machine file that it was planned with, if any
    leaf_transmission: float = 0.0  # the fraction of the fluence that passes through a leaf
    dosimetric_leaf_gap_mm: float = 0.0  # the width that rounded leaf ends add to each pair's opening
    machine_name: str = DEFAULT_MACHINE_NAME

    def __post_init__(self) -> None:
        if not (0 <= self.leaf_transmission < 1 and 0 <= self.dosimetric_leaf_gap_mm < 10):
            raise InputError(
                f"Invalid leaf_transmission {self.leaf_transmission} or dosimetric_leaf_gap_mm "
                f"{self.dosimetric_leaf_gap_mm}: expected from 0 to under 1, and from 0 to under 10 mm."
            )
        if not self.beams or self.fractions < 1 or not (np.diff(self.leaf_edges_mm) > 0).all():
            raise InputError("A delivery needs a beam, a fraction, and leaf boundaries that ascend.")
        for number, beam in enumerate(self.beams, 1):
            if error := _find_beam_error(beam, len(self.leaf_edges_mm) - 1):
                raise InputError(f"Beam {number} cannot be delivered: {error}. Export the plan again.")

    @property
    def technique(self) -> Technique:
        return "segments" if all(beam.direction == "NONE" for beam in self.beams) else "arcs"

    @property
    def mu(self) -> float:
        return sum(beam.mu for beam in self.beams)

    @property
    def segment_count(self) -> int:
        """The number of segments in the static beams."""
        return sum(int((np.diff(b.cumulative_mu) > 0).sum()) for b in self.beams if b.direction == "NONE")

    def compute_open_heights_mm(self, beam: DeliveryBeam) -> FloatArray:
        """Return the width of each leaf pair that the Y jaws expose, (control points, pairs)."""
        return np.diff(np.clip(self.leaf_edges_mm, beam.jaws_mm[:, 1, :1], beam.jaws_mm[:, 1, 1:]))

    @property
    def modulation_index(self) -> float:
        """The fraction of the union of a beam's apertures that the leaves block, averaged over all MU.

        It is 0 for a fixed aperture, and approaches 1 for small apertures that scan a large field.
        """
        covered_mu = 0.0
        for beam in self.beams:
            mu = np.convolve(np.diff(beam.cumulative_mu), [0.5, 0.5])
            (low_mm, high_mm) = beam.openings_mm.transpose(1, 0, 2)
            heights_mm = self.compute_open_heights_mm(beam)
            # Each pair's openings in order of their starts, so that their union is a running maximum.
            order = np.argsort(low_mm, axis=0)
            starts_mm, stops_mm = (np.take_along_axis(mm, order, 0) for mm in (low_mm, high_mm))
            running_max_mm = np.maximum.accumulate(np.vstack([starts_mm[:1], stops_mm[:-1]]))
            union_mm = np.maximum(stops_mm - np.maximum(starts_mm, running_max_mm), 0).sum(axis=0)
            if union_mm2 := union_mm @ heights_mm.max(axis=0):
                covered_mu += mu @ (1 - ((high_mm - low_mm) * heights_mm).sum(axis=1) / union_mm2)
        return max(float(covered_mu / self.mu), 0.0)

    def estimate_duration_s(self, limits: MachineLimits) -> float:
        """Estimate the time from the first monitor unit to the last under `limits`, ignoring acceleration."""
        total_s, previous = 0.0, None
        for beam in self.beams:
            moving_s = np.maximum(
                beam.max_leaf_travel_mm / limits.leaf_speed_mm_s,
                np.abs(beam.turns_deg) / limits.max_gantry_speed_deg_s,
            )
            beam_on_s = beam.beam_on_s
            total_s += np.maximum(moving_s, np.where(beam_on_s > 0, beam_on_s, limits.segment_pause_s)).sum()
            if previous is not None:
                turn_deg = abs((beam.gantry_deg[0] + 180) % 360 - (previous.gantry_deg[-1] + 180) % 360)
                total_s += max(
                    turn_deg / limits.max_gantry_speed_deg_s,
                    np.abs(beam.leaves_mm[0] - previous.leaves_mm[-1]).max() / limits.leaf_speed_mm_s,
                    limits.segment_pause_s,
                )
            previous = beam
        return float(total_s)

    def as_json(self, limits: MachineLimits) -> dict[str, Any]:
        """Return a JSON-serialisable summary, without leaf positions."""
        return {
            "technique": self.technique,
            "monitor_units": round(self.mu, 3),
            "calibration": CALIBRATION,
            "energy_mv": self.energy_mv,
            "machine_sha256": self.machine_sha256,
            "delivery_time_s": self.estimate_duration_s(limits),
            "modulation_index": self.modulation_index,
            "segments": self.segment_count,
            "control_points": sum(len(beam.gantry_deg) for beam in self.beams),
            "beams": [
                {
                    "start_deg": float(beam.gantry_deg[0]),
                    "stop_deg": float(beam.gantry_deg[-1]),
                    "direction": beam.direction,
                    "collimator_deg": float(beam.collimator_deg),
                    "couch_deg": float(beam.couch_deg),
                    "control_points": len(beam.gantry_deg),
                    "monitor_units": beam.mu,
                }
                for beam in self.beams
            ],
            "limits": limits.as_json(),
        }


def _find_beam_error(beam: DeliveryBeam, pair_count: int) -> str:
    """Return why `beam` is invalid, or an empty string if it is valid."""
    n = len(beam.gantry_deg)
    arrays = beam.gantry_deg, beam.leaves_mm, beam.jaws_mm, beam.cumulative_mu, beam.dose_rate_mu_min
    if n < 2 or [array.shape for array in arrays] != [(n,), (n, 2, pair_count), (n, 2, 2), (n,), (n,)]:
        return f"it needs two or more control points, each with jaws and {pair_count} leaf pairs"
    if not all(np.isfinite(array).all() for array in (*arrays, beam.collimator_deg, beam.couch_deg)):
        return "it holds values that are not numbers"
    if beam.cumulative_mu[0] != 0 or beam.mu <= 0 or (np.diff(beam.cumulative_mu) < 0).any():
        return "its monitor units do not rise from 0"
    if (beam.dose_rate_mu_min <= 0).any():
        return "a dose rate is not above 0"
    if (np.diff(beam.leaves_mm, axis=1) < 0).any() or (np.diff(beam.jaws_mm, axis=2) < 0).any():
        return "opposite leaves or jaws overlap"
    if beam.direction == "NONE" and beam.turns_deg.any():
        return "its gantry turns, but in no direction"
    return ""
