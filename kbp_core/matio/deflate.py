"""Streaming compression in the zlib format (RFC 1950 and 1951), with a code of its own for voxel indices.

Most of a large `cst` is runs of consecutive 32-bit integers. A general compressor searches them for matches, and
gains 30 %. Coding each as its low byte plus a copy of the previous three bytes gains 65 %, twice as fast.
"""

import struct
import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
from isal import isal_zlib
from numpy.typing import NDArray

from kbp_core.jit import kernel

Chunk = Any  # contiguous: bytes, a memoryview or a flat array
_MAX_STORED_BYTES = 0xFFFF
_MIN_SAMPLED_VALUES = 1 << 17


def _reverse_bits(code: int, bit_count: int) -> int:
    """Return a Huffman code in the stream's bit order."""
    return int(f"{code:0{bit_count}b}"[::-1], 2)


# The canonical Huffman code of the 256 literals and the end of the block. "Copy 3 bytes" has the one-bit code 0.
_CODE_LENGTHS = np.array([9] * 255 + [10, 10])
_CODES = np.array([_reverse_bits(code, code.bit_length()) for code in (*range(256, 511), 1022, 1023)])
_COPY_CODE, _COPY_LENGTH = 0b10, 2  # "copy 3 bytes", then "from a distance of 4"
_END_OF_BLOCK = 256


def _build_block_header() -> tuple[bytes, int, int]:
    """Return the header that declares the code: its whole bytes, its remaining bits and their count."""
    code_lengths = [*_CODE_LENGTHS.tolist(), 1, 1, 0, 0, 1]  # then "copy 3 bytes", and the distances 1 to 4
    fields = [
        (0b100, 3),
        (1, 5),
        (3, 5),
        (15, 4),
    ]  # a dynamic block: 258 symbols, 4 distances, 19 length codes
    fields += [(0, 3)] * 3 + [(4, 3)] * 16  # no repeat codes; each code length takes 4 bits
    fields += [(_reverse_bits(length, 4), 4) for length in code_lengths]
    bits = bit_count = 0
    for value, length in fields:
        bits, bit_count = bits | value << bit_count, bit_count + length
    header = bits.to_bytes(bit_count // 8 + 1, "little")
    return header[:-1], header[-1], bit_count % 8


_BLOCK_HEADER, _HEADER_BITS, _HEADER_BIT_COUNT = _build_block_header()


def compress(chunks: Iterable[Chunk], level: int) -> Iterator[Chunk]:
    """Yield the zlib stream of the contiguous `chunks`. An int32 array is taken for ascending voxel indices."""
    library: Any = isal_zlib if level == 1 else zlib  # ISA-L is several times faster
    checksum = 1
    yield b"\x78\x01"
    for encode, group in groupby(chunks, partial(_select_encoder, level=level)):
        deflater = library.compressobj(
            level, zlib.DEFLATED, -zlib.MAX_WBITS
        )  # a new one has no stale history
        for chunk in group:
            checksum = isal_zlib.adler32(chunk, checksum)
            yield from encode(chunk) if encode else [deflater.compress(chunk)]
        if not encode:
            yield deflater.flush(library.Z_SYNC_FLUSH)
    yield b"\x03\0" + struct.pack(">I", checksum)  # an empty final block


def _select_encoder(chunk: Chunk, level: int) -> Callable[[Any], Iterable[Chunk]] | None:
    """Return the function that encodes `chunk` as whole blocks, or None to leave it to the library."""
    if not isinstance(chunk, np.ndarray):
        return None
    if chunk.dtype == np.int32:
        return _encode_index_block
    if level == 1 and chunk.dtype == np.int16 and len(chunk) >= _MIN_SAMPLED_VALUES:
        # The noise of a CT is the slowest input to compress, and loses less than half its size.
        sample = chunk[: len(chunk) // 16 * 16].reshape(16, -1)[:, :256].tobytes()
        if len(isal_zlib.compress(sample, 1)) > len(sample) / 2:
            return _encode_stored_blocks
    return None


def _encode_stored_blocks(values: NDArray[Any]) -> Iterator[Chunk]:
    data = values.view(np.uint8)
    for start in range(0, len(data), _MAX_STORED_BYTES):
        block = data[start : start + _MAX_STORED_BYTES]
        yield from (struct.pack("<BHH", 0, len(block), len(block) ^ 0xFFFF), block)


def _encode_index_block(indices: NDArray[np.int32]) -> list[Chunk]:
    """Encode `indices` (n,) as a block, followed by an empty stored block that ends on a byte boundary."""
    words = np.empty(len(indices) * 5 // 4 + 3, "<u4")  # at most 40 bits each
    size_bytes = _pack_codes(indices, _CODES, _CODE_LENGTHS, words)
    return [_BLOCK_HEADER, words.view(np.uint8)[:size_bytes], b"\0\0\xff\xff"]


@kernel()
def _pack_codes(
    indices: NDArray[np.int32], codes: NDArray[Any], lengths: NDArray[Any], words: NDArray[np.uint32]
) -> int:
    """Write the codes of `indices`, the block's end and a stored block's type to `words`. Return the byte count."""
    bits, bit_count, word_count = _HEADER_BITS, _HEADER_BIT_COUNT, 0
    previous = indices[0] ^ 256 if len(indices) else 0  # the first index copies nothing
    for n in range(len(indices)):
        value, shift = indices[n], 0
        is_copy, previous = value >> 8 == previous >> 8, value
        while True:
            byte = np.uint8(value >> shift)
            bits |= (codes[byte] | (_COPY_CODE << lengths[byte] if is_copy else 0)) << bit_count
            bit_count += lengths[byte] + (_COPY_LENGTH if is_copy else 0)
            words[np.uint64(word_count)] = bits & 0xFFFFFFFF  # kept once it is full, without a branch
            bits, bit_count, word_count = (
                bits >> (bit_count & 32),
                bit_count & 31,
                word_count + (bit_count >> 5),
            )
            if is_copy or (shift := shift + 8) == 32:
                break
    bits |= codes[_END_OF_BLOCK] << bit_count
    words[word_count], words[word_count + 1] = bits & 0xFFFFFFFF, bits >> 32
    return int(4 * word_count + (bit_count + lengths[_END_OF_BLOCK] + 3 + 7) // 8)
