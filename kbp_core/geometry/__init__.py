"""Grids, shapes, distances and overlaps, in DICOM patient millimetres."""
