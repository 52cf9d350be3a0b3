"""Serves short reads that go forward through a file from a few long requests.

The engine joins the reads that it knows of. But V1 and npz find each tensor by reading its header,
and a user may ask for one tensor after another.
"""

import threading
from collections.abc import Callable, Hashable
from typing import NamedTuple

_MAX_SHORT_BYTES = 1 << 20
_MAX_GAP_BYTES = 256 << 10  # that takes less time to fetch than a request does to begin
_MAX_AHEAD_BYTES = 8 << 20
_READS_BEFORE_PREFETCHING = 4


class _Stretch(NamedTuple):
    start: int
    data: bytes


class Prefetcher:
    """Follows one run of reads at a time, and fetches at most as far ahead as that has come."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._file: Hashable = None
        self._start = self._stop = self._reads = 0  # of the run
        self._stretches: list[_Stretch] = []  # two, as threads do not come in strict order

    def read(
        self, file: Hashable, start: int, stop: int, fetch: Callable[[int, int], bytes]
    ) -> bytes:
        """Gives the start of those bytes, or all. `fetch` may be asked for more than there is."""
        if stop - start <= _MAX_SHORT_BYTES:
            with self._lock:
                if data := self._prefetched(file, start, stop, fetch):
                    return data
        return fetch(start, stop)

    def _prefetched(
        self, file: Hashable, start: int, stop: int, fetch: Callable[[int, int], bytes]
    ) -> bytes | None:
        if file == self._file:
            for offset, data in self._stretches:
                if offset <= start < offset + len(data):
                    return data[start - offset : stop - offset]
        # Other threads may have yet to ask for what lies between.
        reach = _MAX_GAP_BYTES if self._reads < _READS_BEFORE_PREFETCHING else 8 * _MAX_GAP_BYTES
        if file != self._file or abs(start - self._stop) > reach or start < self._start:
            self._file, self._start, self._stop, self._reads = file, start, start, 0
            self._stretches = []
        self._reads += 1
        if self._reads <= _READS_BEFORE_PREFETCHING:
            self._stop = max(self._stop, stop)
            return None
        first = min(start, self._stop)
        data = fetch(first, stop + min(stop - self._start, _MAX_AHEAD_BYTES))
        self._stretches = [*self._stretches[-1:], _Stretch(first, data)]
        self._stop = first + len(data)
        return data[start - first : stop - first]
