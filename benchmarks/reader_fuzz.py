"""Corrupt small files at random, and list each failure other than an `InputError`.

python benchmarks/reader_fuzz.py [CPU_SECONDS] [FIRST_SEED]. Run it from the repository's root.
Each corrupted case is read and inspected, which loads every shape and DVH. Memory is capped at 2 GB.
"""

import io
import json
import random
import resource
import struct
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from itertools import count
from pathlib import Path

import numpy as np
from pydicom import dcmread
from pydicom.dataelem import RawDataElement

sys.path.insert(0, ".")
from kbp_core.case.dicom import write_dicom
from kbp_core.case.read import read_case
from kbp_core.errors import InputError
from kbp_core.planning.inspect import inspect
from tests.support.corruption import drop_element, flip_bytes, truncate
from tests.support.dicom_phantom import make_phantom
from tests.support.mat_writers import SAVERS
from tests.support.matfile_phantom import build_matrad_variables

EXTREME_NUMBERS = (0, -1, 0.5, 1e-9, 9999, -9999, 1e9, 1e300, float("nan"), float("inf"))
MAX_READ_CPU_S = 5


def corrupt_dicom_number(path, rng):
    """Replace one number in a DICOM file with an extreme value."""
    dataset, candidates = dcmread(path), []
    dataset.walk(
        lambda parent, element: (
            candidates.append((parent, element)) if element.VR in ("DS", "IS") and element.VM else None
        )
    )
    keyword = rng.choice(sorted({element.keyword for _, element in candidates}))
    parent, element = rng.choice([candidate for candidate in candidates if candidate[1].keyword == keyword])
    texts = [str(value) for value in (element.value if element.VM > 1 else [element.value])]
    texts[rng.randrange(len(texts))] = str(rng.choice(EXTREME_NUMBERS))
    data = "\\".join(texts).encode()
    data += b" " * (len(data) % 2)
    parent._dict[element.tag] = RawDataElement(element.tag, element.VR, len(data), data, 0, True, True)
    dataset.save_as(path)


def corrupt_mat_word(path, rng):
    """Replace one of the small integers that encode a .mat file's structure."""
    content = bytearray(path.read_bytes())
    words = np.frombuffer(content[: len(content) // 4 * 4], "<u4")
    offset = 4 * rng.choice(np.flatnonzero((words > 0) & (words < 4096)).tolist())
    content[offset : offset + 4] = struct.pack("<i", rng.choice([*range(-1, 20), 2**16, 2**31 - 1, -(2**31)]))
    path.write_bytes(content)


def make_value_mutator(version):
    def mutate_value(path, rng):
        """Delete one value in matRad's variables, or change its type, shape or magnitude."""
        variables = build_matrad_variables()
        parent, key = rng.choice(list(iter_entries(variables)))
        value, number = parent[key], rng.choice(EXTREME_NUMBERS)
        choices = [float(number), "text", np.empty((0, 0)), np.full((2, 3), float(number)), {"a": 1.0}, {}]
        if isinstance(value, np.ndarray) and value.dtype == float and value.size:
            corrupted = value.copy()
            corrupted.flat[rng.randrange(value.size)] = number
            choices += [corrupted, corrupted, value * number, value.T, value[:1], value[::-1]]
        parent[key] = rng.choice(choices)
        if isinstance(parent, dict) and rng.random() < 0.15:
            del parent[key]
        SAVERS[version](path, variables)

    return mutate_value


def iter_entries(value):
    is_cell = isinstance(value, np.ndarray) and value.dtype == object
    for key in value if isinstance(value, dict) else list(np.ndindex(value.shape))[:12] if is_cell else ():
        yield value, key
        yield from iter_entries(value[key])


def main(work_directory, seconds, first_seed):
    write_dicom(make_phantom(), work_directory / "dicom", label="phantom")
    targets = [
        (
            work_directory / "dicom",
            work_directory / "dicom" / name,
            (truncate, flip_bytes, flip_bytes, drop_element, corrupt_dicom_number, corrupt_dicom_number),
        )
        for name in ("CT0001.dcm", "RS.dcm", "RP.dcm", "RD.dcm")
    ]
    for version, save in SAVERS.items():
        save(path := work_directory / f"{version}.mat", build_matrad_variables())
        targets.append(
            (
                path,
                path,
                (
                    flip_bytes,
                    corrupt_mat_word,
                    corrupt_mat_word,
                    make_value_mutator(version),
                    make_value_mutator(version),
                ),
            )
        )
    inspect(read_case(work_directory / "dicom")), inspect(read_case(path))
    resource.setrlimit(resource.RLIMIT_AS, (2 * 10**9,) * 2)
    outcome_counts, seen_failures, end_s = Counter(), set(), time.process_time() + seconds
    for seed in count(first_seed):
        if time.process_time() > end_s:
            break
        rng = random.Random(seed)
        case, path, mutators = rng.choice(targets)
        original_bytes = path.read_bytes()
        with warnings.catch_warnings(action="ignore"):
            rng.choice(mutators)(path, rng)
        outcome, failure = classify_read(case)
        outcome_counts[outcome] += 1
        if failure and failure[:50] not in seen_failures:
            seen_failures.add(failure[:50])
            print(f"seed {seed}, {path.name}: {failure}", flush=True)
        path.write_bytes(original_bytes)
    print(dict(outcome_counts))
    return outcome_counts["fault"] > 0


def classify_read(path):
    started_s = time.process_time()
    try:
        with warnings.catch_warnings(action="error"):
            case = read_case(path)
            json.dump(inspect(case), io.StringIO(), allow_nan=False)
            assert case.ct is None or np.isfinite(case.ct.values).all(), "the CT is not finite"
        outcome = "read"
    except InputError:
        outcome = "refused"
    except Exception as error:
        frame = [f for f in traceback.extract_tb(error.__traceback__) if "site-packages" not in f.filename][
            -1
        ]
        return "fault", f"{Path(frame.filename).name}:{frame.lineno} {type(error).__name__}: {error}"
    return ("fault", "slow") if time.process_time() - started_s > MAX_READ_CPU_S else (outcome, "")


if __name__ == "__main__":
    seconds, first_seed = map(int, [*sys.argv[1:], *("60", "0")[len(sys.argv) - 1 :]])
    with tempfile.TemporaryDirectory() as temporary_directory:
        sys.exit(main(Path(temporary_directory), seconds, first_seed))
