"""The HTML report of a plan."""

import re
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
import shapely
from contourpy import contour_generator
from matplotlib import font_manager
from PIL import ImageFont

import kbp_plugin as api
from kbp_core.domain.case import PastPlan, Structure
from kbp_core.evaluation.scorecard import StructureDose
from kbp_core.geometry.grid import Image
from kbp_plugin.reports.dvh_figures import plot_dvhs
from kbp_plugin.reports.figure_style import get_dvh_colours, get_other_colours
from kbp_plugin.reports.page import format_message
from kbp_plugin.reports.plan import render_plan_report
from kbp_plugin.reports.plane_figures import plot_dose_planes, smooth_mask
from tests.support.panel_cases import COARSE, write_small_prostate


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    path = write_small_prostate(tmp_path_factory.mktemp("report") / "Case 7.mat", spacing_mm=8)
    return api.plan(api.predict(path, protocol="prostate-paper"), beamlet_mm=20, grid_mm=8)


def replace_case_dose(plan, factor, fractions=39):
    dose = Image(plan.solution.dose.grid, factor * plan.solution.dose.values)
    case = replace(plan.patient.case, dose=dose, plan=PastPlan(fractions=fractions))
    return replace(plan, patient=replace(plan.patient, case=case))


def test_the_cases_own_dose_stands_beside_the_plan(plan):
    html = render_plan_report(replace_case_dose(plan, 0.98))
    mean_gy = plan.scorecard.metrics["rectum"]["mean_gy"]
    assert f"{mean_gy:.1f} ({0.98 * mean_gy:.1f})" in html and "Case&#39;s dose" in html


@pytest.mark.parametrize(
    ("factor", "fractions", "expected"),
    [(0.5, 39, "does not fit 78 Gy / 39"), (1, 20, "is for 20 fractions")],
)
def test_a_dose_of_another_prescription_is_not_judged(plan, factor, fractions, expected):
    html = render_plan_report(replace_case_dose(plan, factor, fractions))
    assert expected in html and "Case&#39;s dose" not in html


def parse_points(path):
    return np.array(re.findall(r"-?[\d.]+", path.get("d")), float).reshape(-1, 2)


def test_a_curve_read_against_the_tick_labels_gives_the_scorecards_values(plan):
    axes = ElementTree.fromstring(plot_dvhs(plan)).find("g")
    ticks = [text for text in axes.findall("text") if text.text.isdecimal()]
    x_ticks, y_ticks = (
        np.array([(text.get(axis), text.text) for text in ticks if text.get("text-anchor") == anchor], float)
        for axis, anchor in (("x", "middle"), ("y", "end"))
    )
    (curve,) = [path for path in axes.findall("path[@class='solid']") if path.findtext("title") == "Rectum"]
    x, y = parse_points(curve).T
    dose_gy, volume_pct = np.polyval(np.polyfit(*x_ticks.T, 1), x), np.polyval(np.polyfit(*y_ticks.T, 1), y)
    expected = plan.scorecard.metrics["rectum"]
    assert dose_gy[-1] == pytest.approx(expected["max_gy"], abs=0.05)
    assert np.trapezoid(volume_pct, dose_gy) / 100 == pytest.approx(expected["mean_gy"], abs=0.05)


def test_isodoses_and_contours_share_the_planes_coordinates(plan):
    centre_mm, grid = plan.patient.get_shape("ptv").centre_mm, plan.solution.dose.grid
    offsets_mm = grid.get_points_mm(np.arange(np.prod(grid.shape))) - centre_mm - [10, 20, 5]
    cone_gy = np.maximum(78 * (1.3 - np.linalg.norm(offsets_mm, axis=1) / 50), 0)  # 30 % at 50 mm
    solution = replace(plan.solution, dose=Image(grid, cone_gy.reshape(grid.shape)))
    svg = ElementTree.fromstring(plot_dose_planes(replace(plan, solution=solution), centre_mm))
    axial, coronal, sagittal = svg.findall(".//g[@class='plane']")
    isodose = parse_points(axial.find("g/path[@fill]"))
    ptv = parse_points(axial.find(f"g/path[@stroke='{get_dvh_colours(plan)['ptv']}']"))
    assert np.ptp(isodose, axis=0) == pytest.approx([99.5, 99.5], abs=1)
    isodose_centre, ptv_centre = ((points.min(axis=0) + points.max(axis=0)) / 2 for points in (isodose, ptv))
    assert isodose_centre - ptv_centre == pytest.approx([10, 20], abs=3)
    # Posterior is down in the axial plane, and superior up in the others.
    assert ["scale(1 -1)" in g.get("transform") for g in (axial, coronal, sagittal)] == [False, True, True]


