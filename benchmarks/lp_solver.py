"""Time the forward and inverse linear programs against HiGHS, on a simulated prostate patient.

Times are CPU seconds on one thread. Ours include setting the problem up; HiGHS's do not. Its simplex method
is slower than its interior point on these.
"""

import time

import numpy as np
from scipy.optimize import linprog
from threadpoolctl import threadpool_limits

from benchmarks.peers import ComparisonRow
from kbp_core.domain.case import Structure
from kbp_core.domain.objectives import Objective
from kbp_core.domain.prescription import Prescription
from kbp_core.domain.setup import Beams, Setup
from kbp_core.dose.builtin import BuiltinEngine
from kbp_core.geometry.derive import combine_shapes, expand_shape
from kbp_core.optimize.lp import Limit, LinearProblem, Term
from kbp_core.simulate.pelvis import create_pelvis_case
from tests.support import highs_oracle as oracle
from tests.support.water_phantom import DENSITY_TABLE

ROLES = ("body", "ctv", "ptv", "bladder", "rectum", "femur_l", "femur_r")
WEIGHTS = {"bladder": 0.6, "rectum": 0.34, "ring": 0.04, "femur_l": 0.01, "femur_r": 0.01}
PAST_GY = {"bladder": 4.5, "rectum": 7.0, "ring": 11.5, "femur_l": 30.0, "femur_r": 30.0}
FLUENCE_CAP = 4.0


def compute_influence(seed, *, beamlet_mm, grid_mm):
    """Return a simulated patient's dose influence, and the voxel indices of each role."""
    case = create_pelvis_case(seed)
    structures = dict(zip(ROLES, case.structures, strict=True))
    ptv = structures["ptv"].shape
    structures["ring"] = Structure("Ring", combine_shapes(expand_shape(ptv, 15), "difference", ptv))
    beams = Beams((40, 80, 110, 250, 280, 310, 355), tuple(ptv.centre_mm), beamlet_mm)
    objectives = (Objective("ptv", "SquaredDeviation", 1, 78),)
    setup = Setup(
        case.ct, DENSITY_TABLE, structures, ("ptv",), Prescription(78, 39), beams, grid_mm, objectives
    )
    return BuiltinEngine().influence(setup), {role: setup.voxels(role) for role in structures}


def build_paper_problem(voxels):
    terms = [Term(role, voxels[role], "overdose", 50) for role in ("bladder", "rectum", "ring")]
    terms += [Term(role, voxels[role], "max") for role in ("femur_l", "femur_r")]
    limits = [Limit("ctv", voxels["ctv"], min_gy=78), Limit("ptv", voxels["ptv"], min_gy=74.1)]
    return terms, [*limits, Limit("body", voxels["body"], max_gy=81.9)]


def build_matrix_without_body():
    """Return the influence matrix and each role's row indices, without the body: it is too large for HiGHS."""
    influence, voxels = compute_influence(1, beamlet_mm=15, grid_mm=3.23)
    del voxels["body"]
    voxels["body"] = included = np.unique(np.concatenate(list(voxels.values())))
    return influence.rows(included), {
        role: np.searchsorted(included, indices) for role, indices in voxels.items()
    }


def time_call(function, *arguments, **options):
    start = time.process_time()
    return function(*arguments, **options), time.process_time() - start


def generate_rows(options):
    matrix, voxels = build_matrix_without_body()
    terms, limits = build_paper_problem(voxels)

    def solve(direction, term_values):
        problem = LinearProblem(oracle.MatrixInfluence(matrix), terms, limits, fluence_cap=FLUENCE_CAP)
        return getattr(problem, direction)(term_values)

    for direction, term_values in [("forward", WEIGHTS), ("inverse", PAST_GY)][: 1 + options.slow]:
        with threadpool_limits(1):
            solve(direction, term_values)  # loads the compiled kernels
            result, ours_s = time_call(solve, direction, term_values)
            arguments = getattr(oracle, direction)(
                matrix, terms, limits, FLUENCE_CAP, term_values, result.relaxation
            )
            highs_result, highs_s = time_call(linprog, **arguments, method="highs-ipm")
        optimum = result.objective if direction == "forward" else result.gap_ratio
        yield ComparisonRow(
            f"{direction.capitalize()} LP, {matrix.shape[0]:,} voxels by {matrix.shape[1]} beamlets",
            f"{ours_s:.2f} s",
            f"HiGHS interior point: {highs_s:.0f} s, to within {abs(optimum / highs_result.fun - 1):.0e} of ours",
            f"({highs_s / ours_s:.0f})",
        )
