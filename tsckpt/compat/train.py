"""`tf.train`, and `tf.compat.v1.train`: the functions that deal with checkpoint files."""

import contextlib
import functools
import glob
import os
import re
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from tsckpt._core import messages
from tsckpt._core.errors import CheckpointError, DataLossError, InvalidArgumentError
from tsckpt._core.types import Path
from tsckpt._formats.tensorflow import files
from tsckpt._formats.tensorflow.signposts import resolve_stated
from tsckpt._formats.tensorflow.state import (
    READ_BYTES,
    STATE_FILE,
    encode_state,
    parse_state,
    stated_path,
)
from tsckpt._storage.base import FileSystem
from tsckpt._storage.connect import connect
from tsckpt._storage.paths import is_relative, join
from tsckpt._storage.staging import new_staging, replace_file
from tsckpt._storage.staging.base import Transaction
from tsckpt._storage.staging.operations import Remove, Sync
from tsckpt.compat import _reader
from tsckpt.compat._absent import refusing
from tsckpt.compat._reader import CheckpointReader

__all__ = [
    "CheckpointReader",
    "NewCheckpointReader",
    "checkpoint_exists",
    "checkpoints_iterator",
    "get_checkpoint_state",
    "latest_checkpoint",
    "list_variables",
    "load_checkpoint",
    "load_variable",
    "remove_checkpoint",
    "update_checkpoint_state",
]

_POLL_SECONDS = 1
_SHARD_ENDING = re.compile(r"-[0-9?]+-of-[0-9]+\Z")


def NewCheckpointReader(filepattern: Path) -> CheckpointReader:
    """A reader for a prefix, or for a pattern of V1 files."""
    return CheckpointReader(filepattern)


def load_checkpoint(ckpt_dir_or_file: Path) -> CheckpointReader:
    """A reader for a prefix, or for the latest checkpoint in a folder."""
    return CheckpointReader(_prefix(ckpt_dir_or_file))


def list_variables(ckpt_dir_or_file: Path) -> list[tuple[str, list[int]]]:
    """Each tensor's name and shape, sorted by name."""
    return sorted(load_checkpoint(ckpt_dir_or_file).get_variable_to_shape_map().items())


def load_variable(ckpt_dir_or_file: Path, name: str) -> Any:
    """One tensor's value. A trailing ":0" on the name is ignored."""
    return _reader.read_through_cache(_prefix(ckpt_dir_or_file), name.removesuffix(":0"))


def get_checkpoint_state(checkpoint_dir: Path, latest_filename: str | None = None) -> Any:
    """The folder's state file as a CheckpointState message, or None if it has no sound one."""
    fs, folder = _connect_folder(checkpoint_dir)
    if (stated := _read_state(fs, folder, latest_filename)) is None:
        return None

    def full(path: bytes) -> str:
        return _find(fs, folder, os.fsdecode(path)) or fs.address(join(folder, os.fsdecode(path)))

    return messages.message_class("CheckpointState")(
        model_checkpoint_path=full(stated.model_checkpoint_path),
        all_model_checkpoint_paths=map(full, stated.all_model_checkpoint_paths),
        all_model_checkpoint_timestamps=stated.all_model_checkpoint_timestamps,
        last_preserved_timestamp=stated.last_preserved_timestamp,
    )


def latest_checkpoint(checkpoint_dir: Path, latest_filename: str | None = None) -> str | None:
    """The prefix that the folder's state file names, or None if there is no such checkpoint."""
    fs, folder = _connect_folder(checkpoint_dir)
    stated = _read_state(fs, folder, latest_filename)
    return None if stated is None else _find(fs, folder, os.fsdecode(stated.model_checkpoint_path))


def update_checkpoint_state(
    save_dir: Path,
    model_checkpoint_path: Path,
    all_model_checkpoint_paths: Sequence[Path] | None = None,
    latest_filename: str | None = None,
    all_model_checkpoint_timestamps: Sequence[float] | None = None,
    last_preserved_timestamp: float | None = None,
) -> None:
    """Writes the folder's state file. The paths are as you would open them from here."""
    fs, folder = _connect_folder(save_dir)
    current, *paths = map(os.fsdecode, [model_checkpoint_path, *(all_model_checkpoint_paths or ())])
    if not paths or paths[-1] != current:
        paths.append(current)
    times = list(all_model_checkpoint_timestamps or ())
    state_path = join(folder, latest_filename or STATE_FILE)
    if times and len(times) != len(paths):
        raise InvalidArgumentError(
            f"got {len(times)} times for {len(paths)} paths", path=state_path
        )
    if current == state_path:
        raise RuntimeError(f"{state_path}: the state file would replace the checkpoint")
    if is_relative(folder):
        paths = [
            path if os.path.isabs(path) else os.path.relpath(path, folder or None) for path in paths
        ]
    content = encode_state(paths, times, last_preserved_timestamp or 0)
    replace_file(fs, state_path, content)


