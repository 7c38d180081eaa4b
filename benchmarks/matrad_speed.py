"""Processor time of a plan of the prostate sample inside matRad, at the default resolution.

    python benchmarks/matrad_speed.py engine [--cold]    # --engine matrad, by stage; 6 minutes and 5 GB
    python -m benchmarks.matrad_speed script [--gamma]   # kbp_plan in Octave

`engine` uses the paper's objectives. With release 0.2.0 on PYTHONPATH it measures that release, which has only
those. Its stages from the steering to the optimisation are "matRad's dose and optimisation".
`--gamma` has matRad recalculate the weights of `kbp_plan`, which takes 4 minutes. Times include Octave's.
"""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

import psutil

import kbp_plugin as kbp
from kbp_core import __version__
from matrad_bridge import MatradEngine
from matrad_bridge.session import OctaveSession


def measure_processor_s():
    """Return the processor time of this process and all its descendants, running or exited."""
    process = psutil.Process()
    return sum(sum(member.cpu_times()[:4]) for member in [process, *process.children(recursive=True)])


def measure_engine(is_cold):
    stages_s, call = {}, OctaveSession.call

    def call_timed(session, function, *arguments, **options):
        start_s = measure_processor_s()
        result = call(session, function, *arguments, **options)
        stages_s[function] = round(stages_s.get(function, 0) + measure_processor_s() - start_s, 1)
        return result

    OctaveSession.call = call_timed
    is_old = __version__ == "0.2.0"
    prediction = kbp.predict(kbp.sample_case("prostate"), **{} if is_old else {"protocol": "prostate-paper"})
    with MatradEngine(timeout_s=None, **{"warm_start": False} if is_cold else {}) as engine:
        solution = kbp.plan(prediction, engine=engine).solution
        value = solution.objective_value
        return {"version": __version__, "total_s": measure_processor_s(), "objective": value, **stages_s}


def measure_script(with_gamma):
    import numpy as np

    from benchmarks.dose_vs_matrad import compute_gamma_pass_pct
    from kbp_core.case.read import read_case
    from kbp_core.geometry.grid import Grid
    from kbp_plugin.matrad.startup import BUTTON_DIRECTORY

    results = {}
    with MatradEngine(timeout_s=None) as engine, tempfile.TemporaryDirectory() as directory:
        os.environ.update(KBP_PYTHON=sys.executable, CASE_FILE=str(kbp.sample_case()), OUTPUT=directory)
        session = engine.session()
        session.call("addpath", str(BUTTON_DIRECTORY))

        def run_code(code):
            start_s = measure_processor_s()
            session.call("evalc", "evalin('base', '" + code.replace("'", "''") + "');")
            return round(measure_processor_s() - start_s, 1)

        run_code("load(getenv('CASE_FILE'));")
        # The first call may compile kernels.
        for protocol in ("prostate", "prostate-paper", "prostate"):
            call = f"[result, new_cst, pln] = kbp_plan(ct, cst, [], 'protocol', '{protocol}');"
            results[f"{protocol}_s"] = run_code(call)
        if with_gamma:
            save = (
                "save('-v7', fullfile(getenv('OUTPUT'), '{}.mat'), 'ct', 'cst', 'pln', 'resultGUI');".format
            )
            run_code(
                "cst = new_cst; resultGUI = struct('physicalDose', result.physicalDose);" + save("pushed")
            )
            results["recalculation_s"] = run_code(
                "result = matRad_calcDoseForward(ct, cst, matRad_generateStf(ct, cst, pln), pln, result.w);"
                "resultGUI.physicalDose = result.physicalDose;" + save("matrad")
            )
            reference, pushed = (
                read_case(Path(directory, f"{name}.mat")).dose for name in ("matrad", "pushed")
            )
            grid = Grid.from_bounds(reference.grid.low_mm, reference.grid.high_mm, 2)
            doses_gy = [np.asarray(dose.resample(grid).values, float) for dose in (reference, pushed)]
            for limit in (2, 1):
                results[f"gamma_{limit}_pct"] = compute_gamma_pass_pct(*doses_gy, 2, pct=limit, mm=limit)
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("subject", choices=("engine", "script"))
    parser.add_argument("--cold", action="store_true", help="start from matRad's uniform fluence")
    parser.add_argument("--gamma", action="store_true", help="compare with matRad's recalculation")
    options = parser.parse_args()
    results = measure_engine(options.cold) if options.subject == "engine" else measure_script(options.gamma)
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
