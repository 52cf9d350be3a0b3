"""Copies PyTorch tensors to and from accelerators in small blocks, and hashes them there."""

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tsckpt._core import dtypes
from tsckpt._core.boxes import cut, split_flat_range
from tsckpt._core.errors import InvalidArgumentError
from tsckpt._core.slices import Box, whole_box
from tsckpt._core.types import Array
from tsckpt._values.handlers.base import hash_keys
from tsckpt._values.handlers.pytorch.memory import (
    address_of,
    assign,
    from_numpy,
    module_for,
    require_storage,
    view,
)
from tsckpt._values.pieces import AsyncTensor, LazyTensor

DOWNLOAD_BYTES = 4 << 20  # the host buffer of each thread that downloads
_ASYNC_COPY_BYTES = 32 << 20  # at a time, which bounds the device memory for a strided tensor
# Only these have pinned memory and streams, and are safe to read from several threads. MPS crashes.
_DEVICES_WITH_PINNING = ("cuda", "xpu")
_HASHED_WORDS = 1 << 19  # at a time, which takes 16 MiB of temporary memory
_HASH_COUNT = 4  # of each block; any one misses a difference by a chance of at most 2**-33


class HostBuffer:
    """A staging buffer on the host, pinned if possible. PyTorch caches pinned memory for reuse."""

    def __init__(self, size: int, is_pinned: bool) -> None:
        self._bytes = _host_bytes(size, is_pinned)

    def take(self, offset: int, like: Any) -> tuple[Any, Array]:
        """Return room at `offset` for a copy of the tensor `like`, as a tensor and as an array."""
        raw = self._bytes[offset : offset + like.numel() * like.element_size()]
        tensor = raw.view(like.dtype).view(like.shape)
        return tensor, view(tensor)


class DeviceTensor:
    """Implements `DeviceArray` for a PyTorch tensor on an accelerator."""

    def __init__(self, tensor: Any) -> None:
        self._tensor, self.shape, self.itemsize = tensor, tuple(tensor.shape), tensor.element_size()
        self.can_pin = _can_pin(tensor)

    def new_buffer(self, size: int) -> HostBuffer:
        return HostBuffer(size, self.can_pin)

    def stage(self, box: Box, buffer: Any, offset: int) -> tuple[Array, Callable[[], object]]:
        part = part_of(self._tensor, box)
        staged, array = buffer.take(offset, part)
        return array, lambda: assign(part, staged)  # returns once the buffer is free again


class DeviceStream:
    """Implements `CopyStream` with a stream of its own, so no copy waits behind other work."""

    def __init__(self, device: Any) -> None:
        self._module = module_for(device.type)
        self._stream = self._module.Stream(device)

    def new_buffer(self, size: int) -> Array | None:
        try:
            return view(_host_bytes(size, is_pinned=True))
        except RuntimeError:
            return None

    def start_copy(self, source: Any, out: Array) -> None:
        with self._module.stream(self._stream):
            # PyTorch would conjugate or negate on the host, before the values have arrived.
            from_numpy(out).copy_(source.resolve_conj().resolve_neg(), non_blocking=True)

    def synchronize(self) -> None:
        self._stream.synchronize()


_stream_of = functools.cache(DeviceStream)


def _host_bytes(size: int, is_pinned: bool) -> Any:
    torch = sys.modules["torch"]
    return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=is_pinned)


def _can_pin(tensor: Any) -> bool:
    return tensor.device.type in _DEVICES_WITH_PINNING


def part_of(tensor: Any, box: Box) -> Any:
    return tensor.detach()[tuple(slice(axis.start, axis.stop) for axis in box)]


def lazy_download(tensor: Any) -> LazyTensor:
    """Return a `LazyTensor` that downloads a tensor a block at a time."""
    require_storage(tensor)
    is_pinned, shape, dtype = _can_pin(tensor), tuple(tensor.shape), dtypes.resolve(tensor.dtype)
    address = address_of(tensor)
    if is_pinned:  # the copies are made on other streams
        module_for(tensor.device.type).current_stream(tensor.device).synchronize()

    def require_in_place() -> None:
        require_storage(tensor)
        if address_of(tensor) != address:
            raise InvalidArgumentError("its storage was freed or resized while it was being saved")

    def blocks(start: int, out: Array, size: int) -> Iterator[tuple[Any, Array]]:
        """Yield blocks of the tensor of at most `size` bytes, each with its part of `out`."""
        step = size // dtype.itemsize
        for done in range(0, len(out), step):
            for box, target in split_flat_range(shape, start + done, out[done : done + step]):
                require_in_place()
                yield part_of(tensor, box), target
        require_in_place()

    def make(start: int, out: Array) -> None:
        buffer = HostBuffer(DOWNLOAD_BYTES, is_pinned)
        for part, target in blocks(start, out, DOWNLOAD_BYTES):
            staged, array = buffer.take(0, part)
            staged.copy_(part if is_pinned else part.cpu())  # XLA can only copy to a new tensor
            np.copyto(target, array)

    def start_copy(start: int, out: Array) -> None:
        for part, target in blocks(start, out, _ASYNC_COPY_BYTES):
            _stream_of(tensor.device).start_copy(part, target)

    lazy = LazyTensor(shape, dtype, make, is_thread_safe=is_pinned)
    return AsyncTensor(lazy, _stream_of(tensor.device), start_copy) if is_pinned else lazy


def digest(tensor: Any) -> bytes:
    """Hash a tensor on its device, so that only 32 bytes for each block are downloaded.

    This is multilinear hashing: the sum of each 32-bit word times a random 64-bit key.
    """
    torch = sys.modules["torch"]
    require_storage(tensor)
    size, keys = tensor.element_size(), _hash_keys(tensor.device)
    word = {1: torch.int8, 2: torch.int16}.get(size, torch.int32)
    sums = []
    for box in cut(whole_box(tuple(tensor.shape)), _HASHED_WORDS // max(size // 4, 1)):
        block = part_of(tensor, box).resolve_conj().resolve_neg().contiguous()
        words = block.view(-1).view(word)
        sums.append((keys[:, : len(words)] * words).sum(1))
    return bytes(torch.stack(sums).cpu().numpy().tobytes())


@functools.cache
def _hash_keys(device: Any) -> Any:
    """Return a row of keys for each hash. As in UMAC, each row is the last one shifted by a key."""
    count = _HASHED_WORDS + _HASH_COUNT - 1
    keys = sys.modules["torch"].from_numpy(hash_keys(count, np.dtype(np.int64))).to(device)
    return keys.unfold(0, _HASHED_WORDS, 1)
