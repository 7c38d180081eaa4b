"""The flags that commands share, and the parsing of their values."""

import re
from collections.abc import Callable, Mapping
from dataclasses import fields
from functools import wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from typer import Argument, Option

from kbp_core.errors import InputError
from kbp_core.planning.options import PlanOptions, parse_couch_angles
from kbp_plugin.cli.option_names import get_flag

_PLAN_FIELDS = {option.name: option for option in fields(PlanOptions)}


class PlanFlag(NamedTuple):
    """The flag of a field of `PlanOptions`, which supplies its default and its choices."""

    help: str
    metavar: str | None = None
    value_type: Any = str
    parse: Callable[[Any], object] = lambda value: value


def parse_mapping(entries: list[str] | None) -> dict[str, str]:
    """Parse the occurrences of `--map ROLE=NAME`."""
    return _parse_pairs(entries or [], "--map", "ptv=PTV_68")


def parse_targets(entries: list[str] | None) -> dict[str, float]:
    """Parse the occurrences of `--target NAME=GY`."""
    from kbp_core.domain.prescription import parse_target_doses

    return parse_target_doses(entries or [])


PLAN_FLAGS = {
    "site": PlanFlag("The treatment site. By default it is detected.", "SITE"),
    "model": PlanFlag(
        "A model file, or a bundled model's name. With :reversed, weights come from its DVHs.", "MODEL"
    ),
    "protocol": PlanFlag("Your clinic's protocol file, or a bundled protocol's name.", "PROTOCOL"),
    "prescription": PlanFlag("The whole course, as in 78/39.", "GY/FRACTIONS"),
    "mapping": PlanFlag(
        "Give a role to a structure, or to a union A+B. Repeatable.", "ROLE=NAME", list[str], parse_mapping
    ),
    "density": PlanFlag("Calculate in the CT, or in water inside the body."),
    "sum_phases": PlanFlag("Add up the plans and doses of a course's phases.", value_type=bool),
    "goals": PlanFlag("A CSV table of clinical goals, in place of the protocol's.", "FILE", Path),
    "targets": PlanFlag(
        "A target, by name or role, and its dose. Repeatable.", "NAME=GY", list[str], parse_targets
    ),
    "beamlet_mm": PlanFlag("Beamlet width. By default the protocol's.", "MM", float),
    "grid_mm": PlanFlag("Dose grid spacing. By default the protocol's.", "MM", float),
    "arc_step_deg": PlanFlag("Spacing of an arc's beams. By default the protocol's.", "DEG", float),
    "engine": PlanFlag("The dose engine: the built-in one, or matRad under Octave."),
    "matrad": PlanFlag("matRad's directory. By default MATRAD_ROOT, then ~/matRad.", "DIR", Path),
    "machine": PlanFlag("A matRad photon machine file, for the built-in engine.", "FILE", Path),
    "algorithm": PlanFlag("The algorithm of the reported dose. By default it is chosen for the case."),
    "solver": PlanFlag("The objectives that are pushed, or the paper's linear program."),
    "refine": PlanFlag("Adjust until the goals pass or are shown to conflict.", value_type=bool),
    "deliverable": PlanFlag(
        "Make arcs or segments that a machine can deliver, and export dicom/.", value_type=bool
    ),
    "technique": PlanFlag("Of a deliverable plan. By default arcs for prostate, lung, and head and neck."),
    "mlc": PlanFlag("The multileaf collimator of a deliverable plan. By default the protocol's."),
    "arc_count": PlanFlag("The number of arcs, from 1 to 4. By default 2.", "N", int),
    "collimator_deg": PlanFlag(
        "Collimator angle; every second arc has 360 minus it. By default 30, or 0 for segments.", "DEG", float
    ),
    "couch_deg": PlanFlag("Each arc's couch angle, as in 15,345.", "DEG,...", str, parse_couch_angles),
}
CASE_OPTION_NAMES = PlanOptions.list_names("case")

