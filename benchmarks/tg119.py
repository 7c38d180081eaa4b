"""Time dose influence and the solver on TG119 (whole body, 7 beams, 5 mm beamlets, 3 mm grid) against pyRadPlan."""

import tempfile
from pathlib import Path

import numpy as np

from benchmarks import peers
from kbp_core.case.matfile import read_matfile, write_setup
from kbp_core.domain.case import Case
from kbp_core.domain.objectives import Objective
from kbp_core.domain.prescription import Prescription
from kbp_core.domain.setup import Beams, Setup
from kbp_core.dose.builtin import BuiltinEngine
from kbp_core.optimize.stock import StockProblem
from tests.support.water_phantom import DENSITY_TABLE, make_phantom


def load_tg119(data_directory: str) -> Setup:
    """Load the phantom from pyRadPlan's `data_directory` into memory, with the phantom's objectives."""
    case = read_matfile(Path(data_directory) / "phantoms" / "TG119.mat")
    structures = dict(zip(("core", "ptv", "body"), case.structures, strict=True))
    assert case.ct.values.size and all(structure.shape for structure in case.structures)
    beams = Beams((40, 80, 110, 250, 280, 310, 355), tuple(structures["ptv"].shape.centre_mm), 5.0)
    objectives = (
        Objective("core", "SquaredOverdosing", 300, 25),
        Objective("ptv", "SquaredDeviation", 1000, 50),
        Objective("body", "SquaredOverdosing", 100, 30),
    )
    return Setup(case.ct, DENSITY_TABLE, structures, ("ptv",), Prescription(50, 1), beams, 3.0, objectives)


def write_tg119(data_directory: str, path: str) -> peers.Record:
    """Job: write the TG119 problem to `path`, for pyRadPlan."""
    setup = load_tg119(data_directory)
    write_setup(Path(path), Case(tuple(setup.structures.values()), setup.ct), setup)
    return {}


def run_peer(python: str, threads: int, **options: bool) -> tuple[str, peers.Record]:
    """Return pyRadPlan's data directory and its measurements on TG119."""
    data_directory = peers.run_job("peers.get_pyradplan_data", python=python, threads=threads)["directory"]
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "tg119.mat"
        peers.run_job("tg119.write_tg119", threads=threads, data_directory=data_directory, path=path)
        return data_directory, peers.run_job(
            "peers.run_pyradplan", python=python, threads=threads, path=path, **options
        )


def measure_influence(data_directory: str, explicit: bool) -> peers.Record:
    """Job: time the sparse matrix if `explicit`, else the matrix-free operator and one whole-body dose."""
    BuiltinEngine().influence(make_phantom()).matrix()  # load the compiled kernels
    setup, record = load_tg119(data_directory), {}
    with peers.measure_time(record, "influence"):
        influence = BuiltinEngine(Path(data_directory) / "machines" / "photons_Generic.mat").influence(setup)
        if explicit:
            record["entries"] = int(influence.matrix().nnz)
        else:
            influence.dose(np.ones(influence.beamlet_count))
    return record | {"beamlets": influence.beamlet_count}


def generate_influence_rows(options):
    """pyRadPlan's random sampling of beamlet tails is off, since it changes the dose."""
    data_directory, peer_record = run_peer(
        options.peer_python, options.threads, sampling=False, optimize=False
    )
    for form, explicit in (("as a sparse matrix", True), ("matrix-free, as plans use it", False)):
        record = peers.run_job(
            "tg119.measure_influence",
            threads=options.threads,
            data_directory=data_directory,
            explicit=explicit,
        )
        description = f"Dose influence on TG119 ({record['beamlets']:,} beamlets, 3 mm), {form}"
        yield peers.format_row(description, record, "pyRadPlan, sampling off", peer_record, "influence")


def measure_solver(data_directory: str) -> peers.Record:
    """Job: time the optimisation and the final dose, excluding ray tracing."""
    BuiltinEngine().optimize(make_phantom())  # load the compiled kernels
    setup, record = load_tg119(data_directory), {}
    influence = BuiltinEngine(Path(data_directory) / "machines" / "photons_Generic.mat").influence(setup)
    with peers.measure_time(record, "optimize"):
        optimum = StockProblem(influence).solve(setup.objectives)
        influence.dose(optimum.fluence)
    return record | {"value": optimum.value, "iterations": optimum.iterations}


def generate_rows(options):
    yield from generate_influence_rows(options)
    data_directory, peer_record = run_peer(options.peer_python, options.threads)
    record = peers.run_job("tg119.measure_solver", threads=options.threads, data_directory=data_directory)
    description = f"Stock objectives on TG119, to a value of {record['value']:.1f}"
    yield peers.format_row(
        description,
        record,
        f"pyRadPlan, to {peer_record['value']:.1f} on its own matrix",
        peer_record,
        "optimize",
    )
