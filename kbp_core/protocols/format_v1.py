"""Format 1 of protocols: the flat keys of TOML files, and of the dumps that models and results store.

Stored digests are computed from the dump, so no key or default here may change.
"""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    field_serializer,
    field_validator,
    model_validator,
)

from kbp_core.domain.machine_limits import MachineLimits
from kbp_core.domain.prescription import Prescription
from kbp_core.evaluation.goals import ClinicalGoal
from kbp_core.evaluation.metrics import INDICES, parse_dvh_metric
from kbp_core.hashing import hash_json
from kbp_core.protocols.entries import (
    Clearance,
    DerivedStructureRule,
    DoseLimit,
    ObjectiveTemplate,
    ProtocolTerm,
)
from kbp_core.protocols.schema import (
    Protocol,
    ProtocolBeams,
    ProtocolMachine,
    ProtocolScoring,
    ProtocolSolver,
    ProtocolStructures,
)
from kbp_core.protocols.validation import validate_protocol
from kbp_core.records import Record

_DENSITY_TABLE = (
    (-1024.0, 0.001), (-999.0, 0.001), (-90.0, 0.95), (-45.0, 0.99), (0.0, 1.0), (100.0, 1.095), (350.0, 1.199),
    (3000.0, 2.505),
)  # fmt: skip


class ProtocolRecordV1(Record):
    """The keys of format 1, with their types and defaults."""

    model_config = ConfigDict(title="protocol")

    format: Literal[1]
    site: str = Field(pattern=r"^\w[\w-]*$")
    title: str
    model: str
    dose_gy: PositiveFloat
    fractions: PositiveInt
    gantry_deg: tuple[Annotated[float, Field(ge=0, lt=360)], ...] = ()
    arc_step_deg: float | None = None
    clearance: Clearance | None = None
    normalize_pct: float | None = Field(None, gt=0, lt=100)
    beamlet_mm: float = 5.0
    grid_mm: float = 3.0
    density_table: tuple[tuple[float, NonNegativeFloat], ...] = Field(_DENSITY_TABLE, min_length=2)
    required: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()
    if_drawn: tuple[str, ...] = ()
    targets: tuple[str, ...] = Field(min_length=1)
    target_dose_gy: dict[str, PositiveFloat] = Field(default_factory=dict, exclude_if=lambda doses: not doses)
    aliases: dict[str, tuple[str, ...]] = Field(default_factory=dict)
    derived: dict[str, DerivedStructureRule] = Field(default_factory=dict)
    named: dict[str, str] = Field(default_factory=dict, exclude_if=lambda names: not names)
    terms: dict[str, ProtocolTerm] = Field(default_factory=dict)
    limits: tuple[DoseLimit, ...] = ()
    limit_margin_gy: NonNegativeFloat = 0
    fluence_cap: float = Field(4, gt=1)
    inverse_floor: float = Field(0, ge=0, lt=1, exclude_if=lambda floor: not floor)
    objectives: tuple[ObjectiveTemplate, ...] = ()
    goal_driven: bool | None = Field(None, exclude_if=lambda flag: flag is None)
    metrics: tuple[Annotated[str, AfterValidator(lambda name: parse_dvh_metric(name).name)], ...] = ()
    indices: tuple[Annotated[str, Field(pattern=f"^({'|'.join(INDICES)})$")], ...] = ()
    goals: tuple[ClinicalGoal, ...] = ()
    # Omitted at its defaults, so that earlier protocols keep their digest.
    delivery: MachineLimits = Field(
        default_factory=MachineLimits, exclude_if=lambda limits: limits == MachineLimits()
    )
    # The loader derives it from `extends`, so it is no key of the file and no part of the digest.
    inherited: dict[str, tuple[PositiveFloat, PositiveInt]] = Field(default_factory=dict, exclude=True)

    @field_serializer("model")
    def _strip_directory(self, model: str) -> str:
        """A model file stores its protocol, and must contain no path of the clinic's."""
        return Path(model).name

    @field_validator("aliases")
    @classmethod
    def _normalize_alias_roles(cls, aliases: dict[str, tuple[str, ...]]) -> dict[str, tuple[str, ...]]:
        merged: dict[str, tuple[str, ...]] = {}
        for role, names in aliases.items():
            merged[role.lower()] = merged.get(role.lower(), ()) + names
        return merged

    @model_validator(mode="after")
    def _validate(self) -> Self:
        validate_protocol(self.to_protocol(None))
        return self

    def _get_target_doses_gy(self) -> dict[str, float]:
        doses_gy = _infer_target_doses_gy(self.targets[0], self.dose_gy, self.terms) | self.target_dose_gy
        return dict(sorted(doses_gy.items(), key=lambda item: -item[1]))

    def to_protocol(self, protocol_id: str | None) -> Protocol:
        """Group the keys into a `Protocol` with the id `protocol_id`."""
        return Protocol(
            id=protocol_id,
            site=self.site,
            title=self.title,
            model=self.model,
            prescription=Prescription(
                self.dose_gy, self.fractions, target_doses_gy=self._get_target_doses_gy()
            ),
            goals=self.goals,
            structures=ProtocolStructures(
                self.required,
                self.optional,
                self.if_drawn,
                self.targets,
                self.aliases,
                self.derived,
                self.named,
            ),
            beams=ProtocolBeams(self.gantry_deg, self.arc_step_deg, self.beamlet_mm),
            machine=ProtocolMachine(self.delivery, self.clearance, self.density_table),
            solver=ProtocolSolver(
                grid_mm=self.grid_mm,
                terms=self.terms,
                limits=self.limits,
                limit_margin_gy=self.limit_margin_gy,
                fluence_cap=self.fluence_cap,
                inverse_floor=self.inverse_floor,
                objectives=self.objectives,
                goal_driven=self.goal_driven,
            ),
            scoring=ProtocolScoring(self.normalize_pct, self.metrics, self.indices),
            inherited=self.inherited,
        )

    @classmethod
    def from_protocol(cls, protocol: Protocol) -> Self:
        """Flatten `protocol`, without validation."""
        structures, beams, solver = protocol.structures, protocol.beams, protocol.solver
        inferred_gy = _infer_target_doses_gy(protocol.target, protocol.prescription.dose_gy, solver.terms)
        doses_gy = protocol.prescription.target_doses_gy
        return cls.model_construct(
            format=1,
            site=protocol.site,
            title=protocol.title,
            model=protocol.model,
            dose_gy=protocol.prescription.dose_gy,
            fractions=protocol.prescription.fractions,
            gantry_deg=beams.gantry_deg,
            arc_step_deg=beams.arc_step_deg,
            clearance=protocol.machine.clearance,
            normalize_pct=protocol.scoring.normalize_pct,
            beamlet_mm=beams.beamlet_mm,
            grid_mm=solver.grid_mm,
            density_table=protocol.machine.density_table,
            required=structures.required,
            optional=structures.optional,
            if_drawn=structures.if_drawn,
            targets=structures.targets,
            target_dose_gy={role: gy for role, gy in doses_gy.items() if inferred_gy.get(role) != gy},
            aliases=structures.aliases,
            derived=structures.derived,
            named=structures.named,
            terms=solver.terms,
            limits=solver.limits,
            limit_margin_gy=solver.limit_margin_gy,
            fluence_cap=solver.fluence_cap,
            inverse_floor=solver.inverse_floor,
            objectives=solver.objectives,
            goal_driven=solver.goal_driven,
            metrics=protocol.scoring.metrics,
            indices=protocol.scoring.indices,
            goals=protocol.goals,
            delivery=protocol.machine.delivery,
            inherited=protocol.inherited,
        )


