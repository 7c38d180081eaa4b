"""Messages name Python parameters, and the terminal shows them as flags that exist."""

import json
import re
from pathlib import Path

import pytest
from typer.main import get_command

from kbp_core import __version__
from kbp_core.domain.case import PastPlan
from kbp_core.planning.options import PlanOptions
from kbp_plugin.cli import app
from kbp_plugin.cli.option_names import PARAMETER_NAMES, format_parameters_as_flags, get_flag
from kbp_plugin.cli.options import PLAN_FLAGS
from tests.support.panel_cases import write_small_prostate


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("`grid_mm`", "--grid"),
        ("`grid_mm=4`", "--grid 4"),
        ("`arc_step_deg=7.5`", "--arc-step 7.5"),
        ("`timeout_s`", "--timeout"),
        ('`density="water"`', "--density water"),
        ('`prescription="78/39"`', "--prescription 78/39"),
        ("`force=True`", "--force"),
        ("`predict_only` or `deliverable`", "--predict-only or --deliverable"),
        ('`mapping={"ptv": "NAME"}`', "--map ptv=NAME"),
        ('`mapping={"ctv": ""}`', "--map ctv="),
        ('`mapping={"lung_l": "Left lung", "lung_r": "#2"}`', "--map lung_l='Left lung' --map lung_r=#2"),
        ('`values={"NAME": VALUE}`', "--set NAME=VALUE"),
        ('`engine="matrad"`', "--engine matrad"),
        ("`dij` and grid_mm", "`dij` and grid_mm"),
    ],
)
def test_parameters_become_flags(message, expected):
    assert format_parameters_as_flags(message) == expected


def test_every_translated_flag_exists():
    flags = {
        flag for command in get_command(app).commands.values() for p in command.params for flag in p.opts
    }
    assert set(map(get_flag, PARAMETER_NAMES)) <= flags
    assert tuple(PLAN_FLAGS) == PlanOptions.list_names()


def test_the_terminal_has_flags_and_stored_text_has_parameters(kbp):
    Path("cohort").mkdir()
    case = write_small_prostate(Path("cohort/a.mat"), plan=PastPlan(fractions=30))
    kbp("batch", "cohort", "--predict-only", "--jobs", 1, "--out", "out")
    for text in (
        kbp("predict", case).out,
        kbp("predict", case, "--out", "a.mat").err,
        kbp("review", "out", "--list").out,
    ):
        assert "--prescription" in text and "`" not in text
    stored = " ".join(json.loads(Path("out/cases/a/result.json").read_bytes())["review_reasons"])
    assert "`prescription" in stored and not re.search(r"--\w", stored)


def test_version(kbp):
    result = kbp("--version")
    assert (result.code, result.out) == (0, f"matrad-kbp {__version__}\n")
