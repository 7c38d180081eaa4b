"""matRad's .mat files: reading a case, and writing one with or without objectives."""

from kbp_core.case.matfile.read import read_matfile
from kbp_core.case.matfile.write import write_case, write_setup

__all__ = ["read_matfile", "write_case", "write_setup"]
