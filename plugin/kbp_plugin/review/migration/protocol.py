"""Protocols exactly as release 0.2.0 resolved and hashed them. Frozen: it must not follow `Protocol`."""

import json
import re
from functools import cache
from importlib.resources import files
from typing import Any

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from kbp_core.domain.roles import format_role

Json = dict[str, Any]
_Names = tuple[str, ...]
_Bound = float | tuple[float, ...] | None


@cache
def load_bundled_protocols() -> dict[str, Json]:
    """Return the protocols bundled with release 0.2.0, by site."""
    return json.loads((files("kbp_core.protocols") / "released.json").read_bytes())


class _Schema(BaseModel):
    """Types and defaults only: a digest depends on both, and on whether a default is 0 or 0.0."""

    model_config = ConfigDict(extra="forbid", defer_build=True)


class _DerivedSchema(_Schema):
    name: str
    of: _Names
    margin_mm: float = 0
    margin_voxels: float = 0
    minus: _Names = ()
    else_minus: _Names = ()
    within: str | None = None


class _TermSchema(_Schema):
    role: str
    kind: str
    threshold_gy: float = 0


class _LimitSchema(_Schema):
    role: str
    min_gy: float | None = None
    max_gy: float | None = None


class _ObjectiveSchema(_Schema):
    role: str
    kind: str
    dose_gy: float = 0
    volume_pct: float | None = None
    penalty: float
    weight: str | None = None
    power: float = 1
    goal: str | None = None
    margin_gy: float = 0
    predicted: str | None = None
    by_volume: bool = False
    yields: bool = False


class _GoalSchema(_Schema):
    role: str
    metric: str
    at_least: _Bound = None
    at_most: _Bound = None
    below: _Bound = None
    minor: _Bound = None
    target_cc: tuple[float, ...] = ()
    scale: bool = False
    served_by: _Names = ()


class _MachineSchema(_Schema):
    leaf_width_mm: float = 5
    leaf_pairs: int = 61
    leaf_travel_mm: float = 150
    leaf_span_mm: float = 150
    leaf_gap_mm: float = 0.5
    leaf_speed_mm_s: float = 25
    min_gantry_speed_deg_s: float = 0.5
    max_gantry_speed_deg_s: float = 4.8
    min_dose_rate_mu_min: float = 60
    max_dose_rate_mu_min: float = 600
    control_point_deg: float = 4
    max_segments: int = 70
    min_segment_mu: float = 2
    segment_pause_s: float = 1


class _ProtocolSchema(_Schema):
    format: int
    site: str
    title: str
    model: str
    dose_gy: float
    fractions: int
    gantry_deg: tuple[float, ...] = ()
    arc_step_deg: float | None = None
    clearance: dict[str, float] | None = None
    normalize_pct: float | None = None
    beamlet_mm: float = 5.0
    grid_mm: float = 3.0
    density_table: list[list[float]] = Field(
        default_factory=lambda: load_bundled_protocols()["prostate"]["density_table"]
    )
    required: _Names = ()
    optional: _Names = ()
    if_drawn: _Names = ()
    targets: _Names
    aliases: dict[str, _Names] = {}
    derived: dict[str, _DerivedSchema] = {}
    terms: dict[str, _TermSchema] = {}
    limits: tuple[_LimitSchema, ...] = ()
    limit_margin_gy: float = 0
    fluence_cap: float = 4
    inverse_floor: float = Field(0, exclude_if=lambda floor: not floor)
    objectives: tuple[_ObjectiveSchema, ...] = ()
    metrics: _Names = ()
    indices: _Names = ()
    goals: tuple[_GoalSchema, ...] = ()
    delivery: _MachineSchema = Field(
        default_factory=_MachineSchema, exclude_if=lambda limits: limits == _MachineSchema()
    )


