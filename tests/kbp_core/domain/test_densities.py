"""Assigned and given densities, against the same material drawn into the CT."""

from dataclasses import replace

import numpy as np
import pytest
from pydicom import dcmread

import kbp_plugin as api
from kbp_core.domain.case import Structure
from tests.support.panel_cases import write_three_beam_protocol
from tests.support.pelvis import (
    ANATOMY,
    BODY,
    GRID,
    HU,
    build_case,
    build_setup,
    build_slab,
    compute_isocentre_dose,
    read_variables,
    write_directory,
    write_matfile,
)

ARTEFACT = build_slab("Artefact", (-62, 62), (-87.5, -47.5))
BOLUS = build_slab("Gel", (-82, 82), (-122.5, -72.5), "BOLUS")  # overlaps the body
COUCH = build_slab("Top", (-262, 262), (107.5, 137.5), "SUPPORT")  # wider than the CT
DARK_HU = np.where(ARTEFACT.shape.rasterize(GRID), -400, HU).astype(np.int16)
USER_PLN = {"radiationMode": "photons", "propDoseCalc": {"useGivenEqDensityCube": 1.0}}


def push_density(source, path, **options):
    """Return a function of (x, y) in mm that gives the pushed file's density at z = 0."""
    api.push(api.predict(source, site="prostate", **options), path)
    ct = read_variables(path)["ct"]
    k = np.abs(ct["z"]).argmin()
    return lambda x, y: ct["cube"][np.abs(ct["y"] - y).argmin(), np.abs(ct["x"] - x).argmin(), k]


def write_user_cube(path, density=1.0):
    cube = np.where(ARTEFACT.shape.rasterize(GRID), density, HU == 0).transpose(1, 2, 0)
    return write_matfile(path, build_case(hu=DARK_HU), {"cube": cube}, pln=USER_PLN), cube


@pytest.mark.parametrize("quantity", ["REL_ELEC_DENSITY", "REL_MASS_DENSITY"])
def test_an_overridden_artefact_gives_the_dose_without_it(tmp_path, quantity):
    case, expected = build_case(ARTEFACT, hu=DARK_HU), compute_isocentre_dose(build_case())
    assert compute_isocentre_dose(case) > 1.03 * expected
    directory = write_directory(tmp_path / "case", case, {"Artefact": 1}, quantity)
    assert compute_isocentre_dose(directory) == pytest.approx(expected, rel=1e-3)


def test_the_smaller_of_overlapping_overrides_decides(tmp_path):
    case = build_case(build_slab("Screw", (-12, 12), (-77, -58)), ARTEFACT)
    directory = write_directory(tmp_path / "case", case, {"Screw": 4.54, "Artefact": 0.5}, "REL_MASS_DENSITY")
    get_density = push_density(directory, tmp_path / "pushed.mat")
    titanium = 4.54 * (22 / 47.867) / (10 / 18.015)
    assert [get_density(x, -70) for x in (0, 40, 90)] == pytest.approx([titanium, 0.5, 1], rel=0.01)


@pytest.mark.parametrize("density", ["ct", "water"])
def test_bolus_gives_the_dose_of_a_thicker_body(tmp_path, density):
    from kbp_core.geometry.derive import combine_shapes

    thicker = Structure("Body", combine_shapes(BODY.shape, "union", BOLUS.shape), kind="EXTERNAL")
    hu = np.where(BOLUS.shape.rasterize(GRID), 0, HU)
    expected = compute_isocentre_dose(build_case(hu=hu, structures=(thicker, *ANATOMY[1:])))
    assert expected < 0.95 * compute_isocentre_dose(build_case())
    directory = write_directory(tmp_path / "case", build_case(BOLUS))
    assert compute_isocentre_dose(directory, density=density) == pytest.approx(expected, rel=0.003)


@pytest.mark.parametrize("density", ["ct", "water"])
def test_a_pushed_file_keeps_bolus_and_couch_when_pushed_again(tmp_path, density):
    directory = write_directory(tmp_path / "case", build_case(BOLUS, COUCH), {"Gel": 0.9, "Top": 0.3})
    for source, name in ((directory, "first.mat"), (tmp_path / "first.mat", "second.mat")):
        get_density = push_density(source, tmp_path / name, density=density)
        points_mm = ((0, -115), (0, -90), (0, 120), (250, 120), (0, 145))
        assert [get_density(*point) for point in points_mm] == pytest.approx([0.9, 1, 0.3, 0.3, 0])
        pushed = read_variables(tmp_path / name)  # matRad erases the density outside its structures
        indices = np.concatenate([row[3] for row in pushed["cst"]]).astype(int) - 1
        assert not np.delete(pushed["ct"]["cube"].ravel(order="F"), indices).any()


