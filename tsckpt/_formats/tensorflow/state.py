"""The `checkpoint` state file: a text-format CheckpointState that names a folder's checkpoints."""

import itertools
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from tsckpt._core import messages
from tsckpt._core.errors import DataLossError, Subject
from tsckpt._core.limits import MAX_STATE_FILE_BYTES
from tsckpt._core.sniff import is_lfs_pointer, what_is
from tsckpt._formats.base import Location
from tsckpt._formats.tensorflow.files import SHARD_NAME
from tsckpt._storage.base import FileSystem
from tsckpt._storage.source import Source

STATE_FILE = "checkpoint"


class State(NamedTuple):
    """What a state file says."""

    current: str
    saved_at: dict[str, float]  # all paths, oldest first; 0 where the time is not recorded
    last_preserved: float


def encode_state(paths: Sequence[str], times: Sequence[float], last_preserved: float) -> bytes:
    """The last path is the current one."""
    from google.protobuf import text_format

    message = messages.message_class("StateFile")(
        model_checkpoint_path=os.fsencode(paths[-1]),
        all_model_checkpoint_paths=map(os.fsencode, paths),
        all_model_checkpoint_timestamps=times,
        last_preserved_timestamp=last_preserved,
    )
    return text_format.MessageToString(message).encode()


def stated_path(location: Location, as_in: str = "") -> str:
    """What a state file calls a checkpoint: for V1 shards, a pattern.

    A lone shard keeps its own name if the state file's text, `as_in`, gave it that way.
    """
    if location.format != "v1" or location.files == (location.prefix,):
        return location.prefix
    if len(location.files) == 1 and SHARD_NAME.fullmatch(as_in):
        return location.files[0]
    return f"{location.prefix}-?????-of-{len(location.files):05d}"


def read_state(fs: FileSystem, path: str) -> State:
    state = parse_state(fs, path)
    times = itertools.chain(state.all_model_checkpoint_timestamps, itertools.repeat(0.0))
    saved_at = dict(zip(map(os.fsdecode, state.all_model_checkpoint_paths), times, strict=False))
    return State(os.fsdecode(state.model_checkpoint_path), saved_at, state.last_preserved_timestamp)


def parse_state(fs: FileSystem, path: str) -> Any:
    from google.protobuf import text_format

    source = Source(fs, path)
    if source.size > MAX_STATE_FILE_BYTES:
        raise DataLossError(f"a state file is limited to {MAX_STATE_FILE_BYTES} bytes", path=path)
    data = bytes(source.read(0, source.size, Subject("the list of checkpoints")))
    if not data or is_lfs_pointer(data):
        raise DataLossError(what_is(data, path), path=path)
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
