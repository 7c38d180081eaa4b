"""`PlanOptions`: every choice that decides how a case is read and planned.

To add an option, declare a field here and its flag in `kbp_plugin.cli.options.PLAN_FLAGS`. The command line
imports this module at start-up, so it must not import NumPy or pydantic.
"""

# ruff: noqa: RUF009 (_declare_option returns a dataclass field)
from __future__ import annotations

import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from kbp_core.errors import InputError

if TYPE_CHECKING:
    from kbp_core.domain.delivery import Technique
    from kbp_core.domain.prescription import Prescription
    from kbp_core.learn.model_file import Model
    from kbp_core.planning.plan import Solver
    from kbp_core.protocols.schema import Protocol

FilePath = str | os.PathLike[str]
Density = Literal["ct", "water"]
Algorithm = Literal["pencil-beam", "collapsed-cone"]
OptionGroup = Literal["case", "goals", "resolution", "engine", "method", "delivery"]
Mlc = Literal["millennium120", "hd120", "agility"]

MAX_ARC_COUNT = 4
_MAX_COUCH_DEG = 90


def _declare_option(
    group: OptionGroup, default: object = None, *, choices: tuple[str, ...] = (), is_path: bool = False
) -> Any:
    return field(default=default, metadata={"group": group, "choices": choices, "is_path": is_path})


