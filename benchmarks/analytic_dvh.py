"""Count the DVH values of analytic cones and cylinders that are off by over 3 %.

python -m benchmarks.analytic_dvh
"""

import numpy as np

from tests.support.analytic_dvh import compute_errors, iter_setups

if __name__ == "__main__":
    for orientation, count in (("upright", 2), ("lying", 6), ("random", 8)):
        errors = np.abs([compute_errors(*setup) for setup in iter_setups(orientation, count)])
        print(
            f"{orientation}: {(errors > 0.03).sum()} of {errors.size}; the worst by {100 * errors.max():.1f} %"
        )
