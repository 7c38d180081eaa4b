import json
from dataclasses import replace

import pytest

from kbp_core.case.dicom import write_dicom
from kbp_core.case.matfile import write_case
from kbp_core.domain.case import PastPlan, Structure
from kbp_core.simulate.pelvis import create_pelvis_case
from kbp_plugin.cli import main


@pytest.fixture(scope="session")
def cohort(tmp_path_factory):
    directory, case = tmp_path_factory.mktemp("cohort"), create_pelvis_case(0, pixel_mm=6, slice_mm=6)
    write_case(directory / "plain.mat", case)
    # The library has no protocol for this course, so the prescription is in doubt.
    write_case(directory / "hypo.mat", replace(case, plan=PastPlan(19, 57, (0, 90))))
    write_dicom(replace(case, ct=None), directory / "contours", label="contours")
    (directory / "corrupt.mat").write_bytes((directory / "plain.mat").read_bytes()[:5000])
    return directory


@pytest.fixture(scope="session")
def write_renamed_case():
    """Return a function that writes a case with renamed structures."""

    def write_file(path, **names):
        case = create_pelvis_case(0, pixel_mm=6, slice_mm=6)
        structures = tuple(
            Structure(names.get(s.name, s.name), s.shape, kind=s.kind) for s in case.structures
        )
        write_case(path, replace(case, structures=structures))

    return write_file


@pytest.fixture
def run_json_command(capsys):
    """Return a function that runs a command with --json, and returns its exit code and document or error."""

    def run_command(*arguments):
        with pytest.raises(SystemExit) as exit_info:
            main([*map(str, arguments), "--json"])
        out, err = capsys.readouterr()
        return exit_info.value.code, json.loads(out) if out else err

    return run_command
