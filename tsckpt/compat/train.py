"""The functions of `tf.train` and `tf.compat.v1.train` that deal with checkpoint files.

A folder's state file, usually named `checkpoint`, lists its checkpoints and names the latest.
"""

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
from tsckpt._formats.tensorflow.resolve import resolve_state_entry
from tsckpt._formats.tensorflow.state import (
    READ_BYTES,
    STATE_FILE,
    encode_state,
    parse_state,
    state_entry_for,
)
from tsckpt._storage.base import FileSystem
from tsckpt._storage.connect import connect
from tsckpt._storage.paths import is_relative, join
from tsckpt._storage.staging import new_staging, replace_file
from tsckpt._storage.staging.base import Transaction
from tsckpt._storage.staging.operations import Remove, Sync
from tsckpt.compat._reader import CheckpointReader, read_through_cache
from tsckpt.compat._unsupported import unsupported_getattr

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
_SHARD_SUFFIX = re.compile(r"-[0-9?]+-of-[0-9]+\Z")


def NewCheckpointReader(filepattern: Path) -> CheckpointReader:
    """Return `CheckpointReader(filepattern)`.

    Args:
        filepattern: A V2 prefix, a V1 file, or a glob pattern of V1 shards.

    Example:
        >>> from tsckpt import compat as tf
        >>> tf.raw_ops.SaveV2("run/model", ["w"], [""], [[1, 2]])
        >>> tf.train.NewCheckpointReader("run/model").has_tensor("w")
        True
    """
    return CheckpointReader(filepattern)


def load_checkpoint(ckpt_dir_or_file: Path) -> CheckpointReader:
    """Return a `CheckpointReader` for a checkpoint, or for the latest one in a folder.

    Args:
        ckpt_dir_or_file: A folder with a state file, or anything that `CheckpointReader` accepts.

    Raises:
        CheckpointNotFoundError: There is no such checkpoint.
        InvalidArgumentError: The folder has no state file that names a checkpoint.
        DataLossError: The index is damaged, or the file is in another format.

    Example:
        >>> from tsckpt import compat as tf
        >>> tf.raw_ops.SaveV2("run/model", ["w"], [""], [[1, 2]])
        >>> tf.train.load_checkpoint("run/model").get_variable_to_dtype_map()
        {'w': tf.int32}
    """
    return CheckpointReader(_resolve_prefix(ckpt_dir_or_file))


def list_variables(ckpt_dir_or_file: Path) -> list[tuple[str, list[int]]]:
    """Return each tensor's name and shape, sorted by name. It raises as `load_checkpoint` does.

    Args:
        ckpt_dir_or_file: A checkpoint or a folder, as for `load_checkpoint`.

    Example:
        >>> from tsckpt import compat as tf
        >>> tf.raw_ops.SaveV2("run/model", ["w"], [""], [[1, 2]])
        >>> tf.train.list_variables("run/model")
        [('w', [2])]
    """
    return sorted(load_checkpoint(ckpt_dir_or_file).get_variable_to_shape_map().items())


def load_variable(ckpt_dir_or_file: Path, name: str) -> Any:
    """Read one tensor. The indexes of the last few checkpoints are cached between calls.

    Args:
        ckpt_dir_or_file: A checkpoint or a folder, as for `load_checkpoint`.
        name: The tensor's name. A trailing ":0" is ignored.

    Returns:
        A new array, or for a scalar tensor, a NumPy scalar or bytes.

    Raises:
        NotFoundError: There is no such checkpoint or tensor.
        DataLossError: A file is damaged.

    Example:
        >>> from tsckpt import compat as tf
        >>> tf.raw_ops.SaveV2("run/model", ["w"], [""], [[1, 2]])
        >>> tf.train.load_variable("run/model", "w:0")
        array([1, 2], dtype=int32)
    """
    return read_through_cache(_resolve_prefix(ckpt_dir_or_file), name.removesuffix(":0"))


