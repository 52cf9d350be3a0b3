"""Reads floats into arrays of another float type, in bounded memory."""

import functools
import math
from collections.abc import Callable, Iterator

from tsckpt._core import casts, dtypes
from tsckpt._core.boxes import cut, sub_box, volume
from tsckpt._core.dtypes import DType
from tsckpt._core.errors import error_context
from tsckpt._core.selection import Selection, region
from tsckpt._core.slices import Box, shape_of, view, whole_box
from tsckpt._core.types import Array
from tsckpt._formats.reader import FormatReader
from tsckpt._kernels.engine._engine import Copy, Request
from tsckpt._transfer import copying, reading, workers
from tsckpt._transfer.workers import ProgressTracker, Scratch, Task

BUFFER_BYTES = 32 << 20
_TASK_ELEMENTS = 1 << 19
_ALIGNMENT = 64

_Convert = Callable[[Array, DType, Array, DType], None]


def needs_cast(reader: FormatReader, request: Request) -> bool:
    return request.out is not None and request.out.dtype != reader.dtype(request.name).numpy


def stored_box(request: Request) -> Box:
    """Return the part of its tensor that a request with an `out` array reads."""
    assert request.out is not None
    return request.selection.ranges if request.selection else whole_box(request.out.shape)


class CastingReads:
    """Runs the requests whose `out` has another dtype than their tensor."""

    def __init__(self, reader: FormatReader) -> None:
        self._reader, self._buffer = reader, Scratch()

    def read(self, requests: list[Request], tracker: ProgressTracker) -> None:
        """Fill the requests' arrays, and raise `InvalidArgumentError` if a value overflows."""
        reader = self._reader
        planned = [(request, self._rounding_copies(request)) for request in requests]
        copies = [copy for _, some in planned for copy in some]
        copying.run(copies, reader.verify, reader.threads, tracker)
        self._run([request for request, some in planned if not some], casts.cast_floats, tracker)
        unsure = [request for request, some in planned if any(copy.is_not_finite for copy in some)]
        self._run(unsure, casts.cast_floats, ProgressTracker())

    def require_in_range(self, requests: list[Request]) -> None:
        """Raise if `read` would find an overflow. This reads the tensors, but fills nothing."""

        def check(array: Array, source: DType, out: Array, target: DType) -> None:
            casts.require_in_range(array, source, target)

        narrowing = [one for one in requests if casts.may_overflow(*self._dtypes(one))]
        self._run(narrowing, check, ProgressTracker())

    def _rounding_copies(self, request: Request) -> list[Copy]:
        """Return copies by which the engine casts as it reads, or none if it cannot.

        It can for the usual cast, from float32 to bfloat16, of whole rows into a contiguous array.
        """
        if [dtype.name for dtype in self._dtypes(request)] != ["float32", "bfloat16"]:
            return []
        assert request.out is not None
        copies, ranges = [], stored_box(request)
        for box, payload in self._reader.payloads(request.name, ranges):
            part = region(ranges, request.out, box)
            has_whole_rows = part.out.shape[1:] == part.shape[1:] and part.out.flags.c_contiguous
            if not (has_whole_rows and payload.plain_bytes() and (copy := payload.as_copy(part))):
                return []
            copy.round_from(part.ranges[0].start * math.prod(part.shape[1:]) if box else 0)
            copies.append(copy)
        return copies

    def _run(self, requests: list[Request], convert: _Convert, tracker: ProgressTracker) -> None:
        """Read as many blocks as the buffer holds, convert them, and repeat."""
        if not requests:
            return
        reader = self._reader
        size = min(reader.requested_bytes(requests) + _ALIGNMENT * len(requests), BUFFER_BYTES)
        buffer = self._buffer.array(size, dtypes.BYTE.numpy)
        staged: list[Request] = []
        tasks: list[Task] = []

        def flush() -> None:
            reading.fill(reader.plan(staged), reader.verify, reader.threads, tracker)
            workers.run(tasks, reader.threads.for_cpu)
            staged.clear()
            tasks.clear()

        used = 0
        for request in requests:
            source, outer = reader.dtype(request.name), stored_box(request)
            for box in cut(whole_box(shape_of(outer)), size // source.itemsize):
                if used + (nbytes := volume(box) * source.itemsize) > size:
                    flush()
                    used = 0
                block = buffer[used : used + nbytes].view(source.numpy).reshape(shape_of(box))
                staged.append(Request(request.name, Selection.of(sub_box(outer, box)), block))
                tasks += self._tasks(convert, request, box, block)
                used = min(used + nbytes + -nbytes % _ALIGNMENT, size)
        flush()

    def _tasks(self, convert: _Convert, request: Request, box: Box, block: Array) -> Iterator[Task]:
        """Yield the tasks that convert a block, which is for that box of the request's array."""
        assert request.out is not None
        out, (source, target) = view(request.out, box), self._dtypes(request)

        def task(part: Box, _: Scratch) -> int:
            with error_context(self._reader.prefix, request.name):
                convert(view(block, part), source, view(out, part), target)
            return 0

        parts = cut(whole_box(block.shape), _TASK_ELEMENTS)
        return (functools.partial(task, part) for part in parts)

    def _dtypes(self, request: Request) -> tuple[DType, DType]:
        assert request.out is not None
        return self._reader.dtype(request.name), dtypes.resolve(request.out.dtype)
