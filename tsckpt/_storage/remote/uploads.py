"""Writes single objects to a remote store: as one stream, or in parts that are sent in parallel."""

import abc
import asyncio
import contextlib
import errno
import io
import itertools
import os
import time
import uuid
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, ClassVar, TypeAlias

from tsckpt._core.future import Future, start_thread
from tsckpt._storage.base import WritableFile
from tsckpt._storage.remote.errors import translated
from tsckpt._storage.retry import SILENCE_SECONDS

PART_BYTES = 8 << 20
MAX_BYTES_IN_FLIGHT = 256 << 20  # of all uploads of this process
_MIN_EARLY_BYTES = 1 << 20  # a smaller object waits for `close`, which saves two requests
_GROWTH_DIVISOR = 1200  # S3 allows 10,000 parts of 5 GiB, and so this reaches its 5 TiB
_MIN_BYTES_PER_SECOND = 1 << 20  # at which all parts together are expected to leave the buffers
NO_READ_TIMEOUT = 3600  # for a client, so that `PartUpload` alone decides when to give up
_ABORT_SECONDS = 10  # short, since a user who has pressed Ctrl-C is waiting
_POLL_SECONDS = 0.02
_WATCH_SECONDS = 0.2

# Makes one request about the object, and repeats it after a transient error.
Request: TypeAlias = Callable[[Callable[[], Any]], Any]


@contextlib.contextmanager
def completing(upload: WritableFile) -> Iterator[None]:
    """Close an upload after the block. If either fails, abandon it."""
    try:
        yield
        upload.close()
    finally:
        with contextlib.suppress(OSError):
            upload.abandon()


class StreamUpload(WritableFile):
    """An object that is written through an fsspec file. It is complete once it is closed."""

    def __init__(self, stream: Any, path: str) -> None:
        self._stream, self._path = stream, path
        self._process = os.getpid()
        self._is_open = True

    def write_some(self, offset: int, data: memoryview) -> int:
        with translated(self._path):
            self._stream.write(data)
        return len(data)

    def close(self) -> None:
        with translated(self._path):
            self._stream.close()
        self._is_open = False

    def abandon(self) -> None:
        was_open, self._is_open = self._is_open, False
        try:
            if was_open and os.getpid() == self._process:
                # Not every file system's streams can be discarded.
                with contextlib.suppress(AttributeError, RuntimeError), translated(self._path):
                    self._stream.discard()
        finally:
            with contextlib.suppress(AttributeError):
                self._stream.closed = True  # or its finaliser would publish the partial upload

    def __del__(self) -> None:
        self._is_open = False  # a finaliser may run in fsspec's own thread, which cannot block
        self.abandon()


class _Body(io.BytesIO):
    """The body of a request, which records when the client last took bytes from it."""

    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self.is_at_end = False  # which does not mean that the server has received it
        self._data, self.last_read = data, time.monotonic()

    def getbuffer(self) -> memoryview:
        return memoryview(self._data)  # aiohttp asks only for the size, and `BytesIO` would copy

    def read(self, size: int | None = -1, /) -> bytes:
        data, self.last_read = super().read(size), time.monotonic()
        self.is_at_end = self.tell() == len(self._data)
        return data


class _Part(Future):
    """A part that is being sent by a thread of its own."""

    in_flight: ClassVar[set["_Part"]] = set()

    def __init__(self, send: Callable[[], object], size: int) -> None:
        super().__init__(send)
        self.size, self.process = size, os.getpid()

    @classmethod
    def busy(cls) -> list["_Part"]:
        """Return this process's parts that are not done."""
        parts, process = set(cls.in_flight), os.getpid()
        busy = [part for part in parts if not part.is_done and part.process == process]
        cls.in_flight.difference_update(parts.difference(busy))
        return busy

    def start(self) -> None:
        """Wait until the part fits within the limit, and then start to send it."""
        while len(busy := self.busy()) > 1 and _size_of([*busy, self]) > MAX_BYTES_IN_FLIGHT:
            busy[0].wait(time.monotonic() + _POLL_SECONDS)
        start_thread(self)
        self.in_flight.add(self)


def _size_of(parts: list[_Part]) -> int:
    return sum(part.size for part in parts)


