"""Check every control point of RTPLAN files against a machine's limits.

    python benchmarks/export_check.py PLAN_DIRECTORY ...

The limits are those in result.json. All else comes from dicom/RP.dcm. This uses pydicom alone, and
shares no code with the planner. An interval lasts as long as its monitor units take at its Dose Rate Set.
"""

import json
import sys
from collections.abc import Iterator, Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any

from pydicom import Dataset, dcmread

Limits = Mapping[str, Any]
_RELATIVE_TOLERANCE = 1e-5  # DICOM stores rounded decimal strings


def find_limit_violations(path: Path, limits: Limits) -> list[str]:
    """Return one message for each violation of `limits` at each control point of the RTPLAN at `path`."""
    plan = dcmread(path)
    (group,) = plan.FractionGroupSequence
    metersets_mu = {
        item.ReferencedBeamNumber: float(item.BeamMeterset) for item in group.ReferencedBeamSequence
    }
    messages, segment_count = [], 0
    for beam in plan.BeamSequence:
        points = _read_control_points(beam, metersets_mu[beam.BeamNumber])
        is_arc = len({point["gantry"] for point in points}) > 1
        violations = [*_check_beam(beam, points, limits), *_check_control_points(points, limits, is_arc)]
        if is_arc:
            violations += _check_arc(points, limits)
        else:
            violations += _check_segments(points, limits)
            segment_count += sum(b["mu"] > a["mu"] for a, b in pairwise(points))
        messages += [f"beam {beam.BeamNumber}, control point {k}: {violation}" for k, violation in violations]
    return messages + [f"{segment_count} segments: max_segments"] * (segment_count > limits["max_segments"])


def _read_control_points(beam: Dataset, meterset_mu: float) -> list[dict[str, Any]]:
    """Return each control point's state. An omitted attribute keeps its previous value."""
    names = {"GantryAngle": "gantry", "GantryRotationDirection": "direction", "DoseRateSet": "rate"}
    states: list[dict[str, Any]] = []
    for point in beam.ControlPointSequence:
        state = dict(states[-1]) if states else {}
        state |= {name: point[keyword].value for keyword, name in names.items() if keyword in point}
        state["mu"] = meterset_mu * point.CumulativeMetersetWeight / beam.FinalCumulativeMetersetWeight
        for device in point.get("BeamLimitingDevicePositionSequence", ()):
            state[device.RTBeamLimitingDeviceType] = [float(mm) for mm in device.LeafJawPositions]
        states.append(state)
    return states


def _check_maximum(value: float, key: str, limits: Limits) -> list[str]:
    return [f"{value:.6g} exceeds {key}"] if value > limits[key] * (1 + _RELATIVE_TOLERANCE) else []


def _check_minimum(value: float, key: str, limits: Limits) -> list[str]:
    return [f"{value:.6g} is below {key}"] if value < limits[key] * (1 - _RELATIVE_TOLERANCE) else []


def _check_beam(beam: Dataset, points: list[dict[str, Any]], limits: Limits) -> Iterator[tuple[int, str]]:
    (mlc,) = (item for item in beam.BeamLimitingDeviceSequence if item.RTBeamLimitingDeviceType == "MLCX")
    boundaries_mm = [float(mm) for mm in mlc.LeafPositionBoundaries]
    if {len(boundaries_mm) - 1, mlc.NumberOfLeafJawPairs, *(len(p["MLCX"]) / 2 for p in points)} != {
        limits["leaf_pairs"]
    }:
        yield 0, "the number of leaf pairs differs from leaf_pairs"
    elif any(abs(a - b) > 1e-3 for a, b in zip(boundaries_mm, limits["leaf_boundaries_mm"], strict=True)):
        yield 0, "the leaves differ from leaf_boundaries_mm"
    last_weight = beam.ControlPointSequence[-1].CumulativeMetersetWeight
    if points[0]["mu"] != 0 or last_weight != beam.FinalCumulativeMetersetWeight:
        yield 0, "the meterset weights do not run from 0 to FinalCumulativeMetersetWeight"
    if len(points) != beam.NumberOfControlPoints:
        yield 0, "control points are missing"