@dataclass(frozen=True, kw_only=True)
class PlanOptions:
    """The options of the API, the command line, a batch, the panel and matRad's button.

    None selects an option's default. Use `dataclasses.replace` for a validated copy with other values.

    Attributes
    ----------
    site
        The treatment site. By default the protocol's or the model's, else detected from the structures.
    model
        A model, its file or a bundled model's name. By default the protocol's.
    protocol
        A protocol, its file or a bundled one's id. By default a trained model's own, else the site's bundled one.
    prescription
        The total dose and the fraction count, as in "78/39". By default the case's.
    mapping
        Structure names by role. An empty name leaves the role unassigned.
    density
        "ct", or "water" for unit density inside the body.
    sum_phases
        Whether several DICOM plans, each with its own dose, are the phases of one course.
    goals
        A CSV file of clinical goals, which replace the protocol's.
    targets
        Each target's total dose in Gy, by its structure's name or its role.
    beamlet_mm
        The beamlet width. By default the protocol's.
    grid_mm
        The dose grid spacing. By default the protocol's.
    arc_step_deg
        The spacing of the beams that approximate an arc. By default the protocol's.
    engine
        "builtin", or "matrad" for matRad under Octave.
    matrad
        matRad's directory. By default MATRAD_ROOT, then ~/matRad.
    machine
        A matRad photon machine file, for the built-in engine.
    algorithm
        "pencil-beam" or "collapsed-cone", for the reported dose. By default it is chosen for the case.
    solver
        "stock" for matRad's objectives, or "lp" for the linear program.
    refine
        Whether to adjust the objectives until the goals pass or conflict.
    deliverable
        Whether to optimise apertures. A `technique` implies it.
    technique
        "arcs" or "segments". By default arcs for prostate, head and neck, and a site that predicts an arc.
    mlc
        "millennium120", "hd120" or "agility". By default the protocol's. It implies `deliverable`.
    arc_count
        The number of arcs, from 1 to 4. By default one for each couch angle, else 2. It implies arcs.
    collimator_deg
        The collimator angle. Every second arc has 360° minus it. By default 30° for arcs, and 0° for segments.
        It implies `deliverable`.
    couch_deg
        Each arc's couch angle, within 90° of 0°. By default 0°. It implies arcs.

    Raises
    ------
    InputError
        A value has the wrong type, or is not among the option's choices.
    """

    site: str | None = _declare_option("case")
    model: FilePath | Model | None = _declare_option("case", is_path=True)
    protocol: FilePath | Protocol | None = _declare_option("case", is_path=True)
    prescription: str | Prescription | None = _declare_option("case")
    mapping: Mapping[str, str] | None = _declare_option("case")
    density: Density | None = _declare_option("case", "ct", choices=("ct", "water"))
    sum_phases: bool = _declare_option("case", False)
    goals: FilePath | None = _declare_option("goals", is_path=True)
    targets: Mapping[str, float] | None = _declare_option("goals")
    beamlet_mm: float | None = _declare_option("resolution")
    grid_mm: float | None = _declare_option("resolution")
    arc_step_deg: float | None = _declare_option("resolution")
    engine: str = _declare_option("engine", "builtin", choices=("builtin", "matrad"))
    matrad: FilePath | None = _declare_option("engine", is_path=True)
    machine: FilePath | None = _declare_option("engine", is_path=True)
    algorithm: Algorithm | None = _declare_option("engine", choices=("pencil-beam", "collapsed-cone"))
    solver: Solver = _declare_option("method", "stock", choices=("stock", "lp"))
    refine: bool = _declare_option("method", False)
    deliverable: bool = _declare_option("method", False)
    technique: Technique | None = _declare_option("method", choices=("arcs", "segments"))
    mlc: Mlc | None = _declare_option("delivery", choices=("millennium120", "hd120", "agility"))
    arc_count: int | None = _declare_option("delivery")
    collimator_deg: float | None = _declare_option("delivery")
    couch_deg: Sequence[float] | None = _declare_option("delivery")

    def __post_init__(self) -> None:
        for option in fields(self):
            value, choices = getattr(self, option.name), option.metadata["choices"]
            if value is None or value == "":
                object.__setattr__(self, option.name, option.default)
            elif choices and value not in choices:
                expected = " or ".join(map(repr, choices))
                raise InputError(f"Invalid `{option.name}` {value!r}: expected {expected}.")
        for name, value in self.get_values("resolution").items():
            if not isinstance(value, Real | None):
                raise InputError(f"Invalid `{name}` {value!r}: expected a number.")
        mapping = self.mapping or {}
        if not isinstance(mapping, Mapping) or not all(isinstance(name, str) for name in mapping.values()):
            raise InputError(f"Invalid `mapping` {mapping!r}: expected a structure name for each role.")
        object.__setattr__(self, "mapping", dict(mapping))
        object.__setattr__(self, "targets", _validate_targets(self.targets or {}))
        if not isinstance(self.goals, str | os.PathLike | None):
            raise InputError(f"Invalid `goals` {self.goals!r}: expected the path of a CSV file.")
        self._validate_delivery()
        self.parse_prescription()

    def _validate_delivery(self) -> None:
        """Validate the "delivery" group, and set the options that it implies."""
        count = self.arc_count
        if count is not None:
            if isinstance(count, bool) or not (isinstance(count, Integral) and 1 <= count <= MAX_ARC_COUNT):
                raise InputError(f"Invalid `arc_count` {count!r}: expected 1 to {MAX_ARC_COUNT}.")
            object.__setattr__(self, "arc_count", int(count))
        if self.collimator_deg is not None:
            object.__setattr__(self, "collimator_deg", _validate_angle("collimator_deg", self.collimator_deg))
        if self.couch_deg is not None:
            couch_deg = _validate_couch_angles(self.couch_deg)
            if count not in (None, len(couch_deg)):
                raise InputError(
                    f"`arc_count={count}` contradicts `couch_deg`, which has {len(couch_deg)} angles. "
                    "Give one couch angle for each arc."
                )
            object.__setattr__(self, "couch_deg", couch_deg)
        if count or self.couch_deg:
            if self.technique == "segments":
                name = "arc_count" if count else "couch_deg"
                raise InputError(f'`{name}` applies to arcs only, which contradicts `technique="segments"`.')
            object.__setattr__(self, "technique", "arcs")
        is_implied = self.technique or self.mlc or self.collimator_deg is not None
        object.__setattr__(self, "deliverable", bool(self.deliverable or is_implied))

    @classmethod
    def list_names(cls, *groups: OptionGroup) -> tuple[str, ...]:
        """Return the names of the options in `groups`, or of all options."""
        return tuple(
            option.name for option in fields(cls) if not groups or option.metadata["group"] in groups
        )

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> Self:
        """Deserialise the result of `as_json`, or any subset of it.

        Raises
        ------
        InputError
            A key is not an option, or a value is invalid.
        """
        names = cls.list_names()
        if unknown_names := [name for name in content if name not in names]:
            raise InputError(f"Unknown option {unknown_names[0]!r}: expected one of {', '.join(names)}.")
        return cls(**content)

    def get_values(self, *groups: OptionGroup) -> dict[str, Any]:
        """Return the options in `groups`, or all options, as keyword arguments."""
        return {name: getattr(self, name) for name in self.list_names(*groups)}

    def as_json(self, *groups: OptionGroup) -> dict[str, Any]:
        """Serialise the options in `groups`, or all options. Paths become absolute.

        The keys are the released keyword names of the API, and are stored in `result.json`.

        Raises
        ------
        InputError
            `model` or `protocol` is an object, which has no path to store.
        """
        content = self.get_values(*groups)
        for option in fields(self):
            if option.metadata["is_path"] and content.get(option.name):
                content[option.name] = _serialize_path(option.name, content[option.name])
        if content.get("couch_deg"):
            content["couch_deg"] = list(content["couch_deg"])
        if content.get("prescription"):
            content["prescription"] = str(self.prescription)
        return content

    def parse_prescription(self) -> Prescription | None:
        """Return `prescription` as a `Prescription`, or None if it is not set."""
        if self.prescription is None:
            return None
        from kbp_core.domain.prescription import Prescription

        if isinstance(self.prescription, Prescription):
            return self.prescription
        return Prescription.parse(str(self.prescription))

    def list_input_files(self) -> list[Path]:
        """Return the paths that the options name, which no output may overwrite."""
        from kbp_core.learn.model_file import split_order_suffix

        values = [getattr(self, option.name) for option in fields(self) if option.metadata["is_path"]]
        return [Path(split_order_suffix(os.fspath(v))[0]) for v in values if isinstance(v, str | os.PathLike)]


