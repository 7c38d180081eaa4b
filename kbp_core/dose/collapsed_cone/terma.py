"""TERMA: the energy per mass that a beam's primary photons release, by ray tracing through the density."""

import itertools

import numpy as np

from kbp_core.domain.fluence import FluenceMap
from kbp_core.dose.collapsed_cone.commissioning import BeamModel
from kbp_core.dose.density_model import interpolate_trilinear
from kbp_core.errors import InputError
from kbp_core.geometry.grid import FloatArray
from kbp_core.jit import helper, kernel

_FLUENCE_PIXEL_MM = 1.0
_DEPTH_STEP_MM = 0.25
_MAX_DEPTH_MM = 2000.0
_MAX_CACHE_BYTES = 200e6


class TermaTracer:
    """Traces beams through `density` (z, y, x), whose outermost voxels are empty, and caches their rays."""

    def __init__(
        self, model: BeamModel, density: FloatArray, origin_mm: FloatArray, spacing_mm: float
    ) -> None:
        self._model, self._density, self._origin_mm, self._spacing_mm = model, density, origin_mm, spacing_mm
        depths_mm = np.arange(0, _MAX_DEPTH_MM, _DEPTH_STEP_MM)
        terma = np.exp(-np.outer(depths_mm, model.attenuations_per_mm)) @ model.attenuation_weights
        self._depth_curve = (terma * -np.expm1(-depths_mm / model.advance_mm)).astype(np.float32)
        self._rays: dict[bytes, tuple[FloatArray, FloatArray]] = {}  # by source and axes: bounds, attenuation

    def add_terma(self, fluence: FluenceMap, terma: FloatArray) -> None:
        """Add one beam to `terma`, which has the grid of the density."""
        model, spacing_mm = self._model, self._spacing_mm
        source_mm = fluence.isocenter_mm - model.sad_mm * fluence.axes[2]
        source = (source_mm - self._origin_mm) / spacing_mm  # lengths from here on are in voxels
        corners = np.array(list(itertools.product(*((0, count - 1) for count in terma.shape[::-1]))))
        distances = (corners - source) @ fluence.axes[2]
        if distances.min() < 1:
            raise InputError(
                f"Invalid isocenter_mm {fluence.isocenter_mm.tolist()}: it puts the source level with the patient."
            )
        u_mm, v_mm = fluence.create_pixel_axes(_FLUENCE_PIXEL_MM, model.blur_margin_mm)
        blurred = fluence.blur(u_mm, v_mm, model.blur_sigmas_mm, model.blur_weights).astype(np.float32)

        # A ray is named by its slopes (u, v) / SAD. Rays are one voxel apart in the isocentre plane.
        low, high = bounds = np.array([[u_mm[0], v_mm[0]], [u_mm[-1], v_mm[-1]]]) / model.sad_mm
        ray_step = spacing_mm / model.sad_mm
        frame = (np.ascontiguousarray(fluence.axes, float), source, low, ray_step, distances.min())
        key = source.tobytes() + fluence.axes.tobytes()
        cached_bounds, attenuation = self._rays.pop(key, (bounds, None))
        if attenuation is None or not np.array_equal(bounds, cached_bounds):
            counts = np.r_[(high - low) / ray_step, np.ptp(distances)].astype(int) + 3
            attenuation = np.empty(counts, np.float32)
            _trace_rays(self._density, self._depth_curve, spacing_mm / _DEPTH_STEP_MM, *frame, attenuation)
        if (len(self._rays) + 1) * attenuation.nbytes < _MAX_CACHE_BYTES:
            self._rays[key] = bounds, attenuation
        _accumulate_terma(attenuation, blurred, high, model.sad_mm / _FLUENCE_PIXEL_MM, *frame, terma)


