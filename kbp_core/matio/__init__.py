"""A codec for MATLAB files: versions 5 and 7 are read and written, and version 7.3 is read."""
