"""Connects the handlers to a format reader: finds the saved state, and batches their reads."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from tsckpt import _copy
from tsckpt._core.boxes import cut, sub_box, volume
from tsckpt._core.dtypes import DType
from tsckpt._core.errors import warn
from tsckpt._core.names import tensor_not_found
from tsckpt._core.selection import Selection
from tsckpt._core.slices import Box, Shape, shape_of, whole_box
from tsckpt._core.types import Array
from tsckpt._formats.reader import FormatReader
from tsckpt._formats.registry import format_of
from tsckpt._kernels.engine._engine import Request, whole_requests
from tsckpt._restore import sharing
from tsckpt._restore.casting import CastingReads, needs_cast, stored_box
from tsckpt._transfer import reading
from tsckpt._transfer.plan import Plan
from tsckpt._transfer.workers import Progress, ProgressTracker
from tsckpt._values.building import contradiction
from tsckpt._values.read_queue import HOST, DeviceArray, Memory, ReadQueue, Thunk
from tsckpt._values.saved import Cursor, SavedTree
from tsckpt._values.tree_spec import Branch

UPLOAD_BYTES = 64 << 20  # the host buffer through which all uploads to accelerators pass
_BATCH_BYTES = 256 << 20  # new arrays are read in such batches, so converted ones can be freed
_ALIGNMENT = 64
_MIN_PRIVATE_SHARE = 0.9


def saved_state(reader: FormatReader) -> Cursor:
    """Return a cursor at the root of a checkpoint's saved state."""

    def read_tree_spec() -> Branch | None:
        tree_spec = reader.read_tree_spec()
        for note in reader.notes():
            warn(f"{reader.prefix}: {note}")
        return tree_spec

    is_flattened = format_of(reader).flattens_states
    drops_versions, ranks = reader.drops_versions, reader.rank_view
    return Cursor(SavedTree(reader.entries, read_tree_spec, is_flattened, drops_versions, ranks))


class _Round(NamedTuple):
    """Reads that run together, and the uploads to an accelerator that follow them."""

    plan: Plan
    casts: list[Request]
    uploads: list[Callable[[], object]]


