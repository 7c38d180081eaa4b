"""The input files and the output directories of a cohort's cases, for `batch` and `score_cohort`."""

import os
import re
import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from kbp_core.errors import InputError
from kbp_core.hashing import hash_json
from kbp_core.planning.options import PlanOptions
from kbp_core.planning.resolve import resolve_protocol
from kbp_core.runner import Entry
from kbp_plugin.api.batch_task import read_model_and_protocol
from kbp_plugin.results.file_names import CASES_DIRECTORY, OVERVIEW_FILE, SUMMARY_FILE
from kbp_plugin.results.provenance import hash_user_file

_DEVICE_NAME = re.compile(r"(con|prn|aux|nul|(com|lpt)[\d¹²³]) *(\.|$)", re.IGNORECASE)  # reserved on Windows


def describe_entry_files(options: PlanOptions, entries: Sequence[Entry]) -> dict[str, dict[str, Any]]:
    """Return the task settings `model`, `sha256` and `goals_sha256` by entry name.

    Invalid files in `options` raise `InputError`. Those of a manifest's row only fail that row, in its worker.
    """
    by_protocol = {None: _describe_model_and_protocol(options)}
    for source in {entry.options["protocol"] for entry in entries if "protocol" in entry.options}:
        by_protocol[source] = by_protocol[None]
        with suppress(InputError):
            by_protocol[source] = _describe_model_and_protocol(replace(options, protocol=source))
    goal_digests = _hash_goal_files(options, entries)
    return {
        entry.name: by_protocol[entry.options.get("protocol")]
        | {"goals_sha256": goal_digests.get(entry.options.get("goals"))}
        for entry in entries
    }


def _describe_model_and_protocol(options: PlanOptions) -> dict[str, Any]:
    protocol = resolve_protocol(options)
    if options.protocol and protocol:
        options = replace(options, model=options.model or protocol.model)
    content = options.as_json("case")
    model, _, digests = read_model_and_protocol(content["model"], content["protocol"])
    if model and protocol and model.site != protocol.site:
        raise InputError(
            f"`model` is for the site {model.site}, but `site` or `protocol` for {protocol.site}. "
            "Leave out the one that is wrong."
        )
    return {"model": content["model"], "sha256": digests}


def _hash_goal_files(options: PlanOptions, entries: Sequence[Entry]) -> dict[str | None, str]:
    """Return the digest of each row's goals file and, under None, of the batch's. An invalid row's has none."""
    digests: dict[str | None, str] = (
        {None: hash_user_file("goals", Path(options.goals))} if options.goals else {}
    )
    for path in {entry.options["goals"] for entry in entries if "goals" in entry.options}:
        with suppress(InputError):  # its cases fail with that error
            digests[path] = hash_user_file("goals", Path(path))
    return digests


def check_inputs_outside_outputs(
    cohort: Path, entries: Sequence[Entry], options: PlanOptions, output_directory: Path
) -> None:
    """Raise `InputError` if the results in `output_directory` would overwrite an input."""
    row_files = {Path(e.options[key]) for e in entries for key in ("goals", "protocol") if key in e.options}
    inputs = [*filter(Path.exists, (cohort, *options.list_input_files(), *row_files))]
    inputs += [path for entry in entries for path in entry.paths]
    output_paths = [
        (output_directory / name).resolve() for name in (CASES_DIRECTORY, SUMMARY_FILE, OVERVIEW_FILE)
    ]
    for path in inputs:
        if any(map(Path(os.path.realpath(path)).is_relative_to, output_paths)):
            raise InputError(
                f"{path} is an input, and the results would overwrite it. Set `out` to another directory."
            )


def assign_case_directories(entries: Sequence[Entry]) -> dict[str, str]:
    """Map each case to its directory. A name that is not portable or not unique gets a hash suffix."""
    counts, directories = Counter(entry.name.casefold() for entry in entries), {}
    for entry in entries:
        portable_name = re.sub(r"[^\w .-]+", "_", entry.name)[:60].strip(" .")
        if sys.platform == "win32" and _DEVICE_NAME.match(portable_name):
            portable_name = f"_{portable_name}"
        if portable_name != entry.name or counts[entry.name.casefold()] > 1:
            portable_name = f"{portable_name}_{hash_json(entry.name)[:8]}"
        directories[entry.name] = f"{CASES_DIRECTORY}/{portable_name}"
    return directories
