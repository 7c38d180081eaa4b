"""The example of docs/sites.md, as a clinic would run it."""

import json
import re
from pathlib import Path

import pytest

from kbp_core.errors import InputError
from kbp_core.protocols.loader import read_protocol
from tests.support.openkbp_cases import BELLY, write_openkbp_case

PAGE = (Path(__file__).parents[4] / "docs" / "sites.md").read_text("utf-8").partition("## Adding a site")[2]
PROTOCOL, COMMANDS = (re.search(f"```{kind}\n(.*?)```", PAGE, re.S)[1] for kind in ("toml", "sh"))


def test_a_protocol_file_is_all_that_a_site_takes(kbp):
    Path("pancreas.toml").write_text(PROTOCOL)
    for seed in range(10):
        write_openkbp_case(Path(f"plans/{seed}"), BELLY, seed=seed, without=["Kidney_R"] * (seed % 4 == 0))
    write_openkbp_case(Path("patient"), BELLY, seed=99, without=["dose", "Left kidney"])
    results = []
    for line in COMMANDS.splitlines():
        run = kbp(*line.split()[1:], "--json", *["--jobs", 1] * ("train" in line))
        assert run.code == 0, run.err
        results.append(json.loads(run.out))
    trained, predicted, planned = results
    assert not trained["excluded"]
    assert {"average", "multinomial", "neighbours", "reversed"} <= trained["methods"].keys()
    assert trained["commissioning"]["cases"] == 2
    assert predicted["site"] == "pancreas"
    assert predicted["roles"]["kidney_r"] == "Kidney_R"
    assert predicted["weights"]["kidney_l_mean"] == 0 < predicted["weights"]["kidney_r_mean"]
    assert [goal["passed"] for goal in planned["goals"]] == [True, True, None, True, True]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('kind = "underdose"', 'kind = "overdose"', "needs a term of the kind underdose"),
        ("threshold_gy = 50", "threshold_gy = 2", "raise the target to 2 Gy"),
        ('role = "cord", kind', 'role = "spine", kind', "names 'spine'"),
    ],
)
def test_a_protocol_that_cannot_plan_is_refused(tmp_path, old, new, cause):
    (path := tmp_path / "pancreas.toml").write_text("goal_driven = false\n" + PROTOCOL.replace(old, new))
    with pytest.raises(InputError, match=cause):
        read_protocol(path)
