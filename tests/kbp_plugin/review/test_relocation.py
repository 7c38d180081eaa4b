"""Reviews of a cohort that was moved together with its results."""

import shutil

import pytest

from kbp_plugin.review import ReviewFolder
from kbp_plugin.review.relocation import relocate_path
from tests.kbp_plugin.review.test_upgrades import EDITS, released_results  # noqa: F401
from tests.support.panel_cases import write_small_prostate


def test_decisions_hold_and_can_be_made_after_a_move(out, tmp_path):
    ReviewFolder(out).decide("a", "accepted")
    root = tmp_path / "archive" / "renamed"
    shutil.copytree(out.parent, root)
    shutil.rmtree(out.parent)
    out.parent.mkdir()
    review = ReviewFolder(root / "out")
    assert review.get_item("a").status == "accepted"
    assert review.decide("c", "overridden", edits={"rectum": 0.6}, reason="Checked").status == "overridden"
    write_small_prostate(root / "cohort/a.mat", spacing_mm=6)
    assert "The input changed" in review.get_item("a").detail


def test_released_results_hold_after_a_move(released_results, tmp_path_factory):  # noqa: F811
    root = released_results.parent.rename(tmp_path_factory.mktemp("archive") / "renamed")
    released_results.parent.mkdir()
    review = ReviewFolder(root / "results")
    assert {item.case: item.status for item in review.queue()} == dict.fromkeys(EDITS, "accepted")
    assert review.decide("own", "accepted", reason="Checked").status == "accepted"


@pytest.mark.parametrize(
    ("stored_path", "expected"),
    [
        ("/absent/cohort/a", "{root}/cohort/a"),
        (r"D:\study\cohort\a", "{root}/cohort/a"),
        ("/absent/model.json:reversed", "{root}/model.json:reversed"),
        ("/absent/deleted/a", "/absent/deleted/a"),
        ("prostate", "prostate"),
    ],
)
def test_a_path_is_found_by_its_longest_tail(tmp_path, stored_path, expected):
    for name in ("cohort/a", "out/cases/a", "prostate"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "model.json").touch()
    assert relocate_path(stored_path, tmp_path / "out/cases/a") == expected.format(root=tmp_path)
