"""Produces the tensors of a new checkpoint lazily, each from the sources' tensors of one name."""

import functools
import itertools
import math
import operator
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tsckpt._api.checkpoint import Checkpoint, reader_of
from tsckpt._core.dtypes import NUMBERS, STRING, DType
from tsckpt._core.slices import Shape
from tsckpt._core.types import Array
from tsckpt._formats.row_blocks import RowBlocks, row_block_bytes
from tsckpt._transfer.workers import Scratch
from tsckpt._values.pieces import LazyTensor, Tie
from tsckpt.tools._common.reading import BlockReader, batch_names, raw_bytes_of

_TRANSFORM_BYTES = 1 << 20  # how much of each source a transform gets at a time


@dataclass(frozen=True, eq=False)
class Transform:
    """An elementwise computation, such as a cast or a mean, on source tensors of one dtype.

    `apply(blocks, out, scratch)` fills the flat array `out`, whose type is `dtype`. `blocks` yields
    the same range of elements from each source in turn.
    """

    dtype: DType
    apply: Callable[[Iterator[Array], Array, Scratch], None]


class _Scratches(threading.local):
    """A scratch buffer for each thread, and one for row blocks that all threads share.

    Sharing is safe because row blocks are filled one at a time.
    """

    def __init__(self, for_row_blocks: Scratch) -> None:
        self.own, self.for_row_blocks = Scratch(), for_row_blocks


class Rewrite:
    """The tensors to write. Each is copied from the last source, unless it has a transform.

    Small numeric tensors are read in batches, and other tensors when the writer asks for them. The
    constructor reads no tensor, but raises for any that the indexes show to be unreadable.
    """

    def __init__(
        self,
        sources: list[Checkpoint],
        new_names: dict[str, str],
        transforms: Mapping[str, Transform],
    ) -> None:
        self.opaque_labels: dict[str, Any] = {}  # new name -> label, for raw bytes (`OpaqueTensor`)
        self.new_names = dict(new_names)  # old name -> new name
        self.added: dict[str, Array] = {}  # new name -> a tensor that no source has
        self.source, self._transforms = sources[-1], transforms
        self._readers = [BlockReader(source) for source in sources]
        self._last, self._entries = self._readers[-1], reader_of(self.source).entries
        self._scratches, self._row_blocks = _Scratches(Scratch()), RowBlocks()
        self._small = self._last.reader.small_among(new_names)
        for _, problem in self._last.reader.plan_checks(self._small)[1]:
            raise problem
        # Old name -> lazy value, for all but the small numeric tensors. A caller may replace a
        # value with bytes, as `convert` does for the object graph.
        self.unbatched: dict[str, Any] = {
            name: self._lazy_value(name) for name in new_names if name not in self._small
        }

    def drop(self, name: str) -> None:
        """Leave out a tensor that is in `unbatched`."""
        del self.new_names[name], self.unbatched[name]

    def outline(self) -> Iterator[tuple[str, Any]]:
        """Return each new name and a value of the right dtype and shape, without reading data."""
        entries = list(map(self._entries.__getitem__, self._small))
        codes, shapes = (map(operator.attrgetter(field), entries) for field in ("dtype", "shape"))
        transforms = map(self._transforms.get, self._small)
        return self._interleave(map(functools.cache(_placeholder), transforms, codes, shapes))

    def tensors(self) -> Iterator[tuple[str, Any]]:
        """Return the new name and the value of each tensor, reading small ones along the way."""
        made = (self._make_batch(names) for names, _ in batch_names(self._small))
        pairs = self._interleave(itertools.chain.from_iterable(made))
        if not (ties := self.ties()):
            return pairs
        return ((name, Tie(ties[name], value) if name in ties else value) for name, value in pairs)

    def ties(self) -> dict[str, str]:
        """Map each tied tensor to the first one that it is tied to, both by their new names.

        A tie is kept only if every source has it, and both tensors have the same transform.
        """
        first, *rest = (one.reader.ties() for one in self._readers)
        shared = {n: to for n, to in first.items() if all(one.get(n) == to for one in rest)}
        ties: dict[str, str] = {}
        first_kept: dict[tuple[str, Transform | None], str] = {}
        for old, new in self.new_names.items() if shared else ():
            group = shared.get(old, old), self._transforms.get(old)
            if (earlier := first_kept.setdefault(group, new)) != new:
                ties[new] = earlier
        return ties

    def _interleave(self, small: Iterator[Array]) -> Iterator[tuple[str, Any]]:
        """Return all names and values in order, taking those of small tensors from `small`."""
        unbatched = self.unbatched
        values = (unbatched[old] if old in unbatched else next(small) for old in self.new_names)
        return itertools.chain(
            zip(self.new_names.values(), values, strict=True), self.added.items()
        )

    @property
    def nbytes(self) -> int:
        """The total size of the new tensors, with strings counted at their size on disk."""
        unbatched = [*self.unbatched.values(), *self.added.values()]
        return self._small_bytes + sum(len(v) if type(v) is bytes else v.nbytes for v in unbatched)

    @property
    def array_bytes(self) -> int:
        """The total size of the new tensors as arrays, which is the total for progress."""
        sizes = (
            v.nbytes if isinstance(v, LazyTensor) else STRING.itemsize * getattr(v, "size", 1)
            for v in self.unbatched.values()
        )
        return self._small_bytes + sum(sizes) + sum(array.nbytes for array in self.added.values())

    @functools.cached_property
    def _small_bytes(self) -> int:
        transforms, entries = self._transforms, self._entries
        return sum(
            math.prod(entries[name].shape) * transforms[name].dtype.itemsize
            if name in transforms
            else size
            for name, size in self._small.items()
        )

    def _lazy_value(self, name: str) -> Any:
        """Return a value that reads and transforms an unbatched tensor when it is written."""
        if opaque := self._last.reader.opaque(name):
            self.opaque_labels[self.new_names[name]] = opaque.label
            return raw_bytes_of(opaque)
        dtype = self._last.reader.dtype(name)
        if dtype.kind == "O":
            return self.source[name]
        if (transform := self._transforms.get(name)) is None:
            return self._last.lazy_tensor(name)
        # Buffer row blocks of the result only, so that memory does not grow with the sources.
        tensors, counts = zip(*(one.unbuffered_tensor(name) for one in self._readers), strict=True)
        columns = max(counts)
        fill = functools.partial(
            _fill_transformed, transform, tensors, row_block_bytes(columns), self._scratches
        )
        return self._row_blocks.wrap(LazyTensor(tensors[0].shape, transform.dtype, fill), columns)

    def _make_batch(self, names: list[str]) -> Iterable[Array]:
        """Read and transform a batch of small tensors, and return them in the same order."""
        if not self._transforms:
            return self._last.read_small(names)
        transforms = list(map(self._transforms.get, names))
        made = {}
        for transform in set(transforms):
            group = [name for name, own in zip(names, transforms, strict=True) if own is transform]
            made[transform] = iter(self._transform_batch(transform, group))
        return map(next, map(made.__getitem__, transforms))

    def _transform_batch(self, transform: Transform | None, names: list[str]) -> list[Array]:
        """Read small tensors that share a transform, and apply it to them as one flat array."""
        if transform is None:
            return self._last.read_small(names)
        shapes = [self._entries[name].shape for name in names]
        ends = [0, *itertools.accumulate(map(math.prod, shapes))]
        out = np.empty(ends[-1], transform.dtype.numpy)
        blocks = (one.read_concatenated(names) for one in self._readers)
        transform.apply(blocks, out, self._scratches.own)
        return [out[ends[i] : ends[i + 1]].reshape(shape) for i, shape in enumerate(shapes)]


