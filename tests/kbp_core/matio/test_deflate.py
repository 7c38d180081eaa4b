"""The compressor, against the standard library's decompressor."""

import zlib

import numpy as np
import pytest

from kbp_core.matio.deflate import compress

RNG = np.random.default_rng(0)
RUNS = np.flatnonzero(np.arange(200_000) % 512 < 180).astype(np.int32) + 2**24 - 1000
NOISE = RNG.normal(0, 15, 512 * 512).astype(np.int16)


@pytest.mark.parametrize("level", [1, 4])
def test_mixed_chunks_are_restored(level):
    scattered = RNG.integers(-(2**31), 2**31, 1000).astype(np.int32)
    longest_codes = np.array([-1, 2**31 - 1] * 50, np.int32)
    text = b"repeated text " * 9
    chunks = [text, RUNS, text, NOISE, text, scattered, longest_codes, *(RUNS[:n] for n in range(40)), NOISE]
    assert zlib.decompress(b"".join(compress(chunks, level))) == b"".join(chunks)


@pytest.mark.parametrize(("values", "max_ratio"), [(RUNS, 0.36), (NOISE, 1.001), (NOISE * 0, 0.02)])
def test_compressed_size(values, max_ratio):
    assert len(b"".join(compress([values], 1))) < max_ratio * values.nbytes
