"""Sub-voxel dose-volume histograms."""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from kbp_core.evaluation.metrics import parse_dvh_metric
from kbp_core.geometry import scanline
from kbp_core.geometry.grid import FloatArray, Image, compute_cell_edges
from kbp_core.geometry.profile import compute_profile
from kbp_core.geometry.sampling import LOW_DISCREPANCY_STEPS
from kbp_core.geometry.shape import Shape
from kbp_core.jit import helper, kernel

_SAMPLE_COUNT = 150_000
_BIN_COUNT = 16_384
_U_STEP, _V_STEP, _W_STEP = LOW_DISCREPANCY_STEPS
_LAYERS_BY_SHAPE: WeakKeyDictionary[Shape, FloatArray] = WeakKeyDictionary()  # optimisers reuse their shapes


@dataclass(frozen=True, eq=False)
class Dvh:
    """The cumulative histogram of the part of a structure that the dose grid covers."""

    dose_gy: FloatArray  # ascending, from the minimum to the maximum
    volume_pct: FloatArray  # the percentage of the covered part that gets at least each dose
    volume_cc: float  # of the covered part
    outside_pct: float  # the percentage of the structure beyond the dose grid
    mean_gy: float

    def get_dose_gy(self, volume_pct: float) -> float:
        """Return the minimum dose in the hottest `volume_pct`."""
        return float(np.interp(-volume_pct, -self.volume_pct, self.dose_gy))

    def get_volume_pct(self, dose_gy: float | FloatArray) -> FloatArray:
        """Return the percentage that gets at least each dose."""
        return np.interp(np.asarray(dose_gy) - 1e-5, self.dose_gy, self.volume_pct)  # "at least", in float32

    def metric(self, name: str) -> float:
        """Return the value of a DVH metric.

        Parameters
        ----------
        name
            Such as "mean_gy", "d95_gy", "d0.1cc_gy", "v54.3_pct" or "v50_cc".

        Raises
        ------
        ValueError
            If `name` is no DVH metric.
        """
        return parse_dvh_metric(name).compute_value(self)


def compute_dvh(shape: Shape, dose: Image) -> Dvh | None:
    """Compute a structure's DVH from sub-voxel samples.

    Parameters
    ----------
    shape
        The structure.
    dose
        The dose in Gy, which is interpolated trilinearly.

    Returns
    -------
    Dvh | None
        The DVH, or None if `shape` is empty or the dose grid covers none of it.
    """
    if not shape or shape.volume_cc == 0:
        return None
    step_mm = float(np.clip(np.cbrt(shape.volume_cc * 1000 / _SAMPLE_COUNT), 0.2, 2.0))
    if (layers := _LAYERS_BY_SHAPE.get(shape)) is None:
        layers = _LAYERS_BY_SHAPE[shape] = _compute_layers(shape, step_mm)
    values_gy = np.ascontiguousarray(dose.values, np.float32)
    low_gy, high_gy = float(values_gy.min()), float(values_gy.max())
    bin_gy = max(high_gy - low_gy, 1e-6) / (_BIN_COUNT - 1)
    axes_mm = tuple(np.ascontiguousarray(axis, float) for axis in dose.grid.axes_mm)
    box_mm = np.array([compute_cell_edges(axis)[[0, -1]] for axis in axes_mm])
    histogram = np.zeros(_BIN_COUNT)
    outside, integral, min_gy, max_gy = _sample_dose(
        shape.edges, layers, step_mm, values_gy, axes_mm, box_mm, low_gy, bin_gy, histogram
    )
    covered = histogram.sum()
    if covered == 0:
        return None
    at_centres_gy = values_gy[
        shape.rasterize(dose.grid)
    ]  # peaks lie on the voxel centres, which samples miss
    min_gy, max_gy = float(at_centres_gy.min(initial=min_gy)), float(at_centres_gy.max(initial=max_gy))
    used_bins = np.flatnonzero(histogram)
    above_pct = 100 * (1 - np.cumsum(histogram)[used_bins[0] : used_bins[-1]] / covered)
    inner_gy = np.clip(low_gy + bin_gy * np.arange(used_bins[0] + 1, used_bins[-1] + 1), min_gy, max_gy)
    covered_fraction = covered / (covered + outside)
    return Dvh(
        np.r_[min_gy, inner_gy, max_gy],
        np.r_[100, above_pct, 0],
        shape.volume_cc * covered_fraction,
        100 * (1 - covered_fraction),
        integral / covered,
    )


def _compute_layers(shape: Shape, step_mm: float) -> FloatArray:
    """Divide the slabs into layers (n, 4): slice index, bottom, height and effective height, in mm."""
    bottom_mm, top_mm = shape.bottom_mm.astype(float), shape.top_mm.astype(float)
    for (k, direction), end in shape.rounded_ends.items():
        (top_mm if direction > 0 else bottom_mm)[k] = shape.z_mm[k] + direction * end.tip_mm
    thickness_mm = top_mm - bottom_mm
    counts = np.ceil(thickness_mm / step_mm).astype(int)
    slices = np.repeat(np.arange(len(counts)), counts)
    height_mm = (thickness_mm / counts)[slices]
    layer_mm = bottom_mm[slices] + height_mm * (np.arange(len(slices)) - (np.cumsum(counts) - counts)[slices])
    # Weight a slab's layers by the smooth area profile, so that an end tapers.
    profile = compute_profile(shape)
    area_mm2 = np.interp(layer_mm + height_mm / 2, profile.z_mm, profile.area_mm2)
    taper = area_mm2 / np.maximum(shape.area_mm2[slices], 1e-9)
    return np.column_stack([slices, layer_mm, height_mm, taper * height_mm])


