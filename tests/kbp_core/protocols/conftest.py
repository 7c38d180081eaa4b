import pytest

from tests.kbp_plugin.cli.conftest import kbp
from tests.support.openkbp_cases import write_folder

__all__ = ["kbp"]


@pytest.fixture
def neck(tmp_path):
    write_folder(tmp_path / "neck")
    return tmp_path / "neck"
