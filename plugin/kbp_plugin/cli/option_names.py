"""Translate the Python parameters that messages quote in backticks into command-line flags."""

import ast
import re
import shlex

from kbp_core.planning.options import PlanOptions

PARAMETER_NAMES = (
    *PlanOptions.list_names(),
    "cache", "cases", "criteria", "description", "dvh", "edits", "exclude", "exclude_outliers", "force", "format",
    "jobs", "keep_identifiers", "method",
    "name", "out", "predict_only", "quick", "reason", "replan", "report", "reviewer", "scheduler", "seed",
    "timeout_s", "values", "weights",
)  # fmt: skip
_IRREGULAR_FLAGS = {
    "mapping": "--map",
    "targets": "--target",
    "arc_count": "--arcs",
    "edits": "--set",
    "values": "--set",
    "report": "--out",
}
_QUOTED_PARAMETER = re.compile(rf"`({'|'.join(PARAMETER_NAMES)})(?:=([^`]+))?`")


def get_flag(parameter: str) -> str:
    """Return the flag of a parameter, which by default is its name without the unit."""
    return _IRREGULAR_FLAGS.get(parameter) or "--" + re.sub(r"_(mm|deg|s)$", "", parameter).replace("_", "-")


def format_parameters_as_flags(message: str) -> str:
    """Return `message` with each quoted parameter as its flag. Other quoted text is unchanged.

    >>> format_parameters_as_flags("Use `grid_mm=4` or a larger `beamlet_mm`, and check `dij`.")
    'Use --grid 4 or a larger --beamlet, and check `dij`.'
    """
    return _QUOTED_PARAMETER.sub(lambda match: _format_argument(match[1], match[2] or "True"), message)


def _format_argument(parameter: str, literal: str) -> str:
    flag = get_flag(parameter)
    try:
        value = ast.literal_eval(literal)
    except (ValueError, SyntaxError, TypeError):  # a placeholder, as in `edits={"NAME": VALUE}`
        pairs = re.findall(r"""["']?([\w ]+)["']?: ["']?([^"',}]*)""", literal)
        return " ".join(f"{flag} {key.strip()}={text}" for key, text in pairs) or f"{flag} {literal}"
    if isinstance(value, bool):
        return flag if value else f"no {flag}"
    if isinstance(value, dict):
        return " ".join(f"{flag} {key}={_quote_for_shell(entry)}" for key, entry in value.items())
    return f"{flag} {_quote_for_shell(value)}"


def _quote_for_shell(value: object) -> str:
    """Quote a value, such as a structure's name, so that it can be pasted into a shell."""
    text = str(value)
    return text if re.fullmatch(r"[\w#@%+=:,./-]*", text) else shlex.quote(text)
