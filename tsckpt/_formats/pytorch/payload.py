"""Reads a tensor's elements from its storage, whatever its strides."""

import functools
import math

import numpy as np

from tsckpt._core.errors import DataLossError, Subject, UnimplementedError
from tsckpt._core.limits import MAX_REPEATED_BYTES
from tsckpt._core.selection import Region
from tsckpt._core.slices import Box, shape_of, whole_box
from tsckpt._core.types import Array
from tsckpt._formats.pytorch.files import SavedFile
from tsckpt._formats.pytorch.storages import Storage
from tsckpt._formats.pytorch.tensors import TensorView
from tsckpt._kernels.engine._engine import Copy
from tsckpt._transfer import reading
from tsckpt._transfer.byte_range import ByteRange
from tsckpt._transfer.copying import swap_bytes
from tsckpt._transfer.plan import Payload, Work
from tsckpt._transfer.workers import ONE_THREAD, SMALL_BYTES, Scratch, Task

_MAX_SPAN_BYTES = 2 << 20  # the most that is read at once to pick strided elements from
_MAX_GAP_BYTES = 64 << 10  # unwanted bytes that are worth reading to save a call


def find_storage(saved: SavedFile, key: str, subject: Subject) -> Storage:
    """Return the storage with that key. Raise `DataLossError` if the file lacks it."""
    if key not in saved.storages:
        fault = f"needs the storage {key!r:.100}, which is missing"
        raise subject.error(DataLossError, saved.path, fault)
    return saved.storages[key]


class ViewPayload(Payload):
    """One tensor. A CRC covers a whole storage, so the first verified read scans all of it."""

    def __init__(self, view: TensorView, saved: SavedFile, subject: Subject) -> None:
        self._view, self._subject, path = view, subject, saved.path
        self._storage = storage = find_storage(saved, view.storage, subject)
        self._swap_unit = view.dtype.swap_unit if saved.is_big_endian else 1
        self._size = math.prod(view.shape) * view.dtype.itemsize
        if view.end_byte > storage.size:
            fault = f"needs {view.end_byte} bytes of a storage that has {storage.size}"
            raise subject.error(DataLossError, path, fault)
        if not storage.has_crc:
            storage.in_file(subject)  # check the declared size before anything is allocated
        if self._size > max(view.end_byte, MAX_REPEATED_BYTES):
            fault = f"repeats its elements to over the limit of {MAX_REPEATED_BYTES:,} bytes"
            raise subject.error(UnimplementedError, path, fault)
        self._is_contiguous = _is_in_c_order(view) and not (view.is_conjugated or view.is_negated)

    def read(self, region: Region, verify: bool) -> Work:
        storage, must_check = self._storage, verify and self._storage.has_crc
        is_whole = self._is_contiguous and self._size == storage.size and region.is_whole
        if is_whole and region.out.flags.c_contiguous and (must_check or storage.is_compressed):
            yield self._run_if_small(functools.partial(self._read_all, region.out))
        elif self._is_contiguous and not storage.is_compressed:
            if must_check:
                yield self._run_if_small(self._check)
            yield self._byte_range().copy_to(region, self._swap_unit)
        else:
            yield self._run_if_small(functools.partial(self._read_strided, region, must_check))

    def verify(self) -> Work:
        yield self._check

    def as_copy(self, region: Region | None) -> Copy | None:
        if self._storage.has_crc or self._storage.is_compressed or not self._is_contiguous:
            return None
        return self._byte_range().copy_to(region, self._swap_unit) if self._size else None

    def plain_bytes(self) -> ByteRange | None:
        is_plain = self._is_contiguous and self._swap_unit == 1 and not self._storage.is_compressed
        return self._byte_range() if is_plain else None

    def stored_order(self, rank: int) -> list[int]:
        return sorted(range(rank), key=lambda axis: -self._view.strides[axis])

    def _run_if_small(self, task: Task) -> Task | int:
        """Run the task now if the storage is small, or else return it for a worker thread."""
        limit = min(SMALL_BYTES, self._storage.source.abilities.min_threaded_bytes)
        return task(Scratch()) if self._storage.size < limit else task

    def _byte_range(self) -> ByteRange:
        """Return the byte range of a contiguous tensor."""
        stored, view = self._storage.in_file(self._subject), self._view
        start = stored.offset + view.offset * view.dtype.itemsize
        return ByteRange(stored.source, start, self._size, None, self._subject)

    def _check(self, scratch: Scratch) -> int:
        self._storage.check(self._subject, scratch)
        return 0

    def _read_all(self, out: Array, _: Scratch) -> int:
        """Read a tensor that is its whole storage, verifying it in the same pass."""
        self._storage.read_checked(out.reshape(-1).view(np.uint8).data, self._subject)
        return self._finish(out)

    def _read_strided(self, region: Region, must_check: bool, scratch: Scratch) -> int:
        if must_check and not self._storage.is_compressed:  # decompressing verifies it
            self._check(scratch)
        view, size = self._view, self._view.dtype.itemsize
        axes = list(zip(region.ranges, view.strides, strict=True))
        start = size * (view.offset + sum(axis[0] * stride for axis, stride in axes))
        steps = [size * axis.step * stride if len(axis) > 1 else 0 for axis, stride in axes]
        stored = self._storage.in_file(self._subject)
        _gather(stored, start, steps, region.out.view(f"u{size}" if size < 16 else "V16"), scratch)
        return self._finish(region.out)

    def _finish(self, out: Array) -> int:
        """Apply any byte swap, and PyTorch's lazy conjugation and negation. Return the size."""
        if self._swap_unit > 1:
            swap_bytes(out, self._swap_unit)
        if self._view.is_conjugated:
            np.conjugate(out, out=out)
        if self._view.is_negated:
            np.negative(out, out=out)
        return out.nbytes


def read_view(
    view: TensorView, saved: SavedFile, subject: Subject, box: Box | None = None
) -> Array:
    """Read and verify a tensor, or a box of it, on the calling thread."""
    payload, box = ViewPayload(view, saved, subject), whole_box(view.shape) if box is None else box
    array = np.empty(shape_of(box), view.dtype.numpy)
    if array.size:
        reading.run(payload.read(Region(view.shape, box, array), True), True, ONE_THREAD)
    return array


class StoragePayload(Payload):
    """The storage of an unreadable tensor. It can only be verified."""

    def __init__(self, storage: Storage, subject: Subject) -> None:
        self._storage, self._subject = storage, subject

    def read(self, region: Region, verify: bool) -> Work:
        raise AssertionError("its tensor has no dtype")

    def verify(self) -> Work:
        self._storage.check(self._subject, Scratch())
        yield 0


def _is_in_c_order(view: TensorView) -> bool:
    step = 1
    for dim, stride in zip(reversed(view.shape), reversed(view.strides), strict=True):
        if dim > 1 and stride != step:
            return False
        step *= dim
    return True


def _gather(stored: ByteRange, start: int, steps: list[int], out: Array, scratch: Scratch) -> None:
    """Read strided elements into `out`. `start` and `steps` are in bytes.

    The axis that spans the most bytes is halved until the elements are close enough for one read.
    """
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
