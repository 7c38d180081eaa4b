"""Transport of released energy along a fixed set of cones through a density grid.

Along a cone's axis, the dose D of a kernel term obeys dD/ds = density * (S - D) / range, where S is the
term's share of the TERMA. Each cone crosses the grid plane by plane. Between two planes S is linear, and the
upstream point is interpolated bilinearly, which spreads the energy over the cone's width.
"""

from functools import cache

import numpy as np

from kbp_core.dose.threads import map_in_threads
from kbp_core.geometry.grid import FloatArray
from kbp_core.jit import kernel

# Of each face of a cube. Even, or a beam along an axis would keep a whole cone inside its field.
CONES_PER_EDGE = 4
FACES = [(axis, sign) for axis in range(3) for sign in (1, -1)]  # an axis indexes (z, y, x)


@cache
def create_cones() -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return one face's slopes (n, 2), and all faces' unit directions (6 n, 3) as (x, y, z) and solid angles."""
    edges = np.tan(np.linspace(-np.pi / 4, np.pi / 4, 2 * CONES_PER_EDGE + 1))
    slopes = np.stack(np.meshgrid(edges[1::2], edges[1::2], indexing="ij"), axis=2).reshape(-1, 2)
    p, q = np.meshgrid(edges[::2], edges[::2], indexing="ij")
    solid_angles = np.diff(np.diff(np.arctan(p * q / np.sqrt(1 + p**2 + q**2)), axis=0), axis=1).ravel()
    directions = np.concatenate([np.insert(slopes, axis, sign, axis=1) for axis, sign in FACES])[:, ::-1]
    return slopes, directions / np.linalg.norm(directions, axis=1, keepdims=True), np.tile(solid_angles, 6)


def transport_energy(
    density: FloatArray, terma: FloatArray, energies: FloatArray, ranges_voxels: FloatArray
) -> FloatArray:
    """Return the float32 dose (z, y, x) on a grid of cubic voxels, beyond which is vacuum.

    `terma` is (beam groups, z, y, x), and `energies` (cones, terms, beam groups) is the fraction of a group's
    TERMA that each term sends into each cone of `create_cones`.
    """
    slopes = create_cones()[0]
    by_face = np.ascontiguousarray(energies, np.float32).reshape(len(FACES), len(slopes), *energies.shape[1:])

    def sweep_axis(axis: int) -> FloatArray:
        # Each plane is contiguous and has a border of one voxel, so that one flat loop covers it.
        planes = np.pad(np.moveaxis(density, axis, 0), ((0, 0), (1, 1), (1, 1)))
        sources = np.zeros((len(planes), len(terma), *planes.shape[1:]), np.float32)
        sources[:, :, 1:-1, 1:-1] = np.moveaxis(terma, axis + 1, 0)
        flat_density = np.ascontiguousarray(planes, np.float32).reshape(len(planes), -1)
        flat_sources, dose = sources.reshape(*sources.shape[:2], -1), np.zeros_like(flat_density)
        for sign in 1, -1:
            face_energies = by_face[FACES.index((axis, sign))]
            _sweep_face(
                flat_density, flat_sources, face_energies, ranges_voxels, slopes, sign, planes.shape[2], dose
            )
        return np.moveaxis(dose.reshape(planes.shape)[:, 1:-1, 1:-1], 0, axis)

    first, second, third = map_in_threads(sweep_axis, range(3))
    return first + second + third


@kernel(fastmath=True)
def _sweep_face(
    density: FloatArray,
    terma: FloatArray,
    energies: FloatArray,
    ranges_voxels: FloatArray,
    slopes: FloatArray,
    sign: int,
    row_length: int,
    dose: FloatArray,
) -> None:
    """Add to `dose` (planes, voxels) that of the cones which cross the planes in the direction `sign`."""
    plane_count, _, size = terma.shape
    cone_count, term_count = energies.shape[:2]
    # By the parity of the step: S, and D - S, of each cone and term.
    sources = np.zeros((2, cone_count, term_count, size), np.float32)
    excesses = np.zeros((2, cone_count, term_count, size), np.float32)
    vacuum, step_density = np.zeros(size, np.float32), np.zeros(size, np.float32)
    start, count = np.uint64(row_length + 1), np.uint64(size - 2 * row_length - 2)
    for step in range(plane_count):
        plane = step if sign > 0 else plane_count - 1 - step
        here, before, out = density[plane], density[plane - sign] if step else vacuum, dose[plane]
        for cone in range(cone_count):
            p, q = slopes[cone, 0], slopes[cone, 1]
            row_shift, column_shift = -row_length if p > 0 else row_length, -1 if q > 0 else 1
            at_q, at_p = np.uint64(row_length + 1 + column_shift), np.uint64(row_length + 1 + row_shift)
            at_pq = np.uint64(row_length + 1 + row_shift + column_shift)
            p, q = abs(p), abs(q)
            w, w_q = np.float32((1 - p) * (1 - q)), np.float32((1 - p) * q)
            w_p, w_pq = np.float32(p * (1 - q)), np.float32(p * q)
            for i in range(count):
                upstream = w * before[start + i] + w_q * before[at_q + i]
                step_density[i] = (
                    here[start + i] + upstream + w_p * before[at_p + i] + w_pq * before[at_pq + i]
                )
            for term in range(term_count):
                source, excess = sources[step & 1, cone, term], excesses[step & 1, cone, term]
                old_source, old_excess = sources[~step & 1, cone, term], excesses[~step & 1, cone, term]
                _mix_groups(terma[plane], energies[cone, term], source)
                half_step = np.float32(0.5 * np.sqrt(1 + p * p + q * q) / ranges_voxels[term])
                for i in range(count):
                    s = w * old_source[start + i] + w_q * old_source[at_q + i]
                    s += w_p * old_source[at_p + i] + w_pq * old_source[at_pq + i]
                    e = w * old_excess[start + i] + w_q * old_excess[at_q + i]
                    e += w_p * old_excess[at_p + i] + w_pq * old_excess[at_pq + i]
                    # With exp(t) taken as 1 + t * series, doses stay positive and the mean range is exact.
                    t = half_step * step_density[i]
                    series = np.float32(1) + t * (
                        np.float32(1 / 2) + t * (np.float32(1 / 6) + t * np.float32(1 / 24))
                    )
                    e = (e - series * (source[start + i] - s)) / (np.float32(1) + t * series)
                    # Denormal numbers would slow the loop many times over.
                    excess[start + i] = e if abs(e) > np.float32(1e-20) else np.float32(0)
                for i in range(count):
                    out[start + i] += source[start + i] + excess[start + i]
                for row_start in range(row_length, size, row_length):
                    excess[row_start - 1] = excess[row_start] = 0


@kernel(fastmath=True)
def _mix_groups(terma: FloatArray, energies: FloatArray, source: FloatArray) -> None:
    """Set `source` to `energies @ terma`, four groups at a time."""
    last = len(energies) - 1
    for i in range(len(source)):
        source[i] = 0
    for group in range(0, last + 1, 4):
        a, b = terma[group], terma[min(group + 1, last)]
        c, d = terma[min(group + 2, last)], terma[min(group + 3, last)]
        w_a, w_b = energies[group], energies[group + 1] if group + 1 <= last else np.float32(0)
        w_c = energies[group + 2] if group + 2 <= last else np.float32(0)
        w_d = energies[group + 3] if group + 3 <= last else np.float32(0)
        for i in range(len(source)):
            source[i] += w_a * a[i] + w_b * b[i] + w_c * c[i] + w_d * d[i]
