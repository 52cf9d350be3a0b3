"""`tsckpt.open` and the `Checkpoint` that it returns, which are the same for every format."""

import itertools
from collections.abc import ItemsView, Iterator, Mapping
from typing import Any, Self, TypeVar, overload

from tsckpt._api.stored import StoredTensor, stored_tensor
from tsckpt._core.errors import CheckpointError, warn, without_traceback
from tsckpt._core.text import counted
from tsckpt._core.types import Path
from tsckpt._formats.opening import open_reader
from tsckpt._formats.reader import FormatReader
from tsckpt._storage.connect import connect
from tsckpt._transfer.workers import Progress, ProgressTracker

_ROWS_SHOWN = 20
_T = TypeVar("_T")


class Checkpoint(Mapping[str, StoredTensor]):
    """An open checkpoint: a read-only mapping from names to `StoredTensor`s, in name order.

    `tsckpt.open` returns one. Use it as a context manager, or call `close`. Looking up a name that
    it lacks raises `TensorNotFoundError`, which is a `KeyError`.

    It keeps returning the same values if the checkpoint is replaced on disk. Threads and forked
    processes may share it. Unpickling one opens the files again, and raises
    `CheckpointNotFoundError` if they have been replaced.

    Example:
        >>> import tsckpt
        >>> tsckpt.save("model", {"w": [1.0, 2.0], "step": 7}, metadata={"run": "a"})
        >>> with tsckpt.open("model") as ckpt:
        ...     print(list(ckpt), int(ckpt["step"]), ckpt.metadata, ckpt.verify())
        ['step', 'w'] 7 {'run': 'a'} []
    """

    def __init__(self, reader: FormatReader) -> None:
        self._reader, self._entries = reader, reader.entries

    @property
    def path(self) -> str:
        """The checkpoint's own prefix or file, even if it was opened by a folder or a pattern."""
        return self._reader.fs.address(self._reader.prefix)

    @property
    def format(self) -> str:
        """One of "v1", "v2", "safetensors", "npz", "pytorch", "dcp", "deepspeed" and "orbax"."""
        return self._reader.location.format

    @property
    def files(self) -> tuple[str, ...]:
        """The paths of the checkpoint's files. For V2, the index comes first."""
        return tuple(self._reader.fs.address(source.path) for source in self._reader.sources)

    @property
    def metadata(self) -> dict[str, Any]:
        """The JSON object that was saved as `metadata=`, as a new dict. Empty if there is none."""
        return self._reader.read_metadata()

    def verify(self, *, progress: Progress | None = None) -> list[CheckpointError]:
        """Read the whole checkpoint, in bounded memory, and report every problem.

        Args:
            progress: Called as `progress(done_bytes, total_bytes)` in the calling thread.

        Returns:
            One error for each problem, such as a `DataLossError` for a damaged tensor. The list is
            empty if the checkpoint is intact.

        Raises:
            InvalidArgumentError: The checkpoint is closed.
        """
        reader = self._reader
        reader.require_open()
        tracker = ProgressTracker(progress, reader.array_bytes(self) if progress else None)
        problems = [*map(without_traceback, reader.missing), *reader.index_problems()]
        for found in reader.find_problems(self._entries, tracker).values():
            problems += found
        tracker.finish()
        return problems

    def close(self) -> None:
        """Close the files. Reads that are under way either finish or raise. Later reads raise."""
        self._reader.close()

    def __getitem__(self, name: str) -> StoredTensor:
        return stored_tensor(self._reader, name)

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    @overload
    def get(self, name: str, /) -> StoredTensor | None: ...
    @overload
    def get(self, name: str, /, default: StoredTensor | _T) -> StoredTensor | _T: ...
    def get(self, name: str, /, default: Any = None) -> Any:
        """Look up a tensor, without raising if it is absent.

        Args:
            name: The tensor's name.
            default: What to return if there is no such tensor.

        Returns:
            The `StoredTensor`, or `default`.
        """
        return self[name] if name in self._entries else default  # a KeyError is slow to build

    def items(self) -> ItemsView[str, StoredTensor]:
        """Return a view of the `(name, StoredTensor)` pairs, in name order."""
        return _Items(self)

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    __eq__ = object.__eq__  # compared by identity, like a file and unlike a dict
    __hash__ = object.__hash__

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return Checkpoint, (self._reader,)

    def __repr__(self) -> str:
        rows = [
            (repr(name)[1:-1], self._reader.dtype_name(name), entry.shape)
            for name, entry in itertools.islice(self._entries.items(), _ROWS_SHOWN)
        ]
        name_width, dtype_width = (max((len(row[i]) for row in rows), default=0) for i in (0, 1))
        lines = [f"<Checkpoint {self.path!r}: {self.format}, {counted(len(self), 'tensor')}>"]
        for name, dtype, shape in rows:
            lines.append(f"  {name:{name_width}}  {dtype:{dtype_width}}  {shape}")
        if len(self) > len(rows):
            lines.append(f"  ... and {len(self) - len(rows):,} more")
        return "\n".join(lines)

    def _ipython_key_completions_(self) -> list[str]:
        return list(self._entries)

    def _repr_html_(self) -> str:
        import html  # slow to import

        return f"<pre>{html.escape(repr(self))}</pre>"


def reader_of(checkpoint: Checkpoint) -> FormatReader:
    """Return a checkpoint's format reader. This is for the rest of the package, not for users."""
    return checkpoint._reader


class _Items(ItemsView[str, StoredTensor]):
    """An items view that iterates without looking each name up again."""

    _mapping: Checkpoint

    def __iter__(self) -> Iterator[tuple[str, StoredTensor]]:
        readers, entries = itertools.repeat(self._mapping._reader), self._mapping._entries
        return zip(entries, map(StoredTensor, readers, entries, entries.values()), strict=True)


def open(
    path: Path,
    *,
    verify: bool = True,
    threads: int | None = None,
    storage_options: dict[str, Any] | None = None,
) -> Checkpoint:
    """Open a checkpoint of any supported format, reading only its index.

    If the index shows that some tensors or shards are missing, this warns and lists the rest.

    Args:
        path: A path or URL: the checkpoint's prefix, any of its files, a glob pattern of its
            shards, or a folder. The folder may be a run with a `checkpoint` state file, a
            SavedModel, a run of DeepSpeed or Orbax, or any folder that holds a single checkpoint.
        verify: Whether to check tensor data against its checksums.
        threads: The most threads to read with. The default is the usable CPUs, up to 8.
        storage_options: Options for the fsspec file system, if `path` is a URL.

    Returns:
        A `Checkpoint`, whose tensors are read on demand.

    Raises:
        CheckpointNotFoundError: There is no such checkpoint.
        InvalidArgumentError: The path could mean several checkpoints, or an option is invalid.
        DataLossError: The index is damaged, or the file is not a checkpoint.

    Example:
        >>> import numpy as np, tsckpt
        >>> tsckpt.save("model", {"w": np.arange(6).reshape(3, 2)})
        >>> with tsckpt.open("model") as ckpt:
        ...     ckpt["w"][1]  # reads just this row
        array([2, 3])
    """
    reader = open_reader(*connect(path, storage_options), verify, threads)
    for missing in reader.missing[:1]:
        warn(f"only the tensors that are there are listed: {missing}")
    return Checkpoint(reader)
