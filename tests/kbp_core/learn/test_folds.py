import numpy as np
import pytest

from kbp_core.learn.validation import assign_folds


@pytest.mark.parametrize(("cases", "left_out"), [(400, 1), (3000, 300)])
def test_leave_one_out_becomes_ten_folds_for_large_cohorts(cases, left_out):
    assert set(np.bincount(assign_folds([0] * cases, cases))) == {left_out}