class PartUpload(WritableFile, abc.ABC):
    """An object whose parts are sent while more is being written. It appears when it is closed.

    A part's error is raised by a later call. An object of one part can take a single request.
    """

    sends_in_order = False

    def __init__(self, fs: Any, name: str, request: Request) -> None:
        self._fs, self._name, self._request = fs, name, request
        self._unsent, self._sent_bytes = bytearray(), 0
        self._receipts: list[Any] = []  # the store's id for each part, or None until it is sent
        self._parts: list[_Part] = []  # those whose outcome is not known yet
        self._process = os.getpid()
        self._is_closed = self._is_abandoned = False

    def write_some(self, offset: int, data: memoryview) -> int:
        done = 0
        while done < len(data):
            if not (room := self.part_bytes(self._sent_bytes) - len(self._unsent)):
                self._send_unsent()
            self._unsent += (taken := data[done : done + room])
            done += len(taken)
        return done

    def end_writes(self) -> None:
        if len(self._unsent) >= (1 if self._receipts else _MIN_EARLY_BYTES):
            self._send_unsent()

    def sync(self) -> None:
        self.end_writes()
        self._collect(wait=True)

    def close(self) -> None:
        if self._receipts:
            self.sync()
            self._complete(self._receipts)
        else:
            self._send_whole(bytes(self._unsent))
        self._unsent, self._is_closed = bytearray(), True

    def abandon(self) -> None:
        if self._is_closed or self._is_abandoned or os.getpid() != self._process:
            return
        self._unsent, self._is_abandoned = bytearray(), True
        for part in self._parts:
            part.cancel()
            part.wait()
        self._parts = []
        if self._receipts:
            self._abort()

    def part_bytes(self, offset: int) -> int:
        """Return the size of the part at `offset`. It grows, as the number of parts is limited."""
        return max(PART_BYTES, offset // _GROWTH_DIVISOR)

    def _begin(self) -> None:
        """Prepare for the first of several parts."""
        return None

    @abc.abstractmethod
    def _send_part(self, number: int, data: bytes) -> Any:
        """Send a part, numbered from 1, and return the receipt that `_complete` needs."""

    @abc.abstractmethod
    def _complete(self, receipts: list[Any]) -> None:
        """Make the parts appear as the object."""

    def _abort(self) -> None:
        """Have the store drop the parts."""
        return None

    def _send_whole(self, data: bytes) -> None:
        """Make an object of one part appear."""
        self._complete([self._send_part(1, data)])

    def _send_unsent(self) -> None:
        data, self._unsent = bytes(self._unsent), bytearray()
        self._sent_bytes += len(data)
        self._start_part(lambda number: self._send_part(number, data), len(data))

    def _start_part(self, send: Callable[[int], Any], size: int) -> None:
        self._collect(wait=self.sends_in_order)
        if not (position := len(self._receipts)):
            self._begin()
        self._receipts.append(None)

        def send_and_record() -> None:
            self._receipts[position] = send(position + 1)

        self._parts.append(part := _Part(send_and_record, size))
        part.start()

    def _collect(self, wait: bool) -> None:
        """Forget the parts that are done, or with `wait`, all. Raise if one of them has failed."""
        for part in list(self._parts):
            if wait:
                part.wait()
            if part.is_done:
                part.raise_failure()
                self._parts.remove(part)

    def _send(self, data: bytes, call: Callable[[_Body], Awaitable[Any]]) -> Any:
        """Make a request that has a body, and make it again if the connection falls silent.

        The clients' own time-outs would never end a request while it is being sent, and would end
        it too soon afterwards: on a slow link, all parts in flight may still lie in buffers.
        """
        from fsspec.asyn import sync

        tries = itertools.count(1)

        def is_silent(body: _Body, attempt: int) -> bool:
            silence = time.monotonic() - body.last_read
            if not body.is_at_end:
                return silence > SILENCE_SECONDS
            to_drain = _size_of(_Part.busy()) / _MIN_BYTES_PER_SECOND
            return silence > max(to_drain, min(attempt, 2) * SILENCE_SECONDS)

        async def watched() -> Any:
            task, attempt = asyncio.ensure_future(call(body := _Body(data))), next(tries)
            while not (await asyncio.wait([task], timeout=_WATCH_SECONDS))[0]:
                if self._is_abandoned or is_silent(body, attempt):
                    task.cancel()
                    code = errno.ECANCELED if self._is_abandoned else errno.ETIMEDOUT
                    raise OSError(code, os.strerror(code))
            return task.result()

        return self._request(lambda: sync(self._fs.loop, watched))


class S3Upload(PartUpload):
    """A multipart upload, through s3fs's client. Its own files send one part at a time.

    `uploader` sends the data. It is a client like `fs`, but with `NO_READ_TIMEOUT`.
    """

    def __init__(self, fs: Any, name: str, request: Request, uploader: Any) -> None:
        super().__init__(fs, name, request)
        self._uploader = uploader
        bucket, key, _ = fs.split_path(name)
        self._object = {"Bucket": bucket, "Key": key, **fs.req_kw}
        if acl := fs.s3_additional_kwargs.get("acl"):  # which s3fs takes for "ACL" in its files
            self._object["ACL"] = acl
        self._upload: dict[str, str] = {}

    def part_bytes(self, offset: int) -> int:
        is_fixed = self._fs.fixed_upload_size  # as Cloudflare's R2 needs
        return self._fs.default_block_size if is_fixed else super().part_bytes(offset)

    def copy_part(self, source: str, start: int, stop: int) -> None:
        """Add a part that the store is to copy from a range of another object."""
        bucket, key, _ = self._fs.split_path(source)
        origin = {"Bucket": bucket, "Key": key}

        def copy(number: int) -> dict[str, Any]:
            where = {"CopySource": origin, "CopySourceRange": f"bytes={start}-{stop - 1}"}
            answer = self._call("upload_part_copy", PartNumber=number, **where)
            return self._receipt(number, answer["CopyPartResult"])

        self._start_part(copy, PART_BYTES)  # it takes a connection, as any other part does

    def _begin(self) -> None:
        answer = self._call("create_multipart_upload", timeout=SILENCE_SECONDS)
        self._upload = {"UploadId": answer["UploadId"]}

    def _send_part(self, number: int, data: bytes) -> dict[str, Any]:
        return self._receipt(number, self._call_with(data, "upload_part", PartNumber=number))

    def _complete(self, receipts: list[Any]) -> None:
        try:
            self._call("complete_multipart_upload", MultipartUpload={"Parts": receipts})
        except FileNotFoundError as error:  # the answer to a first try may have been lost
            raise OSError(errno.ECONNRESET, "The upload has ended", error.filename) from error

    def _abort(self) -> None:
        self._call("abort_multipart_upload", timeout=_ABORT_SECONDS)

    def _send_whole(self, data: bytes) -> None:
        self._call_with(data, "put_object")

    def _receipt(self, number: int, answer: dict[str, Any]) -> dict[str, Any]:
        algorithm = self._fs.s3_additional_kwargs.get("ChecksumAlgorithm")
        fields = [field for field in ("ETag", f"Checksum{algorithm}") if field in answer]
        return {"PartNumber": number} | {field: answer[field] for field in fields}

    def _call(self, method: str, **fields: Any) -> Any:
        fields |= self._object | self._upload
        return self._request(lambda: self._fs.call_s3(method, **fields))

    def _call_with(self, data: bytes, method: str, **fields: Any) -> Any:
        fields |= self._object | self._upload
        return self._send(data, lambda body: self._uploader._call_s3(method, Body=body, **fields))


class AzureUpload(PartUpload):
    """A block blob, through adlfs's client.

    Its own files send one block at a time, and in adlfs 2024.7 they first delete the old blob.
    """

    _METADATA: ClassVar = {"is_directory": "false"}  # by which adlfs tells a file from a folder

    def _send_part(self, number: int, data: bytes) -> str:
        block = uuid.uuid4().hex  # so that two writers' blocks never mix
        options = {"length": len(data), "read_timeout": NO_READ_TIMEOUT}
        self._send(data, lambda body: self._blob().stage_block(block, body, **options))
        return block

    def _complete(self, receipts: list[Any]) -> None:
        self._send(b"", lambda _: self._blob().commit_block_list(receipts, metadata=self._METADATA))

    def _send_whole(self, data: bytes) -> None:
        options = {"length": len(data), "overwrite": True, "metadata": self._METADATA}
        options["read_timeout"] = NO_READ_TIMEOUT
        self._send(data, lambda body: self._blob().upload_blob(body, **options))

    def _blob(self) -> Any:
        return azure_blob(self._fs, self._name)


def azure_blob(fs: Any, name: str) -> Any:
    """Return the Azure SDK's client for a blob, with the credentials and connections of `fs`."""
    container, blob, _ = fs.split_path(name)
    return fs.service_client.get_blob_client(container, blob)


class BackgroundUpload(PartUpload):
    """Feeds a stream from other threads, so that several files are uploaded at once."""

    sends_in_order = True

    def __init__(self, fs: Any, name: str, request: Request, stream: StreamUpload) -> None:
        super().__init__(fs, name, request)
        self._stream = stream

    def part_bytes(self, offset: int) -> int:
        return PART_BYTES

    def _send_part(self, number: int, data: bytes) -> None:
        self._stream.write_some(0, memoryview(data))

    def _complete(self, receipts: list[Any]) -> None:
        self._stream.close()

    def _abort(self) -> None:
        self._stream.abandon()
