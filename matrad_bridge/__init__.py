"""All that needs Octave: the session, the matRad engine and the .m files."""

from matrad_bridge.engine import MatradEngine
from matrad_bridge.install import M_FOLDER, build_octave_environment, find_matrad, find_octave

__all__ = ["M_FOLDER", "MatradEngine", "build_octave_environment", "find_matrad", "find_octave"]