def checkpoint_exists(checkpoint_prefix: Path) -> bool:
    """Whether anything matches the prefix, with or without ".index"."""
    fs, prefix = connect(checkpoint_prefix)
    return any(fs.stat(path) or fs.glob(path) for path in (files.index_path(prefix), prefix))


def remove_checkpoint(
    checkpoint_prefix: Path, checkpoint_format_version: int = 2, meta_graph_suffix: str = "meta"
) -> None:
    """Removes the checkpoints of that format, 1 or 2, that match, and the graphs beside them.

    For V1 it removes just the files that match, so give shards as `model-?????-of-00004`.
    """
    fs, prefix = connect(checkpoint_prefix)
    graph = f"{_SHARD_ENDING.sub('', prefix)}.{meta_graph_suffix}"
    endings = [".index", ".data-?????-of-?????"] if checkpoint_format_version == 2 else [""]
    start = glob.escape(prefix) if _is_literal(fs, prefix) else prefix
    paths = [path for ending in endings for path in fs.glob(start + ending)]
    paths += [graph] if start != prefix or fs.is_file(graph) else fs.glob(graph)
    by_prefix = defaultdict(list)
    for path in filter(fs.is_file, paths):
        name = path.removesuffix(f".{meta_graph_suffix}")
        by_prefix[_SHARD_ENDING.sub("", files.V2_SUFFIX.sub("", name))].append(path)
    for one, own_paths in by_prefix.items():
        with contextlib.closing(new_staging(fs, one)) as staging:
            staging.transact(functools.partial(_remove_in_order, own_paths))


def _is_literal(fs: FileSystem, prefix: str) -> bool:
    """Whether a name such as `g[1]` means itself."""
    return fs.is_file(prefix) or fs.is_file(files.index_path(prefix))


def _remove_in_order(paths: list[str], transaction: Transaction) -> None:
    for path in paths:
        transaction.apply([Remove(path), Sync()])  # so that no index outlives its data


def checkpoints_iterator(
    checkpoint_dir: Path,
    min_interval_secs: float = 0,
    timeout: float | None = None,
    timeout_fn: Callable[[], bool] | None = None,
) -> Iterator[str]:
    """Gives the latest checkpoint whenever it is a new one.

    It ends after `timeout` seconds without one, unless `timeout_fn` then returns false.
    """
    last = None
    while True:
        if newest := _wait_for_other(checkpoint_dir, last, timeout):
            last, earliest = newest, time.monotonic() + min_interval_secs
            yield newest
            time.sleep(max(earliest - time.monotonic(), 0))
        elif timeout_fn is None or timeout_fn():
            return


def _wait_for_other(folder: Path, last: str | None, timeout: float | None) -> str | None:
    began = time.monotonic()
    while (newest := latest_checkpoint(folder)) in (None, last):
        if timeout is not None and time.monotonic() + _POLL_SECONDS > began + timeout:
            return None
        time.sleep(_POLL_SECONDS)
    return newest


def _prefix(folder_or_prefix: Path) -> str:
    fs, path = connect(folder_or_prefix)
    if not fs.is_folder(path):
        return fs.address(path)
    if latest := latest_checkpoint(folder_or_prefix):
        return latest
    raise InvalidArgumentError(
        "this folder has no 'checkpoint' file that names a checkpoint; give a prefix, "
        "or use tsckpt.open",
        path=path,
    )


def _connect_folder(folder: Path) -> tuple[FileSystem, str]:
    """Scripts pass `os.path.dirname(prefix)`, which may be empty."""
    return connect(folder) if folder else (connect(os.curdir)[0], "")


def _read_state(fs: FileSystem, folder: str, name: str | None) -> Any:
    content = fs.read_start(path := join(folder, name or STATE_FILE), READ_BYTES)
    try:
        return parse_state(content, path) if content is not None else None
    except DataLossError as error:
        warnings.warn(f"{error}; it is ignored", RuntimeWarning, stacklevel=3)
        return None


def _find(fs: FileSystem, folder: str, stated: str) -> str | None:
    """Unlike TensorFlow, this also finds a checkpoint whose folder has been moved."""
    with contextlib.suppress(CheckpointError):
        if location := resolve_stated(fs, folder, stated):
            return fs.address(stated_path(location, as_in=stated))
    return None


if not TYPE_CHECKING:  # or every name would seem to be here
    __getattr__ = refusing("tensorflow.train")
