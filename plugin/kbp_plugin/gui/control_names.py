"""The panel's names for the Python parameters that the core's messages quote in backticks."""

import re

_CONTROLS = {
    "site": "“Site”",
    "protocol": "“Protocol”",
    "goals": "“Goals”",
    "targets": "“Prescription”",
    "algorithm": "“Algorithm”",
    "model": "“Model”",
    "prescription": "“Prescription”",
    "mapping": "“Roles”",
    "density": "“Treat the body as water”",
    "sum_phases": "“Sum the plans as phases”",
    "beamlet_mm": "beamlet width",
    "grid_mm": "dose grid",
    "engine": "“Engine”",
    "deliverable": "“Technique”",
    "technique": "“Technique”",
    "mlc": "“MLC”",
    "arc_count": "“Arcs”",
    "collimator_deg": "“Collimator”",
    "couch_deg": "“Couch”",
    "reason": "the reason field",
    "values": "“Prediction”",
    "edits": "“Prediction”",
}
_REVIEW_PARAMETERS = ("reason", "values", "edits")  # a review has no control for the others
_QUOTED_PARAMETER = re.compile(r"`(\w+)(?:=([^`]+))?`")
# Removed first: the control lists its own choices, and one control serves several mappings.
_REDUNDANT_TEXT = re.compile(
    r"(?<=`),? from: .*(?=\.)|(?<=\}`)(,? (and )?`mapping=[^`]+`)+|(?<=\"water\"`) to treat the body as water"
    r"| Structures: '.*'\.$|(?<=') \(line \d+\)"
)


def format_parameters_as_controls(message: str, *, is_review: bool = False) -> str:
    """Return `message` with each quoted parameter as the control that sets it. Other quotations stay.

    With `is_review`, a planner's control is named as an option of planning, since that window lacks it.

    >>> format_parameters_as_controls('Use `grid_mm=4`, or choose one with `mapping={"ptv": "NAME"}`, from: A, B.')
    'Use a dose grid of 4 mm, or choose one with “Roles”.'
    """

    def format_match(match: re.Match[str]) -> str:
        if is_review and match[1] in _CONTROLS and match[1] not in _REVIEW_PARAMETERS:
            return f"the planning option {match[0].strip('`')}"
        return _format_parameter(match)

    if not is_review:  # a list has no empty choice
        message = message.replace("Leave out `algorithm`", "Set `algorithm` to Automatic")
    return _QUOTED_PARAMETER.sub(format_match, _REDUNDANT_TEXT.sub("", message))


def _format_parameter(match: re.Match[str]) -> str:
    name, value = match[1], (match[2] or "").strip('"')
    if name not in _CONTROLS:
        return match[0]
    if name.endswith("_mm") and value:
        return f"a {_CONTROLS[name]} of {value} mm"
    if name == "mapping" and value.endswith('""}'):
        return f"“none” in {_CONTROLS[name]}"
    if name == "prescription" and value[:1].isdigit():
        return f"{value.replace('/FRACTIONS', ' Gy').replace('/', ' Gy / ')} in {_CONTROLS[name]}"
    return _CONTROLS[name]