def _check_control_points(
    points: list[dict[str, Any]], limits: Limits, is_arc: bool
) -> Iterator[tuple[int, str]]:
    pair_count = len(points[0]["MLCX"]) // 2
    for k, point in enumerate(points):
        banks = point["MLCX"][:pair_count], point["MLCX"][pair_count:]
        violations = _check_maximum(max(map(abs, point["MLCX"])), "leaf_travel_mm", limits)
        violations += _check_maximum(max(max(bank) - min(bank) for bank in banks), "leaf_span_mm", limits)
        violations += _check_maximum(point["rate"], "max_dose_rate_mu_min", limits)
        violations += _check_minimum(point["rate"], "min_dose_rate_mu_min", limits)
        for i, (left_mm, right_mm) in enumerate(zip(*banks, strict=True)):
            # Leaves may touch only if they never move while the beam is on.
            stationary = (p["MLCX"][i] == p["MLCX"][pair_count + i] == left_mm for p in points)
            if not (left_mm == right_mm and (not is_arc or all(stationary))):
                violations += _check_minimum(right_mm - left_mm, "leaf_gap_mm", limits)
        violations += [f"the {jaw} jaws cross" for jaw in ("ASYMX", "ASYMY") if point[jaw][0] > point[jaw][1]]
        for jaw, max_mm in zip(("ASYMX", "ASYMY"), limits["jaw_overtravel_mm"], strict=True):
            if max(point[jaw][0], -point[jaw][1]) > max_mm + 0.01:
                violations.append(f"a {jaw} jaw is over {max_mm} mm past the axis")
        yield from ((k, violation) for violation in violations)


def _check_arc(points: list[dict[str, Any]], limits: Limits) -> Iterator[tuple[int, str]]:
    for k, (a, b) in enumerate(pairwise(points)):
        sign = {"CW": 1, "CC": -1, "NONE": 0}[a["direction"]]
        rotation_deg, seconds = sign * (b["gantry"] - a["gantry"]) % 360, 60 * (b["mu"] - a["mu"]) / a["rate"]
        if seconds <= 0 or rotation_deg == 0:
            yield k, "the arc has no monitor units or no rotation in this interval"
            continue
        move_mm = max(abs(after - before) for before, after in zip(a["MLCX"], b["MLCX"], strict=True))
        violations = _check_maximum(rotation_deg, "control_point_deg", limits)
        violations += _check_maximum(rotation_deg / seconds, "max_gantry_speed_deg_s", limits)
        violations += _check_minimum(rotation_deg / seconds, "min_gantry_speed_deg_s", limits)
        violations += _check_maximum(move_mm / seconds, "leaf_speed_mm_s", limits)
        violations += ["the gantry reaches 180°"] * (sign * (180 - a["gantry"]) % 360 <= rotation_deg)
        yield from ((k, violation) for violation in violations)


def _check_segments(points: list[dict[str, Any]], limits: Limits) -> Iterator[tuple[int, str]]:
    for k, (a, b) in enumerate(pairwise(points)):
        if b["mu"] != a["mu"]:
            moved = any(a[device] != b[device] for device in ("MLCX", "ASYMX", "ASYMY"))
            violations = (
                _check_minimum(b["mu"] - a["mu"], "min_segment_mu", limits)
                + ["the shape moves with the beam on"] * moved
            )
            yield from ((k, violation) for violation in violations)


def main() -> None:
    paths, messages = list(map(Path, sys.argv[1:])), []
    for path in paths:
        limits = json.loads((path / "result.json").read_bytes())["delivery"]["limits"]
        messages += [f"{path}: {message}" for message in find_limit_violations(path / "dicom/RP.dcm", limits)]
    print(*messages, f"{len(paths)} plans, {len(messages)} violations", sep="\n")
    sys.exit(bool(messages))


if __name__ == "__main__":
    main()
