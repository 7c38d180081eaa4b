"""The directory names of a batch's cases."""

import ntpath
from pathlib import PureWindowsPath

import pytest

from kbp_core.runner import Entry
from kbp_plugin.api.cohort_files import assign_case_directories

is_reserved = getattr(ntpath, "isreserved", lambda path: PureWindowsPath(path).is_reserved())


@pytest.mark.parametrize("name", ["aux", "CON", "nul.1", "com3", "Lpt1 .b", "control", "com10"])
def test_a_case_with_the_name_of_a_windows_device_gets_another_directory(name, monkeypatch):
    with monkeypatch.context() as windows:
        windows.setattr("sys.platform", "win32")
        directory = assign_case_directories([Entry(name, ())])[name]
    assert not is_reserved(directory)
    assert directory.endswith(f"/{name}") != is_reserved(name)
