"""The review queue of a directory of results, and the files that decisions write to its `review` subdirectory."""

import getpass
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

from kbp_core import __version__
from kbp_core.diagnostics import get_review_reasons
from kbp_core.errors import InputError
from kbp_core.files import check_not_open, create_temporary_directory, move_path, remove_stale_directories
from kbp_core.hashing import hash_file
from kbp_core.planning.options import FilePath
from kbp_core.planning.predict import Prediction
from kbp_core.progress import Progress, ignore_progress
from kbp_plugin.api.cases import push
from kbp_plugin.results.archive import (
    get_archive_directory,
    get_case_name,
    lock_review,
)
from kbp_plugin.results.file_names import (
    ARCHIVE_DIRECTORY,
    OBJECTIVES_FILE,
    RECORD_FILE,
    RESULT_FILE,
    REVIEW_DIRECTORY,
)
from kbp_plugin.results.objectives_file import copy_objectives_file
from kbp_plugin.review.record import Decision, DecisionOutcome, append_decision, read_record
from kbp_plugin.review.result import StoredResult

_STATUS_ORDER = ("stale", "flagged", "unavailable", "open", "rejected", "overridden", "accepted")


@dataclass(frozen=True)
class ReviewItem:
    """A case in the queue. Its `status` is open, flagged, stale, unavailable, or its decision's outcome."""

    case: str
    status: str
    detail: str
    history: tuple[Decision, ...] = ()
    file: Path | None = None  # the approved matRad file
    report: Path | None = None
    needs_reason: bool = False  # to be accepted

    def as_json(self) -> dict[str, Any]:
        """Serialise as an entry of `cases` in `kbp review --json`."""
        return {
            "case": self.case,
            "status": self.status,
            "detail": self.detail,
            "history": [decision.model_dump(mode="json") for decision in self.history],
            "file": self.file and str(self.file),
            "report": self.report and str(self.report),
            "needs_reason": self.needs_reason,
        }


