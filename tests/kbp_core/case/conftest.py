import shutil

import pytest

from kbp_core.case.dicom import write_dicom
from tests.support.dicom_phantom import LABEL, PhantomDirectory, make_phantom


@pytest.fixture(scope="session")
def phantom_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("phantom") / "case"
    write_dicom(make_phantom(), directory, label=LABEL)
    return directory


@pytest.fixture
def files(phantom_directory, tmp_path):
    return PhantomDirectory(shutil.copytree(phantom_directory, tmp_path / "case"))
