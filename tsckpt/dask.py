"""Dask arrays to and from a checkpoint that all workers can reach. Needs the extra `dask`."""

import functools
import itertools
import pickle
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from tsckpt._api.checkpoint import Checkpoint, open, reader_of
from tsckpt._api.saving import destination_at
from tsckpt._core.errors import AS_SENTENCE, WHILE_SAVING, InvalidArgumentError
from tsckpt._core.names import decode_name
from tsckpt._core.slices import Shape
from tsckpt._core.types import Path
from tsckpt._formats.writer import WriteOptions, WriteResult
from tsckpt._restore.scopes import tensors_named
from tsckpt._save import parts
from tsckpt._save.commit import commit
from tsckpt._save.flatten import FlatState, flatten
from tsckpt._storage.connect import absolute
from tsckpt._values.keys import to_names
from tsckpt._values.pieces import Piece

try:
    import dask
    import dask.array
except ImportError as error:
    error.add_note("tsckpt.dask needs the extra 'dask': pip install 'dask[array]'")
    raise

__all__ = ["load", "save"]

_dask: Any = dask  # it is only partly annotated
_OBJECTS_PER_CHUNK = 1 << 20


def save(
    path: Path,
    tensors: Mapping[Any, Any] | Iterable[tuple[Any, Any]],
    *,
    durable: bool = True,
    storage_options: dict[str, Any] | None = None,
) -> None:
    """Saves a V2 checkpoint, with each chunk of a Dask array written by the worker that has it.

    Other values, nested as for `tsckpt.save`, are written from here. Each run of a task writes its
    own files, and only those whose receipts arrive are committed, so retries do no harm.
    """
    options = WriteOptions(durable, threads=1)
    destination = destination_at(absolute(path), None, options, storage_options)
    prefix, tag = destination.prefix, parts.new_tag()
    parts.require_mergeable(destination.format, prefix)
    save_part = functools.partial(parts.write_part, destination, tag=tag)
    save_chunk = _dask.delayed(functools.partial(_save_chunk, save_part), name="tsckpt-save")
    state = flatten(tensors, prefix)
    tasks, others, names = [], FlatState([], [], state.tree_spec), set()
    for name, value in state:
        if not isinstance(value, _dask.array.Array):
            others.names.append(name)
            others.values.append(value)
            continue
        if name in names or np.isnan(value.shape).any():
            cause = (
                "that name is taken" if name in names else "call compute_chunk_sizes() on it first"
            )
            raise InvalidArgumentError(cause, path=prefix, tensor=name, wording=WHILE_SAVING)
        names.add(name)
        starts = [np.cumsum((0, *sizes)).tolist() for sizes in value.chunks]
        # Optimised one by one, arrays would each run the tasks that they share.
        for index, chunk in np.ndenumerate(value.to_delayed(optimize_graph=False)):
            start = [axis[i] for axis, i in zip(starts, index, strict=True)]
            tasks.append(
                save_chunk(chunk, name.encode("utf-8", "surrogateescape"), value.shape, start)
            )
    try:
        own = parts.write_part(destination, others, tag=tag, file_of=parts.file_by_size)
        results = list(itertools.chain(own, *_dask.compute(*tasks)))
        with destination.staging() as staging:
            commit(staging, destination, results)
    finally:
        parts.remove_parts(destination.fs, prefix, lambda token: token.startswith(tag))


def load(
    path: Path,
    names: Iterable[str] | str | None = None,
    *,
    chunks: Any = "auto",
    verify: bool = True,
    storage_options: dict[str, Any] | None = None,
) -> dict[str, Any]:
    """A dict of lazy Dask arrays. Each task reads only its own chunk, however the file is sliced.

    `chunks` is anything that `dask.array.from_array` takes, or a dict of that by tensor name.
    """
    checkpoint = open(absolute(path), verify=verify, threads=1, storage_options=storage_options)
    pickled = pickle.dumps(checkpoint)
    is_by_name = isinstance(chunks, Mapping) and all(isinstance(key, str) for key in chunks)
    for name in chunks if is_by_name else ():
        checkpoint[name]  # a misspelt name raises
    arrays = {}
    reader = reader_of(checkpoint)
    for name in tensors_named(reader, None if names is None else to_names(names)):
        tensor = _Tensor(checkpoint, pickled, name)
        wanted = chunks.get(name, "auto") if is_by_name else chunks
        # Dask cannot size chunks of objects by itself.
        sizing = (
            {"dtype": "u1", "limit": _OBJECTS_PER_CHUNK}
            if tensor.dtype.hasobject
            else {"dtype": tensor.dtype}
        )
        try:
            sizes = _dask.array.core.normalize_chunks(
                wanted if tensor.shape else (), tensor.shape, **sizing
            )
        except ValueError as error:
            raise InvalidArgumentError(
                f"of shape {tensor.shape}: {error}",
                path=str(path),
                tensor=name,
                wording=AS_SENTENCE,
            ) from None
        arrays[name] = _dask.array.from_array(
            tensor,
            chunks=sizes,
            name=f"tsckpt-load-{_dask.base.tokenize(pickled, ascii(name), sizes)}",
            fancy=False,
            meta=np.empty((0,) * tensor.ndim, tensor.dtype),
        )
    return arrays


def _save_chunk(
    save_part: Callable[[FlatState], list[WriteResult]],
    chunk: Any,
    name: bytes,
    shape: Shape,
    start: list[int],
) -> list[WriteResult]:
    """The name is bytes because Dask would take a string for the key of another task."""
    piece = Piece(chunk, shape=shape, start=start)
    return save_part(FlatState([decode_name(name)], [piece]))


class _Tensor:
    """Unlike a StoredTensor, it opens no file on being unpickled, which the scheduler also does."""

    def __init__(self, checkpoint: Checkpoint, pickled: bytes, name: str) -> None:
        stored = checkpoint[name]
        self.shape, self.ndim, self.dtype = stored.shape, stored.ndim, stored.dtype
        self._checkpoint: Checkpoint | None = checkpoint
        self._pickled, self._name = pickled, name

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_checkpoint": None}

    def __getitem__(self, index: Any) -> Any:
        checkpoint = _reopen(self._pickled) if self._checkpoint is None else self._checkpoint
        return checkpoint[self._name].read(index)


@functools.lru_cache(maxsize=2)
def _reopen(pickled: bytes) -> Checkpoint:
    checkpoint: Checkpoint = pickle.loads(pickled)
    return checkpoint
