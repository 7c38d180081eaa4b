"""Commercial multileaf collimators, with typical values for 6 MV at the isocentre."""

from dataclasses import dataclass

import numpy as np

from kbp_core.geometry.grid import FloatArray


@dataclass(frozen=True)
class Collimator:
    """A multileaf collimator. `leaf_groups` lists (pair count, width in mm) from -Y to +Y."""

    title: str
    leaf_groups: tuple[tuple[int, float], ...]
    leaf_speed_mm_s: float
    leaf_transmission: float
    dosimetric_leaf_gap_mm: float

    @property
    def leaf_edges_mm(self) -> FloatArray:
        """The pairs' boundaries along Y, (pairs + 1,), centred on the axis."""
        counts, widths_mm = zip(*self.leaf_groups, strict=True)
        edges_mm = np.r_[0.0, np.repeat(widths_mm, counts).cumsum()]
        return edges_mm - edges_mm[-1] / 2


COLLIMATORS = {
    "millennium120": Collimator("Millennium 120", ((10, 10), (40, 5), (10, 10)), 25, 0.015, 1.4),
    "hd120": Collimator("HD120", ((14, 5), (32, 2.5), (14, 5)), 25, 0.012, 0.8),
    # Elekta calibrates leaf positions to the radiation field's edge, which leaves no gap to add.
    "agility": Collimator("Agility", ((80, 5),), 35, 0.004, 0),
}
TYPICAL_COLLIMATOR = COLLIMATORS["millennium120"]  # supplies the values that are unknown for other leaves


def identify_collimator(leaf_edges_mm: FloatArray) -> str | None:
    """Return the key in `COLLIMATORS` of the collimator with these leaf boundaries, or None."""
    return next(
        (name for name, mlc in COLLIMATORS.items() if are_edges_equal(mlc.leaf_edges_mm, leaf_edges_mm)), None
    )


def are_edges_equal(first_mm: FloatArray, second_mm: FloatArray) -> bool:
    """Return whether two lists of leaf boundaries agree to 0.01 mm."""
    return first_mm.shape == second_mm.shape and np.allclose(first_mm, second_mm, rtol=0, atol=0.01)
