"""Reads the weights of a ZeRO checkpoint as whole tensors, under the names of a state dict."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from tsckpt._core.boxes import c_strides, flat_boxes, volume
from tsckpt._core.dtypes import DType
from tsckpt._core.errors import CheckpointError, Subject
from tsckpt._core.selection import Region, positions_within, region
from tsckpt._core.slices import Box, shape_of
from tsckpt._formats.archive import MemberCache
from tsckpt._formats.deepspeed.partitions import Part, Partitioned, Partitions, Whole
from tsckpt._formats.pytorch.files import unlisted_problems
from tsckpt._formats.pytorch.payload import ViewPayload
from tsckpt._formats.reader import FormatReader, Location, ReadOptions, ties_among
from tsckpt._kernels.encoding._index import Entry
from tsckpt._storage.base import ReadableFileSystem
from tsckpt._storage.source import SourceFile
from tsckpt._transfer import reading
from tsckpt._transfer.byte_range import ByteRange
from tsckpt._transfer.plan import Payload, Plan, Work
from tsckpt._transfer.workers import ONE_THREAD


class DeepSpeedReader(FormatReader):
    """Opening reads every file's pickle. The optimizer's moments are only ever verified."""

    def __init__(self, fs: ReadableFileSystem, location: Location, options: ReadOptions) -> None:
        super().__init__(fs, location, options)
        self.sources, self._cache = SourceFile.many(fs, list(location.files)), MemberCache()

    def read_index(self) -> None:
        partitions = Partitions(self.sources, self._cache)
        self._weights, self._files = dict(sorted(partitions.weights.items())), partitions.files
        self.entries = {name: Entry(w.dtype.code, w.shape) for name, w in self._weights.items()}
        self.has_checksums = all(file.crc is not None for file in self._files)
        self._notes += partitions.notes

    def close(self) -> None:
        super().close()
        self._cache.clear()

    def fingerprint(self) -> list[int]:
        crcs = [file.crc or 0 for file in self._files]
        return crcs if self.has_checksums else super().fingerprint()

    def stored_bytes(self, name: str) -> int:
        weight = self._weights[name]
        dtype = weight.part.view.dtype if isinstance(weight, Whole) else weight.dtype
        return math.prod(weight.shape) * dtype.itemsize

    def file_of(self, name: str, number: int) -> str:
        return next((part.saved.path for part in _parts_of(self._weights[name])), self.prefix)

    def ties(self) -> dict[str, str]:
        return ties_among((name, id(weight)) for name, weight in self._weights.items())

    def index_problems(self) -> Iterator[CheckpointError]:
        listed = defaultdict(set)
        for saved, view in (part for one in self._weights.values() for part in _parts_of(one)):
            listed[saved.path].add(view.storage)
        for saved in self._files:
            yield from unlisted_problems(saved, listed[saved.path])

    def plan_checks(self, names: Iterable[str]) -> tuple[Plan, list[tuple[str, CheckpointError]]]:
        for saved in self._files:
            saved.forget_checks()
        return super().plan_checks(names)

    def _open_payload(self, name: str, dtype: DType, number: int, box: Box) -> Payload:
        weight, subject = self._weights[name], Subject(tensor=name)
        if isinstance(weight, Partitioned):
            return _PartitionedPayload(weight, subject)
        saved, view = weight.part
        return (ViewPayload if view.dtype == dtype else _CastPayload)(view, saved, subject)


def _parts_of(weight: Partitioned | Whole) -> Iterable[Part]:
    return (
        [weight.part] if isinstance(weight, Whole) else weight.between(0, math.prod(weight.shape))
    )


class _PartitionedPayload(Payload):
    """A weight that is spread over the ranks. A partition may end in the middle of a row."""

    def __init__(self, weight: Partitioned, subject: Subject) -> None:
        self._weight, self._subject = weight, subject
        self._parts = [ViewPayload(view, saved, subject) for saved, view in _parts_of(weight)]

    def read(self, wanted: Region, verify: bool) -> Work:
        shape, strides = self._weight.shape, c_strides(self._weight.shape)
        start, last = (
            sum(axis[end] * stride for axis, stride in zip(wanted.ranges, strides, strict=True))
            for end in (0, -1)
        )
        for saved, view in self._weight.between(start, last + 1):
            offset = view.offset
            for box in flat_boxes(shape, start, start + view.shape[0]):
                if all(positions_within(wanted.ranges, box)):
                    own = view._replace(offset=offset, shape=shape_of(box), strides=strides)
                    payload = ViewPayload(own, saved, self._subject)
                    yield from payload.read(region(wanted.ranges, wanted.out, box), verify)
                offset += volume(box)
            start += view.shape[0]

    def verify(self) -> Work:
        for part in self._parts:
            yield from part.verify()


class _CastPayload(ViewPayload):
    """A buffer of another float type, which is given as float32."""

    def read(self, region: Region, verify: bool) -> Work:
        stored = np.empty(region.out.shape, self._view.dtype.numpy)
        reading.run(super().read(region._replace(out=stored), verify), verify, ONE_THREAD)
        with np.errstate(over="ignore"):
            region.out[...] = stored
        yield region.out.nbytes

    def as_copy(self, region: Region | None) -> None:
        return None

    def plain_bytes(self) -> ByteRange | None:
        return None
