import errno
import os
import pickle
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from kbp_core.errors import InputError, RunError
from kbp_core.runner import Runner, Task, resources
from kbp_core.runner.snapshot import FileSnapshot
from tests.support import runner_jobs as jobs
from tests.support.processes import has_process_exited, wait_until

ROOT = Path(__file__).parents[3]


def run_tasks(directory, tasks, **options):
    with Runner(directory / "out", **{"jobs": 1} | options) as runner:
        return {result.name: result for result in runner.collect_results(jobs.run_command, tasks)}


def list_outputs(directory):
    return sorted(path.name for path in (directory / "out").iterdir() if path.name != ".kbp")


def test_one_worker_serves_many_cases_in_order(tmp_path, make_tasks, read_start_log):
    results = run_tasks(tmp_path, make_tasks(**{f"c{i}": f"é{i}" for i in range(12)}))
    assert [result.value["text"] for result in results.values()] == [f"é{i}" for i in range(12)]
    assert (tmp_path / "out/c7/result.txt").read_text() == "é7"
    (pid,) = {pid for _, pid in read_start_log()}
    assert has_process_exited(pid)


def test_a_bad_case_fails_alone_and_leaves_no_output(tmp_path, make_tasks):
    expected_reasons = {
        "corrupt": "It is corrupt",
        "bug": "ZeroDivisionError",
        "die": "Killed",
        "exit": "fatal error",
    }
    expected_reasons |= {"full": "No space left", "change": "changed while"}
    results = run_tasks(
        tmp_path, make_tasks(first="1", **{name: name for name in expected_reasons}, last="2"), jobs=2
    )
    for name, reason in expected_reasons.items():
        assert reason in results[name].reason
        assert results[name].bad_input == (name == "corrupt")
    assert list_outputs(tmp_path) == ["first", "last"]
    assert not list((tmp_path / "out").rglob("scratch-*"))


@pytest.mark.parametrize("text", ["hang", "child"])
def test_a_timeout_kills_the_worker_and_its_descendants(tmp_path, make_tasks, read_start_log, text):
    results = run_tasks(tmp_path, make_tasks(stuck=text, after="1"), timeout_s=3)
    assert "`timeout_s`" in results["stuck"].reason
    assert results["after"].ok
    wait_until(lambda: all(has_process_exited(pid) for _, pid in read_start_log()))


def test_a_rerun_redoes_only_what_changed_or_failed(tmp_path, make_tasks):
    run_tasks(tmp_path, make_tasks(same="1", touched="1", edited="1", lost="1", failed="full", setting="1"))
    os.utime(tmp_path / "touched.txt", (0, 0))
    (tmp_path / "out/lost/result.txt").unlink()
    tasks = make_tasks(same="1", touched="1", edited="2", lost="1", failed="full")
    results = run_tasks(tmp_path, tasks + make_tasks({"factor": 2}, setting="1"))
    assert [name for name, result in results.items() if result.reused] == ["same", "touched"]
    assert results["same"].value == {"text": "1", "factor": None}
    assert (tmp_path / "out/edited/result.txt").read_text() == "2"
    assert (tmp_path / "out/lost/result.txt").exists()


def test_an_edit_that_keeps_size_and_date_changes_the_stamp(tmp_path):
    path = tmp_path / "case"
    path.write_text("1")
    before, stat = FileSnapshot([path]), path.stat()
    assert not before.is_stable
    wait_until(lambda: path.write_text("2") and path.stat().st_ctime_ns > stat.st_ctime_ns)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert FileSnapshot([path]).stamp != before.stamp


def test_an_outdated_output_is_archived_unless_its_input_is_unavailable(tmp_path, make_tasks):
    tasks = make_tasks(away="1", spoilt="1")
    run_tasks(tmp_path, tasks)
    (tmp_path / "away.txt").unlink()
    (tmp_path / "spoilt.txt").write_text("corrupt")
    assert "no such file" in run_tasks(tmp_path, tasks)["away"].reason
    assert list_outputs(tmp_path) == ["away"]
    assert run_tasks(tmp_path, make_tasks(away="1"))["away"].reused


