"""The `checkpoint` state file: a text-format CheckpointState that names a folder's checkpoints."""

import itertools
import os
from typing import NamedTuple

from tsckpt import _messages
from tsckpt._limits import MAX_STATE_FILE_BYTES
from tsckpt._storage.local import FileSystem
from tsckpt._storage.sniff import is_lfs_pointer, what_is
from tsckpt._storage.source import Source
from tsckpt.errors import DataLossError

STATE_FILE = "checkpoint"


class State(NamedTuple):
    current: str
    saved_at: dict[str, float]  # all paths, oldest first; 0 where the time is not recorded
    last_preserved: float

    def encode(self) -> bytes:
        from google.protobuf import text_format

        message = _messages.message_class("CheckpointState")(
            model_checkpoint_path=os.fsencode(self.current),
            all_model_checkpoint_paths=map(os.fsencode, self.saved_at),
            all_model_checkpoint_timestamps=self.saved_at.values()
            if any(self.saved_at.values())
            else (),
            last_preserved_timestamp=self.last_preserved,
        )
        return text_format.MessageToString(message).encode()


def read_state(fs: FileSystem, path: str) -> State:
    from google.protobuf import text_format

    source = Source(fs, path)
    if source.size > MAX_STATE_FILE_BYTES:
        raise DataLossError(f"{path}: a state file is limited to {MAX_STATE_FILE_BYTES} bytes")
    data = bytes(source.read(0, source.size, "the list of checkpoints"))
    if not data or is_lfs_pointer(data):
        raise DataLossError(f"{path}: {what_is(data, path)}")
    state = _messages.message_class("CheckpointState")()
    try:
        text_format.Merge(data.decode("utf-8-sig"), state, allow_unknown_field=True)
    except (text_format.ParseError, ValueError, RecursionError) as error:
        hint = " (a backslash in a path must be doubled)" if b"\\" in data else ""
        raise DataLossError(
            f"{path}: this is not a checkpoint state file{hint}: {error!s:.200}"
        ) from None
    if not state.model_checkpoint_path:
        raise DataLossError(f"{path}: this state file has no model_checkpoint_path")
    current = os.fsdecode(state.model_checkpoint_path)
    times = itertools.chain(state.all_model_checkpoint_timestamps, itertools.repeat(0.0))
    saved_at = dict(zip(map(os.fsdecode, state.all_model_checkpoint_paths), times, strict=False))
    return State(current, saved_at, state.last_preserved_timestamp)
