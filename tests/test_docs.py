"""The README and the manual, checked: their examples run, and their links resolve."""

import ast
import re
import shlex
import shutil
from dataclasses import replace
from importlib.resources import files
from pathlib import Path

import pytest
from typer.main import get_command

import kbp_plugin as api
from kbp_core.case.dicom import write_dicom
from kbp_core.case.matfile import write_case
from kbp_core.domain.case import PastPlan, Structure
from kbp_core.dose.builtin import BuiltinEngine
from kbp_core.protocols.loader import read_protocol
from kbp_core.simulate.pelvis import create_pelvis_case
from kbp_core.simulate.thorax import create_thorax_case
from kbp_plugin.cli import app
from tests.support.openkbp_cases import write_openkbp_case
from tests.support.panel_cases import write_wide_leaf_protocol

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}
COMMANDS = get_command(app).commands
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.M | re.S)
COARSE = {"--beamlet": "20", "--grid": "7", "--jobs": "1"}
COARSE_LUNG = {"--arc-step": "45", "--algorithm": "pencil-beam"}

# An example runs unless it matches. These take minutes, or need a window, matRad or a cluster, and are only parsed.
# tests/sites/test_own_site.py runs the pancreas, and planning.md's example a deliverable plan.
SLOW = re.compile(
    r"^kbp (train|validate|sign|simulate|tradeoff|gui|doctor|install-button|demo lung)|--scheduler|--refine|pancreas"
    r"|^kbp plan .* (--deliverable$|--technique|--mlc)|deliverable=True|mlc=|SLURMCluster|MatradEngine"
)


def list_examples(page):
    """Yield (language, text) of each block, and ("kbp", line) of each command in it."""
    for language, text in FENCED.findall(PAGES[page].read_text("utf-8")):
        yield language, text
        for line in re.split(r"\n| && ", text.replace("\\\n", " ")):
            if (line := line.removeprefix(".venv/bin/")).startswith("kbp "):
                yield "kbp", line


def list_quick_examples(page):
    languages = ("kbp", "python", "toml", "csv")
    return [
        (language, text)
        for language, text in list_examples(page)
        if language in languages and not SLOW.search(text)
    ]


def read_prose(path):
    return FENCED.sub("", path.read_text("utf-8"))


def list_options(command):
    return {name for parameter in command.params for name in (*parameter.opts, *parameter.secondary_opts)}


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    """Small simulated patients, and a plan of the prostate one, whose dose the case then carries."""
    directory, case = tmp_path_factory.mktemp("docs"), create_pelvis_case(0, pixel_mm=6, slice_mm=6)
    plan = api.plan(api.predict(case), beamlet_mm=20, grid_mm=7)
    case = replace(case, plan=PastPlan(39, 78, plan.setup.beams.gantry_deg), dose=plan.solution.dose)
    write_dicom(case, directory / "prostate", label="prostate")
    write_case(directory / "prostate.mat", case)
    write_case(directory / "lung.mat", create_thorax_case(3, pixel_mm=6, slice_mm=6))
    return directory, case, plan.setup


def create_example_inputs(page, samples, run):
    """Create the files that a page's examples use. Return its placeholders and its variables."""
    directory, case, setup = samples
    shutil.copytree(directory / "prostate", "patient")
    shutil.copy(files("kbp_core.learn") / "models" / "prostate-sim.json", "clinic.json")
    Path("cohort").mkdir()
    shutil.copy(directory / "prostate.mat", "cohort/case-7.mat")
    placeholders = {"CASE": "patient"}
    if page == "lung.md":
        placeholders = {"CASE": directory / "lung.mat"}
    elif page == "batches.md":
        Path("cases.csv").write_text("path\npatient\n")
    elif page == "formats.md":
        names = {"PTV": "PTV_60", "Rectum": "Rektum"}
        renamed = tuple(Structure(names.get(s.name, s.name), s.shape, kind=s.kind) for s in case.structures)
        Path("exports").mkdir()
        write_dicom(replace(case, structures=renamed), Path("exports/a17"), label="a17")
        shutil.copy(directory / "prostate.mat", "exports/b02.mat")
    elif page == "review.md":
        run("kbp plan patient --out out/case-7")
        placeholders = {"DIR": "out", "CASE": "case-7"}
    elif page == "dicom.md":
        run(
            "kbp plan patient --out plan --technique segments "
            f"--protocol {write_wide_leaf_protocol('prostate', Path())}"
        )
        shutil.copytree("plan/dicom", "copy-of-dicom")
        placeholders = {"CASE": "plan/dicom"}
        shutil.copytree("patient", "original")
        Path(shutil.copytree("patient", "plan-2"), "RS.dcm").rename("RS.dcm")
    elif page == "sites.md":
        write_openkbp_case(Path("open-kbp/provided-data/validation-pats/pt_202"))
        shutil.rmtree("patient")
        write_openkbp_case(Path("patient"))
        for old, new in (("PTV70", "PTV_boost"), ("PTV56", "PTV_elective")):
            Path(f"patient/{old}.csv").rename(f"patient/{new}.csv")
    variables = {"setup": setup, "other_objectives": setup.objectives[:-1]}
    if page == "linear-programs.md":
        variables["influence"] = BuiltinEngine().influence(setup)
    return placeholders, variables