def test_a_failed_run_keeps_earlier_results(tmp_path, make_tasks):
    run_tasks(tmp_path, make_tasks(a="1", b="1"))
    mistyped = run_tasks(tmp_path, make_tasks({"log": str(tmp_path / "no/such")}, a="1", b="1"))
    assert not any(result.ok for result in mistyped.values())
    assert list_outputs(tmp_path) == []
    results = run_tasks(tmp_path, make_tasks(a="1", b="2"))
    assert (results["a"].reused, results["b"].reused) == (True, False)
    contents = {path.parent.name: path.read_text() for path in (tmp_path / "out").rglob("result.txt")}
    assert (contents, list_outputs(tmp_path)) == ({"a": "1", "b": "2"}, ["a", "b"])


def test_users_own_files_in_an_output_are_kept(tmp_path, make_tasks):
    run_tasks(tmp_path, make_tasks(a="1"))
    (tmp_path / "out/a/notes.txt").write_text("mine")
    run_tasks(tmp_path, make_tasks(a="2"))
    assert [path.read_text() for path in (tmp_path / "out").rglob("notes.txt")] == ["mine"]
    assert (tmp_path / "out/a/result.txt").read_text() == "2"


def test_a_damaged_record_is_redone_and_never_unpickled(tmp_path, make_tasks):
    run_tasks(tmp_path, make_tasks(a="1"))
    (record,) = (tmp_path / "out/.kbp/records").iterdir()
    record.write_bytes(pickle.dumps({"value": 1}))
    result = run_tasks(tmp_path, make_tasks(a="1"))["a"]
    assert (result.reused, result.value["text"]) == (False, "1")


