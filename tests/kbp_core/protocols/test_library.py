"""The bundled limits, stated here in TG-263 notation and independently of the TOML files.

An entry is "metric relation goal", then "/ mandatory limit" if there is a looser one, or "optimal" if there is none.
"""

import re

import pytest

from kbp_core.domain.prescription import Prescription
from kbp_core.errors import InputError
from kbp_core.evaluation.metrics import parse_metric
from kbp_core.protocols import loader

FEMURS, AIRWAYS = "femur_l femur_r", "trachea bronchus"
PROSTATE_78 = {
    "ctv": "D99%[Gy] ≥ 78",
    "ptv": "D99%[Gy] ≥ 74.1, D1cc[Gy] ≤ 81.9",
    "rectum": "V50Gy[%] < 50, V60Gy[%] < 35, V65Gy[%] < 25, V70Gy[%] < 20, V75Gy[%] < 15",
    "bladder": "V65Gy[%] < 50, V70Gy[%] < 35, V75Gy[%] < 25, V80Gy[%] < 15",
    FEMURS: "Max[Gy] ≤ 55",
    "beyond_ring": "D1cc[Gy] ≤ 70.2",
}
PROSTATE_70 = {
    "ptv": "V100%[%] ≥ 95, D0.1cc[%] ≤ 107",
    "rectum bladder": "V45Gy[%] < 45, V55Gy[%] < 25, V65Gy[%] < 15",
    FEMURS: "V50Gy[%] < 1, Max[Gy] ≤ 52.5",
    "bowel": "V46.5Gy[cc] ≤ 2, Max[Gy] ≤ 52",
    "penile_bulb": "Mean[Gy] < 46 optimal",
    "beyond_ring": "D1cc[Gy] ≤ 63",
}
PROSTATE_60 = {
    "ctv": "D99%[Gy] ≥ 60",
    "ptv": "D99%[Gy] ≥ 57, D1cc[Gy] ≤ 63",
    "rectum": "V20Gy[%] < 85, V30Gy[%] < 57, V40Gy[%] < 38, V50Gy[%] < 22, V60Gy[%] < 1 / 3",
    "bladder": "V40Gy[%] < 50, V48Gy[%] < 25, V56.8Gy[%] < 5, V60Gy[%] < 3",
    FEMURS: "V35Gy[%] < 5, Max[Gy] ≤ 37",
    "bowel": "V37Gy[cc] ≤ 90, Max[Gy] ≤ 40",
    "penile_bulb": "Mean[Gy] < 25 / 35",
    "beyond_ring": "D1cc[Gy] ≤ 54",
}
NODES = {"ptv_nodes": "V100%[%] ≥ 95, V90%[%] ≥ 98"}
V20 = "V20Gy[%] < 10 / 15"
CONFORMITY_CC = (1.8, 3.8, 7.4, 13.2, 22, 34, 50, 70, 95, 126, 163)
CONFORMITY = {
    "r50": (
        (5.9, 5.5, 5.1, 4.7, 4.5, 4.3, 4.0, 3.5, 3.3, 3.1, 2.9),
        (7.5, 6.5, 6.0, 5.8, 5.5, 5.3, 5.0, 4.8, 4.4, 4.0, 3.7),
    ),
    "d2cm_pct": ((50, 50, 50, 50, 54, 58, 62, 66, 70, 73, 77), (57, 57, 58, 58, 63, 68, 77, 86, 89, 91, 94)),
}


def format_sbrt_target(dose_gy):
    doses = f"D95%[Gy] ≥ {dose_gy}, D99%[Gy] ≥ {0.9 * dose_gy:g}, Max[Gy] ≤ {1.5 * dose_gy:g}"
    return f"{doses}, R100 < 1.2 / 1.5, spill105_pct ≤ 15"


