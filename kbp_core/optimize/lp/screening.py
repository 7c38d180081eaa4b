"""Constraint screening: solving a large program as a sequence of small ones.

The first iterations use a random sample of the voxels. Later ones use only the voxels whose dose is near a
bound or a hinge's threshold: the other bounds are omitted, and the other hinges are replaced by zero or by a
linear term. This is a relaxation, so a solution at which no screened voxel has crossed its level is exact.
The selection is updated every few iterations.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import numpy as np

from kbp_core.geometry.grid import FloatArray, Mask
from kbp_core.optimize.lp.interior import TOLERANCE, InteriorPointSolver, Iterate, create_initial_point
from kbp_core.optimize.lp.program import LinearProgram

# Sizes, as multiples of the number of beamlets.
_SAMPLE_SIZE = 6  # rows in the first iterations
_PERMANENT_ROWS = 1  # random rows that are always active, so that every region is constrained
_ACTIVE_EARLY, _ACTIVE_LATE = 10, 3  # inequalities, at an error of 0.1 or more and of 0.0003 or less

_MIN_SAMPLE_ERROR = 3.0  # below it, the sample's iterate is too near the boundary to recover from
_ITERATIONS_PER_SELECTION = 3  # between two selections
# Errors down to which a selection starts with, and continues with, products in single precision.
_OPERATOR_START_ERROR, _OPERATOR_STOP_ERROR = 2e-3, 2e-4
_WARM_START_FRACTION = 0.975  # of the previous optimum, in its blend with a centred point


def iterate_with_screening(
    method: InteriorPointSolver, program: LinearProgram, start: Iterate | FloatArray
) -> Iterator[Iterate]:
    """Yield successive iterates, from a vector x or from an iterate of `program` before bounds were appended.

    Inequalities that were screened out have a dual of 0.
    """
    width, scale_gy = program.beamlet_count + 50, method.dose_scale_gy
    random_ranks = np.random.default_rng(0).random(len(program.matrix)) * len(program.matrix)
    use_all_rows = not method.options.use_approximations or len(program.matrix) < _SAMPLE_SIZE * width
    exact_program = replace(program, matrix=program.matrix.drop_operator())
    if use_all_rows:
        program = exact_program
    if isinstance(start, Iterate):
        padding = (0, len(program.level) - len(start.slacks))
        point = replace(start, slacks=np.pad(start.slacks, padding), duals=np.pad(start.duals, padding))
    elif use_all_rows:
        point = create_initial_point(program, start, scale_gy)
    else:
        point = _solve_sample(method, program, start, random_ranks < _SAMPLE_SIZE * width)

    violation_gy = _compute_violations_gy(program, point.x)
    always_active = use_all_rows | (random_ranks < _PERMANENT_ROWS * width)[program.row]
    if use_all_rows:
        yield from method.iterate(
            program, _restrict_point(program, point, violation_gy, always_active, scale_gy)
        )
    while True:
        count = int(width * np.interp(np.log10(point.error), [-3.5, -1], [_ACTIVE_LATE, _ACTIVE_EARLY]))
        active = always_active | _select_nearest(
            program, violation_gy, method.estimate_dose_variance(program.matrix), count
        )
        is_exact = point.error < _OPERATOR_START_ERROR or not program.matrix.create_operator
        subprogram = _build_subprogram(exact_program if is_exact else program, active, violation_gy > 0)
        for iterate in islice(
            method.iterate(subprogram, _restrict_point(program, point, violation_gy, active, scale_gy)),
            _ITERATIONS_PER_SELECTION,
        ):
            if iterate.error <= (TOLERANCE if is_exact else _OPERATOR_STOP_ERROR):
                break
        if not is_exact:
            iterate = replace(iterate, error=max(iterate.error, _OPERATOR_STOP_ERROR))
        new_violation_gy = _compute_violations_gy(program, iterate.x)
        crossed = ~active & ((new_violation_gy > 0) != (violation_gy > 0))
        always_active |= crossed & (iterate.error < 1e-2)
        if crossed.any() and iterate.error < 1e-4:
            method.prepare_restart()
            continue  # so near the boundary, repeating the iterations is faster than recovering
        point, violation_gy = _extend_point(program, iterate, active), new_violation_gy
        yield point


def create_warm_start(
    program: LinearProgram, optimum: Iterate, x: FloatArray, dose_scale_gy: float
) -> Iterate:
    """Blend the `optimum` for another cost with a centred point at `x`. `program` has no budgets.

    See Skajaa, Andersen and Ye, Math. Prog. Comp. 5, 1 (2013).
    """
    violation_gy, count = _compute_violations_gy(program, optimum.x), len(program.hinge.row)
    duals = np.pad(optimum.duals, (0, len(program.level) - len(optimum.duals)))
    totals = duals[program.hinges] + duals[program.excesses]
    fractions = np.divide(
        duals[program.hinges], totals, out=1.0 * (violation_gy[:count] > 0), where=totals > 0
    )
    duals[program.hinges], duals[program.excesses] = np.array([fractions, 1 - fractions]) * program.hinge_cost
    slacks = np.maximum(-program.compute_residuals(optimum.x, np.maximum(violation_gy[:count], 0)), 0)
    centre = create_initial_point(program, x, dose_scale_gy)
    x, slacks, duals = (
        _WARM_START_FRACTION * previous + (1 - _WARM_START_FRACTION) * centred
        for previous, centred in ((optimum.x, centre.x), (slacks, centre.slacks), (duals, centre.duals))
    )
    return Iterate(x, slacks[program.excesses], slacks, duals, 1 - _WARM_START_FRACTION)


def _select_nearest(
    program: LinearProgram, violation_gy: FloatArray, dose_variance: FloatArray, count: int
) -> Mask:
    """Select every violated bound, and about `count` hinges and bounds that are likeliest to cross their
    level.
    """
    distance = np.abs(violation_gy) / (dose_variance[program.row] + 1e-30) ** 0.25
    bounds = slice(len(program.hinge.row), None)
    distance[bounds][violation_gy[bounds] > 0] = 0
    rank = min(count, len(distance) - 1)
    return distance <= np.partition(distance, rank)[rank]


def _compute_violations_gy(program: LinearProgram, x: FloatArray) -> FloatArray:
    """Return the signed amount by which each hinge and bound exceeds its level at `x`."""
    return (program.compute_left_sides(x) - program.level)[program.voxel_constraints]


def _expand_mask(program: LinearProgram, active: Mask) -> Mask:
    """Expand a mask over hinges and bounds to a mask over all inequalities."""
    return np.concatenate([np.ones(program.excesses.start, bool), active[: len(program.hinge.row)], active])


def _solve_sample(method: InteriorPointSolver, program: LinearProgram, x: FloatArray, rows: Mask) -> Iterate:
    """Take the first iterations on the sampled `rows`, and return an iterate of the full program."""
    active = rows[program.row]
    hinges, terms = program.hinge.group, len(program.hinge_weights)
    sampled_counts = np.bincount(hinges[active[: len(hinges)]], minlength=terms)
    sample = replace(
        _build_subprogram(program, active, np.zeros_like(active)),
        hinge_weights=1 / np.maximum(sampled_counts, 1),
    )
    points = method.iterate(sample, create_initial_point(sample, x, method.dose_scale_gy))
    point = _extend_point(program, next(p for p in points if p.error < _MIN_SAMPLE_ERROR), active)
    point.duals[program.excesses.start :] = 0  # each represented many voxels
    return point


def _build_subprogram(program: LinearProgram, active: Mask, above: Mask) -> LinearProgram:
    """Build the program of the `active` hinges and bounds. Other hinges are linear where `above`, or else 0."""
    count, terms = len(program.hinge.row), len(program.hinge_weights)
    linear = program.hinge[(above & ~active)[:count]]
    slopes = np.zeros((terms, len(program.cost)))
    for term in np.unique(linear.group):
        selected = linear.group == term
        program.matrix.add_rows(
            slopes[term],
            linear.row[selected],
            program.hinge_weights[term] * linear.sign[selected],
        )
    levels = program.hinge_weights * np.bincount(linear.group, linear.level_gy, terms)
    used = np.zeros(len(program.matrix), bool)
    used[program.row[active]] = True
    renumbered = np.cumsum(used) - 1
    hinge, bound = program.hinge[active[:count]], program.bound[active[count:]]
    budgets = len(program.budget)
    return replace(
        program,
        matrix=program.matrix.select_rows(used),
        hinge=replace(hinge, row=renumbered[hinge.row]),
        bound=replace(bound, row=renumbered[bound.row]),
        cost=program.cost + program.term_cost @ slopes,
        fixed_cost=-float(program.term_cost @ levels),
        budget=program.budget + slopes[:budgets],
        budget_level=levels[:budgets],
    )


def _extend_point(program: LinearProgram, point: Iterate, active: Mask) -> Iterate:
    """Convert an iterate of the subprogram of `active` to one of the full `program`."""
    slacks, duals = np.zeros((2, len(program.level)))
    stacked = _expand_mask(program, active)
    slacks[stacked], duals[stacked] = point.slacks, point.duals
    return Iterate(point.x, slacks[program.excesses], slacks, duals, point.error)


def _restrict_point(
    program: LinearProgram, point: Iterate, violation_gy: FloatArray, active: Mask, dose_scale_gy: float
) -> Iterate:
    """Convert an iterate of `program` to one of a subprogram.

    Entering inequalities start on the central path.
    """
    entering = point.duals == 0
    centre = np.mean((point.slacks * point.duals / program.centering_weights)[~entering])
    count = len(program.hinge.row)
    # A hinge's two duals, centre / slack each, sum to its cost, and its slacks differ by violation_gy.
    excess_cost = program.compute_excess_costs(point.duals[program.budgets])
    smoothing_gy, half_gy = centre / excess_cost, np.abs(violation_gy[:count]) / 2
    min_slack_gy = smoothing_gy + smoothing_gy**2 / (np.hypot(half_gy, smoothing_gy) + half_gy)
    initial_slacks = np.ones(len(program.level))
    initial_slacks[program.excesses] = min_slack_gy + np.maximum(violation_gy[:count], 0)
    initial_slacks[program.hinges] = min_slack_gy + np.maximum(-violation_gy[:count], 0)
    initial_slacks[program.bounds] = np.maximum(
        np.abs(violation_gy[count:]),
        np.where(violation_gy[count:] > 0, 0.01, min(point.error, 0.01)) * dose_scale_gy,
    )
    slacks = np.where(entering, initial_slacks, point.slacks)
    duals = np.where(entering, centre / initial_slacks, point.duals)
    stacked = _expand_mask(program, active)
    return Iterate(point.x, slacks[program.excesses][active[:count]], slacks[stacked], duals[stacked])