def test_a_support_without_a_density_has_that_of_the_ct(tmp_path):
    case = build_case(COUCH, hu=np.where(COUCH.shape.rasterize(GRID), 100, HU))
    get_density = push_density(write_directory(tmp_path / "case", case), tmp_path / "pushed.mat")
    assert get_density(0, 120) == pytest.approx(1.095)


def test_nominal_densities_on_every_roi_do_not_replace_the_ct(tmp_path):
    densities = {structure.name: 0.5 for structure in ANATOMY} | {"Artefact": 1}
    directory = write_directory(tmp_path / "case", build_case(ARTEFACT, hu=DARK_HU), densities)
    assert compute_isocentre_dose(directory) == pytest.approx(compute_isocentre_dose(build_case()), rel=1e-3)


def test_a_density_that_no_material_has_is_refused(tmp_path):
    with pytest.raises(api.InputError, match="density 1000 of 'Artefact'"):
        build_setup(write_directory(tmp_path / "case", build_case(ARTEFACT), {"Artefact": 1000}))


def test_a_given_cube_is_used_and_kept(tmp_path):
    path, cube = write_user_cube(tmp_path / "case.mat")
    expected = compute_isocentre_dose(build_case())
    for name in ("first.mat", "second.mat"):
        assert compute_isocentre_dose(path) == pytest.approx(expected, rel=1e-3)
        push_density(path, path := tmp_path / name)
        np.testing.assert_array_equal(read_variables(path)["ct"]["cube"], cube)
    push_density(path, tmp_path / "water.mat", density="water")
    np.testing.assert_array_equal(read_variables(tmp_path / "water.mat")["ct"]["cube_beforeKbp"], cube)


def test_a_pushed_cube_gives_way_to_another_density_table(tmp_path):
    push_density(build_case(), tmp_path / "pushed.mat")
    setup = replace(build_setup(tmp_path / "pushed.mat"), density_table=((-1000, 0), (0, 1.2)))
    assert setup.compute_density().max() == pytest.approx(1.2)


@pytest.mark.parametrize("source", ["dicom", "matrad"])
def test_an_export_recalculates_to_the_planned_dose(tmp_path, source):
    if source == "dicom":
        case = build_case(ARTEFACT, BOLUS, COUCH)
        path = write_directory(tmp_path / "case", case, {"Artefact": 2, "Top": 0.5})
    else:
        path, _ = write_user_cube(tmp_path / "case.mat", density=3.7)  # beyond the Hounsfield table
    prediction = api.predict(path, protocol=write_three_beam_protocol(tmp_path))
    plan = api.plan(prediction, technique="segments", beamlet_mm=15, grid_mm=10)
    api.save(plan, tmp_path / "out")
    beam = dcmread(tmp_path / "out/dicom/RP.dcm").BeamSequence[0]
    assert [bolus.ReferencedROINumber for bolus in beam.get("ReferencedBolusSequence", [])] == [7] * (
        source == "dicom"
    )
    np.testing.assert_allclose(
        api.recalculate(tmp_path / "out/dicom").values, plan.solution.dose.values, atol=0.3
    )


@pytest.mark.matrad
def test_matrad_attenuates_as_the_builtin_engine_does(tmp_path):
    densities = {"Artefact": 2, "Top": 0.5}
    directory = write_directory(tmp_path / "case", build_case(ARTEFACT, BOLUS, COUCH), densities)
    with api.open_engine("matrad") as engine:
        for gantry_deg in (0, 180):
            ratios = [
                compute_isocentre_dose(directory, gantry_deg, name)
                / compute_isocentre_dose(build_case(), gantry_deg, name)
                for name in (engine, "builtin")
            ]
            assert ratios[0] == pytest.approx(ratios[1], abs=0.005)
            assert ratios[0] < 0.96


def test_a_push_refuses_a_given_cube_of_hounsfield_units(tmp_path):
    path, _ = write_user_cube(tmp_path / "case.mat", density=-400)
    with pytest.raises(api.InputError, match=r"invalid ct\.cube"):
        push_density(path, tmp_path / "pushed.mat")
    assert not (tmp_path / "pushed.mat").exists()
