"""`kbp install-button`, and `kbp doctor` for a user with MATLAB and no Octave."""

import json
from pathlib import Path

import pytest

from kbp_plugin.matrad.startup import has_startup_block
from tests.conftest import MATRAD


@pytest.fixture
def matlab_only(tmp_path, monkeypatch):
    """A home directory, and a PATH with a `matlab` and no Octave. Return MATLAB's start-up file."""
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "matlab").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("OCTAVE_EXECUTABLE", raising=False)
    return tmp_path / "Documents" / "MATLAB" / "startup.m"


@pytest.mark.parametrize(
    ("header", "body"),
    [
        (b"", b"format long % Gr\xfc\xdfe"),
        (b"\xef\xbb\xbf", b"x = 1;\r\n"),
        (b"% Mine\nfunction startup\n", b"format long\nend\n"),
    ],
)
def test_a_users_startup_file_keeps_every_byte(kbp, header, body):
    Path("mine.m").write_bytes(header + body)
    Path("mine.m").chmod(0o600)
    (link := Path("startup.m")).symlink_to("mine.m")
    for _ in range(2):
        assert kbp("install-button", "--file", link).code == 0
    content = link.read_bytes()
    assert (
        content.startswith(header + b"% BEGIN") and content.endswith(body) and content.count(b"addpath") == 1
    )
    assert kbp("install-button", "--file", link, "--remove").code == 0
    assert (link.is_symlink(), link.read_bytes(), link.stat().st_mode & 0o777) == (True, header + body, 0o600)


def test_another_kind_of_file_is_refused(kbp):
    Path("case.mat").write_bytes(b"data")
    assert kbp("install-button", "--file", "case.mat").code == 2
    assert Path("case.mat").read_bytes() == b"data"


@pytest.mark.matrad
def test_matlab_needs_no_octave(kbp, matlab_only):
    assert kbp("install-button", "--matrad", MATRAD).code == 0
    assert has_startup_block(matlab_only) and not Path("~/.octaverc").expanduser().exists()
    result = kbp("doctor", "--matrad", MATRAD, "--json")
    report = json.loads(result.out)
    assert (result.code, report["startup_files"]) == (0, [str(matlab_only)])
    assert [job["name"] for job in report["jobs"] if job["ok"]] == ["plan", "panel", "button"]
