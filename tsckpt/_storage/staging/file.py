"""A file that is being written under a hidden name."""

from collections.abc import Callable

from tsckpt._storage.base import FileSystem, WritableFile

WRITE_BACK_BYTES = 4 << 20
_MAX_UNWRITTEN_BYTES = 128 << 20  # keeps the final sync short, since Ctrl-C cannot interrupt it


class StagedFile:
    """A new file. If it is to be durable, the disk gets its bytes while more are being written."""

    def __init__(
        self,
        fs: FileSystem,
        path: str,
        writable: WritableFile,
        durable: bool,
        takes_any_order: Callable[[], bool],
    ) -> None:
        self.fs, self.path, self.writable, self.is_durable = fs, path, writable, durable
        self.takes_any_order = takes_any_order  # of writes; finding out may take a moment
        self._direct: WritableFile | None = None

    def direct(self) -> WritableFile | None:
        """For direct I/O, which pays only if the bytes must reach the disk anyway."""
        if self._direct is None and self.is_durable and self.fs.abilities.direct_io:
            self._direct = self.writable.direct()
        return self._direct

    def write_at(self, offset: int, data: memoryview) -> None:
        done = 0
        while done < len(data):
            done += self.writable.write_some(offset + done, data[done:])
        if self.is_durable:
            for stretch in range(offset // WRITE_BACK_BYTES, (offset + done) // WRITE_BACK_BYTES):
                self.write_back((stretch + 1) * WRITE_BACK_BYTES)

    def write_back(self, stop: int) -> None:
        """Sends the `WRITE_BACK_BYTES` before `stop` to the disk, and waits if that lags far."""
        start = stop - WRITE_BACK_BYTES
        self.writable.start_writeback(start, WRITE_BACK_BYTES)
        if start >= _MAX_UNWRITTEN_BYTES:
            self.writable.await_writeback(start - _MAX_UNWRITTEN_BYTES, WRITE_BACK_BYTES)

    def finish(self) -> None:
        if self.is_durable:
            self.writable.sync()
        if self._direct:
            self._direct.close()
        self.writable.close()

    def abandon(self) -> None:
        if self._direct:
            self._direct.abandon()
        self.writable.abandon()