# By protocol: its fractions, its targets' doses and its goals.
EXPECTED = {
    "prostate": (39, {"ptv": 78}, PROSTATE_78),
    "prostate-paper": (39, {"ptv": 78}, PROSTATE_78),
    "prostate-78-39-nodes": (39, {"ptv": 78, "ptv_nodes": 56}, PROSTATE_78 | NODES | {"bowel": "V45Gy[cc] < 195"}),
    "prostate-70-28": (28, {"ptv": 70}, PROSTATE_70),
    "prostate-70-28-nodes": (28, {"ptv": 70, "ptv_nodes": 50.4}, PROSTATE_70 | NODES),
    "prostate-60-20": (20, {"ptv": 60}, PROSTATE_60),
    "prostate-60-20-nodes": (20, {"ptv": 60, "ptv_nodes": 44}, PROSTATE_60 | NODES),
    "prostate-36.25-5": (5, {"ptv": 36.25, "ctv": 40}, {
        "ptv": "V36.25Gy[%] ≥ 95 / 90, D98%[Gy] ≥ 34.4, D2%[Gy] ≤ 42.8 optimal, Max[Gy] < 48",
        "ctv": "V40Gy[%] ≥ 95 / 90",
        "rectum": "V18.1Gy[%] < 50, V29Gy[%] < 20, V36Gy[cc] < 1 / 2",
        "bladder": "V18.1Gy[%] < 40, V37Gy[cc] < 5 / 10",
        FEMURS: "V14.5Gy[%] < 5 optimal",
        "penile_bulb": "V29.5Gy[%] < 50 optimal",
        "urethra": "V42Gy[%] < 50 optimal",
        "bowel": "V18.1Gy[cc] < 5, V30Gy[cc] < 1",
        "beyond_ring": "D1cc[Gy] ≤ 32.625",
    }),
    "prostate-bed": (33, {"ptv": 66}, {
        "ptv": "V100%[%] ≥ 95, D0.1cc[%] ≤ 107",
        "rectum": "V50Gy[%] < 50, V60Gy[%] < 35, V65Gy[%] < 25, V70Gy[%] < 20",
        "bladder": "V50Gy[%] < 80, V65Gy[%] < 50, V70Gy[%] < 35",
        FEMURS: "V50Gy[%] < 5",
        "bowel": "D1cc[Gy] < 50",
        "beyond_ring": "D1cc[Gy] ≤ 59.4",
    }),
    "lung-34-1": (1, {"ptv": 34}, {
        "ptv": format_sbrt_target(34),
        "lungs": f"{V20}, CV7Gy[cc] ≥ 1500, CV7.4Gy[cc] ≥ 1000",
        "cord": "Max[Gy] ≤ 14, D0.35cc[Gy] ≤ 10, D1.2cc[Gy] ≤ 7",
        "esophagus": "Max[Gy] ≤ 15.4, D5cc[Gy] ≤ 11.9",
        "brachial_plexus": "Max[Gy] ≤ 17.5, D3cc[Gy] ≤ 14",
        "heart": "Max[Gy] ≤ 22, D15cc[Gy] ≤ 16",
        "great_vessels": "Max[Gy] ≤ 37, D10cc[Gy] ≤ 31",
        AIRWAYS: "Max[Gy] ≤ 20.2, D4cc[Gy] ≤ 10.5",
        "ribs": "Max[Gy] ≤ 30",
        "skin": "Max[Gy] ≤ 26, D10cc[Gy] ≤ 23",
        "chest_wall": "D0.1cc[Gy] ≤ 30 optimal",
    }),
    "lung-54-3": (3, {"ptv": 54}, {
        "ptv": format_sbrt_target(54),
        "lungs": V20,
        "cord": "Max[Gy] ≤ 18",
        "esophagus": "Max[Gy] ≤ 27, D5cc[Gy] ≤ 17.7",
        "brachial_plexus skin": "Max[Gy] ≤ 24",
        "heart": "Max[Gy] ≤ 30, D15cc[Gy] ≤ 24",
        "great_vessels": "Max[Gy] ≤ 45, D10cc[Gy] ≤ 39",
        AIRWAYS: "Max[Gy] ≤ 30, D4cc[Gy] ≤ 15",
        "ribs": "Max[Gy] ≤ 30",
        "chest_wall": "D0.1cc[Gy] ≤ 36.9 optimal, D30cc[Gy] ≤ 30 optimal",
    }),
    "lung-48-4": (4, {"ptv": 48}, {
        "ptv": format_sbrt_target(48),
        "lungs": f"{V20}, CV11.6Gy[cc] ≥ 1500, CV12.4Gy[cc] ≥ 1000",
        "cord": "Max[Gy] ≤ 26",
        "esophagus": "Max[Gy] ≤ 30, D5cc[Gy] ≤ 18.8",
        "brachial_plexus": "Max[Gy] ≤ 27.2",
        "heart": "Max[Gy] ≤ 34, D15cc[Gy] ≤ 28",
        "great_vessels": "Max[Gy] ≤ 49, D10cc[Gy] ≤ 43",
        AIRWAYS: "Max[Gy] ≤ 34.8",
        "ribs": "Max[Gy] ≤ 40",
        "skin": "Max[Gy] ≤ 36",
    }),
    "lung": (5, {"ptv": 50}, {
        "ptv": format_sbrt_target(50),
        "lungs": f"{V20}, CV12.5Gy[cc] ≥ 1500, CV13.5Gy[cc] ≥ 1000",
        "cord": "Max[Gy] ≤ 30, D0.25cc[Gy] ≤ 22.5, D0.5cc[Gy] ≤ 13.5",
        "esophagus": "Max[Gy] ≤ 52.5, D5cc[Gy] ≤ 27.5",
        "brachial_plexus skin": "Max[Gy] ≤ 32",
        "heart": "Max[Gy] ≤ 52.5, D15cc[Gy] ≤ 32",
        "great_vessels": "Max[Gy] ≤ 52.5, D10cc[Gy] ≤ 47",
        AIRWAYS: "Max[Gy] ≤ 52.5, D4cc[Gy] ≤ 18",
        "ribs": "Max[Gy] ≤ 43",
        "chest_wall": "D0.1cc[Gy] ≤ 43 optimal",
    }),
    "lung-55-5": (5, {"ptv": 55}, {
        "ptv": format_sbrt_target(55),
        "lungs": f"{V20}, Mean[Gy] ≤ 8 optimal",
        "cord": "D0.035cc[Gy] ≤ 25.3",
        "brachial_plexus": "D0.1cc[Gy] ≤ 30.5 / 32",
        AIRWAYS: "D0.1cc[Gy] ≤ 35 / 38",
        "esophagus": "D0.1cc[Gy] ≤ 35",
        "heart": "D0.1cc[Gy] ≤ 29 / 38",
        "great_vessels": "D0.1cc[Gy] ≤ 53",
        "chest_wall": "D0.1cc[Gy] ≤ 43 optimal",
        "skin": "D0.1cc[Gy] ≤ 39.5 optimal, D10cc[Gy] ≤ 36.5 optimal",
    }),
    "lung-60-8": (8, {"ptv": 60}, {
        "ptv": format_sbrt_target(60),
        "lungs": f"{V20}, Mean[Gy] ≤ 8 optimal",
        "cord": "D0.035cc[Gy] ≤ 32",
        "brachial_plexus": "D0.1cc[Gy] ≤ 35 / 39",
        f"{AIRWAYS} esophagus": "D0.1cc[Gy] ≤ 40",
        "heart": "D0.1cc[Gy] ≤ 40 / 46",
        "great_vessels": "D0.1cc[Gy] ≤ 60 / 65",
        "skin": "D0.1cc[Gy] ≤ 48 optimal, D10cc[Gy] ≤ 44 optimal",
    }),
    "head-neck": (35, {"ptv70": 70, "ptv63": 63, "ptv56": 56}, {
        "ptv70": "D99%[Gy] ≥ 66.5",
        "ptv63": "D99%[Gy] ≥ 59.85",
        "ptv56": "D99%[Gy] ≥ 53.2",
        "brainstem": "D0.1cc[Gy] ≤ 50",
        "cord": "D0.1cc[Gy] ≤ 45",
        "mandible": "D0.1cc[Gy] ≤ 73.5",
        "parotid_l parotid_r": "Mean[Gy] ≤ 26",
        "esophagus larynx": "Mean[Gy] ≤ 45",
    }),
}  # fmt: skip


