import pytest

from tests.support.openkbp_cases import write_openkbp_case


@pytest.fixture
def neck(tmp_path):
    write_openkbp_case(tmp_path / "neck")
    return tmp_path / "neck"