CasePaths = Annotated[
    list[Path],
    Argument(
        metavar="CASE",
        help="A matRad .mat file, DICOM or NIfTI files and directories, or an OpenKBP directory.",
    ),
]
CohortPath = Annotated[
    Path,
    Argument(metavar="COHORT", help="A directory of .mat files and DICOM subdirectories, or a CSV manifest."),
]
SiteName = Annotated[str, Argument(metavar="SITE", help="The treatment site.")]
WeightsFlag = Annotated[
    list[str] | None,
    Option(
        "--weights",
        "--set",
        metavar="NAME=VALUE,...",
        help="Replace predicted values. Other weights share what is left of 1. Repeatable.",
    ),
]
JobsFlag = Annotated[
    int | None,
    Option(metavar="N", help="Worker processes. By default, one for each core that memory allows."),
]
SchedulerFlag = Annotated[str | None, Option(metavar="ADDR", help="Run on the Dask cluster at this address.")]
TimeoutFlag = Annotated[
    float, Option("--timeout", metavar="SECONDS", help="A case that takes longer is stopped, and fails.")
]
ForceFlag = Annotated[
    bool,
    Option("--force", help="Overwrite files that kbp did not write, or that were edited. Never an input."),
]
KeepIdentifiersFlag = Annotated[
    bool, Option("--keep-identifiers", help="Copy a .mat input's patient name, ID and dates to .mat outputs.")
]
JsonFlag = Annotated[bool, Option("--json", help="Print one JSON document, and nothing else, on stdout.")]


class FlagGroup(NamedTuple):
    """Annotates a command's parameter, which `expand_flag_groups` replaces with the flags `parameters`.

    The command receives the result of `build`, which takes the flags' values as keyword arguments.
    """

    parameters: list[Parameter]
    build: Callable[..., object]


def select_plan_flags(*names: str, help_by_name: Mapping[str, str] | None = None) -> FlagGroup:
    """Return the group that builds `PlanOptions` from the flags of the options `names`, or of all options."""

    def build_options(**values: Any) -> PlanOptions:
        arguments: dict[str, Any] = {name: PLAN_FLAGS[name].parse(value) for name, value in values.items()}
        return PlanOptions(**arguments)

    parameters = [
        create_plan_parameter(name, cohort_help=(help_by_name or {}).get(name, ""))
        for name in names or _PLAN_FIELDS
    ]
    return FlagGroup(parameters, build_options)


def create_plan_parameter(name: str, *, cohort_help: str = "") -> Parameter:
    """Return Typer's parameter for the option `name`. With `cohort_help`, its default is None: the model's."""
    flag, option = PLAN_FLAGS[name], _PLAN_FIELDS[name]
    choices = option.metadata["choices"]
    value_type: Any = Literal[choices] if choices else flag.value_type
    annotation = Annotated[
        value_type | None, Option(get_flag(name), metavar=flag.metavar, help=cohort_help or flag.help)
    ]
    return Parameter(
        name, Parameter.KEYWORD_ONLY, default=None if cohort_help else option.default, annotation=annotation
    )


def expand_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap `command` with a signature in which each `FlagGroup` is expanded. Typer has no shared options."""
    groups, parameters = {}, list[Parameter]()
    for parameter in signature(command, eval_str=True).parameters.values():
        if isinstance(group := getattr(parameter.annotation, "__metadata__", [None])[0], FlagGroup):
            groups[parameter.name] = group
            parameters += group.parameters
        else:
            parameters.append(parameter)

    @wraps(command)
    def run_command(**arguments: Any) -> None:
        group_values = {
            name: group.build(**{flag.name: arguments.pop(flag.name) for flag in group.parameters})
            for name, group in groups.items()
        }
        command(**arguments, **group_values)

    run_command.__dict__["__signature__"] = Signature(
        [p.replace(kind=Parameter.KEYWORD_ONLY) for p in parameters]
    )
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run_command


def parse_weights(occurrences: list[str]) -> dict[str, float]:
    """Merge values such as "bladder=.5,rectum=0,4". A comma before a digit is a decimal comma."""
    text, example = ";".join(occurrences), "bladder=.5,rectum=.4"
    entries = [entry for entry in re.split(r";|,(?!\d)", text) if entry.strip()]
    pairs = _parse_pairs(entries, "--weights", example)
    try:
        return {name: float(value.replace(",", ".")) for name, value in pairs.items()}
    except ValueError:
        raise InputError(
            f"--weights: '{text}' has a value that is not a number. Write it as in {example}."
        ) from None


def _parse_pairs(entries: list[str], flag: str, example: str) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for entry in entries:
        key, separator, value = entry.partition("=")
        key = key.strip().lower()
        if not separator or pairs.setdefault(key, value) != value:
            cause = f"'{key}' is given twice" if separator else f"'{entry}' has no '='"
            raise InputError(f"{flag}: {cause}. Write it as in {flag} {example}.")
    return pairs
