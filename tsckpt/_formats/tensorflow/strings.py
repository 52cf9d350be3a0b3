"""Batches and concatenates strings, for both V1 and V2."""

from collections.abc import Iterator

import numpy as np

from tsckpt._core.types import Array
from tsckpt._kernels.encoding import _strings, _wire
from tsckpt._transfer.output import Stream
from tsckpt._transfer.workers import SEGMENT_BYTES, Scratch


def batches(starts: Array, stops: Array, span: int) -> Iterator[slice]:
    """Group strings, given by ascending byte offsets, into slices within `span` bytes each.

    A longer string is a batch by itself.
    """
    first = 0
    while first < len(starts):
        last = max(int(stops.searchsorted(starts[first] + np.uint64(span), "right")), first + 1)
        yield slice(first, last)
        first = last


def string_stream(strings: Array, lengths: Array, field: int = 0) -> Stream:
    """Return a stream of the strings back to back.

    If `field` is set, each is encoded as that protobuf field, whose tag must take one byte.
    """
    flat, sizes = np.ascontiguousarray(strings).reshape(-1), lengths
    if field:
        varint_limits = np.uint64(128) ** np.arange(1, 9, dtype=np.uint64)
        sizes = lengths + (2 + varint_limits.searchsorted(lengths, "right")).astype(np.uint64)
    stops = np.cumsum(sizes)
    starts = stops - sizes

    parts: list[slice | bytes] = []
    part_sizes: list[int] = []
    for batch in batches(starts, stops, SEGMENT_BYTES):
        size = int(stops[batch.stop - 1] - starts[batch.start])
        if size <= SEGMENT_BYTES:
            parts.append(batch)
            part_sizes.append(size)
        else:  # one long string, which need not be copied
            string = flat[batch.start]
            head = _wire.field_head(field, len(string)) if field else b""
            parts += head, string
            part_sizes += len(head), size - len(head)

    def make(number: int, _: Scratch) -> bytes:
        part = parts[number]
        return _strings.join(flat[part], field) if isinstance(part, slice) else part

    return Stream.in_parts(part_sizes, make, strings.nbytes)
