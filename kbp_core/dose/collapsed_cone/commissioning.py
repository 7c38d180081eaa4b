"""Fit the collapsed cone's beam model to a pencil-beam machine, so that both give the same dose in water."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from kbp_core.domain.fluence import compute_normal_cdf
from kbp_core.domain.machine import DEPTH_STEP_MM, FWHM_PER_SIGMA, PIXEL_MM, Machine
from kbp_core.dose.collapsed_cone.point_kernel import PointKernel, load_kernels
from kbp_core.dose.machine import load_bundled_machine
from kbp_core.geometry.grid import FloatArray

_ISOCENTER_DEPTH_MM = 100.0
_FIELD_SIDES_MM = (10.0, 20.0, 40.0, 70.0, 100.0)
_AXIS_DEPTHS_MM = (9.0, 15.0, 30.0, 60.0, 100.0, 150.0, 210.0, 280.0)
_EDGE_OFFSETS_MM = (-8.0, -4.0, -2.0, 2.0, 4.0, 8.0, 20.0)
_PENUMBRA_FACTORS = (0.55, 1.0, 2.5)  # widths of the source's Gaussians, relative to the machine's penumbra
_HEAD_SCATTER_SIGMA_MM = 18.0
# Of the depth curve's exponentials, relative to the machine's. The steepest stands for electron contamination.
_ATTENUATION_FACTORS = (0.5, 1.0, 2.0, 20.0)
_SAMPLE_COUNT = 1597  # a Fibonacci number, for the golden-ratio lattice
_BLUR_CUTOFF_SIGMAS = 2.2
# Electrons start along the beam and scatter late, so they leave tissue at wider angles than the straight lines
# that fit their dose in water. The kernel's lobes are therefore widened, and the forward reach that this removes
# is travelled along the ray first. The factor is chosen on Monte Carlo of a lung slab in a 2 cm field.
_CONCENTRATION_FACTOR = 0.5
# Empirical, from lung plans: without it, small fields in lung get about 1.5 % more dose than in Monte Carlo.
# In water, the fitted source makes up for it.
_RANGE_CORRECTION = 1.05
_DIFFUSION = 0.16  # variance that bilinear interpolation adds, in voxels squared per voxel of path


@dataclass(frozen=True, eq=False)
class BeamModel:
    """TERMA is the blurred fluence, times a depth curve, times the inverse square of the source distance."""

    sad_mm: float
    blur_sigmas_mm: FloatArray  # Gaussians in the isocentre plane
    blur_weights: FloatArray  # they sum to 1
    attenuations_per_mm: FloatArray  # exponentials in water-equivalent depth
    attenuation_weights: FloatArray  # Gy per unit weight
    advance_mm: (
        float  # the mean distance that released energy travels along its ray, before the kernels apply
    )
    electron_kernel: PointKernel
    scatter_kernel: PointKernel
    max_residual: float  # on the axis beyond the build-up, as a fraction of the field's highest dose

    @property
    def blur_margin_mm(self) -> float:
        """The distance from an open cell beyond which fluence is neglected."""
        return _BLUR_CUTOFF_SIGMAS * float(self.blur_sigmas_mm.max())


@lru_cache(maxsize=4)
def commission_beam_model(
    machine: Machine, electron_spacing_mm: float = 0.0, scatter_spacing_mm: float = 0.0
) -> BeamModel:
    """Fit the source's blur, the depth curve and the amount of scatter to square fields of `machine` in water.

    Transport on a grid blurs the dose, and the fit allows for that by a sharper source. Spacings of 0 give the
    physical source.
    """
    from scipy.optimize import least_squares

    electron, scatter = load_kernels()
    # Electrons cause the fastest build-up, so its length gives their range at another energy.
    range_factor = load_bundled_machine().buildup_per_mm.max() / machine.buildup_per_mm.max()
    electron = electron.scale(range_factor=_RANGE_CORRECTION * range_factor)
    electron, advance_mm = electron.widen(_CONCENTRATION_FACTOR)
    penumbra_sigma_mm = machine.penumbra_fwhm_mm / FWHM_PER_SIGMA
    sigmas_mm = np.r_[penumbra_sigma_mm * np.array(_PENUMBRA_FACTORS), _HEAD_SCATTER_SIGMA_MM]
    attenuations_per_mm = machine.attenuation_per_mm * np.array(_ATTENUATION_FACTORS)

    # Rows of (field side, distance from the axis in the isocentre plane, depth).
    points_mm = np.array(
        [(side, 0, depth) for side in _FIELD_SIDES_MM for depth in _AXIS_DEPTHS_MM]
        + [(side, side / 2 + offset, 100) for side in _FIELD_SIDES_MM[1:3] for offset in _EDGE_OFFSETS_MM]
    )
    expected = _compute_pencil_beam_dose(machine, penumbra_sigma_mm, points_mm)
    scales = np.array([expected[points_mm[:, 0] == side].max() for side in points_mm[:, 0]])
    electron_basis, scatter_basis = (
        _compute_water_basis(
            part, *variance, machine.sad_mm, sigmas_mm, attenuations_per_mm, advance_mm, points_mm
        )
        for part, variance in (
            (electron, (0.0, _DIFFUSION * electron_spacing_mm)),
            # Averaging onto the coarse grid and interpolating back add 1/12 and 1/6 of a voxel squared.
            (scatter, (scatter_spacing_mm**2 / 4, _DIFFUSION * scatter_spacing_mm)),
        )
    )

    def split_parameters(values: FloatArray) -> tuple[FloatArray, FloatArray, float]:
        blur_weights = values[: len(sigmas_mm)]
        return blur_weights / blur_weights.sum(), values[len(sigmas_mm) : -1] * scales.max(), values[-1]

    def compute_residuals(values: FloatArray) -> FloatArray:
        blur_weights, attenuation_weights, scatter_factor = split_parameters(values)
        dose = (electron_basis + scatter_factor * scatter_basis) @ attenuation_weights @ blur_weights
        return np.r_[(dose - expected) / scales, values[: len(sigmas_mm)].sum() - 1]

    initial = np.array([0.45, 0.45, 0.05, 0.05, 0.1, 0.6, 0.1, 0.05, 1.0])
    # A machine's smallest fields are often extrapolated. The robust loss keeps them from spoiling the others.
    result = least_squares(compute_residuals, initial, bounds=(0, np.inf), loss="cauchy", f_scale=0.02)
    blur_weights, attenuation_weights, scatter_factor = split_parameters(result.x)
    side_mm, off_axis_mm, depth_mm = points_mm.T
    checked = (side_mm >= 20) & (off_axis_mm == 0) & (depth_mm >= 30)
    return BeamModel(
        sad_mm=machine.sad_mm,
        blur_sigmas_mm=sigmas_mm,
        blur_weights=blur_weights,
        attenuations_per_mm=attenuations_per_mm,
        attenuation_weights=attenuation_weights,
        advance_mm=advance_mm,
        electron_kernel=electron,
        scatter_kernel=scatter.scale(weight_factor=scatter_factor),
        max_residual=float(np.abs(result.fun[:-1][checked]).max()),
    )


def _blur_slit(position_mm: FloatArray, side_mm: FloatArray, sigma_mm: float | FloatArray) -> FloatArray:
    """Return the profile of a centred slit of width `side_mm`, blurred by a Gaussian."""
    return compute_normal_cdf((position_mm + side_mm / 2) / sigma_mm) - compute_normal_cdf(
        (position_mm - side_mm / 2) / sigma_mm
    )


def _compute_pencil_beam_dose(machine: Machine, sigma_mm: float, points_mm: FloatArray) -> FloatArray:
    """Return the machine's dose in water for unit weights, at rows of (field side, off-axis distance, depth)."""
    side_mm, off_axis_mm, depth_mm = points_mm.T
    ssd_mm = machine.sad_mm - _ISOCENTER_DEPTH_MM
    axis_mm = np.arange(-160, 161) * PIXEL_MM
    radii_mm = np.hypot(axis_mm, axis_mm[:, None])
    kernels = machine.kernels_per_mm2[np.abs(machine.ssd_mm - ssd_mm).argmin()]
    planes = np.array([np.interp(radii_mm, machine.radius_mm, radial, right=0) for radial in kernels])
    along_u = _blur_slit(off_axis_mm[:, None] - axis_mm, side_mm[:, None], sigma_mm)
    along_v = _blur_slit(axis_mm, side_mm[:, None], sigma_mm)
    lateral = (along_u @ planes * along_v).sum(axis=2).T * PIXEL_MM**2
    curves = machine.depth_curves[np.rint(depth_mm / DEPTH_STEP_MM).astype(int)]
    return (lateral * curves).sum(axis=1) * (machine.sad_mm / (ssd_mm + depth_mm)) ** 2


