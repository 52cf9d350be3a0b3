"""Reads a view of a storage."""

import functools
import math

import numpy as np

from tsckpt._core.errors import DataLossError, Subject, UnimplementedError
from tsckpt._core.limits import MAX_REPEATED_BYTES
from tsckpt._core.selection import Region
from tsckpt._core.types import Array
from tsckpt._formats.pytorch.files import Saved
from tsckpt._formats.pytorch.storages import Storage
from tsckpt._formats.pytorch.tensors import View
from tsckpt._kernels.engine._plan import Copy
from tsckpt._transfer.byte_range import ByteRange
from tsckpt._transfer.copying import swap_bytes
from tsckpt._transfer.plan import Payload, Work
from tsckpt._transfer.workers import SMALL_BYTES, Scratch, Task

_MAX_SPAN_BYTES = 2 << 20  # of a storage, from which strided elements are picked at once
_MAX_GAP_BYTES = 64 << 10  # that is worth reading to save a call


def storage_in(saved: Saved, key: str, subject: Subject, path: str) -> Storage:
    if key not in saved.storages:
        raise subject.error(
            DataLossError, path, f"needs the storage {key!r:.100}, which is missing"
        )
    return saved.storages[key]


class ViewPayload(Payload):
    """A CRC covers a whole storage, so the first read of any less passes over all of that."""

    def __init__(self, view: View, saved: Saved, subject: Subject, path: str) -> None:
        self._view, self._subject = view, subject
        self._storage = storage = storage_in(saved, view.storage, subject, path)
        self._swap_unit = view.dtype.swap_unit if saved.is_big_endian else 1
        self._size = math.prod(view.shape) * view.dtype.itemsize
        if view.reach > storage.size:
            fault = f"needs {view.reach} bytes of a storage that has {storage.size}"
            raise subject.error(DataLossError, path, fault)
        if not storage.has_crc:
            storage.in_file(subject)  # nothing is allocated on a pickle's word
        if self._size > max(view.reach, MAX_REPEATED_BYTES):
            fault = f"repeats its elements to over the limit of {MAX_REPEATED_BYTES:,} bytes"
            raise subject.error(UnimplementedError, path, fault)
        self._is_one_run = _is_in_c_order(view) and not view.is_conjugated and not view.is_negated

    def read(self, region: Region, verify: bool) -> Work:
        storage, must_check = self._storage, verify and self._storage.has_crc
        is_all = self._is_one_run and self._size == storage.size and region.is_whole
        if is_all and region.out.flags.c_contiguous and (must_check or storage.is_compressed):
            yield self._now_or_later(functools.partial(self._read_all, region.out))
        elif self._is_one_run and not storage.is_compressed:
            if must_check:
                yield self._now_or_later(self._check)
            yield self._run().copy_to(region, self._swap_unit)
        else:
            yield self._now_or_later(functools.partial(self._read_strided, region, must_check))

    def verify(self) -> Work:
        yield self._check

    def as_copy(self, region: Region | None) -> Copy | None:
        if self._storage.has_crc or self._storage.is_compressed or not self._is_one_run:
            return None
        return self._run().copy_to(region, self._swap_unit) if self._size else None

    def plain_bytes(self) -> ByteRange | None:
        is_plain = self._is_one_run and self._swap_unit == 1 and not self._storage.is_compressed
        return self._run() if is_plain else None

    def stored_order(self, rank: int) -> list[int]:
        return sorted(range(rank), key=lambda axis: -self._view.strides[axis])

    def _now_or_later(self, task: Task) -> Task | int:
        is_small = self._storage.size < min(
            SMALL_BYTES, self._storage.source.abilities.min_threaded_bytes
        )
        return task(Scratch()) if is_small else task

    def _run(self) -> ByteRange:
        stored, view = self._storage.in_file(self._subject), self._view
        start = stored.offset + view.offset * view.dtype.itemsize
        return ByteRange(stored.source, start, self._size, None, self._subject)

    def _check(self, scratch: Scratch) -> int:
        self._storage.check(self._subject, scratch)
        return 0

    def _read_all(self, out: Array, _: Scratch) -> int:
        self._storage.read_checked(out.reshape(-1).view(np.uint8).data, self._subject)
        return self._finish(out)

    def _read_strided(self, region: Region, must_check: bool, scratch: Scratch) -> int:
        if must_check and not self._storage.is_compressed:  # unpacking it checks it
            self._check(scratch)
        view, size = self._view, self._view.dtype.itemsize
        axes = list(zip(region.ranges, view.strides, strict=True))
        start = size * (view.offset + sum(axis[0] * stride for axis, stride in axes))
        steps = [size * axis.step * stride if len(axis) > 1 else 0 for axis, stride in axes]
        stored = self._storage.in_file(self._subject)
        _gather(stored, start, steps, region.out.view(f"u{size}" if size < 16 else "V16"), scratch)
        return self._finish(region.out)

    def _finish(self, out: Array) -> int:
        """Does what PyTorch has put off."""
        if self._swap_unit > 1:
            swap_bytes(out, self._swap_unit)
        if self._view.is_conjugated:
            np.conjugate(out, out=out)
        if self._view.is_negated:
            np.negative(out, out=out)
        return out.nbytes


class StoragePayload(Payload):
    """One that can only be checked, as it belongs to a tensor that cannot be read."""

    def __init__(self, storage: Storage, subject: Subject) -> None:
        self._storage, self._subject = storage, subject

    def read(self, region: Region, verify: bool) -> Work:
        raise AssertionError("its tensor has no dtype")

    def verify(self) -> Work:
        self._storage.check(self._subject, Scratch())
        yield 0


def _is_in_c_order(view: View) -> bool:
    step = 1
    for dim, stride in zip(reversed(view.shape), reversed(view.strides), strict=True):
        if dim > 1 and stride != step:
            return False
        step *= dim
    return True


def _gather(stored: ByteRange, start: int, steps: list[int], out: Array, scratch: Scratch) -> None:
    """Halves the longest axis until the elements lie close enough together to be read at once."""
    lengths = [(count - 1) * step for count, step in zip(out.shape, steps, strict=True)]
    span = sum(lengths) + out.itemsize
    axis = lengths.index(max(lengths)) if lengths else 0
    if span <= _MAX_SPAN_BYTES and (
        not lengths or steps[axis] - span + lengths[axis] < _MAX_GAP_BYTES
    ):
        stored.source.read_into(stored.offset + start, data := scratch.take(span), stored.subject)
        out[...] = np.ndarray(out.shape, out.dtype, data, strides=steps)
        return
    half = out.shape[axis] // 2
    first, second = np.split(out, [half], axis)
    _gather(stored, start, steps, first, scratch)
    _gather(stored, start + half * steps[axis], steps, second, scratch)
