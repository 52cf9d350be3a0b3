"""Recognises the files of DCP's `HuggingFaceStorageWriter(save_distributed=True)`.

Each holds one rank's pieces under the names of the whole tensors, and does not record their shapes.
"""

import contextlib
import json
import re

from tsckpt._core.metadata import Metadata
from tsckpt._formats.shard_sets.names import paths_in
from tsckpt._storage.base import FileSystem
from tsckpt._storage.paths import folder_of, name_of

_OFFSETS = "DCP_SHARDING_INFO"
_RANKS_FILE = re.compile(r"shard-([0-9]+)-.*\.safetensors")


def is_of_one_rank(path: str, metadata: Metadata) -> bool:
    """Return whether the file was written that way."""
    return _OFFSETS in metadata and _RANKS_FILE.fullmatch(name_of(path)) is not None


def holds_pieces(fs: FileSystem, path: str, metadata: Metadata) -> bool:
    """Return whether the file's offsets or its neighbours show that there were other ranks."""
    if _OFFSETS not in metadata:
        return False
    with contextlib.suppress(ValueError, TypeError, KeyError, AttributeError, RecursionError):
        if any(any(one["saved_offsets"]) for one in json.loads(metadata[_OFFSETS]).values()):
            return True
    if not is_of_one_rank(path, metadata):
        return False
    matches = (_RANKS_FILE.fullmatch(name_of(other)) for other in paths_in(fs, folder_of(path)))
    return len({match[1] for match in matches if match}) > 1
