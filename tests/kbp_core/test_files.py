"""Temporary directories: a killed run's are removed, and a live run's are not."""

import os
import stat
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager

import pytest

import kbp_plugin as kbp
from kbp_core import files

WRITER = """
import sys
from pathlib import Path
from kbp_core.files import atomic
with atomic(Path(sys.argv[1])) as scratch:
    scratch.write_text("DOE^JANE")
    print(flush=True)
    sys.stdin.read()
"""


@contextmanager
def start_writer(*arguments, script=WRITER):
    command = [sys.executable, "-P", "-c", script, *map(str, arguments)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline()
        yield process


def kill_process(process):
    process.kill()
    process.wait()


def test_next_run_removes_killed_runs_directory_and_keeps_live_runs(tmp_path):
    with start_writer(tmp_path / "live.txt") as live, start_writer(tmp_path / "killed.txt") as killed:
        kill_process(killed)
        assert len(list(tmp_path.glob(".partial-*"))) == 2
        kbp.push(kbp.predict(kbp.sample_case()), tmp_path / "pushed.mat")
        assert [path.name for path in tmp_path.glob(".partial-*/**/*.txt")] == ["live.txt"]
    assert live.returncode == 0
    assert sorted(path.name for path in tmp_path.iterdir()) == ["live.txt", "pushed.mat"]


def test_directory_in_use_by_this_process_is_kept(tmp_path):
    with files.create_temporary_directory(tmp_path) as directory:
        files.remove_stale_directories(tmp_path)
        assert directory.is_dir()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "idle_s", "is_kept"),
    [(".partial-ab_3kx9z", 3600, False), (".partial-ab_3kx9z", 0, True), (".partial-rsync", 3600, True)],
)
def test_directory_without_lock_is_removed_only_if_ours_and_idle(tmp_path, name, idle_s, is_kept):
    (directory := tmp_path / name).mkdir()
    (directory / "plan.mat").write_text("DOE^JANE")
    for path in (directory / "plan.mat", directory):
        os.utime(path, (time.time() - idle_s,) * 2)
    files.remove_stale_directories(tmp_path)
    assert directory.exists() == is_kept


def test_killed_runs_system_directory_is_removed(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    script = "from kbp_core.files import *\nwith create_temporary_directory(): print(flush=True); input()"
    with start_writer(script=script) as process:
        kill_process(process)
    (leftover,) = tmp_path.iterdir()
    with files.create_temporary_directory():
        assert not leftover.exists()


def test_killed_matlab_exchange_is_removed(tmp_path):
    from kbp_plugin.cli.exchange import remove_stale_exchanges

    with subprocess.Popen([sys.executable, "-c", ""]) as exited:
        pass
    for pid in (exited.pid, os.getpid()):
        (tmp_path / f"kbp-exchange-{pid}-oct-abc").mkdir()
    remove_stale_exchanges(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == [f"kbp-exchange-{os.getpid()}-oct-abc"]


@pytest.mark.skipif(os.name == "nt", reason="POSIX permission bits")
def test_only_system_directories_are_private(tmp_path):
    (reference := tmp_path / "reference").mkdir()
    with files.create_temporary_directory(tmp_path) as partial, files.create_temporary_directory() as private:
        assert partial.stat().st_mode == partial.parent.stat().st_mode == reference.stat().st_mode
        assert stat.S_IMODE(private.parent.stat().st_mode) == 0o700
