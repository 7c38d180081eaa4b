"""Check that an input beyond each limit is rejected within 2 GB and 10 s of CPU time.

python benchmarks/reader_limits.py
"""

import math
import os
import resource
import shutil
import struct
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path

import h5py
import nibabel
import numpy as np
from batch_cohort import SINGLE_THREAD_ENV
from pydicom import Dataset, dcmread, uid
from pydicom.dataelem import RawDataElement
from pydicom.tag import Tag
from scipy.io import savemat

from kbp_core.case.dicom import write_dicom
from kbp_core.domain.case import Case
from kbp_core.simulate.pelvis import create_pelvis_case

CUBE_SHAPE = (1024, 1024, 900)  # 1.9 GB as int16
MEGABYTE = bytes(2**20)


def encode_element(group, number, value, length=None):
    return struct.pack("<HHI", group, number, len(value) if length is None else length) + value


def encode_item(content):
    return encode_element(0xFFFE, 0xE000, content)


def encode_contour(x=0, points=3):
    data = f"{x}\\0\\0\\{x + 1}\\0\\0\\{x}\\1\\0".encode() + b"\\1.5\\2.5\\0" * (points - 3)
    return encode_item(encode_element(0x3006, 0x50, data + b" " * (len(data) % 2)))


def set_sequence(path, keyword, content):
    dataset = dcmread(path)
    assert dataset.file_meta.TransferSyntaxUID == uid.ImplicitVRLittleEndian
    dataset[keyword] = RawDataElement(Tag(keyword), None, len(content), content, 0, True, True)
    dataset.save_as(path)


def set_contours(directory, content):
    roi = encode_item(encode_element(0x3006, 0x40, content) + encode_element(0x3006, 0x84, b"1 "))
    set_sequence(directory / "RS.dcm", "ROIContourSequence", roi)


def edit_dataset(path, **values):
    dataset = dcmread(path)
    dataset.update(values)
    dataset.save_as(path)


def add_many_files(directory):
    for index in range(20_001):
        (directory / f"{index}.txt").touch()


def add_many_slices(directory):
    dataset = dcmread(directory / "CT0001.dcm")
    dataset.SOPInstanceUID = "1.2.3.10000"
    dataset.save_as(directory / "CT0001.dcm")
    content = (directory / "CT0001.dcm").read_bytes()
    for index in range(10_001, 15_001):
        (directory / f"{index}.dcm").write_bytes(content.replace(b"1.2.3.10000", b"1.2.3.%d" % index))


def compress_zeros(deflater, megabytes):
    return (deflater.compress(MEGABYTE) + deflater.flush(zlib.Z_FULL_FLUSH)) * megabytes


def write_oversized_deflated(directory):
    dataset = dcmread(directory / "RS.dcm")
    dataset.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
    dataset.save_as(directory / "RS.dcm")
    content, deflater = (directory / "RS.dcm").read_bytes(), zlib.compressobj(wbits=-15)
    meta = content[: 144 + int.from_bytes(content[140:144], "little")]
    (directory / "RS.dcm").write_bytes(meta + compress_zeros(deflater, 8000) + deflater.flush())


DICOM_MUTATORS = {
    "files": add_many_files,
    "bytes": lambda directory: os.truncate(directory / "RS.dcm", 40 * 10**9),
    "deflated bytes": write_oversized_deflated,
    "voxels": lambda directory: edit_dataset(directory / "CT0002.dcm", Rows=60_000, Columns=60_000),
    "slices": add_many_slices,
    "structures": lambda directory: set_sequence(
        directory / "RS.dcm",
        "StructureSetROISequence",
        encode_item(encode_element(0x3006, 0x22, b"1 ")) * 2_000_000,
    ),
    "contours": lambda directory: set_contours(directory, encode_contour() * 2_000_000),
    "contour points": lambda directory: set_contours(directory, encode_contour(points=1000) * 30_000),
    "contours on a slice": lambda directory: set_contours(
        directory, b"".join(map(encode_contour, range(0, 6000, 2)))
    ),
    "distance": lambda directory: edit_dataset(directory / "CT0002.dcm", PixelSpacing=[1e6, 1e6]),
}


