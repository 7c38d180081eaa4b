"""Run ompmc in independent batches, each cached on disk, so that a run can be resumed or extended."""

import hashlib
import time

import numpy as np
from scipy.special import ndtri
from scipy.stats import qmc

from kbp_core.files import atomic

PHOTON_SPLITTING = 10


def simulate_batches(
    edges_mm, density, fluence_maps, *, sad_mm, photon_count, batch_count, cache_directory, blur=None
):
    """Return the dose (batches, z, y, x) in ompmc's unit, and the processor seconds that all batches took.

    `edges_mm` are the voxel boundaries along (x, y, z). The medium is water of `density` (z, y, x).
    `photon_count` is per batch, after splitting. `blur` is the (sigmas in mm, weights) of Gaussians that
    spread the fluence in the isocentre plane.
    """
    sources_mm, rectangles, weights = list_rectangles(fluence_maps, sad_mm)
    inputs = (
        *edges_mm,
        density,
        sources_mm,
        weights / weights.max(),
        np.array([photon_count, weights.sum()]),
    )
    # Half precision of the scaled values keeps the key stable under rounding differences.
    digest = hashlib.sha256(b"".join(np.float16(a / np.abs(a).max()).tobytes() for a in inputs))
    digest.update(f"{photon_count} {weights.sum():.3g}".encode())
    if blur is not None:
        digest.update(
            np.round([*blur[0], *(10 * blur[1])], 1).tobytes() + np.float16(rectangles[1]).tobytes()
        )
    doses, seconds = [], 0.0
    for batch in range(batch_count):
        path = cache_directory / f"{digest.hexdigest()[:16]}-{batch}.npz"
        if not path.exists():
            start = time.process_time()
            source = (rectangles, weights)
            if blur is not None:
                source = sample_blurred_source(
                    *source, blur, photon_count // PHOTON_SPLITTING // 2, seed=batch
                )
            dose = run_ompmc(edges_mm, density, sources_mm, *source, photon_count, seed=batch + 1)
            with atomic(path) as temporary, temporary.open("wb") as file:
                np.savez(file, dose=np.float32(1e12 * dose), seconds=time.process_time() - start)
        with np.load(path) as stored:
            doses.append(stored["dose"])
            seconds += float(stored["seconds"])
    return np.array(doses), seconds


def list_rectangles(fluence_maps, sad_mm):
    """Return the sources (beams, 3), each open cell's (beam index, corner, side, side), and its photon weight."""
    rectangles, weights = [], []
    for index, beam in enumerate(fluence_maps):
        u, v = beam.weights.nonzero()
        widths_mm, heights_mm = np.diff(beam.u_edges_mm)[u], np.diff(beam.v_edges_mm)[v]
        corners_mm = np.column_stack([beam.u_edges_mm[u], beam.v_edges_mm[v]]) @ beam.axes[:2]
        sides_mm = np.outer(widths_mm, beam.axes[0]), np.outer(heights_mm, beam.axes[1])
        rectangles.append((np.full(len(u), index), beam.isocenter_mm + corners_mm, *sides_mm))
        weights.append(beam.weights[u, v] * widths_mm * heights_mm)
    sources_mm = np.array([beam.isocenter_mm - sad_mm * beam.axes[2] for beam in fluence_maps])
    return (
        sources_mm,
        [np.concatenate(part) for part in zip(*rectangles, strict=True)],
        np.concatenate(weights),
    )


def sample_blurred_source(rectangles, weights, blur, count, *, seed):
    """Return `count` point-like rectangles of equal weight, drawn quasi-randomly from the blurred fluence."""
    uniform = qmc.Halton(6, seed=seed).random(count)
    drawn = np.searchsorted(np.cumsum(weights) / weights.sum(), uniform[:, 0])
    beam_indices, points_mm, *sides_mm = (part[drawn] for part in rectangles)
    sigmas_mm = blur[0][np.searchsorted(np.cumsum(blur[1]), uniform[:, 5])]
    units = [side_mm / np.linalg.norm(side_mm, axis=1, keepdims=True) for side_mm in sides_mm]
    for i in range(2):
        points_mm += (
            uniform[:, [3 + i]] * sides_mm[i] + (sigmas_mm * ndtri(uniform[:, 1 + i]))[:, None] * units[i]
        )
    return (beam_indices, points_mm, 0.01 * units[0], 0.01 * units[1]), np.full(count, weights.sum() / count)


def run_ompmc(edges_mm, density, sources_mm, rectangles, weights, photon_count, *, seed):
    import ompmc

    cube = np.asfortranarray(np.maximum(density.T, 0.001), float)
    geometry = ompmc.Geometry(
        *(edges / 10 for edges in edges_mm), ["H2O700ICRU"], cube, np.ones(cube.shape, np.int32, order="F")
    )
    source = ompmc.BeamletSource(rectangles[0], sources_mm / 10, *(part / 10 for part in rectangles[1:]))
    # Range rejection ends only electrons that cannot leave their voxel.
    physics = ompmc.Physics(n_split=PHOTON_SPLITTING, esave=2.5, seeds=(97, seed))
    history_count = photon_count // PHOTON_SPLITTING
    return ompmc.calc_forward(
        geometry, source, weights, physics=physics, n_histories=history_count, n_batches=2
    )[0].T