def resolve_protocol(content: Json) -> Json:
    """Apply `extends` and the defaults to a parsed protocol file. Raises `ValueError` or `LookupError`."""
    content = dict(content)
    if "extends" in content:
        base = load_bundled_protocols()[str(content.pop("extends")).lower()]
        merged = base | content
        base = _scale_protocol(base, merged["dose_gy"], merged["fractions"])
        content = base | {
            key: base[key] | value if isinstance(base.get(key), dict) and isinstance(value, dict) else value
            for key, value in content.items()
        }
    protocol = _ProtocolSchema.model_validate(content).model_dump(mode="json")
    aliases: dict[str, list[str]] = {}
    for role, names in protocol["aliases"].items():
        aliases.setdefault(role.lower(), []).extend(names)
    return protocol | {"aliases": aliases}


def find_inherited_keys(protocol: Json) -> dict[str, tuple[float, int]]:
    """Map each key that came from a bundled protocol with another prescription to that (dose_gy, fractions)."""
    prescription = protocol["dose_gy"], protocol["fractions"]
    inherited: dict[str, tuple[float, int]] = {}
    for base in load_bundled_protocols().values():
        if (base_prescription := (base["dose_gy"], base["fractions"])) != prescription:
            scaled = _scale_protocol(base, *prescription)
            keys = [key for key in ("goals", "objectives") if protocol[key] and protocol[key] == scaled[key]]
            inherited |= dict.fromkeys(keys, base_prescription)
    return inherited


def build_helper_rules(protocol: Json) -> dict[str, Json]:
    """Return the rules of the structures that release 0.2.0 generated for a protocol without objectives."""
    if protocol["objectives"]:
        return {}
    contoured_roles = {*protocol["required"], *protocol["optional"], *protocol["if_drawn"]} - {"body"}
    margins = {
        (goal["role"], "padded"): 0.9
        for goal in protocol["goals"]
        if goal["role"] in contoured_roles and goal["at_least"] is None and _is_maximum_metric(goal["metric"])
    }
    doses_gy = {t["role"]: t["threshold_gy"] for t in protocol["terms"].values() if t["kind"] == "underdose"}
    doses_gy[protocol["targets"][0]] = protocol["dose_gy"]
    targets = sorted(doses_gy, key=lambda role: -doses_gy[role])
    for role in targets:
        margins |= {(role, "padded"): 0.45, (role, "skirt"): 0.9}
    rules: dict[str, Json] = {
        f"{role}_{kind}": {"name": f"KBP {format_role(role)} {kind}", "of": [role], "margin_voxels": voxels}
        for (role, kind), voxels in margins.items()
    }
    rules["near_targets"] = {"name": "KBP near targets", "of": targets, "margin_mm": 10}
    rules["beyond_targets"] = {"name": "KBP beyond targets", "of": ["body"], "minus": ["near_targets"]}
    return {role: rule for role, rule in rules.items() if role not in protocol["derived"]}


def _is_maximum_metric(metric: str) -> bool:
    volume = re.fullmatch(r"d([\d.]+)(cc)?_gy", metric)
    return metric == "max_gy" or bool(volume and float(volume[1]) <= 2)


def _scale_protocol(protocol: Json, dose_gy: float, fractions: int) -> Json:
    """Return a copy in which each dose that follows the prescription is scaled to `dose_gy` in `fractions`."""
    protocol = json.loads(json.dumps(protocol))
    scale = dose_gy / protocol["dose_gy"]
    fraction_scale = scale * protocol["fractions"] / fractions
    for objective in protocol["objectives"]:
        if objective["kind"] == "MeanDose":
            objective["penalty"] *= fraction_scale
            objective["penalty"] *= scale if objective["predicted"] else 1
        elif not (objective["predicted"] and objective["volume_pct"]):
            objective["dose_gy"] *= scale
            objective["margin_gy"] *= scale
    scaled_values = [(protocol, "limit_margin_gy")]
    scaled_values += [(term, "threshold_gy") for term in protocol["terms"].values()]
    scaled_values += [(limit, key) for limit in protocol["limits"] for key in ("min_gy", "max_gy")]
    bounds = ("at_least", "at_most", "below", "minor")
    scaled_values += [(goal, key) for goal in protocol["goals"] if goal["scale"] for key in bounds]
    for entry, key in scaled_values:
        if entry[key]:
            entry[key] = np.multiply(entry[key], scale).round(6).tolist()
    return protocol
