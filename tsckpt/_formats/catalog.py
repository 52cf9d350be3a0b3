"""What an open checkpoint of either format holds, and the one path by which it is read."""

import abc
import bisect
import copy
import difflib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np

from tsckpt._core import dtypes
from tsckpt._core.boxes import BoxTree, find_gap, volume
from tsckpt._core.dtypes import DType
from tsckpt._core.errors import (
    AS_SENTENCE,
    REASON_ONLY,
    CheckpointError,
    DataLossError,
    InvalidArgumentError,
    Subject,
    TensorNotFoundError,
    UnimplementedError,
)
from tsckpt._core.limits import MAX_ARRAY_RANK
from tsckpt._core.selection import Selection, Window, positions_within, select, window
from tsckpt._core.slices import Box, box_of, extents_for, format_extents, whole_box
from tsckpt._core.types import Array
from tsckpt._formats.tensorflow.table.reader import Table
from tsckpt._kernels._entry import Entry
from tsckpt._storage.source import Source
from tsckpt._transfer import workers
from tsckpt._transfer.workers import Meter, Work

_NEIGHBOURS_COMPARED = 500
_LETTERS_COMPARED = 200


Parts: TypeAlias = Mapping[str, Selection]  # of the tensors that are not wanted whole


class Payload(Protocol):
    """The elements of one stored slice."""

    def read(self, window: Window, verify: bool) -> Work: ...

    def verify(self) -> Work: ...


class _Layout(NamedTuple):
    boxes: list[Box]
    tree: BoxTree


