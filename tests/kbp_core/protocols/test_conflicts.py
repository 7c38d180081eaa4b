"""A goal is called impossible only where no dose at all meets both it and the target's."""

from dataclasses import replace

import pytest

import kbp_plugin as kbp
from kbp_core.domain.case import Case, Structure
from kbp_core.evaluation.goals import ClinicalGoal
from kbp_core.protocols.loader import load_bundled_protocol
from tests.support.lung_cases import create_box


@pytest.mark.parametrize(
    ("cover", "below_pct", "impossible"),
    [
        ("d99_gy", 21, False),
        ("d99_gy", 18, True),
        ("min_gy", 21, True),
        ("d210cc_gy", 21, False),
        ("d210cc_gy", 6, True),
        ("mean_gy", 6, False),
    ],
)
def test_the_targets_cold_part_may_lie_in_the_organ(cover, below_pct, impossible):
    # A quarter of the rectum's 38.4 cc is in the PTV's 216 cc. D99 frees 5.6 % of it, and D210cc 15.6 %.
    shapes = {
        "PTV": create_box((-30, -30, -31), (30, 30, 29)),
        "Rectum": create_box((-12, 20, -21), (12, 60, 19)),
        "Bladder": create_box((-20, -70, -21), (20, -25, 19)),
    }
    goal = ClinicalGoal(role="rectum", metric="v70_pct", below=below_pct)
    goals = (ClinicalGoal(role="ptv", metric=cover, at_least=74.1), goal)
    protocol = replace(load_bundled_protocol("prostate"), goals=goals)
    patient = kbp.load(Case(tuple(Structure(*item) for item in shapes.items())), protocol=protocol)
    assert bool(patient.describe_goal_conflict(goal)) == impossible
    assert ("which needs 74.1 Gy" in patient.describe_goal_overlap(goal)) == (cover != "mean_gy")
    assert not patient.describe_goal_overlap(ClinicalGoal(role="rectum", metric="v75_pct", below=1))
