"""A protocol: the prescription, goals, structures, beams, machine and solver settings of one course."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from kbp_core.domain.machine_limits import MachineLimits
from kbp_core.domain.prescription import Prescription
from kbp_core.domain.roles import format_role
from kbp_core.errors import InputError
from kbp_core.evaluation.goals import ClinicalGoal
from kbp_core.protocols.entries import Clearance, ObjectiveTemplate, ProtocolTerm
from kbp_core.protocols.entries import DerivedStructureRule as DerivedStructureRule
from kbp_core.protocols.entries import DoseLimit as DoseLimit

_RESOLUTION_RANGES = {
    "beamlet_mm": (2, 30, "mm"),
    "grid_mm": (1, 15, "mm"),
    "arc_step_deg": (2, 45, "degrees"),
}


@dataclass(frozen=True)
class ProtocolStructures:
    """The roles of a protocol, and how their structures are found or derived."""

    required: tuple[str, ...]
    optional: tuple[str, ...]
    if_drawn: tuple[str, ...]  # optional, with no diagnostic when absent
    targets: tuple[str, ...]  # the first is the primary target
    aliases: dict[str, tuple[str, ...]]
    derived: dict[str, DerivedStructureRule]
    named: dict[str, str] = field(default_factory=dict)  # roles bound to a structure's name, without matching


@dataclass(frozen=True)
class ProtocolBeams:
    """Fixed gantry angles, or the sampling of an arc that the site predicts."""

    gantry_deg: tuple[float, ...]
    arc_step_deg: float | None  # between the static beams that represent the arc
    beamlet_mm: float


@dataclass(frozen=True)
class ProtocolMachine:
    """The treatment machine, and the CT scanner's calibration."""

    delivery: MachineLimits
    clearance: Clearance | None
    density_table: tuple[tuple[float, float], ...]  # Hounsfield units and relative electron density


@dataclass(frozen=True)
class ProtocolSolver:
    """The dose grid, the linear problem and the matRad objectives."""

    grid_mm: float
    terms: dict[str, ProtocolTerm]
    limits: tuple[DoseLimit, ...]
    limit_margin_gy: float
    fluence_cap: float
    inverse_floor: float
    objectives: tuple[ObjectiveTemplate, ...]  # if empty, they are built from the terms and goals
    goal_driven: bool | None = None  # whether the goals drive the optimisation; None leaves it to the planner


@dataclass(frozen=True)
class ProtocolScoring:
    """How a dose is normalised, and what is reported besides the goals."""

    normalize_pct: float | None  # of the target, to get exactly the prescription
    metrics: tuple[str, ...]
    indices: tuple[str, ...]  # of the target