class ReviewFolder:
    """The results of `kbp batch`, or of any number of runs of `kbp plan`, at or under a directory.

    Parameters
    ----------
    folder
        The directory.
    keep_identifiers
        Whether approved files copy a `.mat` input's patient name, ID and dates.

    Raises
    ------
    InputError
        `folder` has neither a result nor a review record.
    """

    def __init__(self, folder: FilePath, *, keep_identifiers: bool = False) -> None:
        self.folder, self.keep_identifiers = Path(folder).resolve(), keep_identifiers
        self._review_directory = self.folder / REVIEW_DIRECTORY
        self.record = self._review_directory / RECORD_FILE
        self._result_paths = dict(self._find_results())
        if not self._result_paths and not self.record.exists():
            raise InputError(
                f"{folder} holds no {RESULT_FILE}. Give the output directory of kbp batch or kbp plan."
            )

    def queue(self) -> list[ReviewItem]:
        """List every case. A stale decision's files are moved to `review/stale`.

        Returns
        -------
        list[ReviewItem]
            The cases, with those that need attention first.

        Raises
        ------
        InputError
            The review record is damaged or was edited.
        """
        with self._lock(only_if_used=True):
            remove_stale_directories(self._review_directory)
            histories: dict[str, list[Decision]] = {case: [] for case in self._result_paths}
            for decision in read_record(self.record):
                histories.setdefault(decision.case, []).append(decision)
            items = [self._refresh_item(case, tuple(history)) for case, history in histories.items()]
        return sorted(items, key=lambda item: (_STATUS_ORDER.index(item.status), item.case))

    def get_item(self, case: str) -> ReviewItem:
        """Return the entry of `case` in the queue."""
        with self._lock(only_if_used=True):
            return self._refresh_item(case, self._read_history(case))

    def read_result(self, case: str) -> StoredResult:
        """Read the result of `case`. Raises `InputError` if it is missing or unreadable."""
        if case not in self._result_paths:
            examples = ", ".join(sorted(self._result_paths)[:5])
            raise InputError(
                f"{self.folder} has no result for '{case}'. Give a case as listed, such as: {examples}."
            )
        return StoredResult.read(self._result_paths[case])

    def decide(
        self,
        case: str,
        outcome: DecisionOutcome,
        *,
        edits: Mapping[str, float] | None = None,
        reason: str = "",
        reviewer: str | None = None,
        label: str = "",
        progress: Progress = ignore_progress,
    ) -> ReviewItem:
        """Record a decision, and write its report and, unless it is a rejection, the approved file.

        An override of a plan is planned again. Its final objectives are approved, and its goals reported.

        Parameters
        ----------
        case
            The case's name in the queue.
        outcome
            "accepted", "overridden" or "rejected".
        edits
            The values that an override replaces, by name.
        reason
            Required, except to accept a result whose goals were all evaluated and met.
        reviewer
            The reviewer's name. By default the account's.
        label
            Identifies the case on the report, and is stored nowhere else. By default its directory's name.
        progress
            Called while an override is planned. It may raise to cancel.

        Returns
        -------
        ReviewItem
            The case's updated entry in the queue.

        Raises
        ------
        InputError
            The arguments do not suit `outcome`, or the result's inputs have changed.
        """
        result = self.read_result(case)
        stored_prediction = result.restore_prediction()
        final = stored_prediction.edited(edits) if edits else stored_prediction
        return self.record_decision(
            case, result, final, outcome, reason=reason, reviewer=reviewer, label=label, progress=progress
        )

    def check_decision(
        self,
        case: str,
        outcome: DecisionOutcome,
        *,
        edits: Mapping[str, float] | None = None,
        reason: str = "",
    ) -> None:
        """Raise `InputError` if `decide` would refuse these arguments. Nothing is recorded."""
        result = self.read_result(case)
        stored_prediction = result.restore_prediction()
        final = stored_prediction.edited(edits) if edits else stored_prediction
        _validate_decision(case, result, final, outcome, reason)
        if outcome != "rejected":
            final.build_setup()

    def record_decision(
        self,
        case: str,
        reviewed_result: StoredResult,
        final: Prediction,
        outcome: DecisionOutcome,
        *,
        reason: str,
        reviewer: str | None,
        label: str = "",
        progress: Progress = ignore_progress,
    ) -> ReviewItem:
        """Record a decision on `reviewed_result` as it was read, and write its file and report."""
        from kbp_plugin.review.report import render_decision_report

        _validate_decision(case, reviewed_result, final, outcome, reason)
        plan = None
        if outcome == "overridden" and (options := reviewed_result.get_planning_options()):
            from kbp_plugin.api.planning import plan_prediction

            plan = plan_prediction(final, options, progress=progress)
            final = plan.prediction or final
        approved, report = self._get_decision_paths(case)
        with self._lock(), create_temporary_directory(self._review_directory) as temporary_directory:
            history, snapshot = self._read_history(case), reviewed_result.take_snapshot()
            self._refresh_item(case, history)  # moves an altered file to stale/, so it is not archived
            new_file, new_report = (
                Path(temporary_directory, "case.mat"),
                Path(temporary_directory, "report.html"),
            )
            is_approved = outcome != "rejected"
            file_sha256 = self._write_approved_file(new_file, reviewed_result, final) if is_approved else None
            reviewed_result.check_current()
            if self.read_result(case).sha256 != reviewed_result.sha256:
                raise InputError(
                    f"{reviewed_result.path} was replaced after it was opened. Open the case again."
                )
            decision = Decision(
                format=1,
                case=case,
                version=len(history) + 1,
                outcome=outcome,
                reason=reason.strip(),
                reviewer=(reviewer or "").strip() or getpass.getuser(),
                account=getpass.getuser(),
                time=datetime.now().astimezone().isoformat(timespec="seconds"),
                software=__version__,
                model=final.model.name,
                model_sha256=reviewed_result.source["model_sha256"],
                protocol_sha256=reviewed_result.source["protocol_sha256"],
                input_sha256=reviewed_result.source["sha256"],
                input_stamp=snapshot.stamp if snapshot.is_stable else "",
                result_sha256=reviewed_result.sha256,
                suggested=dict(final.suggested),
                final=dict(final.values) if is_approved else None,
                objectives=final.as_json()["objectives"] if is_approved else (),
                file_sha256=file_sha256,
            )
            page = render_decision_report(decision, history, reviewed_result, final, plan, label.strip())
            new_report.write_text(page, "utf-8")
            check_not_open(self.record, approved, report, *self._get_decision_paths(case, stale=True))
            # In this order, a crash never leaves an approved file without its decision in the record.
            archive = get_archive_directory(self._review_directory, case, len(history))
            for old_file, old_report in (self._get_decision_paths(case, stale=True), (approved, report)):
                _move_file(old_file, archive / "approved.mat")
                _move_file(old_report, archive / "decision.html")
            decision = append_decision(self.record, decision)
            _move_file(new_file, approved)
            _move_file(new_report, report)
            return self._refresh_item(case, (*history, decision), is_just_written=True)

    def _write_approved_file(self, path: Path, result: StoredResult, final: Prediction) -> str:
        """Write the matRad file of `final`, and return its digest."""
        batch_path, keep_identifiers = result.path.with_name(OBJECTIVES_FILE), self.keep_identifiers
        if sha256 := copy_objectives_file(
            batch_path, path, final, result.content, keep_identifiers=keep_identifiers
        ):
            return sha256
        push(final, path, keep_identifiers=keep_identifiers)
        return hash_file(path)

    def _find_results(self) -> Iterator[tuple[str, Path]]:
        """Yield each case's name, as `get_case_name` defines it, and its result file."""
        for parent, subdirectories, files in os.walk(self.folder):
            directory = Path(parent)
            subdirectories[:] = [name for name in subdirectories if not name.startswith(".")]
            if (
                directory.name == REVIEW_DIRECTORY
                and RECORD_FILE in files
                and ARCHIVE_DIRECTORY in subdirectories
            ):
                subdirectories.remove(ARCHIVE_DIRECTORY)
            if RESULT_FILE in files:
                yield get_case_name(self.folder, directory), directory / RESULT_FILE

    def _read_history(self, case: str) -> tuple[Decision, ...]:
        return tuple(decision for decision in read_record(self.record) if decision.case == case)

    def _get_decision_paths(self, case: str, *, stale: bool = False) -> tuple[Path, Path]:
        if Path(case).is_absolute() or ".." in Path(case).parts:
            raise InputError(f"{self.record} names the case '{case}', which is not within {self.folder}.")
        file_directory, report_directory = ("stale", "stale") if stale else ("approved", "reports")
        stem = "plan" if case == "." else case
        return (
            self._review_directory / file_directory / f"{stem}.mat",
            self._review_directory / report_directory / f"{stem}.html",
        )

    def _refresh_item(
        self, case: str, history: tuple[Decision, ...], *, is_just_written: bool = False
    ) -> ReviewItem:
        item = partial(ReviewItem, case, history=history)
        try:
            result = self.read_result(case)
            item = partial(item, needs_reason=bool(result.acceptance_warning))
            if not history:
                reasons = result.review_reasons
                return item("flagged" if reasons else "open", " ".join(reasons))
            stale_reason = _explain_staleness(history[-1], result)
        except InputError as error:
            if not history:
                return item("unavailable", str(error))
            stale_reason = f"It can no longer be checked. {error}"
        last_decision, files, stale_files = (
            history[-1],
            self._get_decision_paths(case),
            self._get_decision_paths(case, stale=True),
        )
        for path in () if is_just_written else (files[0], stale_files[0]):
            if path.exists() and (sha256 := hash_file(path)) != last_decision.file_sha256:
                _move_file(
                    path, kept_path := _add_digest(stale_files[0], sha256)
                )  # a user's edits, kept but not approved
                stale_reason = (
                    stale_reason
                    or f"{path} was altered afterwards, and is now {kept_path}. Decide again to write it."
                )
        for source, target in zip(
            *((files, stale_files) if stale_reason else (stale_files, files)), strict=True
        ):
            _move_file(source, target)
        if not stale_reason and last_decision.file_sha256 and not files[0].exists():
            stale_reason = f"{files[0]} is missing. Decide again to write it."
        if stale_reason:
            summary = f"{last_decision.outcome.capitalize()} on {last_decision.time[:10]}"
            return item("stale", f"{summary}, but no longer valid. {stale_reason}")
        detail = f"By {last_decision.reviewer} on {last_decision.time[:10]}. {last_decision.reason}".strip()
        return item(
            last_decision.outcome,
            detail,
            file=files[0] if last_decision.file_sha256 else None,
            report=files[1],
        )

    @contextmanager
    def _lock(self, *, only_if_used: bool = False) -> Iterator[None]:
        """Hold the review's lock. With `only_if_used`, skip it if there is no record or no write access."""
        if only_if_used and not (self.record.exists() and os.access(self._review_directory, os.W_OK)):
            yield
            return
        with lock_review(self._review_directory):
            yield


