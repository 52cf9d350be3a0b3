"""`FormatReader`: an open checkpoint of any format, which turns requests into read plans."""

import abc
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tsckpt._core import dtypes
from tsckpt._core.boxes import find_gap, volume
from tsckpt._core.dtypes import DType
from tsckpt._core.errors import (
    AS_SENTENCE,
    CheckpointError,
    DataLossError,
    InvalidArgumentError,
    Subject,
    UnimplementedError,
    add_context,
    error_context,
    without_traceback,
)
from tsckpt._core.limits import MAX_ARRAY_RANK
from tsckpt._core.metadata import Metadata
from tsckpt._core.names import tensor_not_found
from tsckpt._core.selection import region, select
from tsckpt._core.slices import Box, extents_for, format_extents, whole_box, whole_extents
from tsckpt._core.text import listing, varied_listing
from tsckpt._core.types import Array
from tsckpt._formats.planning import Decoder, SliceLayout, SmallTensorBatch
from tsckpt._kernels.encoding._index import Entry
from tsckpt._kernels.engine._engine import EntryPlanner, Request, small_sizes, whole_requests
from tsckpt._storage.base import ReadableFileSystem
from tsckpt._storage.source import SourceFile
from tsckpt._transfer import reading
from tsckpt._transfer.plan import Extract, Payload, Plan
from tsckpt._transfer.workers import ONE_THREAD, SMALL_BYTES, Progress, ProgressTracker, Threads
from tsckpt._values.saved import RankView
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
    files: tuple[str, ...]  # the files to open first, which may name others
    precedence: int = 0  # among several checkpoints in a folder or pattern, the lowest wins
    is_indexed: bool = False  # whether `files` is just a shard index (`.index.json`)

    @property
    def is_export(self) -> bool:
        """Whether it yields to a V1, V2 or DCP checkpoint beside it, as an export of one should."""
        return self.precedence > 0


class ReadOptions(NamedTuple):
    """How an open checkpoint is read."""

    verify: bool  # whether tensor data is compared with its checksums
    threads: Threads
    # Open V2's data files only when they are read. A rank of a large job needs few of them.
    opens_lazily: bool = False


class OpaqueTensor(NamedTuple):
    """An opaque tensor: tsckpt lacks its dtype, but can verify, compare and copy its bytes."""

    label: Any  # the dtype and shape, in the form that a writer of the same format needs
    size: int
    payload: Payload


