"""A job's input and its result."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

TIMEOUT_S = 3600.0

STATE_DIRECTORY = ".kbp"
"""The name of the runner's state directory within an output directory."""

Message = dict[str, Any]
"""A request to a worker, or its reply. Both are plain JSON."""


@dataclass(frozen=True)
class Task:
    """The work for one case. Its result is reused while `settings` and the content of `inputs` are unchanged.

    Attributes
    ----------
    name
        Unique within a run.
    settings
        JSON, with absolute paths only.
    inputs
        The case's files or directories.
    output
        The path of the job's output file or directory within the runner's directory, or "".
    scratch
        Where the job writes its output, which is moved to `output` when complete. Set by the runner.
    inputs_sha256
        The hash of `inputs`. Set by the runner.
    """

    name: str
    settings: Mapping[str, Any] = field(default_factory=dict)
    inputs: tuple[Path, ...] = ()
    output: str = ""
    scratch: Path = Path()
    inputs_sha256: str = ""


@dataclass(frozen=True)
class TaskResult:
    """The job's `value`, or the `reason` for its failure.

    `bad_input` means that the case itself is unusable. Other failures, such as timeouts, may be transient.
    Failures are never cached, so each run retries them.
    """

    name: str
    value: Any = None
    reason: str = ""
    bad_input: bool = False
    reused: bool = False
    seconds: float = 0.0
    inputs_sha256: str = ""

    @property
    def ok(self) -> bool:
        return not self.reason
