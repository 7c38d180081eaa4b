"""DICOM-RT: tolerant reading and strict writing of CT, RTSTRUCT, RTPLAN and RTDOSE.

This package imports pydicom, which is slow to load: import it inside the function that uses it.
"""

from kbp_core.case.dicom.read import read_dicom
from kbp_core.case.dicom.write import write_dicom

__all__ = ["read_dicom", "write_dicom"]
