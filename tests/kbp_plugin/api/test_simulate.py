import shutil

import pytest

from kbp_core.case.read import read_case
from kbp_core.runner import read_cohort
from kbp_core.runner.entry import MAX_CASES
from kbp_core.simulate.cohort import derive_patient_seed, read_planner_record
from kbp_core.training.simulated_cases import is_simulated


def test_a_simulated_case_is_planned_marked_and_cached(run_json_command, tmp_path):
    out, name = tmp_path / "cohort", "simulated-prostate-7-00000"
    command = ("simulate", "prostate", "--cases", 1, "--seed", 7, "--out", out, "--format", "mat")
    exit_code, document = run_json_command(*command)
    assert (exit_code, document["cases"], document["failed"]) == (0, [name], {})
    (entry,) = read_cohort(out)
    assert read_case(entry.paths).dose.values.max() == pytest.approx(80, abs=10)
    assert read_planner_record(entry)

    written_ns = entry.paths[0].stat().st_mtime_ns
    assert run_json_command(*command)[0] == 0
    assert entry.paths[0].stat().st_mtime_ns == written_ns

    shutil.copy(entry.paths[0], tmp_path)
    shutil.copy(entry.paths[0], tmp_path / "clinical.mat")
    assert [is_simulated(entry) for entry in read_cohort(tmp_path)] == [False, True]


def test_neighbouring_seeds_share_no_patient():
    assert (
        MAX_CASES
        <= derive_patient_seed(0, 0)
        < derive_patient_seed(0, MAX_CASES - 1)
        < derive_patient_seed(1, 0)
    )


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("knee", "--cases", 1), "no simulated site 'knee'"),
        (("prostate", "--cases", 0), "--cases"),
        (("prostate", "--cases", 1, "--seed", -1), "--seed"),
        (("lung", "--cases", 1, "--clinic", "b"), "expected 'a' for the site lung"),
        (("prostate", "--cases", 1), "holds mine.mat"),
    ],
)
def test_invalid_arguments_write_nothing(run_json_command, tmp_path, arguments, cause):
    (tmp_path / "mine.mat").touch()
    exit_code, message = run_json_command("simulate", *arguments, "--out", tmp_path)
    assert exit_code == 2
    assert cause in message
    assert [path.name for path in tmp_path.iterdir()] == ["mine.mat"]
