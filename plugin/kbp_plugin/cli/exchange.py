"""The entry point of the .m files. Data passes through the directory KBP_EXCHANGE, never through the shell.

They write `case.mat` and `request.json`. This module writes `reply.mat` and `info.json`, or `error.txt`.
"""

import json
import os
import re
import shutil
from pathlib import Path
from typing import Any

import psutil

from kbp_core.domain.prescription import parse_target_doses
from kbp_core.errors import InputError, KbpError
from kbp_core.planning.options import PlanOptions


def serve_request(directory: Path) -> None:
    """Run the action of `request.json` in `directory`: "panel", "predict", "plan" or "recalculate"."""
    request = json.loads((directory / "request.json").read_bytes())
    action, case_path, reply_path = request["action"], directory / "case.mat", directory / "reply.mat"
    if action == "recalculate":
        from kbp_plugin.matrad.recalculate import recalculate_file

        return recalculate_file(case_path, Path(request["machine"]), reply_path)
    arguments = _parse_arguments(request["options"], action)
    if action == "panel":
        from kbp_plugin.gui import plan_cases
        from kbp_plugin.matrad.settings import read_settings

        stored = read_settings(case_path, directory)
        # The later choice wins: a push since `kbp_button` was called, or else that call's arguments.
        arguments = arguments | stored if request["has_pushed"] else stored | arguments
        return plan_cases([case_path], PlanOptions.from_json(arguments), push_to=reply_path)

    from kbp_plugin.matrad.scripts import plan_file, predict_file

    edits = arguments.pop("values", None)
    run_action = plan_file if action == "plan" else predict_file
    info = run_action(case_path, PlanOptions.from_json(arguments), edits, reply_path)
    (directory / "info.json").write_text(json.dumps(info), "utf-8")


def _parse_arguments(arguments: dict[str, Any], action: str) -> dict[str, Any]:
    """Check the option names of `action`, and convert targets that are given as text."""
    names = (
        PlanOptions.list_names("case", "goals", "resolution")
        if action == "predict"
        else PlanOptions.list_names()
    )
    names += () if action == "panel" else ("values",)
    if unknown_names := [name for name in arguments if name not in names]:
        raise InputError(f"Unknown option {unknown_names[0]!r}: expected one of {', '.join(names)}.")
    if isinstance(targets := arguments.get("targets"), str):  # a struct's field cannot have every name
        return arguments | {"targets": parse_target_doses(targets.split(";"))}
    return arguments


def remove_stale_exchanges(parent: Path) -> None:
    """Remove the directories that exchange_case.m left when its Octave or MATLAB, whose PID they name, was killed."""
    for directory in parent.glob("kbp-exchange-*"):
        match = re.fullmatch(r"kbp-exchange-(\d{1,9})-.+", directory.name)
        if match and not psutil.pid_exists(int(match[1])):
            shutil.rmtree(directory, ignore_errors=True)


def main() -> None:
    directory = Path(os.environ["KBP_EXCHANGE"])
    remove_stale_exchanges(directory.parent)
    try:
        serve_request(directory)
    except KbpError as error:
        (directory / "error.txt").write_text(
            str(error).replace(str(directory / "case.mat"), "The case"), "utf-8"
        )
        raise SystemExit(2) from None


if __name__ == "__main__":
    main()
