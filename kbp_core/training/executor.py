"""Runs a function on a cohort's cases in worker processes, with each case loaded as a `Patient`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from pkgutil import resolve_name

from kbp_core.case.redact import redact_file_names
from kbp_core.domain.dose import Engine
from kbp_core.hashing import hash_file, hash_packages
from kbp_core.learn.dataset import JsonObject
from kbp_core.planning.model_protocol import dump_model_protocol
from kbp_core.planning.options import PlanOptions
from kbp_core.planning.resolve import load_patient
from kbp_core.protocols.loader import deserialize_protocol
from kbp_core.protocols.patient import Patient
from kbp_core.protocols.schema import Protocol
from kbp_core.runner import Entry, Runner, Task, TaskResult
from kbp_core.runner.run import get_import_path

CaseFunction = Callable[[Patient, Engine, JsonObject], JsonObject]
"""The work for one case, from JSON arguments to a JSON result. Workers import it, so it must be module-level."""

_ENTRY_OPTIONS = ("site", "prescription", "mapping", "sum_phases")


@dataclass(frozen=True)
class EngineFactory:
    """How a worker creates its engine, as plain data, because the core cannot import the matRad engine.

    Attributes
    ----------
    import_path
        A callable that takes a path or None and the keyword `algorithm`, and returns an `Engine`, as "module:name".
    path
        That argument, absolute: a machine file or matRad's directory.
    fingerprint
        JSON that changes with the content at `path`, and so invalidates cached results.
    """

    import_path: str = "kbp_core.dose.builtin:BuiltinEngine"
    path: str | None = None
    fingerprint: JsonObject = field(default_factory=dict)


class CaseExecutor:
    """Runs `CaseFunction`s on a cohort's cases, in parallel and with cached results.

    Parameters
    ----------
    runner
        An open runner, which must stay open while the executor is used.
    entries
        The cohort's cases. An entry's own prescription, mapping and `sum_phases` override `options`.
    protocol
        The protocol that every case is matched to.
    options
        The prescription, mapping, density and resolution with which cases are loaded.
    engine
        The factory of each worker's engine.
    """

    def __init__(
        self,
        runner: Runner,
        entries: Sequence[Entry],
        *,
        protocol: Protocol,
        options: PlanOptions,
        engine: EngineFactory,
    ) -> None:
        self.entries = {
            entry.name: replace(
                entry, options={k: v for k, v in entry.options.items() if k in _ENTRY_OPTIONS}
            )
            for entry in entries
        }
        self.directory, self._runner = runner.directory, runner
        options = replace(options, site=protocol.site, model=None, protocol=None)
        engine_package = engine.import_path.partition(":")[0].partition(".")[0]
        # These settings are also the cache key.
        self._settings = options.as_json("case", "resolution") | {
            "goals": None,
            "protocol": dump_model_protocol(protocol),
            "engine": [engine.import_path, engine.path, options.algorithm],
            "engine_fingerprint": engine.fingerprint,
            "code": hash_packages(*sorted({"kbp_core", engine_package})),
        }

    def run_cases(
        self,
        function: CaseFunction,
        arguments: Mapping[str, JsonObject],
        *,
        stage: str,
        plan_options: PlanOptions | None = None,
    ) -> list[TaskResult]:
        """Call `function` for each case that has an item in `arguments`.

        Parameters
        ----------
        function
            The work for one case.
        arguments
            Its third argument, by entry name.
        stage
            The label for progress reports.
        plan_options
            Goals and a resolution that replace those of the labels.

        Returns
        -------
        list[TaskResult]
            The results in the order of `arguments`. A failed case has a `reason` instead of a `value`.

        Raises
        ------
        ValueError
            If workers cannot import `function`.
        """
        settings = self._settings | {"function": ":".join(get_import_path(function))}
        if plan_options:
            settings |= plan_options.as_json("resolution") | {
                "goals": plan_options.as_json("goals")["goals"],
                "goals_sha256": plan_options.goals and hash_file(Path(plan_options.goals)),
                "function_code": hash_packages(function.__module__.partition(".")[0]),
            }
        tasks = [
            self.entries[name].task(settings | {"arguments": value}) for name, value in arguments.items()
        ]
        return self._runner.collect_results(run_case_task, tasks, stage=stage) if tasks else []

    def redact_reason(self, name: str, reason: str) -> str:
        """Remove the file names of the entry `name` from `reason`, since they may identify the patient."""
        return redact_file_names(reason, self.entries[name].paths)


def run_case_task(task: Task) -> JsonObject:
    """Load the task's case and call its `CaseFunction`. This is the job that runs in a worker process."""
    settings = task.settings
    values = {name: settings[name] for name in (*PlanOptions.list_names("case", "resolution"), "goals")}
    values["protocol"] = deserialize_protocol(settings["protocol"], "The cohort's protocol")
    patient = load_patient(task.inputs, PlanOptions(**values))
    function: CaseFunction = resolve_name(settings["function"])
    return function(patient, _create_engine(*settings["engine"]), settings["arguments"])


@cache
def _create_engine(import_path: str, path: str | None, algorithm: str | None) -> Engine:
    """Create one engine per worker, so that one Octave session serves all its cases and exits with it."""
    return resolve_name(import_path)(Path(path) if path else None, algorithm=algorithm)
