"""A repeated option is merged or refused. No value is dropped."""

import json
import shutil

import pytest
from typer.main import get_command

from kbp_plugin import batch, sample_case
from kbp_plugin.cli import app
from tests.support.panel_cases import write_small_prostate

OPTIONS = [
    (name, parameter)
    for name, command in get_command(app).commands.items()
    for parameter in command.params
    if parameter.param_type_name == "option" and not parameter.is_flag
]


def test_every_single_valued_option_refuses_a_repeat(kbp):
    single_valued = [(command, option) for command, option in OPTIONS if not option.multiple]
    assert len(single_valued) > 80
    for command, option in single_valued:
        result = kbp(command, option.opts[0], "1", f"{option.opts[-1]}=2")
        assert (result.code, f"{option.opts[0]} is given 2 times" in result.err) == (2, True), command


def test_each_list_option_has_a_merge_test_below():
    names = {option.opts[0] for _, option in OPTIONS if option.multiple}
    assert names == {"--map", "--target", "--weights", "--accept", "--override", "--reject", "--exclude"}


@pytest.mark.parametrize("names", [("a", "typo"), ("typo", "a")])
def test_every_excluded_case_is_checked(kbp, tmp_path, names):
    (tmp_path / "plans").mkdir()
    shutil.copy(sample_case(), tmp_path / "plans/a.mat")
    result = kbp("train", "prostate", "plans", "--out", "m.json", *(f"--exclude={name}" for name in names))
    assert (result.code, "typo" in result.err) == (2, True)


def test_weights_and_roles_are_merged(kbp):
    options = "--set", "bladder=0,3", "--weights", "rectum=.6", "--map", "ptv=PTV", "--map", "ctv=CTV"
    document = json.loads(kbp("predict", sample_case(), *options, "--json", "--json").out)
    assert (document["weights"]["bladder"], document["weights"]["rectum"]) == pytest.approx((0.3, 0.6))
    assert (document["roles"]["ptv"], document["roles"]["ctv"]) == ("PTV", "CTV")


def test_targets_are_merged_unless_they_contradict(kbp):
    result = kbp("predict", sample_case(), "--target", "PTV=78", "--target", "CTV=80,5", "--json")
    assert max(o["dose_gy"] for o in json.loads(result.out)["objectives"] if "ctv" in o["role"]) >= 80.5
    result = kbp("predict", sample_case(), "--target", "PTV=78", "--target", "PTV=70")
    assert (result.code, "two doses" in result.err) == (2, True)


@pytest.mark.parametrize(
    "arguments", [("--set", "rectum=.2", "--set", "rectum=.3"), ("--map", "ptv=PTV", "--map", "ptv=CTV")]
)
def test_contradictory_values_are_refused(kbp, arguments):
    result = kbp("predict", sample_case(), *arguments)
    assert result.code == 2
    assert "given twice" in result.err


def test_review_decisions_are_merged_and_contradictions_record_nothing(kbp, tmp_path):
    (cohort := tmp_path / "cohort").mkdir()
    shutil.copy(write_small_prostate(cohort / "A.mat"), cohort / "B.mat")
    batch(cohort, "out", predict_only=True, jobs=1)

    def run_review(*arguments):
        return json.loads(kbp("review", "out", *arguments, "--json").out)["cases"]

    assert kbp("review", "out", "--accept", "A", "--reject", "A", "--reason", "x").code == 2
    assert kbp("review", "out", "--accept", "typo", "--accept", "A").code == 2
    assert kbp("review", "out", "--accept", "A", "--accept", "typo").code == 2
    assert not (tmp_path / "out/review/record.jsonl").exists()
    assert [case["status"] for case in run_review("--accept", "A", "--accept", "B", "--accept", "A")] == [
        "accepted"
    ] * 2
    assert kbp("predict", sample_case(), "--out", "out/review/approved/A.mat").code == 2
    edits = "--set", "bladder=.3", "--set", "rectum=.6"
    for case in run_review("--override", "A", "--override", "B", *edits, "--reason", "x"):
        final = case["history"][-1]["final"]
        assert (final["bladder"], final["rectum"]) == pytest.approx((0.3, 0.6))
    run_review("--reject", "A", "--reject", "B", "--reason", "x")
    assert [case["status"] for case in run_review("--list")] == ["rejected"] * 2
