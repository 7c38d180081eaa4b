import math
from dataclasses import replace

import numpy as np
import pytest

from kbp_core.domain.case import Structure
from kbp_core.errors import InputError
from kbp_core.geometry import derive
from kbp_core.optimize.stock_terms import check_objective
from kbp_core.planning.autoplan.goals import PlanningGoal
from kbp_core.planning.autoplan.objectives import derive_objectives
from kbp_core.planning.autoplan.overlap import estimate_overlap_cc
from tests.support.goal_phantom import SHAPES, create_coverage_goal, create_problem, create_task


@pytest.mark.parametrize(
    ("goal", "expected"),
    [
        (PlanningGoal("posterior", "v30_pct", "<=", 20), [("posterior", "MaxDVH")]),
        (PlanningGoal("posterior", "cv12_cc", ">=", 10), [("posterior", "MaxDVH")]),
        (PlanningGoal("posterior", "cv12_cc", ">=", 500), []),
        (PlanningGoal("posterior", "max_gy", "<=", 40), [("kbp_posterior_PRV", "SquaredOverdosing")]),
        (PlanningGoal("posterior", "mean_gy", "<=", 20), [("posterior", "MeanDose")]),
        (PlanningGoal("ptv", "d50_gy", ">=", 60), [("ptv", "MinDVH")]),
        (PlanningGoal("ptv", "r50", "<=", 4, reference_gy=60), [("body", "MaxDVH")]),
        (
            PlanningGoal("ptv", "ci", ">=", 0.9, reference_gy=60),
            [("kbp_ring_ptv", "SquaredOverdosing"), ("ptv", "SquaredUnderdosing")],
        ),
    ],
    ids=str,
)
def test_each_metric_has_valid_stock_objectives(goal, expected):
    template = derive_objectives(create_task(goal))
    assert [(objective.role, objective.kind) for objective in template.goal_objectives[0]] == expected
    for objective in template.build_objectives():
        check_objective(objective)
        assert objective.role in template.structures


def test_objectives_need_no_contour_operation(monkeypatch):
    for name in ("expand_shape", "combine_shapes"):
        monkeypatch.delattr(derive, name)
    task = create_task(create_coverage_goal(), target_doses_gy={"boost": 70, "ptv": 60})
    assert {"kbp_ptv_padded", "kbp_ptv_only"} <= {o.role for o in derive_objectives(task).build_objectives()}


def test_the_fraction_count_does_not_change_the_balance_of_objectives():
    values = []
    for fraction_count in (15, 30):
        goal = PlanningGoal("posterior", "mean_gy", "<=", 20)
        template, problem = create_problem(
            create_task(create_coverage_goal(), goal, fraction_count=fraction_count)
        )
        gradient = problem.cost(template.build_objectives())(problem.create_uniform_fluence())[1]
        values.append(gradient * fraction_count**2)
    np.testing.assert_allclose(*values, atol=1e-3 * np.abs(values[0]).max())


def test_goals_on_missing_structures_are_ignored_and_no_body_is_needed():
    task = create_task(
        PlanningGoal("bowel", "max_gy", "<=", 50), PlanningGoal("ptv", "r50", "<=", 4, reference_gy=60)
    )
    template = derive_objectives(replace(task, structures={"ptv": Structure("PTV", SHAPES["ptv"])}))
    assert list(map(str, template.goals)) == ["PTV D98% >= 57.0 Gy", "Maximum dose <= 66.0 Gy"]


def test_a_structure_inside_the_target_is_not_spared():
    template = derive_objectives(create_task(PlanningGoal("boost", "max_gy", "<=", 66)))
    assert "boost" not in {objective.role for objective in template.sparing_objectives}


@pytest.mark.parametrize(("priority", "expected"), [(1, {}), (2, {1: 0}), (3, {1: 0})])
def test_overlap_overrules_only_a_goal_that_does_not_outrank_coverage(priority, expected):
    limit = PlanningGoal("overlapping", "max_gy", "<=", 40, priority=priority)
    assert derive_objectives(create_task(create_coverage_goal(priority=2), limit)).overruled == expected


def test_overlap_of_nested_spheres_is_the_inner_volume():
    assert estimate_overlap_cc(SHAPES["boost"], SHAPES["ptv"]) == pytest.approx(4 / 3 * math.pi, rel=0.03)
    assert estimate_overlap_cc(SHAPES["node"], SHAPES["ptv"]) == 0


@pytest.mark.parametrize(
    ("create", "message"),
    [
        (lambda: PlanningGoal("ptv", "max_gy", "<=", math.nan), "limit = nan"),
        (lambda: PlanningGoal("ptv", "max_gy", "<=", 60, variation=55), "variation = 55"),
        (lambda: PlanningGoal("ptv", "r50", "<=", 4), "reference_gy = 0"),
        (lambda: create_task(target_doses_gy={"bowel": 60}), "bowel"),
        (lambda: create_task(organ_weights={"anterior": -1}), "anterior"),
    ],
)
def test_invalid_input_names_its_cause(create, message):
    with pytest.raises(InputError, match=message):
        create()
