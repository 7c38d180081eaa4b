"""The `kbp` fixture. tests/conftest.py registers it for all tests."""

from types import SimpleNamespace

import pytest

from kbp_plugin.cli import main


@pytest.fixture
def kbp(capfd, tmp_path, monkeypatch):
    """Return a function that runs the command in `tmp_path`, and returns its `code`, `out` and `err`."""
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments):
        with pytest.raises(SystemExit) as exit_info:
            main([str(argument) for argument in arguments])
        out, err = capfd.readouterr()
        return SimpleNamespace(code=exit_info.value.code or 0, out=out, err=err)

    return run_command