def get_checkpoint_state(checkpoint_dir: Path, latest_filename: str | None = None) -> Any:
    """Read a folder's state file.

    Args:
        checkpoint_dir: The folder.
        latest_filename: The state file's name, by default "checkpoint".

    Returns:
        A CheckpointState message, or None if the file is missing or, with a warning, damaged.

    Example:
        >>> from tsckpt import compat as tf
        >>> tf.train.update_checkpoint_state("run", "run/model")
        >>> tf.train.get_checkpoint_state("run").model_checkpoint_path
        'run/model'
    """
    fs, folder = _connect_folder(checkpoint_dir)
    if (stated := _read_state(fs, folder, latest_filename)) is None:
        return None

    def full_path(path: bytes) -> str:
        return _find_listed(fs, folder, path) or fs.address(join(folder, os.fsdecode(path)))

    return messages.message_class("CheckpointState")(
        model_checkpoint_path=full_path(stated.model_checkpoint_path),
        all_model_checkpoint_paths=map(full_path, stated.all_model_checkpoint_paths),
        all_model_checkpoint_timestamps=stated.all_model_checkpoint_timestamps,
        last_preserved_timestamp=stated.last_preserved_timestamp,
    )


def latest_checkpoint(checkpoint_dir: Path, latest_filename: str | None = None) -> str | None:
    """Return the prefix of a folder's latest checkpoint, or None if there is none.

    Args:
        checkpoint_dir: The folder, whose state file names the latest checkpoint.
        latest_filename: The state file's name, by default "checkpoint".

    Example:
        >>> from tsckpt import compat as tf
        >>> tf.raw_ops.SaveV2("run/model", ["w"], [""], [[1, 2]])
        >>> tf.train.update_checkpoint_state("run", "run/model")
        >>> tf.train.latest_checkpoint("run")
        'run/model'
    """
    fs, folder = _connect_folder(checkpoint_dir)
    stated = _read_state(fs, folder, latest_filename)
    return None if stated is None else _find_listed(fs, folder, stated.model_checkpoint_path)


def update_checkpoint_state(
    save_dir: Path,
    model_checkpoint_path: Path,
    all_model_checkpoint_paths: Sequence[Path] | None = None,
    latest_filename: str | None = None,
    all_model_checkpoint_timestamps: Sequence[float] | None = None,
    last_preserved_timestamp: float | None = None,
) -> None:
    """Write a folder's state file.

    Args:
        save_dir: The folder.
        model_checkpoint_path: The latest checkpoint's prefix. Like the other paths, it is absolute
            or relative to the working directory.
        all_model_checkpoint_paths: All prefixes, oldest first. The latest is appended, unless it is
            already last.
        latest_filename: The state file's name, by default "checkpoint".
        all_model_checkpoint_timestamps: The time at which each was saved, in Unix seconds.
        last_preserved_timestamp: The time at which a checkpoint was last kept for good.

    Raises:
        InvalidArgumentError: The numbers of paths and of timestamps differ.
        RuntimeError: The state file would overwrite the checkpoint.

    Example:
        >>> from tsckpt import compat as tf
        >>> tf.raw_ops.SaveV2("run/model", ["w"], [""], [[1, 2]])
        >>> tf.train.update_checkpoint_state("run", "run/model")
    """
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
    """Return whether a V2 index or a V1 file exists for a prefix. No file is opened.

    Args:
        checkpoint_prefix: The prefix, or a glob pattern.

    Example:
        >>> from tsckpt import compat as tf
        >>> tf.train.checkpoint_exists("run/model")
        False
    """
    fs, prefix = connect(checkpoint_prefix)
    return any(fs.stat(path) or fs.glob(path) for path in (files.index_path(prefix), prefix))


