"""`save_part` and `commit_parts`: one checkpoint from processes that cannot talk as a group."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tsckpt._api.saving import destination_at
from tsckpt._core.errors import InvalidArgumentError
from tsckpt._core.metadata import checked_metadata
from tsckpt._core.types import Path
from tsckpt._formats.writer import WriteOptions, WriteResult
from tsckpt._save.commit import commit
from tsckpt._save.flatten import flatten
from tsckpt._save.parts import file_by_size, require_mergeable, write_part
from tsckpt._save.write import Destination
from tsckpt._transfer.workers import Progress


@dataclass(frozen=True)
class Part:
    """The receipt that `save_part` returns, to be passed to `commit_parts`. Do not construct one.

    It can be pickled. It holds the names of the part's files and their index entries, but no data.
    """

    _id: str | None
    _results: list[WriteResult] = field(compare=False, repr=False)


def save_part(
    path: Path,
    tensors: Any,
    *,
    durable: bool = True,
    max_shard_bytes: int | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
    storage_options: dict[str, Any] | None = None,
) -> Part:
    """Write one process's share of a V2 checkpoint. It stays hidden until `commit_parts`.

    Args:
        path: The checkpoint's prefix, on a storage that the committing process can reach.
        tensors: A state, as for `save`. Give this process's share of a tensor as a `Piece`.
        durable: Whether to sync the files, so that they outlast a power loss.
        max_shard_bytes: Spread the data over files of about this size at most.
        threads: The most threads to use. By default, one for each usable CPU, up to 8.
        progress: Called in this thread as `progress(done_bytes, total_bytes)`.
        storage_options: Passed to fsspec, for a URL.

    Returns:
        The receipt to send to the process that commits.

    Raises:
        InvalidArgumentError: A value cannot be saved, or the path has another format's suffix.
        UnimplementedError: V2 cannot hold a tensor's dtype.
        OSError: The storage failed. Nothing of the part is left.

    Example:
        >>> import tsckpt
        >>> first = tsckpt.save_part("model", {"w": tsckpt.Piece([1, 2], shape=[3], start=[0])})
        >>> last = tsckpt.save_part("model", {"w": tsckpt.Piece([3], shape=[3], start=[2])})
        >>> tsckpt.commit_parts("model", [first, last])
        >>> tsckpt.load("model")["w"].tolist()
        [1, 2, 3]
    """
    options = WriteOptions(durable, threads, max_shard_bytes)
    return new_part(destination_at(path, None, options, storage_options), tensors, progress)


def commit_parts(
    path: Path,
    parts: Iterable[Part],
    *,
    durable: bool = True,
    metadata: Mapping[str, Any] | None = None,
    storage_options: dict[str, Any] | None = None,
) -> None:
    """Make these parts, and no others, the checkpoint at a path, replacing any there atomically.

    What several parts hold identically is kept once. After an error, both the old checkpoint and
    the parts are still there.

    Args:
        path: The prefix that was given to `save_part`.
        parts: The receipts that `save_part` returned.
        durable: Whether to sync the files, so that the commit outlasts a power loss.
        metadata: A JSON object of your own, which `Checkpoint.metadata` returns.
        storage_options: Passed to fsspec, for a URL.

    Raises:
        InvalidArgumentError: The pieces of a tensor overlap or leave a gap, or two parts hold
            different values for one name.
        NotFoundError: A part's files are not there, perhaps because it has been committed already.
        OSError: The storage failed.

    Example:
        >>> import tsckpt
        >>> parts = [tsckpt.save_part("model", {"step": 7, f"rank{n}": n}) for n in range(2)]
        >>> tsckpt.commit_parts("model", parts)
        >>> list(tsckpt.load("model"))
        ['rank0', 'rank1', 'step']
    """
    options = WriteOptions(durable, metadata=checked_metadata(metadata))
    destination = destination_at(path, None, options, storage_options)
    results = results_in(parts, destination)
    with destination.staging() as staging:
        commit(staging, destination, results)


def new_part(destination: Destination, tensors: Any, progress: Progress | None) -> Part:
    """Write a caller's state as a part, and return its receipt."""
    require_mergeable(destination.format, destination.prefix)
    state = flatten(tensors, destination.prefix, destination.options.object_graph)
    results = write_part(destination, state, progress, file_of=file_by_size)
    return Part(results[0].part, results)


def results_in(parts: Iterable[Part], destination: Destination) -> list[WriteResult]:
    """Check a caller's receipts, and return the write results that they hold."""
    require_mergeable(destination.format, destination.prefix)
    receipts = list(parts)
    if not receipts or not all(isinstance(part, Part) for part in receipts):
        reason = "expected the receipts that save_part gave"
        raise InvalidArgumentError(reason, path=destination.prefix)
    return [result for part in receipts for result in part._results]
