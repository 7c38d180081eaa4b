"""The input of a dose calculation: one beam's orientation, and its fluence in the isocentre plane."""

import itertools
from dataclasses import dataclass

import numpy as np

from kbp_core.errors import InputError
from kbp_core.geometry.grid import FloatArray


@dataclass(frozen=True, eq=False)
class FluenceMap:
    """Piecewise-constant fluence of one beam, before the penumbra and head scatter are applied.

    Parameters
    ----------
    axes
        Orthonormal rows (3, 3) in patient coordinates (x, y, z): the u axis, the v axis, and the direction
        from the source to the isocentre. Collimator and couch rotations are rotations of these rows.
    isocenter_mm
        The point (x, y, z) where u = v = 0.
    u_edges_mm, v_edges_mm
        Ascending cell boundaries in the isocentre plane. Cells may differ in width.
    weights
        (u cells, v cells), in the unit of the pencil beam's beamlet weights. Leaf transmission is a small weight.

    Raises
    ------
    InputError
        If the arrays do not match this description, or a weight is negative or not finite.
    """

    axes: FloatArray
    isocenter_mm: FloatArray
    u_edges_mm: FloatArray
    v_edges_mm: FloatArray
    weights: FloatArray

    def __post_init__(self) -> None:
        if self.axes.shape != (3, 3) or not np.allclose(self.axes @ self.axes.T, np.eye(3), atol=1e-6):
            raise InputError(f"Invalid axes {self.axes.tolist()}: expected three orthonormal rows.")
        if self.isocenter_mm.shape != (3,) or not np.isfinite(self.isocenter_mm).all():
            raise InputError(f"Invalid isocenter_mm {self.isocenter_mm}: expected three finite values.")
        for name, edges_mm in ("u_edges_mm", self.u_edges_mm), ("v_edges_mm", self.v_edges_mm):
            if not (np.isfinite(edges_mm).all() and (np.diff(edges_mm) > 0).all()):
                raise InputError(f"Invalid {name} {edges_mm}: expected finite, ascending values.")
        shape = (len(self.u_edges_mm) - 1, len(self.v_edges_mm) - 1)
        if self.weights.shape != shape:
            raise InputError(
                f"Invalid weights of shape {self.weights.shape}: the edges define {shape} cells."
            )
        if not (np.isfinite(self.weights) & (self.weights >= 0)).all():
            raise InputError(
                f"Invalid weights with minimum {self.weights.min()}: each must be finite and >= 0."
            )

    @property
    def integral_mm2(self) -> float:
        """The sum of weight times area."""
        return float(np.diff(self.u_edges_mm) @ self.weights @ np.diff(self.v_edges_mm))

    def crop(self) -> "FluenceMap":
        """Return the map without its margin of zero weights. At least one weight must be positive."""
        u, v = self.weights.nonzero()
        return FluenceMap(
            self.axes,
            self.isocenter_mm,
            self.u_edges_mm[u.min() : u.max() + 2],
            self.v_edges_mm[v.min() : v.max() + 2],
            self.weights[u.min() : u.max() + 1, v.min() : v.max() + 1],
        )

    def compute_corners_mm(self) -> FloatArray:
        """Return the map's corners (4, 3) in patient coordinates, relative to the isocentre."""
        corners_mm = itertools.product(self.u_edges_mm[[0, -1]], self.v_edges_mm[[0, -1]])
        return np.array(list(corners_mm)) @ self.axes[:2]

    def create_pixel_axes(self, pixel_mm: float, margin_mm: float) -> tuple[FloatArray, FloatArray]:
        """Return pixel centres along u and v that cover the map and a margin. Mirroring the map mirrors them."""
        axes_mm = []
        for edges_mm in self.u_edges_mm, self.v_edges_mm:
            half_count = int((np.ptp(edges_mm) / 2 + margin_mm) / pixel_mm)
            axes_mm.append(
                (edges_mm[0] + edges_mm[-1]) / 2 + np.arange(-half_count, half_count + 1) * pixel_mm
            )
        return axes_mm[0], axes_mm[1]

    def blur(
        self, u_mm: FloatArray, v_mm: FloatArray, sigmas_mm: FloatArray, fractions: FloatArray
    ) -> FloatArray:
        """Return the fluence on the grid (`u_mm`, `v_mm`), convolved with a sum of Gaussians."""
        along_u, along_v = (
            -np.diff(
                compute_normal_cdf(
                    ((axis_mm[:, None] - edges_mm) / sigmas_mm[:, None, None]).astype(np.float32)
                )
            )
            for axis_mm, edges_mm in ((u_mm, self.u_edges_mm), (v_mm, self.v_edges_mm))
        )
        return np.tensordot(
            fractions, along_u @ self.weights.astype(np.float32) @ along_v.transpose(0, 2, 1), 1
        )


def compute_normal_cdf(x: FloatArray) -> FloatArray:
    """Return the standard normal distribution function to 2e-4, many times faster than SciPy's."""
    return 0.5 + 0.5 * np.tanh(x * (0.7978846 + 0.0356774 * x * x))
