"""A water cylinder with a spherical target, and organs at chosen distances from it."""

from dataclasses import replace

import numpy as np

from kbp_core.domain.case import Structure
from kbp_core.domain.density import create_water_ct
from kbp_core.domain.prescription import Prescription
from kbp_core.domain.setup import Beams, Setup
from kbp_core.dose.builtin import BuiltinEngine
from kbp_core.dose.registry import create_algorithm
from kbp_core.evaluation.dvh import compute_dvh
from kbp_core.optimize.stock import StockProblem
from kbp_core.planning.autoplan.goals import PlanningGoal, PlanningTask
from kbp_core.planning.autoplan.loop import optimize_to_goals
from kbp_core.planning.autoplan.objectives import COVERAGE_KINDS, derive_objectives
from kbp_core.planning.autoplan.solvers import FluenceSolver
from kbp_core.planning.goal_objectives import add_helper_structures
from tests.support.shapes import make_circle, make_prism, make_sphere

GRID_MM = 4.0
_HEIGHTS_MM = np.arange(-48.0, 49, 2)


def create_cylinder(x_mm, y_mm, radius_mm, half_length_mm=29):
    return make_prism([make_circle(x_mm, y_mm, radius_mm, 60)], -half_length_mm, half_length_mm, _HEIGHTS_MM)


SHAPES = {
    "body": create_cylinder(0, 0, 85, 47),
    "ptv": make_sphere((0, 0, 0), 20, _HEIGHTS_MM),
    "boost": make_sphere((0, -4, 0), 10, _HEIGHTS_MM),
    "node": make_sphere((45, 0, 0), 12, _HEIGHTS_MM),
    "superficial": make_sphere((0, -70, 0), 15, _HEIGHTS_MM),
    "posterior": create_cylinder(0, 32, 11),
    "anterior": create_cylinder(0, -32, 11),
    "adjacent": create_cylinder(0, 27, 6),
    "overlapping": create_cylinder(0, 22, 11),
}


def create_coverage_goal(dose_gy=57, role="ptv", priority=1):
    return PlanningGoal(role, "d98_gy", ">=", dose_gy, priority=priority)


def create_task(*goals, target_doses_gy=None, fraction_count=30, **options):
    structures = {role: Structure(role, shape) for role, shape in SHAPES.items()}
    return PlanningTask(structures, target_doses_gy or {"ptv": 60}, fraction_count, goals, GRID_MM, **options)


def create_problem(task, beamlet_mm=8.0):
    template = derive_objectives(task)
    beams = Beams(tuple(np.arange(7) * 360 / 7), (0.0, 0.0, 0.0), beamlet_mm)
    prescription = Prescription(task.reference_gy, task.fraction_count)
    density_table = ((-1000.0, 0.001), (0.0, 1.0), (3000.0, 2.5))
    structures = {"body": task.structures["body"]}
    setup = Setup(
        create_water_ct(SHAPES["body"]), density_table, structures, (), prescription, beams, GRID_MM, ()
    )
    raised_roles = [o.role for o in template.build_objectives() if o.kind in COVERAGE_KINDS]
    setup = replace(add_helper_structures(setup, template), targets=tuple(dict.fromkeys(raised_roles)))
    return template, StockProblem(BuiltinEngine().influence(setup))


def create_solver(problem):
    return FluenceSolver(problem, create_algorithm("pencil-beam"))


def plan_task(task):
    template, problem = create_problem(task)
    return optimize_to_goals(template, create_solver(problem))


def measure_metric(result, role, metric):
    return compute_dvh(SHAPES[role], result.solution.dose).metric(metric)
