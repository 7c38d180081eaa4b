"""Doses and structures for which a goal must not read "passed"."""

from dataclasses import replace

import numpy as np
import pytest

import kbp_plugin as kbp
from kbp_core.domain.case import Case
from kbp_core.geometry.grid import Grid, Image
from tests.support.pelvis import ANATOMY, BODY, GRID, build_ellipsoid

Z_MM, Y_MM, X_MM = np.meshgrid(GRID.z_mm, GRID.y_mm, GRID.x_mm, indexing="ij")
RADIUS_MM = np.sqrt(X_MM**2 + Y_MM**2 + Z_MM**2)


def create_dose(dose_gy, radius_mm=38):
    return Image(GRID, np.float32(dose_gy) * (radius_mm > RADIUS_MM))


def create_thorax(*extra, right_lung="Lung_R"):
    structures = (
        BODY,
        build_ellipsoid("PTV", (0, 0, 0), (18, 18, 18), "PTV"),
        build_ellipsoid("Heart", (30, -60, 0), (25, 25, 25)),
        build_ellipsoid("Lung_L", (90, 0, 0), (45, 45, 45)),
        build_ellipsoid(right_lung, (-30, 0, 0), (45, 45, 45)),
    )
    return Case((*structures, *extra), dose=create_dose(58))


def write_goals(directory, *rows):
    path = directory / "goals.csv"
    path.write_text("\n".join(["structure,metric,goal,points", *rows]))
    return path


def test_a_dose_without_a_fraction_count_is_refused():
    with pytest.raises(kbp.InputError, match="does not state its fraction count"):
        kbp.score(create_thorax())


def test_a_dose_in_other_units_is_refused_although_it_fits():
    case = Case(ANATOMY, dose=create_dose(80), dose_doubt="The dose's units are 'RELATIVE', not Gy.")
    with pytest.raises(kbp.InputError, match="RELATIVE"):
        kbp.score(case, prescription="78/39")


def test_one_lung_does_not_stand_for_both():
    with pytest.raises(kbp.InputError, match="only one lung"):
        kbp.score(create_thorax(right_lung="Lung_Ipsi"), site="lung", prescription="50/5")


def test_the_great_vessels_are_more_than_the_aorta():
    aorta = build_ellipsoid("aorta", (40, 70, 0), (12, 12, 30))
    vena_cava = build_ellipsoid("superior_vena_cava", (25, -15, 0), (9, 9, 20))
    result = kbp.score(create_thorax(aorta, vena_cava), prescription="50/5")
    (goal,) = (g for g in result.scorecard.goals if (g.role, g.metric) == ("great_vessels", "max_gy"))
    assert (goal.status, goal.value) == ("failed", pytest.approx(58, abs=0.1))


def test_a_limit_does_not_pass_on_the_part_inside_a_short_dose_grid(tmp_path):
    dose, is_kept = create_dose(78, 60), GRID.z_mm < 36
    short_dose = Image(Grid(GRID.x_mm, GRID.y_mm, GRID.z_mm[is_kept]), dose.values[is_kept])
    case = Case((*ANATOMY, build_ellipsoid("Bowel", (0, 0, 50), (20, 20, 18))), dose=dose)
    goals = write_goals(tmp_path, "Bowel,V50Gy[cc],<=10,1")
    statuses = [
        kbp.score(replace(case, dose=image), goals=goals, prescription="78/39").scorecard.goals[0].status
        for image in (dose, short_dose)
    ]
    assert statuses == ["failed", "not evaluated"]


def test_a_relative_goal_needs_its_targets_dose(tmp_path):
    case = Case((*ANATOMY, build_ellipsoid("PTV_56", (70, 0, 0), (20, 20, 20))), dose=create_dose(78))
    goals = write_goals(tmp_path, "PTV,D95%[%],>=100,1", "PTV_56,D95%[%],>=100,1")
    with pytest.raises(kbp.InputError, match="line 3: the goal is relative to the dose of 'PTV_56'"):
        kbp.load(case, goals=goals, prescription="78/39", targets={"PTV": 78})
    assert kbp.load(case, goals=goals, prescription="78/39", targets={"PTV": 78, "PTV_56": 56}).goals


def test_a_goal_that_cannot_fail_costs_no_points(tmp_path):
    goals = write_goals(tmp_path, "PTV,D95%[Gy],>=74,10", "Rectum,Max[Gy],<=140,10")
    scorecard = kbp.score(Case(ANATOMY, dose=create_dose(78)), goals=goals, prescription="78/39").scorecard
    assert (scorecard.goals[1].status, scorecard.score) == ("not evaluated", {"points": 20, "max_points": 20})
