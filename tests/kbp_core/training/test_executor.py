from dataclasses import replace

import pytest

from kbp_core.case.matfile import write_case
from kbp_core.learn.dataset import TrainingCase
from kbp_core.planning.options import PlanOptions
from kbp_core.runner import Entry, Runner
from kbp_core.simulate.pelvis import create_pelvis_case
from kbp_core.training.cohort import Cohort
from kbp_core.training.executor import CaseExecutor, EngineFactory
from tests.support.case_functions import describe_case
from tests.support.cohorts import PROTOCOL, SETTINGS

OPTIONS = PlanOptions(prescription="78/39", density="water", grid_mm=8)


@pytest.fixture(scope="module")
def entries(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cohort")
    write_case(directory / "a.mat", create_pelvis_case(0, pixel_mm=5, slice_mm=5))
    (directory / "Smith.mat").write_bytes(b"MATLAB")
    return [
        Entry("a", (directory / "a.mat",)),
        Entry("b", (directory / "a.mat",), {"prescription": "60/20"}),
        Entry("corrupt", (directory / "Smith.mat",)),
    ]


def test_workers_load_cases_with_the_options_and_cache_by_engine(entries, tmp_path):
    engine = EngineFactory("tests.support.case_functions:create_engine", str(tmp_path / "machine"))

    def run_cases(engine):
        with Runner(tmp_path / "cache", jobs=1) as runner:
            executor = CaseExecutor(runner, entries, protocol=PROTOCOL, options=OPTIONS, engine=engine)
            return executor.run_cases(describe_case, {"b": {"x": 2}, "a": {"x": 1}}, stage="Describing")

    expected = {"engine": "engine at machine", "grid_mm": 8, "in_water": True, "imports_plugin": False}
    assert [result.value for result in run_cases(engine)] == [
        expected | {"arguments": {"x": 2}, "fractions": 20},
        expected | {"arguments": {"x": 1}, "fractions": 39},
    ]
    assert all(result.reused for result in run_cases(engine))
    assert not any(result.reused for result in run_cases(replace(engine, fingerprint={"sha256": "new"})))


def test_a_failed_case_becomes_a_diagnostic_with_the_stage_label(entries, tmp_path):
    examples, stages = [TrainingCase(entry.name, entry.name, {}, {}) for entry in entries], []
    with Runner(tmp_path, jobs=1, progress=lambda stage, fraction: stages.append(stage)) as runner:
        executor = CaseExecutor(runner, entries, protocol=PROTOCOL, options=OPTIONS, engine=EngineFactory())
        cohort = Cohort(PROTOCOL, SETTINGS, examples, executor=executor)
        value, skipped, failed = cohort.map_cases(describe_case, [{}, None, {}], stage="Describing")
    assert (value["engine"], skipped, failed) == ("builtin", None, None)
    assert stages[0] == "Describing (0 of 2)"
    (diagnostic,) = cohort.diagnostics
    assert diagnostic.code == "case_task_failed"
    assert diagnostic.message.startswith("Describing failed for corrupt")
