"""Bulk parsing, against Python's `float`."""

import numpy as np
import pytest

from kbp_core.case.dicom.contour_data import parse_points_mm


def test_numbers_equal_those_of_float():
    values = np.random.default_rng(0).uniform(-500, 500, 600).tolist()
    numbers = [f"{value:.{n % 17}f}" for n, value in enumerate(values)]
    numbers += ["+1.5", " 2.25 ", "0", "-.5", "7.", "0", "1e-3", "-1.5E2", "0", "9" * 25, "-0.0", "0"]
    texts = ["\\".join(part).encode() for part in (numbers[:30], numbers[30:])]
    expected = np.reshape([float(number) for number in numbers], (-1, 3))[:, :2]
    np.testing.assert_array_equal(parse_points_mm(texts, len(expected)), expected)


@pytest.mark.parametrize("number", [b"", b"-", b".", b"1.2.3", b"1-2", b"--1", b"1,5", b"1 2"])
def test_malformed_number_is_rejected(number):
    with pytest.raises(ValueError, match="could not convert"):
        parse_points_mm([b"1\\" + number + b"\\3"], 1)
