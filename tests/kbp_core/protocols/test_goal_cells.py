"""Goals as table cells, and the goals files that are written from them."""

from dataclasses import replace

import pytest

import kbp_plugin as api
from kbp_core.case.read import read_case
from kbp_core.evaluation.metrics import parse_metric
from kbp_core.protocols.goal_cells import GoalCells, format_notation, list_goal_cells, write_goal_file
from kbp_core.protocols.goal_table import read_goal_table


@pytest.fixture(scope="module")
def cases():
    return {site: read_case(api.sample_case(site)) for site in ("prostate", "lung")}


@pytest.mark.parametrize(
    "notation",
    [
        *("Mean[Gy]", "Max[%]", "D95%[Gy]", "D95%[%]", "D0.03cc[Gy]", "V20Gy[cc]", "V95%[%]", "CV12.5Gy[cc]"),
        *("DC1500cc[Gy]", "gEUD(a=-10)[Gy]", "D2cc(3)[EQD2Gy]", "V60EQD2Gy(3)[%]", "Mean(2.5)[EQD2Gy]"),
        *("CI50Gy", "CI95%", "CI", "HI", "R50", "R100", "D2cm[%]", "Spill105%[%]"),
    ],
)
def test_each_kind_of_metric_has_its_notation(notation):
    assert format_notation(parse_metric(notation).name) == notation


@pytest.mark.parametrize("protocol", ["prostate", "prostate-60-20", "prostate-36.25-5", "lung", "lung-54-3"])
def test_a_protocols_goals_are_unchanged_by_a_file(cases, protocol, tmp_path):
    def list_goals(patient):
        return [
            (g.role, g.metric, g.relation, g.priority, g.optimal, g.minor is None, round(g.get_limit(1), 3))
            for g in patient.goals
        ]

    case = cases[protocol.split("-")[0]]
    patient = api.load(case, protocol=protocol)
    write_goal_file(path := tmp_path / "goals.csv", rows := list_goal_cells(patient))
    restored = api.load(case, protocol=protocol, goals=path)
    assert list_goals(restored)[: len(rows)] == list_goals(patient)
    assert "goal_structure_missing" not in {diagnostic.code for diagnostic in restored.diagnostics}


def test_a_limit_for_another_course_is_listed_at_its_equivalent_dose(cases):
    rows = list_goal_cells(api.load(cases["prostate"], protocol="prostate", prescription="57/19"))
    # 50 Gy in 39 fractions has the BED of 39.98 Gy in 19 at α/β = 2 Gy: 50 (1 + 50/78) = 39.98 (1 + 39.98/38).
    assert next(row for row in rows if row.structure == "Rectum").metric == "V39.9Gy[%]"


def test_text_stays_text_in_a_spreadsheet(tmp_path):
    row = GoalCells('Zoë, "left"', "Mean[Gy]", "≤ 20", source="=HYPERLINK(1)")
    write_goal_file(path := tmp_path / "goals.csv", [row, replace(row, goal="≥ 2")])
    first, second = read_goal_table(path).rows
    assert (first.structure, first.goal.at_most, second.goal.at_least) == (row.structure, 20, 2)
    assert first.goal.source == "'=HYPERLINK(1)"
