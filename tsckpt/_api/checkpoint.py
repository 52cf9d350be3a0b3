"""`open`, the same for every format."""

import itertools
from collections.abc import ItemsView, Iterator, Mapping
from typing import Any, Self, TypeVar, overload

from tsckpt._api.stored import StoredTensor, stored_tensor
from tsckpt._core.errors import CheckpointError, warn, without_frames
from tsckpt._core.text import counted
from tsckpt._core.types import Path
from tsckpt._formats.opening import open_reader
from tsckpt._formats.reader import FormatReader
from tsckpt._storage.connect import connect
from tsckpt._transfer.workers import Progress, ProgressTracker

_ROWS_SHOWN = 20
_T = TypeVar("_T")


class Checkpoint(Mapping[str, StoredTensor]):
    """An open checkpoint: a read-only mapping from names, in order, to tensors on disk.

    It keeps giving the same values if the checkpoint is replaced. Threads and forked processes may
    share it, and a pickled one opens the files again.
    """

    def __init__(self, reader: FormatReader) -> None:
        self._reader, self._entries = reader, reader.entries

    @property
    def path(self) -> str:
        """The prefix or file that was found, whichever path to it was opened."""
        return self._reader.fs.address(self._reader.prefix)

    @property
    def format(self) -> str:
        """One of "v1", "v2", "safetensors", "npz", "pytorch" and "dcp"."""
        return self._reader.location.format

    @property
    def files(self) -> tuple[str, ...]:
        """The paths of its files. For V2, the index comes first."""
        return tuple(self._reader.fs.address(source.path) for source in self._reader.sources)

    @property
    def metadata(self) -> dict[str, Any]:
        """The JSON object that was saved with it, as a new dict."""
        return self._reader.read_metadata()

    def verify(self, *, progress: Progress | None = None) -> list[CheckpointError]:
        """Reads everything, in bounded memory, and lists every problem: none if it is sound."""
        reader = self._reader
        reader.require_open()
        tracker = ProgressTracker(progress, self._reader.array_bytes(self) if progress else None)
        problems = [*map(without_frames, reader.missing), *reader.index_problems()]
        for found in self._reader.find_problems(self._entries, tracker).values():
            problems += found
        tracker.finish()
        return problems

    def close(self) -> None:
        """Lets go of the files. Reads that are under way finish, or raise."""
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
        """The tensor of that name, or else the default."""
        return self[name] if name in self._entries else default  # skips looking for near names

    def items(self) -> ItemsView[str, StoredTensor]:
        """Each name with its tensor."""
        return _Items(self)

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    __eq__ = object.__eq__  # like a file, and unlike a dict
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
    """For the rest of the package, where it needs more than users are promised."""
    return checkpoint._reader


class _Items(ItemsView[str, StoredTensor]):
    """Lists without looking each name up again."""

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
    """Opens a checkpoint of any format that tsckpt reads, reading only its index.

    `path` is its prefix, any of its files, a pattern of shards, or a folder: one with a state file,
    a SavedModel, or one that holds a single checkpoint. `verify=False` skips the checksums
    of tensor data. `threads` defaults to the usable CPUs, up to 8.
    """
    reader = open_reader(*connect(path, storage_options), verify, threads)
    for loss in reader.missing[:1]:
        warn(f"only the tensors that are there are listed: {loss}")
    return Checkpoint(reader)
