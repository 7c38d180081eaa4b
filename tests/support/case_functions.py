"""Case functions and an engine factory that workers can import."""

import sys
from types import SimpleNamespace


def create_engine(path, algorithm):
    return SimpleNamespace(name=f"engine at {path.name}")


def describe_case(patient, engine, arguments):
    return {
        "arguments": arguments,
        "engine": engine.name,
        "fractions": patient.prescription.fractions,
        "grid_mm": patient.protocol.solver.grid_mm,
        "in_water": patient.in_water,
        "imports_plugin": "kbp_plugin" in sys.modules,
    }