def write_multi_frame(path, sop_class, *, frames=2, described_frames=0, segments=1, size=2, size_bytes=0):
    """Write a header with sequences of undefined length, which pydicom parses at once."""
    dataset = Dataset()
    dataset.update({"SOPClassUID": sop_class, "SOPInstanceUID": "1.2.3", "NumberOfFrames": frames})
    dataset.update({"Rows": size, "Columns": size, "BitsAllocated": 1})
    dataset.save_as(path, implicit_vr=True, little_endian=True, enforce_file_format=True)
    with path.open("ab") as file:
        for tag, entry, count in (
            ((0x62, 2), encode_element(0x62, 4, b"\1\0"), segments),
            ((0x5200, 0x9230), encode_element(0x20, 0x9113, b""), described_frames),
        ):
            file.write(encode_element(*tag, encode_item(entry) * count, 0xFFFFFFFF))
            file.write(encode_element(0xFFFE, 0xE0DD, b""))
        file.write(encode_element(0x7FE0, 0x10, bytes(16)))
    if size_bytes:
        os.truncate(path, size_bytes)


MULTI_FRAME_OPTIONS = {
    "SEG frames": (uid.SegmentationStorage, {"frames": 10**6}),
    "SEG described frames": (uid.SegmentationStorage, {"described_frames": 2_000_000}),
    "SEG segments": (uid.SegmentationStorage, {"segments": 2_000_000}),
    "SEG voxels": (uid.SegmentationStorage, {"size": 60_000}),
    "SEG bytes": (uid.SegmentationStorage, {"size_bytes": 3 * 10**9}),
    "enhanced CT frames": (uid.EnhancedCTImageStorage, {"described_frames": 2_000_000}),
    "enhanced CT voxels": (uid.EnhancedCTImageStorage, {"frames": 3000, "size": 512}),
    "enhanced CT bytes": (uid.EnhancedCTImageStorage, {"size_bytes": 3 * 10**9}),
}


def write_nifti_header(
    directory, shape=(2, 2, 2), dtype="u1", offset=352, step_mm=1.0, files=1, table_bytes=0
):
    header = nibabel.Nifti1Header()
    header.set_data_shape(shape)
    header.set_data_dtype(dtype)
    header.set_sform(np.diag([step_mm] * 3 + [1]), 1)
    header["vox_offset"] = offset
    for index in range(files):
        (directory / f"{index}.nii").write_bytes(header.binaryblock + bytes(12))
    if table_bytes:
        (directory / "0.json").touch()
        os.truncate(directory / "0.json", table_bytes)


NIFTI_OPTIONS = {
    "voxels": {"shape": CUBE_SHAPE},
    "bytes": {"shape": (1024, 1024, 500), "dtype": "f8"},
    "slices": {"shape": (2, 2, 5001)},
    "header": {"offset": 2**31},
    "distance": {"step_mm": 1e5},
    "files": {"files": 1001},
    "label table": {"table_bytes": 40 * 10**9},
}


def encode_matrix(kind, shape, name, body, missing_bytes=0):
    """Encode a matrix element of a level 5 MAT-file, without its last `missing_bytes`."""
    head = b"".join(
        struct.pack("<II", code, len(data)) + data + bytes(-len(data) % 8)
        for code, data in ((6, struct.pack("<Q", kind)), (5, np.array(shape, "i4").tobytes()), (1, name))
    )
    return struct.pack("<II", 14, len(head) + len(body) + missing_bytes) + head + body


def write_oversized_v7(path):
    size = 2 * math.prod(CUBE_SHAPE)
    cube = encode_matrix(6, CUBE_SHAPE, b"", struct.pack("<II", 3, size), size)
    names = struct.pack("<HHiII", 5, 4, 8, 1, 8) + b"cubeHU\0\0"
    start, deflater = encode_matrix(2, (1, 1), b"ct", names + cube, size), zlib.compressobj()
    packed = (
        deflater.compress(start) + deflater.flush(zlib.Z_FULL_FLUSH) + compress_zeros(deflater, size >> 20)
    )
    checksum = zlib.adler32(start)
    for _ in range(size >> 20):
        checksum = zlib.adler32(MEGABYTE, checksum)
    packed += deflater.flush()[:-4] + checksum.to_bytes(4)
    savemat(path, {"cst": 0})
    path.write_bytes(path.read_bytes() + struct.pack("<II", 15, len(packed)) + packed)


