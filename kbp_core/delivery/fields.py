"""The beam's-eye views of a plan's targets, on the leaf pairs and columns that the optimiser works on."""

from collections.abc import Sequence

import numpy as np

from kbp_core.domain.machine_limits import MachineLimits
from kbp_core.domain.orientation import compute_beam_axes
from kbp_core.domain.setup import Setup
from kbp_core.errors import InputError
from kbp_core.geometry.grid import FloatArray, Mask
from kbp_core.geometry.shape import Shape

COLUMN_MM = 2.5
FIELD_MARGIN_MM = 7.5  # how far beyond the targets the leaves may open
JAW_MARGIN_MM = 2.0  # between an X jaw and the open leaves; at least half of any dosimetric leaf gap
PARKING_OFFSET_MM = 5.0  # the distance behind the X1 jaw at which closed leaf pairs are parked
_ROW_MARGIN_MM = 4.0  # a leaf pair this near to a target's outline covers it
_MAX_SURFACE_POINTS, _COVERAGE_POINTS = 4000, 1000


def sample_surface_mm(shapes: Sequence[Shape]) -> FloatArray:
    """Return contour vertices (n, 3) that are spread over the surfaces of `shapes`."""
    points_mm = np.vstack(
        [np.column_stack([s.edges.xy_mm[:, :2], np.repeat(s.z_mm, np.diff(s.edges.start))]) for s in shapes]
    )
    return np.random.default_rng(0).permutation(points_mm)[:_MAX_SURFACE_POINTS]


def project_points_mm(offsets_mm: FloatArray, axes: FloatArray, sad_mm: float) -> FloatArray:
    """Project `offsets_mm` (n, 3) from the isocentre onto the isocentre plane of `axes` (..., 3, 3): (..., 2, n)."""
    coordinates_mm = axes @ offsets_mm.T
    return coordinates_mm[..., :2, :] * (sad_mm / (sad_mm + coordinates_mm[..., 2:, :]))


class FieldLayout:
    """One fluence map (rows, columns) for each of `orientations_deg` (fields, 3): gantry, collimator and couch.

    Attributes
    ----------
    first_pair, leaf_edges_mm
        The collimator's index of row 0, and the boundaries of the rows, which are leaf pairs.
    u_edges_mm
        The boundaries of the columns, along the leaves' travel.
    outlines_mm
        The lowest and highest X of the targets in each row, (fields, 2, rows). It is NaN in a row that misses them.
    surface_x_mm
        The X of a sample of points on the targets' surfaces, (fields, points).
    max_travel_mm, max_span_mm
        The limits on open leaves that leave room to park the closed ones.
    """

    def __init__(
        self, setup: Setup, limits: MachineLimits, orientations_deg: FloatArray, position: str, sad_mm: float
    ) -> None:
        self.setup, self.limits, self.position = setup, limits, position
        self.orientations_deg = orientations_deg
        self.axes = np.array(
            [
                compute_beam_axes(gantry, collimator, couch, position)
                for gantry, collimator, couch in orientations_deg
            ]
        )
        offsets_mm = sample_surface_mm([setup.structures[role].shape for role in setup.targets])
        u_mm, v_mm = project_points_mm(offsets_mm - setup.beams.isocenter_mm, self.axes, sad_mm).swapaxes(
            0, 1
        )
        low_mm, high_mm = (
            limits.leaf_edges_mm[:-1] - _ROW_MARGIN_MM,
            limits.leaf_edges_mm[1:] + _ROW_MARGIN_MM,
        )
        pairs = np.flatnonzero((high_mm > v_mm.min()) & (low_mm < v_mm.max()))
        # Closed pairs are parked behind the X1 jaw, which cannot follow an aperture far past the axis.
        reach_mm = min(limits.leaf_travel_mm, limits.jaw_overtravel_mm[0] + limits.leaf_span_mm)
        self.max_travel_mm = reach_mm - PARKING_OFFSET_MM - JAW_MARGIN_MM
        self.max_span_mm = limits.leaf_span_mm - PARKING_OFFSET_MM - JAW_MARGIN_MM
        if not len(pairs) or np.abs(u_mm).min() >= self.max_travel_mm:
            raise InputError("The leaves cannot reach the target. Check the protocol's [delivery] limits.")
        self.first_pair, self.surface_x_mm = int(pairs[0]), u_mm[:, :_COVERAGE_POINTS].copy()
        self.leaf_edges_mm = limits.leaf_edges_mm[pairs[0] : pairs[-1] + 2]
        self.outlines_mm = np.empty((len(self.axes), 2, len(pairs)))
        for row, pair in enumerate(pairs):
            row_mm = np.where((v_mm > low_mm[pair]) & (v_mm < high_mm[pair]), u_mm, np.nan)
            self.outlines_mm[:, :, row] = np.column_stack(
                [np.fmin.reduce(row_mm, axis=1), np.fmax.reduce(row_mm, axis=1)]
            )
        first, last = self.compute_window_mm(slice(None)) / COLUMN_MM
        self.u_edges_mm = np.arange(np.floor(first) - 1, np.ceil(last) + 2) * COLUMN_MM
        self.shape = (len(self.axes), len(pairs), len(self.u_edges_mm) - 1)

    def compute_window_mm(self, fields: slice) -> FloatArray:
        """Return the lowest and the highest X to which leaves may open in `fields`."""
        outlines_mm = self.outlines_mm[fields]
        window_mm = [np.nanmin(outlines_mm) - FIELD_MARGIN_MM, np.nanmax(outlines_mm) + FIELD_MARGIN_MM]
        return np.clip(window_mm, -self.max_travel_mm, self.max_travel_mm)

    def find_usable_cells(self) -> Mask:
        """Return the mask (fields, rows, columns) of the cells that leaves may expose."""
        low_mm, high_mm = self.outlines_mm.swapaxes(0, 1)[..., None]
        lefts_mm, rights_mm = self.u_edges_mm[:-1], self.u_edges_mm[1:]
        is_reachable = np.maximum(-lefts_mm, rights_mm) <= self.max_travel_mm
        return (
            (lefts_mm >= low_mm - FIELD_MARGIN_MM) & (rights_mm <= high_mm + FIELD_MARGIN_MM) & is_reachable
        )
