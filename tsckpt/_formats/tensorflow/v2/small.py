"""Reads many small V2 tensors in few system calls."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from tsckpt._core import dtypes
from tsckpt._core.errors import Subject
from tsckpt._core.types import Array
from tsckpt._kernels import _small
from tsckpt._kernels._entry import Entry
from tsckpt._storage.source import Source
from tsckpt._transfer.workers import SMALL_BYTES, STEP_BYTES, Scratch

_GAP_WORTH_READING_BYTES = 16 << 10
_ITEMSIZES = bytes(
    dtype.itemsize if (dtype := dtypes.BY_CODE.get(code)) and dtype.kind != "O" else 0
    for code in range(max(dtypes.BY_CODE) + 1)
)


def read_small(
    shards: Sequence[Source], entries: list[Entry | None], verify: bool, arrays: list[Array | None]
) -> Iterator[int]:
    """Sets the items of `arrays` whose entries are small, plain and sound. Yields progress."""
    places = np.empty((len(entries), 3), np.int64)
    _small.survey(entries, _ITEMSIZES, SMALL_BYTES, places)
    shard, start, size = places.T
    file_sizes = np.array([*(source.size if source.exists else 0 for source in shards), 0])
    room = file_sizes[np.where((shard >= 0) & (shard < len(shards)), shard, -1)]
    order = np.flatnonzero((size > 0) & (start >= 0) & (start <= room - size))
    order = order[np.lexsort((start[order], shard[order]))]
    shard, start, size = places[order].T
    stop = start + size
    is_apart = (start[1:] - stop[:-1] > _GAP_WORTH_READING_BYTES) | (np.diff(shard) != 0)
    breaks = np.flatnonzero(is_apart | (np.diff(start // STEP_BYTES) != 0)) + 1

    scratch = Scratch()
    for low, high in itertools.pairwise([0, *breaks.tolist(), len(order)] if len(order) else []):
        offset = int(start[low])
        data = scratch.take(int(stop[low:high].max()) - offset)
        shards[shard[low]].read_into(offset, data, Subject("small tensors"))
        _small.unpack(
            data, offset, entries, order[low:high].tolist(), dtypes.numpy_dtype, verify, arrays
        )
        yield int(size[low:high].sum())