def parse_goals(entries_by_roles):
    for roles, entries in entries_by_roles.items():
        for entry in entries.split(", "):
            parts = re.fullmatch(r"(\S+) (.) ([\d.]+)(?: / ([\d.]+))?( optimal)?", entry)
            metric, relation, limit, mandatory, optimal = parts.groups()
            for role in roles.split():
                bounds = float(limit), float(mandatory or limit)
                yield role, parse_metric(metric).name, relation, *bounds, bool(optimal)


@pytest.mark.parametrize("protocol_id", loader.list_bundled_protocols())
def test_a_protocol_has_exactly_the_published_limits(protocol_id):
    fractions, doses_gy, entries = EXPECTED[protocol_id]
    protocol = loader.load_bundled_protocol(protocol_id)
    assert (protocol.prescription.fractions, protocol.prescription.target_doses_gy) == (fractions, doses_gy)
    assert protocol.get_stated_prescription("goals") == protocol.prescription
    goals = [
        (g.role, g.metric, g.relation, g.get_limit(1), g.get_limit(1, minor=True), g.optimal)
        for g in protocol.goals
        if not g.target_cc
    ]
    assert sorted(goals) == sorted(parse_goals(entries))
    tables = {g.metric: (g.below, g.minor) for g in protocol.goals if g.target_cc == CONFORMITY_CC}
    assert tables == (CONFORMITY if protocol.site == "lung" else {})


