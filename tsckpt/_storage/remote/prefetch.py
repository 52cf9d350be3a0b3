"""Read-ahead for remote files: serves short sequential reads from a few long requests.

The engine merges the reads that it knows of in advance. But V1 and npz find each tensor by reading
its header, and a user may ask for one tensor after another.
"""

import threading
from collections.abc import Callable, Hashable

_MAX_SHORT_BYTES = 1 << 20
_MAX_GAP_BYTES = 256 << 10  # fetching this much is quicker than starting a request
_MAX_AHEAD_BYTES = 8 << 20
_READS_BEFORE_PREFETCHING = 4


class Prefetcher:
    """Tracks one sequence of reads at a time, and reads ahead by at most its length so far."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._file: Hashable = None
        self._start = self._stop = self._reads = 0  # of the current sequence
        # (offset, data) of the last two fetches, because threads read slightly out of order.
        self._fetched: list[tuple[int, bytes]] = []

    def read(
        self, file: Hashable, start: int, stop: int, fetch: Callable[[int, int], bytes]
    ) -> bytes:
        """Return the bytes start:stop of `file`, or a prefix of them.

        `fetch(start, stop)` makes a request. It may be asked for bytes past the end of the file.
        """
        if stop - start <= _MAX_SHORT_BYTES:
            with self._lock:
                if data := self._read_ahead(file, start, stop, fetch):
                    return data
        return fetch(start, stop)

    def _read_ahead(
        self, file: Hashable, start: int, stop: int, fetch: Callable[[int, int], bytes]
    ) -> bytes | None:
        """Serve a read from the read-ahead, or return None if the reads are not sequential yet."""
        if file == self._file:
            for offset, data in self._fetched:
                if offset <= start < offset + len(data):
                    return data[start - offset : stop - offset]
        # Allow a gap, which other threads may be about to read.
        max_gap = _MAX_GAP_BYTES if self._reads < _READS_BEFORE_PREFETCHING else 8 * _MAX_GAP_BYTES
        if file != self._file or abs(start - self._stop) > max_gap or start < self._start:
            self._file, self._start, self._stop, self._reads = file, start, start, 0
            self._fetched = []
        self._reads += 1
        if self._reads <= _READS_BEFORE_PREFETCHING:
            self._stop = max(self._stop, stop)
            return None
        first = min(start, self._stop)
        data = fetch(first, stop + min(stop - self._start, _MAX_AHEAD_BYTES))
        self._fetched = [*self._fetched[-1:], (first, data)]
        self._stop = first + len(data)
        return data[start - first : stop - first]
