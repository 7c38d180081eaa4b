import csv
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kbp_core.errors import InputError
from kbp_core.runner import Entry, Runner, manifest, read_cohort

CLEAN = 'case,path,site,prescription,map\nA,a.mat,prostate,"36,25/5",ptv=PTV 1; rectum=Rect\nMüller,x/b,,,\n'


def create_files(directory, *file_names):
    for name in file_names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()


def list_case_names(*arguments, **options):
    return [entry.name for entry in read_cohort(*arguments, **options)]


def read_manifest_text(directory, text):
    (directory / "list.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_cohort(directory / "list.csv")


def test_cases_are_mat_files_and_subdirectories(tmp_path):
    create_files(
        tmp_path, "b.MAT", "a/1.dcm", "a.mat", "c.1/deep/1", "notes.txt", "._b.mat", ".git/x", "__MACOSX/x"
    )
    (tmp_path / "link").symlink_to(tmp_path / "nowhere")
    assert list_case_names(tmp_path) == ["a", "a.mat", "b", "c.1", "link"]


@pytest.mark.parametrize("out", ["out", "runs/monday"])
def test_an_output_directory_is_not_a_case(tmp_path, out):
    create_files(tmp_path, "a.mat", f"{out}/batch.log")
    assert list_case_names(tmp_path, out=tmp_path / out) == ["a"]
    with Runner(tmp_path / out):
        create_files(tmp_path / out, "cases/a/plan.mat")
    assert list_case_names(tmp_path) == list_case_names(tmp_path, out=tmp_path / out) == ["a"]


@pytest.mark.parametrize("out", [".", "a", "a/results"])
def test_results_cannot_go_among_or_into_the_cases(tmp_path, out):
    create_files(tmp_path, "a/IM0001")
    with pytest.raises(InputError, match="`out`"):
        read_cohort(tmp_path, out=tmp_path / out)


@pytest.mark.parametrize(
    ("name", "cause"), [("one", "no cases"), ("one/1.dcm", "not a cohort"), ("x", "no such")]
)
def test_an_invalid_cohort_is_rejected(tmp_path, name, cause):
    create_files(tmp_path, "one/1.dcm")
    with pytest.raises(InputError, match=cause):
        read_cohort(tmp_path / name)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", ",,\n\n,,,\n"),
        CLEAN.replace("map\n", "map,Remarks,#age\n").replace("Rect\n", "Rect,fine,71\n"),
        "Patients of 2024\n\n" + CLEAN,
        'sep=;\nCASE;Path;Site;Prescription;Map\nA;a.mat;Prostate;36,25/5;"PTV=PTV 1;rectum=Rect"\nMüller;x\\b\n',
        "map\tpath\tname\tsite\tprescription\tnote\nptv=PTV 1, rectum=Rect\t a.mat \tA\tprostate\t36,25/5\tok\n"
        "\tx/b\tMüller",
    ],
)
def test_spreadsheet_dialects_are_parsed(tmp_path, text):
    options = {"site": "prostate", "prescription": "36,25/5", "mapping": {"ptv": "PTV 1", "rectum": "Rect"}}
    assert read_manifest_text(tmp_path, text) == [
        Entry("A", (tmp_path / "a.mat",), options),
        Entry("Müller", (tmp_path / "x/b",)),
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("path,prescription\na.mat,36,25/5\n", "line 2: a cell has no heading"),
        ("path,prescripton\na.mat,60/20\n", "'prescripton' is unknown"),
        ("path,site,Site\na.mat\n", "twice"),
        ("path\na.mat\nx/a.mat\n", "line 3: 'a' is listed twice"),
        ("case,path\nA,\n", "line 2: there is no path"),
        ("path,map\na.mat,PTV_68\n", "cannot read the map"),
        ('path,note\na.mat,"open\nb.mat,x\n', "quotes"),
        ("path,map,note\na.mat,ptv=A,rectum=B\n", "runs on into the note"),
        ("a.mat\nb.mat\n", "no column is headed 'path'"),
        (CLEAN.encode("cp1252"), "CSV UTF-8"),
        (CLEAN.encode("utf-16"), "CSV UTF-8"),
        ("path\n" + "a\n" * 100_001, "limit of 100,000"),
    ],
    ids=lambda value: repr(value[:30]),
)
def test_an_unclear_manifest_is_refused(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        read_manifest_text(tmp_path, text)


def test_a_huge_manifest_is_refused_unread(tmp_path):
    with (tmp_path / "list.csv").open("wb") as file:
        file.truncate(manifest.MAX_BYTES + 1)
    with pytest.raises(InputError, match="limit"):
        read_cohort(tmp_path / "list.csv")


def test_a_row_can_map_a_role_to_no_structure(tmp_path):
    (entry,) = read_manifest_text(tmp_path, "path,map\na.mat,ctv=; ptv=P2; gtv=\n")
    assert entry.options["mapping"] == {"ctv": "", "ptv": "P2", "gtv": ""}


def test_a_rows_options_override_the_runs_role_by_role(tmp_path):
    (entry,) = read_manifest_text(tmp_path, "path,prescription,map\nct | rs.dcm,60/20,ptv=P2\n")
    task = entry.task({"site": "lung", "prescription": "78/39", "mapping": {"ptv": "P1", "heart": "H"}})
    assert task.settings == {"site": "lung", "prescription": "60/20", "mapping": {"ptv": "P2", "heart": "H"}}
    assert task.inputs == (tmp_path / "ct", tmp_path / "rs.dcm")


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.text("aé ,;\t\"'=<#", min_size=1).map(str.strip).filter(bool), st.sampled_from(",;\t"))
def test_any_name_survives_a_spreadsheets_quoting(tmp_path_factory, name, separator):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([("case", "path"), (name, "a.mat")])
    assert [entry.name for entry in read_manifest_text(tmp_path_factory.getbasetemp(), text.getvalue())] == [
        name
    ]


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    st.lists(st.sampled_from([*',;\t\n\r"|=\0. \\', "path", "case", "map", "a"]), max_size=20).map("".join)
)
def test_any_text_gives_entries_or_a_message(tmp_path_factory, text):
    try:
        entries = read_manifest_text(tmp_path_factory.getbasetemp(), "path,map\n" + text)
    except InputError as error:
        assert "list.csv" in str(error)
    else:
        assert all(entry.name and "\0" not in str(entry.paths[0]) for entry in entries)
