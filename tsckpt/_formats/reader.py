"""What an open checkpoint of any format holds, and how requests for it become a plan."""

import abc
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tsckpt._core import dtypes
from tsckpt._core.boxes import find_gap, volume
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
    about,
    without_frames,
)
from tsckpt._core.limits import MAX_ARRAY_RANK
from tsckpt._core.metadata import Metadata
from tsckpt._core.names import near_names
from tsckpt._core.selection import region, select
from tsckpt._core.slices import Box, extents_for, format_extents, whole_box, whole_extents
from tsckpt._core.text import listing
from tsckpt._core.types import Array
from tsckpt._formats.planning import Decoder, Layout, SmallTensors
from tsckpt._kernels.encoding._index import Entry
from tsckpt._kernels.engine._plan import EntryPlanner, Request, small_sizes, whole_requests
from tsckpt._storage.base import FileSystem
from tsckpt._storage.source import SourceFile
from tsckpt._transfer import reading
from tsckpt._transfer.plan import Extract, Payload, Plan
from tsckpt._transfer.workers import ONE_THREAD, SMALL_BYTES, Progress, ProgressTracker, Threads
from tsckpt._values.tree_spec import Branch

_ITEMSIZES = bytes(
    dtype.itemsize if (dtype := dtypes.BY_CODE.get(code)) and dtype.kind != "O" else 0
    for code in range(max(dtypes.BY_CODE) + 1)
)
_MAX_ITEMSIZE = max(_ITEMSIZES)


class Location(NamedTuple):
    """A checkpoint that has been found, but not opened."""

    format: str
    prefix: str  # the path by which it is known
    files: tuple[str, ...]  # those that opening it begins with
    precedence: int = 0  # where a folder or a pattern has several checkpoints, the lowest counts
    is_list: bool = False  # whether its one file only lists the shards

    @property
    def is_export(self) -> bool:
        """Such a file may lie beside a V1, V2 or DCP checkpoint, and is then not what is meant."""
        return self.precedence > 0


class ReadOptions(NamedTuple):
    """How an open checkpoint is read."""

    verify: bool  # whether tensor data is compared with its checksums
    threads: Threads


class Foreign(NamedTuple):
    """A tensor of a dtype that tsckpt lacks, whose bytes can be checked, compared and copied."""

    label: Any  # with which a sink of the same format describes them
    size: int
    payload: Payload