@helper
def _locate_interval(
    axis_mm: FloatArray, intervals_per_mm: float, position_mm: float
) -> tuple[np.uint64, float]:
    """Return the interval that contains `position_mm`, and the fractional position in it.

    The search starts where an even axis has the interval, so that its branches are predictable.
    """
    one, last = np.uint64(1), np.uint64(len(axis_mm) - 2)
    index = min(np.uint64(max(int((position_mm - axis_mm[0]) * intervals_per_mm), 0)), last)
    while position_mm < axis_mm[index] and index > 0:
        index -= one
    while position_mm >= axis_mm[index + one] and index < last:
        index += one
    return index, min(max((position_mm - axis_mm[index]) / (axis_mm[index + one] - axis_mm[index]), 0.0), 1.0)


@helper
def _interpolate_plane(plane_gy: FloatArray, j: np.uint64, i: np.uint64, b: float, a: float) -> float:
    one = np.uint64(1)
    low_gy = plane_gy[j, i] + a * (plane_gy[j, i + one] - plane_gy[j, i])
    high_gy = plane_gy[j + one, i] + a * (plane_gy[j + one, i + one] - plane_gy[j + one, i])
    return low_gy + b * (high_gy - low_gy)


@kernel(fastmath={"contract", "arcp", "nsz"})
def _sample_dose(
    edges: scanline.Edges,
    layers: FloatArray,
    step_mm: float,
    dose_gy: FloatArray,
    axes_mm: tuple[FloatArray, ...],
    box_mm: FloatArray,
    low_gy: float,
    bin_gy: float,
    histogram: FloatArray,
) -> tuple[float, float, float, float]:
    """Add each small cell's volume to the histogram. Returns the volume outside, the integral, min and max."""
    outside = integral = 0.0
    min_gy, max_gy = np.inf, -np.inf
    x_mm, y_mm, z_mm = axes_mm
    x_scale = (len(x_mm) - 1) / (x_mm[-1] - x_mm[0])
    y_scale = (len(y_mm) - 1) / (y_mm[-1] - y_mm[0])
    z_scale = (len(z_mm) - 1) / (z_mm[-1] - z_mm[0])
    u = v = w = 0.5
    for n in range(len(layers)):
        plane = int(layers[n, 0])
        edges_mm = edges.xy_mm[edges.start[plane] : edges.start[plane + 1]]
        lines_mm, strip_mm = scanline.compute_scanlines(edges_mm, step_mm, 4)
        start, cuts_mm = scanline.find_crossings(edges_mm, lines_mm)
        is_layer_outside = layers[n, 1] > box_mm[2, 1] or layers[n, 1] + layers[n, 2] < box_mm[2, 0]
        for line in range(len(lines_mm)):
            is_outside = is_layer_outside or not (
                box_mm[1, 0] - strip_mm <= lines_mm[line] <= box_mm[1, 1] + strip_mm
            )
            for r in range(start[line], start[line + 1], 2):
                cells = int((cuts_mm[r + 1] - cuts_mm[r]) / step_mm) + 1
                width_mm = (cuts_mm[r + 1] - cuts_mm[r]) / cells
                volume = width_mm * strip_mm * layers[n, 3]
                if is_outside and volume > 0:  # the other cells' positions must not depend on the box
                    outside += cells * volume
                    u, v, w = u + cells * _U_STEP, v + cells * _V_STEP, w + cells * _W_STEP
                    u, v, w = u - int(u), v - int(v), w - int(w)
                    continue
                for cell in range(cells if volume > 0 else 0):
                    # A low-discrepancy position in each cell: cell centres would put steps into the curve.
                    u, v, w = u + _U_STEP, v + _V_STEP, w + _W_STEP
                    u, v, w = u - int(u), v - int(v), w - int(w)
                    x = cuts_mm[r] + (cell + u) * width_mm
                    y = lines_mm[line] + (v - 0.5) * strip_mm
                    z = layers[n, 1] + w * layers[n, 2]
                    if not (
                        box_mm[0, 0] <= x <= box_mm[0, 1]
                        and box_mm[1, 0] <= y <= box_mm[1, 1]
                        and box_mm[2, 0] <= z <= box_mm[2, 1]
                    ):
                        outside += volume
                        continue
                    i, a = _locate_interval(x_mm, x_scale, x)
                    j, b = _locate_interval(y_mm, y_scale, y)
                    k, c = _locate_interval(z_mm, z_scale, z)
                    gy = _interpolate_plane(dose_gy[k], j, i, b, a)
                    gy += c * (_interpolate_plane(dose_gy[k + np.uint64(1)], j, i, b, a) - gy)
                    histogram[min(max(int((gy - low_gy) / bin_gy), 0), len(histogram) - 1)] += volume
                    integral += gy * volume
                    min_gy, max_gy = min(min_gy, gy), max(max_gy, gy)
    return outside, integral, min_gy, max_gy
