"""The sector that a plan treats, from its static beams or its arcs. Angles are IEC 61217 degrees."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from kbp_core.domain.case import Arc

# The values of `PastPlan.irregularities`.
IRREGULAR = "irregular beam set"
THROUGH_180 = "sector through 180°"
SEPARATE_SECTORS = "separate sectors"
MIXED = "arcs mixed with static beams"
NON_COPLANAR = "non-coplanar"
HELICAL = "helical"
SEVERAL_ISOCENTRES = "several isocentres"
NOT_SUPINE = "not head-first supine"
NOT_PHOTONS = "not photons"

_MIN_FAN_BEAMS = 5
_MAX_FAN_STEP_DEG = 45.0
_MAX_CIRCLE_STEP_DEG = 30.0  # the classic five, seven or nine beams all round stand for no arc
_MAX_PAUSE_DEG = 10.0  # a modulated arc may hold the beam for a few control points


class Sector(NamedTuple):
    """The fields of `PastPlan` that follow from the gantry's angles."""

    technique: str
    arc: Arc | None
    irregularities: tuple[str, ...]


def find_static_sector(gantry_deg: Iterable[float]) -> Sector:
    """Classify static beams: evenly spaced ones are a "fan", whose sector excludes the largest gap.

    >>> find_static_sector([300, 320, 340, 0, 20, 40])
    Sector(technique='fan', arc=Arc(start_deg=300.0, stop_deg=40.0), irregularities=())
    """
    turn_deg = np.unique(np.round(np.fromiter(gantry_deg, float) - 180, 6) % 360)
    if len(turn_deg) == 0:
        return Sector("", None, ())
    # gaps_deg[k] ends at beam k, so the first is the gap across 180°, and it wins a tie.
    gaps_deg = np.diff(turn_deg, prepend=turn_deg[-1] - 360)
    first = int(np.argmax(gaps_deg >= gaps_deg.max() - 1))
    steps_deg = np.roll(gaps_deg, -first)[1:]
    if len(turn_deg) >= _MIN_FAN_BEAMS:
        step_deg = float(np.median(steps_deg))
        tolerance_deg = max(1.0, 0.1 * step_deg)
        # A span that is no multiple of the step leaves a shorter step at an end.
        even = (
            steps_deg.max() <= step_deg + tolerance_deg and steps_deg[1:-1].min() >= step_deg - tolerance_deg
        )
        is_full_circle = gaps_deg[first] <= step_deg + tolerance_deg
        if even and step_deg <= (_MAX_CIRCLE_STEP_DEG if is_full_circle else _MAX_FAN_STEP_DEG):
            return _create_sector("fan", turn_deg[first], turn_deg[first] + steps_deg.sum())
    return Sector("static", None, (IRREGULAR,))


def find_arc_sector(passes: Iterable[Arc]) -> Sector:
    """Return the sector that covers all `passes`, each given clockwise whatever its direction.

    >>> find_arc_sector([Arc(200, 20), Arc(340, 60)]).arc
    Arc(start_deg=200.0, stop_deg=60.0)
    """
    turns = sorted((round(arc.start_deg - 180, 6) % 360, arc.span_deg) for arc in passes)
    starts_deg, spans_deg = np.array(turns, float).T
    stops_deg = starts_deg + spans_deg
    wrapped_deg = stops_deg.max() - 360
    reached_deg = np.maximum.accumulate(np.r_[wrapped_deg, stops_deg[:-1]])
    gaps_deg = starts_deg - reached_deg
    # Where the gantry never passes 180°, the sector opens there, whatever wider pauses it holds.
    first = int(np.argmax(gaps_deg)) if wrapped_deg > 1e-3 else 0
    if gaps_deg[first] < 1e-3:
        return _create_sector("arc", 0, 360)
    separate = (np.delete(gaps_deg, first) > _MAX_PAUSE_DEG).any()
    return _create_sector(
        "arc", starts_deg[first], reached_deg[first] + 360, *[SEPARATE_SECTORS] * int(separate)
    )


def _create_sector(
    technique: str, start_turn_deg: float, stop_turn_deg: float, *irregularities: str
) -> Sector:
    """Create a sector from angles counted clockwise from 180°, where the gantry's travel begins."""
    start_deg, stop_deg = (
        round(float(turn + 180) % 360, 4) % 360 for turn in (start_turn_deg, stop_turn_deg)
    )
    through = (THROUGH_180,) if stop_turn_deg > 360 + 1e-3 else ()
    return Sector(technique, Arc(start_deg, stop_deg), irregularities + through)
