"""A file that is being written under a hidden name."""

from tsckpt._storage.base import FileSystem

_WRITEBACK_BYTES = 16 << 20
_MAX_UNWRITTEN_BYTES = 128 << 20  # keeps the final sync short, since Ctrl-C cannot interrupt it


class StagedFile:
    """A new file. If it is to be durable, the disk gets its bytes while more are being written."""

    def __init__(self, fs: FileSystem, path: str, durable: bool) -> None:
        self.fs, self.path, self._durable = fs, path, durable
        self._file = fs.create(path)

    def reserve(self, offset: int, size: int) -> None:
        self._file.reserve(offset, size)

    def write_at(self, offset: int, data: memoryview) -> None:
        done = 0
        while done < len(data):
            done += self._file.write_some(offset + done, data[done:])
        if self._durable:
            for stretch in range(offset // _WRITEBACK_BYTES, (offset + done) // _WRITEBACK_BYTES):
                self._file.start_writeback(stretch * _WRITEBACK_BYTES, _WRITEBACK_BYTES)
                if (behind := stretch * _WRITEBACK_BYTES - _MAX_UNWRITTEN_BYTES) >= 0:
                    self._file.await_writeback(behind, _WRITEBACK_BYTES)

    def finish(self) -> None:
        if self._durable:
            self._file.sync()
        self._file.close()

    def abandon(self) -> None:
        self._file.abandon()
