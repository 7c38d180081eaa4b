"""The options of the last push. They are stored in `pln.kbp`, so they are saved and undone with the plan."""

import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from kbp_core.case.matfile.build import RECORD_FIELD, SETTINGS_FIELD
from kbp_core.case.matfile.read import read_cst_rows
from kbp_core.errors import InputError
from kbp_core.matio.storage import open_variables, translate_decode_errors
from kbp_core.matio.values import get_fields, get_number, get_text
from kbp_core.planning.options import PlanOptions
from kbp_core.protocols.patient import Patient

_FORMAT = 1
# `pln` and `ct` hold the prescription and the densities themselves, and a file must not choose code to run.
_EXCLUDED_NAMES = ("prescription", "density", "sum_phases", "engine", "matrad")


def serialize_settings(options: PlanOptions, patient: Patient) -> str:
    """Serialise the `options` that differ from their defaults, with the text of the goals file."""
    objects: dict[str, Any] = {
        name: None for name in ("model", "protocol") if not isinstance(getattr(options, name), str | Path)
    }
    values, defaults = replace(options, **objects).as_json(), PlanOptions().as_json()
    used_names = {part.name for s in patient.contoured_structures.values() for part in s.parts or (s,)}
    content: dict[str, Any] = {
        "format": _FORMAT,
        "fractions": patient.prescription.fractions,
        "structures": [s.name for s in patient.case.structures if s.name in used_names],
        "options": {n: v for n, v in values.items() if v != defaults[n] and n not in _EXCLUDED_NAMES},
    }
    if options.goals:
        with suppress(OSError):  # the plan stays valid if the file has been removed since
            content["goals_text"] = Path(options.goals).read_bytes().decode("utf-8", "surrogateescape")
    return json.dumps(content)


def read_settings(path: Path, directory: Path) -> dict[str, Any]:
    """Return the options stored in the matRad file `path`, as keyword arguments of `PlanOptions`.

    None are returned if a structure that they were for is missing, as with another patient's `pln`. Target doses
    are dropped if the fraction count has changed. A goals file that no longer exists is restored in `directory`.
    """
    with open_variables(path) as variables, translate_decode_errors(path):
        pln = get_fields(variables.get("pln"))
        if not (text := get_text(get_fields(pln.get(RECORD_FIELD)).get(SETTINGS_FIELD))):
            return {}
        fraction_count = get_number(pln.get("numOfFractions"))
        structure_names = {get_text(row[1]) for row in read_cst_rows(path, variables["cst"])}
    try:
        content = json.loads(text)
        if not structure_names.issuperset(content["structures"]):
            return {}
        names = set(PlanOptions.list_names()).difference(_EXCLUDED_NAMES)
        values = {name: value for name, value in content["options"].items() if name in names}
        if content["fractions"] != fraction_count:
            values.pop("targets", None)
        if "goals_text" in content and not Path(values["goals"]).is_file():
            values["goals"] = directory / "goals.csv"
            values["goals"].write_bytes(content["goals_text"].encode("utf-8", "surrogateescape"))
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise InputError(
            f"Invalid pln.kbp.settings ({error}). To remove it, run: pln.kbp = rmfield(pln.kbp, 'settings');"
        ) from error
    return values
