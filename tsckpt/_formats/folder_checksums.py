"""The checksums of a folder of another program's files, which may have none of their own.

They lie in the folder, as JSON. A name is relative to the folder, with "/" between its parts.

    {"version": 1, "files": {"model.safetensors": {"size": 1024, "crc32c": "0a1b2c3d"}}}
"""

import json
from typing import Any

from tsckpt._core.errors import (
    CheckpointError,
    DataLossError,
    MissingFileError,
    Subject,
    UnimplementedError,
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
_VERSION = 1
_PICKLES = (".pt", ".pth", ".bin")
_FILE = Subject("this file")


def entry_for(source: SourceFile) -> dict[str, Any]:
    """Read a whole file, and return what is recorded of it."""
    stream = Stream.from_file(ByteRange(source, 0, source.size, None, _FILE))
    threads = Threads.chosen(None).for_io
    crc = digests_of([stream], threads, [None])[0].crc if source.size else 0
    return {"size": source.size, "crc32c": f"{crc:08x}"}


def encode(entries: dict[str, dict[str, Any]]) -> bytes:
    return json.dumps({"version": _VERSION, "files": entries}, indent=1, sort_keys=True).encode()


def problems_in(fs: ReadableFileSystem, folder: str) -> list[CheckpointError] | None:
    """Return an error for each listed file that is missing or changed. Others are not looked at.

    Returns None if the folder has no checksums, or only those of files that it had earlier. Raises
    `UnimplementedError` for those of a later version of tsckpt.
    """
    if not (own := SourceFile(fs, join(folder, NAME))).exists:
        return None
    try:
        entries = _read(own)
    except DataLossError as error:
        return [error]
    found = (_problem_in(SourceFile(fs, join(folder, name)), one) for name, one in entries.items())
    problems = list(filter(None, found))
    # The list is stale if the stock Trainer has saved this step again: every file is then newer.
    # Copying a folder can have that effect too, so a `torch.save` file must also differ. If that
    # is damage and not a new save, the file's own CRCs show it.
    if any(str(problem.path).endswith(_PICKLES) for problem in problems):
        stats = [fs.stat(join(folder, name)) for name in (NAME, *entries)]
        if (first := stats[0]) and all(one and one.modified > first.modified for one in stats[1:]):
            return None
    return problems


def _problem_in(source: SourceFile, entry: dict[str, Any]) -> CheckpointError | None:
    if not source.exists:
        return MissingFileError("this file is missing", path=source.path)
    if entry_for(source) == entry or _has_only_other_line_ends(source, entry):
        return None
    if source.size == entry["size"]:
        return DataLossError("this file fails its checksum", path=source.path)
    reason = f"this file has {source.size:,} bytes, but was saved with {entry['size']:,}"
    return DataLossError(reason, path=source.path)


def _has_only_other_line_ends(source: SourceFile, entry: dict[str, Any]) -> bool:
    """Return whether a text file is as it was saved, but for CRLF, as Git may check it out."""
    if not source.path.endswith((".json", ".md", ".txt", ".jinja")) or source.size > MAX_JSON_BYTES:
        return False
    text = bytes(source.read(0, source.size, _FILE)).replace(b"\r\n", b"\n")
    return entry == {"size": len(text), "crc32c": f"{_crc32c.crc32c(text):08x}"}


def _read(source: SourceFile) -> dict[str, dict[str, Any]]:
    try:
        content = json.loads(source.read(0, min(source.size, MAX_JSON_BYTES), _FILE))
        if content["version"] > _VERSION:
            raise UnimplementedError("a later tsckpt wrote this file; upgrade", path=source.path)
        entries = content["files"]
        for name, entry in entries.items():
            if {"", ".."} & set(name.replace("\\", "/").split("/")) or "\0" in name:
                raise ValueError(f"it lists {name!r:.200}, which is not in its folder")
            if type(entry["size"]) is not int:
                raise ValueError(f"it has no size for {name!r:.200}")
        return dict(entries)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise DataLossError(f"this is no list of checksums: {error}", path=source.path) from None
