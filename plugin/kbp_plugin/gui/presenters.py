"""Conversion of a case, and of its match to a protocol, to the view models that the window draws."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import cycle

import numpy as np

from kbp_core.case.redact import get_case_title
from kbp_core.domain.case import Case, Structure
from kbp_core.domain.density import resample_to_even_grid
from kbp_core.domain.roles import format_role
from kbp_core.errors import InputError
from kbp_core.geometry.shape import Shape
from kbp_core.learn.model_file import list_bundled_models, read_model, split_order_suffix
from kbp_core.planning.options import PlanOptions
from kbp_core.planning.resolve import load_patient, resolve_case_protocol
from kbp_core.protocols.goal_cells import get_structure_key, list_goal_cells
from kbp_core.protocols.loader import list_bundled_sites, list_site_protocols, load_bundled_protocol
from kbp_core.protocols.matching import format_names, list_parts, match_roles
from kbp_core.protocols.patient import Patient
from kbp_core.protocols.schema import Protocol
from kbp_core.protocols.target_recognition import is_ptv_name, is_target_candidate
from kbp_core.protocols.targets import AmbiguousTargetError, find_other_targets
from kbp_core.protocols.unions import format_structure_numbers
from kbp_plugin.gui import view_models as views
from kbp_plugin.gui.target_presenter import list_target_views
from kbp_plugin.reports.figure_style import OTHER_TARGET_COLOUR, assign_other_colours, get_role_colours

_OTHER_TARGET_COLOURS = (OTHER_TARGET_COLOUR, "#6f8bff", "#e0b8ff")
_NO_SITE_MESSAGE = (
    "The structures show no known site. Choose one under `site`, or give each target its dose and the fractions "
    "under `targets`, and add your goals."
)


def assign_colours(protocol: Protocol) -> dict[str, str]:
    """Map each contoured role to a colour that is independent of the case. Merged roles share one."""
    merged_roles = _map_merged_roles(protocol)
    colours = get_role_colours(role for role in protocol.contoured_roles if role not in merged_roles)
    return {role: colours[merged_roles.get(role, role)] for role in protocol.contoured_roles}


def assign_structure_colours(
    structures: Sequence[Structure], other_targets: Sequence[Structure]
) -> dict[Structure, str]:
    """Map each of a case's `structures` to its colour without a role. `other_targets` get shades of violet and blue."""
    shades = zip(other_targets, cycle(_OTHER_TARGET_COLOURS), strict=False)
    return assign_other_colours(structures, ()) | dict(shades)


def _map_merged_roles(protocol: Protocol) -> dict[str, str]:
    """Map each role to the union that it is scored in, as "lung_l" to "lungs"."""
    unions = {role: rule.of for role, rule in protocol.structures.derived.items() if role in rule.of}
    return {part: role for role, parts in unions.items() for part in parts if part != role}


def get_dvh_colours(protocol: Protocol) -> dict[str, str]:
    """Map each role that has a DVH of its own to its colour."""
    excluded_roles = ("body", *_map_merged_roles(protocol))
    return {role: colour for role, colour in assign_colours(protocol).items() if role not in excluded_roles}


def list_role_numbers(patient: Patient, role: str) -> list[str]:
    """Return the numbers, as in "#3", of the case's structures that the DVH of `role` is made of."""
    merged_roles = _map_merged_roles(patient.protocol)
    structures = [s for r, s in patient.contoured_structures.items() if merged_roles.get(r, r) == role]
    return [format_structure_numbers(patient.case.structures, part) for part in list_parts(structures)]


def create_case_view(case: Case) -> views.CaseView:
    ct, shapes = (
        case.ct and resample_to_even_grid(case.ct),
        [structure.shape for structure in case.structures],
    )
    corners_mm = [corner for shape in shapes if shape for corner in (shape.low_mm, shape.high_mm)]
    return views.CaseView(
        get_case_title(case),
        views.ImageData(list(ct.grid.axes_mm), ct.values.clip(-1024, 3071).astype(np.int16)) if ct else None,
        {f"#{number}": structure.name for number, structure in enumerate(case.structures, 1)},
        {site: load_bundled_protocol(site).title for site in list_bundled_sites()},
        contours=pack_contours(shapes),
        volumes_cc=[shape.volume_cc if shape else 0.0 for shape in shapes],
        centres_mm=[shape.centre_mm.tolist() if shape else [] for shape in shapes],
        bounds_mm=np.array([np.min(corners_mm, axis=0), np.max(corners_mm, axis=0)]) if corners_mm else None,
        structure_keys=[get_structure_key(case.structures, structure) for structure in case.structures],
        has_dose=case.dose is not None,
        is_dicom=bool(case.dicom_files),
        fractions=case.plan.fractions if case.plan else None,
    )