def _validate_decision(
    case: str, result: StoredResult, final: Prediction, outcome: DecisionOutcome, reason: str
) -> None:
    has_edits = any(abs(value - result.values[name]) > 1e-9 for name, value in final.values.items())
    if outcome != "accepted" and not reason.strip():
        raise InputError(f"A case can only be {outcome} with a reason. Give one with `reason`.")
    if outcome == "overridden" and not has_edits:
        raise InputError("An override must change a value. Change one with `edits`, or accept the case.")
    if outcome == "overridden" and any(d.code == "objectives_edited" for d in result.diagnostics):
        raise InputError(
            f"The objectives of '{case}' were edited by hand, and an override would discard those edits. "
            "Accept or reject it, or plan it again in the panel."
        )
    if outcome == "accepted" and has_edits:
        raise InputError("Values were changed, so this is an override, which needs a reason.")
    if outcome == "accepted" and not reason.strip():
        # A later release may find a fault in the case, which the queue did not show to the reviewer.
        unlisted_reasons = (
            text for text in get_review_reasons(final.fixed_diagnostics) if text not in result.review_reasons
        )
        if warning := result.acceptance_warning or next(unlisted_reasons, ""):
            raise InputError(
                f"{warning} '{case}' can only be accepted with a reason. Give one with `reason`."
            )


def _explain_staleness(decision: Decision, result: StoredResult) -> str:
    """Return why `decision` is no longer valid for `result`, or "" if it is."""
    digests = {
        "input": (decision.input_sha256, result.source["sha256"]),
        "model": (decision.model_sha256, result.source["model_sha256"]),
        "protocol": (decision.protocol_sha256, result.source["protocol_sha256"]),
    }
    if changed_parts := [name for name, (recorded, current) in digests.items() if recorded != current]:
        return f"The case was planned again, with another {changed_parts[0]}."
    if not result.matches_digest(decision.result_sha256):
        return "The case was planned again, with another result."
    if changed_parts := result.list_changed_inputs(decision.input_stamp):
        return f"The {' and the '.join(changed_parts)} changed. Plan the case again."
    return ""


def _move_file(source: Path, target: Path) -> None:
    """Move `source`, if it exists. A file at `target` is kept, with its digest in its name."""
    if source.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        if target.exists():
            target.replace(_add_digest(target, hash_file(target)))
        move_path(source, target)


def _add_digest(path: Path, sha256: str) -> Path:
    return path.with_suffix(f".{sha256[:8]}{path.suffix}")
