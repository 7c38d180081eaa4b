"""A case under a protocol: its structures by role, its prescription, its goals and its diagnostics."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np

from kbp_core.diagnostics import Diagnostic, get_notes, get_review_reasons
from kbp_core.domain.case import Case, Structure
from kbp_core.domain.coverage import find_truncated_roles
from kbp_core.domain.materials import Materials, build_materials, build_planning_ct
from kbp_core.domain.objectives import Objective
from kbp_core.domain.prescription import Prescription
from kbp_core.domain.setup import Beams, Setup
from kbp_core.errors import InputError
from kbp_core.evaluation.goals import ClinicalGoal
from kbp_core.geometry.grid import Image
from kbp_core.geometry.shape import Shape
from kbp_core.protocols import fractionation, role_checks
from kbp_core.protocols.case_checks import check_geometry, create_setup_notes, find_feature_roles
from kbp_core.protocols.derivation import derive_structures
from kbp_core.protocols.entries import DoseLimit
from kbp_core.protocols.matching import match_roles
from kbp_core.protocols.named_structures import find_named_structure
from kbp_core.protocols.prescription_checks import check_case_prescription, check_protocol_prescription
from kbp_core.protocols.ranges import check_prescription_range
from kbp_core.protocols.schema import Protocol
from kbp_core.protocols.target_overlap import TargetOverlap, find_target_overlaps
from kbp_core.protocols.targets import are_separate, check_other_targets, find_other_targets

_MIN_LINEAR_PROGRAM_RESOLUTION = {"beamlet_mm": 15.0, "grid_mm": 5.0}


@dataclass(frozen=True, eq=False)
class Patient:
    """Made by `Patient.from_case`. Derived structures are computed on first use.

    Attributes
    ----------
    contoured_structures
        The case's matched structures, by role.
    prescription
        The course, with the dose of each of the protocol's targets.
    diagnostics
        The findings about the case, its roles and its prescription.
    requested_resolution
        The arguments that `replace_resolution` was given.
    other_targets
        The case's targets that the plan omits.
    ambiguous_roles
        For each role that matching could not decide, the entry of `diagnostics` that says why.
    requested_targets
        The names and roles whose dose the user gave in `targets`.
    """

    case: Case
    protocol: Protocol
    contoured_structures: Mapping[str, Structure]
    prescription: Prescription
    in_water: bool
    diagnostics: tuple[Diagnostic, ...]
    requested_resolution: frozenset[str] = frozenset()
    other_targets: tuple[Structure, ...] = ()
    ambiguous_roles: Mapping[str, Diagnostic] = field(default_factory=dict)
    requested_targets: tuple[str, ...] = ()

    @classmethod
    def from_case(
        cls,
        case: Case,
        protocol: Protocol,
        *,
        mapping: Mapping[str, str] | None = None,
        prescription: Prescription | None = None,
        default_prescription: Prescription | None = None,
        in_water: bool = False,
    ) -> "Patient":
        """Match a case to a protocol.

        Parameters
        ----------
        case
            The case.
        protocol
            The protocol.
        mapping
            Structure names by role, as for `match_roles`.
        prescription
            The user's prescription, which overrides any that the case states.
        default_prescription
            A trained model's, used without `prescription`; if None, the protocol's.
            A default that the case contradicts gives a blocking diagnostic.
        in_water
            Whether dose is calculated with the whole body as water.

        Returns
        -------
        Patient
            The patient.

        Raises
        ------
        InputError
            If a required role or the target is unmatched or ambiguous, the prescription is
            implausible, or the CT is unusable.
        """
        default_source = None
        if prescription is None:
            prescription = default_prescription or protocol.prescription
            default_source = "protocol" if prescription == protocol.prescription else "model"
        try:
            check_prescription_range(prescription)
        except ValueError as error:
            raise InputError(f"Invalid prescription: {error}.") from None
        prescription = protocol.prescription.scale_to(prescription)
        roles, named = protocol.contoured_roles, protocol.structures.named
        mapping = {**(mapping or {}), **dict.fromkeys(named, "")}
        matching = match_roles(
            case.structures, roles=roles, aliases=protocol.structures.aliases, mapping=mapping
        )
        bound = {
            role: s for role, name in named.items() if (s := find_named_structure(case.structures, name))
        }
        matching = replace(matching, structures={**matching.structures, **bound})
        contoured = {role: matching.structures[role] for role in roles if role in matching.structures}
        diagnostics = [
            *case.diagnostics,
            *role_checks.check_missing_roles(case, protocol, matching),
            *create_setup_notes(case, in_water=in_water),
            *check_case_prescription(case, protocol, contoured, prescription, default_source),
            *check_protocol_prescription(protocol, prescription),
            *dict.fromkeys(matching.diagnostics.values()),
            *role_checks.check_dose_levels(case, protocol, contoured, mapping),
        ]
        other_targets = find_other_targets(case, protocol, contoured)
        diagnostics += [
            *check_other_targets(case, protocol, contoured, other_targets, mapping),
            *role_checks.check_unmatched_organs(case, protocol, contoured, {*mapping, *matching.diagnostics}),
            *check_geometry(case, protocol, contoured, prescription, in_water=in_water),
        ]
        return cls(
            case,
            protocol,
            contoured,
            prescription,
            in_water,
            tuple(diagnostics),
            other_targets=other_targets,
            ambiguous_roles=matching.diagnostics,
        )

    @property
    def warnings(self) -> tuple[str, ...]:
        """The messages of the diagnostics that need no review."""
        return get_notes(self.diagnostics)

    @property
    def review_reasons(self) -> tuple[str, ...]:
        """The messages of the diagnostics that need review."""
        return get_review_reasons(self.diagnostics)

    @property
    def blocking_diagnostic(self) -> Diagnostic | None:
        """The first diagnostic that withholds the objectives, if there is one."""
        return next(
            (diagnostic for diagnostic in self.diagnostics if diagnostic.severity == "blocking"), None
        )

    @property
    def target(self) -> str:
        """The first of the protocol's targets that is contoured."""
        return (
            role_checks.find_primary_target(self.protocol, self.contoured_structures) or self.protocol.target
        )

    @property
    def target_doses_gy(self) -> dict[str, float]:
        """The dose of each target that the case has, by role, in descending order."""
        doses_gy = self.prescription.target_doses_gy
        return {role: dose_gy for role, dose_gy in doses_gy.items() if role in self.structures}

    def is_dose_requested(self, role: str) -> bool:
        """Return whether the user gave the dose of the target `role`, by that role or by its structure's name."""
        structures = [find_named_structure(self.case.structures, name) for name in self.requested_targets]
        names = {*map(str.casefold, self.requested_targets), *(s.name.casefold() for s in structures if s)}
        return not names.isdisjoint([role, self.structures[role].name.casefold()])

    def get_separate_targets(self, role: str) -> list[Shape]:
        """Return the other targets that lie apart from the target `role`, such as a second tumour."""
        if role not in self.target_doses_gy:
            return []
        others = [self.get_shape(other) for other in self.target_doses_gy if other != role]
        return [shape for shape in others if shape and are_separate(self.get_shape(role), shape)]

    @property
    def isocenter_mm(self) -> tuple[float, float, float] | None:
        """The centre of the targets' bounding box, if there are several. Models of dose levels do not use it."""
        shapes = [shape for role in self.target_doses_gy if (shape := self.get_shape(role))]
        if len(shapes) < 2 or self.protocol.traded_targets:
            return None
        centre_mm = (
            np.min([s.low_mm for s in shapes], axis=0) + np.max([s.high_mm for s in shapes], axis=0)
        ) / 2
        x_mm, y_mm, z_mm = (round(float(mm), 2) for mm in centre_mm)
        return x_mm, y_mm, z_mm

    @property
    def dose_scale(self) -> float:
        """The ratio of this prescription's dose to the protocol's."""
        return self.prescription.dose_gy / self.protocol.prescription.dose_gy

    @cached_property
    def goals(self) -> tuple[ClinicalGoal, ...]:
        """The protocol's goals, with tables interpolated at this target's volume, and `prescription_goal`.

        A goal that does not apply under this prescription has the bounds that it was stated with.
        """
        return self._adapt_goals(partial(fractionation.restore_stated_goal, self.protocol))

    def _adapt_goals(
        self, convert_inapplicable: Callable[[ClinicalGoal], ClinicalGoal]
    ) -> tuple[ClinicalGoal, ...]:
        goals = [
            goal.interpolate_bounds(self.get_shape(self.target).volume_cc) for goal in self.protocol.goals
        ]
        for index in self.inapplicable_goal_indices:
            goals[index] = convert_inapplicable(goals[index])
        return (*goals, *filter(None, [self.prescription_goal]))

    @cached_property
    def inapplicable_goal_indices(self) -> frozenset[int]:
        """The indices in `goals` of those that were stated for another prescription."""
        return frozenset(
            index
            for index, goal in enumerate(self.protocol.goals)
            if not fractionation.is_goal_applicable(self.protocol, goal, self.prescription)
        )

    @cached_property
    def prescription_goal(self) -> ClinicalGoal | None:
        """The goal that checks the prescription where none of the protocol's can, as without a CTV."""
        return fractionation.create_prescription_goal(self.protocol, self.prescription, self.structures)

    @cached_property
    def planning_goals(self) -> tuple[ClinicalGoal, ...]:
        """What the optimizer aims at for each of `goals`. All are in Gy, and converted to this prescription."""
        goals = self._adapt_goals(
            partial(fractionation.convert_goal, self.protocol, prescription=self.prescription)
        )
        return tuple(goal.to_physical(self.prescription) for goal in goals)

    def get_max_dose_gy(self, limit: DoseLimit) -> float:
        """Return a limit's `max_gy` under this prescription. An organ's is never raised."""
        assert limit.max_gy is not None
        return self.limit_organ_dose_gy(
            limit.role, limit.max_gy * self.dose_scale, self.protocol.prescription
        )

    def limit_organ_dose_gy(self, role: str, scaled_gy: float, source: Prescription) -> float:
        """Lower an organ's limit, scaled in proportion from the prescription `source`, to its equivalent dose."""
        if source == self.prescription or not fractionation.is_organ_role(self.protocol, role):
            return scaled_gy
        stated_gy = scaled_gy * source.dose_gy / self.prescription.dose_gy
        return min(scaled_gy, fractionation.convert_organ_limit_gy(stated_gy, source, self.prescription))

    @cached_property
    def truncated_feature_roles(self) -> tuple[str, ...]:
        """The truncated roles whose whole volume a prediction depends on.

        An optional organ with only maximum doses as goals, such as the cord, always ends with the CT.
        """
        roles = find_feature_roles(self.protocol)
        return tuple(
            role for role in self.contoured_structures if role in roles and role in self.truncated_roles
        )

    def describe_goal_conflict(self, goal: ClinicalGoal) -> str:
        """Describe why covering a target makes `goal` unachievable, or return "" if that is not proven."""
        return next((o.describe() for o in self._find_overlaps(goal) if o.is_prohibitive), "")

    def describe_goal_overlap(self, goal: ClinicalGoal) -> str:
        """Describe the structure's overlap with a target that needs more dose than `goal` counts, or return ""."""
        return next((o.describe() for o in self._find_overlaps(goal) if o.is_competing), "")

    def _find_overlaps(self, goal: ClinicalGoal) -> list[TargetOverlap]:
        goal = goal.to_physical(self.prescription)
        return find_target_overlaps(goal, self.planning_goals, self.structures, self.dose_scale)

    @cached_property
    def structures(self) -> dict[str, Structure]:
        """Contoured and derived structures by role, with a body from the CT if none is contoured."""
        return derive_structures(self.case, self.protocol, self.contoured_structures)

    def is_structure_available(self, role: str) -> bool:
        """Return False for the body, and for roles derived from it, if the case has neither its contour nor a CT."""
        if role in self.contoured_structures or self.case.ct:
            return True
        rule = self.protocol.derivation_rules.get(role)
        sources = {*rule.of, *rule.minus, rule.within or role} - {role} if rule else ()
        return role != "body" and all(map(self.is_structure_available, sources))

    def get_shape(self, role: str) -> Shape:
        return self.structures[role].shape

    @cached_property
    def planning_ct(self) -> Image:
        """The Hounsfield units that dose is calculated in, on an even grid."""
        return build_planning_ct(self.case, self.structures["body"], in_water=self.in_water)

    @cached_property
    def materials(self) -> Materials:
        """What decides the density besides `planning_ct`. Raises `InputError` for a CT that is unfit for dose."""
        return build_materials(
            self.case, self.planning_ct, self.contoured_structures, self.target, in_water=self.in_water
        )

    @cached_property
    def truncated_roles(self) -> dict[str, str]:
        """Map each organ that the CT cuts off, and each role derived from one, to the reason.

        Their volume, relative volumes and mean dose are unknown. Maximum doses and absolute volumes hold.
        """
        reasons = find_truncated_roles(self.case, self.contoured_structures)
        for role, rule in self.protocol.derivation_rules.items():
            if (role not in self.contoured_structures or role in rule.of) and (
                sources := [source for source in rule.of if source in reasons]
            ):
                reasons[role] = reasons[sources[0]]
        return reasons

    def replace_resolution(
        self,
        *,
        beamlet_mm: float | None = None,
        grid_mm: float | None = None,
        arc_step_deg: float | None = None,
    ) -> "Patient":
        """Return the patient at another resolution. For the arguments, see `Protocol.replace_resolution`."""
        resolution = {"beamlet_mm": beamlet_mm, "grid_mm": grid_mm, "arc_step_deg": arc_step_deg}
        protocol = self.protocol.replace_resolution(**resolution)
        requested = self.requested_resolution | {
            key for key, value in resolution.items() if value is not None
        }
        if (protocol, requested) == (self.protocol, self.requested_resolution):
            return self
        return replace(self, protocol=protocol, requested_resolution=requested)

    def coarsen_for_linear_program(self) -> "Patient":
        """Coarsen what is not in `requested_resolution`: with underdose terms, a fine linear program is too large."""
        if not self.protocol.traded_targets:
            return self
        return self.replace_resolution(
            **{
                key: max(self.protocol.resolution[key] or 0, min_mm)
                for key, min_mm in _MIN_LINEAR_PROGRAM_RESOLUTION.items()
                if key not in self.requested_resolution
            }
        )

    def build_setup(self, gantry_deg: Sequence[float], objectives: Sequence[Objective]) -> Setup:
        """Build an engine's input. The isocentre is `isocenter_mm`, else the first target's centre of mass.

        Raises
        ------
        InputError
            If a diagnostic is blocking, no target has an objective, or the CT is unusable.
        """
        if self.blocking_diagnostic:
            raise InputError(f"{self.case.label}: {self.blocking_diagnostic.message}")
        protocol, ct = self.protocol, self.planning_ct
        objectives = tuple(objective for objective in objectives if self.get_shape(objective.role))
        roles = dict.fromkeys(
            [*self.contoured_structures, "body", *(objective.role for objective in objectives)]
        )
        targets = tuple(
            role for role in protocol.structures.targets if any(o.role == role for o in objectives)
        )
        if not targets:
            raise InputError("No target has an objective. Give one to a role among the protocol's targets.")
        x_mm, y_mm, z_mm = (round(float(mm), 2) for mm in self.get_shape(targets[0]).centre_mm)
        materials, _ = self.materials, self.get_shape("body")  # outside the try: their errors name the file
        try:
            return Setup(
                ct=ct,
                density_table=protocol.machine.density_table,
                structures={role: self.structures[role] for role in roles},
                targets=targets,
                prescription=self.prescription,
                beams=Beams(
                    tuple(gantry_deg), self.isocenter_mm or (x_mm, y_mm, z_mm), protocol.beams.beamlet_mm
                ),
                grid_mm=protocol.solver.grid_mm,
                objectives=objectives,
                materials=materials,
            )
        except InputError as error:
            raise InputError(f"{self.case.label}: {error}") from None
