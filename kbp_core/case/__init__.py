"""Readers and writers of case files: DICOM-RT, matRad and OpenKBP."""
