import pytest

import kbp_plugin as kbp
from kbp_core.simulate.thorax import create_thorax_case


@pytest.fixture(scope="session")
def chest():
    """A left tumour of 38 cc, clear of the ribs."""
    return create_thorax_case(3, pixel_mm=4, slice_mm=4)


@pytest.fixture(scope="session")
def prediction(chest):
    return kbp.predict(chest)