def pack_contours(shapes: Sequence[Shape]) -> views.ContourSet | None:
    """Concatenate the edges of `shapes`, so that one array operation cuts them all. Return None if all are empty."""
    if not (filled_shapes := [shape for shape in shapes if shape]):
        return None
    return views.ContourSet(
        np.concatenate([shape.edges.xy_mm for shape in filled_shapes], dtype=np.float32).T,
        np.r_[0, np.cumsum(np.concatenate([np.diff(shape.edges.start) for shape in filled_shapes]))],
        np.concatenate([shape.bottom_mm for shape in filled_shapes]),
        np.concatenate([shape.top_mm for shape in filled_shapes]),
        np.repeat(np.arange(len(shapes)), [len(shape.z_mm) for shape in shapes]),
    )


def create_match_view(case: Case, options: PlanOptions) -> views.MatchView:
    """Match `case` to its protocol. After an error, keep the partial result, so that the user can correct it."""
    try:
        protocol = resolve_case_protocol(case, options)
    except InputError as error:
        return _create_unmatched_view(case, options, error)
    try:
        patient = load_patient(case, options)
    except InputError as error:
        return _create_partial_view(case, options, protocol, error)
    view = _create_protocol_view(
        case, options, patient.protocol, patient.contoured_structures, patient.other_targets
    )
    target_structures = {**patient.structures, **patient.contoured_structures}
    doses_gy = {role: (target_structures[role], gy) for role, gy in patient.target_doses_gy.items()}
    roles = {goal.role for goal in patient.goals} | patient.protocol.structures.derived.keys()
    stated_prescription = patient.protocol.get_stated_prescription("goals")
    return replace(
        view,
        dose_gy=patient.prescription.dose_gy,
        fractions=patient.prescription.fractions,
        is_prescription_unconfirmed=any(d.code == "prescription_conflict" for d in patient.diagnostics),
        targets=list_target_views(
            case, options, view.styles, protocol, patient.target, doses_gy, patient.other_targets
        ),
        protocol=protocol.id or "",
        goals=list_goal_cells(patient),
        role_labels={role: format_role(role) for role in sorted(roles)},
        goals_converted_from=str(stated_prescription) if patient.inapplicable_goal_indices else "",
    )


def _create_unmatched_view(case: Case, options: PlanOptions, error: InputError) -> views.MatchView:
    """Return the view of a case without a protocol: its structures, and those that may be targets."""
    targets = _list_target_candidates(case)
    styles = _list_styles(case, {}, {}, targets)
    is_undetected = not (options.site or options.protocol or options.model or options.mapping)
    prescription = options.parse_prescription()
    return views.MatchView(
        error=_NO_SITE_MESSAGE if is_undetected else _format_error(error, case),
        styles=styles,
        centre_mm=targets[0].shape.centre_mm.tolist() if targets else [],
        dose_gy=prescription.dose_gy if prescription else None,
        fractions=prescription.fractions if prescription else None,
        targets=list_target_views(case, options, styles, None, "", {}, targets),
    )


def _list_target_candidates(case: Case) -> list[Structure]:
    """Return the structures that may be targets: the PTVs, if there are any."""
    candidates = [s for s in case.structures if s.shape and is_target_candidate(s)]
    return [s for s in candidates if is_ptv_name(s.name)] or candidates


def _create_partial_view(
    case: Case, options: PlanOptions, protocol: Protocol, error: InputError
) -> views.MatchView:
    """Return the view of a case that does not fit `protocol` or `options`."""
    structures: Mapping[str, Structure] = {}
    with suppress(InputError):
        for mapping in (None, options.mapping):  # the automatic matches remain if the mapping is invalid
            structures = match_roles(
                case.structures,
                roles=protocol.contoured_roles,
                aliases=protocol.structures.aliases,
                mapping=mapping,
            ).structures
    other_targets: Sequence[Structure] = find_other_targets(case, protocol, structures)
    ambiguous_role = error.role if isinstance(error, AmbiguousTargetError) else ""
    if protocol.target in protocol.structures.required and protocol.target not in structures:
        other_targets = [s for s in _list_target_candidates(case) if s not in structures.values()]
        is_undecided = len(other_targets) > 1 and protocol.target not in (options.mapping or ())
        ambiguous_role = protocol.target if is_undecided and (not options.targets or ambiguous_role) else ""
    view = _create_protocol_view(case, options, protocol, structures, other_targets)
    prescription = protocol.prescription.scale_to(options.parse_prescription() or protocol.prescription)
    doses_gy: dict[str, tuple[Structure, float | None]] = {
        role: (structures[role], gy)
        for role, gy in prescription.target_doses_gy.items()
        if role in structures
    }
    message = _format_error(error, case)
    if ambiguous_role:
        # The role is shown as unset, so that selecting any structure maps it.
        roles = [
            replace(r, number="", is_ambiguous=True) if r.name == ambiguous_role else r for r in view.roles
        ]
        view = replace(view, roles=roles)
        if ambiguous_role in doses_gy and not options.prescription:
            doses_gy[ambiguous_role] = structures[ambiguous_role], None
        names = format_names([*(structure for structure, _ in doses_gy.values()), *other_targets])
        message = (
            f"The case has several targets: {names}. Give each its dose under `targets`, "
            "or choose the one to plan under `mapping`."
        )
    return replace(
        view,
        error=message,
        dose_gy=prescription.dose_gy,
        fractions=prescription.fractions,
        targets=list_target_views(
            case, options, view.styles, protocol, protocol.target, doses_gy, other_targets
        ),
    )


