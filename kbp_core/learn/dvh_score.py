"""The metrics of OpenKBP's DVH score (Babier et al., Med. Phys. 48, 5549, 2021).

The score is the mean absolute error over all these metrics, of every structure of every patient.
"""

import numpy as np

from kbp_core.geometry.grid import Image
from kbp_core.geometry.shape import Shape

METRICS = ("d99_gy", "d95_gy", "d1_gy", "mean_gy", "d0.1cc_gy")


def get_scored_metrics(is_target: bool) -> tuple[str, ...]:
    """Return the names of the metrics that the score uses for a target or for an organ."""
    return METRICS[:3] if is_target else METRICS[3:]


def compute_voxel_metrics(shape: Shape, dose: Image) -> dict[str, float]:
    """Compute METRICS from the dose voxels whose centres lie in `shape`, as the OpenKBP challenge does.

    0.1 cc is rounded to whole voxels, and percentiles are interpolated linearly between ranks.

    Parameters
    ----------
    shape
        The structure.
    dose
        The dose in Gy.

    Returns
    -------
    dict[str, float]
        The metrics in Gy by name. Empty if no voxel centre lies in `shape`.
    """
    doses_gy = dose.values[shape.rasterize(dose.grid)].astype(float)
    if not len(doses_gy):
        return {}
    voxels_per_tenth_cc = max(1, round(100 / float(np.prod(dose.grid.spacing_mm))))
    *target_metrics, near_max_gy = np.quantile(
        doses_gy, [0.01, 0.05, 0.99, max(1 - voxels_per_tenth_cc / len(doses_gy), 0)]
    ).tolist()
    return dict(zip(METRICS, [*target_metrics, float(doses_gy.mean()), near_max_gy], strict=True))
