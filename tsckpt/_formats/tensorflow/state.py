"""The `checkpoint` state file: a text-format CheckpointState that names a folder's checkpoints."""

import contextlib
import functools
import itertools
import json
import os
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from tsckpt._core import messages
from tsckpt._core.errors import DataLossError, MissingFileError
from tsckpt._core.limits import MAX_STATE_FILE_BYTES
from tsckpt._core.sniff import describe_file, is_lfs_pointer
from tsckpt._formats.reader import Location
from tsckpt._formats.tensorflow.files import SHARD_NAME
from tsckpt._storage.base import ReadableFileSystem

STATE_FILE = "checkpoint"
READ_BYTES = MAX_STATE_FILE_BYTES + 1  # enough to tell that a file is over the limit

# tsckpt's one addition is a comment, which TensorFlow skips. It holds a JSON list of names.
_ABANDONED = "# abandoned: "
_ABANDONED_LINE = re.compile(f"^{_ABANDONED}(.*)".encode(), re.MULTILINE)

_PLAIN = r"[ !#-&(-\[\]-~]"  # ASCII that needs no escape
_NUMBER = r"[1-9][0-9]{0,20}\.[0-9]{1,20}"
_PLAIN_TEXT = re.compile(f"{_PLAIN}*")
# A fast path for the usual layout. Protobuf's parser, in Python, is 20 times slower on long lists.
_USUAL_LAYOUT = re.compile(
    (
        f'model_checkpoint_path: "(?P<current>{_PLAIN}++)"\n'
        f'(?P<paths>(?:all_model_checkpoint_paths: "{_PLAIN}*+"\n)*+)'
        f"(?P<times>(?:all_model_checkpoint_timestamps: {_NUMBER}\n)*+)"
        f"(?:last_preserved_timestamp: (?P<preserved>{_NUMBER})\n)?"
        f"(?:{_ABANDONED}.*\n)?"
    ).encode()
)


class State(NamedTuple):
    """The contents of a state file."""

    current: str
    saved_at: dict[str, float]  # all paths, oldest first; 0 where the time is not recorded
    last_preserved: float
    abandoned: list[str]  # the checkpoints that a run has left behind by going back


def encode_state(
    paths: Sequence[str],
    times: Sequence[float],
    last_preserved: float,
    abandoned: Sequence[str] = (),
) -> bytes:
    """Encode a state file whose current checkpoint is the last path.

    Protobuf would produce the same text, but far more slowly.
    """
    quoted = paths if _PLAIN_TEXT.fullmatch("".join(paths)) else list(map(_escaped, paths))
    lines = [
        *([f'model_checkpoint_path: "{quoted[-1]}"\n'] if quoted[-1] else []),
        *(f'all_model_checkpoint_paths: "{path}"\n' for path in quoted),
        *map(_timestamp_line, times),
        *([f"last_preserved_timestamp: {float(last_preserved)}\n"] if last_preserved else []),
        *([f"{_ABANDONED}{json.dumps(list(abandoned))}\n"] if abandoned else []),
    ]
    return "".join(lines).encode()


@functools.lru_cache(1 << 16)
def _timestamp_line(time: float) -> str:
    """Format a timestamp line. That is slow, and each save lists the same times again."""
    return f"all_model_checkpoint_timestamps: {float(time)}\n"


def _escaped(path: str) -> str:
    from google.protobuf import text_encoding

    return text_encoding.CEscape(os.fsencode(path), False)


def state_entry_for(location: Location, as_in: str = "") -> str:
    """Return the path that a state file records for a checkpoint: for V1 shards, a pattern.

    A lone shard keeps its own name if the existing entry, `as_in`, names it that way.
    """
    if location.format != "v1" or location.files == (location.prefix,):
        return location.prefix
    if len(location.files) == 1 and SHARD_NAME.fullmatch(as_in):
        return location.files[0]
    return f"{location.prefix}-?????-of-{len(location.files):05d}"


def read_state(fs: ReadableFileSystem, path: str) -> State:
    if (content := fs.read_start(path, READ_BYTES)) is None:
        raise MissingFileError("this file is missing", path=path)
    return decode_state(content, path)


def decode_state(data: bytes, path: str) -> State:
    """Parse a state file's bytes. `path` is only for error messages."""
    if len(data) <= MAX_STATE_FILE_BYTES and (usual := _USUAL_LAYOUT.fullmatch(data)):
        current, paths = usual["current"].decode(), usual["paths"].decode().split('"')[1::2]
        known_times = list(map(float, usual["times"].split()[1::2]))
        last_preserved = float(usual["preserved"] or 0)
    else:
        state = parse_state(data, path)
        current, *paths = map(
            os.fsdecode, [state.model_checkpoint_path, *state.all_model_checkpoint_paths]
        )
        known_times = state.all_model_checkpoint_timestamps
        last_preserved = state.last_preserved_timestamp
    times = itertools.chain(known_times, itertools.repeat(0.0))
    saved_at = dict(zip(paths, times, strict=False))
    return State(current, saved_at, last_preserved, _abandoned_in(data, path))


def _abandoned_in(data: bytes, path: str) -> list[str]:
    line = _ABANDONED_LINE.search(data) if _ABANDONED.encode() in data else None
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(names := json.loads(line[1]) if line else [], list):
            return list(map(str, names))
    raise DataLossError("this state file's list of abandoned steps is malformed", path=path)


def parse_state(data: bytes, path: str) -> Any:
    """Parse a state file with protobuf, and return its message."""
    from google.protobuf import text_format

    if len(data) > MAX_STATE_FILE_BYTES:
        raise DataLossError(f"a state file is limited to {MAX_STATE_FILE_BYTES} bytes", path=path)
    if not data or is_lfs_pointer(data):
        raise DataLossError(describe_file(data, path), path=path)
    state = messages.message_class("StateFile")()
    try:
        text_format.Merge(data.decode("utf-8-sig"), state, allow_unknown_field=True)
    except (text_format.ParseError, ValueError, RecursionError) as error:
        hint = " (a backslash in a path must be doubled)" if b"\\" in data else ""
        raise DataLossError(
            f"this is not a checkpoint state file{hint}: {error!s:.200}", path=path
        ) from None
    if not state.model_checkpoint_path:
        raise DataLossError("this state file has no model_checkpoint_path", path=path)
    return state