class FormatReader(abc.ABC):
    """The tensors of one open checkpoint. A subclass says where its format keeps their payloads.

    Its constructor opens the files and `read_index` reads them, so that a writer has little time to
    come between the opening of one file and the next.
    """

    entries: dict[str, Entry]  # in name order
    sources: list[SourceFile]  # all its files
    reopen: Callable[[list[int]], "FormatReader"]  # for unpickling; `open_reader` sets it
    has_checksums = False
    drops_versions = True  # without a structure, whether modules' versions may have been lost
    _kind_of_gap: type[CheckpointError] = InvalidArgumentError  # TensorFlow's ops may leave gaps

    def __init__(self, fs: FileSystem, location: Location, options: ReadOptions) -> None:
        self.fs, self.location, self.prefix = fs, location, location.prefix
        self.verify, self.threads = options
        self._is_closed = False
        # What is known to be missing from `entries`: a tensor, or if not even its name, a shard.
        self.missing: list[CheckpointError] = []
        self.unlisted_arrays: list[str] = []  # the paths of those that are plain values
        self.other_checkpoints: list[str] = []  # files that were taken for its shards, but are not
        self._notes: list[str] = []
        self._layouts: dict[str, Layout] = {}
        self._payloads: dict[tuple[str, int], Payload] = {}
        self._entry_planner: EntryPlanner | None = None

    @abc.abstractmethod
    def read_index(self) -> None:
        """Sets `entries`."""

    @abc.abstractmethod
    def fingerprint(self) -> list[int]:
        """Differs from that of any checkpoint with other values that takes this one's place."""

    @abc.abstractmethod
    def stored_bytes(self, name: str) -> int:
        """The room that the tensor takes in the files."""

    @abc.abstractmethod
    def file_of(self, name: str, number: int) -> str:
        """The path of the file that holds the tensor's stored slice of that number."""

    @abc.abstractmethod
    def _open_payload(self, name: str, dtype: DType, number: int, box: Box) -> Payload:
        """The tensor's stored slice of that number. Raises if its file is too small for it."""

    def read_metadata(self) -> Metadata:
        """A new copy each time."""
        return {}

    def read_tree_spec(self) -> Branch | None:
        """A new copy each time, or None if none is recorded."""
        return None

    def salvage_tree_spec(self) -> tuple[Branch | None, list[CheckpointError]]:
        """As much of it as is intact, and the problems of the rest."""
        try:
            return self.read_tree_spec(), []
        except DataLossError as error:
            return None, [error]

    def read_scalars(self, names: list[str]) -> list[Any]:
        """Return the Python value of each scalar tensor that is quick to read, and else None."""
        return [None] * len(names)

    def ties(self) -> dict[str, str]:
        """For each tensor whose bytes an earlier name has too, that name."""
        return {}

    def notes(self) -> list[str]:
        """About what the files hold that is left out or changed, though it is not damaged."""
        return list(self._notes)

    def listing_notes(self) -> list[str]:
        """With one more, for whoever takes only the tensors."""
        arrays, notes = self.unlisted_arrays, self.notes()
        if arrays:
            notes.append(f"NumPy arrays are plain values here, and no tensors: {listing(arrays)}")
        return notes

    def require_whole(self, starts: tuple[str, ...] = ("",)) -> None:
        """Raises if a tensor whose name has one of those starts is missing, or may be."""
        for loss in self.missing:
            if loss.tensor is None or loss.tensor.startswith(starts):
                raise without_frames(loss)

    def foreign(self, name: str) -> Foreign | None:
        """None for an ordinary tensor, and for one whose bytes mean nothing by themselves."""
        return None

    def index_problems(self) -> Iterator[CheckpointError]:
        """Check all that belongs to no listed tensor, such as the index, by reading it again."""
        return iter(())

    def _payloads_of_unreadable(self, name: str) -> list[Payload] | None:
        """What there is to check of a tensor that tsckpt cannot read, unless that is a fault."""
        return [foreign.payload] if (foreign := self.foreign(name)) else None

    def _can_hold(self, count: int, dtype: DType) -> bool:
        """Whether the files have room for that many elements, which slices could lie about."""
        return True

    def _small_decoder(self) -> Decoder | None:
        """A quick way to read small tensors, by offset and then by name, for one thread."""
        return None

    def _entries_point_at_elements(self, shards: list[SourceFile], has_crcs: bool) -> None:
        """Says that an unsliced entry of numbers stands for a little-endian `RawPayload`.

        Plans then come out the same, but are made far sooner.
        """
        self._entry_planner = EntryPlanner(
            self.entries, shards, has_crcs, _ITEMSIZES, dtypes.numpy_dtype
        )

    @property
    def has_found_its_files(self) -> bool:
        """If not, a writer may have come between locating and opening them."""
        return all(source.exists for source in self.sources)

    @property
    def index_sources(self) -> list[SourceFile]:
        """The files of which at least one is replaced when the checkpoint is."""
        return self.sources

    def close(self) -> None:
        self._is_closed = True
        for source in self.sources:
            source.close()
        self._payloads.clear()

    def require_open(self) -> None:
        if self._is_closed:
            raise InvalidArgumentError("the checkpoint is closed", path=self.prefix)

    def read(self, requests: list[Request], progress: Progress | None = None) -> list[Array]:
        """Read an array for each request."""
        self.require_open()
        tracker = ProgressTracker(progress, self.requested_bytes(requests) if progress else None)
        plan = self.plan(requests)
        reading.fill(plan, self.verify, self.threads, tracker)
        tracker.finish()
        return plan.arrays

    def read_in_this_thread(self, requests: list[Request]) -> list[Array]:
        """Read an array for each request without starting threads, for a caller that is one."""
        self.require_open()
        plan = self.plan(requests)
        reading.fill(plan, self.verify, ONE_THREAD)
        return plan.arrays

    def find_problems(
        self, names: Collection[str], tracker: ProgressTracker
    ) -> dict[str, list[CheckpointError]]:
        """Verify those tensors, and return the errors of each damaged one, in the same order."""
        self.require_open()
        plan, problems = self.plan_checks(names)
        by_name = defaultdict(list)
        for name, problem in (*problems, *reading.find_problems(plan, self.threads, tracker)):
            by_name[name].append(problem)
        return {name: by_name[name] for name in names if name in by_name}

    def __reduce__(self) -> tuple[Any, ...]:
        self.require_open()
        return self.reopen, (self._cached_fingerprint,)

    @functools.cached_property
    def _cached_fingerprint(self) -> list[int]:
        return self.fingerprint()

    def entry(self, name: str) -> Entry:
        try:
            return self.entries[name]
        except KeyError:
            near = near_names(str(name), list(self.entries))
        hint = f"; did you mean {' or '.join(map(repr, near))}?" if near else ""
        for loss in self.missing:
            if loss.tensor == name:
                raise without_frames(loss)
            if loss.tensor is None:
                hint = f", unless it is in {loss.path}: {loss.reason}"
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

    def array_bytes(self, names: Iterable[str]) -> int:
        """Return the size of those tensors as arrays, which is the unit of progress."""
        return self.requested_bytes(whole_requests(names))

    def requested_bytes(self, requests: Iterable[Request]) -> int:
        """The size of the arrays that they give, in which progress is counted."""
        total = 0
        for request in requests:
            entry = self.entry(request.name)
            count = math.prod(request.selection.shape if request.selection else entry.shape)
            if dtype := dtypes.BY_CODE.get(entry.dtype):
                total += count * dtype.itemsize
        return total

    def small_among(self, names: Iterable[str]) -> dict[str, int]:
        """The array bytes of each that is a small tensor of numbers."""
        return small_sizes(self.entries, names, _ITEMSIZES, SMALL_BYTES)

    def find_gap(self, name: str, ranges: Box) -> Box | None:
        """A part of the selection that is not stored."""
        layout = self._layout(name)
        return layout.find_gap(ranges, layout.touching(ranges))

    def payloads(self, name: str, ranges: Box) -> list[tuple[Box, Payload]]:
        """The stored slices that hold a selection. Raises unless the files can back all of it."""
        dtype, layout = self.dtype(name), self._layout(name)
        if len(ranges) > MAX_ARRAY_RANK:
            raise self._unreadable(name, f"NumPy allows no more than {MAX_ARRAY_RANK} axes")
        touching = layout.touching(ranges)
        if (gap := layout.find_gap(ranges, touching)) is not None:
            raise self._gap_error(name, gap)
        boxes = [layout.boxes[number] for number in touching]
        stored_count = sum(map(volume, boxes))
        is_partial = volume(ranges) < stored_count
        found = [
            (box, self._payload(name, dtype, number, box, keep=is_partial))
            for number, box in zip(touching, boxes, strict=True)
        ]
        if not self._can_hold(stored_count, dtype):
            fault = "has more elements than its files could hold"
            raise Subject(tensor=name).error(DataLossError, self.prefix, fault)
        return found

    def plan(self, requests: list[Request]) -> Plan:
        """A plan that fills an array for each request. Raises if any cannot be met."""
        arrays: list[Any] = [None] * len(requests)
        plan = Plan(arrays, [], [], [])
        for i in self._plan_from_entries(requests, arrays, plan):
            arrays[i] = self._plan_read(requests[i], plan)
        return plan

    def plan_checks(self, names: Iterable[str]) -> tuple[Plan, list[tuple[str, CheckpointError]]]:
        """A plan that checks those tensors, and by name, the problems that planning has found."""
        requests, plan = whole_requests(names), Plan([], [], [], [])
        problems = [
            (requests[i].name, without_frames(problem))
            for i in self._plan_from_entries(requests, None, plan)
            for problem in self._plan_check(requests[i].name, plan)
        ]
        return plan, problems

    def _plan_from_entries(
        self, requests: list[Request], arrays: list[Any] | None, plan: Plan
    ) -> list[int]:
        """Gives the positions of the requests that are left, in name order, as V1's blocks are."""
        left: Iterable[int] = range(len(requests))
        if self._entry_planner:
            left = self._entry_planner.plan(requests, arrays, plan.copies)
        in_order = sorted(left, key=lambda i: requests[i].name)
        if len(in_order) > 1 and (decode := self._small_decoder()):
            return self._plan_small(requests, in_order, arrays, plan, decode)
        return in_order

    def _plan_small(
        self,
        requests: list[Request],
        positions: list[int],
        arrays: list[Any] | None,
        plan: Plan,
        decode: Decoder,
    ) -> list[int]:
        """Plans one batch of those that are for the whole of a small tensor, and gives the rest."""
        names = (requests[i].name for i in positions if not requests[i].selection)
        sizes = self.small_among(filter(self.entries.__contains__, names))
        if not self._can_hold(sum(sizes.values()) // _MAX_ITEMSIZE, dtypes.BYTE):
            return positions  # the index lies, and nothing is to be allocated on its word
        tensors, left = [], []
        for i in positions:
            name, out = requests[i].name, requests[i].out
            size = 0 if requests[i].selection else sizes.get(name)
            if not size or not _is_stored_whole(entry := self.entries[name]):
                left.append(i)
                continue
            if arrays is not None:
                if out is None:
                    out = np.empty(entry.shape, dtypes.numpy_dtype(entry.dtype))
                arrays[i] = out
            tensors.append((name, size, out))
        tensors.sort(key=lambda tensor: self.entries[tensor[0]].offset)
        plan.batches.append(SmallTensors(tensors, decode, self._only_payload))
        return left

    def _only_payload(self, name: str) -> Payload:
        return self.payloads(name, whole_box(self.entries[name].shape))[0][1]

    def _plan_read(self, request: Request, plan: Plan) -> Array:
        name, array = request.name, request.out
        selection = request.selection or select(..., self.entry(name).shape)
        payloads = self.payloads(name, selection.ranges)
        if array is None:
            try:
                array = np.empty(selection.shape, self.dtype(name).numpy)
            except ValueError as error:  # too many axes, or empty with others past 2**63
                raise self._unreadable(name, str(error)) from None
        lined_up = array[selection.to_axes]
        for box, payload in payloads:
            share = region(selection.ranges, lined_up, box)
            if copy := payload.as_copy(share):
                plan.copies.append(copy)
            else:
                plan.extracts.append(Extract(name, payload, share, share.out.nbytes))
        return array

    def _plan_check(self, name: str, plan: Plan) -> Iterator[CheckpointError]:
        try:
            if (
                not self.entry(name).dtype
                and (found := self._payloads_of_unreadable(name)) is not None
            ):
                plan.extracts.extend(Extract(name, payload, None, 0) for payload in found)
                return
            dtype, layout = self.dtype(name), self._layout(name)
        except CheckpointError as error:
            yield error
            return
        if gap := find_gap(layout.boxes, whole_box(self.entries[name].shape)):
            yield self._gap_error(name, gap)
        for number, box in enumerate(layout.boxes):
            try:
                payload = self._open_payload(name, dtype, number, box)
            except CheckpointError as error:
                yield error
                continue
            if copy := payload.as_copy(None):
                plan.copies.append(copy)
            else:
                plan.extracts.append(Extract(name, payload, None, volume(box) * dtype.itemsize))

    def _payload(self, name: str, dtype: DType, number: int, box: Box, keep: bool) -> Payload:
        """One that is read in part is kept, as the next part gains from what it has learnt."""
        payload = self._payloads.get((name, number))
        if payload is None:
            payload = self._open_payload(name, dtype, number, box)
            if keep:
                self._payloads[name, number] = payload
        return payload

    def _layout(self, name: str) -> Layout:
        entry = self.entry(name)
        if not entry.slices:
            return Layout(entry)
        if name not in self._layouts:
            with about(self.prefix, name, AS_SENTENCE):
                self._layouts[name] = Layout(entry)
        return self._layouts[name]

    def _gap_error(self, name: str, gap: Box) -> CheckpointError:
        missing = format_extents(extents_for(gap, self.entries[name].shape))
        return self._kind_of_gap(
            f"is only partly stored; no slice covers '{missing}'",
            path=self.prefix,
            tensor=name,
            wording=AS_SENTENCE,
        )

    def _unreadable(self, name: str, cause: str) -> UnimplementedError:
        return UnimplementedError(
            f"cannot be read: {cause}", path=self.prefix, tensor=name, wording=AS_SENTENCE
        )


def _is_stored_whole(entry: Entry) -> bool:
    return len(entry.shape) <= MAX_ARRAY_RANK and entry.slices in (
        (),
        (whole_extents(entry.shape),),
    )
