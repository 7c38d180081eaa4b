import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydicom import dcmread
from pydicom.uid import ExplicitVRLittleEndian

from kbp_core.case.dicom import rings, slabs, write_dicom
from kbp_core.case.dicom.study import create_dataset
from kbp_core.domain.case import Structure
from kbp_core.errors import InputError
from kbp_core.geometry.shape import Shape
from kbp_core.protocols.matching import match_roles
from tests.support.dicom_phantom import (
    GRID,
    PhantomDirectory,
    assert_is_phantom,
    get_codes,
    get_messages,
    get_shape,
    make_contour,
    make_phantom,
    make_prism,
    make_rectangle,
)

Z = GRID.z_mm
PTV = make_rectangle(10, 30, -20, -10)
OUTER, HOLE = make_rectangle(0, 20, 0, 20), make_rectangle(5, 15, 5, 15)
KEYHOLE = np.array([[0, 0], [20, 0], [20, 20], [0, 20], [0, 0], [5, 5], [5, 15], [15, 15], [15, 5], [5, 5]])
CONTEXTS = ["ct", "others", "alone"]


def read_with_ptv_contours(files, contours, context):
    """Read the case with these PTV contours and, by `context`, the CT, only the other structures, or neither."""
    files.set_ptv_contours(contours, ptv_only=context == "alone")
    return files.read() if context == "ct" else files.read("RS.dcm")


@pytest.mark.parametrize(
    ("outlines", "kind", "area_mm2"),
    [
        ([OUTER, HOLE], "CLOSED_PLANAR", 300),
        ([HOLE[::-1], OUTER], "CLOSED_PLANAR", 300),
        ([OUTER, HOLE, make_rectangle(8, 10, 8, 10)], "CLOSED_PLANAR", 304),
        ([KEYHOLE], "CLOSED_PLANAR", 300),
        ([KEYHOLE, make_rectangle(8, 10, 8, 10)], "CLOSED_PLANAR", 304),
        ([OUTER, OUTER + 30], "CLOSED_PLANAR", 800),
        ([OUTER, make_rectangle(20, 30, 0, 20)], "CLOSED_PLANAR", 600),
        ([OUTER, HOLE], "CLOSEDPLANAR_XOR", 300),
        ([OUTER, make_rectangle(10, 30, 0, 20)], "CLOSEDPLANAR_XOR", 400),
        ([OUTER, make_rectangle(10, 30, 0, 20)], "CLOSED_PLANAR", 600),
        ([OUTER, make_rectangle(10, 30, 0, 20), make_rectangle(12, 18, 5, 15)], "CLOSED_PLANAR", 540),
        ([KEYHOLE, make_rectangle(18, 30, 0, 20)], "CLOSED_PLANAR", 500),
        ([OUTER, OUTER], "CLOSED_PLANAR", 400),
        ([OUTER, HOLE, np.roll(OUTER, 1, axis=0)[::-1], HOLE[[0, 1, 2, 3, 0]]], "CLOSED_PLANAR", 300),
        ([OUTER, OUTER + 0.002], "CLOSED_PLANAR", 400),
        ([OUTER, make_rectangle(0.2, 19.8, 0.2, 19.8)], "CLOSED_PLANAR", 400 - 19.6**2),
    ],
)
def test_rings_on_a_slice(files, outlines, kind, area_mm2):
    files.set_ptv_contours([make_contour(ring, z, kind) for z in Z[4:6] for ring in outlines])
    assert get_shape(files.read("RS.dcm")).area_mm2 == pytest.approx([area_mm2] * 2, rel=0.005, abs=2)


@given(st.lists(st.tuples(*[st.integers(0, 12)] * 2), min_size=2, max_size=4, unique=True))
def test_equal_squares_cover_their_union(corners):
    covered = np.zeros((17, 17), bool)
    for x, y in corners:
        covered[y : y + 4, x : x + 4] = True
    plane = rings.normalize_rings([make_rectangle(x, x + 4, y, y + 4) for x, y in corners], xor=False)
    assert Shape.from_slices(Z[:2], [plane, []]).area_mm2[0] == pytest.approx(covered.sum(), rel=0.02)


