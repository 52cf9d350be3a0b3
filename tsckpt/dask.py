"""Saving and loading of Dask arrays by their workers. Needs the extra `dask`."""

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
    """Save Dask arrays as a V2 checkpoint. Each chunk is written by the worker that computes it.

    Each attempt at a task writes its own files, and only those of the attempts that report back are
    committed. So retries and lost workers do no harm.

    Args:
        path: The checkpoint's prefix or URL, which all workers must be able to reach.
        tensors: The state, as for `tsckpt.save`. Values that are not Dask arrays are written by the
            calling process.
        durable: Whether to sync the files, so that the save survives a power loss.
        storage_options: Options for the fsspec file system, if `path` is a URL.

    Raises:
        InvalidArgumentError: A value cannot be saved, a name is repeated, an array's chunk sizes
            are unknown, or `path` names a format other than V2.

    Example:
        >>> import dask.array as da, tsckpt
        >>> tsckpt.dask.save("model", {"emb": da.ones((4, 2), chunks=2), "step": 7})
        >>> tsckpt.load("model")["emb"].shape
        (4, 2)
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
        # Optimising each array's graph separately would repeat the tasks that they share.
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
        parts.remove_parts(destination.fs, prefix, lambda part_id: part_id.startswith(tag))


def load(
    path: Path,
    names: Iterable[str] | str | None = None,
    *,
    chunks: Any = "auto",
    verify: bool = True,
    storage_options: dict[str, Any] | None = None,
) -> dict[str, Any]:
    """Load a checkpoint as lazy Dask arrays.

    Each task reads only its own chunk, whatever slices the tensor was saved in.

    Args:
        path: The checkpoint, as for `tsckpt.open`. All workers must be able to reach it.
        names: The tensors or scopes to load, by default all.
        chunks: Anything that `dask.array.from_array` accepts, or a dict of that by tensor name.
        verify: Whether to check tensor data against its checksums.
        storage_options: Options for the fsspec file system, if `path` is a URL.

    Returns:
        A dict from names to Dask arrays. Damaged data raises only when it is computed.

    Raises:
        CheckpointNotFoundError: There is no such checkpoint.
        TensorNotFoundError: The checkpoint lacks a name in `names` or `chunks`.
        InvalidArgumentError: `chunks` does not fit a tensor's shape.

    Example:
        >>> import numpy as np, tsckpt
        >>> tsckpt.save("model", {"emb": np.ones((4, 2))})
        >>> emb = tsckpt.dask.load("model", chunks=2)["emb"]
        >>> emb.numblocks, float(emb.sum().compute())
        ((2, 1), 8.0)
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
    """Write one chunk as a part, on a worker.

    `name` is bytes because Dask would mistake a string for the key of another task.
    """
    piece = Piece(chunk, shape=shape, start=start)
    return save_part(FlatState([decode_name(name)], [piece]))


class _Tensor:
    """A stored tensor for `dask.array.from_array`, which opens its files on the first read.

    A `StoredTensor` would open them whenever it is unpickled, which also happens on the scheduler.
    """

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
    """Unpickle a checkpoint on a worker. The cache lets its tasks share the open files."""
    checkpoint: Checkpoint = pickle.loads(pickled)
    return checkpoint