class BatchedReads:
    """Implements `ReadQueue` for a format reader, with as few read plans as possible.

    Once all reads are queued, call `read_new` and then `read_in_place`. Only the latter changes the
    caller's memory. If tensors are renamed, `stored_names` maps all new names to the reader's.
    """

    def __init__(
        self,
        reader: FormatReader,
        stored_names: dict[str, str] | None = None,
        may_cast: bool = False,
    ) -> None:
        self._reader, self.path = reader, reader.prefix
        self._stored_names, self._casting = stored_names, CastingReads(reader)
        self._may_cast = may_cast  # if not, no time is spent comparing the arrays' dtypes
        self._new: list[tuple[Request, Callable[[Array], object]]] = []
        self._scalars: list[tuple[list[str], list[Any]]] = []
        self._in_place: list[Request] = []
        self._on_devices: list[tuple[str, Box, DeviceArray]] = []
        self._other_targets: list[sharing.Target] = []  # memory that `_in_place` does not cover
        self._uploaded: set[Memory] = set()
        self._rounds: list[_Round] = []
        self._tracker = ProgressTracker()

    def has(self, name: str) -> bool:
        return name in (self._stored_names or self._reader.entries)

    def describe(self, name: str) -> tuple[Shape, DType]:
        name = self._stored(name)
        return self._reader.entry(name).shape, self._reader.dtype(name)

    def canonical_name(self, name: str) -> str:
        return self._ties.get(name := self._stored(name), name)

    def read(self, name: str, box: Box | None, take: Callable[[Array], object]) -> None:
        self._new.append((Request(self._stored(name), _selection_of(box)), take))

    def array(self, name: str, convert: Callable[[Array], Any] | None = None) -> Thunk:
        values: list[Any] = []
        self.read(name, None, lambda array: values.append(convert(array) if convert else array))
        return lambda: values[0]

    def scalars(self, names: list[str]) -> Thunk:
        values: list[Any] = []
        if names:
            stored = list(map(self._stored, names)) if self._stored_names else names
            self._scalars.append((stored, values))
        return lambda: values

    def fill(self, name: str, box: Box | None, out: Array) -> None:
        self._in_place.append(Request(self._stored(name), _selection_of(box), out))

    def upload(self, name: str, box: Box | None, out: DeviceArray, memory: Memory | None) -> None:
        if memory not in self._uploaded:  # tied weights are read once
            outer = whole_box(out.shape) if box is None else box
            self._on_devices.append((self._stored(name), outer, out))
        if memory is not None:
            self._uploaded.add(memory)
            self.expect_copy(name, box, memory)

    def expect_copy(self, name: str, box: Box | None, memory: Memory) -> None:
        box = whole_box(memory.shape) if box is None else box
        self._other_targets.append(sharing.Target(self._stored(name), box, memory))

    def require_stored(self, name: str) -> None:
        self._reader.payloads(self._stored(name), whole_box(self.describe(name)[0]))

    def run_now(self, plan: Callable[[ReadQueue], Thunk]) -> Any:
        value = plan(reads := BatchedReads(self._reader, self._stored_names))
        reads.read_new()
        reads.read_in_place()
        return value()

    def conflicts(self) -> Iterator[sharing.Conflict]:
        """Yield a conflict wherever targets that share memory would get different values."""
        new_names = {old: new for new, old in (self._stored_names or {}).items()}
        for group in self._overlapping:
            targets = list(map(self._target, group))
            for name, reason, names in sharing.conflicts(self._reader, targets, self._ties):
                first, *rest = (new_names.get(one, one) for one in (name, *names))
                yield sharing.Conflict(first, reason, rest)

    def total_bytes(self) -> int:
        """Return the total size of the queued reads."""
        requests = [request for request, _ in self._new] + list(
            itertools.chain(*self._in_place_rounds)
        )
        requests += (request for names, _ in self._scalars for request in whole_requests(names))
        requests += (Request(name, Selection.of(box)) for name, box, _ in self._on_devices)
        return self._reader.requested_bytes(requests)

    def private_boxes(self) -> list[tuple[str, Box]] | None:
        """Return the parts of tensors that are to be read, or None if whole tensors weigh much.

        Other ranks are likely to read those whole tensors too.
        """
        requests = [*(request for request, _ in self._new), *self._in_place]
        boxes = [(one.name, one.selection.ranges) for one in requests if one.selection]
        boxes += ((name, box) for name, box, _ in self._on_devices)
        reader = self._reader
        parts = [(name, box) for name, box in boxes if shape_of(box) != reader.entry(name).shape]
        size = sum(volume(box) * reader.dtype(name).itemsize for name, box in parts)
        return parts if size > _MIN_PRIVATE_SHARE * self.total_bytes() else None

    def read_new(self, progress: Progress | None = None) -> None:
        """Run the reads into new memory.

        This plans the in-place reads too, so a truncated file raises before anything is
        overwritten.
        """
        reader = self._reader
        self._rounds = [self._round(some, []) for some in self._in_place_rounds]
        self._rounds += self._uploads()
        if progress:
            self._tracker = ProgressTracker(progress, self.total_bytes())
        self._read_scalars()
        ends = itertools.accumulate(reader.requested_bytes([request]) for request, _ in self._new)
        for _, batch in itertools.groupby(self._new, lambda _: next(ends) // _BATCH_BYTES):
            requests, takers = zip(*batch, strict=True)
            self._run(plan := reader.plan(list(requests)))
            for take, array in zip(takers, plan.arrays, strict=True):
                take(array)
            del plan, array

    def require_casts_in_range(self) -> None:
        """Raise now if a cast in `read_in_place` would overflow, at the cost of a second read."""
        self._casting.require_in_range([cast for one in self._rounds for cast in one.casts])

    def read_in_place(self) -> None:
        """Run the reads into existing arrays, and the uploads to accelerators."""
        for plan, casts, uploads in self._rounds:
            self._run(plan)
            self._casting.read(casts, self._tracker)
            for upload in uploads:
                upload()
        self._tracker.finish()

    def _stored(self, name: str) -> str:
        """Return the reader's name for a tensor."""
        if self._stored_names is None:
            return name
        if name not in self._stored_names:
            raise tensor_not_found(self.path, name, sorted(self._stored_names))
        return self._stored_names[name]

    def _round(self, requests: list[Request], uploads: list[Callable[[], object]]) -> _Round:
        """Plan some in-place reads. This raises if the files are too small for any."""
        casts = [one for one in requests if needs_cast(self._reader, one)] if self._may_cast else []
        for request in casts:
            self._reader.payloads(request.name, stored_box(request))
        ids = set(map(id, casts))
        exact = [one for one in requests if id(one) not in ids] if casts else requests
        return _Round(self._reader.plan(exact), casts, uploads)

    def _read_scalars(self) -> None:
        if not self._scalars:
            return
        reader, names = self._reader, [name for some, _ in self._scalars for name in some]
        found = reader.read_scalars(names)
        left = [i for i, value in enumerate(found) if value is None] if None in found else []
        self._run(plan := reader.plan(whole_requests(names[i] for i in left)))
        for i, array in zip(left, plan.arrays, strict=True):
            if array.ndim:
                raise contradiction(self.path, names[i], "scalar", "it has too many axes")
            found[i] = array.item()
        items = iter(found)
        for some, values in self._scalars:
            values += itertools.islice(items, len(some))

    def _run(self, plan: Plan) -> None:
        reading.fill(plan, self._reader.verify, self._reader.threads, self._tracker)

    @functools.cached_property
    def _ties(self) -> dict[str, str]:
        return self._reader.ties()

    @functools.cached_property
    def _overlapping(self) -> list[list[int]]:
        """The groups of targets that may share memory. `_target` turns a number into a target."""
        spans = [
            (HOST, *_copy.bounds(request.out), number)
            for number, request in enumerate(self._in_place)
            if request.out is not None and request.out.size
        ]
        others = enumerate(self._other_targets, len(self._in_place))
        spans += ((one.memory.device, *one.memory.bounds(), number) for number, one in others)
        return sharing.overlapping(spans)

    def _target(self, number: int) -> sharing.Target:
        """Return a target by its index in `_in_place` followed by `_other_targets`."""
        if number >= len(self._in_place):
            return self._other_targets[number - len(self._in_place)]
        request = self._in_place[number]
        assert request.out is not None
        return sharing.Target(request.name, stored_box(request), Memory.of(request.out))

    @functools.cached_property
    def _in_place_rounds(self) -> list[list[Request]]:
        """The in-place reads, split into rounds so that no two threads write the same memory."""
        round_of: dict[int, int | None] = {}
        for group in self._overlapping:
            own = [number for number in group if number < len(self._in_place)]
            distinct = {self._target(number).memory: number for number in own}  # ties are read once
            round_of |= dict.fromkeys(own) | {n: index for index, n in enumerate(distinct.values())}
        if not round_of:
            return [self._in_place]
        rounds: dict[int | None, list[Request]] = {}
        for number, request in enumerate(self._in_place):
            rounds.setdefault(round_of.get(number, 0), []).append(request)
        return [requests for index, requests in rounds.items() if index is not None]

    def _uploads(self) -> Iterator[_Round]:
        """Yield the rounds for the arrays on accelerators, which all share one buffer."""
        if not (arrays := [out for _, _, out in self._on_devices]):
            return
        size = min(
            sum(math.prod(out.shape) * out.itemsize + _ALIGNMENT for out in arrays), UPLOAD_BYTES
        )
        buffer = max(arrays, key=lambda out: out.can_pin).new_buffer(size)
        requests: list[Request] = []
        uploads: list[Callable[[], object]] = []
        used = 0
        for name, outer, out in self._on_devices:
            for box in cut(whole_box(out.shape), size // out.itemsize):
                if used + (nbytes := volume(box) * out.itemsize) > size:
                    yield self._round(requests, uploads)
                    requests, uploads, used = [], [], 0
                staged, upload = out.stage(box, buffer, used)
                requests.append(Request(name, Selection.of(sub_box(outer, box)), staged))
                uploads.append(upload)
                used = min(used + nbytes + -nbytes % _ALIGNMENT, size)
        yield self._round(requests, uploads)


def _selection_of(box: Box | None) -> Selection | None:
    return None if box is None else Selection.of(box)
