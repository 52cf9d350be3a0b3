"""Reads long runs of scalar tensors straight into Python's values, with no array for each."""

import itertools
from typing import Any

import numpy as np

from tsckpt._core.errors import Subject
from tsckpt._kernels.encoding import _scalars
from tsckpt._kernels.encoding._index import Entry
from tsckpt._storage.source import SourceFile

MIN_RUN = 64  # fewer are left to the engine, which makes its reads side by side
_MAX_GAP_BYTES = 4096
_READ_BYTES = 16 << 20


def read_scalars(entries: list[Entry], shards: list[SourceFile]) -> list[Any]:
    """Return each entry's value, or None where it has to be read, or refused, in the usual way."""
    values: list[Any] = [None] * len(entries)
    places = _scalars.places_of(entries)
    order = np.lexsort((places[:, 1], places[:, 0]))
    shard, start, end = places[order].T
    is_apart = (start[1:] - end[:-1] > _MAX_GAP_BYTES) | (np.diff(start // _READ_BYTES) != 0)
    breaks = np.flatnonzero(is_apart | (np.diff(shard) != 0)) + 1
    for first, stop in itertools.pairwise([0, *breaks.tolist(), len(entries)]):
        if stop - first >= MIN_RUN and 0 <= shard[first] < len(shards):
            source, low, high = shards[shard[first]], int(start[first]), int(end[first:stop].max())
            if source.exists and high <= source.size:
                data = source.read(low, high - low, Subject("its plain values"))
                _scalars.decode(data, low, entries, order[first:stop].tolist(), values)
    return values
