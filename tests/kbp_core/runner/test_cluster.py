"""A real Dask scheduler on loopback, whose workers are processes of their own."""

import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from kbp_core.errors import InputError, RunError
from kbp_core.runner import Runner, run
from tests.support import runner_jobs as jobs
from tests.support.processes import has_process_exited, wait_until

distributed = pytest.importorskip("distributed")

# A Dask worker that loses its scheduler waits for its running tasks before it exits, by default for 30 s.
SHORT_CLOSE_TIMEOUT = """
from functools import partial

def dask_setup(worker):
    worker.close = worker.stream_handlers["close"] = partial(worker.close, timeout=1)
"""


@pytest.fixture
def cluster(tmp_path):
    with distributed.LocalCluster(
        n_workers=0,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0", "dashboard": False},
    ) as scheduler:
        command = [sys.executable, "-m", "distributed.cli.dask_worker", scheduler.scheduler_address]
        command += [
            "--host",
            "127.0.0.1",
            "--no-dashboard",
            "--dashboard-address",
            "127.0.0.1:0",
            "--no-nanny",
        ]
        command += [
            "--nthreads",
            "1",
            "--local-directory",
            tmp_path / "dask",
            "--preload",
            SHORT_CLOSE_TIMEOUT,
        ]
        environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[3])}
        workers = [psutil.Popen(command, env=environment, stderr=subprocess.DEVNULL) for _ in range(2)]
        try:
            wait_until(lambda: len(scheduler.scheduler.workers) == 2)
            yield scheduler, workers
        finally:
            for worker in workers:
                if worker.poll() is None:
                    worker.kill()
                worker.wait()


def test_a_cluster_survives_bad_cases_and_a_lost_worker(tmp_path, cluster, make_tasks, read_start_log):
    scheduler, workers = cluster
    address, flag = scheduler.scheduler_address, tmp_path / "flag"
    tasks = make_tasks(
        slow=f"wait {flag}", die="die", corrupt="corrupt", **{f"c{i}": str(i) for i in range(8)}
    )
    with Runner(tmp_path / "out", scheduler=address) as runner:
        running = runner.run(jobs.run_command, tasks)
        first = next(running)
        dask_worker = psutil.Process(wait_until(lambda: dict(read_start_log()).get("slow"))).parent()
        assert dask_worker in workers
        dask_worker.kill()
        flag.touch()
        results = {result.name: result for result in (first, *running)}
    assert {name for name, result in results.items() if not result.ok} == {"die", "corrupt"}
    assert [name for name, _ in read_start_log()].count("slow") == 2
    assert (tmp_path / "out/c7/result.txt").read_text() == "7"
    wait_until(lambda: all(has_process_exited(pid) for _, pid in read_start_log()), 15)

    with Runner(tmp_path / "out", jobs=1) as runner:
        assert sum(result.reused for result in runner.run(jobs.run_command, tasks)) == 9

    with Runner(tmp_path / "out", scheduler=address) as runner:
        running = runner.run(jobs.run_command, make_tasks(quick="1") + make_tasks(stuck="hang"))
        next(running)
        pid = wait_until(lambda: dict(read_start_log()).get("stuck"))
    wait_until(lambda: has_process_exited(pid), 15)


def test_other_code_and_a_lost_scheduler_are_reported(
    tmp_path, cluster, make_tasks, read_start_log, monkeypatch
):
    scheduler, _ = cluster
    with Runner(tmp_path / "out", scheduler=scheduler.scheduler_address) as runner:
        with monkeypatch.context() as upgraded:
            upgraded.setattr(run, "hash_job_code", lambda module: "of a later revision")
            assert "same revision" in runner.collect_results(jobs.run_command, make_tasks(a="1"))[0].reason
        assert not read_start_log()

        running = runner.run(jobs.run_command, make_tasks(quick="1", stuck="hang"))
        assert next(running).ok
        pid = wait_until(lambda: dict(read_start_log()).get("stuck"))
        scheduler.close()
        with pytest.raises(RunError, match="finished cases are kept"):
            next(running)
    wait_until(lambda: has_process_exited(pid))


def test_an_invalid_scheduler_address_is_rejected(tmp_path, make_tasks):
    with (
        Runner(tmp_path / "out", scheduler="nonsense://127.0.0.1") as runner,
        pytest.raises(InputError, match="no Dask"),
    ):
        runner.collect_results(jobs.run_command, make_tasks(a="1"))