def _create_protocol_view(
    case: Case,
    options: PlanOptions,
    protocol: Protocol,
    structures: Mapping[str, Structure],
    other_targets: Sequence[Structure],
) -> views.MatchView:
    """Return the fields that follow from `protocol` and the `structures` by role."""
    colours, model = assign_colours(protocol), options.model or protocol.model
    structures = {role: structures[role] for role in protocol.contoured_roles if role in structures}
    targets = [structures[r] for r in (protocol.target, *protocol.structures.targets) if r in structures]
    site_prescriptions = [entry.prescription for entry in list_site_protocols(protocol.site)]
    return views.MatchView(
        site=protocol.site,
        roles=[
            views.RoleView(
                role,
                format_role(role),
                colours[role],
                role in protocol.structures.required,
                format_structure_numbers(case.structures, structures[role]) if role in structures else "",
                is_hidden=role in protocol.structures.if_drawn
                and role not in {*structures, *(options.mapping or ())},
            )
            for role in protocol.contoured_roles
        ],
        styles=_list_styles(case, structures, colours, other_targets, targets),
        centre_mm=next((s.shape.centre_mm.tolist() for s in (*targets, *other_targets)), []),
        models=_list_models(str(model), protocol.site) if model else [],
        sign_off=_describe_sign_off(str(model)) if model else "",
        resolution={"beamlet_mm": protocol.beams.beamlet_mm, "grid_mm": protocol.solver.grid_mm},
        protocol=protocol.id or "",
        protocols=_label_protocols(protocol.site),
        site_prescriptions=[
            [prescription.dose_gy, prescription.fractions] for prescription in site_prescriptions
        ],
    )


def _list_styles(
    case: Case,
    structures: Mapping[str, Structure],
    role_colours: Mapping[str, str],
    other_targets: Sequence[Structure],
    planned_targets: Sequence[Structure] = (),
) -> list[views.StructureStyle]:
    roles = {part: role for role in reversed([*structures]) for part in list_parts([structures[role]])}
    targets = {*other_targets, *list_parts(planned_targets)}
    return [
        views.StructureStyle(role_colours[roles[s]] if s in roles else colour, roles.get(s, ""), s in targets)
        for s, colour in assign_structure_colours(case.structures, other_targets).items()
    ]


@cache
def _label_protocols(site: str) -> dict[str, str]:
    """Map the id of each bundled protocol of `site` to its prescription and what the id adds to that."""
    labels = {}
    for protocol in list_site_protocols(site):
        variants = re.findall(r"[a-z]+", str(protocol.id).removeprefix(site))
        labels[str(protocol.id)] = ", ".join([str(protocol.prescription), *variants])
    return labels


def _format_error(error: InputError, case: Case) -> str:
    """Return the message as a sentence without the case's path, since the window's title names the case."""
    message = str(error).removeprefix(f"{case.label}: ")
    return message if message == str(error) else message[:1].upper() + message[1:]


def _describe_sign_off(model: str) -> str:
    with suppress(InputError):  # the prediction reports an invalid model
        return read_model(model).get_sign_off().message
    return ""


def _list_models(selected_model: str, site: str) -> list[str]:
    """List `selected_model`, then the bundled models of `site`, each in both orders if it has both."""
    names, bundled_names = [selected_model], list_bundled_models()
    for name in dict.fromkeys([split_order_suffix(selected_model)[0], *bundled_names]):
        with suppress(InputError):  # the prediction reports an invalid model
            model_site, variants = (_read_bundled_variants if name in bundled_names else _read_variants)(name)
            if model_site == site:
                names += variants
    return list(dict.fromkeys(names))


def _read_variants(name: str) -> tuple[str, tuple[str, ...]]:
    """Return a model's site, and its name in each order that it supports."""
    model = read_model(name)
    other_order = f"{name}:{'direct' if model.reversed else 'reversed'}"
    return model.site, (name, other_order) if model.can_reverse else (name,)


_read_bundled_variants = cache(_read_variants)  # a user's file can change, but a bundled one cannot
