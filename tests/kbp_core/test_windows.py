"""Behaviour of Windows and macOS, simulated on the system that runs the tests."""

import _thread
import signal
import threading
import time
from pathlib import Path

import pytest

from kbp_core import files
from kbp_core.errors import InputError, RunError
from kbp_core.runner import Runner, Task, snapshot
from matrad_bridge.session import OctaveSession
from tests.support import runner_jobs
from tests.support.processes import wait_until


@pytest.fixture
def refusal_counts(monkeypatch):
    """Rename as Windows does. Return a map from a file name to how many more renames find that file open."""
    counts, replace = {}, Path.replace

    def replace_as_windows(source, target):
        if counts.get(target.name, 0) > 0:
            counts[target.name] -= 1
            raise PermissionError(13, "The file is being used by another process")
        if target.is_dir():
            raise PermissionError(13, "Access is denied")
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", replace_as_windows)
    monkeypatch.setattr(files, "IS_WINDOWS", True)
    monkeypatch.setattr(files, "_RETRY_DELAYS_S", (0, 0))
    return counts


def create_task(directory, command, **settings):
    (path := directory / "case.txt").write_text(command)
    return Task("case", {"log": str(directory / "log")} | settings, (path,), "case")


def test_a_file_that_a_virus_scanner_has_open_is_replaced_after_a_retry(tmp_path, refusal_counts):
    refusal_counts["report.html"] = 2
    with files.atomic(tmp_path / "report.html") as path:
        path.write_text("new")
    assert (tmp_path / "report.html").read_text() == "new"


def test_an_open_output_is_refused_before_the_work_starts(tmp_path, refusal_counts):
    (path := tmp_path / "summary.csv").write_text("earlier")
    refusal_counts[path.name] = 3
    with pytest.raises(InputError, match=r"summary\.csv cannot be replaced\. Close"):
        files.check_output(path, lambda path: True)
    files.check_output(path, lambda path: True)
    assert path.read_text() == "earlier"


def test_a_directory_replaces_an_empty_one_but_no_other(tmp_path, refusal_counts):
    def write_directory(name):
        with files.atomic(tmp_path / "dicom") as path:
            path.mkdir()
            (path / name).touch()

    (tmp_path / "dicom").mkdir()
    write_directory("first")
    with pytest.raises(OSError, match="not empty"):
        write_directory("second")
    assert [path.name for path in (tmp_path / "dicom").iterdir()] == ["first"]


def test_timestamps_never_replace_reading_the_content(tmp_path, monkeypatch):
    (path := tmp_path / "case.mat").touch()
    monkeypatch.setattr(snapshot, "_CLOCK_TICK_NS", -(10**9))
    assert snapshot.FileSnapshot([path]).is_stable
    monkeypatch.setattr(snapshot, "IS_WINDOWS", True)
    assert not snapshot.FileSnapshot([path]).is_stable


def test_ctrl_c_stops_a_run_without_waiting_for_the_case(tmp_path, request):
    previous_handler = signal.signal(
        signal.SIGINT, signal.default_int_handler
    )  # a background job ignores SIGINT
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous_handler))

    def interrupt_running_case():
        wait_until((tmp_path / "log").exists)
        _thread.interrupt_main()  # like Ctrl-C on Windows, it sets a flag and wakes no waiting thread

    task, started_s = create_task(tmp_path, "hang"), time.monotonic()
    threading.Thread(target=interrupt_running_case, daemon=True).start()
    with pytest.raises(KeyboardInterrupt), Runner(tmp_path / "out", jobs=1, timeout_s=30) as runner:
        runner.collect_results(runner_jobs.run_command, [task])
    assert time.monotonic() - started_s < 30


def test_viewing_a_result_in_finder_does_not_count_as_changing_it(tmp_path):
    with Runner(tmp_path / "out", jobs=1) as runner:
        for factor in (1, 2):
            runner.collect_results(runner_jobs.run_command, [create_task(tmp_path, "text", factor=factor)])
            (tmp_path / "out/case/.DS_Store").touch()
    assert not (tmp_path / "out/.kbp/replaced").exists()


def test_octave_does_not_inherit_the_request_pipe(tmp_path, monkeypatch):
    (octave := tmp_path / "octave").write_text(
        f"#!/bin/sh\nif [ -p /dev/stdin ]; then echo pipe; else echo detached; fi > '{tmp_path}/stdin'\nexit 1\n"
    )
    octave.chmod(0o755)
    monkeypatch.setenv("OCTAVE_EXECUTABLE", str(octave))
    with pytest.raises(RunError), OctaveSession() as session:
        session.call("version")
    assert (tmp_path / "stdin").read_text() == "detached\n"
