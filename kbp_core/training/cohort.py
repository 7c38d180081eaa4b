"""A labelled cohort, on whose cases further work can be run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from kbp_core.case.openkbp import is_openkbp
from kbp_core.diagnostics import Diagnostic
from kbp_core.errors import InputError
from kbp_core.learn.dataset import JsonObject, TrainingCase
from kbp_core.learn.model_file import TrainingSettings
from kbp_core.protocols.schema import Protocol
from kbp_core.training.executor import CaseExecutor, CaseFunction
from kbp_core.training.simulated_cases import is_simulated


@dataclass(frozen=True, eq=False)
class Cohort:
    """The features and labels of a cohort's usable cases.

    Attributes
    ----------
    protocol
        The protocol that the cases were matched to.
    settings
        How the labels were computed.
    examples
        The usable cases, sorted by pseudonym, which is effectively a random order.
    excluded
        The reason for each other case, by entry name.
    simulated_count
        The number of `examples` that are simulated patients.
    executor
        Gives access to the cases' files. Without one, per-case work has no results.
    diagnostics
        The failures of per-case work, appended as they occur.
    requested_exclusions
        The entries that the user excluded, by name or as outliers.
    """

    protocol: Protocol
    settings: TrainingSettings
    examples: Sequence[TrainingCase]
    excluded: Mapping[str, str] = field(default_factory=dict)
    simulated_count: int = 0
    executor: CaseExecutor | None = None
    diagnostics: list[Diagnostic] = field(default_factory=list)
    requested_exclusions: frozenset[str] = frozenset()

    def exclude_cases(self, reasons: Mapping[str, str], *, min_case_count: int) -> "Cohort":
        """Return the cohort without the entries in `reasons`. Raises `InputError` if too few cases remain."""
        examples = [example for example in self.examples if example.entry not in reasons]
        if len(examples) < min_case_count:
            raise InputError(
                f"Excluding {len(self.examples) - len(examples)} cases leaves {len(examples)}, and at least "
                f"{min_case_count} are needed. Exclude fewer, or add cases."
            )
        entries = self.executor.entries if self.executor else {}
        return replace(
            self,
            examples=examples,
            excluded=dict(sorted({**reasons, **self.excluded}.items())),
            simulated_count=sum(e.entry in entries and is_simulated(entries[e.entry]) for e in examples),
            requested_exclusions=self.requested_exclusions | {*reasons},
            diagnostics=[],
        )

    def map_cases(
        self, function: CaseFunction, arguments: Sequence[JsonObject | None], *, stage: str
    ) -> list[JsonObject | None]:
        """Call `function` for each example that has arguments. Failures are added to `diagnostics`.

        Parameters
        ----------
        function
            The work for one case.
        arguments
            One item for each of `examples`. None skips the example.
        stage
            The label for progress reports and failure messages.

        Returns
        -------
        list[JsonObject | None]
            One result for each of `examples`: None if it was skipped or failed.
        """
        names = [example.entry for example in self.examples]
        selected = {name: value for name, value in zip(names, arguments, strict=True) if value is not None}
        values = self._run_cases(function, selected, stage)
        return [values.get(name) for name in names]

    def map_excluded_openkbp_cases(
        self, function: CaseFunction, arguments: JsonObject, *, stage: str
    ) -> dict[str, JsonObject | None]:
        """Like `map_cases`, by entry name, for excluded cases in OpenKBP's format: its score counts every case."""
        entries = self.executor.entries.values() if self.executor else ()
        unusable_names = self.excluded.keys() - self.requested_exclusions
        names = [e.name for e in entries if e.name in unusable_names and any(map(is_openkbp, e.paths))]
        return self._run_cases(function, dict.fromkeys(names, arguments), stage)

    def _run_cases(
        self, function: CaseFunction, arguments: Mapping[str, JsonObject], stage: str
    ) -> dict[str, JsonObject | None]:
        if self.executor is None:
            return {}
        results = self.executor.run_cases(function, arguments, stage=stage)
        for result in results:
            if not result.ok:
                reason = self.executor.redact_reason(result.name, result.reason)
                message = f"{stage} failed for {result.name}, so those figures omit it: {reason}"
                self.diagnostics.append(Diagnostic("case_task_failed", "note", message))
        return {result.name: result.value for result in results}
