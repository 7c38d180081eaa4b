import shutil

import pytest

import kbp_plugin
from kbp_core.domain.case import PastPlan
from kbp_core.learn.model_file import read_model, write_model
from tests.kbp_plugin.gui.conftest import (
    prostate,  # noqa: F401
    settle,  # noqa: F401
)
from tests.support.panel_cases import COARSE, write_small_prostate


@pytest.fixture(scope="session")
def batch(tmp_path_factory, prostate):  # noqa: F811
    """A batch's output and inputs, and a copy of both to restore them from."""
    root = tmp_path_factory.mktemp("batch")
    (cohort := root / "current" / "cohort").mkdir(parents=True)
    shutil.copy(prostate, cohort / "a.mat")
    write_small_prostate(cohort / "b.mat", plan=PastPlan(fractions=30))
    write_small_prostate(cohort / "c.mat", names={"CTV": "CTV nodes"})
    write_model(root / "current" / "model.json", read_model("boutilier2015"))
    kbp_plugin.batch(
        cohort,
        root / "current" / "out",
        model=root / "current" / "model.json",
        predict_only=True,
        jobs=1,
        **COARSE,
    )
    shutil.copytree(root / "current", root / "clean")
    return root


@pytest.fixture
def out(batch):
    """Case a is plain, b's prescription is in doubt, and c is flagged."""
    shutil.rmtree(batch / "current")
    return shutil.copytree(batch / "clean", batch / "current") / "out"
