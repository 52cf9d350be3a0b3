"""The `checkpoint` state file: a text-format CheckpointState that names a folder's checkpoints."""

import os
from typing import Any

from tsckpt import _messages
from tsckpt._limits import MAX_STATE_FILE_BYTES
from tsckpt._storage.local import FileSystem
from tsckpt._storage.sniff import is_lfs_pointer, what_is
from tsckpt._storage.source import Source
from tsckpt.errors import DataLossError

STATE_FILE = "checkpoint"


def read_state(fs: FileSystem, path: str) -> Any:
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
    return state


def current_path(fs: FileSystem, path: str) -> str:
    return os.fsdecode(read_state(fs, path).model_checkpoint_path)