@kernel(fastmath=True)
def _trace_rays(
    density: FloatArray,
    depth_curve: FloatArray,
    rows_per_voxel: float,
    axes: FloatArray,
    source: FloatArray,
    low: FloatArray,
    ray_step: float,
    first_distance: float,
    attenuation: FloatArray,
) -> None:
    """Fill `attenuation` (u, v, distance along the beam's axis) with the depth curve times the inverse square."""
    nz, ny, nx = density.shape
    for i in range(attenuation.shape[0]):
        for j in range(attenuation.shape[1]):
            u, v = low[0] + i * ray_step, low[1] + j * ray_step
            dx = axes[2, 0] + u * axes[0, 0] + v * axes[1, 0]
            dy = axes[2, 1] + u * axes[0, 1] + v * axes[1, 1]
            dz = axes[2, 2] + u * axes[0, 2] + v * axes[1, 2]
            secant_squared = 1 + u * u + v * v
            rows_per_step, row = rows_per_voxel * np.sqrt(secant_squared), 0.5
            for k in range(attenuation.shape[2]):
                distance = first_distance + k
                inverse_square = 1 / (secant_squared * (distance * ray_step) ** 2)
                attenuation[i, j, k] = depth_curve[min(int(row), len(depth_curve) - 1)] * inverse_square
                distance += 0.5
                x, y, z = source[0] + distance * dx, source[1] + distance * dy, source[2] + distance * dz
                if 0 < x < nx - 1 and 0 < y < ny - 1 and 0 < z < nz - 1:
                    row += rows_per_step * interpolate_trilinear(density, z, y, x)


@helper
def _clip_interval(first: float, last: float, offset: float, slope: float) -> tuple[float, float]:
    """Return the part of the interval where offset + slope * x >= 0."""
    if abs(slope) < 1e-12:
        return first, last if offset >= 0 else -1.0
    return (max(first, -offset / slope), last) if slope > 0 else (first, min(last, -offset / slope))


@kernel(fastmath=True)
def _accumulate_terma(
    attenuation: FloatArray,
    fluence: FloatArray,
    high: FloatArray,
    pixels_per_slope: float,
    axes: FloatArray,
    source: FloatArray,
    low: FloatArray,
    ray_step: float,
    first_distance: float,
    terma: FloatArray,
) -> None:
    """Add fluence times attenuation to each voxel whose ray has slopes from `low` to `high`."""
    nz, ny, nx = terma.shape
    du, dv, dw = axes[0, 0], axes[1, 0], axes[2, 0]
    f32, one = np.float32, np.uint32(1)
    us, vs, ws = np.empty(nx, f32), np.empty(nx, f32), np.empty(nx, f32)
    low_u, low_v, pixel_scale, ray_scale = f32(low[0]), f32(low[1]), f32(pixels_per_slope), f32(1 / ray_step)
    last_u, last_v = np.uint32(fluence.shape[0] - 2), np.uint32(fluence.shape[1] - 2)
    for k in range(nz):
        for j in range(ny):
            x, y, z = -source[0], j - source[1], k - source[2]
            u0 = du * x + axes[0, 1] * y + axes[0, 2] * z
            v0 = dv * x + axes[1, 1] * y + axes[1, 2] * z
            w0 = dw * x + axes[2, 1] * y + axes[2, 2] * z
            first, last = _clip_interval(0.0, nx - 1.0, u0 - low[0] * w0, du - low[0] * dw)
            first, last = _clip_interval(first, last, high[0] * w0 - u0, high[0] * dw - du)
            first, last = _clip_interval(first, last, v0 - low[1] * w0, dv - low[1] * dw)
            first, last = _clip_interval(first, last, high[1] * w0 - v0, high[1] * dw - dv)
            if first > last:
                continue
            # Two loops, since only the first can use SIMD instructions.
            start = int(np.ceil(first))
            count, row = np.uint32(max(int(last) + 1 - start, 0)), terma[k, j, start:]
            u1, v1, w1 = f32(u0 + start * du), f32(v0 + start * dv), f32(w0 + start * dw)
            for i in range(count):
                w = w1 + f32(i) * f32(dw)
                inverse = f32(1) / w
                us[i] = max((u1 + f32(i) * f32(du)) * inverse - low_u, f32(0))
                vs[i] = max((v1 + f32(i) * f32(dv)) * inverse - low_v, f32(0))
                ws[i] = max(w - f32(first_distance), f32(0))
            for i in range(count):
                a, b = us[i] * pixel_scale, vs[i] * pixel_scale
                m, n = min(np.uint32(a), last_u), min(np.uint32(b), last_v)
                a, b = a - f32(m), b - f32(n)
                below = fluence[m, n] + b * (fluence[m, n + one] - fluence[m, n])
                above = fluence[m + one, n] + b * (fluence[m + one, n + one] - fluence[m + one, n])
                factor = interpolate_trilinear(attenuation, us[i] * ray_scale, vs[i] * ray_scale, ws[i])
                row[i] += (below + a * (above - below)) * factor
