import pytest

from kbp_core.runner import Task


@pytest.fixture
def make_tasks(tmp_path):
    """Return a factory of tasks for `run_command`, from each case's name and text."""

    def create_tasks(settings=None, **cases):
        tasks = []
        for name, text in cases.items():
            path = tmp_path / f"{name}.txt"
            if not path.exists() or path.read_text() != text:
                path.write_text(text)
            tasks.append(Task(name, {"log": str(tmp_path / "log"), **(settings or {})}, (path,), name))
        return tasks

    return create_tasks


@pytest.fixture
def read_start_log(tmp_path):
    """Return a function that lists the task name and worker process ID of each job start."""
    log = tmp_path / "log"
    log.touch()
    return lambda: [(name, int(pid)) for name, pid in map(str.split, log.read_text().splitlines())]
