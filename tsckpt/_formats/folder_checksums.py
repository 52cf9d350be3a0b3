"""The checksums of a folder of another program's files, which may have none of their own.

They lie in the folder, as JSON. A name is relative to the folder, with "/" between its parts.

    {"version": 1, "files": {"model.safetensors": {"size": 1024, "crc32c": "0a1b2c3d"}}}
"""

import json
from collections.abc import Iterator
from typing import Any

from tsckpt._core.errors import (
    CheckpointError,
    DataLossError,
    MissingFileError,
    Subject,
)
from tsckpt._core.limits import MAX_JSON_BYTES
from tsckpt._kernels.encoding import _crc32c
from tsckpt._storage.base import ReadableFileSystem
from tsckpt._storage.paths import join
from tsckpt._storage.source import SourceFile
from tsckpt._transfer.byte_range import ByteRange
from tsckpt._transfer.hashing import digests_of
from tsckpt._transfer.output import Stream
from tsckpt._transfer.workers import Threads

NAME = "tsckpt-checksums.json"
STAGING_PREFIX = "_tsckpt-"  # of folders in which a Trainer's checkpoints are being written
_VERSION = 1
_FILE = Subject("this file")


def entry_for(source: SourceFile) -> dict[str, Any]:
    """Read a whole file, and return what is recorded of it."""
    stream = Stream.from_file(ByteRange(source, 0, source.size, None, _FILE))
    threads = Threads.chosen(None).for_io
    crc = digests_of([stream], threads, [None])[0].crc if source.size else 0
    return {"size": source.size, "crc32c": f"{crc:08x}"}


def encode(entries: dict[str, dict[str, Any]]) -> bytes:
    return json.dumps({"version": _VERSION, "files": entries}, indent=1, sort_keys=True).encode()


def problems_in(fs: ReadableFileSystem, folder: str) -> Iterator[CheckpointError]:
    """Yield an error for each listed file that is missing or changed. Others are not looked at."""
    try:
        entries = _read(SourceFile(fs, join(folder, NAME)))
    except DataLossError as error:
        yield error
        return
    for name, entry in entries.items():
        if not (source := SourceFile(fs, join(folder, name))).exists:
            yield MissingFileError("this file is missing", path=source.path)
        elif entry_for(source) != entry and not _has_only_other_line_ends(source, entry):
            reason = "this file fails its checksum"
            if source.size != entry["size"]:
                reason = (
                    f"this file has {source.size:,} bytes, but was saved with {entry['size']:,}"
                )
            yield DataLossError(reason, path=source.path)


def _has_only_other_line_ends(source: SourceFile, entry: dict[str, Any]) -> bool:
    """Return whether a text file is as it was saved, but for CRLF, as Git may check it out."""
    if not source.path.endswith((".json", ".md", ".txt", ".jinja")) or source.size > MAX_JSON_BYTES:
        return False
    text = bytes(source.read(0, source.size, _FILE)).replace(b"\r\n", b"\n")
    return entry == {"size": len(text), "crc32c": f"{_crc32c.crc32c(text):08x}"}


def _read(source: SourceFile) -> dict[str, dict[str, Any]]:
    try:
        content = json.loads(source.read(0, min(source.size, MAX_JSON_BYTES), _FILE))
        version, entries = content["version"], content["files"]
        if version != _VERSION:
            raise ValueError(f"its version is {version!r:.20}, and this tsckpt reads {_VERSION}")
        for name, entry in entries.items():
            if {"", ".."} & set(name.replace("\\", "/").split("/")) or "\0" in name:
                raise ValueError(f"it lists {name!r:.200}, which is not in its folder")
            if type(entry["size"]) is not int:
                raise ValueError(f"it has no size for {name!r:.200}")
        return dict(entries)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise DataLossError(f"this is no list of checksums: {error}", path=source.path) from None
