"""A goals file gives the same goals however a spreadsheet saves it, and an ambiguous one gives an error."""

import csv
import io
import random

import pytest

from kbp_core.errors import InputError
from kbp_core.protocols.goal_table import MAX_BYTES, MAX_GOALS, read_goal_table

HEADINGS = "structure,metric,goal,variation,priority,points\n"
# The notation, the metric's name and its unit.
METRICS = [
    ("V20Gy[%]", "v20_pct", "%"),
    ("V12.5Gy[cc]", "v12.5_cc", "cc"),
    ("V95%[%]", "v95pct_pct", "%"),
    ("D0.03cc[Gy]", "d0.03cc_gy", "Gy"),
    ("D95%[%]", "d95_pct", "%"),
    ("Mean[Gy]", "mean_gy", "Gy"),
    ("CV12.5Gy[cc]", "cv12.5_cc", "cc"),
    ("gEUD(a=-10)[Gy]", "geud-10_gy", "Gy"),
    ("D2cc(3)[EQD2Gy]", "eqd2_3_d2cc_gy", "Gy"),
    ("R50", "r50", ""),
]
NAMES = ["PTV 1", "LUNGS-ITV's", 'Cord; "PRV", 5', "Hüftkopf", "#3"]


def read_text(tmp_path, text):
    (path := tmp_path / "goals.csv").write_text(text, "utf-8", newline="")
    return read_goal_table(path)


def create_table(rng):
    """Return a random table in a random spelling, and its expected goals."""
    separator, decimal = rng.choice([(",", "."), (";", ","), (";", "."), ("\t", ","), (",", ",")])
    columns = rng.sample([*HEADINGS.strip().split(","), "notes"], 7)
    rows, expected = (
        [["Clinic goals"], [], [rng.choice([c, c.upper(), f" {c.title()} "]) for c in columns]],
        [],
    )
    for _ in range(rng.randint(1, 8)):
        (notation, metric, unit), name = rng.choice(METRICS), rng.choice(NAMES)
        key, spellings = rng.choice([("at_most", ["<=", "≤ "]), ("below", ["<"]), ("at_least", [">= ", "≥"])])
        bound, priority = rng.randint(200, 4000) / 100, rng.randint(1, 5)
        variation = rng.choice([None, round(bound + (-1.5 if key == "at_least" else 1.5), 2)])
        cells = {
            "structure": name,
            "metric": rng.choice([notation, notation.lower(), notation.replace("[", " [")]).replace(
                ".", decimal
            ),
            "goal": f"{rng.choice(spellings)}{bound}{rng.choice(['', unit, ' ' + unit])}".replace(
                ".", decimal
            ),
            "variation": f"{variation or ''}".replace(".", decimal),
            "priority": priority,
            "points": f"2{decimal}5",
            "notes": "one\ntwo",
        }
        rows += [[cells[column] for column in columns], *[[""] * 7] * rng.randint(0, 1)]
        goal = {"role": name, "metric": metric, key: bound, "priority": priority, "points": 2.5}
        expected.append(goal | ({"minor": variation} if variation else {}))
    quoting, line_end = rng.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]), rng.choice(["\n", "\r\n"])
    csv.writer(
        text := io.StringIO(), delimiter=separator, quoting=quoting, lineterminator=line_end
    ).writerows(rows)
    return rng.choice(["", "\ufeff"]) + text.getvalue(), expected


def test_every_spelling_gives_the_stated_goals_in_order(tmp_path):
    for seed in range(200):
        text, expected = create_table(random.Random(seed))
        assert read_text(tmp_path, text).serialize() == expected, seed


def test_a_corrupted_table_is_read_or_raises_input_error(tmp_path):
    error_count = 0
    for seed in range(500):
        characters = list(create_table(rng := random.Random(seed))[0])
        for _ in range(3):
            characters[rng.randrange(len(characters))] = rng.choice(["", "9" * 400, "e9", *'"[](),;.<>%-0\n'])
        try:
            assert read_text(tmp_path, "".join(characters)).rows
        except InputError as error:
            assert "goals.csv" in str(error)
            error_count += 1
    assert 100 < error_count < 500


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ("Cord,D0.1cc[cGy],<=4500,4800", {"metric": "d0.1cc_gy", "at_most": 45, "minor": 48}),
        ("Cord,Dmax,<= 4500 cGy", {"metric": "max_gy", "at_most": 45}),
        ("Cord,V2000cGy,< 5 cc,<6", {"metric": "v20_cc", "below": 5, "minor": 6}),
        ('Cord,V5Gy[cc],"<=1,000.5",1 200', {"metric": "v5_cc", "at_most": 1000.5, "minor": 1200}),
        ("Cord,D95%[Gy],>50,-", {"metric": "d95_gy", "at_least": 50, "strict": True}),
    ],
)
def test_units_are_converted(tmp_path, row, expected):
    assert read_text(tmp_path, f"{HEADINGS}{row}\n# Cord,R50,<4\n,,,Gy\nTotal,,,48,,100").serialize() == [
        expected | {"role": "Cord"}
    ]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ('Lungs,V10Gy[cc],"<=1,000"', "'<=1,000' is ambiguous"),
        ("Lungs,V20[%],<=10", "the 20 in 'V20.%.' needs its unit"),
        ("Lungs,V20Gy,<=10", r"'V20Gy' must end with \[%\] or \[cc\]"),
        ("Lungs,V20Gy[%],10", "the goal '10' needs <="),
        ("Lungs,V20Gy[%],<=10 cc", "'<=10 cc' has another unit"),
        ("Lungs,V20Gy[%],<=10,5", "the variation '5' must be looser"),
        ("Lungs,V20Gy[%],<=10,>15", "opposite direction"),
        ("Cord,Max[Gy],<=4500", "'<=4500' exceeds 200 Gy"),
        ("Cord,Max[EQD2Gy],<=45", "needs both EQD2Gy and α/β"),
        ("Cord,Max[Gy],<=45,,1.5", "the priority '1.5' is invalid"),
        (",Max[Gy],<=45", "the structure is empty"),
        ("Cord;Max[Gy];<=45", "the metric is empty"),
        ("Cord,Max[Gy],<=45,46,1,1,7", "a cell has no heading"),
    ],
)
def test_an_error_names_the_line_and_the_value(tmp_path, row, message):
    with pytest.raises(InputError, match=f"line 3: .*{message}"):
        read_text(tmp_path, f"{HEADINGS}PTV,Min[Gy],>=40\n{row}\n")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("structure,metric,goal,varation\nA,R50,<4,5", "'varation' is unknown. Write 'variation'"),
        ("structure;metric;goal\nA;V5Gy[cc];<1.200", "line 2: the goal '<1.200' is ambiguous"),
        (HEADINGS, "there is no goal"),
        (HEADINGS + "A,R50,<4\n" * (MAX_GOALS + 1), f"limit of {MAX_GOALS} goals"),
        (" " * (MAX_BYTES + 1), "exceeds the limit"),
    ],
    ids=["heading", "point", "empty", "goals", "bytes"],
)
def test_an_invalid_file_is_refused(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read_text(tmp_path, text)