def is_bundled_model(model: FilePath) -> bool:
    """Return whether `model` is a bundled model's name, with or without an order suffix."""
    from kbp_core.learn.model_file import list_bundled_models, split_order_suffix

    return split_order_suffix(os.fspath(model))[0] in list_bundled_models()


def is_bundled_protocol(protocol: object) -> bool:
    """Return whether `protocol` is a bundled protocol's id. A file of that name is given as "./NAME"."""
    from kbp_core.protocols.loader import list_bundled_protocols

    return isinstance(protocol, str) and protocol in list_bundled_protocols()


def parse_couch_angles(text: str | None) -> tuple[float, ...] | None:
    """Parse angles that are separated by commas, semicolons or spaces. Empty text gives None.

    >>> parse_couch_angles("0, 15; -15")
    (0.0, 15.0, -15.0)
    """
    try:
        return tuple(float(part) for part in re.split(r"[,;\s]+", text or "") if part) or None
    except ValueError:
        raise InputError(f"Invalid `couch_deg` {text!r}: expected angles, as in 15,345.") from None


def _validate_angle(name: str, angle_deg: object) -> float:
    """Return `angle_deg` in [0°, 360°), rounded to 0.1°."""
    if isinstance(angle_deg, bool) or not (isinstance(angle_deg, Real) and math.fabs(angle_deg) <= 360):
        raise InputError(f"Invalid `{name}` {angle_deg!r}: expected an angle from -360° to 360°.")
    return round(float(angle_deg) % 360, 1) % 360


def _validate_couch_angles(angles_deg: object) -> tuple[float, ...]:
    values = list(angles_deg) if isinstance(angles_deg, Iterable) and not isinstance(angles_deg, str) else []
    if not 1 <= len(values) <= MAX_ARC_COUNT:
        raise InputError(
            f"Invalid `couch_deg` {angles_deg!r}: expected a list of 1 to {MAX_ARC_COUNT} angles, one for each arc."
        )
    couch_deg = tuple(_validate_angle("couch_deg", value) for value in values)
    if any(_MAX_COUCH_DEG < angle_deg < 360 - _MAX_COUCH_DEG for angle_deg in couch_deg):
        raise InputError(
            f"Invalid `couch_deg` {angles_deg!r}: expected angles within {_MAX_COUCH_DEG}° of 0°."
        )
    return couch_deg


def _validate_targets(targets: object) -> dict[str, float]:
    if not isinstance(targets, Mapping):
        raise InputError(f"Invalid `targets` {targets!r}: expected a dose in Gy for each structure or role.")
    for name, dose_gy in targets.items():
        is_number = isinstance(dose_gy, Real) and not isinstance(dose_gy, bool)
        if not (isinstance(name, str) and name.strip() and is_number and 1 <= dose_gy <= 150):
            raise InputError(
                f"Invalid `targets` entry {name!r} = {dose_gy!r}: expected a name, and a total dose from 1 to 150 Gy."
            )
    return {name: float(dose_gy) for name, dose_gy in targets.items()}


def _serialize_path(name: str, value: object) -> str:
    if not isinstance(value, str | os.PathLike):
        raise InputError(f"Invalid `{name}`: expected a file or a name, not a {type(value).__name__} object.")
    is_bundled = (
        is_bundled_model(value) if name == "model" else name == "protocol" and is_bundled_protocol(value)
    )
    return str(value if is_bundled else Path(value).absolute())
