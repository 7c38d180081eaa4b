"""The session's error handling and cleanup, and the search for matRad."""

import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from kbp_core.errors import InputError, RunError
from kbp_core.matio.values import get_number, get_text
from matrad_bridge import build_octave_environment, find_matrad
from matrad_bridge.doctor import run_checks
from matrad_bridge.install import compute_fingerprint, get_octave_install_hint
from matrad_bridge.session import OctaveSession
from tests.conftest import MATRAD


def get_session_processes(octave_pid):
    octave = psutil.Process(int(octave_pid))
    return [octave, octave.parent()]


def assert_cleaned_up(processes, directory):
    _, alive = psutil.wait_procs(processes, timeout=5)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)
    assert not directory.exists()


@pytest.mark.matrad
@pytest.mark.parametrize("text", ["');error('x", 'a"\\n%s\n', "é", "脊髄", "Rückenmark 😀"])
def test_text_arguments_are_not_evaluated(engine, text):
    assert get_text(engine.session().call("horzcat", text)) == text
    assert get_number(engine.session().call("numel", text)) == len(text.encode())


@pytest.mark.matrad
def test_an_error_is_reported_and_the_session_stays_open(engine):
    with pytest.raises(RunError, match=r"^Adding failed in Octave: .*nonconformant"):
        engine.session().call("plus", (1, 2), (1, 2, 3), stage="Adding")
    assert get_number(engine.session().call("plus", 1, 2)) == 3


@pytest.mark.matrad
@pytest.mark.parametrize("termination", ["timeout", "cancel", "crash"])
def test_session_cleans_up_after_termination(termination):
    def report_progress(stage, fraction):
        if termination == "cancel":
            raise KeyboardInterrupt
        if termination == "crash" and processes[0].is_running():
            processes[0].kill()

    session = OctaveSession()
    processes = get_session_processes(get_number(session.call("getpid")))
    session.timeout_s = 0.3 if termination == "timeout" else 60
    match = {"timeout": "more than 0.3 s", "cancel": None, "crash": "Octave stopped"}[termination]
    with pytest.raises(KeyboardInterrupt if termination == "cancel" else RunError, match=match):
        session.call("evalc", "while true, end", progress=report_progress)
    assert_cleaned_up(processes, session.directory)


@pytest.mark.matrad
def test_session_cleans_up_when_its_parent_is_killed():
    program = """
from matrad_bridge.session import OctaveSession
session = OctaveSession()
pid = session.call("getpid").load().item()
session.call("evalc", "while true, end", progress=lambda *_: print(pid, session.directory, flush=True))
"""
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE, text=True) as parent:
        pid, directory = parent.stdout.readline().strip().split(maxsplit=1)
        processes = get_session_processes(float(pid))
        parent.kill()
    assert_cleaned_up(processes, Path(directory))


@pytest.mark.matrad
def test_doctor_plans_without_modifying_matrad():
    def list_modification_times():
        return {path: path.stat().st_mtime_ns for path in MATRAD.rglob("*") if ".git" not in path.parts}

    before = list_modification_times()
    passed_names = {check.name for check in run_checks() if check.ok}
    assert passed_names >= {"oct2py", "Octave", "matRad", "optimiser", "plan", "matRad's window"}
    assert list_modification_times() == before


def test_doctor_reports_remedies(tmp_path, monkeypatch):
    monkeypatch.setenv("OCTAVE_EXECUTABLE", str(tmp_path / "octave"))
    checks = {check.name: check for check in run_checks(tmp_path)}
    assert "octave" in checks["Octave"].remedy and "OCTAVE_EXECUTABLE" in checks["Octave"].remedy
    assert "MATRAD_ROOT" in checks["matRad"].remedy
    assert not checks["plan"].ok


@pytest.mark.parametrize(
    ("platform", "program", "expected"),
    [
        ("linux", "apt-get", "apt-get install octave octave-image"),
        ("linux", "dnf", "dnf install"),
        ("darwin", "brew", "brew install octave"),
        ("win32", "apt-get", "installer from https://octave.org"),
    ],
)
def test_the_advice_on_octave_follows_the_system(tmp_path, monkeypatch, platform, program, expected):
    write_executable(tmp_path / program, "")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sys, "platform", platform)
    assert expected in get_octave_install_hint()


def test_matrad_2_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setenv("MATRAD_ROOT", str(tmp_path))
    (tmp_path / "matRad_rc.m").touch()
    with pytest.raises(InputError, match=r"version 2\.x"):
        find_matrad()


@pytest.mark.matrad
def test_the_users_settings_for_octave_and_oct2py_are_ignored(tmp_path, monkeypatch):
    (tmp_path / ".octaverc").write_text("exit(1);")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("OCT2PY_TIMEOUT", "0.1")
    with OctaveSession() as session:
        assert get_text(session.call("evalc", "pause(0.3); printf('awake')")) == "awake"


def write_executable(path, output):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\necho '{output}'\n")
    path.chmod(0o755)
    return str(path)


def test_octave_home_is_set_only_for_conda(tmp_path, monkeypatch):
    (tmp_path / "conda" / "conda-meta").mkdir(parents=True)
    (tmp_path / "link").symlink_to(write_executable(tmp_path / "conda" / "bin" / "octave", ""))
    monkeypatch.delenv("OCTAVE_HOME", raising=False)
    monkeypatch.setenv("OCTAVE_EXECUTABLE", str(tmp_path / "link"))
    assert build_octave_environment()["OCTAVE_HOME"] == str(tmp_path.resolve() / "conda")

    monkeypatch.setenv("OCTAVE_EXECUTABLE", write_executable(tmp_path / "usr" / "bin" / "octave", ""))
    monkeypatch.setenv("OCTAVE_HOME", str(tmp_path / "conda"))
    assert "OCTAVE_HOME" not in build_octave_environment()
    monkeypatch.setenv("OCTAVE_HOME", str(tmp_path / "usr"))
    assert build_octave_environment()["OCTAVE_HOME"] == str(tmp_path / "usr")


def test_the_fingerprint_follows_octave_and_matrads_code_and_machine(tmp_path, monkeypatch):
    def write_and_detect_change(file):
        before = compute_fingerprint(tmp_path)
        (path := tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(file)
        return compute_fingerprint(tmp_path) != before

    monkeypatch.setenv(
        "OCTAVE_EXECUTABLE", write_executable(tmp_path / "octave", "GNU Octave, version 7.3.0")
    )
    assert compute_fingerprint(tmp_path)["octave_version"] == "7.3.0"
    assert write_and_detect_change("matRad/doseCalc/engine.m") and write_and_detect_change(
        "matRad/basedata/photons_Generic.mat"
    )
    assert not write_and_detect_change("matRad/phantoms/mine.mat") and not write_and_detect_change(
        "userdata/scripts/mine.m"
    )
    write_executable(tmp_path / "octave", "GNU Octave (x86_64-pc-linux-gnu) version 11.1.0")
    assert compute_fingerprint(tmp_path)["octave_version"] == "11.1.0"
    write_executable(tmp_path / "octave", "something else")
    with pytest.raises(InputError, match="does not answer as GNU Octave"):
        compute_fingerprint(tmp_path)
