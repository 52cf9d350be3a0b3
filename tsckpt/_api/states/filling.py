"""Gathers all the reads of one load, so that the caller's memory changes only in the last stage."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

from tsckpt import _copy
from tsckpt._api.handle import Handle
from tsckpt._core.boxes import cut
from tsckpt._core.selection import Selection
from tsckpt._core.slices import Box, shape_of, whole_box
from tsckpt._core.types import Array
from tsckpt._kernels._plan import Request
from tsckpt._transfer import reading
from tsckpt._transfer.plan import Plan
from tsckpt._transfer.workers import Meter, Progress
from tsckpt._values import adapters
from tsckpt._values.adapters import pytorch_devices
from tsckpt._values.adapters.pytorch_devices import HostBuffer

Later: TypeAlias = Callable[[], Any]  # gives a value once the reads are done

UPLOAD_BYTES = 64 << 20  # of pinned memory, through which all passes to an accelerator
_NEW_BYTES = 256 << 20  # that are read before they are handed on, and perhaps copied and freed
_ALIGNMENT = 64


class _Round(NamedTuple):
    """Reads that are made together, and the copies to an accelerator that follow them."""

    plan: Plan
    uploads: list[tuple[Any, Any]]  # each a part of a tensor there, and its values on the host


class Filling:
    """First ask for all that is wanted. Then call `read_new`, and then `read_in_place`."""

    def __init__(self, handle: Handle) -> None:
        self._handle, self._catalog = handle, handle.catalog
        self._new: list[tuple[Request, Callable[[Array], object]]] = []
        self._in_place: list[Request] = []
        self._on_devices: list[tuple[str, Box, Any]] = []
        self._rounds: list[_Round] = []
        self._meter = Meter()
        self.targets: list[Any] = []  # the caller's own tensors among those

    def new(self, name: str, selection: Selection | None, take: Callable[[Array], object]) -> None:
        self._new.append((Request(name, selection), take))

    def array(self, name: str, convert: Callable[[Array], Any] | None = None) -> Later:
        """A whole tensor, as a new array."""
        values: list[Any] = []
        self.new(name, None, lambda array: values.append(convert(array) if convert else array))
        return lambda: values[0]

    def in_place(self, name: str, selection: Selection | None, out: Array) -> None:
        self._in_place.append(Request(name, selection, out))

    def on_device(self, name: str, selection: Selection | None, tensor: Any) -> None:
        box = selection.ranges if selection else whole_box(tuple(tensor.shape))
        self._on_devices.append((name, box, tensor))

    def read_new(self, progress: Progress | None = None) -> None:
        """Also plans the other reads, and so raises now for a file that is too short for them."""
        catalog, turns = self._catalog, _turns(self._in_place)
        self._rounds = [_Round(catalog.plan(some), []) for some in turns] + list(self._uploads())
        sizes = [catalog.array_bytes([request]) for request, _ in self._new]
        if progress:
            on_devices = sum(tensor.nbytes for _, _, tensor in self._on_devices)
            total = sum(sizes) + sum(map(catalog.array_bytes, turns)) + on_devices
            self._meter = Meter(progress, total)
        ends = itertools.accumulate(sizes)
        for _, batch in itertools.groupby(self._new, lambda _: next(ends) // _NEW_BYTES):
            requests, takers = zip(*batch, strict=True)
            self._run(plan := catalog.plan(list(requests)))
            for take, array in zip(takers, plan.arrays, strict=True):
                take(array)
            del plan, array

    def read_in_place(self) -> None:
        for target in self.targets:
            adapters.note_change(target)
        for plan, uploads in self._rounds:
            self._run(plan)
            for part, values in uploads:
                part.copy_(values)  # which returns once the buffer is free again
        self._meter.finish()

    def _run(self, plan: Plan) -> None:
        reading.fill(plan, self._catalog.verify, self._handle.threads, self._meter)

    def _uploads(self) -> Iterator[_Round]:
        """All rounds share one buffer."""
        if not (tensors := [tensor for _, _, tensor in self._on_devices]):
            return
        size = min(sum(tensor.nbytes + _ALIGNMENT for tensor in tensors), UPLOAD_BYTES)
        buffer = HostBuffer(size, any(map(pytorch_devices.can_pin, tensors)))
        requests: list[Request] = []
        uploads: list[tuple[Any, Any]] = []
        used = 0
        for name, outer, tensor in self._on_devices:
            for box in cut(whole_box(shape_of(outer)), size // tensor.element_size()):
                part = pytorch_devices.part_of(tensor, box)
                if used + part.nbytes > size:
                    yield _Round(self._catalog.plan(requests), uploads)
                    requests, uploads, used = [], [], 0
                values, out = buffer.take(used, part)
                ranges = tuple(a[b.start : b.stop] for a, b in zip(outer, box, strict=True))
                requests.append(Request(name, Selection(ranges, out.shape), out))
                uploads.append((part, values))
                used = min(used + part.nbytes + -part.nbytes % _ALIGNMENT, size)
        yield _Round(self._catalog.plan(requests), uploads)


def _turns(requests: list[Request]) -> list[list[Request]]:
    """Threads must not fill the same memory at once, so arrays that may overlap take turns.

    Of those that are one and the same, as tied weights are, only the last is read.
    """
    spans = sorted(
        (*_copy.bounds(request.out), number)
        for number, request in enumerate(requests)
        if request.out is not None and request.out.size
    )
    groups: list[list[int]] = []
    end = 0
    for low, high, number in spans:
        if low >= end:
            groups.append([])
        groups[-1].append(number)
        end = max(end, high)
    if len(groups) == len(spans):
        return [requests]
    turns: dict[int, list[Request]] = {}
    for group in groups:
        members = [requests[number] for number in sorted(group)]
        last_of_each = {_layout(request.out): request for request in members}
        kept = (request for request in members if last_of_each[_layout(request.out)] is request)
        for turn, request in enumerate(kept):
            turns.setdefault(turn, []).append(request)
    return list(turns.values())


def _layout(array: Any) -> tuple[Any, ...]:
    return _copy.bounds(array), array.shape, array.strides
