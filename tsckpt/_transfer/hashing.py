"""Hashes streams on threads, to find out whether their bytes have changed."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from tsckpt._kernels.encoding import _crc32c
from tsckpt._transfer import workers
from tsckpt._transfer.output import Stream
from tsckpt._transfer.workers import SMALL_BYTES, Scratch, Task

SAMPLE_BYTES = 1 << 10
_BLOCK_BYTES = 4 << 20


class Digest(NamedTuple):
    """What identifies a stream's bytes."""

    hash: bytes  # XXH3-128, of the XXH3-128 of each block
    crc: int | None


def sample_of(stream: Stream, scratch: Scratch) -> int:
    """Return the CRC of a stream's start, middle and end. It can prove only that it has changed."""
    crc, last, buffer = 0, stream.size - SAMPLE_BYTES, scratch.take(SAMPLE_BYTES)
    for start in 0, last // 2, last:
        stream.fill(start, buffer, scratch.second)
        crc = _crc32c.crc32c(buffer, crc)
    return crc


def digests_of(
    streams: Sequence[Stream], threads: int, expected: Sequence[Digest | None]
) -> list[Digest]:
    """Return the digest of each stream.

    Where a digest with a CRC is `expected`, only the hash is computed, which takes a quarter less
    time. If that differs, the result has no CRC.
    """
    blocks: list[dict[int, Digest]] = [{} for _ in streams]  # by their offsets
    tasks: list[Task] = []
    scratch = Scratch()
    for stream, own, known in zip(streams, blocks, expected, strict=True):
        needs_crc = known is None or known.crc is None
        for start in range(0, stream.size, _BLOCK_BYTES):
            task = functools.partial(_hash_block, stream, start, needs_crc, own)
            if stream.is_thread_safe and stream.size >= SMALL_BYTES:
                tasks.append(task)
            else:
                task(scratch)
    workers.run(tasks, threads)
    return list(map(_joined, streams, blocks, expected))


def _hash_block(
    stream: Stream, start: int, needs_crc: bool, results: dict[int, Digest], scratch: Scratch
) -> int:
    size, content = min(_BLOCK_BYTES, stream.size - start), stream.content
    if isinstance(content, np.ndarray) and content.flags.c_contiguous:
        data = np.asarray(content).reshape(-1).view(np.uint8).data[start : start + size]
    else:
        stream.fill(start, data := scratch.take(size), scratch.second)
    (hasher := xxhash.xxh3_128()).update(data)  # which releases the GIL, unlike `xxh3_128_digest`
    results[start] = Digest(hasher.digest(), _crc32c.crc32c(data) if needs_crc else None)
    return 0


def _joined(stream: Stream, blocks: dict[int, Digest], expected: Digest | None) -> Digest:
    hashes, crcs = zip(*(blocks[start] for start in sorted(blocks)), strict=True)
    hash = xxhash.xxh3_128_digest(b"".join(hashes))
    if None in crcs:
        return expected if expected and expected.hash == hash else Digest(hash, None)
    return Digest(
        hash, _crc32c.combine_chunks(np.array(crcs, np.uint32), _BLOCK_BYTES, stream.size)
    )
