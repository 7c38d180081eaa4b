"""One case of a cohort, as a directory or a manifest lists it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kbp_core.errors import InputError
from kbp_core.runner.task import Task

MAX_CASES = 100_000


@dataclass(frozen=True)
class Entry:
    """One case of a cohort.

    Attributes
    ----------
    name
        The case's name, unique within the cohort.
    paths
        Its files or directories.
    options
        Its own "site", "prescription", "mapping", "goals", "targets" and "algorithm", if a manifest sets them.
    """

    name: str
    paths: tuple[Path, ...]
    options: Mapping[str, Any] = field(default_factory=dict)

    def task(self, settings: Mapping[str, Any], *, output: str = "") -> Task:
        """Create a task for this case.

        Parameters
        ----------
        settings
            JSON for the job. `options` override its keys, and its "mapping" role by role.
        output
            The path of the job's output within the runner's directory, if it writes one.

        Returns
        -------
        Task
            A task whose `inputs` are `paths`.
        """
        mapping = {**(settings.get("mapping") or {}), **self.options.get("mapping", {})}
        return Task(self.name, {**settings, **self.options, "mapping": mapping}, self.paths, output)


def get_case_name(path: Path) -> str:
    """Return the name of `path`, without a .mat suffix."""
    return path.stem if path.suffix.lower() == ".mat" else path.name


def check_case_count(source: Path, count: int) -> None:
    if count > MAX_CASES:
        raise InputError(f"{source}: {count:,} cases exceed the limit of {MAX_CASES:,}. Split the cohort.")
