"""The bundled protocols, as JSON."""

from typing import Any

from kbp_core.evaluation.goals import ClinicalGoal
from kbp_core.protocols.loader import list_bundled_protocols, load_bundled_protocol, load_sources
from kbp_core.protocols.schema import Protocol


def protocols(name: str | None = None) -> dict[str, Any]:
    """List the bundled protocols, or describe one with its goals and their sources.

    Parameters
    ----------
    name
        A bundled protocol's name, such as "prostate-60-20".

    Returns
    -------
    dict[str, Any]
        What `kbp protocols --json` prints. Without `name`, the key `protocols` lists each one's `name`, `site`,
        `title`, `prescription`, `target_doses_gy` and `model`. With it, there are those keys, and `roles`,
        `goals` and `sources`.

    Raises
    ------
    InputError
        If there is no such protocol.

    Examples
    --------
    >>> protocols("lung-54-3")["prescription"]
    {'dose_gy': 54.0, 'fractions': 3}
    """
    if name is None:
        return {
            "protocols": [_summarize_protocol(load_bundled_protocol(n)) for n in list_bundled_protocols()]
        }
    protocol = load_bundled_protocol(name)
    source_names = dict.fromkeys(goal.source for goal in protocol.goals)
    return {
        **_summarize_protocol(protocol),
        "roles": {
            "required": list(protocol.structures.required),
            "optional": [*protocol.structures.optional, *protocol.structures.if_drawn],
        },
        "goals": [_serialize_goal(goal) for goal in protocol.goals],
        "sources": [{"name": source, **load_sources()[source]} for source in source_names],
    }


def _summarize_protocol(protocol: Protocol) -> dict[str, Any]:
    return {
        "name": protocol.id,
        "site": protocol.site,
        "title": protocol.title,
        "prescription": protocol.prescription.as_json(),
        "target_doses_gy": dict(protocol.prescription.target_doses_gy),
        "model": protocol.model,
    }


def _serialize_goal(goal: ClinicalGoal) -> dict[str, Any]:
    """Serialise `goal`. With `target_cc`, each limit is a list with one value for each of those volumes."""
    bounds = {key: list(b) if isinstance(b, tuple) else b for key, b in goal.bounds.items()}
    minor_limit = bounds.pop("minor", None)
    (limit,) = bounds.values()
    return {
        "role": goal.role,
        "metric": goal.metric,
        "relation": goal.relation,
        "limit": limit,
        "minor_limit": minor_limit,
        "target_cc": list(goal.target_cc),
        "optimal": goal.optimal,
        "priority": goal.priority,
        "source": goal.source,
        "source_kind": goal.source_kind,
    }