def _infer_target_doses_gy(primary: str, dose_gy: float, terms: dict[str, ProtocolTerm]) -> dict[str, float]:
    """Return the doses that need no `target_dose_gy`: the primary target's, and the underdose terms' thresholds."""
    return {primary: dose_gy} | {
        term.role: term.threshold_gy
        for term in terms.values()
        if term.kind == "underdose" and term.role != primary
    }


def serialize_protocol(protocol: Protocol, *, exclude_none: bool = False) -> dict[str, Any]:
    """Serialise a protocol as models and results store it.

    Parameters
    ----------
    protocol
        The protocol.
    exclude_none
        Whether to omit the keys that are None.

    Returns
    -------
    dict[str, Any]
        The JSON content, without `id` and `inherited`. Its `hash_json` is the protocol's stored digest.
    """
    return ProtocolRecordV1.from_protocol(protocol).model_dump(mode="json", exclude_none=exclude_none)


def compute_protocol_cache_key(protocol: Protocol) -> str:
    """Hash all of `protocol` that affects a result.

    The stored digest omits `inherited`, which decides whether goals apply, so it cannot serve as a cache key.
    """
    inherited = {key: list(prescription) for key, prescription in protocol.inherited.items()}
    return hash_json(serialize_protocol(protocol) | ({"inherited": inherited} if inherited else {}))


def replace_keys(protocol: Protocol, **values: Any) -> Protocol:
    """Return `protocol` with other `values` for keys of format 1, without validating them."""
    if unknown := values.keys() - ProtocolRecordV1.model_fields.keys():
        raise TypeError(f"Invalid protocol keys: {sorted(unknown)}")
    return ProtocolRecordV1.from_protocol(protocol).model_copy(update=values).to_protocol(protocol.id)
