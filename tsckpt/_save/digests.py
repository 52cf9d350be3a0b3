"""Hashes tensors whole, so that ranks can compare their replicas without sending them."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import xxhash

from tsckpt._core.boxes import cut
from tsckpt._core.errors import WHILE_SAVING, error_context
from tsckpt._core.slices import view, whole_box
from tsckpt._core.types import Array
from tsckpt._transfer import workers
from tsckpt._transfer.workers import SMALL_BYTES, Scratch, Task, Threads
from tsckpt._values.arrays import describe, is_copy, to_elements
from tsckpt._values.handlers import HANDLERS
from tsckpt._values.pieces import Elements, LazyTensor, unwrap_array

_BLOCK_BYTES = 4 << 20  # of a strided array, which is copied to be hashed


def digests_of(tensors: Iterable[tuple[str, Any]], path: str, threads: int | None) -> list[bytes]:
    """Return a 128-bit hash of each tensor's dtype, shape and bits. Errors name `path`."""
    hashers: list[xxhash.xxh3_128] = []
    large: list[Task] = []
    for name, value in tensors:
        hashers.append(hasher := xxhash.xxh3_128())
        with error_context(path, name, WHILE_SAVING):
            value = unwrap_array(value)
            if found := HANDLERS.for_tensor(value).digest_on_device(value):
                shape, dtype = describe(value)
                hasher.update(f"on a device: {dtype.name}{shape}".encode() + found)
                continue
            elements, dtype = to_elements(value)
            hasher.update(f"{dtype.name}{elements.shape}".encode())
            is_view = isinstance(elements, np.ndarray) and not is_copy(elements, value)
            if is_view and elements.nbytes >= SMALL_BYTES:
                large.append(functools.partial(_feed, hasher, elements))
            else:  # temporary arrays must not pile up
                _feed(hasher, elements)
    workers.run(large, Threads.chosen(threads).for_cpu)
    return [hasher.digest() for hasher in hashers]


def combined(digests: Iterable[bytes]) -> bytes:
    """Return one digest for a sequence of them."""
    return xxhash.xxh3_128_digest(b"".join(digests))


def _feed(hasher: xxhash.xxh3_128, elements: Elements, _: Scratch | None = None) -> int:
    if isinstance(elements, np.ndarray) and elements.dtype.hasobject:
        for item in elements.flat:
            data = item if isinstance(item, bytes) else item.to_bytes()
            hasher.update(len(data).to_bytes(8) + data)
    else:
        for block in _blocks(elements):
            hasher.update(block.reshape(-1).view(np.uint8).data)
    return 0


def _blocks(elements: Elements) -> Iterator[Array]:
    """Yield the elements in C order, as contiguous arrays."""
    step = _BLOCK_BYTES // elements.dtype.itemsize
    if isinstance(elements, LazyTensor):
        for start in range(0, elements.size, step):
            elements.fill(
                start, out := np.empty(min(step, elements.size - start), elements.dtype.numpy)
            )
            yield out
    elif elements.flags.c_contiguous:
        yield elements
    else:
        for box in cut(whole_box(elements.shape), step):
            yield np.ascontiguousarray(view(elements, box))
