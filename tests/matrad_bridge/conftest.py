import pytest

from matrad_bridge import MatradEngine


@pytest.fixture(scope="package")
def engine():
    with MatradEngine(sampling=False, warm_start=False, timeout_s=600) as engine:
        yield engine
