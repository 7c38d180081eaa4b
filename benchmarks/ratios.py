"""Print the table of speed ratios against other tools that docs/results.md shows.

    python -m benchmarks.ratios --peer-python PYTHON [--real DICOM_FOLDER] [--slow] [--only NAME ...]

The sides run one after the other, so the machine must be otherwise idle.
"""

from importlib import import_module

from benchmarks import peers

BENCHMARKS = (
    "overlap_features",
    "tg119",
    "whole_plan",
    "lp_solver",
    "feature_sweep",
)


def main():
    parser = peers.create_parser(__doc__)
    parser.add_argument("--real", help="a thorax with the structures PTV-1, Heart and Lung L")
    parser.add_argument("--slow", action="store_true", help="add matRad, and HiGHS on the inverse problem")
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=BENCHMARKS)
    options = parser.parse_args()
    print("| Work | Ours | Peer | Ratio (by processor time) |\n|---|---|---|---|")
    for name in options.only:
        for row in import_module(f"benchmarks.{name}").generate_rows(options):
            print("|", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    main()