@pytest.mark.parametrize("context", CONTEXTS)
@pytest.mark.parametrize(
    "offsets_mm", [[0] * 5, [0.04, -0.05, 0.01, 0, -0.02], [0.2, -0.2, 0.1, -0.1, 0.2], [0.6] * 5]
)
def test_shuffled_contours_with_small_z_offsets(files, context, offsets_mm):
    z_mm = (Z[4:9] + offsets_mm)[[3, 0, 4, 1, 2]]
    holes = [
        make_contour(make_rectangle(15, 25, -17, -12), z - dz / 2)
        for z, dz in zip(z_mm, offsets_mm, strict=True)
    ]
    ptv = get_shape(read_with_ptv_contours(files, [make_contour(PTV, z) for z in z_mm] + holes, context))
    assert ptv.volume_cc == pytest.approx(2.25, rel=0.005 if context == "ct" else 0.03)
    np.testing.assert_array_equal(ptv.top_mm[:-1], ptv.bottom_mm[1:])
    assert len(ptv.z_mm) == 5


@pytest.mark.parametrize("context", CONTEXTS)
@pytest.mark.parametrize(
    "slices", [[1, 2, 3, 5, 6, 7], [1, 2, 3, 8, 9], [0, 1, 2, 10], [1, 2, 3, 5, 6, 8, 9, 10]]
)
def test_gaps_are_preserved(files, context, slices):
    case = read_with_ptv_contours(files, [make_contour(PTV, Z[k]) for k in slices], context)
    np.testing.assert_allclose(get_shape(case).bottom_mm, Z[slices] - 1.5)
    np.testing.assert_allclose(get_shape(case).top_mm, Z[slices] + 1.5)
    assert "'PTV'" in get_messages(case)["structure_has_gaps"]


@pytest.mark.parametrize("context", ["ct", "others"])
@pytest.mark.parametrize("slices", [[1, 3, 5, 7, 9], [1, 4, 7], [1, 3, 5, 7, 8], [0, 1, 2, 3, 4, 6, 8, 10]])
def test_regularly_skipped_slices_are_filled(files, context, slices):
    case = read_with_ptv_contours(files, [make_contour(PTV, Z[k]) for k in slices], context)
    assert get_shape(case).volume_cc == pytest.approx(0.6 * (slices[-1] - slices[0] + 1))
    assert "'PTV'" in get_messages(case)["skipped_slices_filled"]


@pytest.mark.parametrize("context", ["ct", "others"])
@pytest.mark.parametrize("slices", [[5], [2, 8]])
def test_isolated_contours_are_one_slice_thick(files, context, slices):
    case = read_with_ptv_contours(files, [make_contour(PTV, Z[k]) for k in slices], context)
    assert get_shape(case).volume_cc == pytest.approx(0.6 * len(slices))


def test_single_plane_without_ct_is_rejected(files):
    with pytest.raises(InputError, match=r"RS\.dcm.*thickness is unknown"):
        read_with_ptv_contours(files, [make_contour(PTV, 2.0)], "alone")


@pytest.mark.parametrize(
    "steps_mm",
    [[5, 5, 5, 1, 1, 1, 1, 1, 5, 5], [2, 2, 2, 2, 2, 6, 2, 2, 2, 2], [1, 3, 2, 4, 1, 5, 2, 3, 1, 4]],
)
def test_uneven_slices_keep_their_true_positions(tmp_path, steps_mm):
    z_mm = np.cumsum([0.0, *steps_mm])
    write_dicom(make_phantom(z_mm), tmp_path / "case", label="uneven")
    files = PhantomDirectory(tmp_path / "case")
    np.testing.assert_allclose(files.read().ct.grid.z_mm, z_mm)
    for case in (files.read(), files.read("RS.dcm")):
        np.testing.assert_allclose(get_shape(case).bottom_mm, (z_mm[3:8] + z_mm[4:9]) / 2)
        np.testing.assert_allclose(get_shape(case).top_mm, (z_mm[4:9] + z_mm[5:10]) / 2)


