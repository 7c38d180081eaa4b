"""Check a model's DVH score on OpenKBP patients against the challenge's own evaluation code.

kbp train head-neck open-kbp/provided-data/train-pats --out train-only.json --replan 0
kbp validate train-only.json open-kbp/provided-data/validation-pats --replan 0 --json > validation.json
python -m benchmarks.openkbp_dvh validation.json open-kbp open-kbp/provided-data/validation-pats

The challenge's code needs pandas, tqdm and more-itertools.
"""

import argparse
import json
import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType

import numpy as np

ROLES = {"SpinalCord": "cord", "LeftParotid": "parotid_l", "RightParotid": "parotid_r"}
METRICS = {"D_99": "d99_gy", "D_95": "d95_gy", "D_1": "d1_gy", "mean": "mean_gy", "D_0.1_cc": "d0.1cc_gy"}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("validation", "repository", "patients"):
        parser.add_argument(name, type=Path)
    options = parser.parse_args()
    validation = json.loads(options.validation.read_text())
    cases = {case["case"]: case for case in validation["dvh_cases"]}

    package = sys.modules["provided_code"] = ModuleType("provided_code")  # its own __init__ needs Keras
    package.__path__ = [str(options.repository / "provided_code")]
    directories = [dose.parent for dose in sorted(options.patients.glob("*/dose.csv"))]
    loader = import_module("provided_code.data_loader").DataLoader
    doses = loader(
        [directory / "dose.csv" for directory in directories]
    )  # it needs predictions, so pass the reference doses
    doses.paths_by_patient_id = {directory.name: directory / "dose.csv" for directory in directories}
    evaluator = import_module("provided_code.dose_evaluation_class").DoseEvaluator(loader(directories), doses)
    evaluator.evaluate()

    errors_gy, differences_gy = [], []
    for patient, row in evaluator.reference_dvh_metrics_df.iterrows():
        for (metric, structure), challenge_gy in row.dropna().items():
            role, name = ROLES.get(structure, structure.lower()), METRICS[metric]
            errors_gy.append(abs(cases[patient]["predicted"][role][name] - challenge_gy))
            differences_gy.append(abs(cases[patient]["reference"][role][name] - challenge_gy))
    print(f"{len(directories)} patients and {len(errors_gy)} metrics, each of which has a prediction")
    print(f"Reference metrics differ from the challenge's by at most {max(differences_gy):.1e} Gy")
    print(
        f"DVH score: {validation['dvh_score_gy']:.4f} Gy; on the challenge's metrics {np.mean(errors_gy):.4f} Gy"
    )
    print(f"Each structure's median: {validation['baseline_dvh_score_gy']:.2f} Gy")
    print(f"DVH points within their prediction intervals: {100 * validation['band_coverage']:.1f} %")


if __name__ == "__main__":
    main()
