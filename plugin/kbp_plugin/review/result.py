"""A stored `result.json`: its digest, whether its inputs have changed, and its restored prediction."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from kbp_core.case.read import read_case
from kbp_core.diagnostics import Diagnostic, get_notes, get_review_reasons
from kbp_core.domain.case import Case
from kbp_core.errors import InputError
from kbp_core.evaluation.goals import GoalResult
from kbp_core.evaluation.scorecard import Scorecard
from kbp_core.hashing import hash_json
from kbp_core.planning.options import PlanOptions
from kbp_core.planning.predict import Prediction
from kbp_core.runner.snapshot import FileSnapshot
from kbp_plugin.reports.tables import Scores
from kbp_plugin.results.provenance import hash_user_file
from kbp_plugin.review import migration
from kbp_plugin.review.relocation import relocate_source
from kbp_plugin.review.stored_prediction import get_values, resolve_case_options, restore_prediction

# What a decision covers: no path, timing or message. Recorded digests depend on these, so add only new keys.
_REVIEWED_KEYS = (
    "prescription", "roles", "objectives", "engine", "solver", "beams", "grid_mm", "normalization", "metrics",
    "other_targets", "helper_structures",
)  # fmt: skip
_LINEAR_PROGRAM_REASON = (
    "This plan is the linear program's, but what is approved is matRad's stock objectives. "
    "Plan with those to see their dose."
)
_REVIEWED_SOURCE_KEYS = ("resolution", "planning", "protocol", "helper_rules")
_REQUIRED_SOURCE_KEYS = {"paths", "sha256", "model_sha256", "protocol_sha256", "options"}
_REQUIRED_KEYS = {"site", "model", "suggested", "objectives", "review_reasons", "prescription", "roles"}


@dataclass(frozen=True, eq=False)
class StoredResult:
    """The parsed `content` of the result file at `path`."""

    path: Path
    content: Mapping[str, Any]
    _verified_stamps: set[str] = field(default_factory=set, init=False, repr=False)  # of unchanged inputs

    @classmethod
    def read(cls, path: Path) -> "StoredResult":
        """Read a result of any release. Raises `InputError` if it is unreadable or names no input."""
        try:
            content = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise InputError(f"{path} cannot be read ({error}). Plan the case again.") from None
        if (
            not isinstance(content, dict)
            or content.get("format") != 1
            or not content.keys() >= _REQUIRED_KEYS
        ):
            raise InputError(f"{path} is no result that this release can read. Plan the case again.")
        if not (content.get("source") or {}).keys() >= _REQUIRED_SOURCE_KEYS:
            raise InputError(f"{path} does not name its input. Make it with kbp plan or kbp batch.")
        return cls(path, content)

    @cached_property
    def source(self) -> Mapping[str, Any]:
        """The stored `source`, with the paths that its files have now."""
        return relocate_source(self.content["source"], self.path.parent)

    @property
    def values(self) -> dict[str, float]:
        """The values that were planned with, by name."""
        return get_values(self.content)

    @property
    def diagnostics(self) -> tuple[Diagnostic, ...]:
        """The stored diagnostics, also for a result of release 0.2.0, and those that only concern a review."""
        diagnostics = self._read_diagnostics()
        if self.content.get("solver") == "lp":
            return (*diagnostics, Diagnostic("linear_program_not_approved", "review", _LINEAR_PROGRAM_REASON))
        return diagnostics

    @property
    def review_reasons(self) -> list[str]:
        return list(get_review_reasons(self.diagnostics))

    @property
    def notes(self) -> list[str]:
        return list(get_notes(self.diagnostics))

    def _read_diagnostics(self) -> tuple[Diagnostic, ...]:
        if "diagnostics" not in self.content:
            return migration.migrate_diagnostics(self.content)
        return tuple(map(Diagnostic.from_json, self.content["diagnostics"]))

    @property
    def acceptance_warning(self) -> str:
        """Why accepting this result needs a reason, or "" if it needs none."""
        goals = self.content.get("goals", ())
        if missed_count := sum(goal["status"] in ("failed", "impossible") for goal in goals):
            return f"The plan misses {missed_count} of its goals."
        if any(diagnostic.code == "goal_structure_missing" for diagnostic in self._read_diagnostics()):
            return "The goals file names a structure that the case lacks."
        present_roles = {*self.content["roles"], *self.content.get("metrics", ())}
        if count := sum(
            goal["status"] == "not evaluated"
            and (goal.get("cause") not in (None, "missing_structure") or goal["role"] in present_roles)
            for goal in goals
        ):
            return f"{count} of the plan's goals were not evaluated."
        if migration.is_legacy_result(self.content) and migration.has_other_fractionation(self.content):
            return "The release that made this plan judged goals without regard to their fractionation."
        return ""

    @property
    def sha256(self) -> str:
        """The digest of the objectives, the plan and its options. A rerun or a reworded message keeps it."""
        content = {key: self.content[key] for key in _REVIEWED_KEYS if key in self.content}
        content["review_codes"] = sorted(d.code for d in self._read_diagnostics() if d.needs_review)
        content["goals"] = [_omit_key(goal, "note") for goal in self.content.get("goals", ())]
        content["delivery"] = _omit_key(self.content.get("delivery", {}), "calibration")
        source = {key: value for key, value in self.content["source"].items() if key in _REVIEWED_SOURCE_KEYS}
        return hash_json([self.values, self.source["options"].get("density"), content, source])

    def matches_digest(self, sha256: str) -> bool:
        """Return whether a decision with the `result_sha256` `sha256` is on this result."""
        return sha256 == self.sha256 or (
            migration.is_legacy_result(self.content)
            and sha256 == migration.compute_result_sha256(self.content, self.values)
        )

    def get_scores(self, prediction: Prediction) -> Scores:
        """Return the stored goal results and metrics, without DVHs."""
        ideal = self.content.get("ideal")
        return Scores(
            prediction.patient.protocol.scoring.metrics,
            _deserialize_scorecard(self.content),
            ideal and _deserialize_scorecard(ideal),
        )

    def resolve_options(self, case: Case) -> PlanOptions:
        """Return the options that give `case` the stored protocol, roles and prescription."""
        return resolve_case_options(case, self.content, self._migrated_source)[0]

    def get_planning_options(self) -> PlanOptions | None:
        """Return the options that plan other values as this result was planned, or None if it has no dose.

        What a review approves is stock objectives for the stored beams, so the solver and `refine` are left out.
        """
        if "goals" not in self.content:
            return None
        names = {*PlanOptions.list_names("method", "delivery"), "algorithm", "machine"} - {"solver", "refine"}
        stored = dict(self.source.get("planning") or {})
        if delivery := self.content.get("delivery"):  # the default technique depends on the release
            stored["technique"] = delivery["technique"]
        return PlanOptions.from_json({name: value for name, value in stored.items() if name in names})

    @cached_property
    def _migrated_source(self) -> Mapping[str, Any]:
        return (
            migration.migrate_source({**self.content, "source": self.source})
            if migration.is_legacy_result(self.content)
            else self.source
        )

    def take_snapshot(self) -> FileSnapshot:
        """Return a snapshot of the input files' current state."""
        return FileSnapshot([Path(path) for path in self.source.get("files", self.source["paths"])])

    def list_changed_inputs(
        self, known_stamp: str = "", load_case: Callable[[], Case] | None = None
    ) -> list[str]:
        """List which of "input", "model", "protocol" and "goals" have changed. An input with `known_stamp` has not."""
        if migration.is_legacy_result(self.content):
            changed = migration.find_changed_files({**self.content, "source": self.source})
        else:
            files = self.source["user_files"].items()
            changed = [
                kind for kind, file in files if hash_user_file(kind, Path(file["path"])) != file["sha256"]
            ]
        snapshot = self.take_snapshot()
        if snapshot.stamp in (known_stamp, *self._verified_stamps):
            return changed
        # With a `file_count`, only the files that the reader uses are hashed.
        hashed = (
            FileSnapshot((load_case or self._read_case)().files) if "file_count" in self.source else snapshot
        )
        if hashed.compute_sha256() != self.source["sha256"]:
            return ["input", *changed]
        if snapshot.is_stable:
            self._verified_stamps.add(snapshot.stamp)
        return changed

    def _read_case(self) -> Case:
        return read_case(self.source["paths"], sum_phases=bool(self.source["options"].get("sum_phases")))

    def check_current(self, load_case: Callable[[], Case] | None = None) -> None:
        """Raise `InputError` if the input, the model or the protocol has changed."""
        if changed := self.list_changed_inputs(load_case=load_case):
            raise InputError(
                f"{self.path}: the {' and the '.join(changed)} changed after this result was made. "
                "Plan the case again, then review it."
            )

    def restore_prediction(self) -> Prediction:
        """Read the input again, and restore the prediction with the result's edits and refinement."""
        self.check_current(load_case := cache(self._read_case))
        case = load_case()
        paths = {str(path.absolute()) for path in case.files}
        if "file_count" not in self.source and paths != set(self.source.get("files", paths)):
            raise InputError(
                f"{self.path}: its input now has other files. Plan the case again, then review it."
            )
        return restore_prediction(case, self.content, self._migrated_source)


def _omit_key(content: Mapping[str, Any], omitted_key: str) -> dict[str, Any]:
    return {key: value for key, value in content.items() if key != omitted_key}


def _deserialize_scorecard(stored: Mapping[str, Any]) -> Scorecard:
    keys = ("role", "metric", "relation", "limit", "value", "status", "note", "minor_limit", "cause")
    goals = tuple(
        replace(
            GoalResult(*(goal.get(key) for key in keys)),
            structure=goal.get("structure"),
            priority=goal.get("priority"),
            points=goal.get("points") or 0,
            max_points=goal.get("max_points") or 0,
            decimals=goal.get("decimals", 1),
        )
        for goal in stored.get("goals", ())
    )
    return Scorecard(
        {}, stored.get("metrics", {}), goals, other_targets=tuple(stored.get("other_targets", ()))
    )