def write_oversized_v73(path):
    with h5py.File(path, "w", userblock_size=512) as file:
        file.create_group("ct").attrs["MATLAB_class"] = np.bytes_("struct")
        for name, shape in (("ct/cubeHU", CUBE_SHAPE), ("cst", (1, 1))):
            file.create_dataset(name, shape, "i2", chunks=True).attrs["MATLAB_class"] = np.bytes_("int16")
    with path.open("r+b") as file:
        file.write(bytes(124) + b"\x00\x02IM")


def write_small_mat(path, rows=1, slices=2, step_mm=1.0):
    savemat(path, {"ct": {"cubeHU": np.zeros((2, 2, slices)), "resolution": dict.fromkeys("xyz", step_mm)}})
    with path.open("ab") as file:
        file.write(
            encode_matrix(
                1, (rows, 6), b"cst", encode_matrix(6, (0, 0), b"", struct.pack("<II", 9, 0)) * 6 * rows
            )
        )


MAT_WRITERS = {
    "voxels, v7": write_oversized_v7,
    "voxels, v7.3": write_oversized_v73,
    "slices": lambda path: write_small_mat(path, slices=5001),
    "structures": lambda path: write_small_mat(path, rows=30_000),
    "cell entries": lambda path: write_small_mat(path, rows=500_000),
    "distance": lambda path: write_small_mat(path, step_mm=1e5),
}
MANIFEST_WRITERS = {
    "bytes": lambda path: path.touch() or os.truncate(path, 40 * 10**9),
    "lines": lambda path: path.write_text("path\n" + ",\n" * 9_000_000),
    "cases": lambda path: path.write_text("path\n" + "a.mat\n" * 1_000_000),
}


def set_resource_limits():
    resource.setrlimit(resource.RLIMIT_AS, (2 * 10**9,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (10, 10))


def check_rejection(label, *arguments):
    command = [sys.executable, "-m", "kbp_plugin", *arguments]
    with subprocess.Popen(
        command,
        env=os.environ | SINGLE_THREAD_ENV,
        preexec_fn=set_resource_limits,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
    ) as process:
        message = process.stderr.read().decode().strip().rpartition("\n")[2]
        _, status, usage = os.wait4(process.pid, 0)
    passed = os.waitstatus_to_exitcode(status) == 2 and "beyond the limit" in message
    cost = f"{usage.ru_utime + usage.ru_stime:4.1f} s {usage.ru_maxrss / 1e3:5.0f} MB"
    print(
        f"{'refused' if passed else 'MISSED '} {label:28}{cost}  {message.split(': ', 2)[-1][:90]}",
        flush=True,
    )
    return passed


def main(work_directory):
    case = create_pelvis_case(0, pixel_mm=10, slice_mm=10)
    write_dicom(Case(case.structures, case.ct), work_directory / "valid", label="valid")
    for path in (work_directory / "valid").iterdir():
        dataset = dcmread(path)
        dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
        dataset.save_as(path)
    for name, corrupt in DICOM_MUTATORS.items():
        corrupt(directory := Path(shutil.copytree(work_directory / "valid", work_directory / "case")))
        yield check_rejection(f"DICOM {name}", "inspect", directory)
        shutil.rmtree(directory)
    for name, (sop_class, options) in MULTI_FRAME_OPTIONS.items():
        write_multi_frame(work_directory / "frames.dcm", sop_class, **options)
        yield check_rejection(name, "inspect", work_directory / "frames.dcm")
    for name, options in NIFTI_OPTIONS.items():
        write_nifti_header(directory := Path(tempfile.mkdtemp(dir=work_directory)), **options)
        yield check_rejection(f"NIfTI {name}", "inspect", directory)
    for name, write in MAT_WRITERS.items():
        write(work_directory / "case.mat")
        yield check_rejection(f".mat {name}", "inspect", work_directory / "case.mat")
    for name, write in MANIFEST_WRITERS.items():
        write(work_directory / "list.csv")
        yield check_rejection(
            f"manifest {name}", "batch", work_directory / "list.csv", "--out", work_directory / "out"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        sys.exit(not all(list(main(Path(temporary_directory)))))