class Catalog(abc.ABC):
    format: str
    entries: dict[str, Entry]  # in name order
    tables: list[Table]
    sources: list[Source]

    def __init__(self, prefix: str, verify: bool) -> None:
        self.prefix, self.verify = prefix, verify
        self._layouts: dict[str, _Layout] = {}
        self._payloads: dict[tuple[str, int], Payload] = {}

    @abc.abstractmethod
    def read_index(self) -> None:
        """Apart from opening the files, so that a writer has little time to come between those."""

    @abc.abstractmethod
    def _check_index(self, table: Table) -> None:
        """Reads again, with checksums, what `read_index` read of a table."""

    @abc.abstractmethod
    def stored_bytes(self, name: str) -> int: ...

    @abc.abstractmethod
    def file_of(self, name: str, number: int) -> str:
        """The path of the file that holds the tensor's stored slice of that number."""

    @abc.abstractmethod
    def _open_payload(self, name: str, dtype: DType, number: int, box: Box) -> Payload:
        """The tensor's stored slice of that number. It must not hold its elements in memory yet."""

    @abc.abstractmethod
    def _can_hold(self, count: int, dtype: DType) -> bool:
        """Whether the files are large enough for that many elements."""

    def close(self) -> None:
        for source in self.sources:
            source.close()
        self._payloads.clear()

    def entry(self, name: str) -> Entry:
        try:
            return self.entries[name]
        except KeyError:
            near = _near_names(str(name), list(self.entries))
        hint = f"; did you mean {' or '.join(map(repr, near))}?" if near else ""
        raise TensorNotFoundError(
            f"there is no tensor {name!r}{hint}",
            path=self.prefix,
            tensor=str(name),
            wording=REASON_ONLY,
        )

    def dtype(self, name: str) -> DType:
        code = self.entry(name).dtype
        if code not in dtypes.BY_CODE:
            raise self._unreadable(name, f"tsckpt has no dtype for {self.dtype_name(name)}")
        return dtypes.BY_CODE[code]

    def dtype_name(self, name: str) -> str:
        return dtypes.name_of(self.entry(name).dtype)

    def subject(self, name: str, number: int) -> Subject:
        """What errors call a stored slice."""
        slices = self.entries[name].slices
        return Subject(f"slice {format_extents(slices[number])}" if len(slices) > 1 else "", name)

    def weight(self, names: Iterable[str], parts: Parts) -> int:
        """The bytes of the arrays that reading them gives."""
        total = 0
        for name in names:
            entry = self.entry(name)
            count = math.prod(parts[name].shape if name in parts else entry.shape)
            total += count * dtypes.BY_CODE.get(entry.dtype, dtypes.STRING).itemsize
        return total

    def whole_payload(self, name: str) -> Payload | None:
        """The payload of a tensor that is not sliced."""
        entry = self.entry(name)
        return None if entry.slices else self._payload(name, 0, whole_box(entry.shape))

    def find_gap(self, name: str, ranges: Box) -> Box | None:
        """A part of the selection that is not stored."""
        return self._gap(ranges, [box for _, box in self._touching(name, ranges)])

    def plan(self, name: str, ranges: Box) -> list[tuple[Box, Payload]]:
        """The stored slices that hold a selection. Raises unless the files can back all of it."""
        dtype, touching = self.dtype(name), self._touching(name, ranges)
        if len(ranges) > MAX_ARRAY_RANK:
            raise self._unreadable(name, f"NumPy allows no more than {MAX_ARRAY_RANK} axes")
        if (gap := self._gap(ranges, [box for _, box in touching])) is not None:
            raise self._gap_error(name, gap)
        is_partial = volume(ranges) < sum(volume(box) for _, box in touching)
        parts = [(box, self._payload(name, number, box, is_partial)) for number, box in touching]
        if not self._can_hold(sum(volume(box) for box, _ in parts), dtype):
            raise self._damage(name, "has more elements than its files could hold")
        return parts

    def read(self, name: str, selection: Selection, out: Array | None) -> tuple[Array, Work]:
        """The array for a selection, and the work that fills it."""
        parts = self.plan(name, selection.ranges)
        if out is None:
            try:
                out = np.empty(selection.shape, self.dtype(name).numpy)
            except ValueError as error:  # too many axes, or empty with others past 2**63
                raise self._unreadable(name, str(error)) from None
        return out, self._fill(parts, selection.ranges, out[selection.to_axes])

    def read_many(self, names: list[str], parts: Parts, arrays: list[Array | None]) -> Work:
        """Sets and fills each item of `arrays` that is None."""
        unread = [i for i, array in enumerate(arrays) if array is None]
        for i in sorted(unread, key=names.__getitem__):  # V1's blocks hold them in this order
            part = parts.get(names[i]) or select(..., self.entry(names[i]).shape)
            arrays[i], work = self.read(names[i], part, None)
            yield from work

    def problems(self, threads: int, meter: Meter) -> Iterator[CheckpointError]:
        yield from self.index_problems()
        for name in self.entries:
            yield from self.tensor_problems(name, threads, meter)

    def index_problems(self) -> Iterator[CheckpointError]:
        for table in self.tables:
            try:
                table.forget()
                self._check_index(Table(table.source))
            except CheckpointError as error:
                yield error

    def tensor_problems(self, name: str, threads: int, meter: Meter) -> Iterator[CheckpointError]:
        for problem in self._problems_of(name, threads, meter):
            yield copy.copy(problem)  # without the frames, which hold buffers

    def _problems_of(self, name: str, threads: int, meter: Meter) -> Iterator[CheckpointError]:
        entry = self.entry(name)
        try:
            self.dtype(name)
            boxes = self._layout(name).boxes if entry.slices else [whole_box(entry.shape)]
        except CheckpointError as error:
            yield error
            return
        if entry.slices and (gap := find_gap(boxes, whole_box(entry.shape))):
            yield self._gap_error(name, gap)
        for number, box in enumerate(boxes):
            try:
                payload = self._open_payload(name, self.dtype(name), number, box)
                workers.run(payload.verify(), threads)
            except CheckpointError as error:
                yield error
            meter.advance(volume(box) * self.dtype(name).itemsize)

    def _fill(self, parts: list[tuple[Box, Payload]], ranges: Box, out: Array) -> Work:
        for box, payload in parts:
            yield from payload.read(window(ranges, out, box), self.verify)

    def _payload(self, name: str, number: int, box: Box, keep: bool = False) -> Payload:
        """One that is read in part is kept, as the next part gains from what it has learnt."""
        payload = self._payloads.get((name, number))
        if payload is None:
            payload = self._open_payload(name, self.dtype(name), number, box)
            if keep:
                self._payloads[name, number] = payload
        return payload

    def _touching(self, name: str, ranges: Box) -> list[tuple[int, Box]]:
        """The stored slices that hold any of the selection, each with its number."""
        entry = self.entry(name)
        if not all(ranges):
            return []
        if not entry.slices:
            return [(0, whole_box(entry.shape))]
        boxes, tree = self._layout(name)
        return [
            (i, boxes[i]) for i in tree.touching(ranges) if all(positions_within(ranges, boxes[i]))
        ]

    def _gap(self, ranges: Box, boxes: Sequence[Box]) -> Box | None:
        shares = [positions_within(ranges, box) for box in boxes]
        gap = find_gap(shares, tuple(range(len(axis)) for axis in ranges))
        if gap is None:
            return None
        return tuple(
            range(axis[g.start], axis[g.stop - 1] + 1) for axis, g in zip(ranges, gap, strict=True)
        )

    def _layout(self, name: str) -> _Layout:
        layout = self._layouts.get(name)
        if layout is None:
            entry = self.entries[name]
            try:
                boxes = [box_of(extents, entry.shape) for extents in entry.slices]
            except InvalidArgumentError as error:
                raise self._damage(name, f"is malformed: {error}") from None
            layout = _Layout(boxes, BoxTree(boxes))
            if overlap := layout.tree.find_overlap():
                first, second = (format_extents(entry.slices[i]) for i in overlap)
                raise self._damage(name, f"has slices that overlap: {first} and {second}")
            self._layouts[name] = layout
        return layout

    def _gap_error(self, name: str, gap: Box) -> InvalidArgumentError:
        missing = format_extents(extents_for(gap, self.entries[name].shape))
        return InvalidArgumentError(
            f"is only partly stored; no slice covers '{missing}'",
            path=self.prefix,
            tensor=name,
            wording=AS_SENTENCE,
        )

    def _damage(self, name: str, fault: str) -> DataLossError:
        return DataLossError(fault, path=self.prefix, tensor=name, wording=AS_SENTENCE)

    def _unreadable(self, name: str, cause: str) -> UnimplementedError:
        return UnimplementedError(
            f"cannot be read: {cause}", path=self.prefix, tensor=name, wording=AS_SENTENCE
        )


def _near_names(wanted: str, names: list[str]) -> list[str]:
    """Compares only the name's neighbours letter by letter, so that a miss stays cheap."""
    folded = wanted.removesuffix(":0").casefold()
    containing = sorted((name for name in names if folded in name.casefold()), key=len)
    at = bisect.bisect(names, wanted)
    neighbours = names[max(at - _NEIGHBOURS_COMPARED, 0) : at + _NEIGHBOURS_COMPARED]
    by_ending = {name[-_LETTERS_COMPARED:]: name for name in neighbours}
    similar = difflib.get_close_matches(wanted[-_LETTERS_COMPARED:], by_ending)
    return list(dict.fromkeys([*containing[:2], *map(by_ending.__getitem__, similar)]))[:3]
