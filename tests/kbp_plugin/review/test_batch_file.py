"""An acceptance copies the batch's matRad file only if that is what it would write."""

import json

import pytest

from kbp_core.hashing import hash_file
from kbp_plugin.results.file_names import OBJECTIVES_FILE, RESULT_FILE
from kbp_plugin.results.objectives_file import copy_objectives_file
from kbp_plugin.review import ReviewFolder
from tests.support.panel_cases import read_objectives


def get_case_path(out, name):
    return ReviewFolder(out).read_result("a").path.with_name(name)


def copy_batch_file(out, *, keep_identifiers=False):
    result = ReviewFolder(out).read_result("a")
    arguments = (
        get_case_path(out, OBJECTIVES_FILE),
        out / "copy.mat",
        result.restore_prediction(),
        result.content,
    )
    return copy_objectives_file(*arguments, keep_identifiers=keep_identifiers)


@pytest.mark.parametrize("change", ["none", "altered", "deleted"])
def test_approved_file_is_what_the_batch_wrote(out, change):
    expected_sha256 = hash_file(path := get_case_path(out, OBJECTIVES_FILE))
    if change == "altered":
        path.write_bytes(path.read_bytes() + bytes(8))
    elif change == "deleted":
        path.unlink()
    assert copy_batch_file(out) == (expected_sha256 if change == "none" else None)
    item = ReviewFolder(out).decide("a", "accepted")
    assert hash_file(item.file) == item.history[-1].file_sha256 == expected_sha256


def test_file_is_not_copied_for_other_identifiers_or_objectives(out):
    assert copy_batch_file(out, keep_identifiers=True) is None
    content = json.loads((path := get_case_path(out, RESULT_FILE)).read_text())
    content["objectives"][0]["penalty"] *= 2
    path.write_text(json.dumps(content))
    approved_path = ReviewFolder(out).decide("a", "accepted").file
    assert read_objectives(approved_path) != read_objectives(get_case_path(out, OBJECTIVES_FILE))