@given(st.lists(st.sampled_from([1.0, 1.25, 2.0, 2.5, 3.0, 5.0]), min_size=3, max_size=30), st.data())
def test_slabs_are_the_same_from_a_body_as_from_the_ct(steps_mm, data):
    z_mm = np.cumsum(steps_mm)
    contour_z_mm = z_mm[sorted(data.draw(st.sets(st.integers(0, len(z_mm) - 1), min_size=1)))]
    with_ct, without_ct = (
        slabs.compute_slabs(contour_z_mm, s) for s in (z_mm, slabs.infer_slices([z_mm, contour_z_mm], z_mm))
    )
    np.testing.assert_allclose([with_ct.bottom_mm, with_ct.top_mm], [without_ct.bottom_mm, without_ct.top_mm])
    assert (with_ct.bottom_mm < contour_z_mm).all() and (contour_z_mm < with_ct.top_mm).all()
    assert (with_ct.top_mm[:-1] <= with_ct.bottom_mm[1:]).all()


@given(st.sampled_from([1.0, 2.0, 3.0]), st.integers(0, 999))
def test_slices_are_inferred_despite_independent_z_noise(step_mm, seed):
    z_mm, rng = np.arange(40) * step_mm, np.random.default_rng(seed)
    contour_z_mm = [z + rng.uniform(-0.15, 0.15, len(z)) * step_mm for z in (z_mm, z_mm[10:20], z_mm[5:30])]
    np.testing.assert_allclose(slabs.infer_slices(contour_z_mm, z_mm), z_mm, atol=0.15 * step_mm)


def test_high_resolution_structure_does_not_affect_others(tmp_path):
    fine = Structure("Fine", make_prism(OUTER, range(7), np.arange(7) + 5.0))
    write_dicom(make_phantom(structures=(*make_phantom().structures, fine)), tmp_path / "case", label="fine")
    case = PhantomDirectory(tmp_path / "case").read()
    volumes_cc = [get_shape(case, name).volume_cc for name in ("Body", "PTV", "Rectum", "Fine")]
    assert volumes_cc == pytest.approx([257.04, 3, 6.3, 2.8])
    assert case.warnings == ()


def test_missing_ct_slices_are_reported_and_change_no_volume(files):
    files.remove("CT0009.dcm", "CT0010.dcm", "CT0001.dcm")
    case = files.read()
    assert get_shape(case).volume_cc == pytest.approx(3)
    assert get_codes(case) == ["ct_slice_spacing_uneven", "contours_off_slices"]


def test_rois_are_joined_by_number_and_those_without_volume_are_empty(files):
    def modify(dataset):
        numbers = {1: 70, 2: 0, 3: 12}
        for roi in dataset.StructureSetROISequence:
            roi.ROINumber = numbers[roi.ROINumber]
        for entry in (*dataset.ROIContourSequence, *dataset.RTROIObservationsSequence):
            entry.ReferencedROINumber = numbers[entry.ReferencedROINumber]
            for contour_item in entry.get("ContourSequence", ()):
                del contour_item.ContourImageSequence
        empty_rois = {
            "Point": [make_contour(PTV[:1], 0.7, "POINT")],
            "Two points": [make_contour(PTV[:2], 3.3)],
            "Line": [make_contour([[0, 0], [1, 1], [2, 2]], 2)],
            "Wire": [make_contour(PTV, [0, 1, 2, 3], "OPEN_NONPLANAR")],
            "Sagittal": [make_contour(PTV, [0, 9, 9, 0])],
            "No contours": [],
        }
        for n, (name, contours) in enumerate(empty_rois.items(), 20):
            dataset.StructureSetROISequence.append(create_dataset(ROINumber=n, ROIName=name))
            dataset.ROIContourSequence.append(create_dataset(ReferencedROINumber=n, ContourSequence=contours))
        dataset.StructureSetROISequence.append(create_dataset(ROINumber=99, ROIName="Never drawn"))
        dataset.ROIContourSequence[1].ContourSequence.append(make_contour(PTV[:2], Z[10]))
        dataset.ROIContourSequence.reverse()
        del dataset.ReferencedFrameOfReferenceSequence

    files.edit("RS.dcm", modify)
    case = files.read()
    assert_is_phantom(case)
    assert [(s.name, s.kind) for s in case.structures if s.shape] == [
        (s.name, s.kind) for s in make_phantom().structures
    ]
    assert len(case.structures) == 10
    assert "not on axial planes: 'Sagittal'" in get_messages(case)["structure_read_as_empty"]


