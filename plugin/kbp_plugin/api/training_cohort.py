"""Opens a runner for a cohort's files, and has the core label them."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from difflib import get_close_matches
from pathlib import Path

from kbp_core.errors import InputError
from kbp_core.files import create_temporary_directory
from kbp_core.learn.model_file import TrainingSettings
from kbp_core.planning.options import FilePath, PlanOptions
from kbp_core.planning.resolve import load_protocol
from kbp_core.progress import Progress, ignore_progress
from kbp_core.protocols.format_v1 import serialize_protocol
from kbp_core.protocols.schema import Protocol
from kbp_core.runner import Entry, Runner, read_cohort
from kbp_core.runner.task import TIMEOUT_S
from kbp_core.training.cohort import Cohort
from kbp_core.training.executor import CaseExecutor, EngineFactory
from kbp_core.training.labelling import label_cohort, resolve_label_options
from kbp_plugin.api.engines import MEMORY_GB, serialize_engine


@contextmanager
def open_cohort(
    source: FilePath,
    protocol: Protocol,
    options: PlanOptions,
    *,
    model_settings: TrainingSettings | None = None,
    min_case_count: int = 1,
    outputs: Sequence[Path] = (),
    exclude: Sequence[str] = (),
    cache: FilePath | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
    timeout_s: float = TIMEOUT_S,
    progress: Progress = ignore_progress,
) -> Iterator[Cohort]:
    """Label a cohort, and keep its runner open for further per-case work.

    Parameters
    ----------
    source
        A directory of cases, or a CSV manifest.
    protocol
        The protocol that every case is matched to.
    options
        How cases are read, and the engine.
    model_settings
        In a validation, the source of the default prescription and resolution.
    min_case_count
        The number of usable cases that is required.
    outputs
        The files that the caller will write, which are checked before any work.
    exclude
        The names of cases to leave out.
    cache
        The runner's directory. By default a temporary one.
    jobs, scheduler, timeout_s, progress
        As for `Runner`.

    Returns
    -------
    Iterator[Cohort]
        A context manager for the labelled cohort.

    Raises
    ------
    InputError
        If an argument is invalid, an output is among the inputs, or too few cases are usable.
    RunError
        If `cache` is locked, or too many cases fail for reasons other than their input.
    """
    options, settings = resolve_label_options(protocol, options, model_settings)
    engine = _create_engine_factory(options)
    with ExitStack() as stack:
        cache_directory = Path(cache or stack.enter_context(create_temporary_directory())).absolute()
        entries = read_cohort(source, out=cache_directory)
        _check_entries(entries, protocol, exclude := [exclude] if isinstance(exclude, str) else exclude)
        _prepare_outputs([*outputs, cache_directory], Path(source), entries)
        runner = Runner(
            cache_directory,
            jobs=jobs,
            scheduler=scheduler,
            timeout_s=timeout_s,
            memory_gb=MEMORY_GB[options.engine],
            progress=progress,
        )
        executor = CaseExecutor(
            stack.enter_context(runner), entries, protocol=protocol, options=options, engine=engine
        )
        cohort = label_cohort(executor, protocol, settings, source=str(source), min_case_count=min_case_count)
        yield cohort.exclude_cases(dict.fromkeys(exclude, "Excluded by name."), min_case_count=min_case_count)


def _check_entries(entries: Sequence[Entry], protocol: Protocol, exclude: Sequence[str]) -> None:
    """Reject a name in `exclude` that no entry has, and an entry with another protocol."""
    names = [entry.name for entry in entries]
    for name in (name for name in exclude if name not in names):
        suggestion = "".join(f" Is it '{match}'?" for match in get_close_matches(name, names, 1))
        raise InputError(f"Invalid `exclude` '{name}': the cohort has no such case.{suggestion}")
    for source in {entry.options["protocol"] for entry in entries if "protocol" in entry.options}:
        if serialize_protocol(load_protocol(source)) != serialize_protocol(protocol):
            raise InputError(
                f"The manifest has the protocol {source}, but a model has one protocol. "
                "Give it as `protocol`, and list only its cases."
            )


def _create_engine_factory(options: PlanOptions) -> EngineFactory:
    """Validate the engine options, and describe the engine for workers."""
    description = serialize_engine(options.engine, options.matrad, options.machine)
    if options.engine == "matrad":
        return EngineFactory("matrad_bridge:MatradEngine", description["matrad"], description)
    return EngineFactory(path=description["machine"], fingerprint=description)


def _prepare_outputs(outputs: Sequence[Path], source: Path, entries: Sequence[Entry]) -> None:
    """Reject outputs among the cohort's files, and create parent directories so that a bad path fails early."""
    inputs = {path.resolve() for entry in entries for path in entry.paths}
    if not source.is_dir():
        inputs.add(source.resolve())
    for output in outputs:
        if not inputs.isdisjoint([output.resolve(), *output.resolve().parents]):
            raise InputError(
                f"{output} is among the cohort's files, which are never changed. Choose another."
            )
        output.parent.mkdir(parents=True, exist_ok=True)