def test_smoothing_removes_voxel_steps_and_keeps_thin_structures():
    y_mm, x_mm = np.mgrid[-40:40, -40:40] + 0.5
    stepped = np.hypot(x_mm // 4 * 4 + 2, y_mm // 4 * 4 + 2) < 25
    (line,) = contour_generator(x_mm, y_mm, smooth_mask(stepped, np.array([4, 4]))).lines(0.5)
    assert np.hypot(*line.T) == pytest.approx(25, abs=1)
    thin = np.abs(y_mm) < 1
    assert np.array_equal(smooth_mask(thin, np.array([4, 4])) > 0.5, thin)


def test_a_plan_without_a_prediction_omits_only_the_models_tables(plan):
    with_model, without_model = render_plan_report(plan), render_plan_report(replace(plan, prediction=None))
    for title in ("Prediction", "Features"):
        assert f"<h2>{title}</h2>" in with_model and f"<h2>{title}</h2>" not in without_model
    for title in ("Goals", "Structures", "matRad objectives", "Dose-volume histograms"):
        assert f"<h2>{title}</h2>" in without_model
    assert "<h1>Case 7 · Prostate IMRT" in with_model
    assert with_model.index("<h2>Model details</h2>") < with_model.index("The paper names no units")
    assert "78 Gy / 39" in without_model and plan.prediction.model.name not in without_model


def test_quoted_parameters_are_escaped_code():
    html = format_message('Use `mapping={"ptv": "<b>"}`.')
    assert html == "Use <code>mapping={&#34;ptv&#34;: &#34;&lt;b&gt;&#34;}</code>."


def test_a_structure_without_a_role_is_reported_under_its_own_name(tmp_path):
    name = "_Liver $\\frac{$ <b>"
    path = write_small_prostate(tmp_path / "case.mat", names={"Femur_Head_L": name})
    plan = api.plan(api.predict(path, prescription="60/20"), **COARSE)
    legend = ElementTree.fromstring(plot_dvhs(plan)).findall(".//text[@class='legend']")
    assert name in [text.text for text in legend]
    html = render_plan_report(plan)
    assert "<td>_Liver $\\frac{$ &lt;b&gt;</td>" in html
    assert "Priority" in html and "pencil-beam dose" in html
    assert "V40 (%)" in html and "V70 (%)" not in html


def add_other_structures(plan, names):
    """Return `plan` with a copy of its rectum, without a role, for each of `names`."""
    rectum, dvh = plan.patient.structures["rectum"], plan.scorecard.dvhs["rectum"]
    structures = [Structure(name, rectum.shape) for name in names]
    entries = tuple(StructureDose(structure, dvh, {}) for structure in structures)
    case = replace(plan.patient.case, structures=(*plan.patient.case.structures, *structures))
    scorecard = replace(plan.scorecard, score_other_structures=lambda: entries)
    return replace(plan, patient=replace(plan.patient, case=case), scorecard=scorecard)


@pytest.mark.parametrize("structure_count", [1, 15, 90])
def test_long_legend_labels_neither_overlap_nor_leave_the_figure(plan, structure_count):
    names = [f"BRACHIAL_PLEXUS_RIGHT_PRV_{index:02}" for index in range(structure_count)]
    svg = ElementTree.fromstring(plot_dvhs(add_other_structures(plan, names)))
    font = ImageFont.truetype(font_manager.findfont("DejaVu Sans"), 13)  # the widest common system font
    boxes = []
    for entry in svg.findall("g/text[@class='legend']/.."):
        x, y = map(float, re.findall(r"[\d.]+", entry.get("transform")))
        boxes.append(shapely.box(x, y - 8, x + 28 + font.getlength(entry.findtext("text")), y + 8))
    union = shapely.union_all(boxes)
    assert len(boxes) == len(get_dvh_colours(plan)) + structure_count
    assert union.area == pytest.approx(sum(box.area for box in boxes))
    assert shapely.box(*map(float, svg.get("viewBox").split())).contains(union)


def test_structures_without_a_role_are_drawn_under_the_others(plan):
    plan = add_other_structures(plan, ["Sigmoid"])
    (other_colour,), ptv_colour = get_other_colours(plan).values(), get_dvh_colours(plan)["ptv"]
    for svg in (plot_dvhs(plan), plot_dose_planes(plan, plan.patient.get_shape("rectum").centre_mm)):
        assert svg.index(f'stroke="{other_colour}"') < svg.index(f'stroke="{ptv_colour}"')
