from pathlib import Path

from kbp_core.case.matfile import write_case
from kbp_core.simulate.pelvis import create_pelvis_case
from kbp_core.simulate.thorax import create_thorax_case

if __name__ == "__main__":
    write_case(Path(__file__).with_name("prostate.mat"), create_pelvis_case(0))
    write_case(Path(__file__).with_name("lung.mat"), create_thorax_case(3, pixel_mm=3))