def _compute_water_basis(
    kernel: PointKernel,
    variance_mm2: float,
    variance_mm2_per_mm: float,
    sad_mm: float,
    sigmas_mm: FloatArray,
    attenuations_per_mm: FloatArray,
    advance_mm: float,
    points_mm: FloatArray,
) -> FloatArray:
    """Return the dose (points, Gaussians, exponentials) in a water half-space, by quasi-random integration.

    The variances are the transport grid's lateral blur: a constant, and one that grows along a cone.
    """
    index = np.arange(_SAMPLE_COUNT) + 0.5
    polar, azimuth = np.pi * index / _SAMPLE_COUNT, 2 * np.pi * (index * (np.sqrt(2) - 1) % 1)
    # Squaring concentrates the samples near the interaction, where small fields need them.
    uniform = index * (np.sqrt(5) - 1) / 2 % 1
    length_mm = np.outer(-np.log1p(-(uniform**2)), kernel.ranges_mm)
    energies = kernel.distribute_energy(np.cos(polar), np.sin(polar) * uniform).ravel().astype(np.float32)
    unit = np.array([np.sin(polar) * np.cos(azimuth), np.sin(polar) * np.sin(azimuth), np.cos(polar)])
    du_mm, dv_mm, dw_mm = (unit[:, :, None] * length_mm).reshape(3, -1).astype(np.float32)

    side_mm, off_axis_mm, depth_mm = points_mm.T[:, :, None].astype(np.float32)
    ssd_mm = float(sad_mm - _ISOCENTER_DEPTH_MM)
    source_depth_mm = np.maximum(depth_mm - dw_mm, 0)
    projection = float(sad_mm) / (ssd_mm + source_depth_mm)
    u_mm, v_mm = (off_axis_mm * (ssd_mm + depth_mm) / float(sad_mm) - du_mm) * projection, dv_mm * projection
    widths_mm = np.sqrt(sigmas_mm[:, None] ** 2 + variance_mm2 + variance_mm2_per_mm * length_mm.ravel())
    lateral = [
        _blur_slit(u_mm, side_mm, w) * _blur_slit(v_mm, side_mm, w) for w in widths_mm.astype(np.float32)
    ]
    released = energies * projection**2 * -np.expm1(-source_depth_mm / advance_mm)
    axial = [
        released * np.exp(-attenuation * source_depth_mm) for attenuation in attenuations_per_mm.tolist()
    ]
    return (np.stack(lateral, axis=1) @ np.stack(axial, axis=2)).astype(float)