def test_a_very_long_contour_stored_as_raw_bytes(files):
    angles = np.linspace(0, 2 * np.pi, 4000, endpoint=False)

    def modify(dataset):
        dataset.ROIContourSequence[1].ContourSequence = [
            make_contour(20 * np.c_[np.cos(angles), np.sin(angles)], 2)
        ]
        dataset.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian

    with pytest.warns(UserWarning, match="64 kByte"):
        files.edit("RS.dcm", modify)
    stored = dcmread(files.directory / "RS.dcm").ROIContourSequence[1].ContourSequence[0]
    assert stored.get_item("ContourData").VR == "UN"
    assert get_shape(files.read()).volume_cc == pytest.approx(np.pi * 1.2, rel=1e-3)


@pytest.mark.parametrize(
    ("charset", "name"), [("ISO_IR 100", "Côlon é"), ("ISO_IR 144", "Мочевой"), ("GB18030", "膀胱")]
)
def test_names_in_other_scripts(files, charset, name):
    files.edit(
        "RS.dcm",
        lambda d: d.StructureSetROISequence[2].update({"ROIName": name}),
        SpecificCharacterSet=charset,
    )
    assert files.read("RS.dcm").structures[2].name == name


def test_structure_set_without_other_files(files):
    case = files.read("RS.dcm")
    assert (case.ct, case.plan, case.dose, case.warnings) == (None, None, None, ())
    assert get_shape(case).volume_cc == pytest.approx(3)


@pytest.mark.parametrize(
    ("name", "kind", "expected_codes"),
    [
        ("SpinalCord", "ORGAN", ["role_unreadable"]),
        ("Boost", "PTV", ["structure_read_as_empty"]),
        ("PTV2", "", ["structure_read_as_empty"]),
        ("Clip", "MARKER", []),
    ],
)
def test_unreadable_target_or_organ_needs_review(files, name, kind, expected_codes):
    def modify(dataset):
        dataset.StructureSetROISequence[2].update({"ROIName": name, "ReferencedFrameOfReferenceUID": "1.2.3"})
        dataset.RTROIObservationsSequence[2].RTROIInterpretedType = kind

    files.edit("RS.dcm", modify)
    case = files.read()
    diagnostics = (*case.diagnostics, *match_roles(case.structures).diagnostics.values())
    assert [diagnostic.code for diagnostic in diagnostics if diagnostic.needs_review] == expected_codes


@pytest.mark.parametrize(("body_density", "expected_severity"), [(1.0, "note"), (0.8, "review")])
def test_ignored_body_density_other_than_water_needs_review(files, body_density, expected_severity):
    def modify(dataset):
        for observation, density in zip(dataset.RTROIObservationsSequence, (body_density, 1, 1), strict=True):
            observation.ROIPhysicalPropertiesSequence = [
                create_dataset(ROIPhysicalProperty="REL_ELEC_DENSITY", ROIPhysicalPropertyValue=density)
            ]

    files.edit("RS.dcm", modify)
    assert [(d.code, d.severity) for d in files.read().diagnostics] == [
        ("default_densities_ignored", expected_severity)
    ]


@pytest.mark.parametrize(
    ("name", "kind", "expected"),
    [("Bolus 5mm", "", 1), ("BOLUS", "ORGAN", 1), ("Bolus PTV", "PTV", None), ("PTV-bolus", "", None)],
)
def test_bolus_is_recognised_by_name(files, name, kind, expected):
    def modify(dataset):
        dataset.StructureSetROISequence[2].ROIName = name
        dataset.RTROIObservationsSequence[2].RTROIInterpretedType = kind

    files.edit("RS.dcm", modify)
    assert files.read().structures[2].assigned_density == expected
