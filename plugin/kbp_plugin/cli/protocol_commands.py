"""`kbp protocols`."""

from typing import Annotated, Any

import typer

from kbp_core.domain.roles import format_role
from kbp_plugin.cli.options import JsonFlag
from kbp_plugin.cli.terminal import print_blocks, print_json, print_list
from kbp_plugin.reports.table import Table


def protocols(
    name: Annotated[
        str | None, typer.Argument(metavar="[NAME]", help="A bundled protocol.", show_default=False)
    ] = None,
    *,
    json: JsonFlag = False,
) -> None:
    """List the bundled protocols, or show one with its goals and their sources."""
    from kbp_plugin.api import protocols as api

    content = api.protocols(name)
    if json:
        print_json(content)
    elif name is None:
        rows = [(p["name"], p["title"], _format_course(p), p["model"]) for p in content["protocols"]]
        print_blocks(
            Table("Protocols", ("Name", "Title", "Prescription", "Model"), rows),
            "\nA case's prescription chooses among them, or `protocol` does. kbp protocols NAME shows one.",
        )
    else:
        print_blocks(
            f"{content['name']}: {content['title']}, {_format_course(content)}, model {content['model']}",
            *(f"{kind.capitalize()} roles: {', '.join(r)}" for kind, r in content["roles"].items() if r),
            _tabulate_goals(content["goals"]),
            _tabulate_volume_limits([goal for goal in content["goals"] if goal["target_cc"]]),
        )
        print_list("Sources", (f"{s['name']} ({s['kind']}): {s['citation']}" for s in content["sources"]))
        print_blocks("\nCheck a secondary value against the original before you rely on it.")


def _format_course(protocol: dict[str, Any]) -> str:
    dose_gy, fractions = protocol["prescription"]["dose_gy"], protocol["prescription"]["fractions"]
    others = [f"{format_role(r)} {gy:g} Gy" for r, gy in protocol["target_doses_gy"].items() if gy != dose_gy]
    return f"{dose_gy:g} Gy / {fractions}" + f" ({', '.join(others)})" * bool(others)


def _tabulate_goals(goals: list[dict[str, Any]]) -> Table:
    from kbp_core.evaluation.metrics import format_metric, get_metric_unit

    def format_limit(goal: dict[str, Any], limit: float) -> str:
        if goal["target_cc"]:
            return "see below"
        return f"{goal['relation']} {limit:g} {get_metric_unit(goal['metric'])}".strip()

    rows = [
        (
            format_role(goal["role"]),
            format_metric(goal["metric"]),
            format_limit(goal, goal["limit"]),
            "none" if goal["optimal"] else format_limit(goal, goal["minor_limit"] or goal["limit"]),
            str(goal["priority"]),
            f"{goal['source']} ({goal['source_kind']})",
        )
        for goal in goals
    ]
    return Table("Goals", ("Structure", "Metric", "Goal", "Mandatory", "Priority", "Source"), rows)


def _tabulate_volume_limits(goals: list[dict[str, Any]]) -> Table | None:
    """Tabulate the limits that depend on the target's volume. A bundled protocol's share their volumes."""
    from kbp_core.evaluation.metrics import format_metric

    if not goals:
        return None
    rows = [
        (f"{format_metric(goal['metric'])}, {label}", *(f"{value:g}" for value in goal[key]))
        for goal in goals
        for label, key in (("goal", "limit"), ("mandatory", "minor_limit"))
    ]
    return Table("Limits by target volume", ("PTV (cc)", *(f"{cc:g}" for cc in goals[0]["target_cc"])), rows)


COMMANDS = (protocols,)