class FormatReader(abc.ABC):
    """The tensors of one open checkpoint. A subclass says where its format stores each one.

    A tensor is stored as one or more slices, numbered from 0. A `Payload` reads one slice.

    The constructor only opens the files, and `read_index` then parses them. That leaves a
    concurrent writer little time to replace one file after another has been opened.
    """

    entries: dict[str, Entry]  # in name order
    sources: list[SourceFile]  # all its files
    reopen: Callable[[list[int]], "FormatReader"]  # for unpickling; `open_reader` sets it
    has_checksums = False
    warns_of_ranks = False  # even a lone load warns of the values that differed between ranks
    drops_versions = True  # with no tree spec, whether PyTorch module versions may have been lost
    _gap_error_type: type[CheckpointError] = InvalidArgumentError  # TensorFlow's ops may leave gaps

    def __init__(self, fs: ReadableFileSystem, location: Location, options: ReadOptions) -> None:
        self.fs, self.location, self.prefix = fs, location, location.prefix
        self.verify, self.threads = options.verify, options.threads
        self._is_closed = False
        # An error for each tensor known to be missing, or for a shard if its tensors are unknown.
        self.missing: list[CheckpointError] = []
        self.unlisted_arrays: list[str] = []  # the paths of NumPy arrays that count as plain values
        self.unknown_objects: dict[str, str] = {}  # what each pickled object is, if not rebuilt
        self.other_checkpoints: list[str] = []  # files that are only named like its shards
        self._notes: list[str] = []
        self._layouts: dict[Hashable, SliceLayout] = {}  # by name, and by shape and slices
        self._payloads: dict[tuple[str, int], Payload] = {}
        self._entry_planner: EntryPlanner | None = None

    @abc.abstractmethod
    def read_index(self) -> None:
        """Parse the files' index and set `entries`."""

    @abc.abstractmethod
    def stored_bytes(self, name: str) -> int:
        """Return the number of bytes that the tensor takes in the files."""

    @abc.abstractmethod
    def file_of(self, name: str, number: int) -> str:
        """Return the path of the file that holds slice `number` of the tensor."""

    @abc.abstractmethod
    def _open_payload(self, name: str, dtype: DType, number: int, box: Box) -> Payload:
        """Return the payload of slice `number`. Raise if its file is too small to hold it."""

    def fingerprint(self) -> list[int]:
        """Return numbers that change if the checkpoint is replaced by one with other values.

        A format with checksums returns those. The default is each file's inode, size and time, but
        not its device, whose number differs between machines.
        """
        stats = (source.stat for source in self.sources if source.stat)
        return [number for stat in stats for number in (stat.inode, stat.size, stat.modified)]

    def read_metadata(self) -> Metadata:
        """Return a new copy of the user's metadata."""
        return {}

    def read_tree_spec(self) -> Branch | None:
        """Return a new copy of the tree spec, or None if the checkpoint has none."""
        return None

    def salvage_tree_spec(self) -> tuple[Branch | None, list[CheckpointError]]:
        """Return the intact part of the tree spec, and the errors of the rest."""
        try:
            return self.read_tree_spec(), []
        except DataLossError as error:
            return None, [error]

    @functools.cached_property
    def rank_view(self) -> RankView:
        """What this reader gets of the values that differed between the ranks that saved them."""
        return RankView()

    def select_rank(self, rank: int, count: int) -> None:
        """Read one rank's own values from now on, if that many ranks saved the checkpoint."""
        return None

    def rank_notes(self) -> list[str]:
        """Return a note if ranks saved different values, for a caller that sees one version."""
        if not (differing := self.rank_view.differing):
            return []
        return [
            f"its {self.rank_view.saved_by} ranks saved different values for "
            f"{varied_listing(differing)}, and only the lowest rank's are used here"
        ]

    def use_page_cache(self, always: bool) -> None:
        """Say whether to do without direct I/O, so that other processes can share the reads."""
        for source in self.sources:
            source.may_bypass_cache = not always

    def read_scalars(self, names: list[str]) -> list[Any]:
        """Return each scalar tensor's Python value, or None where there is no fast path for it."""
        return [None] * len(names)

    def ties(self) -> dict[str, str]:
        """Map each tensor that shares its bytes with an earlier one to the first such name."""
        return {}

    def notes(self) -> list[str]:
        """Return notes about undamaged content that reading leaves out or changes."""
        return list(self._notes)

    def listing_notes(self) -> list[str]:
        """Return the notes for a caller that reads only tensors, and so misses plain arrays."""
        arrays, notes = self.unlisted_arrays, self.notes()
        if arrays:
            notes.append(f"NumPy arrays are plain values here, and no tensors: {listing(arrays)}")
        return notes

    def require_none_missing(self, prefixes: tuple[str, ...] = ("",)) -> None:
        """Raise if a tensor whose name has one of those prefixes is missing, or may be."""
        for error in self.missing:
            if error.tensor is None or error.tensor.startswith(prefixes):
                raise without_traceback(error)

    def opaque(self, name: str) -> OpaqueTensor | None:
        """Return the raw bytes of a tensor whose dtype tsckpt lacks.

        The result is None for an ordinary tensor, and if the bytes mean nothing by themselves.
        """
        return None

    def index_problems(self) -> Iterator[CheckpointError]:
        """Read again all that is part of no listed tensor, such as the index, and yield errors."""
        return iter(())

    def _payloads_of_unreadable(self, name: str) -> list[Payload] | None:
        """Return the payloads to verify for a tensor that tsckpt cannot read.

        None means that being unreadable is itself the problem to report.
        """
        return [opaque.payload] if (opaque := self.opaque(name)) else None

    def _can_hold(self, count: int, dtype: DType) -> bool:
        """Return whether the files could hold that many elements. An index may overstate them."""
        return True

    def _small_decoder(self) -> Decoder | None:
        """Return a fast decoder for small tensors, if the format has one.

        It is called on one thread, in order of offset and then of name.
        """
        return None

    def _use_entry_planner(self, shards: list[SourceFile], has_crcs: bool) -> None:
        """Plan reads of unsliced numeric tensors in compiled code, which is far faster.

        Call this only if each such entry stands for a little-endian `RawPayload`. The plans are
        then the same.
        """
        self._entry_planner = EntryPlanner(
            self.entries, shards, has_crcs, _ITEMSIZES, dtypes.numpy_dtype
        )

    @property
    def found_all_files(self) -> bool:
        """Whether all files exist. If not, a writer may have removed one after it was located."""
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
        """Read an array for each request without starting threads. Worker threads call this."""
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
        """Return a tensor's entry. Raise, with similar names as a hint, if there is none."""
        try:
            return self.entries[name]
        except KeyError:
            hint = ""
        for error in self.missing:
            if error.tensor == name:
                raise without_traceback(error)
            if error.tensor is None:
                hint = f", unless it is in {error.path}: {error.reason}"
        raise tensor_not_found(self.prefix, name, list(self.entries), hint)

    def dtype(self, name: str) -> DType:
        """Return a tensor's dtype. Raise `UnimplementedError` if tsckpt lacks it."""
        code = self.entry(name).dtype
        if code not in dtypes.BY_CODE:
            raise self._unreadable(name, f"tsckpt has no dtype for {self.dtype_name(name)}")
        return dtypes.BY_CODE[code]

    def dtype_name(self, name: str) -> str:
        """Return the name of a tensor's dtype, even if tsckpt lacks that dtype."""
        return dtypes.name_of(self.entry(name).dtype)

    def subject(self, name: str, number: int) -> Subject:
        """Return how error messages refer to slice `number` of the tensor."""
        slices = self.entries[name].slices
        return Subject(f"slice {format_extents(slices[number])}" if len(slices) > 1 else "", name)

    def array_bytes(self, names: Iterable[str]) -> int:
        """Return the size of those tensors as arrays, which is the unit of progress."""
        return self.requested_bytes(whole_requests(names))

    def requested_bytes(self, requests: Iterable[Request]) -> int:
        """Return the total size of the requested arrays, which is the unit of progress."""
        total = 0
        for request in requests:
            entry = self.entry(request.name)
            count = math.prod(request.selection.shape if request.selection else entry.shape)
            if dtype := dtypes.BY_CODE.get(entry.dtype):
                total += count * dtype.itemsize
        return total

    def small_among(self, names: Iterable[str]) -> dict[str, int]:
        """Return the array size in bytes of each small numeric tensor among those, by name."""
        return small_sizes(self.entries, names, _ITEMSIZES, SMALL_BYTES)

    def find_gap(self, name: str, ranges: Box) -> Box | None:
        """Return a part of the selection that no stored slice covers, or None."""
        layout, touching = self._touching(name, ranges)
        return layout.find_gap(ranges, touching)

    def payloads(self, name: str, ranges: Box) -> list[tuple[Box, Payload]]:
        """Return the box and payload of each stored slice that a selection touches.

        Raise if the selection is not fully stored, or if the files are too small to hold it.
        """
        dtype = self.dtype(name)
        if len(ranges) > MAX_ARRAY_RANK:
            raise self._unreadable(name, f"NumPy allows no more than {MAX_ARRAY_RANK} axes")
        layout, touching = self._touching(name, ranges)
        if (gap := layout.find_gap(ranges, touching)) is not None:
            raise self._gap_error(name, gap)
        boxes = list(map(layout.box, touching))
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
        """Return a plan that fills an array for each request. Raise if any cannot be met."""
        arrays: list[Any] = [None] * len(requests)
        plan = Plan(arrays, [], [], [])
        for i in self._plan_fast_paths(requests, arrays, plan):
            arrays[i] = self._plan_read(requests[i], plan)
        return plan

    def plan_checks(self, names: Iterable[str]) -> tuple[Plan, list[tuple[str, CheckpointError]]]:
        """Return a plan that verifies those tensors, and the (name, error) pairs found so far."""
        requests, plan = whole_requests(names), Plan([], [], [], [])
        problems = [
            (requests[i].name, without_traceback(problem))
            for i in self._plan_fast_paths(requests, None, plan)
            for problem in self._plan_check(requests[i].name, plan)
        ]
        return plan, problems

    def _plan_fast_paths(
        self, requests: list[Request], arrays: list[Any] | None, plan: Plan
    ) -> list[int]:
        """Plan the requests that have a fast path, and return the positions of the others.

        Those come in name order, which is the order of V1's blocks. If `arrays` is None, the plan
        only verifies.
        """
        remaining: Iterable[int] = range(len(requests))
        if self._entry_planner:
            remaining = self._entry_planner.plan(requests, arrays, plan.copies)
        in_order = sorted(remaining, key=lambda i: requests[i].name)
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
        """Plan one batch for the requests of whole small tensors, and return the others."""
        names = (requests[i].name for i in positions if not requests[i].selection)
        sizes = self.small_among(filter(self.entries.__contains__, names))
        if not self._can_hold(sum(sizes.values()) // _MAX_ITEMSIZE, dtypes.BYTE):
            return positions  # the index overstates the sizes, so allocate nothing for it
        tensors, remaining = [], []
        for i in positions:
            name, out = requests[i].name, requests[i].out
            size = 0 if requests[i].selection else sizes.get(name)
            if not size or not _is_stored_whole(entry := self.entries[name]):
                remaining.append(i)
                continue
            if arrays is not None:
                if out is None:
                    out = np.empty(entry.shape, dtypes.numpy_dtype(entry.dtype))
                arrays[i] = out
            tensors.append((name, size, out))
        tensors.sort(key=lambda tensor: self.entries[tensor[0]].offset)
        plan.batches.append(SmallTensorBatch(tensors, decode, self._whole_payload))
        return remaining

    def _whole_payload(self, name: str) -> Payload:
        return self.payloads(name, whole_box(self.entries[name].shape))[0][1]

    def _plan_read(self, request: Request, plan: Plan) -> Array:
        """Add one request to the plan, and return the array that it will fill."""
        name, array = request.name, request.out
        selection = request.selection or select(..., self.entry(name).shape)
        payloads = self.payloads(name, selection.ranges)
        if array is None:
            try:
                array = np.empty(selection.shape, self.dtype(name).numpy)
            except ValueError as error:  # too many axes, or empty with others past 2**63
                raise self._unreadable(name, str(error)) from None
        aligned = array[selection.to_axes]
        for box, payload in payloads:
            part = region(selection.ranges, aligned, box)
            if copy := payload.as_copy(part):
                plan.copies.append(copy)
            else:
                plan.extracts.append(Extract(name, payload, part, part.out.nbytes))
        return array

    def _plan_check(self, name: str, plan: Plan) -> Iterator[CheckpointError]:
        """Add the verification of one tensor to the plan, and yield the errors found so far."""
        try:
            if (
                not self.entry(name).dtype
                and (found := self._payloads_of_unreadable(name)) is not None
            ):
                plan.extracts.extend(Extract(name, payload, None, 0) for payload in found)
                return
            dtype = self.dtype(name)
            with error_context(self.prefix, name, AS_SENTENCE):
                boxes = self._layout(name).all_boxes()
        except CheckpointError as error:
            yield error
            return
        if gap := find_gap(boxes, whole_box(self.entries[name].shape)):
            yield self._gap_error(name, gap)
        for number, box in enumerate(boxes):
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
        """Return a slice's payload, and cache it if `keep` is set.

        A partial read asks for that, as the next one can reuse what the payload has parsed.
        """
        payload = self._payloads.get((name, number))
        if payload is None:
            payload = self._open_payload(name, dtype, number, box)
            if keep:
                self._payloads[name, number] = payload
        return payload

    def _touching(self, name: str, ranges: Box) -> tuple[SliceLayout, list[int]]:
        """Return a tensor's layout, and the numbers of its slices that a selection touches."""
        try:
            return (layout := self._layout(name)), layout.touching(ranges)
        except DataLossError as error:
            add_context(error, self.prefix, name, AS_SENTENCE)
            raise

    def _layout(self, name: str) -> SliceLayout:
        entry = self.entry(name)
        if not entry.slices:
            return SliceLayout(entry)
        if name not in self._layouts:
            key = entry.shape, entry.slices  # a job cuts all tensors of one shape alike
            self._layouts[name] = self._layouts[key] = self._layouts.get(key) or SliceLayout(entry)
        return self._layouts[name]

    def _gap_error(self, name: str, gap: Box) -> CheckpointError:
        missing = format_extents(extents_for(gap, self.entries[name].shape))
        return self._gap_error_type(
            f"is only partly stored; no slice covers '{missing}'",
            path=self.prefix,
            tensor=name,
            wording=AS_SENTENCE,
        )

    def _unreadable(self, name: str, cause: str) -> UnimplementedError:
        return UnimplementedError(
            f"cannot be read: {cause}", path=self.prefix, tensor=name, wording=AS_SENTENCE
        )


def ties_among(stored: Iterable[tuple[str, Hashable]]) -> dict[str, str]:
    """Return what `FormatReader.ties` does, given each name with a key for where it is stored."""
    first_names: dict[Hashable, str] = {}
    found = {name: first_names.setdefault(key, name) for name, key in stored}
    return {name: first for name, first in found.items() if name != first}


def _is_stored_whole(entry: Entry) -> bool:
    return len(entry.shape) <= MAX_ARRAY_RANK and entry.slices in (
        (),
        (whole_extents(entry.shape),),
    )
