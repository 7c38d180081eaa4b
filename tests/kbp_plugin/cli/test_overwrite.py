"""Only unmodified earlier outputs are overwritten without --force, and inputs never are."""

import re
import shutil
from pathlib import Path

import pytest
from scipy.io import loadmat, savemat

import kbp_plugin
from kbp_core.case.matfile import write_case
from kbp_core.learn.model_file import read_model, write_model
from kbp_core.simulate.pelvis import create_pelvis_case

COARSE = "--beamlet", 20, "--grid", 8
RELEASED = Path(__file__).parents[2] / "formats" / "v1"
USER_TEXT = '{"notes": "mine"}'


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    write_case(
        path := tmp_path_factory.mktemp("cohort") / "case.mat", create_pelvis_case(0, pixel_mm=6, slice_mm=6)
    )
    return path


@pytest.fixture(scope="module")
def plan(case):
    return kbp_plugin.plan(kbp_plugin.predict(case, protocol="prostate-paper"), beamlet_mm=20, grid_mm=8)


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("predict {case} --out out/a.mat", "a.mat"),
        *(("plan {case} --out out", name) for name in ("plan.mat", "report.html", "result.json")),
        ("demo --out out", "report.html"),
        *(("batch {cohort} --predict-only --out out", name) for name in ("summary.csv", "overview.html")),
        *(("train prostate {cohort} --out out/m.json", name) for name in ("m.json", "m.html", "m.cases.csv")),
        ("validate prostate-sim {cohort} --out out/a.html", "a.html"),
        ("tradeoff {case} --quick --out out/a.html", "a.html"),
    ],
)
def test_users_file_is_refused_before_any_work(kbp, case, command, name):
    Path("out").mkdir()
    (path := Path("out", name)).write_text(USER_TEXT)
    result = kbp(*(word.format(case=case, cohort=case.parent) for word in command.split()))
    assert result.code == 2
    assert re.fullmatch(rf"kbp: .*{name} exists.*--force.*\n", result.err)  # no progress line precedes it
    assert (list(Path("out").iterdir()), path.read_text()) == ([path], USER_TEXT)


def resave_file(path):
    savemat(path, {name: value for name, value in loadmat(path).items() if name in ("ct", "cst")})


def append_variable(path):
    savemat("extra.mat", {"notes": 1})
    path.write_bytes(path.read_bytes() + Path("extra.mat").read_bytes()[128:])


def copy_other_patient(path):
    shutil.copy(kbp_plugin.sample_case("lung"), path)  # it has our header


@pytest.mark.parametrize("modify", [resave_file, append_variable, copy_other_patient])
def test_matrad_file_needs_force_once_modified(kbp, case, modify):
    command = "predict", case, "--out", (path := Path("pushed.mat"))
    assert (kbp(*command).code, kbp(*command).code) == (0, 0)
    expected = path.read_bytes()
    modify(path)
    modified = path.read_bytes()
    assert (kbp(*command).code, path.read_bytes()) == (2, modified)
    assert (kbp(*command, "--force").code, path.read_bytes()) == (0, expected)


def test_edited_report_needs_force(plan, tmp_path):
    kbp_plugin.save(plan, tmp_path)
    kbp_plugin.save(plan, tmp_path)
    report = tmp_path / "report.html"
    report.write_text(report.read_text("utf-8").replace("<h1>", "<h1>Checked. "), "utf-8")
    with pytest.raises(kbp_plugin.InputError, match=r"report\.html exists"):
        kbp_plugin.save(plan, tmp_path)
    with pytest.raises(kbp_plugin.InputError, match=r"plan\.mat exists"):  # objectives would replace its dose
        kbp_plugin.push(plan.prediction, tmp_path / "plan.mat")
    kbp_plugin.save(plan, tmp_path, force=True)
    assert "Checked. " not in report.read_text("utf-8")


def test_released_outputs_are_replaced(plan, tmp_path):
    for name in ("plan.mat", "result.json"):
        shutil.copy(RELEASED / name, tmp_path)
    (tmp_path / "report.html").write_text(
        "<footer>matrad-kbp 0.2.0. For research.</footer>\n</body>\n</html>"
    )
    kbp_plugin.save(plan, tmp_path)
    assert (tmp_path / "plan.mat").read_bytes() != (RELEASED / "plan.mat").read_bytes()


def test_summary_needs_force_once_edited(kbp, case):
    Path("out").mkdir()
    summary = Path("out/summary.csv")
    summary.write_text("case,status,reason,site,model,folder,seconds,reused,predicted.rectum\n")  # as 0.2.0
    command = "batch", case.parent, "--predict-only", "--jobs", 1, "--out", "out"
    assert (kbp(*command).code, kbp(*command).code) == (0, 0)
    summary.write_text(edited := summary.read_text().replace(",ok,", ",checked,"))
    assert (kbp(*command).code, summary.read_text()) == (2, edited)
    assert kbp(*command, "--force").code == 0
    assert ",ok," in summary.read_text()


def test_force_never_overwrites_an_input(kbp, case):
    shutil.copy(case, "plan.mat")
    Path("link.mat").hardlink_to("plan.mat")
    Path("out").mkdir()
    write_model(Path("out/result.json"), read_model("boutilier2015"))
    for arguments in (
        ("predict", "plan.mat", "--out", "link.mat"),
        ("plan", "plan.mat", "--out", ".", *COARSE),
        ("plan", case, "--model", "out/result.json", "--out", "out", *COARSE),
    ):
        result = kbp(*arguments, "--force")
        assert (result.code, "is the input" in result.err) == (2, True)
    assert Path("plan.mat").read_bytes() == case.read_bytes()
