"""Opens results of releases up to 0.2.0, which hold only the digests of their model and protocol.

`protocols/released.json` has the protocols bundled then. Of a bundled model, the result itself holds enough.
The constants here are those of that release, and never change.
"""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from kbp_core.diagnostics import Diagnostic
from kbp_core.hashing import hash_file, hash_json
from kbp_core.learn.model_file import read_model, split_order_suffix
from kbp_plugin.results.provenance import parse_user_file
from kbp_plugin.review.migration.protocol import (
    Json,
    build_helper_rules,
    find_inherited_keys,
    load_bundled_protocols,
    resolve_protocol,
)

_BUNDLED_MODELS = ("boutilier2015", "head-neck-openkbp", "lung-sim", "prostate-sim")
_NO_SKILL_NOTES = (
    "No model beat the cohort's average in cross-validation, so every patient gets that average.",
    "In cross-validation, the model's weights did not clearly beat the past plans' average weights.",
    "In cross-validation, this model did not clearly beat the cohort's average.",
)
_OTHER_ORDER_NOTE = "The model was cross-validated in the other order, so these weights have no intervals."


def is_legacy_result(content: Mapping[str, Any]) -> bool:
    return "protocol" not in content["source"]


def find_changed_files(content: Mapping[str, Any]) -> list[str]:
    """Return "model" and "protocol" if they no longer have the result's digests."""
    source = content["source"]
    try:
        protocol = _read_named_protocol(content)
    except (ValueError, LookupError, TypeError, ZeroDivisionError):  # 0.2.0 could not have read it
        return ["protocol"]
    changed = []
    if path := _find_model_file(content, protocol):
        digests = _compute_model_digests(path, hash_file(path)) if path.is_file() else ()
        if source["model_sha256"] not in digests:
            changed.append("model")
    if (
        protocol
        and hash_json(protocol | {"model": Path(protocol["model"]).name}) != source["protocol_sha256"]
    ):
        changed.append("protocol")
    return changed


def migrate_source(content: Mapping[str, Any]) -> Json:
    """Return the result's `source` with the keys that later releases store. No file may have changed."""
    source, protocol = content["source"], _read_named_protocol(content)
    user_files, aim_low = (
        {},
        [name for name in content.get("intervals", ()) if name.endswith(("_gy", "_pct"))],
    )
    if path := _find_model_file(content, protocol):
        model, user_files["model"] = read_model(path), {"path": str(path)}
        aim_low = [name for name, target in model.targets.items() if target.aim_low]
        if model.protocol and model.name not in _BUNDLED_MODELS and not source["options"].get("protocol"):
            protocol = resolve_protocol(model.protocol)
    assert protocol  # a site without a bundled protocol had the user's or the model's
    # The warnings are the review reasons, the prediction's notes, and then the plan's.
    notes = content.get("warnings", [])[len(content["review_reasons"]) :]
    has_plan = "goals" in content
    plan_note_count = ("delivery" in content) + (has_plan and protocol["normalize_pct"] is not None)
    review_reasons = [] if has_plan else content["review_reasons"]  # a plan's are shown with the plan
    diagnostics = _create_diagnostics(review_reasons, notes[: len(notes) - plan_note_count])
    return {
        **source,
        "protocol": protocol | {"inherited": find_inherited_keys(protocol)},
        "helper_rules": build_helper_rules(protocol),
        "aim_low": aim_low,
        "user_files": user_files,
        "diagnostics": [diagnostic.as_json() for diagnostic in diagnostics],
    }


def migrate_diagnostics(content: Mapping[str, Any]) -> tuple[Diagnostic, ...]:
    """Return the result's review reasons and notes as diagnostics. Their own codes are unknown."""
    review_reasons = content["review_reasons"]
    notes = [message for message in content.get("warnings", []) if message not in review_reasons]
    return _create_diagnostics(review_reasons, notes)


def _create_diagnostics(review_reasons: Sequence[str], notes: Sequence[str]) -> tuple[Diagnostic, ...]:
    return (
        *(Diagnostic("legacy_review_reason", "review", message) for message in review_reasons),
        *(Diagnostic("legacy_note", "note", message) for message in notes),
    )


def has_other_fractionation(content: Mapping[str, Any]) -> bool:
    """Return whether a plan's goals may be another fractionation's, which release 0.2.0 judged regardless."""
    bundled = load_bundled_protocols().get(content["site"])
    return bool(
        bundled and "goals" in content and bundled["fractions"] != content["prescription"]["fractions"]
    )


def compute_result_sha256(content: Mapping[str, Any], values: Mapping[str, float]) -> str:
    """Return the `result_sha256` that release 0.2.0 recorded, which leaves out the plan."""
    settings = [content["source"].get("resolution"), content["source"]["options"].get("density")]
    keys = ("prescription", "roles", "objectives", "review_reasons")
    return hash_json([values, settings, *(content[key] for key in keys)])


def _read_named_protocol(content: Mapping[str, Any]) -> Json | None:
    """Return the protocol that `protocol_sha256` is of, or None if it is part of the model."""
    if not (path := content["source"]["options"].get("protocol")):
        return load_bundled_protocols().get(content["site"])
    protocol = resolve_protocol(parse_user_file("protocol", Path(path)))
    if (model_path := Path(path).parent / protocol["model"]).is_file():
        protocol["model"] = str(model_path.resolve())
    return protocol


def _find_model_file(content: Mapping[str, Any], protocol: Json | None) -> Path | None:
    name = split_order_suffix(content["source"]["options"].get("model") or (protocol or {})["model"])[0]
    return None if name in _BUNDLED_MODELS else Path(name)


@lru_cache(maxsize=8)
def _compute_model_digests(path: Path, content_sha256: str) -> tuple[str, str]:
    """Return the model's digest in its own order and in the other. `content_sha256` is the cache key."""
    model = read_model(path).model_dump(mode="json")
    notes = [*(note for note in model["notes"] if note not in _NO_SKILL_NOTES), _OTHER_ORDER_NOTE]
    reordered = model | {"targets": {}, "validation": {}, "notes": notes}
    if not reordered.pop("reversed", False):
        reordered["reversed"] = True
    return hash_json(model), hash_json(reordered)