@pytest.mark.parametrize("page", [page for page in PAGES if list_quick_examples(page)])
def test_quick_examples_run(page, samples, kbp, monkeypatch):
    def run(line, placeholders=None):
        arguments = [(placeholders or {}).get(word, word) for word in shlex.split(line, comments=True)[1:]]
        coarse = COARSE | (COARSE_LUNG if page == "lung.md" else {})
        for option in coarse.keys() & list_options(COMMANDS[arguments[0]]) - {*arguments}:
            arguments += [option, coarse[option]]
        result = kbp(*arguments)
        assert result.code == 0, f"{line}\n{result.out}{result.err}"

    monkeypatch.syspath_prepend(Path.cwd())
    placeholders, variables = create_example_inputs(page, samples, run)
    for language, text in list_quick_examples(page):
        if language == "kbp":
            run(text, placeholders)
        elif language == "toml":
            Path("protocol.toml").write_text(text)
            assert read_protocol(Path("protocol.toml")).goals
        elif language == "csv":
            Path("cases.csv").write_text(text)
            run("kbp batch cases.csv --out results --predict-only")
        elif match := re.match(r"# (\w+\.py)\n", text):
            Path(match[1]).write_text(text)
        else:
            exec(compile(text, page, "exec"), variables)


@pytest.mark.parametrize("page", PAGES)
def test_every_example_parses(page):
    for language, text in list_examples(page):
        if language == "kbp":
            name, *arguments = shlex.split(text, comments=True)[1:]
            COMMANDS[name].make_context(name, arguments)
        elif language == "python":
            for node in ast.parse(text).body:
                if isinstance(node, ast.ImportFrom) and node.module.startswith(("kbp_", "matrad_")):
                    exec(ast.unparse(node), {})


@pytest.mark.parametrize("page", PAGES)
def test_commands_options_and_benchmarks_that_are_named_exist(page):
    every_option = {"--help"}.union(*map(list_options, COMMANDS.values()))
    for span in re.findall(r"`([^`]+)`", read_prose(PAGES[page])):
        options = set(re.findall(r"(?<!\S)--[a-z-]+", span))
        if command := re.match(r"kbp ([a-z][a-z-]*)", span):
            assert options <= list_options(COMMANDS[command[1]]), span
        elif span.startswith("--") and page != "results.md":  # whose options are the benchmarks'
            assert options <= every_option | {"--nthreads"}, span
    for module in re.findall(r"benchmarks[./]([a-z_]+)", PAGES[page].read_text("utf-8")):
        assert any((ROOT / "benchmarks" / name).exists() for name in (module, f"{module}.py")), module


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", read_prose(PAGES[page])):
        name, _, anchor = link.partition("#")
        target = PAGES[page].parent / name if name else PAGES[page]
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", read_prose(target), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings], (
                link
            )


def test_the_readme_lists_every_page():
    assert set(re.findall(r"\(docs/([\w-]+\.md)", read_prose(PAGES["README.md"]))) == PAGES.keys() - {
        "README.md"
    }


def test_every_diagnostic_code_is_documented():
    sources = [
        path for name in ("kbp_core", "matrad_bridge", "plugin") for path in (ROOT / name).rglob("*.py")
    ]
    codes = {
        code
        for path in sources
        for code in re.findall(r'\b(?:Skip)?Diagnostic\(\s*"(\w+)"', path.read_text("utf-8"))
    }
    assert codes | {"model_note"} == set(
        re.findall(r"^\| `(\w+)` \|", read_prose(PAGES["diagnostics.md"]), re.M)
    )