def transforms_by_name(
    source: Checkpoint, names: Iterable[str], by_dtype: Mapping[int, Transform]
) -> dict[str, Transform]:
    """Return the transform for each of those tensors whose dtype code is in `by_dtype`."""
    entries = reader_of(source).entries
    return {name: by_dtype[code] for name in names if (code := entries[name].dtype) in by_dtype}


def _placeholder(transform: Transform | None, code: int, shape: Shape) -> Array:
    """Return an array that has a new tensor's dtype and shape, but takes no memory."""
    dtype = transform.dtype if transform else NUMBERS[code]
    return np.broadcast_to(np.zeros((), dtype.numpy), shape)


def _fill_transformed(
    transform: Transform,
    tensors: Sequence[LazyTensor],
    row_block_size: int,
    scratches: _Scratches,
    start: int,
    out: Array,
) -> None:
    """Fill `out` with the transformed elements from `start` on, a block at a time."""
    scratch = scratches.for_row_blocks if row_block_size else scratches.own
    dtype = tensors[0].dtype

    def blocks(start: int, count: int) -> Iterator[Array]:
        for tensor in tensors:
            tensor.fill(start, block := scratch.array(count, dtype.numpy))
            yield block

    step = (row_block_size or _TRANSFORM_BYTES) // max(dtype.itemsize, 4)
    for done in range(0, len(out), step):
        part = out[done : done + step]
        transform.apply(blocks(start + done, len(part)), part, scratch.second)