@dataclass(frozen=True)
class Protocol:
    """The settings of one course. Doses are totals at `prescription`; `fractionation` converts them to another.

    Attributes
    ----------
    id
        The stem of its file's name. It is None if the protocol was restored from a model or a result.
    site
        The key of its `Site` in the registry.
    model
        The name or path of its default model.
    inherited
        For "goals" and "objectives", if they come from a protocol with another prescription: that
        prescription's dose and fractions.
    """

    id: str | None = field(compare=False)
    site: str
    title: str
    model: str
    prescription: Prescription
    goals: tuple[ClinicalGoal, ...]
    structures: ProtocolStructures
    beams: ProtocolBeams
    machine: ProtocolMachine
    solver: ProtocolSolver
    scoring: ProtocolScoring
    inherited: dict[str, tuple[float, int]]

    @property
    def delivery(self) -> MachineLimits:
        """The machine's delivery limits."""
        return self.machine.delivery

    @property
    def contoured_roles(self) -> tuple[str, ...]:
        """The roles that are matched to a case's structures."""
        roles = self.structures
        return tuple(dict.fromkeys([*roles.required, *roles.optional, *roles.if_drawn, "body"]))

    @property
    def target(self) -> str:
        """The role of the primary target."""
        return self.structures.targets[0]

    @property
    def physical_goals(self) -> list[ClinicalGoal]:
        """The goals in Gy under `prescription`, with the first row of each table."""
        return [goal.interpolate_bounds(0).to_physical(self.prescription) for goal in self.goals]

    @property
    def traded_targets(self) -> set[str]:
        """The roles whose coverage is a weighted term, and not only a hard limit."""
        return {term.role for term in self.solver.terms.values() if term.kind == "underdose"}

    @property
    def helper_rules(self) -> dict[str, DerivedStructureRule]:
        """The structures that objectives built from the terms need. `structures.derived` may redefine them."""
        if self.solver.objectives:
            return {}
        # Optimisers see voxel centres only, so padding extends their dose to the true surface.
        # Where the CT's voxels are too coarse to resolve a target's surface, the skirt limits the dose fall-off.
        target_roles = tuple(self.prescription.target_doses_gy)
        capped = [goal.role for goal in self.goals if goal.is_hot_spot and goal.role in self.contoured_roles]
        margins = {(role, "padded"): 0.9 for role in capped if role != "body"}
        for role in target_roles:
            margins |= {(role, "padded"): 0.45, (role, "skirt"): 0.9}
        rules = {
            f"{role}_{kind}": DerivedStructureRule(
                name=f"KBP {format_role(role)} {kind}", of=(role,), margin_voxels=voxels
            )
            for (role, kind), voxels in margins.items()
        }
        rules["near_targets"] = DerivedStructureRule(name="KBP near targets", of=target_roles, margin_mm=10)
        rules["beyond_targets"] = DerivedStructureRule(
            name="KBP beyond targets", of=("body",), minus=("near_targets",)
        )
        return {role: rule for role, rule in rules.items() if role not in self.structures.derived}

    @property
    def derivation_rules(self) -> dict[str, DerivedStructureRule]:
        """The protocol's derived structures, followed by `helper_rules`."""
        return self.structures.derived | self.helper_rules

    def add_derived_structures(self, rules: Mapping[str, DerivedStructureRule]) -> "Protocol":
        """Return the protocol with `rules` among its derived structures, replacing those of the same roles."""
        return replace(
            self, structures=replace(self.structures, derived={**self.structures.derived, **rules})
        )

    def get_stated_prescription(self, key: str) -> Prescription:
        """Return the prescription for which the "goals" or the "objectives" were written."""
        return Prescription(*self.inherited[key]) if key in self.inherited else self.prescription

    def get_serving_roles(self, role: str) -> list[str]:
        """Return the roles whose objectives serve the goals of `role`: itself, and its expansions."""
        rules = self.derivation_rules
        padded = [name for name, rule in rules.items() if rule.of == (role,) and not rule.minus]
        served = {objective.role for objective in self.solver.objectives} or {role, *self.helper_rules}
        return [name for name in (role, *padded) if name in served]

    def scale_objectives(self, prescription: Prescription) -> tuple[ObjectiveTemplate, ...]:
        """Return the objective templates, scaled to `prescription`."""
        dose_ratio = prescription.dose_gy / self.prescription.dose_gy
        fraction_dose_ratio = dose_ratio * self.prescription.fractions / prescription.fractions
        return tuple(
            template.scale_doses(dose_ratio, fraction_dose_ratio) for template in self.solver.objectives
        )

    def replace_resolution(
        self,
        *,
        beamlet_mm: float | None = None,
        grid_mm: float | None = None,
        arc_step_deg: float | None = None,
    ) -> "Protocol":
        """Return the protocol at another resolution. An argument that is None keeps its value.

        Parameters
        ----------
        beamlet_mm
            The beamlet width.
        grid_mm
            The dose grid's spacing.
        arc_step_deg
            The angle between the static beams of an arc.

        Raises
        ------
        InputError
            If a value is out of range, or `arc_step_deg` is given for fixed beams.
        """
        if arc_step_deg is not None and self.beams.arc_step_deg is None:
            raise InputError(
                f"The {self.site} protocol has fixed beams and no arc. Leave out `arc_step_deg`."
            )
        beams = replace(
            self.beams,
            beamlet_mm=self.beams.beamlet_mm if beamlet_mm is None else beamlet_mm,
            arc_step_deg=self.beams.arc_step_deg if arc_step_deg is None else arc_step_deg,
        )
        solver = self.solver if grid_mm is None else replace(self.solver, grid_mm=grid_mm)
        protocol = replace(self, beams=beams, solver=solver)
        if error := protocol.find_resolution_error():
            raise InputError("`{}` {}.".format(*error))
        return protocol

    @property
    def resolution(self) -> dict[str, float | None]:
        """The current arguments of `replace_resolution`."""
        beams = self.beams
        return {
            "beamlet_mm": beams.beamlet_mm,
            "grid_mm": self.solver.grid_mm,
            "arc_step_deg": beams.arc_step_deg,
        }

    def find_resolution_error(self) -> tuple[str, str] | None:
        """Return the first key of `resolution` that is out of range and a description of that, or None."""
        for key, value in self.resolution.items():
            minimum, maximum, unit = _RESOLUTION_RANGES[key]
            if value is not None and not minimum <= value <= maximum:
                return key, f"is {value:g}, but must be from {minimum} to {maximum} {unit}"
        return None
