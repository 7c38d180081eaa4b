"""Runs one function on many cases: in parallel, resumably, and with each failure isolated to its case.

A job is a module-level function that takes a `Task` and returns JSON::

    def count_structures(task):
        return len(read_case(task.inputs).structures)

    tasks = [entry.task({}) for entry in read_cohort(Path("cohort"))]
    with Runner(Path("cache")) as runner:
        results = list(runner.run(count_structures, tasks))
"""

from kbp_core.runner.cohort import read_cohort
from kbp_core.runner.entry import Entry
from kbp_core.runner.run import Runner
from kbp_core.runner.task import Task, TaskResult

__all__ = ["Entry", "Runner", "Task", "TaskResult", "read_cohort"]