def remove_checkpoint(
    checkpoint_prefix: Path, checkpoint_format_version: int = 2, meta_graph_suffix: str = "meta"
) -> None:
    """Remove a checkpoint's files and the meta graph beside them, if they exist.

    Args:
        checkpoint_prefix: The prefix, or a glob pattern. For V1 only the files that match are
            removed, so give shards as `model-?????-of-00004`.
        checkpoint_format_version: 2 for V2, or 1 for V1.
        meta_graph_suffix: The extension of the meta graph file.

    Example:
        >>> from tsckpt import compat as tf
        >>> tf.raw_ops.SaveV2("run/model", ["w"], [""], [[1, 2]])
        >>> tf.train.remove_checkpoint("run/model")
    """
    fs, prefix = connect(checkpoint_prefix)
    graph = f"{_SHARD_SUFFIX.sub('', prefix)}.{meta_graph_suffix}"
    suffixes = [".index", ".data-?????-of-?????"] if checkpoint_format_version == 2 else [""]
    start = glob.escape(prefix) if _is_literal(fs, prefix) else prefix
    paths = [path for suffix in suffixes for path in fs.glob(start + suffix)]
    paths += [graph] if start != prefix or fs.is_file(graph) else fs.glob(graph)
    by_prefix = defaultdict(list)
    for path in filter(fs.is_file, paths):
        name = path.removesuffix(f".{meta_graph_suffix}")
        by_prefix[_SHARD_SUFFIX.sub("", files.V2_SUFFIX.sub("", name))].append(path)
    for one, own_paths in by_prefix.items():
        with contextlib.closing(new_staging(fs, one)) as staging:
            staging.transact(functools.partial(_remove_in_order, own_paths))


def _is_literal(fs: FileSystem, prefix: str) -> bool:
    """Return whether a prefix names a checkpoint as it stands, even if it looks like `g[1]`."""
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
    """Poll a folder, and yield the prefix of its latest checkpoint each time that changes.

    Args:
        checkpoint_dir: The folder.
        min_interval_secs: The least time between two results.
        timeout: How many seconds to wait for a new checkpoint, by default without limit.
        timeout_fn: Called after each timeout. Iteration stops unless it returns false.

    Example:
        >>> from tsckpt import compat as tf
        >>> tf.raw_ops.SaveV2("run/model", ["w"], [""], [[1, 2]])
        >>> tf.train.update_checkpoint_state("run", "run/model")
        >>> list(tf.train.checkpoints_iterator("run", timeout=0))
        ['run/model']
    """
    last = None
    while True:
        if newest := _wait_for_new(checkpoint_dir, last, timeout):
            last, earliest = newest, time.monotonic() + min_interval_secs
            yield newest
            time.sleep(max(earliest - time.monotonic(), 0))
        elif timeout_fn is None or timeout_fn():
            return


def _wait_for_new(folder: Path, last: str | None, timeout: float | None) -> str | None:
    """Wait until the latest checkpoint is not `last`, and return it, or None after `timeout`."""
    began = time.monotonic()
    while (newest := latest_checkpoint(folder)) in (None, last):
        if timeout is not None and time.monotonic() + _POLL_SECONDS > began + timeout:
            return None
        time.sleep(_POLL_SECONDS)
    return newest


def _resolve_prefix(folder_or_prefix: Path) -> str:
    """Return the prefix of a folder's latest checkpoint, or any other path as it is."""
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
    """Connect to a folder. It may be "", since scripts pass `os.path.dirname(prefix)`."""
    return connect(folder) if folder else (connect(os.curdir)[0], "")


def _read_state(fs: FileSystem, folder: str, name: str | None) -> Any:
    """Parse a folder's state file. Return None if it is missing or, with a warning, damaged."""
    content = fs.read_start(path := join(folder, name or STATE_FILE), READ_BYTES)
    try:
        return parse_state(content, path) if content is not None else None
    except DataLossError as error:
        warnings.warn(f"{error}; it is ignored", RuntimeWarning, stacklevel=3)
        return None


def _find_listed(fs: FileSystem, folder: str, path: bytes) -> str | None:
    """Return the prefix that a path in a state file refers to, or None if it does not exist.

    Unlike TensorFlow, this also finds a checkpoint whose folder has been moved.
    """
    with contextlib.suppress(CheckpointError):
        if location := resolve_state_entry(fs, folder, stated := os.fsdecode(path)):
            return fs.address(state_entry_for(location, as_in=stated))
    return None


if not TYPE_CHECKING:  # or type checkers would accept any attribute
    __getattr__ = unsupported_getattr("tensorflow.train")