def test_a_disk_that_fills_while_a_result_is_stored_leaves_none(tmp_path, make_tasks, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", raise_disk_full)
        assert "No space left" in run_tasks(tmp_path, make_tasks(a="1"))["a"].reason
    assert list_outputs(tmp_path) == []
    assert run_tasks(tmp_path, make_tasks(a="1"))["a"].ok


def test_a_second_run_cannot_lock_the_directory(tmp_path):
    with Runner(tmp_path), pytest.raises(RunError, match="Another run is using"), Runner(tmp_path):
        pass


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a job that holds the GIL outlives its parent")
@pytest.mark.parametrize("signal_name", ["SIGKILL", "SIGINT"])  # Windows has no signal.SIGKILL
def test_a_killed_script_without_a_main_guard_leaves_nothing_and_resumes(
    tmp_path, make_tasks, read_start_log, signal_name
):
    tasks = make_tasks(a="1", b="2", c="hang")
    script = tmp_path / "script.py"
    script.write_text(
        f"import sys; sys.path.insert(0, {str(ROOT)!r})\n"
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "from pathlib import Path, PosixPath\n"
        "from kbp_core.runner import Runner, Task\n"
        "from tests.support.runner_jobs import run_command\n"
        f"with Runner(Path('out'), jobs=1) as runner: list(runner.run(run_command, {tasks!r}))\n"
    )
    parent = psutil.Popen([sys.executable, script], cwd=tmp_path, stderr=subprocess.DEVNULL)
    try:
        wait_until(lambda: len(read_start_log()) == 3 and list_outputs(tmp_path) == ["a", "b"])
        assert not any(process.net_connections() for process in (parent, *parent.children()))
    finally:
        parent.send_signal(getattr(signal, signal_name))
        parent.wait(30)
    wait_until(lambda: has_process_exited(read_start_log()[0][1]))
    results = run_tasks(tmp_path, make_tasks(a="1", b="2", c="3"))
    assert [result.reused for result in results.values()] == [True, True, False]
    assert not list((tmp_path / "out").rglob("scratch-*"))


def test_a_task_is_retried_after_its_worker_is_killed(tmp_path, make_tasks, read_start_log):
    flag = tmp_path / "flag"
    with Runner(tmp_path / "out", jobs=1) as runner:
        results = runner.run(jobs.run_command, make_tasks(a="1", b=f"wait {flag}"))
        assert next(results).ok
        wait_until(lambda: len(read_start_log()) == 2)
        os.kill(read_start_log()[1][1], signal.SIGKILL)
        flag.touch()
        assert next(results).ok
    assert [name for name, _ in read_start_log()] == ["a", "b", "b"]


def test_successive_runs_share_a_worker_until_the_runner_closes(tmp_path, make_tasks, read_start_log):
    with Runner(tmp_path / "out", jobs=1) as runner:
        for tasks in (make_tasks(a="1"), make_tasks(b="2")):
            assert runner.collect_results(jobs.run_command, tasks)[0].ok
    (pid,) = {pid for _, pid in read_start_log()}
    assert has_process_exited(pid)


def test_a_run_after_an_abandoned_one_gets_only_its_own_results(tmp_path, make_tasks):
    with Runner(tmp_path / "out", jobs=1) as runner:
        abandoned = runner.run(jobs.run_command, make_tasks(a="1", b="hang"))
        next(abandoned)
        assert runner.collect_results(jobs.run_command, make_tasks(c="3"))[0].value["text"] == "3"


def test_cancelling_stops_the_workers(tmp_path, make_tasks, read_start_log):
    with Runner(tmp_path / "out", jobs=1) as runner:
        results = runner.run(jobs.run_command, make_tasks(a="1", b="hang", c="hang"))
        next(results)
    assert all(has_process_exited(pid) for _, pid in read_start_log())


def test_progress_reports_counts_and_remaining_time(tmp_path, make_tasks, monkeypatch):
    monkeypatch.setattr("kbp_core.runner.run._PROGRESS_INTERVAL_S", 0)
    reports = []
    run_tasks(tmp_path, make_tasks(a="1", b="corrupt"), progress=lambda *report: reports.append(report))
    assert [fraction for _, fraction in reports] == [0, 0.5, 1]
    assert reports[1][0].startswith("Working (1 of 2, about")
    assert reports[2][0] == "Working (2 of 2, 1 failed)"


def test_cores_and_memory_are_shared(tmp_path, monkeypatch):
    for name in resources.THREAD_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("joblib.cpu_count", lambda: 16)
    monkeypatch.setattr(resources, "get_available_bytes", lambda: 9e9)
    assert resources.allocate_workers(100, None, 0.5) == (16, 1)
    assert resources.allocate_workers(100, None, 2) == (4, 4)
    assert resources.allocate_workers(100, None, 20) == (1, 16)
    assert resources.allocate_workers(100, 32, 2) == (32, 1)
    with Runner(tmp_path, jobs=8) as runner:
        assert [result.value for result in runner.run(jobs.get_thread_count, [Task("a"), Task("b")])] == [
            8,
            8,
        ]
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    assert resources.allocate_workers(1, None, 2) == (1, 2)


@pytest.mark.parametrize("options", [{"jobs": 0}, {"timeout_s": 0}, {"jobs": 2, "scheduler": "127.0.0.1:1"}])
def test_invalid_options_are_rejected(tmp_path, options):
    with pytest.raises(InputError):
        Runner(tmp_path, **options)


def test_a_job_that_workers_cannot_import_is_named(tmp_path):
    with Runner(tmp_path) as runner, pytest.raises(ValueError, match="top level of a module"):
        runner.collect_results(lambda task: 1, [Task("a")])


def test_a_directory_hash_depends_only_on_content(tmp_path):
    (tmp_path / "a/deep").mkdir(parents=True)
    (tmp_path / "a/1").write_text("1")
    (tmp_path / "a/deep/2").write_text("2")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    (tmp_path / "b/loop").symlink_to(tmp_path / "b")
    (tmp_path / "b/.DS_Store").touch()
    os.mkfifo(tmp_path / "b/pipe")
    assert FileSnapshot([tmp_path / "a"]).compute_sha256() == FileSnapshot([tmp_path / "b"]).compute_sha256()
    (tmp_path / "b/deep/2").write_text("3")
    assert FileSnapshot([tmp_path / "a"]).compute_sha256() != FileSnapshot([tmp_path / "b"]).compute_sha256()


@pytest.mark.parametrize(("marker", "names_count"), [("voxel_dimensions.csv", True), ("notes.csv", False)])
def test_names_count_where_they_name_the_structures(tmp_path, marker, names_count):
    (tmp_path / marker).touch()
    (tmp_path / "PTV63.csv").write_text("1")
    before = FileSnapshot([tmp_path]).compute_sha256()
    (tmp_path / "PTV63.csv").rename(tmp_path / "PTV70.csv")
    assert (FileSnapshot([tmp_path]).compute_sha256() != before) == names_count