@pytest.mark.parametrize("protocol_id", loader.list_bundled_protocols())
def test_each_goal_has_a_priority_and_a_source(protocol_id):
    for goal in loader.load_bundled_protocol(protocol_id).goals:
        assert goal.source_kind == loader.load_sources()[goal.source]["kind"]
        assert goal.priority == 1 if goal.role == "cord" else goal.priority in (1, 2, 3, 4)
        assert goal.priority >= 3 or not goal.optimal


def test_the_papers_protocol_has_the_released_objectives_and_linear_problem():
    released = next(p for p in loader.load_released_protocols() if p.site == "prostate")
    paper = loader.load_bundled_protocol("prostate-paper")
    assert paper.solver.goal_driven is False
    assert vars(paper.solver) | {"goal_driven": None} == vars(released.solver)
    assert (paper.beams, paper.structures.derived) == (released.beams, released.structures.derived)


def read_extension(tmp_path, text):
    (path := tmp_path / "clinic.toml").write_text(text)
    return loader.read_protocol(path)


def test_kept_goals_are_scaled_and_an_own_goal_replaces_its_namesake(tmp_path):
    protocol = read_extension(
        tmp_path,
        'extends = "prostate"\ndose_gy = 74\nfractions = 37\nkeep_goals = ["ctv.*", "rectum.v7*"]\n'
        'goals = [{ role = "rectum", metric = "V70Gy[%]", below = 15 }]',
    )
    limits = [(goal.name, goal.get_limit(1)) for goal in protocol.goals]
    assert limits == [("ctv.d99_gy", 74), ("rectum.v75_pct", 15), ("rectum.v70_pct", 15)]
    assert protocol.get_stated_prescription("goals") == Prescription(74, 37)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('extends = "lung"\nkeep_goals = ["rectum.*"]', "matches no inherited goal"),
        ('extends = "lung"\nkeep_goals = "*"', "must be lists"),
        ('extends = "lung"\nkeep_goals = ["*"]\ngoals = [3]', "not a valid protocol"),
        ('keep_goals = ["*"]', "needs extends"),
    ],
)
def test_invalid_keep_goals_are_refused(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read_extension(tmp_path, text)


def test_a_file_that_lists_the_released_roles_still_loads(tmp_path):
    protocol = read_extension(
        tmp_path, 'extends = "lung"\nif_drawn = ["gtv", "itv", "lungs", "lung_l", "lung_r", "liver"]'
    )
    assert {"liver", "great_vessels"} <= {*protocol.contoured_roles}


def test_own_goals_drop_the_inherited_objectives_of_other_goals(tmp_path):
    protocol = read_extension(
        tmp_path, 'extends = "lung"\ngoals = [{ role = "cord", metric = "Max[Gy]", at_most = 20 }]'
    )
    assert {objective.goal for objective in protocol.solver.objectives} == {None, "cord.max_gy"}
