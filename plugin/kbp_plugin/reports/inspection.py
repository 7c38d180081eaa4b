"""The text and the table of `kbp inspect`."""

from typing import Any

from kbp_core.domain.sector import IRREGULAR
from kbp_plugin.reports.table import Table
from kbp_plugin.reports.tables import format_column_heading


def tabulate_inspection(inspection: dict[str, Any]) -> Table:
    """Tabulate the structures of a result of `kbp_plugin.inspect`."""
    names = next((list(s["dose"]) for s in inspection["structures"] if s["dose"]), [])
    rows = [
        (
            s["name"],
            s["role"] or "",
            f"{s['volume_cc']:.1f}",
            *(f"{s['dose'][n]:.1f}" if s["dose"] else "" for n in names),
        )
        for s in inspection["structures"]
    ]
    return Table("Structures", ("Name", "Role", "Volume (cc)", *map(format_column_heading, names)), rows)


def format_case_summary(result: dict[str, Any]) -> list[str]:
    """Describe the CT, the plan and the prescription in a result of `kbp_plugin.inspect`, a line each."""
    ct, plan = result["ct"], result["plan"]
    lines = ["CT: none", "Plan: none"]
    if ct:
        voxels, spacing = (
            " × ".join(map(str, ct["voxels"])),
            " × ".join(f"{mm:.3g}" for mm in ct["spacing_mm"]),
        )
        lines[0] = f"CT: {voxels} voxels of {spacing} mm, position {result['position']}"
    if plan:
        details = [
            plan["prescription_gy"] and f"{plan['prescription_gy']:.4g} Gy",
            plan["fractions"] and f"{plan['fractions']} fractions",
            plan["gantry_deg"] and "beams at " + ", ".join(f"{angle:g}°" for angle in plan["gantry_deg"]),
            plan["arc"]
            and f"{plan['technique']} from {plan['arc']['start_deg']:g}° to {plan['arc']['stop_deg']:g}°",
            *(name for name in plan["irregularities"] if name != IRREGULAR),  # as most fixed beams are
        ]
        lines[1] = "Plan: " + "; ".join(filter(None, details))
    if prescription := result["prescription"]:
        lines.append(
            f"Prescription given: {prescription['dose_gy']:g} Gy; {prescription['fractions']} fractions"
        )
    return lines
