"""Small inputs for the panel's and the review's tests."""

import re
from dataclasses import replace
from functools import cache
from importlib.resources import files

import numpy as np

import kbp_plugin as kbp
from kbp_core.case.matfile import write_case
from kbp_core.case.read import read_case
from kbp_core.domain.case import Structure
from kbp_core.geometry.grid import Grid
from kbp_core.geometry.shape import Shape
from kbp_core.learn.model_file import Model, write_model
from kbp_core.matio.storage import open_variables
from kbp_core.matio.values import get_fields, get_items, get_number, get_numbers, get_text, load_value

COARSE = {"beamlet_mm": 15, "grid_mm": 6}
COARSE_OPTIONS = ("--beamlet", "15", "--grid", "6")
WIDE_LEAVES = "\n[delivery]\nleaf_width_mm = 10\nleaf_pairs = 21\ncontrol_point_deg = 6\n"
SPECIAL_CHARACTER_NAME = 'Zoë\'s "cas" $n° 1'


@cache
def read_sample(site):
    return read_case(kbp.sample_case(site))


def write_small_prostate(path, *, names=None, spacing_mm=5, **changes):
    """Write the prostate sample on a coarse CT, with structures renamed by `names`."""
    case = read_sample("prostate")
    grid = Grid.from_bounds(case.ct.grid.low_mm, case.ct.grid.high_mm, spacing_mm)
    structures = tuple(
        Structure((names or {}).get(s.name, s.name), s.shape, kind=s.kind) for s in case.structures
    )
    write_case(path, replace(case, structures=structures, ct=case.ct.resample(grid), **changes))
    return path


def create_small_lung():
    """Return the lung sample on a coarse CT."""
    case = read_sample("lung")
    grid = Grid.from_bounds(case.ct.grid.low_mm, case.ct.grid.high_mm, 5)
    return replace(case, ct=case.ct.resample(grid))


def write_wide_leaf_protocol(site, directory):
    """Write the site's protocol with a coarse collimator, which is quick to plan for."""
    text = (files("kbp_core.protocols") / "library" / f"{site}.toml").read_text("utf-8")
    text = re.sub(r"(?ms)^\[delivery\].*?(?=^\[|\Z)", "", text)
    (path := directory / f"{site}.toml").write_text(text + WIDE_LEAVES, "utf-8")
    return path


def write_three_beam_protocol(directory):
    """Write a prostate protocol that is solved once, with three beams, for tests that do not judge the plan."""
    text = 'extends = "prostate-paper"\ngantry_deg = [0, 120, 240]\n'
    (path := directory / "three-beams.toml").write_text(text + WIDE_LEAVES, "utf-8")
    return path


def write_lung_model(path):
    """Write a model with known values, intervals and three similar cases."""
    doses = {"mean_gy": 4.0, "v10_pct": 11.0, "v20_pct": 4.5, "cord_max_gy": 12.0, "heart_max_gy": 15.0}
    left, right = (
        {"start_deg": start, "stop_deg": stop, **doses} for start, stop in ((-20, 160), (-160, 20))
    )
    scales = {name: {"half_widths": (0.2 * value,) * 2} for name, value in doses.items()}
    scales |= {name: {"least": -180, "half_widths": (15, 15)} for name in ("start_deg", "stop_deg")}
    cases = {f"case-{i}": (10.0 * i, *left.values()) for i in range(1, 9)}
    content = {
        "format": 1,
        "name": "lung-test",
        "site": "lung",
        "description": "For tests.",
        "predictor": {
            "kind": "side-average",
            "features": ["x_pl"],
            "targets": list(left),
            "side": "x_pl",
            "left": left,
            "right": right,
        },
        "targets": scales,
        "reference": {"features": ["v_ptv"], "targets": list(left), "cases": cases},
    }
    write_model(path, Model.validate_content(content, path))
    return path


def read_objectives(path, variable="cst"):
    """Return each objective of the table `variable` as (structure, class, penalty, parameters)."""
    with open_variables(path) as variables:
        return [
            (
                get_text(row[1]),
                get_text(objective["className"]),
                get_number(objective["penalty"]),
                np.concatenate([get_numbers(entry) for entry in get_items(objective["parameters"])]).tolist(),
            )
            for row in load_value(variables[variable])
            for objective in map(get_fields, get_items(row[5]))
        ]


def read_gantry_angles_deg(path):
    with open_variables(path) as variables:
        return get_numbers(get_fields(get_fields(variables["pln"])["propStf"])["gantryAngles"]).tolist()


def select_item(combo_box, text):
    """Select an item as a user does."""
    combo_box.setCurrentText(text)
    combo_box.activated.emit(combo_box.currentIndex())


def move_mouse(widget, position, buttons=None):
    """Send a mouse move to `widget`. The offscreen platform generates none."""
    from PyQt5.QtCore import QEvent, Qt
    from PyQt5.QtGui import QMouseEvent
    from PyQt5.QtWidgets import QApplication

    event = QMouseEvent(QEvent.MouseMove, position, Qt.NoButton, buttons or Qt.NoButton, Qt.NoModifier)
    QApplication.sendEvent(widget, event)


def write_two_target_prostate(path):
    """Write a coarse prostate case with the targets PTV_68 and PTV_56, and neither a CTV nor a plan."""
    case = read_case(write_small_prostate(path.with_name("one-target.mat"), names={"PTV": "PTV_68"}))
    structures, grid = [s for s in case.structures if s.name != "CTV"], case.ct.grid
    centre_mm = next(s for s in structures if s.name == "PTV_68").shape.centre_mm + np.array([45, 0, 30])
    points_mm = np.stack(np.meshgrid(*grid.axes_mm[::-1], indexing="ij")[::-1], axis=-1)
    nodes = Structure("PTV_56", Shape.from_field(grid, np.linalg.norm(points_mm - centre_mm, axis=-1) - 16))
    write_case(path, replace(case, structures=(*structures, nodes), plan=None))
    return path
