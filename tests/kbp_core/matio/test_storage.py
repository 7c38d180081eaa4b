"""The MAT codec, checked against files that SciPy and h5py write and read."""

import numpy as np
import pytest
from scipy.io import loadmat

from kbp_core import limits
from kbp_core.errors import InputError
from kbp_core.matio import v5
from kbp_core.matio.storage import open_variables, save_variables, translate_decode_errors
from kbp_core.matio.values import create_cell, get_array, get_fields, get_items, get_number, get_text
from tests.support.mat_writers import SAVERS

ARRAY = np.arange(25.0 * 37 * 15).reshape(25, 37, 15)
VARIABLES = {"record": {"array": ARRAY, "label": "text"}, "cell": create_cell(np.arange(42.0).tolist())}


def load_variables(path):
    with open_variables(path) as variables, translate_decode_errors(path):
        record = get_fields(variables["record"])
        numbers = [get_number(entry) for entry in get_items(variables["cell"])]
        return get_array(record["array"]), get_text(record["label"]), numbers


@pytest.mark.parametrize("version", SAVERS)
def test_each_version_is_decoded(tmp_path, version):
    SAVERS[version](tmp_path / "in.mat", VARIABLES)
    array, label, numbers = load_variables(tmp_path / "in.mat")
    np.testing.assert_array_equal(array, ARRAY)
    assert (label, numbers) == ("text", list(range(42)))


@pytest.mark.parametrize("compression_level", [1, 4])
def test_scipy_loads_saved_variables(tmp_path, compression_level):
    save_variables(tmp_path / "out.mat", VARIABLES | {"count": 3}, compression_level=compression_level)
    loaded = loadmat(tmp_path / "out.mat", simplify_cells=True)
    np.testing.assert_array_equal(loaded["record"]["array"], ARRAY)
    assert (loaded["record"]["label"], list(loaded["cell"])) == ("text", list(range(42)))
    assert (loaded["count"], type(loaded["count"])) == (3, float)


@pytest.mark.parametrize("version", SAVERS)
@pytest.mark.parametrize(
    ("limit", "maximum", "actual"), [("VOXELS", 10_000, "13,875"), ("ENTRIES", 40, "42")]
)
def test_oversized_array_is_rejected_by_its_header(tmp_path, monkeypatch, version, limit, maximum, actual):
    monkeypatch.setattr(limits, limit, getattr(limits, limit)._replace(maximum=maximum))
    monkeypatch.setattr(v5, "_CHUNK_BYTES", 1001)  # limits the check to a prefix of `record`
    SAVERS[version](tmp_path / "in.mat", VARIABLES)
    with pytest.raises(InputError, match=rf"in\.mat: {actual} .* beyond the limit") as error_info:
        load_variables(tmp_path / "in.mat")
    assert isinstance(error_info.value.__context__, limits.LimitError)


def test_large_variable_with_arrays_within_the_limit_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "VOXELS", limits.VOXELS._replace(maximum=ARRAY.size))
    monkeypatch.setattr(v5, "_CHUNK_BYTES", 1001)
    SAVERS["v7"](tmp_path / "in.mat", VARIABLES)
    assert load_variables(tmp_path / "in.mat")[0].size == ARRAY.size
